"""Photos inside parquet files, as the Hugging Face hub stores them: a column of {bytes, path}."""

import json
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import islice
from pathlib import Path, PureWindowsPath
from typing import Any

from torchsets._core.files import Name
from torchsets.data._images import Packed
from torchsets.data._roles import CLASS, TRUTH
from torchsets.data._tables import connect, literal
from torchsets.taxonomy._matching import listed

_PLACE = re.compile(r"(.*\.parquet)#([0-9]+)([/\\][^/\\]*)?", re.IGNORECASE | re.DOTALL)
_FROM = "FROM read_parquet($file, hive_partitioning = false)"
_LITTLE_MEMORY = (
    "SET threads = 1; SET streaming_buffer_size = '1KB'; SET enable_external_file_cache = false; "
    "SET disable_parquet_prefetching = true"
)
_MOST_SKIPPED = 1000
"""To a row further on, a new query is quicker than reading on."""


def is_parquet(path: Name) -> bool:
    return Path(path).suffix.lower() == ".parquet"


def holds_photos(path: Name) -> bool:
    return is_parquet(path) and Path(path).is_file() and bool(_photo_columns(_types(Path(path))))


def place_of(path: Name) -> tuple[Path, int] | None:
    """The file and the row of a photo that `Shard.paths` named. None for any other path."""
    found = _PLACE.fullmatch(str(path))
    return (Path(found[1]), int(found[2])) if found and os.path.isfile(found[1]) else None  # noqa: PTH113


class Shard:
    """One parquet file of photos.

    Attributes:
        types: of each column, as DuckDB writes them.
    """

    def __init__(self, file: Path) -> None:
        self.file, self.types = file, _types(file)
        found = _photo_columns(self.types)
        found = [name for name in found if name.lower() in ("image", "img")] or found
        if len(found) != 1:
            raise ValueError(
                f"{file} has photos in the columns {listed(found)}; name the one to classify image"
                if found
                else f"{file} has no column of photos, which would hold their bytes and paths"
            )
        self._photos = _quoted(found[0])

    def names(self) -> list[str]:
        """The file name that each row's photo had, or ""."""
        return self._texts(f"{self._photos}.path")

    def paths(self, names: Sequence[str]) -> list[Path]:
        """What to call each row: its file and number, and its name, as in `test.parquet#7/bee.jpg`."""
        return [Path(f"{self.file}#{row}", PureWindowsPath(x).name) for row, x in enumerate(names)]

    def column(self, name: str) -> list[str]:
        """The cells of a column as text, with "" for an empty one."""
        if name not in self.types:
            raise ValueError(f"{self.file} has no column {name!r}, only {listed(list(self.types))}")
        if self.types[name].endswith((")", "]")) and not self.types[name].startswith(("DECIMAL", "ENUM")):
            raise ValueError(
                f"the column {name!r} of {self.file} has several values in a row; name one with one"
            )
        return self._texts(_quoted(name))

    def labels(self, name: str | None) -> list[str]:
        """The class of each row, by its name if the file has those. "" stands for none, as -1 does there."""
        known = self._class_names()
        if name is None:
            found = [x for x in self.types if x.lower() == "label"] or list(
                filter(TRUTH.fullmatch, self.types)
            )
            found = found or list(known) or list(filter(CLASS.fullmatch, self.types))
            if len(found) > 1:
                raise ValueError(
                    f"the labels of {self.file} could be in any of the columns {listed(found)}; "
                    "name one with label_column= (--label-column)"
                )
            if not found:
                return [""] * len(self.names())
            name = found[0]
        values = ["" if x == "-1" else x for x in self.column(name)]
        if not (classes := known.get(name)):
            return values
        # Two classes of one name must not become one.
        distinct = (f"{x} ({at})" if classes.count(x) > 1 else x for at, x in enumerate(classes))
        name_of = {"": ""} | {str(at): x for at, x in enumerate(distinct)}
        if odd := sorted(set(values) - name_of.keys()):
            raise ValueError(
                f"{self.file} names {len(classes)} classes, but its column {name!r} holds {listed(odd)}; "
                "mend those labels"
            )
        return [name_of[x] for x in values]

    def photos(self, start: int) -> Iterator[bytes | None]:
        """The bytes of each photo from the row `start` on, read as they are asked for."""
        sql = f"SELECT {self._photos}.bytes {_FROM} WHERE file_row_number >= {start}"
        with _result(self.file, sql) as result:
            while row := result.fetchone():
                yield row[0]

    def _texts(self, expression: str) -> list[str]:
        return [(x or "").strip() for (x,) in _query(self.file, f"SELECT ({expression})::VARCHAR {_FROM}")]

    def _class_names(self) -> dict[str, list[str]]:
        """The class names of each column that the `datasets` library marked as a ClassLabel."""
        stored = _query(self.file, "SELECT value FROM parquet_kv_metadata($file) WHERE key = 'huggingface'")
        try:
            features = json.loads(stored[0][0]).get("info", {}).get("features", {}) if stored else {}
            return {
                name: list(map(str, x.get("names") or ()))
                for name, x in features.items()
                if name in self.types and isinstance(x, dict) and x.get("_type") == "ClassLabel"
            }
        except (ValueError, AttributeError, TypeError) as error:
            raise ValueError(
                f"the names of the classes in {self.file} are damaged; write it again"
            ) from error


class Unpacker:
    """Gets photos out of their files. It keeps its place in the last one, so rows in order are cheap."""

    def __init__(self) -> None:
        self._file: Path | None = None
        self._next_row = 0
        self._photos: Iterator[bytes | None] = iter(())

    def __call__(self, path: Path) -> Path | Packed:
        """The photo at `path`. One that has a file of its own is returned as that path."""
        if (place := place_of(path)) is None:
            return path
        file, row = place
        if file != self._file or not 0 <= row - self._next_row <= _MOST_SKIPPED:
            self._photos, self._file, self._next_row = Shard(file).photos(row), file, row
        skipped, self._next_row = row - self._next_row, row + 1
        return Packed(path, next(islice(self._photos, skipped, None), None))


@contextmanager
def _result(file: Path, sql: str) -> Iterator[Any]:
    import duckdb  # Slow to import.

    with connect() as connection:
        try:
            yield connection.execute(_LITTLE_MEMORY).execute(sql, {"file": literal(file)})
        except duckdb.Error as error:
            cause = str(error).partition("\n")[0]
            raise ValueError(f"{file} is not a whole parquet file ({cause:.200})") from error


def _query(file: Path, sql: str) -> list[tuple[Any, ...]]:
    with _result(file, sql) as result:
        return result.fetchall()


def _types(file: Path) -> dict[str, str]:
    return {name: kind for name, kind, *_ in _query(file, f"DESCRIBE SELECT * {_FROM}")}


def _photo_columns(types: dict[str, str]) -> list[str]:
    return [name for name, x in types.items() if re.fullmatch(r'STRUCT\((.*, )?"?bytes"? BLOB.*\)', x)]


def _quoted(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'
