"""The solver for rewards that see only the size of a set, and the tables that it reads."""

from abc import abstractmethod
from typing import Any, ClassVar

import torch
from torch import Tensor

from torchsets import _checks
from torchsets._arithmetic import running_sum
from torchsets.rewards._base import Reward


class Flat(Reward):
    """A reward whose Bayes set is the m classes of the largest d_i·p_i, for the best m.

    `g` is a function of a float64 tensor of the sizes 0…N, or those N+1 values. `weights` are the d_i.
    """

    _settings: ClassVar[tuple[str, ...]] = ("g", "weights")

    def __init__(self, g: Any, weights: Any = None) -> None:
        super().__init__()
        self._tables: dict[int, Tensor] = {}
        self._weights = None
        if weights is not None:
            vector = _checks.column("weights", weights)
            self._weights = _checks.non_negative("weights", vector, vector).detach().cpu().double().clone()
        self.weights = None if self._weights is None else tuple(self._weights.tolist())
        self.g = g if callable(g) else tuple(self._tabulate(g).tolist())

    @abstractmethod
    def _checked(self, table: Tensor) -> Tensor:
        """Refuse the values of g [N+1] that the family does not allow."""

    @abstractmethod
    def _value(self, mass: Tensor, g: Tensor) -> Tensor:
        """The expected reward of each size, [B, N+1], from the mass v(m) [B, N+1] and g [N+1]."""

    def solve(self, probs: Tensor) -> Tensor:
        g = self._g(probs)
        ranked, order = self._weighted(probs).sort(dim=1, descending=True, stable=True)
        mass = torch.nn.functional.pad(running_sum(ranked), (1, 0))
        # The value can dip and rise again, so every size is tried. Flipping gives ties to the larger size.
        classes = probs.shape[1]
        size = classes - self._value(mass, g).flip(1).argmax(1, keepdim=True)
        taken = torch.arange(classes, device=probs.device) < size
        return torch.zeros_like(taken).scatter(1, order, taken)

    def _tabulate(self, values: Any) -> Tensor:
        table = _checks.tensor("g", values).detach().cpu().double().clone()
        if table.ndim != 1 or len(table) < 3:
            raise ValueError(f"g must give N+1 values, for the sizes 0..N; got the shape {list(table.shape)}")
        return self._checked(table)

    def _g(self, like: Tensor) -> Tensor:
        """g(0)…g(N) in the dtype and on the device of `like` [B, N]."""
        classes = like.shape[1]
        if classes not in self._tables:
            sizes = torch.arange(classes + 1, dtype=torch.float64)
            values = _checks.tensor("g", self.g(sizes) if callable(self.g) else self.g)
            table = self._tabulate(values.expand_as(sizes) if values.ndim == 0 else values)
            _checks.same_classes(classes, len(table) - 1, f"g, with {len(table)} values for the sizes 0..N,")
            self._tables[classes] = table
        return self._tables[classes].to(like)

    def _g_of_sets(self, members: Tensor) -> Tensor:
        """g(m) as [B, 1]."""
        return self._g(members)[members.sum(1, keepdim=True).long()]

    def _weighted(self, x: Tensor) -> Tensor:
        """d_i·x_i for `x` [B, N]."""
        if self._weights is None:
            return x
        _checks.same_classes(x.shape[1], len(self._weights), "weights")
        return x * self._weights.to(x)


def refuse_sizes(bad: Tensor, table: Tensor, requirement: str) -> None:
    if bad.any():
        size = _checks.first(bad)
        raise ValueError(f"g must be {requirement}, got g({size}) = {table[size]:g}")
