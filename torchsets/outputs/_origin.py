"""Which model made some outputs, in enough detail to notice another one and to get this one again."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from PIL import Image
from torch import Tensor, nn

from torchsets._core.modules import within_wrappers
from torchsets._parts.fitted import Facts
from torchsets.outputs._images import as_shown


@dataclass(frozen=True, kw_only=True)
class Origin(Facts):
    """All but `weights` and `features` is known only for a model from `pretrained`.

    Attributes:
        weights: a digest of the model's.
        features: the layers whose input the outputs hold.
        name, checkpoint, size: the arguments of `pretrained`.
        preprocessing: its settings, as the makers name them.
    """

    weights: str | None = None
    features: str | list[str] | None = None
    name: str | None = None
    checkpoint: str | None = None
    size: int | None = None
    preprocessing: dict[str, Any] | None = None

    def differs_from(self, other: "Origin | None") -> bool:
        """As far as both know."""
        if other is None:
            return False
        is_prepared_alike = (self.size, self.preprocessing) == (other.size, other.preprocessing)
        return self.weights != other.weights or bool(self.name and other.name and not is_prepared_alike)


@dataclass(frozen=True, repr=False)
class Preprocess:
    """From a PIL image to the model's input [C, H, W].

    It carries the model's origin, which is so forgotten if the preprocessing is replaced.
    """

    transform: Callable[[Image.Image], Tensor]
    origin: Origin

    def __call__(self, image: Image.Image) -> Tensor:
        return self.transform(as_shown(image))

    def __repr__(self) -> str:
        return f"Preprocess({self.origin.preprocessing})"


def origin_of(model: nn.Module, weights: str | None, features: Any) -> Origin:
    preprocess = getattr(within_wrappers(model)[-1], "preprocess", None)
    layers = list(features) if isinstance(features, tuple) else features
    return replace(
        preprocess.origin if isinstance(preprocess, Preprocess) else Origin(),
        weights=weights,
        features=layers,
    )
