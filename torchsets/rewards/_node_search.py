"""The solver for rewards that see the size of a set and the number of nodes that describe it."""

import math
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional as F

from torchsets._core.arithmetic import to_float64
from torchsets._core.chunks import by_rows
from torchsets.rewards._sizes import last_argmax
from torchsets.taxonomy._tree import Tree

_MAX_STEPS = 100_000_000


def check_practical(classes: int, size: int, nodes: int, remedy: str) -> None:
    if classes * size * nodes > _MAX_STEPS:
        raise ValueError(
            f"searching sets of up to {size} of {classes} classes in up to {nodes} nodes takes "
            f"{classes * size * nodes:.2g} steps a row, above the limit of {_MAX_STEPS:.0e}; {remedy}"
        )


def best_union(tree: Tree, probs: Tensor, worth: Tensor) -> Tensor:
    """The union [B, N] of n disjoint nodes with s leaves in all that maximises its mass·worth[s−1, n−1].

    `worth` is [S, M], and must not rise with n, since some unions can be described by fewer nodes.
    It takes O(N·S·M) a row.
    """
    cells = (worth.shape[0] + 1) * (worth.shape[1] + 1)
    tables = len(tree.leaves).bit_length() + 4
    bytes_per_row = cells * (len(tree.sizes) + 8 * tables) + 48 * len(tree.sizes)
    return by_rows(partial(_best_union, tree, worth), bytes_per_row, probs)


def _best_union(tree: Tree, worth: Tensor, probs: Tensor) -> Tensor:
    probs = to_float64(probs)
    small = tree.sizes <= len(worth)
    starts, sizes = tree.starts[small], tree.sizes[small]
    best, taken = _fill(starts.tolist(), sizes.tolist(), tree.masses(probs)[small], *worth.shape)

    mass = best[1:, 1:]
    values = torch.where(mass >= 0, mass * worth.to(probs)[..., None], -math.inf)
    # Ties go to the larger set, and then to fewer nodes.
    choice = last_argmax(values.flip(1).flatten(0, 1).T)
    size, nodes = choice // worth.shape[1] + 1, worth.shape[1] - choice % worth.shape[1]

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
    """best[s, n], the largest mass [B] of n disjoint nodes with s leaves, and taken[u, s, n], whether node u
    improved on the nodes before it. A node extends the table as it stood before the node's first leaf."""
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
