"""In float32, a batched model has transformers' log-probabilities, however it is scheduled."""

import functools
import random
import weakref

import pytest
import torch

from tailrace.protocol.errors import SetupError
from tailrace.protocol.events import Tokens
from tailrace.protocol.jobs import RawTokens
from tailrace.worker.engine.speculation.proposer import NgramProposer
from tailrace.worker.models.checkpoint import Checkpoint
from tailrace.worker.models.loader import load_model, obstacle_to_batching
from tailrace.worker.models.transformers.graph import Graph
from tailrace.worker.models.transformers.weights import StoredLayers
from tests.support.oracle import Oracle
from tests.support.quantized import quantized_checkpoint
from tests.support.tokenizers import sentencepiece
from tests.worker import support as worker
from tests.worker.engine.support import Bench, finish, sequence
from tests.worker.models.running import (
    cpu_backend,
    edit_weights,
    expected_logits,
    our_logits,
    random_tokens,
)
from tests.worker.models.transformers.support import BATCHED, load, tiny, unbatched

ANSWER = 8
LONG, MEDIUM, SHORT = (random.Random(k).choices(range(256), k=k) for k in (75, 37, 3))
SEQUENCES = random_tokens(38, 21)


@pytest.fixture(scope="module")
def folder_of(tmp_path_factory):
    words = sentencepiece(tmp_path_factory.mktemp("words"))
    return functools.cache(lambda x: tiny(tmp_path_factory.mktemp(x), x, tokenizer=words))


@pytest.fixture(scope="module", params=BATCHED)
def bench(request, folder_of):
    bench = Bench(folder := folder_of(request.param), "native")
    assert (bench.model.implementation, bench.model.batched) == ("transformers", True)
    bench.folder, bench.expected = folder, functools.cache(Oracle(folder).logprobs)
    return bench


def request(prompt, count=ANSWER, **fields):
    return sequence(prompt, count, logprobs=5, sampling={"temperature": 1.0, "seed": 3}, **fields)


def check(bench, *sequences):
    """Each token is held to a pass over those before it alone, on which LongRoPE depends."""
    for done in sequences:
        scores = done.controller.scores
        assert len(scores) == done.controller.count, done.controller.error
        switch = bench.model.footprint.rope_switch or 0
        for end, score in enumerate(scores, len(done.tokens) - len(scores)):
            is_short = end <= switch and not done.scores_prompt
            row = bench.expected(tuple(done.tokens[:switch] if is_short else done.tokens))[end - 1]
            found = {one.token: one.logprob for one in (score.chosen, *score.top)}
            assert list(found.values()) == pytest.approx(row[list(found)].tolist(), abs=1e-3)


def assert_close(ours, theirs):
    ours, theirs = (torch.cat(x).log_softmax(-1) for x in (ours, theirs))
    torch.testing.assert_close(ours, theirs, atol=1e-3, rtol=0)


def test_alone(bench):
    finish(bench.engine(), alone := request(LONG))
    check(bench, alone)


@pytest.mark.parametrize("step_tokens", [256, 13], ids=["whole", "chunked"])
def test_in_a_mixed_batch(bench, step_tokens):
    engine = bench.engine(tokens=step_tokens)
    engine.add(early := request(SHORT))
    engine.step()
    late = [request(LONG), request(MEDIUM), request(MEDIUM, len(MEDIUM) - 1, scores_prompt=True)]
    finish(engine, *late)
    check(bench, early, *late)


def test_on_a_shared_prefix(bench):
    engine = bench.engine()
    together = [request(LONG), request(LONG[:55] + MEDIUM)]
    finish(engine, *together)
    finish(engine, *(later := [request(LONG[:50] + SHORT), request(LONG[:20])]))
    check(bench, *together, *later)
    # A short sequence's keys are not those of a long one under LongRoPE.
    last = 0 if bench.model.footprint.rope_switch else 16
    assert [done.cached for done in together + later] == [0, 48, 48, last]


def test_with_drafts(bench):
    class Repeater(NgramProposer):
        def odds(self, sequence):
            return [1.0] * 3

        def propose(self, wanted):
            return {s: plain.tokens[len(s.tokens) :][:count] for s, count in wanted.items()}

    finish(bench.engine(), plain := request(MEDIUM, 20))
    engine = bench.engine(proposer=Repeater())
    finish(engine, drafted := request(MEDIUM, 20))
    assert drafted.tokens == plain.tokens
    check(bench, drafted)
    assert engine.counters()["accepted_tokens"]


def test_rope_switches_while_the_host_runs_ahead(folder_of):
    bench = Bench(folder := folder_of("phi3"), "reference")
    bench.backend.runs_ahead, bench.expected = True, Oracle(folder).logprobs
    finish(bench.engine(), *(both := [request(MEDIUM), request(MEDIUM[:35], 12)]))
    check(bench, *both)


def take_over(first, heir, folder):
    options = {"max_tokens": ANSWER, "ignore_eos": True, "logprobs": 0, "temperature": 1.0}
    whole = first.run(RawTokens(tuple(LONG)), **options)
    (resumed,) = heir.finish(heir.resume(whole.records[:5]))
    assert resumed.tokens() == whole.tokens()
    found = [score.token.logprob for event in resumed.of(Tokens) for score in event.scores]
    rows = Oracle(folder).logprobs(LONG + whole.tokens())[len(LONG) - 1 :]
    assert found == pytest.approx(rows[range(ANSWER), whole.tokens()].tolist(), abs=1e-3)


def test_another_worker_takes_over_from_the_log(bench):
    take_over(worker.Bench(bench.folder), worker.Bench(bench.folder), bench.folder)


def test_on_the_reference_kernels(bench):
    ours = our_logits(bench.folder, cpu_backend("reference"), SEQUENCES)
    assert_close(ours, expected_logits(bench.folder, SEQUENCES))


def test_job_begun_one_sequence_at_a_time_goes_on_batched(folder_of, monkeypatch):
    with monkeypatch.context() as patch:
        unbatched(patch)
        serial = worker.Bench(folder := folder_of("mixtral"))
    heir = worker.Bench(folder)
    assert (serial.engine.model.batched, heir.engine.model.batched) == (False, True)
    take_over(serial, heir, folder)


@pytest.mark.parametrize(
    ("family", "form"),
    [
        *(("mixtral", x) for x in ("block-fp8", "w4a16", "awq", "gptq-ordered", "nvfp4")),
        *((x, "w4a16") for x in ("phi3", "olmo3", "nemotron_h", "gemma2")),
        ("deepseek_v3", "block-fp8"),
    ],
)
def test_quantized_checkpoint_gives_the_logprobs_of_its_weights(folder_of, tmp_path, family, form):
    twin = tmp_path / "twin"
    plain = r"lm_head|\.gate$|conv1d"
    packed = quantized_checkpoint(folder_of(family), tmp_path / "packed", form, twin, plain)
    backend = cpu_backend("native" if family in BATCHED else "reference")
    assert_close(our_logits(packed, backend, SEQUENCES), expected_logits(twin, SEQUENCES))


@pytest.mark.parametrize("family", ["gpt2", "mixtral", "llama4_text", "gemma2"])
def test_quantize_rounds_the_matrices(folder_of, family):
    backend = cpu_backend("native" if family in BATCHED else "reference")
    exact, *rounded = (
        torch.cat(our_logits(folder_of(family), backend, SEQUENCES, quantize=scheme))
        for scheme in (None, "int8", "int4")
    )
    fine, coarse = ((x - exact).abs().median() / exact.std() for x in rounded)
    assert 0 < fine < min(0.05, coarse / 2)


def test_experts_read_on_demand_equal_resident_ones(folder_of):
    folder, backend = folder_of("mixtral"), cpu_backend("native")
    ours = our_logits(folder, backend, SEQUENCES, expert_cache=100_000)
    assert_close(ours, expected_logits(folder, SEQUENCES))
    assert load_model(Checkpoint.open(str(folder)), backend, 64, 100_000).expert_cache


def test_experts_that_fit_no_bank_refuse_a_cache(folder_of):
    checkpoint = Checkpoint.open(str(folder_of("nemotron_h")))
    with pytest.raises(SetupError, match="leave out --expert-cache"):
        load_model(checkpoint, cpu_backend("reference"), 64, 100_000)


@pytest.mark.parametrize("family", ["llama", "qwen3_moe", "gpt_oss"])
def test_native_family_can_be_forced_through_transformers(tmp_path, family):
    folder = tiny(tmp_path, family, hidden_act="silu")
    ours = our_logits(folder, cpu_backend("native"), SEQUENCES, native=False)
    assert_close(ours, expected_logits(folder, SEQUENCES))
    assert load(folder, native=False).implementation == "transformers"


def test_llama_4_runs_from_beside_its_vision_tower(folder_of, tmp_path):
    import transformers

    text = Oracle(folder := folder_of("llama4_text")).model
    sizes = dict.fromkeys(("hidden_size", "vision_output_dim", "projector_input_dim"), 16)
    tower = sizes | {"intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = transformers.Llama4Config(text_config=text.config, vision_config=tower)
    model = transformers.Llama4ForConditionalGeneration(config)
    model.language_model.load_state_dict(text.state_dict())
    model.save_pretrained(tmp_path)
    ours = our_logits(tmp_path, cpu_backend("native"), SEQUENCES)
    assert_close(ours, expected_logits(folder, SEQUENCES))
    assert load(tmp_path).batched


def test_llama_layers_make_no_call_of_torch(tmp_path, monkeypatch):
    """That is what makes a step about as fast as a native one."""
    backend, calls = cpu_backend("native"), []
    monkeypatch.setattr(backend, "collective", lambda *arguments: calls.append(arguments))
    monkeypatch.setattr("tailrace.worker.models.transformers.build.require_finite", lambda _: None)
    load(tiny(tmp_path, "llama", hidden_act="silu"), backend, native=False)
    assert not calls


@pytest.mark.parametrize(
    ("family", "config", "obstacle"),
    [
        ("mamba", {}, "more than keys and values"),
        ("gemma2", {}, "`softcap`"),
        ("bloom", {}, "in a way of its own"),
        ("falcon", {"alibi": True}, "its own"),
        ("doge", {}, "in a way of its own"),
    ],
)
def test_what_pages_cannot_do_keeps_a_model_serial(tmp_path, family, config, obstacle):
    checkpoint = Checkpoint.open(str(tiny(tmp_path, family, **config)))
    assert obstacle in obstacle_to_batching(checkpoint.architecture)


def adds_the_last_token(x):
    return x + 0.1 * x.roll(1, dims=1)


def scales_far_tokens(x):
    return x * (1 + torch.arange(x.shape[1]) // 5000)[:, None]


def looks_at_the_whole_batch(x):
    return x / x.abs().max()


def sees_a_far_neighbour(x):
    """No value of the trial is that large."""
    return torch.where(x.abs().max() > 1e4, -x, x)


def adds_the_neighbour(x):
    return x + 0.1 * x.roll(1, dims=0)


def branches(x):
    return x if x.sum() < 1e9 else -x


@pytest.mark.parametrize(
    ("flaw", "obstacle"),
    [
        (adds_the_last_token, "other logits"),
        (scales_far_tokens, "counts positions"),
        (looks_at_the_whole_batch, "whole batch"),
        (sees_a_far_neighbour, "whole batch"),
        (adds_the_neighbour, "other logits"),
        (branches, "branches"),
    ],
)
def test_model_is_judged_by_what_it_does(folder_of, monkeypatch, flaw, obstacle):
    from transformers.models.olmo3.modeling_olmo3 import Olmo3MLP

    folder, forward = folder_of("olmo3"), Olmo3MLP.forward
    monkeypatch.setattr(Olmo3MLP, "forward", lambda self, x: forward(self, flaw(x)))
    assert obstacle in obstacle_to_batching(Checkpoint.open(str(folder)).architecture)


@pytest.mark.parametrize(
    "name",
    ["model.layers.0.mlp.extra.weight", "model.layers.0.block_sparse_moe.experts.4.w1.weight"],
)
def test_tensor_that_the_model_does_not_use_is_refused(tmp_path, name):
    with edit_weights(folder := tiny(tmp_path, "mixtral")) as tensors:
        tensors[name] = torch.ones(32, 64)
    with pytest.raises(SetupError, match=r"hold the tensor model\.layers\.0"):
        load(folder)


def test_experts_that_tie_up_to_rounding_keep_no_model_serial(folder_of, monkeypatch):
    """Among hundreds of experts in dozens of layers, some do."""
    from transformers.models.mixtral.modeling_mixtral import MixtralTopKRouter

    folder, forward = folder_of("mixtral"), MixtralTopKRouter.forward
    monkeypatch.setattr(
        MixtralTopKRouter, "forward", lambda self, x: forward(self, 1e-5 * (1e7 * x).sin())
    )
    assert obstacle_to_batching(Checkpoint.open(str(folder)).architecture) is None


def test_number_deep_in_the_config_is_not_taken_for_a_count_of_tokens(tmp_path):
    """17 tokens would be traced, and no position of the trial is far enough to be scaled."""
    rope = {"rope_type": "yarn", "factor": 2.0, "rope_theta": 1e4, "llama_4_scaling_beta": 0.5}
    rope["original_max_position_embeddings"] = 17 * 16
    folder = tiny(tmp_path, "ministral3", head_dim=16, rope_parameters=rope)
    sequences = random_tokens(300)
    ours = our_logits(folder, cpu_backend("native"), sequences, chunks=(90, 1))
    assert_close(ours, expected_logits(folder, sequences))
    assert load(folder).batched


def test_deep_model_traces_few_tokens_and_tells_them_from_its_layers(tmp_path, monkeypatch):
    """Layer 17 of this one takes an input at that index."""
    layers = {"num_hidden_layers": 20, "layer_types": ["sliding_attention", "full_attention"] * 10}
    folder, rows, prune = tiny(tmp_path, "gemma4_text", **layers), set(), Graph.prune
    monkeypatch.setattr(Graph, "prune", lambda self: (rows.add(self.rows), prune(self)))
    assert load(folder, native=False).batched
    assert rows == {17}


def test_traced_activations_are_freed_before_the_matrices_load(folder_of, monkeypatch):
    """Those of a model with 32 billion parameters take over 3 GiB."""
    alive, held = weakref.WeakSet(), []
    prune, table = Graph.prune, StoredLayers.table
    monkeypatch.setattr(Graph, "prune", lambda self: (alive.add(self), prune(self)))
    monkeypatch.setattr(StoredLayers, "table", lambda *x: held.append(len(alive)) or table(*x))
    load(folder_of("olmo3"))
    assert set(held) == {0}


def test_changed_head_is_used_though_the_config_ties_it(tmp_path):
    with edit_weights(folder := tiny(tmp_path, "olmo3", tie_word_embeddings=True)) as tensors:
        tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"].flip(0)
    ours = our_logits(folder, cpu_backend("native"), SEQUENCES)
    assert_close(ours, expected_logits(folder, SEQUENCES, tie_word_embeddings=False))


def test_model_with_scalar_tensors_and_a_trainers_prefix_loads(tmp_path):
    expected = expected_logits(folder := tiny(tmp_path, "apertus", pad_token_id=None), SEQUENCES)
    with edit_weights(folder) as tensors:
        for name in list(tensors):
            tensors[f"_orig_mod.{name}"] = tensors.pop(name)
    assert_close(our_logits(folder, cpu_backend("native"), SEQUENCES), expected)


def test_chunked_attention_refuses_an_int8_cache(folder_of):
    backend = type(cpu_backend("native"))(torch.float32, 1, int8_cache=True)
    with pytest.raises(SetupError, match="leave out --kv-cache-dtype"):
        load(folder_of("llama4_text"), backend)
