"""Finds out by trial what a model's cache can do, and how large it is.

transformers itself only ever extends one cache by one token. Used in any other way, some caches
raise, and some give wrong logits without a sign.
"""

from __future__ import annotations

import copy
import math
import random
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from tailrace.protocol.errors import SetupError
from tailrace.worker.models.fallback.architecture import explained
from tailrace.worker.models.fallback.network import SequenceRunner

_LENGTH = 24
_TAIL = 5
# Errors are relative to the spread of the logits.
_EXACT = 1e-4
_ROUNDING = {torch.float32: 1e-3, torch.float16: 0.1, torch.bfloat16: 0.25}
_NOISE_MARGIN = 3


@dataclass(frozen=True)
class CacheTraits:
    """The defaults are those of a model whose cache is of no use."""

    continues: bool = False  # By one token.
    takes_chunks: bool = False
    copies: bool = False
    fixed_bytes: int = 0
    token_bytes: int = 0  # Windowed layers count as if they kept every token.

    def size(self, tokens: int) -> int:
        return self.fixed_bytes + tokens * self.token_bytes


def probe(network: SequenceRunner, dtype: torch.dtype, max_positions: int) -> CacheTraits:
    length = max(min(_LENGTH, max_positions), _TAIL + 1)
    split = length - _TAIL
    tokens, other = (
        random.Random(seed).choices(range(network.vocab_size), k=length) for seed in (0, 1)
    )
    head, tail = tokens[:split], tokens[split:]
    with explained("run this model on text", "use another model, or another --dtype"):
        whole, _ = network(tokens, range(length), use_cache=False)
        changed, _ = network(head + other[split:], range(split), use_cache=False)
    if not (whole < torch.inf).all():
        raise SetupError("The model's logits are not finite; check its weights, or change --dtype")
    if _error(lambda: changed, whole[:split]) > _ROUNDING[dtype]:
        raise SetupError(
            "The model looks at later tokens, so it is not a causal language model; "
            "use a decoder that generates text"
        )

    def begun() -> Any:
        return network(head, [])[1]

    def interrupted() -> Tensor:
        """Shows up a model that keeps state outside its cache."""
        cache = begun()
        network(other, [])
        return stepped(cache)

    def stepped(cache: Any) -> Tensor:
        rows = []
        for position, token in enumerate(tail, split):
            logits, cache = network([token], [0], cache, position)
            rows.append(logits)
        return torch.cat(rows)

    def chunked(cache: Any) -> Tensor:
        return network(tail, range(_TAIL), cache, split)[0]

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
    small, large = _bytes(begun(), set()), _bytes(network(tokens, [])[1], set())
    token_bytes = max(0, math.ceil((large - small) / _TAIL))
    return CacheTraits(
        continues=True,
        takes_chunks=_error(lambda: chunked(begun()), expected) <= tolerance,
        copies=_error(copied, expected) <= tolerance,
        fixed_bytes=max(0, large - length * token_bytes),
        token_bytes=token_bytes,
    )


def _error(attempt: Callable[[], Tensor], expected: Tensor) -> float:
    try:
        logits = attempt()
    except Exception:  # Each model fails in its own way.
        return math.inf
    possible = expected > torch.finfo(torch.float16).min  # Some models mask tokens out.
    spread = expected[possible].std().clamp(min=1e-6)
    error = (logits - expected)[possible].square().mean().sqrt() / spread
    return error.nan_to_num(math.inf).item()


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
