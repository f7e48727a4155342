"""From a file of outputs, of any type, to the arguments of `Outputs`."""

import csv
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from torchsets._core import checks, files
from torchsets._core.chunks import by_class_rows
from torchsets._core.errors import warn
from torchsets.data._kinds import Kind
from torchsets.data._origin import Origin
from torchsets.data._tables import Columns, read_table
from torchsets.taxonomy._matching import as_label, listed
from torchsets.taxonomy._names import places_of

FORMAT = 1
TENSORS = ("logits", "probs", "labels", "features", "view_logits", "units", "copies")
NAMES = ("classes", "views")
TEXTS = ("ids", "paths")
PER_ROW = "per_row."


def arguments_in(arrays: dict[str, Any], path: object) -> dict[str, Any]:
    """The arguments of `Outputs` in the arrays of a file."""
    if (version := checks.tensor("format_version", arrays.pop("format_version", FORMAT)).max()) > FORMAT:
        raise ValueError(
            f"{path} has the newer format {version}, and this version reads up to {FORMAT}; upgrade torchsets"
        )
    if "logits" not in arrays and "probs" not in arrays:
        raise ValueError(
            f"{path} has no array named logits or probs, only {list(arrays)}; rename them or, on the command "
            "line, pick them with --scores NAME and --label-column NAME"
        )
    known = {name: arrays.pop(name) for name in (*TENSORS, *NAMES) if name in arrays}
    rows = np.shape(known["logits" if "logits" in known else "probs"])[:1]
    known |= {name: arrays.pop(name) for name in TEXTS if name in arrays and np.shape(arrays[name]) == rows}
    if "model_origin" in arrays:
        known["origin"] = Origin.from_json(json.loads(str(arrays.pop("model_origin"))))
    multilabel = bool(arrays.pop("multilabel")) if "multilabel" in arrays else None
    per_row = {key.removeprefix(PER_ROW): arrays.pop(key) for key in [*arrays] if key.startswith(PER_ROW)}
    if arrays:
        warn(f"{path}: ignoring the arrays {list(arrays)}; the known ones are {[*TENSORS, *NAMES, *TEXTS]}")
    return known | {"per_row": per_row, "multilabel": multilabel}


def table_arrays(
    path: files.Name, given: Columns, kind: Kind | None, labelled: bool = True
) -> dict[str, Any]:
    """A table under the names of `Outputs`. `kind` is what the scores should be, if that is known."""
    try:
        arrays = read_table(path, given)
        if "labels" in arrays and (not labelled or (blank := arrays["labels"] == "").all()):
            del arrays["labels"]
        elif "labels" in arrays and blank.any():
            raise ValueError(f"row {blank.argmax()} has no label; drop the rows without one")
        values = checks.floats("the scores", arrays.pop(""))
        if kind is None or not kind.multilabel:
            _refuse_other_numbers(values, arrays.get("classes"), given.classes)
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from error
    field = "probs" if _mostly(checks.in_unit_range, values) else "logits"
    if kind is not None and (kind.multilabel or kind.field == "probs"):
        field = kind.field
    return {field: values, **arrays} | ({"labels": _numbered(arrays)} if "labels" in arrays else {})


def name_columns(arrays: dict[str, Any], classes: Sequence[str]) -> None:
    """Give the columns of a table the names in `classes`, where its header is missing or has their labels."""
    header = list(arrays.get("classes", classes))
    checks.same_classes(
        arrays["probs" if "probs" in arrays else "logits"].shape[1], len(classes), "the list of classes"
    )
    if places_of(classes, header) is not None:
        arrays["classes"] = header
    elif (labels := places_of(header, [str(label) for label in range(len(classes))])) is not None:
        arrays["classes"] = [classes[label] for label in labels]
    else:
        raise ValueError(
            f"it has the columns {listed([name for name in header if name not in classes] or header)}, but "
            f"the classes are {listed([name for name in classes if name not in header] or classes)}; spell "
            "both alike, and keep columns of one name in their places"
        )


def are_names(labels: Any) -> bool:
    return isinstance(labels, np.ndarray) and labels.dtype.kind in "US"


def read_labels(path: files.Name, label: str | None, unit: str | None) -> dict[str, Any]:
    """The "labels" in an array, or in text with one on each line.

    If the file has an array or a column named `unit`, that gives the "units". Such a table may have "ids".
    """
    if Path(path).suffix.lower() not in (".txt", ".csv", ".tsv"):
        found = files.read_arrays(path)
        if "labels" not in found and len(found) != 1:
            raise ValueError(f"{path} has no array named labels, only {list(found)}")
        units = {"units": found[unit]} if unit in found else {}
        return {"labels": found.get("labels", next(iter(found.values())))} | units
    lines = files.read_text(path).strip().splitlines() or [""]
    rows = csv.reader(lines, delimiter=max(",;\t", key=lines[0].count), skipinitialspace=True)
    header = [cell.strip().lower() for cell in next(rows, [])]
    if unit is None or unit.lower() not in header:
        lines = [line.strip().strip('"') for line in lines]
        return {"labels": _numbered({"labels": lines[header in (["label"], ["labels"]) :]})}
    cells = [[cell.strip() for cell in row] for row in rows if any(row)]
    names = {"labels": (label or "label").lower(), "units": unit.lower(), "ids": "id"}
    places = {key: header.index(name) for key, name in names.items() if name in header}
    if "labels" not in places or not all(len(row) == len(header) and row[places["units"]] for row in cells):
        raise ValueError(
            f"{path} needs a column named {label or 'label'}, and a label and a unit in each row"
        )
    found = {key: np.array([row[at] for row in cells]) for key, at in places.items()}
    return found | {"labels": _numbered(found)}


def field_of(values: Tensor, kind: Kind | None) -> str:
    """Whether an array without a name holds "logits" or "probs"."""
    if kind is not None and (kind.multilabel or kind.field == "probs"):
        return kind.field
    return (
        "probs"
        if values.ndim == 2 and values.numel() and _mostly(checks.is_distribution, values)
        else "logits"
    )


def _mostly(check: Any, values: Tensor) -> bool:
    """The majority decides, so that a damaged row is refused, and does not turn the rest to logits."""
    return bool(2 * by_class_rows(lambda rows: check(rows.float()), values).sum() > len(values))


def _numbered(arrays: dict[str, Any]) -> Any:
    """Labels that are text, as numbers if that is all that they can be."""
    distinct, place = np.unique(np.asarray(arrays["labels"], dtype=str), return_inverse=True)
    numbers = [as_label(text) for text in distinct]
    is_plain = None not in numbers and not any(
        len(text) > 1 and text[0] == "0" and text[1].isdecimal() for text in distinct
    )
    return (
        np.array(numbers, dtype=np.int64)[place] if is_plain and "classes" not in arrays else distinct[place]
    )


def _refuse_other_numbers(values: Tensor, header: list[str] | None, classes: Sequence[str]) -> None:
    """Refuse what would pass for logits: a column that is no class, and percentages."""
    x = values[:: 1 + len(values) // 1000]
    if _mostly(checks.is_distribution, x):
        return
    sums, beyond = x.sum(1), ((x < 0) | (x > 1)).double().mean(0) > 0.1
    whole = (x == x.round()).all(0) & (x != x[0]).any(0) & x.isfinite().all(0)
    if len(x) > 1 and (x >= 0).all() and sums[0] > 2 and ((sums - sums[0]).abs() <= 0.01 * sums[0]).all():
        raise ValueError(f"each row sums to {sums[0]:.3g}, as percentages or counts do; divide them by that")
    if header is not None and set(header) == set(classes):
        return
    if _mostly(checks.in_unit_range, x):  # Which one column keeps the rows from summing to 1?
        odd = (sums[:, None] - x - 1).abs().amax(0) < 0.002
        odd &= odd.sum() == 1
    elif (~beyond).sum() > 1 and _mostly(checks.is_distribution, x[:, ~beyond]):
        odd = beyond
    else:
        odd = whole & (len(x) > 2 and not whole.all())
    if odd.any():
        names = [header[at] if header else str(at + 1) for at in odd.nonzero()[:, 0]]
        raise ValueError(
            f"the columns {listed(names)} hold numbers that are unlike the scores; say what each is with "
            "--label-column, --id-column or --ignore-column, or name the classes with --classes"
        )
