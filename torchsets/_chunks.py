"""Bound the working memory of a computation that treats each row alone."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from torchsets import _checks

_BUDGET = 2**27


def by_rows(fn: Callable[..., Tensor], bytes_per_row: int, /, *tensors: Tensor, **per_row: Any) -> Tensor:
    """`fn(*tensors, **per_row)`, all [B, …], computed on as many rows at a time as need 128 MiB."""
    rows, step = len(tensors[0]), max(1, _BUDGET // bytes_per_row)
    if rows <= step:
        return fn(*tensors, **per_row)
    values = {name: _checks.per_row(name, x, tensors[0]) for name, x in per_row.items() if x is not None}
    for start in range(0, rows, step):
        chunk = slice(start, start + step)
        with _checks.rows_from(start):
            part = fn(*(x[chunk] for x in tensors), **{name: x[chunk] for name, x in values.items()})
        if start == 0:
            result = part.new_empty(rows, *part.shape[1:])
        result[chunk] = part
    return result


def by_class_rows(fn: Callable[..., Tensor], /, *tensors: Tensor, **per_row: Any) -> Tensor:
    """`by_rows` for an `fn` that holds a few copies of its first argument [B, N]."""
    return by_rows(fn, 64 * max(tensors[0].shape[1], 1), *tensors, **per_row)
