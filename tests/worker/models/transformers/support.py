"""Tiny checkpoints of architectures that have no native file."""

from tailrace.worker.models.checkpoint import Checkpoint
from tailrace.worker.models.loader import load_model
from tailrace.worker.models.transformers import batching
from tests.support.checkpoints import tiny_checkpoint
from tests.worker.models.running import cpu_backend

_GEMMA = {
    "head_dim": 16,
    "sliding_window": 12,
    "layer_types": ["sliding_attention", "full_attention"],
    "final_logit_softcapping": 5.0,
    "tie_word_embeddings": False,
}
CONFIGS = {
    "gemma4_text": _GEMMA
    | {
        "num_hidden_layers": 4,
        "layer_types": _GEMMA["layer_types"] * 2,
        "num_kv_shared_layers": 2,
        "global_head_dim": 32,
        "vocab_size_per_layer_input": 256,
        "hidden_size_per_layer_input": 8,
    },
    "gemma3_text": _GEMMA,
    "gpt2": {},
    "phi3": {
        "pad_token_id": None,
        "original_max_position_embeddings": 40,
        "rope_parameters": {
            "rope_type": "longrope",
            "short_factor": [1.0] * 8,
            "long_factor": [4.0] * 8,
        },
    },
    "mamba": {"state_size": 4, "tie_word_embeddings": False},
    "llama": {"hidden_act": "gelu"},
}
_NO_PAD = {"pad_token_id": None}
_WINDOWED = {"sliding_window": 12, "layer_types": ["sliding_attention", "full_attention"]}
_EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2, "intermediate_size": 32}
# Each has something of its own.
BATCHED = {
    "olmo3": _WINDOWED | _NO_PAD,
    "smollm3": _NO_PAD | {"no_rope_layer_interval": 2},
    "phi3": CONFIGS["phi3"],
    "llama4_text": _EXPERTS
    | {
        "head_dim": 16,
        "intermediate_size_mlp": 64,
        "no_rope_layers": [1, 0],
        "attention_chunk_size": 20,
        "floor_scale": 8,
        "attn_scale": 0.5,
    },
    "gpt2": {},
    "mixtral": _EXPERTS,
    "granite": {"residual_multiplier": 0.5, "logits_scaling": 2.0, "attention_multiplier": 0.2},
    "gpt_neox": {},
    "cohere2": _WINDOWED | _NO_PAD,
    "opt": {"ffn_dim": 64, "word_embed_proj_dim": 32},
    "deepseek_v3": {
        "hidden_act": "gelu",  # Which its native file lacks.
        "num_key_value_heads": 4,
        **dict.fromkeys(("q_lora_rank", "kv_lora_rank", "moe_intermediate_size"), 32),
        "qk_nope_head_dim": 16,
        "qk_rope_head_dim": 8,
        "v_head_dim": 16,
        "n_routed_experts": 4,
        "num_experts_per_tok": 2,
        "n_group": 2,
        "topk_group": 1,
        "first_k_dense_replace": 1,
    },
}
_OTHERS = {
    "gemma2": {"head_dim": 16, "attn_logit_softcapping": 2.0},
    "nemotron_h": {
        "mlp_hidden_act": "gelu",  # Which its native file lacks.
        "num_hidden_layers": 3,
        "moe_latent_size": None,
        "layers_block_type": ["mamba", "moe", "attention"],
        "head_dim": 16,
        "mamba_num_heads": 4,
        "mamba_head_dim": 16,
        "n_groups": 1,
        "ssm_state_size": 8,
        "chunk_size": 8,
        "n_routed_experts": 4,
        **dict.fromkeys(("moe_intermediate_size", "moe_shared_expert_intermediate_size"), 32),
    },
}


def tiny(folder, family, **config):
    if family == "gemma4":
        return _wrapped_gemma(folder)
    return tiny_checkpoint(folder, family, **(CONFIGS | BATCHED | _OTHERS).get(family, {}) | config)


def _wrapped_gemma(folder):
    """As Gemma 4 is published: the language model beside a vision tower."""
    import transformers

    text = transformers.AutoModelForCausalLM.from_pretrained(tiny(folder / "text", "gemma4_text"))
    tower = {
        "hidden_size": 16,
        "intermediate_size": 16,
        "num_hidden_layers": 1,
        "num_attention_heads": 1,
        "num_key_value_heads": 1,
        "head_dim": 16,
        "position_embedding_size": 16,
    }
    config = transformers.Gemma4Config(
        text_config=text.config, vision_config=tower, tie_word_embeddings=False
    )
    model = transformers.Gemma4ForConditionalGeneration(config)
    model.model.language_model, model.lm_head = text.model, text.lm_head
    model.save_pretrained(folder)
    return folder


def unbatched(monkeypatch):
    """Makes every model run one sequence at a time."""
    monkeypatch.setattr(batching, "_compare", lambda *_: batching.Batching(obstacle="it must"))


def load(folder, backend=None, **options):
    checkpoint = Checkpoint.open(str(folder), **options)
    return load_model(checkpoint, backend or cpu_backend("reference"), checkpoint.max_positions)
