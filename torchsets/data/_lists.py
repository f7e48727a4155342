"""Tables that list some classes for each row: a line for each id and class, lists in cells, or ranks."""

import ast
import csv
import re
import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from torchsets._core.grouping import first_rows, numbered
from torchsets.data._roles import (
    CLASS,
    CLASSES,
    CONFIDENCE,
    PREDICTION,
    RANKING,
    SCORES,
    TRUTH,
    Given,
    Roles,
    is_named,
)
from torchsets.data._tables import Column, as_number, as_text, objects, require_room
from torchsets.taxonomy._matching import as_label, folded, labels_of, listed

_RANKED = re.compile(r"(?:top|rank)?[-_. ]?(\D*?)[-_. ]?([0-9]+)[-_. ]?(\D*)", re.IGNORECASE)
_BARE_RANK = re.compile("|name", re.IGNORECASE)
"""What is left of top1 or name_1 without the rank."""


@dataclass(frozen=True)
class Lists:
    """The lists of `count` rows. Entry i says that the row `rows[i]` gives `names[i]` the `scores[i]`."""

    rows: NDArray[Any]
    names: NDArray[Any]
    scores: NDArray[Any]
    count: int

    @property
    def length(self) -> int:
        """How many classes each row lists, or 0 if that varies."""
        lengths = np.bincount(self.rows, minlength=self.count)
        return int(lengths[0]) if (lengths == lengths[0]).all() else 0

    def classes(self, labels: Sequence[str]) -> list[str]:
        """Those that are listed or are `labels`: in the order that all rows share, or else sorted."""
        own = self._distinct_names()
        prefix = "LABEL_" * all(name.startswith("LABEL_") for name in own)  # As Hugging Face numbers them.
        numbers = [as_label(name.removeprefix(prefix)) for name in (*own, *labels)]
        if None not in numbers and (last := max(x or 0 for x in numbers)) < 20 * len(own):
            return [f"{prefix}{label}" for label in range(max(2, last + 1))]
        are_all_listed = self.length == len(own) > 1
        if are_all_listed and (self.names.reshape(self.count, -1) == objects(own)).all():
            return own
        spelled = {folded(name).rstrip(".") for name in own}
        more = {folded(label): label for label in labels if folded(label).rstrip(".") not in spelled}
        if more and len(more) == len(labels):
            raise ValueError(
                f"its labels, such as {labels[0]!r}, are none of its classes, such as {own[0]!r}; spell both "
                "alike, or list the classes in label order with --classes (classes=)"
            )
        # Where every row lists all classes, a further label is misspelt, and will be refused.
        return sorted(own if are_all_listed else [*own, *more.values()])

    def _distinct_names(self) -> list[str]:
        """Two that differ in case, or by a full stop, are two classes only if some row lists both."""
        spellings: dict[str, dict[str, str]] = defaultdict(dict)
        for name in dict.fromkeys(self.names):
            spellings[folded(name).rstrip(".")].setdefault(unicodedata.normalize("NFKC", name), name)
        for one, other, *_ in (x.values() for x in spellings.values() if len(x) > 1):
            if not set(self.rows[self.names == one]) & set(self.rows[self.names == other]):
                raise ValueError(
                    f"it lists both {one!r} and {other!r}; spell them alike if they are one class, and else "
                    "name all classes with --classes (classes=)"
                )
        return [name for x in spellings.values() for name in x.values()]

    def matrix(self, classes: Sequence[str]) -> Tensor:
        """[n, N], with NaN for a class that a row does not list."""
        require_room(self.count, len(classes))
        remedy = f"The classes are {listed(classes)}; name all that can occur when you fit, with --classes"
        label_of = labels_of(self.names, classes, "the classes that it lists", remedy)
        columns = np.array([label_of[name] for name in self.names], dtype=np.int64)
        values = np.full((self.count, len(classes)), np.nan)
        values[self.rows, columns] = self.scores
        if (differs := values[self.rows, columns] != self.scores).any():
            at = differs.argmax()
            raise ValueError(f"row {self.rows[at]} has two scores for the class {self.names[at]!r}; keep one")
        return torch.from_numpy(values)


def of_lines(classes: Column, scores: Column, ids: Column | None) -> tuple[Lists, NDArray[Any]]:
    """Read a class and its score from each line. Also returns which row [lines] each line belongs to."""
    names, values = classes.filled_text("a class"), scores.numbers.astype(np.float64)
    if (gaps := np.isnan(values)).any():
        raise scores.refusal(int(gaps.argmax()), "a number")
    rows = np.arange(len(names))
    is_one_list = len(set(names)) == len(names) > 1 and 0 <= values.min() <= values.sum() <= 1.01
    if ids is None and is_one_list:  # That is what one call of a model returns.
        rows = np.zeros_like(rows)
    elif ids is not None and (not PREDICTION.fullmatch(classes.name) or are_lists(ids.text, names, values)):
        # Beside a name such as "prediction", an id may also recur because it is a patient's.
        groups = numbered(ids.filled_text("an id"))
        rows = first_rows(groups).argsort().argsort()[groups]
    order = rows.argsort(kind="stable")
    return Lists(rows[order], names[order], values[order], int(rows.max()) + 1), rows


def are_lists(keys: NDArray[Any], names: NDArray[Any], scores: NDArray[Any]) -> bool:
    """Whether the lines with one key could be the classes of one row, and some key has several."""
    groups = numbered(keys)
    is_once = numbered(groups, names).max() + 1 == len(names) > groups.max() + 1
    return bool(is_once and (scores.min() < 0 or np.bincount(groups, scores).max() <= 1.01))


def of_ranks(roles: Roles) -> Lists | None:
    """From pairs of columns such as class_1 and prob_1, for the first rank, the second, and so on."""
    families: dict[str, dict[int, Column]] = defaultdict(dict)
    for column in roles.free:
        if not column.is_nested and (parts := _RANKED.fullmatch(column.name)):
            families[parts[1] + parts[3]][int(parts[2])] = column
    ranked = {word: [x[rank] for rank in sorted(x)] for word, x in families.items() if len(x) > 1}
    scores = [x for word, x in ranked.items() if CONFIDENCE.fullmatch(word) or word.lower() == "p"]
    if len(scores) != 1:
        return None
    named = [x for word, x in ranked.items() if is_named(word, CLASSES, CLASS, PREDICTION, _BARE_RANK)]
    named = [x for x in named if len(x) == len(scores[0]) and not any(column.has_fractions for column in x)]
    named.sort(key=lambda x: x[0].is_numeric)
    if not named:
        return None
    names, values = np.stack([x.text for x in named[0]], 1), np.stack([x.numbers for x in scores[0]], 1)
    if _are_one_hot(names, values):
        return None
    rows, ranks = np.nonzero(names != "")
    if (gaps := np.isnan(values[rows, ranks])).any():
        raise scores[0][ranks[gaps.argmax()]].refusal(rows[gaps.argmax()], "a number")
    roles.take_all([*named[0], *scores[0]])
    roles.said.append(f"ranked classes from {listed([x.name for x in named[0]])}")
    return Lists(rows, names[rows, ranks], values[rows, ranks].astype(np.float64), len(names))


def _are_one_hot(names: Any, scores: Any) -> bool:
    """Whether what stands beside the scores is a 0 or 1 for each class, as in one-hot labels."""
    if any(as_text(x) not in ("0", "1", "True", "False") for row in names for x in row):
        return False
    return any(len(set(row)) < len(row) for row in names) or any(x[0] < x[-1] for x in scores if len(x))


def open_lists(roles: Roles, given: Given) -> None:
    """Make lists of text such as [0.2, 0.8], as pandas writes them, and 0.2|0.8, as `predict` does."""
    named = [x for x in roles.free if is_named(x.name, SCORES, CONFIDENCE, CLASSES) or x.name == given.scores]
    texts = [x for x in named if x.sample and not x.is_nested]
    is_joined = {"probs", "classes"} <= {x.name for x in texts}
    for column in texts:
        if _has_lists_as_text(column):
            cells = [_literal(column, row) for row in range(len(column.cells))]
        elif is_joined and column.name in ("probs", "classes", "names"):
            cells = [next(csv.reader([text], delimiter="|"), []) for text in column.text]
        else:
            continue
        roles.free[roles.free.index(column)] = Column(column.name, objects(cells))


def _has_lists_as_text(column: Column) -> bool:
    # The name of a class may have brackets too, as [PAD] has.
    if is_named(column.name, CLASS, PREDICTION) and not is_named(column.name, SCORES):
        return all(re.fullmatch(r"(?s)\[\s*[-'\"0-9{].*\]", as_text(x)) for x in column.sample)
    return as_text(column.sample[0]).startswith(("[", "{"))


def _literal(column: Column, row: int) -> Any:
    with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        # NumPy prints no commas, and Python would join the names into one.
        return ast.literal_eval(re.sub(r"(?<=\w')\s+(?='\w)", ", ", column.text[row]))
    with suppress(ValueError):
        return [float(x) for x in column.text[row].strip("[]").replace(",", " ").split()]
    raise column.refusal(row, "a list")


def in_cells(scores: Column, roles: Roles) -> Lists | Tensor:
    """From a list in each cell. Bare numbers with no list of classes beside them are whole rows [n, N]."""
    cells: Any = scores.cells
    names: Any
    if (row := next((at for at, x in enumerate(cells) if not _is_list(x)), None)) is not None:
        raise scores.refusal(row, "a list")
    if has_names(scores):
        pairs = [_pairs(scores, row) for row in range(len(cells))]
        names, cells = ([[pair[at] for pair in row] for row in pairs] for at in (0, 1))
    else:
        if (beside := _classes_beside(scores, roles)) is None:
            return as_matrix(scores)
        names = roles.take(beside, "classes").cells
        for row, (one, other) in enumerate(zip(names, cells, strict=True)):
            if not _is_list(one) or len(one) != len(other):
                raise beside.refusal(row, f"a list of {len(other)} classes")
    rows = np.repeat(np.arange(len(cells)), [len(x) for x in cells])
    values = np.array([as_number(x) for row in cells for x in row], dtype=np.float64)
    if np.isnan(values).any():
        raise scores.refusal(int(rows[np.isnan(values).argmax()]), "a list of scores")
    return Lists(rows, objects([as_text(x) for row in names for x in row]), values, len(cells))


def _classes_beside(scores: Column, roles: Roles) -> Column | None:
    """The column of lists that says whose each of the `scores` is. Names come before numbers."""

    def names_the_scores(column: Column) -> bool:
        # Labels, or the best few classes, may also stand beside whole rows of scores.
        if is_named(column.name, TRUTH, RANKING) and len(column.sample[0]) != len(scores.sample[0]):
            return False
        lists = [x for x in column.cells if _is_list(x)]
        return not (has_names(column) or _has_fractions(column) or _are_one_hot(lists, scores.cells))

    found = [x for x in roles.free if x.is_nested and CLASSES.fullmatch(x.name) and names_the_scores(x)]
    best = min(found, key=lambda x: ("names" not in x.name.lower(), _holds_numbers(x)), default=None)
    if best and RANKING.fullmatch(best.name) and len({str(x) for x in best.sample}) > 1:
        rows = ([as_number(x) for x in cell] for cell in scores.sample)
        if any(row != sorted(row, reverse=True) for row in rows):
            raise ValueError(
                f"{best.name!r} seems to rank the classes, but the scores in {scores.name!r} do not fall; "
                f"say --ignore-column {best.name} if those are in label order, or else rename it to classes"
            )
    return best


def as_matrix(column: Column) -> Tensor:
    """[n, D], from D numbers in each cell."""
    width = len(column.sample[0])
    for row, cell in enumerate(column.cells):
        if not _is_list(cell) or len(cell) != width or np.ma.is_masked(cell):
            raise column.refusal(row, f"a list of {width} numbers")
    try:
        values = np.stack(list(column.cells))
        dtype = np.result_type(np.float32, values.dtype if values.dtype.kind in "biuf" else float)
        return torch.from_numpy(values.astype(dtype, copy=False))
    except (ValueError, TypeError) as error:
        raise ValueError(f"the lists in the column {column.name!r} must hold numbers ({error})") from error


def has_names(column: Column) -> bool:
    """Whether its cells pair each score with its class. The boxes of a detector are no such pairs."""
    first = _first_list(column)
    if isinstance(first, dict):
        return True
    return _is_list(first[0]) and not (isinstance(first[0], dict) and first[0].keys() & {"box", "bbox"})


def holds_scores(column: Column) -> bool:
    """Whether its lists could be scores, as opposed to names or the numbers of classes."""
    if has_names(column) or not _holds_numbers(column):
        return has_names(column)
    return (
        not CLASSES.fullmatch(column.name) or is_named(column.name, SCORES, TRUTH) or _has_fractions(column)
    )


def _has_fractions(column: Column) -> bool:
    return _holds_numbers(column) and any(
        as_number(x) % 1 > 0 for row in column.sample if _is_list(row) for x in row
    )


def _holds_numbers(column: Column) -> bool:
    return not np.isnan(as_number(next(iter(_first_list(column)))))


def _first_list(column: Column) -> Any:
    return next((x for x in column.sample if _is_list(x) and len(x)), [""])


def _is_list(cell: Any) -> bool:
    return isinstance(cell, list | tuple | dict | np.ndarray)


def _pairs(column: Column, row: int) -> list[tuple[Any, Any]]:
    """From {"cat": 0.9}, [{"label": "cat", "score": 0.9}] or [["cat", 0.9]]."""

    def pair(entry: Any) -> tuple[Any, Any]:
        if isinstance(entry, dict):
            names = [x for key, x in entry.items() if CLASS.fullmatch(key) or key.lower() in ("name", "tag")]
            names.sort(key=lambda x: not isinstance(x, str))
            names += [entry[key] for key in ("id", "index") if key in entry]
            scores = [x for key, x in entry.items() if CONFIDENCE.fullmatch(key)]
            entry = [*names[:1], *scores[:1]]
        if not _is_list(entry) or len(entry) < 2:
            raise column.refusal(row, "a list of classes with their scores")
        return entry[-2], entry[-1]

    cell = column.cells[row]
    return [x for x in cell.items() if x[1] is not None] if isinstance(cell, dict) else list(map(pair, cell))
