"""Gets the bytes of a task's pictures, and names each in the task by its hash."""

from __future__ import annotations

import asyncio
import binascii
import contextlib
from collections.abc import AsyncIterator, Callable, Iterator, Mapping, Sequence

from aiohttp import web
from msgspec.structs import replace
from yarl import URL

from tailrace.gateway.bodies import invalid
from tailrace.gateway.limits import MAX_FETCHED_PICTURES, MAX_FETCHING_BYTES, MAX_PICTURES
from tailrace.gateway.pictures.fetcher import Fetcher, FetchError
from tailrace.gateway.settings import GatewaySettings
from tailrace.protocol.errors import RequestError, TooManyRequests
from tailrace.protocol.jobs import ApplyTemplate, Chat, Generate, Picture, Task, Tokenize
from tailrace.protocol.pictures import Album, picture_hash, pictures_in

Gathered = tuple[Task, Album]

_CONNECTION = 2**17  # Bytes that a fetch holds in buffers.
_URL_SAFE = bytes.maketrans(b"-_", b"+/")
# `unquote` would take a Python step and an object for each of millions of percent signs.
_ESCAPES = {form % byte: bytes([byte]) for byte in b"+/= \t\r\n" for form in (b"%%%02X", b"%%%02x")}


class Gatherer:
    def __init__(self, settings: GatewaySettings) -> None:
        self._fetcher = Fetcher(settings.picture_hosts)
        self._timeout = settings.picture_timeout
        self._max_size = settings.max_body_size  # Links stand for no more than a body could hold.
        self._free = max(MAX_FETCHING_BYTES, 2 * self._max_size)  # For all requests' fetches.

    async def running(self, app: web.Application) -> AsyncIterator[None]:
        async with self._fetcher:
            yield

    async def gather(self, task: Task) -> Gathered:
        """Raises `RequestError`, which names the picture at fault, or `TooManyRequests`."""
        if not (pictures := pictures_in(task)):
            return task, {}
        _limit(pictures, MAX_PICTURES, "pictures")
        distinct: dict[str, Picture] = {}
        room = self._max_size  # Stored responses would otherwise add a body's worth with each turn.
        for picture in pictures:
            if (room := room - len(picture.source)) < 0:
                reason = (
                    f"a conversation's pictures may take {self._max_size} bytes together in "
                    "base64; send smaller ones, or begin a new conversation"
                )
                raise invalid(picture.param, reason, code="too_many_images")
            distinct.setdefault(picture.source, picture)
        links = [picture for picture in distinct.values() if _is_link(picture)]
        _limit(links, MAX_FETCHED_PICTURES, "pictures by URL")
        with self._holding() as hold:
            fetched = await self._fetch(links, hold) if links else {}
            hashes, album = await asyncio.to_thread(_hash, list(distinct.values()), fetched)
        return _renamed(task, hashes), album

    @contextlib.contextmanager
    def _holding(self) -> Iterator[Callable[[int], None]]:
        """Refuses rather than waits: fetches that each held a part would wait for each other."""
        held = 0

        def hold(size: int) -> None:
            nonlocal held
            if size > self._free:
                message = "The gateway is fetching as many pictures as it has room for."
                raise TooManyRequests(message, "too_many_fetches", 1)
            self._free -= size
            held += size

        try:
            yield hold
        finally:
            self._free += held

    async def _fetch(
        self, links: Sequence[Picture], hold: Callable[[int], None]
    ) -> dict[str, bytes]:
        urls = []
        for picture in links:  # None is fetched unless all may be.
            with _blaming(picture):
                urls.append(self._fetcher.check(picture.source))
        hold(len(urls) * _CONNECTION)
        fetched, room = {}, self._max_size

        async def fetch(picture: Picture, url: URL) -> None:
            nonlocal room
            body = bytearray()
            with _blaming(picture):
                try:
                    async with (
                        asyncio.timeout(self._timeout),
                        contextlib.aclosing(self._fetcher.chunks(url)) as chunks,
                    ):
                        async for chunk in chunks:
                            if (room := room - len(chunk)) < 0:
                                raise FetchError(
                                    f"a request's fetched pictures may take {self._max_size} "
                                    "bytes together, and these take more"
                                )
                            hold(len(chunk))
                            body += chunk
                except TimeoutError:
                    raise FetchError(f"it did not arrive within {self._timeout:g} s") from None
            fetched[picture.source] = bytes(body)

        try:
            async with asyncio.TaskGroup() as group:
                for picture, url in zip(links, urls, strict=True):
                    group.create_task(fetch(picture, url))
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None
        return fetched


def has_links(task: Task) -> bool:
    """Whether gathering has to wait for another host."""
    return any(map(_is_link, pictures_in(task)))


def _is_link(picture: Picture) -> bool:
    return picture.source[:5].lower() != "data:"


def _limit(pictures: Sequence[Picture], most: int, kind: str) -> None:
    if len(pictures) > most:
        reason = f"a request may have {most} {kind} at most"
        raise invalid(pictures[most].param, reason, code="too_many_images")


@contextlib.contextmanager
def _blaming(picture: Picture) -> Iterator[None]:
    try:
        yield
    except FetchError as error:
        raise invalid(picture.param, str(error), code="invalid_image_url") from error


def _hash(pictures: list[Picture], fetched: Mapping[str, bytes]) -> tuple[dict[str, str], Album]:
    hashes, album = {}, {}
    for picture in pictures:
        data = fetched[picture.source] if _is_link(picture) else _decode(picture)
        hashes[picture.source] = name = picture_hash(data)
        album[name] = data
    return hashes, album


def _decode(picture: Picture) -> bytes:
    """The media type is not read: clients often get it wrong, and the bytes say what they are."""
    header, _, text = picture.source.partition(",")
    if not header.lower().endswith(";base64"):
        raise _unreadable(picture, "expected data:MEDIA_TYPE;base64,DATA")
    # Encoders differ in line breaks, padding and alphabet. Anything else would be skipped silently.
    digits = text.encode()
    if b"%" in digits:
        for escape, byte in _ESCAPES.items():
            digits = digits.replace(escape, byte)
    digits = digits.translate(_URL_SAFE, b" \t\r\n").rstrip(b"=")
    try:
        data = binascii.a2b_base64(digits + b"=" * (-len(digits) % 4), strict_mode=True)
    except binascii.Error:
        raise _unreadable(picture, "the picture's data is not valid base64") from None
    if not data:
        raise _unreadable(picture, "the picture's data is empty")
    return data


def _unreadable(picture: Picture, reason: str) -> RequestError:
    return invalid(picture.param, reason, code="invalid_image")


def _renamed(task: Task, hashes: Mapping[str, str]) -> Task:
    def rename(chat: Chat) -> Chat:
        messages = (
            replace(m, pictures=tuple(replace(p, source=hashes[p.source]) for p in m.pictures))
            for m in chat.messages
        )
        return replace(chat, messages=tuple(messages))

    match task:
        case Generate(prompts):
            renamed = (rename(prompt) if isinstance(prompt, Chat) else prompt for prompt in prompts)
            return replace(task, prompts=tuple(renamed))
        case Tokenize(Chat() as chat):
            return replace(task, prompt=rename(chat))
        case ApplyTemplate(chat):
            return ApplyTemplate(rename(chat))
    return task
