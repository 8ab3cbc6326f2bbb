"""A job's pictures: from its chat to its prompt, and from its log to the engine."""

from __future__ import annotations

from bisect import bisect_left

from tailrace.protocol.errors import RequestError
from tailrace.protocol.events import Accepted, PromptImage
from tailrace.protocol.jobs import (
    Chat,
    ImageData,
    Picture,
    decode_image_data,
    essential_images,
    omit_images,
)
from tailrace.protocol.records import BrokenLog
from tailrace.worker.engine.sequence import Media
from tailrace.worker.jobs.served import ServedModel
from tailrace.worker.text.templates.history import in_prompt_order, with_first_pictures
from tailrace.worker.text.templates.template import ChatTemplate
from tailrace.worker.vision import PictureError, Vision
from tailrace.worker.vision import images as decoding

_TEXT_ONLY = (
    "it is a picture, and the model takes text only: it has no vision encoder, "
    "or was started with --language-model-only"
)
_NOT_SHOWN = (
    "the model's chat template would not show this picture exactly once; "
    "send it in a user's message, or give the worker another --chat-template"
)


def encode_chat(
    chat: Chat, model: ServedModel, image_data: ImageData, index: int, salt: str
) -> tuple[list[int], list[PromptImage]]:
    """For the job's prompt at this index. Raises `RequestError`, naming any picture at fault."""
    chat, checked = _showable(chat, model, image_data, salt)
    if not (pictures := in_prompt_order(chat.messages)):
        return model.template.encode(chat, salt), []
    assert model.vision is not None
    seen = [checked[picture.source] for picture in pictures]
    ids, starts = model.vision.expand(model.template.encode(chat, salt), seen)
    placed = zip(starts, pictures, seen, strict=True)
    return ids, [
        PromptImage(index, start, named.source, file.size) for start, named, file in placed
    ]


def render_chat(chat: Chat, model: ServedModel, image_data: ImageData) -> str:
    """The text of the prompt that `encode_chat` makes, with one placeholder for each picture."""
    return model.template.render(_showable(chat, model, image_data, None)[0])


def open_media(job: Accepted, stored_image_data: bytes, vision: Vision | None) -> dict[int, Media]:
    """For each prompt that has pictures, by its index."""
    if not job.pictures:
        return {}
    if vision is None:
        raise BrokenLog("the job has pictures, and this worker has no vision encoder")
    image_data = decode_image_data(stored_image_data)
    by_prompt: dict[int, list[decoding.CheckedImage]] = {}
    for shown in job.pictures:
        own = by_prompt.setdefault(shown.prompt, [])
        digest, size = bytes.fromhex(shown.hash), decoding.ImageSize(*shown.size)
        own.append(decoding.CheckedImage(len(own) + 1, image_data[shown.hash], digest, size))
    return {index: vision.media(job.prompts[index], own) for index, own in by_prompt.items()}


def _showable(
    chat: Chat, model: ServedModel, image_data: ImageData, salt: str | None
) -> tuple[Chat, dict[str, decoding.CheckedImage]]:
    """The chat with notes for the pictures that the model cannot see, and the others by hash."""
    if not (pictures := in_prompt_order(chat.messages)):
        return chat, {}
    if (vision := model.vision) is None:
        if needed := essential_images(chat):
            raise _refusal(needed[0], _TEXT_ONLY, "unsupported_content")
        return omit_images(chat, dict.fromkeys(pictures, "you read only text")), {}

    chat = _fit_to_template(chat, model.template, vision.placeholder_id, salt)
    pictures, needed = in_prompt_order(chat.messages), essential_images(chat)
    for picture in pictures:
        if picture.source not in image_data:
            raise _refusal(picture, "it was not stored with its job; send the request again")
    sources = {picture.source for picture in needed}
    optional = {n for n, picture in enumerate(pictures, 1) if picture.source not in sources}
    try:
        verdicts = vision.check([image_data[picture.source] for picture in pictures], optional)
    except PictureError as error:
        raise _refusal(pictures[error.number - 1], str(error)) from error
    checked, causes = {}, {}
    for picture, verdict in zip(pictures, verdicts, strict=True):
        if verdict is None:
            causes[picture] = "it is damaged, too large or of an unknown format"
        else:
            checked[picture.source] = verdict
    return omit_images(chat, causes), checked


def _fit_to_template(
    chat: Chat, template: ChatTemplate, placeholder: int, salt: str | None
) -> Chat:
    """Gives up the pictures of tools' results if need be, and then all those of the history."""

    def complaint(chat: Chat) -> str | None:
        count = sum(len(message.pictures) for message in chat.messages)
        try:
            return None if template.encode(chat, salt).count(placeholder) == count else _NOT_SHOWN
        except RequestError as error:
            if not count:
                raise
            return str(error)

    for roles in ((), ("tool",), ("tool", "user")):
        omitted = (p for turn in chat.messages if turn.role in roles for p in turn.pictures)
        chat = omit_images(chat, dict.fromkeys(omitted, "your prompt has no place for it"))
        if not complaint(chat):
            return chat
    pictures = [picture for message in chat.messages for picture in message.pictures]
    count = bisect_left(
        range(len(pictures)), True, key=lambda n: bool(complaint(with_first_pictures(chat, n)))
    )
    reason = str(complaint(with_first_pictures(chat, count)))
    raise _refusal(pictures[max(count - 1, 0)], reason, "unsupported_content")


def _refusal(picture: Picture, reason: str, code: str = "invalid_image") -> RequestError:
    # Claude Code takes the image out of its history when an error begins in this way.
    message = f"Could not process image: `{picture.param}` cannot be used: {reason}"
    return RequestError(message, param=picture.param, code=code)
