"""The solver for rewards that see only the size of a set."""

from abc import abstractmethod
from collections.abc import Callable
from typing import Any, ClassVar

import torch
from torch import Tensor

from torchsets._core import checks, devices
from torchsets._core.arithmetic import running_sum
from torchsets._core.ranking import largest_entries, prefixes, top_few
from torchsets.rewards._base import Reward
from torchsets.rewards._sizes import SizeTable, WithG, last_argmax

_PREFIX = 8
_MANY_CLASSES = 256  # With fewer, sorting all values is as quick.


class Flat(Reward, WithG):
    """A reward whose Bayes set is the m classes of the largest d_i·p_i, for the best m.

    `g` is a function of a float64 tensor of the sizes 0…N, or those N+1 values. `weights` are the d_i.
    """

    _settings: ClassVar[tuple[str, ...]] = ("g", "weights")
    _check_g: Callable[[Tensor], Tensor]

    def __init__(self, g: Any, weights: Any = None) -> None:
        super().__init__()
        self._weights = None if weights is None else checks.per_class("weights", weights)
        self.weights = None if self._weights is None else checks.frozen(self._weights)
        self._g = SizeTable(g, self._check_g)
        self.g = self._g.setting
        if self.weights is not None and not callable(g):
            checks.same_classes(len(self.weights), len(self.g) - 1, f"g, with {len(self.g)} values,")

    @abstractmethod
    def _value(self, mass: Tensor, g: Tensor) -> Tensor:
        """The expected reward of each size, [B, N+1], from the mass v(m) [B, N+1] and g [N+1]."""

    def solve(self, probs: Tensor) -> Tensor:
        g, x = self._g.cast_to(probs), self._weighted(probs)

        def among_all(x: Tensor) -> Tensor:
            # The value can dip and rise again, so every size is tried.
            return largest_entries(x, lambda ranked: last_argmax(self._values(ranked, g)))

        if not devices.on_host(x) or x.shape[1] < _MANY_CLASSES:
            return among_all(x)
        # On a CPU, the top few classes settle each row in which no larger set can be as good.
        top, order = top_few(x, _PREFIX)
        values = self._values(top, g)
        mask = prefixes(order, last_argmax(values), x.shape[1])
        # No running sum exceeds this, whatever the order in which either is rounded.
        total = x.sum(1, keepdim=True) * (1 + 2 * x.shape[1] * torch.finfo(x.dtype).eps)
        unsettled = self._value(total, torch.stack(g[_PREFIX + 1 :].aminmax())).amax(1) >= values.amax(1)
        if unsettled.any():
            mask[unsettled] = among_all(x[unsettled])
        return mask

    def _values(self, ranked: Tensor, g: Tensor) -> Tensor:
        """The expected reward [B, k+1] of the sizes 0…k, from the k largest weighted probabilities [B, k]."""
        return self._value(torch.nn.functional.pad(running_sum(ranked), (1, 0)), g[: ranked.shape[1] + 1])

    def _weighted(self, x: Tensor) -> Tensor:
        """d_i·x_i for `x` [B, N]."""
        if self._weights is None:
            return x
        checks.same_classes(x.shape[1], len(self._weights), "weights")
        return x * devices.cast_to(self._weights, x)
