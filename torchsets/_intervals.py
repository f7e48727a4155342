"""95% intervals for what is measured on independent rows."""

from typing import Any

import numpy as np
from torch import Tensor


def of_share(hits: Any, rows: Any) -> tuple[Any, Any]:
    """Clopper and Pearson's exact interval, for counts or for arrays of them."""
    from scipy.stats import beta  # Slow to import.

    low, high = beta.ppf(0.025, hits, rows - hits + 1), beta.ppf(0.975, hits + 1, rows - hits)
    return np.where(hits > 0, low, 0), np.where(hits < rows, high, 1)


def of_mean(values: Tensor, binary: bool) -> tuple[float, float] | None:
    """For the mean of `values` [n]: exact if they are `binary`, else by Student's t. None for too few."""
    from scipy.stats import t  # Slow to import.

    x = values.cpu().double()
    if len(x) < (1 if binary else 2):
        return None
    if binary:
        low, high = of_share(int(x.sum()), len(x))
        return float(low), float(high)
    half = float(t.ppf(0.975, len(x) - 1) * x.std() / len(x) ** 0.5)
    return max(float(x.mean()) - half, 0), float(x.mean()) + half
