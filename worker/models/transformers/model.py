"""A transformers model behind the engine: a step's sequences run one after the other."""

from __future__ import annotations

from bisect import bisect_left
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import pairwise

import structlog
import torch
from torch import Tensor

from tailrace.kernels.interface import Backend, Executor, ForwardBatch
from tailrace.worker.models.checkpoint import TransformersCheckpoint
from tailrace.worker.models.fallback.network import SequenceRunner
from tailrace.worker.models.fallback.probe import CacheTraits, probe
from tailrace.worker.models.fallback.slots import CacheSlots, Past
from tailrace.worker.models.memory import least_free_memory, require_room
from tailrace.worker.models.model import Capacity, Footprint

log = structlog.get_logger()

_CHUNK = 512  # Bounds the activations of a recomputation.
_TOKENS_PER_CALL = 32  # Roughly the tokens of a long pass that cost as much as a call for one.
_LEAST_TOKEN_BYTES = 1024  # Or a model with no growing state would get pages without number.


class TransformersModel:
    """Its pages hold nothing. They stand for the caches' growth, so that admission bounds it."""

    implementation = "transformers"

    def __init__(
        self, network: SequenceRunner, traits: CacheTraits, page_size: int, rope_switch: int | None
    ) -> None:
        self.traits = traits
        self.footprint = Footprint(
            page=page_size * max(traits.token_bytes, _LEAST_TOKEN_BYTES),
            slot=max(traits.fixed_bytes, _LEAST_TOKEN_BYTES),
            private_pages=True,
        )
        self._network = network
        self._rope_switch = rope_switch
        self._recomputed = 0

    def executor(self, capacity: Capacity, max_spans: int) -> Executor:
        budget = capacity.pages * self.footprint.page + capacity.slots * self.footprint.slot
        return partial(self._run, CacheSlots(self.traits, budget))

    def room(self) -> int:
        return least_free_memory(self._network.device)

    def counters(self) -> dict[str, int]:
        return {"recomputed_tokens": self._recomputed}

    def _run(self, slots: CacheSlots, step: ForwardBatch) -> Tensor:
        busy = Counter(slot for span in step.spans for slot in (span.source, span.target))
        logits = [torch.empty(0, self._network.vocab_size, device=self._network.device)]
        first = 0
        for span in step.spans:
            tokens, past = slots.take(span)
            busy -= Counter([span.source])
            tokens.extend(step.tokens[first : first + span.length])
            rows = [span.start + row for row in _within(step.rows, first, first + span.length)]
            # A cache that takes no chunks is best built in one pass, once logits are wanted.
            if rows or self.traits.takes_chunks:
                past = self._usable(past, len(tokens))
                self._recomputed += span.start - past.length
                for start, end in self._calls(past.length, len(tokens)):
                    wanted = _within(rows, start, end)
                    part, cache = self._network(
                        tokens[start:end].tolist(), wanted, past.cache, start, self.traits.continues
                    )
                    logits.append(part)
                    past = Past(cache, end)
            slots.put(span.target, tokens, past, busy)
            first += span.length
        return torch.cat(logits)

    def _usable(self, past: Past, length: int) -> Past:
        """`past`, unless it is wrong for a sequence of this length, or slower than a new start."""
        if self._rope_switch and past.length <= self._rope_switch < length:
            return Past()
        calls = length - past.length
        if not self.traits.takes_chunks and calls > max(1, length // _TOKENS_PER_CALL):
            return Past()
        return past

    def _calls(self, start: int, end: int) -> Iterator[tuple[int, int]]:
        if not self.traits.takes_chunks:
            return pairwise(range(start, end + 1) if start else (0, end))
        # The first call must already be past the switch, if the last one is.
        switch = self._rope_switch or 0
        first = max(start + _CHUNK, switch + 1 if switch < end else 0)
        return pairwise([start, *range(first, end, _CHUNK), end])


def _within(rows: Sequence[int], start: int, end: int) -> list[int]:
    """Those of the ascending `rows` that lie in a range, counted from its start."""
    return [row - start for row in rows[bisect_left(rows, start) : bisect_left(rows, end)]]


def load_fallback(checkpoint: TransformersCheckpoint, backend: Backend) -> TransformersModel:
    log.warning(
        "Running the model through transformers, which is the slower path", reason=checkpoint.reason
    )
    require_room(checkpoint.parameters * backend.dtype.itemsize, backend.device)
    architecture = checkpoint.architecture
    module = architecture.load(
        checkpoint.weights.files, checkpoint.spare, backend.device, backend.dtype
    )
    network = SequenceRunner(module, backend.device, checkpoint.vocab_size)
    traits = probe(network, backend.dtype, checkpoint.max_positions)
    if not (traits.takes_chunks and traits.copies):
        log.warning(
            "The model's cache cannot always be restored, so some tokens will be recomputed",
            continues=traits.continues,
            takes_chunks=traits.takes_chunks,
            copies=traits.copies,
        )
    return TransformersModel(network, traits, backend.page_size, architecture.rope_switch)
