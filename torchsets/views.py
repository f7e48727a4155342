"""Views of images, for `SetClassifier(views=…)`. Their average gives smaller sets from the same model."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor
from torch.nn import functional as F

from torchsets._core import checks
from torchsets._core.modules import without_autocast
from torchsets._parts.part import Part, title

__all__ = ["View", "images"]

_BLUR = 3 / 128


class View(Part):
    """A fixed change to a batch of float images [B, C, H, W] that keeps its shape. `View()` changes nothing.

    The images may be normalised. If the batch is a mapping, as from Hugging Face, its `pixel_values` change.

    Args:
        mirror: swap left and right.
        zoom: enlarge by this factor, and crop. Below 1, the border is filled by reflection.
        right, down: move the centre of the crop by this fraction of the width and height.
        sharpen: add this multiple of the difference from a Gaussian blur over 3/128 of the shorter side.

    Examples:
        >>> ts.views.View(mirror=True)(torch.tensor([[[[1.0, 2.0, 3.0]]]]))
        tensor([[[[3., 2., 1.]]]])
    """

    _namespace = "views."
    _settings = ("mirror", "zoom", "right", "down", "sharpen")

    def __init__(
        self,
        *,
        mirror: bool = False,
        zoom: float = 1.0,
        right: float = 0.0,
        down: float = 0.0,
        sharpen: float = 0.0,
    ) -> None:
        super().__init__()
        self.mirror = checks.flag("mirror", mirror)
        self.zoom = checks.number("zoom", zoom, 0, ends="()")
        self.right = checks.number("right", right, -0.5, 0.5, "[]")
        self.down = checks.number("down", down, -0.5, 0.5, "[]")
        self.sharpen = checks.number("sharpen", sharpen, 0)

    def forward(self, x: Any) -> Any:
        if isinstance(x, Mapping) and "pixel_values" in x:
            return {**x, "pixel_values": self(x["pixel_values"])}
        if not (isinstance(x, Tensor) and x.ndim == 4 and x.is_floating_point()):
            found = (
                f"{x.dtype} of shape {list(x.shape)}" if isinstance(x, Tensor) else f"a {type(x).__name__}"
            )
            raise TypeError(
                f"a View takes float images [B, C, H, W], got {found}; write a function as the view"
            )
        with without_autocast(x.device):
            y = checks.floats("images", x)
            if (self.zoom, self.right, self.down) != (1, 0, 0):
                crop = y.new_tensor([[[1 / self.zoom, 0, 2 * self.right], [0, 1 / self.zoom, 2 * self.down]]])
                grid = F.affine_grid(crop, [1, *y.shape[1:]], align_corners=False)
                grid = grid.expand(y.shape[0], -1, -1, -1)
                y = F.grid_sample(y, grid, padding_mode="reflection", align_corners=False)
            if self.sharpen:
                y = y + self.sharpen * (y - _blurred(y))
        return (y.flip(-1) if self.mirror else y).to(x.dtype)


def images(count: int = 4) -> list[View]:
    """The first `count` of six views for photos, the most useful first. Each costs one pass of the model.

    The first is the plain image. Half are mirrored, so they do not suit classes such as letters or arrows.

    Examples:
        >>> ts.views.images(2)
        [View(), View(mirror=True, zoom=1.125, sharpen=1.0)]
    """
    views = [
        View(),
        View(mirror=True, zoom=1.125, sharpen=1),
        View(zoom=1.2, right=0.08, down=-0.08, sharpen=1),
        View(mirror=True, zoom=1.2, right=-0.08, down=0.06, sharpen=1),
        View(mirror=True, right=-0.0625, down=-0.0625),
        View(zoom=1.25, sharpen=1),
    ]
    if checks.integer("count", count, 1) > len(views):
        raise ValueError(f"count must be at most {len(views)}, got {count}; add your own View to the list")
    return views[:count]


def titled(titles: Sequence[str] | None) -> list[View] | None:
    """The views that stored outputs name in `titles`, or None unless those come from `images`."""
    found = images(6)[: len(titles or ())]
    return found if titles and list(titles) == list(map(title, found)) else None


def _blurred(x: Tensor) -> Tensor:
    from torchvision.transforms.v2.functional import gaussian_blur  # Slow to import.

    sigma = _BLUR * min(x.shape[2:])
    width = 2 * math.ceil(2 * sigma) + 1
    return gaussian_blur(gaussian_blur(x, [width, 1], [sigma]), [1, width], [sigma])
