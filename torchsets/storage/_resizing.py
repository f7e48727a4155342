"""A model's preprocessing as operations on tensors, for photos of any size.

Each maker, and each user, writes the preprocessing in a way of their own. So it is measured on test images,
and never read. Each axis is resized in turn, by products with the very weights of Pillow or of torch. That
gives the same pixels, as an int8 model needs: a single one that is off by a level changes all of its outputs.
"""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

_FILTERS: dict[str, tuple[int, Callable[[Tensor], Tensor]]] = {
    "bicubic": (
        2,
        lambda d: torch.where(d < 1, (1.5 * d - 2.5) * d * d + 1, (d - 2) * (d - 2) * (1 - d) / 2 * (d < 2)),
    ),
    "bilinear": (1, lambda d: (1 - d).clamp(min=0)),
    "lanczos": (3, lambda d: d.sinc() * (d / 3).sinc() * (d < 3)),
}
"""How far each reaches, and the weight of a pixel at the distance d."""
_ARITHMETICS = ("pillow", "recent pillow", "torch", "floats")
_BLOCK, _UNITS = 16, [2**bits for bits in range(23)]
_LUMA = [19595 / 65536, 38470 / 65536, 7471 / 65536]
_TOLERANCE = 0.5
"""For the mean difference on noise, in levels of 255. A wrong filter or crop is off by several."""


@dataclass(frozen=True)
class Resizing:
    """From photos [B, H, W, 3] in uint8 to the model's input [B, C, h, w].

    Attributes:
        black, white: [C, h, w], the model's input for such photos.
        mixing: [C, 3], what each channel takes of red, green and blue. None keeps them.
        scaled: the height and width to which a square photo is scaled, before its centre is cropped.
        layout: "shorter" scales the shorter side to that, and "both" each side. "exact" is as "shorter", but
            crops at fractions of a pixel.
        to_even: whether a crop that would begin in the middle of a pixel begins at an even one, or earlier.
        arithmetic: that of "pillow"; of a "recent pillow", which begins with the height where a photo loses
            over twice as many rows as columns; of "torch" on 8 bits; or that of "floats", without rounding.
    """

    black: Tensor
    white: Tensor
    mixing: Tensor | None
    scaled: tuple[int, int]
    layout: str
    to_even: bool
    filter: str
    arithmetic: str

    def __call__(self, photos: Tensor) -> Tensor:
        x = photos
        if self.mixing is not None:
            x = _whole_levels(x.float() @ self.mixing.T.to(x.device)).byte()
        sides = torch.stack([x.new_full((), side, dtype=torch.long) for side in x.shape[1:3]]).double()
        crop = sides.new_tensor(self.black.shape[1:])
        if self.layout == "exact":
            kept = crop * (sides / crop).amin(0)
            first, last = (((sides + sign * kept) / 2).float() for sign in (-1, 1))  # Pillow's precision.
            scaled, steps = crop, (last - first) / crop
            starts = first / steps
        else:
            scaled = (
                crop.new_tensor(self.scaled) * sides / (sides if self.layout == "both" else sides.amin(0))
            ).floor()
            steps, starts = sides / scaled, (scaled - crop) / 2
            starts = starts.round() if self.to_even else starts.floor()
        channels, h, w = self.black.shape
        down, across = (
            self._windows(x.shape[1], h, starts[0], steps[0]),
            self._windows(x.shape[2], w, starts[1], steps[1]),
        )

        def by_width(x: Tensor, *windows: Tensor) -> Tensor:
            return _resized(x, (h, w), windows, in_8_bits).flatten()

        def by_height(x: Tensor, *windows: Tensor) -> Tensor:
            return _resized(x.transpose(1, 2), (w, h), windows[2:] + windows[:2], in_8_bits).mT.flatten()

        lost, count, in_8_bits = sides - scaled, x.shape[0], self.arithmetic != "floats"
        is_tall = lost[0] > (2 * lost[1]).clamp(min=0)
        if self.arithmetic != "recent pillow":
            x = by_width(x, *down, *across)
        elif torch.compiler.is_exporting():
            x = torch.cond(is_tall, by_height, by_width, (x, *down, *across))
        else:
            x = (by_height if is_tall else by_width)(x, *down, *across)
        x = x.view(channels, count, h, w).transpose(0, 1)
        black, white = (level[:, :1, :1].to(x) for level in (self.black, self.white))
        return (x * ((white - black) / 255) + black).to(self.black.dtype)

    def _windows(self, side: int, crop: int, start: Tensor, step: Tensor) -> tuple[Tensor, Tensor]:
        """For each of K blocks of new pixels, the L old ones [K·L] that it needs, and weights [K, 16, L]."""
        new = (
            torch.arange(-(-crop // _BLOCK) * _BLOCK, device=step.device)
            .clamp(max=crop - 1)
            .view(-1, _BLOCK, 1)
        )
        # A last block lies at the photo's edge, whose weights are the largest.
        centres, width = (torch.cat([new + start, new[:1].double()]) + 0.5) * step, step.clamp(min=1)
        reach, weight_at = _FILTERS[self.filter]
        window = torch.arange((_BLOCK + 2 * reach) * side // crop + 2 * reach + 2, device=step.device)
        old = (centres[:, :1] - reach * width).clamp(min=0).long() + window
        weights = weight_at((old - centres + 0.5).abs() / width) * (old < side)
        weights, unit = weights / weights.sum(2, keepdim=True), weights.new_tensor(_UNITS[-1])
        if self.arithmetic == "torch":  # Its weights are integers of 16 bits.
            units = weights.new_tensor(_UNITS)
            unit = (units * (weights.amax((0, 1, 2)) * units + 0.5 < 2**15)).amax(0)
        return old[:-1].clamp(max=side - 1).flatten(), (weights[:-1] * unit).round() / unit


def _resized(x: Tensor, size: tuple[int, int], windows: Sequence[Tensor], in_8_bits: bool) -> Tensor:
    """From [B, H, W, C] to [C·B, h, w], the width first. The `windows` of the height come first.

    ONNX Runtime is quick to transpose a matrix, and slow with more dimensions.
    """

    def new_rows(x: Tensor, count: int, old: Tensor, weights: Tensor) -> Tensor:
        """In float64 the sums are exact, as Pillow's sums of integers are."""
        blocks = x.index_select(0, old).double().view(weights.shape[0], weights.shape[2], x.shape[1])
        found = (weights @ blocks).flatten(0, 1)[:count]
        return _whole_levels(found).byte() if in_8_bits else found

    (count, height, width, _), (h, w) = x.shape, size
    x = new_rows(x.reshape(count * height, -1).T.reshape(width, -1), w, *windows[2:])  # [w, C·B·H]
    x = new_rows(x.reshape(-1, height).T, h, *windows[:2])  # [h, w·C·B]
    return x.reshape(h * w, -1).T.reshape(-1, h, w).float()


def _whole_levels(x: Tensor) -> Tensor:
    return (x + 0.5).floor().clamp(0, 255)


def resizing_of(preprocess: Callable[[Image.Image], Any]) -> Resizing | None:
    """The one that makes of test images what `preprocess` does, if there is any."""
    random = np.random.default_rng(0)

    def made_of(pixels: Any, shape: tuple[int, int] = (64, 64)) -> Any:
        return preprocess(Image.fromarray(np.broadcast_to(pixels, (*shape, 3)).astype(np.uint8)))

    def levels(x: Tensor) -> Tensor:
        return 255 * (x.float() - black.float()) / (white.float() - black.float())

    black, white = made_of(0), made_of(255, (48, 80))
    if not (isinstance(black, Tensor) and black.ndim == 3 and black.shape == white.shape and len(black) <= 3):
        return None
    colours = torch.stack([levels(made_of(x)).mean((1, 2)) / 255 for x in 255 * np.eye(3)], 1)
    mixing = colours.round() if colours.max() > 0.9 else colours.new_tensor([_LUMA] * len(black))
    keeps_colours = mixing.tolist() == np.eye(3).tolist()

    # The slope of a ramp shows the scale. Its noise lets the rounding average out.
    ramp = 8 + 0.45 * np.arange(512)[:, None, None] + 4 * random.random((512, 512, 1))
    down, across = (levels(made_of(x, (512, 512))).mean(0) for x in (ramp, ramp.swapaxes(0, 1)))
    sides = [0.45 * 512 / _slope(line) for line in (down.mean(1), across.mean(0))]
    if not all(crop - 0.5 < side < 4 * crop for side, crop in zip(sides, black.shape[1:], strict=True)):
        return None
    height, width = map(round, sides)

    # These leave each remainder by 4 for the crop, lying and standing.
    shapes = [(2 * height, 2 * (width + x) + 1)[:: (-1) ** x] for x in range(1, 5)]
    photos = [
        random.integers(256, size=(*shape, 3), dtype=np.uint8)
        for shape in [(23, 37), (6 * height, width + 3), *shapes]
    ]
    tests = [(torch.from_numpy(x)[None], made_of(x, x.shape[:2])) for x in photos]

    def error(candidate: Resizing) -> float:
        errors = []
        for x, expected in tests:
            errors.append(float((levels(candidate(x)[0]) - levels(expected)).abs().mean()))
            if not errors[-1] <= _TOLERANCE:
                return np.inf
        return sum(errors)

    choices = itertools.product(("shorter", "both", "exact"), (True, False), _FILTERS, _ARITHMETICS)
    known = black, white, None if keeps_colours else mixing, (height, width)
    best = min((Resizing(*known, *choice) for choice in choices), key=error)
    return best if error(best) < np.inf else None


def _slope(line: Tensor) -> float:
    """Without its ends, where the filter is cut off. It is NaN unless the line rises."""
    margin = min(3, len(line) // 4)
    values = line[margin : len(line) - margin].nan_to_num().numpy()
    slope = float(np.polyfit(np.arange(len(values)), values, 1)[0])
    return slope if slope > 0 else np.nan
