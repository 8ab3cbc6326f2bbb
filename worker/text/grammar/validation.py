"""Compiles a client's grammar on trial, before a worker relies on it.

llguidance recurses along a chain of rules or references, and a long one overflows the stack, which
would end the worker. A large pattern or `multipleOf` can also take minutes. So a grammar that could
do either is first compiled by a child process, which is this module run as a program.
"""

from __future__ import annotations

import contextlib
import functools
import re
import resource
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

TOO_COMPLEX = "it is too large, or nested too deeply, to compile"
LARGEST = 2**20  # Characters.

_SIMPLE_LENGTH = 4096  # Characters.
_SIMPLE_DIGITS = 4  # Of all divisors together, as `allOf` multiplies them.
_DIVISOR = re.compile(r'"multipleOf"\s*:\s*([\d.eE+-]+)')
_TOKEN_ID = re.compile(r"(?<= )<\[\d+\]>(?=\s)")
_SECONDS = 10.0
_MEMORY = 2 * 2**30
_STACK = 4 * 2**20  # Half of what the worker's threads have.
_LONGEST_CAUSE = 400


def compile_error(lark: str) -> str:
    """Why a grammar does not compile, or nothing if it does."""
    lark = _TOKEN_ID.sub("<[0]>", lark)  # A trial knows no model's tokens.
    if is_simple(lark):
        from llguidance import LLMatcher  # A worker that sees no constraint never loads it.

        return explain(LLMatcher.validate_grammar(lark))
    return _compile_in_child(lark) if len(lark) <= LARGEST else TOO_COMPLEX


def is_simple(lark: str) -> bool:
    """Whether a grammar is safe to compile in this process."""
    # llguidance may visit every remainder of a divisor, and its own limits come too late.
    return len(lark) <= _SIMPLE_LENGTH and sum(map(len, _DIVISOR.findall(lark))) <= _SIMPLE_DIGITS


def explain(error: str) -> str:
    """One of llguidance's errors on one line, without its quotation of the grammar."""
    cause = re.split(r"\n +\d+ \| |\n<state>", error, maxsplit=1)[0]
    cause = re.sub(r"^at \d+\(\d+\): failed to compile JSON schema: ", "", cause)
    return " ".join(cause.split())[:_LONGEST_CAUSE]


@functools.lru_cache(maxsize=64)
def _compile_in_child(lark: str) -> str:
    command = [sys.executable, "-P", "-m", __name__]
    try:
        child = subprocess.run(command, input=lark.encode(), capture_output=True, timeout=_SECONDS)
    except subprocess.TimeoutExpired:
        return TOO_COMPLEX
    if child.returncode > 0:  # Not a signal, so not the grammar's doing.
        raise RuntimeError(f"trying a grammar failed: {child.stderr.decode(errors='replace')}")
    return TOO_COMPLEX if child.returncode else child.stdout.decode()


def _compile(lark: str) -> str:
    from llguidance import LLMatcher, LLTokenizer

    matcher = LLMatcher(LLTokenizer("byte"), lark, log_level=0)
    matcher.compute_bitmask()
    return explain(matcher.get_error())


if __name__ == "__main__":
    for kind, limit in (resource.RLIMIT_CORE, 0), (resource.RLIMIT_AS, _MEMORY):
        with contextlib.suppress(ValueError):  # The limit is lower already, or macOS has none.
            resource.setrlimit(kind, (limit, limit))
    threading.stack_size(_STACK)
    with ThreadPoolExecutor() as pool:
        cause = pool.submit(_compile, sys.stdin.buffer.read().decode()).result()
    sys.stdout.buffer.write(cause.encode())
