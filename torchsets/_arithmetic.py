"""Arithmetic whose every bit is the same for any batch size and device.

`torch.sum`, `cumsum` and `scatter_add` choose their order of addition by shape and device. A last bit's
difference between calibration and prediction can drop a whole group of tied classes from the sets, so the
sums here are made of elementwise additions in a fixed order.
"""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional as F

from torchsets._devices import on_host, tracing

_Operation = Callable[[Tensor, Tensor], Tensor]


def row_sum(x: Tensor) -> Tensor:
    """Sum `x` [B, N] to [B], by folding each row in half."""
    return _fold(x, torch.add)


def row_product(x: Tensor) -> Tensor:
    return _fold(x, torch.mul)


def running_sum(x: Tensor) -> Tensor:
    """Cumulative sums along the rows of `x` [B, N]. Adding a zero never changes the sum so far."""
    return _traced_scan(x, torch.add) if tracing() else _scan(x, Tensor.add_)


def running_product(x: Tensor) -> Tensor:
    return _traced_scan(x, torch.mul) if tracing() else _scan(x, Tensor.mul_)


def running_min(x: Tensor) -> Tensor:
    # ONNX has no such operator.
    return _traced_scan(x, torch.minimum) if tracing() else x.cummin(1).values


def _fold(x: Tensor, combine: _Operation) -> Tensor:
    while (width := x.shape[1]) > 1:
        half = (width + 1) // 2
        folded = combine(x[:, : width - half], x[:, half:])
        x = torch.cat([folded, x[:, half - 1 : half]], 1) if width % 2 else folded
    return x[:, 0]


def _scan(x: Tensor, in_place: _Operation) -> Tensor:
    width = x.shape[1]
    levels = (width - 1).bit_length()
    totals = F.pad(x, (0, 2**levels - width))
    for level in range(levels):
        halves = totals.unflatten(1, (2 ** (levels - level - 1), 2, 2**level))
        in_place(halves[:, :, 1], halves[:, :, 0, -1:])
    return totals[:, :width]


def _traced_scan(x: Tensor, combine: _Operation) -> Tensor:
    """The operations of `_scan`, with no writing into views, which compilers turn into scatters."""
    place, step = torch.arange(x.shape[1], device=x.device), 1
    while step < x.shape[1]:
        before = x.index_select(1, (place // step * step - 1).clamp(min=0))
        x, step = torch.where(place // step % 2 == 1, combine(x, before), x), 2 * step
    return x


def weighted_sum(probs: Tensor, values: Tensor) -> Tensor:
    """Σ_i probs_i·values_i as [B], where a class of probability 0 adds 0 even to an infinite value."""
    if on_host(probs) and not (total := row_sum(probs * values)).isnan().any():
        return total
    return row_sum(probs * values.masked_fill((probs == 0) & values.isinf(), 0))


def members_of(mask: Tensor, like: Tensor) -> Tensor:
    """`mask` as 0 and 1 in the dtype of `like`. A CPU converts bytes several times faster than booleans."""
    return (mask.view(torch.uint8) if on_host(mask) else mask).to(like)


def top_class(probs: Tensor) -> Tensor:
    """The mask [B, N] of each row's most probable class, the lowest index among ties."""
    return torch.arange(probs.shape[1], device=probs.device) == probs.argmax(1, keepdim=True)


def at_labels(values: Tensor, labels: Tensor) -> Tensor:
    """Each row's entry of `values` [B, N] at its class in `labels` [B], as [B]."""
    return values.gather(1, labels[:, None])[:, 0]


def widest(x: Tensor) -> Tensor:
    """`x` in float64, or in float32 on Apple's MPS, which has nothing wider."""
    return x.float() if x.device.type == "mps" else x.double()
