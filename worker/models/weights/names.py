"""One name for each tensor, of the several that versions of transformers and trainers give it."""

import re
from collections.abc import Callable, Iterable

_WRAPPERS = re.compile(r"((_orig_mod|module|model|language_model|backbone)\.)*")
_TOWER = re.compile(r"(visual|(vision|audio)_tower|embed_(vision|audio)|multi_modal_projector)\.")
_DECODER = re.compile(r"(embed_tokens|layers|norm)\.")
_MAMBA_NAMES = {"embeddings.weight": "embed_tokens.weight", "norm_f.weight": "norm.weight"}
_GRANITE_NAMES = {
    "moe.input_linear.weight": "moe.experts.gate_up_proj",
    "moe.output_linear.weight": "moe.experts.down_proj",
    "moe.router.layer.": "moe.router.",
}

# From the names in DeepSeek's own code for V4 to transformers', in the order in which they apply.
_DEEPSEEK_V4 = [
    (re.compile(pattern), usual)
    for pattern, usual in {
        r"^(model\.)?embed\.": "model.embed_tokens.",
        r"^head\.": "lm_head.",
        r"^(model\.)?hc_head_": "model.hc_head.hc_",
        r"\.hc_(attn|ffn)_": r".\1_hc.",
        r"\.attn_norm\.": ".input_layernorm.",
        r"\.ffn_norm\.": ".post_attention_layernorm.",
        r"\.attn\.": ".self_attn.",
        r"\.ffn\.": ".mlp.",
        r"\.attn_sink$": ".sinks",
        r"\.q_norm\.": ".q_a_norm.",
        r"(attn|compressor)\.norm\.": r"\1.kv_norm.",
        r"\.ape$": ".position_bias",
        r"attn\.indexer\.weights_proj\.": "attn.indexer.scorer.weights_proj.",
        r"attn\.indexer\.(compressor\.)?": "attn.compressor.indexer.",
        r"\.w(q_a|q_b|kv|gate|o_a|o_b)\.": r".\1_proj.",
        r"\.w1\.": ".gate_proj.",
        r"\.w2\.": ".down_proj.",
        r"\.w3\.": ".up_proj.",
        r"\.gate\.bias$": ".gate.e_score_correction_bias",
        r"_proj\.scale$": "_proj.weight_scale_inv",
    }.items()
]


def renaming(names: Iterable[str]) -> Callable[[str], str]:
    """What gives each of a checkpoint's tensors its usual name."""
    is_deepseek_v4 = any(name.endswith(".attn.attn_sink") for name in names)
    return _from_deepseek_v4 if is_deepseek_v4 else usual_name


def _from_deepseek_v4(name: str) -> str:
    for pattern, usual in _DEEPSEEK_V4:
        name = pattern.sub(usual, name)
    return usual_name(name)


def usual_name(name: str) -> str:
    """As transformers 5 has it in memory, with Llama's names for the embedding and the last norm.

    A vision model's decoder may be saved inside `language_model.model`, or inside several
    `language_model`s with its tower. A base model has no prefix, and a compiled one has another.
    """
    rest = _WRAPPERS.sub("", name, count=1)
    rest = _MAMBA_NAMES.get(rest, rest)
    for saved, usual in _GRANITE_NAMES.items():
        rest = rest.replace(saved, usual)
    if rest.startswith("lm_head."):
        return rest
    if _TOWER.match(rest):
        return f"model.{rest}"
    if "language_model" in name.removesuffix(rest):
        # transformers saves Kimi K2.5's layers under the name that its tower has for its own.
        return "model.language_model." + re.sub(r"^blocks\.", "layers.", rest)
    return f"model.{rest}" if _DECODER.match(rest) else name
