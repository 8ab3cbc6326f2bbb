"""API keys: who is calling, and whose stored things are theirs."""

from __future__ import annotations

import asyncio
import contextlib
import itertools
from collections.abc import AsyncIterator, Iterable, Mapping
from dataclasses import replace
from pathlib import Path

import msgspec
import structlog
from aiohttp import web

from tailrace.gateway.http.connection import SHOW_WORKERS, is_set
from tailrace.gateway.http.key_file import (
    KeyEntry,
    digest_of,
    parse_key_file,
    read_key_file,
    sha256_of,
)
from tailrace.gateway.settings import GatewaySettings
from tailrace.protocol.errors import RequestError, SetupError
from tailrace.protocol.queue.cell import Scripts
from tailrace.protocol.queue.producer import Producer
from tailrace.protocol.tenants import ANONYMOUS, INBOX, Tenant, unnamed

TENANT = web.RequestKey("tenant", Tenant)
RATE_HEADERS = web.RequestKey("rate_headers", dict[str, str])  # For whatever reply follows.

POLL_INTERVAL = 0.5  # Seconds between reads of the key file.
_POLLS_PER_BINDING = 10  # So that gateways agree again after Redis has lost its data.

log = structlog.get_logger()


def shows_workers(request: web.Request) -> bool:
    """Whether a stream is to name its workers. A user may ask, but sees nothing of the fleet."""
    return is_set(request, SHOW_WORKERS) and request[TENANT].role != "user"


class _Binding(msgspec.Struct, frozen=True):
    """What Redis keeps under the owner of a name: its entry in the file, as last read."""

    tenant: Tenant
    sha256: str


class ApiKeys:
    """The accepted keys: those of `--api-key`, and those that the key file lists now.

    A name in the file is bound in Redis to an owner, which no other name ever gets. That is the
    digest of its first secret, under which the same secret stored things as an `--api-key`.
    """

    def __init__(self, settings: GatewaySettings, producer: Producer) -> None:
        if not all(key.strip() for key in settings.api_keys):
            raise SetupError("An API key is empty; give it a value, or leave the option out")
        self._settings = settings
        self._producer = producer
        self._scripts = Scripts(producer.client, producer.keys, __package__)
        # The 1 is the version of their formats.
        self._owners_key = f"{producer.keys.prefix}owners:1"
        self._tenants_key = f"{producer.keys.prefix}tenants:1"
        secrets = [key.strip() for key in settings.api_keys]
        self._flags = {digest_of(secret): sha256_of(secret) for secret in secrets}
        self._entries: dict[str, KeyEntry] = {}  # By sha256.
        self._owners: dict[str, str] = {}  # By name.
        self._content: bytes | str = b""  # The file as last judged, or why it could not be read.
        if path := settings.key_file:
            self._content = read_key_file(path)
            self._entries = parse_key_file(path, self._content, settings.api_keys)

    async def authenticate(self, headers: Mapping[str, str], *, bind: bool = True) -> Tenant:
        """The caller. Without `bind` this needs no Redis, and the owner is not to be used."""
        if not self._settings.has_keys:
            return ANONYMOUS
        scheme, _, token = headers.get("Authorization", "").partition(" ")
        # Some clients fill both headers, one of them with a placeholder.
        for offered in (token if scheme.lower() == "bearer" else "", headers.get("x-api-key", "")):
            # Only hashes are compared, so the time that it takes reveals nothing of a secret.
            secret = offered.strip()
            if (digest := digest_of(secret)) in self._flags:
                return unnamed(digest)
            if entry := self._entries.get(sha256_of(secret)):
                name = entry.tenant.name
                if bind and name not in self._owners:
                    await self._bind([replace(entry, digest=digest)])
                return replace(entry.tenant, owner=self._owners.get(name) or _spare_owner(name))
        raise RequestError(
            "The API key is missing or wrong; send it as 'Authorization: Bearer' or 'x-api-key'",
            code="invalid_api_key",
            status=401,
        )

    async def tenant_of(self, owner: str) -> Tenant:
        """An owner's tenant as any gateway last knew it, for work that outlasts a request."""
        if owner == INBOX.owner:
            return INBOX
        if owner and owner not in self._flags and (binding := await self._binding(owner)):
            return replace(binding.tenant, owner=owner)
        return unnamed(owner)

    async def running(self, app: web.Application) -> AsyncIterator[None]:
        with contextlib.suppress(RequestError):  # The producer logs that Redis is away.
            await self._refuse_replaced_secrets()
        if not (path := self._settings.key_file):
            yield
            return
        self._log_keys()
        await self._bind_all()
        task = asyncio.create_task(self._watch(path))
        yield
        task.cancel()
        await asyncio.wait([task])

    async def _refuse_replaced_secrets(self) -> None:
        for digest, sha256 in self._flags.items():
            if (binding := await self._binding(digest)) and binding.sha256 != sha256:
                raise SetupError(
                    f"An --api-key is a secret that [{binding.tenant.name}] has replaced, and "
                    "would open what that key has stored; choose another"
                )

    async def _binding(self, owner: str) -> _Binding | None:
        client = self._producer.client
        stored = await self._producer.call(lambda: client.hget(self._tenants_key, owner))
        return msgspec.json.decode(stored, type=_Binding) if stored else None

    async def _watch(self, path: Path) -> None:
        """Reading by name, and comparing content, follows renames and swaps of symlinks."""
        previous = self._content
        for poll in itertools.count(1):
            await asyncio.sleep(POLL_INTERVAL)
            try:
                content = await asyncio.to_thread(_read, path)
                # Half a file may be valid TOML, so an edit counts once it has stood still.
                is_edited = content == previous != self._content
                previous = content
                if is_edited:
                    self._load(path, content)
                if is_edited or poll % _POLLS_PER_BINDING == 0:
                    await self._bind_all()
            except Exception as error:  # Were this task to end, no key could be revoked.
                log.error("watching the key file failed", exc_info=error)

    def _load(self, path: Path, content: bytes | str) -> None:
        self._content = content
        try:
            if isinstance(content, str):
                raise SetupError(content)
            self._entries = parse_key_file(path, content, self._settings.api_keys)
        except SetupError as error:
            log.error("keeping the old keys", cause=str(error))
        else:
            self._log_keys()

    def _log_keys(self) -> None:
        if self._entries:
            log.info("key file read", keys=len(self._entries))
        else:
            log.warning("the key file lists no keys, so it admits nobody")

    async def _bind_all(self) -> None:
        with contextlib.suppress(RequestError):  # A later poll, or a key's request, tries again.
            await self._bind(self._entries.values())

    async def _bind(self, entries: Iterable[KeyEntry]) -> None:
        names, arguments = [], list[str | bytes]()
        for entry in entries:
            names.append(name := entry.tenant.name)
            wanted = self._owners.get(name) or entry.digest or ""
            terms = msgspec.json.encode(_Binding(entry.tenant, entry.sha256), order="deterministic")
            arguments += (name, wanted, _spare_owner(name), terms)
        keys = self._owners_key, self._tenants_key
        owners = await self._producer.call(lambda: self._scripts.run("bind", *arguments, keys=keys))
        self._owners |= {
            name: owner.decode() for name, owner in zip(names, owners, strict=True) if owner
        }


def _spare_owner(name: str) -> str:
    """For a name whose first secret has been another name's."""
    return sha256_of(f"tailrace key name:{name}")


def _read(path: Path) -> bytes | str:
    try:
        return read_key_file(path)
    except SetupError as error:
        return str(error)
