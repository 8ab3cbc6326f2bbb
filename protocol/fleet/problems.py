"""What is wrong with a fleet, in plain words."""

from __future__ import annotations

from collections.abc import Iterator

from tailrace.protocol.fleet.snapshot import Memory, Problem, Queue, Snapshot

_SLOW = 30.0  # Seconds that a request has waited.
_NEARLY_FULL = 0.9


def find_problems(fleet: Snapshot, why_read_only: str | None = None) -> Iterator[Problem]:
    """The gravest first."""
    if why_read_only:
        effect = "Until then requests get 503, and running workers and gateways may not be listed"
        yield Problem(code="redis_read_only", message=f"{why_read_only}. {effect}.")
    if fleet.memory:
        yield from _of_memory(fleet.memory)
    if not why_read_only:  # Or nobody can renew a lease, and so everyone seems to be gone.
        yield from _of_members(fleet)
    if count := fleet.dead_letter_count:
        message = (
            f"{counted(count, 'request')} kept killing workers and got no answer; "
            "see `tailrace dead list`."
        )
        yield Problem(code="dead_letters", message=message)


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def _of_memory(memory: Memory) -> Iterator[Problem]:
    if not memory.limit or (share := memory.used / memory.limit) < _NEARLY_FULL:
        return
    if share >= 1:
        cause = "Redis is full, so new requests get 429"
    else:
        cause = f"Redis is nearly full ({int(100 * share)}%), and will then refuse new requests"
    remedy = "raise its maxmemory, or delete files and results of batches"
    yield Problem(code="redis_memory", message=f"{cause}; {remedy}.")


def _of_members(fleet: Snapshot) -> Iterator[Problem]:
    if not fleet.gateways:
        message = "No gateway is running, so no request or batch gets in; start `tailrace gateway`."
        yield Problem(code="no_gateway", message=message)
    for queue in fleet.queues:
        yield from _of_queue(queue)


def _of_queue(queue: Queue) -> Iterator[Problem]:
    lines = queue.waiting.batch
    amounts = {"request": queue.waiting.total - lines, "batch line": lines + queue.backlog}
    work = " and ".join(counted(number, noun) for noun, number in amounts.items() if number)
    if work and not queue.workers:
        message = f"No worker serves {queue.model}, which has {work} waiting; start one."
        yield Problem(code="no_worker", message=message)
    elif (waited := queue.oldest_online_wait or 0) >= _SLOW:
        message = f"A request for {queue.model} has waited {waited:.0f} s; add a worker."
        yield Problem(code="slow_queue", message=message)
