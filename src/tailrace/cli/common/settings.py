"""Settings that belong to the command line, not to a gateway or a worker."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path

from tailrace.gateway.settings import GatewaySettings


@dataclass(frozen=True, kw_only=True)
class LogSettings:
    """The settings of the log, for every command that runs a gateway or a worker."""

    log_level: str = "info"


@dataclass(frozen=True, kw_only=True)
class ServeSettings:
    """What `serve` adds to the settings of a gateway and a worker, or defaults differently."""

    model: str = "HuggingFaceTB/SmolLM2-360M-Instruct"
    redis_url: str | None = field(default=None, repr=False)
    data_dir: Path = Path("~/.local/share/tailrace")
    redis_memory: int = 4 * 2**30
    grace_period: float | None = None  # Unset, the gateway and the worker each keep their own.


@dataclass(frozen=True, kw_only=True)
class FleetSettings:
    """Which running deployment a command is about."""

    redis_url: str | None = field(default=None, repr=False)
    cell: str = GatewaySettings.cell
    data_dir: Path = ServeSettings.data_dir


@dataclass(frozen=True, kw_only=True)
class BatchSettings(FleetSettings):
    """Which deployment `batch run` uses."""

    model: str | None = None  # With one, `batch run` starts a deployment of its own.


@dataclass(frozen=True, kw_only=True)
class RetrySettings(FleetSettings):
    """The settings of `dead retry`."""

    queue_timeout: float = GatewaySettings.queue_timeout
