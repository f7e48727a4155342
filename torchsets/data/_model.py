"""Run the user's model on one batch, and read what it says of itself."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from torchsets._core.devices import to_device
from torchsets._core.errors import warn
from torchsets._core.modules import within_wrappers
from torchsets.data._features import Features
from torchsets.data._kinds import Kind
from torchsets.taxonomy._matching import Synonyms
from torchsets.taxonomy._names import Names, as_names

View = Callable[[Any], Any]


def run_once(model: nn.Module, x: Any, field: str, features: Features | None) -> dict[str, Tensor]:
    """The model's outputs under the name `field`, and maybe its "features"."""
    if features is None:
        return {field: _call(model, x)}
    values, found = features.read(model, x, _call)
    return {field: values, "features": found}


def model_names(model: nn.Module | None) -> Names | None:
    """Its `classes`, as `pretrained` sets them, or else its Hugging Face `id2label`."""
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
