"""Rewards that count a set's classes inside and outside the true block."""

import math
from typing import Any, ClassVar

import torch
from torch import Tensor

from torchsets._core import checks
from torchsets.rewards._base import Reward
from torchsets.rewards._knapsack import Knapsack
from torchsets.rewards._multiplicative import Multiplicative
from torchsets.rewards._sizes import WithG
from torchsets.taxonomy._taxonomy import Taxonomy, require_taxonomy

_MAX_TABLE = 2**22


class _Solved(Reward):
    _solver: Knapsack | Multiplicative

    def payoffs(self, members: Tensor) -> Tensor:
        return self._solver.payoffs(members)

    def _worst_payoff(self, like: Tensor, own_sets: bool) -> float | None:
        return self._solver._worst_payoff(like, own_sets)

    def best_payoffs(self, like: Tensor) -> Tensor:
        return self._solver.best_payoffs(like)

    def solve(self, probs: Tensor) -> Tensor:
        return self._solver.solve(probs)

    @property
    def _loops(self) -> bool:
        return isinstance(self._solver, Knapsack)


class _ByFunction(_Solved, WithG):
    _settings = ("taxonomy", "g", "max_size")
    _arity: ClassVar[int] = 3
    _allows_negative: ClassVar[bool] = True

    def __init__(self, taxonomy: Taxonomy, g: Any, max_size: int | None = None) -> None:
        super().__init__()
        self.taxonomy = require_taxonomy(taxonomy)
        self._table = None if callable(g) else self._checked_table(g)
        self.g: Any = g if self._table is None else checks.frozen(self._table)
        self.max_size = None if max_size is None else checks.integer("max_size", max_size, 1)
        self._solver = Knapsack(taxonomy, self.max_size, self._hit, self._miss)

    def _hit(self, block: Tensor, inside: Tensor, outside: Tensor) -> Tensor:
        return 1 - self._g_at(block, inside, outside)

    def _miss(self, block: Tensor, inside: Tensor, outside: Tensor) -> Tensor:
        return -self._g_at(block, inside, outside)

    def _table_of_g(self, classes: int, searched: bool) -> Tensor | None:
        """Every entry that the search reads, unless they are too many."""
        blocks, size = self.taxonomy.blocks, min(self.max_size or len(self.taxonomy), len(self.taxonomy))
        inside = min(int(blocks.unique(return_counts=True)[1].max()), size)
        shape = [int(blocks.max()) + 1, inside + 1, *[size + 1] * (self._arity - 2)]
        if math.prod(shape) > _MAX_TABLE or not (searched or self.max_size is None):
            return None
        table = torch.zeros(shape, dtype=torch.float64, device="cpu")

        def noting(*arguments: Tensor) -> Tensor:
            table[arguments] = values = self._g_at(*arguments)
            return values

        type(self)(self.taxonomy, noting, self.max_size)
        return table

    def _checked_table(self, g: Any) -> Tensor:
        table = checks.table("g", g)
        blocks, classes = int(self.taxonomy.blocks.max()) + 1, len(self.taxonomy)
        if table.ndim != self._arity or len(table) != blocks or max(table.shape[1:]) > classes + 1:
            raise ValueError(
                f"g must be a function of {self._arity} integer tensors, or a table with {blocks} blocks and "
                f"then {self._arity - 1} dimensions for the counts 0..{classes}; "
                f"got the shape {list(table.shape)}"
            )
        return table

    def _g_at(self, *arguments: Tensor) -> Tensor:
        """g at the integers `arguments`, each [n], as float64 [n]."""

        def call(at: int) -> str:
            return f"g({', '.join(str(int(x[at])) for x in arguments)})"

        if self._table is None:
            values = checks.result_of_g(self.g, *(x.clone() for x in arguments))
        elif (
            short := (torch.stack(arguments, 1) >= torch.tensor(self._table.shape, device="cpu")).any(1)
        ).any():
            raise ValueError(
                f"the table g has the shape {list(self._table.shape)}, so it lacks "
                f"{call(checks.first(short))}; give it the counts 0..{len(self.taxonomy)}"
            )
        else:
            values = self._table[arguments]
        if values.ndim and values.shape != arguments[0].shape:
            raise ValueError(
                f"g must work elementwise, but gave the shape {list(values.shape)} for arguments of shape "
                f"{list(arguments[0].shape)}"
            )
        values = values.expand(arguments[0].shape)
        bad = ~values.isfinite() | ((values < 0) & (not self._allows_negative))
        if bad.any():
            at = checks.first(bad)
            remedy = (
                "; to rule a set out, give it a large cost" if self._allows_negative else " and not negative"
            )
            raise ValueError(f"{call(at)} = {values[at]:g}, but g must be finite{remedy}")
        return values


class BlockAdditive(_ByFunction):
    """R = 1(i∈I) − g(k, j, m−j), where the set holds j classes of the true block k, and m−j of other blocks.

    `g` is an elementwise function of integer tensors, or a table indexed alike; k is as in `taxonomy.blocks`.
    Its values are finite. `max_size` limits the search, which takes O(N·max_size²) a row.

    Examples:
        >>> blocks = ts.Taxonomy.from_blocks([0, 0, 1, 1])
        >>> rule = ts.rewards.BlockAdditive(blocks, lambda k, inside, outside: 0.02 * inside + 0.4 * outside)
        >>> rule([[0.5, 0.3, 0.1, 0.1]])
        tensor([[ True,  True, False, False]])
    """


class BlockMultiplicative(_ByFunction):
    """R = 1(i∈I)·g(k, j, m−j), with the arguments of `BlockAdditive`. g is never negative.

    Examples:
        >>> blocks = ts.Taxonomy.from_blocks([0, 0, 1, 1])
        >>> rule = ts.rewards.BlockMultiplicative(blocks, lambda k, inside, outside: 0.5**outside)
        >>> rule([[0.5, 0.3, 0.1, 0.1]])
        tensor([[ True,  True, False, False]])
    """

    _allows_negative = False

    def _hit(self, block: Tensor, inside: Tensor, outside: Tensor) -> Tensor:
        return self._g_at(block, inside, outside)

    def _miss(self, block: Tensor, inside: Tensor, outside: Tensor) -> Tensor:
        return torch.zeros_like(block, dtype=torch.float64)


class BlockErrors(_ByFunction):
    """R = 1(i∈I) − g(k, w, m−j, m), where w counts the set's *wrong* classes in the true block.

    That is w = j−1 for a hit and w = j for a miss. The rest is as in `BlockAdditive`.

    Examples:
        >>> blocks = ts.Taxonomy.from_blocks([0, 0, 1, 1])
        >>> rule = ts.rewards.BlockErrors(blocks, lambda k, wrong, outside, m: 0.02 * wrong + 0.4 * outside)
        >>> rule([[0.5, 0.3, 0.1, 0.1]])
        tensor([[ True,  True, False, False]])
    """

    _arity = 4

    def _hit(self, block: Tensor, inside: Tensor, outside: Tensor) -> Tensor:
        return 1 - self._g_at(block, inside - 1, outside, inside + outside)

    def _miss(self, block: Tensor, inside: Tensor, outside: Tensor) -> Tensor:
        return -self._g_at(block, inside, outside, inside + outside)


class Discounted(_Solved):
    """R = 1 − (mean over the set of cost^p)^(1/p), where the true class costs 0 and a wrong one 1.

    The empty set earns 0, and a hit earns 1 − (1−1/m)^(1/p). p = 1 is precision, and a smaller p is kinder to
    large sets.

    With a `taxonomy`, a wrong class of the true block costs `within`, in [0, 1]. `max_size` then limits the
    search, which takes O(N·max_size²) a row.

    Examples:
        >>> ts.rewards.Discounted(p=0.5)([[0.5, 0.3, 0.2]])
        tensor([[ True,  True, False]])
    """

    _settings = ("p", "taxonomy", "within", "max_size")

    def __init__(
        self,
        p: float,
        taxonomy: Taxonomy | None = None,
        within: float | None = None,
        max_size: int | None = None,
    ) -> None:
        super().__init__()
        if taxonomy is None and (within is not None or max_size is not None):
            raise ValueError("within and max_size are for blocks; give a taxonomy too, or leave them out")
        if taxonomy is not None and within is None:
            raise ValueError(
                "with a taxonomy, give within: the cost of a wrong class in the true block, from 0 to 1. "
                "within=1 ignores the blocks"
            )
        self.p = checks.number("p", p, 0, 1, "(]")
        self.taxonomy = None if taxonomy is None else require_taxonomy(taxonomy)
        self.within = None if within is None else checks.number("within", within, 0, 1, "[]")
        self.max_size = None if max_size is None else checks.integer("max_size", max_size, 1)
        if taxonomy is None or (within == 1 and max_size is None):
            self._solver = Multiplicative(self._discount)
        else:
            self._solver = Knapsack(taxonomy, self.max_size, self._hit, self._miss)

    def _discount(self, sizes: Tensor) -> Tensor:
        if self.taxonomy is not None:
            checks.same_classes(len(sizes) - 1, len(self.taxonomy), "the taxonomy")
        return self._worth(sizes - 1, sizes)

    def _hit(self, block: Tensor, inside: Tensor, outside: Tensor) -> Tensor:
        return self._worth(self._cost(inside - 1, outside), inside + outside)

    def _miss(self, block: Tensor, inside: Tensor, outside: Tensor) -> Tensor:
        return self._worth(self._cost(inside, outside), inside + outside)

    def _cost(self, near: Tensor, far: Tensor) -> Tensor:
        assert self.within is not None
        return near.double() * self.within**self.p + far

    def _worth(self, cost: Tensor, size: Tensor) -> Tensor:
        return torch.where(size > 0, 1 - (cost / size) ** (1 / self.p), 0)
