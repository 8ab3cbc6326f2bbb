"""Tenants: those who share a deployment, each with its own things, limits and usage."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

Role = Literal["user", "monitor", "admin"]


@dataclass(frozen=True, kw_only=True)
class KeyLimits:
    """What one key may use, over all gateways. A limit is off at 0."""

    requests_per_minute: int = 0
    tokens_per_minute: int = 0
    concurrency: int = 0  # Unfinished requests.
    storage: int = 0  # Bytes of Redis's memory. Its `maxmemory` bounds each key in any case.


@dataclass(frozen=True, kw_only=True)
class Tenant:
    """An API key's holder, the inbox, or all callers of a gateway that has no keys."""

    owner: str  # Opaque. Its things are stored, and its cached prefixes are salted, under this.
    name: str  # In logs, metrics and usage.
    role: Role = "user"
    models: frozenset[str] | None = None  # `None` is every model.
    limits: KeyLimits = KeyLimits()

    def may_use(self, *names: str) -> bool:
        """Whether it may use a model that goes by these names."""
        return self.models is None or not self.models.isdisjoint(names)


ANONYMOUS = Tenant(owner="", name="anonymous", role="admin")
INBOX = Tenant(owner="inbox", name="inbox")


def unnamed(owner: str) -> Tenant:
    """The tenant of an owner that has no entry in a key file, such as a key's digest."""
    fixed = {tenant.owner: tenant for tenant in (ANONYMOUS, INBOX)}
    return fixed.get(owner) or Tenant(owner=owner, name=f"key-{owner[:8]}", role="admin")
