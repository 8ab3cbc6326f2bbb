"""Tiny random checkpoints, written by transformers."""

import copy
import json
import shutil
from pathlib import Path

_TOKENIZER_FILES = ("tokenizer*.json", "special_tokens_map.json", "chat_template.*")
_TINY = {
    "vocab_size": 256,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 2048,
    "bos_token_id": None,
    "eos_token_id": None,
}
_WINDOW = {"sliding_window": 24}
_EXPERTS = {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
_DELTA_NET = {
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "head_dim": 32,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 32,
}
_SHARED_EXPERT = _EXPERTS | {"shared_expert_intermediate_size": 64}
_AXES = {"rope_parameters": {"mrope_section": [3, 3, 2], "partial_rotary_factor": 0.5}}
_QWEN3_VL = {
    "num_hidden_layers": 3,
    "head_dim": 32,
    "rope_parameters": {"mrope_section": [8, 4, 4], "rope_theta": 100.0},
}
_GEMMA = _WINDOW | {"head_dim": 32, "layer_types": ["sliding_attention", "full_attention"]}
LATENT = {
    "num_key_value_heads": 4,
    "q_lora_rank": 64,
    "kv_lora_rank": 32,
    "qk_nope_head_dim": 24,
    "qk_rope_head_dim": 8,
    "v_head_dim": 16,
    "n_routed_experts": 8,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 32,
}
_DEEPSEEK = LATENT | {
    "first_k_dense_replace": 1,
    "n_group": 4,
    "topk_group": 2,
    "rope_parameters": {
        "rope_type": "yarn",
        "factor": 32.0,
        "original_max_position_embeddings": 64,
        "mscale": 1.0,
        "mscale_all_dim": 1.0,
    },
}
# With fewer heads, scores often tie at zero, and transformers breaks ties in no fixed way.
_INDEXER = {"index_n_heads": 32, "index_head_dim": 16, "index_topk": 12}
_PRESETS = {
    "deepseek_v3": _DEEPSEEK,
    "deepseek_v32": _DEEPSEEK | _INDEXER,
    "glm_moe_dsa": LATENT
    | _INDEXER
    | {
        "num_hidden_layers": 4,
        "first_k_dense_replace": 3,
        "indexer_types": ["full", "full", "shared", "shared"],
    },
    "glm4_moe_lite": LATENT | {"q_lora_rank": None, "v_head_dim": 32},
    "mistral": _WINDOW,
    "nemotron-nas": {"num_hidden_layers": 4},
    "qwen3": {"head_dim": 32},
    "qwen3_moe": _EXPERTS | {"head_dim": 32, "norm_topk_prob": True},
    "qwen3_next": _DELTA_NET | _SHARED_EXPERT,
    "qwen3_5_text": _DELTA_NET | _AXES,
    "qwen3_5_moe_text": _DELTA_NET | _AXES | _SHARED_EXPERT,
    "qwen3_vl_text": _QWEN3_VL,
    # Not square, or transformers could not tell which way round the experts were saved.
    "qwen3_vl_moe_text": _QWEN3_VL | _EXPERTS | {"moe_intermediate_size": 96},
    "glm4_moe": {
        "head_dim": 32,
        "attention_bias": True,
        "use_qk_norm": True,
        "n_routed_experts": 8,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 32,
        "routed_scaling_factor": 2.5,
    },
    "minimax_m2": {
        "head_dim": 32,
        "rotary_dim": 16,
        "intermediate_size": 32,
        "num_local_experts": 8,
        "num_experts_per_tok": 2,
    },
    "deepseek_v4": _WINDOW
    | {
        "num_hidden_layers": 3,
        "layer_types": [
            "sliding_attention",
            "compressed_sparse_attention",
            "heavily_compressed_attention",
        ],
        "mlp_layer_types": ["hash_moe", "moe", "moe"],
        "compress_rates": {"compressed_sparse_attention": 4, "heavily_compressed_attention": 32},
        "rope_scaling": {"type": "yarn", "factor": 16.0, "original_max_position_embeddings": 128},
        "num_key_value_heads": 1,
        "head_dim": 32,
        "qk_rope_head_dim": 8,
        "q_lora_rank": 32,
        "o_groups": 2,
        "o_lora_rank": 32,
        "index_n_heads": 32,  # With few, scores tie at zero, and ties are broken anyhow.
        "index_head_dim": 16,
        "index_topk": 6,
        "intermediate_size": 32,
        "moe_intermediate_size": 32,
        "n_routed_experts": 8,
        "num_experts_per_tok": 2,
        "swiglu_limit": 1.5,
    },
    "gpt_oss": _WINDOW | {"head_dim": 32, "num_local_experts": 8, "num_experts_per_tok": 2},
    "gemma3_text": _GEMMA | {"query_pre_attn_scalar": 24},
    # All that any size of it has.
    "gemma4_text": _GEMMA
    | {
        "num_hidden_layers": 4,
        "layer_types": ["sliding_attention", "full_attention"] * 2,
        "num_kv_shared_layers": 2,
        "use_double_wide_mlp": True,
        "global_head_dim": 64,
        "num_global_key_value_heads": 1,
        "attention_k_eq_v": True,
        "hidden_size_per_layer_input": 32,
        "enable_moe_block": True,
        "num_experts": 8,
        "top_k_experts": 2,
        "moe_intermediate_size": 32,
        "final_logit_softcapping": 4.0,
        "use_bidirectional_attention": "vision",
    },
    "gemma4_unified_text": _GEMMA | {"global_head_dim": 64, "final_logit_softcapping": 4.0},
    "granitemoehybrid": {
        "layer_types": ["mamba", "attention"],
        "position_embedding_type": "nope",
        "intermediate_size": 32,
        "shared_intermediate_size": 64,
        "mamba_n_heads": 4,
        "mamba_n_groups": 2,
        "mamba_d_state": 16,
        "mamba_chunk_size": 16,
        "attention_multiplier": 0.2,
        "embedding_multiplier": 1.5,
        "residual_multiplier": 0.7,
        "logits_scaling": 1.25,
    },
    "nemotron_h": {
        "layers_block_type": ["mamba", "mlp", "attention", "mamba", "moe"],
        "num_hidden_layers": 5,
        "head_dim": 32,
        "mamba_num_heads": 4,
        "mamba_head_dim": 32,
        "n_groups": 2,
        "ssm_state_size": 16,
        "chunk_size": 16,
        "moe_intermediate_size": 32,
        "moe_shared_expert_intermediate_size": 64,
        "moe_latent_size": 32,
        "routed_scaling_factor": 2.5,
        "pad_token_id": None,
    },
    "zaya": _EXPERTS
    | _WINDOW
    | {
        "head_dim": 32,
        "num_experts_per_tok": 1,
        "router_hidden_size": 32,
        "layer_types": ["hybrid_sliding", "hybrid"],
        "pad_token_id": None,
    },
}
_QWEN_TOWER = {
    "depth": 1,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_heads": 2,
    "num_position_embeddings": 16,
}
_WRAPPED = {"qwen3_5": "qwen3_5_text", "qwen3_5_moe": "qwen3_5_moe_text"}
_WRAPPED |= {"qwen3_vl": "qwen3_vl_text", "qwen3_vl_moe": "qwen3_vl_moe_text"}
_WRAPPED |= {"kimi_k25": "deepseek_v3"}
_WRAPPED |= {"idefics3": "llama", "smolvlm": "llama"}  # Their towers come in `outer`.
_GEMMA_TOWER = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "patch_size": 4,
}
_GEMMAS = {
    "gemma3": {"vision_config": _GEMMA_TOWER | {"image_size": 40}, "mm_tokens_per_image": 25},
    "gemma4": {
        "vision_config": _GEMMA_TOWER
        | {
            "num_key_value_heads": 2,
            "head_dim": 12,
            "pooling_kernel_size": 2,
            "position_embedding_size": 140,
            "use_clipped_linears": True,
            "standardize": True,
        }
    },
    "gemma4_unified": {
        "vision_config": {
            "patch_size": 4,
            "pooling_kernel_size": 2,
            "mm_embed_dim": 32,
            "output_proj_dims": 32,
            "mm_posemb_size": 70,
        }
    },
}
_WRAPPED |= {family: f"{family}_text" for family in _GEMMAS}
_OUTER = _GEMMAS | {
    "kimi_k25": {
        "vision_config": _GEMMA_TOWER | {"pos_emb_height": 2, "pos_emb_width": 2},
        "projection_hidden_size": 32,
    }
}
_CENTRED_NORMS = ("qwen3_next", "qwen3_5", "gemma3")
_LEARNED_BUFFERS = ("balancing_biases", "layer_scalar", "std_bias", "std_scale", "_min", "_max")
_LEARNED_BUFFERS += ("e_score_correction_bias",)


def tiny_checkpoint(folder, family="llama", seed=0, tokenizer=None, outer=None, **config):
    """Save a float32 model of a `model_type` in `folder`. `config` replaces fields of its config.

    `tokenizer` is a folder whose tokenizer, chat template and end token the model takes over.
    Without one, the model has no stop id. In a vision model, `config` goes to the language model
    and `outer` to the whole.
    """
    import torch
    from transformers import AutoConfig

    import tests.support.decilm  # noqa: F401

    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    fields = _TINY | copy.deepcopy(_PRESETS.get(_WRAPPED.get(family, family), {}))
    if tokenizer is not None:
        fields |= _copy_tokenizer(Path(tokenizer), folder)
    fields |= config
    if family in ("gemma4", "gemma4_text"):
        fields.setdefault("vocab_size_per_layer_input", fields["vocab_size"])
    if family in _WRAPPED:
        fields = (
            {
                "text_config": fields,
                "vision_config": _QWEN_TOWER | {"out_hidden_size": fields["hidden_size"]},
                "tie_word_embeddings": fields.get("tie_word_embeddings", False),
            }
            | copy.deepcopy(_OUTER.get(family, {}))
            | (outer or {})
        )
    if family.startswith("qwen3_vl"):
        fields["vision_config"].setdefault("deepstack_visual_indexes", [0])
    settings = AutoConfig.for_model(family, **fields)
    model = auto_model(settings).from_config(settings)
    generator = torch.Generator().manual_seed(seed)
    buffers = [item for item in model.named_buffers() if item[0].endswith(_LEARNED_BUFFERS)]
    with torch.no_grad():
        for name, weight in [*model.named_parameters(), *buffers]:
            weight.normal_(*mean_and_spread(family, name, weight), generator=generator)
        for table in (x for name, x in model.named_buffers() if name.endswith("tid2eid")):
            chances = torch.ones(len(table), settings.n_routed_experts)
            table.copy_(chances.multinomial(table.shape[1], generator=generator))
    model.save_pretrained(folder)
    return folder


def auto_model(config):
    from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

    return AutoModelForImageTextToText if hasattr(config, "vision_config") else AutoModelForCausalLM


def mean_and_spread(family, name, weight):
    """transformers' own start has no biases, flat attention and logits that all but tie."""
    if family.startswith("gemma4") and name.endswith("q_norm.weight"):
        return 0.25, 0.05  # Nothing else scales its scores.
    if name.endswith(("_min", "_max")):
        return (2.0 if name.endswith("_max") else -2.0), 0.2
    if "norm" in name or name.endswith(("_scale", ".scale", "_scalar")):
        plain = "linear_attn" in name or "visual" in name or "vision_tower" in name
        return float(plain or not family.startswith(_CENTRED_NORMS)), 0.2
    if name.endswith("A_log"):
        return -2.5, 1.5  # Some heads forget within a token or two, and some within hundreds.
    if name.endswith("sinks"):
        return 2.0, 1.0
    if name.endswith("balancing_biases"):
        return 0.0, 0.03
    if weight.ndim == 1 or name.endswith("_bias"):
        return 0.0, 0.3
    # Layers outweigh the embedding, or a tied head would repeat its input for ever.
    gain = 3.0 if "embed_tokens" in name or "lm_head" in name else 1.5
    if family.startswith("gemma") and "embed_tokens" in name:
        gain = 1.0  # It is multiplied by the root of its width.
    if ".experts." in name:
        return 0.0, gain / weight.shape[1 if family == "gpt_oss" else 2] ** 0.5
    return 0.0, gain / weight[0].numel() ** 0.5


def _copy_tokenizer(source, folder):
    from tokenizers import Tokenizer

    for pattern in _TOKENIZER_FILES:
        for path in source.glob(pattern):
            shutil.copyfile(path, folder / path.name)
    vocabulary = Tokenizer.from_file(str(folder / "tokenizer.json")).get_vocab()
    settings = folder / "tokenizer_config.json"
    end = json.loads(settings.read_bytes()).get("eos_token") if settings.exists() else None
    return {
        "vocab_size": max(vocabulary.values()) + 1,
        "eos_token_id": vocabulary.get(end["content"] if isinstance(end, dict) else end),
    }
