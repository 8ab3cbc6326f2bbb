import json

import pytest
from structlog.testing import capture_logs

from tailrace.protocol.events import CallEnd, CallStart
from tailrace.protocol.jobs import Constraint
from tests.worker.scripts import CITIES, PLAIN, RAMBLING, SWITCH, THOUGHT, WEATHER
from tests.worker.support import JOB_ID, chat


def regex(pattern):
    return Constraint("regex", pattern, "regex")


def test_end_token_is_counted_but_is_no_text(bench):
    log = bench.run(chat("[plain]"))
    assert (log.text(), log.finish().reason, log.finish().stop) == (PLAIN, "stop", None)
    assert log.tokens()[-1] in bench.model.stop_ids
    assert log.end.completion_tokens == len(log.tokens())


def test_requested_stop_token_ends_the_choice_and_is_named(bench):
    third = bench.run("[plain]").tokens()[2]
    log = bench.run("[plain]", token_ids=(third,))
    assert (log.text(), log.finish().reason, log.finish().stop) == (PLAIN[:6], "stop", third)


def test_min_tokens_holds_off_every_stop(bench):
    whole = bench.run("[plain]").tokens()
    log = bench.run("[plain]", min_tokens=len(whole) + 3, max_tokens=50, strings=("two",))
    assert log.text().startswith(PLAIN)
    assert len(log.tokens()) == len(whole) + 4
    assert bench.model.stop_ids.isdisjoint(log.tokens()[:-1])


def test_ignore_eos_runs_to_max_tokens(bench):
    log = bench.run("[plain]", ignore_eos=True, max_tokens=30)
    assert (len(log.tokens()), log.finish().reason) == (30, "length")


@pytest.mark.parametrize("fields", [{"ignore_eos": True}, {"min_tokens": 20}], ids=str)
def test_grammar_goes_on_while_it_can_and_then_ends_whatever_holds_off_the_end(bench, fields):
    assert bench.run("nothing to say", constraint=regex("a{1,5}")).text() == "a"
    log = bench.run("nothing to say", constraint=regex("a{1,5}"), max_tokens=20, **fields)
    assert (log.text(), log.finish().reason) == ("aaaaa", "stop")


def test_forced_tokens_are_logged_with_their_scores(bench):
    log = bench.run("[plain]", constraint=regex("exactly"), logprobs=0)
    scores = [score.token for event in log.events[1:] for score in getattr(event, "scores", ())]
    assert [score.id for score in scores] == log.tokens()
    assert b"".join(score.piece for score in scores[:-1]) == b"exactly"
    assert scores[0].rank > 1


def test_calls_end_a_choice_as_tool_calls(bench):
    log = bench.run(chat("[calls]", [WEATHER]))
    assert (log.reasoning().strip(), log.text(), log.finish().reason) == (THOUGHT, "", "tool_calls")
    assert [json.loads(arguments) for _, arguments in log.calls()] == CITIES
    assert 0 < log.end.reasoning_tokens < log.end.completion_tokens


def test_call_that_is_cut_off_reports_length(bench):
    log = bench.run(chat("[calls]", [WEATHER]), max_tokens=30)
    assert (len(log.of(CallStart)), log.of(CallEnd), log.finish().reason) == (1, [], "length")


def test_faults_of_the_model_are_counted_and_logged_with_the_request_id(bench):
    with capture_logs() as lines:
        log = bench.run(chat("[broken]", [WEATHER]))
    assert "not JSON" in log.text()
    assert (log.finish().malformed, log.finish().undeclared) == (1, 1)
    (line,) = (line for line in lines if "undeclared" in line)
    assert (line["request_id"], line["malformed"], line["undeclared"]) == (JOB_ID, 1, 1)


@pytest.mark.parametrize("tools", [[WEATHER], [WEATHER, SWITCH]], ids=["loose", "strict"])
def test_tool_choice_none_yields_no_call(bench, tools):
    log = bench.run(chat("[calls]", tools), tool_choice="none", max_tokens=100)
    assert not log.calls()
    assert log.finish().reason != "tool_calls"


def test_one_call_is_the_last_without_parallel_calls(bench):
    log = bench.run(chat("[calls]", [SWITCH]), parallel_calls=False, max_tokens=200)
    assert (len(log.calls()), log.finish().reason) == (1, "tool_calls")


@pytest.mark.parametrize("budget", range(2, 12))
def test_budget_closes_the_reasoning_between_characters_and_the_answer_comes(bench, budget):
    log = bench.run(chat("[ramble]"), thinking_budget=budget)
    assert RAMBLING.startswith(log.reasoning().strip())
    assert (log.text(), log.finish().reason) == ("Forty-two.", "stop")
    assert budget <= log.end.reasoning_tokens <= budget + 7


@pytest.mark.parametrize("budget", [23, 24, 10**30])
def test_budget_at_or_past_max_tokens_still_leaves_room_for_an_answer(bench, budget):
    assert bench.run(chat("[ramble]"), max_tokens=24).text() == ""
    assert bench.run(chat("[ramble]"), max_tokens=24, thinking_budget=budget).text() == "Forty-two."


@pytest.mark.parametrize("budget", [None, 0, 3, 4, 5])
def test_constraint_starts_after_the_reasoning(bench, budget):
    log = bench.run(chat("[ramble]"), thinking_budget=budget, constraint=regex("[0-9]{2}"))
    assert (log.reasoning().strip() == RAMBLING) == (budget is None)
    assert log.text().isdigit()
    assert (len(log.text()), log.finish().reason) == (2, "stop")
