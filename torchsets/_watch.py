"""When the checks of values run: at once, together at the end of a batch, or not at all."""

from collections.abc import Callable
from contextvars import ContextVar
from typing import TypeVar

import torch
from torch import Tensor

from torchsets._devices import tracing

_T = TypeVar("_T")
_PENDING: ContextVar[list[Tensor] | None] = ContextVar("pending", default=None)
_SKIPPING = ContextVar("skipping", default=False)


def bad_row(flags: Callable[[], Tensor]) -> int | None:
    """The first row with a true entry in `flags()` [B, …]. None if there is none, or nobody is looking."""
    if tracing() or _SKIPPING.get():
        return None
    bad, pending = flags(), _PENDING.get()
    if pending is not None and not bad.is_cpu:
        pending.append(bad.any())
        return None
    return int(bad.nonzero()[0, 0]) if bad.any() else None


def unchecked(call: Callable[[], _T]) -> _T:
    """`call()` with no checks of values."""
    return call() if tracing() else _with(_SKIPPING, True, call)


def checked_together(call: Callable[[], _T]) -> _T:
    """`call()` with one wait for all its checks on an accelerator. If any fails, it runs again to say why."""
    if tracing():
        return call()
    pending: list[Tensor] = []
    result = _with(_PENDING, pending, call)
    if pending and torch.stack([flag.to(pending[0].device) for flag in pending]).any():
        return call()
    return result


def _with(variable: ContextVar, value: object, call: Callable[[], _T]) -> _T:  # type: ignore[type-arg]
    token = variable.set(value)
    try:
        return call()
    finally:
        variable.reset(token)
