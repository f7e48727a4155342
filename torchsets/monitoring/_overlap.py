"""Where an input continues earlier ones, if nothing but the outputs tells its rows apart.

Equal outputs need not be the same row: votes and rounded probabilities are often equal by chance. So rows are
only matched where chance cannot explain that so many agree.
"""

import math
from collections.abc import Mapping

import numpy as np

from torchsets._core import grouping
from torchsets._core.grouping import Array

_CHANCE = 1e-4


def overlap(records: Mapping[str, Array], digests: Array, labelled: Array, is_precise: bool) -> Array:
    """For each of m rows, its place among the n `records` of `Seen`, or −1.

    `digests` [m] are of the rows' outputs, `labelled` [m] marks those with a label, and `is_precise` says
    that the outputs have many digits.
    """
    last, count = records["last"], len(records["last"])
    _, kinds, totals = np.unique(np.r_[records["outputs"], digests], return_inverse=True, return_counts=True)
    old, new, rates = kinds[:count], kinds[count:], totals / len(kinds)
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
    if matches > 4 * expected and _at_least(matches, expected) < _CHANCE:
        found[is_single] = place_of[new[is_single]]
    return found


def _runs(old: Array, last: Array, new: Array, rates: Array, never_tied: bool) -> Array:
    """The places [m] in `old` [n] of the first rows of `new` [m], and −1 for the others.

    A run of rows must reach the `last` row of an earlier input, or the end of this one. `rates` [m] say how
    common each row's outputs are. If outputs are `never_tied`, a run that reaches the very end is enough.
    """
    repeats = np.r_[False, new[1:] == new[:-1]][: len(new)]
    # In a sorted table, that a row equals the one before says little.
    surprise = -np.log(np.maximum(rates, repeats * repeats.sum() / max(1, len(new))))
    history, found, at = old.tobytes(), np.full(len(new), -1), 0
    while at < len(new):
        place, length = _longest_prefix(new[at:], old, history)
        if at + length < len(new):
            length = int(np.flatnonzero(last[place : place + length]).max(initial=-1)) + 1
        is_sure = surprise[at : at + length].sum() > math.log(len(old) / _CHANCE)
        if not length or not (is_sure or (never_tied and place + length == len(old))):
            break
        if np.isin(places := np.arange(place, place + length), found[:at]).any():
            break
        found[at : at + length], at = places, at + length
    return found


def _longest_prefix(new: Array, old: Array, history: bytes) -> tuple[int, int]:
    """The place in `old`, whose bytes are `history`, and the length of the longest start of `new` in it."""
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
        log_chance = np.log(_at_least(wanted, len(new) * rates).clip(min=1e-300)).sum()
    # The rates come from these very rows, which makes the chance look smaller than it is.
    return bool(log_chance < 1.5 * math.log(_CHANCE))


def _at_least(count: Array, mean: Array) -> Array:
    """The chance that a Poisson variable reaches `count`."""
    from scipy.special import gammainc  # Slow to import.

    return gammainc(count, mean)
