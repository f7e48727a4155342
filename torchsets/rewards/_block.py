"""Rewards on a taxonomy of two levels, and their solvers."""

import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any, ClassVar

import torch
from torch import Tensor

from torchsets._core import checks, devices
from torchsets._core.arithmetic import row_sum, to_float64, top_class
from torchsets._core.chunks import by_rows
from torchsets.rewards._base import Reward, WithG, last_argmax
from torchsets.rewards._flat import Multiplicative
from torchsets.taxonomy._taxonomy import Blocks, Taxonomy, require_taxonomy

Payoff = Callable[[Tensor, Tensor, Tensor], Tensor]
"""A reward as float64 [n], from the true block's id and the set's counts inside and outside it, all [n]."""

_MAX_STEPS = 2_000_000_000
_MAX_KNAPSACK_TABLE = 2_500_000
_TILE = 2**18


class Knapsack:
    """The best set of at most M = `max_size` classes, in O(N·M²) a row.

    Let a set of m classes hold j of block k. A true class of that block earns A = `hit`(k, j, m−j) if it is
    in the set, and B = `miss`(k, j, m−j) if not. The block then adds (A−B)·v + B·P to the expected reward,
    where P is its mass and v that of its j classes: the most probable ones, or the least where A < B.
    For each m, the best counts j that sum to m are a knapsack over the blocks.

    An *option* is one pair (k, j). There are J ≤ N + K, block after block with j rising.
    """

    def __init__(self, taxonomy: Taxonomy, max_size: int | None, hit: Payoff, miss: Payoff) -> None:
        self._blocks, self._hit, self._miss = Blocks(taxonomy), hit, miss
        self._classes = len(taxonomy)
        self._max_size = _practical_size(self._classes, max_size)
        self._ids, self._sizes = taxonomy.blocks.unique(return_counts=True)
        options = self._sizes.clamp(max=self._max_size) + 1
        self._first_option = options.cumsum(0) - options
        self._first_class = self._sizes.cumsum(0) - self._sizes
        self._spans = [
            slice(a, a + n) for a, n in zip(self._first_option.tolist(), options.tolist(), strict=True)
        ]
        self._block = torch.repeat_interleave(options)
        count = torch.arange(len(self._block), device="cpu") - self._first_option[self._block]

        sizes = torch.arange(self._max_size + 1, device="cpu")
        tables = self._evaluate(self._block[:, None], count[:, None], sizes)
        best = tables.amax((0, 2))
        self._best = best.new_full((len(options),), -math.inf).scatter_reduce(0, self._block, best, "amax")
        # A and B, [2, J, M+1]. What cannot happen is either never read or multiplied by a mass of 0.
        self._tables = tables.nan_to_num(neginf=0)

    def payoffs(self, members: Tensor) -> Tensor:
        counts, sizes = self._blocks.sum(members).long(), members.sum(1, keepdim=True).long()
        beyond = sizes[:, 0] > self._max_size
        options = self._first_option.to(counts) + counts.clamp(max=self._max_size)
        values = devices.cast_to(self._tables, members)[:, options, sizes.clamp(max=self._max_size)]
        if beyond.any():
            blocks = torch.arange(len(self._sizes), device="cpu")
            values[:, beyond] = self._evaluate(blocks, counts[beyond].cpu(), sizes[beyond].cpu()).to(values)
        return torch.where(members > 0, self._blocks.spread(values[0]), self._blocks.spread(values[1]))

    def _worst_payoff(self, like: Tensor, own_sets: bool) -> float | None:
        return float(self._tables.min()) if own_sets or self._max_size == self._classes else None

    def best_payoffs(self, like: Tensor) -> Tensor:
        return self._best.to(like)[self._blocks.ids(like)]

    def solve(self, probs: Tensor) -> Tensor:
        history = len(self._spans) * (self._max_size + 1)
        return by_rows(self._solve, 8 * (history + 6 * len(self._block) + 6 * self._classes), probs)

    def _evaluate(self, block: Tensor, count: Tensor, size: Tensor) -> Tensor:
        """A and B as [2, …] for arguments that broadcast. Impossible cases are -inf, with no call."""
        block, count, outside = torch.broadcast_tensors(block, count, size - count)
        width = self._sizes[block]
        possible = (outside >= 0) & (outside <= self._classes - width)
        values = torch.full((2, *block.shape), -math.inf, dtype=torch.float64, device="cpu")
        cases = (values[0], self._hit, count > 0), (values[1], self._miss, count < width)
        for table, payoff, needed in cases:
            needed &= possible
            table[needed] = payoff(self._ids[block[needed]], count[needed], outside[needed])
        return values

    def _solve(self, probs: Tensor) -> Tensor:
        """Rows are the last dimension throughout, so that every step works on contiguous runs of them."""
        probs, rows = to_float64(probs), len(probs)
        ids = self._blocks.ids(probs)
        order = probs.argsort(dim=1, descending=True, stable=True)
        order = order.gather(1, ids[order].argsort(dim=1, stable=True))
        top, bottom = (x[:, None] for x in self._end_masses(probs.gather(1, order).T))
        masses = self._blocks.sum(probs).T.contiguous()
        hit, base = self._tables.to(probs)
        slope = hit - base

        def gains(sizes: Tensor) -> Iterator[Tensor]:
            """What each block's options add, as [options, T, B], to sets of `sizes` [T, 1] or [1, B]."""
            for span, mass in zip(self._spans, masses, strict=True):
                a, b = slope[span][:, sizes], base[span][:, sizes]
                yield a * torch.where(a >= 0, top[span], bottom[span]) + b * mass

        # First the best value of every size, a few sizes at a time to stay within the cache.
        values = []
        at_once = max(1, _TILE // ((self._max_size + 1) * max(rows, 1)))
        for sizes in torch.arange(self._max_size + 1, device=probs.device).split(at_once):
            low, high = int(sizes[0]), int(sizes[-1])
            for start, table in self._fill(gains(sizes[:, None]), low, high):  # noqa: B007
                pass
            values.append(table[low - start :].diagonal())
        size = last_argmax(torch.cat(values, 1))

        counts = self._trace(list(gains(size[None])), size)
        from_top = slope[self._first_option.to(counts) + counts, size[:, None]] >= 0
        begin = self._first_class.to(counts) + torch.where(from_top, 0, self._sizes.to(counts) - counts)
        place = order.argsort(1) - self._blocks.spread(begin)
        return (place >= 0) & (place < self._blocks.spread(counts))

    def _end_masses(self, ranked: Tensor) -> tuple[Tensor, Tensor]:
        """The mass of each option's most and least probable classes, [J, B], from sorted blocks [N, B]."""
        top, bottom = ranked.new_zeros(2, len(self._block), ranked.shape[1])
        for count in range(1, min(int(self._sizes.max()), self._max_size) + 1):
            wide = self._sizes >= count
            option, first = self._first_option[wide] + count, self._first_class[wide]
            top[option] = top[option - 1] + ranked[first + count - 1]
            bottom[option] = bottom[option - 1] + ranked[first + self._sizes[wide] - count]
        return top, bottom

    def _fill(self, gains: Iterable[Tensor], low: int, high: int) -> Iterator[tuple[int, Tensor]]:
        """After each block, `(start, table)`: table[s − start] is the best value [T, B] of s classes so far.

        It keeps only the s from which a total between `low` and `high` can still be reached.
        """
        left = len(self._block) - len(self._spans)
        start, table = 0, None
        for gain in gains:
            table = torch.zeros_like(gain[:1]) if table is None else table
            left -= len(gain) - 1
            stop = start + len(table)
            new_start, new_stop = max(0, low - left), min(high + 1, stop + len(gain) - 1)
            new = table.new_full((new_stop - new_start, *table.shape[1:]), -math.inf)
            for count, value in enumerate(gain):
                a, b = max(new_start, start + count), min(new_stop, stop + count)
                if a < b:
                    target = new[a - new_start : b - new_start]
                    torch.maximum(target, table[a - count - start : b - count - start] + value, out=target)
            start, table = new_start, new
            yield start, table

    def _trace(self, gains: list[Tensor], size: Tensor) -> Tensor:
        """The best count of each block, [B, K], for sets of `size` [B] whose `gains` are [options, 1, B]."""
        tables = [torch.zeros_like(gains[0][:1])]
        tables += [table for _, table in self._fill(gains[:-1], 0, self._max_size)]
        counts = []
        for gain, table in zip(reversed(gains), reversed(tables), strict=True):
            rest = size - torch.arange(len(gain), device=size.device)[:, None]
            reachable = rest.clamp(0, len(table) - 1)
            value = table[:, 0].gather(0, reachable) + gain[:, 0]
            counts.append(value.masked_fill(rest != reachable, -math.inf).max(0).indices)
            size = size - counts[-1]
        return torch.stack(counts[::-1], 1)


def _practical_size(classes: int, max_size: int | None) -> int:
    size = classes if max_size is None else min(checks.integer("max_size", max_size, 1), classes)
    limit = min(math.isqrt(_MAX_STEPS // classes), _MAX_KNAPSACK_TABLE // classes)
    if size > limit:
        raise ValueError(
            f"the block solver takes about N·M² steps a row for sets of up to M of N classes, which is too "
            f"slow for N = {classes} and M = {size}; give a max_size of at most {limit}, or use Composite or "
            "Hierarchical, which have no limit"
        )
    return size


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

        def recorded(*arguments: Tensor) -> Tensor:
            table[arguments] = values = self._g_at(*arguments)
            return values

        type(self)(self.taxonomy, recorded, self.max_size)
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
        else:
            short = (torch.stack(arguments, 1) >= torch.tensor(self._table.shape, device="cpu")).any(1)
            if short.any():
                raise ValueError(
                    f"the table g has the shape {list(self._table.shape)}, so it lacks "
                    f"{call(checks.first(short))}; give it the counts 0..{len(self.taxonomy)}"
                )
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

    Args:
        taxonomy: a taxonomy of two levels. k is numbered as in `taxonomy.blocks`.
        g: an elementwise function of integer tensors, or a table with those indices. Its values are finite.
        max_size: the largest set to consider. The search takes O(N·max_size²) steps for each row.

    Examples:
        >>> blocks = ts.Taxonomy.from_blocks([0, 0, 1, 1])
        >>> rule = ts.rewards.BlockAdditive(blocks, lambda k, inside, outside: 0.02 * inside + 0.4 * outside)
        >>> rule([[0.5, 0.3, 0.1, 0.1]])
        tensor([[ True,  True, False, False]])
    """


class BlockMultiplicative(_ByFunction):
    """R = 1(i∈I)·g(k, j, m−j), where g is never negative.

    `taxonomy`, `g` and `max_size` are as for `BlockAdditive`.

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

    That is w = j−1 for a hit and w = j for a miss. The rest, with `taxonomy` and `max_size`, is as in
    `BlockAdditive`.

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

    The empty set earns 0. Without a taxonomy, a hit earns 1 − (1−1/m)^(1/p).

    Args:
        p: the exponent, in (0, 1]. With 1 the reward is precision, and a smaller p favours larger sets.
        taxonomy: a taxonomy of two levels, which the next two arguments need.
        within: the cost, from 0 to 1, of a wrong class in the true block.
        max_size: the largest set to consider. The search takes O(N·max_size²) steps for each row.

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
        return self._reward_at_cost(sizes - 1, sizes)

    def _hit(self, block: Tensor, inside: Tensor, outside: Tensor) -> Tensor:
        return self._reward_at_cost(self._cost(inside - 1, outside), inside + outside)

    def _miss(self, block: Tensor, inside: Tensor, outside: Tensor) -> Tensor:
        return self._reward_at_cost(self._cost(inside, outside), inside + outside)

    def _cost(self, near: Tensor, far: Tensor) -> Tensor:
        assert self.within is not None
        return near.double() * self.within**self.p + far

    def _reward_at_cost(self, cost: Tensor, size: Tensor) -> Tensor:
        return torch.where(size > 0, 1 - (cost / size) ** (1 / self.p), 0)


class Composite(Reward):
    """R = 1(i∈I) − within·max(|I ∩ block of i| − 1, 0) − outside·|I outside that block|.

    With P the mass of a block, its top class is in the Bayes set if p_i ≥ (1−P)·outside, and any other class
    if p_i ≥ P·within + (1−P)·outside.

    Args:
        taxonomy: a taxonomy of two levels, which gives the blocks.
        within: the cost of each class after the first in the true block.
        outside: the cost of each class in another block.

    Examples:
        >>> blocks = ts.Taxonomy.from_blocks([0, 0, 1, 1])
        >>> ts.rewards.Composite(blocks, within=0.02, outside=0.5)([[0.7, 0.2, 0.05, 0.05]])
        tensor([[ True,  True, False, False]])
    """

    _settings = ("taxonomy", "within", "outside")

    def __init__(self, taxonomy: Taxonomy, within: float, outside: float) -> None:
        super().__init__()
        self._blocks = Blocks(taxonomy)
        self.taxonomy = taxonomy
        self.within = checks.number("within", within, 0)
        self.outside = checks.number("outside", outside, 0)

    def payoffs(self, members: Tensor) -> Tensor:
        near = self._blocks.spread(self._blocks.sum(members))
        far = members.sum(1, keepdim=True) - near
        return members - self.within * (near - 1).clamp(min=0) - self.outside * far

    def _worst_payoff(self, like: Tensor, own_sets: bool) -> float:
        low, high = sorted((self.within, self.outside))
        # In a Bayes set, all but two classes have a probability of at least half the lower cost.
        return -high * min(like.shape[1], 2 + 2 / low if own_sets and low else math.inf)

    def best_payoffs(self, like: Tensor) -> Tensor:
        return like.new_ones(())

    def solve(self, probs: Tensor) -> Tensor:
        inside, outside = self._blocks.masses(probs)
        surcharge = torch.where(self._blocks.top_classes(probs), 0, self.within * inside)
        return probs >= surcharge + self.outside * outside


class Hierarchical(Reward):
    """The true class alone earns 1, its whole block r1, all classes r2, and any other set 0.

    A set that is two of these earns the larger. The Bayes set is the best of max p, r1·max P and r2, where P
    is the mass of a block; ties go to the coarser answer. The best block need not hold the top class.

    Args:
        taxonomy: a taxonomy of two levels, which gives the blocks.
        r1: the reward for the whole block of the true class, from 0 to 1.
        r2: the reward for all classes, from 0 to 1.

    Examples:
        >>> blocks = ts.Taxonomy.from_blocks([0, 0, 1, 1])
        >>> ts.rewards.Hierarchical(blocks, r1=0.8, r2=0.3)([[0.4, 0.0, 0.3, 0.3]])
        tensor([[False, False,  True,  True]])
    """

    _settings = ("taxonomy", "r1", "r2")

    def __init__(self, taxonomy: Taxonomy, r1: float, r2: float) -> None:
        super().__init__()
        self._blocks = Blocks(taxonomy)
        self.taxonomy = taxonomy
        self.r1 = checks.number("r1", r1, 0, 1, "[]")
        self.r2 = checks.number("r2", r2, 0, 1, "[]")

    def payoffs(self, members: Tensor) -> Tensor:
        size, counts = members.sum(1, keepdim=True), self._blocks.sum(members)
        whole = (counts == size) & (counts == self._blocks.sum(members.new_ones(1, members.shape[1])))
        as_class = members * (size == 1)
        as_block = members * self._blocks.spread(whole) * self.r1
        as_all = members * (size == members.shape[1]) * self.r2
        return as_class.maximum(as_block).maximum(as_all)

    def _worst_payoff(self, like: Tensor, own_sets: bool) -> float | None:
        return 0

    def best_payoffs(self, like: Tensor) -> Tensor:
        return like.new_ones(())

    def solve(self, probs: Tensor) -> Tensor:
        mass, block = self._blocks.sum(probs).max(1, keepdim=True)
        as_class, as_block = probs.amax(1, keepdim=True), self.r1 * mass
        coarse = as_block >= as_class
        finer = (coarse & (self._blocks.ids(probs) == block)) | (~coarse & top_class(probs))
        return finer | (self.r2 * row_sum(probs)[:, None] >= as_class.maximum(as_block))
