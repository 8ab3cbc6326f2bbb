"""From the URLs of a request's images to their bytes. Only workers look inside an image."""

from __future__ import annotations

import asyncio
import binascii
import contextlib
from collections.abc import (
    AsyncGenerator,
    AsyncIterator,
    Callable,
    Container,
    Iterator,
    Mapping,
    Sequence,
)
from contextlib import AbstractContextManager

import aiohttp
from aiohttp import web
from msgspec.structs import replace
from yarl import URL

from tailrace.gateway.http.bodies import invalid, quote
from tailrace.gateway.http.limits import (
    MAX_FETCHED_IMAGES,
    MAX_FETCHING_BYTES,
    MAX_IMAGES,
    MAX_REDIRECTS,
)
from tailrace.gateway.http.sharing import Budget, Hold, compute
from tailrace.gateway.settings import GatewaySettings
from tailrace.protocol.jobs import (
    ApplyTemplate,
    Chat,
    Generate,
    ImageData,
    ImageRef,
    Task,
    Tokenize,
    chats_in,
    essential_images,
    essential_messages,
    image_hash,
    images_in,
    omit_images,
)

_REDIRECTS = frozenset({301, 302, 303, 307, 308})
_HEADERS = {"Accept": "image/png, image/jpeg, image/webp, image/gif", "User-Agent": "tailrace"}
_CHUNK = 2**16

ResolvedTask = tuple[Task, ImageData]
_Trying = Callable[[ImageRef], AbstractContextManager[None]]
_CONNECTION = 2**17  # Bytes that a fetch holds in buffers.
_NOTES_AT_ONCE = 16
_URL_SAFE = bytes.maketrans(b"-_", b"+/")
# `unquote` would take a Python step and an object for each of millions of percent signs.
_ESCAPES = {form % byte: bytes([byte]) for byte in b"+/= \t\r\n" for form in (b"%%%02X", b"%%%02x")}


class ImageLoadError(Exception):
    """An image cannot be fetched or decoded. The message is for the client."""


class ImageFetcher:
    """An HTTP client for the hosts that the operator has listed, and for no other.

    A host that is listed without a port stands for the usual port of each scheme.
    """

    def __init__(self, hosts: Sequence[str]) -> None:
        listed = [URL(f"{scheme}://{host}") for host in hosts for scheme in ("http", "https")]
        self._origins = {_origin(url) for url in listed}

    async def running(self, app: web.Application) -> AsyncIterator[None]:
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0),  # Or slow fetches would queue the others.
            cookie_jar=aiohttp.DummyCookieJar(),  # One client's cookies must not serve another.
            headers=_HEADERS,
            timeout=aiohttp.ClientTimeout(),  # The caller times all of a request's images.
            trust_env=False,
        )
        async with self._session:
            yield

    def check(self, link: str, base: URL | None = None) -> URL:
        """The very object that is checked is then fetched, so no two parsers can disagree."""
        subject = "it redirects to a URL that" if base else "its URL"
        if not self._origins:
            raise ImageLoadError(
                "this server fetches no images; send it in base64, "
                "or have its host listed with --picture-host"
            )
        try:
            url = base.join(URL(link)) if base else URL(link)
            origin = _origin(url)
        except (ValueError, IndexError):
            raise ImageLoadError(f"{subject} is malformed") from None
        if url.scheme not in ("http", "https") or not url.raw_host:
            raise ImageLoadError(f"{subject} does not begin with http:// or https:// and a host")
        if url.raw_user is not None or url.raw_password is not None:
            raise ImageLoadError(f"{subject} holds a user name or a password")
        if origin not in self._origins:
            raise ImageLoadError(
                f"{subject} is on {quote(f'{url.raw_host}:{url.port}')}, "
                "which is not listed with --picture-host; send the image in base64"
            )
        return url

    async def chunks(self, url: URL) -> AsyncGenerator[bytes]:
        """The body at a URL from `check`, decompressed no faster than it is read."""
        try:
            for _ in range(MAX_REDIRECTS + 1):
                async with self._session.get(url, allow_redirects=False) as response:
                    if response.status in _REDIRECTS and "Location" in response.headers:
                        url = self.check(response.headers["Location"], url)
                        continue
                    if response.status != 200:
                        raise ImageLoadError(f"its host answered with status {response.status}")
                    async for chunk in response.content.iter_chunked(_CHUNK):
                        yield chunk
                    return
        except (aiohttp.ClientError, OSError, ValueError) as error:
            # The error's own text may tell of addresses that only the gateway should know.
            raise ImageLoadError(f"fetching it failed ({type(error).__name__})") from error
        raise ImageLoadError(f"it redirects more than {MAX_REDIRECTS} times")


def _origin(url: URL) -> tuple[str, str | None, int | None]:
    return url.scheme, url.raw_host, url.port


class ImageResolver:
    """Decodes or fetches a task's images, and names each in the task by its hash."""

    def __init__(self, settings: GatewaySettings) -> None:
        self._fetcher = ImageFetcher(settings.picture_hosts)
        self.running = self._fetcher.running  # For the application's `cleanup_ctx`.
        self._timeout = settings.picture_timeout
        self._max_size = settings.max_body_size  # Links stand for no more than a body could hold.
        least = 2 * self._max_size
        room = settings.share(max(MAX_FETCHING_BYTES, least), least)
        message = "The gateway is fetching as many of this API key's images as it has room for."
        self.holding = Budget(room, room, message, "too_many_fetches").holding

    async def resolve(self, task: Task, hold: Hold | None = None) -> ResolvedTask:
        """Raises `RequestError`, which names the image at fault, or `TooManyRequests`.

        An image in the history that cannot be had, or that there is no room for, becomes a note.
        With a `hold` from `holding`, what was fetched counts until the caller is done with it.
        """
        if not images_in(task):
            return task, {}
        task = _with_chats(task, self._within_limits)
        distinct = {image.source: image for image in images_in(task)}
        links = [image for image in distinct.values() if _is_link(image)]
        needed = {p.source: p for chat in chats_in(task) for p in essential_images(chat)[::-1]}

        def trying(image: ImageRef) -> AbstractContextManager[None]:
            if image.source in needed:
                return _raising_for(needed[image.source])
            return contextlib.suppress(ImageLoadError)

        with contextlib.nullcontext(hold) if hold else self.holding() as hold:
            fetched = await self._fetch(links, needed, hold, trying) if links else {}
            size = sum(map(len, [*distinct, *fetched.values()]))
            hashes, image_data = await compute(size, _hash, [*distinct.values()], fetched, trying)
        return _with_chats(task, lambda chat: _renamed(chat, hashes)), image_data

    def _within_limits(self, chat: Chat) -> Chat:
        """The chat with notes for its oldest images, if it has more than a request may."""
        needed = essential_images(chat)
        whole = essential_messages(chat.messages)
        past = [p for i, turn in enumerate(chat.messages) if i not in whole for p in turn.images]
        fitting, limit = self._count_fitting([*needed, *reversed(past)])
        if fitting < len(needed):
            raise invalid(needed[fitting].param, limit, code="too_many_images")
        excess = len(needed) + len(past) - fitting
        # Each new note costs the cached prompt after it, so several are made at once.
        omitted = min(excess + -excess % _NOTES_AT_ONCE, (excess + len(past)) // 2)
        return omit_images(chat, dict.fromkeys(past[:omitted], "there are too many images"))

    def _count_fitting(self, images: Sequence[ImageRef]) -> tuple[int, str]:
        """How many of these a request may have, from the first on, and the limit that says so."""
        links, room = set(), self._max_size  # Each stored response may add a body's worth.
        for count, image in enumerate(images):
            if _is_link(image):
                links.add(image.source)
            if count == MAX_IMAGES:
                return count, f"a request may have {MAX_IMAGES} images at most"
            if len(links) > MAX_FETCHED_IMAGES:
                return count, f"a request may have {MAX_FETCHED_IMAGES} images by URL at most"
            if (room := room - len(image.source)) < 0:
                return count, f"images may take {self._max_size} bytes together in base64"
        return len(images), ""

    async def _fetch(
        self,
        links: Sequence[ImageRef],
        needed: Container[str],
        hold: Hold,
        trying: _Trying,
    ) -> dict[str, bytes]:
        urls = []
        for image in links:  # Nothing is fetched for a request that one of them fails.
            with trying(image):
                urls.append((image, self._fetcher.check(image.source)))
        hold(len(urls) * _CONNECTION)
        fetched, room = {}, self._max_size

        async def fetch(image: ImageRef, url: URL) -> None:
            nonlocal room
            body = bytearray()
            with trying(image):
                try:
                    async with (
                        asyncio.timeout(self._timeout),
                        contextlib.aclosing(self._fetcher.chunks(url)) as chunks,
                    ):
                        async for chunk in chunks:
                            if (room := room - len(chunk)) < 0:
                                raise ImageLoadError(
                                    f"a request's fetched images may take {self._max_size} "
                                    "bytes together, and these take more"
                                )
                            hold(len(chunk))
                            body += chunk
                except TimeoutError:
                    raise ImageLoadError(f"it did not arrive within {self._timeout:g} s") from None
                fetched[image.source] = bytes(body)

        try:
            for is_needed in (True, False):  # The history gets only the room that is left.
                async with asyncio.TaskGroup() as group:
                    for image, url in urls:
                        if (image.source in needed) == is_needed:
                            group.create_task(fetch(image, url))
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None
        return fetched


def has_links(task: Task) -> bool:
    """Whether resolving its images has to wait for another host."""
    return any(map(_is_link, images_in(task)))


def _is_link(image: ImageRef) -> bool:
    return image.source[:5].lower() != "data:"


@contextlib.contextmanager
def _raising_for(image: ImageRef) -> Iterator[None]:
    try:
        yield
    except ImageLoadError as error:
        code = "invalid_image_url" if _is_link(image) else "invalid_image"
        raise invalid(image.param, str(error), code=code) from error


def _hash(
    images: list[ImageRef], fetched: Mapping[str, bytes], trying: _Trying
) -> tuple[dict[str, str], ImageData]:
    files = dict(fetched)
    for image in images:
        if not _is_link(image):
            with trying(image):
                files[image.source] = _decode(image)
    hashes = {source: image_hash(data) for source, data in files.items()}
    return hashes, {hashes[source]: data for source, data in files.items()}


def _decode(image: ImageRef) -> bytes:
    """The media type is not read: clients often get it wrong, and the bytes say what they are."""
    header, _, text = image.source.partition(",")
    if not header.lower().endswith(";base64"):
        raise ImageLoadError("expected data:MEDIA_TYPE;base64,DATA")
    # Encoders differ in line breaks, padding and alphabet. Anything else would be skipped silently.
    digits = text.encode()
    if b"%" in digits:
        for escape, byte in _ESCAPES.items():
            digits = digits.replace(escape, byte)
    digits = digits.translate(_URL_SAFE, b" \t\r\n").rstrip(b"=")
    try:
        data = binascii.a2b_base64(digits + b"=" * (-len(digits) % 4), strict_mode=True)
    except binascii.Error:
        raise ImageLoadError("the image's data is not valid base64") from None
    if not data:
        raise ImageLoadError("the image's data is empty")
    return data


def _renamed(chat: Chat, hashes: Mapping[str, str]) -> Chat:
    lost = (p for message in chat.messages for p in message.images if p.source not in hashes)
    messages = (
        replace(m, images=tuple(replace(p, source=hashes[p.source]) for p in m.images))
        for m in omit_images(chat, dict.fromkeys(lost, "it could not be loaded")).messages
    )
    return replace(chat, messages=tuple(messages))


def _with_chats(task: Task, change: Callable[[Chat], Chat]) -> Task:
    match task:
        case Generate(prompts):
            changed = (change(prompt) if isinstance(prompt, Chat) else prompt for prompt in prompts)
            return replace(task, prompts=tuple(changed))
        case Tokenize(Chat() as chat):
            return replace(task, prompt=change(chat))
        case ApplyTemplate(chat):
            return ApplyTemplate(change(chat))
    return task
