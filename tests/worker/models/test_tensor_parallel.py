"""A model split over real gloo ranks, against the same model on one."""

import functools

import pytest
import torch

from tailrace.kernels.interface.ranks import ALONE, Ranks
from tailrace.protocol.errors import SetupError
from tailrace.worker.models.checkpoint import Checkpoint
from tailrace.worker.models.config.parallel import check_size, inner_share
from tailrace.worker.models.families import FAMILIES
from tests.support.checkpoints import tiny_checkpoint
from tests.support.deepseek_v4 import RELEASES, plain_checkpoint, released
from tests.support.published import published_checkpoint
from tests.support.quantized import quantized_checkpoint
from tests.support.ranks import Group
from tests.worker.models import sharing
from tests.worker.models.running import cpu_backend

TOLERANCE = 1e-3
MODEL_TYPES = list(dict.fromkeys(family.model_type for family in FAMILIES))
TOWER = {
    "vision_config": {
        "hidden_size": 16,
        "intermediate_size": 16,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "image_size": 32,
        "patch_size": 16,
    },
    "pad_token_id": None,
}
# Whatever a family can have that a split must get right.
EXTRAS = {
    "llama": {"attention_bias": True, "mlp_bias": True, "vocab_size": 251},
    "qwen2": {"tie_word_embeddings": True},
    "qwen3": {"num_key_value_heads": 1},
    "qwen3_moe": {"num_experts": 7},
    "qwen3_next": {"attention_bias": True},
    "zaya": {"attention_bias": True},
    "granitemoehybrid": {"mamba_n_groups": 1, "mamba_proj_bias": True, "attention_bias": True},
    "nemotron_h": {"mlp_bias": True, "use_bias": True, "mamba_num_heads": 8},
    # Every rank has the whole of a lone head, and of the layers' own embeddings' projections.
    "gemma4": {"intermediate_size": 512, "attention_bias": True},
    "gemma4_text": {"intermediate_size": 512},
    # Every rank has the whole of the compressors and of the indexer.
    "deepseek_v4": {
        **dict.fromkeys(("intermediate_size", "moe_intermediate_size"), 128),
        "compress_rates": {"compressed_sparse_attention": 4, "heavily_compressed_attention": 8},
        "index_topk": 3,
    },
    # Every rank has the whole of the latents' projections.
    "deepseek_v3": {"intermediate_size": 512, "attention_bias": True},
    "kimi_k25": {"intermediate_size": 512},
    "glm4_moe_lite": {"intermediate_size": 512},
    # Every rank has the whole indexer.
    "deepseek_v32": {"intermediate_size": 4096},
    "glm_moe_dsa": {"intermediate_size": 1536},
    "idefics3": {"outer": TOWER},
    "smolvlm": {"outer": TOWER},
}
PACKED = [
    ("llama", "w4a16-asymmetric"),  # Its MLP is cut inside a group.
    ("qwen3_moe", "w4a16"),
    ("qwen3_moe", "gptq-ordered"),
    ("qwen3_5_text", "gptq-ordered"),
    ("gpt_oss", "gpt-oss"),
    ("deepseek_v3", "modelopt-nvfp4"),
    ("minimax_m2", "modelopt-nvfp4"),
    ("glm_moe_dsa", "modelopt-nvfp4"),
    ("gemma3_text", "w4a16"),
]
MODELS = [*((family, None) for family in MODEL_TYPES), *PACKED]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    @functools.cache
    def write(family, form, **changes):
        path = tmp_path_factory.mktemp(family)
        if form is not None:
            return quantized_checkpoint(write(family, None, **changes), path, form)
        return tiny_checkpoint(path, family, **EXTRAS.get(family, {}) | changes)

    return lambda family, form=None, **changes: write(family, form, **changes)


def group_fixture(size, device="cpu"):
    @pytest.fixture(scope="module")
    def fixture(tmp_path_factory):
        group = Group(tmp_path_factory.mktemp("ranks"), size, device)
        yield group
        group.close()

    return fixture


two, four, cards = group_fixture(2), group_fixture(4), group_fixture(2, "cuda")
needs_two_cards = pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")


@pytest.fixture(params=["reference", "native"])
def kernels(request):
    cpu_backend(request.param)  # Skips here, where the native ones are not built.
    return request.param


def assert_as_on_one_rank(group, function, *arguments, **options):
    actual = group.run(function, *arguments, **options)[0]
    expected = function(ALONE, *arguments, **options)
    torch.testing.assert_close(actual, expected, atol=TOLERANCE, rtol=0)


@pytest.mark.parametrize(("family", "form"), MODELS)
def test_two_ranks_match_one(two, folder, family, form, kernels):
    assert_as_on_one_rank(two, sharing.logprobs, folder(family, form), kernels)


@pytest.mark.parametrize(
    ("family", "layout"), [("deepseek_v3", "fp8-blocks"), ("kimi_k25", "int4-experts")]
)
def test_two_ranks_match_one_on_releases_with_latent_attention(
    two, folder, tmp_path, family, layout
):
    packed = published_checkpoint(folder(family), tmp_path / "packed", layout, tmp_path / "twin")
    assert_as_on_one_rank(two, sharing.logprobs, packed, "native")


@pytest.mark.parametrize("release", RELEASES)
def test_two_ranks_match_one_on_the_releases_of_deepseek_v4(two, tmp_path, release):
    folder = released(plain_checkpoint(tmp_path / "plain"), tmp_path / "packed", release)
    assert_as_on_one_rank(two, sharing.logprobs, folder, "native")


@pytest.mark.cuda
@needs_two_cards
@pytest.mark.parametrize(("family", "form"), MODELS)
def test_two_cards_match_one(cards, folder, family, form):
    assert_as_on_one_rank(cards, sharing.logprobs, folder(family, form), "reference", "float32")


@pytest.mark.cuda
@needs_two_cards
@pytest.mark.parametrize(("family", "form"), MODELS)
def test_two_cards_match_one_in_graphs(cards, folder, family, form):
    model = folder(family, form, head_dim=64)
    actual, _ = cards.run(sharing.logprobs, model, "flashinfer", "float16")
    errors = (actual - sharing.logprobs(ALONE, model, "reference")).abs().amax(dim=1)
    # Rounding may turn a close choice of experts, and with it a few rows.
    assert errors.quantile(0.8) < 0.15
    assert actual.isfinite().all()


@pytest.mark.parametrize(("family", "form"), MODELS)
def test_each_of_two_ranks_holds_about_half_of_the_weights(two, folder, family, form):
    whole, _ = sharing.sizes(ALONE, folder(family, form))
    shares = [held / whole for held, _ in two.run(sharing.sizes, folder(family, form))]
    assert shares == pytest.approx([0.5, 0.5], abs=0.05)


def test_each_of_two_ranks_keeps_half_of_the_state(two, folder):
    _, whole = sharing.sizes(ALONE, folder("qwen3_next"))
    for _, own in two.run(sharing.sizes, folder("qwen3_next")):
        assert (2 * own.page, 2 * own.slot) == (whole.page, whole.slot)


@pytest.mark.parametrize("family", ["llama", "gpt_oss", "zaya", "minimax_m2", "nemotron_h"])
def test_four_ranks_repeat_two_kv_heads(four, folder, family, kernels):
    assert_as_on_one_rank(four, sharing.logprobs, folder(family), kernels)


def test_a_lone_zaya_head_keeps_both_halves_of_its_values(two, folder, kernels):
    assert_as_on_one_rank(two, sharing.logprobs, folder("zaya", num_key_value_heads=1), kernels)


def test_steps_that_want_no_logits_keep_the_ranks_in_step(two, folder, kernels):
    assert_as_on_one_rank(two, sharing.logprobs, folder("qwen3_moe"), kernels, every=20)


@pytest.mark.parametrize("family", ["qwen3_5", "qwen3_vl", "gemma3", "gemma4"])
def test_an_image_counts_once(two, folder, family, kernels):
    assert_as_on_one_rank(two, sharing.with_image, folder(family), kernels)


def test_every_rank_refuses_a_token_that_none_has(two, folder):
    cpu_backend("native")
    assert all("token 251" in text for text in two.run(sharing.complaint, folder("llama"), 251))


def test_ranks_on_a_cpu_need_room_for_all_their_shares(two, folder):
    whole, _ = sharing.sizes(ALONE, folder("llama"))
    assert all("weights need" in x for x in two.run(sharing.refusal, folder("llama"), whole * 0.7))
    assert two.run(sharing.refusal, folder("llama"), whole * 1.1) == [None, None]


@pytest.mark.parametrize("tokens", [0, 3, 5000])
def test_all_ranks_get_the_same_bits_from_a_sum(four, tokens):
    parts, sums = zip(*four.run(sharing.sum_noise, tokens), strict=True)
    torch.testing.assert_close(sums[0], sum(parts))
    assert all(torch.equal(each, sums[0]) for each in sums)


def test_ranks_agree_only_if_all_say_yes(two):
    assert two.run(Ranks.agree, True) == [True, True]
    assert two.run(sharing.first_says_no) == [False, False]


@pytest.mark.parametrize("slots", [1, 7])
def test_each_rank_caches_its_own_experts(two, folder, kernels, slots):
    size = slots * 3 * 64 * 32 * 4  # Seven slots are more than rank 0 has experts.
    assert_as_on_one_rank(two, sharing.logprobs, folder("qwen3_moe"), kernels, expert_cache=size)


@pytest.mark.parametrize("quantize", ["int8", "int4"])
@pytest.mark.parametrize("family", ["llama", "qwen3_next"])
def test_quantize_rounds_to_the_same_weights_on_two_ranks(two, folder, family, quantize):
    assert_as_on_one_rank(two, sharing.logprobs, folder(family), "reference", quantize=quantize)


@pytest.mark.parametrize(
    ("family", "changes", "size", "message"),
    [
        ("llama", {}, 3, "size 3 does not .* num_attention_heads is 4; use 1, 2 or 4$"),
        ("llama", {}, 8, "use 1, 2 or 4$"),
        (
            "llama",
            {"num_attention_heads": 12, "num_key_value_heads": 3, "head_dim": 16},
            2,
            "num_key_value_heads is 3.*use 1, 3, 6 or 12$",
        ),
        ("llama", {"num_attention_heads": 1, "num_key_value_heads": 1}, 2, "use 1$"),
        ("qwen3_moe", {"num_local_experts": 3}, 4, "only 3 experts; use 1 or 2$"),
        ("gpt_oss", {"num_local_experts": 3}, 4, "only 3 experts; use 1 or 2$"),
        ("qwen3_next", {"num_experts": 1}, 2, "only 1 experts; use 1$"),
        ("zaya", {"num_experts": 1}, 2, "only 1 experts; use 1$"),
        ("qwen3_next", {}, 4, "linear_num_key_heads is 2; use 1 or 2$"),
    ],
)
def test_a_size_that_does_not_divide_is_refused_with_those_that_do(
    folder, family, changes, size, message
):
    config = Checkpoint.open(str(folder(family)), overrides=changes).config
    with pytest.raises(SetupError, match=message):
        check_size(config, size)


@pytest.mark.parametrize(
    ("inner", "size", "widths"),
    [(29568, 2, [14720, 14848]), (512, 8, [64] * 8), (96, 2, [48, 48]), (7, 3, [2, 2, 3])],
)
def test_an_mlp_is_cut_between_groups_where_that_is_fair(inner, size, widths):
    shares = [inner_share(Ranks(rank, size), inner) for rank in range(size)]
    assert [len(share) for share in shares] == widths
    assert [column for share in shares for column in share] == list(range(inner))
