"""Running a model once, and taking its features and class names."""

import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from torchsets._core import checks
from torchsets._core.devices import to_device, tracing
from torchsets._core.errors import warn
from torchsets._core.modules import LOCK, uncompiled, within_wrappers
from torchsets.data._kinds import Kind
from torchsets.taxonomy._matching import Synonyms
from torchsets.taxonomy._names import Names, as_names

Layers = str | Sequence[str] | None


@dataclass(frozen=True)
class Features:
    """Which activations of a model are its features.

    Attributes:
        layers: the input of one layer is flattened. The inputs of a list of layers are each averaged over
            their positions, and then joined.
        fixed_axes: take every input to be [B, T, C] or [B, C, H, W, …], and ignore an attention mask. By
            default the axis of the channels is inferred from the layers.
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
    """The layer with this name. The name may include that of a wrapper, as "module.fc" does, or not."""
    for inner in within_wrappers(model):
        try:
            return inner.get_submodule(name)
        except AttributeError:
            continue
    last = [name for name, _ in model.named_modules() if name][-5:]
    raise ValueError(f"features={name!r} is not a layer of the model; model.named_modules() ends with {last}")


def _has_channels_last(x: Tensor, layer: nn.Module, model: nn.Module) -> bool:
    """Whether the last axis of `x`, the input of `layer`, holds its channels.

    The first module that declares one of its widths decides: one within the layer or, for images, before it.
    Without such a module, tokens are [B, T, C] and images [B, C, H, W].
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


View = Callable[[Any], Any]


def run_once(model: nn.Module, x: Any, field: str, features: Features | None) -> dict[str, Tensor]:
    """The model's outputs under the name `field`, and maybe its "features"."""
    if features is None:
        return {field: _call(model, x)}
    values, found = features.read(model, x, _call)
    return {field: values, "features": found}


def model_names(model: nn.Module | None) -> Names | None:
    """The names of a model's classes: its `classes`, or else its Hugging Face `id2label`."""
    classes = None if model is None else getattr(within_wrappers(model)[-1], "classes", None)
    if isinstance(classes, list | tuple) and all(isinstance(name, str) for name in classes):
        return tuple(classes) or None
    id2label = _configured(model, "id2label")
    return as_names([id2label[key] for key in sorted(id2label, key=int)]) if id2label else None


def synonyms_of(model: nn.Module | None) -> Synonyms:
    """More names for each of its classes, or none."""
    synonyms = () if model is None else getattr(within_wrappers(model)[-1], "synonyms", ())
    return synonyms if isinstance(synonyms, list) and len(synonyms) == len(model_names(model) or ()) else ()


def mark_as_backbone(model: nn.Module) -> None:
    """Note that its outputs are no logits, for as long as it has this last layer and no `classes`."""
    vars(_last_layer(model))["_gives_no_logits"] = True


def require_logits(model: nn.Module) -> None:
    inner = within_wrappers(model)[-1]
    has_no_classes = isinstance(classes := getattr(inner, "classes", None), list) and not classes
    if has_no_classes and getattr(_last_layer(inner), "_gives_no_logits", False):
        raise ValueError(
            "the model has no trained last layer, and so no classes to match: it gives an embedding, not "
            "logits; train a last layer for your classes with ts.probe (fit --probe)"
        )


def _last_layer(model: nn.Module) -> nn.Module:
    return dict(model.named_modules()).get(getattr(model, "last_layer", None), model)


def rows_in(x: Any) -> int | None:
    """How many rows an input has, if it is clearly a batch."""
    parts = tree_leaves(dict(x) if isinstance(x, Mapping) else x)
    return next((part.shape[0] for part in parts if isinstance(part, Tensor) and part.ndim > 1), None)


def warn_if_multilabel(model: nn.Module | None, kind: Kind) -> None:
    if _configured(model, "problem_type") == "multi_label_classification" and not kind.multilabel:
        warn(
            "the model's problem_type is multi-label, but its outputs will be read as those of one true "
            'class a row, with a softmax; use outputs="multilabel", with a rule from torchsets.multilabel'
        )


def moved(x: Any, device: torch.device | None) -> Any:
    if isinstance(x, Mapping):
        return {key: moved(value, device) for key, value in x.items()}
    if type(x) in (list, tuple):
        return type(x)(moved(item, device) for item in x)
    return to_device(x, device) if isinstance(x, Tensor) and device is not None else x


def _configured(model: nn.Module | None, name: str) -> Any:
    """An entry of a Hugging Face model's config, or None."""
    return None if model is None else getattr(getattr(within_wrappers(model)[-1], "config", None), name, None)


def _call(model: nn.Module, x: Any) -> Tensor:
    result = model(**x) if isinstance(x, Mapping) else model(x)
    values = result.get("logits") if isinstance(result, Mapping) else getattr(result, "logits", result)
    if not isinstance(values, Tensor):
        raise TypeError(
            f"the model must return a tensor or an object with .logits, got a {type(result).__name__}; "
            "wrap it in a module that picks the logits"
        )
    return values.detach()
