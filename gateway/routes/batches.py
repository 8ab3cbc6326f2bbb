"""`/v1/files` and `/v1/batches`."""

from __future__ import annotations

import math
import re
from collections.abc import AsyncIterator, Callable
from typing import Annotated, Literal

from aiohttp import web
from msgspec import Meta, Struct

from tailrace.gateway.batches.files import FileStore
from tailrace.gateway.batches.lines import ENDPOINTS
from tailrace.gateway.batches.records import FileBatches
from tailrace.gateway.batches.uploads import LONGEST_LIFETIME, receive
from tailrace.gateway.bodies import Json, convert, invalid, load
from tailrace.gateway.paging import PageSize, first_page
from tailrace.gateway.settings import GatewaySettings
from tailrace.gateway.wire import TENANT, json_response, read_body
from tailrace.protocol.errors import RequestError

FILES_PAGE = PageSize(default=10_000, most=10_000)
BATCHES_PAGE = PageSize(default=20, most=100)

_UNITS = {"s": 1, "m": 60, "h": 3600, "d": 86_400}
_WINDOW = "^([0-9]{1,7})([smhd])$"
_Metadata = dict[Annotated[str, Meta(max_length=64)], Annotated[str, Meta(max_length=512)]]


class _OutputExpiry(Struct):
    seconds: Annotated[int, Meta(ge=1, le=LONGEST_LIFETIME)]
    anchor: Literal["created_at"] = "created_at"


class BatchRequest(Struct):
    input_file_id: str
    endpoint: Annotated[str, Meta(extra_json_schema={"enum": list(ENDPOINTS)})]
    completion_window: Annotated[str, Meta(extra_json_schema={"pattern": _WINDOW})] = "24h"
    metadata: Annotated[_Metadata, Meta(max_length=16)] | None = None
    output_expires_after: _OutputExpiry | None = None


class ListQuery(Struct):
    after: Annotated[str, Meta(pattern=r"^(file-|batch_)[0-9a-f]{32}$")] | None = None
    limit: str | None = None
    order: Literal["asc", "desc"] = "desc"
    purpose: str | None = None


class BatchRoutes:
    def __init__(
        self,
        settings: GatewaySettings,
        files: FileStore,
        batches: FileBatches,
        wake: Callable[[], None],
    ) -> None:
        self._files = files
        self._batches = batches
        self._wake = wake
        self._lifetime = math.ceil(settings.file_expiry)
        self._patience = settings.send_timeout

    def install(self, router: web.UrlDispatcher) -> None:
        router.add_post("/v1/files", self._upload)
        router.add_get("/v1/files", self._list_files)
        router.add_get("/v1/files/{id}", self._file)
        router.add_delete("/v1/files/{id}", self._delete)
        router.add_get("/v1/files/{id}/content", self._content, allow_head=False)
        router.add_post("/v1/batches", self._create)
        router.add_get("/v1/batches", self._list_batches)
        router.add_get("/v1/batches/{id}", self._batch)
        router.add_post("/v1/batches/{id}/cancel", self._cancel)

    async def _upload(self, request: web.Request) -> web.Response:
        upload = self._files.upload(request[TENANT])
        return json_response(await receive(request, upload, self._lifetime, self._patience))

    async def _list_files(self, request: web.Request) -> web.Response:
        paging = convert(dict(request.query), ListQuery)
        files = self._files.listing(
            request[TENANT], paging.after, descending=paging.order == "desc"
        )
        wanted = (file async for file in files if paging.purpose in (None, file["purpose"]))
        return await _page(wanted, FILES_PAGE.read(paging.limit))

    async def _file(self, request: web.Request) -> web.Response:
        return json_response(await self._files.describe(request.match_info["id"], request[TENANT]))

    async def _delete(self, request: web.Request) -> web.Response:
        await self._files.delete(file_id := request.match_info["id"], request[TENANT])
        return json_response({"id": file_id, "object": "file", "deleted": True})

    async def _content(self, request: web.Request) -> web.StreamResponse:
        file = await self._files.describe(request.match_info["id"], request[TENANT])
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
        body, tenant = convert(load(await read_body(request)), BatchRequest), request[TENANT]
        if body.endpoint not in ENDPOINTS:
            raise invalid("endpoint", f"expected one of {', '.join(ENDPOINTS)}")
        window = _seconds(body.completion_window)
        file = await self._files.describe(body.input_file_id, tenant)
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
        batches = self._batches.listing(request[TENANT], paging.after)
        return await _page(batches, BATCHES_PAGE.read(paging.limit))

    async def _batch(self, request: web.Request) -> web.Response:
        return json_response(
            await self._batches.describe(request.match_info["id"], request[TENANT])
        )

    async def _cancel(self, request: web.Request) -> web.Response:
        batch = await self._batches.cancel(request.match_info["id"], request[TENANT])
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
