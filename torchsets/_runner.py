"""Run the user's model on one batch, and leave it as it was."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from torchsets import _checks
from torchsets._kinds import Kind
from torchsets._modules import device_of, evaluating

View = Callable[[Any], Any]


def run(
    model: nn.Module, x: Any, kind: Kind, layer: str | None, views: Sequence[View] | None
) -> dict[str, Tensor]:
    """The fields of `Outputs` for the batch `x`, on the model's device. Views are averaged."""
    x = _moved(x, device_of(model))
    with evaluating(model):
        if views is None:
            return _run_once(model, x, kind.field, layer)
        passes = [_run_once(model, view(x), kind.field, layer) for view in views]
    stacks = {name: _checks.floats(name, torch.stack([one[name] for one in passes], 1)) for name in passes[0]}
    fields = {name: stack.mean(1) for name, stack in stacks.items()}
    return fields | {"view_logits": kind.logits(stacks[kind.field])}


def find_layer(model: nn.Module, name: str) -> nn.Module:
    if not isinstance(name, str):
        raise TypeError(f"features must be the name of a layer, such as 'fc'; got a {type(name).__name__}")
    try:
        return model.get_submodule(name)
    except AttributeError:
        last = [name for name, _ in model.named_modules() if name][-5:]
        raise ValueError(
            f"features={name!r} is not a layer of the model; model.named_modules() ends with {last}"
        ) from None


def _run_once(model: nn.Module, x: Any, kind: str, layer: str | None) -> dict[str, Tensor]:
    seen: list[Tensor] = []

    def keep_input(_: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        value = next(iter((*args, *kwargs.values())), None)
        if not isinstance(value, Tensor):
            raise TypeError(f"features={layer!r} takes a {type(value).__name__}; name a layer of tensors")
        seen.append(value.clone())  # The layer may work in place.

    hook = None
    if layer is not None:
        hook = find_layer(model, layer).register_forward_pre_hook(keep_input, with_kwargs=True)
    try:
        result = model(**x) if isinstance(x, Mapping) else model(x)
    finally:
        if hook is not None:
            hook.remove()

    values = result.get("logits") if isinstance(result, Mapping) else getattr(result, "logits", result)
    if not isinstance(values, Tensor):
        raise TypeError(
            f"the model must return a tensor or an object with .logits, got a {type(result).__name__}; "
            "wrap it in a module that picks the logits"
        )
    if layer is None:
        return {kind: values}
    if len(seen) != 1:
        raise ValueError(f"features={layer!r} ran {len(seen)} times in one pass; name a layer that runs once")
    return {kind: values, "features": seen[0]}


def _moved(x: Any, device: torch.device | None) -> Any:
    if isinstance(x, Mapping):
        return {key: _moved(value, device) for key, value in x.items()}
    if type(x) in (list, tuple):
        return type(x)(_moved(item, device) for item in x)
    return x.to(device) if isinstance(x, Tensor) and device is not None else x
