"""Checkpoints of real models' shapes, with random weights and a tokenizer of made-up words."""

import itertools
import json
import math
import random
import string

import numpy
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from tailrace.cli.bench.workloads import WORDS

_LLAMA = {"architectures": ["LlamaForCausalLM"], "model_type": "llama", "rms_norm_eps": 1e-5}
_8B = {"hidden_size": 4096, "num_attention_heads": 32, "num_key_value_heads": 8, "head_dim": 128}
CONFIGS = {
    "Qwen3-8B": _8B
    | {
        "architectures": ["Qwen3ForCausalLM"],
        "model_type": "qwen3",
        "rms_norm_eps": 1e-6,
        "num_hidden_layers": 36,
        "intermediate_size": 12288,
        "vocab_size": 151936,
        "max_position_embeddings": 40960,
        "rope_theta": 1e6,
        "tie_word_embeddings": False,
    },
    "Llama-3.1-8B": _LLAMA
    | _8B
    | {
        "num_hidden_layers": 32,
        "intermediate_size": 14336,
        "vocab_size": 128256,
        "max_position_embeddings": 131072,
        "rope_theta": 5e5,
        "rope_scaling": {
            "rope_type": "llama3",
            "factor": 8.0,
            "low_freq_factor": 1.0,
            "high_freq_factor": 4.0,
            "original_max_position_embeddings": 8192,
        },
        "tie_word_embeddings": False,
    },
    "SmolLM2-1.7B": _LLAMA
    | {
        "hidden_size": 2048,
        "num_attention_heads": 32,
        "num_key_value_heads": 32,
        "head_dim": 64,
        "num_hidden_layers": 24,
        "intermediate_size": 8192,
        "vocab_size": 49152,
        "max_position_embeddings": 8192,
        "rope_theta": 130000.0,
        "tie_word_embeddings": True,
    },
}
CONFIGS["SmolLM2-360M"] = CONFIGS["SmolLM2-1.7B"] | {
    "hidden_size": 960,
    "num_attention_heads": 15,
    "num_key_value_heads": 5,
    "num_hidden_layers": 32,
    "intermediate_size": 2560,
    "rope_theta": 100000.0,
}
_TOY = {
    "hidden_size": 256,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "num_hidden_layers": 2,
    "intermediate_size": 256,
    "vocab_size": 1024,
}
FIELDS = ("name", "age", "city", "retired")
_END = "<|end|>"
# The tokens that are not words come first. They spell JSON in about as many as a real model's do.
_SPELLING = [_END, *sorted(pre_tokenizers.ByteLevel.alphabet()), *FIELDS, "true", "false"]
_SPELLING += ['[{"', '":', '":"', '","', ',"', '},{"']
_POOL = 2**22 - 3  # A prime, so that no two rows of a matrix begin at the same place in it.
_GAIN = 1.28  # Of each matrix. It is also the spread of the logits.


def write(folder, shape, toy=False, layers=None):
    config = CONFIGS[shape] | {"dtype": "bfloat16", "bos_token_id": None, "eos_token_id": 0}
    config |= _TOY if toy else {"num_hidden_layers": layers or config["num_hidden_layers"]}
    (folder / "config.json").write_text(json.dumps(config))
    _write_tokenizer(folder, config["vocab_size"])
    _write_weights(folder / "model.safetensors", dict(_tensors(config)), config["hidden_size"])
    return folder


def _write_tokenizer(folder, size):
    """A word is one token, so an answer that is sent back is the tokens that were generated."""
    made_up = map("".join, itertools.product(string.ascii_lowercase, repeat=4))
    words = dict.fromkeys(f"Ġ{word}" for word in [*WORDS, *itertools.islice(made_up, size)])
    vocabulary = dict(zip([*_SPELLING, *words], range(size), strict=False))
    tokenizer = Tokenizer(models.BPE(vocabulary, [], ignore_merges=True))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens([_END])
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": _END}))


def _tensors(config):
    hidden, inner, head = config["hidden_size"], config["intermediate_size"], config["head_dim"]
    queries, keys = config["num_attention_heads"] * head, config["num_key_value_heads"] * head
    layer = {
        "input_layernorm": [hidden],
        "self_attn.q_proj": [queries, hidden],
        "self_attn.k_proj": [keys, hidden],
        "self_attn.v_proj": [keys, hidden],
        "self_attn.o_proj": [hidden, queries],
        "post_attention_layernorm": [hidden],
        "mlp.gate_proj": [inner, hidden],
        "mlp.up_proj": [inner, hidden],
        "mlp.down_proj": [hidden, inner],
    }
    if config["model_type"] == "qwen3":
        layer |= {"self_attn.q_norm": [head], "self_attn.k_norm": [head]}
    yield "model.embed_tokens.weight", [config["vocab_size"], hidden]
    for index, name in itertools.product(range(config["num_hidden_layers"]), layer):
        yield f"model.layers.{index}.{name}.weight", layer[name]
    yield "model.norm.weight", [hidden]
    if not config["tie_word_embeddings"]:
        yield "lm_head.weight", [config["vocab_size"], hidden]


def _write_weights(path, tensors, hidden):
    """Tensors are runs of one small pool of numbers, so this takes only as long as writing does."""
    header, end = {"__metadata__": {"format": "pt"}}, 0
    for name, size in tensors.items():
        start, end = end, end + 2 * math.prod(size)
        header[name] = {"dtype": "BF16", "shape": size, "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    normal = numpy.random.default_rng(0).standard_normal(_POOL, numpy.float32)
    matrices, norms = _bfloat16(normal * (_GAIN / hidden**0.5)), _bfloat16(1 + normal / 10)
    places = random.Random(0)
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for name, size in tensors.items():
            pool, left = norms if len(size) == 1 else matrices, math.prod(size)
            if "embed_tokens" in name or "lm_head" in name:  # Free text is then of words alone.
                left -= file.write(bytes(2 * len(_SPELLING) * hidden)) // 2
            start = places.randrange(_POOL)
            while left:
                left -= file.write(pool[start : start + left]) // 2
                start = 0


def _bfloat16(values):
    return (values.view(numpy.uint32) >> 16).astype(numpy.uint16)
