"""`tailrace`, restarted whenever it ends, and with two prompts that break its engine.

Each run is a fork of one process that has the imports done, so a restart takes a second, not ten.
"""

import os
import sys
import threading
from pathlib import Path

from tailrace.cli.main import main

POISON = 4242  # A prompt that starts with this token kills the worker.
HANG = 4343  # One that starts with this hangs the first worker to reach its tenth token.


def break_engine(latch):
    from tailrace.worker.engine.runner import ModelRunner

    forward = ModelRunner.forward

    def faulty(runner, batch, in_flight):
        for sequence, _, _ in batch:
            if sequence.tokens[0] == POISON and sequence.generated >= 3:
                os._exit(9)
            if sequence.tokens[0] == HANG and sequence.generated >= 10 and not latch.exists():
                latch.touch()
                threading.Event().wait()
        return forward(runner, batch, in_flight)

    ModelRunner.forward = faulty


def run_once(arguments):
    main(arguments, prog_name="tailrace")


def run_for_ever(words):
    latch, *arguments = words
    if arguments[0] == "worker":
        import tailrace.worker.main

        break_engine(Path(latch))
    else:
        import tailrace.gateway.server  # noqa: F401
    parent = os.getppid()
    while os.getppid() == parent:
        if not (child := os.fork()):
            run_once(arguments)
        os.waitpid(child, 0)


if __name__ == "__main__":
    run_for_ever(sys.argv[1:])
