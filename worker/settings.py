"""What an operator can set on a worker."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal


@dataclass(frozen=True, kw_only=True)
class WorkerSettings:
    """The flags of `tailrace worker`. `None` leaves a value to the model or the machine."""

    model: str  # A hub name or a folder.
    redis_url: str = field(default="redis://127.0.0.1:6379", repr=False)
    cell: str = "main"
    revision: str | None = None
    hf_overrides: dict[str, Any] = field(default_factory=dict)
    trust_remote_code: bool = False
    model_impl: str = "auto"  # auto or transformers
    language_model_only: bool = False
    served_names: tuple[str, ...] = ()
    loras: tuple[str, ...] = ()  # Each is NAME=SOURCE.
    lora_dir: Path | None = None
    max_loras: int = 8  # In memory, and so in one step.
    max_lora_rank: int | None = None
    chat_template: Path | None = None
    dialect: str | None = None
    default_template_kwargs: dict[str, Any] = field(default_factory=dict)
    default_sampling: dict[str, Any] = field(default_factory=dict)  # Fields of `Sampling`.
    thinking_budget: int | None = None  # For requests that set none.
    max_output_tokens: int | None = None  # Caps every request's `max_tokens`.
    device: str = "auto"  # auto, cpu, cuda or cuda:N
    tensor_parallel_size: int = 1  # Processes, each with a share of the model.
    nnodes: int = 1  # Machines, among which those processes are divided.
    node_rank: int = 0
    master_addr: str = "127.0.0.1"  # Of node 0.
    master_port: int = 29501
    node_secret: str | None = field(default=None, repr=False)
    headless: bool = False  # As every node but 0 is anyway.
    dtype: str = "auto"  # auto, bfloat16, float16 or float32
    quantize: Literal["fp8", "int8", "int4"] | None = None
    kernels: str = "auto"  # auto, reference, native or flashinfer
    threads: int | None = None
    device_memory: int | float | None = None  # Bytes, or as a float a share of the device's.
    max_model_len: int | None = None
    kv_cache_size: int | None = None  # Bytes.
    kv_cache_dtype: str = "auto"  # auto, int8 or fp8
    host_cache_size: int | None = None  # Bytes, for all ranks together. 0 is no host tier.
    disk_cache: Path | None = None
    disk_cache_size: int = 32 * 2**30  # Bytes, for all that share the folder.
    expert_cache: int | None = None  # Bytes.
    max_sequences: int | None = None  # Choices that run at once.
    max_step_tokens: int | None = None
    stream_interval: float = 0.025  # Seconds within which short steps share one commit.
    speculate: str = "off"  # off or ngram
    draft_model: str | None = None  # A hub name or a folder.
    lease: float = 3.0  # Seconds of silence after which this worker's jobs move to another.
    grace_period: float = 20.0  # Seconds that running jobs get after SIGTERM.
    log_prompts: bool = False
    health_file: Path | None = None  # Touched at each heartbeat once ready; removed on exit.

    @property
    def names(self) -> tuple[str, ...]:
        """The names that requests may use. The first one also names the queue."""
        return self.served_names or (self.model,)

    @property
    def node_size(self) -> int:
        """The ranks on this machine."""
        return self.tensor_parallel_size // self.nnodes
