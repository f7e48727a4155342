"""Deep images, damaged EXIF and very large photos."""

import io
import struct
import warnings
import zlib
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, features

from torchsets.data import _images
from torchsets.data._images import UnreadableImageError, as_shown, fault_of, read_image

pytestmark = pytest.mark.usefixtures("in_tmp")

COLOUR = np.random.default_rng(0).random((12, 20, 3))
GREY = COLOUR[..., 0]
MAX, S_MIN, S_MAX = 281, 340, 341


def tiff(values, dtype, tags=(), deflate=False, bits=None):
    """Pillow writes neither deep colour nor unsigned 32 bits."""
    x, order = np.asarray(values).astype(dtype), ">" if dtype[0] == ">" else "<"
    data = x.tobytes()
    if bits == 12:
        data = np.packbits(np.unpackbits(x.astype(">u2")[..., None].view("u1"), -1)[..., 4:]).tobytes()
    data = zlib.compress(data) if deflate else data
    all_tags = {256: 20, 257: 12, 258: bits or 8 * x.itemsize, 259: 8 if deflate else 1, 262: x.ndim - 1}
    all_tags |= {273: 8, 277: x[0, 0].size, 278: 12, 279: len(data), 339: " uif".index(x.dtype.kind)}
    entries = [
        struct.pack(order + "HHIf", tag, 11, 1, value)
        if isinstance(value, float)
        else struct.pack(order + "HHIHH", tag, 3, 1, value, 0)
        for tag, value in sorted((all_tags | dict(tags)).items())
    ]
    head = (b"MM" if order == ">" else b"II") + struct.pack(order + "HI", 42, 8 + len(data))
    return head + data + struct.pack(order + "H", len(entries)) + b"".join(entries) + bytes(4)


def chunk(name, data):
    return struct.pack(">I", len(data)) + name + data + struct.pack(">I", zlib.crc32(name + data))


def png(values, significant=None):
    x = np.asarray(values).astype(">u2")
    channels = x[0, 0].size
    header = chunk(b"IHDR", struct.pack(">IIBB3x", 20, 12, 16, {1: 0, 2: 4, 3: 2, 4: 6}[channels]))
    depth = chunk(b"sBIT", bytes([significant] * channels)) if significant else b""
    rows = chunk(b"IDAT", zlib.compress(b"".join(b"\0" + row.tobytes() for row in x)))
    return b"\x89PNG\r\n\x1a\n" + header + depth + rows + chunk(b"IEND", b"")


def saved(image, kind, **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def read(data):
    Path("a.png").write_bytes(data)
    assert fault_of(Path("a.png")) is None
    return np.asarray(as_shown(read_image(Path("a.png"))))  # A model's preprocess shows it once more.


def opaque(values, alpha):
    return np.dstack([values, np.full(GREY.shape, alpha)])


TWELVE = Image.fromarray((GREY * 4095).astype("u2"))
READ = {
    "12 in 16": (tiff(GREY * 4095, "u2", {MAX: 4095}), GREY),
    "big-endian": (tiff(GREY * 1023, ">u2", {MAX: 1023}, deflate=True), GREY),
    "its own maximum": (tiff(GREY * 3000, "u2", {MAX: 3000}), GREY * 3000 / 4095),
    "a stale maximum": (tiff(GREY * 65535, "u2", {MAX: 255}), GREY),
    "packed 12": (tiff(GREY * 4095, "u2", bits=12), GREY),
    "OME": (saved(TWELVE, "TIFF", description='<Pixels SignificantBits="12">'), GREY),
    "white is zero": (tiff(GREY * 65535, "u2", {262: 0}), 1 - GREY),
    "declared dark": (tiff(GREY * 4095, "u2", {MAX: 65535}), GREY / 16),
    "widened dark": (png((GREY * 20).round() * 257), GREY * 20 / 255),
    "black": (png(GREY * 0), GREY * 0),
    "unsigned 32": (tiff(GREY * (2**32 - 1), "u4"), GREY),
    "signed 32": (tiff(GREY * (2**31 - 1), "i4"), GREY),
    "16 in 32": (tiff(GREY * 65535, "i4"), GREY),
    "8 in 32": (tiff(GREY * 255, "i4", {MAX: 255}), GREY),
    "negative": (tiff(GREY * 2000 - 1000, "i2", {S_MIN: -1000.0, S_MAX: 1000.0}), GREY),
    "floats": (tiff(GREY, "f4"), GREY),
    "declared floats": (tiff(GREY * 900, "f4", {S_MAX: 900.0}), GREY),
    "colour": (tiff(COLOUR * 65535, "u2"), COLOUR),
    "12 in colour": (tiff(COLOUR * 4095, "u2", {MAX: 4095}), COLOUR),
    "15 in colour": (tiff(COLOUR * 32767, "u2", {MAX: 32767}), COLOUR),
    "dark colour": (tiff(COLOUR * 4095, "u2", {MAX: 65535}), COLOUR / 16),
    "12 in deflated colour": (tiff(COLOUR * 4095, ">u2", {MAX: 4095}, deflate=True), COLOUR),
    "sBIT": (png(GREY * 4095, 12), GREY),
    "sBIT, shifted": (png((GREY * 4095).round() * 16, 12), GREY),
    "sBIT, shifted and dark": (png((GREY * 200).round() * 16, 12), GREY * 200 / 4095),
    "sBIT in colour": (png(COLOUR * 1023, 10), COLOUR),
    "sBIT with alpha": (png(opaque(COLOUR * 4095, 4095), 12), COLOUR),
    "sBIT in grey with alpha": (png(opaque(GREY * 4095, 65535), 12), GREY),
    "PGM": (b"P5 20 12 4095 " + (GREY * 400).astype(">u2").tobytes(), GREY * 400 / 4095),
}
REFUSED = {
    "12 in 16": (tiff(GREY * 4095, "u2"), "in 16 bits.*nearly black.*MaxSampleValue"),
    "14 in a PNG": (png(GREY * 16383), "nearly black"),
    "12 in colour": (png(COLOUR * 4095), "nearly black"),
    "12 in a PPM": (b"P6 20 12 65535 " + (COLOUR * 4095).astype(">u2").tobytes(), "nearly black"),
    "8 in 32": (tiff(GREY * 255, "i4"), "in 32 bits.*nearly black"),
    "24 in 32": (tiff(GREY * 2**24, "u4"), "nearly black"),
    "negative": (tiff(GREY * 2000 - 1000, "i2"), "which is black"),
    "large floats": (tiff(GREY * 255, "f4"), "floats from"),
    "small floats": (tiff(GREY / 100, "f4"), "floats from"),
    "NaN": (tiff(np.where(GREY > 0.5, np.nan, GREY), "f4"), "NaN"),
}


@pytest.mark.parametrize("name", READ)
def test_a_deep_image_is_scaled_by_its_declared_depth(name):
    data, expected = READ[name]
    assert np.abs(read(data) - 255 * np.atleast_3d(expected)).max() <= 1.1
    assert np.array_equal(as_shown(Image.open(io.BytesIO(data))), read(data))


@pytest.mark.parametrize("name", REFUSED)
def test_a_deep_image_without_a_known_range_is_refused(name):
    with pytest.raises(UnreadableImageError, match=f"a.png .*{REFUSED[name][1]}"):
        read(REFUSED[name][0])


def test_all_16_bits_give_the_pixels_that_predictors_were_calibrated_on():
    levels = (COLOUR * 65535).astype("u2")
    assert np.array_equal(read(png(levels)), levels >> 8)
    assert np.array_equal(read(png(levels[..., 0]))[..., 0], (levels[..., 0] / 257).round())


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "AVIF"])
def test_no_damage_to_its_exif_keeps_a_photo_from_being_read(kind):
    assert features.check("avif")
    exif = Image.Exif()
    exif.update({0x112: 6, 0x11A: 72.0, 0x128: 2, 0x10F: "A maker"})
    exif.get_ifd(0x8769)[0x9003] = "2020:01:01 00:00:00"
    whole = saved(Image.fromarray((COLOUR * 255).astype("u1")), kind, exif=exif.tobytes())
    upright, start, filters = read(whole), whole.index(b"MM\0*"), list(warnings.filters)
    found = [
        read(whole[:at] + damage + whole[at + 1 :])
        for at in range(start, start + 60)
        for damage in (b"\1", b"\xff")
    ]
    assert all(np.array_equal(x, upright) or np.array_equal(x, np.rot90(upright)) for x in found)
    assert sum(x.shape == (20, 12, 3) for x in found) > 60 and warnings.filters == filters


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("kind", ["JPEG", "PNG", "TIFF"])
def test_a_large_photo_is_read_smaller_up_to_a_limit(kind, monkeypatch):
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 500)
    monkeypatch.setattr(_images, "_LARGE", 1000)
    monkeypatch.setattr(_images, "MAX_PIXELS", 2000)
    shapes = [read(saved(Image.new("RGB", (40, x)), kind)).shape[:2] for x in (24, 48)]
    assert shapes == [(24, 40), (12, 10)] and Image.MAX_IMAGE_PIXELS == 500
    Image.new("RGB", (40, 52)).save("b.png", kind)
    assert "megapixels" in fault_of(Path("b.png")) and Image.MAX_IMAGE_PIXELS == 500


def test_the_header_of_a_200_megapixel_photo_passes():
    data = saved(Image.new("L", (8, 8)), "JPEG")
    at = data.index(b"\xff\xc0") + 5
    Path("a.jpg").write_bytes(data[:at] + struct.pack(">HH", 12240, 16320) + data[at + 4 :])
    assert fault_of(Path("a.jpg")) is None and read_image(Path("a.jpg")).size == (4080, 3060)
