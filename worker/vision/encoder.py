"""Runs a tower in the engine's thread, a short while at a time, and remembers the results."""

from __future__ import annotations

import math
import time
from concurrent.futures import Future, ThreadPoolExecutor, wait

import torch
from PIL import Image
from torch import Tensor

from tailrace.worker.recent import LRUCache
from tailrace.worker.vision.decoding import MAX_PIXELS, CheckedImage
from tailrace.worker.vision.tower import VisionTower, Work

_EMBEDDING_BYTES = 128 * 2**20
_SCALED_PICTURES = 2
_POLL_SECONDS = 0.02
_WARM_UP_SECONDS = 10  # Layers are alike, so the first few show the memory that all take.


class VisionEncoder:
    def __init__(self, tower: VisionTower, device: torch.device, threads: int) -> None:
        self.encoded = 0  # Parts.
        self._tower = tower
        self._device = device
        self._threads = threads
        self._embeddings = LRUCache[tuple[bytes, int], Tensor](_EMBEDDING_BYTES)
        self._scaled = LRUCache[bytes, Future[list[Image.Image]]](_SCALED_PICTURES)
        # Pillow cannot pause, but lets other threads run.
        self._scaler = ThreadPoolExecutor(1, thread_name_prefix="pictures")

    def cached(self, picture: CheckedImage, part: int) -> Tensor | None:
        return self._embeddings.get((picture.digest, part))

    def begin(self, picture: CheckedImage, part: int) -> Work[Tensor]:
        scaled = self._scaled.get(picture.digest)
        if scaled is None or (scaled.done() and scaled.exception()):
            scaled = self._scaler.submit(lambda: self._tower.scale(picture.decode()))
            self._scaled.put(picture.digest, scaled)
        while not wait([scaled], _POLL_SECONDS).done:
            yield
        embeddings = (yield from self._tower.encode(scaled.result()[part])).float()
        self._embeddings.put((picture.digest, part), embeddings, embeddings.nbytes)
        self.encoded += 1
        return embeddings

    def warm_up(self) -> int:
        """Works on the largest picture. Returns the bytes that remembered results may take."""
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
