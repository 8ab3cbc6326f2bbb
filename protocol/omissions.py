"""What becomes of a part that the model cannot be shown, such as an image or a PDF.

A client sends its history again on every turn, so to refuse a part of it would end the
conversation. There, a note takes the part's place. Only what the client asks about now is refused.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from msgspec.structs import replace

from tailrace.protocol.jobs import Chat, Message, Picture


def omission_note(what: str, cause: str) -> str:
    return f"[{what} is left out here, because {cause}. You cannot see it.]"


def essential_messages(messages: Sequence[Message]) -> set[int]:
    """The indices of the messages that must be shown whole: instructions, and the question.

    The question is the last user message, if nothing has answered it. One that follows a tool's
    result is none, because agents send what a tool has read in that place.
    """
    roles = [message.role for message in messages]
    found = {index for index, role in enumerate(roles) if role in ("system", "developer")}
    if roles[-1:] == ["assistant"]:  # A prefill.
        roles.pop()
    start = max((index + 1 for index, role in enumerate(roles) if role == "assistant"), default=0)
    if "tool" not in roles[start:]:
        found.update([index for index in range(start, len(roles)) if roles[index] == "user"][-1:])
    return found


def essential_images(chat: Chat) -> list[Picture]:
    indices = sorted(essential_messages(chat.messages))
    return [image for index in indices for image in chat.messages[index].pictures]


def omit_images(chat: Chat, causes: Mapping[Picture, str]) -> Chat:
    """The chat with a note in place of each of these images, unless it is essential."""
    if not causes:
        return chat
    kept = essential_messages(chat.messages)
    messages = (m if index in kept else _omit(m, causes) for index, m in enumerate(chat.messages))
    return replace(chat, messages=tuple(messages))


def _omit(message: Message, causes: Mapping[Picture, str]) -> Message:
    texts, images, start, added = [], [], 0, 0
    for image in message.pictures:
        if image in causes:
            texts += [message.content[start : image.at], omission_note("An image", causes[image])]
            start, added = image.at, added + len(texts[-1])
        else:
            images.append(replace(image, at=image.at + added))
    content = "".join([*texts, message.content[start:]])
    return replace(message, content=content, pictures=tuple(images))
