"""Arithmetic whose every bit is the same for any batch size and device.

`torch.sum`, `cumsum` and `scatter_add` choose their order of addition by shape and device. A last bit's
difference between calibration and prediction can drop a whole group of tied classes from the sets, so the
sums here are made of elementwise additions in a fixed order.
"""

import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional as F

from torchsets._core.devices import FEW_ENTRIES, has_float64, on_host, small_array, tracing

_Operation = Callable[[Tensor, Tensor], Tensor]
_FEW_TO_COMPARE = 2**12


def row_sum(x: Tensor) -> Tensor:
    """Sum `x` [B, N] to [B], by folding each row in half."""
    return _fold(x, torch.add) if (array := small_array(x)) is None else _small_row_sum(array, 1)


def sum_outside(probs: Tensor, mask: Tensor) -> Tensor:
    """The `row_sum` [B] of `probs` [B, N] over the classes that are not in `mask`."""
    if (array := small_array(probs)) is not None:
        return _small_row_sum(array, ~mask.numpy().T)
    return _sum_of_scratch(as_floats(~mask, probs).mul_(probs))


def row_product(x: Tensor) -> Tensor:
    return _fold(x, torch.mul)


def running_sum(x: Tensor) -> Tensor:
    """Cumulative sums along the rows of `x` [B, N]. Adding a zero never changes the sum so far."""
    if (array := small_array(x)) is not None:
        return torch.from_numpy(array_running_sum(array))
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


def _sum_of_scratch(x: Tensor) -> Tensor:
    """The `row_sum` of a tensor that may be overwritten, which saves copies."""
    if not on_host(x) or x.requires_grad or x.numel() <= FEW_ENTRIES:
        return row_sum(x)
    for left, right in _halves(x.T):
        left += right
    return x[:, 0].clone()


def _halves(columns: Any) -> Iterator[tuple[Any, Any]]:
    """For each fold of `columns` [N, B] in turn, the part that is added to, and the part that is added."""
    width = len(columns)
    while width > 1:
        half = (width + 1) // 2
        yield columns[: width - half], columns[half:width]
        width = half


def _small_row_sum(x: NDArray[Any], factors: Any) -> Tensor:
    """The additions of `_fold`, on `x` [B, N] times `factors` [N, B]."""
    columns, halves = _fold_workspace(x.shape, x.dtype, threading.get_ident())
    with np.errstate(all="ignore"):
        np.multiply(x.T, factors, columns)
        for left, right in halves:
            np.add(left, right, left)
    return torch.from_numpy(columns[0].copy())


@functools.lru_cache(64)
def _fold_workspace(shape: tuple[int, int], dtype: Any, thread: int) -> tuple[NDArray[Any], list[Any]]:
    """One thread's array [N, B] for `_small_row_sum`, and its views, which are slow to make."""
    columns = np.empty(shape[::-1], dtype)
    return columns, [(left.ravel(), right.ravel()) for left, right in _halves(columns)]


def array_running_sum(x: NDArray[Any]) -> NDArray[Any]:
    """`running_sum` of a NumPy array. A small one is added in NumPy, whose calls cost less than torch's."""
    if not 0 < x.size <= FEW_ENTRIES:
        return _scan(torch.from_numpy(x), Tensor.add_).numpy()
    totals, levels = _scan_workspace(x.shape, x.dtype, threading.get_ident())
    totals[:] = x
    with np.errstate(all="ignore"):
        for right, total_of_left in levels:
            np.add(right, total_of_left, right, order="C")
    return totals.copy()


@functools.lru_cache(64)
def _scan_workspace(shape: tuple[int, int], dtype: Any, thread: int) -> tuple[NDArray[Any], list[Any]]:
    """One thread's array for `array_running_sum`, and its views, which are slow to make."""
    depth = (shape[1] - 1).bit_length()
    padded, levels = np.zeros((shape[0], 2**depth), dtype), []  # The padding never reaches a sum before it.
    for level in range(depth):
        halves = padded.reshape(-1, 2, 2**level)
        right, total_of_left = halves[:, 1], halves[:, 0, -1:]
        # NumPy is slow on many short runs, so short halves are added along the other axis.
        levels.append((right.T, total_of_left.T) if level < 4 else (right, total_of_left))
    return padded[:, : shape[1]], levels


def _scan(x: Tensor, in_place: _Operation) -> Tensor:
    width = x.shape[1]
    levels = (width - 1).bit_length()
    totals = F.pad(x, (0, 2**levels - width))
    for level in range(levels):
        halves = totals.unflatten(1, (2 ** (levels - level - 1), 2, 2**level))
        # A CPU is slow on many short runs, so those go one column at a time.
        short = level in (1, 2) and x.is_cpu and x.numel() > FEW_ENTRIES
        for target in halves[:, :, 1].split(1, 2) if short else [halves[:, :, 1]]:
            in_place(target, halves[:, :, 0, -1:])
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
    if on_host(probs) and not (total := _sum_of_scratch(probs * values)).isnan().any():
        return total
    return row_sum(probs * values.masked_fill((probs == 0) & values.isinf(), 0))


def entropy_terms(probs: Tensor) -> Tensor:
    """−p·log p, and 0 at p = 0. Some releases of torch cannot take `special.entr` to ONNX."""
    return -torch.xlogy(probs, probs)


def as_floats(mask: Tensor, reference: Tensor) -> Tensor:
    """`mask` as 0 and 1 in the dtype of `reference`. A CPU converts bytes faster than booleans."""
    return (mask.view(torch.uint8) if on_host(mask) else mask).to(reference)


def reaches(x: Tensor, threshold: Tensor) -> Tensor:
    """`x >= threshold`. On a CPU, NumPy compares several times faster, which pays from a few rows on."""
    if on_host(x) and x.numel() > _FEW_TO_COMPARE and x.dtype == threshold.dtype:
        limit = threshold.numpy(force=True) if threshold.ndim else threshold.item()
        return torch.from_numpy(x.numpy(force=True) >= limit)
    return x >= threshold


def top_class(probs: Tensor) -> Tensor:
    """The mask [B, N] of each row's most probable class, the lowest index among ties."""
    if on_host(probs) and probs.dtype != torch.bfloat16:
        mask = np.zeros(probs.shape, bool)
        mask[np.arange(len(mask)), probs.numpy(force=True).argmax(1)] = True
        return torch.from_numpy(mask)
    return torch.arange(probs.shape[1], device=probs.device) == probs.argmax(1, keepdim=True)


def at_labels(values: Tensor, labels: Tensor) -> Tensor:
    """Each row's entry of `values` [B, N] at its class in `labels` [B], as [B]."""
    return values.gather(1, labels[:, None])[:, 0]


def group_sums(values: Tensor, groups: Tensor, count: int) -> Tensor:
    """The sum of `values` [n] in each of `count` groups. CUDA has no deterministic weighted `bincount`."""
    if values.is_cpu:
        return groups.bincount(values, count)
    return values.new_zeros(count).index_add_(0, groups, values)


def to_float64(x: Tensor) -> Tensor:
    """`x` in float64, or in float32 on Apple's MPS, which has nothing wider."""
    return x.double() if has_float64(x.device) else x.float()
