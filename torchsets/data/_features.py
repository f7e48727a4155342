"""The inputs of some of a model's layers, as one vector for each row."""

import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from torchsets._core import checks
from torchsets._core.devices import tracing
from torchsets._core.modules import LOCK, uncompiled, within_wrappers

Layers = str | Sequence[str] | None


@dataclass(frozen=True)
class Features:
    """The input of one layer is flattened. Those of a list of layers are averaged over positions, and joined.

    Attributes:
        fixed_axes: take every input to be [B, T, C] or [B, C, H, W, …], and ignore an attention mask. A head
            that was calibrated on such features needs them still.
    """

    layers: str | Sequence[str]
    fixed_axes: bool = False

    def read(
        self, model: nn.Module, x: Any, call: Callable[[nn.Module, Any], Tensor]
    ) -> tuple[Tensor, Tensor]:
        """`call(model, x)`, and the features [B, D] of that pass."""
        seen: dict[str, list[Tensor]] = {name: [] for name in layer_names(self.layers)}
        mask = x.get("attention_mask") if isinstance(x, Mapping) and not self.fixed_axes else None
        wrappers = within_wrappers(model)

        def keep_input(name: str, layer: nn.Module, value: Any) -> None:
            if not isinstance(value, Tensor):
                raise TypeError(f"features={name!r} takes a {type(value).__name__}; name a layer of tensors")
            # A copy, since the layer may work in place.
            seen[name].append(self._pooled(value, mask, layer, model).clone())

        with ExitStack() as hooks:
            if not tracing():
                hooks.enter_context(uncompiled())
            for name in seen:
                layer = find_layer(model, name)
                hooks.enter_context(_watching(layer, partial(keep_input, name, layer)))
            # DataParallel would run copies of the layers, in other threads.
            values = call(wrappers[-1] if any(isinstance(m, nn.DataParallel) for m in wrappers) else model, x)
        for name, inputs in seen.items():
            if len(inputs) != 1:
                raise ValueError(
                    f"features={name!r} ran {len(inputs)} times in one pass; name a layer that runs once"
                )
        return values, torch.cat([inputs[0][..., None].flatten(1) for inputs in seen.values()], 1)

    def _pooled(self, x: Tensor, mask: Any, layer: nn.Module, model: nn.Module) -> Tensor:
        is_padded = x.ndim == 3 and isinstance(mask, Tensor) and mask.shape == x.shape[:2]
        if x.ndim < 3 or (isinstance(self.layers, str) and not is_padded):
            return x
        x = checks.floats("features", x)
        last = x.ndim == 3 if self.fixed_axes else _has_channels_last(x, layer, model)
        if is_padded and last:
            real = mask[:, :, None] != 0
            return x.where(real, 0).sum(1) / real.sum(1).clamp(min=1)
        return x.mean(list(range(1, x.ndim - 1) if last else range(2, x.ndim)))


def layer_names(layers: Any) -> list[str]:
    names = [] if layers is None else [layers] if isinstance(layers, str) else layers
    if not (
        layers is None
        or (isinstance(names, list | tuple) and names and all(isinstance(n, str) for n in names))
    ):
        raise TypeError(
            f"features must be the name of a layer, such as 'fc', or a list of names; got {layers!r}"
        )
    return list(names)


def find_layer(model: nn.Module, name: str) -> nn.Module:
    """The name may include that of a wrapper, as "module.fc" does, or leave it out."""
    for inner in within_wrappers(model):
        try:
            return inner.get_submodule(name)
        except AttributeError:
            continue
    last = [name for name, _ in model.named_modules() if name][-5:]
    raise ValueError(f"features={name!r} is not a layer of the model; model.named_modules() ends with {last}")


def _has_channels_last(x: Tensor, layer: nn.Module, model: nn.Module) -> bool:
    """By the first module that declares a width which `x` has: within the layer or, for images, before it.

    Without one, tokens are [B, T, C] and images [B, C, H, W].
    """
    modules = list(model.modules())
    earlier = [] if x.ndim == 3 else modules[: [module is layer for module in modules].index(True)][::-1]
    for side, candidates in (("in", list(layer.modules())), ("out", earlier)):
        for module in candidates:
            likelier, width = _declared_width(module, side)
            # The axes may have been swapped since, and a subclass of LayerNorm may take either.
            unsure = side == "out" or (isinstance(module, nn.LayerNorm) and not likelier)
            for last in (likelier, not likelier) if unsure else (likelier,):
                if width == x.shape[-1 if last else 1]:
                    return last
    return x.ndim == 3


def _declared_width(module: nn.Module, side: str) -> tuple[bool, int | None]:
    """Whether the module has its channels last, and how many on its "in" or "out" side."""
    if isinstance(module, nn.Linear):
        return True, getattr(module, f"{side}_features")
    if isinstance(module, nn.LayerNorm):  # Its subclasses are often made for [B, C, H, W].
        return type(module).forward is nn.LayerNorm.forward, module.normalized_shape[-1]
    names = (f"{side}_channels", "num_features", "num_channels") if not list(module.children()) else ()
    return False, next((getattr(module, name) for name in names if hasattr(module, name)), None)


@contextmanager
def _watching(layer: nn.Module, see: Callable[[Any], None]) -> Iterator[None]:
    """Let `see` get the first argument of each call that this thread makes to `layer`."""

    def show(_: nn.Module, args: tuple[Any, ...], kwargs: Any) -> None:
        see(next(iter((*args, *kwargs.values())), None))

    if torch.compiler.is_dynamo_compiling():
        # It cannot add a hook, but it can swap the tables that hold them.
        added = {"_forward_pre_hooks": show, "_forward_pre_hooks_with_kwargs": True}
        tables = {name: layer.__dict__[name] for name in added}
        for name, entry in added.items():
            layer.__dict__[name] = {**tables[name], -1: entry}
        try:
            yield
        finally:
            for name, table in tables.items():
                layer.__dict__[name] = table
        return
    thread = threading.get_ident()

    # Another thread can reach the hook while it is being added or removed, and then passes no `kwargs`.
    def hook(module: nn.Module, args: tuple[Any, ...], kwargs: Any = None) -> None:
        if threading.get_ident() == thread:
            show(module, args, kwargs)

    with LOCK:  # Hooks take their ids from one counter.
        handle = layer.register_forward_pre_hook(hook, with_kwargs=True)
    with handle:
        yield
