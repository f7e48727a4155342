"""Choose a reward's cost from labelled rows, as Karlsson and Hössjer (2024) do in their Eq 90–93."""

import itertools
import math
from collections import defaultdict
from fractions import Fraction
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchsets._core import checks
from torchsets._core.arithmetic import at_labels
from torchsets.taxonomy._taxonomy import Taxonomy, require_taxonomy

_CRITERIA = ("only_class", "only_block", "has_class", "has_block")


class BestCost(NamedTuple):
    """The best range of costs. Every cost in (low, high] has the least `failure_rate`, and `cost` is one.

    Examples:
        >>> probs, labels = [[0.9, 0.1], [0.8, 0.2], [0.3, 0.7], [0.6, 0.4]], [0, 0, 1, 1]
        >>> ts.CostCurve(probs, labels, "only_class").best_cost().failure_rate
        0.25
    """

    cost: float
    low: float
    high: float
    failure_rate: float


class CostCurve:
    """The weighted fraction of rows whose set {i : score_i ≥ cost} fails a criterion, for every cost.

    It describes the rows that it was given, and guarantees nothing for new ones.

    Args:
        scores: critical costs [n, N], such as `scores.Composite(taxonomy, ratio)(probs)`.
        labels: the true classes, [n].
        criterion: what a set must do. It is the true class alone for "only_class" (the paper's R̃1). It
            holds that class and none of another block for "only_block" (R̃2). It holds that class for
            "has_class" (R̃3), and any class of its block for "has_block" (R̃4).
        taxonomy: the blocks, for the two criteria that need them.
        weighting: "sample" weighs each row alike, "class" weighs each class alike, and "rarity" weighs a
            class by 1/prior. Classes without rows are left out.
        priors: the frequency of each class, [N], for "rarity".

    Examples:
        >>> probs, labels = [[0.9, 0.1], [0.8, 0.2], [0.3, 0.7], [0.6, 0.4]], [0, 0, 1, 1]
        >>> ts.CostCurve(probs, labels, "has_class").failure_rate([0.3, 0.5, 0.85]).tolist()
        [0.0, 0.25, 0.75]
    """

    def __init__(
        self,
        scores: Any,
        labels: Any,
        criterion: str,
        *,
        taxonomy: Taxonomy | None = None,
        weighting: str = "sample",
        priors: Any = None,
    ) -> None:
        scores = checks.floats("scores", scores).detach().cpu()
        if scores.ndim != 2 or scores.isnan().any():
            raise ValueError(
                f"scores must have shape [n, N] and hold no NaN; got the shape {list(scores.shape)}"
            )
        checks.some_rows("scores", len(scores))
        labels = checks.labels(labels, scores)
        low, high = _met_between(scores, labels, criterion, taxonomy)
        weights = _row_weights(labels.bincount(minlength=scores.shape[1]).tolist(), weighting, priors)

        # A row fails up to `low`, and again above `high`. Integer weights make every sum exact.
        self._total, changes = 0, defaultdict[float, int](int)
        for label, start, stop in zip(labels.tolist(), low.tolist(), high.tolist(), strict=True):
            self._total += weights[label]
            if start < stop:
                changes[start] -= weights[label]
                changes[stop] += weights[label]
        first = self._total + changes.pop(-math.inf, 0)
        points = sorted(point for point, change in changes.items() if change and point < math.inf)
        # _failed[k] holds for the costs above _ends[k−1] and up to _ends[k].
        self._failed = list(itertools.accumulate((changes[point] for point in points), initial=first))
        self._ends = scores.new_tensor([*points, math.inf])

    def failure_rate(self, costs: Any) -> Tensor:
        """The failure rate at each of `costs`, in float64 and in their shape. It is one minus Eq 90."""
        costs = checks.tensor("costs", costs).detach().to(self._ends)
        if costs.isnan().any():
            raise ValueError("costs holds NaN; give numbers")
        rates = self._ends.new_tensor([failed / self._total for failed in self._failed], dtype=torch.float64)
        return rates[torch.searchsorted(self._ends, costs.contiguous())]

    def largest_cost(self, failure_rate: float) -> float:
        """Eq 91: the largest cost with at most this failure rate, the paper's δ. It may be inf."""
        allowed = Fraction(str(checks.number("failure_rate", failure_rate, 0, 1))) * self._total
        met = [place for place, failed in enumerate(self._failed) if failed <= allowed]
        if not met:
            raise ValueError(
                f"no cost has a failure rate of {failure_rate} or less; the least is "
                f"{self.best_cost().failure_rate:.4g}, which best_cost() gives"
            )
        return float(self._ends[met[-1]])

    def best_cost(self) -> BestCost:
        """Eq 92: the lowest range of costs with the least failure rate. `cost` is its middle, if finite."""
        place = self._failed.index(min(self._failed))
        low, high = torch.cat([self._ends.new_tensor([-math.inf]), self._ends])[place : place + 2]
        inner = [cost for cost in ((low + high) / 2, high, low + low.abs() + 1) if low < cost < math.inf]
        cost = float(inner[0]) if inner else 0.0
        return BestCost(cost, float(low), float(high), self._failed[place] / self._total)


def _met_between(scores: Tensor, labels: Tensor, criterion: str, taxonomy: Any) -> tuple[Tensor, Tensor]:
    """Each row meets the criterion at the costs in (low, high], both [n]."""
    if criterion not in _CRITERIA:
        raise ValueError(f"criterion must be one of {list(_CRITERIA)}, got {criterion!r}")
    classes = torch.arange(scores.shape[1], device="cpu")
    groups = require_taxonomy(taxonomy).blocks if criterion.endswith("block") else classes
    checks.same_classes(scores.shape[1], len(groups), "the taxonomy")
    own = groups == groups[labels, None]
    if criterion.startswith("only"):
        return scores.masked_fill(own, -math.inf).amax(1), at_labels(scores, labels)
    return scores.new_full(labels.shape, -math.inf), scores.masked_fill(~own, -math.inf).amax(1)


def _row_weights(counts: list[int], weighting: str, priors: Any) -> list[int]:
    """For each class, the weight w_i/n_i of one of its rows, scaled to integers."""
    if weighting not in ("sample", "class", "rarity"):
        raise ValueError(f"weighting must be 'sample', 'class' or 'rarity', got {weighting!r}")
    totals: list[float] = [*counts] if weighting == "sample" else [1] * len(counts)
    if weighting == "rarity":
        if priors is None or not (priors := checks.per_class("priors", priors)).all():
            raise ValueError("weighting='rarity' needs priors, above 0 for each class")
        checks.same_classes(len(counts), len(priors), "priors")
        totals = (1 / priors).tolist()
    weights = [Fraction(total) / max(count, 1) for total, count in zip(totals, counts, strict=True)]
    scale = math.lcm(*(weight.denominator for weight in weights))
    return [int(weight * scale) for weight in weights]
