"""The forward stage of a step: from scheduled sequences to logits."""

from __future__ import annotations

from collections.abc import Container
from typing import NamedTuple

import torch
from torch import Tensor

from tailrace.kernels.interface.backend import AXES, Backend, Executor, ForwardBatch
from tailrace.kernels.interface.sampling import Draw, PendingTokens
from tailrace.kernels.interface.state import SequenceMetadata
from tailrace.worker.engine.adapters import AdapterSlots
from tailrace.worker.engine.scheduler import Batch
from tailrace.worker.engine.sequence import Sequence


class ForwardOutput(NamedTuple):
    """A batch's logits, which a GPU may still be computing."""

    batch: Batch
    logits: Tensor  # `[rows, vocabulary]`
    rows: list[range]  # For each sequence. Empty for a chunk in the middle of a prompt.

    def only(self, sequences: Container[Sequence]) -> ForwardOutput:
        kept = [index for index, part in enumerate(self.batch) if part.sequence in sequences]
        return self._replace(batch=[self.batch[i] for i in kept], rows=[self.rows[i] for i in kept])


class ModelRunner:
    """Lays a batch out as the model's input, and runs the model."""

    def __init__(
        self, backend: Backend, executor: Executor, adapters: AdapterSlots | None = None
    ) -> None:
        self.backend = backend
        self._execute = executor
        self._adapters = adapters

    @torch.no_grad()
    def forward(self, batch: Batch, in_flight: PendingTokens | None = None) -> ForwardOutput:
        """Changes no sequence. If it raises, whatever the step was to write may hold anything."""
        inputs, rows = ForwardBatch([], [], []), []
        tokens = inputs.tokens
        if any(part.sequence.first_place for part in batch):
            inputs.places = []
        slots = self._adapters.place(part.sequence for part in batch) if self._adapters else {}
        for sequence, start, end in batch:
            first_row = len(inputs.rows)
            if (pending := sequence.pending) is not None and end > len(sequence.tokens):
                tokens += sequence.tokens[start:]
                inputs.pending[len(tokens)] = pending
                inputs.rows.append(len(tokens))
                tokens.append(0)
            else:
                shift = len(tokens) - start
                known = sequence.wanted(start, end - len(sequence.draft))
                inputs.rows += range(known.start + shift, known.stop + shift)
                tokens += sequence.tokens[start:end]
            if draft := sequence.draft:
                inputs.rows += range(len(tokens), len(tokens) + len(draft))
                tokens += draft
            rows.append(range(first_row, len(inputs.rows)))
            span, adapter = sequence.span(start, end), sequence.adapter
            inputs.spans.append(span._replace(adapter=slots[adapter]) if adapter else span)
            if sequence.media is not None:
                sequence.media.fill(inputs, start, end)
            elif inputs.places is not None:
                places = range(sequence.first_place + start, sequence.first_place + end)
                inputs.places.extend(place for place in places for _ in range(AXES))
        if in_flight and inputs.pending:
            inputs.sampled = in_flight.on_device
        return ForwardOutput(batch, self._execute(inputs), rows)

    @torch.no_grad()
    def dummy_step(self, span: SequenceMetadata) -> None:
        """Run a step that belongs to no sequence. It overwrites the span's pages and target."""
        logits = self._execute(ForwardBatch([0] * span.length, [span], [span.length - 1]))
        # A GPU compiles its sampler at the first draw, and reports a fault only when it is read.
        self.backend.sample(logits, [Draw(key=0, temperature=1.0)])
