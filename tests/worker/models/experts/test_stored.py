import json

import pytest
import torch

from tailrace.kernels.interface.experts import NO_EXPERT
from tailrace.protocol.errors import SetupError
from tailrace.worker.models.checkpoint import Checkpoint
from tailrace.worker.models.loader import load_model
from tests.support.checkpoints import tiny_checkpoint
from tests.worker.models.running import (
    cpu_backend,
    edit_weights,
    expected_logits,
    our_logits,
    random_tokens,
)

SEQUENCES = random_tokens(75, 3, 40)
VARIANTS = {
    "qwen3_moe": ("qwen3_moe", {}),
    "dense_layers": (
        "qwen3_moe",
        {"num_hidden_layers": 4, "decoder_sparse_step": 2, "mlp_only_layers": [3]},
    ),
    "plain_weights_and_window": (
        "qwen3_moe",
        {"norm_topk_prob": False, "use_sliding_window": True, "sliding_window": 20},
    ),
    "gpt_oss": ("gpt_oss", {"swiglu_limit": 1.5}),
    "zaya": ("zaya", {"num_hidden_layers": 3, "layer_types": ["hybrid_sliding", *["hybrid"] * 2]}),
    "zaya_biases": ("zaya", {"attention_bias": True, "cca_time0": 3, "num_key_value_heads": 1}),
}
both_kernels = pytest.mark.parametrize("kernels", ["reference", "native"])


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, atol=5e-4, rtol=0)


def edit_config(folder, drop=(), **changes):
    path = folder / "config.json"
    kept = {key: value for key, value in json.loads(path.read_text()).items() if key not in drop}
    path.write_text(json.dumps(kept | changes))


@pytest.fixture(scope="module", params=VARIANTS)
def variant(request, tmp_path_factory):
    family, config = VARIANTS[request.param]
    folder = tiny_checkpoint(tmp_path_factory.mktemp(request.param), family, **config)
    return folder, expected_logits(folder, SEQUENCES)


@both_kernels
def test_logits_equal_transformers_in_a_mixed_batch(variant, kernels):
    folder, expected = variant
    assert_same(our_logits(folder, cpu_backend(kernels), SEQUENCES), expected)


@both_kernels
def test_bfloat16_stays_close(variant, kernels):
    folder, expected = variant
    actual = our_logits(folder, cpu_backend(kernels, torch.bfloat16), SEQUENCES, chunks=(40,))
    # The median, because rounding sends a few tokens to other experts.
    assert (torch.cat(actual) - torch.cat(expected)).abs().median() < 0.25


@both_kernels
def test_zaya_tokens_may_skip_the_experts(tmp_path, kernels):
    with edit_weights(tiny_checkpoint(tmp_path, "zaya")) as tensors:
        tensors["model.layers.0.mlp.gate.balancing_biases"][:-1] -= 1.25
    assert_same(
        our_logits(tmp_path, cpu_backend(kernels), SEQUENCES), expected_logits(tmp_path, SEQUENCES)
    )
    backend, picks = cpu_backend("reference"), []
    mix = backend.mix_experts
    backend.mix_experts = lambda x, routing: picks.append(routing.experts) or mix(x, routing)
    our_logits(tmp_path, backend, SEQUENCES, chunks=(100,))
    assert 0.1 < (picks[0] == NO_EXPERT).float().mean() < 0.95


def test_stacked_experts_and_the_published_field_names_mean_the_same(tmp_path):
    expected = expected_logits(tiny_checkpoint(tmp_path, "qwen3_moe"), SEQUENCES)
    with edit_weights(tmp_path) as tensors:
        for name in (f"model.layers.{layer}.mlp.experts" for layer in range(2)):
            gate, up, down = (
                torch.stack([tensors.pop(f"{name}.{i}.{part}_proj.weight") for i in range(8)])
                for part in ("gate", "up", "down")
            )
            tensors[f"{name}.gate_up_proj"] = torch.cat([gate, up], dim=1)
            tensors[f"{name}.down_proj"] = down
    edit_config(tmp_path, drop=["num_local_experts"], num_experts=8, max_window_layers=2)
    assert_same(our_logits(tmp_path, cpu_backend("reference"), SEQUENCES), expected)


def test_zaya_takes_the_stray_rope_fields_of_its_published_config(tmp_path):
    expected = expected_logits(tiny_checkpoint(tmp_path, "zaya"), SEQUENCES)
    rope = json.loads((tmp_path / "config.json").read_text())["rope_parameters"]
    rope["rope_type"] = "default"
    edit_config(tmp_path, ["intermediate_size"], partial_rotary_factor=0.5, rope_parameters=rope)
    assert_same(our_logits(tmp_path, cpu_backend("reference"), SEQUENCES), expected)


@pytest.mark.parametrize(
    ("family", "changes", "message"),
    [
        ("qwen3_moe", {"num_experts_per_tok": 9}, r"num_experts_per_tok \(9\) exceeds"),
        ("qwen3_moe", {"moe_intermediate_size": 16}, r"experts.0.gate_proj.weight has shape"),
        ("gpt_oss", {"num_local_experts": 4}, r"experts.gate_up_proj has shape \[8, 64, 192\]"),
        ("zaya", {"drop": ["moe_intermediate_size"], "moe_router_topk": 1}, "first layout"),
        ("zaya", {"rope_parameters": {"hybrid": 5}}, "rope_parameters.hybrid must be an object"),
    ],
)
def test_config_that_does_not_fit_is_explained(tmp_path, family, changes, message):
    edit_config(tiny_checkpoint(tmp_path, family), **changes)
    with pytest.raises(SetupError, match=message):
        load_model(Checkpoint.open(str(tmp_path)), cpu_backend("reference"), 16)
