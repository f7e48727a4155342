"""95% intervals for what is measured on independent rows."""

import math
import statistics
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor


def of_rate(hits: Any, rows: Any) -> tuple[Any, Any]:
    """Clopper and Pearson's exact interval, for counts or for arrays of them."""
    from scipy.special import betaincinv  # Slow to import.

    low, high = betaincinv(hits, rows - hits + 1, 0.025), betaincinv(hits + 1, rows - hits, 0.975)
    return np.where(hits > 0, low, 0), np.where(hits < rows, high, 1)


def of_mean(values: Tensor, weights: Tensor) -> tuple[float, float] | None:
    """For the weighted mean of `values` [n], as if there were as many rows as the `weights` [n] sum to.

    It is exact for booleans, and else by Student's t. None for too few rows.
    """
    from scipy.special import stdtrit  # Slow to import.

    x, rows = values.cpu().double(), float(weights.sum())
    total = float((x * weights).sum())
    if values.dtype == torch.bool and rows:
        low, high = of_rate(total, rows)
        return float(low), float(high)
    if rows < 2:
        return None
    mean = total / rows
    half = float(stdtrit(rows - 1, 0.975) * ((x - mean).square() @ weights / (rows - 1) / rows) ** 0.5)
    return max(mean - half, 0), mean + half


def standard_error(figure: Callable[[Tensor], Any], rows: int) -> float:
    """Of a `figure` of the rows with some indices, by 100 seeded resamples of all `rows`."""
    generator = torch.Generator().manual_seed(0)
    draws = (torch.randint(rows, (rows,), generator=generator, device="cpu") for _ in range(100))
    return statistics.stdev(float(figure(draw)) for draw in draws)


def beta_bound(first: Any, second: Any, chance: float) -> Any:
    """The upper quantile of Beta(first, second). That is 0 where `first` is 0, and 1 where `second` is."""
    from scipy.special import betainccinv  # Slow to import.

    first, second = np.atleast_1d(first, second)
    found = betainccinv(np.maximum(first, 1), np.maximum(second, 1), chance)
    return np.where(second <= 0, 1, np.where(first <= 0, 0, found))


def sampling_slack(rows: float, chance: float, thresholds: int = 1) -> float:
    """How far a rate can lie above its value on the `rows` that set its own threshold.

    For one threshold that is the bound of Dvoretzky, Kiefer and Wolfowitz. Several get a further allowance.
    """
    return math.sqrt(-math.log(chance) / (2 * rows)) + (thresholds > 1) * math.sqrt(thresholds / rows)


def effective_rows(weights: Any, failures: Any, groups: Any, count: int) -> Any:
    """The effective sample size of each of `count` groups, on the cautious side.

    The entries [n] are independent, and each has `failures` out of its weight. The size is Kish's, or less
    where the heavy entries fail more often.
    """

    def mean_weight(by: Any) -> Any:
        return ratio(np.bincount(groups, weights * by, count), np.bincount(groups, by, count))

    return ratio(np.bincount(groups, weights, count), np.maximum(mean_weight(weights), mean_weight(failures)))


def ratio(top: Any, bottom: Any) -> Any:
    """0 where `bottom` is."""
    return np.divide(top, bottom, out=np.zeros(len(top)), where=bottom > 0)
