"""What is asked of the maker of a model, and what it gives."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from PIL import Image
from torch import Tensor, nn

from torchsets.data._checkpoints import Checkpoint


@dataclass(frozen=True, kw_only=True)
class Request:
    """The arguments of `pretrained`, and what else a predictor's record settles.

    Attributes:
        revision: as in an `Origin`. None is what the name stands for today.
        crops: `size` replaces a Hugging Face processor by `cropping`. Some stored predictors need that.
    """

    checkpoint: Checkpoint | None = None
    size: int | None = None
    mean: Sequence[float] | None = None
    std: Sequence[float] | None = None
    untrained: bool = False
    revision: str | None = None
    crops: bool = False

    @property
    def downloads(self) -> bool:
        """Whether the weights are the makers' own."""
        return not self.untrained and self.checkpoint is None


@dataclass
class Made:
    """`classes` is empty for a bare backbone, whose outputs are no logits."""

    network: nn.Module
    transform: Callable[[Image.Image], Tensor]
    settings: dict[str, Any]
    classes: list[str]
    last_layer: str | None
    revision: str | None = None


def cropping(size: int, mean: Any, std: Any) -> tuple[Callable[[Image.Image], Tensor], dict[str, Any]]:
    """A transform to the central square, and its settings."""
    from torchvision.transforms import v2  # Slow to import.

    resize = v2.Resize(size, v2.InterpolationMode.BICUBIC)
    floats = v2.ToImage(), v2.ToDtype(torch.float32, scale=True), v2.ToPureTensor()
    steps = [resize, v2.CenterCrop(size), *floats, v2.Normalize(mean or [0], std or [1])]
    return v2.Compose(steps), {"mean": mean, "std": std}


def last_linear(network: nn.Module) -> str | None:
    return next(
        (name for name, x in reversed(list(network.named_modules())) if isinstance(x, nn.Linear)), None
    )


def parameter_names(network: nn.Module) -> list[str]:
    return [name for name, _ in network.named_parameters()]


def placeholders(outputs: int) -> list[str]:
    """Names for the classes of a model with that many outputs. One output is for two classes."""
    return [f"LABEL_{label}" for label in range(2 if outputs == 1 else outputs)]


def match_linear(network: nn.Module, name: str | None, state: dict[str, Tensor]) -> None:
    """Give a linear layer the outputs and bias that it has in `state`, as where fine-tuning replaced it."""
    layer, weight = dict(network.named_modules()).get(name), state.get(f"{name}.weight")
    if name and isinstance(layer, nn.Linear) and weight is not None and weight.ndim == 2:
        has_bias = f"{name}.bias" in state
        if (len(weight), has_bias) != (layer.out_features, layer.bias is not None):
            network.set_submodule(name, nn.Linear(layer.in_features, len(weight), has_bias))
