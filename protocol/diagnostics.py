"""Diagnostic logging, set up alike in every process. No line holds a prompt or an output."""

from __future__ import annotations

import logging
import sys
import traceback

import redis
import structlog
from structlog.typing import EventDict, Processor

from tailrace.protocol.errors import SetupError

# An exception's message may quote whatever its code was working on. These never see users' text.
_HARMLESS_TYPES = (SetupError, OSError, ImportError, MemoryError, redis.ConnectionError)
_HARMLESS_PACKAGES = (
    "flashinfer.",
    "huggingface_hub.",
    "torch.",
    "transformers.",
    "triton.",
    "tailrace.kernels.",
    "tailrace.worker.engine.engine.",
    "tailrace.worker.engine.runner.",
    "tailrace.worker.models.",
    "tailrace.worker.ranks.",
)
_WITHHELD = "(--log-prompts shows the message)"
_LONGEST_CHAIN = 8


def configure_logging(level: str = "info", *, log_prompts: bool = False) -> None:
    """Log to standard error: readable on a terminal, and as JSON lines anywhere else."""
    renderer: Processor = structlog.processors.JSONRenderer()
    if sys.stderr.isatty():
        # The default formatter prints local variables, and those hold prompts.
        renderer = structlog.dev.ConsoleRenderer(exception_formatter=structlog.dev.plain_traceback)
    structlog.configure(
        processors=[
            structlog.contextvars.merge_contextvars,
            structlog.processors.add_log_level,
            structlog.processors.TimeStamper(fmt="iso"),
            structlog.processors.format_exc_info if log_prompts else _describe_discreetly,
            renderer,
        ],
        wrapper_class=structlog.make_filtering_bound_logger(
            logging.getLevelNamesMapping()[level.upper()]
        ),
        logger_factory=structlog.WriteLoggerFactory(sys.stderr),
        cache_logger_on_first_use=True,
    )


def _describe_discreetly(_logger: object, _method: str, line: EventDict) -> EventDict:
    given = line.pop("exc_info", None)
    error = sys.exception() if given is True else given
    parts: list[str] = []
    while isinstance(error, BaseException) and len(parts) < _LONGEST_CHAIN:
        frames = "".join(traceback.format_tb(error.__traceback__))
        message = error if _is_harmless(error) else _WITHHELD
        parts.append(
            f"Traceback (most recent call last):\n{frames}{type(error).__name__}: {message}"
        )
        error = error.__cause__ or (None if error.__suppress_context__ else error.__context__)
    if parts:
        line["exception"] = "\n\nwhich led to\n\n".join(reversed(parts))
    return line


def _is_harmless(error: BaseException) -> bool:
    modules = [f.f_globals.get("__name__") for f, _ in traceback.walk_tb(error.__traceback__)]
    origin = f"{modules[-1]}." if modules else ""
    return isinstance(error, _HARMLESS_TYPES) or origin.startswith(_HARMLESS_PACKAGES)
