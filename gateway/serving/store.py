"""Stored responses, in Redis.

A response is a hash of `format`, `previous`, `input`, `output` and `response`. It holds only its
own items and names the response before it, so a chain takes room in proportion to its length.

A detached job may end with no gateway attached. Until its response is stored, its log stands in,
and whoever first needs the response stores it. Responses are in the home shard, and a job in any.
"""

from __future__ import annotations

import contextlib
import functools
import re
from collections.abc import AsyncIterator, Sequence
from typing import Any

from tailrace.gateway.apis.common.api import ParsedRequest, ResolvedInput
from tailrace.gateway.apis.responses.items import job_of_item, listed
from tailrace.gateway.apis.responses.reply import ID_PREFIX, complete, unfinished
from tailrace.gateway.apis.responses.request import ResponseView
from tailrace.gateway.http.bodies import Json, decode, dump, invalid, quote
from tailrace.gateway.http.sharing import compute
from tailrace.gateway.serving.relay import ReplySpec, decode_spec
from tailrace.gateway.serving.replies import fold_events
from tailrace.gateway.settings import GatewaySettings
from tailrace.protocol.errors import RequestError, TooManyRequests
from tailrace.protocol.events import Done, Event, Failed
from tailrace.protocol.queue.cell import Scripts, milliseconds
from tailrace.protocol.queue.log_reader import LogReader
from tailrace.protocol.queue.producer import Producer
from tailrace.protocol.queue.shard_client import Argument, ShardClient
from tailrace.protocol.tenants import ANONYMOUS, INBOX

FORMAT = b"1"

_RESPONSE_ID = re.compile(rf"{ID_PREFIX}([0-9a-f]{{32}})")
_GONE = "it has expired, was deleted, or was never stored"
_TOO_FULL = {b"redis_full": "Redis is too full", b"storage": "This API key's storage is too full"}


class ResponseStore:
    """Each tenant's stored responses. Its coroutines raise `RequestError`."""

    def __init__(self, producer: Producer, settings: GatewaySettings) -> None:
        self.expiry = settings.store_expiry
        self._producer = producer
        self._log_retention = milliseconds(settings.stream_retention)
        self._max_size = settings.max_body_size  # Bytes that a request's references may stand for.
        self._scripts = functools.cache(_scripts_of)

    async def resolve(self, parsed: ParsedRequest[Any], tenant: str) -> ParsedRequest[Any]:
        """Finish parsing a request that refers to stored responses or their items."""
        assert parsed.refers_to is not None
        ancestors, earlier = await self._chain(parsed.refers_to.previous, tenant)
        items = await self._resolve_items(parsed.refers_to.items, tenant)
        parsed = parsed.refers_to.resolve(ResolvedInput(items, earlier, tuple(ancestors)))
        # A detached response may be stored much later, and its chain must last until then.
        if ancestors and isinstance(parsed.view, ResponseView) and parsed.view.is_stored:
            await self._producer.call(lambda: self._renew(ancestors, tenant))
        return parsed

    async def check_id(self, job_id: str, tenant: str) -> None:
        """Refuse an id whose response has outlasted its job: a new job would overwrite it."""
        producer, key = self._producer, self._key(job_id, tenant)
        is_stored = await producer.call(lambda: producer.client.exists(key))
        if is_stored and not await producer.status(job_id, owner=tenant):
            message = (
                f"This idempotency key made the stored response {ID_PREFIX}{job_id}. "
                "Retrieve that, or use a new key."
            )
            raise RequestError(message, code="idempotency_key_reused", status=422)

    async def save(self, spec: ReplySpec, events: Sequence[Event], tenant: str) -> None:
        """Store the response of a job that succeeded. Doing so twice is harmless."""
        response = await fold_events(spec.path, spec.meta, spec.view, events)
        await self._write(spec, _fields(spec, response), tenant)

    async def response(self, response_id: str, tenant: str) -> Json:
        stored = await self._read(_job_of(response_id), tenant, "response", "output", as_is=True)
        if stored is None:
            raise _not_found(response_id)
        return complete(dict(stored["response"], output=stored["output"]))

    async def input_items(self, response_id: str, tenant: str) -> list[Json]:
        stored = await self._read(_job_of(response_id), tenant, "input", as_is=True)
        if stored is None:
            raise _not_found(response_id)
        return list(stored["input"])

    @contextlib.asynccontextmanager
    async def follow(
        self, response_id: str, tenant: str
    ) -> AsyncIterator[tuple[ReplySpec, LogReader]]:
        job_id = _job_of(response_id)
        job = job_id and await self._producer.status(job_id, owner=tenant)
        if not job_id or not job or not (spec := _stored_spec(job.view)):
            await self.response(response_id, tenant)
            raise invalid(
                "stream", "only a background or resumable response has one, until it expires"
            )
        async with self._producer.attach(job_id, owner=tenant) as job_log:
            yield spec, job_log

    async def cancel(self, response_id: str, tenant: str) -> Json:
        if not (await self.response(response_id, tenant))["background"]:
            raise RequestError("Only a response made with 'background' can be cancelled")
        await self._producer.cancel(response_id.removeprefix(ID_PREFIX), owner=tenant)
        return await self.response(response_id, tenant)

    async def delete(self, response_id: str, tenant: str) -> None:
        if (job_id := _job_of(response_id)) is None:
            raise _not_found(response_id)
        producer, was_in_log = self._producer, False
        job = await producer.status(job_id, owner=tenant)
        if job and _stored_spec(job.view):  # First, so that nobody stores it afresh.
            await producer.forget(job_id, owner=tenant)
            was_in_log = not job.is_settled
        if not (await self._discard(job_id, tenant) or was_in_log):
            raise _not_found(response_id)

    async def _discard(self, job_id: str, tenant: str) -> bool:
        keys = [self._key(job_id, tenant)]
        return bool(await self._run(self._producer.home, "discard", keys=keys))

    async def _write(self, spec: ReplySpec, fields: Json, tenant: str) -> None:
        """One script does all for a job at home. Another shard is asked before, and told after."""
        job_id = spec.meta.id
        if (shard := self._producer.shard_of(job_id)) is self._producer.home:
            await self._keep(spec, fields, tenant)
            return
        with contextlib.suppress(RequestError):  # The response is whole without its shard.
            if await shard.call(lambda: shard.client.hexists(shard.keys.job(job_id), "settled")):
                return
        await self._keep(spec, fields, tenant)
        with contextlib.suppress(RequestError):
            if await self._run(shard, "settle", job_id, self._log_retention):
                await self._discard(job_id, tenant)

    async def _keep(self, spec: ReplySpec, fields: Json, tenant: str) -> None:
        keys = [self._key(job_id, tenant) for job_id in (spec.meta.id, *spec.view.ancestors)]
        pairs = [part for name, value in fields.items() for part in (name, dump(value))]
        lifetimes = milliseconds(self.expiry), self._log_retention
        arguments = spec.meta.id, tenant, *lifetimes, "format", FORMAT, *pairs
        if shortage := await self._run(self._producer.home, "keep", *arguments, keys=keys):
            message = f"{_TOO_FULL[shortage]} to store the response; 'store': false needs no room."
            raise TooManyRequests(message, shortage.decode(), 1)

    async def _renew(self, job_ids: Sequence[str], tenant: str) -> None:
        async with self._producer.client.pipeline(transaction=False) as pipeline:
            for job_id in job_ids:
                pipeline.pexpire(self._key(job_id, tenant), milliseconds(self.expiry), gt=True)
            await pipeline.execute()

    async def _chain(self, last: str | None, tenant: str) -> tuple[list[str], list[Json]]:
        ancestors: list[str] = []
        turns: list[list[Json]] = []
        wanted = last
        while wanted:
            job_id = _job_of(wanted)
            stored = await self._read(job_id, tenant, "previous", "input", "output")
            if job_id is None or stored is None:
                which = "The previous response" if wanted == last else "The earlier response"
                raise RequestError(
                    f"{which} {quote(wanted)} has not completed, or was not found: {_GONE}",
                    param="previous_response_id",
                    code="previous_response_not_found",
                )
            if job_id in ancestors:  # An idempotency key gives the same id each time it is used.
                raise invalid("previous_response_id", f"{quote(wanted)} comes before itself")
            ancestors.append(job_id)
            turns.append(stored["input"] + stored["output"])
            wanted = stored["previous"]
        return ancestors, [item for turn in reversed(turns) for item in turn]

    async def _resolve_items(self, items: list[Json], tenant: str) -> list[Json]:
        """Put items in place of references to them, reading one response at a time."""
        places: dict[str | None, list[int]] = {}
        for index, item in enumerate(items):
            if item["type"] == "item_reference":
                places.setdefault(job_of_item(item["id"]), []).append(index)
        resolved, size = list(items), 0
        for job_id, indices in places.items():
            stored = await self._read(job_id, tenant, "input", "output") or {}
            held = {item["id"]: item for side in stored.values() for item in side}
            for index in indices:
                if (reference := items[index]["id"]) not in held:
                    reason = f"the item {quote(reference)} was not found: {_GONE}"
                    raise invalid(f"input[{index}]", reason, code="item_not_found")
                resolved[index] = held[reference]
                if (size := size + len(dump(held[reference]))) > self._max_size:
                    message = f"The items referred to exceed the limit of {self._max_size} bytes"
                    raise RequestError(message, param="input", code="request_too_large", status=413)
        return resolved

    async def _read(
        self, job_id: str | None, tenant: str, *names: str, as_is: bool = False
    ) -> Json | None:
        """With `as_is`, a response that is unfinished or has failed counts too."""
        if job_id is None:
            return None
        # A response that is stored already needs no other shard, so none that is away hides it.
        if self._producer.is_cluster and (stored := await self._read_stored(job_id, tenant, names)):
            return stored
        # The job comes first: the other way round, one that settled in between would be missed.
        job = await self._producer.status(job_id, owner=tenant)
        if not job or job.is_settled or not (spec := _stored_spec(job.view)):
            return await self._read_stored(job_id, tenant, names)
        if job.state == "ended":
            fields, succeeded = await self._settle(spec, tenant)
        else:
            status = "in_progress" if job.state == "running" else "queued"
            fields, succeeded = _fields(spec, unfinished(spec.meta, spec.view, status)), False
        return {name: fields[name] for name in names} if succeeded or as_is else None

    async def _settle(self, spec: ReplySpec, tenant: str) -> tuple[Json, bool]:
        """Read an ended job's response from its log, and store it if the job succeeded."""
        async with self._producer.attach(spec.meta.id, owner=tenant) as job_log:
            events = [e async for records in job_log for record in records for e in record.events]
            if isinstance(events[-1], Failed) and not job_log.saw_job_end:
                raise RequestError.from_event(events[-1])
            fields = _fields(spec, await fold_events(spec.path, spec.meta, spec.view, events))
            if succeeded := isinstance(events[-1], Done):
                with contextlib.suppress(RequestError):  # The log goes on standing in.
                    await self._write(spec, fields, tenant)
        return fields, succeeded

    async def _read_stored(self, job_id: str, tenant: str, names: Sequence[str]) -> Json | None:
        key, client = self._key(job_id, tenant), self._producer.client
        version, *values = await self._producer.call(lambda: client.hmget(key, ["format", *names]))
        if version is None:
            return None
        if version != FORMAT:
            message = "A gateway of another version stored this response; upgrade this one"
            raise RequestError(message, code="unknown_format", status=503)
        decoded = await compute(sum(map(len, values)), lambda: [*map(decode, values)])
        return dict(zip(names, decoded, strict=True))

    async def _run(
        self, shard: ShardClient, script: str, *arguments: Argument, keys: Sequence[str] = ()
    ) -> Any:
        return await shard.call(lambda: self._scripts(shard).run(script, *arguments, keys=keys))

    def _key(self, job_id: str, tenant: str) -> str:
        # The inbox pays for its responses, but has no way to retrieve them except with no key.
        owner = ANONYMOUS.owner if tenant == INBOX.owner else tenant
        return f"{self._producer.keys.prefix}response:{owner}:{job_id}"


def _scripts_of(shard: ShardClient) -> Scripts:
    return Scripts(shard.client, shard.keys, __package__, ["stored"])


def _stored_spec(encoded: bytes) -> ReplySpec | None:
    """A detached job's spec, if its reply is one to store."""
    spec = decode_spec(encoded)
    return spec if spec.is_stored else None


def _fields(spec: ReplySpec, response: Json) -> Json:
    return {
        "previous": response["previous_response_id"],
        "input": [listed(item, spec.meta.id, index) for index, item in enumerate(spec.view.input)],
        "output": response["output"],
        "response": response | {"output": []},
    }


def _job_of(response_id: str) -> str | None:
    """Only an id that a gateway could have made becomes part of a key."""
    found = _RESPONSE_ID.fullmatch(response_id)
    return found[1] if found else None


def _not_found(response_id: str) -> RequestError:
    message = f"The response {quote(response_id)} was not found: {_GONE}"
    return RequestError(message, code="not_found", status=404)
