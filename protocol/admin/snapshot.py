"""What the fleet is doing at one moment: `GET /v1/fleet` and `tailrace status --json`.

Times are Unix seconds on Redis's clock, and durations are seconds. A new field leaves `FORMAT` as
it is; a change of meaning raises it.
"""

from __future__ import annotations

from typing import Literal

from msgspec import Struct

from tailrace.protocol.queue.storage import KeyStorage
from tailrace.protocol.reports import TierReport

FORMAT = 1


class Worker(Struct, frozen=True, kw_only=True):
    """A live worker."""

    id: str
    model: str
    host: str
    pid: int
    state: Literal["idle", "busy", "draining"]
    jobs: int
    sequences: int  # A job has one for each choice.
    max_sequences: int
    kv_pages: int
    kv_pages_used: int  # By running sequences. Cached prefixes give way, so they do not count.
    ranks: int
    device: str | None  # This and the next six are unknown of an older release's worker.
    kernels: str | None
    version: str | None
    uptime: float | None
    system_fingerprint: str | None = None  # Of its weights, as replies give it.
    max_model_len: int | None = None
    pool: str | None = None  # Workers of one pool can continue each other's jobs.
    hears_drain: bool  # Or only SIGTERM drains it.
    tiers: dict[str, TierReport] = {}  # `host` and `disk`, if it has them.
    shard: str | None = None  # The one that it belongs to, whichever others it visits.


class FleetTier(Struct, frozen=True, kw_only=True):
    """A tier of the KV cache, over all live workers. A shared folder counts once."""

    name: str  # `host` or `disk`.
    workers: int
    size: int  # Bytes.
    used: int


class Gateway(Struct, frozen=True, kw_only=True):
    """A live gateway. Only its id is known until its first report."""

    id: str
    host: str | None
    port: int | None
    version: str | None
    uptime: float | None


class Waiting(Struct, frozen=True):
    """Jobs that no worker is running, by class. Each is counted once."""

    high: int = 0
    normal: int = 0
    batch: int = 0
    unprepared: int = 0  # No worker has read these yet, so their class is not known.

    @property
    def total(self) -> int:
        return self.high + self.normal + self.batch + self.unprepared


class Queue(Struct, frozen=True, kw_only=True):
    """One model's unfinished work."""

    model: str
    aliases: tuple[str, ...] = ()  # The other names under which it is served.
    workers: int  # That take new jobs: a draining one does not count.
    waiting: Waiting
    too_long: int = 0  # Waiting jobs that no context of a worker with their weights can hold.
    other_weights: int = 0  # Waiting jobs that were prepared for weights which no worker has.
    running: int
    oldest_wait: float | None  # Since the oldest waiting job arrived, if one waits.
    oldest_online_wait: float | None  # The same without batch jobs, which wait by design.
    backlog: int  # Batch lines that are not jobs yet.
    bytes: int  # Of unfinished jobs.


class Memory(Struct, frozen=True, kw_only=True):
    """Redis's memory."""

    used: int  # Bytes, as Redis counts them towards `limit`.
    limit: int | None


class ShardState(Struct, frozen=True, kw_only=True):
    """One shard's part of the cell. While it is away, only its name and its master are known."""

    name: str
    master: str | None  # HOST:PORT. After a resharding, two shards may have the same.
    is_away: bool = False
    workers: int = 0  # That belong to it.
    visitors: int = 0  # Workers of other shards that also take its jobs.
    waiting: int = 0  # Jobs, of all models.
    running: int = 0
    memory: Memory | None = None  # Its master's.


class Batch(Struct, frozen=True, kw_only=True):
    """The progress of a batch, or of a run."""

    id: str  # For an inbox batch, the name that its producer chose.
    source: Literal["inbox", "file"]
    status: str  # As in the Batch API.
    model: str | None  # An inbox batch may mix models.
    total: int
    may_grow: bool = False  # `total` counts only the lines that have been sent or read so far.
    done: int  # Lines with a result, whether they failed or not.
    failed: int | None
    created: float
    reason: str | None = None  # Why it failed, or why a run was cancelled.


class DeadLetter(Struct, frozen=True, kw_only=True):
    """A request that kept killing workers."""

    id: str  # The request's.
    model: str
    time: float
    cause: str


class Problem(Struct, frozen=True, kw_only=True):
    """Something that an operator should act on."""

    code: Literal[
        "no_worker",
        "no_gateway",
        "slow_queue",
        "redis_memory",
        "redis_read_only",
        "dead_letters",
        "mixed_weights",
        "no_suitable_worker",
        "storage_full",
        "shard_away",
    ]
    message: str  # The cause, then the remedy.


class Snapshot(Struct, frozen=True, kw_only=True):
    """A cell at one moment. It lacks whatever is in a shard that is away."""

    format: int = FORMAT
    cell: str
    time: float
    problems: tuple[Problem, ...]
    workers: tuple[Worker, ...]
    tiers: tuple[FleetTier, ...] = ()  # Those that any worker has.
    gateways: tuple[Gateway, ...]
    queues: tuple[Queue, ...]
    memory: Memory | None  # Of all masters, unless Redis's user may not run INFO.
    shards: tuple[ShardState, ...] = ()  # The home shard first. One Redis has no other.
    storage: tuple[KeyStorage, ...] = ()  # What each key holds of it, the largest first.
    inbox: int  # Entries that producers have sent and no gateway has read.
    batches: tuple[Batch, ...]  # Unfinished ones first, then the newest. Not all, if many.
    dead_letter_count: int
    dead_letters: tuple[DeadLetter, ...]  # The newest few.
    # Cumulative, by model. `protocol/metrics/` has the fields. Empty while a shard is away, since
    # a sum of the others would be a fall.
    totals: dict[str, dict[str, int]]

    @property
    def is_whole(self) -> bool:
        return not any(each.is_away for each in self.shards)
