"""95% intervals for what is measured on independent rows."""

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
