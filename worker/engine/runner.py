"""Runs the model on a step's slices."""

from __future__ import annotations

import torch
from torch import Tensor

from tailrace.kernels.interface.backend import (
    AXES,
    NO_TOKEN,
    Backend,
    Draw,
    Executor,
    ForwardBatch,
    SequenceMetadata,
)
from tailrace.worker.engine.sampling import Sampler, compute_logprobs
from tailrace.worker.engine.scheduler import ScheduledSequence
from tailrace.worker.engine.sequence import Sampled, Sequence

Outcome = list[Sampled]
"""The tokens that a slice yields, if any. One with a draft yields only the first here."""


class ModelRunner:
    def __init__(self, backend: Backend, executor: Executor) -> None:
        self.backend = backend
        self._execute = executor
        self._sampler = Sampler(backend)
        self._drafted: dict[Sequence, Tensor] = {}  # Their rows of the latest step's logits.

    @torch.no_grad()
    def run(self, slices: list[ScheduledSequence]) -> list[Outcome]:
        """Changes no sequence. If it raises, whatever the step was to write may hold anything."""
        step = ForwardBatch(tokens=[], spans=[], rows=[])
        row_ranges = []
        self._drafted.clear()
        for sequence, start, end in slices:
            # The last token of a scored prompt predicts nothing.
            last = min(end, len(sequence.tokens) - 1) if sequence.scores_prompt else end
            wanted = range(max(start, sequence.first_wanted), last)
            row_ranges.append(range(len(step.rows), len(step.rows) + len(wanted)))
            step.rows.extend(len(step.tokens) + position - start for position in wanted)
            step.tokens.extend(sequence.tokens[start:end] + sequence.draft)
            step.spans.append(sequence.span(start, end))
            if sequence.media is not None:
                sequence.media.fill(step, start, end)
            elif step.places is not None:
                step.places.extend(place for place in range(start, end) for _ in range(AXES))
        logits = self._execute(step)

        outcomes: list[Outcome] = [[] for _ in slices]
        drawing = {}
        for index, ((sequence, _, _), rows) in enumerate(zip(slices, row_ranges, strict=True)):
            if rows and sequence.scores_prompt:
                tokens = sequence.tokens[sequence.scored + 1 :][: len(rows)]
                alternatives = [sequence.logprobs or 0] * len(rows)
                scores = compute_logprobs(logits[rows.start : rows.stop], tokens, alternatives)
                outcomes[index] = [(s.chosen.token if s else NO_TOKEN, s) for s in scores]
            elif rows:
                drawing[index] = rows.start
                if sequence.draft:
                    self._drafted[sequence] = logits[rows.start : rows.stop]
        if drawing:
            if len(drawing) < len(step.rows):
                logits = logits[list(drawing.values())]
            drawn = self._sampler.sample(logits, [slices[index].sequence for index in drawing])
            for index, token in zip(drawing, drawn, strict=True):
                outcomes[index].append(token)
        return outcomes

    @torch.no_grad()
    def draw(self, sequences: list[Sequence], accepted: int) -> list[Sampled]:
        """The next token of each, now that it has taken so many of the latest step's draft."""
        rows = [self._drafted[sequence][accepted : accepted + 1] for sequence in sequences]
        return self._sampler.sample(torch.cat(rows) if len(rows) > 1 else rows[0], sequences)

    @torch.no_grad()
    def exercise(self, span: SequenceMetadata) -> None:
        """Run a step of no sequence's, which overwrites the span's pages and its target."""
        logits = self._execute(ForwardBatch([0] * span.length, [span], [span.length - 1]))
        # A GPU compiles its sampler at the first draw, and reports a fault only when it is read.
        self.backend.sample(logits, [Draw(key=0, temperature=1.0)])
