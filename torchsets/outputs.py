"""One pass of a model, kept."""

import os
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchsets import _checks, _files, _units
from torchsets._chunks import check_rows
from torchsets._kinds import Kind
from torchsets._names import as_names

__all__ = ["Outputs"]

_FORMAT = 1
_TENSORS = ("logits", "probs", "labels", "features", "view_logits", "units")
_NAMES = ("classes", "views")
_PER_ROW = "per_row."


class Outputs:
    """A model's outputs on n rows. Tensors, arrays and lists all work; `outputs[rows]` selects rows.

    Attributes:
        logits: [n, N], averaged over views, before temperature. Give either this or `probs`.
        probs: [n, N], for a model that ends in a softmax.
        labels: [n], the true classes, from 0; or multi-hot, [n, N].
        features: [n, D], what a head reads; further dimensions are flattened.
        view_logits: [n, V, N], the logits of each view.
        classes: the N names in label order.
        units: [n], integers or strings. Rows of one unit, such as a burst of photos, are not independent.
        per_row: named values, each [n, …], for the rules that declare them.
        views: the V names of the views, by which a classifier recognises those that are not its own.
        multilabel: whether each class has a probability of its own. Multi-hot labels imply it.
    """

    def __init__(
        self,
        *,
        logits: Any = None,
        probs: Any = None,
        labels: Any = None,
        features: Any = None,
        view_logits: Any = None,
        classes: Sequence[str] | None = None,
        units: Any = None,
        per_row: Mapping[str, Any] | None = None,
        views: Sequence[str] | None = None,
        multilabel: bool | None = None,
    ) -> None:
        if (logits is None) == (probs is None):
            raise ValueError("Outputs needs exactly one of logits and probs")
        self.logits = None if logits is None else _checks.tensor("logits", logits).detach()
        self.probs = None if probs is None else _checks.tensor("probs", probs).detach()
        if multilabel is None:
            multilabel = labels is not None and _checks.is_multi_hot(labels, self._values)
        self.multilabel = _checks.flag("multilabel", multilabel)
        kind = Kind(self.kind, self.multilabel)
        values = check_rows(kind.checked, self._values)

        self.labels = None if labels is None else kind.labels(labels, values)
        self.features = None if features is None else _features(features, values)
        self.view_logits = None if view_logits is None else _view_logits(view_logits, values, self.multilabel)
        self.units = None if units is None else _units.checked(units, values)
        self.per_row = {name: _checks.per_row(name, value, values) for name, value in (per_row or {}).items()}
        self.classes, self.views = as_names(classes), as_names(views)
        if self.views is not None and len(self.views) != self._view_count:
            raise ValueError(
                f"views has {len(self.views)} names, but view_logits holds {self._view_count} views"
            )
        if self.classes is not None:
            _checks.same_classes(values.shape[1], len(self.classes), "the list `classes`")

    @property
    def kind(self) -> str:
        """Which of "logits" and "probs" is held."""
        return "probs" if self.logits is None else "logits"

    @property
    def _values(self) -> Tensor:
        return getattr(self, self.kind)

    @property
    def _view_count(self) -> int:
        return 0 if self.view_logits is None else self.view_logits.shape[1]

    def _values_for(self, part: object, like: Tensor) -> dict[str, Tensor]:
        """The values per row that `part` declares, on the device of `like`."""
        declared = getattr(part, "per_row", ())
        return {name: _checks.per_row(name, x, like) for name, x in self.per_row.items() if name in declared}

    def _tensors(self) -> dict[str, Tensor]:
        return {name: value for name in _TENSORS if (value := getattr(self, name)) is not None}

    def __len__(self) -> int:
        return len(self._values)

    def __getitem__(self, rows: Any) -> "Outputs":
        """The rows that a slice, a list of indices or a boolean [n] selects."""
        if isinstance(rows, int):
            raise TypeError(f"Outputs takes a slice or a list of rows, got {rows}; write outputs[[{rows}]]")
        return self._map(lambda x: x[rows])

    def _map(self, fn: Callable[[Tensor], Tensor]) -> "Outputs":
        return self._with({name: fn(value) for name, value in self._columns().items()})

    def _columns(self) -> dict[str, Tensor]:
        """All that has a value for each row, under the names that a file uses."""
        return self._tensors() | {_PER_ROW + name: value for name, value in self.per_row.items()}

    def _with(self, columns: Mapping[str, Tensor]) -> "Outputs":
        """Outputs of the same kind, with other rows."""
        names = {"classes": self.classes, "views": self.views, "multilabel": self.multilabel}
        return self._from_arrays({**columns, **names}, "Outputs")

    def __repr__(self) -> str:
        tensors = self._tensors() | self.per_row
        return f"Outputs({', '.join(f'{name}={list(value.shape)}' for name, value in tensors.items())})"

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a NumPy .npz archive to exactly `path`. If that fails, an earlier file stays whole."""
        arrays: dict[str, Any] = {
            name: (value.float() if value.dtype == torch.bfloat16 else value).cpu().numpy()
            for name, value in self._columns().items()
        }
        arrays |= {name: np.array(names) for name in _NAMES if (names := getattr(self, name)) is not None}
        if self.multilabel:
            arrays["multilabel"] = True
        with _files.replacing(path) as file:
            np.savez(file, format_version=_FORMAT, **arrays)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Outputs":
        """Read what `save` wrote, or any .npz whose arrays are named as the attributes. No code is run."""
        return cls._from_arrays(_files.read_npz(path), path)

    @classmethod
    def _from_arrays(cls, arrays: dict[str, Any], path: object) -> "Outputs":
        if (
            version := _checks.tensor("format_version", arrays.pop("format_version", _FORMAT)).max()
        ) > _FORMAT:
            raise ValueError(
                f"{path} has the newer format {version}, and this version reads up to {_FORMAT}; "
                "upgrade torchsets"
            )
        if "logits" not in arrays and "probs" not in arrays:
            raise ValueError(f"{path} has no array named logits or probs, only {list(arrays)}")
        known = {name: arrays.pop(name) for name in (*_TENSORS, *_NAMES) if name in arrays}
        multilabel = bool(arrays.pop("multilabel")) if "multilabel" in arrays else None
        per_row = {
            key.removeprefix(_PER_ROW): arrays.pop(key) for key in [*arrays] if key.startswith(_PER_ROW)
        }
        if arrays:
            warnings.warn(
                f"{path}: ignoring the arrays {list(arrays)}; the known ones are {[*_TENSORS, *_NAMES]}",
                stacklevel=3,
            )
        return cls(**known, per_row=per_row, multilabel=multilabel)


def _features(value: Any, like: Tensor) -> Tensor:
    return check_rows(
        lambda x: _checks.finite("features", x),
        _checks.per_row("features", value, like)[..., None].flatten(1),
    )


def _view_logits(value: Any, like: Tensor, multilabel: bool) -> Tensor:
    x = _checks.per_row("view_logits", value, like)
    if x.ndim != 3 or x.shape[1] == 0 or x.shape[2] != like.shape[1]:
        raise ValueError(
            f"view_logits must have shape [{like.shape[0]}, V, {like.shape[1]}], got {list(x.shape)}"
        )
    if multilabel:
        # A label probability of 1 has the logit +inf.
        _checks.finite("view_logits", x.amax(2).clamp(-1, 1))
    else:
        check_rows(_checks.logits, x.flatten(1))
    return x
