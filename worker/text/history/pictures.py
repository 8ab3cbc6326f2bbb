"""Keeps each picture's place while a conversation is paired, escaped and fitted.

Those steps move and join plain text. So a picture travels as a mark in its message's text, and
becomes a part of its own only as the template is given the message.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Sequence

from msgspec.structs import replace

from tailrace.protocol.jobs import Chat, Message, Picture
from tailrace.worker.text.escaping import new_tag
from tailrace.worker.text.history.pairing import pair

_DIGITS = 6


class ImageMarks:
    """Drawn anew for each rendering, so no client's text can hold one."""

    def __init__(self) -> None:
        self._tag = new_tag()
        self._pictures: list[Picture] = []

    def write(self, message: Message) -> Message:
        """The message, with a mark in place of each picture."""
        if not message.pictures:
            return message
        text, start = "", 0
        for picture in message.pictures:
            mark = f"{self._tag}{len(self._pictures):0{_DIGITS}}"
            text += message.content[start : picture.at] + mark
            start = picture.at
            self._pictures.append(picture)
        return replace(message, content=text + message.content[start:], pictures=())

    def read(self, text: str) -> list[Picture]:
        return [self._pictures[int(mark[-_DIGITS:])] for mark in self._split(text)[1::2]]

    def around(self, text: str, change: Callable[[str], str]) -> str:
        """Changes each stretch between marks by itself, as a template may rearrange them."""
        pieces = self._split(text)
        pieces[::2] = map(change, pieces[::2])
        return "".join(pieces)

    def parts(self, text: str) -> list[dict[str, str]] | None:
        """The text as the list that templates take, if it has any picture."""
        if len(pieces := self._split(text)) == 1:
            return None
        return [
            {"type": "image"} if index % 2 else {"type": "text", "text": piece}
            for index, piece in enumerate(pieces)
            if piece
        ]

    def erase(self, text: str) -> str:
        return "".join(self._split(text)[::2])

    def _split(self, text: str) -> list[str]:
        if not self._pictures:
            return [text]
        return re.split(rf"({self._tag}\d{{{_DIGITS}}})", text)


def in_prompt_order(messages: Sequence[Message]) -> list[Picture]:
    """Results move to their calls, and take their pictures along. Fitting keeps that order."""
    if not any(message.pictures for message in messages):
        return []
    marks = ImageMarks()
    paired = pair([marks.write(message) for message in messages], expects_reply=True)
    return [picture for message in paired for picture in marks.read(message.content)]


def with_first_pictures(chat: Chat, count: int) -> Chat:
    def messages(left: int) -> Iterator[Message]:
        for message in chat.messages:
            yield replace(message, pictures=message.pictures[:left])
            left = max(0, left - len(message.pictures))

    return replace(chat, messages=tuple(messages(count)))
