"""Rewards on a tree of any depth. n(I) is the fewest nodes whose union is I; the root is all classes."""

import math
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from torchsets._core import checks
from torchsets._core.arithmetic import to_float64
from torchsets._core.chunks import by_rows
from torchsets.rewards._base import Reward, SizeTable, WithG, discounts_of_hits, last_argmax
from torchsets.taxonomy._taxonomy import Taxonomy, require_taxonomy
from torchsets.taxonomy._tree import Tree

_MAX_STEPS = 100_000_000


def _check_practical(classes: int, size: int, nodes: int, remedy: str) -> None:
    if classes * size * nodes > _MAX_STEPS:
        raise ValueError(
            f"searching sets of up to {size} of {classes} classes in up to {nodes} nodes takes "
            f"{classes * size * nodes:.2g} steps a row, above the limit of {_MAX_STEPS:.0e}; {remedy}"
        )


def _best_union_in_chunks(tree: Tree, probs: Tensor, discounts: Tensor) -> Tensor:
    """The union [B, N] of n disjoint nodes with s leaves that maximises its mass·discounts[s−1, n−1].

    `discounts` is [S, M], and must not rise with n, since some unions can be described by fewer nodes.
    It takes O(N·S·M) a row.
    """
    cells = (discounts.shape[0] + 1) * (discounts.shape[1] + 1)
    tables = len(tree.leaves).bit_length() + 4
    bytes_per_row = cells * (len(tree.sizes) + 8 * tables) + 48 * len(tree.sizes)
    return by_rows(partial(_best_union, tree, discounts), bytes_per_row, probs)


def _best_union(tree: Tree, discounts: Tensor, probs: Tensor) -> Tensor:
    probs = to_float64(probs)
    small = tree.sizes <= len(discounts)
    starts, sizes = tree.starts[small], tree.sizes[small]
    best, taken = _fill(starts.tolist(), sizes.tolist(), tree.masses(probs)[small], *discounts.shape)

    mass = best[1:, 1:]
    values = torch.where(mass >= 0, mass * discounts.to(probs)[..., None], -math.inf)
    # Ties go to the larger set, and then to fewer nodes.
    choice = last_argmax(values.flip(1).flatten(0, 1).T)
    size, nodes = choice // discounts.shape[1] + 1, discounts.shape[1] - choice % discounts.shape[1]

    # Walk back: a cell's value comes from the last node that improved it, left of the nodes found so far.
    ends = (starts + sizes).to(probs.device)[:, None]
    numbers = torch.arange(1, len(ends) + 1, device=probs.device, dtype=torch.int32)[:, None]
    starts, sizes = (F.pad(x, (1, 0)).to(probs.device) for x in (starts, sizes))  # Number 0 is no node.
    rows = torch.arange(len(probs), device=probs.device)
    mask, end = torch.zeros_like(probs, dtype=torch.bool), torch.full_like(rows, probs.shape[1])
    while size.any():
        node = (numbers * (taken[:, size, nodes, rows] & (ends <= end))).amax(0)
        mask |= tree.members(starts[node], sizes[node])
        end, size, nodes = starts[node], size - sizes[node], (nodes - 1).clamp(min=0)
    return mask


def _fill(
    starts: list[int], sizes: list[int], masses: Tensor, max_size: int, max_nodes: int
) -> tuple[Tensor, Tensor]:
    """Return the tables `best` and `taken` of the dynamic programme.

    best[s, n] is the largest mass [B] of n disjoint nodes with s leaves, and taken[u, s, n] says whether node
    u improved on the nodes before it. A node extends the table as it stood before the node's first leaf.
    """
    best = masses.new_full((max_size + 1, max_nodes + 1, masses.shape[1]), -math.inf)
    best[0, 0] = 0
    taken = best.new_zeros(len(masses), *best.shape, dtype=torch.bool)
    last_at = {start: node for node, start in enumerate(starts)}
    before: dict[int, Tensor] = {}
    for node, (start, size) in enumerate(zip(starts, sizes, strict=True)):
        if size == 1:
            before[start] = best if last_at[start] == node else best.clone()
        table = before.pop(start) if last_at[start] == node else before[start]
        extended, target = table[:-size, :-1] + masses[node], best[size:, 1:]
        torch.gt(extended, target, out=taken[node, size:, 1:])
        torch.maximum(target, extended, out=target)
    return best, taken


class _OnTree(Reward):
    def __init__(self, taxonomy: Taxonomy) -> None:
        super().__init__()
        self.taxonomy = require_taxonomy(taxonomy)
        self._tree = taxonomy._tree

    @property
    def _loops(self) -> bool:
        return True

    def _counts(self, members: Tensor) -> tuple[Tensor, Tensor]:
        """The size m and n(I), both [B, 1] in the dtype of `members`."""
        return members.sum(1, keepdim=True), self._tree.cover(members > 0).sum(1, keepdim=True).to(members)

    def _worst_payoff(self, like: Tensor, own_sets: bool) -> float | None:
        return 0

    def best_payoffs(self, like: Tensor) -> Tensor:
        return like.new_ones(())


def _information(sizes: Tensor) -> Tensor:
    return 1 - sizes.log() / sizes[-1].log()


class Node(_OnTree, WithG):
    """R = 1(i∈I)·g(m) if the set is one node, and else 0. The Bayes set is the node of the largest mass·g(m).

    `taxonomy` is the tree, and `g` is the discount for each size, as for `Multiplicative`. By default
    g(m) = 1 − ln m / ln N, the share of the information about the class that the answer gives.

    Examples:
        >>> tree = ts.Taxonomy.from_paths(["bird/owl", "bird/crow", "fish/cod", "fish/eel"])
        >>> ts.rewards.Node(tree, lambda m: m**-0.5)([[0.1, 0.1, 0.4, 0.4]])
        tensor([[False, False,  True,  True]])
    """

    _settings = ("taxonomy", "g")

    def __init__(self, taxonomy: Taxonomy, g: Any = None) -> None:
        super().__init__(taxonomy)
        self._g = SizeTable(_information if g is None else g, discounts_of_hits)
        self.g = None if g is None else self._g.setting
        self._discounts = self._g.values(len(taxonomy))[self._tree.sizes]
        best = self._discounts.tolist()
        for node, parent in reversed(list(enumerate(self._tree.parents.tolist()))):
            best[node] = max(best[node], best[parent])
        self._best = self._discounts.new_tensor(best)[self._tree.leaves]
        self._by_size = self._tree.sizes.argsort(descending=True, stable=True).flip(0)

    @property
    def _loops(self) -> bool:
        return False

    def payoffs(self, members: Tensor) -> Tensor:
        return members * (self._counts(members)[1] == 1) * self._g.of_sets(members)

    def best_payoffs(self, like: Tensor) -> Tensor:
        checks.same_classes(like.shape[1], len(self._best), "the taxonomy")
        return self._best.to(like)

    def solve(self, probs: Tensor) -> Tensor:
        masses = self._tree.masses(to_float64(probs))
        choice = last_argmax((masses * self._discounts.to(masses)[:, None])[self._by_size].T)
        starts, sizes = (x[self._by_size].to(choice)[choice] for x in (self._tree.starts, self._tree.sizes))
        return self._tree.members(starts, sizes)


class TreeDiscounted(_OnTree):
    """R = 1(i∈I)·a^(m−1)·b^(n(I)−1), where n(I) is the fewest nodes whose union is the set, and 0⁰ = 1.

    A Bayes set has at most 1/(1−ab) nodes and 1 + ln(max p)/ln a classes. For each row, the search takes N
    times their product in steps.

    Args:
        taxonomy: the tree of the classes, of any depth.
        a: the factor, from 0 to 1, by which each further class discounts the reward.
        b: the factor, from 0 to 1, by which each further node discounts it.

    Examples:
        >>> tree = ts.Taxonomy.from_paths(["bird/owl", "bird/crow", "fish/cod", "fish/eel"])
        >>> ts.rewards.TreeDiscounted(tree, a=0.7, b=0.5)([[0.4, 0.0, 0.3, 0.3]])
        tensor([[False, False,  True,  True]])
    """

    _settings = ("taxonomy", "a", "b")

    def __init__(self, taxonomy: Taxonomy, a: float, b: float) -> None:
        super().__init__(taxonomy)
        self.a = checks.number("a", a, 0, 1, "[]")
        self.b = checks.number("b", b, 0, 1, "[]")
        size = self._max_size(1 / len(taxonomy))
        # With a = 1 nothing beats the root.
        nodes = 1 if self.a == 1 else min(size, math.floor(1 / (1 - self.a * self.b)))
        _check_practical(
            len(taxonomy), size, nodes, "lower a or b, or use Node for b = 0 and Multiplicative for b = 1"
        )
        counts = torch.arange(1, size + 1, dtype=torch.float64, device="cpu")
        self._discounts = self._discount(counts[:, None], counts[:nodes])

    def payoffs(self, members: Tensor) -> Tensor:
        size, nodes = (x.clamp(min=1) for x in self._counts(to_float64(members)))
        return members * self._discount(size, nodes).to(members)

    def solve(self, probs: Tensor) -> Tensor:
        fraction = float((probs.amax(1) / probs.sum(1)).min()) if len(probs) else 1
        return _best_union_in_chunks(self._tree, probs, self._discounts[: self._max_size(fraction)])

    def _discount(self, size: Tensor, nodes: Tensor) -> Tensor:
        return self.a ** (size - 1) * self.b ** (nodes - 1)

    def _max_size(self, fraction: float) -> int:
        """A size beyond which every set is worse than the top class, if that has `fraction` of the mass."""
        if self.a in (0, 1):
            return len(self.taxonomy) if self.a else 1
        # One more than the bound, so that its rounding cannot tie a set to the other rows.
        return min(len(self.taxonomy), 2 + math.floor(math.log(fraction) / math.log(self.a)))


class TreeConstrained(_OnTree):
    """The most probable set that is small and can be named by few nodes. A hit in such a set earns 1.

    The search takes O(N·max_size·max_nodes) steps for each row.

    Args:
        taxonomy: the tree of the classes, of any depth.
        max_size: the most classes in a set.
        max_nodes: the most nodes whose union is the set.

    Examples:
        >>> tree = ts.Taxonomy.from_paths(["bird/owl", "bird/crow", "fish/cod", "fish/eel"])
        >>> ts.rewards.TreeConstrained(tree, max_size=2, max_nodes=1)([[0.4, 0.0, 0.3, 0.3]])
        tensor([[False, False,  True,  True]])
    """

    _settings = ("taxonomy", "max_size", "max_nodes")

    def __init__(self, taxonomy: Taxonomy, max_size: int, max_nodes: int) -> None:
        super().__init__(taxonomy)
        self.max_size = checks.integer("max_size", max_size, 1)
        self.max_nodes = checks.integer("max_nodes", max_nodes, 1)
        size = min(self.max_size, len(taxonomy))
        # Where the root is allowed, nothing beats it.
        nodes = 1 if size == len(taxonomy) else min(self.max_nodes, size)
        _check_practical(len(taxonomy), size, nodes, "lower max_size or max_nodes")
        self._discounts = torch.ones(size, nodes, dtype=torch.float64, device="cpu")

    def _largest_regret(self, like: Tensor, own_sets: bool) -> None:
        return None

    def payoffs(self, members: Tensor) -> Tensor:
        size, nodes = self._counts(members)
        return members * ((size <= self.max_size) & (nodes <= self.max_nodes))

    def solve(self, probs: Tensor) -> Tensor:
        return _best_union_in_chunks(self._tree, probs, self._discounts)
