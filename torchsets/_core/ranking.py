"""Sorting, searching, and where to cut rows that are in order of uncertainty.

Rows with equal uncertainty form a tie group, and there are G of those. A cut is a group g and a fraction τ:
it accepts the groups before g, and τ of g itself. With g = G it accepts all rows.
"""

import math
from collections.abc import Callable
from fractions import Fraction
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchsets._core import checks
from torchsets._core.arithmetic import to_float64
from torchsets._core.devices import on_host


def sort_descending(x: Tensor) -> tuple[Tensor, Tensor]:
    """The values and the classes of each row of `x` [B, N], which is never negative, from the largest."""
    if torch.onnx.is_in_onnx_export():
        return x.topk(x.shape[1])  # ONNX has no stable sort, but its TopK is one.
    if on_host(x) and x.dtype == torch.float32:
        # A float that is not negative sorts as its bits do. The low half of each key holds the class.
        bits = ~x.detach().abs().view(torch.int32)
        keys = bits.long().mul_(2**32).add_(torch.arange(x.shape[1], device="cpu"))
        keys.numpy().sort()
        order = keys.bitwise_and_(2**32 - 1)
        return x.gather(1, order), order
    return x.sort(dim=1, descending=True, stable=True)


def sorted_values(x: Tensor) -> Tensor:
    """The values alone, which NumPy sorts many times faster on a CPU."""
    return torch.from_numpy(np.sort(x.detach().numpy())).flip(1) if on_host(x) else sort_descending(x)[0]


def top_few(x: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """The first `count` columns of `sort_descending`, on a CPU, where argmax outruns a partial sort."""
    rest, rows = x.detach().clone(memory_format=torch.contiguous_format).numpy(), np.arange(len(x))
    order = np.empty((len(x), count), np.int64)
    for place in range(count):
        order[:, place] = best = rest.argmax(1)
        rest[rows, best] = -np.inf
    return x.gather(1, torch.from_numpy(order)), torch.from_numpy(order)


def count_up_to(rising: Tensor, x: Tensor) -> Tensor:
    """For each entry of `x`, how many of the values `rising` [n] are at most that."""
    if not torch.onnx.is_in_onnx_export():
        return torch.searchsorted(rising, x.contiguous(), right=True)
    count = torch.zeros_like(x, dtype=torch.long)  # ONNX has no such search, so this is it, bit by bit.
    for bit in reversed(range(len(rising).bit_length())):
        more = (count + 2**bit).clamp(max=len(rising))
        count = torch.where(rising[more - 1] <= x, more, count)
    return count


def prefixes(order: Tensor, sizes: Tensor, classes: int | None = None) -> Tensor:
    """The sets [B, N] of the first `sizes` [B] classes in each row's `order`.

    `classes` is N, and is needed if `order` lists only the first few.
    """
    taken = torch.arange(order.shape[1], device=order.device) < sizes[:, None]
    return taken.new_zeros(order.shape[0], classes or order.shape[1]).scatter_(1, order, taken)


def largest_entries(x: Tensor, sizes_of: Callable[[Tensor], Tensor]) -> Tensor:
    """The sets [B, N] of the largest entries in each row of `x`.

    `sizes_of` gets the values of each row from the largest, [B, N], and returns the size of each set, [B].
    On a CPU, a set is every entry that reaches the set's smallest value, so only the values need sorting.
    The classes are sorted only for the rows where a set takes some, but not all, of a group of tied entries.
    """

    def by_order(rows: Tensor) -> Tensor:
        ranked, order = sort_descending(rows)
        return prefixes(order, sizes_of(ranked))

    if not on_host(x):
        return by_order(x)
    ranked = sorted_values(x)
    values, sizes, rows = ranked.numpy(), sizes_of(ranked).numpy(), np.arange(x.shape[0])
    smallest = np.where(sizes > 0, values[rows, sizes - 1], np.inf)
    mask = torch.from_numpy(x.numpy(force=True) >= smallest[:, None])
    splits_tie = (sizes < x.shape[1]) & (values[rows, sizes % x.shape[1]] == smallest)
    if splits_tie.any():
        mask[splits_tie] = by_order(x[splits_tie])
    return mask


def tie_groups(uncertainty: Any, losses: Any) -> tuple[Tensor, Tensor, Tensor]:
    """The G distinct uncertainties, rising, and the count and total loss of the rows up to each: all [G]."""
    uncertainty = checks.uncertainty(uncertainty).detach()
    losses = checks.non_negative("losses", losses, uncertainty).detach()
    checks.some_rows("uncertainty", len(uncertainty))
    ranked, order = uncertainty.sort(stable=True)
    values, counts = ranked.unique_consecutive(return_counts=True)
    rows = counts.cumsum(0)
    return values, rows, to_float64(losses)[order].cumsum(0)[rows - 1]


def within_groups(running: Tensor) -> Tensor:
    """Each group's own count or total, from the running ones [G]."""
    return running.diff(prepend=running.new_zeros(1))


def up_to(running: Tensor, group: int, tau: float) -> float:
    """The expected count or total that a cut accepts, from the running ones [G]."""
    before = float(running[group - 1]) if group else 0.0
    return before + tau * (float(running[group]) - before) if tau else before


def cut_for_rate(rows: Tensor, rate: float) -> tuple[int, float]:
    """The cut that accepts the fraction `rate`, in exact arithmetic."""
    if rate == 1:
        return len(rows), 0.0
    wanted = Fraction(str(rate)) * int(rows[-1])
    group = checks.first(rows >= math.ceil(wanted))
    below = int(rows[group - 1]) if group else 0
    return group, float((wanted - below) / (int(rows[group]) - below))


def cut_for_risk(rows: Tensor, totals: Tensor, risk: float) -> tuple[int, float]:
    """The cut that accepts the most with a mean loss of at most `risk`.

    The running risk is not monotone, so the cut comes after the last group that meets `risk`. τ is as much
    of the next group as keeps the mean loss within `risk`.
    """
    met = (totals / rows <= risk).nonzero()
    group = int(met[-1]) + 1 if len(met) else 0
    if group in (0, len(rows)):
        return group, 0.0
    left, over = (Fraction(str(risk)) * int(rows[i]) - Fraction(float(totals[i])) for i in (group - 1, group))
    return group, max(float(left / (left - over)), 0.0)


def cut_for_cost(rows: Tensor, totals: Tensor, cost: float) -> tuple[int, float]:
    """The cut of the least total, where a rejected row costs `cost`. Among equals, it accepts the most."""
    excess = totals - cost * rows.to(totals)
    least = excess.min()
    return int((excess == least).nonzero()[-1]) + 1 if least <= 0 else 0, 0.0
