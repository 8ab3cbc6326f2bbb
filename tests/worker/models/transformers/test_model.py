"""However spans use the slots, the logits are those of one pass over the whole sequence."""

import copy
import dataclasses
import functools
import random

import pytest
import torch

from tailrace.kernels.interface.backend import ForwardBatch
from tailrace.kernels.interface.state import NOWHERE, SequenceMetadata
from tailrace.kernels.reference.backend import ReferenceBackend
from tailrace.worker.models.interface import Capacity
from tailrace.worker.models.transformers.model import (
    CacheSlots,
    CacheTraits,
    Past,
    SequenceRunner,
    TransformersModel,
    probe,
)
from tests.support.oracle import Oracle
from tests.worker.models.transformers.support import CONFIGS, load, tiny, unbatched

CPU = torch.device("cpu")
ROOMY = Capacity(pages=64, slots=4)
TOKENS = random.Random(0).choices(range(256), k=70)
FORK = TOKENS[:32] + TOKENS[:31:-1]
# Each span is its sequence, start, end, source and target.
STEPS = [
    [(TOKENS, 0, 13, NOWHERE, 0)],
    [(TOKENS, 13, 32, 0, 1)],
    [(TOKENS, 32, 33, 1, 0), (FORK, 32, 39, 1, 2)],
    [(FORK, 39, 40, 2, 2), (TOKENS, 33, 66, 0, 0)],
    [(TOKENS, 66, 67, 0, 0), (FORK, 40, 41, 2, 2), (FORK, 32, 34, 1, 3)],
    [(TOKENS, 67, 69, 0, 0)],
]


@pytest.fixture(scope="module")
def folder_of(tmp_path_factory):
    return functools.cache(lambda family: tiny(tmp_path_factory.mktemp(family), family))


@pytest.fixture(autouse=True)
def serial(monkeypatch):
    unbatched(monkeypatch)


def check(model, oracle, capacity=ROOMY, steps=STEPS):
    execute = model.executor(capacity, 4)
    for number, spans in enumerate(steps):
        step, expected = ForwardBatch([], [], []), [torch.empty(0, 256)]
        for tokens, start, end, source, target in spans:
            wanted = list(range(end - 1, start - 1, -5))[::-1] if number else []
            step.rows += [len(step.tokens) + position - start for position in wanted]
            step.tokens += tokens[start:end]
            step.spans.append(
                SequenceMetadata(start, end - start, [], source=source, target=target)
            )
            expected.append(oracle.logprobs(tokens[:end])[wanted])
        actual = execute(step).log_softmax(-1)
        torch.testing.assert_close(actual, torch.cat(expected), atol=1e-3, rtol=0)
    return model.counters()["recomputed_tokens"]


@pytest.mark.parametrize("family", [*CONFIGS, "gemma4"])
def test_chunks_forks_and_single_tokens_give_the_logprobs_of_transformers(folder_of, family):
    model = load(folder_of(family), native=False)
    recomputed = check(model, Oracle(folder_of(family)))
    assert model.implementation == "transformers"
    assert model.traits.continues
    if family != "mamba":  # Its cache takes one token at a time.
        # Phi-3's RoPE changes for the whole sequence when that passes 40 tokens.
        assert recomputed == (33 + 40 if family == "phi3" else 0)


def test_model_that_does_not_count_positions_from_zero_numbers_them_itself(tmp_path):
    folder = tiny(tmp_path, "roberta", is_decoder=True)
    check(load(folder), Oracle(folder))


def test_caches_that_do_not_fit_are_recomputed(folder_of):
    folder = folder_of("gemma2")
    assert check(load(folder), Oracle(folder), Capacity(pages=2, slots=1))


def test_step_may_run_again_after_a_failure(folder_of):
    folder = folder_of("gpt2")
    assert check(load(folder), Oracle(folder), steps=[*STEPS[:4], *STEPS[3:]]) == 39 + 33


def test_long_recomputation_goes_in_chunks_that_agree_on_rope(folder_of, monkeypatch):
    monkeypatch.setattr("tailrace.worker.models.transformers.model._CHUNK", 8)
    assert check(load(folder_of("phi3")), Oracle(folder_of("phi3")), Capacity(pages=0))


def forgets_before_a_chunk(module, input_ids, cache):
    return cache if input_ids.shape[1] == 1 else None


def raises_on_a_chunk(module, input_ids, cache):
    if cache is not None and input_ids.shape[1] > 1:
        raise NotImplementedError
    return cache


def cannot_be_copied(module, input_ids, cache):
    if cache is not None:
        cache.__deepcopy__ = lambda memo: cache
    return cache


def keeps_state_to_itself(module, input_ids, cache):
    return cache and module.latest


class Flawed(torch.nn.Module):
    def __init__(self, model, flaw):
        super().__init__()
        self.model, self.flaw = model, flaw

    def forward(self, input_ids, cache=None, use_cache=True):
        output = self.model(input_ids, cache=self.flaw(self, input_ids, cache), use_cache=use_cache)
        self.latest = output.get("cache")
        if self.flaw is cannot_be_copied:
            cannot_be_copied(self, input_ids, self.latest)
        return output


@pytest.mark.parametrize(
    ("flaw", "abilities"),
    [
        (forgets_before_a_chunk, (True, False, True)),
        (raises_on_a_chunk, (True, False, True)),
        (cannot_be_copied, (True, True, False)),
        (keeps_state_to_itself, (False, False, False)),
    ],
)
def test_flawed_cache_is_found_out_and_worked_around(folder_of, flaw, abilities):
    oracle = Oracle(folder_of("llama"))
    network = SequenceRunner(Flawed(oracle.model, flaw), CPU, 256)
    traits = probe(network, torch.float32, 2048)
    assert dataclasses.astuple(traits)[:3] == abilities
    assert check(TransformersModel(network, traits, 16, None), oracle)


@pytest.mark.parametrize("family", ["gemma2", "gemma4"])
def test_rounding_is_not_taken_for_a_flaw(folder_of, family):
    traits = load(folder_of(family), ReferenceBackend(CPU, torch.bfloat16), native=False).traits
    assert (traits.continues, traits.takes_chunks, traits.copies) == (True, True, True)


def test_footprint_is_measured(folder_of):
    layers, width, state, taps = 2, 128, 4, 4
    assert load(folder_of("gpt2")).footprint.page == 16 * layers * 2 * 64 * 4
    mamba = load(folder_of("mamba")).traits
    assert mamba.token_bytes == 0
    assert mamba.fixed_bytes == pytest.approx(layers * width * (state + taps - 1) * 4, rel=0.2)


def test_caches_stay_within_the_budget_and_idle_ones_go_first():
    slots = CacheSlots(CacheTraits(True, True, True, fixed_bytes=10, token_bytes=1), budget=45)

    def cached():
        spans = (SequenceMetadata(10, 1, [], source=slot, target=9) for slot in range(4))
        return [copy.deepcopy(slots).take(span)[1].cache for span in spans]

    for slot in range(4):
        slots.put(slot, TOKENS[:10], Past(f"cache {slot}", 10), busy={0, 2, 3})
        assert slots.used <= 45
    assert cached() == ["cache 0", None, "cache 2", None]


def test_only_the_rows_asked_for_reach_the_output_head(folder_of):
    module = Oracle(folder_of("gemma4_text")).model
    rows = []
    module.lm_head.register_forward_hook(lambda _, inputs, output: rows.append(output.shape[1]))
    SequenceRunner(module, CPU, 256)(TOKENS, [3, 69])
    assert rows == [2]
