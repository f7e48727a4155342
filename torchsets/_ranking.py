"""Sorting and searching, and sets that are a row's first few classes, the lower index first among ties."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from torchsets._devices import on_host


def falling(x: Tensor) -> tuple[Tensor, Tensor]:
    """The values and the classes of each row of `x` [B, N], in that order."""
    if torch.onnx.is_in_onnx_export():
        return x.topk(x.shape[1])  # ONNX has no stable sort, but its TopK is one.
    return x.sort(dim=1, descending=True, stable=True)


def falling_values(x: Tensor) -> Tensor:
    """The values alone, which NumPy sorts many times faster on a CPU."""
    return torch.from_numpy(np.sort(x.detach().numpy())).flip(1) if on_host(x) else falling(x)[0]


def top_few(x: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """The first `count` columns of `falling`, on a CPU, where NumPy's argmax outruns any partial sort."""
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


def leading(
    x: Tensor, sizes_of: Callable[[Tensor], Tensor], plain: Callable[[Tensor], Tensor] | None = None
) -> Tensor:
    """The sets [B, N] of the largest entries of `x`, as many [B] as `sizes_of` its falling values says.

    On a CPU, a set is all that reaches its last value, so no classes need sorting. Rows whose size splits a
    tie go the `plain` way, from `x` to sets, as all do elsewhere. Given one, `sizes_of` may ignore ties.
    """

    def by_order(x: Tensor) -> Tensor:
        ranked, order = falling(x)
        return prefixes(order, sizes_of(ranked))

    plain = plain or by_order
    if not on_host(x):
        return plain(x)
    ranked = falling_values(x)
    sizes = sizes_of(ranked)[:, None]
    last = ranked.gather(1, (sizes - 1).clamp(min=0)).masked_fill(sizes == 0, torch.inf)
    split = ((sizes < x.shape[1]) & (ranked.gather(1, sizes.clamp(max=x.shape[1] - 1)) == last))[:, 0]
    mask = x >= last
    if split.any():
        mask[split] = plain(x[split])
    return mask
