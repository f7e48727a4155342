"""One answer, where each kind of mistake has its own cost."""

from typing import Any

import torch
from torch import Tensor

from torchsets._core import checks, devices
from torchsets._core.arithmetic import to_float64, top_class
from torchsets.rewards._base import Reward


class CostMatrix(Reward):
    """Answering the one class j when the truth is i earns −costs[i, j]; any other set earns −inf.

    `costs` is [N, N] and finite. The Bayes set is argmin_j Σ_i p_i·costs[i, j], the lowest j among ties.

    Examples:
        >>> ts.rewards.CostMatrix([[0, 1], [10, 0]])([[0.8, 0.2]])
        tensor([[False,  True]])
    """

    _settings = ("costs",)

    def __init__(self, costs: Any) -> None:
        super().__init__()
        table = checks.table("costs", costs)
        if table.ndim != 2 or not 2 <= table.shape[0] == table.shape[1]:
            raise ValueError(
                "costs must have shape [N, N] with N >= 2, a row for each true class and a column for each "
                f"answer; got {list(table.shape)}"
            )
        self._costs = checks.finite("costs", table)
        self._least, self._sizes = table.amin(1), table.abs()
        self.costs = checks.frozen(table)

    def payoffs(self, members: Tensor) -> Tensor:
        costs = self._costs_for(members).T[members.argmax(1)]
        return torch.where(members.sum(1, keepdim=True) == 1, -costs, -torch.inf)

    def best_payoffs(self, like: Tensor) -> Tensor:
        checks.same_classes(like.shape[1], len(self._costs), "costs")
        return -devices.cast_to(self._least, like)

    def _largest_regret(self, like: Tensor, own_sets: bool) -> float | None:
        regrets = self._costs - self._least[:, None]
        return None if ((regrets == 0) | (regrets == 1)).all() else float(regrets.max())

    def solve(self, probs: Tensor) -> Tensor:
        return self._cheapest(probs)

    def _cheapest(self, probs: Tensor, allowed: Tensor | None = None) -> Tensor:
        """The best answer, as a mask [B, N], among all classes or among those `allowed` [B, N]."""
        probs = to_float64(probs)
        costs = self._costs_for(probs)
        # A matrix product adds in an order that depends on the batch. So that this never decides a tie,
        # answers count as tied if their difference is within the bound on its rounding.
        expected = probs @ costs if allowed is None else (probs @ costs).masked_fill(~allowed, torch.inf)
        rounding = (probs @ devices.cast_to(self._sizes, probs)) * (len(costs) * torch.finfo(probs.dtype).eps)
        return top_class((expected - rounding <= (expected + rounding).amin(1, keepdim=True)).float())

    def _costs_for(self, x: Tensor) -> Tensor:
        checks.same_classes(x.shape[1], len(self._costs), "costs")
        return devices.cast_to(self._costs, x)


def cheapest_allowed(rule: CostMatrix, probs: Tensor, allowed: Tensor) -> Tensor:
    return rule._cheapest(probs, allowed)
