"""The threshold that decides which rows get an answer."""

import math
import warnings
from typing import Any, Self

import torch
from torch import Tensor

from torchsets import _checks, _ties
from torchsets._devices import like, uniform
from torchsets._part import Fitted, NotCalibratedError
from torchsets.selection import _certificate


class Selector(Fitted):
    """Accept a row if its uncertainty s < θ, with probability τ if s = θ, and never above.

    Give exactly one of `cost`, `risk` and `accept_rate`. Without `delta`, the target is met on the
    calibration rows, and on new rows up to sampling error, on either side.

    Args:
        cost: what an abstention costs. Accept so that the mean of losses and such costs is least.
        risk: accept as many rows as possible while their mean loss is at most this.
        accept_rate: accept this share of the rows, the most certain ones.
        delta: certify `risk`: with probability 1 − δ, it holds for the source of the calibration rows.
        max_loss: the largest loss that can occur. `delta` needs it unless every loss is 0 or 1.
        true_risk: declares that s is each row's expected loss. No losses are needed then, and with `cost`
            no calibration either, since θ = cost.
        randomized: draw the rows with s = θ. By default they go to the side that keeps the target: they
            are rejected for `risk` and accepted for `accept_rate`.
        seed: seeds those draws, and the rows that `delta` spends on candidates for θ.
    """

    _settings = ("cost", "risk", "accept_rate", "delta", "max_loss", "true_risk", "randomized", "seed")
    _sized_by_data = True
    threshold: Tensor

    def __init__(
        self,
        *,
        cost: float | None = None,
        risk: float | None = None,
        accept_rate: float | None = None,
        delta: float | None = None,
        max_loss: float | None = None,
        true_risk: bool = False,
        randomized: bool = False,
        seed: int = 0,
    ) -> None:
        super().__init__()
        if sum(target is not None for target in (cost, risk, accept_rate)) != 1:
            raise ValueError(
                f"give exactly one of cost, risk and accept_rate, got {cost=}, {risk=} and {accept_rate=}"
            )
        self.cost = None if cost is None else _checks.number("cost", cost, 0)
        self.risk = None if risk is None else _checks.number("risk", risk, 0)
        self.accept_rate = (
            None if accept_rate is None else _checks.number("accept_rate", accept_rate, 0, 1, "(]")
        )
        self.delta = None if delta is None else _checks.number("delta", delta, 0, 1, "()")
        self.max_loss = None if max_loss is None else _checks.number("max_loss", max_loss, 0, ends="()")
        self.true_risk = _checks.flag("true_risk", true_risk)
        if delta is not None and (not risk or true_risk):
            raise ValueError(
                "delta certifies a risk from observed losses; give a risk above 0, and no true_risk"
            )
        self.randomized = _checks.flag("randomized", randomized)
        self.seed = _checks.integer("seed", seed, 0)
        self._generator = torch.Generator().manual_seed(self.seed)
        self.register_buffer("threshold", torch.tensor(math.nan))
        if not self._needs_rows:
            self._warn_if_never_worth_it(self.max_loss)
            self.threshold = torch.tensor(self.cost, dtype=torch.float64)
            self._facts = {"tau": 1.0, "equivalent_cost": self.cost}

    @property
    def tau(self) -> float:
        """τ, the probability of accepting a row whose uncertainty equals `threshold`."""
        return self._fact("tau")

    @property
    def equivalent_cost(self) -> float:
        """The cost of abstaining at which `Selector(cost=…)` has its best cuts around this one.

        It is the expected loss of a row at θ, from a monotone fit of the losses on the uncertainty. For a
        true risk that is θ itself. Where all rows or none are accepted, it is that of the last or first row.
        """
        return self._fact("equivalent_cost")

    def calibrate(self, uncertainty: Any, losses: Any = None) -> Self:
        """Set θ and τ from uncertainties [n] and observed losses [n], replacing any earlier ones."""
        s = _checks.uncertainty(uncertainty).detach()
        if losses is None and not self.true_risk:
            raise TypeError(
                "losses are missing; give them, or Selector(true_risk=True) if s is the expected loss"
            )
        losses = _checks.non_negative(
            "the true risk" if self.true_risk else "losses", s if self.true_risk else losses, s
        )
        self._check_losses(losses, "has")
        values, rows, totals = _ties.tie_groups(s, losses)
        if self.cost is not None:
            self._warn_if_never_worth_it(self.max_loss or float(losses.max()))
        if not self._needs_rows:
            return self

        if self.delta is None:
            theta, tau = self._empirical(values, rows, totals)
        else:
            theta, tau = self._certified(s.cpu(), losses.detach().cpu())
        self.threshold = values.new_tensor(theta)
        at = min(int(torch.searchsorted(values, self.threshold)), len(values) - 1)
        self._facts = {
            "rows": len(s),
            "tau": tau,
            "equivalent_cost": _monotone_risk(rows, totals, at) if self.cost is None else self.cost,
            "tied": int(_ties.within_groups(rows).max()) > max(1, len(s) / 100),
        }
        self._note_threshold()
        return self

    def acceptance(self, uncertainty: Any) -> Tensor:
        """The probability [B] of accepting each row: 1, τ or 0."""
        return self._acceptance(uncertainty, self.tau)

    def forward(self, uncertainty: Any, generator: torch.Generator | None = None) -> Tensor:
        """Which rows are accepted, a boolean [B]. `generator` replaces the selector's own for the draws."""
        if not self.randomized:
            accept_ties = self.tau == 1 or self.accept_rate is not None
            return self._acceptance(uncertainty, float(accept_ties)).bool()
        chance = self.acceptance(uncertainty)
        return uniform(chance, generator or self._generator) < chance

    @property
    def _needs_rows(self) -> bool:
        return self.cost is None or not self.true_risk

    @property
    def _accepts_nothing(self) -> bool:
        return bool(self.threshold.isneginf()) and self.tau == 0

    def _fact(self, name: str) -> float:
        if not self._facts:
            raise NotCalibratedError("Selector has no threshold yet; call calibrate on held-out rows first")
        return self._facts[name]

    def _check_losses(self, losses: Tensor, verb: str) -> None:
        """Refuse losses [n, …] that the test of `delta`, or `max_loss`, rules out."""
        if self.max_loss is not None:
            bad, remedy = (
                losses > self.max_loss,
                f"above max_loss={self.max_loss}; give the largest possible one",
            )
        elif self.delta is not None:
            bad, remedy = (
                (losses != 0) & (losses != 1),
                "but with delta, losses must be 0 or 1; or give max_loss",
            )
        else:
            return
        if bad.any():
            row = _checks.first(bad.reshape(len(bad), -1).any(1))
            raise ValueError(
                f"losses: row {row} {verb} a loss of {losses[row][bad[row]].max():.9g}, {remedy}"
            )

    def _warn_if_never_worth_it(self, largest_loss: float | None) -> None:
        if self.cost is not None and largest_loss is not None and self.cost >= largest_loss:
            warnings.warn(
                f"cost={self.cost} is no less than the largest loss, {largest_loss:g}, so nothing will be "
                "rejected; give the cost of abstaining in the units of the loss",
                stacklevel=3,
            )

    def _empirical(self, values: Tensor, rows: Tensor, totals: Tensor) -> tuple[float, float]:
        if self.cost is not None:
            group, tau = _ties.cut_for_cost(rows, totals, self.cost)
        elif self.risk is not None:
            group, tau = _ties.cut_for_risk(rows, totals, self.risk)
        else:
            assert self.accept_rate is not None
            group, tau = _ties.cut_for_rate(rows, self.accept_rate)
        if group == len(values):
            return math.inf, 1.0
        if group or tau:
            return float(values[group]), tau
        target, name = (f"meets risk={self.risk}", "risk") if self.cost is None else ("pays off", "cost")
        warnings.warn(
            f"no threshold {target} on the {int(rows[-1])} calibration rows, where the lowest risk is "
            f"{(totals / rows).min():.4g}; nothing will be accepted. Raise {name}, or give more rows",
            stacklevel=3,
        )
        return -math.inf, 0.0

    def _certified(self, s: Tensor, losses: Tensor) -> tuple[float, float]:
        assert self.risk is not None and self.delta is not None
        found = _certificate.certified(s, losses, self.risk, self.delta, self.max_loss, self.seed)
        if found is None:
            warnings.warn(
                f"no threshold can be certified for risk={self.risk} and delta={self.delta} on {len(s)} "
                f"rows, so nothing will be accepted. Even without a loss, it takes "
                f"{_certificate.rows_needed(self.risk, self.delta, self.max_loss)} accepted rows; give more "
                "rows, or raise risk or delta",
                stacklevel=3,
            )
        return found or (-math.inf, 0.0)

    def _acceptance(self, uncertainty: Any, tau: float) -> Tensor:
        s = _checks.uncertainty(uncertainty)
        if s.dtype != self.threshold.dtype:
            if self.delta is not None and self._facts["tied"]:
                warnings.warn(
                    f"the risk was certified on tied uncertainties in {self.threshold.dtype}, but these are "
                    f"in {s.dtype}, where rounding can move a whole tie across the threshold; use one dtype",
                    stacklevel=3,
                )
            s = s.float()  # So that 0.1 in float32 still ties with 0.1 in float64.
        theta = like(self.threshold, s)
        return (s < theta).to(s.dtype).masked_fill(s == theta, tau)

    def _promise(self) -> list[str]:
        """What the calibration came to, in sentences for the summary."""
        if not self._needs_rows:
            return [
                "It takes the uncertainty for the true risk, and needs no calibration. Nothing is guaranteed."
            ]
        lines = [f"Calibrated on {self._facts['rows']} rows."]
        if self._accepts_nothing:
            return [f"{lines[0]} No threshold met its target, so nothing is accepted."]
        if self.delta is None:
            lines[0] += " It meets its target on those; on new rows that is an estimate, not a guarantee."
        else:
            lines[0] += (
                f" Certified: with {100 * (1 - self.delta):.10g}% confidence, the accepted ones among new "
                f"rows like those have an expected loss of at most {self.risk:g}. A single class can be "
                "worse."
            )
        if self.cost is None and self.threshold.isfinite():
            lines.append(
                f"That is about the cut that is best if abstaining costs {self.equivalent_cost:.3g}."
            )
        return lines


def _monotone_risk(rows: Tensor, totals: Tensor, group: int) -> float:
    """A rising fit to the tie groups' mean losses, at `group`: the slope of the totals' lower hull there."""
    from scipy.optimize import isotonic_regression  # Slow to import.

    counts, sums = (_ties.within_groups(x).cpu().numpy() for x in (rows, totals))
    return float(isotonic_regression(sums / counts, weights=counts).x[group])
