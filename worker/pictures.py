"""Encodes a chat that has pictures, or says which of them cannot be shown to the model, and why."""

from __future__ import annotations

from bisect import bisect_left

from tailrace.protocol.errors import RequestError
from tailrace.protocol.jobs import Chat, Picture
from tailrace.protocol.pictures import Album
from tailrace.worker.served import ServedModel
from tailrace.worker.text.history.pictures import in_prompt_order, with_first_pictures
from tailrace.worker.text.template import ChatTemplate
from tailrace.worker.vision import PictureError, Vision


def encode_chat(
    chat: Chat, model: ServedModel, album: Album
) -> tuple[list[int], list[tuple[int, str]]]:
    """The prompt's ids, and for each picture in it the position of its first token and its hash."""
    if not (pictures := in_prompt_order(chat.messages)):
        return model.template.encode(chat), []
    if (vision := model.vision) is None:
        reason = (
            "it is a picture, and the model takes text only: it has no vision encoder, "
            "or was started with --language-model-only"
        )
        raise _refusal(pictures[0], reason, "unsupported_content")

    placeholder = vision.placeholder_id
    bare = _with_placeholders(chat, model.template, placeholder)
    runs = _runs(pictures, vision, album)
    ids: list[int] = []
    starts: list[tuple[int, str]] = []
    for token in bare:
        if token == placeholder:
            starts.append((len(ids), name := pictures[len(starts)].source))
            ids += runs[name]
        else:
            ids.append(token)
    return ids, starts


def _runs(pictures: list[Picture], vision: Vision, album: Album) -> dict[str, list[int]]:
    """The tokens of each picture, by its hash."""
    for picture in pictures:
        if picture.source not in album:
            raise _refusal(picture, "it was not stored with its job; send the request again")
    files = [album[picture.source] for picture in pictures]

    def fault(count: int) -> str:
        try:  # Together, as some limits are on their sum.
            vision.expand([vision.placeholder_id] * count, files[:count])
        except PictureError as error:
            return str(error)
        return ""

    if fault(len(files)):
        count = bisect_left(range(len(files)), True, 1, key=lambda n: bool(fault(n)))
        raise _refusal(pictures[count - 1], fault(count))
    names = {picture.source for picture in pictures}
    return {name: vision.expand([vision.placeholder_id], [album[name]]) for name in names}


def _with_placeholders(chat: Chat, template: ChatTemplate, placeholder: int) -> list[int]:
    pictures = [picture for message in chat.messages for picture in message.pictures]

    def attempt(count: int) -> list[int] | str:
        """The ids of the chat with only its first pictures, or what goes wrong with them."""
        try:
            ids = template.encode(with_first_pictures(chat, count))
        except RequestError as error:
            if not count:
                raise
            return str(error)
        if ids.count(placeholder) == count:
            return ids
        return (
            "the model's chat template would not show this picture exactly once; "
            "send it in a user's message, or give the worker another --chat-template"
        )

    if isinstance(ids := attempt(len(pictures)), list):
        return ids
    count = bisect_left(range(len(pictures)), True, key=lambda n: isinstance(attempt(n), str))
    raise _refusal(pictures[max(count - 1, 0)], str(attempt(count)), "unsupported_content")


def _refusal(picture: Picture, reason: str, code: str = "invalid_image") -> RequestError:
    message = f"`{picture.param}` cannot be used: {reason}"
    return RequestError(message, param=picture.param, code=code)
