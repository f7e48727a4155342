"""Class files as they are published: lines of names or paths, JSON, and tables of ranks."""

import ast
import csv
import json
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from torchsets._core import checks
from torchsets._core.errors import warn
from torchsets.taxonomy._matching import as_label, listed

Entry = str | Sequence[str]
"""A class: "a/b/leaf", or the names of its path."""

_RANKS = (
    "domain kingdom phylum subphylum class subclass order suborder superfamily family subfamily tribe genus"
)
_RANKS += " subgenus species subspecies"
_ID = re.compile(r"(.*[ _])?(id|idx|index|uuid|wnid|synset)|label|#|unnamed: 0|", re.IGNORECASE)
_NAME = re.compile(r"(.*[ _])?(name|class|label|category|species)", re.IGNORECASE)
_GROUP = re.compile(
    r"(super|sub)[ _]?\w+|(coarse|fine|group|parent|block|level|rank|mid)[ _]?\w*", re.IGNORECASE
)
_SLASH = re.compile(r"(?<!\\)/")
_OPTION = "separator= (--separator)"


def entries_in(text: str, source: object, separator: str | None, ranks: Sequence[str] | None) -> list[Entry]:
    """One for each class, in label order. `separator` and `ranks` are as for `Taxonomy.from_file`."""
    lines = text.split("\n", checks.MAX_CLASSES) if text else []
    checks.class_count(len(lines))
    if separator in ("", "/"):
        return [line if separator else [line] for line in lines]
    if separator is not None:
        if len(separator) != 1:
            raise ValueError(f'separator must be one character, or "" for plain names; got {separator!r}')
        return _of_table(_rows(lines, separator), ranks)
    is_data = str(source).lower().endswith(".json") or re.match(r"\s*(\{|\[\s*[\"'\[{\]])", text)
    if is_data and text and (data := _data(text, source)) is not None:
        return _of_data(data, ranks)
    filled = [line.strip() for line in lines if line.strip()]
    for candidate in "\t;|,":
        if 2 * sum(candidate in line for line in filled) > len(filled) > 1:
            rows = _rows(lines, candidate)
            if ranks is not None or _header_place(rows) is not None or _is_table(filled, candidate, source):
                return _of_table(rows, ranks)
    _warn_of_lone_slashes(lines, source)
    return list(lines)


def _rows(lines: list[str], separator: str) -> list[list[str]]:
    try:
        rows = [
            [cell.strip() for cell in row]
            for row in csv.reader(lines, delimiter=separator, skipinitialspace=True)
        ]
    except csv.Error as error:
        raise ValueError(f"it is not a table ({error}); for plain names, set {_OPTION} to nothing") from error
    return [row for row in rows if any(row)]


def _is_table(lines: list[str], separator: str, source: object) -> bool:
    """Whether lines without a header have columns, and not paths or synonyms, as "tench, Tinca tinca" has."""
    rows = _rows(lines, separator)
    is_even = len(set(map(len, rows))) == 1 and len(rows[0]) > 1
    if is_even and any(_order_in(column) for column in zip(*rows, strict=True)):
        return True
    if 5 * sum(bool(_SLASH.search(line)) for line in lines) > len(lines):
        return False
    fronts = ([row[at] for row in rows if len(row) > at] for at in (0, 1))
    has_groups = any(len(cells) >= 1.2 * len(set(cells)) > 0 for cells in fronts)
    is_tight = is_even and not any(f"{separator} " in line for line in lines)
    if (has_groups and is_tight) if separator == "," else (has_groups or is_tight):
        return True
    if has_groups or is_tight:
        warn(
            f"{source}: each line is read as one name, although most hold a comma. If that separates ranks, "
            f"set {_OPTION} to it; if not, set it to nothing"
        )
    return False


def _header_place(rows: list[list[str]]) -> int | None:
    """Of the row that names the columns, which may follow a title."""
    for place, row in enumerate(rows[: min(5, len(rows) - 1)]):
        cells = [cell for cell in row if cell]
        known = sum(
            x.lower() in _RANKS.split() or any(p.fullmatch(x) for p in (_ID, _NAME, _GROUP)) for x in cells
        )
        if (
            len(row) > 1
            and len(cells) >= min(2, len(row) - 1)
            and known >= max(min(2, len(cells)), len(cells) / 2)
        ):
            return place if cells and not any(cell in rows[-1] for cell in cells) else None
    return None


def _order_in(column: Sequence[str]) -> list[int] | None:
    """The rows in the order of this column, if it numbers them from 0 or 1."""
    numbers = [-1 if (x := as_label(cell)) is None else x for cell in column]
    order = sorted(range(len(numbers)), key=numbers.__getitem__)
    first = numbers[order[0]]
    return order if first in (0, 1) and sorted(numbers) == list(range(first, first + len(numbers))) else None


def _of_table(
    rows: list[list[str]], ranks: Sequence[str] | None, header: list[str] | None = None
) -> list[Entry]:
    """Empty cells are passed over, so a row that ends early is a class that is also a parent."""
    if (
        header is None
        and (place := _header_place(rows) if ranks is None else _place_of(ranks, rows)) is not None
    ):
        header, rows = rows[place], rows[place + 1 :]
    if not rows:
        return []
    width = max(map(len, [*rows, header or []]))
    columns = list(zip(*(row + [""] * (width - len(row)) for row in rows), strict=True))
    names = (header or []) + [""] * (width - len(header or []))
    numbering = [at for at in range(width) if _order_in(columns[at])]
    numbering.sort(key=lambda at: not names[at])  # A pandas index only counts the rows.
    order = (numbering and _order_in(columns[numbering[0]])) or range(len(rows))
    if ranks is None:
        chosen = _rank_columns(columns, names) if header else _path_columns(columns)
    elif missing := [rank for rank in ranks if rank not in names]:
        raise ValueError(f"it has no column {missing[0]!r}, only {listed(names)}")
    else:
        chosen = [names.index(rank) for rank in ranks]
    if len(chosen) == 1:
        return _names_or_paths([columns[chosen[0]][row] for row in order])
    return [[columns[at][row] for at in chosen if columns[at][row]] for row in order]


def _place_of(ranks: Sequence[str], rows: list[list[str]]) -> int:
    return next((place for place, row in enumerate(rows[:5]) if ranks[0] in row), 0)


def _words(columns: list[tuple[str, ...]]) -> list[int]:
    """The columns that are neither empty nor numbers."""
    return [at for at, cells in enumerate(columns) if any(re.search(r"[^\d\s.,+-]", cell) for cell in cells)]


def _path_columns(columns: list[tuple[str, ...]]) -> list[int]:
    """Without a header, the order is that of the file, or its reverse. An id in front is left out."""
    chosen = _words(columns) or list(range(len(columns)))
    distinct = [len(set(columns[at])) for at in chosen]
    if len(chosen) > 1 and distinct[0] == len(columns[0]) > 1:
        if distinct[-1] < distinct[0] and distinct == sorted(distinct, reverse=True):
            return chosen[::-1]
        if min(distinct) < distinct[0] or all(re.search(r"\d", cell) for cell in columns[chosen[0]]):
            return chosen[1:]
    return chosen


def _rank_columns(columns: list[tuple[str, ...]], names: list[str]) -> list[int]:
    """With a header: the groups from the coarsest, and then one column of names."""
    words = [at for at in _words(columns) if names[at].lower() == "label" or not _ID.fullmatch(names[at])]
    ranks = {at: _RANKS.split().index(name) for at in words if (name := names[at].lower()) in _RANKS.split()}
    distinct = {at: len(set(columns[at])) for at in words}
    if len(ranks) > 1:
        groups = sorted(ranks, key=ranks.__getitem__)
        leaves = [at for at in words if at not in ranks and _NAME.fullmatch(names[at])]
        if names[groups[-1]].lower().endswith("species") and distinct[groups[-1]] == len(columns[0]):
            leaves = []
    else:
        leaves = sorted(
            words, key=lambda at: (bool(_GROUP.fullmatch(names[at])), not _NAME.fullmatch(names[at]))
        )
        leaves = sorted(leaves, key=lambda at: -distinct[at])[:1]
        groups = [
            at
            for at in words
            if at not in leaves and (distinct[at] < len(columns[0]) or _GROUP.fullmatch(names[at]))
        ]
        groups.sort(key=distinct.__getitem__)
        for coarse, fine in zip(groups, groups[1:], strict=False):
            if (
                len({pair for pair in zip(columns[coarse], columns[fine], strict=True) if pair[1]})
                > 1.2 * distinct[fine]
            ):
                raise ValueError(
                    f"the column {names[fine]!r} does not divide {names[coarse]!r}; name the columns that "
                    "make the tree, from the top, with ranks= (--ranks)"
                )
    if not groups + leaves:
        raise ValueError(f"none of the columns {listed(names)} has names; choose with ranks= (--ranks)")
    return groups + leaves[:1]


def _data(text: str, source: object) -> Any:
    """From JSON, or from what Python prints for a dict or list. None if the text only starts like them."""
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            if len(text) < 2**22:
                return ast.literal_eval(text.strip())
        if str(source).lower().endswith(".json") or text.lstrip()[1:].lstrip()[:1] in "\"'[{":
            raise ValueError(f"it is not valid JSON ({error})") from error
    return None


def _of_data(data: Any, ranks: Sequence[str] | None) -> list[Entry]:
    for key in ("id2label", "label_names", "classes", "categories", "labels", "names"):
        if isinstance(data, Mapping) and isinstance(data.get(key), Mapping | list):
            data = data[key]
    if isinstance(data, Mapping) and data and all(type(x) is int for x in data.values()):
        if len(set(data.values())) < len(data):
            raise ValueError("several names have one label; give each its own")
        data = {label: name for name, label in data.items()}
    if isinstance(data, Mapping) and data and all(as_label(str(key)) is not None for key in data):
        if (order := _order_in(list(map(str, data)))) is None:
            raise ValueError(f"its keys are not the labels 0..{len(data) - 1}; give each class, with no gap")
        items = list(data.values())
        data = [items[at] for at in order]
    if not isinstance(data, list | tuple):
        return _of_nested(data, [])
    items = list(data)
    if all(isinstance(item, str | int) for item in items):
        return _names_or_paths(list(map(str, items)))
    if all(isinstance(item, list | tuple) for item in items):
        return _of_table([list(map(str, item)) for item in items], None, header=[])
    if all(isinstance(item, Mapping) for item in items):
        keys = list(items[0])
        cells = [["" if item.get(key) is None else str(item[key]) for key in keys] for item in items]
        return _of_table(cells, ranks, list(map(str, keys)))
    raise ValueError("its entries are not all names, all lists or all objects")


def _of_nested(data: Any, above: list[str]) -> list[Entry]:
    """{"bird": ["owl", "crow"]}, at any depth. The classes are in the order of the file."""
    if isinstance(data, Mapping):
        return [x for key, item in data.items() for x in _of_nested(item, [*above, str(key)])] or [above]
    if isinstance(data, list):
        found = ([[*above, item]] if isinstance(item, str) else _of_nested(item, above) for item in data)
        return [x for entries in found for x in entries] or [above]
    raise ValueError(
        f"{above[-1:] or 'an entry'} has the value {data!r:.40}, which says nothing of a class's label; give "
        "a "
        'list in label order, a map such as {"0": "tench"}, or a config with id2label'
    )


def _names_or_paths(names: list[str]) -> list[Entry]:
    """A slash divides a path only if most have one."""
    return list(names) if 2 * sum("/" in name for name in names) > len(names) else [[name] for name in names]


def _warn_of_lone_slashes(lines: list[str], source: object) -> None:
    cut = {
        number: parts[0] for number, line in enumerate(lines, 1) if len(parts := _SLASH.split(line, 1)) > 1
    }
    if cut and 5 * len(cut) < len(lines) and 1 in Counter(cut.values()).values():
        first = next(iter(cut))
        warn(
            f"{source}: line {listed(list(cut))} is cut at a slash into a group and a class, as in "
            f"{lines[first - 1].strip()!r}. Write \\/ for a slash within a name; or set {_OPTION} to nothing "
            "for plain names, or to / to keep this reading"
        )
