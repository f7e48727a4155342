"""Which order statistic of n calibration scores is the threshold.

The `macro_` functions are for a coverage that is averaged over the classes. There, row i weighs w_i = ω_y/n_y
for its class y, and Δ is the largest of those weights. The threshold is the largest t with Σ w_i·1(score_i ≥
t) ≥ 1 − α + Δ. A class without rows adds nothing to that sum, and so counts as missed.
"""

import bisect
import math
from collections.abc import Sequence
from fractions import Fraction
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from torchsets._core import checks
from torchsets._core.arithmetic import to_float64
from torchsets._core.ranking import count_up_to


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


def weights_setting(average: Any, weights: Any, by: Any, delta: Any) -> tuple[float, ...] | None:
    """`Conformal(class_weights=…)`, checked together with the settings that it must agree with."""
    if average not in ("micro", "macro"):
        raise ValueError(
            f"average must be 'micro', over the rows, or 'macro', over the classes; got {average!r}"
        )
    if average == "macro" and (by is not None or delta is not None):
        raise ValueError(
            "average='macro' has one threshold and a guarantee on average; leave out by and delta"
        )
    if weights is None:
        return None
    if average != "macro":
        raise ValueError(
            "class_weights are for average='macro'; for a shift of the labels, use WeightedConformal"
        )
    found = checks.frozen(checks.per_class("class_weights", weights))
    importances(found, len(found), None)
    return found


def importances(
    weights: Sequence[float] | None, classes: int, allowed: Sequence[int] | None
) -> list[Fraction]:
    """The weight ω of each class, scaled to a sum of 1 over the allowed classes."""
    if weights is not None:
        checks.same_classes(classes, len(weights), "class_weights")
    possible = set(range(classes) if allowed is None else allowed)
    found = [Fraction(str(x)) * (label in possible) for label, x in enumerate(weights or [1] * classes)]
    if not (total := sum(found)):
        raise ValueError("class_weights are 0 for every class that can occur; give at least one a weight")
    return [x / total for x in found]


def macro_rank(labels: Tensor, omega: list[Fraction], alpha: float) -> int:
    """j, where the threshold is the j-th smallest score, or −∞ for 0. `labels` [n] go by rising score."""
    each = _row_weights(labels, omega)
    needed = 1 - Fraction(str(alpha)) + max(each)

    def falls_short(start: int) -> bool:
        counts = labels[start:].bincount().tolist()
        return sum(weight * count for weight, count in zip(each, counts, strict=False) if count) < needed

    return bisect.bisect_left(range(len(labels)), True, key=falls_short)


def macro_p_values(scores: Tensor, ranked: Tensor, labels: Tensor, omega: list[Fraction]) -> Tensor:
    """The p-value of each score: 1 + Δ minus the weight of the higher `ranked` scores [n], at most 1."""
    each = to_float64(scores).new_tensor(list(map(float, _row_weights(labels, omega))))
    above = F.pad(each[labels.to(each.device)].flip(0).cumsum(0).flip(0), (0, 1))
    return (1 + each.max() - above[count_up_to(ranked, scores)]).clamp(max=1)


def macro_too_few(labels: Tensor, omega: list[Fraction], alpha: float) -> str:
    counts = labels.bincount(minlength=len(omega)).tolist()
    absent = [x for x, count in zip(omega, counts, strict=True) if x and not count]
    return (
        f"alpha={alpha} is used up by the {len(absent)} classes without rows, which weigh "
        f"{float(sum(absent)):.3g}, and by one row of the rarest class, which weighs "
        f"{float(max(_row_weights(labels, omega))):.3g}; every set will hold all classes. Give more rows "
        "of the rare classes, or less weight with class_weights"
    )


def macro_quantile(scores: Tensor, labels: Tensor, omega: list[Fraction], alpha: float) -> Tensor:
    """The threshold that covers 1 − α of these rows' weight. It only serves to compare scores."""
    ranked, order = scores.sort()
    each = torch.tensor(list(map(float, _row_weights(labels, omega))), device="cpu")
    mass = each[labels[order].cpu()].cumsum(0)
    return ranked[int((mass < alpha * mass[-1]).sum())]


def _row_weights(labels: Tensor, omega: list[Fraction]) -> list[Fraction]:
    """The weight of one row of each class, or 0 for a class without rows."""
    counts = labels.bincount(minlength=len(omega)).tolist()
    return [x / count if count else Fraction(0) for x, count in zip(omega, counts, strict=True)]
