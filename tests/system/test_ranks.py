"""A worker of two ranks answers as one of one does, and lives and dies as one process would."""

import os
import shutil
import signal
import sys
from pathlib import Path

import openai
import psutil
import pytest

from tailrace.worker.distributed.liveness import FAILURE
from tests.cli.support import running
from tests.support import faulty_ranks
from tests.support.deployment import Deployment
from tests.support.images import asking, chat_part, text_part
from tests.support.processes import wait_until
from tests.support.vision import image, tiny_vision_checkpoint

OPTIONS = ["--dtype", "float32", "--lease", 1, "--kv-cache-size", "8MiB", "--grace-period", 120]
GREEDY = {"temperature": 0, "extra_body": {"ignore_eos": True}}
ANSWER, LONG_ANSWER = 80, 600


@pytest.fixture(scope="module")
def fleet(tmp_path_factory, redis_server):
    folder = tmp_path_factory.mktemp("ranks")
    with Deployment(folder, redis_server.url, "ranks") as fleet:
        fleet.model = tiny_vision_checkpoint(folder / "model", "qwen3_5")
        fleet.front = fleet.gateway()
        fleet.worker(fleet.model, *OPTIONS, name="one").wait_ready()
        fleet.front.wait_ready()
        yield fleet


def start_group(fleet, name, *options, model=None, **how):
    """Returns as soon as its `ranks` exist."""
    options = [*OPTIONS, "--tensor-parallel-size", 2, *options]
    worker = fleet.worker(model or fleet.model, *options, name=name, **how)
    (started,) = worker.wait_until(lambda: worker.logged("ranks started"))
    worker.ranks = [psutil.Process(pid) for pid in started["pids"]]
    worker.store = Path(wait_until(worker.ranks[1].cmdline)[-1])
    return worker


def ended(worker):
    """Its exit status, once nothing is left of it."""
    status = worker.popen.wait(60)
    wait_until(lambda: not running(worker.ranks))
    assert not worker.store.exists()
    return status


def stream(fleet, name, prompt=(7, 8, 9), length=ANSWER):
    return fleet.front.client.completions.create(
        model=name, prompt=list(prompt), max_tokens=length, logprobs=0, stream=True, **GREEDY
    )


def tokens(chunks):
    scores = (chunk.choices[0].logprobs for chunk in chunks)
    return [token for score in scores if score for token in score.tokens]


def report(fleet, name):
    (found,) = (each for each in fleet.reports() if each["model"] == name)
    return found


@pytest.fixture(scope="module")
def uninterrupted(fleet):
    answer = tokens(stream(fleet, "one", length=LONG_ANSWER))
    assert len(answer) == LONG_ANSWER
    return answer


@pytest.fixture(scope="module")
def pair(fleet):
    return start_group(
        fleet, "two", "--draft-model", fleet.model, main=faulty_ranks.lead
    ).wait_ready()


@pytest.fixture(scope="module")
def ahead(fleet):
    return start_group(fleet, "ahead", main=faulty_ranks.lead_ahead).wait_ready()


@pytest.fixture(params=["two", "ahead"])
def name(request):
    """Of a group that reads each step before the next, then of one that runs ahead."""
    return request.param


@pytest.fixture
def group(request, name):
    return request.getfixturevalue("pair" if name == "two" else name)


def test_two_ranks_that_run_ahead_give_the_tokens_of_one(fleet, ahead, uninterrupted):
    prompt = range(20, 60)
    first, second = stream(fleet, "ahead"), stream(fleet, "ahead", prompt, 30)
    assert tokens(first) == uninterrupted[:ANSWER]
    assert tokens(second) == tokens(stream(fleet, "one", prompt, 30))
    assert len(ahead.logged(faulty_ranks.RAN_AHEAD)) > ANSWER / 2


def test_two_ranks_with_drafts_give_the_tokens_of_one(fleet, pair, uninterrupted):
    assert tokens(stream(fleet, "two")) == uninterrupted[:ANSWER]
    wait_until(lambda: report(fleet, "two")["drafted_tokens"])
    assert (report(fleet, "one")["ranks"], report(fleet, "two")["ranks"]) == (1, 2)


def test_image_reaches_every_rank(fleet, pair):
    def scores(name):
        messages = asking(chat_part(image()), text_part("What is this?"))
        reply = fleet.front.client.chat.completions.create(
            model=name, messages=messages, max_tokens=8, logprobs=True, **GREEDY
        )
        return [each.logprob for each in reply.choices[0].logprobs.content]

    assert scores("two") == pytest.approx(scores("one"), abs=1e-3)


def test_ranks_listen_on_loopback_alone_and_meet_in_a_private_folder(pair):
    sockets = [each for rank in pair.ranks for each in rank.net_connections()]
    assert {each.laddr.ip for each in sockets} <= {"127.0.0.1", "::1"}
    assert pair.store.stat().st_mode & 0o077 == 0


def test_request_that_raises_on_every_rank_harms_no_other(fleet, group, name, uninterrupted):
    mate = stream(fleet, name)
    first = next(mate)
    with pytest.raises(openai.APIError):
        tokens(stream(fleet, name, [faulty_ranks.BAD_FOR_ALL] * 3))
    assert tokens([first, *mate]) == uninterrupted[:ANSWER]
    assert not group.logged(FAILURE)


def test_step_that_no_rank_has_memory_for_shrinks(fleet, group, name):
    prompt = [faulty_ranks.TOO_LARGE] * 60
    before = report(fleet, name)["out_of_memory"]
    assert tokens(stream(fleet, name, prompt, 20)) == tokens(stream(fleet, "one", prompt, 20))
    wait_until(lambda: report(fleet, name)["out_of_memory"] > before, timeout=10)


def test_rank_that_hangs_is_named_and_may_still_finish(fleet, ahead):
    tokens(stream(fleet, "ahead", length=8))  # Until it knows the pace, the watchdog waits long.
    prompt = [faulty_ranks.STALL] * 3
    chunks = stream(fleet, "ahead", prompt, 20)
    (line,) = ahead.wait_until(lambda: ahead.logged("the engine hangs; giving up its jobs"))
    ahead.ranks[1].send_signal(faulty_ranks.GO_ON)
    assert line["rank"] == 1
    assert tokens(chunks) == tokens(stream(fleet, "one", prompt, 20))


def test_signal_to_the_process_group_drains_it(fleet, pair, uninterrupted):
    chunks = stream(fleet, "two")
    first = next(chunks)
    os.killpg(pair.pid, signal.SIGTERM)
    assert tokens([first, *chunks]) == uninterrupted[:ANSWER]
    assert ended(pair) == 0
    assert not pair.logged(FAILURE)
    assert not pair.logged("job handed over")


def finished_elsewhere(fleet, name, chunks):
    """By a worker of one rank."""
    with fleet.worker(fleet.model, *OPTIONS, name=name) as standby:
        answer = tokens(chunks)
        assert standby.logged("job resumed")
    return answer


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "stopped"])
@pytest.mark.parametrize("rank", [0, 1])
def test_fault_of_any_rank_ends_all_and_loses_no_token(fleet, uninterrupted, cell, rank, number):
    worker = start_group(fleet, cell).wait_ready()
    chunks = stream(fleet, cell, length=LONG_ANSWER)
    first = next(chunks)
    worker.ranks[rank].send_signal(number)
    assert ended(worker) != 0
    assert [line["rank"] for line in worker.logged(FAILURE)] == [rank]
    assert not worker.logged("a step failed; running its sequences one by one")
    assert tokens([first]) + finished_elsewhere(fleet, cell, chunks) == uninterrupted


@pytest.mark.parametrize(
    ("token", "rank", "cause"),
    [
        (faulty_ranks.BROKEN_LINK, 1, "the link is down"),
        (faulty_ranks.TOO_LARGE_FOR_RANK_1, 1, "no room; lower --max-step-tokens"),
        (faulty_ranks.BAD_AT_DIFFERENT_POINTS, 0, "ValueError: a bad step"),
        (faulty_ranks.BAD_AT_THE_END, 1, "ValueError: a bad end"),
    ],
)
def test_step_that_fails_on_one_rank_ends_the_group_and_not_the_request(
    fleet, cell, token, rank, cause
):
    worker = start_group(fleet, cell, main=faulty_ranks.lead_ahead).wait_ready()
    prompt = [token] * 3
    chunks = stream(fleet, cell, prompt, 20)
    assert ended(worker) == 1
    (line,) = worker.logged(FAILURE)
    assert (line["rank"], cause in line["cause"]) == (rank, True)
    with fleet.worker(fleet.model, *OPTIONS, name=cell):
        assert tokens(chunks) == tokens(stream(fleet, "one", prompt, 20))


def test_request_that_ends_every_group_becomes_a_dead_letter_after_four(fleet, cell, uninterrupted):
    def start():
        return start_group(fleet, cell, main=faulty_ranks.lead).wait_ready()

    worker = start()
    mate = stream(fleet, cell, length=LONG_ANSWER)
    first = next(mate)
    bad = stream(fleet, cell, [faulty_ranks.BAD_FOR_RANK_1] * 3)
    for _ in range(4):
        assert ended(worker) == 1
        worker = start()
    with pytest.raises(openai.APIError) as failure:
        tokens(bad)
    assert failure.value.code == "dead_letter"
    assert tokens([first, *mate]) == uninterrupted
    worker.popen.terminate()
    assert ended(worker) == 0


def test_follower_that_is_killed_while_it_starts_is_named(fleet, cell):
    worker = start_group(fleet, cell)
    worker.ranks[1].kill()
    assert ended(worker) == 1
    assert "Error: Could not start rank 1: it was ended by signal 9" in worker.output


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux wakes a process as its parent dies")
def test_stopped_follower_does_not_outlive_a_rank_0_that_is_killed_as_it_starts(fleet, cell):
    worker = start_group(fleet, cell)
    leader, follower = worker.ranks
    wait_until(lambda: follower.num_threads() > 1)
    follower.suspend()
    wait_until(lambda: follower.status() == psutil.STATUS_STOPPED)
    leader.kill()
    # The kernel may hang up on it too, as a stopped member of an orphaned process group.
    wait_until(lambda: not running(worker.ranks))
    shutil.rmtree(worker.store, ignore_errors=True)


def test_follower_that_cannot_load_gives_one_clear_message(fleet, cell, tmp_path):
    model = shutil.copytree(fleet.model, tmp_path / faulty_ranks.UNLOADABLE)
    worker = start_group(fleet, cell, model=model, main=faulty_ranks.lead)
    assert ended(worker) == 1
    assert [line for line in worker.output.splitlines() if not line.startswith("{")] == [
        "Error: Could not start rank 1: This share does not fit; free some memory"
    ]
    assert '"level": "error"' not in worker.output
