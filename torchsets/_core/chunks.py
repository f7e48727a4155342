"""Bound the working memory of a computation that treats each row alone."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchsets._core import checks
from torchsets._core.devices import tracing
from torchsets._core.errors import rows_from

_BUDGET = 2**27
CACHE_ENTRIES = 2**20
_DEVICE_ENTRIES = 2**23


def by_rows(fn: Callable[..., Tensor], bytes_per_row: int, /, *tensors: Tensor, **per_row: Any) -> Tensor:
    """`fn(*tensors, **per_row)`, all [B, …], computed on as many rows at a time as need 128 MiB."""
    return _in_steps(fn, _BUDGET // bytes_per_row, tensors, per_row)


def by_class_rows(fn: Callable[..., Tensor], /, *tensors: Tensor, **per_row: Any) -> Tensor:
    """`by_rows` for an `fn` that holds a few copies of its first argument [B, N]."""
    return _in_steps(fn, chunk_rows(tensors[0], loops=True), tensors, per_row)


def in_cache(fn: Callable[..., Tensor], /, *tensors: Tensor, **per_row: Any) -> Tensor:
    """`by_class_rows` for an `fn` of few steps, whose time goes to memory and not to Python.

    On a CPU, a chunk stays in the cache, and the next reuses its memory without page faults.
    """
    return _in_steps(fn, chunk_rows(tensors[0]), tensors, per_row)


def chunk_rows(x: Tensor, loops: bool = False) -> int:
    """How many rows of `x` [B, N] to take at a time: more if the work `loops` in Python."""
    entries = _BUDGET // 64 if loops else CACHE_ENTRIES if x.is_cpu else _DEVICE_ENTRIES
    return max(1, entries // max(x.shape[1], 1))


def check_rows(check: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """`x`, once `check` has let its rows pass. A check may copy what it gets, as from float16."""
    if tracing() or x.numel() <= CACHE_ENTRIES or x.ndim != 2 or x.shape[1] < 2:
        check(x)
    else:
        by_class_rows(lambda rows: check(rows)[:, :0], x)
    return x


def _in_steps(
    fn: Callable[..., Tensor], step: int, tensors: tuple[Tensor, ...], per_row: dict[str, Any]
) -> Tensor:
    rows, step = tensors[0].shape[0], max(1, step)
    if tracing() or rows <= step:
        return fn(*tensors, **per_row)
    values = {name: checks.per_row(name, x, tensors[0]) for name, x in per_row.items() if x is not None}
    for start in range(0, rows, step):
        chunk = slice(start, start + step)
        with rows_from(start):
            part = fn(*(x[chunk] for x in tensors), **{name: x[chunk] for name, x in values.items()})
        if start == 0:
            result = room_for(rows, part)
        result[chunk] = part
    return result


def room_for(rows: int, part: Tensor) -> Tensor:
    """An empty tensor for `rows` rows such as those of `part`."""
    if part.is_cpu and part.dtype != torch.bfloat16:
        # NumPy asks for huge pages. Filling small ones takes several times as long as a softmax.
        return torch.from_numpy(np.empty((rows, *part.shape[1:]), part.detach().numpy().dtype))
    return part.new_empty(rows, *part.shape[1:])
