"""Families of rates that a monitor watches, and its bets against them.

Bets against statements of the form "this rate is at most λ", which may be read at any time.

Rows come in blocks. Before block j, a bet's wealth M gains the stake w_j = 1/(j·(j+1)). Each hit then
multiplies it by q/λ, and each other row by (1−q)/(1−λ), for a rate q above λ. While the statement holds,
those factors have a mean of at most 1, and the stakes sum to 1. So by Ville's inequality, the mean of M over
the bets ever reaches 1/δ with probability at most δ. A fractional hit counts in part, which only lowers M.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from torch import Tensor

from torchsets._core.grouping import Array
from torchsets.results._prediction import Prediction

BLOCK = 25
_ODDS_RATIOS = np.array([1.3, 2.0, 4.0, 20.0])[:, None]


class Wealth:
    """For W statements with the `bounds` λ [W] and the `levels` δ [W].

    All that changes is in `state`, whose size is fixed:
        rows: how many have come.
        totals: [2, W], their hits and the rows that count. `settled` has those at the last block's end.
        wealth: [bets, W].
        starts: [3, bets, W], the row and the `totals` at which each bet last began anew.
        alarms: [4, W], for each statement that has failed: at which row, since which, and its hits and rows
            between them. 0 for the others.
    """

    def __init__(self, bounds: Array, levels: Array) -> None:
        self.bounds, self.levels, count = bounds, levels, len(bounds)
        self._per_row = -np.log1p(bounds * (_ODDS_RATIOS - 1))
        self._per_hit = np.log(_ODDS_RATIOS)
        self.state: dict[str, Array] = {
            "rows": np.zeros(1, np.int64),
            "totals": np.zeros((2, count)),
            "settled": np.zeros((2, count)),
            "wealth": np.zeros((len(_ODDS_RATIOS), count)),
            "starts": np.zeros((3, len(_ODDS_RATIOS), count)),
            "alarms": np.zeros((4, count)),
        }

    @property
    def rows(self) -> int:
        return int(self.state["rows"][0])

    def evidence(self) -> Array:
        """[W]: the mean wealth times δ. An alarm sounds at 1."""
        return self.state["wealth"].mean(0) * self.levels

    def blocks(self, rows: int) -> Array:
        """For each of the next `rows`, its block, counted from the one that is open."""
        return (self.rows % BLOCK + np.arange(rows)) // BLOCK

    def add(self, rows: int, counts: Array) -> None:
        """`counts` [blocks, 2, W] has the hits and the rows that count, in each of the `blocks` of `rows`."""
        state, first = self.state, self.rows // BLOCK
        totals, settled, wealth, starts = (state[name] for name in ("totals", "settled", "wealth", "starts"))
        state["rows"] += rows
        ends = counts.cumsum(0) + totals
        totals[:] = ends[-1]
        for block, end in zip(range(first + 1, self.rows // BLOCK + 1), ends, strict=False):
            stake = 1 / (block * (block + 1))
            anew = wealth < stake  # The new stake outweighs all earlier ones.
            np.copyto(starts[0], (block - 1) * BLOCK, where=anew)
            np.copyto(starts[1:], settled[:, None], where=anew)
            hits, counted = end - settled
            wealth += stake
            wealth *= np.exp(np.minimum(hits * self._per_hit + counted * self._per_row, 200))
            np.minimum(wealth, 1e100, out=wealth)
            settled[:] = end
            if (failed := wealth.sum(0) * self.levels >= len(wealth)).any():
                self._note(np.flatnonzero(failed & (state["alarms"][0] == 0)), block * BLOCK)

    def _note(self, failed: Array, row: int) -> None:
        state = self.state
        start = state["starts"][:, state["wealth"][:, failed].argmax(0), failed]
        state["alarms"][:, failed] = [
            np.full(len(failed), row),
            start[0],
            *(state["settled"][:, failed] - start[1:]),
        ]


@dataclass
class Rows:
    """Some rows after the classifier. With labels, `missed` and `losses` [B] say how it did on them.

    `weights` [B] say how much each label counts towards the coverage of all rows, from 0 to 1.
    """

    prediction: Prediction
    per_row: Mapping[str, Tensor]
    labels: Any = None
    missed: Any = None
    losses: Any = None
    weights: Any = 1

    @cached_property
    def predicted(self) -> Array:
        return self.prediction.probs.numpy(force=True).argmax(1)

    @cached_property
    def accepted(self) -> Array:
        return self.prediction.accepted.numpy(force=True)

    def doubt(self, of_selector: bool) -> Array:
        """As in the profile, without a second search for the top class."""
        if of_selector:
            return self.prediction.uncertainty.numpy(force=True)
        return 1 - self.prediction.probs.numpy(force=True)[np.arange(len(self.predicted)), self.predicted]


@dataclass(frozen=True)
class Family:
    """Statements that divide one part of δ.

    Attributes:
        statements: each one's words, for "the rate of …".
        usual: [W], each rate at calibration, or as promised.
        bounds: from a chance to rates [W], each of which the true one exceeds with at most that chance. None
            if `usual` is itself the bound.
        counts: from rows and the block [B] of each, to the hits and the rows that count, [blocks, 2, W].
        mirrored: the second half of the statements are the first half's complements, and have their words.
        scale: of a hit, in the units of the words.
        is_proven: False if `bounds` are a cautious approximation.
    """

    name: str
    statements: Sequence[str]
    usual: Array
    bounds: Callable[[float], Array] | None
    counts: Callable[[Rows, Array], Array]
    mirrored: bool = False
    scale: float = 1
    is_proven: bool = True


def within_groups(blocks: Array, groups: Any, count: int, hits: Array, counted: Any = True) -> Array:
    """`Family.counts` for a rate within each of `count` groups, from each row's group and hit [B]."""
    cells, size = blocks * count + groups, (blocks[-1] + 1) * count
    counted = np.broadcast_to(counted, blocks.shape)
    sums = [np.bincount(cells, weights, size) for weights in (hits * counted, counted)]
    return np.stack([x.reshape(-1, count) for x in sums], 1)


def histogram(blocks: Array, bins: Array, count: int) -> Array:
    """How many rows of each block are in each of `count` bins, [blocks, count]."""
    return np.bincount(blocks * count + bins, minlength=(blocks[-1] + 1) * count).reshape(-1, count)


def of_all_rows(blocks: Array, hits: Array, mirrored: bool) -> Array:
    """`Family.counts` from the `hits` [blocks, W] of events that any row can be."""
    counts = np.empty((len(hits), 2, hits.shape[1] * (1 + mirrored)))
    counts[:, 1] = rows = np.bincount(blocks)[:, None]
    counts[:, 0] = np.concatenate([hits, rows - hits], 1) if mirrored else hits
    return counts


def beta_bound(first: Any, second: Any, chance: float) -> Array:
    """The upper quantile of Beta(first, second). That is 0 where `first` is 0, and 1 where `second` is."""
    from scipy.special import betainccinv  # Slow to import.

    first, second = np.atleast_1d(first, second)
    found = betainccinv(np.maximum(first, 1), np.maximum(second, 1), chance)
    return np.where(second <= 0, 1, np.where(first <= 0, 0, found))


def slack(rows: float, chance: float, thresholds: int = 1) -> float:
    """How far a rate can lie above its value on the `rows` that set its own threshold.

    For one threshold that is the bound of Dvoretzky, Kiefer and Wolfowitz. Several get a further allowance.
    """
    return math.sqrt(-math.log(chance) / (2 * rows)) + (thresholds > 1) * math.sqrt(thresholds / rows)


class Stream:
    """Each family gets an equal part of `delta`, and each of its statements an equal part of that.

    A bound that the calibration rows must supply takes half of its statement's part. `word` is for a row.
    """

    def __init__(self, families: Sequence[Family], delta: float, word: str) -> None:
        self.families, self.word = families, word
        bounds, levels = [np.empty(0)], [np.empty(0)]
        for family in families:
            level = delta / len(families) / len(family.usual) / (1 + (family.bounds is not None))
            bounds.append(family.usual if family.bounds is None else family.bounds(level))
            levels.append(np.full(len(family.usual), level))
        self.wealth = Wealth(np.concatenate(bounds).clip(max=1), np.concatenate(levels))
        self._ends = np.cumsum([len(family.usual) for family in families], dtype=int)

    def add(self, rows: Rows) -> None:
        count = len(rows.prediction)
        blocks = self.wealth.blocks(count)
        counts = [
            np.empty((blocks[-1] + 1, 2, 0)),
            *(family.counts(rows, blocks) for family in self.families),
        ]
        self.wealth.add(count, np.concatenate(counts, 2))

    def evidence(self) -> dict[str, float]:
        parts = np.split(self.wealth.evidence(), self._ends)
        return {family.name: float(x.max()) for family, x in zip(self.families, parts, strict=False)}

    def findings(self) -> list[dict[str, Any]]:
        found = []
        for family, alarms in zip(
            self.families, np.split(self.wealth.state["alarms"], self._ends, 1), strict=False
        ):
            for place in np.flatnonzero(alarms[0]).tolist():
                at, since, hits, rows = alarms[:, place].tolist()
                rates = np.array([family.usual[place], hits / rows])
                usual, rate = (
                    family.scale * (1 - rates if place >= len(family.statements) else rates)
                ).tolist()
                record = {"family": family.name, "what": family.statements[place % len(family.statements)]}
                found.append(
                    record
                    | {
                        "usual": usual,
                        "rate": rate,
                        "counted_in": self.word,
                        "since": int(since),
                        "found_at": int(at),
                    }
                )
        return found
