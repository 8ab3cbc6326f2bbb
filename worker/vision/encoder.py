"""The pictures of one prompt, as the engine sees them."""

from __future__ import annotations

import math
from bisect import bisect_left, bisect_right
from dataclasses import dataclass

import torch
from torch import Tensor

from tailrace.kernels.interface import AXES, ForwardBatch
from tailrace.worker.vision.decoding import CheckedImage
from tailrace.worker.vision.encoder import VisionEncoder
from tailrace.worker.vision.tower import Work


@dataclass(frozen=True, eq=False)
class ImagePart:
    """A run of placeholders that is encoded alone."""

    picture: CheckedImage
    index: int  # Among the picture's parts.
    start: int
    end: int
    columns: int | None


class PromptMedia:
    """For the engine's thread alone. A job's choices may share one."""

    def __init__(self, parts: list[ImagePart], encoder: VisionEncoder) -> None:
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
        return b"".join(part.picture.digest for part in self._within(start, end))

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
            rows = self._held[part][first - part.start : last - part.start]
            before = 0 if step.embeddings is None else len(step.embeddings)
            step.embeddings = (
                rows if step.embeddings is None else torch.cat([step.embeddings, rows])
            )
            step.tokens[offset + first : offset + last] = [
                -1 - row for row in range(before, before + len(rows))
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
        embeddings = self._encoder.cached(part.picture, part.index)
        if embeddings is None:
            work = work or self._encoder.begin(part.picture, part.index)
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
