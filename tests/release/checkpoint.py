"""The tiny model that the release ran.

A job continues only on a model with the same fingerprint, which covers the bytes of these files.
So they are written here, and not by transformers, whose output changes with its version.
"""

import json
import random

import numpy as np
from safetensors.numpy import save_file
from tokenizers.pre_tokenizers import ByteLevel

WIDTH = 64
PIECES = sorted(ByteLevel.alphabet())
MARKERS = ["<|im_start|>", "<|im_end|>"]
VOCABULARY = len(PIECES) + len(MARKERS)
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
CONFIG = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "dtype": "float32",
    "vocab_size": VOCABULARY,
    "hidden_size": WIDTH,
    "intermediate_size": WIDTH,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    "rms_norm_eps": 1e-5,
    "rope_theta": 10_000.0,
    "tie_word_embeddings": False,
    "eos_token_id": VOCABULARY - 1,
}


def write_checkpoint(folder):
    folder.mkdir()
    documents = {
        "config": CONFIG,
        "generation_config": {"do_sample": True, "top_k": 8},
        "tokenizer": _tokenizer(),
        "tokenizer_config": {"eos_token": MARKERS[-1], "chat_template": TEMPLATE},
    }
    for name, document in documents.items():
        (folder / f"{name}.json").write_text(json.dumps(document))
    save_file(_weights(), folder / "model.safetensors")
    return folder


def _tokenizer():
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False}
    plain = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    return {
        "added_tokens": [
            {"id": id, "content": marker, "special": True} | plain
            for id, marker in enumerate(MARKERS, len(PIECES))
        ],
        "pre_tokenizer": byte_level,
        "decoder": byte_level,
        "model": {"type": "BPE", "vocab": {x: id for id, x in enumerate(PIECES)}, "merges": []},
    }


def _weights():
    draw = random.Random(0).random  # The one method whose sequence Python promises to keep.

    def matrix(rows):
        return np.float32([[(draw() - 0.5) / 2 for _ in range(WIDTH)] for _ in range(rows)])

    layer = "model.layers.0"
    matrices = [f"self_attn.{x}" for x in "qkvo"] + [f"mlp.{x}" for x in ("gate", "up", "down")]
    norms = ["model.norm", f"{layer}.input_layernorm", f"{layer}.post_attention_layernorm"]
    weights = {f"{layer}.{name}_proj": matrix(WIDTH) for name in matrices}
    weights |= {name: np.ones(WIDTH, np.float32) for name in norms}
    weights |= {"model.embed_tokens": matrix(VOCABULARY), "lm_head": matrix(VOCABULARY)}
    # It writes only letters, which keeps the recorded answers legible.
    weights["lm_head"][[not "a" <= piece <= "z" for piece in PIECES + MARKERS]] = 0
    return {f"{name}.weight": weight for name, weight in weights.items()}
