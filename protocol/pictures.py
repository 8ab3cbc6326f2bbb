"""A job as its queue stores it, beside the bytes of the pictures that it names.

They share the job's entry in the stream, so they last exactly as long as the job is unfinished,
whichever version of Tailrace ends it.
"""

from __future__ import annotations

import hashlib
from collections.abc import Mapping
from typing import NamedTuple

import msgspec

from tailrace.protocol.jobs import (
    FORMAT,
    IMAGE_FORMAT,
    TEXT_FORMAT,
    ApplyTemplate,
    Chat,
    Generate,
    Job,
    Picture,
    Task,
    Tokenize,
    encode_job,
    needs_newest_format,
)

ImageData = Mapping[str, bytes]
"""The bytes of pictures, by hash."""

_decode_image_data = msgspec.msgpack.Decoder(dict[str, bytes]).decode


class StoredJob(NamedTuple):
    format: int
    body: bytes
    image_data: bytes


def to_stored(job: Job, image_data: ImageData) -> StoredJob:
    images = msgspec.msgpack.encode(image_data) if pictures_in(job.task) else b""
    oldest = IMAGE_FORMAT if images else TEXT_FORMAT
    return StoredJob(FORMAT if needs_newest_format(job.task) else oldest, encode_job(job), images)


def decode_image_data(stored: bytes) -> ImageData:
    return _decode_image_data(stored) if stored else {}


def picture_hash(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def chats_in(task: Task) -> list[Chat]:
    match task:
        case Generate(prompts):
            return [prompt for prompt in prompts if isinstance(prompt, Chat)]
        case Tokenize(Chat() as chat) | ApplyTemplate(chat):
            return [chat]
    return []


def pictures_in(task: Task) -> list[Picture]:
    chats = chats_in(task)
    return [picture for chat in chats for turn in chat.messages for picture in turn.pictures]
