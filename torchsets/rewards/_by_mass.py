"""Rules whose reward depends on the probabilities themselves, so that no true class settles it."""

from typing import Any

import torch
from torch import Tensor

from torchsets._core import checks
from torchsets._core.arithmetic import row_sum, running_sum
from torchsets._core.checker import AT_ONCE, Checker
from torchsets._core.chunks import in_cache
from torchsets._core.ranking import largest_entries, sorted_values
from torchsets._parts.part import Part


class Relative(Part):
    """The set {i : p_i ≥ rho·max p}, which is that of `Linear` at the cost rho·max p. It has no `reward`.

    Examples:
        >>> ts.rewards.Relative(0.5)([[0.5, 0.3, 0.2]])
        tensor([[ True,  True, False]])
    """

    _namespace = "rewards."
    _settings = ("rho",)

    def __init__(self, rho: float) -> None:
        super().__init__()
        self.rho = checks.number("rho", rho, 0, 1, "[]")

    def forward(self, probs: Any) -> Tensor:
        """The sets, a boolean [B, N], of probabilities [B, N]."""
        return self._forward_checked(checks.probs(probs), AT_ONCE)

    def _forward_checked(self, probs: Tensor, checker: Checker, /) -> Tensor:
        return probs >= self.rho * probs.amax(1, keepdim=True)

    def expected_reward(self, mask: Any, probs: Any) -> Tensor:
        """Σ_I p − rho·max p·m as [B], for any sets [B, N] and probabilities [B, N]."""
        probs = checks.probs(probs)
        mask = checks.mask(mask, probs)
        return row_sum(probs * mask) - self.rho * probs.amax(1) * mask.sum(1)


class Mass(Part):
    """The fewest most probable classes that hold `mass` together, or all if rounding leaves a row short.

    That set maximises 1(Σ_I p ≥ mass)/m. It has no `reward`, and `mass` is no guarantee of coverage.

    Examples:
        >>> ts.rewards.Mass(0.75)([[0.5, 0.3, 0.2]])
        tensor([[ True,  True, False]])
    """

    _namespace = "rewards."
    _settings = ("mass",)

    def __init__(self, mass: float) -> None:
        super().__init__()
        self.mass = checks.number("mass", mass, 0, 1, "(]")

    def forward(self, probs: Any) -> Tensor:
        """The sets, a boolean [B, N], of probabilities [B, N]."""
        return in_cache(lambda rows: self._forward_checked(rows, AT_ONCE), checks.probs(probs))

    def expected_reward(self, mask: Any, probs: Any) -> Tensor:
        """1(Σ_I p ≥ mass)/m as [B], for any sets [B, N] and probabilities [B, N]."""
        probs = checks.probs(probs)
        mask = checks.mask(mask, probs)
        # Summed from the largest, as for the sets, so that both agree where the mass is met exactly.
        held = running_sum(sorted_values(probs * mask))[:, -1]
        return torch.where(held >= self.mass, 1 / mask.sum(1).to(probs), 0)

    def _forward_checked(self, probs: Tensor, checker: Checker, /) -> Tensor:
        return largest_entries(probs, lambda ranked: 1 + (running_sum(ranked)[:, :-1] < self.mass).sum(1))
