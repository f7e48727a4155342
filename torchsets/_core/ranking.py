"""Sorting and searching, and sets that are a row's first few classes, the lower index first among ties."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from torchsets._core.devices import on_host


def sort_descending(x: Tensor) -> tuple[Tensor, Tensor]:
    """The values and the classes of each row of `x` [B, N], which is never negative, from the largest."""
    if torch.onnx.is_in_onnx_export():
        return x.topk(x.shape[1])  # ONNX has no stable sort, but its TopK is one.
    if on_host(x) and x.dtype == torch.float32:
        # Such a float orders as its bits do. The class goes in the low half of the key.
        keys = (
            (~x.detach().abs().view(torch.int32))
            .long()
            .mul_(2**32)
            .add_(torch.arange(x.shape[1], device="cpu"))
        )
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
    """The sets [B, N] of the first `sizes` [B] classes in each row's `order`, of all or of some `classes`."""
    taken = torch.arange(order.shape[1], device=order.device) < sizes[:, None]
    return taken.new_zeros(order.shape[0], classes or order.shape[1]).scatter_(1, order, taken)


def largest_entries(
    x: Tensor, sizes_of: Callable[[Tensor], Tensor], plain: Callable[[Tensor | slice], Tensor] | None = None
) -> Tensor:
    """The sets [B, N] of the largest entries of `x`, as many [B] as `sizes_of` its sorted values says.

    On a CPU, a set is all that reaches its last value, so no classes need sorting. Rows whose size splits a
    tie go the `plain` way, from a choice of rows to their sets, as all do elsewhere. Given one, `sizes_of`
    may ignore ties, and may send a row that way with the size -1.
    """

    def by_order(rows: Tensor | slice) -> Tensor:
        ranked, order = sort_descending(x[rows])
        return prefixes(order, sizes_of(ranked))

    plain = plain or by_order
    if not on_host(x):
        return plain(slice(None))
    ranked = sorted_values(x)
    sizes = sizes_of(ranked)[:, None]
    last = ranked.gather(1, (sizes - 1).clamp(min=0)).masked_fill(sizes == 0, torch.inf)
    after = ranked.gather(1, sizes.clamp(0, x.shape[1] - 1))
    split = ((sizes < 0) | ((sizes < x.shape[1]) & (after == last)))[:, 0]
    mask = x >= last
    if split.any():
        mask[split] = plain(split)
    return mask
