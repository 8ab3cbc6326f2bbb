"""A client's bytes as upright RGB pixels, or a reason why not."""

from __future__ import annotations

import hashlib
import io
import itertools
import math
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError

from tailrace.worker.utils.budget import checkpoint

MAX_PIXELS = 8192 * 8192
MAX_ASPECT = 200
MAX_SCANS = 1000  # Of a JPEG. Each is a pass over all the pixels, and may take only ten bytes.
SECONDS = 2.0  # Of processor time for a request's files, apart from their pixels.

_SECONDS_PER_PIXEL = 250e-9  # Several times what the slowest format takes.
_MAX_STEPS = 2**20  # Calls and returns in reading one file. A PNG takes 50 for each of its chunks.
_STEPS_PER_CHECK = 64
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF")  # JPEG's reader also opens MPO.
_START_OF_SCAN = b"\xff\xda"  # Compressed pixels never hold it.
_TOO_LARGE = f"has more than {MAX_PIXELS:,} pixels; scale it down"
_TURNS = {  # By EXIF orientation. From 5 on, width and height change places.
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


class ImageError(ValueError):
    """An image that cannot be used. The request is at fault, and the message is for its client."""

    def __init__(self, number: int, complaint: str) -> None:
        super().__init__(f"Image {number} {complaint}")
        self.number = number


class ImageSize(NamedTuple):
    """A width and a height."""

    width: int
    height: int


class _TooSlow(BaseException):
    """It is no `Exception`, as Pillow takes those for damaged metadata, and reads on."""


class DecodeBudget:
    """A thread's time for reading files: Pillow walks any amount of metadata, in Python."""

    def __init__(self) -> None:
        Image.init()  # Or its imports would count, and could be cut short.
        self.ends = time.thread_time() + SECONDS

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Stops the reading of one file, at whichever call finds that it has gone on too long."""
        steps = itertools.count()

        def watch(*_: object) -> None:
            step = next(steps)
            if step % _STEPS_PER_CHECK == 0 and (
                step > _MAX_STEPS or time.thread_time() > self.ends
            ):
                raise _TooSlow

        profiler = sys.getprofile()
        sys.setprofile(watch)
        try:
            yield
        finally:
            sys.setprofile(profiler)


@dataclass(frozen=True)
class CheckedImage:
    """An image's file, with its header checked. It holds no pixels, and so little memory."""

    number: int  # In its request, from 1.
    data: bytes = field(repr=False)
    digest: bytes
    size: ImageSize  # Once upright.

    @classmethod
    def open(cls, number: int, data: bytes, budget: DecodeBudget | None = None) -> CheckedImage:
        """Reads the header alone, which is as slow as its author wants it to be."""
        with _opened(number, data, budget) as image:
            width, height = image.size
            orientation = _orientation(image)
            scans = data.count(_START_OF_SCAN) if image.format in ("JPEG", "MPO") else 0
        if width * height > MAX_PIXELS:
            raise ImageError(number, f"is {width}x{height}, so it {_TOO_LARGE}")
        if max(width, height) > MAX_ASPECT * min(width, height):
            raise ImageError(
                number,
                f"is {width}x{height}, with one side more than {MAX_ASPECT} times the other; "
                "crop or pad it",
            )
        if scans > MAX_SCANS:
            raise ImageError(number, f"has more than {MAX_SCANS} scans; save it as a plain JPEG")
        size = ImageSize(height, width) if orientation >= 5 else ImageSize(width, height)
        return cls(number, data, hashlib.sha256(data).digest(), size)

    def decode(self, budget: DecodeBudget | None = None) -> Image.Image:
        """The first frame, on white where it is transparent."""
        if budget:
            budget.ends += math.prod(self.size) * _SECONDS_PER_PIXEL
        with _opened(self.number, self.data, budget) as image:
            orientation = _orientation(image)  # As in `open`, before loading finds more metadata.
            image.load()
            flat = _flatten(image)
        return flat.transpose(_TURNS[orientation]) if orientation in _TURNS else flat


@contextmanager
def _opened(number: int, data: bytes, budget: DecodeBudget | None) -> Iterator[Image.Image]:
    checkpoint()
    try:
        with budget.watching() if budget else nullcontext():
            yield Image.open(io.BytesIO(data), formats=_FORMATS)
    except _TooSlow:
        raise ImageError(number, "takes too long to read; save it without metadata") from None
    except UnidentifiedImageError as error:
        raise ImageError(
            number,
            "is not a PNG, JPEG, WebP or GIF file, or its header is damaged; "
            "send it in one of those formats",
        ) from error
    except (Image.DecompressionBombError, Image.DecompressionBombWarning) as error:
        raise ImageError(number, _TOO_LARGE) from error
    except MemoryError:
        raise
    except Exception as error:  # Pillow's readers raise whatever the damage leads them to.
        complaint = f"is damaged or cut short ({error}); send the whole file"
        raise ImageError(number, complaint) from error


def _orientation(image: Image.Image) -> int:
    with suppress(Exception):  # Viewers show an image whose metadata is damaged.
        # PNG's own method would decode the pixels, to look for metadata behind them.
        orientation = Image.Image.getexif(image).get(ExifTags.Base.Orientation)
        if orientation in _TURNS:
            return int(orientation)
    return 1


def _flatten(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I"):  # 16 bits of grey, which `convert` would clip and not scale.
        deep = np.asarray(image)
        grey = (deep >> 8).astype(np.uint8)
        if (clear := image.info.get("transparency")) is not None:
            grey[deep == clear] = 255
        image = Image.fromarray(grey)
    if not image.has_transparency_data:
        return image if image.mode == "RGB" else image.convert("RGB")
    if image.mode != "RGBA":
        image = image.convert("RGBA")
    white = Image.new("RGB", image.size, "white")
    white.paste(image, mask=image)
    return white
