"""Read class files as they are published: lines of names or paths, JSON, and tables.

The suffix, a header or an option decides how a file is read. If a file could be read in two ways, it is
refused, or each line is taken as one whole name.
"""

import ast
import csv
import io
import json
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from itertools import pairwise, zip_longest
from typing import Any

from torchsets._core import checks
from torchsets.taxonomy._matching import as_label, listed

Row = list[str]
_Column = tuple[str, ...]

_HIGH_TAXA = ["domain", "kingdom", "phylum", "subphylum"]
_GROUPS = "coarse supergroup supercategory superclass parent block group subgroup category subcategory"
_TAXA = "class subclass order suborder superfamily family subfamily tribe genus subgenus species subspecies"
_LEVELS = [f"{word}{number}" for word in ("level", "rank") for number in range(10)]
_RANKS = [*_HIGH_TAXA, *_GROUPS.split(), *_LEVELS, *_TAXA.split(), "fine", "child", "leaf"]
_LABEL = re.compile(r"((class|label|category) ?)?(id|idx|index|number)|label|class|category|target|no|#")
_OTHER = re.compile(r".* (id|idx|index)|uuid|wnid|mid|synset|code|unnamed: 0|description|notes?|count")
_NAME = re.compile(r"(.* |label|class)?names?|labels?|classes")
_CHOOSE = "name the columns that make the tree, from the top, with ranks= (--ranks)"


def _are_grouped(paths: Sequence[Row]) -> bool:
    """Whether at least half of the paths share their first name with another, as those of a tree do."""
    sizes = Counter(path[0] for path in set(map(tuple, paths)))
    return 2 * sum(size for size in sizes.values() if size > 1) >= sizes.total() > 0


def _header_place(rows: list[Row], ranks: Sequence[str] | None, fewest: int = 1) -> int | None:
    """The index of the header among the first ten rows, or None.

    A header has at least `fewest` known column names, or at least two if other rows come before it.
    """
    if ranks and not ranks[0].isdigit():
        return next((at for at, row in enumerate(rows[:10]) if _plain(ranks[0]) in map(_plain, row)), None)
    known = [
        set() if any(re.fullmatch(r"n?\d+", x) for x in row) else set(filter(_is_known, row))
        for row in rows[:10]
    ]
    at = max(range(len(known)), key=lambda at: len(known[at]), default=None)
    if at is None or len(known[at]) < (2 if at else fewest):
        return None
    return at if len(known[at]) > 1 or known.count(known[at]) == 1 else None


def _paths_in(
    rows: list[Row], ranks: Sequence[str] | None, has_columns: bool, header: Row | None = None
) -> list[Row]:
    """The path of each class of a table, in label order.

    Empty cells are skipped, so a row that ends early is both a parent and a class.

    Args:
        has_columns: whether an option or the format says that the rows have columns.
        header: the columns' names, if they are not among the rows.
    """
    if header is None:
        if max(map(len, rows)) > 1:  # In a single column, an empty row may stand for a class.
            rows = [row for row in rows if not all(re.fullmatch(r"(:?-{3,}:?)?", cell) for cell in row)]
        place = _header_place(rows, ranks)
        header, rows = ([], rows) if place is None else (rows[place], rows[place + 1 :])
        named = max((at + 1 for at, name in enumerate(header) if name), default=0)
        if header and (odd := next((row for row in rows if any(row[named:]) or row == header), None)):
            raise ValueError(
                f"the row {odd} repeats the header {header}, or has more cells; delete it, or put a name "
                "that holds the separator in double quotes"
            )
    columns = [x[1:] for x in zip_longest(header, *rows, fillvalue="")]
    if not rows or not columns:
        return rows
    names = header or [str(at + 1) for at in range(len(columns))]
    if ranks:
        places = {str(at + 1): at for at in range(len(names))} | {_plain(x): at for at, x in enumerate(names)}
        if missing := [rank for rank in ranks if _plain(rank) not in places]:
            raise ValueError(f"it has no column {missing[0]!r}, only {listed(names)}")
        chosen = [places[_plain(rank)] for rank in ranks]
    else:
        chosen = _by_name(columns, header) if header else _by_place(columns, has_columns)
    others = [(header[at] if header else "", columns[at]) for at in range(len(names)) if at not in chosen]
    order = _label_order(others, is_strict=not ranks) or range(len(rows))
    return [[columns[at][row] for at in chosen if columns[at][row]] for row in order]


def _plain(name: str) -> str:
    return " ".join(re.sub(r"(?<=[a-z])(?=[A-Z])|[_-]", " ", name).lower().split())


def _rank(name: str) -> str | None:
    word = re.sub(r"(?<=.)(label|class)?(name)?$", "", whole := _plain(name).replace(" ", ""))
    return next((x for x in (whole.removesuffix("name"), word) if x in _RANKS), None)


def _is_known(name: str) -> bool:
    return bool(_rank(name)) or any(x.fullmatch(_plain(name)) for x in (_LABEL, _OTHER, _NAME))


def _has_words(column: _Column) -> bool:
    return any(re.search(r"[^\d\s.,+-]", cell) for cell in column)


def _order_in(column: Sequence[str]) -> list[int] | None:
    """The rows in the order of this column, if it numbers them from 0 or 1."""
    rows = {as_label(cell): row for row, cell in enumerate(column)}
    labels = range(first := int(0 not in rows), first + len(column))
    return [rows[label] for label in labels] if rows.keys() == set(labels) else None


def _label_order(columns: list[tuple[str, _Column]], is_strict: bool) -> list[int] | None:
    """The rows in label order, if a column numbers them. An unnamed index, as pandas writes, counts last."""
    orders = {name: order for name, x in columns if (order := _order_in(x))}
    named = {name: order for name, order in orders.items() if _LABEL.fullmatch(_plain(name))}
    moving = [name for name, order in orders.items() if name and order != sorted(order)]
    if len(set(map(tuple, named.values()))) > 1 or (moving and not named):
        raise ValueError(
            f"the rows are numbered in another order by {listed(list(named) or moving)}; call the column of "
            "the labels id, and delete any other that numbers the rows"
        )
    for name, column in columns if is_strict and not named else ():
        numbers = [x for cell in column if (x := as_label(cell)) is not None]
        is_label = _LABEL.fullmatch(_plain(name)) and 2 * len(numbers) > len(column)
        if is_label and (len(numbers) < len(column) or numbers != sorted(set(numbers))):
            raise ValueError(
                f"the column {name!r} does not number the rows, or rise with them, so their labels are in "
                f"doubt. Mend it; or, to keep the order of the file, {_CHOOSE}"
            )
    return next(iter(named.values()), orders.get(""))


def _by_place(columns: list[_Column], has_columns: bool) -> list[int]:
    """Choose the columns of a table without a header: all of them but the labels or WordNet's ids."""
    chosen = [at for at, column in enumerate(columns) if any(column)]
    for is_key in (_order_in, lambda column: all(re.fullmatch(r"n\d+", cell) for cell in column)):
        if len(chosen) > 1 and (keys := [at for at in chosen if is_key(columns[at])]):
            chosen.remove(keys[0])
    if len(chosen) > 1:
        rows = [list(row) for row in zip(*(columns[at] for at in chosen), strict=True)]
        top = columns[chosen[0]]
        may_be_header = not has_columns and top.count(top[0]) == 1 and not _order_in(columns[0])
        if may_be_header or not (_are_grouped(rows) and all(_has_words(columns[at]) for at in chosen)):
            raise ValueError(
                f"no known header says what the cells of rows such as {[x[0] for x in columns]} are; "
                f"{_CHOOSE}, by their names or their numbers from 1. If each line is one name, set "
                'separator="" (--separator "")'
            )
    return chosen


def _by_name(columns: list[_Column], header: Row) -> list[int]:
    """Choose the columns of a table by its header: the ranks from the top, and then one column of names."""
    names, places = list(map(_plain, header)), range(len(header))
    words = [at for at in places if _has_words(columns[at])]
    # A column with repeated values could hold groups.
    groups = [at for at in places if 1 < len(set(cells := list(filter(None, columns[at])))) < len(cells)]
    ranks = {rank: at for at in [*groups, *words] if (rank := _rank(header[at]))}
    unknown = [at for at in words if not _is_known(header[at])]
    if ranks.keys() >= {"family", "genus"}:
        ranks, unknown = {x: at for x, at in ranks.items() if x not in _GROUPS.split()}, []
    chosen = [ranks[rank] for rank in _RANKS if rank in ranks]
    leaves = [at for at in places if _NAME.fullmatch(names[at]) and at not in chosen]
    leaves = (
        [at for at in leaves if names[at] == "name"]
        or [at for at in leaves if at in words]
        or [at for at in leaves if names[at] != "label" and not _order_in(columns[at])]
    )
    if len(chosen) > 1 and "species" in ranks and len(set(columns[chosen[-1]])) == len(columns[0]):
        leaves = []
    if not chosen and not leaves:
        leaves, unknown = unknown or ([0] if len(header) == 1 and not _order_in(columns[0]) else []), []
    chosen += leaves[:1]
    unclear = leaves[1:] + [at for at in unknown if at in groups or (not leaves and chosen[-1] in groups)]
    unclear += [at for at in words if ranks.get(_rank(header[at]) or "", at) != at]
    for coarse, fine in pairwise(chosen):
        pairs = [pair for pair in zip(columns[coarse], columns[fine], strict=True) if all(pair)]
        if len({x for x, _ in pairs}) > len({x for _, x in pairs}):
            unclear.append(fine)
    if unclear or not chosen:
        what = f"what the column {header[unclear[0]]!r} is" if unclear else "where the names are"
        raise ValueError(f"the header {listed(header)} does not say {what}; {_CHOOSE}")
    if leaves and len(chosen) > 1 and "" in (column := columns[chosen[-1]]):
        raise ValueError(
            f"row {column.index('') + 1} has no {header[chosen[-1]]!r}. Fill it in; or, if its group is the "
            f"class, {_CHOOSE}"
        )
    return chosen


Entry = str | Sequence[str]
"""A class: "a/b/leaf", or the names of its path."""

_SLASH = re.compile(r"(?<!\\)/")
_COMMENT = re.compile(r"(```|~~~|#+ |// |sep=).*")
_HEADING = re.compile(
    r"(?i)((class|label|category)[ _]?)?(names?|label|class|category|species|path|list)|.+:"
    r"|(.* )?(classes|labels|categories|class names)"
)
_LIKE_JSON = re.compile(r"""\s*(\{\s*(["']|\d+\s*:)|\[\s*["'\[{\]])""")
_WRAPPERS = "id2label", "label_names", "classes", "categories", "labels", "names"
_WHOLE = 'If each line is one name, set separator="" (--separator "")'


def entries_in(text: str, suffix: str, separator: str | None, ranks: Sequence[str] | None) -> list[Entry]:
    """An entry for each class, in label order. `separator` and `ranks` are as for `Taxonomy.from_file`."""
    if separator is not None and len(separator) > 1:
        raise ValueError(f'separator must be one character, or "" for plain names; got {separator!r}')
    lines = [line.strip() for line in text.split("\n", checks.MAX_CLASSES)] if text else []
    checks.class_count(len(lines))
    if separator is None and lines and _COMMENT.fullmatch(lines[-1]):
        _refuse_headings(lines)
    if lines and (suffix == ".json" or (separator is None and _LIKE_JSON.match(text))):
        paths = _of_data(_data(text), ranks)
    elif separator in ("", "/") or not lines:
        return [line if separator else [line] for line in lines]
    elif mark := separator or _separator_of(lines, suffix, ranks):
        paths = _paths_in(rows := _rows(text, mark), ranks, has_columns=separator is not None)
        if not (separator or ranks) and max(map(len, rows)) == 1:
            _refuse_headings(["".join(path) for path in paths])
    else:
        _refuse_headings(lines)
        if "" not in lines and not _are_paths(lines) and (line := next(filter(_SLASH.search, lines), "")):
            raise ValueError(
                f"the slash in line {lines.index(line) + 1}, {line!r}, may be part of a name or divide a "
                f'path. {_WHOLE}; for paths, set separator="/". Or write \\/ for each slash within a name'
            )
        return list(lines)
    names = [path[0] for path in paths if len(path) == 1]
    is_cut = len(names) == len(paths) and separator != "" and (separator == "/" or _are_paths(names))
    return list(names if is_cut else paths)


def _are_paths(names: list[str]) -> bool:
    parts = [_SLASH.split(name, 1) for name in names]
    return all(len(x) > 1 for x in parts) or _are_grouped(parts)


def _refuse_headings(lines: list[str]) -> None:
    if line := next(filter(_HEADING.fullmatch, lines[:1]), "") or next(filter(_COMMENT.fullmatch, lines), ""):
        raise ValueError(
            f"the line {line!r} looks like a heading, comment or code fence, and would be read as a class; "
            f'delete it. {_WHOLE}; for paths, set separator="/"'
        )


def _separator_of(lines: list[str], suffix: str, ranks: Sequence[str] | None) -> str | None:
    """What divides the cells, if the header, the suffix, `ranks` or tabs say that this is a table."""
    filled, is_table = list(filter(None, lines)), suffix in (".csv", ".tsv") or ranks is not None

    def is_common(pattern: str) -> bool:
        return 2 * sum(bool(re.match(pattern, line)) for line in filled) > len(filled)

    marks = [mark for mark in "\t;|," if is_common(f".*[{mark}]")]
    for mark in "\t;|," if is_table else marks:
        rows = [[cell.strip(' "') for cell in line.split(mark)] for line in filled[:10]]
        if (at := _header_place(rows, ranks, fewest=1 if is_table else 2)) is not None and len(rows[at]) > 1:
            return mark
    if "\t" in marks or (is_table and not marks):  # A single column keeps its commas.
        return "\t"
    if is_table and len(marks) == 1 and not is_common(r"\d+,\d"):
        return marks[0]
    for mark in marks:
        # Neither "tench, Tinca tinca" nor "1,2-diol" nor "fish/cod;eel" has a cell in front.
        if is_table or is_common(r"[^/,]*(,[^\d ]|\D,\d)|\d+, " if mark == "," else f"[^/]*[{mark}]"):
            raise ValueError(
                f"the {mark!r} in lines such as {next(x for x in filled if mark in x)!r} may be part of a "
                f"name or divide columns, and no header says which. {_WHOLE}; for columns, set "
                f'separator="{mark}"'
            )
    return None


def _rows(text: str, separator: str) -> list[Row]:
    reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True, strict=True)
    try:
        return [[cell.strip() for cell in row] for row in reader]
    except csv.Error as error:
        raise ValueError(f"line {reader.line_num} is no row of a table ({error}). {_WHOLE}") from error


def _data(text: str) -> Any:
    """Parse JSON, or what Python prints for a dict or a list."""
    try:
        return json.loads(text, object_pairs_hook=_without_repeats)
    except (json.JSONDecodeError, RecursionError) as error:
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            # Python would join two names that have no comma between them.
            if len(text) < 2**22 and not re.search(r"[\"']\s+[\"']", text):
                return ast.literal_eval(text.strip())
        raise ValueError(f"it is not valid JSON ({error}); mend it there") from error


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(found := dict(pairs)) < len(pairs):
        key = Counter(key for key, _ in pairs).most_common(1)[0][0]
        raise ValueError(f"the key {key!r} occurs twice, and one entry would be lost; give it once")
    return found


def _of_data(data: Any, ranks: Sequence[str] | None) -> list[Row]:
    for key in _WRAPPERS:
        if isinstance(data, Mapping) and isinstance(data.get(key), Mapping | list):
            if len(data) > 1 and all(
                isinstance(x, list) and x and isinstance(x[0], str) for x in data.values()
            ):
                raise ValueError(
                    f"{key!r} may be the list of all classes, or one group among others; keep only that "
                    "list, or write each class as a path, group/name"
                )
            data = data[key]
    if isinstance(data, Mapping) and data:
        pairs = list(data.items())
        if all(map(_is_label, data.values())) and not all(_is_label(k) and type(x) is str for k, x in pairs):
            pairs = [(label, name) for name, label in pairs]
        if all(_is_label(key) for key, _ in pairs):
            if (order := _order_in([str(key) for key, _ in pairs])) is None:
                raise ValueError(
                    f"its labels are not 0..{len(pairs) - 1}; give each class one label, with no gap"
                )
            data = [pairs[at][1] for at in order]
    if not isinstance(data, list | tuple):
        return _of_nested(data, [])
    if all(isinstance(item, str | int) for item in data):
        return [[str(item)] for item in data]
    if all(isinstance(item, list | tuple) for item in data):
        rows = [list(map(_cell, item)) for item in data]
        return _paths_in(rows, ranks, has_columns=True) if max(map(len, rows)) > 1 else rows
    if all(isinstance(item, Mapping) for item in data):
        keys = list(dict.fromkeys(key for item in data for key in item))
        rows = [[_cell(item.get(key)) for key in keys] for item in data]
        return _paths_in(rows, ranks, has_columns=True, header=list(map(str, keys)))
    raise ValueError("its entries are not all names, all lists or all objects")


def _is_label(value: Any) -> bool:
    return isinstance(value, str | int | float) and as_label(str(value)) is not None


def _cell(value: Any) -> str:
    return str(value).strip() if isinstance(value, str | int | float) else ""


def _of_nested(data: Any, above: Row) -> list[Row]:
    """{"bird": ["owl", "crow"]}, at any depth. The classes are in the order of the file."""
    if isinstance(data, Mapping):
        return [x for key, item in data.items() for x in _of_nested(item, [*above, str(key)])] or [above]
    if isinstance(data, list):
        found = ([[*above, item]] if isinstance(item, str) else _of_nested(item, above) for item in data)
        return [x for entries in found for x in entries] or [above]
    raise ValueError(
        f"{above[-1:] or 'an entry'} has the value {data!r:.40}, which says nothing of a class's label; give "
        'a list in label order, a map such as {"0": "tench"}, or a config with id2label'
    )
