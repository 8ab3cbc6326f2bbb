"""The thread on which the blocking clients run their coroutines."""

from __future__ import annotations

import asyncio
import functools
import os
import sys
import threading
from collections.abc import Coroutine
from typing import Any, TypeVar

T = TypeVar("T")


def wait_for(work: Coroutine[Any, Any, T]) -> T:
    if sys.is_finalizing():  # A generator that was left open ends now, after the loop's thread.
        work.close()
        raise GeneratorExit
    future = asyncio.run_coroutine_threadsafe(work, _loop(os.getpid()))
    try:
        return future.result()
    finally:
        future.cancel()  # After Ctrl-C, it would go on.


@functools.cache
def _loop(process: int) -> asyncio.AbstractEventLoop:
    """A forked process has none of its parent's threads."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="tailrace-client", daemon=True).start()
    return loop
