"""Find photos that were saved again or resized, from thumbnails of the model's input."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchsets._core.grouping import Array, components, is_beyond_chance

_GREY, _COLOUR = 16, 4
"""The sides of the two thumbnails, in patches."""
_LUMA = (0.299, 0.587, 0.114)
_NEIGHBOURS, _PAIRS_AT_ONCE = 12, 2**14
_CROWD = 3
"""With so many other photos of the same scene, a photo is taken to be from a fixed camera."""


def thumbnails(x: Any) -> Tensor | None:
    """[B, 304] on the CPU: 16 × 16 grey patches and 4 × 4 coloured ones. None unless `x` holds images."""
    x = x.get("pixel_values") if isinstance(x, Mapping) else x
    if not (isinstance(x, Tensor) and x.ndim == 4 and x.shape[1] in (1, 3) and min(x.shape[2:]) >= _GREY):
        return None
    x = x.detach().float()
    down, across = (_averaging(side).to(x.device) for side in x.shape[2:])
    small = (down @ (x @ across.T)).float().cpu().expand(-1, 3, -1, -1)
    grey = (small * small.new_tensor(_LUMA)[:, None, None]).sum(1)
    colour = torch.nn.functional.avg_pool2d(small, _GREY // _COLOUR)
    return torch.cat([grey.flatten(1), colour.flatten(1)], 1).nan_to_num().clamp(-6e4, 6e4).half()


def photo_groups(thumbs: Tensor) -> Array:
    """A number [n] for each of the `thumbnails`, which is the same for the versions of one photo.

    Each photo is compared with its nearest few by the coarse shape, which takes about n log n steps. Two
    match if every patch agrees. Distinct frames of a fixed camera can match by chance, so matches within
    such a crowd count only if the sizes of their groups show that chance did not make them.
    """
    from scipy.fft import dctn  # Slow to import.
    from scipy.spatial import KDTree

    patches = thumbs.numpy().astype(np.float32)
    grey, count = patches[:, : _GREY**2], len(patches)
    contrast = grey.std(1)
    shapes = dctn(grey.reshape(-1, _GREY, _GREY), axes=(1, 2))[:, :3, :3].reshape(count, -1)[:, 1:]
    # A tree cannot divide equal points, so a slight jitter keeps them apart.
    shapes = shapes / np.maximum(contrast, 1e-6)[:, None] + np.random.default_rng(0).normal(
        0, 1e-3, (count, 8)
    )
    near = KDTree(shapes).query(shapes, range(1, min(_NEIGHBOURS + 1, count) + 1), eps=1)[1]
    pairs = np.stack([np.repeat(np.arange(count), near.shape[1]), near.ravel()])
    starts = range(0, pairs.shape[1], _PAIRS_AT_ONCE)
    same_photo, same_scene = np.concatenate(
        [_compared(patches, contrast, *pairs[:, start : start + _PAIRS_AT_ONCE]) for start in starts], 1
    )
    groups = components(count, pairs[:, same_photo])
    sizes = np.bincount(groups)
    others = (same_scene & (groups[pairs[0]] != groups[pairs[1]])).reshape(near.shape).sum(1)
    in_crowd = (np.bincount(groups, others >= _CROWD) > 0) | (sizes > _NEIGHBOURS)
    if is_beyond_chance(sizes[in_crowd]):
        return groups
    if is_beyond_chance(sizes):  # Where copies abound, they are the likelier cause of a match.
        in_crowd = sizes > _NEIGHBOURS
    return np.where(in_crowd[groups], len(sizes) + np.arange(count), groups)


def _compared(patches: Array, contrast: Array, one: Array, other: Array) -> Array:
    """[2, P]: whether each pair is the same photo, and whether it shows the same scene.

    Gaps are in units of the photos' contrast. Saving or resizing spreads small gaps over the whole photo,
    while a moved object makes a few gaps that are far above the rest.
    """
    scale = np.maximum(np.maximum(contrast[one], contrast[other]), 1e-6)
    grey, colour = np.split(np.abs(patches[one] - patches[other]) / scale[:, None], [_GREY**2], 1)
    typical, largest = np.sqrt(np.square(grey).mean(1)), grey.max(1)
    same_photo = (typical <= 0.2) & (largest <= np.clip(7.5 * typical, 0.05, 0.8)) & (colour.max(1) <= 0.6)
    return np.stack([same_photo, (typical <= 0.3) | ((grey <= 0.1).mean(1) > 0.5)])


def _averaging(side: int) -> Tensor:
    """[16, side]: how much of each patch a pixel makes up."""
    pixels = torch.arange(side + 1, device="cpu") * _GREY / side
    return (pixels - torch.arange(_GREY, device="cpu")[:, None]).clamp(0, 1).diff()
