"""Where a computation runs, and tables that are copied there only once."""

from collections.abc import Callable, Hashable
from typing import TypeVar

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

_T = TypeVar("_T")
_MEMORY = WeakIdKeyDictionary()


def tracing() -> bool:
    """Whether a compiler or exporter is recording the operations, so that no branch may read a value."""
    return torch.compiler.is_compiling() or torch.jit.is_tracing()  # type: ignore[attr-defined]


def on_host(x: Tensor) -> bool:
    """Whether the values of `x` can be read without waiting for a device, as a shortcut needs."""
    return x.is_cpu and not tracing()


def outside_graphs(fn: Callable[..., _T], what: str) -> Callable[..., _T]:
    """`fn`, which `torch.compile` leaves to Python, and which no exporter can take."""
    if torch.compiler.is_exporting() or torch.jit.is_tracing():  # type: ignore[attr-defined]
        raise TypeError(
            f"{what} cannot be exported; export the model alone, and apply the classifier to its outputs"
        )
    return torch.compiler.disable(fn) if tracing() else fn


def uniform(x: Tensor, generator: torch.Generator) -> Tensor:
    """One draw from [0, 1) for each row of `x`, as [B] in its dtype and on its device."""

    def draw() -> Tensor:
        draws = torch.rand(len(x), generator=generator, device=generator.device)
        return draws.to(x, non_blocking=x.is_cuda)

    return outside_graphs(draw, "a part with randomized=True")()


def remembered(x: Tensor, key: Hashable, compute: Callable[[], _T]) -> _T:
    """`compute()`, kept under `key` while `x` lives and is not changed. The result must not refer to `x`."""
    known, version = _MEMORY.setdefault(x, {}), 0 if x.is_inference() else x._version
    if key not in known or known[key][0] != version:
        with torch.inference_mode(False), torch.no_grad():
            known[key] = version, compute()
    return known[key][1]


def beside(table: Tensor, x: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """A part's own `table` on the device of `x`. Copying it in each call would wait for that device."""
    dtype = dtype or table.dtype
    if tracing() or (table.device, table.dtype) == (x.device, dtype):
        return table.to(x.device, dtype)
    return remembered(table, (x.device, dtype), lambda: table.to(x.device, dtype))


def like(table: Tensor, x: Tensor) -> Tensor:
    """`beside`, in the dtype of `x`."""
    return beside(table, x, x.dtype)
