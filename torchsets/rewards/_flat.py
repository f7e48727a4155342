"""The solver for rewards that see only the size of a set."""

from abc import abstractmethod
from collections.abc import Callable
from typing import Any, ClassVar

import torch
from torch import Tensor

from torchsets import _checks, _devices
from torchsets._arithmetic import running_sum
from torchsets._ranking import leading
from torchsets.rewards._base import Reward
from torchsets.rewards._sizes import SizeTable, last_argmax

_PREFIX = 32


class Flat(Reward):
    """A reward whose Bayes set is the m classes of the largest d_i·p_i, for the best m.

    `g` is a function of a float64 tensor of the sizes 0…N, or those N+1 values. `weights` are the d_i.
    """

    _settings: ClassVar[tuple[str, ...]] = ("g", "weights")
    _check_g: Callable[[Tensor], Tensor]

    def __init__(self, g: Any, weights: Any = None) -> None:
        super().__init__()
        self._weights = None if weights is None else _checks.per_class("weights", weights)
        self.weights = None if self._weights is None else _checks.frozen(self._weights)
        self._g = SizeTable(g, self._check_g)
        self.g = self._g.setting
        if self.weights is not None and not callable(g):
            _checks.same_classes(len(self.weights), len(self.g) - 1, f"g, with {len(self.g)} values,")

    @abstractmethod
    def _value(self, mass: Tensor, g: Tensor) -> Tensor:
        """The expected reward of each size, [B, N+1], from the mass v(m) [B, N+1] and g [N+1]."""

    def solve(self, probs: Tensor) -> Tensor:
        g = self._g.like(probs)
        return leading(self._weighted(probs), lambda ranked: self._sizes(ranked, g))

    def _best(self, ranked: Tensor, g: Tensor) -> tuple[Tensor, Tensor]:
        """The best size [B] of up to k classes with the falling values [B, k], and all values [B, k+1]."""
        values = self._value(torch.nn.functional.pad(running_sum(ranked), (1, 0)), g[: ranked.shape[1] + 1])
        # The value can dip and rise again, so every size is tried.
        return last_argmax(values), values

    def _sizes(self, ranked: Tensor, g: Tensor) -> Tensor:
        """The best size [B]. On a CPU, a prefix settles the rows where no larger set can be as good."""
        if not _devices.on_host(ranked) or ranked.shape[1] <= 2 * _PREFIX:
            return self._best(ranked, g)[0]
        sizes, values = self._best(ranked[:, :_PREFIX], g)
        # No running sum exceeds this, whatever the order in which either is rounded.
        total = ranked.sum(1, keepdim=True) * (1 + 2 * ranked.shape[1] * torch.finfo(ranked.dtype).eps)
        rivals = self._value(total, torch.stack(g[_PREFIX + 1 :].aminmax()))
        unsettled = rivals.amax(1) >= values.amax(1)
        if unsettled.any():
            sizes[unsettled] = self._best(ranked[unsettled], g)[0]
        return sizes

    def _weighted(self, x: Tensor) -> Tensor:
        """d_i·x_i for `x` [B, N]."""
        if self._weights is None:
            return x
        _checks.same_classes(x.shape[1], len(self._weights), "weights")
        return x * _devices.like(self._weights, x)
