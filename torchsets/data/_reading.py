"""The one reader: from any file or DataFrame to the arguments of `Outputs`."""

import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from torch import Tensor

from torchsets._core import checks, files
from torchsets._core.errors import warn
from torchsets.data import _forms, _logs, _wide
from torchsets.data._kinds import Kind
from torchsets.data._labels import LabelTable, as_labels, in_class_order, read_labels
from torchsets.data._lists import as_matrix
from torchsets.data._origin import Origin
from torchsets.data._roles import Given
from torchsets.data._shapes import Scores, Table
from torchsets.data._tables import as_text, is_frame, is_table, read_table
from torchsets.taxonomy._matching import as_label, listed
from torchsets.taxonomy._names import as_names

FORMAT = 1
TENSORS = ("logits", "probs", "labels", "features", "view_logits", "units", "copies")
NAMES = ("classes", "views")
TEXTS = ("ids", "paths")
PER_ROW = "per_row."


@dataclass(frozen=True)
class Reading:
    """How some outputs were read, for those who match them to a classifier's classes later.

    Attributes:
        roles: what was understood, in one line.
        header: the names of the classes' columns, if they came from a table that has one for each.
        list_length: if they came from lists, how many classes each has, or 0 if that varies.
        label_order: what the labels count: the "columns" here, or a classifier's "classes". None if unknown.
    """

    roles: str = ""
    header: Sequence[str] | None = None
    list_length: int | None = None
    label_order: str | None = None


@dataclass
class Found:
    """The `arguments` of `Outputs`, and what else is known.

    Attributes:
        others: the text of those columns that may yet prove to be units or labels.
        some_labels: [n], with −1 for a row without one, where that was allowed and some rows have none.
    """

    arguments: dict[str, Any]
    reading: Reading = Reading()
    others: Mapping[str, Any] = field(default_factory=dict)
    some_labels: Tensor | None = None


def read(source: Any, given: Given) -> Found:
    """Read a file or a DataFrame. A refusal begins with the name of the file."""
    if is_table(source) and hasattr(given.labels, "to_frame"):  # The index of a Series may hold ids.
        given = replace(given, labels=given.labels.to_frame(given.label or "label"))
    is_apart = isinstance(given.labels, str | os.PathLike) or is_frame(given.labels)
    apart = read_labels(given.labels, given) if is_apart and given.labelled else None
    if not is_table(source):
        return _of_arrays(source, given, apart)
    try:
        return _of_table(source, given, apart)
    except ValueError as error:
        raise ValueError(str(error) if is_frame(source) else f"{source}: {error}") from error


def arguments_in(arrays: dict[str, Any], path: object) -> dict[str, Any]:
    """The arguments of `Outputs` in the arrays of a file."""
    if (version := checks.tensor("format_version", arrays.pop("format_version", FORMAT)).max()) > FORMAT:
        raise ValueError(
            f"{path} has the newer format {version}, and this version reads up to {FORMAT}; upgrade torchsets"
        )
    names = list(arrays)
    known = {name: arrays.pop(name) for name in (*TENSORS, *NAMES) if name in arrays}
    rows = np.shape(_main_array(known))[:1]
    known |= {name: arrays.pop(name) for name in TEXTS if name in arrays and np.shape(arrays[name]) == rows}
    if "model_origin" in arrays:
        known["origin"] = Origin.from_json(json.loads(str(arrays.pop("model_origin"))))
    if (form := arrays.pop("score_form", None)) is not None:
        known["form"] = str(form)
    multilabel = bool(arrays.pop("multilabel")) if "multilabel" in arrays else None
    per_row = {key.removeprefix(PER_ROW): arrays.pop(key) for key in [*arrays] if key.startswith(PER_ROW)}
    # Beside features alone, an array of another name may be the scores.
    if "logits" not in known and "probs" not in known and (arrays or "features" not in known):
        raise ValueError(
            f"{path} has no array named logits or probs, only {names}; rename them or, on the command "
            "line, pick them with --scores NAME and --label-column NAME"
        )
    if arrays:
        warn(f"{path}: ignoring the arrays {list(arrays)}; the known ones are {[*TENSORS, *NAMES, *TEXTS]}")
    return known | {"per_row": per_row, "multilabel": multilabel}


def _main_array(arguments: Mapping[str, Any]) -> Any:
    return next((arguments[name] for name in ("logits", "probs", "features") if name in arguments), None)


def _of_arrays(path: files.Name, given: Given, apart: LabelTable | None) -> Found:
    arrays = files.read_arrays(path)
    _require_named(given, list(arrays), apart, f"{path} has no array")
    for key, name in {"labels": given.label, "units": given.unit, "ids": given.id}.items():
        if name in arrays:
            arrays[key] = arrays[name] if key == "units" and name == given.id else arrays.pop(name)
    for name in given.ignore:
        arrays.pop(name, None)
    rest = [name for name in arrays if name not in ("labels", "units")]
    # An array of any name holds the scores if it is alone, or beside labels that are named or not needed.
    is_lone = len(rest) == 1 and rest[0] not in ("format_version", "features")
    is_lone &= len(arrays) == 1 or given.label is not None or not given.labelled
    name, learns = given.scores or (rest[0] if is_lone else None), given.kind == Kind.named("features")
    if learns and name not in (None, "logits", "probs"):
        arrays["features"] = arrays.pop(name)
    elif name in ("logits", "probs"):
        arrays.pop("probs" if name == "logits" else "logits", None)
    elif name is not None:
        values = checks.tensor(str(path), arrays.pop(name))
        arrays = {key: x for key, x in arrays.items() if key not in ("logits", "probs")}
        kind, arrays["score_form"] = _forms.of_array(values, given.kind)
        arrays[kind] = values
    found = Found(arguments_in(arrays, path))
    arguments = found.arguments
    if origin := arguments.get("origin"):
        arguments["origin"] = origin.read_from(path)
    shape, has_scores = np.shape(_main_array(arguments)), "logits" in arguments or "probs" in arguments
    if learns and has_scores and given.labels is not None and "features" in arguments:
        # The labels are the user's own, whichever classes the model has.
        for key in ("logits", "probs", "view_logits", "classes"):
            arguments.pop(key, None)
        has_scores = False
    labels = arguments.pop("labels", None) if given.labels is None else given.labels
    if apart is not None and shape:
        keys = {name: arguments[name].astype(str) for name in TEXTS if name in arguments}
        labels = _joined(apart, keys, shape[0], str(path), given, found)
        found.reading = Reading(f"in {apart.source}, {apart.roles or 'labels'}")
    if given.classes and (_is_text(labels) or not has_scores or shape[1:] == (len(given.classes),)):
        arguments.setdefault("classes", given.classes)
    elif not has_scores and (names := _names_in(labels)):
        arguments.setdefault("classes", names)
    if given.labelled and labels is not None:
        try:
            _set_labels(found, as_labels(labels, as_names(arguments.get("classes")), given)[0], given)
        except ValueError as error:
            raise ValueError(f"{path}: {error}") from error
    return found


def _of_table(source: Any, given: Given, apart: LabelTable | None) -> Found:
    columns = read_table(source, given.has_role)
    logged: dict[str, Any] = {}
    if _logs.is_log(columns):
        columns, given, logged = _logs.split_log(columns, given)
    table = Table(columns, given)
    _require_named(replace(given, scores=None), table.roles, apart, "it has no column")
    texts = {"ids": table.text_of(table.ids), "paths": table.text_of(table.paths)}
    texts["units"] = table.text_of(table.units, "its unit")
    found = Found({name: x for name, x in texts.items() if x is not None})
    labels = table.label_cells() if given.labels is None else given.labels
    if apart is not None:
        keys = {x.name: table.text_of(x) for x in (table.ids, table.paths) if x}
        if shared := table.roles.named(apart.id_name or None):
            keys = {shared.name: table.text_of(shared)}
        if apart.ids is None or not keys:
            _require_same_order(table.text_of(table.roles.index), apart)
        labels = _joined(apart, keys, len(table.first_lines), "the scores", given, found)
    if not given.labelled or (_is_text(labels) and not any(np.ravel(labels))):
        labels = None
    if given.kind == Kind.named("features"):
        if table.features is None:
            raise ValueError(
                "it has no column named features, with a list of numbers in each row, to learn from"
            )
        found.arguments["features"] = as_matrix(table.features)[table.first_lines]
        found.arguments["classes"] = classes = given.classes or _names_in(labels)
        if labels is not None:
            _set_labels(found, as_labels(labels, classes, given)[0], given)
        found.others = table.other_columns() | dict(found.others)
        return found
    distinct = set(labels.tolist() if hasattr(labels, "tolist") else labels) if np.ndim(labels) == 1 else ()
    scores = table.scores(sorted(set(map(as_text, distinct)) - {""}))
    label_order = given.label_order
    if labels is not None:
        labels, label_order = _labels_for(scores, labels, given)
        _set_labels(found, labels, given)
    is_multilabel = given.kind.multilabel if given.kind else False
    is_multilabel |= labels is not None and labels.ndim == 2 and bool((labels.sum(1) != 1).any())
    if "columns" not in given.trust and not is_multilabel:
        _require_classes(scores, labels, given)
    kind, values, form = _forms.of_table(scores.values, scores.list_length, given, is_multilabel)
    found.arguments |= {kind: values, "classes": scores.classes, "form": form} | logged
    if table.features is not None:
        found.arguments["features"] = as_matrix(table.features)[table.first_lines]
    found.others = table.other_columns() | dict(found.others)
    names = f" ({listed(scores.classes)})" if scores.classes else ""
    said = [
        f"{_forms.title(kind, form)} for {max(2, values.shape[1])} classes{names}",
        table.roles.description(),
    ]
    said += [f"in {apart.source}, {apart.roles or 'labels'}"] if apart else []
    header = scores.header if scores.header and any(scores.header) else None
    found.reading = Reading("; ".join(filter(None, said)), header, scores.list_length, label_order)
    return found


def _require_classes(scores: Scores, labels: Tensor | None, given: Given) -> None:
    """Refuse columns that were taken for classes only because they hold numbers, and that may be none."""
    if scores.header is None:
        return
    (rows, width), counts = scores.values.shape, None
    if labels is not None and labels.shape == (rows,) and 0 <= int(labels.max()) < width:
        counts = np.bincount(labels[labels >= 0].long().cpu(), minlength=width)
    if not scores.are_sure and len(given.classes or ()) != width:
        _wide.require_only_classes(scores.values, scores.header, counts)
    if all(not name or any(map(str.isdecimal, name)) for name in scores.header):
        _wide.refuse_ranks(scores.values, scores.header, counts)


def _labels_for(scores: Scores, labels: Any, given: Given) -> tuple[Tensor, str | None]:
    """The labels as numbers for the columns of `scores`, and what they would count in any other order."""
    if _is_text(labels) and scores.classes and scores.header and any(scores.header):
        # They may have the prefix that was dropped.
        whole = dict(zip(scores.header, scores.classes, strict=True))
        if all(x in whole for x in set(np.ravel(labels)) - {""}) and len(whole) == len(scores.header):
            labels = np.array([whole.get(x, x) for x in labels], dtype=object)
    numbers, are_names = as_labels(labels, scores.classes, given)
    if are_names or scores.order is None:
        return numbers, "columns" if are_names else given.label_order
    return in_class_order(numbers, scores.order, given.label_order, scores.classes or ()), "columns"


def _set_labels(found: Found, labels: Tensor, given: Given) -> None:
    if given.some_labelled and bool((labels == -1).any()):
        found.some_labels = labels
    else:
        found.arguments["labels"] = labels


def _joined(
    apart: LabelTable, keys: Mapping[str, Any], count: int, what: str, given: Given, found: Found
) -> Any:
    """The labels of `count` rows, by the first of their `keys` or else in order. `found` gets the rest."""
    if apart.ids is not None and keys:
        apart = apart.joined_to(next(iter(keys.values())), what, not given.some_labelled)
    elif len(apart.labels) != count:
        raise ValueError(
            f"{apart.source} has {len(apart.labels)} labels for the {count} rows of {what}; list one for "
            "each row, in their order, or give both a column named id"
        )
    elif apart.ids is not None:
        found.arguments["ids"] = apart.ids
    if apart.units is not None:
        found.arguments["units"] = apart.units
    found.others = apart.others
    return apart.labels


def _require_same_order(index: Any, apart: LabelTable) -> None:
    """Refuse to take labels in order where the `index` [n] of the scores shows them to be in another."""
    other = apart.index if apart.ids is None else apart.ids
    if index is None or other is None or list(index) in (list(other), list(map(str, range(len(index))))):
        return
    if sorted(index) == sorted(other):
        raise ValueError(
            f"the scores and {apart.source} number the same rows in different orders, so labels that are "
            "taken in order may belong to other rows; name that column id in both to join them, as with "
            'rename_axis("id"), or drop it from the scores to take the labels in order'
        )


def _require_named(given: Given, own: Any, apart: LabelTable | None, lack: str) -> None:
    """Refuse an option that names nothing in the input, nor in its table of labels."""
    named = [("--label-column", given.label if given.labelled else None), ("--id-column", given.id)]
    named += [("--unit-column", given.unit), ("--prediction-column", given.prediction)]
    named += [("--scores", given.scores), *(("--ignore-column", name) for name in given.ignore)]
    beside = [name.casefold() for name in apart.names] if apart else []
    for option, name in named:
        if name is not None and name not in own and name.casefold() not in beside:
            raise ValueError(f"{lack} {name!r} for {option}, only {listed(list(own))}")


def _names_in(labels: Any) -> list[str] | None:
    """The classes in alphabetical order, if the labels are names and not numbers."""
    names = sorted(set(map(as_text, np.ravel(labels).tolist())) - {""}) if _is_text(labels) else []
    return names if any(as_label(x) is None for x in names) else None


def _is_text(labels: Any) -> bool:
    return labels is not None and not isinstance(labels, Tensor) and np.asarray(labels).dtype.kind in "USO"
