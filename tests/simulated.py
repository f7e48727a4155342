"""A device that is not there: values stay on the CPU, but tensors claim to be on MPS and keep its rules.

Meta tensors cannot do this, since calibration reads values. The rules are the strictest of MPS and CUDA:
no float64, no operation across devices, no NumPy view, no generator of another device, and no weighted
`bincount`, which CUDA refuses when algorithms must be deterministic.
"""

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._device import _device_constructors
from torch.utils._pytree import tree_leaves

DEVICE, CPU = torch.device("mps", 0), torch.device("cpu")
_ATTRIBUTES = {"device": DEVICE, "is_cpu": False, "is_mps": True}
_ACROSS_DEVICES = {"copy_", "_has_compatible_shallow_copy_type", "view_as", "expand_as", "reshape_as"}


def is_there(x):
    return isinstance(x, Tensor) and getattr(x.untyped_storage(), "simulated", False)


def _put_there(result):
    for x in tree_leaves(result):
        if isinstance(x, Tensor):
            if x.dtype == torch.float64:
                raise TypeError("MPS has no float64")
            x.untyped_storage().simulated = True
    return result


class Simulated(TorchFunctionMode):
    """New tensors are made on the device too, as after `torch.set_default_device`."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        name, kwargs = func.__name__, dict(kwargs or {})
        if name == "__get__":
            attribute = getattr(func.__self__, "__name__", "")
            if not is_there(args[0]):
                return func(*args)
            return _ATTRIBUTES[attribute] if attribute in _ATTRIBUTES else _put_there(func(*args))
        if name in ("__set__", "_parse_to", "device", "backward", "grad"):
            result = func(*args, **kwargs)
            return _put_there(result) if name == "grad" and is_there(tree_leaves(args)[0]) else result
        if name == "__deepcopy__":
            return _put_there(func(*args)) if is_there(args[0]) else func(*args)
        if name in ("to", "cpu"):
            return self._moved(args[0], *(args[1:] if name == "to" else [CPU]), **kwargs)
        if name in ("__getitem__", "__setitem__"):
            return self._indexed(func, *args)
        tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, Tensor)]
        there, device = any(map(is_there, tensors)), kwargs.get("device")
        if device is None and func in _device_constructors():
            device = torch.utils._device.CURRENT_DEVICE or DEVICE  # `with torch.device(…)` comes first.
        if device is not None:
            there, kwargs["device"] = torch.device(device).type == DEVICE.type, CPU
        elif name in _ACROSS_DEVICES:
            return func(*args, **kwargs)
        elif there and any(x.ndim and not is_there(x) for x in tensors):
            raise RuntimeError(f"{name} got tensors on two devices")
        if there and name in ("numpy", "__array__") and not kwargs.get("force"):
            raise TypeError("a tensor on a device has no NumPy view")
        if there and kwargs.get("generator") is not None:
            raise RuntimeError(f"{name} got a generator of the CPU")
        if there and name == "bincount" and len(tensors) > 1:
            raise RuntimeError("a weighted bincount is not deterministic")
        result = func(*args, **kwargs)
        if device is not None and any(result is x for x in tensors):
            return self._moved(result, device)
        return _put_there(result) if there else result

    def _moved(self, x, *args, copy=False, **kwargs):
        if args and isinstance(args[0], Tensor):
            there, dtype = is_there(args[0]), args[0].dtype
        else:
            device, dtype, *_ = torch._C._nn._parse_to(*args, **kwargs)
            there = is_there(x) if device is None else device.type == DEVICE.type
        result = x.to(dtype or x.dtype, copy=copy or there != is_there(x))
        return _put_there(result) if there else result

    def _indexed(self, func, x, index, *value):
        if not is_there(x) and any(is_there(i) and i.ndim for i in tree_leaves(index)):
            raise RuntimeError("a tensor on the CPU got indices on the device")
        by_tensors = any(isinstance(i, Tensor) and i.ndim for i in tree_leaves(index))
        if by_tensors and any(isinstance(v, Tensor) and v.ndim and is_there(v) != is_there(x) for v in value):
            raise RuntimeError("index_put got tensors on two devices")
        result = func(x, index, *value)
        return _put_there(result) if is_there(x) else result
