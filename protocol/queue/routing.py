"""Choosing a job's shard: the one that has its prefix cached, unless another is much less busy.

A gateway has no tokenizer, so a prefix here is a run of a prompt's bytes. All gateways note where
they sent each prefix, in the shard that the prompt's first block hashes to.
"""

from __future__ import annotations

import asyncio
import hashlib
import random
import time
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import msgspec

from tailrace.protocol.jobs import Chat, Generate, Infill, Job, StoredJob
from tailrace.protocol.queue.cell import escape
from tailrace.protocol.queue.shard_client import ShardClient, poll
from tailrace.protocol.queue.summary import Need, Offer, summaries
from tailrace.protocol.queue.turns import Turns

_BLOCK = 128  # Bytes.
_LONGEST = 2**21  # Bytes of a prompt that are hashed, which the event loop has to wait for.
_SOUGHT, _NOTED = 8, 2  # Multiples of each power of two, in `_lengths`.
_REMEMBERED = 4096  # Digests.
_IMBALANCE = 1.25  # Times the lightest load, up to which a shard keeps its prefixes' jobs.
_LEAD = 5  # Jobs that it may have on top of that,
_BLOCKS_PER_JOB = 128  # and one more for each so many blocks that it has cached.
_BYTES_PER_TOKEN = 2  # Few texts have less.
_LIKE_CONTEXT = 0.875  # Of the largest. Like workers differ a little, with their free memory.
_SHUNNED = 5.0  # Seconds for which a shard that lacked memory gets no job that could go elsewhere.


class Prefixes(NamedTuple):
    """The digests of some of a prompt's prefixes, by their length in blocks, the longest first."""

    sought: dict[int, bytes]
    noted: list[bytes]

    @classmethod
    def of(cls, job: Job, queue: str) -> Prefixes:
        text = memoryview(_leading_text(job))[:_LONGEST]
        terms = msgspec.json.encode([queue, job.cache_salt, job.adapter])
        running, digests, start = hashlib.blake2b(terms, digest_size=8), {}, 0
        for length in sorted(_lengths(len(text) // _BLOCK, _SOUGHT)):
            running.update(text[start : (start := length * _BLOCK)])
            digests[length] = running.digest()
        noted = [digests[length] for length in _lengths(len(text) // _BLOCK, _NOTED)]
        return cls(dict(reversed(digests.items())), noted)


def _leading_text(job: Job) -> bytes:
    """The first prompt, in the order in which a model reads it."""
    if not isinstance(job.task, Generate):
        return b""
    match prompt := job.task.prompts[0]:
        case Chat():
            return msgspec.json.encode([prompt.tools, prompt.messages])
        case Infill():
            return msgspec.json.encode([prompt.files, prompt.prefix])
    return msgspec.json.encode(prompt)


def _lengths(blocks: int, count: int) -> set[int]:
    """Each power of two, and its last `count` multiples.

    Two prompts have one of these in common near the place where they part.
    """
    steps = {2**power for power in range(blocks.bit_length())}
    return steps | {step * max(1, blocks // step - back) for step in steps for back in range(count)}


@dataclass
class ShardLoad:
    """A model in a shard: its last summary, and what this gateway has added and ended since."""

    jobs: int = 0
    online: int = 0  # Batch lines give way, so they keep no job off a shard.
    bytes: int = 0
    slots: int = 0
    offers: Sequence[Offer] = ()  # Of the shard's own workers.

    def context_for(self, need: Need) -> int:
        """The largest among the workers that meet a need, or -1 if there is none."""
        return max((offer.context for offer in self.offers if offer.meets(need)), default=-1)

    def share(self, more: float) -> float:
        return (self.online + more) / max(1, self.slots)


def rendezvous(shards: Iterable[ShardClient], key: bytes) -> ShardClient:
    """The same shard for a key on every gateway. A new shard takes only its own part of them."""
    return max(shards, key=lambda x: hashlib.blake2b(key + x.shard.name.encode()).digest())


class ShardRouter:
    """What a gateway knows of its shards' loads, and the choice that it makes from them.

    A choice reads one summary for each shard, and makes one call, however many workers there are.
    """

    def __init__(self, shards: Sequence[ShardClient]) -> None:
        self._shards = shards  # It grows with the cluster.
        self._loads: dict[str, dict[ShardClient, ShardLoad]] = {}
        self._sent: dict[bytes, set[int]] = {}  # The numbers of shards, by digest.
        self._surveyed: set[str] = set()
        self._first_survey = asyncio.Lock()
        self._shunned_until: dict[ShardClient, float] = {}

    async def survey(self, shard: ShardClient, queues: Sequence[str], turns: Turns) -> None:
        reply = await shard.run("summary", *map(escape, queues), turns=turns)
        for queue, summary in zip(queues, summaries(reply), strict=True):
            offers = [offer for offer in summary.offers if offer.slots and not offer.visiting]
            load = ShardLoad(
                summary.jobs, summary.online, summary.bytes, summary.resident_slots, offers
            )
            self._loads.setdefault(queue, {})[shard] = load

    def count(self, shard: ShardClient, queue: str, jobs: int, size: int) -> None:
        """Add a job of this size, or with -1 remove one, ahead of the next summary."""
        load = self._load(shard, queue)
        load.jobs = max(0, load.jobs + jobs)
        load.online = max(0, load.online + jobs)
        load.bytes = max(0, load.bytes + jobs * size)

    def queued(self, queue: str, besides: ShardClient | None = None) -> tuple[int, int]:
        """A model's unfinished jobs and their bytes, as last heard."""
        loads = [load for x, load in self._loads.get(queue, {}).items() if x is not besides]
        return sum(load.jobs for load in loads), sum(load.bytes for load in loads)

    def shun(self, shard: ShardClient) -> None:
        self._shunned_until[shard] = time.monotonic() + _SHUNNED

    async def choose(self, job: Job, stored: StoredJob, queue: str) -> ShardClient:
        """`count` the job before the next `await`, or a whole burst goes to one shard."""
        if queue not in self._surveyed:  # The model has only just come, or this gateway has.
            async with self._first_survey:
                shards = [] if queue in self._surveyed else self._shards
                await poll(shards, lambda shard: self.survey(shard, [queue], shard.for_probes))
                self._surveyed.add(queue)
        prefixes = Prefixes.of(job, queue)
        if not prefixes.sought:
            return self._lighter(self._candidates(job, stored, queue), queue)
        opening = prefixes.sought[1]
        directory = rendezvous(self._reachable(), opening)
        found = await poll([directory], lambda x: x.run("find_routes", *prefixes.sought.values()))
        candidates = self._candidates(job, stored, queue)
        notes = dict(zip(prefixes.sought, found[0], strict=True)) if found else {}
        holders, cached = self._holders(candidates, prefixes, notes)
        # Gateways that get a new prefix at the same moment agree on its shard too.
        chosen = self._lighter(holders, queue) if holders else rendezvous(candidates, opening)
        if self._is_overloaded(chosen, candidates, queue, cached):
            chosen = self._lighter([x for x in candidates if x is not chosen], queue)
        self._remember(chosen, prefixes)
        if found:
            directory.start(directory.run("note_route", chosen.shard.number, *prefixes.noted))
        return chosen

    def _load(self, shard: ShardClient, queue: str) -> ShardLoad:
        return self._loads.setdefault(queue, {}).setdefault(shard, ShardLoad())

    def _reachable(self) -> Sequence[ShardClient]:
        return [shard for shard in self._shards if not shard.is_away] or self._shards

    def _candidates(self, job: Job, stored: StoredJob, queue: str) -> list[ShardClient]:
        """The shards whose own workers suit the job best. Visitors serve one that has none."""
        adapter = job.adapter.name if job.adapter else ""
        need = Need("", stored.format, bool(stored.image_data), 0, adapter, False, False, 1)
        contexts = {x: self._load(x, queue).context_for(need) for x in self._reachable()}
        enough = min(_likely_length(job, stored), _LIKE_CONTEXT * max(contexts.values()))
        now = time.monotonic()

        def fitness(shard: ShardClient) -> tuple[bool, float, bool]:
            has_memory = self._shunned_until.get(shard, 0) <= now
            return has_memory, min(contexts[shard], enough), self._load(shard, queue).slots > 0

        ranks = {shard: fitness(shard) for shard in contexts}
        best = max(ranks.values())
        return [shard for shard, rank in ranks.items() if rank == best]

    def _holders(
        self, shards: Sequence[ShardClient], prefixes: Prefixes, notes: Mapping[int, bytes]
    ) -> tuple[list[ShardClient], int]:
        """Those of the shards that were sent the longest prefix, and its length in blocks."""
        for length, digest in prefixes.sought.items():
            numbers = {*map(int, notes.get(length, b"").split()), *self._sent.get(digest, ())}
            if numbers and (holders := [x for x in shards if x.shard.number in numbers]):
                return holders, length
        return [], 0

    def _remember(self, shard: ShardClient, prefixes: Prefixes) -> None:
        """The rest of a burst has been looked up already, and would not see this job's note."""
        if len(self._sent) > _REMEMBERED:
            self._sent.clear()
        for digest in prefixes.noted:
            self._sent.setdefault(digest, set()).add(shard.shard.number)

    def _lighter(self, shards: Sequence[ShardClient], queue: str) -> ShardClient:
        """Of two at random. Every gateway would rush to the lightest of all at once."""
        pair = random.sample(shards, min(2, len(shards)))
        return min(pair, key=lambda shard: self._load(shard, queue).share(1))

    def _is_overloaded(
        self, shard: ShardClient, candidates: Sequence[ShardClient], queue: str, cached: int
    ) -> bool:
        load = self._load(shard, queue)
        lead = min(_LEAD + cached // _BLOCKS_PER_JOB, max(1, load.slots))
        lightest = min(self._load(other, queue).share(0) for other in candidates)
        return load.share(1 - lead) > _IMBALANCE * lightest


def _likely_length(job: Job, stored: StoredJob) -> int:
    answer = job.task.stopping.max_tokens if isinstance(job.task, Generate) else None
    return len(stored.body) // _BYTES_PER_TOKEN + (answer or 0)
