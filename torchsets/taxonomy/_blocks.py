"""Per-block quantities of a batch, for the rewards and scores that use a taxonomy of two levels."""

import torch
from torch import Tensor
from torch.nn import functional as F

from torchsets._core import checks
from torchsets._core.arithmetic import running_sum
from torchsets._core.devices import on_device_of
from torchsets.taxonomy._taxonomy import Taxonomy, require_taxonomy


class Blocks:
    """The K blocks of N classes. Work and memory are O(N + K log N) a row, however uneven the blocks are."""

    def __init__(self, taxonomy: Taxonomy) -> None:
        _, self._ids, sizes = require_taxonomy(taxonomy).blocks.unique(
            return_inverse=True, return_counts=True
        )
        self._order = self._ids.argsort(stable=True)
        self._count = len(sizes)
        # Each step adds neighbouring columns of one block. An odd one out is paired with a column of zeros.
        self._steps: list[tuple[Tensor, Tensor]] = []
        columns = self._order
        while sizes.max() > 1:
            pairs = [F.pad(c, (0, len(c) % 2), value=len(columns)) for c in columns.split(sizes.tolist())]
            left, right = torch.cat(pairs).view(-1, 2).T.contiguous()
            self._steps.append((left, right))
            columns, sizes = torch.arange(len(left), device="cpu"), (sizes + 1) // 2

    def ids(self, reference: Tensor) -> Tensor:
        """Each class's block in 0…K−1, as [N] on the device of `reference` [B, N]."""
        checks.same_classes(reference.shape[1], len(self._ids), "the taxonomy")
        return on_device_of(self._ids, reference)

    def sum(self, x: Tensor) -> Tensor:
        """Sum `x` [B, N] within each block to [B, K], in a fixed order."""
        checks.same_classes(x.shape[1], len(self._ids), "the taxonomy")
        if not self._steps:
            return _columns(x, self._order)
        for left, right in self._steps:
            x = F.pad(x, (0, 1))
            x = _columns(x, left) + _columns(x, right)
        return x

    def spread(self, x: Tensor) -> Tensor:
        """Give each class its block's value: [B, K] to [B, N]."""
        return _columns(x, self._ids)

    def masses(self, probs: Tensor) -> tuple[Tensor, Tensor]:
        """The mass inside and outside each class's block, both [B, N].

        The outside is a sum of the other blocks: 1 − inside would lose it when the inside is near 1.
        """
        inside = self.sum(probs)
        before = F.pad(running_sum(inside)[:, :-1], (1, 0))
        after = F.pad(running_sum(inside.flip(1))[:, :-1], (1, 0)).flip(1)
        return self.spread(inside), self.spread(before + after)

    def leaders(self, probs: Tensor) -> Tensor:
        """The mask [B, N] of each block's one most probable class, the lowest index among ties."""
        rows, classes = probs.shape
        ids = self.ids(probs).expand(rows, classes)
        largest = probs.new_zeros(rows, self._count).scatter_reduce(1, ids, probs, "amax")
        index = torch.arange(classes, device=probs.device, dtype=torch.int32)
        candidates = torch.where(probs == self.spread(largest), index, classes)
        lowest = candidates.new_full((rows, self._count), classes).scatter_reduce(1, ids, candidates, "amin")
        return index == self.spread(lowest)


def _columns(x: Tensor, index: Tensor) -> Tensor:
    return x.gather(1, on_device_of(index, x).expand(x.shape[0], -1))
