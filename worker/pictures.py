"""A job's pictures: from its chat to its prompt, and from its log to the engine."""

from __future__ import annotations

from bisect import bisect_left

from tailrace.protocol.errors import RequestError
from tailrace.protocol.events import Accepted, Shown
from tailrace.protocol.jobs import Chat, Picture
from tailrace.protocol.pictures import Album, open_album
from tailrace.protocol.records import BrokenLog
from tailrace.worker.engine.sequence import Media
from tailrace.worker.served import ServedModel
from tailrace.worker.text.history.pictures import in_prompt_order, with_first_pictures
from tailrace.worker.text.template import ChatTemplate
from tailrace.worker.vision import PictureError, Vision, decoding


def encode_chat(
    chat: Chat, model: ServedModel, album: Album, index: int, salt: str
) -> tuple[list[int], list[Shown]]:
    """For the job's prompt at this index. Raises `RequestError`, naming any picture at fault."""
    if not (pictures := in_prompt_order(chat.messages)):
        return model.template.encode(chat, salt), []
    if (vision := model.vision) is None:
        reason = (
            "it is a picture, and the model takes text only: it has no vision encoder, "
            "or was started with --language-model-only"
        )
        raise _refusal(pictures[0], reason, "unsupported_content")

    bare = _with_placeholders(chat, model.template, vision.placeholder_id)
    for picture in pictures:
        if picture.source not in album:
            raise _refusal(picture, "it was not stored with its job; send the request again")
    try:
        checked = vision.check([album[picture.source] for picture in pictures])
    except PictureError as error:
        raise _refusal(pictures[error.number - 1], str(error)) from error
    ids, starts = vision.expand(bare, checked)
    placed = zip(starts, pictures, checked, strict=True)
    return ids, [Shown(index, start, named.source, seen.size) for start, named, seen in placed]


def open_media(job: Accepted, stored_album: bytes, vision: Vision | None) -> dict[int, Media]:
    """For each prompt that has pictures, by its index."""
    if not job.pictures:
        return {}
    if vision is None:
        raise BrokenLog("the job has pictures, and this worker has no vision encoder")
    album = open_album(stored_album)
    by_prompt: dict[int, list[decoding.Picture]] = {}
    for shown in job.pictures:
        own = by_prompt.setdefault(shown.prompt, [])
        digest, size = bytes.fromhex(shown.hash), decoding.Size(*shown.size)
        own.append(decoding.Picture(len(own) + 1, album[shown.hash], digest, size))
    return {index: vision.media(job.prompts[index], own) for index, own in by_prompt.items()}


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
