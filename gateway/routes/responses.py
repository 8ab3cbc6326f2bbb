"""The routes that read, follow, cancel and delete stored responses."""

from __future__ import annotations

from typing import Annotated, Literal

from aiohttp import web
from msgspec import Meta, Struct

from tailrace.gateway.http.bodies import convert, invalid, quote
from tailrace.gateway.http.connection import json_response
from tailrace.gateway.http.keys import TENANT
from tailrace.gateway.http.paging import PageSize, first_page
from tailrace.gateway.serving.relay import Relay
from tailrace.gateway.serving.store import ResponseStore

ITEMS_PAGE = PageSize(default=20, most=100)


class ItemsQuery(Struct):
    """The query of a response's `input_items`."""

    after: str | None = None
    limit: str | None = None
    order: Literal["asc", "desc"] = "desc"


class RetrieveQuery(Struct):
    """The query of `GET /v1/responses/{id}`."""

    stream: Literal["true", "false"] = "false"
    starting_after: Annotated[str, Meta(pattern=r"^(-1|[0-9]{1,18})$")] = "-1"


class ResponseRoutes:
    """The routes under `/v1/responses/{id}`."""

    def __init__(self, store: ResponseStore, relay: Relay) -> None:
        self._store = store
        self._relay = relay

    def install(self, app: web.Application) -> None:
        app.router.add_post("/v1/responses/{id}/cancel", self._cancel)
        app.router.add_get("/v1/responses/{id}", self._retrieve)
        app.router.add_delete("/v1/responses/{id}", self._delete)
        app.router.add_get("/v1/responses/{id}/input_items", self._input_items)

    async def _retrieve(self, request: web.Request) -> web.StreamResponse:
        query = convert(dict(request.query), RetrieveQuery)
        response_id, owner = request.match_info["id"], request[TENANT].owner
        if query.stream == "false":
            return json_response(await self._store.response(response_id, owner))
        async with self._store.follow(response_id, owner) as (spec, job_log):
            skip = int(query.starting_after) + 1  # Each frame has the next number, from 0.
            return await self._relay.stream(request, spec, job_log, skip=skip)

    async def _cancel(self, request: web.Request) -> web.Response:
        return json_response(
            await self._store.cancel(request.match_info["id"], request[TENANT].owner)
        )

    async def _delete(self, request: web.Request) -> web.Response:
        response_id = request.match_info["id"]
        await self._store.delete(response_id, request[TENANT].owner)
        return json_response({"id": response_id, "object": "response", "deleted": True})

    async def _input_items(self, request: web.Request) -> web.Response:
        paging = convert(dict(request.query), ItemsQuery)
        size = ITEMS_PAGE.read(paging.limit)
        items = await self._store.input_items(request.match_info["id"], request[TENANT].owner)
        if paging.order == "desc":
            items.reverse()
        if paging.after is not None:
            # Of items that share an id the last counts, or paging would go round for ever.
            ends = {item["id"]: index + 1 for index, item in enumerate(items)}
            if paging.after not in ends:
                raise invalid("after", f"the response has no input item {quote(paging.after)}")
            items = items[ends[paging.after] :]
        return first_page(items, size)
