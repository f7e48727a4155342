"""One pass of a model, kept."""

import json
import os
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from torchsets._core import checks, files
from torchsets._core.checker import AT_ONCE, Checker
from torchsets._core.chunks import check_rows
from torchsets._core.units import as_units
from torchsets.data._frames import is_frame, numbered, of_frame
from torchsets.data._kinds import Kind, is_one_hot
from torchsets.data._origin import Origin
from torchsets.data._reading import FORMAT, NAMES, PER_ROW, TENSORS, TEXTS, arguments_in, table_arrays
from torchsets.data._tables import OTHERS, Columns, is_table
from torchsets.taxonomy._matching import listed
from torchsets.taxonomy._names import as_names, places_of

_NOTES = ("origin", "_from_table", "_labels_by_name", "_is_one_hot")


class Outputs:
    """A model's outputs on n rows. Tensors, arrays and lists all work; `outputs[rows]` selects rows.

    Attributes:
        logits: [n, N], averaged over views, before temperature. Give either this or `probs`. The columns of a
            DataFrame name the classes, and are matched to a classifier's by name.
        probs: [n, N], for a model that ends in a softmax.
        labels: [n], the true classes, from 0 or by their names in `classes`; or multi-hot, [n, N].
        features: [n, D], what a head reads; further dimensions are flattened.
        view_logits: [n, V, N], the logits of each view.
        classes: the N names in label order.
        units: [n], integers or strings. Rows of one unit, such as a burst of photos, are not independent.
        per_row: named values, each [n, …], for the rules that declare them.
        views: the V names of the views, by which a classifier recognises those that are not its own.
        multilabel: whether each class has a probability of its own. Multi-hot labels imply it, unless each
            row has exactly one.
        ids, paths: [n], text by which to know each row, and the file that it came from.
        copies: [n], a number that is the same for the versions of one example, as `collect` finds them.
        origin: the model that made them, as `collect` notes it. `origin.weights` is a digest of its weights.

    Examples:
        >>> ts.Outputs(logits=[[2.0, 0.0], [0.0, 1.0]], labels=[0, 1]).save("rows.npz")
        >>> ts.Outputs.load("rows.npz").labels
        tensor([0, 1])
    """

    _from_table = _labels_by_name = _is_one_hot = False
    _other_columns: Mapping[str, NDArray[Any]] = {}
    """The text of those columns of a table that are neither scores nor labels."""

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
        ids: Any = None,
        paths: Any = None,
        origin: Origin | None = None,
        copies: Any = None,
    ) -> None:
        if (logits is None) == (probs is None):
            raise ValueError("Outputs needs exactly one of logits and probs")
        if is_frame(frame := probs if logits is None else logits):
            values, labels, classes = of_frame(frame, labels, classes)
            (logits, probs), self._from_table = (None, values) if logits is None else (values, None), True
        self.classes, self.views, self.origin = as_names(classes), as_names(views), origin
        labels, self._labels_by_name = numbered(labels, self.classes)
        self.logits = None if logits is None else checks.tensor("logits", logits).detach()
        self.probs = None if probs is None else checks.tensor("probs", probs).detach()
        values = values_of(self)
        if multilabel is None:
            multilabel = labels is not None and checks.is_multi_hot(labels, values)
            self._is_one_hot = multilabel and is_one_hot(checks.multi_hot(labels, values))
            multilabel = multilabel and not self._is_one_hot
        self.multilabel = checks.flag("multilabel", multilabel)
        kind = Kind(self.kind, self.multilabel)
        kind.check_values(values)

        self.labels = None if labels is None else kind.labels(labels, values)
        self.features = None if features is None else as_features(features, values)
        self.view_logits = (
            None if view_logits is None else as_view_logits(view_logits, values, self.multilabel)
        )
        self.units = None if units is None else as_units(units, values)
        self.copies = None if copies is None else checks.integers("copies", copies, len(values))
        self.per_row = {name: checks.per_row(name, value, values) for name, value in (per_row or {}).items()}
        self.ids = None if ids is None else _texts("ids", ids, len(values))
        self.paths = None if paths is None else _texts("paths", paths, len(values))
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
        texts = texts_of(self)
        places = (
            torch.arange(len(self), device="cpu")[rows.cpu() if isinstance(rows, Tensor) else rows].numpy()
            if texts or self._other_columns
            else ()
        )
        columns = {name: x[rows] for name, x in columns_of(self).items()}
        other = with_columns(self, columns, {name: x[places] for name, x in texts.items()})
        other._other_columns = {name: x[places] for name, x in self._other_columns.items()}
        return other

    def __repr__(self) -> str:
        shapes = (f"{name.removeprefix(PER_ROW)}={list(x.shape)}" for name, x in columns_of(self).items())
        return f"Outputs({', '.join(shapes)})"

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a NumPy .npz archive to exactly `path`. If that fails, an earlier file stays whole."""
        arrays: dict[str, Any] = {
            name: (value.float() if value.dtype == torch.bfloat16 else value).cpu().numpy()
            for name, value in columns_of(self).items()
        }
        arrays |= {name: np.array(names) for name in NAMES if (names := getattr(self, name)) is not None}
        arrays |= texts_of(self) | ({"multilabel": True} if self.multilabel else {})
        if self.origin is not None:
            arrays["model_origin"] = json.dumps(self.origin.stored_in(path).to_json())
        files.write_whole(path, lambda file: np.savez(file, format_version=FORMAT, **arrays))

    @classmethod
    def load(
        cls,
        path: str | os.PathLike[str],
        *,
        label_column: str | None = None,
        id_column: str | None = None,
        ignore_columns: Sequence[str] = (),
        unit_column: str | None = None,
    ) -> "Outputs":
        """Read what `save` wrote, an .npz with arrays named as the attributes, or a table. No code is run.

        The header of a .csv, .tsv or .parquet file names the classes, and its column `label` has the truth.
        Scores that all lie in [0, 1] are probabilities, and others logits. Rows with the same value in
        `unit_column` belong together.
        """
        if not is_table(path):
            outputs = cls(**arguments_in(files.read_npz(path), path))
            outputs.origin = outputs.origin and outputs.origin.read_from(path)
            return outputs
        arrays = table_arrays(path, Columns(label_column, id_column, ignore_columns, unit=unit_column), None)
        others = arrays.pop(OTHERS)
        return from_table(cls(**arrays), others)


def values_of(outputs: Outputs) -> Tensor:
    """The logits or the probabilities."""
    return getattr(outputs, outputs.kind)


def columns_of(outputs: Outputs) -> dict[str, Tensor]:
    """All that has a value for each row, under the names that a file uses."""
    fields = {name: x for name in TENSORS if (x := getattr(outputs, name)) is not None}
    return fields | {PER_ROW + name: x for name, x in outputs.per_row.items()}


def texts_of(outputs: Outputs) -> dict[str, NDArray[Any]]:
    return {name: x for name in TEXTS if (x := getattr(outputs, name)) is not None}


def with_columns(outputs: Outputs, columns: Mapping[str, Any], texts: Mapping[str, Any]) -> Outputs:
    """Outputs of the same kind, with other rows."""
    names = {"classes": outputs.classes, "views": outputs.views, "multilabel": outputs.multilabel}
    other = type(outputs)(**arguments_in({**columns, **names}, "Outputs"), **texts)
    vars(other).update({name: getattr(outputs, name) for name in _NOTES})
    return other


def from_table(outputs: Outputs, other_columns: Mapping[str, NDArray[Any]]) -> Outputs:
    """Note that the names of its classes are a header, and so say more than the order does."""
    outputs._from_table, outputs._other_columns = True, other_columns
    return outputs


def in_the_order_of(outputs: Outputs, classes: Sequence[str] | None) -> Outputs:
    """Outputs from a table or DataFrame with their columns matched to `classes` by name; others as given."""
    order = outputs.classes and classes and outputs._from_table and places_of(classes, outputs.classes)
    if not order or order == sorted(order):
        return outputs
    columns = columns_of(outputs)
    for name in {outputs.kind, "view_logits", PER_ROW + "allowed"} & columns.keys():
        columns[name] = columns[name][..., order]
    if (labels := outputs.labels) is not None:
        columns["labels"] = (
            labels[:, order] if outputs.multilabel else labels.new_tensor(order).argsort()[labels]
        )
        if not (outputs.multilabel or outputs._labels_by_name or outputs._is_one_hot):
            raise ValueError(
                "the columns are not in the order of the classes, so labels that are numbers could count "
                "either, and the wrong reading would give wrong names; give the labels by name, or put the "
                f"columns in the order {listed(classes or ())}"
            )
    matched = with_columns(outputs, columns, texts_of(outputs))
    matched.classes, matched._other_columns = as_names(classes), outputs._other_columns
    return matched


def _texts(name: str, value: Any, rows: int) -> NDArray[Any]:
    texts = np.asarray(value).astype(str)
    if texts.shape != (rows,):
        raise ValueError(f"{name} must have one entry for each of {rows} rows, got {list(texts.shape)}")
    return texts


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
