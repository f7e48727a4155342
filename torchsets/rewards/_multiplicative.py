"""Rewards of the form 1(i∈I)·g(m)."""

import math

import torch
from torch import Tensor

from torchsets._core import checks
from torchsets._core.arithmetic import top_class
from torchsets.rewards._flat import Flat
from torchsets.rewards._sizes import discounts_of_hits


class Multiplicative(Flat):
    """R = d_i·1(i∈I)·g(m): a hit earns its class's weight, discounted by the size of the set.

    `g` is a function of a float64 tensor of the sizes 0…N, or those N+1 values, none negative. It need not
    be monotone or convex. g(0) is ignored: the Bayes set is never empty. `weights` [N] are the d_i.

    Examples:
        >>> ts.rewards.Multiplicative(lambda m: 0.7**m)([[0.5, 0.3, 0.2]])
        tensor([[ True,  True, False]])
    """

    _check_g = staticmethod(discounts_of_hits)

    def _value(self, mass: Tensor, g: Tensor) -> Tensor:
        return mass * g

    def payoffs(self, members: Tensor) -> Tensor:
        return self._weighted(members) * self._g.of_sets(members)

    def _worst_payoff(self, like: Tensor, own_sets: bool) -> float | None:
        return 0

    def best_payoffs(self, like: Tensor) -> Tensor:
        return self._weighted(like.new_ones(1, like.shape[1])) * self._g.cast_to(like).max()


class TopK(Multiplicative):
    """R = 1(i∈I)·1(m=k). The Bayes set is the k most probable classes, the lower index first among ties.

    Examples:
        >>> ts.rewards.TopK(2)([[0.5, 0.3, 0.2]])
        tensor([[ True,  True, False]])
    """

    _settings = ("k",)

    def __init__(self, k: int) -> None:
        super().__init__(self._discount)
        self.k = checks.integer("k", k, 1)

    def _discount(self, sizes: Tensor) -> Tensor:
        if self.k >= len(sizes):
            raise ValueError(f"k must be at most the number of classes, {len(sizes) - 1}; got {self.k}")
        return sizes == self.k

    def _largest_regret(self, like: Tensor, own_sets: bool) -> None:
        return None

    def solve(self, probs: Tensor) -> Tensor:
        return top_class(probs) if self.k == 1 else super().solve(probs)


class FBeta(Multiplicative):
    """R = 1(i∈I)·(1+β²)/(β²+m), the F-measure of the set. β = 0 is precision and β = inf is recall.

    Examples:
        >>> ts.rewards.FBeta(1)([[0.5, 0.3, 0.2]])
        tensor([[ True,  True, False]])
    """

    _settings = ("beta",)

    def __init__(self, beta: float) -> None:
        super().__init__(self._discount)
        self.beta = checks.number("beta", beta, 0, math.inf, "[]")

    def _discount(self, sizes: Tensor) -> Tensor:
        square = self.beta * self.beta
        return torch.ones_like(sizes) if math.isinf(square) else (1 + square) / (square + sizes)


class Utility(Multiplicative):
    """R = 1(i∈I)·(a/m − b/m²), with 0 ≤ b ≤ a. (1.6, 0.6) is known as u65, and (2.2, 1.2) as u80.

    Examples:
        >>> ts.rewards.Utility(1.6, 0.6)([[0.5, 0.3, 0.2]])
        tensor([[ True,  True, False]])
    """

    _settings = ("a", "b")

    def __init__(self, a: float, b: float) -> None:
        super().__init__(self._discount)
        self.a = checks.number("a", a, 0, ends="()")
        self.b = checks.number("b", b, 0, self.a, "[]")

    def _discount(self, sizes: Tensor) -> Tensor:
        return self.a / sizes - self.b / sizes**2


class IndifferenceZone(Multiplicative):
    """The true class alone earns 1, or r if it is the last class, the zone; any other set earns 0.

    The Bayes set is the most probable other class if its p ≥ r·p_N, and else the zone.

    Examples:
        >>> ts.rewards.IndifferenceZone(3)([[0.5, 0.3, 0.2]])
        tensor([[False, False,  True]])
    """

    _settings = ("r",)

    def __init__(self, r: float) -> None:
        super().__init__(self._discount)
        self.r = checks.number("r", r, 0)

    def _discount(self, sizes: Tensor) -> Tensor:
        return sizes == 1

    def _weighted(self, x: Tensor) -> Tensor:
        return torch.cat([x[:, :-1], self.r * x[:, -1:]], 1)

    def solve(self, probs: Tensor) -> Tensor:
        return top_class(self._weighted(probs))


class Reject(Multiplicative):
    """The right class alone earns 1, all classes earn r, and any other set 0.

    The Bayes set is the top class if max p > r, and else all classes.

    Examples:
        >>> ts.rewards.Reject(0.6)([[0.5, 0.3, 0.2]])
        tensor([[True, True, True]])
    """

    _settings = ("r",)

    def __init__(self, r: float) -> None:
        super().__init__(self._discount)
        self.r = checks.number("r", r, 0, 1, "[]")

    def _discount(self, sizes: Tensor) -> Tensor:
        return (sizes == 1) + self.r * (sizes == sizes[-1]).double()

    def solve(self, probs: Tensor) -> Tensor:
        return top_class(probs) | (probs.amax(1, keepdim=True) <= self.r)
