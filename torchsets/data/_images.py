"""Find image files, and read each as a photo viewer shows it."""

import importlib
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

MAX_ASPECT_RATIO = 100
_FORMATS = ("JPEG", "PNG", "WEBP", "TIFF", "BMP", "GIF", "PPM", "AVIF", "HEIF", "JXL", "JPEG2000")
_PLUGINS = ("pillow_heif.HeifImagePlugin", "pi_heif.HeifImagePlugin", "pillow_jxl", "pillow_avif")
"""Modules that add a format to Pillow when they are imported."""
_RAW = ".3fr .arw .cr2 .cr3 .crw .dng .erf .iiq .mrw .nef .nrw .orf .pef .raf .rw2 .rwl .sr2 .srw .x3f"
_OTHER_PHOTOS = (
    dict.fromkeys([".heic", ".heif", ".hif"], "pillow-heif")
    | {".jxl": "pillow-jxl-plugin", ".avif": "pillow-avif-plugin"}
    | dict.fromkeys(f"{_RAW} .dcm .dib .exr .jxr .mpo .pcx .qoi .tga".split(), "")
)
"""Suffixes that mean a photo whether or not Pillow reads it, each with a package that lets it."""
_SYSTEM_FOLDERS = ("__MACOSX", "@eaDir", "__pycache__")
_ENDINGS = (b"\xff\xd9", b"IEND\xaeB`\x82")
"""The last bytes of a whole JPEG and PNG."""


class UnreadableImageError(ValueError):
    pass


def is_image(path: str | os.PathLike[str]) -> bool:
    """By its suffix. It may be one that cannot be read."""
    suffix = Path(path).suffix.lower()
    return suffix in _OTHER_PHOTOS or Image.registered_extensions().get(suffix) in _FORMATS


def images_in(folder: Path) -> list[Path]:
    """At any depth, in the order of their paths. Hidden and other files are passed over."""
    found = []

    def visit(here: Path, above: set[Path]) -> None:
        for entry in sorted(os.scandir(here), key=lambda entry: entry.name):
            path = here / entry.name
            if entry.name.startswith(".") or entry.name in _SYSTEM_FOLDERS:
                continue
            if entry.is_dir():
                if (target := path.resolve()) not in above:  # A link may lead back up.
                    visit(path, above | {target})
            elif is_image(path):
                found.append(path)

    visit(folder, {folder.resolve()})
    return found


def read_image(path: Path) -> Image.Image:
    """In RGB. Whatever is wrong with the file is one kind of error, which names it."""
    with _opened(path) as image:
        image.load()
        return as_shown(image)


def fault_of(path: Path) -> str | None:
    """What is wrong with a header, or with a JPEG or PNG that was cut short. Whole ones are not decoded."""
    try:
        with _opened(path) as image, path.open("rb") as file:
            file.seek(-8, os.SEEK_END)
            if image.format in ("JPEG", "MPO", "PNG") and not file.read().endswith(_ENDINGS):
                image.load()  # Some cameras append data of their own.
    except UnreadableImageError as error:
        return str(error)
    return None


@contextmanager
def _opened(path: Path) -> Iterator[Image.Image]:
    """The image with only its header read."""
    _register_plugins()
    suffix = path.suffix.lower()
    own = Image.registered_extensions().get(suffix)
    try:
        # Many raw photos would open as a TIFF, which is only their thumbnail.
        if own is None and suffix in _OTHER_PHOTOS:
            install = f"install {_OTHER_PHOTOS[suffix]}, or " if _OTHER_PHOTOS[suffix] else ""
            raise ValueError(f"Pillow has no plugin for {suffix}; {install}convert it to JPEG or PNG")
        formats = [x for x in (own if suffix in _OTHER_PHOTOS else None, *_FORMATS) if x and x in Image.OPEN]
        # Given a name, Pillow maps some rotated TIFFs into memory in the wrong shape.
        with path.open("rb") as file, Image.open(file, formats=formats) as image:
            yield within_aspect_limit(image)
    except Exception as error:  # Each decoder fails on a damaged file in ways of its own.
        cause = "its format is unknown" if isinstance(error, UnidentifiedImageError) else error
        raise UnreadableImageError(f"{path} cannot be read as an image ({cause})") from error


@cache
def _register_plugins() -> None:
    for plugin in _PLUGINS:
        with suppress(ImportError):
            importlib.import_module(plugin)


def within_aspect_limit(image: Image.Image) -> Image.Image:
    if max(image.size) > MAX_ASPECT_RATIO * min(image.size):
        raise ValueError(
            f"the image has {image.width} x {image.height} pixels, above the limit of {MAX_ASPECT_RATIO} "
            "to 1 for the aspect ratio, so scaling it for the model could fill the memory; crop it"
        )
    return image


def as_shown(image: Image.Image) -> Image.Image:
    """Upright, in 8-bit RGB, and on white where it is transparent."""
    if not isinstance(image, Image.Image):
        raise TypeError(f"expected a PIL image, got a {type(image).__name__}; open one with PIL.Image.open")
    if image.getexif():
        image = ImageOps.exif_transpose(image)
    if image.mode.startswith("I") or image.mode == "F":  # Pillow's own conversion would clip, and not scale.
        levels = np.asarray(image) * (255 if image.mode == "F" else 1 / 257)
        image = Image.fromarray(levels.round().clip(0, 255).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")
