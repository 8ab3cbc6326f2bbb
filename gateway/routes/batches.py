"""`/v1/files` and `/v1/batches`."""

from __future__ import annotations

import asyncio
import email.message
import math
import re
from collections.abc import AsyncIterator, Callable
from typing import Annotated, Literal

from aiohttp import BodyPartReader, web
from aiohttp.http import HttpProcessingError
from msgspec import Meta, Struct

from tailrace.gateway.batches.lines import ENDPOINTS
from tailrace.gateway.batches.store import CHUNK, BatchStore, FileBatches, FileStore, Upload
from tailrace.gateway.http.bodies import Json, convert, invalid, load, missing
from tailrace.gateway.http.connection import json_response
from tailrace.gateway.http.intake import reading_body
from tailrace.gateway.http.keys import TENANT
from tailrace.gateway.http.limits import MAX_NAME_LENGTH
from tailrace.gateway.http.paging import PageSize, first_page
from tailrace.gateway.http.sharing import compute
from tailrace.gateway.settings import GatewaySettings
from tailrace.protocol.errors import RequestError

LONGEST_LIFETIME = 30 * 86_400

PURPOSES = ("batch", "assistants", "evals", "fine-tune", "user_data", "vision")
_MOST_FIELDS, _LONGEST_FIELD = 16, 1024
_SECONDS, _ANCHOR = "expires_after[seconds]", "expires_after[anchor]"
_FORM = 2**16  # Bytes that a form may take besides its file.

FILES_PAGE = PageSize(default=10_000, most=10_000)
BATCHES_PAGE = PageSize(default=20, most=100)

_UNITS = {"s": 1, "m": 60, "h": 3600, "d": 86_400}
_WINDOW = "^([0-9]{1,7})([smhd])$"
_Metadata = dict[Annotated[str, Meta(max_length=64)], Annotated[str, Meta(max_length=512)]]


class _OutputExpiry(Struct):
    seconds: Annotated[int, Meta(ge=1, le=LONGEST_LIFETIME)]
    anchor: Literal["created_at"] = "created_at"


class BatchRequest(Struct):
    """The body of `POST /v1/batches`."""

    input_file_id: str
    endpoint: Annotated[str, Meta(extra_json_schema={"enum": list(ENDPOINTS)})]
    completion_window: Annotated[str, Meta(extra_json_schema={"pattern": _WINDOW})] = "24h"
    metadata: Annotated[_Metadata, Meta(max_length=16)] | None = None
    output_expires_after: _OutputExpiry | None = None


class ListQuery(Struct):
    """The query of a list of files or batches."""

    after: Annotated[str, Meta(pattern=r"^(file-|batch_)[0-9a-f]{32}$")] | None = None
    limit: str | None = None
    order: Literal["asc", "desc"] = "desc"
    purpose: str | None = None


class BatchRoutes:
    """The routes of OpenAI's Files and Batch APIs."""

    def __init__(
        self, settings: GatewaySettings, store: BatchStore, wake: Callable[[], None]
    ) -> None:
        self._settings = settings
        self._store = store
        self._files = FileStore(store)
        self._batches = FileBatches(store, settings.file_quota)
        self._wake = wake  # Tells the dispatcher that there is work.
        self._lifetime = math.ceil(settings.file_expiry)

    def install(self, app: web.Application) -> None:
        app.router.add_post("/v1/files", self._upload)
        app.router.add_get("/v1/files", self._list_files)
        app.router.add_get("/v1/files/{id}", self._file)
        app.router.add_delete("/v1/files/{id}", self._delete)
        app.router.add_get("/v1/files/{id}/content", self._content, allow_head=False)
        app.router.add_post("/v1/batches", self._create)
        app.router.add_get("/v1/batches", self._list_batches)
        app.router.add_get("/v1/batches/{id}", self._batch)
        app.router.add_post("/v1/batches/{id}/cancel", self._cancel)

    async def _upload(self, request: web.Request) -> web.Response:
        """Read the form, with the file going to Redis as it comes."""
        if request.content_type != "multipart/form-data":
            raise RequestError("Send the file as multipart/form-data, with 'file' and 'purpose'")
        upload = Upload(self._store, self._settings, request[TENANT])
        try:
            await upload.expect(max(0, (request.content_length or 0) - _FORM))
            fields = await _read_form(request, upload, self._settings.send_timeout)
            for required in ("file", "purpose"):
                if required not in fields:
                    raise missing(required)
            lifetime = int(fields.get(_SECONDS, self._lifetime))
            return json_response(await upload.complete(fields["file"], fields["purpose"], lifetime))
        except BaseException:
            await asyncio.shield(upload.abandon())
            raise

    async def _list_files(self, request: web.Request) -> web.Response:
        paging = convert(dict(request.query), ListQuery)
        files = self._files.listing(
            request[TENANT].owner, paging.after, descending=paging.order == "desc"
        )
        wanted = (file async for file in files if paging.purpose in (None, file["purpose"]))
        return await _page(wanted, FILES_PAGE.read(paging.limit))

    async def _file(self, request: web.Request) -> web.Response:
        return json_response(
            await self._files.describe(request.match_info["id"], request[TENANT].owner)
        )

    async def _delete(self, request: web.Request) -> web.Response:
        await self._files.delete(file_id := request.match_info["id"], request[TENANT].owner)
        return json_response({"id": file_id, "object": "file", "deleted": True})

    async def _content(self, request: web.Request) -> web.StreamResponse:
        file = await self._files.describe(request.match_info["id"], request[TENANT].owner)
        response = web.StreamResponse(headers={"X-Content-Type-Options": "nosniff"})
        response.content_type = "application/octet-stream"
        response.content_length = unsent = file["bytes"]
        await response.prepare(request)
        try:
            async for data in self._files.content(file["id"]):
                await response.write(data)
                unsent -= len(data)
        except RequestError:
            pass  # The status has gone out, so only a short body can tell.
        if unsent and request.transport:
            request.transport.abort()
        return response

    async def _create(self, request: web.Request) -> web.Response:
        async with reading_body(request) as data:
            body = convert(await compute(len(data), load, data), BatchRequest)
        tenant = request[TENANT]
        if body.endpoint not in ENDPOINTS:
            raise invalid("endpoint", f"expected one of {', '.join(ENDPOINTS)}")
        window = _seconds(body.completion_window)
        file = await self._files.describe(body.input_file_id, tenant.owner)
        if file["purpose"] != "batch":
            raise invalid("input_file_id", "the file's purpose must be 'batch'")
        terms = {
            name: getattr(body, name) for name in ("endpoint", "completion_window", "metadata")
        }
        expiry = body.output_expires_after
        lifetime = expiry.seconds if expiry else self._lifetime
        batch = await self._batches.create(
            tenant, file["id"], terms, window=window, output_lifetime=lifetime
        )
        self._wake()
        return json_response(batch)

    async def _list_batches(self, request: web.Request) -> web.Response:
        paging = convert(dict(request.query), ListQuery)
        batches = self._batches.listing(request[TENANT].owner, paging.after)
        return await _page(batches, BATCHES_PAGE.read(paging.limit))

    async def _batch(self, request: web.Request) -> web.Response:
        batch = await self._batches.describe(request.match_info["id"], request[TENANT].owner)
        return json_response(batch)

    async def _cancel(self, request: web.Request) -> web.Response:
        batch = await self._batches.cancel(request.match_info["id"], request[TENANT].owner)
        self._wake()
        return json_response(batch)


def _seconds(window: str) -> int:
    found = re.fullmatch(_WINDOW, window)
    if not found or not 1 <= (seconds := int(found[1]) * _UNITS[found[2]]) <= LONGEST_LIFETIME:
        raise invalid("completion_window", "expected a time such as 24h, 90m or 7d, up to 30d")
    return seconds


async def _page(items: AsyncIterator[Json], size: int) -> web.Response:
    read: list[Json] = []
    async for item in items:
        read.append(item)
        if len(read) > size:  # One more tells that there is another page.
            break
    return first_page(read, size)


async def _read_form(request: web.Request, upload: Upload, timeout: float) -> dict[str, str]:
    """The form's fields, which may come in any order. The value of `file` is the file's name."""
    fields: dict[str, str] = {}
    try:
        reader = await request.multipart()
        while part := await asyncio.wait_for(reader.next(), timeout):
            if not isinstance(part, BodyPartReader) or len(fields) == _MOST_FIELDS:
                raise RequestError("The form has nested parts, or too many")
            name, filename = _names(part)
            if name in fields:
                raise RequestError("The form has two fields of one name")
            if name == "file":
                fields[name] = filename
                async for data in _chunks(part, timeout):
                    await upload.write(data)
            else:
                fields[name] = _checked(name, await _text(part, timeout))
    except TimeoutError:
        message = f"No more of the upload came for {timeout:g} s"
        raise RequestError(message, code="upload_stalled", status=408) from None
    except (ValueError, KeyError, RuntimeError, HttpProcessingError, web.RequestPayloadError):
        raise RequestError("The request body is not a whole multipart form") from None
    return fields


async def _chunks(part: BodyPartReader, timeout: float) -> AsyncIterator[bytes]:
    while not part.at_eof():
        async with asyncio.timeout(timeout):
            data = await part.read_chunk(CHUNK)
        yield data


async def _text(part: BodyPartReader, timeout: float) -> str:
    text = b""
    async for data in _chunks(part, timeout):
        if len(text := text + data) > _LONGEST_FIELD:
            raise RequestError(f"Only the form's 'file' may have more than {_LONGEST_FIELD} bytes")
    return text.decode(errors="replace")


def _names(part: BodyPartReader) -> tuple[str, str]:
    """The names of a field and its file. aiohttp's parser gives up on one with two semicolons."""
    header, message = "Content-Disposition", email.message.Message()
    message[header] = part.headers.get(header, "").encode(errors="replace").decode()
    if len(filename := message.get_filename() or "upload") > MAX_NAME_LENGTH:
        raise invalid("file", f"its name may have {MAX_NAME_LENGTH} characters at most")
    return str(message.get_param("name", "", header)), filename.encode(errors="replace").decode()


def _checked(name: str, value: str) -> str:
    if name == "purpose" and value not in PURPOSES:
        raise invalid(name, f"expected one of {', '.join(PURPOSES)}")
    if name == _ANCHOR and value != "created_at":
        raise invalid("expires_after.anchor", "expected created_at")
    is_seconds = re.fullmatch(r"[0-9]{1,7}", value) and 1 <= int(value) <= LONGEST_LIFETIME
    if name == _SECONDS and not is_seconds:
        raise invalid("expires_after.seconds", f"expected an integer from 1 to {LONGEST_LIFETIME}")
    return value
