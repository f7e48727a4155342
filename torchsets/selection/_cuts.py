"""Where a selector's target cuts some rows."""

import math
from dataclasses import dataclass, replace

from torch import Tensor

from torchsets._core import ties
from torchsets.selection import _certificate

Cut = tuple[float, float]
"""θ and τ."""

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
        """From checked uncertainties and losses [n]."""
        if self.risk is not None and self.delta is not None:
            method = _certificate.certified_in_group if self.in_group else _certificate.certified
            return method(s.cpu(), losses.cpu(), self.risk, self.delta, self.max_loss, self.seed) or NOTHING
        values, rows, totals = ties.tie_groups(s, losses)
        if self.cost is not None:
            group, tau = ties.cut_for_cost(rows, totals, self.cost)
        elif self.risk is not None:
            group, tau = ties.cut_for_risk(rows, totals, self.risk)
        else:
            assert self.accept_rate is not None
            group, tau = ties.cut_for_rate(rows, self.accept_rate)
        if group == len(values):
            return math.inf, 1.0
        return (float(values[group]), tau) if group or tau else NOTHING

    def failure(self, s: Tensor, losses: Tensor) -> str:
        """Why the cut of these rows accepts nothing, and what would help."""
        _, rows, totals = ties.tie_groups(s, losses)
        if self.risk is not None and self.delta is not None:
            lowest = self._lowest_risk(s, losses, self.risk)
            could = "They can certify no risk." if lowest is None else f"They can certify risk={lowest:g}."
            needed = _certificate.rows_to_certify(rows, totals, self.risk, self.delta, self.max_loss)
            flawless = _certificate.rows_needed(self.risk, self.delta, self.max_loss)
            more = (
                "Even their surest rows have more loss than that, so more rows are unlikely to help"
                if needed is None
                else f"This risk would take about {needed} such rows"
            )
            return (
                f"no threshold can be certified for risk={self.risk} and delta={self.delta} on {len(s)} "
                f"rows, so nothing will be accepted. {could} {more}; even without a loss, it takes "
                f"{flawless} accepted rows"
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
    """A rising fit to the tie groups' mean losses, at `group`: the slope of the totals' lower hull there."""
    from scipy.optimize import isotonic_regression  # Slow to import.

    counts, sums = (ties.within_groups(x).cpu().numpy() for x in (rows, totals))
    return float(isotonic_regression(sums / counts, weights=counts).x[group])
