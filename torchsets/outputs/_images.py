"""Find image files, and read each as a photo viewer shows it."""

import os
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from torchsets._core.errors import warn

_FORMATS = ("JPEG", "PNG", "WEBP", "TIFF", "BMP", "GIF", "PPM", "AVIF")
_UNREADABLE = {".heic", ".heif", ".jxl", ".jp2", ".dng", ".cr2", ".cr3", ".nef", ".arw", ".raf", ".orf"}
_SYSTEM_FOLDERS = ("__MACOSX", "@eaDir", "__pycache__")
_ENDINGS = (b"\xff\xd9", b"IEND\xaeB`\x82")
"""The last bytes of a whole JPEG and PNG."""


class UnreadableImageError(ValueError):
    pass


def is_image(path: str | os.PathLike[str]) -> bool:
    return Image.registered_extensions().get(Path(path).suffix.lower()) in _FORMATS


def images_in(folder: Path) -> list[Path]:
    """At any depth, in the order of their paths. Hidden and other files are passed over."""
    found, unreadable = [], []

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
            elif path.suffix.lower() in _UNREADABLE:
                unreadable.append(path)

    visit(folder, {folder.resolve()})
    if unreadable:
        warn(f"passing over {len(unreadable)} photos such as {unreadable[0]}; convert them to JPEG or PNG")
    return found


def read_image(path: Path) -> Image.Image:
    """In RGB. Whatever is wrong with the file is one kind of error, which names it."""
    try:
        formats = set(Image.registered_extensions().values()).intersection(_FORMATS)
        # Given a name, Pillow maps some rotated TIFFs into memory in the wrong shape.
        with path.open("rb") as file, Image.open(file, formats=sorted(formats)) as image:
            image.load()
            return as_shown(image)
    except Exception as error:  # Each decoder fails on a damaged file in ways of its own.
        cause = "its format is unknown" if isinstance(error, UnidentifiedImageError) else error
        raise UnreadableImageError(f"{path} cannot be read as an image ({cause})") from error


def fault_of(path: Path) -> str | None:
    """What is wrong with an empty file, or a JPEG or PNG that was cut short. Whole ones are not decoded."""
    try:
        with path.open("rb") as file:
            size = file.seek(0, os.SEEK_END)
            file.seek(max(size - 8, 0))
            tail = file.read()
        has_ending = Image.registered_extensions().get(path.suffix.lower()) in ("JPEG", "PNG")
        if not size or (has_ending and not tail.endswith(_ENDINGS)):
            read_image(path)  # Some cameras append data of their own.
    except (ValueError, OSError) as error:
        return str(error)
    return None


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
