"""Class files as they are published: lines of names or paths, JSON, and tables.

The reading comes from the suffix, a header or an option. A file that has two is refused, or its names are
read whole.
"""

import ast
import csv
import io
import json
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from torchsets._core import checks
from torchsets.taxonomy._class_tables import Row, are_grouped, header_place, order_in, paths_in
from torchsets.taxonomy._matching import as_label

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
    """One for each class, in label order. `separator` and `ranks` are as for `Taxonomy.from_file`."""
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
        paths = paths_in(rows := _rows(text, mark), ranks, is_asked=separator is not None)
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
    return all(len(x) > 1 for x in parts) or are_grouped(parts)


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
        if (at := header_place(rows, ranks, fewest=1 if is_table else 2)) is not None and len(rows[at]) > 1:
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
    """From JSON, or from what Python prints for a dict or list."""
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
            if (order := order_in([str(key) for key, _ in pairs])) is None:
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
        return paths_in(rows, ranks, is_asked=True) if max(map(len, rows)) > 1 else rows
    if all(isinstance(item, Mapping) for item in data):
        keys = list(dict.fromkeys(key for item in data for key in item))
        rows = [[_cell(item.get(key)) for key in keys] for item in data]
        return paths_in(rows, ranks, is_asked=True, header=list(map(str, keys)))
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
