"""Backbones from timm and torchvision, with a new last layer."""

from dataclasses import dataclass
from typing import Literal

import torchvision
from torch import nn

import extras


@dataclass
class Model:
    library: Literal["timm", "torchvision"]
    name: str
    layer: str  # The final linear layer. It is replaced, and its input is kept as the features.
    pretrained: bool = True


def create(model: Model, classes: int) -> tuple[nn.Module, list[float], list[float]]:
    """The network, and the mean and standard deviation by which its input is normalised."""
    if model.library == "timm":
        with extras.needed():
            import timm

        name = model.name.removeprefix("timm/")
        if ":" not in name and not timm.is_model(name):
            raise ValueError(f"model.name {name!r} is not a timm model; see timm.list_pretrained()")
        network = timm.create_model(name, pretrained=model.pretrained)
        statistics = timm.data.config.resolve_model_data_config(network)
    else:
        weights = torchvision.models.get_model_weights(model.name).DEFAULT
        network = torchvision.models.get_model(model.name, weights=weights if model.pretrained else None)
        statistics = vars(weights.transforms())

    linear = {name: layer for name, layer in network.named_modules() if isinstance(layer, nn.Linear)}
    if model.layer not in linear:
        raise ValueError(
            f"model.layer {model.layer!r} is not a linear layer; the last are {list(linear)[-3:]}"
        )
    network.set_submodule(model.layer, nn.Linear(linear[model.layer].in_features, classes))
    return network, list(statistics["mean"]), list(statistics["std"])
