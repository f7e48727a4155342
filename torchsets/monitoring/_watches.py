"""What a monitor watches: families of rates, each with a bound that holds while nothing has changed."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from torch import Tensor

from torchsets._core.grouping import Array
from torchsets.classifier._prediction import Prediction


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
