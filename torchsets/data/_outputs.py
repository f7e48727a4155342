"""One pass of a model, kept."""

import json
import math
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from torchsets._core import checks, files
from torchsets._core.arithmetic import top_class
from torchsets._core.checks import AT_ONCE, Checker
from torchsets._core.chunks import check_rows
from torchsets._core.errors import trust_setting
from torchsets._core.grouping import as_units
from torchsets.data import _forms, _wide
from torchsets.data._kinds import Kind, is_one_hot
from torchsets.data._labels import as_labels, in_class_order
from torchsets.data._origin import Origin
from torchsets.data._reading import FORMAT, NAMES, PER_ROW, TENSORS, TEXTS, Reading, arguments_in, read
from torchsets.data._roles import Given
from torchsets.data._tables import is_frame
from torchsets.taxonomy._matching import labels_of, listed
from torchsets.taxonomy._names import as_names

_NOTES = ("origin", "form", "_reading", "_is_one_hot")


class Outputs:
    """A model's outputs on n rows. Tensors, arrays and lists all work; `outputs[rows]` selects rows.

    Attributes:
        logits: [n, N], averaged over views, before temperature. Give either this or `probs`. A DataFrame is
            read as by `load`.
        probs: [n, N], for a model that ends in a softmax. One column of either is for the second of two
            classes.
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
        form: None for whole rows of logits or probabilities. Else what `load` made them from, such as
            "similarities" or "top 5". A classifier takes only the form that it was calibrated on.

    Examples:
        >>> ts.Outputs(logits=[[2.0, 0.0], [0.0, 1.0]], labels=[0, 1]).save("rows.npz")
        >>> ts.Outputs.load("rows.npz").labels
        tensor([0, 1])
    """

    _reading, _is_one_hot = Reading(), False
    _some_labels: Tensor | None = None
    """[n], with −1 for a row that has none, if a log was read in which only some rows have labels yet."""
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
        form: str | None = None,
    ) -> None:
        if (logits is None) == (probs is None):
            raise ValueError("Outputs needs exactly one of logits and probs")
        self.classes, self.views, self.origin, self.form = as_names(classes), as_names(views), origin, form
        if is_frame(frame := probs if logits is None else logits):
            kind = Kind("probs" if logits is None else "logits", bool(multilabel))
            order = None if classes is None else "classes"
            given = Given(
                labels=labels, classes=self.classes, label_order=order, kind=kind, trust=("logits",)
            )
            found: Any = outputs_from(frame, given)
            logits, probs, labels, self.classes = found.logits, found.probs, found.labels, found.classes
            own = ((ids, found.ids), (paths, found.paths), (features, found.features), (units, found.units))
            ids, paths, features, units = (other if x is None else x for x, other in own)
            self.form, self._reading, self._other_columns = found.form, found._reading, found._other_columns
            self._is_one_hot = found._is_one_hot
        elif labels is not None and self.classes is not None:
            labels = as_labels(labels, self.classes, Given())[0]
        self.logits = None if logits is None else checks.tensor("logits", logits).detach()
        self.probs = None if probs is None else checks.tensor("probs", probs).detach()
        values = values_of(self)
        # Two numbers without labels may as well be one row.
        rows = None if values.ndim == 0 or (values.shape == (2,) and labels is None) else len(values)
        values = Kind(self.kind, multilabel is True).with_both_classes(values, rows)
        setattr(self, self.kind, values)
        if multilabel is None and labels is not None and checks.is_multi_hot(labels, values):
            self._is_one_hot = is_one_hot(checks.multi_hot(labels, values))
            multilabel = not self._is_one_hot
        self.multilabel = multilabel is not None and checks.flag("multilabel", multilabel)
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
        if self.form is not None:
            arrays["score_form"] = self.form
        if self.origin is not None:
            arrays["model_origin"] = json.dumps(self.origin.stored_in(path).to_json())
        files.write_whole(path, lambda file: np.savez(file, format_version=FORMAT, **arrays))

    @classmethod
    def load(
        cls,
        path: Any,
        *,
        label_column: str | None = None,
        id_column: str | None = None,
        ignore_columns: Sequence[str] = (),
        unit_column: str | None = None,
        prediction_column: str | None = None,
        scores: str | None = None,
        labels: Any = None,
        label_order: str | None = None,
        classes: Sequence[str] | None = None,
        outputs: str | None = None,
        trust: Iterable[str] = (),
    ) -> "Outputs":
        """Read what `save` wrote, a file of arrays, a table or a DataFrame, as the command line does.

        Columns get their roles from their names, as the manual's page on tables shows. Where two readings are
        possible, a refusal names the argument for each. No code is run.

        Args:
            path: an .npz, .npy, .pt, .safetensors, .csv, .tsv, .parquet or .json file, or a DataFrame.
            label_column, id_column: the column or array with the true class, and with each row's id.
            ignore_columns: columns to leave out.
            unit_column: rows with the same value there belong together.
            prediction_column: the column with the class that a row's one score is for.
            scores: the array or column with the scores, or the prefix of their columns.
            labels: a file or DataFrame of labels, which is joined by id if both have one; or the labels.
            label_order: whether labels that are numbers count the "columns" of scores or the "classes".
            classes: their names in label order. Columns are matched to them by name.
            outputs: what the scores are, as for `SetClassifier`. By default their values tell.
            trust: as for `SetClassifier`. "columns" and "logits" concern reading.
        """
        if label_order not in (None, "columns", "classes"):
            raise ValueError(f'label_order must be "columns" or "classes", got {label_order!r}')
        given = Given(
            label=label_column,
            id=id_column,
            ignore=[ignore_columns] if isinstance(ignore_columns, str) else ignore_columns,
            unit=unit_column,
            prediction=prediction_column,
            scores=scores,
            labels=labels,
            label_order=label_order,
            classes=as_names(classes),
            kind=None if outputs is None else Kind.named(outputs),
            trust=trust_setting(trust),
        )
        return outputs_from(path, given, cls)


def outputs_from(source: Any, given: Given, made_as: type[Outputs] = Outputs) -> Outputs:
    """The one way in for a file or a DataFrame."""
    found, name = read(source, given), "the DataFrame" if is_frame(source) else source
    if given.kind is not None and given.kind.multilabel:
        found.arguments["multilabel"] = True
    try:
        outputs = made_as(**found.arguments)
    except (ValueError, TypeError) as error:
        raise (TypeError if isinstance(error, TypeError) else ValueError)(f"{name}: {error}") from error
    if given.kind is not None and outputs.kind != given.kind.field:
        raise ValueError(
            f"{name} holds {outputs.kind}, but the predictor takes {given.kind.field}; fit one on "
            f"{outputs.kind}, "
            f'with outputs="{Kind(outputs.kind, given.kind.multilabel).name}", or give it {given.kind.field}'
        )
    outputs._reading, outputs._other_columns, outputs._some_labels = (
        found.reading,
        found.others,
        found.some_labels,
    )
    return outputs


def values_of(outputs: Outputs) -> Tensor:
    """The logits or the probabilities."""
    return getattr(outputs, outputs.kind)


def columns_of(outputs: Outputs) -> dict[str, Tensor]:
    """All that has a value for each row, under the names that a file uses."""
    fields = {name: x for name in TENSORS if (x := getattr(outputs, name)) is not None}
    return fields | {PER_ROW + name: x for name, x in outputs.per_row.items()}


def texts_of(outputs: Outputs) -> dict[str, NDArray[Any]]:
    return {name: x for name in TEXTS if (x := getattr(outputs, name)) is not None}


def with_columns(
    outputs: Outputs,
    columns: Mapping[str, Any],
    texts: Mapping[str, Any],
    classes: Sequence[str] | None = None,
) -> Outputs:
    """Outputs of the same kind, with other rows or `classes`."""
    names = {"classes": classes or outputs.classes, "views": outputs.views, "multilabel": outputs.multilabel}
    other = type(outputs)(**arguments_in({**columns, **names}, "Outputs"), **texts)
    vars(other).update({name: getattr(outputs, name) for name in _NOTES})
    return other


def in_the_order_of(outputs: Outputs, classes: Sequence[str] | None) -> Outputs:
    """Outputs from a table with their classes matched by name to a classifier's; others as they are."""
    reading, own, columns = outputs._reading, outputs.classes, columns_of(outputs)
    if not (classes and own and (reading.header or reading.list_length is not None)) or own == tuple(classes):
        return outputs
    labels, form, label_order = outputs.labels, outputs.form, reading.label_order
    if reading.header:
        given = Given(classes=classes)
        order = _wide.columns_of_classes(reading.header, given) or _wide.columns_of_classes(own, given)
        if order is None and _wide.are_placeholders(classes):
            return outputs
        if order is None:
            raise _wide.not_the_classes(own, classes)
        for name in {outputs.kind, "view_logits", PER_ROW + "allowed"} & columns.keys():
            columns[name] = columns[name][..., order]
        if labels is not None:
            columns["labels"] = in_class_order(
                labels, order, "columns" if outputs._is_one_hot else label_order, classes
            )
    else:
        remedy = f"The classes are {listed(classes)}"
        places = torch.tensor([*labels_of(own, classes, "the listed classes", remedy).values()], device="cpu")
        values = columns[outputs.kind]
        if form == _forms.TOP_CLASS:
            values = values.where(top_class(values), math.nan)
        columns[outputs.kind] = values.new_full((len(values), len(classes)), math.nan).index_copy(
            1, places, values
        )
        if form is not None or len(own) < len(classes):
            columns[outputs.kind], form = _forms.filled(
                columns[outputs.kind], reading.list_length or 0, outputs.kind
            )
        if labels is not None and label_order != "classes":
            columns["labels"] = places[labels]
    matched = with_columns(outputs, columns, texts_of(outputs), classes)
    matched.form, matched._other_columns = form, outputs._other_columns
    matched._reading = replace(reading, header=None, list_length=None)
    return matched


def as_lists(outputs: Outputs) -> Outputs:
    """Rows with only a top class, as lists of any length would have them."""
    values = values_of(outputs)
    other = with_columns(
        outputs, columns_of(outputs) | {outputs.kind: top_class(values).to(values)}, texts_of(outputs)
    )
    other.form, other._other_columns = _forms.LISTS, outputs._other_columns
    return other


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
