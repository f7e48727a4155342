"""Which order statistic of n calibration scores is the threshold."""

import bisect
import math
from fractions import Fraction


def rank(rows: int, alpha: float, delta: float | None = None) -> int:
    """j, where the threshold is the j-th smallest score, or -inf for j = 0.

    That is floor(α·(n+1)) in exact fractions or, with `delta`, the largest j with P(Binomial(n, α) < j) ≤ δ.
    """
    if delta is None:
        return math.floor(Fraction(str(alpha)) * (rows + 1))
    from scipy.stats import binom  # Slow to import, and seldom needed.

    return bisect.bisect_right(range(rows), delta, key=lambda count: binom.cdf(count, rows, alpha))


def rows_needed(alpha: float, delta: float | None = None) -> int:
    """The fewest rows that give a threshold."""
    if delta is None:
        return math.ceil(1 / Fraction(str(alpha))) - 1
    near = math.floor(math.log(delta) / math.log1p(-alpha))
    return next(rows for rows in range(near, near + 3) if rank(rows, alpha, delta))


def too_few(rows: int, alpha: float, delta: float | None = None) -> str:
    return f"{needs(alpha, delta)} to calibrate, got {rows}; every set will hold all classes"


def needs(alpha: float, delta: float | None) -> str:
    given = f"alpha={alpha}" + ("" if delta is None else f" with delta={delta}")
    return f"{given} needs at least {rows_needed(alpha, delta)} rows"
