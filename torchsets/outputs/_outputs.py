"""One pass of a model, kept."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchsets._core import checks, files
from torchsets._core.checker import AT_ONCE, Checker
from torchsets._core.chunks import check_rows
from torchsets._core.errors import warn
from torchsets._core.units import as_units
from torchsets.outputs._kinds import Kind
from torchsets.taxonomy._names import as_names

_FORMAT = 1
_TENSORS = ("logits", "probs", "labels", "features", "view_logits", "units")
_NAMES = ("classes", "views")
PER_ROW = "per_row."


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

    Example:
        >>> ts.Outputs(logits=[[2.0, 0.0], [0.0, 1.0]], labels=[0, 1]).save("rows.npz")
        >>> ts.Outputs.load("rows.npz").labels
        tensor([0, 1])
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
        self.logits = None if logits is None else checks.tensor("logits", logits).detach()
        self.probs = None if probs is None else checks.tensor("probs", probs).detach()
        values = values_of(self)
        if multilabel is None:
            multilabel = labels is not None and checks.is_multi_hot(labels, values)
        self.multilabel = checks.flag("multilabel", multilabel)
        kind = Kind(self.kind, self.multilabel)
        kind.check_values(values)

        self.labels = None if labels is None else kind.labels(labels, values)
        self.features = None if features is None else as_features(features, values)
        self.view_logits = (
            None if view_logits is None else as_view_logits(view_logits, values, self.multilabel)
        )
        self.units = None if units is None else as_units(units, values)
        self.per_row = {name: checks.per_row(name, value, values) for name, value in (per_row or {}).items()}
        self.classes, self.views = as_names(classes), as_names(views)
        views_held = 0 if self.view_logits is None else self.view_logits.shape[1]
        if self.views is not None and len(self.views) != views_held:
            raise ValueError(f"views has {len(self.views)} names, but view_logits holds {views_held} views")
        if self.classes is not None:
            checks.same_classes(values.shape[1], len(self.classes), "the list `classes`")

    @property
    def kind(self) -> str:
        """Which of "logits" and "probs" is held."""
        return "probs" if self.logits is None else "logits"

    def __len__(self) -> int:
        return len(values_of(self))

    def __getitem__(self, rows: Any) -> "Outputs":
        """The rows that a slice, a list of indices or a boolean [n] selects."""
        if isinstance(rows, int):
            raise TypeError(f"Outputs takes a slice or a list of rows, got {rows}; write outputs[[{rows}]]")
        return with_columns(self, {name: x[rows] for name, x in columns_of(self).items()})

    def __repr__(self) -> str:
        shapes = (f"{name.removeprefix(PER_ROW)}={list(x.shape)}" for name, x in columns_of(self).items())
        return f"Outputs({', '.join(shapes)})"

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a NumPy .npz archive to exactly `path`. If that fails, an earlier file stays whole."""
        arrays: dict[str, Any] = {
            name: (value.float() if value.dtype == torch.bfloat16 else value).cpu().numpy()
            for name, value in columns_of(self).items()
        }
        arrays |= {name: np.array(names) for name in _NAMES if (names := getattr(self, name)) is not None}
        if self.multilabel:
            arrays["multilabel"] = True
        files.write_whole(path, lambda file: np.savez(file, format_version=_FORMAT, **arrays))

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Outputs":
        """Read what `save` wrote, or any .npz whose arrays are named as the attributes. No code is run."""
        return cls(**arguments_in(files.read_npz(path), path))


def values_of(outputs: Outputs) -> Tensor:
    """The logits or the probabilities."""
    return getattr(outputs, outputs.kind)


def columns_of(outputs: Outputs) -> dict[str, Tensor]:
    """All that has a value for each row, under the names that a file uses."""
    fields = {name: x for name in _TENSORS if (x := getattr(outputs, name)) is not None}
    return fields | {PER_ROW + name: x for name, x in outputs.per_row.items()}


def with_columns(outputs: Outputs, columns: Mapping[str, Any]) -> Outputs:
    """Outputs of the same kind, with other rows."""
    names = {"classes": outputs.classes, "views": outputs.views, "multilabel": outputs.multilabel}
    return type(outputs)(**arguments_in({**columns, **names}, "Outputs"))


def arguments_in(arrays: dict[str, Any], path: object) -> dict[str, Any]:
    """The arguments of `Outputs` in the arrays of a file."""
    if (version := checks.tensor("format_version", arrays.pop("format_version", _FORMAT)).max()) > _FORMAT:
        raise ValueError(
            f"{path} has the newer format {version}, and this version reads up to {_FORMAT}; "
            "upgrade torchsets"
        )
    if "logits" not in arrays and "probs" not in arrays:
        raise ValueError(f"{path} has no array named logits or probs, only {list(arrays)}")
    known = {name: arrays.pop(name) for name in (*_TENSORS, *_NAMES) if name in arrays}
    multilabel = bool(arrays.pop("multilabel")) if "multilabel" in arrays else None
    per_row = {key.removeprefix(PER_ROW): arrays.pop(key) for key in [*arrays] if key.startswith(PER_ROW)}
    if arrays:
        warn(f"{path}: ignoring the arrays {list(arrays)}; the known ones are {[*_TENSORS, *_NAMES]}")
    return known | {"per_row": per_row, "multilabel": multilabel}


def as_features(value: Any, reference: Tensor, checker: Checker = AT_ONCE) -> Tensor:
    return check_rows(
        lambda x: checks.finite("features", x, checker),
        checks.per_row("features", value, reference)[..., None].flatten(1),
    )


def as_view_logits(value: Any, reference: Tensor, multilabel: bool, checker: Checker = AT_ONCE) -> Tensor:
    x = checks.per_row("view_logits", value, reference)
    if x.ndim != 3 or x.shape[1] == 0 or x.shape[2] != reference.shape[1]:
        raise ValueError(
            f"view_logits must have shape [{reference.shape[0]}, V, {reference.shape[1]}], "
            f"got {list(x.shape)}"
        )
    if multilabel:
        # A label probability of 1 has the logit +inf.
        checks.finite("view_logits", x.amax(2).clamp(-1, 1), checker)
    else:
        check_rows(lambda rows: checks.logits(rows, checker), x.flatten(1))
    return x
