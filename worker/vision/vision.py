"""What a worker asks of a model that sees."""

from __future__ import annotations

import math

from tailrace.worker.engine.sequence import Media
from tailrace.worker.vision.decoding import MAX_PIXELS, Picture, PictureError
from tailrace.worker.vision.encoder import Encoder
from tailrace.worker.vision.media import Part, PromptPictures
from tailrace.worker.vision.recent import Recent
from tailrace.worker.vision.tower import Layout, Tower

MAX_REQUEST_PIXELS = 8 * MAX_PIXELS  # Bounds the time that one request takes from the intake.
_SOUND_PICTURES = 4096


class Vision:
    def __init__(self, tower: Tower, encoder: Encoder, max_tokens: int, fingerprint: str) -> None:
        self.placeholder_id = tower.placeholder_id
        self.fingerprint = fingerprint  # Of the preprocessing, which the model's leaves out.
        self.encoder = encoder
        self._tower = tower
        self._max_tokens = max_tokens
        self._sound = Recent[bytes, bool](_SOUND_PICTURES)  # Each turn sends them all again.

    def expand(self, ids: list[int], pictures: list[bytes]) -> list[int]:
        """Checks each picture, and puts its tokens in place of its placeholder. Thread-safe."""
        if (count := ids.count(self.placeholder_id)) != len(pictures):
            raise PictureError(
                f"The prompt has {count} picture placeholders for {len(pictures)} pictures; put "
                "pictures only in messages where the model's chat template shows them"
            )
        laid_out = self._lay_out(pictures)
        for picture, _ in laid_out:
            if not self._sound.get(picture.digest):
                picture.decode()
                self._sound.put(picture.digest, True)
        runs = (layout.ids for _, layout in laid_out)
        return [new for id in ids for new in (next(runs) if id == self.placeholder_id else (id,))]

    def media(self, prompt_ids: list[int], pictures: list[bytes]) -> Media:
        """For a prompt that `expand` returned. Reads only the pictures' headers."""
        laid_out = self._lay_out(pictures)
        wanted = sum(layout.parts * layout.part_length for _, layout in laid_out)
        if (count := prompt_ids.count(self.placeholder_id)) != wanted:
            raise PictureError(
                f"The prompt has room for {count} picture tokens, but its pictures take {wanted}; "
                "send the request again"
            )
        parts, end = [], 0
        for picture, layout in laid_out:
            for index in range(layout.parts):
                start = prompt_ids.index(self.placeholder_id, end)
                end = start + layout.part_length
                parts.append(Part(picture, index, start, end, layout.columns))
        return PromptPictures(parts, self.encoder)

    def _lay_out(self, pictures: list[bytes]) -> list[tuple[Picture, Layout]]:
        laid_out, pixels, tokens = [], 0, 0
        for number, data in enumerate(pictures, 1):
            picture = Picture.open(number, data)
            layout = self._tower.layout(picture.size)
            pixels += math.prod(picture.size)
            tokens += len(layout.ids)
            if pixels > MAX_REQUEST_PIXELS:
                raise PictureError(
                    f"Picture {number} takes the request past {MAX_REQUEST_PIXELS:,} pixels in "
                    "all; send fewer pictures, or scale them down"
                )
            if tokens > self._max_tokens:
                raise PictureError(
                    f"Picture {number} takes the pictures to {tokens} tokens, past the model's "
                    f"maximum context length of {self._max_tokens}; send fewer or smaller pictures"
                )
            laid_out.append((picture, layout))
        return laid_out
