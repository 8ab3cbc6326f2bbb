"""One file for each family of models, and their table."""

from collections.abc import Callable
from typing import Any, NamedTuple

from tailrace.kernels.interface.backend import Forward
from tailrace.worker.models.config.model import ModelConfig, architectures
from tailrace.worker.models.families import (
    decilm,
    deepseek_v3,
    deepseek_v4,
    deepseek_v32,
    gemma3,
    gemma4,
    glm4_moe,
    glm4_moe_lite,
    glm_moe_dsa,
    gpt_oss,
    granite_hybrid,
    idefics3,
    llama,
    minimax_m2,
    mistral,
    nemotron_h,
    qwen2,
    qwen3,
    qwen3_5,
    qwen3_moe,
    qwen3_next,
    qwen3_vl,
    zaya,
)
from tailrace.worker.models.layers.builder import Builder


class Family(NamedTuple):
    """One row of the table: the names that config.json gives a model, and what builds it."""

    architecture: str
    model_type: str
    config: type[ModelConfig]
    build: Callable[[Any, Builder], Forward]  # Takes an instance of `config`.


FAMILIES = [
    Family("LlamaForCausalLM", "llama", llama.LlamaConfig, llama.build),
    Family("Qwen2ForCausalLM", "qwen2", qwen2.Qwen2Config, qwen2.build),
    Family("MiMoForCausalLM", "qwen2", qwen2.Qwen2Config, qwen2.build),  # With a drafting layer.
    Family("DeciLMForCausalLM", "nemotron-nas", decilm.DeciLMConfig, decilm.build),
    Family("Qwen3ForCausalLM", "qwen3", qwen3.Qwen3Config, qwen3.build),
    Family("MistralForCausalLM", "mistral", mistral.MistralConfig, mistral.build),
    Family("Qwen3NextForCausalLM", "qwen3_next", qwen3_next.Qwen3NextConfig, qwen3_next.build),
    Family("Qwen3_5ForCausalLM", "qwen3_5_text", qwen3_5.Qwen35Config, qwen3_5.build),
    Family("Qwen3_5ForConditionalGeneration", "qwen3_5", qwen3_5.Qwen35Config, qwen3_5.build),
    Family("Qwen3_5MoeForCausalLM", "qwen3_5_moe_text", qwen3_5.Qwen35MoeConfig, qwen3_5.build),
    Family(
        "Qwen3_5MoeForConditionalGeneration", "qwen3_5_moe", qwen3_5.Qwen35MoeConfig, qwen3_5.build
    ),
    Family("Qwen3MoeForCausalLM", "qwen3_moe", qwen3_moe.Qwen3MoeConfig, qwen3_moe.build),
    Family("Qwen3VLForConditionalGeneration", "qwen3_vl", qwen3_vl.Qwen3VLConfig, qwen3_vl.build),
    Family(
        "Qwen3VLMoeForConditionalGeneration",
        "qwen3_vl_moe",
        qwen3_vl.Qwen3VLMoeConfig,
        qwen3_vl.build,
    ),
    Family("Glm4MoeForCausalLM", "glm4_moe", glm4_moe.Glm4MoeConfig, glm4_moe.build),
    Family("MiniMaxM2ForCausalLM", "minimax_m2", minimax_m2.MiniMaxM2Config, minimax_m2.build),
    Family("DeepseekV4ForCausalLM", "deepseek_v4", deepseek_v4.DeepseekV4Config, deepseek_v4.build),
    Family("GptOssForCausalLM", "gpt_oss", gpt_oss.GptOssConfig, gpt_oss.build),
    Family("NemotronHForCausalLM", "nemotron_h", nemotron_h.NemotronHConfig, nemotron_h.build),
    Family("DeepseekV3ForCausalLM", "deepseek_v3", deepseek_v3.DeepseekV3Config, deepseek_v3.build),
    # Its publisher's name for it, and that of transformers.
    *(
        Family(
            f"{name}ForConditionalGeneration",
            "kimi_k25",
            deepseek_v3.KimiK25Config,
            deepseek_v3.build,
        )
        for name in ("KimiK25", "Kimi_K25")
    ),
    Family(
        "Glm4MoeLiteForCausalLM",
        "glm4_moe_lite",
        glm4_moe_lite.Glm4MoeLiteConfig,
        deepseek_v3.build,
    ),
    Family(
        "DeepseekV32ForCausalLM", "deepseek_v32", deepseek_v32.DeepseekV32Config, deepseek_v32.build
    ),
    Family("GlmMoeDsaForCausalLM", "glm_moe_dsa", glm_moe_dsa.GlmMoeDsaConfig, deepseek_v32.build),
    Family(
        "GraniteMoeHybridForCausalLM",
        "granitemoehybrid",
        granite_hybrid.GraniteHybridConfig,
        granite_hybrid.build,
    ),
    Family("ZayaForCausalLM", "zaya", zaya.ZayaConfig, zaya.Zaya),
    Family("Gemma3ForCausalLM", "gemma3_text", gemma3.Gemma3Config, gemma3.build),
    Family("Gemma3ForConditionalGeneration", "gemma3", gemma3.Gemma3Config, gemma3.build),
    Family("Gemma4ForCausalLM", "gemma4_text", gemma4.Gemma4Config, gemma4.build),
    Family("Gemma4ForConditionalGeneration", "gemma4", gemma4.Gemma4Config, gemma4.build),
    Family("Gemma4UnifiedForCausalLM", "gemma4_unified_text", gemma4.UnifiedConfig, gemma4.build),
    Family(
        "Gemma4UnifiedForConditionalGeneration",
        "gemma4_unified",
        gemma4.UnifiedConfig,
        gemma4.build,
    ),
    Family("Idefics3ForConditionalGeneration", "idefics3", idefics3.Idefics3Config, llama.build),
    Family("SmolVLMForConditionalGeneration", "smolvlm", idefics3.Idefics3Config, llama.build),
]


def find_family(fields: dict[str, Any]) -> Family | None:
    """The `model_type` decides, as in transformers. But a classifier has that of its base."""
    named, model_type = architectures(fields), fields.get("model_type")
    by_name = next((x for x in FAMILIES if x.architecture in named), None)
    by_type = next((x for x in FAMILIES if x.model_type == model_type), None)
    if named and by_name is None:
        return None
    if by_type is None and by_name and isinstance(model_type, str):
        from transformers import CONFIG_MAPPING

        return None if model_type in CONFIG_MAPPING else by_name
    return by_type or by_name
