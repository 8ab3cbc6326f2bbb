"""Whatever drafts its tokens, a job logs the events that it would have logged without."""

import functools
from unittest.mock import Mock

import pytest
from structlog.testing import capture_logs

from tailrace.protocol.errors import SetupError
from tailrace.protocol.events import Done, Tokens
from tailrace.protocol.jobs import Constraint, RawTokens
from tailrace.worker.engine import build
from tests.support.checkpoints import tiny_checkpoint
from tests.support.tokenizers import sentencepiece
from tests.worker.support import JSON, TASKS, Bench, chat, story, task

PROMPT = RawTokens(tuple(b"the wheel turns and the wheel turns and the mill grinds; " * 2))
FEW = dict.fromkeys(b"the", 12.0)  # A random model then repeats itself now and again.
SAMPLED = {"temperature": 1.0, "top_p": 0.9, "logit_bias": FEW, "max_tokens": 40}
RANDOM_TASKS = [
    task(PROMPT, max_tokens=40, logit_bias=FEW, logprobs=2),
    task(PROMPT, n=2, **SAMPLED),
    task(PROMPT, frequency_penalty=0.3, repetition_penalty=1.2, logprobs=0, **SAMPLED),
    task(PROMPT, min_tokens=20, token_ids=(ord("h"),), **SAMPLED),
    task(PROMPT, strings=("hh", "ee"), **SAMPLED),
    task(PROMPT, bad_words=("th", "hee", "ete"), allowed_token_ids=tuple(b"the"), **SAMPLED),
    task(PROMPT, temperature=1.0, constraint=JSON),
    task(PROMPT, temperature=1.0, top_k=9, constraint=JSON, logprobs=1),
]


def drafting(folder, **settings):
    """On its clock every step takes as long, so that rows are free and every run is the same."""
    bench = Bench(folder, **settings)
    runner = bench.engine._runner
    runner.forward = Mock(wraps=runner.forward)
    bench.engine._speculator._clock = lambda: runner.forward.call_count
    return bench


def logprobs(log):
    scores = (score for event in log.of(Tokens) for score in event.scores)
    return [one.logprob for score in scores for one in (score.token, *score.top)]


def check_same(logs, expected):
    for log, plain in zip(logs, expected, strict=True):
        assert isinstance(log.end, Done)
        assert story(log) == story(plain)
        assert logprobs(log) == pytest.approx(logprobs(plain), abs=1e-3)


def run_all(bench, tasks):
    return bench.finish(*map(bench.start, tasks))


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory, reciter):
    @functools.cache
    def make(family, seed=0):
        folder = tiny_checkpoint(tmp_path_factory.mktemp(family), family, seed, tokenizer=reciter)
        return str(folder)

    return make


@pytest.fixture(
    scope="module",
    params=["deepseek_v3", "deepseek_v4", "llama", "mistral", "nemotron_h", "qwen3_next"],
)
def plain(request, checkpoint):
    folder = checkpoint(request.param)
    return folder, run_all(Bench(folder), RANDOM_TASKS)


@pytest.mark.parametrize("proposer", ["ngram", "another model"])
def test_answers_are_the_same_though_some_drafts_are_wrong(plain, checkpoint, proposer):
    folder, expected = plain
    source = {"speculate": "ngram"} if proposer == "ngram" else {"draft_model": checkpoint("zaya")}
    bench = drafting(folder, **source)
    logs = run_all(bench, RANDOM_TASKS)
    check_same(logs, expected)
    counters = bench.engine.counters()
    assert 3 < counters["accepted_tokens"] < counters["drafted_tokens"]

    heirs = [bench.resume(log.records[: len(log.records) // 2]) for log in logs]
    check_same(bench.finish(*heirs), expected)


def test_model_that_drafts_for_itself_is_right_even_when_sampled(plain):
    bench = drafting(plain[0], draft_model=plain[0])
    bench.run(PROMPT, temperature=1.0, top_p=0.9, max_tokens=80, ignore_eos=True)
    assert bench.engine.counters()["accepted_tokens"] > 60


def test_answers_are_the_same_after_preemption(checkpoint):
    folder = checkpoint("llama")
    tasks = [task(RawTokens((token,) * 20), **SAMPLED) for token in b"abc"]
    bench = drafting(folder, speculate="ngram", kv_cache_size=2**16)
    check_same(run_all(bench, tasks), run_all(Bench(folder), tasks))
    assert bench.engine.counters()["preemptions"]
    assert bench.engine.counters()["accepted_tokens"]


def test_reasoning_budgets_and_calls_are_the_same(bench, reciter):
    fast = drafting(reciter, draft_model=str(reciter))
    logs = run_all(fast, TASKS.values())
    check_same(logs, run_all(bench, TASKS.values()))
    assert fast.engine.counters()["accepted_tokens"] > 30
    # A log of this form can be continued by any release.
    assert all(len(e.ids) == 1 for log in logs for e in log.events if isinstance(e, Tokens))


@pytest.mark.parametrize("scored", [None, 1])
def test_forced_tokens_take_no_step_of_their_own(bench, scored):
    pattern = Constraint("regex", "one two=[0-2] three four=[0-2] five", "regex")
    log = bench.run("x", constraint=pattern, logprobs=scored)
    assert len(log.tokens()) > 20
    assert len(log.records[1:]) == 3  # Two free tokens, and the end.
    assert all(len(event.scores) == (scored or 0) for event in log.of(Tokens))


def test_many_choices_force_no_more_in_one_step_than_one_may(bench, monkeypatch):
    monkeypatch.setattr("tailrace.worker.engine.speculation.speculator._FORCING_WORK", 24**2)
    text = "a=1;" * 6
    log = bench.run("x", n=8, constraint=Constraint("regex", f"[01]{text}", "regex"))
    assert sum(isinstance(event, Tokens) for event in log.records[1]) <= 8 + 24
    assert [log.text(choice)[1:] for choice in range(8)] == [text] * 8


def test_forced_tokens_have_the_logprobs_that_scoring_gives(checkpoint):
    bench = Bench(checkpoint("qwen3_next"))
    forced = bench.run(PROMPT, constraint=JSON, logprobs=0)
    whole = RawTokens((*PROMPT.ids, *forced.tokens()))
    (scores,) = (
        e.scores for e in bench.run(whole, prompt_logprobs=0, max_tokens=0).records[-1][:1]
    )
    expected = [score.token.logprob for score in scores[len(PROMPT.ids) :]]
    assert logprobs(forced) == pytest.approx(expected, abs=1e-3)


def test_closing_of_the_reasoning_comes_with_the_token_that_spent_the_budget(bench):
    log = bench.run(chat("[ramble]"), thinking_budget=4)
    assert len(log.records[1:]) < len(log.tokens())


def test_both_models_share_the_kv_cache(checkpoint):
    folder = checkpoint("llama")
    with capture_logs() as logs:
        Bench(folder, draft_model=folder)
    pages = [line["pages"] for line in logs if line["event"] == "KV cache divided"]
    assert pages == [Bench(folder).engine.stats().pages // 2] * 2


def test_draft_model_reads_a_prompt_in_small_parts_however_large_steps_are(checkpoint, monkeypatch):
    monkeypatch.setattr(build, "DraftModelProposer", proposer := Mock())
    Bench(checkpoint("llama"), draft_model=checkpoint("llama"), max_step_tokens=8192)
    assert proposer.call_args.args[0].budget.tokens == 192


def test_draft_model_with_another_vocabulary_is_refused_by_name(reciter, tmp_path):
    other = tiny_checkpoint(tmp_path / "other", tokenizer=sentencepiece(tmp_path / "words"))
    with pytest.raises(SetupError, match=r"other has another vocabulary.*its token \d+ is"):
        Bench(reciter, draft_model=str(other))


@pytest.mark.parametrize(
    ("speculate", "message"),
    [("ngram", "leave out one of them"), ("off", "Cannot use --draft-model ./absent")],
)
def test_flags_that_cannot_work_are_refused_with_a_remedy(reciter, speculate, message):
    with pytest.raises(SetupError, match=message):
        Bench(reciter, speculate=speculate, draft_model="./absent")


@pytest.mark.parametrize("drafts", [{"speculate": "ngram"}, {"draft_model": "./absent"}])
def test_model_that_is_not_batched_says_that_it_has_no_drafts(checkpoint, drafts):
    with capture_logs() as logs:
        bench = Bench(checkpoint("bloom"), **drafts)
    assert "without drafts" in str(logs)
    assert "drafted_tokens" not in bench.engine.counters()


def test_batched_transformers_model_drafts_and_takes_drafts(checkpoint):
    folder, job = checkpoint("olmo2"), RANDOM_TASKS[0]
    plain, bench = Bench(folder), drafting(folder, draft_model=str(folder))
    (expected,), (drafted,) = (x.finish(x.start(job)) for x in (plain, bench))
    assert drafted.tokens() == expected.tokens()
    assert bench.engine.counters()["accepted_tokens"]
