"""Bound the working memory of a computation that treats each row alone."""

from collections.abc import Callable

from torch import Tensor

_BUDGET = 2**27


def by_rows(fn: Callable[..., Tensor], bytes_per_row: int, *tensors: Tensor) -> Tensor:
    """`fn(*tensors)`, all [B, …], computed on as many rows at a time as need 128 MiB."""
    rows, step = len(tensors[0]), max(1, _BUDGET // bytes_per_row)
    if rows <= step:
        return fn(*tensors)
    for start in range(0, rows, step):
        part = fn(*(x[start : start + step] for x in tensors))
        if start == 0:
            result = part.new_empty(rows, *part.shape[1:])
        result[start : start + step] = part
    return result


def by_class_rows(fn: Callable[..., Tensor], *tensors: Tensor, **per_row: object) -> Tensor:
    """`by_rows` for an `fn` that holds a few copies of its first argument [B, N].

    With values per row the batch stays whole, so that a refusal of one names the right row.
    """
    return fn(*tensors, **per_row) if per_row else by_rows(fn, 64 * max(tensors[0].shape[1], 1), *tensors)
