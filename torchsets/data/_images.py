"""Find image files, and read each as a photo viewer shows it."""

import importlib
import io
import os
import re
import sys
import threading
import warnings
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, BinaryIO, TypeGuard

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, UnidentifiedImageError
from PIL.ExifTags import Base as Tag
from PIL.JpegImagePlugin import JpegImageFile

_DARK, _DARK_FLOATS = 1 / 4, 1 / 16
"""If the brightest pixel is below this part of white, the file may hold fewer bits than it has room for."""
_OVERSHOOT = 0.25
"""How far floats may lie outside of 0 to 1, as after resampling."""
_SIGNED = 2
_REMEDY = (
    "convert it to 8 bits, or declare its range: by MaxSampleValue in a TIFF, by SMinSampleValue and "
    "SMaxSampleValue if that has floats or negative values, or by sBIT in a PNG"
)


def in_8_bits(image: Image.Image) -> Image.Image:
    """Load the image with 8 bits a channel. Call this first, since Pillow forgets the depth on loading."""
    is_grey = image.mode.startswith("I") or image.mode == "F"
    if not (is_grey or _is_deep_colour(image)):
        image.load()
        return image
    tags = dict(getattr(image, "tag_v2", {}))
    # Pillow scales a PPM by its maximum, which is so the only thing that it can declare.
    is_scaled = image.format == "PPM" and _ppm_maximum(image) != 65535
    data = _file_of(image)
    significant = _significant_bits(data) if image.format == "PNG" else None
    image.load()
    if image.mode == "F":
        levels = np.asarray(image)
        black, white = _range_of_floats(levels, tags)
    elif is_grey:
        levels = np.asarray(image)
        if tags and levels.dtype == np.int32 and _largest(tags, Tag.SampleFormat) != _SIGNED:
            levels = levels.view(np.uint32)  # Pillow has no unsigned type of 32 bits.
        black, white = (0, 65535) if is_scaled else _range_of_integers(levels, tags, significant)
    else:
        return _colour_in_8_bits(image, data, tags, significant)
    shown = _scaled(levels, black, white)
    return Image.fromarray(255 - shown if tags.get(Tag.PhotometricInterpretation) == 0 else shown)


def _colour_in_8_bits(
    image: Image.Image, data: bytes, tags: dict[int, Any], significant: int | None
) -> Image.Image:
    """Pillow keeps the high byte of each value, which is right if the file uses all 16 bits."""
    colours = 4 if image.mode == "CMYK" else 3
    high = np.asarray(image)
    brightest = int(high[..., :colours].max())
    has_low_bytes = data and tags.get(Tag.PlanarConfiguration) != 2
    if brightest >= (128 if has_low_bytes else 256 * _DARK):
        return image
    if not has_low_bytes:
        raise ValueError("it has 16 bits in each colour but would be nearly black; convert it to 8 bits")
    levels = high[..., :colours].astype(np.uint16) << 8 | _low_bytes(data, image)[..., :colours]
    black, white = _range_of_integers(levels, tags, significant)
    if white == 65535:
        return image.copy()  # A copy has no format, and so is not taken for deep again.
    shown = high.copy()
    shown[..., :colours] = _scaled(levels, black, white)
    if shown.shape[-1] > colours and (alpha := shown[..., -1]).max() <= white >> 8:
        alpha[:] = _scaled(alpha, 0, max(int(white) >> 8, 1)) if white > 255 else 255
    return Image.frombytes(image.mode, image.size, shown.tobytes())


def _range_of_integers(
    levels: NDArray[Any], tags: dict[int, Any], significant: int | None
) -> tuple[int, int]:
    """The values of black and of white."""
    least, most = int(levels.min()), int(levels.max())
    if least < 0:
        if declared := _declared_range(tags, least, most):
            return int(declared[0]), int(declared[1])
        raise ValueError(
            f"its values run from {least} to {most}, and it does not say which is black; {_REMEDY}"
        )
    bits = int(_largest(tags, Tag.BitsPerSample) or 16)
    room = bits - (_largest(tags, Tag.SampleFormat) == _SIGNED)
    if significant is not None and _is_widened(levels, significant):  # As the PNG standard has it.
        return 0, 65535
    ome = re.search(r'SignificantBits="(\d\d?)"', str(tags.get(Tag.ImageDescription)))
    maxima = (int(min(_largest(tags, tag), 2**32)) for tag in (Tag.MaxSampleValue, Tag.SMaxSampleValue))
    # Some programs give the image's own maximum, which stands for the depth that holds it.
    depths = [significant, ome and int(ome[1]), *(x.bit_length() for x in maxima)]
    fitting = [x for x in depths if x and most.bit_length() <= x <= room]
    if fitting and (min(fitting) <= 16 or most >= _DARK * 2 ** min(fitting)):
        return 0, 2 ** min(fitting) - 1
    room = 16 if room > 16 and most < 2**16 else room  # Pillow saves 16 bits as 32.
    is_dark = most < _DARK * 2**room and room > 12 and not (room == 16 and _is_widened(levels, 8))
    if most and (is_dark or most >= 2**room):
        raise ValueError(
            f"its values reach {most} in {bits} bits, and it does not say how many of those it uses, so it "
            f"would be nearly {'black' if is_dark else 'white'}; {_REMEDY}"
        )
    return 0, 2**room - 1


def _range_of_floats(levels: NDArray[Any], tags: dict[int, Any]) -> tuple[float, float]:
    least, most = float(levels.min()), float(levels.max())
    if not np.isfinite([least, most]).all():
        raise ValueError("some of its values are NaN or infinite; fill those in, and convert it to 8 bits")
    is_dark = 0 < most <= _DARK_FLOATS and not np.allclose(levels * 255, (levels * 255).round(), 0, 1e-3)
    if least >= -_OVERSHOOT and most <= 1 + _OVERSHOOT and not is_dark:
        return 0, 1
    if declared := _declared_range(tags, least, most):
        return declared
    raise ValueError(
        f"its values are floats from {least:g} to {most:g}, which would not be seen on a scale from 0 to 1, "
        f"and it declares no other; {_REMEDY}"
    )


def _declared_range(tags: dict[int, Any], least: float, most: float) -> tuple[float, float] | None:
    """The black and white that a TIFF declares, if its values fit. A type's own limits do not count."""
    black = _largest(tags, Tag.SMinSampleValue)
    white = _largest(tags, Tag.SMaxSampleValue) or _largest(tags, Tag.MaxSampleValue)
    return (black, white) if black <= least <= most <= white and 0 < white - black < 2**31 - 1 else None


def _scaled(levels: NDArray[Any], black: float, white: float) -> NDArray[np.uint8]:
    shown = np.empty(levels.shape, np.uint8)
    for start in range(0, len(levels), 256):  # The floats of all rows would take much memory.
        rows = slice(start, start + 256)
        values = levels[rows] - float(black) if black else levels[rows]
        shown[rows] = (values * (255 / (white - black))).round().clip(0, 255)
    return shown


def _is_widened(levels: NDArray[Any], bits: int) -> bool:
    """Whether these are values of so many `bits` that were shifted or stretched to 16."""
    found, shift = np.unique(levels).astype(np.int64), 16 - bits
    stretched = (found >> shift) * 65535 / (2**bits - 1)
    return bool((found % 2**shift == 0).all() or (np.abs(found - stretched) < 1).all())


def _largest(tags: dict[int, Any], tag: int) -> float:
    """A tag may have a value for each channel. It is 0 if it is absent, or no number."""
    values = np.ravel(tags.get(tag, 0))
    return float(np.nan_to_num(values.max())) if values.size and values.dtype.kind in "iuf" else 0


def _is_deep_colour(image: Image.Image) -> bool:
    if image.mode not in ("RGB", "RGBA", "CMYK"):
        return False
    tiles = getattr(image, "tile", None)
    if image.format == "TIFF":
        tags = dict(getattr(image, "tag_v2", {}))
        is_deep = _largest(tags, Tag.BitsPerSample) == 16
        if is_deep and tiles and ";16" not in tiles[0][3][0]:
            raise ValueError("Pillow misreads 16 bits in separate planes of colour; convert it to 8 bits")
        return is_deep
    if image.format == "PPM":
        return _ppm_maximum(image) == 65535
    return bool(image.format == "PNG" and tiles and ";16" in tiles[0][3])


def _ppm_maximum(image: Any) -> int | None:
    """The largest value that a PPM file declares, or None once it is loaded."""
    if not image.tile:
        return None
    decoder, *_, settings = image.tile[0]
    return settings[-1] if decoder != "raw" else 65535 if image.mode == "I" else 255


def _file_of(image: Any) -> bytes:
    """The bytes of a PNG or TIFF file. There are none once it is loaded, or for a later frame."""
    if not getattr(image, "tile", None) or image.format not in ("PNG", "TIFF") or image.tell():
        return b""
    image.fp.seek(0)
    return image.fp.read()


def _significant_bits(png: bytes) -> int | None:
    """The depth that a PNG declares in its chunk sBIT, which Pillow passes over."""
    found = re.search(rb"\0\0\0[\1-\4]sBIT([\1-\20])", png[: png.find(b"IDAT")])
    return found[1][0] if found else None


def _low_bytes(data: bytes, like: Image.Image) -> NDArray[Any]:
    """The low byte of each 16-bit value. Pillow returns those if it is told the opposite byte order."""
    opposite = {"B": "L", "L": "B", "N": "B" if sys.byteorder == "little" else "L"}

    def swapped(mode: str) -> str:
        return "RGBA" if mode == "LA;16B" else mode[:-1] + opposite[mode[-1]]

    image: Any = type(like)(io.BytesIO(data))  # type: ignore[call-arg]
    is_grey_with_alpha = image.tile[0][3] == "LA;16B"
    image.tile = [
        tile._replace(args=swapped(x) if isinstance(x := tile.args, str) else (swapped(x[0]), *x[1:]))
        for tile in image.tile
    ]
    return np.asarray(image)[..., [1, 1, 1] if is_grey_with_alpha else slice(None)]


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
    """Whether the suffix is that of an image, even of one that cannot be read."""
    suffix = Path(path).suffix.lower()
    return suffix in _OTHER_PHOTOS or Image.registered_extensions().get(suffix) in _FORMATS


def files_in(folder: Path, is_wanted: Callable[[Path], bool]) -> list[Path]:
    """The wanted files at any depth, in the order of their paths. Hidden files are passed over."""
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


def read_image(photo: Path | Packed, least: int | None = None) -> Image.Image:
    """Read a photo in RGB. Whatever is wrong with the file, it raises an `UnreadableImageError`.

    A JPEG is decoded at a half, a quarter or an eighth of its size, if each side keeps `least` pixels.
    """
    with _opened(photo) as image:
        if least and _is_reducible(image, least):
            image.draft(None, (least, least))
        elif _is_large(image):  # A JPEG can be decoded at the smaller size, and so is never held whole.
            image.draft(None, (image.width // _REDUCTION, image.height // _REDUCTION))
        shown = as_shown(image)
        return shown.reduce(_REDUCTION) if _is_large(shown) else shown


def reduced(image: Image.Image, least: int | None) -> Image.Image:
    """What `read_image` makes of a JPEG that is open but not yet decoded. The caller's image is unchanged."""
    if not (least and _is_reducible(image, least) and (file := image.fp) and image.tile and not image.tell()):
        return image
    file.seek(0)
    return read_image(Packed(Path("the JPEG"), file.read()), least)


def will_be_reduced(photo: Path | Packed, least: int) -> bool:
    """Whether `least` changes what `read_image` gives. Only the header is read."""
    with suppress(UnreadableImageError), _opened(photo) as image:
        return _is_reducible(image, least)
    return False


def _is_reducible(image: object, least: int) -> TypeGuard[JpegImageFile]:
    """One that its owner has reduced already has a `decoderconfig`."""
    return isinstance(image, JpegImageFile) and min(image.size) >= 2 * least and not image.decoderconfig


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
    """Put our limit in place of Pillow's for one image at a time. Pillow refuses at twice its setting."""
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
    """Ignore warnings of damaged EXIF and of many pixels. `catch_warnings` is not safe among threads."""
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
    """The image as a viewer shows it: upright, in 8-bit RGB, and on white where it is transparent."""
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
