"""config.json: overrides, the fields that every family has, and what Tailrace refuses."""

import json
from typing import Any, ClassVar, Self

from msgspec import Struct

from tailrace.kernels.interface.state import PagedKV, State
from tailrace.protocol.errors import SetupError
from tailrace.worker.models.config.rope import ROPE_TYPES, ProportionalRope, Rope
from tailrace.worker.utils.files import Count, Positive, convert

SOURCE = "The model's config.json"
REMEDY = "correct the file, or the field with --hf-overrides"

FULL, SLIDING = "full_attention", "sliding_attention"

_ROPE_SPELLINGS = ("rope_parameters", "rope_scaling", "rope_theta", "partial_rotary_factor")
_ROPE_FIELDS = {"rope_type", *(x for kind in ROPE_TYPES.values() for x in kind.__struct_fields__)}
_OUTER_FIELDS = ("tie_word_embeddings", "eos_token_id", "rope_parameters")


class _DualChunks(Struct, frozen=True):
    original_max_position_embeddings: Count  # How far plain attention reaches.


class NotNative(SetupError):
    """A valid config that asks for something that its family's file does not implement."""


class UnknownArchitecture(SetupError):
    """A model that transformers has no code for."""


def invalid(cause: str) -> SetupError:
    return SetupError(f"{SOURCE} is not valid: {cause}; {REMEDY}")


def unsupported_field(name: str, value: object, remedy: str = "") -> SetupError:
    """For a field that transformers' code for the model would not follow either."""
    remedy = remedy or "if the model was trained without it, set it to null with --hf-overrides"
    return SetupError(
        f"{SOURCE} sets {name} to {json.dumps(value)[:80]}, which this architecture does not "
        f"support; {remedy}"
    )


class ModelConfig(Struct, frozen=True, kw_only=True):
    """The fields of config.json that every family has. A subclass adds its own, and defaults."""

    known_layer_types: ClassVar[tuple[str, ...]] = (FULL, SLIDING)
    # Only a family that gives `partial_rotary_factor` a default here may rotate part of a head.
    rope_defaults: ClassVar[dict[str, Any]] = {}
    rope_types: ClassVar[dict[str, type[Rope]]] = ROPE_TYPES
    activations: ClassVar[tuple[str, ...]] = ("silu", "swish")  # The names of the family's one.
    centered_norms: ClassVar[bool] = False  # Norms scale by `1 + weight`.
    overflows_float16: ClassVar[bool] = False
    sinks: ClassVar[bool] = False
    split_fields: ClassVar[tuple[str, ...]] = ("num_attention_heads",)  # Ranks divide these.
    kv_head_fields: ClassVar[tuple[str, ...]] = ()  # Beside `num_key_value_heads`.
    aliases: ClassVar[dict[str, str]] = {}  # Other names of fields, for where their own is absent.
    # Fields that change other architectures' arithmetic with no tensor to show it, and the values,
    # beside null, with which they change nothing.
    fixed_fields: ClassVar[dict[str, tuple[Any, ...]]] = {
        "alibi": (False,),
        "attention_chunk_size": (),
        "attention_multiplier": (),
        "attn_logit_softcapping": (0,),
        "clip_qkv": (),
        "embedding_multiplier": (1,),
        "final_logit_softcapping": (0,),
        "is_causal": (True,),
        "logit_scale": (1,),
        "logits_scaling": (1,),
        "no_rope_layer_interval": (),
        "no_rope_layers": ([],),
        "per_layer_config": ({},),
        "query_pre_attn_scalar": (),
        "residual_multiplier": (1,),
        "rope_ratio": (1,),
        "rotary_pct": (1,),
        "routed_scaling_factor": (1,),
        "scale_depth": (),
        "scale_emb": (1,),
        "scoring_func": ("softmax",),
    }
    # The same for RoPE, where any other field that no `Rope` has is refused. `None` is any value.
    rope_extras: ClassVar[dict[str, tuple[Any, ...] | None]] = {
        "apply_yarn_scaling": (True,),
        "extrapolation_factor": (1,),
        "finetuned": None,
        # Left by a vision model. In text, all axes are the same.
        "mrope_interleaved": None,
        "mrope_section": None,
    }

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
    original_max_position_embeddings: Count | None = None  # Outranks that of `rope_parameters`.
    dual_chunk_attention_config: _DualChunks | None = None
    layer_types: list[str] | None = None
    sliding_window: int | None = None

    @classmethod
    def parse(cls, fields: dict[str, Any]) -> Self:
        fields = language_fields(fields)
        for name, allowed in cls.fixed_fields.items():
            if fields.get(name) not in (None, *allowed):
                raise unsupported_field(name, fields[name])
        renamed = {name: fields[alias] for alias, name in cls.aliases.items() if fields.get(alias)}
        config = convert(renamed | fields, cls, SOURCE, REMEDY)
        config.check()
        return config

    @property
    def state(self) -> list[State]:
        """A forward pass takes one cache for each."""
        return [part for index in range(self.num_hidden_layers) for part in self.layer_state(index)]

    @property
    def activation(self) -> str:
        return self.hidden_act

    @property
    def head_width(self) -> int:
        return self.head_dim or max(self.hidden_size // self.num_attention_heads, 1)

    @property
    def rope(self) -> Rope:
        return self.parse_rope(self.rope_parameters)

    @property
    def max_positions(self) -> int:
        reach = self.rope.reach(self.max_position_embeddings)
        chunks = self.dual_chunk_attention_config
        return min(reach, chunks.original_max_position_embeddings) if chunks else reach

    def layer_type(self, index: int) -> str:
        return self.layer_types[index] if self.layer_types else self.default_layer_type(index)

    def default_layer_type(self, index: int) -> str:
        return FULL

    def layer_window(self, index: int) -> int | None:
        return self.sliding_window if "sliding" in self.layer_type(index) else None

    def layer_rope(self, index: int) -> Rope:
        return self.rope

    def layer_state(self, index: int) -> tuple[State, ...]:
        return (self.attention(index),)

    def attention(self, index: int) -> PagedKV:
        heads, width = self.num_attention_heads, self.head_width
        window = self.layer_window(index)
        if window is not None and window >= self.max_positions:
            window = None  # It would hide nothing, and plain pages are cheaper to share.
        kv_heads = self.num_key_value_heads or heads
        return PagedKV(heads, kv_heads, width, width**-0.5, window, self.sinks)

    def parse_rope(self, parameters: dict[str, Any]) -> Rope:
        given = {key: value for key, value in parameters.items() if value is not None}
        original = "original_max_position_embeddings"
        fields = {original: self.max_position_embeddings, **self.rope_defaults, **given}
        fields[original] = self.original_max_position_embeddings or fields[original]
        kind = str(fields.get("rope_type", "default"))
        if kind not in self.rope_types:
            raise NotNative(
                f"RoPE type {kind!r} is not supported; use a model with one of: "
                f"{', '.join(self.rope_types)}"
            )
        if "rope_type" not in given and given.get("factor", 1) != 1:
            raise invalid("RoPE has a factor but no rope_type")
        # Those of another type may stay behind when an override changes the type.
        for name in sorted(given.keys() - _ROPE_FIELDS):
            allowed = self.rope_extras.get(name, ())
            if allowed is not None and given[name] not in allowed:
                raise unsupported_field(f"RoPE's {name}", given[name])
        return convert(fields, self.rope_types[kind], "The model's RoPE scaling", REMEDY)

    def check(self) -> None:
        self._check_layers()
        if self.activation not in self.activations:
            raise NotNative(
                f"Activation {self.activation!r} is not supported; use a model with "
                f"{self.activations[0]}"
            )
        for index in range(self.num_hidden_layers):
            self._check_attention(self.attention(index), self.layer_rope(index))

    def _check_attention(self, shape: PagedKV, rope: Rope) -> None:
        if shape.heads % shape.kv_heads or shape.head_dim % 2:
            raise invalid(
                f"num_key_value_heads ({shape.kv_heads}) must divide num_attention_heads "
                f"({shape.heads}), and head_dim ({shape.head_dim}) must be even"
            )
        partial = "partial_rotary_factor" in self.rope_defaults or type(rope) is ProportionalRope
        if rope.partial_rotary_factor != 1 and not partial:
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
    merged = _merged(one_rope_spelling(fields), one_rope_spelling(overrides))
    text, changes = fields.get("text_config"), overrides.get("text_config")
    if isinstance(text, dict) and isinstance(changes, dict) and changes.keys() & _ROPE_SPELLINGS:
        merged["text_config"] = with_overrides(text, changes)
    return merged


def native_config(
    kind: type[ModelConfig], written: dict[str, Any], overrides: dict[str, Any]
) -> ModelConfig:
    """`written` is config.json."""
    if written.get("text_config") is not None:
        inner = (overrides.keys() & kind.__struct_fields__) - {*_OUTER_FIELDS, "model_type"}
        if inner:
            raise SetupError(f"This model keeps {min(inner)} in its text_config; override it there")
        # Unlike an override, a null beside text_config does not switch off the scaling inside it.
        written = {key: value for key, value in written.items() if value is not None}
    return kind.parse(with_overrides(written, overrides))


def language_fields(fields: dict[str, Any]) -> dict[str, Any]:
    """A vision model nests its language model's config, but owns the output head."""
    if fields.get("text_config") is None:
        return fields
    nested = convert(fields["text_config"], dict[str, Any], f"{SOURCE}'s text_config", REMEDY)
    outer = {key: fields[key] for key in _OUTER_FIELDS if fields.get(key) is not None}
    return _merged(one_rope_spelling(nested), outer)


def _merged(base: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    result = dict(base)
    for key, new in changes.items():
        old = base.get(key)
        result[key] = _merged(old, new) if isinstance(old, dict) and isinstance(new, dict) else new
    return result


def one_rope_spelling(fields: dict[str, Any]) -> dict[str, Any]:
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
