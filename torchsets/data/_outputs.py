"""`Outputs`: what a model gave for some rows, kept so that it need not run again."""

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
from torchsets.data._logs import LOG
from torchsets.data._origin import Origin
from torchsets.data._reading import FORMAT, NAMES, PER_ROW, TENSORS, TEXTS, Reading, arguments_in, read
from torchsets.data._roles import Given
from torchsets.data._tables import is_frame
from torchsets.taxonomy._matching import labels_of, listed
from torchsets.taxonomy._names import as_names


class Outputs:
    """A model's outputs on n rows, with their labels and whatever else is known of each row.

    Every method of a classifier that takes a loader also takes these. Tensors, arrays and lists all work as
    arguments, and each becomes an attribute of the same name. `outputs[rows]` selects rows.

    Args:
        logits: [n, N], averaged over any views and before any temperature. Give this, or `probs`, or
            `features` alone. A DataFrame is read as `load` reads it.
        probs: [n, N], for a model that ends in a softmax. A single column of either is for the second of
            two classes.
        labels: [n], the true classes, numbered from 0 or named as in `classes`. Multi-hot labels are [n, N].
        features: [n, D], the activations that a head or stage reads. Further dimensions are flattened.
            Without logits they may be any embeddings, from which `auto` learns the classes.
        view_logits: [n, V, N], the logits for each of V views of the input.
        classes: the names of the N classes, in label order.
        units: [n], integers or strings. Rows of one unit, such as a burst of photos, are not independent.
        per_row: named values, each [n, …], for the rules that declare them.
        views: the names of the V views. A classifier refuses views that are not its own.
        multilabel: whether each class has a probability of its own. Multi-hot labels imply that, unless
            every row has exactly one label.
        ids: [n], text by which to know each row.
        paths: [n], the file that each row came from.
        origin: the model that made the outputs, as `collect` notes it. `origin.weights` is a digest of its
            weights.
        copies: [n], a number that all versions of one example share, as `collect` finds them.
        form: None for whole rows of logits or probabilities, or else what `load` made them from, such as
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
        if (logits is None) == (probs is None) and (logits is not None or features is None):
            raise ValueError("Outputs needs exactly one of logits and probs, or else features alone")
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
        if logits is None and probs is None:
            if multilabel or view_logits is not None:
                raise ValueError("features alone take one true class a row and no view_logits; add logits")
            kind = Kind("features", False)
            values = kind.with_both_classes(checks.tensor("features", features).detach())
            self.features: Tensor | None = values
            kind.check_values(values)
            width = checks.MAX_CLASSES if self.classes is None else len(self.classes)
            by_class = values[:, :1].expand(-1, width)
        else:
            values = self._values
            # Two numbers without labels may as well be one row.
            rows = None if values.ndim == 0 or (values.shape == (2,) and labels is None) else len(values)
            by_class = values = Kind(self.kind, multilabel is True).with_both_classes(values, rows)
            setattr(self, self.kind, values)
            if multilabel is None and labels is not None and checks.is_multi_hot(labels, values):
                self._is_one_hot = is_one_hot(checks.multi_hot(labels, values))
                multilabel = not self._is_one_hot
            kind = Kind(self.kind, multilabel is not None and checks.flag("multilabel", multilabel))
            kind.check_values(values)
            self.features = None if features is None else as_features(features, values)
        self.multilabel = kind.multilabel
        self.labels = None if labels is None else kind.labels(labels, by_class)
        self.view_logits = (
            None if view_logits is None else as_view_logits(view_logits, values, self.multilabel)
        )
        self.units = None if units is None else as_units(units, values)
        self.copies = None if copies is None else checks.integers("copies", copies, len(values))
        self.per_row = {name: checks.per_row(name, value, values) for name, value in (per_row or {}).items()}
        self.ids = None if ids is None else _as_texts("ids", ids, len(values))
        self.paths = None if paths is None else _as_texts("paths", paths, len(values))
        views_held = 0 if self.view_logits is None else self.view_logits.shape[1]
        if self.views is not None and len(self.views) != views_held and self.kind != "features":
            raise ValueError(f"views has {len(self.views)} names, but view_logits holds {views_held} views")
        if self.classes is not None:
            checks.same_classes(by_class.shape[1], len(self.classes), "the list `classes`")

    @property
    def kind(self) -> str:
        """Which of "logits" and "probs" is held, or "features" if neither is."""
        return "logits" if self.logits is not None else "features" if self.probs is None else "probs"

    @property
    def _values(self) -> Tensor:
        """The logits or the probabilities, whichever are held, or else the features."""
        return getattr(self, self.kind)

    @property
    def _class_count(self) -> int:
        """N. With features alone and no names, the labels may not show all classes."""
        if self.kind != "features":
            return self._values.shape[1]
        return len(self.classes or ()) or (
            0 if self.labels is None else 1 + max(self.labels.tolist(), default=0)
        )

    def _columns(self) -> dict[str, Tensor]:
        """Every tensor with an entry for each row, under the name that it has in a file."""
        fields = {name: x for name in TENSORS if (x := getattr(self, name)) is not None}
        return fields | {PER_ROW + name: x for name, x in self.per_row.items()}

    def _texts(self) -> dict[str, NDArray[Any]]:
        """The ids and the paths, as far as they are known."""
        return {name: x for name in TEXTS if (x := getattr(self, name)) is not None}

    def _with(
        self, columns: Mapping[str, Any], texts: Mapping[str, Any], classes: Sequence[str] | None = None
    ) -> "Outputs":
        """Outputs of the same kind and origin, with other rows or other `classes`."""
        names = {"classes": classes or self.classes, "views": self.views, "multilabel": self.multilabel}
        other = type(self)(**arguments_in({**columns, **names}, "Outputs"), **texts)
        other.origin, other.form = self.origin, self.form
        other._reading, other._is_one_hot = self._reading, self._is_one_hot
        return other

    def __len__(self) -> int:
        return len(self._values)

    def __getitem__(self, rows: Any) -> "Outputs":
        """The rows that a slice, a list of indices or a boolean [n] selects."""
        if isinstance(rows, int):
            raise TypeError(f"Outputs takes a slice or a list of rows, got {rows}; write outputs[[{rows}]]")
        texts = self._texts()
        places: Any = ()
        if texts or self._other_columns:
            index = rows.cpu() if isinstance(rows, Tensor) else rows
            places = torch.arange(len(self), device="cpu")[index].numpy()
        columns = {name: x[rows] for name, x in self._columns().items()}
        other = self._with(columns, {name: x[places] for name, x in texts.items()})
        other._other_columns = {name: x[places] for name, x in self._other_columns.items()}
        return other

    def __repr__(self) -> str:
        shapes = (f"{name.removeprefix(PER_ROW)}={list(x.shape)}" for name, x in self._columns().items())
        return f"Outputs({', '.join(shapes)})"

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a NumPy .npz archive to exactly `path`. If that fails, an earlier file stays whole."""
        arrays: dict[str, Any] = {
            name: (value.float() if value.dtype == torch.bfloat16 else value).cpu().numpy()
            for name, value in self._columns().items()
        }
        arrays |= {name: np.array(names) for name in NAMES if (names := getattr(self, name)) is not None}
        arrays |= self._texts() | ({"multilabel": True} if self.multilabel else {})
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
            outputs: what the scores are, as for `SetClassifier`. By default it is inferred from
                their values.
            trust: the checks to skip, as for `SetClassifier`. "columns" and "logits" concern reading.

        Examples:
            >>> import pathlib
            >>> _ = pathlib.Path("scores.csv").write_text("cat,dog,label\\n0.9,0.1,cat\\n0.2,0.8,dog")
            >>> ts.Outputs.load("scores.csv").classes
            ('cat', 'dog')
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
    """Read a file or a DataFrame. `Outputs.load`, the classifier and the command line all call this."""
    found, name = read(source, given), "the DataFrame" if is_frame(source) else source
    if given.kind is not None and given.kind.multilabel:
        found.arguments["multilabel"] = True
    try:
        outputs = made_as(**found.arguments)
    except (ValueError, TypeError) as error:
        raise (TypeError if isinstance(error, TypeError) else ValueError)(f"{name}: {error}") from error
    outputs._reading, outputs._other_columns = found.reading, found.others
    outputs._some_labels = found.some_labels
    if outputs.form == LOG:
        return outputs
    if given.kind is not None and given.kind.field == "features":
        return features_of(outputs, given.classes, name)
    if given.kind is not None and outputs.kind != given.kind.field:
        raise ValueError(
            f"{name} holds {outputs.kind}, but the predictor takes {given.kind.field}; fit one on "
            f"{outputs.kind}, "
            f'with outputs="{Kind(outputs.kind, given.kind.multilabel).name}", or give it {given.kind.field}'
        )
    return outputs


def features_of(outputs: Outputs, classes: Sequence[str] | None, name: object = "the Outputs") -> Outputs:
    """The rows without their scores, and with their labels matched to `classes` by name."""
    if outputs.features is None:
        raise ValueError(
            f"there are no features in {name}, and the classes are learned from those; give an array named "
            "features, as collect writes it, or Outputs(features=…)"
        )
    own = outputs.classes
    if outputs.kind == "features" and (classes is None or own == tuple(classes)):
        return outputs

    def matched(labels: Tensor | None) -> Tensor | None:
        if labels is None or labels.ndim > 1 or not (own and classes) or own == tuple(classes):
            return labels
        names = [own[label] for label in labels[labels >= 0].unique().tolist()]
        found = labels_of(names, classes, "labels", f"The classes are {listed(classes)}")
        return labels.new_tensor([*(found.get(x, -1) for x in own), -1])[labels]

    columns = {
        key: x for key, x in outputs._columns().items() if key not in ("logits", "probs", "view_logits")
    }
    other = outputs._with(columns | {"labels": matched(outputs.labels)}, outputs._texts(), classes)
    other.form, other._other_columns = None, outputs._other_columns
    other._some_labels = matched(outputs._some_labels)
    return other


def in_the_order_of(outputs: Outputs, classes: Sequence[str] | None) -> Outputs:
    """Match the classes of outputs from a table to `classes`, by name. Other outputs are unchanged."""
    reading, own, columns = outputs._reading, outputs.classes, outputs._columns()
    is_from_table = reading.header or reading.list_length is not None
    if not (is_from_table and classes and own) or own == tuple(classes):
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
            label_order = "columns" if outputs._is_one_hot else label_order
            columns["labels"] = in_class_order(labels, order, label_order, classes)
    else:
        remedy = f"The classes are {listed(classes)}"
        places = torch.tensor([*labels_of(own, classes, "the listed classes", remedy).values()], device="cpu")
        values = columns[outputs.kind]
        if form == _forms.TOP_CLASS:
            values = values.where(top_class(values), math.nan)
        values = values.new_full((len(values), len(classes)), math.nan).index_copy(1, places, values)
        if form is not None or len(own) < len(classes):
            values, form = _forms.filled(values, reading.list_length or 0, outputs.kind)
        columns[outputs.kind] = values
        if labels is not None and label_order != "classes":
            columns["labels"] = places[labels]
    matched = outputs._with(columns, outputs._texts(), classes)
    matched.form, matched._other_columns = form, outputs._other_columns
    matched._reading = replace(reading, header=None, list_length=None)
    return matched


def as_lists(outputs: Outputs) -> Outputs:
    """Read rows that have only a top class as lists that happen to have the length 1."""
    values = outputs._values
    other = outputs._with(outputs._columns() | {outputs.kind: top_class(values).to(values)}, outputs._texts())
    other.form, other._other_columns = _forms.LISTS, outputs._other_columns
    return other


def _as_texts(name: str, value: Any, rows: int) -> NDArray[Any]:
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
