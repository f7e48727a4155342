"""Rows in order of uncertainty, with equal values kept together, and where to cut that order.

A cut is a group g and a fraction τ: the groups before g are accepted, and τ of g itself. g = G accepts all.
"""

import math
from fractions import Fraction
from typing import Any

from torch import Tensor

from torchsets._core import checks
from torchsets._core.arithmetic import to_float64


def tie_groups(uncertainty: Any, losses: Any) -> tuple[Tensor, Tensor, Tensor]:
    """The G distinct uncertainties, rising, and the count and total loss of the rows up to each: all [G]."""
    uncertainty = checks.uncertainty(uncertainty).detach()
    losses = checks.non_negative("losses", losses, uncertainty).detach()
    checks.some_rows("uncertainty", len(uncertainty))
    ranked, order = uncertainty.sort(stable=True)
    values, counts = ranked.unique_consecutive(return_counts=True)
    rows = counts.cumsum(0)
    return values, rows, to_float64(losses)[order].cumsum(0)[rows - 1]


def within_groups(running: Tensor) -> Tensor:
    """Each group's own count or total, from the running ones [G]."""
    return running.diff(prepend=running.new_zeros(1))


def up_to(running: Tensor, group: int, tau: float) -> float:
    """The expected count or total that a cut accepts, from the running ones [G]."""
    before = float(running[group - 1]) if group else 0.0
    return before + tau * (float(running[group]) - before) if tau else before


def cut_for_rate(rows: Tensor, rate: float) -> tuple[int, float]:
    """The cut that accepts the fraction `rate`, in exact arithmetic."""
    if rate == 1:
        return len(rows), 0.0
    wanted = Fraction(str(rate)) * int(rows[-1])
    group = checks.first(rows >= math.ceil(wanted))
    below = int(rows[group - 1]) if group else 0
    return group, float((wanted - below) / (int(rows[group]) - below))


def cut_for_risk(rows: Tensor, totals: Tensor, risk: float) -> tuple[int, float]:
    """The cut that accepts the most with a mean loss of at most `risk`.

    It follows the last group that meets `risk`, since the running risk is not monotone. τ spends on the
    next group what those before it left of the budget.
    """
    met = (totals / rows <= risk).nonzero()
    group = int(met[-1]) + 1 if len(met) else 0
    if group in (0, len(rows)):
        return group, 0.0
    left, over = (Fraction(str(risk)) * int(rows[i]) - Fraction(float(totals[i])) for i in (group - 1, group))
    return group, max(float(left / (left - over)), 0.0)


def cut_for_cost(rows: Tensor, totals: Tensor, cost: float) -> tuple[int, float]:
    """The cut of the least total, where a rejected row costs `cost`. Among equals, it accepts the most."""
    excess = totals - cost * rows.to(totals)
    least = excess.min()
    return int((excess == least).nonzero()[-1]) + 1 if least <= 0 else 0, 0.0
