"""A transformers model that cannot be batched: a step's sequences run one after the other.

transformers itself only ever extends one cache by one token. Used in any other way, some caches
raise, and some give wrong logits without a sign. So `probe` finds out by trial what one can do.
"""

from __future__ import annotations

import copy
import inspect
import math
import random
from array import array
from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Container, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from tailrace.kernels.interface.backend import Executor, ForwardBatch
from tailrace.kernels.interface.state import NOWHERE, SequenceMetadata
from tailrace.protocol.errors import SetupError
from tailrace.worker.models.interface import Capacity, Footprint
from tailrace.worker.models.offload.interface import DiskCache
from tailrace.worker.models.transformers.batching import relative_error
from tailrace.worker.utils.devices import least_free_memory
from tailrace.worker.utils.files import explained

_CACHE_NAMES = ("cache", "past_key_values", "cache_params", "state")
_LENGTH = 24
_TAIL = 5
# Errors are relative to the spread of the logits.
_EXACT = 1e-4
_ROUNDING = {torch.float32: 1e-3, torch.float16: 0.1, torch.bfloat16: 0.25}
_NOISE_MARGIN = 3
_CHUNK = 512  # Bounds the activations of a recomputation.
_TOKENS_PER_CALL = 32  # Roughly the tokens of a long pass that cost as much as a call for one.
_LEAST_TOKEN_BYTES = 1024  # Or a model with no growing state would get pages without number.


class SequenceRunner:
    """A transformers module, called on one sequence at a time."""

    def __init__(self, module: Any, device: torch.device, vocab_size: int) -> None:
        self.device = device
        self.vocab_size = vocab_size
        self._module = module
        self._takes = set(inspect.signature(module.forward).parameters)
        self._cache_name = next((name for name in _CACHE_NAMES if name in self._takes), None)

    def settle_positions(self, tokens: Sequence[int], tolerance: float) -> None:
        """Leaves it to the model to number the tokens, if it does not start from zero."""
        run = partial(self, tokens, range(len(tokens)), use_cache=False)
        given, takes = run()[0], self._takes
        self._takes = takes - {"position_ids"}
        if not tolerance < _error(lambda: run()[0], given) < math.inf:
            self._takes = takes

    @torch.no_grad()
    def __call__(
        self,
        tokens: Sequence[int],
        rows: Sequence[int],
        cache: Any = None,
        start: int = 0,
        use_cache: bool = True,
    ) -> tuple[Tensor, Any]:
        """Returns float32 logits for `rows` of `tokens`, and the cache after them, if there is one.

        `cache` holds the `start` tokens before these, and is used up.
        """
        positions = torch.arange(start, start + len(tokens), device=self.device)
        # Not every model can do without any row.
        kept = torch.tensor(rows or [0], device=self.device)
        optional = {
            "position_ids": positions[None],
            "cache_position": positions,
            "logits_to_keep": kept,
            "use_cache": use_cache,
            "return_dict": True,
        }
        arguments = {name: value for name, value in optional.items() if name in self._takes}
        if self._cache_name and cache is not None:
            arguments[self._cache_name] = cache
        output = self._module(input_ids=torch.tensor([tokens], device=self.device), **arguments)

        logits = output.logits[0] if "logits_to_keep" in arguments else output.logits[0, kept]
        # A few heads are wider or narrower than the config's vocabulary.
        margin = (0, self.vocab_size - logits.shape[-1])
        logits = functional.pad(logits[: len(rows)].float(), margin, value=-torch.inf)
        caches = (output[name] for name in _CACHE_NAMES if use_cache and name in output)
        return logits, next(caches, None)


@dataclass(frozen=True)
class CacheTraits:
    """What a model's cache can do, and its size. The defaults describe one that is of no use."""

    continues: bool = False  # By one token.
    takes_chunks: bool = False
    copies: bool = False
    fixed_bytes: int = 0
    token_bytes: int = 0  # Windowed layers count as if they kept every token.

    def size(self, tokens: int) -> int:
        return self.fixed_bytes + tokens * self.token_bytes


def probe(runner: SequenceRunner, dtype: torch.dtype, max_positions: int) -> CacheTraits:
    length = max(min(_LENGTH, max_positions), _TAIL + 1)
    split = length - _TAIL
    tokens, other = (
        random.Random(seed).choices(range(runner.vocab_size), k=length) for seed in (0, 1)
    )
    head, tail = tokens[:split], tokens[split:]
    with explained("run this model on text", "use another model, or another --dtype"):
        runner.settle_positions(tokens, max(_EXACT, _NOISE_MARGIN * torch.finfo(dtype).eps))
        whole, _ = runner(tokens, range(length), use_cache=False)
        changed, _ = runner(head + other[split:], range(split), use_cache=False)
    require_finite(whole)
    if _error(lambda: changed, whole[:split]) > _ROUNDING[dtype]:
        raise SetupError(
            "The model looks at later tokens, so it is not a causal language model; "
            "use a decoder that generates text"
        )

    def begun() -> Any:
        return runner(head, [])[1]

    def interrupted() -> Tensor:
        """Shows up a model that keeps state outside its cache."""
        cache = begun()
        runner(other, [])
        return stepped(cache)

    def stepped(cache: Any) -> Tensor:
        rows = []
        for position, token in enumerate(tail, split):
            logits, cache = runner([token], [0], cache, position)
            rows.append(logits)
        return torch.cat(rows)

    def chunked(cache: Any) -> Tensor:
        return runner(tail, range(_TAIL), cache, split)[0]

    def copied() -> Tensor:
        original = begun()
        twin = copy.deepcopy(original)
        stepped(original)
        return stepped(twin)

    expected = whole[split:]
    noise = _error(lambda: stepped(begun()), expected)
    # One token at a time is the well-trodden way, so its error is that of rounding alone.
    tolerance = max(_EXACT, _NOISE_MARGIN * noise, _NOISE_MARGIN * torch.finfo(dtype).eps)
    if noise > _ROUNDING[dtype] or _error(interrupted, expected) > tolerance or begun() is None:
        return CacheTraits()
    small, large = _bytes(begun(), set()), _bytes(runner(tokens, [])[1], set())
    token_bytes = max(0, math.ceil((large - small) / _TAIL))
    return CacheTraits(
        continues=True,
        takes_chunks=_error(lambda: chunked(begun()), expected) <= tolerance,
        copies=_error(copied, expected) <= tolerance,
        fixed_bytes=max(0, large - length * token_bytes),
        token_bytes=token_bytes,
    )


def require_finite(logits: Tensor) -> None:
    if not (logits < torch.inf).all():
        raise SetupError("The model's logits are not finite; check its weights, or change --dtype")


def _error(attempt: Callable[[], Tensor], expected: Tensor) -> float:
    try:
        logits = attempt()
    except Exception:  # Each model fails in its own way.
        return math.inf
    return relative_error(logits, expected)


def _bytes(value: object, seen: set[int]) -> int:
    """The memory behind the tensors that `value` holds, at any depth."""
    key = value.untyped_storage().data_ptr() if isinstance(value, Tensor) else id(value)
    if key in seen or isinstance(value, type | torch.nn.Module):
        return 0
    seen.add(key)
    if isinstance(value, Tensor):
        return value.untyped_storage().nbytes()
    if isinstance(value, list | tuple):
        return sum(_bytes(item, seen) for item in value)
    members = value if isinstance(value, dict) else getattr(value, "__dict__", {})
    return sum(_bytes(item, seen) for item in members.values())


class Past(NamedTuple):
    """A cache of a sequence's first `length` tokens."""

    cache: Any = None
    length: int = 0


class CacheSlots:
    """The engine's slots: token ids always, and a transformers cache while there is room."""

    def __init__(self, traits: CacheTraits, budget: int) -> None:
        self.used = 0  # Bytes.
        self._traits = traits
        self._budget = budget
        self._tokens: dict[int, array[int]] = {}
        self._pasts: dict[int, Past] = {}  # The least recently used comes first.

    def take(self, span: SequenceMetadata) -> tuple[array[int], Past]:
        """The tokens before a span, and a cache of some of them. The caller may change both."""
        tokens = self._tokens.get(span.source, array("i"))[: span.start]
        if len(tokens) < span.start:
            raise ValueError(f"Slot {span.source} holds {len(tokens)} tokens, not {span.start}")
        past = self._pasts.get(span.source, Past())
        self._drop(span.target)
        # A step that failed part of the way has left some caches ahead of their sequences.
        if not 0 < past.length <= span.start:
            return tokens, Past()
        if span.source == span.target:
            return tokens, past
        self._pasts[span.source] = self._pasts.pop(span.source)
        return tokens, copy.deepcopy(past) if self._traits.copies else Past()

    def put(self, slot: int, tokens: array[int], past: Past, busy: Container[int]) -> None:
        """The caches of `busy` slots stay: taking turns, every one of them would be recomputed."""
        if slot == NOWHERE:
            return
        self._tokens[slot] = tokens
        if past.cache is None:
            return
        size = self._traits.size(past.length)
        while self.used + size > self._budget:
            idle = next((other for other in self._pasts if other not in busy), None)
            if idle is None:
                return
            self._drop(idle)
        self._pasts[slot] = past
        self.used += size

    def _drop(self, slot: int) -> None:
        if (past := self._pasts.pop(slot, None)) is not None:
            self.used -= self._traits.size(past.length)


class TransformersModel:
    """The `LanguageModel` that runs through transformers, one sequence at a time.

    Its pages hold nothing. They stand for the caches' growth, so that admission bounds it.
    """

    implementation = "transformers"
    batched = False

    def __init__(
        self, runner: SequenceRunner, traits: CacheTraits, page_size: int, rope_switch: int | None
    ) -> None:
        self.traits = traits
        self.footprint = Footprint(
            page=page_size * max(traits.token_bytes, _LEAST_TOKEN_BYTES),
            slot=max(traits.fixed_bytes, _LEAST_TOKEN_BYTES),
            private_pages=True,
        )
        self._runner = runner
        self._rope_switch = rope_switch
        self._recomputed = 0

    def executor(self, capacity: Capacity, max_spans: int) -> Executor:
        budget = capacity.pages * self.footprint.page + capacity.slots * self.footprint.slot
        return partial(self._run, CacheSlots(self.traits, budget))

    def transfers(self, executor: Executor, host: Capacity, disk: DiskCache | None) -> None:
        """The state lies in objects of transformers', not in blocks."""

    def spare_memory(self) -> int:
        return least_free_memory(self._runner.device)

    def counters(self) -> dict[str, int]:
        return {"recomputed_tokens": self._recomputed}

    def _run(self, slots: CacheSlots, step: ForwardBatch) -> Tensor:
        busy = Counter(slot for span in step.spans for slot in (span.source, span.target))
        logits = [torch.empty(0, self._runner.vocab_size, device=self._runner.device)]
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
                    part, cache = self._runner(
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
