"""Calls a transformers model on one sequence."""

from __future__ import annotations

import inspect
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

_CACHE_NAMES = ("cache", "past_key_values", "cache_params", "state")


class SequenceRunner:
    def __init__(self, module: Any, device: torch.device, vocab_size: int) -> None:
        self.device = device
        self.vocab_size = vocab_size
        self._module = module
        self._takes = inspect.signature(module.forward).parameters.keys()
        self._cache_name = next((name for name in _CACHE_NAMES if name in self._takes), None)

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
