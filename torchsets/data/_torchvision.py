"""Models from torchvision."""

from collections import OrderedDict
from typing import Any

import torch
from torch import Tensor

from torchsets.data._made import (
    Made,
    Request,
    cropping,
    last_linear,
    match_linear,
    parameter_names,
    placeholders,
)

_AUXILIARY = {"googlenet": ("aux1.fc2", "aux2.fc2"), "inception_v3": ("AuxLogits.fc",)}
"""The last layers of the heads that only training uses."""


def make(name: str, request: Request) -> Made:
    from torchvision import models  # Slow to import.

    architecture, _, tag = name.partition(".")
    if architecture not in models.list_models(models):
        raise ValueError(f"{name!r} is not a torchvision classifier; see torchvision.models.list_models()")
    tag = request.revision or tag
    choices = models.get_model_weights(architecture).__members__
    if (weights := choices.get(tag.upper() or "DEFAULT")) is None:
        raise ValueError(f"{architecture} has no weights {tag!r}, only {', '.join(choices)}")
    transform, classes = weights.transforms(), list(weights.meta["categories"])
    settings = {key: getattr(transform, key) for key in ("resize_size", "crop_size", "mean", "std")}
    # torchvision turns this on with its own weights, so those that were tuned from them need it too.
    more: Any = {"transform_input": True, "init_weights": False} if architecture in _AUXILIARY else {}
    if is_vit := architecture.startswith("vit_"):
        more["image_size"], patch = request.size or transform.crop_size[0], int(architecture[-2:])
        if more["image_size"] % patch:
            raise ValueError(f"size must be a multiple of {patch} for {architecture}, got {request.size}")
    own_weights = weights if request.downloads and not is_vit else None
    network = models.get_model(architecture, weights=own_weights, **more)
    if is_vit and request.downloads:
        network.load_state_dict(_interpolated(network, weights.get_state_dict(check_hash=True)))
    if (checkpoint := request.checkpoint) is not None:
        state = checkpoint.weights_for(parameter_names(network))
        checkpoint.require_nothing_else(transform.mean, transform.std)
        head = [key for key, x in network.named_parameters() if x.ndim > 1][-1].removesuffix(".weight")
        auxiliary = [x for x in _AUXILIARY.get(architecture, ()) if f"{x}.weight" in state]
        if (
            weight := state.get(f"{head}.weight")
        ) is None:  # A backbone. Random weights would pass for a head.
            zeros = network.get_submodule(head).state_dict(prefix=f"{head}.")
            state, classes = {key: torch.zeros_like(x) for key, x in zeros.items()} | state, []
        elif len(weight) != len(classes):
            more["num_classes"], classes = len(weight), placeholders(len(weight))
        if "num_classes" in more or architecture in _AUXILIARY:
            more |= {"aux_logits": bool(auxiliary)} if architecture in _AUXILIARY else {}
            network = models.get_model(architecture, **more)
        for layer in (head, *auxiliary):
            match_linear(network, layer, state)
        checkpoint.load(network, _interpolated(network, state) if is_vit and request.size else state)
    if request.size is not None:
        transform, settings = cropping(request.size, transform.mean, transform.std)
    return Made(network, transform, settings, classes, last_linear(network), weights.name)


def _interpolated(network: Any, state: dict[str, Tensor]) -> dict[str, Tensor]:
    """With the position embeddings of a ViT for the network's size."""
    from torchvision.models.vision_transformer import interpolate_embeddings

    if "encoder.pos_embedding" not in state:
        return state
    return interpolate_embeddings(network.image_size, network.patch_size, OrderedDict(state))
