"""Rewards of the form 1(i∈I)·g(m)."""

import math

import torch
from torch import Tensor

from torchsets import _checks
from torchsets._arithmetic import top_class
from torchsets.rewards._flat import Flat, refuse_sizes


class Multiplicative(Flat):
    """R = d_i·1(i∈I)·g(m): a hit earns its class's weight, discounted by the size of the set.

    `g` is a function of a float64 tensor of the sizes 0…N, or those N+1 values, none negative. It need not
    be monotone or convex. g(0) is ignored: the Bayes set is never empty. `weights` [N] are the d_i.
    """

    def _checked(self, table: Tensor) -> Tensor:
        table[0] = 0
        refuse_sizes(~table.isfinite() | (table < 0), table, "finite and not negative")
        return table

    def _value(self, mass: Tensor, g: Tensor) -> Tensor:
        return mass * g

    def payoffs(self, members: Tensor) -> Tensor:
        return self._weighted(members) * self._g_of_sets(members)

    def best_payoffs(self, like: Tensor) -> Tensor:
        return self._weighted(like.new_ones(1, like.shape[1])) * self._g(like).max()


class TopK(Multiplicative):
    """R = 1(i∈I)·1(m=k). The Bayes set is the k most probable classes, the lower index first among ties."""

    _settings = ("k",)

    def __init__(self, k: int) -> None:
        super().__init__(self._discount)
        self.k = _checks.integer("k", k, 1)

    def _discount(self, sizes: Tensor) -> Tensor:
        if self.k >= len(sizes):
            raise ValueError(f"k must be at most the number of classes, {len(sizes) - 1}; got {self.k}")
        return sizes == self.k


class FBeta(Multiplicative):
    """R = 1(i∈I)·(1+β²)/(β²+m), the F-measure of the set. β = 0 is precision and β = inf is recall."""

    _settings = ("beta",)

    def __init__(self, beta: float) -> None:
        super().__init__(self._discount)
        self.beta = _checks.number("beta", beta, 0, math.inf, "[]")

    def _discount(self, sizes: Tensor) -> Tensor:
        square = self.beta * self.beta
        return torch.ones_like(sizes) if math.isinf(square) else (1 + square) / (square + sizes)


class Reject(Multiplicative):
    """The right class alone earns 1, all classes earn r, and any other set 0.

    The Bayes set is the top class if max p > r, and else all classes.
    """

    _settings = ("r",)

    def __init__(self, r: float) -> None:
        super().__init__(self._discount)
        self.r = _checks.number("r", r, 0, 1, "[]")

    def _discount(self, sizes: Tensor) -> Tensor:
        return (sizes == 1) + self.r * (sizes == sizes[-1]).double()

    def solve(self, probs: Tensor) -> Tensor:
        return top_class(probs) | (probs.amax(1, keepdim=True) <= self.r)
