"""Compiles a client's grammar on trial, before a worker relies on it.

llguidance recurses along a chain of rules or references, and a long one overflows the stack, which
would end the worker. A large pattern or `multipleOf` can also take minutes. So a grammar that could
do either is first compiled by a child process, which is this module run as a program.
"""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
import re
import resource
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar

from tailrace.worker.utils.budget import checkpoint
from tailrace.worker.utils.memory import LRUCache

TOO_COMPLEX = "it is too large, or nested too deeply, to compile"
LARGEST = 2**20  # Characters.

_SIMPLE_LENGTH = 4096  # Characters.
_SIMPLE_DIGITS = 4  # Of all divisors together, as `allOf` multiplies them.
_DIVISOR = re.compile(r'"multipleOf"\s*:\s*([\d.eE+-]+)')
_TOKEN_ID = re.compile(r"(?<= )<\[\d+\]>(?=\s)")
_SECONDS = 10.0  # Of processor time, for all of a request's trials.
_SHORTEST_TRIAL = 0.05  # Seconds.
_CHILD_START = 0.1  # About the seconds that a child takes before it compiles.
_NICENESS = 10  # A tenth of a core that the engine wants, and all of an idle one.
_POLL = 0.05  # Seconds.
_MEMORY = 2 * 2**30
_STACK = 4 * 2**20  # Half of what the worker's threads have.
_LONGEST_CAUSE = 400

# The cause and the seconds of each trial that ran to its end. Any other depends on its request.
_finished = LRUCache[bytes, tuple[str, float]](4096)


class _Trials:
    """The trials of one request, which share one allowance of time."""

    def __init__(self) -> None:
        self._left = _SECONDS
        self._causes: dict[bytes, str] = {}

    @property
    def is_late(self) -> bool:
        return self._left < 2 * _SHORTEST_TRIAL

    def error(self, lark: str) -> str:
        key = hashlib.blake2b(lark.encode()).digest()
        if key not in self._causes:
            self._causes[key], seconds = (
                _validate(lark) if is_simple(lark) else self._try(key, lark)
            )
            self._left -= seconds
        return self._causes[key]

    def _try(self, key: bytes, lark: str) -> tuple[str, float]:
        if self.is_late:
            return TOO_COMPLEX, 0.0
        seconds = self._left / 2  # One slow schema leaves time to find the keyword at fault.
        # A remembered trial counts too, since the worker has yet to compile the grammar itself.
        if outcome := _finished.get(key) or _compile_in_child(lark, seconds):
            _finished.put(key, outcome)
        return outcome if outcome and outcome[1] <= seconds else (TOO_COMPLEX, seconds)


_trials: ContextVar[_Trials | None] = ContextVar("trials", default=None)


@contextlib.contextmanager
def one_request() -> Iterator[None]:
    """All the trials within share one allowance of time. Outside it, each has its own."""
    token = _trials.set(_Trials())
    try:
        yield
    finally:
        _trials.reset(token)


def is_late() -> bool:
    """Whether the request has no time left for trials, so that only simple grammars pass."""
    return (trials := _trials.get()) is not None and trials.is_late


def compile_error(lark: str) -> str:
    """Why a grammar does not compile, or nothing if it does."""
    checkpoint()
    if len(lark) > LARGEST:
        return TOO_COMPLEX
    lark = _TOKEN_ID.sub("<[0]>", lark)  # A trial knows no model's tokens.
    return (_trials.get() or _Trials()).error(lark)


def is_simple(lark: str) -> bool:
    """Whether a grammar is safe to compile in this process."""
    # llguidance may visit every remainder of a divisor, and its own limits come too late.
    return len(lark) <= _SIMPLE_LENGTH and sum(map(len, _DIVISOR.findall(lark))) <= _SIMPLE_DIGITS


def explain(error: str) -> str:
    """One of llguidance's errors on one line, without its quotation of the grammar."""
    cause = re.split(r"\n +\d+ \| |\n<state>", error, maxsplit=1)[0]
    cause = re.sub(r"^at \d+\(\d+\): failed to compile JSON schema: ", "", cause)
    return " ".join(cause.split())[:_LONGEST_CAUSE]


def _validate(lark: str) -> tuple[str, float]:
    from llguidance import LLMatcher  # A worker that sees no constraint never loads it.

    start = time.thread_time()
    return explain(LLMatcher.validate_grammar(lark)), time.thread_time() - start


def _compile_in_child(lark: str, seconds: float) -> tuple[str, float] | None:
    """The cause of any error and the seconds taken, or `None` if a signal ended the child."""
    checkpoint(_CHILD_START)
    command, pipe = [sys.executable, "-P", "-m", __name__, str(seconds)], subprocess.PIPE
    # In a group of its own, or the signal that drains the worker would fail the trial.
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=pipe, process_group=0) as child:
        try:
            output, errors = _communicate(child, lark.encode())
        finally:
            child.kill()
    if child.returncode > 0:  # Not a signal, so not the grammar's doing.
        raise RuntimeError(f"trying a grammar failed: {errors.decode(errors='replace')}")
    return None if child.returncode else tuple(json.loads(output))


def _communicate(child: subprocess.Popen[bytes], source: bytes) -> tuple[bytes, bytes]:
    assert child.stdin is not None
    with contextlib.suppress(BrokenPipeError):
        child.stdin.write(source)  # After a timeout, `communicate` would not write the rest.
    while True:
        try:
            return child.communicate(timeout=_POLL)
        except subprocess.TimeoutExpired:
            checkpoint()


def _compile(lark: str, seconds: float) -> tuple[str, float]:
    from llguidance import LLMatcher, LLTokenizer

    tokenizer = LLTokenizer("byte")
    os.nice(_NICENESS)
    start = time.process_time()
    signal.setitimer(signal.ITIMER_PROF, seconds)  # It counts processor time, and ends the process.
    matcher = LLMatcher(tokenizer, lark, log_level=0)
    matcher.compute_bitmask()
    signal.setitimer(signal.ITIMER_PROF, 0)
    return explain(matcher.get_error()), time.process_time() - start


if __name__ == "__main__":
    for kind, limit in (resource.RLIMIT_CORE, 0), (resource.RLIMIT_AS, _MEMORY):
        with contextlib.suppress(ValueError):  # The limit is lower already, or macOS has none.
            resource.setrlimit(kind, (limit, limit))
    threading.stack_size(_STACK)
    with ThreadPoolExecutor() as pool:
        trial = pool.submit(_compile, sys.stdin.buffer.read().decode(), float(sys.argv[1]))
    json.dump(trial.result(), sys.stdout)
