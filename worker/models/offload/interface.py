"""What the engine asks of the tiers below a device's cache. It decides what moves, and when.

A block is the bytes at one index of every `Cache` of its group. Each rank moves its own share.
Host memory is an array of blocks for each group, and the disk is reached only through it.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from typing import NamedTuple, Protocol


class Group(StrEnum):
    """A kind of block. The values are the names of `Capacity`'s fields."""

    PAGES = "pages"
    WINDOW_PAGES = "window_pages"
    SLOTS = "slots"


class Action(StrEnum):
    """What a transfer does with each of its blocks."""

    # Copies run in order, each after the steps that were enqueued before it.
    TO_HOST = "to_host"  # From `device` to `host`.
    TO_DEVICE = "to_device"  # From `host` to `device`.
    # These never hold up a copy or a step, and the last two do not queue behind the first two.
    WRITE = "write"  # From `host` to the disk, under `keys`.
    DISCARD = "discard"  # Takes `keys` off the disk, after the writes that were started before.
    FIND = "find"  # Which of `keys` the disk has. That counts as a use of them.
    READ = "read"  # From the disk's `keys` to `host`.


@dataclass(frozen=True)
class Transfer:
    """One action on some blocks of one group. The lists that the action names have one length."""

    number: int
    action: Action
    group: Group
    device: list[int]
    host: list[int]
    keys: list[bytes]
    parents: list[bytes] = field(default_factory=list)  # See `BlockStore.write`.


class Outcome(NamedTuple):
    """A transfer that has ended on every rank, and so touches its blocks no more."""

    number: int
    done: list[bool]  # For each block, whether the action succeeded on every rank.
    seconds: float  # That the slowest rank spent on it, without its time in a queue.


@dataclass(frozen=True)
class DiskCache:
    """A folder of blocks, and which of them are this model's."""

    folder: str
    size: int  # Bytes, for all who share the folder.
    identity: str  # A digest of the weights and of all else that decides a block's bytes.


class DiskUsage(NamedTuple):
    """A folder, as one process last saw it."""

    folder_id: str  # Equal for all who see one folder, by whatever path. Empty until it is known.
    used: int  # Bytes.
    evictions: int  # Blocks that this process has removed to make room.


class Transfers(Protocol):
    """Moves the blocks of one executor, on all ranks. No call waits or raises for the disk."""

    def start(self, transfer: Transfer) -> None: ...

    def fence(self) -> None:
        """Makes the steps enqueued from now on run after the copies that have been started."""

    def poll(self) -> list[Outcome]:
        """The transfers that have ended since the last call. Each is reported once."""

    def disk_usage(self) -> DiskUsage:
        """Rank 0's view. Called from another thread."""


class BlockStore(Protocol):
    """One rank's blocks in a `DiskCache`. Calls may wait, and come from several threads.

    A fault of the disk raises nothing: the blocks that it concerns are reported as false.
    """

    def write(
        self,
        group: Group,
        keys: list[bytes],
        blocks: list[memoryview],
        parents: Sequence[bytes] = (),
    ) -> list[bool]:
        """Returns which are there now. One that was there already is left as it is.

        A full page's parent is the key of the page before it, and empty for the first. The page is
        evicted before its parent, and is not written without it.
        """

    def read(self, group: Group, keys: list[bytes], blocks: list[memoryview]) -> list[bool]:
        """Returns which were whole. A damaged one is removed, and its buffer may hold anything."""

    def find(self, group: Group, keys: list[bytes]) -> list[bool]:
        """Returns which are there, and makes those the last to be evicted.

        The keys are in their sequence's order. Full pages after a long gap count as missing.
        """

    def discard(self, group: Group, keys: list[bytes]) -> None: ...

    def usage(self) -> DiskUsage:
        """Never waits."""
