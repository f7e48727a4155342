"""Find image files, and read each as a photo viewer shows it."""

import importlib
import io
import os
import re
import threading
import warnings
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, BinaryIO

from PIL import ExifTags, Image, UnidentifiedImageError

from torchsets.data._depth import in_8_bits

MAX_ASPECT_RATIO, MAX_PIXELS = 100, 300_000_000
_LARGE, _REDUCTION = 178_956_970, 4
"""An image with more pixels, which Pillow would refuse, is read at a quarter of its width and height."""
_ONE_LARGE_IMAGE = threading.Lock()
_PILLOWS_WARNINGS = ("ignore", None, Warning, re.compile(r"PIL\.(Image|TiffImagePlugin|JpegImagePlugin)$"), 0)
_HIDDEN_EXIF = b"Skip"
_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
"""What makes an image upright, by its EXIF orientation."""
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


@dataclass(frozen=True)
class Packed:
    """A photo from within another file. `path` is what to call it."""

    path: Path
    data: bytes | None


def is_image(path: str | os.PathLike[str]) -> bool:
    """By its suffix. It may be one that cannot be read."""
    suffix = Path(path).suffix.lower()
    return suffix in _OTHER_PHOTOS or Image.registered_extensions().get(suffix) in _FORMATS


def files_in(folder: Path, is_wanted: Callable[[Path], bool]) -> list[Path]:
    """At any depth, in the order of their paths. Hidden files are passed over."""
    found = []

    def visit(here: Path, above: set[Path]) -> None:
        for entry in sorted(os.scandir(here), key=lambda entry: entry.name):
            path = here / entry.name
            if entry.name.startswith(".") or entry.name in _SYSTEM_FOLDERS:
                continue
            if entry.is_dir():
                if (target := path.resolve()) not in above:  # A link may lead back up.
                    visit(path, above | {target})
            elif is_wanted(path):
                found.append(path)

    visit(folder, {folder.resolve()})
    return found


def read_image(photo: Path | Packed) -> Image.Image:
    """In RGB. Whatever is wrong with the file is one kind of error, which names it."""
    with _opened(photo) as image:
        if _is_large(image):  # A JPEG can be decoded at the smaller size, and so is never held whole.
            image.draft(None, (image.width // _REDUCTION, image.height // _REDUCTION))
        shown = as_shown(image)
        return shown.reduce(_REDUCTION) if _is_large(shown) else shown


def fault_of(path: Path) -> str | None:
    """What is wrong with a header, or with a JPEG or PNG that was cut short. Whole ones are not decoded."""
    try:
        with _opened(path) as image, path.open("rb") as file:
            file.seek(-8, os.SEEK_END)
            if image.format in ("JPEG", "MPO", "PNG") and not file.read().endswith(_ENDINGS):
                image.draft(None, (1, 1))
                image.load()  # Some cameras append data of their own.
    except UnreadableImageError as error:
        return str(error)
    return None


@contextmanager
def _opened(photo: Path | Packed) -> Iterator[Image.Image]:
    """The image with only its header read."""
    _register_plugins()
    path = photo.path if isinstance(photo, Packed) else photo
    suffix = path.suffix.lower()
    own = Image.registered_extensions().get(suffix)
    try:
        # Many raw photos would open as a TIFF, which is only their thumbnail.
        if own is None and suffix in _OTHER_PHOTOS:
            install = f"install {_OTHER_PHOTOS[suffix]}, or " if _OTHER_PHOTOS[suffix] else ""
            raise ValueError(f"Pillow has no plugin for {suffix}; {install}convert it to JPEG or PNG")
        if isinstance(photo, Packed) and photo.data is None:
            raise ValueError("its row holds no bytes; save the data set with its images embedded")
        formats = [x for x in (own if suffix in _OTHER_PHOTOS else None, *_FORMATS) if x and x in Image.OPEN]
        with ExitStack() as stack:
            stack.enter_context(_without_pillows_warnings())
            # Given a name, Pillow maps some rotated TIFFs into memory in the wrong shape.
            file = io.BytesIO(photo.data or b"") if isinstance(photo, Packed) else path.open("rb")
            stack.enter_context(file)
            try:
                image = _open(file, formats)
            except Image.DecompressionBombError:
                image = None
            if image is None or _is_large(image):
                stack.enter_context(_room_for_a_large_image())
                image = _open(file, formats)
            yield within_aspect_limit(stack.enter_context(image))
    except Exception as error:  # Each decoder fails on a damaged file in ways of its own.
        cause = "its format is unknown" if isinstance(error, UnidentifiedImageError) else error
        raise UnreadableImageError(f"{path} cannot be read as an image ({cause})") from error


def _open(file: BinaryIO, formats: list[str]) -> Image.Image:
    """Pillow reads EXIF with the header, and may give up on the whole file over it."""
    try:
        return Image.open(file, formats=formats)
    except (OSError, ValueError, RuntimeError, OverflowError):
        file.seek(0)
        data = bytearray(file.read())
        if data.startswith(b"\x89PNG") and (start := data.find(b"eXIf")) > 0:
            end = start + 4 + int.from_bytes(data[start - 4 : start])
            data[end : end + 4] = zlib.crc32(data[start:end]).to_bytes(4)
        elif (start := data.find(b"Exif")) > 0:
            data[start : start + 4] = _HIDDEN_EXIF
        else:
            raise
    image = Image.open(io.BytesIO(data), formats=formats)
    for _, segment in getattr(image, "applist", ()):  # Its orientation may yet be whole.
        if segment.startswith(_HIDDEN_EXIF):
            image.info["exif"] = b"Exif" + segment[4:]
    return image


def _is_large(image: Image.Image) -> bool:
    return image.width * image.height > _LARGE


@contextmanager
def _room_for_a_large_image() -> Iterator[None]:
    """One at a time, with our limit in place of Pillow's, which refuses at twice its setting."""
    with _ONE_LARGE_IMAGE:
        before, Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS, MAX_PIXELS // 2
        try:
            yield
        except Image.DecompressionBombError:
            raise ValueError(
                f"it is above the limit of {MAX_PIXELS // 10**6} megapixels, and could fill the memory; "
                "scale it down"
            ) from None
        finally:
            Image.MAX_IMAGE_PIXELS = before


@contextmanager
def _without_pillows_warnings() -> Iterator[None]:
    """Those of damaged EXIF and of many pixels. `warnings.catch_warnings` is not safe among threads."""
    filters: Any = warnings.filters
    filters.insert(0, _PILLOWS_WARNINGS)
    try:
        yield
    finally:
        with suppress(ValueError):  # The user may have reset the filters meanwhile.
            filters.remove(_PILLOWS_WARNINGS)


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
    with _without_pillows_warnings():
        shown, turn = in_8_bits(image), None
        with suppress(Exception):  # Damaged EXIF fails in many ways. A viewer then shows the photo unturned.
            turn = _TURNS.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    if shown.has_transparency_data:
        shown = Image.alpha_composite(Image.new("RGBA", shown.size, "white"), shown.convert("RGBA"))
    shown = shown if shown.mode == "RGB" else shown.convert("RGB")
    if turn is not None:
        shown = shown.transpose(turn)
        shown.info = {}  # Or it would be turned again.
    return shown
