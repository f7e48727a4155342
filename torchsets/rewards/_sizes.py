"""Functions g of the size of a set, and the choice of a size."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torchsets._core import checks, devices


class SizeTable:
    """`g` is a function of a float64 tensor of the sizes 0…N, called once for each N, or those N+1 values.

    `check` refuses the values [N+1] that the reward does not allow. `setting` is g, fit to be kept.
    """

    def __init__(self, g: Any, check: Callable[[Tensor], Tensor], least_classes: int = 2) -> None:
        self._check, self._least_classes = check, least_classes
        self._tables: dict[int, Tensor] = {}
        self.setting = g if callable(g) else tuple(self._tabulate(g).tolist())

    def values(self, classes: int) -> Tensor:
        """g(0)…g(N), in float64 on the CPU."""
        if classes in self._tables:
            return self._tables[classes]
        sizes = torch.arange(classes + 1, dtype=torch.float64, device="cpu")
        g = self.setting
        values = checks.result_of_g(g, sizes) if callable(g) else sizes.new_tensor(g)
        table = self._tabulate(values.expand_as(sizes) if values.ndim == 0 else values)
        checks.same_classes(classes, len(table) - 1, f"g, with {len(table)} values for the sizes 0..N,")
        if not devices.tracing():  # What a tracer makes holds no values.
            self._tables[classes] = table
        return table

    def known_values(self) -> Tensor | None:
        """g for the first number of classes that it was used with, if it was."""
        return next(iter(self._tables.values()), None)

    def cast_to(self, x: Tensor) -> Tensor:
        """g(0)…g(N) in the dtype and on the device of `x` [B, N]."""
        return devices.cast_to(self.values(x.shape[1]), x)

    def of_sets(self, members: Tensor) -> Tensor:
        """g(m) as [B, 1], for sets [B, N] held as floats."""
        return self.cast_to(members)[members.sum(1, keepdim=True).long()]

    def _tabulate(self, values: Any) -> Tensor:
        table = checks.table("g", values)
        if table.ndim != 1 or len(table) <= self._least_classes:
            raise ValueError(f"g must give N+1 values, for the sizes 0..N; got the shape {list(table.shape)}")
        return self._check(table)


class WithG:
    """A reward with a setting `g`. A file holds the table of a function g in its place."""

    _g: SizeTable

    def _table_of_g(self, classes: int, searched: bool) -> Tensor | None:
        return self._g.values(classes) if classes else self._g.known_values()


def table_of_g(reward: WithG, classes: int, searched: bool) -> Tensor | None:
    """None if there is no such table. `classes` is 0 if it is unknown.

    A reward that is not `searched` meets another rule's sets, so its table must hold for any size.
    """
    return reward._table_of_g(classes, searched)


def penalties(table: Tensor) -> Tensor:
    """Check an additive g, where +inf forbids a size."""
    _refuse(~(table > -torch.inf), table, "a number or +inf")
    _refuse(table.isinf().all()[None], table, "finite for some size")
    return table


def discounts(table: Tensor) -> Tensor:
    """Check a multiplicative g."""
    _refuse(~table.isfinite() | (table < 0), table, "finite and not negative")
    return table


def discounts_of_hits(table: Tensor) -> Tensor:
    """Check a multiplicative g whose g(0) plays no part, since the empty set never holds the true class."""
    return discounts(torch.nn.functional.pad(table[1:], (1, 0)))


def last_argmax(values: Tensor) -> Tensor:
    """The last best column of each row, [B]. Where columns are sizes, ties go to the larger."""
    return values.shape[1] - 1 - values.flip(1).argmax(1)


def _refuse(bad: Tensor, table: Tensor, requirement: str) -> None:
    if not devices.tracing() and bad.any():
        size = checks.first(bad)
        raise ValueError(f"g must be {requirement}, got g({size}) = {table[size]:g}")
