"""Transfers over several ranks. Each moves its own share, and reports to rank 0 when it has."""

import threading
from collections.abc import Callable
from contextlib import suppress
from queue import SimpleQueue

from tailrace.worker.distributed import messages
from tailrace.worker.distributed.channel import Channel
from tailrace.worker.distributed.group import RankGroup
from tailrace.worker.models.offload.interface import Outcome, Transfer, Transfers

_POLL_INTERVAL = 0.002  # Seconds, for a follower that has transfers under way and no command.


class GroupTransfers:
    """Rank 0's `Transfers`, which never waits for a follower."""

    def __init__(
        self, own: Transfers, group: RankGroup, size: int, tell: Callable[[messages.Command], None]
    ) -> None:
        self.disk_usage = own.disk_usage
        self._own = own
        self._group = group
        self._size = size
        self._tell = tell
        self._shares: dict[int, list[Outcome]] = {}  # Of transfers that only some ranks have ended.

    def start(self, transfer: Transfer) -> None:
        self._tell(messages.StartTransfer(transfer))
        self._own.start(transfer)

    def fence(self) -> None:
        self._tell(messages.FenceCopies())
        self._own.fence()

    def poll(self) -> list[Outcome]:
        ended = []
        for share in [*self._own.poll(), *self._group.outcomes()]:
            shares = self._shares.setdefault(share.number, [])
            shares.append(share)
            if len(shares) == self._size:
                del self._shares[share.number]
                done = list(map(all, zip(*(each.done for each in shares), strict=True)))
                ended.append(Outcome(share.number, done, max(each.seconds for each in shares)))
        return ended


class Reporter:
    """A follower's end: it starts the transfers of its share, and sends their outcomes.

    A thread does the sending. Rank 0 reads only between steps, and the follower that waited for it
    to would keep it in a step for good.
    """

    def __init__(self, leader: Channel) -> None:
        self.transfers: Transfers | None = None
        self._leader = leader
        self._under_way = 0
        self._sending = threading.Lock()
        self._unsent: SimpleQueue[list[Outcome]] = SimpleQueue()
        threading.Thread(target=self._send_outcomes, name="outcomes", daemon=True).start()

    def carry_out(self, command: messages.StartTransfer | messages.FenceCopies) -> None:
        assert self.transfers is not None
        if isinstance(command, messages.StartTransfer):
            self._under_way += 1
            self.transfers.start(command.transfer)
        else:
            self.transfers.fence()

    def report(self) -> None:
        """Returns once there is a command to read, or nothing left to report."""
        while self.transfers is not None and self._under_way:
            if ended := self.transfers.poll():
                self._under_way -= len(ended)
                self._unsent.put(ended)
            elif self._leader.poll(_POLL_INTERVAL):
                return

    def send(self, answer: int | list[Outcome]) -> None:
        with self._sending:
            self._leader.send(answer)

    def _send_outcomes(self) -> None:
        with suppress(OSError):  # Rank 0 has gone, which ends this process.
            while True:
                self.send(self._unsent.get())
