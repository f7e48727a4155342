"""Rewards of the form 1(i∈I) − g(m)."""

from abc import abstractmethod
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from torchsets._core import checks
from torchsets._core.arithmetic import top_class
from torchsets._core.checker import Checker
from torchsets.rewards._base import Reward
from torchsets.rewards._flat import Flat
from torchsets.rewards._sizes import penalties


class Additive(Flat):
    """R = d_i·1(i∈I) − g(m): a hit earns its class's weight, and a set of m classes costs g(m).

    `g` is a function of a float64 tensor of the sizes 0…N, or those N+1 values. It need not be monotone or
    convex, and +inf forbids a size. `weights` [N] are the d_i, 1 by default.

    Examples:
        >>> ts.rewards.Additive([0, 0, 0.1, 0.5])([[0.5, 0.3, 0.2]])
        tensor([[ True,  True, False]])
    """

    _check_g = staticmethod(penalties)

    def _value(self, mass: Tensor, g: Tensor) -> Tensor:
        return mass - g

    def payoffs(self, members: Tensor) -> Tensor:
        return self._weighted(members) - self._g.of_sets(members)

    def _worst_payoff(self, like: Tensor, own_sets: bool) -> Tensor:
        g = self._g.cast_to(like)
        # A best set earns at least as much as one of the cheapest size. Rounded rows may sum to over 1.
        most = g.min() + 1.5 * self._weighted(torch.ones_like(like)).max() if own_sets else torch.inf
        return -g[g.isfinite() & (g <= most)].max()

    def best_payoffs(self, like: Tensor) -> Tensor:
        g = self._g.cast_to(like)
        hit = self._weighted(like.new_ones(1, like.shape[1])) - g[1:].min()
        return torch.maximum(hit, -g[:-1].min())


class _PerClassCost(Reward):
    _settings = ("cost",)
    per_row = ("cost",)

    def __init__(self, cost: float) -> None:
        super().__init__()
        self.cost = checks.number("cost", cost, 0)

    @abstractmethod
    def _charged(self, size: Tensor) -> Tensor:
        """How many classes of a set are paid for."""

    def _checked_values(self, rows: Tensor, given: Mapping[str, Any], checker: Checker) -> Mapping[str, Any]:
        if given.get("cost") is None:
            return given
        return {**given, "cost": checks.non_negative("cost", given["cost"], rows, checker)}

    def _cost(self, reference: Tensor, cost: Any) -> Tensor:
        """The cost of each row of `reference`, broadcastable to [B, 1]."""
        if cost is None:
            return reference.new_full((1, 1), self.cost)
        return checks.column("cost", cost, reference.shape[0]).to(reference)[:, None]

    def payoffs(self, members: Tensor, cost: Any = None) -> Tensor:
        return members - self._cost(members, cost) * self._charged(members.sum(1, keepdim=True))

    def _largest_regret(self, like: Tensor, own_sets: bool) -> float:
        # Each class that its own set pays for has at least its cost as its probability.
        return 2 if own_sets else 1 + self.cost * like.shape[1]

    def best_payoffs(self, like: Tensor, cost: Any = None) -> Tensor:
        return (1 - self._cost(like, cost) * self._charged(like.new_ones(1))).clamp(min=0)


class Linear(_PerClassCost):
    """R = 1(i∈I) − cost·m. The Bayes set is {i : p_i ≥ cost}, and may be empty.

    `rule(probs, cost=costs)` replaces the cost with one for each row, [B].

    Examples:
        >>> ts.rewards.Linear(cost=0.25)([[0.5, 0.3, 0.2]])
        tensor([[ True,  True, False]])
    """

    def _charged(self, size: Tensor) -> Tensor:
        return size

    def solve(self, probs: Tensor, cost: Any = None) -> Tensor:
        return probs >= self._cost(probs, cost)


class Proportional(_PerClassCost):
    """R = 1(i∈I) − cost·max(m−1, 0). The Bayes set is the top class and {i : p_i ≥ cost}.

    `rule(probs, cost=costs)` replaces the cost with one for each row, [B].

    Examples:
        >>> ts.rewards.Proportional(cost=0.6)([[0.5, 0.3, 0.2]])
        tensor([[ True, False, False]])
    """

    def _charged(self, size: Tensor) -> Tensor:
        return (size - 1).clamp(min=0)

    def solve(self, probs: Tensor, cost: Any = None) -> Tensor:
        return (probs >= self._cost(probs, cost)) | top_class(probs)
