"""Where a computation runs, and tables that are copied there only once."""

import os
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

_T = TypeVar("_T")
FEW_ENTRIES = 2**14
_NUMPY_FLOATS = (torch.float32, torch.float64)
_COPIES = WeakIdKeyDictionary()


def named_device(name: str) -> torch.device:
    """For "auto", the device that TORCHSETS_DEVICE names, or else the accelerator if there is one."""
    name = (os.environ.get("TORCHSETS_DEVICE") or name) if name == "auto" else name
    if name == "auto":
        return torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
    try:
        return torch.empty(0, device=name).device
    except (RuntimeError, AssertionError) as error:
        raise ValueError(f"device {name!r} is not available; use 'auto' or 'cpu'") from error


def has_float64(device: torch.device) -> bool:
    return device.type != "mps"


def to_device(x: Tensor, device: torch.device) -> Tensor:
    """`x` on `device`. Apple's MPS has no float64, and gets float32 in its place."""
    return (x.float() if x.dtype == torch.float64 and not has_float64(device) else x).to(device)


def unfitted(dtype: torch.dtype | None = None) -> Tensor:
    """An empty tensor that holds the place of one which a part has yet to learn."""
    return torch.empty(0, dtype=dtype, device="cpu")


def tracing() -> bool:
    """Whether a compiler or exporter is recording the operations, so that no branch may read a value."""
    return torch.compiler.is_compiling() or torch._C._is_tracing()


def on_host(x: Tensor) -> bool:
    """Whether the values of `x` can be read without waiting for a device, as a shortcut needs."""
    return x.is_cpu and not tracing()


def small_array(x: Tensor) -> NDArray[Any] | None:
    """A NumPy view of `x` if it has few floats on the host. Its calls then cost far less than torch's."""
    if x.is_cpu and not tracing() and x.dtype in _NUMPY_FLOATS and 0 < x.numel() <= FEW_ENTRIES:
        return None if x.requires_grad else x.numpy()
    return None


def outside_graphs(fn: Callable[..., _T], what: str) -> Callable[..., _T]:
    """`fn`, which `torch.compile` leaves to Python, and which no exporter can take."""
    if torch.compiler.is_exporting() or torch.jit.is_tracing():  # type: ignore[attr-defined]
        raise TypeError(
            f"{what} cannot be exported; export the model alone, and apply the classifier to its outputs"
        )
    return torch.compiler.disable(fn) if tracing() else fn


def on_device_of(table: Tensor, x: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """A part's own `table` on the device of `x`. The copy is kept, since each new one would be a wait."""
    dtype = dtype or table.dtype
    if table.dtype == dtype and ((table.is_cpu and x.is_cpu) or table.device == x.device):
        return table
    if tracing():
        return to_device(table.to(dtype), x.device)
    copies, version = _COPIES.setdefault(table, {}), version_of(table)
    if copies.get((x.device, dtype), (None,))[0] != version:
        with torch.inference_mode(False), torch.no_grad():
            copies[x.device, dtype] = version, to_device(table.to(dtype), x.device)
    return copies[x.device, dtype][1]


def cast_to(table: Tensor, x: Tensor) -> Tensor:
    """`on_device_of`, in the dtype of `x`."""
    return on_device_of(table, x, x.dtype)


def version_of(x: Tensor) -> int:
    """A number that rises when an operation changes `x` in place. Inference mode keeps no such count."""
    return 0 if x.is_inference() else x._version
