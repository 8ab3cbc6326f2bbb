"""Encodes a prompt's images in the engine's thread, a short while at a time between steps."""

import math
import time
from bisect import bisect_left, bisect_right
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass

import torch
from PIL import Image
from torch import Tensor

from tailrace.kernels.interface.backend import AXES, ForwardBatch
from tailrace.worker.utils.memory import LRUCache
from tailrace.worker.vision.images import MAX_PIXELS, CheckedImage
from tailrace.worker.vision.tower import VisionTower, Work

_EMBEDDING_BYTES = 128 * 2**20
_SCALED_IMAGES = 2
_POLL_SECONDS = 0.02
_WARM_UP_SECONDS = 10  # Layers are alike, so the first few show the memory that all take.


class VisionEncoder:
    """A tower that runs in short pieces, and a cache of its latest embeddings."""

    def __init__(self, tower: VisionTower, device: torch.device, threads: int) -> None:
        self.encoded = 0  # Parts.
        self._tower = tower
        self._device = device
        self._threads = threads
        self._embeddings = LRUCache[tuple[bytes, int], Tensor](_EMBEDDING_BYTES)
        self._scaled = LRUCache[bytes, Future[list[Image.Image]]](_SCALED_IMAGES)
        # Pillow cannot pause, but lets other threads run.
        self._scaler = ThreadPoolExecutor(1, thread_name_prefix="images")

    def cached(self, image: CheckedImage, part: int) -> Tensor | None:
        return self._embeddings.get((image.digest, part))

    def begin(self, image: CheckedImage, part: int) -> Work[Tensor]:
        scaled = self._scaled.get(image.digest)
        if scaled is None or (scaled.done() and scaled.exception()):
            scaled = self._scaler.submit(lambda: self._tower.scale(image.decode()))
            self._scaled.put(image.digest, scaled)
        while not wait([scaled], _POLL_SECONDS).done:
            yield
        embeddings = (yield from self._tower.encode(scaled.result()[part])).float()
        self._embeddings.put((image.digest, part), embeddings, embeddings.nbytes)
        self.encoded += 1
        return embeddings

    def warm_up(self) -> int:
        """Works on the largest image. Returns the bytes that remembered results may take."""
        side = math.isqrt(MAX_PIXELS)
        part = self._tower.scale(Image.new("RGB", (side, side)))[0]
        self.advance(self._tower.encode(part), time.monotonic() + _WARM_UP_SECONDS)
        return _EMBEDDING_BYTES

    def advance(self, work: Work[Tensor], deadline: float) -> Tensor | None:
        """The result, unless the deadline comes first."""
        before = torch.get_num_threads()
        torch.set_num_threads(self._threads)  # The native back end leaves torch only one.
        try:
            while time.monotonic() < deadline:
                next(work)
                if self._device.type == "cuda":  # Or the clock would time only the launches.
                    torch.cuda.synchronize(self._device)
        except StopIteration as finished:
            embeddings: Tensor = finished.value
            return embeddings
        finally:
            torch.set_num_threads(before)
        return None


@dataclass(frozen=True, eq=False)
class ImagePart:
    """A run of placeholders that is encoded alone."""

    image: CheckedImage
    index: int  # Among the image's parts.
    start: int
    end: int
    columns: int | None


class PromptMedia:
    """The images of one prompt, for the engine's thread alone. A job's choices may share one."""

    def __init__(self, parts: list[ImagePart], encoder: VisionEncoder, bidirectional: bool) -> None:
        lengths = (part.end - part.start for part in parts if bidirectional)
        self.longest_block = max(lengths, default=0)
        self._parts = parts
        self._encoder = encoder
        self._begun: dict[ImagePart, Work[Tensor]] = {}
        self._held: dict[ImagePart, Tensor] = {}  # The shared cache may drop what `reach` promised.
        self._has_places = any(part.columns for part in parts)
        # A grid takes as many places as its longer side, so what follows lags its position.
        self._lags = [0]
        for part in parts:
            length = part.end - part.start
            taken = max(part.columns, length // part.columns) if part.columns else length
            self._lags.append(self._lags[-1] + length - taken)

    def digest(self, start: int, end: int) -> bytes:
        return b"".join(part.image.digest for part in self._within(start, end))

    def block_around(self, boundary: int) -> range:
        for part in self._within(boundary, boundary) if self.longest_block else ():
            return range(part.start, part.end)
        return range(boundary, boundary)

    def reach(self, start: int, end: int, deadline: float) -> int:
        self._held = {part: held for part, held in self._held.items() if part.end > start}
        for part in self._within(start, end):
            if not self._hold(part, deadline):
                return max(start, part.start)
        return end

    def fill(self, step: ForwardBatch, start: int, end: int) -> None:
        self.reach(start, end, math.inf)
        offset = len(step.tokens) - end
        for part in self._within(start, end):
            first, last = max(start, part.start), min(end, part.end)
            rows = self._held[part][first - part.start : last - part.start].flatten(0, -2)
            before = 0 if step.embeddings is None else len(step.embeddings)
            step.embeddings = (
                rows if step.embeddings is None else torch.cat([step.embeddings, rows])
            )
            step.tokens[offset + first : offset + last] = [
                -1 - row for row in range(before, before + len(rows), len(rows) // (last - first))
            ]
        if step.places is None and self._has_places:
            step.places = [
                position
                for span in step.spans[:-1]
                for position in range(span.start, span.start + span.length)
                for _ in range(AXES)
            ]
        if step.places is not None:
            for position in range(start, end):
                step.places.extend(self._place(position))

    def _hold(self, part: ImagePart, deadline: float) -> bool:
        if part in self._held:
            return True
        # Taken out while it runs, because work that has raised cannot go on.
        work = self._begun.pop(part, None)
        embeddings = self._encoder.cached(part.image, part.index)
        if embeddings is None:
            work = work or self._encoder.begin(part.image, part.index)
            if (embeddings := self._encoder.advance(work, deadline)) is None:
                self._begun[part] = work
                return False
        self._held[part] = embeddings
        return True

    def _place(self, position: int) -> tuple[int, int, int]:
        passed = self._passed(position)
        lag = self._lags[passed]
        if passed < len(self._parts):
            part = self._parts[passed]
            if part.columns and position >= part.start:
                row, column = divmod(position - part.start, part.columns)
                corner = part.start - lag
                return corner, corner + row, corner + column
        return position - lag, position - lag, position - lag

    def _passed(self, position: int) -> int:
        """How many parts lie wholly before it."""
        return bisect_right(self._parts, position, key=lambda part: part.end)

    def _within(self, start: int, end: int) -> list[ImagePart]:
        begun = bisect_left(self._parts, end, key=lambda part: part.start)
        return self._parts[self._passed(start) : begun]
