"""The solver for every reward that sees only how many classes a set takes from the true block, and in all."""

import math
from collections.abc import Callable, Iterable, Iterator

import torch
from torch import Tensor

from torchsets._core import checks, devices
from torchsets._core.arithmetic import to_float64
from torchsets._core.chunks import by_rows
from torchsets.rewards._sizes import last_argmax
from torchsets.taxonomy import Taxonomy
from torchsets.taxonomy._blocks import Blocks

Payoff = Callable[[Tensor, Tensor, Tensor], Tensor]
"""A reward as float64 [n], from the true block's id and the set's counts inside and outside it, all [n]."""

_MAX_STEPS = 2_000_000_000
_MAX_TABLE = 2_500_000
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

        tables = self._evaluate(
            self._block[:, None], count[:, None], torch.arange(self._max_size + 1, device="cpu")
        )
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
        """A and B as [2, …] for arguments that broadcast. What cannot happen is -inf, and is not asked."""
        block, count, outside = torch.broadcast_tensors(block, count, size - count)
        width = self._sizes[block]
        possible = (outside >= 0) & (outside <= self._classes - width)
        values = torch.full((2, *block.shape), -math.inf, dtype=torch.float64, device="cpu")
        for table, payoff, needed in zip(
            values, (self._hit, self._miss), (count > 0, count < width), strict=True
        ):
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
        tables = [
            torch.zeros_like(gains[0][:1]),
            *(table for _, table in self._fill(gains[:-1], 0, self._max_size)),
        ]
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
    limit = min(math.isqrt(_MAX_STEPS // classes), _MAX_TABLE // classes)
    if size > limit:
        raise ValueError(
            f"the block solver takes about N·M² steps a row for sets of up to M of N classes, which is too "
            f"slow for N = {classes} and M = {size}; give a max_size of at most {limit}, or use Composite or "
            "Hierarchical, which have no limit"
        )
    return size
