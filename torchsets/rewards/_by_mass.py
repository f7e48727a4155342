"""Rules whose reward depends on the probabilities themselves, so that no true class settles it."""

from typing import Any

import torch
from torch import Tensor

from torchsets import _checks
from torchsets._arithmetic import row_sum, running_sum
from torchsets._chunks import in_cache
from torchsets._part import Part
from torchsets._ranking import falling_values, leading


class Relative(Part):
    """The set {i : p_i ≥ rho·max p}, which is that of `Linear` at the cost rho·max p. It has no `reward`."""

    _namespace = "rewards."
    _settings = ("rho",)

    def __init__(self, rho: float) -> None:
        super().__init__()
        self.rho = _checks.number("rho", rho, 0, 1, "[]")

    def forward(self, probs: Any) -> Tensor:
        """The sets, a boolean [B, N], of probabilities [B, N]."""
        probs = _checks.probs(probs)
        return probs >= self.rho * probs.amax(1, keepdim=True)

    def expected_reward(self, mask: Any, probs: Any) -> Tensor:
        """Σ_I p − rho·max p·m as [B], for any sets [B, N] and probabilities [B, N]."""
        probs = _checks.probs(probs)
        mask = _checks.mask(mask, probs)
        return row_sum(probs * mask) - self.rho * probs.amax(1) * mask.sum(1)


class Mass(Part):
    """The fewest most probable classes that hold `mass` together, or all if rounding leaves a row short.

    That set maximises 1(Σ_I p ≥ mass)/m. It has no `reward`, and `mass` is no guarantee of coverage.
    """

    _namespace = "rewards."
    _settings = ("mass",)

    def __init__(self, mass: float) -> None:
        super().__init__()
        self.mass = _checks.number("mass", mass, 0, 1, "(]")

    def forward(self, probs: Any) -> Tensor:
        """The sets, a boolean [B, N], of probabilities [B, N]."""
        return in_cache(self._solve, _checks.probs(probs))

    def expected_reward(self, mask: Any, probs: Any) -> Tensor:
        """1(Σ_I p ≥ mass)/m as [B], for any sets [B, N] and probabilities [B, N]."""
        probs = _checks.probs(probs)
        mask = _checks.mask(mask, probs)
        # Summed in falling order, as in `_solve`, so that both agree where the mass is met exactly.
        held = running_sum(falling_values(probs * mask))[:, -1]
        return torch.where(held >= self.mass, 1 / mask.sum(1).to(probs), 0)

    def _solve(self, probs: Tensor) -> Tensor:
        return leading(probs, lambda ranked: 1 + (running_sum(ranked)[:, :-1] < self.mass).sum(1))
