"""Any table as a list of named columns: CSV, parquet, JSON or a DataFrame. No column has a role yet."""

import glob
import json
import math
import re
import statistics
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from torchsets._core import checks
from torchsets._core.files import Name
from torchsets._core.markup import from_spreadsheet

_TEXT, _JSON = (".csv", ".tsv", ".txt", ".csv.gz", ".tsv.gz"), (".json", ".jsonl", ".ndjson")
MAX_CELLS = 2**29
_SAMPLE = 200
"""How many cells of a column tell whether it holds numbers."""
_NUMBER = re.compile(r"[-+−]?(([0-9]+[.,]?[0-9]*|[.,][0-9]+)(e[-+]?[0-9]+)?|inf(inity)?|nan)", re.IGNORECASE)
_VISIBLE = re.compile(r"\S")
_CUT_AT_DECIMAL_COMMAS = re.compile(
    r"[^,]*,[0-9]+([eE][-+]?[0-9]+)?(?P<separator>[;\t|]) ?"
    r"[-−]?[0-9]+,[0-9]+([eE][-+]?[0-9]+)?((?P=separator).*)?"
)
"""A row such as 0,25;0,75, where the commas would give more cells than the separator does."""
_DIALECT = "header=false, null_padding=true, quote='\"', escape='\"', comment='', hive_partitioning=false"
"""Titles and blank rows have fewer cells than others. Without the padding, DuckDB may skip rows of data."""

_Rows = list[tuple[int, list[str]]]
"""Those of the first rows of a CSV file that are not blank, each with its place."""
HasRole = Callable[[str], bool]
"""Whether a name is that of labels, ids or the like, and not that of a class."""


@dataclass(eq=False)
class Column:
    """One column of a table.

    Attributes:
        cells: [n], numbers, or objects such as text and lists.
        written: gives the cell of a row as the file spells it, for an error message.
    """

    name: str
    cells: NDArray[Any]
    written: Callable[[int], Any] | None = None

    @cached_property
    def sample(self) -> list[Any]:
        """The first cells that are not blank."""
        first = [x for x in self.cells[:_SAMPLE].tolist() if not _is_blank(x)]
        return first or [x for x in self.cells.tolist() if not _is_blank(x)][:_SAMPLE]

    @cached_property
    def is_nested(self) -> bool:
        return self.cells.dtype == object and any(
            isinstance(x, list | dict | np.ndarray) for x in self.sample
        )

    @cached_property
    def is_numeric(self) -> bool:
        if self.cells.dtype.kind in "iuf":
            return not _is_blank(self.cells[0]) or bool(self.sample)
        return not self.is_nested and 2 * sum(_is_number(as_text(x)) for x in self.sample) > len(self.sample)

    @cached_property
    def has_fractions(self) -> bool:
        """Whether it holds measurements, which labels and ids are not."""
        if self.cells.dtype.kind != "f":
            return self.is_numeric and any(as_number(x) % 1 > 0 for x in self.sample)
        return any(bool((np.modf(x)[0] ** 2 > 0).any()) for x in (self.cells[:_SAMPLE], self.cells))

    @cached_property
    def text(self) -> NDArray[Any]:
        """[n], with "" for a blank cell."""
        if self.cells.dtype.kind in "iub":
            return objects(list(map(str, self.cells.tolist())))
        return objects([x.strip() if type(x) is str else as_text(x) for x in self.cells.tolist()])

    @cached_property
    def is_distinct(self) -> bool:
        return len(set(self.text)) == len(self.cells)

    @cached_property
    def numbers(self) -> NDArray[Any]:
        """[n], with NaN for a cell that is no number."""
        if self.cells.dtype.kind in "iuf":
            return self.cells
        return np.array([as_number(x) for x in self.cells.tolist()], dtype=np.float64)

    def refusal(self, row: int, wanted: str) -> ValueError:
        found = as_text(self.cells[row] if self.written is None else self.written(row))
        return ValueError(
            f"row {row} has {repr(found[:80]) if found else 'nothing'} in the column {self.name!r}, where "
            f"{wanted} belongs; mend or drop that row"
        )

    def filled_text(self, wanted: str) -> NDArray[Any]:
        if (blank := self.text == "").any():
            raise self.refusal(int(blank.argmax()), wanted)
        return self.text


def is_frame(x: object) -> bool:
    """Whether it is a DataFrame, of pandas or polars."""
    return not isinstance(x, Tensor) and hasattr(type(x), "columns") and hasattr(type(x), "to_numpy")


def is_table(source: Any) -> bool:
    return is_frame(source) or str(source).lower().endswith((*_TEXT, *_JSON, ".parquet"))


def connect() -> Any:
    """A DuckDB connection that downloads nothing, prints nothing and writes no file."""
    import duckdb  # Slow to import.

    offline = {"autoinstall_known_extensions": False, "autoload_known_extensions": False}
    connection = duckdb.connect(config={**offline, "temp_directory": "", "enable_external_file_cache": False})
    return connection.execute("set enable_progress_bar = false")


def literal(path: Name) -> str:
    """A file's name for DuckDB, which would take a * in it for a pattern."""
    Path(path).open("rb").close()  # For the usual message where it is missing.
    return glob.escape(str(Path(path).resolve()))


def read_table(source: Any, has_role: HasRole) -> list[Column]:
    """The columns of a DataFrame, or of a file of the type that its suffix names. Each has a row or more."""
    if is_frame(source):
        columns = _of_frame(source)
    elif str(source).lower().endswith(_JSON):
        columns = _of_json(source, has_role)
    else:
        import duckdb

        try:
            columns = (
                _of_text(connect(), source, has_role)
                if str(source).lower().endswith(_TEXT)
                else _of_parquet(connect(), source)
            )
        except duckdb.Error as error:
            cause = str(error).strip().split("\n")[0]
            if "utf-8" in str(error).lower() and "unicode" in str(error).lower():
                raise ValueError('it is not UTF-8 text; save it as "CSV UTF-8"') from error
            raise ValueError(f"it is not a whole table, in UTF-8 if it is text ({cause:.200})") from error
    checks.some_rows("the table", len(columns[0].cells) if columns else 0)
    return [x for column in columns for x in _flattened(column) if x.name or x.sample]


def objects(items: Sequence[Any]) -> NDArray[Any]:
    """[n], even if the items are lists."""
    return np.fromiter(items, dtype=object, count=len(items))


def as_text(cell: Any) -> str:
    """A cell as a CSV file would have it, so that the id 7 is the same in every kind of table."""
    if isinstance(cell, str):
        return cell.strip()
    if _is_blank(cell):
        return ""
    if isinstance(cell, bytes | bytearray):
        return cell.decode() if cell.isascii() and cell.decode().isprintable() else cell.hex()
    return str(int(cell) if isinstance(cell, float | np.floating) and float(cell).is_integer() else cell)


def as_number(cell: Any) -> float:
    with suppress(ValueError, TypeError):
        return float(cell.replace(",", ".").replace("−", "-") if isinstance(cell, str) else cell)
    return math.nan


def _is_blank(cell: Any) -> bool:
    if isinstance(cell, str):
        return not cell.strip()
    return cell is None or (isinstance(cell, float | np.floating) and math.isnan(cell))


def _is_number(text: str) -> bool:
    return _NUMBER.fullmatch(text) is not None


def _is_fraction(text: str) -> bool:
    """Whether it is a number with a sign, a point or an exponent, as names and ids seldom are."""
    return _is_number(text) and not text.isdecimal() and text.lower() != "nan"


def _flattened(column: Column) -> Iterator[Column]:
    """Each field of a column of objects becomes a column, unless the objects map classes to scores."""
    first = column.sample[0] if column.cells.dtype == object and column.sample else None
    is_photo = isinstance(first, dict) and first.keys() == {"bytes", "path"}
    if is_photo or not isinstance(first, dict) or all(isinstance(x, int | float) for x in first.values()):
        yield column
    else:
        for field in _of_records([x if isinstance(x, dict) else {} for x in column.cells]):
            yield from _flattened(field)


# CSV


def _of_text(connection: Any, path: Name, has_role: HasRole) -> list[Column]:
    """DuckDB finds the separator and splits the cells. They stay text, so that 007 stays a name."""
    rows = _first_rows(grid := _grid(connection, path))
    if cut := _CUT_AT_DECIMAL_COMMAS.fullmatch(",".join(rows[-1][1]).rstrip(",")):
        rows = _first_rows(grid := _grid(connection, path, cut["separator"]))
    header, start = _header(rows, has_role)
    is_numeric = [
        not has_role(name) and 2 * sum(map(_is_number, cells)) > sum(map(bool, cells))
        for name, *cells in zip(header, *(cells for at, cells in rows if at >= start), strict=False)
    ]
    names, spare = grid.columns[: len(header)], [*grid.columns[len(header) :], "null"]
    # DuckDB converts the numbers, since a Python string for each would take ten times the memory.
    wanted = [
        f"try_cast(replace(replace({name}, ',', '.'), '−', '-') as double) as {name}" if numeric else name
        for name, numeric in zip(names, is_numeric, strict=True)
    ]
    query = f"{_any_filled(names)} as is_filled, {_any_filled(spare)} as is_long, {', '.join(wanted)}"
    is_filled, is_long, *found = map(_unmasked, grid.select(query).fetchnumpy().values())
    places = start + np.flatnonzero((is_filled | is_long)[start:])
    if is_long[places].any():
        raise ValueError(
            f"row {is_long[places].argmax()} has more than the {len(header)} cells of the first; name each "
            "column, and put quotes around a cell that holds the separator"
        )
    kept = slice(start, None) if len(places) == len(is_filled) - start else places

    def written(at: int, row: int) -> Any:
        with connection:
            return grid.limit(1, int(places[row])).fetchall()[0][at]

    return [
        Column(name, cells[kept], partial(written, at))
        if is_numeric[at]
        else Column(
            name, objects([from_spreadsheet(x) if x and x[0] == "'" else x for x in cells[kept].tolist()])
        )
        for at, (name, cells) in enumerate(zip(header, found, strict=True))
    ]


def _grid(connection: Any, path: Name, separator: str | None = None) -> Any:
    """All cells as text. A spare column shows rows with too many, which DuckDB would cut short."""
    import duckdb

    given = f", sep='{separator}'" if separator else ""
    look = f"select Delimiter, len(Columns) from sniff_csv(?, {_DIALECT}, all_varchar=true{given}"
    look += ", sample_size=2048"
    try:
        ((separator, width),) = connection.execute(f"{look})", [literal(path)]).fetchall()
    except duckdb.InvalidInputException:  # Mixed line ends. The strict look is first, since it errs less.
        ((separator, width),) = connection.execute(f"{look}, strict_mode=false)", [literal(path)]).fetchall()
    checks.class_count(width)
    columns = ", ".join(f"c{at}: 'varchar'" for at in range(width + 1))
    file = literal(path).replace("'", "''")
    return connection.sql(
        f"from read_csv('{file}', {_DIALECT}, sep='{separator}', columns={{{columns}}}, auto_detect=false, "
        "strict_mode=false, parallel=false)"
    )


def _any_filled(names: Sequence[str]) -> str:
    """The first cell settles most rows, which spares joining the others."""
    return f"coalesce(nullif(trim({names[0]}), ''), trim(concat({', '.join(names)}))) != ''"


def _first_rows(grid: Any) -> _Rows:
    rows = enumerate([(cell or "").strip() for cell in row] for row in grid.limit(_SAMPLE).fetchall())
    filled = [(at, cells) for at, cells in rows if any(cells)]
    checks.some_rows("the table", len(filled))
    return filled


def _header(rows: _Rows, has_role: HasRole) -> tuple[list[str], int]:
    """The names of the columns, or blanks if there are none, and the place of the first row of data.

    Titles have fewer cells than the rows of data. The first row that is as long is the header if it reads as
    one. The second takes its place if only that names a role, as it does below a row of group names.
    """

    def names_a_role(cells: list[str]) -> bool:
        return any(map(has_role, filter(None, cells)))

    width = statistics.mode(_extent(cells) for _, cells in reversed(rows))
    filled = statistics.mode(sum(map(bool, cells)) for _, cells in reversed(rows))
    full = [(at, x) for at, x in rows if _extent(x) >= width and sum(map(bool, x)) >= filled - 1]
    (place, first), *rest = full
    second = rest[0][1] if rest else []
    has_group_names = not names_a_role(first) and names_a_role(second) and not any(map(_is_fraction, second))
    if has_group_names:
        (place, first), *rest = rest
    for title in (cells for at, cells in rows if at < place):
        lacks_its_number = width == 3 and all(title[:2]) and _is_number(first[2]) > _is_number(first[1])
        is_data = lacks_its_number or sum(map(_is_fraction, title)) > 1
        is_short_header = not has_group_names and width > 3 and all(title[: width - 1])
        if is_data or is_short_header:
            raise ValueError(f"its first rows do not have the {width} cells of the others; name each column")
    if not _is_header(first, [cells for _, cells in rest], has_role):
        return [""] * max(_extent(cells) for _, cells in full), place
    checks.some_rows("the table", len(rest))
    names = [from_spreadsheet(name) for name in first[: _extent(first)]]
    return [re.sub(r"^# +", "", names[0]), *names[1:]], place + 1  # numpy.savetxt writes that in front.


def _extent(cells: list[str]) -> int:
    """How many cells a row has, without the blank ones at its end."""
    return max(at + 1 for at, cell in enumerate(cells) if cell)


def _is_header(first: list[str], rest: list[list[str]], has_role: HasRole) -> bool:
    """Whether the `first` row names the columns of the `rest`. Classes may be named by whole numbers."""
    below = [set(cells) for cells in zip(*rest, strict=True)] or [set()] * len(first)
    recurring = [cell for cell, cells in zip(first, below, strict=True) if cell and cell in cells]
    if any(has_role(cell) for cell in first if cell and cell not in recurring):
        has_scores = any(as_number(cell) % 1 > 0 for cell in first)
        return not has_scores or bool({"id", "label"} & set(map(str.lower, first)))
    if above_scores := [x for x, cells in zip(first, below, strict=True) if any(map(_is_fraction, cells))]:
        numbers = list(filter(_is_number, above_scores))
        return not any(map(_is_fraction, numbers)) and len(set(numbers)) == len(numbers)
    return not any(map(_is_fraction, first)) and not recurring


# Tables whose cells have types


def _of_parquet(connection: Any, path: Name) -> list[Column]:
    table = connection.read_parquet(literal(path), hive_partitioning=False)
    found = table.fetchnumpy().values()
    return [Column(name.strip(), _unmasked(x)) for name, x in zip(table.columns, found, strict=True)]


def _unmasked(cells: Any) -> NDArray[Any]:
    """With NaN or None where a cell is missing."""
    if not np.ma.isMaskedArray(cells):
        return cells
    plain = cells.data if cells.dtype.kind == "f" else cells.data.astype(object)
    plain[np.ma.getmaskarray(cells)] = math.nan if cells.dtype.kind == "f" else None
    return plain


def _of_frame(frame: Any) -> list[Column]:
    """The index of a pandas frame is a column too, as in its CSV file."""
    if not hasattr(frame, "index"):
        named = [(series.name, series) for series in frame]
    else:
        levels = map(frame.index.get_level_values, range(frame.index.nlevels))
        named = [("" if level.name is None else level.name, level) for level in levels] + list(frame.items())

    def cells(series: Any) -> NDArray[Any]:
        if (array := series.to_numpy()).ndim == 1 and array.dtype.kind in "iufb":
            return array
        is_missing = series.isna() if hasattr(series, "isna") else series.is_null()
        return objects([None if gap else x for x, gap in zip(series.to_list(), is_missing, strict=True)])

    def title(name: Any) -> str:
        parts = filter(None, map(str, name)) if isinstance(name, tuple) else [str(name)]  # A MultiIndex.
        return re.sub(r"^# +", "", "_".join(parts).strip())

    return [Column(title(name), cells(series)) for name, series in named]


def _of_json(path: Name, has_role: HasRole) -> list[Column]:
    """From a list of rows, a row on each line, rows under one key or under their ids, or whole columns."""
    try:
        text, documents, end = Path(path).read_text("utf-8-sig"), [], 0
        while start := _VISIBLE.search(text, end):
            document, end = json.JSONDecoder().raw_decode(text, start.start())
            documents.append(document)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"it is not JSON, or JSON Lines, in UTF-8 ({error})") from error
    data = documents[0] if len(documents) == 1 else documents
    while isinstance(data, dict):
        inner = {key: x for key, x in data.items() if isinstance(x, list | dict)}
        tables = [x for x in inner.values() if x and isinstance(x, list) and isinstance(x[0], dict | list)]
        is_one_row = not inner or any(map(has_role, data.keys() - inner.keys()))
        are_alike = len(inner) == len(data) > 1 and len({(type(x), len(x)) for x in inner.values()}) == 1
        if is_one_row:
            data = [data]
        elif inner.keys() - {"index"} == {"columns", "data"}:  # What pandas calls "split".
            rows = zip(data.get("index", range(len(data["data"]))), data["data"], strict=True)
            data = [{"": at} | dict(zip(data["columns"], row, strict=True)) for at, row in rows]
        elif are_alike and any(map(has_role, data)):  # Each entry is a column.
            columns = {key: [*x.values()] if isinstance(x, dict) else x for key, x in data.items()}
            return [Column(key, objects(cells)) for key, cells in columns.items()]
        elif len(tables) == 1 or len(inner) == 1:
            data = tables[0] if tables else next(iter(inner.values()))
        elif len(inner) == len(data):
            data = [{"id": key, "scores": x} for key, x in data.items()]
        else:
            raise ValueError(
                f"it has {len(tables)} lists of rows under the keys {list(inner)[:10]}; keep one"
            )
    if not isinstance(data, list):
        raise ValueError(f"it holds {data!r:.40}, where a list of rows belongs")
    return _of_records([row if isinstance(row, dict) else {"scores": row} for row in data])


def _of_records(records: Sequence[Mapping[str, Any]]) -> list[Column]:
    names = dict.fromkeys(name for record in records for name in record)
    require_room(len(records), len(names))
    return [Column(str(name).strip(), objects([record.get(name) for record in records])) for name in names]


def require_room(rows: int, columns: int) -> None:
    """Refuse too large a table. One that is filled out from lists may be far larger than its file."""
    if rows * columns > MAX_CELLS:
        raise ValueError(
            f"{rows} rows of {columns} columns are above the limit of {MAX_CELLS} cells; divide the file"
        )
