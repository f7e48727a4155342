"""The families that are watched on one stream of rows, with their bets."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from torchsets.monitoring._watches import Family, Rows
from torchsets.monitoring._wealth import Wealth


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
