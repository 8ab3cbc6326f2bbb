"""A node's side of the group: it starts the node's followers, watches all, and exits with them."""

import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NoReturn, Self

import structlog
from msgspec import msgpack

from tailrace.protocol.errors import SetupError
from tailrace.worker.distributed import messages
from tailrace.worker.distributed.channel import Channel
from tailrace.worker.distributed.link import End, Link
from tailrace.worker.distributed.liveness import (
    DRAIN,
    FAILURE,
    POLL_INTERVAL,
    RankProgress,
    StopDetector,
    exit_note,
)
from tailrace.worker.distributed.placement import Node
from tailrace.worker.distributed.rendezvous import Peer
from tailrace.worker.models.offload.interface import Outcome

# -P keeps the working folder's modules from hiding installed ones.
FOLLOWER = [sys.executable, "-P", "-m", "tailrace.worker.distributed"]
# An error here may come of a follower's end, which `RankGroup._watch` is about to see and name.
_TIME_TO_FIND_THE_CAUSE = 10 * POLL_INTERVAL
_TIME_TO_LEAVE = 1.0  # Seconds.

log = structlog.get_logger()


class _Follower:
    def __init__(self, node: int, rank: int, commands: Channel, folder: Path) -> None:
        """It takes `commands` over."""
        self.rank = rank
        arguments = map(str, (node, rank, os.getpid(), commands.fileno(), folder))
        self.process = subprocess.Popen(
            [*FOLLOWER, *arguments], stdin=subprocess.DEVNULL, pass_fds=[commands.fileno()]
        )
        commands.close()
        self._stop_detector = StopDetector(self.process.pid)
        self._exit_note = exit_note(folder, rank)

    def fault(self) -> str | None:
        if (status := self.process.poll()) is None:
            return "it was stopped" if self._stop_detector.has_lasted() else None
        if self._exit_note.exists():
            return self._exit_note.read_text()
        if status >= 0:
            return f"it exited with status {status}"
        hint = "; the system may have run out of memory" if status == -signal.SIGKILL else ""
        return f"it was ended by signal {-status} ({signal.strsignal(-status)}){hint}"


class RankGroup:
    """A node's follower processes and links. It has neither unless the model is split.

    On node 0 this process is rank 0, and commands every follower. On another node it only watches.

    Once they have started, the end of the `with` block or of any rank ends this process. It ends
    abruptly, from whichever thread finds out: the main one may be stuck in a collective, and NCCL's
    own teardown waits for peers and for CUDA graphs.
    """

    folder: Path
    progress: RankProgress
    _first_rank: int

    def __init__(self) -> None:
        self.leave: Callable[[], None] | None = None  # Gives up the worker's jobs, once it serves.
        self.serving = threading.Event()  # On another node, set once node 0 serves.
        self.draining = False  # On another node, set it to have node 0 drain.
        self._followers: list[_Follower] = []
        self._links: list[Link] = []
        self._commands: list[Channel] = []  # From rank 1 on.
        self._answers: list[deque[int]] = []  # That have come on each, and have not been taken.
        self._outcomes: list[Outcome] = []
        self._ending = threading.Lock()  # Never released: one thread ends the group, and says why.

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if not self._has_started:
            return
        if isinstance(error, Exception) and not isinstance(error, SetupError):
            time.sleep(_TIME_TO_FIND_THE_CAUSE)
        self._ending.acquire()
        if isinstance(error, SetupError):
            _refuse(str(error))
        elif isinstance(error, Exception):
            log.error(FAILURE, rank=self._first_rank, exc_info=error)
        self._exit(End() if error is None else End(self._first_rank, _public_cause(error)))

    def lead(self, node: Node, peers: Sequence[Peer]) -> None:
        """For node 0. `peers` are the other nodes, in order."""
        with _starting():
            pairs = [[*map(Channel.over, socket.socketpair())] for _ in node.ranks[1:]]
            self._commands = [ours for ours, _ in pairs] + [x for y in peers for x in y.commands]
            self._answers = [deque() for _ in self._commands]
            self._start(node, {n: theirs for n, (_, theirs) in enumerate(pairs, 1)}, peers)

    def follow(self, node: Node, leader: Peer) -> None:
        """For any other node. Its followers take their commands straight from rank 0."""
        with _starting():
            self._start(node, dict(zip(node.ranks, leader.commands, strict=True)), [leader])

    def tell(self, command: messages.Command) -> None:
        self.send(msgpack.encode(command))

    def send(self, data: bytes) -> None:
        try:
            for channel in self._commands:
                channel.send_bytes(data)
        except OSError:
            self.abandon("a follower takes no orders")

    def answers(self) -> list[int]:
        """From rank 1 on."""
        for channel, answers in zip(self._commands, self._answers, strict=True):
            while not answers:
                self._receive(channel, answers)
        return [answers.popleft() for answers in self._answers]

    def outcomes(self) -> list[Outcome]:
        """Those that followers have reported since the last call. It waits for none."""
        for channel, answers in zip(self._commands, self._answers, strict=True):
            while channel.poll():
                self._receive(channel, answers)
        outcomes, self._outcomes = self._outcomes, []
        return outcomes

    def abandon(self, cause: str) -> NoReturn:
        """Ends the group. It raises nothing, as the engine would blame a request and go on."""
        time.sleep(_TIME_TO_FIND_THE_CAUSE)
        self._fail(0, cause)

    def laggard(self) -> int | None:
        """The rank that a hung step waits for, if there are several and that shows."""
        return self.progress.laggard() if self._has_started else None

    def end_hung(self) -> NoReturn:
        """Were this process just to exit, the followers would blame it."""
        if self._has_started:
            self._fail(self.laggard(), "a step hangs")
        os._exit(1)

    @property
    def _has_started(self) -> bool:
        return bool(self._followers or self._links)

    def _receive(self, channel: Channel, answers: deque[int]) -> None:
        try:
            answer = channel.receive(messages.ANSWER)
        except (EOFError, OSError):
            self.abandon("a follower does not answer")
        if isinstance(answer, int):
            answers.append(answer)
        else:
            self._outcomes += answer

    def _start(self, node: Node, commands: dict[int, Channel], peers: Sequence[Peer]) -> None:
        """`commands` has the channel of each follower to start, by its rank."""
        self._first_rank = node.ranks.start
        self.folder = Path(tempfile.mkdtemp(prefix="tailrace-ranks-"))
        self.progress = RankProgress(self.folder, self._first_rank, node.group_size)
        node.write(self.folder)
        self._links = [Link(peer.link, self.folder, self.progress) for peer in peers]
        for rank, channel in commands.items():
            self._followers.append(_Follower(node.number, rank, channel, self.folder))
        threading.Thread(target=self._watch, name="liveness", daemon=True).start()
        for peer, link in zip(peers, self._links, strict=True):
            far_end = link, peer.node, peer.node * len(node.ranks)
            threading.Thread(target=self._keep, args=far_end, name="link", daemon=True).start()
        log.info("ranks started", pids=[os.getpid(), *(f.process.pid for f in self._followers)])

    def _keep(self, link: Link, node: int, first_rank: int) -> NoReturn:
        """`node` and `first_rank` are at the far end."""
        while True:
            try:
                word = link.exchange(serving=self.leave is not None, draining=self.draining)
            except Exception as error:
                cause = str(error) or "it has closed"
                self._fail(first_rank, f"the link to node {node} is lost ({cause})")
            if isinstance(word, End):
                if word.cause is not None:
                    self._fail(word.rank, word.cause)
                self._ending.acquire()
                self._exit(word)
            if word.serving:
                self.serving.set()
            if word.draining and not self.draining:
                self.draining = True
                os.kill(os.getpid(), DRAIN)
            time.sleep(POLL_INTERVAL)

    def _watch(self) -> NoReturn:
        while True:
            time.sleep(POLL_INTERVAL)
            for follower in self._followers:
                if (cause := follower.fault()) is not None:
                    self._fail(follower.rank, cause)

    def _fail(self, rank: int | None, cause: str) -> NoReturn:
        self._ending.acquire()
        try:
            if self.leave is None:
                _refuse(f"Could not start rank {rank}: {cause}")
            else:
                log.error(FAILURE, rank=rank, cause=cause)
        finally:
            self._exit(End(rank, cause))

    def _exit(self, end: End) -> NoReturn:
        try:
            for link in self._links:
                link.send(end)
            for follower in self._followers:
                follower.process.kill()
            shutil.rmtree(self.folder, ignore_errors=True)
            if self.leave is not None:  # In a thread, because Redis may be away.
                leaving = threading.Thread(target=self.leave, daemon=True)
                leaving.start()
                leaving.join(_TIME_TO_LEAVE)
            for follower in self._followers:
                follower.process.wait(_TIME_TO_LEAVE)
        finally:
            os._exit(0 if end.cause is None else 1)


@contextmanager
def _starting() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise SetupError(
            f"Cannot start the other ranks ({error}); check TMPDIR and the limit on processes"
        ) from error


def _public_cause(error: BaseException) -> str:
    """For the other nodes' logs. An unforeseen error's message could quote a prompt."""
    return str(error) if isinstance(error, SetupError) else f"it raised {type(error).__name__}"


def _refuse(message: str) -> None:
    """As the command line reports a `SetupError`."""
    print("Error:", *message.splitlines(), file=sys.__stderr__, flush=True)
