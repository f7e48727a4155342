"""Tables of scores as people export them: find the header, and tell the classes from the other columns."""

import csv
import itertools
import re
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torchsets._core import checks, extras
from torchsets._core.errors import warn
from torchsets._core.files import Name
from torchsets.taxonomy._matching import listed

OTHERS, _FILLED = "other columns", "is filled"
_SUFFIXES = (".csv", ".tsv", ".parquet")
_SAMPLE_LINES, _SAMPLE_CHARACTERS = 200, 2**26
_NUMBER = re.compile(r"[-+−]?(([0-9]+[.,]?[0-9]*|[.,][0-9]+)(e[-+]?[0-9]+)?|inf(inity)?)", re.IGNORECASE)
_PATH = re.compile(r"(file|image|img)?[ _]?path", re.IGNORECASE)
_ID = re.compile(r"(.*[ _])?(id|uuid)|(file|image|img)[ _]?(name)?|row|name", re.IGNORECASE)
_INDEX = re.compile(r"|#|index|idx|unnamed: [0-9]+|__index_level_[0-9]+__", re.IGNORECASE)


@dataclass(frozen=True)
class Columns:
    """What the user says of the columns. `classes` are those that a predictor or class file knows."""

    label: str | None = None
    id: str | None = None
    ignore: Sequence[str] = ()
    classes: Sequence[str] = ()
    unit: str | None = None


def is_table(path: Name) -> bool:
    return Path(path).suffix.lower() in _SUFFIXES


def read_table(path: Name, given: Columns) -> dict[str, Any]:
    """The scores [n, N] under "", and any "classes", "labels", "ids", "paths" and "units" as text.

    Under `OTHERS` stand the columns that may yet be units or labels, by their names.
    """
    extras.require("tables", "polars")
    import polars as pl

    try:
        is_text = Path(path).suffix.lower() != ".parquet"
        with Path(path).open("rb"):  # For the usual message where it is missing.
            frame, header, sample = _text(path, given) if is_text else _parquet(path)
        scores, roles, others = _roles(header, sample, given)
        texts = roles | {f"{OTHERS} {at}": at for at in others}
        names, schema = frame.collect_schema().names(), frame.collect_schema().dtypes()
        cells = [pl.col(name).cast(pl.String).str.strip_chars().fill_null("") for name in names]
        numbers = [
            cells[at]
            .str.replace(",", ".", literal=True)
            .str.replace("−", "-", literal=True)
            .cast(float, strict=False)
            if schema[at] == pl.String
            else pl.col(names[at])
            for at in scores
        ]
        # Blank rows are dropped afterwards. As a filter, that costs memory in the square of the columns.
        is_filled = (
            pl.concat_str(names, ignore_nulls=True).str.strip_chars() != "" if is_text else pl.lit(True)
        )
        wanted = {key: cells[at] for key, at in texts.items()} | {_FILLED: is_filled}
        table = frame.select(*numbers, **wanted).collect(engine="streaming")
        filled = table.drop_in_place(_FILLED)
        table = table.filter(filled)
        checks.some_rows("the table", len(table))
        if gaps := [
            (int(x.is_null().arg_max() or 0), at)
            for at, x in zip(scores, table, strict=False)
            if x.has_nulls()
        ]:
            row, at = min(gaps)
            cell = frame.select(cells[at]).slice(filled.arg_true()[row], 1).collect().item()
            raise ValueError(
                f"row {row} of the scores has {repr(cell) if cell else 'nothing'} in the column "
                f"{header[at] or at + 1!r}, where a number belongs; mend or drop that row"
            )
    except (pl.exceptions.PolarsError, csv.Error) as error:
        cause = str(error).strip().split("\n")[0]
        raise ValueError(
            f"it is not a whole table in UTF-8 with as many cells in each row ({cause:.200})"
        ) from error
    except UnicodeDecodeError as error:
        raise ValueError(f'it is not UTF-8 text; save it as "CSV UTF-8" ({error})') from error
    found: dict[str, Any] = {key: table[key].to_numpy() for key in roles}
    found[OTHERS] = {header[at]: table[f"{OTHERS} {at}"].to_numpy() for at in others}
    if "units" in found and (blank := found["units"] == "").any():
        raise ValueError(
            f"row {blank.argmax()} has nothing in the column {given.unit!r}; give each row its unit"
        )
    if len(scores) == 1:  # A column of lists.
        return found | {"": checks.tensor(header[scores[0]], table[:, 0].to_list())}
    values = table.drop(*texts).to_numpy(order="c", writable=True)
    return found | {"": values} | ({"classes": [header[at] for at in scores]} if any(header) else {})


def _text(path: Name, given: Columns) -> tuple[Any, list[str], list[list[str]]]:
    """The rows after the header as a lazy frame of text, the header, and the first of those rows."""
    import polars as pl

    with Path(path).open(encoding="utf-8-sig", newline="") as file:
        lines = list(itertools.islice(iter(lambda: file.readline(_SAMPLE_CHARACTERS), ""), _SAMPLE_LINES))

    def split(separator: str) -> list[tuple[int, list[str]]]:
        """The rows that are not blank, each with the number of lines before it."""
        reader, rows, before = csv.reader(lines, delimiter=separator, skipinitialspace=True), [], 0
        for row in reader:
            if any(cells := [cell.strip() for cell in row]):
                rows.append((before, cells))
            before = reader.line_num
        return rows

    def count_numbers(separator: str) -> int:
        try:
            return sum(_is_number(cell) for _, row in split(separator)[-5:] for cell in row)
        except csv.Error:  # With the wrong one, a long row is a single cell that is too long.
            return 0

    separator = max("\t;,|", key=count_numbers)
    rows = split(separator)
    checks.some_rows("the table", len(rows))
    width = statistics.mode(len(row) for _, row in reversed(rows))
    checks.class_count(width)
    start, header = _header([row for _, row in rows], width, given)
    frame = pl.scan_csv(
        Path(path),
        has_header=False,
        separator=separator,
        skip_lines=rows[start][0] if start < len(rows) else len(lines),
        schema={f"column_{at + 1}": pl.String for at in range(width)},
        eol_char="\r" if lines[0].endswith("\r") else "\n",
        glob=False,
    )
    return frame, header, [row + [""] * (width - len(row)) for _, row in rows[start:]]


def _header(rows: list[list[str]], width: int, given: Columns) -> tuple[int, list[str]]:
    """Which of the rows is the first with scores, and the names of the columns. Titles have fewer cells."""
    last = next(row for row in reversed(rows) if len(row) == width)
    numeric = [at for at, cell in enumerate(last) if _is_number(cell)]

    def is_full(row: list[str]) -> bool:
        return len(row) == width and sum(bool(row[at]) for at in numeric) >= max(
            len(numeric) - 1, min(2, len(numeric))
        )

    def names_a_role(row: list[str]) -> bool:
        return any(cell.lower() in ("label", "id", (given.label or "id").lower()) for cell in row)

    def is_words(row: list[str]) -> bool:
        is_data = any(_is_fraction(row[at]) for at in numeric)
        return names_a_role(row) or (
            not is_data and 2 * sum(not _is_number(row[at]) for at in numeric) > len(numeric)
        )

    full = [at for at, row in enumerate(rows) if is_full(row)]
    words = list(itertools.takewhile(lambda at: is_words(rows[at]), full))
    first = [rows[full[0]][at] for at in numeric]
    if words or (not any(map(_is_fraction, first)) and len(set(first)) == len(first)):
        # A row of units may follow the header. Its cells repeat.
        header = max(words or full[:1], key=lambda at: (names_a_role(rows[at]), len(set(rows[at])), at))
        return (words or full[:1])[-1] + 1, rows[header]
    # No header, as from numpy.savetxt. A row before this one is a title, unless it has numbers.
    if any(sum(map(_is_fraction, row)) > 1 or len(row) >= width - 1 > 1 for row in rows[: full[0]]):
        raise ValueError(
            f"its first rows do not have the {width} cells of the others; name each column in one row"
        )
    return full[0], [""] * width


def _parquet(path: Name) -> tuple[Any, list[str], list[list[str]]]:
    import polars as pl

    frame = pl.scan_parquet(Path(path), glob=False)
    head = frame.head(_SAMPLE_LINES).collect()
    sample = [
        ["[]" if isinstance(x, list) else "" if x is None else str(x) for x in row] for row in head.rows()
    ]
    return frame, [name.strip() for name in head.columns], sample


def _roles(
    header: list[str], sample: list[list[str]], given: Columns
) -> tuple[list[int], dict[str, int], list[int]]:
    """The columns of scores; that of the "labels", "ids", "paths" and "units"; and the others."""
    checks.some_rows("the table", len(sample))
    columns = [[row[at] for row in sample if row[at]] for at in range(len(header))]
    free = [at for at, name in enumerate(header) if name or columns[at]]

    def take(name: str, required: bool) -> int | None:
        found = [at for at in free if header[at] == name] or [
            at for at in free if header[at].lower() == name.lower()
        ]
        if len(found) > 1 or (required and not found):
            raise ValueError(f"it has {len(found)} columns named {name!r}; its columns are {listed(header)}")
        return free.pop(free.index(found[0])) if found else None

    roles = {"labels": take(given.label or "label", given.label is not None)}
    roles["ids"] = None if given.id is None else take(given.id, True)
    if given.unit is not None:
        roles["units"] = roles["ids"] if given.unit == given.id else take(given.unit, True)
    for name in given.ignore:
        take(name, True)
    known, named = set(given.classes), any(header)
    is_complete = bool(known) and known <= {header[at] for at in free}

    def is_score(at: int) -> bool:
        if is_complete:
            return header[at] in known
        if 2 * sum(_is_number(cell) or cell.lower() == "nan" for cell in columns[at]) < len(columns[at]):
            return False
        is_key = named and any(pattern.fullmatch(header[at]) for pattern in (_ID, _INDEX, _PATH))
        return not is_key or any(map(_is_fraction, columns[at]))

    lists = [at for at in free if set(columns[at]) == {"[]"}]
    scores = lists if len(lists) == 1 else [at for at in free if is_score(at)]
    if len(scores) < 2 and len(lists) != 1:
        raise ValueError(
            f"it needs a column of numbers for each of two or more classes, and has {len(scores)} among "
            f"{listed(header)}; separate the cells by commas, semicolons or tabs"
        )
    others = [at for at in free if at not in scores]
    roles["paths"] = next((at for at in others if _PATH.fullmatch(header[at])), None)
    distinct = [
        at for at in others if len(set(columns[at])) == len(sample) and not _is_fraction(columns[at][0])
    ]
    keys = [at for at in others if _ID.fullmatch(header[at])] + [at for at in others if at in distinct][::-1]
    if roles["ids"] is None:
        roles["ids"] = next((at for at in keys if at != roles["paths"]), None)
    if unused := [
        header[at] for at in others if at not in roles.values() and not _INDEX.fullmatch(header[at])
    ]:
        warn(
            f"ignoring the columns {listed(unused)}; --label-column, --id-column and --unit-column give a "
            "role"
        )
    plain = [at for at in others if header[at] and at not in lists]
    return scores, {key: at for key, at in roles.items() if at is not None}, plain


def _is_number(cell: str) -> bool:
    return _NUMBER.fullmatch(cell) is not None


def _is_fraction(cell: str) -> bool:
    """A number that is neither a name nor an id."""
    return _is_number(cell) and not cell.isdecimal()
