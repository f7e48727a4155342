"""When the checks of values run: at once, together at the end of a batch, or not at all."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from torchsets._core.devices import small_array, tracing


class Checker:
    """Looks for bad rows at once. On an accelerator, each look waits for the device."""

    def bad_row(self, flags: Callable[[], Tensor]) -> int | None:
        """The first row with a true entry in `flags()` [B, …]. None if there is none, or while tracing."""
        return None if tracing() else self._first(flags())

    def nan_row(self, x: Tensor) -> int | None:
        """The first row of `x` [B] that is NaN."""
        if (array := small_array(x)) is not None and not math.isnan(array.item(array.argmax())):
            return None
        return self.bad_row(x.isnan)

    def _first(self, bad: Tensor) -> int | None:
        return int(bad.nonzero()[0, 0]) if bad.any() else None


class Deferred(Checker):
    """Finds nothing on an accelerator until `found_any`, which waits once for all the looks."""

    def __init__(self) -> None:
        self._pending: list[Tensor] = []

    def _first(self, bad: Tensor) -> int | None:
        if bad.is_cpu:
            return super()._first(bad)
        self._pending.append(bad.any())
        return None

    def found_any(self) -> bool:
        flags = self._pending
        return bool(flags and torch.stack([flag.to(flags[0].device) for flag in flags]).any())


class _Never(Checker):
    def bad_row(self, flags: Callable[[], Tensor]) -> None:
        return None


AT_ONCE, NEVER = Checker(), _Never()
