"""config.json: overrides, the fields that every family has, and what Tailrace refuses."""

from __future__ import annotations

from typing import Any, Self

from msgspec import Struct

from tailrace.kernels.state import PagedKV
from tailrace.protocol.errors import SetupError
from tailrace.worker.models.files import convert
from tailrace.worker.models.rope import ROPE_TYPES, Count, Positive, Rope

SOURCE = "The model's config.json"
REMEDY = "correct the file, or the field with --hf-overrides"


class Config(Struct, frozen=True, kw_only=True):
    """Named as in config.json. A family's subclass adds its own fields and defaults."""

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
    use_sliding_window: bool = False
    sliding_window: int | None = 4096
    max_window_layers: int = 28

    @classmethod
    def parse(cls, fields: dict[str, Any]) -> Self:
        config = convert(fields, cls, SOURCE, REMEDY)
        config._check()
        return config

    @property
    def attention(self) -> PagedKV:
        heads = self.num_attention_heads
        width = self.head_dim or max(self.hidden_size // heads, 1)
        return PagedKV(heads, self.num_key_value_heads or heads, width, scale=width**-0.5)

    @property
    def state(self) -> list[PagedKV]:
        return [self.attention] * self.num_hidden_layers

    @property
    def rope(self) -> Rope:
        fields = {"original_max_position_embeddings": self.max_position_embeddings} | {
            key: value for key, value in self.rope_parameters.items() if value is not None
        }
        kind = str(fields.get("rope_type", "default"))
        if kind not in ROPE_TYPES:
            raise SetupError(
                f"RoPE type {kind!r} is not supported; use a model with one of: "
                f"{', '.join(ROPE_TYPES)}"
            )
        return convert(fields, ROPE_TYPES[kind], "The model's RoPE scaling", REMEDY)

    @property
    def max_positions(self) -> int:
        return self.rope.reach(self.max_position_embeddings)

    def _check(self) -> None:
        shape = self.attention
        if shape.heads % shape.kv_heads or shape.head_dim % 2:
            raise SetupError(
                f"{SOURCE} is not valid: num_key_value_heads ({shape.kv_heads}) must divide "
                f"num_attention_heads ({shape.heads}), and head_dim ({shape.head_dim}) must be "
                f"even; {REMEDY}"
            )
        if self.hidden_act not in ("silu", "swish"):
            raise SetupError(
                f"Activation {self.hidden_act!r} is not supported; use a model with silu"
            )
        if self.rope_parameters.get("partial_rotary_factor") not in (None, 1):
            raise SetupError(
                "partial_rotary_factor is not supported; use a model that rotates whole heads"
            )
        longest, window = self.max_positions, self._window()
        if window is not None and window < longest:
            raise SetupError(
                f"Sliding-window attention is not supported; to serve the {window} tokens that "
                f"""fit the window, pass --hf-overrides '{{"max_position_embeddings": {window}}}'"""
            )

    def _window(self) -> int | None:
        """Many configs name a window that no layer uses."""
        if self.layer_types is None:
            in_use = self.max_window_layers < self.num_hidden_layers
        else:
            in_use = "sliding_attention" in self.layer_types
        return self.sliding_window if self.use_sliding_window and in_use else None


def with_overrides(fields: dict[str, Any], overrides: dict[str, Any]) -> dict[str, Any]:
    """Nested objects are merged key by key, and either side may spell RoPE either way."""
    return _merged(_one_rope_spelling(fields), _one_rope_spelling(overrides))


def refuse_quantised(fields: dict[str, Any]) -> None:
    # MLX writes the second key.
    if scheme := fields.get("quantization_config") or fields.get("quantization"):
        method = scheme.get("quant_method") if isinstance(scheme, dict) else None
        raise SetupError(
            f"Quantised checkpoints ({method or 'unnamed method'}) are not supported; "
            "use the model's bfloat16, float16 or float32 release"
        )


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
