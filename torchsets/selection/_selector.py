"""The threshold that decides which rows get an answer."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor

from torchsets._core import checks, ties
from torchsets._core.checker import AT_ONCE, Checker
from torchsets._core.devices import cast_to
from torchsets._core.draws import next_draws, row_draws
from torchsets._core.errors import RowError, warn
from torchsets._parts.descriptions import digest
from torchsets._parts.fitted import Calibrated, Promise, ThresholdFacts
from torchsets.selection import _certificate

_BASIS = ("rule.threshold", "head.training")


@dataclass(frozen=True, kw_only=True)
class SelectorFacts(ThresholdFacts):
    """`tied` says that over 1% of the calibration rows had one uncertainty.

    In JSON, two entries of `state` are also the list `basis`, and older files have that alone.
    """

    tau: float
    equivalent_cost: float
    tied: bool | None = None

    def to_json(self) -> dict[str, Any]:
        return super().to_json() | ({"basis": [self.state.get(key) for key in _BASIS]} if self.state else {})

    @classmethod
    def from_json(cls, record: Mapping[str, Any]) -> Self:
        basis = {key: value for key, value in zip(_BASIS, record.get("basis", ()), strict=False) if value}
        return super().from_json({"state": basis or None, **record})


class Selector(Calibrated[SelectorFacts]):
    """Accept a row if its uncertainty s < θ, with probability τ if s = θ, and never above.

    Give exactly one of `cost`, `risk` and `accept_rate`. Without `delta`, the target is met on the
    calibration rows, and on new rows up to sampling error, on either side.

    Args:
        cost: what an abstention costs. Accept so that the mean of losses and such costs is least.
        risk: accept as many rows as possible while their mean loss is at most this.
        accept_rate: accept this fraction of the rows, the most certain ones.
        delta: certify `risk`: with probability 1 − δ, it holds for the source of the calibration rows.
        max_loss: the largest loss that can occur. `delta` needs it unless every loss is 0 or 1.
        true_risk: declares that s is each row's expected loss. No losses are needed then, and with `cost`
            no calibration either, since θ = cost.
        randomized: draw the rows with s = θ. By default they go to the side that keeps the target: they
            are rejected for `risk` and accepted for `accept_rate`.
        seed: seeds those draws, and the rows that `delta` spends on candidates for θ.

    Example:
        >>> selector = ts.Selector(accept_rate=0.5).calibrate([0.1, 0.2, 0.3, 0.4], [0, 0, 1, 1])
        >>> selector([0.15, 0.35])
        tensor([ True, False])
    """

    _settings = ("cost", "risk", "accept_rate", "delta", "max_loss", "true_risk", "randomized", "seed")
    _facts_type = SelectorFacts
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
        self.cost = None if cost is None else checks.number("cost", cost, 0)
        self.risk = None if risk is None else checks.number("risk", risk, 0)
        self.accept_rate = (
            None if accept_rate is None else checks.number("accept_rate", accept_rate, 0, 1, "(]")
        )
        self.delta = None if delta is None else checks.number("delta", delta, 0, 1, "()")
        self.max_loss = None if max_loss is None else checks.number("max_loss", max_loss, 0, ends="()")
        self.true_risk = checks.flag("true_risk", true_risk)
        if delta is not None and (not risk or true_risk):
            raise ValueError(
                "delta certifies a risk from observed losses; give a risk above 0, and no true_risk"
            )
        self.randomized = checks.flag("randomized", randomized)
        self.seed = checks.integer("seed", seed, 0)
        self._generator = torch.Generator().manual_seed(self.seed)
        self.register_buffer("threshold", torch.tensor(math.nan))
        if self.cost is not None and true_risk:
            warn_if_never_worth_it(self, self.max_loss)
            self.threshold = torch.tensor(self.cost, dtype=torch.float64)
            self._facts = SelectorFacts(tau=1.0, equivalent_cost=self.cost)

    @property
    def tau(self) -> float:
        """τ, the probability of accepting a row whose uncertainty equals `threshold`."""
        return self._calibration().tau

    @property
    def equivalent_cost(self) -> float:
        """The cost of abstaining at which `Selector(cost=…)` has its best cuts around this one.

        It is the expected loss of a row at θ, from a monotone fit of the losses on the uncertainty. For a
        true risk that is θ itself. Where all rows or none are accepted, it is that of the last or first row.
        """
        return self._calibration().equivalent_cost

    def calibrate(self, uncertainty: Any, losses: Any = None) -> Self:
        """Set θ and τ from uncertainties [n] and observed losses [n], replacing any earlier ones."""
        s = checks.uncertainty(uncertainty).detach()
        if losses is None and not self.true_risk:
            raise TypeError(
                "losses are missing; give them, or Selector(true_risk=True) if s is the expected loss"
            )
        losses = checks.non_negative(
            "the true risk" if self.true_risk else "losses", s if self.true_risk else losses, s
        )
        check_losses(self, losses, "has")
        values, rows, totals = ties.tie_groups(s, losses)
        if self.cost is not None:
            warn_if_never_worth_it(self, self.max_loss or float(losses.max()))
        if not needs_rows(self):
            return self

        if self.delta is None:
            theta, tau = self._empirical(values, rows, totals)
        else:
            theta, tau = self._certified(s.cpu(), losses.detach().cpu())
        self.threshold = values.new_tensor(theta)
        at = min(int(torch.searchsorted(values, self.threshold)), len(values) - 1)
        self._facts = SelectorFacts(
            rows=len(s),
            digest=digest(self.threshold),
            tau=tau,
            equivalent_cost=_monotone_risk(rows, totals, at) if self.cost is None else self.cost,
            tied=int(ties.within_groups(rows).max()) > max(1, len(s) / 100),
        )
        return self

    def acceptance(self, uncertainty: Any) -> Tensor:
        """The probability [B] of accepting each row: 1, τ or 0."""
        s, theta = self._matched(checks.uncertainty(uncertainty))
        return (s < theta).to(s.dtype).masked_fill(s == theta, self.tau)

    def forward(self, uncertainty: Any, generator: torch.Generator | None = None) -> Tensor:
        """Which rows are accepted, a boolean [B]. `generator` replaces the selector's own for the draws."""
        return self._forward_checked(checks.uncertainty(uncertainty), AT_ONCE, generator=generator)

    def _forward_checked(
        self,
        s: Tensor,
        checker: Checker,
        /,
        generator: torch.Generator | None = None,
        probs: Tensor | None = None,
    ) -> Tensor:
        (s, theta), tau = self._matched(s), self.tau
        if not self.randomized:
            return s <= theta if tau == 1 or self.accept_rate is not None else s < theta
        draws = next_draws(s, generator or self._generator)
        if probs is not None:
            # Still uniform, and no longer the same for every row where a file is loaded afresh for each.
            draws = (draws + row_draws(probs, self.seed).to(draws)) % 1
        return (s < theta) | ((s == theta) & (draws < tau))

    def _empirical(self, values: Tensor, rows: Tensor, totals: Tensor) -> tuple[float, float]:
        if self.cost is not None:
            group, tau = ties.cut_for_cost(rows, totals, self.cost)
        elif self.risk is not None:
            group, tau = ties.cut_for_risk(rows, totals, self.risk)
        else:
            assert self.accept_rate is not None
            group, tau = ties.cut_for_rate(rows, self.accept_rate)
        if group == len(values):
            return math.inf, 1.0
        if group or tau:
            return float(values[group]), tau
        target, name = (f"meets risk={self.risk}", "risk") if self.cost is None else ("pays off", "cost")
        warn(
            f"no threshold {target} on the {int(rows[-1])} calibration rows, where the lowest risk is "
            f"{(totals / rows).min():.4g}; nothing will be accepted. Raise {name}, or give more rows"
        )
        return -math.inf, 0.0

    def _certified(self, s: Tensor, losses: Tensor) -> tuple[float, float]:
        assert self.risk is not None and self.delta is not None
        found = _certificate.certified(s, losses, self.risk, self.delta, self.max_loss, self.seed)
        if found is None:
            warn(
                f"no threshold can be certified for risk={self.risk} and delta={self.delta} on {len(s)} "
                f"rows, so nothing will be accepted. Even without a loss, it takes "
                f"{_certificate.rows_needed(self.risk, self.delta, self.max_loss)} accepted rows; give more "
                "rows, or raise risk or delta"
            )
        return found or (-math.inf, 0.0)

    def _matched(self, s: Tensor) -> tuple[Tensor, Tensor]:
        """The uncertainties and θ in one dtype."""
        facts, theta = self._calibration(), self.threshold
        if s.dtype != theta.dtype:
            if self.delta is not None and facts.tied:
                warn(
                    f"the risk was certified on tied uncertainties in {theta.dtype}, but these are "
                    f"in {s.dtype}, where rounding can move a whole tie across the threshold; use one dtype"
                )
            s = s.float()  # So that 0.1 in float32 still ties with 0.1 in float64.
        return s, cast_to(theta, s)

    def _promise(self) -> Promise:
        if not needs_rows(self):
            claim = "It takes the uncertainty for the true risk, and needs no calibration."
            return Promise([f"{claim} Nothing is guaranteed."])
        if self.threshold.isneginf() and self.tau == 0:
            return Promise(["No threshold met its target, so nothing is accepted."])
        new_rows = "random rows of new units" if self._calibration().by_unit else "new rows"
        if self.delta is None:
            lines = [f"It meets its target on those; on {new_rows} that is an estimate, not a guarantee."]
        else:
            lines = [
                f"Certified: with {100 * (1 - self.delta):.10g}% confidence, the accepted ones among "
                f"{new_rows} like those have an expected loss of at most {self.risk:g}. A single class can "
                "be worse."
            ]
        if self.cost is None and self.threshold.isfinite():
            lines.append(
                f"That is about the cut that is best if abstaining costs {self.equivalent_cost:.3g}."
            )
        return Promise(lines, risk=None if self.delta is None else self.risk)


def needs_rows(selector: Selector) -> bool:
    return selector.cost is None or not selector.true_risk


def check_losses(selector: Selector, losses: Tensor, verb: str) -> None:
    """Refuse losses [n, …] that the test of `delta`, or `max_loss`, rules out."""
    if selector.max_loss is not None:
        bad, remedy = (
            losses > selector.max_loss,
            f"above max_loss={selector.max_loss}; give the largest possible one",
        )
    elif selector.delta is not None:
        bad, remedy = (
            (losses != 0) & (losses != 1),
            "but with delta, losses must be 0 or 1; or give max_loss",
        )
    else:
        return
    if bad.any():
        row = checks.first(bad.reshape(len(bad), -1).any(1))
        raise RowError(
            row, f"losses: row {{row}} {verb} a loss of {losses[row][bad[row]].max():.9g}, {remedy}"
        )


def warn_if_never_worth_it(selector: Selector, largest_loss: float | None) -> None:
    if selector.cost is not None and largest_loss is not None and selector.cost >= largest_loss:
        warn(
            f"cost={selector.cost} is no less than the largest loss, {largest_loss:g}, so nothing will be "
            "rejected; give the cost of abstaining in the units of the loss"
        )


def _monotone_risk(rows: Tensor, totals: Tensor, group: int) -> float:
    """A rising fit to the tie groups' mean losses, at `group`: the slope of the totals' lower hull there."""
    from scipy.optimize import isotonic_regression  # Slow to import.

    counts, sums = (ties.within_groups(x).cpu().numpy() for x in (rows, totals))
    return float(isotonic_regression(sums / counts, weights=counts).x[group])
