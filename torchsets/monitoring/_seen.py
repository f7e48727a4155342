"""Which rows a monitor has counted, so that each counts once."""

import hashlib
import os
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np

from torchsets._core.grouping import Array
from torchsets.data._images import Packed, is_image
from torchsets.data._outputs import Outputs, values_of
from torchsets.data._shards import Unpacker
from torchsets.monitoring._overlap import overlap

_NAMES = ("photo", "id", "path")
_TOLERANCE = 0.01
"""Of a sketch. It allows for outputs that were rounded, or computed again in another batch or precision."""

Columns = dict[str, Array]


class Seen:
    """A record of each row. The rows of the latest input come last, in its order.

    Attributes:
        columns: each [n, …]. "photo", "id", "path" and "outputs" are digests, with 0 for none. "sketch" has
            two projections of a named row's outputs. "labelled" says that its label has counted, and "last"
            that it ends an input.
        fed: [1000], digests of whole inputs, which is all that a state of the format 1 remembered.
    """

    def __init__(self) -> None:
        self.fed = np.zeros(1000, np.int64)
        self.columns = _blank(0)

    def __len__(self) -> int:
        return len(self.columns["outputs"])

    def restore(self, columns: Columns) -> None:
        """A column that is left out holds zeros."""
        self.columns = _blank(len(columns.get("outputs", ()))) | columns

    def find(self, outputs: Outputs, labelled: Array) -> tuple[Columns, Array]:
        """The records of these m rows, and the place [m] of each one's first appearance.

        The places count through the n earlier records, and on through these. A row is known by its photo,
        else its id, else its path, else by the rows around it. `labelled` [m] marks those with a label.
        """
        values = values_of(outputs).float().numpy(force=True)
        own, count = _records(outputs, values), len(self)
        both = {name: np.concatenate([self.columns[name], own[name]]) for name in (*_NAMES, "sketch")}
        places = itself = count + np.arange(len(values))
        # The rows that a name has settled differ from all other rows that have such a name.
        settled: Columns = {}

        def take(found: Array) -> Array:
            is_open = places == itself
            for name, rows in settled.items():
                is_open &= ~(rows & (both[name][found] != 0))
            return np.where(is_open, found, places)

        for name in (name for name in _NAMES if own[name].any()):
            found, rows = _by_name(both[name], both["sketch"], count)
            places, settled[name] = take(found), rows
        if count and not any(rows.all() and both[name].all() for name, rows in settled.items()):
            is_rounded = np.isclose(values[0], values[0].round(4), rtol=0, atol=1e-7).all()
            found = overlap(self.columns, own["outputs"], labelled, is_precise=not is_rounded)
            places = take(np.where(found < 0, itself, found))
        # A row's copy in this input follows it to its earlier record.
        return own, np.where(places < count, places, places[(places - count).clip(min=0)])

    def add(self, own: Columns, places: Array, labelled: Array) -> None:
        """Note what `find` gave, and the rows [m] whose label has now counted."""
        count = len(self)
        both = {name: np.concatenate([x, own[name]]) for name, x in self.columns.items()}
        both["labelled"][places[labelled]] = True
        order = np.arange(count)
        if (places >= count).any():
            latest = places[np.sort(np.unique(places, return_index=True)[1])]
            order = np.concatenate([np.delete(order, latest[latest < count]), latest])
            inputs = np.concatenate([[0], self.columns["last"].cumsum()])[order[: -len(latest)]]
            both["last"][order] = np.diff(np.r_[inputs, np.full(len(latest), -1), -2]) != 0
        self.columns = {name: x[order] for name, x in both.items()}

    def fed_before(self, outputs: Outputs, purpose: bytes, counted: int) -> Array:
        """Which rows [m] are an input in `fed`: all of them, or the first `counted`, or none."""
        length = 0
        if self.fed.any():
            paths = [] if outputs.paths is None else outputs.paths.tolist()
            if paths and all(map(_is_photo, paths)):
                rows = [hashlib.sha256(Path(path).read_bytes()).digest() for path in paths]
            else:
                rows = [row.tobytes() for row in values_of(outputs).float().numpy(force=True)]
            lengths = [len(rows), *range(counted, len(rows))[:1]]
            keys = _digests(b"".join([purpose, *sorted(rows[:x])]) for x in lengths)
            length = max((x for x, key in zip(lengths, keys, strict=True) if key in self.fed), default=0)
        return np.arange(len(outputs)) < length


def _blank(rows: int) -> Columns:
    digests = {name: np.zeros(rows, np.int64) for name in (*_NAMES, "outputs")}
    flags = {name: np.zeros(rows, bool) for name in ("labelled", "last")}
    return digests | flags | {"sketch": np.zeros((rows, 2), np.float32)}


def _records(outputs: Outputs, values: Array) -> Columns:
    own = _blank(len(values))
    own["outputs"] = _digests(row.tobytes() for row in values)
    for name, texts in {"id": outputs.ids, "path": outputs.paths}.items():
        if texts is not None:
            own[name] = _digests(x.encode(errors="surrogatepass") for x in texts.tolist())
    if outputs.paths is not None:
        places = {path: at for at, path in enumerate(dict.fromkeys(outputs.paths.tolist()))}
        own["photo"] = _digests(_photos(places))[[places[path] for path in outputs.paths.tolist()]]
    if outputs.ids is not None or outputs.paths is not None:
        directions = np.sin(np.outer(np.arange(1, values.shape[1] + 1) ** 2, [1, 2**0.5]))
        directions /= np.linalg.norm(directions, axis=0)
        own["sketch"] = values.clip(-100, 100) @ directions.astype(np.float32)
    return own


def _digests(contents: Iterable[bytes]) -> Array:
    """64 bits of each, and 0 for one that is empty."""
    found = b"".join(hashlib.sha256(x).digest()[:8] if x else bytes(8) for x in contents)
    return np.frombuffer(found, "<i8")


def _photos(paths: Iterable[str]) -> Iterator[bytes]:
    """The bytes of each, also from within a parquet file. Nothing for what is no photo."""
    unpack = Unpacker()
    for path in paths:
        if isinstance(photo := unpack(Path(path)), Packed):
            yield photo.data or b""
        else:
            yield photo.read_bytes() if _is_photo(path) else b""


def _is_photo(path: str) -> bool:
    return is_image(path) and "\0" not in path and os.access(path, os.R_OK) and Path(path).is_file()


def _by_name(names: Array, sketches: Array, start: int) -> tuple[Array, Array]:
    """For the rows from `start` on: the first row that is the same, and whether the name settles that.

    A name that comes with different outputs is in use for several rows, and settles nothing. If many are, as
    where ids restart, none is trusted: the outputs under the others may be equal by chance.
    """
    rows = np.flatnonzero(np.isin(names, names[start:]) & (names != 0))
    _, first, name_of = np.unique(names[rows], return_index=True, return_inverse=True)
    firsts = rows[first[name_of]]

    def differ(others: Array) -> Array:
        return np.abs(sketches[rows] - sketches[others]).max(1) > _TOLERANCE

    is_reused = np.bincount(name_of, differ(firsts)) > 0
    by_chance = differ(np.random.default_rng(0).permutation(rows)).mean()
    is_trusted = is_reused.sum() <= 0.1 * by_chance * (np.bincount(name_of) > 1).sum()
    is_settled = ~is_reused[name_of] & is_trusted
    found, settled = np.arange(len(names)), np.zeros(len(names), bool)
    found[rows[is_settled]], settled[rows] = firsts[is_settled], is_settled
    return found[start:], settled[start:]
