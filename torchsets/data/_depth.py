"""Bring an image with more than 8 bits in a channel down to 8, by the depth that its file declares."""

import io
import re
import sys
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from PIL.ExifTags import Base as Tag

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
    """Loaded. Call it before anything else loads the image, since Pillow then forgets how deep it was."""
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
    """None unless it holds the values. The limits of the type of number declare nothing."""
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
    """None once it is loaded."""
    if not image.tile:
        return None
    decoder, *_, settings = image.tile[0]
    return settings[-1] if decoder != "raw" else 65535 if image.mode == "I" else 255


def _file_of(image: Any) -> bytes:
    """Nothing once it is loaded, and for a later frame."""
    if not getattr(image, "tile", None) or image.format not in ("PNG", "TIFF") or image.tell():
        return b""
    image.fp.seek(0)
    return image.fp.read()


def _significant_bits(png: bytes) -> int | None:
    """From the chunk sBIT, which Pillow passes over."""
    found = re.search(rb"\0\0\0[\1-\4]sBIT([\1-\20])", png[: png.find(b"IDAT")])
    return found[1][0] if found else None


def _low_bytes(data: bytes, like: Image.Image) -> NDArray[Any]:
    """Pillow gives these if it is told the opposite order of bytes."""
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
