"""The solver for rewards that see only the size of a set."""

from abc import abstractmethod
from collections.abc import Callable
from typing import Any, ClassVar

import torch
from torch import Tensor

from torchsets import _checks
from torchsets._arithmetic import running_sum
from torchsets.rewards._base import Reward
from torchsets.rewards._sizes import SizeTable, last_argmax, prefixes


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
        ranked, order = self._weighted(probs).sort(dim=1, descending=True, stable=True)
        mass = torch.nn.functional.pad(running_sum(ranked), (1, 0))
        # The value can dip and rise again, so every size is tried.
        return prefixes(order, last_argmax(self._value(mass, g)))

    def _weighted(self, x: Tensor) -> Tensor:
        """d_i·x_i for `x` [B, N]."""
        if self._weights is None:
            return x
        _checks.same_classes(x.shape[1], len(self._weights), "weights")
        return x * self._weights.to(x)
