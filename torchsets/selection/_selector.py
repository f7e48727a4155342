"""The threshold that decides which rows get an answer."""

import math
import warnings
from fractions import Fraction
from typing import Any, Self

import torch
from torch import Tensor

from torchsets import _checks
from torchsets._part import Fitted, NotCalibratedError
from torchsets._ties import tie_groups


class Selector(Fitted):
    """Accept a row if its uncertainty s < θ, with probability τ if s = θ, and never above.

    Give exactly one target. It is met on the calibration rows, and on new rows up to sampling error, on
    either side.

    Args:
        risk: accept as many rows as possible while their mean loss is at most this.
        accept_rate: accept this share of the rows, the most certain ones.
        randomized: draw the rows with s = θ. By default they go to the side that keeps the target: they
            are rejected for `risk` and accepted for `accept_rate`.
        seed: seeds those draws.
    """

    _settings = ("risk", "accept_rate", "randomized", "seed")
    _sized_by_data = True
    threshold: Tensor

    def __init__(
        self,
        *,
        risk: float | None = None,
        accept_rate: float | None = None,
        randomized: bool = False,
        seed: int = 0,
    ) -> None:
        super().__init__()
        if (risk is None) == (accept_rate is None):
            raise ValueError(
                f"give exactly one of risk and accept_rate, got risk={risk} and accept_rate={accept_rate}"
            )
        self.risk = None if risk is None else _checks.number("risk", risk, 0)
        self.accept_rate = (
            None if accept_rate is None else _checks.number("accept_rate", accept_rate, 0, 1, "(]")
        )
        self.randomized = _checks.flag("randomized", randomized)
        self.seed = _checks.integer("seed", seed, 0)
        self._generator = torch.Generator().manual_seed(self.seed)
        self.register_buffer("threshold", torch.tensor(math.nan))

    @property
    def tau(self) -> float:
        """τ, the probability of accepting a row whose uncertainty equals `threshold`."""
        if not self._facts:
            raise NotCalibratedError("Selector has no threshold yet; call calibrate on held-out rows first")
        return self._facts["tau"]

    def calibrate(self, uncertainty: Any, losses: Any) -> Self:
        """Set θ and τ from uncertainties [n] and observed losses [n], replacing any earlier ones."""
        values, rows, totals = tie_groups(uncertainty, losses)
        if self.accept_rate is not None:
            theta, tau = _for_rate(values, rows, self.accept_rate)
        else:
            assert self.risk is not None
            theta, tau = _for_risk(values, rows, totals, self.risk)
        self.threshold = values.new_tensor(theta)
        self._facts = {"rows": int(rows[-1]), "tau": tau}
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
        generator = generator or self._generator
        return torch.rand(len(chance), generator=generator, device=generator.device).to(chance) < chance

    def _acceptance(self, uncertainty: Any, tau: float) -> Tensor:
        s = _checks.uncertainty(uncertainty)
        if s.dtype != self.threshold.dtype:
            s = s.float()  # So that 0.1 in float32 still ties with 0.1 in float64.
        theta = self.threshold.to(s)
        return (s < theta).to(s.dtype).masked_fill(s == theta, tau)


def _for_rate(values: Tensor, rows: Tensor, rate: float) -> tuple[float, float]:
    """θ = inf{t : P(s ≤ t) ≥ rate} and τ = (rate − P(s < θ))/P(s = θ), in exact arithmetic."""
    if rate == 1:
        return math.inf, 1.0
    wanted = Fraction(str(rate)) * int(rows[-1])
    group = _checks.first(rows >= math.ceil(wanted))
    below = int(rows[group - 1]) if group else 0
    return float(values[group]), float((wanted - below) / (int(rows[group]) - below))


def _for_risk(values: Tensor, rows: Tensor, totals: Tensor, risk: float) -> tuple[float, float]:
    """θ follows the last group that meets `risk`, since the running risk is not monotone.

    τ spends on the group at θ what the groups below it left of the budget.
    """
    met = (totals / rows <= risk).nonzero()
    if not len(met):
        warnings.warn(
            f"no threshold meets risk={risk} on the {int(rows[-1])} calibration rows, where the lowest is "
            f"{(totals / rows).min():.4g}; nothing will be accepted. Raise risk, or give more rows",
            stacklevel=3,
        )
        return -math.inf, 0.0
    last = int(met[-1])
    if last == len(values) - 1:
        return math.inf, 1.0
    left, over = (Fraction(str(risk)) * int(rows[i]) - Fraction(float(totals[i])) for i in (last, last + 1))
    return float(values[last + 1]), max(float(left / (left - over)), 0.0)
