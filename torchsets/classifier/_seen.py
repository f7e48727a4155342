"""Know the rows that calibrated a classifier when they come again as test rows, even if they were rounded."""

from dataclasses import dataclass

import numpy as np
import torch

from torchsets._core.grouping import Array
from torchsets._parts.fitted import Facts
from torchsets._parts.sketches import near_too_often
from torchsets.classifier._marks import Marks

_SAMPLE, _WAVES = 256, 12


@dataclass(frozen=True, kw_only=True)
class SeenRows(Facts):
    """Enough of some labelled rows to recognise all of them, or many of them among others.

    Attributes:
        means: of a few smooth functions of each row.
        labels, chances: of up to 256 rows; the largest probabilities are in units of 1e-5.
    """

    rows: int
    means: list[float]
    labels: list[int]
    chances: list[list[int]]

    @classmethod
    def of(cls, marks: Marks) -> "SeenRows":
        some = marks[np.lexsort((marks.confidence, marks.labels))[:: -(-len(marks) // _SAMPLE)]]
        chances = (1e5 * some.chances).round().astype(int).tolist()
        means = _waves(marks).mean(0).round(6).tolist()
        return cls(rows=len(marks), means=means, labels=some.labels.tolist(), chances=chances)

    def recur_in(self, marks: Marks) -> bool:
        """Whether the means agree far better than those of two samples do, or too many rows have a twin."""
        waves = _waves(marks)
        errors = waves.std(0) / len(marks) ** 0.5
        if len(marks) == self.rows and (np.abs(waves.mean(0) - self.means) < 0.3 * errors).all():
            return True
        labels = torch.from_numpy(np.concatenate([marks.labels, self.labels]))
        new, old = (
            torch.from_numpy(x) for x in ((1e5 * marks.chances).round(), np.array(self.chances, np.float32))
        )
        return near_too_often(labels, new, old)


def _waves(marks: Marks) -> Array:
    """[n, 12]. They are nearly uncorrelated, and rounding a row hardly moves them."""
    number = 1 + np.arange(_WAVES)
    return np.sin(number * (0.7 * marks.confidence[:, None] + 2.4 * (marks.labels[:, None] % 1009) + 1))
