"""Refuses a checkpoint with a tensor that its model did not read, unless that changes nothing."""

from __future__ import annotations

import re
from collections.abc import Iterable
from fnmatch import fnmatchcase
from typing import Any

from msgspec import Struct

from tailrace.protocol.errors import SetupError
from tailrace.worker.files import convert
from tailrace.worker.models.config import REMEDY, SOURCE, language_fields
from tailrace.worker.models.quantised.methods import is_for_activations
from tailrace.worker.models.tensor_files import MISMATCH
from tailrace.worker.models.weights import Weights

# Buffers that follow from the config: RoPE's tables, positions, and the causal masks of old GPTs.
_DERIVED = re.compile(
    r"(^|[._])(inv_freq|cos_cached|sin_cached|position_ids|extra_state)$"
    r"|\.(attn|attention)\.(bias|masked_bias|causal_mask)$"
)
# Modules that text does not pass through: towers, their projectors, and further heads. Some
# versions of transformers save them inside the language model.
_BESIDE_TEXT = re.compile(
    r"((language_)?model\.)*("
    r"visual|(vision|audio)_\w+|embed_(vision|audio)|connector|(multi_modal|mm)_projector"
    r"|mtp\w*|medusa_head|v_head|value_head|score"
    r")\."
)
_LAYER = re.compile(r"\.layers\.(\d+)\.")


class _DeclaredLayers(Struct):
    num_hidden_layers: int | None = None
    num_nextn_predict_layers: int | None = None  # They draft tokens, and follow the last layer.
    unused_tensors: list[str] | None = None


class UnusedTensors:
    """The tensors that a checkpoint may hold without its model reading them."""

    def __init__(self, weights: Weights, written: dict[str, Any], fields: dict[str, Any]) -> None:
        """`written` is config.json, and `fields` has the overrides too."""
        before, after = (
            convert(x | language_fields(x), _DeclaredLayers, SOURCE, REMEDY)
            for x in (written, fields)
        )
        self._weights = weights
        self._patterns = after.unused_tensors or []
        # An override may cut the model short.
        stored = (before.num_hidden_layers or 0) + (after.num_nextn_predict_layers or 0)
        self._layers = range(after.num_hidden_layers or stored, stored)

    def check_text(self, unread: Iterable[str]) -> None:
        """Of the tensors that the language model left."""
        self.check(name for name in unread if not _BESIDE_TEXT.match(name))

    def check(self, unread: Iterable[str]) -> None:
        if names := sorted(name for name in unread if not self._is_spare(name)):
            more = f" and {len(names) - 1} more" if names[1:] else ""
            raise SetupError(
                f"The weights in {self._weights.files.folder} hold the tensor {names[0]}{more}, "
                f"for which the config's model has no place; {MISMATCH}, or name what changes "
                """no answer in --hf-overrides '{"unused_tensors": ["PATTERN"]}'"""
            )

    def _is_spare(self, name: str) -> bool:
        layer = _LAYER.search(name)
        return bool(
            _DERIVED.search(name)
            or is_for_activations(name)
            or (layer and int(layer[1]) in self._layers)
            or any(fnmatchcase(name, pattern) for pattern in self._patterns)
            or (name.endswith(".bias") and self._weights.is_zero(name))
        )
