"""Digests of what a module has learned, and a cheap way to tell that they need computing again."""

import hashlib
import inspect
import operator
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from torchsets._core.devices import tracing
from torchsets._parts.fitted import Calibrated, Fitted
from torchsets._parts.part import digest, is_built_in

_WHOLE, _SAMPLED = 1024, 61
_VALUES, _VERSION = operator.methodcaller("values"), operator.attrgetter("_version")
_TABLES = operator.attrgetter("_parameters", "_buffers", "_modules")


def threshold_digest(part: nn.Module | None) -> str | None:
    """Of a part's threshold: as its facts hold it, or else of its attribute `threshold`."""
    if isinstance(part, Calibrated) and ((facts := part._facts) is None or facts.digest):
        return facts and facts.digest
    return None if part is None or tracing() or not hasattr(part, "threshold") else digest(part.threshold)


def weights_digest(model: nn.Module | None) -> str | None:
    """Of the values in the model's state, whatever their names, device and floating-point type."""
    return None if model is None else _digest_of_all(_state_tensors(model, is_model=True))


class Watch:
    """Keeps the digest of a module's tensors, and computes it again only when they may have changed.

    Of a part, unlike a model, it also watches the facts, and the settings of the user's own classes: their
    attributes that are named after an argument of the constructor, and `threshold`.
    """

    def __init__(self, module: nn.Module, is_model: bool = False) -> None:
        self._module, self._is_model = module, is_model
        self._snapshot: _Snapshot | None = None

    def snapshot(self) -> "_Snapshot":
        """The same object for as long as nothing has changed."""
        snapshot = self._snapshot
        if snapshot is None or not snapshot.is_current():
            snapshot = self._snapshot = _Snapshot(self._module, self._is_model)
        return snapshot

    def forget(self) -> None:
        self._snapshot = None

    def weights(self) -> str | None:
        """A digest of the tensors. None if it cannot be known, which is only so during an export."""
        if not tracing():
            snapshot = self.snapshot()
            if snapshot.digest is None:
                snapshot.state = _state_tensors(self._module, self._is_model)
                snapshot.digest = _digest_of_all(snapshot.state)
            return snapshot.digest
        # An exporter has swapped the tensors for stand-ins, and records every operation of this thread.
        if (last := self._snapshot) is None or last.digest is None or not last.has_same_attributes():
            return None
        with ThreadPoolExecutor(1) as unrecorded:
            return unrecorded.submit(_digest_of_all, last.state).result()

    def settings(self) -> str | None:
        """A digest of the numbers and strings that the user's own classes are set to, if any."""
        values = [getattr(*attribute) for attribute in _own_settings(self._module)]
        plain = [value for value in values if isinstance(value, int | float | str)]
        return digest(plain) if plain and not self._is_model else None


class _Snapshot:
    """Which objects a module holds, each tensor's version and address and, on a CPU, some of its values.

    The values show the edits that torch does not count, such as those through `.data`: any edit of a small
    tensor, and of a large one those that reach the sampled entries.
    """

    def __init__(self, module: nn.Module, is_model: bool) -> None:
        self.digest: str | None = None
        self.state: list[Tensor] = []
        self._tables = [table for part in module.modules() for table in _TABLES(part)]
        self._members = list(chain.from_iterable(map(_VALUES, self._tables)))
        watched: list[tuple[nn.Module, str]] = [
            (part, "_facts") for part in module.modules() if isinstance(part, Fitted)
        ]
        watched = [] if is_model else watched + _own_settings(module)
        self._owners, self._names = [owner for owner, _ in watched], [name for _, name in watched]
        self._attributes = list(map(getattr, self._owners, self._names))
        tensors = [x for x in self._members + self._attributes if isinstance(x, Tensor) and _is_plain(x)]
        self._tensors, self._counted = tensors, [x for x in tensors if not x.is_inference()]
        self._samples = [_sample(x) for x in tensors if x.is_cpu and x.numel()]
        self._stamps, self._values = self._stamp(), list(map(np.ndarray.tobytes, self._samples))

    def is_current(self) -> bool:
        members = [member for table in self._tables if table for member in table.values()]
        # The addresses come first: a sample is a view of memory that its tensor may have given up.
        return (
            len(members) == len(self._members)
            and all(map(operator.is_, members, self._members))
            and self.has_same_attributes()
            and self._stamp() == self._stamps
            and list(map(np.ndarray.tobytes, self._samples)) == self._values
        )

    def has_same_attributes(self) -> bool:
        return all(map(operator.is_, map(getattr, self._owners, self._names), self._attributes))

    def _stamp(self) -> list[int]:
        return [*map(_VERSION, self._counted), *map(Tensor.data_ptr, self._tensors)]


def _own_settings(module: nn.Module) -> list[tuple[nn.Module, str]]:
    return [
        (part, name)
        for part in module.modules()
        if not is_built_in(part)
        for name in (*inspect.signature(type(part).__init__).parameters, "threshold")
        if name in vars(part)
    ]


def _state_tensors(module: nn.Module, is_model: bool) -> list[Tensor]:
    state = module.state_dict(keep_vars=True)
    if not is_model:  # The extra state holds the facts, and with them the digests themselves.
        state = {name: x for name, x in state.items() if not name.endswith("_extra_state")}
        state["settings"] = [getattr(*attribute) for attribute in _own_settings(module)]
    return [x for x in tree_leaves(state) if isinstance(x, Tensor) and not nn.parameter.is_lazy(x)]


def _is_plain(x: Tensor) -> bool:
    """Not sharded, offloaded, sparse or lazy."""
    return type(x) in (Tensor, nn.Parameter) and not x.is_meta and x.layout == torch.strided


def _sample(x: Tensor) -> np.ndarray:
    """A view of all of a small tensor's entries, or of a few of a large one's."""
    if x.is_quantized or x.is_complex():
        return np.empty(0)
    bits = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[x.element_size()]
    entries = x.detach().view(bits).numpy().ravel("K")
    return entries if len(entries) <= _WHOLE else entries[:: len(entries) // _SAMPLED | 1]


def _digest_of_all(tensors: Iterable[Tensor]) -> str:
    return digest(sorted(_digest_of_values(x.detach()) for x in tensors))


def _digest_of_values(x: Any) -> str:
    if not _is_plain(x):
        return str(list(x.shape))
    return hashlib.sha256(
        (x.dequantize() if x.is_quantized else x).cpu().float().numpy().tobytes()
    ).hexdigest()
