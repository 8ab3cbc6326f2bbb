import io
import random
import struct
import zlib

import numpy as np
import pytest
from PIL import ExifTags, Image, ImageOps

from tailrace.worker.vision import images
from tailrace.worker.vision.images import CheckedImage, DecodeBudget, ImageError
from tests.support.vision import image, saved

FORMATS = ["PNG", "JPEG", "WEBP", "GIF"]
RED, WHITE = (255, 0, 0), (255, 255, 255)


def decode(data):
    opened = CheckedImage.open(3, data)
    image = opened.decode()
    assert (image.mode, image.size) == ("RGB", opened.size)
    return image


def plain(mode, colour):
    return Image.new(mode, (16, 8), colour)


def claiming(width, height):
    """A PNG whose header claims this size."""
    data = image()
    header = b"IHDR" + struct.pack(">II", width, height) + data[24:29]
    return data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:]


def with_scans(count):
    """A progressive JPEG that repeats its last scan."""
    data = saved(plain("L", 0), "JPEG", progressive=True)
    return data[:-2] + data[data.rindex(b"\xff\xda") : -2] * count + data[-2:]


def frames(format, **options):
    later = [plain("RGB", "blue")]
    return saved(plain("RGB", RED), format, save_all=True, append_images=later, **options)


COLOURS = {
    "grey": (saved(plain("L", 90), "JPEG"), (90, 90, 90)),
    "one bit": (saved(plain("1", 1)), WHITE),
    "16 bits": (saved(plain("I;16", 0x8000)), (128, 128, 128)),
    "16 bits, clear": (saved(plain("I;16", 0x8000), transparency=0x8000), WHITE),
    "palette": (saved(plain("P", RED)), RED),
    "palette, clear": (saved(plain("P", RED), "GIF", transparency=0), WHITE),
    "clear colour": (saved(plain("RGB", RED), transparency=RED), WHITE),
    "half clear": (saved(plain("RGBA", (255, 0, 0, 128))), (255, 127, 127)),
    "grey, clear": (saved(plain("LA", (0, 0))), WHITE),
    "WebP, clear": (saved(plain("RGBA", (0, 0, 0, 0)), "WEBP"), WHITE),
    "CMYK": (saved(plain("CMYK", (0, 255, 255, 0)), "JPEG"), RED),
    "animated GIF": (frames("GIF"), RED),
    "animated PNG": (frames("PNG"), RED),
    "animated WebP": (frames("WEBP", lossless=True), RED),
    "MPO": (frames("MPO"), RED),
    "damaged EXIF": (saved(plain("RGB", RED), "JPEG", exif=b"Exif\0\0nonsense"), RED),
}


@pytest.mark.parametrize("kind", COLOURS)
def test_every_kind_becomes_the_colour_that_a_viewer_shows(kind):
    data, colour = COLOURS[kind]
    assert decode(data).getpixel((4, 4)) == pytest.approx(colour, abs=2)


@pytest.mark.parametrize("format", ["PNG", "JPEG", "WEBP"])
@pytest.mark.parametrize("orientation", range(10))
def test_image_is_turned_upright(format, orientation):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    data = saved(decode(image()), format, exif=exif)
    assert np.array_equal(decode(data), ImageOps.exif_transpose(Image.open(io.BytesIO(data))))


def test_exif_behind_the_pixels_of_a_png_leaves_its_size_as_announced():
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    data = saved(plain("RGB", RED), exif=exif)
    start, end = data.index(b"eXIf") - 4, data.index(b"IDAT") - 4
    assert decode(data[:start] + data[end:-12] + data[start:end] + data[-12:]).size == (16, 8)


@pytest.mark.parametrize(
    ("data", "reason"),
    [
        (b"", "not a PNG"),
        (b"<svg xmlns='http://www.w3.org/2000/svg'/>", "not a PNG"),
        (image(format="BMP"), "not a PNG"),
        (image(format="TIFF"), "not a PNG"),
        (claiming(8193, 8192), "more than 67,108,864 pixels"),
        (claiming(100_000, 100_000), "more than 67,108,864 pixels"),
        (image(size=(1, 201)), "200 times"),
        (with_scans(1000), "more than 1000 scans"),
    ],
    ids=range(8),
)
def test_header_alone_refuses(data, reason):
    with pytest.raises(ImageError, match=f"Image 3.*{reason}"):
        CheckedImage.open(3, data)


@pytest.mark.parametrize("format", FORMATS)
def test_half_a_file_is_refused(format):
    data = image(size=(200, 200), format=format)
    with pytest.raises(ImageError, match=r"Image 3 .*damaged"):
        decode(data[: len(data) // 2])


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("format", FORMATS)
def test_damage_gives_an_image_or_an_image_error(format):
    generator, whole, refused = random.Random(0), image(format=format), 0
    for _ in range(100):
        data = bytearray(whole)
        for _ in range(3):
            data[generator.randrange(min(200, len(data)))] = generator.randrange(256)
        try:
            decode(bytes(data))
        except ImageError:
            refused += 1
    assert refused


def _chunk(kind, content):
    body = kind + content
    return struct.pack(">I", len(content)) + body + struct.pack(">I", zlib.crc32(body))


@pytest.mark.parametrize(
    ("format", "at", "filling"),
    [
        ("JPEG", 2, b"\xff"),
        ("JPEG", 2, b"\xff\xe1\x00\x48Exif\0\0" + bytes(64)),
        ("PNG", 33, _chunk(b"iCCP", b"p\0\0" + zlib.compress(bytes(10**6)))),
        ("PNG", -12, _chunk(b"iCCP", b"p\0\0" + zlib.compress(bytes(10**6)))),
    ],
    ids=["padding", "segments", "profiles", "profiles behind the pixels"],
)
def test_endless_metadata_is_refused_when_its_time_is_up(monkeypatch, format, at, filling):
    def check(data):
        budget = DecodeBudget()
        return CheckedImage.open(3, data, budget).decode(budget)

    data = saved(plain("RGB", RED), format)
    assert check(data[:at] + filling + data[at:]).size == (16, 8)
    monkeypatch.setattr(images, "SECONDS", 0.02)
    with pytest.raises(ImageError, match=r"^Image 3 takes too long"):
        check(data[:at] + filling * (2**24 // len(filling)) + data[at:])


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("format", ["PNG", "WEBP"])
def test_metadata_that_is_read_at_once_and_parsed_slowly_is_refused(format):
    fractions = 10**6
    orientation = struct.pack("<4sIHHHIII", b"II*\0", 8, 1, 0x112, 5, fractions, 26, 0)
    data = saved(plain("RGB", RED), format, exif=orientation + b"\1" * 8 * fractions)
    with pytest.raises(ImageError, match="takes too long"):
        CheckedImage.open(1, data, DecodeBudget())


def test_largest_png_in_the_usual_small_chunks_is_read():
    data = saved(plain("RGB", RED), "PNG")
    data = data[:33] + _chunk(b"IDAT", b"") * (32 * 2**20 // 8192) + data[33:]
    assert CheckedImage.open(1, data, budget := DecodeBudget()).decode(budget).size == (16, 8)
