"""Run the user's model on one batch, and leave it as it was."""

import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from torchsets import _checks
from torchsets._kinds import Kind
from torchsets._modules import device_of, evaluating

View = Callable[[Any], Any]
Layers = str | Sequence[str] | None


def run(
    model: nn.Module, x: Any, kind: Kind, layers: Layers, views: Sequence[View] | None
) -> dict[str, Tensor]:
    """The fields of `Outputs` for the batch `x`, on the model's device. Views are averaged."""
    x = _moved(x, device_of(model))
    with evaluating(model):
        if views is None:
            return _run_once(model, x, kind.field, layers)
        passes = [_run_once(model, view(x), kind.field, layers) for view in views]
    stacks = {name: _checks.floats(name, torch.stack([one[name] for one in passes], 1)) for name in passes[0]}
    fields = {name: stack.mean(1) for name, stack in stacks.items()}
    return fields | {"view_logits": kind.logits(stacks[kind.field])}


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
    try:
        return model.get_submodule(name)
    except AttributeError:
        last = [name for name, _ in model.named_modules() if name][-5:]
        raise ValueError(
            f"features={name!r} is not a layer of the model; model.named_modules() ends with {last}"
        ) from None


def _run_once(model: nn.Module, x: Any, kind: str, layers: Layers) -> dict[str, Tensor]:
    seen: dict[str, list[Tensor]] = {name: [] for name in layer_names(layers)}

    def keep_input(name: str, value: Any) -> None:
        if not isinstance(value, Tensor):
            raise TypeError(f"features={name!r} takes a {type(value).__name__}; name a layer of tensors")
        # A copy, since the layer may work in place.
        seen[name].append((value if isinstance(layers, str) else _pooled(value)).clone())

    with ExitStack() as hooks:
        for name in seen:
            hooks.enter_context(_watching(find_layer(model, name), partial(keep_input, name)))
        result = model(**x) if isinstance(x, Mapping) else model(x)

    values = result.get("logits") if isinstance(result, Mapping) else getattr(result, "logits", result)
    if not isinstance(values, Tensor):
        raise TypeError(
            f"the model must return a tensor or an object with .logits, got a {type(result).__name__}; "
            "wrap it in a module that picks the logits"
        )
    for name, inputs in seen.items():
        if len(inputs) != 1:
            raise ValueError(
                f"features={name!r} ran {len(inputs)} times in one pass; name a layer that runs once"
            )
    if not seen:
        return {kind: values}
    return {
        kind: values,
        "features": torch.cat([inputs[0][..., None].flatten(1) for inputs in seen.values()], 1),
    }


@contextmanager
def _watching(layer: nn.Module, see: Callable[[Any], None]) -> Iterator[None]:
    """Let `see` get the first argument of each call that this thread makes to `layer`."""
    if torch.compiler.is_dynamo_compiling():
        # It cannot add a hook.
        forward, shadowed = layer.forward, "forward" in layer.__dict__

        def watched(*args: Any, **kwargs: Any) -> Any:
            see(next(iter((*args, *kwargs.values())), None))
            return forward(*args, **kwargs)

        layer.__dict__["forward"] = watched
        try:
            yield
        finally:
            layer.__dict__["forward"] = forward
            if not shadowed:
                layer.__dict__.pop("forward")
        return
    thread = threading.get_ident()

    # Another thread can reach the hook while it is being added or removed, and then passes no `kwargs`.
    def hook(_: nn.Module, args: tuple[Any, ...], kwargs: Any = None) -> None:
        if threading.get_ident() == thread:
            see(next(iter((*args, *kwargs.values())), None))

    with layer.register_forward_pre_hook(hook, with_kwargs=True):
        yield


def _pooled(x: Tensor) -> Tensor:
    """The mean over the tokens of [B, T, C], or over the positions of [B, C, H, W, …]."""
    return (
        x if x.ndim < 3 else _checks.floats("features", x).mean(1 if x.ndim == 3 else list(range(2, x.ndim)))
    )


def _moved(x: Any, device: torch.device | None) -> Any:
    if isinstance(x, Mapping):
        return {key: _moved(value, device) for key, value in x.items()}
    if type(x) in (list, tuple):
        return type(x)(_moved(item, device) for item in x)
    return x.to(device) if isinstance(x, Tensor) and device is not None else x
