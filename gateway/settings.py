"""What an operator can set on a gateway."""

from __future__ import annotations

import re
from dataclasses import dataclass, field
from fractions import Fraction
from pathlib import Path

_BINARY_UNITS = {"TiB": 2**40, "GiB": 2**30, "MiB": 2**20, "KiB": 2**10}
_DECIMAL_UNITS = {"TB": 10**12, "GB": 10**9, "MB": 10**6, "kB": 10**3, "B": 1, "": 1}
_UNITS = {name.lower(): size for name, size in (_BINARY_UNITS | _DECIMAL_UNITS).items()}


@dataclass(frozen=True, kw_only=True)
class GatewaySettings:
    """A gateway's settings, as the command line gives them."""

    redis_url: str = field(default="redis://127.0.0.1:6379", repr=False)
    cell: str = "main"
    host: str = "127.0.0.1"
    port: int = 8000
    processes: int = 1
    api_keys: tuple[str, ...] = field(default=(), repr=False)
    key_file: Path | None = None
    ssl_certfile: Path | None = None
    ssl_keyfile: Path | None = None  # Unset, the private key is in the certificate's file.
    no_auth: bool = False  # With no key, it may still listen anywhere, and answers to any name.
    allowed_hosts: tuple[str, ...] = ()
    published_host: str | None = None  # Where a container's port is reached from outside.
    expect_models: tuple[str, ...] = ()
    queue_timeout: float = 300.0  # Seconds that a job may wait for a worker.
    max_body_size: int = 64 * 2**20
    grace_period: float = 30.0  # Seconds that open streams get after SIGTERM.
    default_model: str | None = None  # Serves requests for models that are not known.
    store_expiry: float = 86_400.0  # Seconds that a stored response is kept.
    max_queued_jobs: int = 10_000  # Unfinished, per model.
    max_queued_size: int = 2**30
    key_concurrency: int | None = None
    key_rate: int | None = None  # Requests a minute.
    job_retention: float = 60.0  # Seconds that a job's log stays after its end.
    stream_retention: float = 600.0  # The same for a detached job.
    gateway_lease: float = 10.0
    send_timeout: float = 60.0  # Seconds that a client may take none of what waits for it.
    log_prompts: bool = False
    cors_origins: tuple[str, ...] = ()
    picture_hosts: tuple[str, ...] = ()  # With none, no image is fetched.
    picture_timeout: float = 10.0  # Seconds for all of a request's images to arrive.
    max_file_size: int = 256 * 2**20
    max_batch_lines: int = 50_000  # In a file.
    file_quota: int = 2 * 2**30  # For all API keys together.
    file_expiry: float = 30 * 86_400.0
    result_expiry: float = 7 * 86_400.0  # Seconds after an inbox batch's last result.
    batch_model_wait: float = 10.0  # Seconds that lines wait for their model once a worker is up.

    @property
    def has_keys(self) -> bool:
        """Whether callers need a key. A key file that lists none admits nobody."""
        return bool(self.api_keys or self.key_file)

    def share(self, memory: int, least: int) -> int:
        """One process's part of a bound on the gateway's memory. `least` holds any one request."""
        return max(memory // self.processes, min(memory, least))

    @property
    def scheme(self) -> str:
        return "https" if self.ssl_certfile else "http"


def parse_size(text: str) -> int:
    match = re.fullmatch(r"(\d+(?:\.\d+)?) ?([a-z]*)", text.lower())
    if not match or match[2] not in _UNITS:
        raise ValueError(text)
    return int(Fraction(match[1]) * _UNITS[match[2]])


def show_size(size: int) -> str:
    for name, unit in _BINARY_UNITS.items():
        if size % unit == 0:
            return f"{size // unit}{name}"
    return str(size)
