"""Run and change modules without leaving traces."""

import copy
import itertools
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

import torch
from torch import nn
from torch.nn.parameter import UninitializedBuffer, UninitializedParameter

_LAZY = (UninitializedBuffer, UninitializedParameter)


def device_of(module: nn.Module | None) -> torch.device | None:
    """Where the module's first values lie, or None if it has none."""
    tensors = () if module is None else itertools.chain(module.parameters(), module.buffers())
    return next(
        (tensor.device for tensor in tensors if isinstance(tensor, _LAZY) or tensor.numel()),
        None,
    )


def is_trainable(module: nn.Module) -> bool:
    return any(parameter.requires_grad for parameter in module.parameters())


def without_autocast(device: torch.device) -> AbstractContextManager[object]:
    if torch.amp.is_autocast_available(device.type) and torch.is_autocast_enabled(device.type):
        return torch.autocast(device.type, enabled=False)
    return nullcontext()


@contextmanager
def evaluating(module: nn.Module) -> Iterator[None]:
    """Eval mode inside; afterwards each submodule has the mode that it had before."""
    training = [submodule for submodule in module.modules() if submodule.training]
    if training:
        module.eval()
    try:
        yield
    finally:
        for submodule in training:
            submodule.training = True


@contextmanager
def all_or_nothing(*modules: nn.Module | None) -> Iterator[None]:
    """Put the modules back as they were if the block fails or is interrupted."""
    parts = [part for module in modules if module is not None for part in module.modules()]
    # The memo keeps the submodules themselves, so that references to them stay good.
    states = copy.deepcopy([vars(part) for part in parts], {id(part): part for part in parts})
    try:
        yield
    except BaseException:
        for part, state in zip(parts, states, strict=True):
            vars(part).clear()
            vars(part).update(state)
        raise
