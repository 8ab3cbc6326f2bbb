"""What is wrong with a fleet, judged from its snapshot, in words for its operator."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping

from tailrace.protocol.admin.client import label
from tailrace.protocol.admin.snapshot import (
    Memory,
    Problem,
    Queue,
    ShardState,
    Snapshot,
    Worker,
)
from tailrace.protocol.queue.storage import KeyStorage
from tailrace.protocol.tenants import INBOX

_NO_GATEWAY = "No gateway is running, so no request or batch gets in; start `tailrace gateway`."
_SLOW = 30.0  # Seconds that a request has waited.
_NEARLY_FULL = 0.9


def find_problems(fleet: Snapshot, read_only: Mapping[str, str] = {}) -> Iterator[Problem]:
    """What is wrong with a fleet, in plain words, the gravest first.

    `read_only` says, by shard, why it refuses writes.
    """
    for shard in fleet.shards:
        yield from _of_shard(shard, fleet, read_only.get(shard.name))
    for held in fleet.storage:
        yield from _of_storage(held)
    if not read_only:  # Or nobody can renew a lease, and so everyone seems to be gone.
        if not fleet.gateways:
            yield Problem(code="no_gateway", message=_NO_GATEWAY)
        for queue in fleet.queues:
            yield from _of_queue(queue)
            yield from _of_weights(queue.model, fleet.workers)
    if count := fleet.dead_letter_count:
        message = (
            f"{counted(count, 'request')} kept killing workers and got no answer; "
            "see `tailrace dead list`."
        )
        yield Problem(code="dead_letters", message=message)


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def _of_shard(shard: ShardState, fleet: Snapshot, why_read_only: str | None) -> Iterator[Problem]:
    name = label(shard.name, shard.master)
    where = f"{name}: " if len(fleet.shards) > 1 else ""
    if shard.is_away:
        held = "batches, files, stored responses and jobs" if shard is fleet.shards[0] else "jobs"
        message = (
            f"{name} does not answer, so its {held} are out of reach, and no totals are shown; "
            "unless it is failing over or moving, bring back its master or promote a replica."
        )
        yield Problem(code="shard_away", message=message)
    if why_read_only:
        effect = "Until then requests get 503, and running workers and gateways may not be listed"
        yield Problem(code="redis_read_only", message=f"{where}{why_read_only}. {effect}.")
    if shard.memory:
        yield from _of_memory(shard.memory, where)


def _of_memory(memory: Memory, where: str) -> Iterator[Problem]:
    if not memory.limit or (share := memory.used / memory.limit) < _NEARLY_FULL:
        return
    if share >= 1:
        cause = "Redis is full, so new requests get 429"
    else:
        cause = f"Redis is nearly full ({int(100 * share)}%), and will then refuse new requests"
    remedy = "raise its maxmemory, or delete files and results of batches"
    yield Problem(code="redis_memory", message=f"{where}{cause}; {remedy}.")


def _of_storage(held: KeyStorage) -> Iterator[Problem]:
    """A key is refused what would take it past its limit, so it may never quite reach that."""
    if not held.is_full and not (held.limit and held.bytes >= _NEARLY_FULL * held.limit):
        return
    if held.key == INBOX.name:
        cause = "The inbox holds as much of Redis as it may, so its batches are paused"
        remedy = "read and delete their results, or raise maxmemory"
    else:
        cause = f"The key {held.key} holds " + (
            "as much of Redis as it may, so its batches are paused and its requests may get 429"
            if held.is_full
            else "nearly as much of Redis as it may, so its larger requests get 429"
        )
        limit = "its storage in the key file, or maxmemory" if held.limit else "maxmemory"
        remedy = f"delete its files and stored responses, cancel its batches, or raise {limit}"
    yield Problem(code="storage_full", message=f"{cause}; {remedy}.")


def _of_queue(queue: Queue) -> Iterator[Problem]:
    lines = queue.waiting.batch
    amounts = {"request": queue.waiting.total - lines, "batch line": lines + queue.backlog}
    work = " and ".join(counted(number, noun) for noun, number in amounts.items() if number)
    if work and not queue.workers:
        message = f"No worker serves {queue.model}, which has {work} waiting; start one."
        yield Problem(code="no_worker", message=message)
    elif queue.too_long or queue.other_weights:
        for jobs, lack, remedy in (
            (queue.too_long, "a context that is long enough", "a larger --max-model-len"),
            (queue.other_weights, "the weights", "the earlier weights"),
        ):
            if jobs:
                message = (
                    f"No worker of {queue.model} has {lack} for {counted(jobs, 'waiting job')}; "
                    f"start one with {remedy}, or those will fail."
                )
                yield Problem(code="no_suitable_worker", message=message)
    elif (waited := queue.oldest_online_wait or 0) >= _SLOW:
        message = f"A request for {queue.model} has waited {waited:.0f} s; add a worker."
        yield Problem(code="slow_queue", message=message)


def _of_weights(model: str, workers: Iterable[Worker]) -> Iterator[Problem]:
    counts = Counter(w.system_fingerprint for w in workers if w.model == model)
    del counts[None]
    if len(counts) > 1:
        sets = ", ".join(f"{name} on {counted(n, 'worker')}" for name, n in sorted(counts.items()))
        message = (
            f"{model} has {len(counts)} sets of weights ({sets}), so its answers differ; "
            "drain the old workers to finish the rollout."
        )
        yield Problem(code="mixed_weights", message=message)
