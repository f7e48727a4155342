"""Know the rows that calibrated a classifier when they come again as test rows, even if they were rounded."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch

from torchsets._core.grouping import Array, numbered
from torchsets._parts.fitted import Facts
from torchsets._parts.sketches import near_too_often
from torchsets.classifier._marks import Marks

_SAMPLE, _WAVES = 256, 12


@dataclass(frozen=True, kw_only=True)
class SeenRows(Facts):
    """Enough of some labelled rows to recognise all of them, or many of them among others.

    Attributes:
        spread: of the top probabilities, which sets the scale of the waves.
        means: of those waves, which are smooth functions of each row.
        labels, chances: of up to 256 unsure rows; the largest probabilities are in units of 1e-5.
    """

    rows: int
    spread: float
    means: list[float]
    labels: list[int]
    chances: list[list[int]]

    @classmethod
    def of(cls, marks: Marks) -> "SeenRows":
        # The sample is as good as random, and the same in any order of the rows.
        some = _unsure(marks)
        some = some[np.sin(1e3 * some.signature[:, 1] + some.labels % 1000).argsort(kind="stable")[:_SAMPLE]]
        chances = (1e5 * some.chances).round().astype(int).tolist()
        spread = round(float(marks.confidence.std()), 6) + 0.01
        means = [round(float(wave.mean()), 6) for wave in _waves(marks, spread)]
        return cls(rows=len(marks), spread=spread, means=means, labels=some.labels.tolist(), chances=chances)

    def recur_in(self, marks: Marks) -> bool:
        """Whether the means agree far better than those of two samples do, or too many rows have a twin."""
        own = numbered(marks.labels)

        def agrees(wave: Array, mean: float) -> bool:
            # Two samples may have just the same labels, so only what varies within a label counts.
            error = (wave - (np.bincount(own, wave) / np.bincount(own))[own]).std() / len(marks) ** 0.5
            return bool(abs(wave.mean() - mean) < 0.3 * error)

        if len(marks) == self.rows and all(map(agrees, _waves(marks, self.spread), self.means)):
            return True
        some = _unsure(marks)
        if not (len(some) and self.labels):
            return False
        labels = torch.from_numpy(np.concatenate([some.labels, self.labels]))
        new, old = (1e5 * some.chances).round(), np.array(self.chances, np.float32)
        return near_too_often(labels, torch.from_numpy(new), torch.from_numpy(old))


def _unsure(marks: Marks) -> Marks:
    """The rows that rounding leaves something to know by."""
    return marks[marks.confidence < 0.98]


def _waves(marks: Marks, spread: float) -> Iterator[Array]:
    """Each is [n]. They are nearly uncorrelated, and rounding a row hardly moves them."""
    phase = 0.25 * marks.confidence / spread + 2.4 * (marks.labels % 1009) + 1
    return (np.sin(number * phase) for number in range(1, _WAVES + 1))
