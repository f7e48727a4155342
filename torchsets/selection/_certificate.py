"""A threshold whose accepted rows have a mean loss of at most λ, with probability 1 − δ.

docs/methods.md gives the argument. Every choice of test depends on n, λ and δ alone.
"""

import bisect
import math
from dataclasses import dataclass, replace

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from torchsets._core import ranking
from torchsets._core.draws import shuffled
from torchsets._core.ranking import tie_groups

_ROWS_FOR_GRID = 500
_STARTS = (0.04, 0.1, 0.25, 0.6)


def certified(
    uncertainty: Tensor, losses: Tensor, risk: float, delta: float, max_loss: float | None, seed: int
) -> tuple[float, float] | None:
    """Return the certified cut (θ, τ), with τ either 0 or 1, or None if no threshold passes.

    The rows [n] are checked and on the CPU. A few random pilot rows give the grid of thresholds, and the
    other rows test them.
    """
    if len(uncertainty) < _ROWS_FOR_GRID:
        return _by_ranks(uncertainty, losses, risk, delta, max_loss)
    order = shuffled(len(uncertainty), seed)
    pilot, tested = order.tensor_split([min(200, len(order) // 10)])
    grid = torch.cat([uncertainty[pilot].sort().values, uncertainty.new_tensor([math.inf])])
    values, rows, totals = tie_groups(uncertainty[tested], losses[tested])
    p_values = _p_values(rows, totals, torch.searchsorted(values, grid, right=True), risk, max_loss)

    return last_passed(grid, p_values, [int(start * len(pilot)) for start in _STARTS], delta)


def certified_in_group(
    uncertainty: Tensor, losses: Tensor, risk: float, delta: float, max_loss: float | None, seed: int
) -> tuple[float, float] | None:
    """`certified` for the few rows of one class. Pilot rows give only the starts, and every θ is tested."""
    if len(uncertainty) < max(40, 2 * rows_needed(risk, delta, max_loss)):
        return _by_ranks(uncertainty, losses, risk, delta, max_loss)
    order = shuffled(len(uncertainty), seed)
    pilot, tested = order.tensor_split([pilot_rows(len(order))])
    fractions = start_fractions(len(order), risk, delta, max_loss)
    quantiles = torch.cat([uncertainty[pilot].sort().values, uncertainty.new_tensor([math.inf])])
    starts = quantiles[(fractions * len(pilot)).astype(int)]
    values, rows, totals = tie_groups(uncertainty[tested], losses[tested])
    grid = torch.cat([values, starts, quantiles[-1:]]).unique()
    p_values = _p_values(rows, totals, torch.searchsorted(values, grid, right=True), risk, max_loss)
    return last_passed(grid, p_values, torch.searchsorted(grid, starts).tolist(), delta)


def pilot_rows(rows: int) -> int:
    """How many of the `rows` say where the tests start. They are not tested."""
    return min(200, max(8, rows // 16))


def start_fractions(rows: int, risk: float, delta: float, max_loss: float | None) -> NDArray[np.float64]:
    """The fractions of the `rows` at which the tests start. The lowest has enough rows to pass."""
    least = min(1, 1.5 * rows_needed(risk, delta, max_loss) / max(1, rows))
    return np.geomspace(max(least, _STARTS[0]), min(1, max(2 * least, _STARTS[-1])), 3 + (least < 0.1))


def last_passed(
    grid: Tensor, p_values: NDArray[np.float64], starts: list[int], delta: float
) -> tuple[float, float] | None:
    """Test the thresholds in rising order, and return the largest that passes.

    Each start adds an equal part of δ to the level. A test that passes hands its level on to the next one,
    and a test that fails loses it.
    """
    fractions = np.bincount(starts, minlength=len(grid)) / len(starts)
    level, best = 0.0, None
    for theta, p_value, fraction in zip(grid.tolist(), p_values.tolist(), fractions.tolist(), strict=True):
        level += fraction * delta
        if level and p_value <= level:
            best = theta, 1.0
        else:
            level = 0
    return best


def rows_lacking(
    uncertainty: Tensor, losses: Tensor, risk: float, delta: float, max_loss: float | None
) -> int:
    """The fewest further rows with which a threshold could pass, if they were the surest and had no loss."""
    needed = rows_needed(risk, delta, max_loss)
    if not len(uncertainty):
        return needed
    _, rows, totals = tie_groups(uncertainty, losses)
    every = torch.arange(1, len(rows) + 1, device="cpu")

    def passes(more: int) -> bool:
        return bool((_p_values(rows + more, totals, every, risk, max_loss) <= delta).any())

    return max(1, bisect.bisect_left(range(needed), True, key=passes))


def rows_to_certify(
    rows: Tensor, totals: Tensor, risk: float, delta: float, max_loss: float | None
) -> int | None:
    """About how many rows would pass, if their losses were spread as those of these tie groups [G] are.

    None if a thousand times as many would not.
    """
    rows, totals, count = rows.cpu(), totals.cpu(), int(rows[-1])
    groups = torch.searchsorted(rows, (count * torch.tensor([*_STARTS, 1], device="cpu")).long()) + 1
    for factor in (1.2 ** np.arange(1, 39)).tolist():
        more = (rows * factor).long(), (totals * factor).floor()
        if (_p_values(*more, groups, risk, max_loss) <= delta / len(_STARTS)).any():
            return int(float(f"{factor * count:.2g}"))
    return None


def rows_needed(risk: float, delta: float, max_loss: float | None) -> int:
    """The fewest accepted rows that pass a test at the level δ, if none of them has a loss."""
    fraction = risk / (max_loss or 1)
    return 1 if fraction >= 1 else math.ceil(math.log(delta) / math.log1p(-fraction))


def _by_ranks(
    uncertainty: Tensor, losses: Tensor, risk: float, delta: float, max_loss: float | None
) -> tuple[float, float] | None:
    """Bonferroni over a few fixed ranks k, each with θ = s_(k+1) and the rows strictly below."""
    count = len(uncertainty)
    tests = min(max(count // rows_needed(risk, delta, max_loss), 1), 10)
    lowest = min(count, rows_needed(risk, delta / tests, max_loss))
    ranks = torch.linspace(count, lowest, tests, dtype=torch.float64, device="cpu").round().long()
    values, rows, totals = tie_groups(uncertainty, losses)
    groups = torch.searchsorted(rows, ranks, right=True)
    passed = groups[torch.from_numpy(_p_values(rows, totals, groups, risk, max_loss) <= delta / tests)]
    if not len(passed):
        return None
    return (math.inf, 1.0) if passed[0] == len(values) else (float(values[passed[0]]), 0.0)


def _p_values(
    rows: Tensor, totals: Tensor, groups: Tensor, risk: float, max_loss: float | None
) -> NDArray[np.float64]:
    """For each count in `groups` of leading tie groups, the p-value of "their mean loss exceeds `risk`"."""
    from scipy.special import rel_entr  # Slow to import, and seldom needed.
    from scipy.stats import binom

    count, total = (np.append(0, x.numpy())[groups.numpy()] for x in (rows, totals))
    if risk >= (max_loss or 1):
        return np.zeros(len(groups))
    if max_loss is None:
        return binom.cdf(total, count, risk)
    # Hoeffding–Bentkus, for losses scaled to [0, 1].
    total, risk = total / max_loss, risk / max_loss
    mean = np.minimum(total / np.maximum(count, 1), risk)
    hoeffding = np.exp(-count * (rel_entr(mean, risk) + rel_entr(1 - mean, 1 - risk)))
    return np.minimum(hoeffding, math.e * binom.cdf(np.ceil(total), count, risk))


Cut = tuple[float, float]
"""The threshold θ on the uncertainty, and the chance τ of accepting a row that equals it."""

NOTHING: Cut = (-math.inf, 0.0)


@dataclass(frozen=True)
class Target:
    """The settings of a `Selector`, for one group of rows. `in_group` says that there are others."""

    cost: float | None
    risk: float | None
    accept_rate: float | None
    delta: float | None
    max_loss: float | None
    seed: int
    in_group: bool = False

    def cut(self, s: Tensor, losses: Tensor) -> Cut:
        """Choose the cut from checked uncertainties `s` [n] and their `losses` [n]."""
        if self.risk is not None and self.delta is not None:
            method = certified_in_group if self.in_group else certified
            return method(s.cpu(), losses.cpu(), self.risk, self.delta, self.max_loss, self.seed) or NOTHING
        values, rows, totals = ranking.tie_groups(s, losses)
        if self.cost is not None:
            group, tau = ranking.cut_for_cost(rows, totals, self.cost)
        elif self.risk is not None:
            group, tau = ranking.cut_for_risk(rows, totals, self.risk)
        else:
            assert self.accept_rate is not None
            group, tau = ranking.cut_for_rate(rows, self.accept_rate)
        if group == len(values):
            return math.inf, 1.0
        return (float(values[group]), tau) if group or tau else NOTHING

    def failure(self, s: Tensor, losses: Tensor) -> str:
        """Why the cut of these rows accepts nothing, and what would help."""
        _, rows, totals = ranking.tie_groups(s, losses)
        if self.risk is not None and self.delta is not None:
            lowest = self._lowest_risk(s, losses, self.risk)
            could = "They can certify no risk." if lowest is None else f"They can certify risk={lowest:g}."
            needed = rows_to_certify(rows, totals, self.risk, self.delta, self.max_loss)
            loss_free = rows_needed(self.risk, self.delta, self.max_loss)
            more = (
                "Even their surest rows have more loss than that, so more rows are unlikely to help"
                if needed is None
                else f"This risk would take about {needed} such rows"
            )
            return (
                f"no threshold can be certified for risk={self.risk} and delta={self.delta} on {len(s)} "
                f"rows, so nothing will be accepted. {could} {more}; even without a loss, it takes "
                f"{loss_free} accepted rows"
            )
        target, name = (f"meets risk={self.risk}", "risk") if self.cost is None else ("pays off", "cost")
        return (
            f"no threshold {target} on the {int(rows[-1])} calibration rows, where the lowest risk is "
            f"{(totals / rows).min():.4g}; nothing will be accepted. Raise {name}, or give more rows"
        )

    def _lowest_risk(self, s: Tensor, losses: Tensor, above: float) -> float | None:
        """The first of some round risks, each about a sixth above the last, with which these rows pass."""
        risk = above
        while (risk := float(f"{1.17 * risk:.2g}")) < (self.max_loss or 1):
            if replace(self, risk=risk).cut(s, losses) != NOTHING:
                return risk
        return None


def monotone_risk(rows: Tensor, totals: Tensor, group: int) -> float:
    """The isotonic regression of the tie groups' mean losses, evaluated at `group`."""
    from scipy.optimize import isotonic_regression  # Slow to import.

    counts, sums = (ranking.within_groups(x).cpu().numpy() for x in (rows, totals))
    return float(isotonic_regression(sums / counts, weights=counts).x[group])
