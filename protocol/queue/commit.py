"""A worker's commits: what lua/append.lua and lua/commit.lua are sent, and what they reply.

commit.lua looks a job up for each of its records, and may then give the job a permit. Records that
a permit covers go to append.lua, which has nothing to look up and checks them all at once.
"""

from __future__ import annotations

import struct
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

from tailrace.protocol.metrics.recording import plain_tokens
from tailrace.protocol.queue.claim import Claim
from tailrace.protocol.records import delivery

_MOST_PERMITTED = 2048  # Each is three values on Lua's stack, which holds 8,000.
_BYTE, _SHORT, _INT = (struct.Struct(f">{code}").pack for code in "BHI")


class _Permit(NamedTuple):
    """What Redis has said of a job, so that it need not look again."""

    token: str  # Of the claim.
    job_id: bytes
    limit: int  # The log is measured when it reaches this length.
    gateways: list[bytes]
    key: bytes | None  # The name under which usage is counted. A batch's line has none.


class Committer:
    """One worker's permits in one Redis. Several threads may call it.

    Permits hold while Redis has their stamp, which it drops when what they say may have changed.
    """

    def __init__(self, queue: str, worker: str) -> None:
        self.queue = queue
        self.worker = worker
        self.current: tuple[bytes, dict[str, _Permit]] = b"", {}

    def prepare(self, claims: Sequence[Claim]) -> Commit:
        """A commit of what Redis lacks of these claims' logs."""
        return Commit(self, claims)

    def permits_under(self, stamp: bytes) -> dict[str, _Permit]:
        """By the id of a job. Those of any other stamp are forgotten."""
        if (current := self.current)[0] != stamp:
            current = self.current = stamp, {}
        return current[1]


class _Permitted:
    """The records of a commit that permits cover, with the frames and the usage that they make."""

    def __init__(self) -> None:
        self.ends: dict[Claim, int] = {}
        self._ids: list[bytes] = []
        self._appends: list[bytes] = []
        self._deliveries: defaultdict[bytes, list[bytes]] = defaultdict(list)
        self._tokens: defaultdict[bytes | None, int] = defaultdict(int)

    def add(self, claim: Claim, permit: _Permit) -> bool:
        """Returns whether the permit covers what Redis lacks of this claim's log."""
        token, job_id, limit, gateways, key = permit
        end, tokens = len(claim.log), plain_tokens(claim.uncounted)
        if tokens is None or end >= limit or claim.complete or claim.token != token:
            return False
        if len(self.ends) == _MOST_PERMITTED:
            return False
        records = bytes(claim.log[claim.committed :])
        self.ends[claim] = end
        self._ids += _BYTE(len(job_id)), job_id
        self._appends += _SHORT(len(records)), records, _INT(end)
        if tokens:
            self._tokens[key] += tokens
        if records:
            part = delivery(job_id, claim.committed, records)
            for gateway in gateways:
                self._deliveries[gateway].append(part)
        return True

    def pack(self) -> bytes:
        """One argument for all: Redis spends half as long on each argument as on an append."""
        if not self.ends:
            return b""
        usage = {key: n for key, n in self._tokens.items() if key is not None}
        parts = [_SHORT(len(counted)) for counted in (self.ends, self._deliveries, usage)]
        parts += self._ids + self._appends
        for gateway, deliveries in self._deliveries.items():
            frame = b"".join(deliveries)
            parts += _SHORT(len(gateway)), gateway, _INT(len(frame)), frame
        for key, amount in usage.items():
            digits = b"%d" % amount
            parts += _INT(len(key)), key, _INT(amount), _BYTE(len(digits)), digits
        return b"".join(parts) + b"%d" % sum(self._tokens.values())


class Commit:
    """One call of the script: its arguments, and what its reply means for the claims."""

    def __init__(self, committer: Committer, claims: Sequence[Claim]) -> None:
        self.claims = claims
        self._committer = committer
        self._others: dict[Claim, int] = {}  # How long each log was.
        stamp, permits = committer.current
        permitted = _Permitted()
        in_full: list[object] = []
        for claim in claims:
            if not ((permit := permits.get(claim.job_id)) and permitted.add(claim, permit)):
                self._others[claim] = len(claim.log)
                records = bytes(claim.log[claim.committed :])
                in_full += claim.job_id, claim.token, claim.committed, records
                in_full += claim.uncounted, claim.usage.outcome
        self._permitted = permitted.ends
        self.arguments = [committer.queue, committer.worker, stamp, permitted.pack(), *in_full]

    def apply(self, reply: Any) -> list[Claim]:
        """Note what Redis has, and which claims are lost: all, if the reply is `None`.

        Returns the claims to commit again.
        """
        if reply is None:
            for claim in self.claims:
                claim.lost = True
            return []
        if not (reply and reply[1]):
            for claim, end in self._permitted.items():
                claim.committed = end
        if not reply:  # Permits covered everything.
            return []
        stamp, refused, *results = reply
        permits = self._committer.permits_under(stamp)
        again = list(self._permitted) if refused else []
        for claim in again:  # Or each job that is cancelled meanwhile would hold them up once more.
            permits.pop(claim.job_id, None)
        for (claim, end), (length, *permit) in zip(self._others.items(), results, strict=True):
            permits.pop(claim.job_id, None)
            if not 0 <= length <= len(claim.log):
                claim.lost = True
                continue
            claim.committed = length
            if length < end:  # As when Redis has lost a log's end in a restart or a failover.
                again.append(claim)
            elif permit:
                limit, routes, key = permit
                job_id = claim.job_id
                permits[job_id] = _Permit(claim.token, job_id.encode(), limit, routes.split(), key)
        return again
