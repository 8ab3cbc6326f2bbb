"""A field of config.json that changes the result is followed, or refused by name."""

import json
import math
import re
import sys

import pytest
import torch
from transformers import AutoConfig, PreTrainedConfig

from tailrace.protocol.errors import SetupError
from tailrace.worker.models.checkpoint import Checkpoint
from tailrace.worker.models.config.rope import Rope
from tailrace.worker.models.families import FAMILIES
from tests.support.checkpoints import auto_model, tiny_checkpoint
from tests.worker.models.running import (
    cpu_backend,
    edit_config,
    expected_logits,
    our_logits,
    random_tokens,
)

SEQUENCES = random_tokens(40)
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512}
TEXT_FAMILIES = {
    x.model_type: x.config
    for x in FAMILIES
    if not x.architecture.endswith("ForConditionalGeneration")
}
ARITHMETIC = re.compile(r"models/\w+/modeling_|(masking|rope)_utils")  # Of transformers' files.
FOR_TRAINING = {
    "attention_dropout",
    "initializer_range",
    "output_router_logits",
    "pad_token_id",
    "router_aux_loss_coef",
    "router_jitter_noise",
    "rescale_prenorm_residual",
    *("time_step_floor", "time_step_max", "time_step_min"),  # Of the first weights.
}
FOR_SPEED = {"use_cache", "kv_sharing_modes", "chunk_size", "mamba_chunk_size", "use_mamba_kernels"}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folders = {}

    def save(family):
        if family not in folders:
            folders[family] = tiny_checkpoint(tmp_path_factory.mktemp(family), family)
        return folders[family]

    return save


def assert_gives(folder, expected, **overrides):
    actual = our_logits(folder, cpu_backend("reference"), SEQUENCES, (40,), overrides)
    torch.testing.assert_close(actual, expected, atol=5e-4, rtol=0)


@pytest.mark.parametrize("family", TEXT_FAMILIES)
def test_every_field_that_transformers_reads_is_known(saved, family, monkeypatch):
    config, asked = AutoConfig.from_pretrained(saved(family)), set()
    look_up = PreTrainedConfig.__getattribute__

    def noting(self, name):
        if ARITHMETIC.search(sys._getframe(1).f_code.co_filename):
            asked.add(name)
        return look_up(self, name)

    with monkeypatch.context() as patch, torch.no_grad():
        patch.setattr(PreTrainedConfig, "__getattribute__", noting)
        auto_model(config).from_config(config)(torch.tensor(SEQUENCES))
    ours = TEXT_FAMILIES[family]
    fields = {x for x in asked if not x.startswith("_") and not hasattr(PreTrainedConfig, x)}
    assert "hidden_size" in fields
    known = {*ours.__struct_fields__, *ours.fixed_fields, *ours.aliases, *Rope.__struct_fields__}
    assert sorted(fields - known - FOR_TRAINING - FOR_SPEED) == []


@pytest.mark.parametrize("family", [x for x in TEXT_FAMILIES if x != "nemotron-nas"])
def test_field_that_is_left_out_has_transformers_default(family):
    theirs = AutoConfig.for_model(family).to_dict()
    if family == "glm4_moe":  # Its default sizes leave half a pair to rotate.
        theirs["num_attention_heads"] = 32
    kind = TEXT_FAMILIES[family]
    sizes = ("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers")
    bare = kind.parse({x: theirs[x] for x in (*sizes, "num_attention_heads") if x in theirs})
    full = kind.parse(theirs)
    assert (bare.state, bare.rope, bare.routed_experts) == (
        full.state,
        full.rope,
        full.routed_experts,
    )
    derived = {
        "head_dim",
        "num_key_value_heads",
        "layer_types",
        "indexer_types",
        "sliding_window",
        "rope_parameters",
        "qk_rope_head_dim",
        "compress_rates",
        "mlp_layer_types",
        "mamba_d_head",
        "time_step_limit",  # None, or from zero to infinity.
    }
    for name in {*kind.__struct_fields__} - derived - {"eos_token_id", "num_local_experts"}:
        assert (getattr(bare, name) or None) == (getattr(full, name) or None), name


@pytest.mark.parametrize("activation", ["silu", "gelu"], ids=["native", "transformers"])
def test_attn_factor_multiplies_yarns_amplitude(tmp_path, activation):
    amplitude = 0.7 * (1 + 0.1 * math.log(4))
    rope = YARN | {"attention_factor": amplitude}
    tiny_checkpoint(tmp_path, hidden_act=activation, rope_parameters=rope)
    expected = expected_logits(tmp_path, SEQUENCES)
    with edit_config(tmp_path) as config:
        del config["rope_parameters"]
        config["rope_scaling"] = YARN | {"attn_factor": 0.7}
    assert_gives(tmp_path, expected)


@pytest.mark.parametrize(
    ("family", "config", "written"),
    [
        ("llama", {"rope_parameters": YARN}, {"original_max_position_embeddings": 32}),
        ("mistral", {}, {"architectures": ["LlamaForCausalLM"]}),
        ("llama", {}, {"model_type": "granite", "residual_multiplier": 0.5}),
        ("llama", {}, {"sliding_window": 2048, "rope_interleaved": False, "logit_scale": 1.0}),
        ("qwen2", {"rope_parameters": {"rope_type": "default", "mrope_section": [2, 3, 3]}}, {}),
        ("qwen3_5", {"rope_parameters": YARN}, {"rope_scaling": None}),
        (
            "zaya",
            {},
            {
                "rope_parameters": {
                    "hybrid": {"rope_type": "default", "rope_theta": 50.0},
                    "hybrid_sliding": {"type": "linear", "factor": 2.0, "rope_theta": 9.0},
                },
            },
        ),
    ],
)
def test_field_means_what_it_does_to_transformers(tmp_path, family, config, written):
    tiny_checkpoint(tmp_path, family, **json.loads(json.dumps(config)))
    with edit_config(tmp_path) as fields:
        fields |= written
    assert_gives(tmp_path, expected_logits(tmp_path, SEQUENCES))


def test_gpt_oss_takes_its_makers_name_for_the_experts_of_a_token(tmp_path):
    expected = expected_logits(tiny_checkpoint(tmp_path, "gpt_oss"), SEQUENCES)
    with edit_config(tmp_path) as fields:
        fields["experts_per_token"] = fields.pop("num_experts_per_tok")
    assert_gives(tmp_path, expected)


def test_override_of_a_nested_rope_may_use_the_older_spelling(saved):
    overrides = {"text_config": {"rope_theta": 77}}
    assert Checkpoint.open(str(saved("qwen3_5")), overrides=overrides).config.rope.rope_theta == 77


@pytest.mark.parametrize(
    ("overrides", "length"),
    [
        ({"sliding_window": 40}, 40),
        ({"sliding_window": 40, "use_sliding_window": False}, 2048),
        ({"sliding_window": 4096}, 2048),
        ({"sliding_window": -1}, 2048),
    ],
)
def test_context_of_a_llama_ends_with_its_window(saved, overrides, length):
    assert Checkpoint.open(str(saved("llama")), overrides=overrides).max_positions == length


def test_context_ends_where_dual_chunk_attention_would_begin(saved):
    chunks = {"chunk_size": 512, "local_size": 32, "original_max_position_embeddings": 512}
    overrides = {"dual_chunk_attention_config": chunks}
    assert Checkpoint.open(str(saved("qwen2")), overrides=overrides).max_positions == 512


@pytest.mark.parametrize(
    ("family", "overrides", "cause"),
    [
        ("llama", {"is_causal": False}, "sets is_causal to false"),
        ("llama", {"final_logit_softcapping": 30, "hidden_act": "gelu"}, "final_logit_softcapping"),
        ("llama", {"transformers_weights": "tuned.safetensors"}, "transformers_weights"),
        ("llama", {"rope_scaling": YARN | {"extrapolation_factor": 0.5}}, "extrapolation_factor"),
        ("mistral", {"rope_scaling": YARN | {"llama_4_scaling_beta": 0.1}}, "llama_4_scaling_beta"),
        ("qwen2", {"rope_parameters": {"full_attention": YARN}}, "RoPE's full_attention"),
        ("qwen3_5_text", {"rope_parameters": {"mrope_interleaved": False}}, "mrope_interleaved"),
        ("qwen3_5", {"text_config": {"output_gate_type": "sigmoid"}}, "output_gate_type"),
        ("qwen3_5", {"rms_norm_eps": 0.1}, "keeps rms_norm_eps in its text_config"),
        ("zaya", {"rope_scaling": YARN}, "under rope_parameters.hybrid"),
    ],
)
def test_field_that_nothing_would_follow_is_refused(saved, family, overrides, cause):
    with pytest.raises(SetupError, match=cause):
        Checkpoint.open(str(saved(family)), overrides=overrides)


def test_factor_needs_a_type(tmp_path):
    with edit_config(tiny_checkpoint(tmp_path)) as fields:
        fields["rope_parameters"] = {"factor": 4.0}
    with pytest.raises(SetupError, match="a factor but no rope_type"):
        Checkpoint.open(str(tmp_path))
