"""The image of a row: a link to its file, or a small copy where the user asks for one."""

import base64
import io
import os
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import quote

import torch
from PIL import Image, ImageOps
from torch.utils.data import DataLoader, SequentialSampler, default_collate

from torchsets._core import checks, files
from torchsets.data._images import as_shown, is_image, read_image
from torchsets.data._loaders import is_indexed, iterates_plainly
from torchsets.data._shards import Unpacker

_SIDE = 160
_BROWSERS_SHOW = {".apng", ".avif", ".bmp", ".gif", ".jfif", ".jpe", ".jpeg", ".jpg", ".png", ".webp"}


@dataclass(frozen=True)
class Photo:
    """The URLs of what a browser can show, and of the file that a click opens. One of them may be None."""

    source: str | None
    link: str | None = None


class Photos:
    """From `images` if given; else from the rows' files, or from the data set of a loader that keeps order.

    Only `images` and `embed` put pixels into the `page`. Without them, it links to the files.

    Attributes:
        count: how many rows, from the first, may have one.
    """

    def __init__(self, images: Any, data: Any, paths: Any, page: files.Name, embed: bool) -> None:
        self._page, self._embed, self._unpack = page, embed, Unpacker()
        if embed and images is None and paths is None and _keeps_order(data):
            with suppress(ValueError, TypeError):  # Its inputs need be no images.
                images = _as_picture(data.dataset[0]) and data.dataset
        self._images: Any = None if images is False else images
        self._paths: Any = None if images is False else paths
        self.count = len(next((x for x in (self._images, self._paths) if x is not None), ()))
        if self._images is not None and self.count:
            _as_picture(self._images[0])

    def __call__(self, row: int) -> Photo | None:
        """None where there is no image, or its file is gone."""
        if row >= self.count:
            return None
        if self._images is None and not self._embed:
            return _linked(Path(self._paths[row]), Path(self._page))
        try:
            if self._images is None:
                image = read_image(self._unpack(Path(self._paths[row])))
            else:
                image = _as_picture(self._images[row])
        except ValueError:
            return None
        method = Image.Resampling.NEAREST if max(image.size) < _SIDE / 2 else Image.Resampling.LANCZOS
        file = io.BytesIO()
        ImageOps.contain(image, (_SIDE, _SIDE), method).save(file, "JPEG", quality=85)
        return Photo(f"data:image/jpeg;base64,{base64.b64encode(file.getvalue()).decode()}")


def _linked(photo: Path, page: Path) -> Photo | None:
    if not (is_image(photo) and photo.is_file()):
        return None
    folder, way = page.resolve().parent, files.relative_path(photo, page.parent)
    if (folder / way).resolve() != photo.resolve():  # From within a linked folder, .. leads elsewhere.
        way = files.relative_path(photo.parent.resolve() / photo.name, folder)
    url = quote(os.fsencode(way))
    return Photo(url if photo.suffix.lower() in _BROWSERS_SHOW else None, url)


def _keeps_order(data: Any) -> bool:
    is_plain = isinstance(data, DataLoader) and is_indexed(data) and iterates_plainly(data)
    is_in_order = is_plain and isinstance(data.sampler, SequentialSampler) and data.batch_size is not None
    return is_in_order and data.collate_fn is default_collate


def _as_picture(item: Any) -> Image.Image:
    """A tensor is stretched to its own range, so a normalised one will do."""
    item = item[0] if isinstance(item, tuple) else item
    if isinstance(item, Image.Image):
        return as_shown(item)
    x = checks.tensor("images", item).detach().cpu().float()
    if x.ndim != 3 or x.shape[0] not in (1, 3):
        raise ValueError(f"images must each have the shape [C, H, W], with C 1 or 3; got {list(x.shape)}")
    x = (x - x.min()) / (x.max() - x.min()).clamp(min=torch.finfo(x.dtype).tiny)
    return Image.fromarray((255 * x).round().byte().expand(3, -1, -1).permute(1, 2, 0).numpy())
