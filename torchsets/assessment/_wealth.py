"""Bets against statements of the form "this rate is at most λ", which may be read at any time.

Rows come in blocks. Before block j, a bet's wealth M gains the stake w_j = 1/(j·(j+1)). Each hit then
multiplies it by q/λ, and each other row by (1−q)/(1−λ), for a rate q above λ. While the statement holds,
those factors have a mean of at most 1, and the stakes sum to 1. So by Ville's inequality, the mean of M over
the bets ever reaches 1/δ with probability at most δ. A fractional hit counts in part, which only lowers M.
"""

import numpy as np

from torchsets._core.grouping import Array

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
