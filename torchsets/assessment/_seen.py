"""Remember the rows that a monitor has counted, so that each counts once.

A row is recognised by its photo, its id or its path. Without those there are only its outputs, and different
rows often have equal outputs, as with votes or rounded probabilities. So such rows are matched only where so
many agree, in a run or as a whole, that chance cannot explain it.
"""

import hashlib
import math
import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

import numpy as np

from torchsets._core import grouping
from torchsets._core.grouping import Array
from torchsets.data._images import Packed, is_image
from torchsets.data._outputs import Outputs
from torchsets.data._shards import Unpacker

_LEVEL = 1e-4
"""How seldom new rows may be taken for earlier ones by chance."""


def overlap(records: Mapping[str, Array], digests: Array, labelled: Array, is_precise: bool) -> Array:
    """For each of m new rows, its place among the n `records` of `Seen` by its outputs alone, or else −1.

    Args:
        digests: [m], of the outputs of the new rows.
        labelled: [m], which of them have a label.
        is_precise: whether the outputs have so many digits that they are seldom equal by chance.
    """
    last, count = records["last"], len(records["last"])
    _, distinct_of, totals = np.unique(
        np.r_[records["outputs"], digests], return_inverse=True, return_counts=True
    )
    old, new, rates = distinct_of[:count], distinct_of[count:], totals / len(distinct_of)
    in_old, in_new = (np.bincount(x, minlength=len(totals)) for x in (old, new))
    never_tied = is_precise and max(in_old.max(), in_new.max()) == 1

    # A log grows at its end, or at its start.
    found = _runs(records["outputs"], last, digests, rates[new], never_tied)
    rest = np.flatnonzero(found < 0)[::-1]
    is_first = np.r_[True, last[:-1]]
    back = _runs(records["outputs"][::-1], is_first[::-1], digests[rest], rates[new][rest], False)
    found[rest] = np.where((back < 0) | np.isin(count - 1 - back, found), -1, count - 1 - back)

    # A table in another order holds all of the latest input. Among equal rows, those with labels pair up.
    start = np.flatnonzero(is_first)[-1]
    latest, rows = np.setdiff1d(np.arange(start, count), found), np.flatnonzero(found < 0)
    if _holds_all(new[rows], old[latest], rates):
        latest = latest[np.lexsort([~records["labelled"][latest], old[latest]])]
        rows = rows[np.lexsort([~labelled[rows], new[rows]])]
        found[rows[np.searchsorted(new[rows], old[latest]) + grouping.places(old[latest])]] = latest

    # Any other overlap shows in outputs that came only once.
    place_of = np.zeros(len(totals), int)
    place_of[old] = np.arange(count)
    is_single = (in_old[new] == 1) & (in_new[new] == 1) & (found < 0)
    # After Good and Turing, those that came twice say how often a new row equals one that came once.
    expected = (found < 0).sum() * 2 * ((in_old == 2).sum() + 1) / count
    matches = is_single.sum()
    if matches > 4 * expected and grouping.poisson_tail(matches, expected) < _LEVEL:
        found[is_single] = place_of[new[is_single]]
    return found


def _runs(old: Array, last: Array, new: Array, rates: Array, never_tied: bool) -> Array:
    """Match the first rows of `new` [m] to runs in `old` [n]. Returns their places [m], and −1 for the rest.

    A run must reach the `last` row of an earlier input, or the end of this one, and be too long for chance.
    `rates` [m] say how common each row's outputs are. If the outputs are `never_tied`, a run of any length
    counts when it reaches the end of `old`.
    """
    repeats = np.r_[False, new[1:] == new[:-1]][: len(new)]
    # In a sorted table, that a row equals the one before says little.
    surprise = -np.log(np.maximum(rates, repeats * repeats.sum() / max(1, len(new))))
    history, found, at = old.tobytes(), np.full(len(new), -1), 0
    while at < len(new):
        place, length = _longest_prefix(new[at:], old, history)
        if at + length < len(new):
            length = int(np.flatnonzero(last[place : place + length]).max(initial=-1)) + 1
        is_sure = surprise[at : at + length].sum() > math.log(len(old) / _LEVEL)
        if not length or not (is_sure or (never_tied and place + length == len(old))):
            break
        if np.isin(places := np.arange(place, place + length), found[:at]).any():
            break
        found[at : at + length], at = places, at + length
    return found


def _longest_prefix(new: Array, old: Array, history: bytes) -> tuple[int, int]:
    """Find the longest start of `new` in `old`, whose bytes are `history`. Returns its place and length."""
    place = length = 0
    while length < len(new) and (at := history.find(new[: length + 1].tobytes(), place * old.itemsize)) >= 0:
        place = at // old.itemsize
        size = min(len(new), len(old) - place)
        length = max(length + 1, int(np.r_[new[:size] == old[place : place + size], False].argmin()))
    return place, length


def _holds_all(new: Array, old: Array, rates: Array) -> bool:
    """Whether `new` has each kind of output as often as `old`, where chance would not have done that."""
    from scipy.special import gammaln  # Slow to import.

    held, wanted = (np.bincount(x, minlength=len(rates)) for x in (new, old))
    if not 0 < len(old) <= len(new) <= 4 * len(old) or (held < wanted).any():
        return False
    wanted, rates = wanted[wanted > 0], rates[wanted > 0]
    if len(new) == len(old):
        log_chance = gammaln(len(new) + 1) + (wanted * np.log(rates) - gammaln(wanted + 1)).sum()
    else:
        log_chance = np.log(grouping.poisson_tail(wanted, len(new) * rates).clip(min=1e-300)).sum()
    # The rates come from these very rows, which makes the chance look smaller than it is.
    return bool(log_chance < 1.5 * math.log(_LEVEL))


_NAMES = ("photo", "id", "path")
_TOLERANCE = 0.01
"""How far two sketches of one row may differ, as after rounding or a pass in another precision."""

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
        """Take the `columns` of a saved state, which leaves out those that hold only zeros."""
        self.columns = _blank(len(columns.get("outputs", ()))) | columns

    def find(self, outputs: Outputs, labelled: Array) -> tuple[Columns, Array]:
        """The records of these m rows, and the place [m] of each one's first appearance.

        The places count through the n earlier records, and on through these. A row is known by its photo,
        else its id, else its path, else by the rows around it. `labelled` [m] marks those with a label.
        """
        values = outputs._values.float().numpy(force=True)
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
        """Remember the rows that `find` returned. `labelled` [m] marks those whose label has now counted."""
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
        """Mark the rows [m] that form an input in `fed`: all of them, the first `counted`, or none."""
        length = 0
        if self.fed.any():
            paths = [] if outputs.paths is None else outputs.paths.tolist()
            if paths and all(map(_is_photo, paths)):
                rows = [hashlib.sha256(Path(path).read_bytes()).digest() for path in paths]
            else:
                rows = [row.tobytes() for row in outputs._values.float().numpy(force=True)]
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
    """A digest of 64 bits for each of the `contents`, and 0 for an empty one."""
    found = b"".join(hashlib.sha256(x).digest()[:8] if x else bytes(8) for x in contents)
    return np.frombuffer(found, "<i8")


def _photos(paths: Iterable[str]) -> Iterator[bytes]:
    """The bytes of each photo, which may lie in a parquet file. A path that is no photo gives none."""
    unpack = Unpacker()
    for path in paths:
        if isinstance(photo := unpack(Path(path)), Packed):
            yield photo.data or b""
        else:
            yield photo.read_bytes() if _is_photo(path) else b""


def _is_photo(path: str) -> bool:
    return is_image(path) and "\0" not in path and os.access(path, os.R_OK) and Path(path).is_file()


def _by_name(names: Array, sketches: Array, start: int) -> tuple[Array, Array]:
    """For each row from `start` on, the first row with its name, and whether that shows them to be one row.

    A name that comes with different outputs is in use for several rows, and so shows nothing. If many names
    are, as where ids restart, none is trusted, since the outputs under the others may be equal by chance.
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
