"""Run and change modules without leaving traces."""

import copy
import itertools
import sys
import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress

import torch
from torch import nn
from torch.nn.parameter import UninitializedBuffer, UninitializedParameter

from torchsets._core.devices import tracing

LOCK = threading.RLock()
"""Held while a module that threads may share changes its mode or its hooks."""

_LAZY = (UninitializedBuffer, UninitializedParameter)
_USERS: Counter[object] = Counter()
_STANCE = ExitStack()


def device_of(module: nn.Module | None) -> torch.device | None:
    """Where the module's first values lie, or None if it has none."""
    if module is None:
        return None
    tensors = itertools.chain(module.parameters(), module.buffers())
    return next(
        (tensor.device for tensor in tensors if isinstance(tensor, _LAZY) or tensor.numel()),
        None,
    )


def within_wrappers(model: nn.Module) -> list[nn.Module]:
    """The model, and in turn what each wrapper holds: `torch.compile`, and either kind of `DataParallel`."""
    is_parallel = isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel)
    inner = dict(model.named_children()).get("module" if is_parallel else "_orig_mod")
    return [model] if inner is None else [model, *within_wrappers(inner)]


def is_trainable(module: nn.Module) -> bool:
    return any(parameter.requires_grad for parameter in module.parameters())


def without_autocast(device: torch.device) -> AbstractContextManager[object]:
    kind = device.type
    if (kind == "cpu" or torch.amp.is_autocast_available(kind)) and torch.is_autocast_enabled(kind):
        return torch.autocast(kind, enabled=False)
    return nullcontext()


def set_eval(module: nn.Module) -> None:
    try:
        module.eval()
    except NotImplementedError:  # A module from torch.export has its mode built in.
        for submodule in module.modules():
            submodule.training = False


@contextmanager
def evaluating(module: nn.Module) -> Iterator[None]:
    """Eval mode inside. Each submodule gets its own mode back when the last thread has left."""
    shared = not tracing()  # A compiler can follow neither the lock nor the count.
    lock = LOCK if shared else nullcontext()
    with lock:
        held = [part for part in module.modules() if part.training or (shared and part in _USERS)]
        if any(submodule.training for submodule in held):
            set_eval(module)
        if shared:
            _USERS.update(held)
    try:
        yield
    finally:
        with lock:
            for submodule in filter(_release, held) if shared else held:
                submodule.training = True


@contextmanager
def training(device: torch.device, seed: int) -> Iterator[None]:
    """Gradients on and autocast off, whatever the caller set. Draws such as dropout's are seeded."""
    gpus = [device] if device.type == "cuda" else []
    with (
        torch.inference_mode(False),
        torch.enable_grad(),
        without_autocast(device),
        torch.random.fork_rng(gpus),
    ):
        torch.default_generator.manual_seed(seed)
        for gpu in gpus:
            torch.cuda.default_generators[gpu.index].manual_seed(seed)
        yield


@contextmanager
def uncompiled() -> Iterator[None]:
    """Compiled modules run as plain ones inside. Compiled code would skip a hook that is added later."""
    with LOCK:
        # Nothing is compiled before the compiler's slow import. Within compiled code, torch refuses.
        if _STANCE not in _USERS and "torch._dynamo" in sys.modules:
            with suppress(RuntimeError):
                _STANCE.enter_context(torch.compiler.set_stance("force_eager"))
        _USERS[_STANCE] += 1
    try:
        yield
    finally:
        with LOCK:
            if _release(_STANCE):
                _STANCE.close()


def _release(held: object) -> bool:
    """Whether this was its last user."""
    _USERS[held] -= 1
    return not _USERS[held] and _USERS.pop(held) == 0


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
