"""Diagnostic logging, set up alike in every process. No line holds a prompt or an output."""

from __future__ import annotations

import contextlib
import io
import logging
import re
import sys
import threading
import traceback
import warnings
from collections.abc import Iterator
from typing import TextIO

import redis
import structlog
from structlog.typing import EventDict, Processor

from tailrace.protocol.errors import SetupError

# An exception's message may quote whatever its code was working on. These never see users' text.
_HARMLESS_TYPES = (SetupError, OSError, ImportError, MemoryError, redis.ConnectionError)
HARMLESS_MODULES = (
    "flashinfer.",
    "huggingface_hub.",
    "torch.",
    "transformers.",
    "triton.",
    "tailrace.kernels.",
    "tailrace.worker.engine.engine.",
    "tailrace.worker.engine.recovery.",
    "tailrace.worker.engine.runner.",
    "tailrace.worker.models.",
    "tailrace.worker.distributed.",
    "tailrace.worker.utils.devices.",
    "tailrace.worker.utils.tensor_files.",
)
_WITHHELD = "(--log-prompts shows the message)"
_LONGEST_CHAIN = 8
_CURSOR_MOVES = re.compile(r"\x1b\[[0-9;]*[A-Za-z]")

log = structlog.get_logger()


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
            structlog.processors.format_exc_info if log_prompts else _format_without_prompts,
            renderer,
        ],
        wrapper_class=structlog.make_filtering_bound_logger(
            logging.getLevelNamesMapping()[level.upper()]
        ),
        logger_factory=structlog.WriteLoggerFactory(sys.stderr),
        cache_logger_on_first_use=True,
    )


def _format_without_prompts(_logger: object, _method: str, line: EventDict) -> EventDict:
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
    return isinstance(error, _HARMLESS_TYPES) or origin.startswith(HARMLESS_MODULES)


@contextlib.contextmanager
def capture_output() -> Iterator[None]:
    """Turn libraries' loggers, warnings, prints and crashes into lines of the log.

    Enter it after `configure_logging`, and before importing those libraries.
    """
    _forward_loggers()
    warnings.showwarning = _log_warning
    threading.excepthook = lambda args: log.error("a thread failed", exc_info=args.exc_value)
    sys.unraisablehook = lambda args: log.warning("a clean-up failed", exc_info=args.exc_value)
    with contextlib.ExitStack() as stack:
        if not sys.stderr.isatty():
            stack.enter_context(contextlib.redirect_stdout(_LineLogger(sys.stdout)))
            stack.enter_context(contextlib.redirect_stderr(_LineLogger(sys.stderr)))
        try:
            yield
        except (SetupError, SystemExit, KeyboardInterrupt):
            raise
        except BaseException as error:  # A panic in a Rust library is no `Exception`.
            log.critical("the process cannot go on", exc_info=error)
            raise SystemExit(1) from None


class _ForwardingHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        try:
            message = record.getMessage()
        except (TypeError, ValueError):  # Its arguments do not fit its format.
            message = str(record.msg)
        if record.name == "asyncio":  # It goes on to quote a callback's arguments or a result.
            message = re.split(r"[(<\n]", message, maxsplit=1)[0].strip()
        level = min(max(record.levelno // 10 * 10, logging.DEBUG), logging.CRITICAL)
        error = record.exc_info[1] if record.exc_info else None
        log.log(level, message, logger=record.name, exc_info=error)


_FORWARDER = _ForwardingHandler()


class _ForwardingLogger(logging.Logger):
    """torch and transformers give their loggers handlers of their own, as they are imported."""

    def callHandlers(self, record: logging.LogRecord) -> None:
        _FORWARDER.handle(record)


def _forward_loggers() -> None:
    logging.setLoggerClass(_ForwardingLogger)
    logging.root.handlers = [_FORWARDER]
    for logger in logging.root.manager.loggerDict.values():
        if isinstance(logger, logging.Logger):
            logger.handlers, logger.propagate = [], True


def _log_warning(
    message: Warning | str,
    category: type[Warning],
    filename: str,
    lineno: int,
    file: TextIO | None = None,
    line: str | None = None,
) -> None:
    log.warning(str(message), logger=category.__name__, source=f"{filename}:{lineno}")


class _LineLogger(io.StringIO):
    """A stream that logs each finished line, and so only the last state of a progress bar."""

    def __init__(self, replaced: TextIO) -> None:
        super().__init__()
        self._replaced = replaced
        self._rest = ""

    def fileno(self) -> int:
        return self._replaced.fileno()

    def write(self, text: str) -> int:
        *lines, rest = (self._rest + text).split("\n")
        self._rest = _last_state(rest) + ("\r" if rest.endswith("\r") else "")
        for line in lines:
            if shown := _CURSOR_MOVES.sub("", _last_state(line)).strip():
                log.info(shown, logger="output")
        return len(text)


def _last_state(line: str) -> str:
    return line.rstrip("\r").rpartition("\r")[2]
