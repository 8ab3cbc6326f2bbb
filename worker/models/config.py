"""config.json: overrides, the fields that every family has, and what Tailrace refuses."""

from __future__ import annotations

from typing import Any, ClassVar, Self

from msgspec import Struct

from tailrace.kernels.state import PagedKV, State
from tailrace.protocol.errors import SetupError
from tailrace.worker.files import Count, Positive, convert
from tailrace.worker.models.rope import ROPE_TYPES, Rope

SOURCE = "The model's config.json"
REMEDY = "correct the file, or the field with --hf-overrides"

FULL, SLIDING = "full_attention", "sliding_attention"


class NotNative(SetupError):
    """The config is valid, but asks for something that its family's file does not implement."""


def invalid(cause: str) -> SetupError:
    return SetupError(f"{SOURCE} is not valid: {cause}; {REMEDY}")


class Config(Struct, frozen=True, kw_only=True):
    """Named as in config.json. A family's subclass adds its own fields and defaults."""

    known_layer_types: ClassVar[tuple[str, ...]] = (FULL, SLIDING)
    # Only a family that gives `partial_rotary_factor` a default here may rotate part of a head.
    rope_defaults: ClassVar[dict[str, Any]] = {}
    centred_norms: ClassVar[bool] = False  # Norms scale by `1 + weight`.
    sinks: ClassVar[bool] = False
    split_fields: ClassVar[tuple[str, ...]] = ("num_attention_heads",)  # Ranks divide these.

    vocab_size: Count
    hidden_size: Count
    intermediate_size: Count
    num_hidden_layers: Count
    num_attention_heads: Count
    num_key_value_heads: Count | None = None
    head_dim: Count | None = None
    max_position_embeddings: Count = 32768
    rms_norm_eps: Positive = 1e-6
    hidden_act: str = "silu"
    tie_word_embeddings: bool = False
    eos_token_id: int | list[int] | None = None
    rope_parameters: dict[str, Any] = {}
    layer_types: list[str] | None = None
    sliding_window: int | None = None

    @classmethod
    def parse(cls, fields: dict[str, Any]) -> Self:
        config = convert(_language_fields(fields), cls, SOURCE, REMEDY)
        config.check()
        return config

    @property
    def state(self) -> list[State]:
        """A forward pass takes one cache for each."""
        return [part for index in range(self.num_hidden_layers) for part in self.layer_state(index)]

    @property
    def rope(self) -> Rope:
        return self.parse_rope(self.rope_parameters)

    @property
    def max_positions(self) -> int:
        return self.rope.reach(self.max_position_embeddings)

    def layer_type(self, index: int) -> str:
        return self.layer_types[index] if self.layer_types else self.default_layer_type(index)

    def default_layer_type(self, index: int) -> str:
        return FULL

    def layer_window(self, index: int) -> int | None:
        return self.sliding_window if "sliding" in self.layer_type(index) else None

    def layer_state(self, index: int) -> tuple[State, ...]:
        return (self.attention(index),)

    def attention(self, index: int) -> PagedKV:
        heads = self.num_attention_heads
        width = self.head_dim or max(self.hidden_size // heads, 1)
        window = self.layer_window(index)
        if window is not None and window >= self.max_positions:
            window = None  # It would hide nothing, and plain pages are cheaper to share.
        kv_heads = self.num_key_value_heads or heads
        return PagedKV(heads, kv_heads, width, width**-0.5, window, self.sinks)

    def parse_rope(self, parameters: dict[str, Any]) -> Rope:
        fields = {
            "original_max_position_embeddings": self.max_position_embeddings,
            **self.rope_defaults,
            **{key: value for key, value in parameters.items() if value is not None},
        }
        kind = str(fields.get("rope_type", "default"))
        if kind not in ROPE_TYPES:
            raise NotNative(
                f"RoPE type {kind!r} is not supported; use a model with one of: "
                f"{', '.join(ROPE_TYPES)}"
            )
        return convert(fields, ROPE_TYPES[kind], "The model's RoPE scaling", REMEDY)

    def check(self) -> None:
        self._check_layers()
        shape, rope = self.attention(0), self.rope
        if shape.heads % shape.kv_heads or shape.head_dim % 2:
            raise invalid(
                f"num_key_value_heads ({shape.kv_heads}) must divide num_attention_heads "
                f"({shape.heads}), and head_dim ({shape.head_dim}) must be even"
            )
        if self.hidden_act not in ("silu", "swish"):
            raise NotNative(
                f"Activation {self.hidden_act!r} is not supported; use a model with silu"
            )
        if rope.partial_rotary_factor != 1 and "partial_rotary_factor" not in self.rope_defaults:
            raise NotNative(
                "partial_rotary_factor is not supported in this family; "
                "use a model that rotates whole heads"
            )
        if (turning := rope.width(shape.head_dim)) % 2 or not turning:
            raise invalid(f"partial_rotary_factor must leave whole pairs to rotate, not {turning}")

    def _check_layers(self) -> None:
        if self.layer_types and len(self.layer_types) < self.num_hidden_layers:
            raise invalid(f"layer_types must name all {self.num_hidden_layers} layers")
        for index in range(self.num_hidden_layers):
            if (kind := self.layer_type(index)) not in self.known_layer_types:
                raise NotNative(
                    f"Layer type {kind!r} is not supported in this family; use a model with: "
                    f"{', '.join(self.known_layer_types)}"
                )
            if (window := self.layer_window(index)) is not None and window < 1:
                raise invalid(f"sliding_window ({window}) must be positive")

    @property
    def routed_experts(self) -> int:
        """In each layer that has any."""
        return 0


def architectures(fields: dict[str, Any]) -> list[str]:
    named = fields.get("architectures") or []
    return convert(named, list[str], f"{SOURCE}'s architectures", REMEDY)


def with_overrides(fields: dict[str, Any], overrides: dict[str, Any]) -> dict[str, Any]:
    """Nested objects are merged key by key, and either side may spell RoPE either way."""
    return _merged(_one_rope_spelling(fields), _one_rope_spelling(overrides))


def _language_fields(fields: dict[str, Any]) -> dict[str, Any]:
    """A vision model nests its language model's config, but owns the output head."""
    if fields.get("text_config") is None:
        return fields
    nested = convert(fields["text_config"], dict[str, Any], f"{SOURCE}'s text_config", REMEDY)
    shared = ("tie_word_embeddings", "eos_token_id", "rope_parameters")
    outer = {key: fields[key] for key in shared if fields.get(key) is not None}
    return _merged(_one_rope_spelling(nested), outer)


def _merged(base: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    result = dict(base)
    for key, new in changes.items():
        old = base.get(key)
        result[key] = _merged(old, new) if isinstance(old, dict) and isinstance(new, dict) else new
    return result


def _one_rope_spelling(fields: dict[str, Any]) -> dict[str, Any]:
    fields = dict(fields)
    rope: dict[str, Any] = {
        key: fields.pop(key) for key in ("rope_theta", "partial_rotary_factor") if key in fields
    }
    parts = [fields.pop(key) for key in ("rope_parameters", "rope_scaling") if key in fields]
    if parts and all(part is None for part in parts):
        rope["rope_type"] = "default"  # So that an override of null switches scaling off.
    for part in filter(None, parts):
        part = convert(part, dict[str, Any], "The model's RoPE scaling", REMEDY)
        if "type" in part:
            rope["rope_type"] = part["type"]
        rope |= {key: value for key, value in part.items() if key != "type"}
    return fields | {"rope_parameters": rope}
