"""Labels as users bring them: by name or by number, and in a file of their own that is joined by id."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from torchsets._core import checks, files
from torchsets._core.errors import warn
from torchsets.data._label_studio import plain_columns
from torchsets.data._roles import CLASS, PATH, TRUTH, Given, Roles
from torchsets.data._tables import Column, as_text, is_frame, is_table, objects, read_table
from torchsets.taxonomy._matching import as_label, folded, labels_of, listed

_BOOLEANS = {"false": 0, "true": 1}
_SUFFIX = re.compile(r"\.[A-Za-z][A-Za-z0-9]{1,4}$")


def as_labels(labels: Any, classes: Sequence[str] | None, given: Given) -> tuple[Tensor, bool]:
    """The labels with numbers for any text, and whether they were the names of classes. A blank is −1."""
    try:
        cells = labels if isinstance(labels, Tensor) else np.asarray(labels)
    except ValueError:  # Rows of different lengths, which the check names.
        return checks.tensor("labels", labels), False
    if isinstance(cells, Tensor) or cells.dtype.kind not in "USO" or not cells.ndim or not cells.size:
        return checks.tensor("labels", labels), False
    texts = cells.ravel().tolist() if cells.dtype.kind == "U" else list(map(as_text, cells.ravel().tolist()))
    names, spelled = sorted(set(texts)), set(map(folded, classes or ()))
    if not names[0] and not given.some_labelled:
        raise ValueError(f"row {texts.index('')} has no label; drop the rows without one")
    names = [x for x in names if x]
    numbers: dict[str, Any] = {x: _BOOLEANS.get(x.casefold(), as_label(x)) for x in names}
    # Classes may be named by numbers, such as 3, 5 and 7. Labels that occur among those are names too.
    match_classes = any(spelled & {folded(x), str(numbers[x])} for x in names)
    are_names = None in numbers.values() or (match_classes and given.label_order is None)
    if are_names:
        if classes is None:
            raise ValueError(
                f"the labels must be numbers, since the classes have no names, but one is "
                f"{next(x for x in names if numbers[x] is None)!r}; list the names in label order with "
                "--classes (classes=)"
            )
        meant = {x: x if folded(x) in spelled or numbers[x] is None else str(numbers[x]) for x in names}
        found = labels_of(meant.values(), classes, "labels", f"The classes are {listed(classes)}")
        numbers = {x: found[meant[x]] for x in names}
    found_labels = np.fromiter(map((numbers | {"": -1}).get, texts), np.int64, len(texts))
    return checks.tensor("labels", found_labels.reshape(cells.shape)), are_names


def in_class_order(
    labels: Tensor, order: list[int], label_order: str | None, classes: Sequence[str]
) -> Tensor:
    """The labels once the columns are in the order of the `classes`. Class k had the column `order[k]`."""
    if order == list(range(len(order))) or label_order == "classes":
        return labels
    if labels.ndim == 2 and labels.shape[1] > 1:
        return labels[:, order]
    if label_order is None:
        raise ValueError(
            "the columns are not in the order of the classes, so labels that are numbers could count either, "
            "and the wrong reading would give wrong names; give the labels by name, or say --label-order "
            f"columns if 0 is the first column of scores, or --label-order classes if 0 is {classes[0]!r} "
            "(label_order=)"
        )
    label_of = dict(zip(order, range(len(order)), strict=True)) | {-1: -1}
    return labels.new_tensor([label_of.get(x, len(order)) for x in labels.flatten().tolist()]).view_as(labels)


@dataclass(frozen=True)
class LabelTable:
    """Labels that came apart from the scores.

    Attributes:
        source: what to call the table in a message.
        labels: [n], as text with "" for none, or as the array that a file holds.
        ids, units: [n], if it has them. `id_name` is the name of the column of ids.
        others: the text of its other columns.
        names: those of all its columns or arrays.
        roles: what each column was taken for, in words.
        index: [n], the numbers that pandas gave its rows, if it has them.
    """

    source: str
    labels: Any
    ids: NDArray[Any] | None = None
    units: Any = None
    id_name: str = ""
    others: Mapping[str, NDArray[Any]] = field(default_factory=dict)
    names: Sequence[str] = ()
    roles: str = ""
    index: NDArray[Any] | None = None

    def joined_to(
        self, ids: Sequence[str], what: str, all_labelled: bool = True, all_used: bool = False
    ) -> "LabelTable":
        """With a row for each of `ids`, which are those of the rows or photos of `what`.

        Two ids match if they are equal, or if one is the other without some folders in front or without its
        suffix. Labels for other ids are named in a warning, or refused if they must be `all_used`. Unless
        `all_labelled`, an id may lack a label.
        """
        assert self.ids is not None
        rows_of, partners = defaultdict(list), _Partners(self.ids)
        for row, key in enumerate(self.ids):
            rows_of[_plain(key)].append(row)
        found = {key: partners.of(key) for key in dict.fromkeys(map(_plain, ids))}
        owners = defaultdict(list)
        for key, matches in found.items():
            for match in matches:
                owners[match].append(key)
        if missing := [key for key, matches in found.items() if not matches and all_labelled]:
            raise ValueError(
                f"{self.source} has no label for {len(missing)} of the ids of {what}: {listed(missing)}. Its "
                f"column {self.id_name!r} has ids such as {self.ids[0]!r}; add the labels, drop those rows, "
                "or name the column of ids with --id-column"
            )
        if unclear := [x for x in (*found.values(), *owners.values()) if len(x) > 1]:
            raise ValueError(
                f"the ids of {self.source} and of {what} do not tell {listed(unclear[0])} apart; give each "
                "with its folder and suffix in both"
            )
        sayings = [x for x in (self.labels, self.units) if x is not None]
        if twice := [key for key in owners if any(len(set(x[rows_of[key]])) > 1 for x in sayings)]:
            raise ValueError(
                f"{self.source} has two labels or units for the ids {listed(twice)}; keep one of each"
            )
        if spare := [key for key in rows_of if key not in owners]:
            found_too = (
                f"{self.source} also has labels for {len(spare)} ids that {what} lacks: {listed(spare)}"
            )
            if all_used:
                raise ValueError(f"{found_too}; add what is missing, or drop those labels")
            warn(found_too)
        rows = np.array(
            [rows_of[x[0]][0] if (x := found[_plain(key)]) else -1 for key in ids], dtype=np.int64
        )

        def taken(cells: Any) -> Any:
            return None if cells is None else np.where(rows < 0, "", cells[rows])

        others = {name: taken(x) for name, x in self.others.items()}
        return replace(
            self, labels=taken(self.labels), ids=objects(ids), units=taken(self.units), others=others
        )


def read_labels(source: Any, given: Given) -> LabelTable:
    """From a table, a file of arrays, or text with a label on each line. `given` may name its columns."""
    name = "the table of labels" if is_frame(source) else str(source)
    if not is_table(source):
        return _of_arrays(name, files.read_arrays(source), given)
    if Path(name).suffix.lower() == ".txt":
        lines = [line.strip() for line in files.read_text(source).strip().splitlines()] or [""]
        cells = [cell.strip(' "') for cell in re.split("[,;\t]", lines[0])]
        has_header = any(x.lower() in ("label", "labels", (given.label or "label").lower()) for x in cells)
        if len(cells) == 1 or not has_header:  # A name may hold a comma.
            return LabelTable(
                name, objects([x.strip('"') for x in lines[has_header:]]), names=cells[:has_header]
            )
    try:
        return _of_table(name, plain_columns(read_table(source, given.has_role), given), given)
    except ValueError as error:
        raise ValueError(f"{name}: {error}") from error


def _of_arrays(name: str, arrays: Mapping[str, Any], given: Given) -> LabelTable:
    key = next(iter(arrays)) if len(arrays) == 1 else "labels"
    if given.label and given.label in arrays:
        key = given.label
    if key not in arrays:
        raise ValueError(
            f"{name} has no array named labels, only {list(arrays)}; pick one with --label-column"
        )
    return LabelTable(name, arrays[key], units=arrays.get(given.unit or "units"), names=list(arrays))


def _of_table(name: str, columns: list[Column], given: Given) -> LabelTable:
    if "labels" not in given.trust and any(x.name == "labelled_by" and "model" in x.text for x in columns):
        raise ValueError(
            "a model gave some of its labels, and a guarantee that is set or tested on those would be false. "
            "A person's rows there are no random sample either; label rows that are drawn at random. If you "
            "have checked every label, delete the column labelled_by"
        )
    roles = Roles(columns, given)
    labels, ids = roles.named(given.label, "labels"), roles.named(given.id, "ids")
    units = roles.named(given.unit, "units")
    labels = labels or roles.truth(roles.matching(TRUTH) or roles.matching(CLASS))
    if len(roles.free) > (labels is None):
        roles.drop_indices()
    if ids is None and len(roles.free) > (labels is None):
        paths = roles.matching(PATH)
        ids = roles.identifier() or (roles.take(paths[0], "ids") if paths else None)
    if labels is None and len(roles.free) == 1:
        labels = roles.take(roles.free[0], "labels")
    labels = labels or _one_hot(roles)
    if labels is None or labels.is_nested:
        raise ValueError(
            f"none of its columns {listed([x.name for x in columns])} is known to hold one label for each "
            "row; name that one with --label-column (label_column=)"
        )
    return LabelTable(
        name,
        labels.text,
        ids.filled_text("an id") if ids else None,
        units.filled_text("its unit") if units else None,
        ids.name if ids else "",
        {x.name: x.text for x in roles.free if x.name and not x.is_nested},
        [x.name for x in columns],
        roles.description(),
        roles.index.text if roles.index else None,
    )


def _one_hot(roles: Roles) -> Column | None:
    """The labels, where each class has a column, and each row has a single 1 among them."""
    marks = [x for x in roles.free if x.name and set(x.text) <= {"0", "1"}]
    if len(marks) < 2 or ((hot := np.stack([x.numbers for x in marks], 1)).sum(1) != 1).any():
        return None
    roles.said.append(f"labels from the 1 among {listed([roles.take(x).name for x in marks])}")
    return Column("label", objects([x.name for x in marks])[hot.argmax(1)])


class _Partners:
    """Finds the ids that an id may stand for."""

    def __init__(self, ids: Sequence[str] | NDArray[Any]) -> None:
        self._whole = dict.fromkeys(map(_plain, ids))
        self._by_short_form: dict[str, list[str]] = defaultdict(list)
        for key in self._whole:
            for form in _short_forms(key):
                self._by_short_form[form].append(key)

    def of(self, key: str) -> list[str]:
        shorter = [form for form in (key, *_short_forms(key)) if form in self._whole]
        return shorter[:1] or self._by_short_form.get(key, [])


def _short_forms(key: str) -> Iterator[str]:
    """The id without some folders in front, or without its suffix. The longest comes first."""
    parts = key.split("/")
    tails = ["/".join(parts[at:]) for at in range(len(parts))]
    forms = [form for tail in tails for form in (tail, _SUFFIX.sub("", tail))]
    return (form for form in dict.fromkeys(forms) if form != key)


def _plain(key: str) -> str:
    return unicodedata.normalize("NFC", key).replace("\\", "/").removeprefix("./")
