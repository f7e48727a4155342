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


def count_up_to(rising: Tensor, x: Tensor) -> Tensor:
    """For each entry of `x`, how many of the values `rising` [n] are at most that."""
    if not torch.onnx.is_in_onnx_export():
        return torch.searchsorted(rising, x.contiguous(), right=True)
    count = torch.zeros_like(x, dtype=torch.long)  # ONNX has no such search, so this is it, bit by bit.
    for bit in reversed(range(len(rising).bit_length())):
        more = (count + 2**bit).clamp(max=len(rising))
        count = torch.where(rising[more - 1] <= x, more, count)
    return count


def prefixes(order: Tensor, sizes: Tensor) -> Tensor:
    """The sets [B, N] of the first `sizes` [B] classes in each row's `order` [B, N]."""
    taken = torch.arange(order.shape[1], device=order.device) < sizes[:, None]
    return torch.zeros_like(taken).scatter(1, order, taken)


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
    mask, split = reaching(x, ranked, sizes_of(ranked))
    if split.any():
        mask[split] = plain(x[split])
    return mask


def reaching(x: Tensor, ranked: Tensor, sizes: Tensor) -> tuple[Tensor, Tensor]:
    """The entries of `x` [B, N] that reach place `sizes` [B] of its falling values, and the rows [B] where
    that is more than `sizes`, by a tie. `ranked` may be a prefix that is longer than every size."""
    sizes, width = sizes[:, None], ranked.shape[1]
    last = ranked.gather(1, (sizes - 1).clamp(min=0)).masked_fill(sizes == 0, torch.inf)
    split = (sizes < width) & (ranked.gather(1, sizes.clamp(max=width - 1)) == last)
    return x >= last, split[:, 0]
