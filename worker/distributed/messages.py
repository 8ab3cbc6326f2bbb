"""What rank 0 tells a follower, and what it answers. Both run the same code, so none has a version.

They go over a pair of sockets, not through `torch.distributed`, so that waiting for one takes no
CPU, has no time limit, and ends if the other side dies.
"""

from __future__ import annotations

from typing import Any

import torch
from msgspec import Struct, msgpack

from tailrace.kernels.interface.backend import ForwardBatch, SequenceMetadata
from tailrace.kernels.interface.packed import Scheme
from tailrace.worker.models.interface import Capacity


class _RankMessage(Struct, tag=True, array_like=True):
    pass


class OpenCheckpoint(_RankMessage):
    """The first order: the checkpoint that rank 0 has, and a back end like its own."""

    size: int
    folder: str
    overrides: dict[str, Any]
    fingerprint: str
    device: str
    dtype: str
    kernels: str  # As asked for.
    backend: str  # What that came to.
    threads: int
    kv_cache_dtype: str


class LoadModel(_RankMessage):
    """Join the group, and load a share."""

    max_positions: int
    expert_cache: int | None
    quantize: Scheme | None


class MeasureMemory(_RankMessage):
    """Answered with `Model.room`."""


class CreateExecutor(_RankMessage):
    executor: int
    capacity: Capacity
    max_spans: int


class DropExecutor(_RankMessage):
    """The only order that has no answer."""

    executor: int


class RunStep(_RankMessage):
    executor: int
    tokens: list[int]
    spans: list[SequenceMetadata]
    rows: list[int]
    places: list[int] | None
    embeddings: tuple[int, bytearray] | None  # Their width, and their float32 values.

    @classmethod
    def of(cls, executor: int, step: ForwardBatch) -> RunStep:
        embeddings = None
        if (table := step.embeddings) is not None:
            embeddings = table.shape[1], bytearray(table.cpu().contiguous().numpy().data)
        return cls(executor, step.tokens, step.spans, step.rows, step.places, embeddings)

    def step(self) -> ForwardBatch:
        """Its embeddings are on the CPU."""
        table = None
        if self.embeddings is not None:
            width, data = self.embeddings
            table = torch.frombuffer(data, dtype=torch.float32).view(-1, width)
        return ForwardBatch(self.tokens, self.spans, self.rows, self.places, table)


class Ack(_RankMessage):
    value: int = 0


class StepFailed(_RankMessage):
    """A step raised, and the follower can take the next. After any other failure, it exits."""

    cause: str
    trace: str
    out_of_memory: bool
    setup: bool  # Its files are at fault, and no request.


Command = OpenCheckpoint | LoadModel | MeasureMemory | CreateExecutor | DropExecutor | RunStep
Answer = Ack | StepFailed

encode = msgpack.Encoder().encode
decode_order = msgpack.Decoder(Command).decode
decode_answer = msgpack.Decoder(Answer).decode
