import json

import pytest
import torch
from safetensors.torch import load_file, save_file

from tailrace.protocol.errors import SetupError
from tailrace.worker.models.adapters import find_adapter, read_adapter
from tailrace.worker.models.checkpoint import Checkpoint
from tests.support.adapters import ATTENTION, KINDS, peft_logits, save_adapter
from tests.support.checkpoints import tiny_checkpoint
from tests.support.gguf_files import convert
from tests.support.hub import NAME, serving_hub
from tests.support.quantized import quantized_checkpoint
from tests.worker.models.running import adapted_logits, cpu_backend, random_tokens

DELTA_NET = ["in_proj_qkv", "in_proj_z", "in_proj_a", "in_proj_b", "out_proj"]


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return tiny_checkpoint(tmp_path_factory.mktemp("base"), tie_word_embeddings=True)


@pytest.fixture(scope="module")
def adapters(base, tmp_path_factory):
    return {
        kind: save_adapter(base, tmp_path_factory.mktemp(kind), seed, **config)
        for seed, (kind, config) in enumerate(KINDS.items())
    }


def assert_equals_peft(served, oracle, adapters, backend="native"):
    sequences = random_tokens(*[23] * len(adapters))
    actual = adapted_logits(served, cpu_backend(backend), adapters, sequences, every=2)
    for ours, adapter, tokens in zip(actual, adapters, sequences, strict=True):
        expected = peft_logits(oracle, adapter, tokens)[::2]
        torch.testing.assert_close(ours, expected, atol=1e-3, rtol=0)
    assert (actual[0] - peft_logits(oracle, None, sequences[0])[::2]).abs().max() > 0.05


@pytest.mark.parametrize("kind", KINDS)
def test_adapter_alone_equals_peft(base, adapters, kind):
    assert_equals_peft(base, base, [adapters[kind]])


@pytest.mark.parametrize("backend", ["native", "reference"])
def test_adapters_and_the_base_share_a_step(base, adapters, backend):
    assert_equals_peft(base, base, [*adapters.values(), None], backend)


def test_a_row_does_not_depend_on_its_slot_or_its_neighbours(base, adapters):
    backend, (tokens,) = cpu_backend("native", torch.bfloat16), random_tokens(30)
    (alone,) = adapted_logits(base, backend, [adapters["wide"]], [tokens])
    mixed = [adapters["plain"], None, adapters["wide"]]
    assert torch.equal(adapted_logits(base, backend, mixed, [tokens] * 3)[2], alone)


@pytest.mark.parametrize(
    ("family", "modules"),
    [
        ("qwen3_5", ATTENTION + DELTA_NET),  # Nested in a vision model, with gates among queries.
        ("gemma4_text", [*ATTENTION, "gate_proj", "per_layer_projection"]),  # Reordered rows.
        ("minimax_m2", ATTENTION),  # Corrected before the norms over all heads.
        ("deepseek_v3", ["q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", "o_proj"]),
        ("deepseek_v4", ["q_a_proj", "q_b_proj", "kv_proj", "o_b_proj", "up_proj"]),
        ("qwen3_vl", [*ATTENTION, "down_proj"]),
        ("nemotron_h", [*ATTENTION, "in_proj", "fc1_latent_proj", "fc2_latent_proj"]),
        ("granitemoehybrid", [*ATTENTION, "in_proj"]),
        ("zaya", [*ATTENTION, "v_proj_current", "v_proj_delayed", "fc1"]),
        ("nemotron-nas", [*ATTENTION, "down_proj"]),
        ("qwen3_5_moe", [*ATTENTION, "shared_expert_gate"]),  # A layer with one output.
    ],
)
def test_family_takes_adapters(tmp_path, family, modules):
    base = tiny_checkpoint(tmp_path / "base", family)
    adapter = save_adapter(base, tmp_path / "adapter", target_modules=modules)
    assert_equals_peft(base, base, [adapter, None])


def test_adapter_applies_over_gguf(tmp_path, base, adapters):
    model, mixed = convert(base), [adapters["head"], adapters["wide"]]
    assert_equals_peft(model.write(tmp_path / "plain.gguf"), base, mixed)
    rounded = model.rounded("Q4_0")
    files = (
        rounded.write(tmp_path / "packed.gguf"),
        rounded.unpacked().write(tmp_path / "twin.gguf"),
    )
    packed, twin = (
        adapted_logits(file, cpu_backend("native"), mixed, random_tokens(9, 9)) for file in files
    )
    torch.testing.assert_close(packed, twin, atol=1e-3, rtol=0)


def test_adapter_applies_over_packed_weights(tmp_path, base, adapters):
    plain = tmp_path / "plain"
    packed = quantized_checkpoint(base, tmp_path / "packed", "gptq-ordered", twin=plain)
    assert_equals_peft(packed, plain, [adapters["stabilized"], None])


def read(folder, base):
    return read_adapter(folder, Checkpoint.open(str(base)).weights)


def test_fingerprint_follows_what_is_computed_and_not_the_files(tmp_path, base, adapters):
    options = {"safe_serialization": False, "save_embedding_layers": True}
    pickled = save_adapter(base, tmp_path / "pickled", options=options, lora_dropout=0.1)
    config = pickled / "adapter_config.json"
    config.write_bytes(b"\xef\xbb\xbf" + config.read_bytes().replace(b"\n", b"\r\n"))
    scaled = save_adapter(base, tmp_path / "scaled", lora_alpha=9)
    same, other, plain = (read(x, base).fingerprint for x in (pickled, scaled, adapters["plain"]))
    assert same == plain != other


def test_adapter_is_fetched_from_the_hub(tmp_path, base, adapters, monkeypatch):
    files = {path.name: path.read_bytes() for path in adapters["plain"].iterdir()}
    with serving_hub(files | {"optimizer.pt": b"large"}, tmp_path, monkeypatch) as hub:
        folder = find_adapter(NAME)
    assert hub.fetched == {"adapter_config.json", "adapter_model.safetensors"}
    assert read(folder, base).fingerprint == read(adapters["plain"], base).fingerprint


@pytest.mark.parametrize(
    ("config", "named"),
    [
        ({"use_dora": True}, "use_dora"),
        ({"lora_bias": True}, "lora_bias"),
        ({"lora_alpha": 1e60}, "lora_alpha"),
        ({"init_lora_weights": "pissa"}, "init_lora_weights=pissa"),
        ({"trainable_token_indices": [3]}, "trainable_token_indices"),
        ({"modules_to_save": ["embed_tokens"]}, "model.embed_tokens.weight"),
        ({"modules_to_save": ["input_layernorm"]}, "input_layernorm.weight"),
        ({"target_modules": ["embed_tokens"]}, "lora_embedding_A"),
    ],
)
def test_what_cannot_be_applied_is_refused_by_name(tmp_path, base, config, named):
    with pytest.raises(SetupError, match=named):
        read(save_adapter(base, tmp_path, **config), base)


@pytest.mark.parametrize(
    "fields", [{"peft_type": "IA3"}, {"alora_invocation_tokens": [1]}, {"use_novelty": True}]
)
def test_other_methods_are_refused_by_name(tmp_path, base, fields):
    (tmp_path / "adapter_config.json").write_text(json.dumps(fields))
    with pytest.raises(SetupError, match=next(iter(fields))):
        read(tmp_path, base)


@pytest.mark.parametrize(
    ("change", "named"),
    [
        (lambda name, x: (name.replace("layers.1", "layers.7"), x), r"adapts model\.layers\.7"),
        (lambda name, x: (name, x[:, :8].clone()), r"is \[\d+, 8\], and the model's"),
        (lambda name, x: (name, x * torch.nan), "finite"),
        (lambda name, x: ("lm_head.weight", x.sum()), "holds lm_head"),
        (lambda name, x: (name.replace("q_proj.lora_B", "z.lora_B"), x), "matching lora_A"),
    ],
)
def test_tensors_that_do_not_fit_are_refused_by_name(tmp_path, base, change, named):
    path = save_adapter(base, tmp_path) / "adapter_model.safetensors"
    save_file(dict(change(*item) for item in load_file(path).items()), path)
    with pytest.raises(SetupError, match=named):
        adapted_logits(base, cpu_backend("reference"), [tmp_path], [[1]])
