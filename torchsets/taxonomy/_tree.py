"""A taxonomy's nodes as ranges of leaves, and per-node quantities of a batch."""

from collections import defaultdict
from collections.abc import Hashable, Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

from torchsets._core import checks
from torchsets._core.arithmetic import running_min
from torchsets._core.devices import on_device_of


class Tree:
    """The U < 2N nodes over N classes, from `groups`: for each class, the groups above it from the top.

    The root holds all classes. A chain of single children is one node. With the leaves in depth-first order,
    node u holds those from `starts[u]` on, `sizes[u]` of them. Nodes are numbered after their children, and
    a node's largest child comes first, so the nodes above a leaf have at most log2(N) + 1 different starts.

    Attributes:
        starts, sizes: [U].
        parents: [U−1]; the root, which is last, has none.
        leaves: [N], the node of each class.
        origins: for each node, one of its classes and how many names of that class's path lead to the node.
    """

    def __init__(self, groups: Sequence[Sequence[Hashable]]) -> None:
        children, origins = _trie(groups)
        sizes = [1] * len(children)
        for node in reversed(range(len(children))):
            sizes[node] = sum(sizes[child] for child in children[node]) or 1

        # Visiting the last child first, and each parent before its children, gives the numbering backwards.
        visits: list[tuple[int, int, int]] = []
        stack = [(0, 0, -1)]
        while stack:
            node, start, parent = stack.pop()
            while len(children[node]) == 1:
                node = children[node][0]
            visits.append((node, start, parent))
            for child in sorted(children[node], key=lambda child: -sizes[child]):
                stack.append((child, start, len(visits) - 1))
                start += sizes[child]
        nodes, starts, parents = zip(*reversed(visits), strict=True)

        self.starts = torch.tensor(starts, device="cpu")
        self.sizes = torch.tensor([sizes[node] for node in nodes], device="cpu")
        self.parents = len(nodes) - 1 - torch.tensor(parents[:-1], dtype=torch.long, device="cpu")
        self.origins = [origins[node] for node in nodes]
        leaf_of = {origins[node][0]: number for number, node in enumerate(nodes) if not children[node]}
        self.leaves = torch.tensor([leaf_of[label] for label in range(len(groups))], device="cpu")
        self._places = self.starts[self.leaves]
        self._order = self._places.argsort()
        self._slots, self._steps = _additions(self.parents.tolist())

    def masses(self, probs: Tensor) -> Tensor:
        """The sum of `probs` [B, N] under each node, as [U, B], added in a fixed order."""
        return self._sums(probs)[: len(self.sizes)]

    def outsides(self, probs: Tensor) -> Tensor:
        """The sum of `probs` [B, N] outside each node, as [U, B]. Subtracting would lose a small one."""
        sums = self._sums(probs)
        outsides = torch.zeros_like(sums)
        for step in reversed(self._steps):
            target, left, right = on_device_of(step, probs)
            outsides[left], outsides[right] = outsides[target] + sums[right], outsides[target] + sums[left]
        return outsides[: len(self.sizes)]

    def least_without(self, values: Tensor, labels: Tensor) -> Tensor:
        """For each class, the least of `values` [U, B] over the nodes that hold the row's label but not it.

        `labels` is [B]. The result is [B, N], with inf where there is no such node.
        """
        starts, sizes, places = (on_device_of(x, labels) for x in (self.starts, self.sizes, self._places))
        ends = starts + sizes
        above = (starts <= places[labels, None]) & (places[labels, None] < ends)
        values = values.T.masked_fill(~above, torch.inf)
        empty = values.new_full((labels.shape[0], len(places) + 1), torch.inf)
        ending, starting = (
            empty.scatter_reduce(1, x.expand_as(values), values, "amin") for x in (ends, starts)
        )
        left, right = running_min(ending[:, :-1]), running_min(starting[:, 1:].flip(1)).flip(1)
        return left.minimum(right)[:, places]

    def members(self, starts: Tensor, sizes: Tensor) -> Tensor:
        """The sets [B, N] of one range of leaves for each row, given by `starts` [B] and `sizes` [B]."""
        places = self._places.to(starts.device)
        return (starts[:, None] <= places) & (places < (starts + sizes)[:, None])

    def cover(self, mask: Tensor) -> Tensor:
        """The fewest nodes whose union is each set [B, N], as a mask [B, U]: the largest that lie in it."""
        inside = self._counts(mask) == self.sizes.to(mask.device)
        return inside & ~torch.cat([inside[:, self.parents], torch.zeros_like(inside[:, :1])], 1)

    def above(self, mask: Tensor) -> Tensor:
        """The smallest node [B] that holds all of each set [B, N]."""
        return self._counts(mask).argmax(1)

    def _counts(self, mask: Tensor) -> Tensor:
        """How many classes of each set [B, N] lie under each node, as [B, U]."""
        checks.same_classes(mask.shape[1], len(self.leaves), "the taxonomy")
        counts = F.pad(mask[:, self._order].cumsum(1, dtype=torch.int32), (1, 0))
        return counts[:, self.starts + self.sizes] - counts[:, self.starts]

    def _sums(self, probs: Tensor) -> Tensor:
        checks.same_classes(probs.shape[1], len(self.leaves), "the taxonomy")
        sums = probs.new_zeros(self._slots, probs.shape[0])
        sums[on_device_of(self.leaves, probs)] = probs.T
        for step in self._steps:
            target, left, right = on_device_of(step, probs)
            sums[target] = sums[left] + sums[right]
        return sums


def _trie(groups: Sequence[Sequence[Hashable]]) -> tuple[list[list[int]], list[tuple[int, int]]]:
    """The children and the origin of every group and leaf, each numbered after its parent from the root 0."""
    children: list[list[int]] = [[]]
    origins = [(0, 0)]
    numbers: dict[tuple[int, Hashable], int] = {}
    for label, above in enumerate(groups):
        node = 0
        for depth, key in enumerate([*above, ("leaf", label)], 1):
            child = numbers.setdefault((node, key), len(children))
            if child == len(children):
                children[node].append(child)
                children.append([])
                origins.append((label, depth))
            node = child
    return children, origins


def _additions(parents: list[int]) -> tuple[int, list[Tensor]]:
    """Plan how to sum each node's children in pairs, and return the number of slots and the steps.

    The nodes have the first slots. Each step is [3, …], with the target, left and right slots of additions
    that can run together.
    """
    terms = defaultdict(list)
    for node, parent in enumerate(parents):
        terms[parent].append(node)
    levels = [0] * (len(parents) + 1)
    steps = defaultdict(list)
    for node, queue in sorted(terms.items()):
        last = 2 * (len(queue) - 2)
        for index in range(0, last + 1, 2):
            left, right = queue[index : index + 2]
            target = node if index == last else len(levels)
            if target != node:
                levels.append(0)
                queue.append(target)
            levels[target] = max(levels[left], levels[right]) + 1
            steps[levels[target]].append((target, left, right))
    return len(levels), [torch.tensor(steps[level], device="cpu").T for level in sorted(steps)]
