"""The command, with real Redis and a stand-in gateway."""

import gzip
import json
import re
import signal
import subprocess
import threading

import pytest

from tailrace.cli.batch import transfer
from tailrace.cli.batch.command import choose_deployment
from tailrace.cli.serve.private_redis import private_redis
from tailrace.cli.serve.supervisor import Supervisor
from tests.cli.batch.support import Files, ids
from tests.support.inbox import StandIn, request
from tests.support.processes import TAILRACE, clean_env, wait_until

TEN = [request(number, "a\u2028b") for number in range(10)]


@pytest.fixture
def gateway(redis_server, cell):
    with StandIn(redis_server.url, cell) as gateway:
        yield gateway


@pytest.fixture
def files(tmp_path, redis_server, cell, gateway):
    files = Files(tmp_path, "--redis-url", redis_server.url, "--cell", cell)
    files.write(TEN)
    return files


def error_of(ended):
    assert ended.exit_code == 1, ended.output
    return ended.output.splitlines()[-1]


def test_a_clean_run_leaves_only_its_output_and_a_second_does_nothing(files, gateway):
    files.source.write_text(json.dumps(TEN, indent=2), encoding="utf-16")
    assert files.run().exit_code == 0
    first = files.output.read_bytes()
    files.write(TEN)
    assert files.run().exit_code == 0
    assert files.output.read_bytes() == first
    assert ids(files.answers()) == sorted(map(int, gateway.taken)) == list(range(10))
    assert sorted(files.folder.iterdir()) == [files.source, files.output]


def test_each_bad_line_gets_one_error_until_it_is_mended(files, gateway):
    bad = ['{"custom_id": "2", "body": {', "", request("1"), {"body": {}}, request(3, "")]
    files.write([TEN[1], *bad])
    for _ in range(2):
        ended = files.run()
        assert ended.exit_code == 3
        assert f"4 failed: see {files.errors}" in ended.output
        assert ids(files.answers()) == [1]
        *never_ran, refused = files.failures()
        assert [(line["custom_id"], line["error"]["message"]) for line in never_ran] == [
            ("2", "Line 2: not valid JSON: it ends too soon"),
            ("1", "Line 4: it repeats the custom_id of line 1"),
            (None, "Line 5: it needs a custom_id, which is a string or a number"),
        ]
        assert refused["response"]["status_code"] == 400
    files.write(TEN[1:4])
    assert files.run().exit_code == 0
    assert ids(files.answers()) == [1, 2, 3]
    assert gateway.taken.count("1") == 1
    assert not files.errors.exists()


@pytest.mark.parametrize("kept", [3, 60, -1])
def test_a_half_written_last_line_is_done_again(files, gateway, kept):
    files.run()
    lines = files.output.read_bytes().splitlines(keepends=True)
    files.output.write_bytes(b"".join(lines[:8]) + lines[8][:kept])
    assert files.run().exit_code == 0
    assert ids(files.answers()) == list(range(10))
    assert gateway.taken[10:] == ["8", "9"]


def test_after_sigkill_no_line_runs_twice(files, gateway):
    files.write(["broken", request(10, ""), *TEN])
    gateway.quota = 4
    with files.start() as first:
        first.wait_until(lambda: len(files.answers()) == 3)
        assert "Another run is writing" in error_of(files.run())
    gateway.quota = 11
    assert files.run().exit_code == 3
    assert ids(files.answers()) == list(range(10))
    assert [line["custom_id"] for line in files.failures()] == [None, "10"]
    assert len(gateway.taken) == 11


def test_what_a_killed_run_left_is_not_taken_for_a_changed_inputs_answers(files, gateway):
    gateway.quota = 0
    with files.start() as first:
        first.wait_until(lambda: len(gateway.held) == 10)
    gateway.quota = 20
    files.write(request(number, "new") for number in range(10))
    assert files.run().exit_code == 0
    texts = [line["response"]["body"]["choices"][0]["text"] for line in files.answers()]
    assert texts == ["new"] * 10


def test_ctrl_c_cancels_what_is_in_flight_and_the_next_run_does_it(files, gateway):
    gateway.quota = 4
    with files.start() as first:
        first.wait_until(lambda: len(files.answers()) == 4)
        first.popen.send_signal(signal.SIGINT)
        assert first.popen.wait(30) == 130
    assert "runs the 6 that are missing" in first.output
    wait_until(lambda: not gateway.held)
    gateway.quota = 10
    assert files.run().exit_code == 0
    assert ids(files.answers()) == sorted(map(int, gateway.answered)) == list(range(10))


@pytest.mark.parametrize("name", ["out.jsonl", "out.errors.jsonl", "out.jsonl.unfinished"])
@pytest.mark.parametrize("text", ["my notes", '{"id": 1}\n', json.dumps(TEN[0]), "\n"])
def test_a_file_that_is_not_its_own_is_left_alone(files, gateway, name, text):
    (path := files.folder / name).write_text(text)
    assert f"{path} is not" in error_of(files.run())
    assert path.read_text() == text
    assert not gateway.taken


def test_the_output_of_other_requests_with_the_same_ids_is_refused(files):
    files.run()
    before = files.output.read_bytes()
    files.write([*TEN[:9], request(9, "changed")])
    assert "another run's output: line 10" in error_of(files.run())
    assert files.output.read_bytes() == before


@pytest.mark.parametrize("name", ["out.jsonl", "out.errors.jsonl"])
def test_the_input_is_never_written(files, name):
    (files.folder / name).hardlink_to(files.source)
    assert "is the input" in error_of(files.run())


def test_an_input_that_cannot_be_read_gets_one_line_and_no_output(files):
    files.source.write_bytes(gzip.compress(b"{}"))
    assert "a batch file is uncompressed JSON Lines" in error_of(files.run())
    files.source.unlink()
    assert "No such file" in error_of(files.run())
    assert not list(files.folder.iterdir())


def test_a_pipe_will_do_for_the_input(files):
    command = [*TAILRACE, *files.arguments]
    command[command.index(files.source)] = "/dev/stdin"
    text = files.source.read_bytes()
    subprocess.run(command, input=text, env=clean_env(), check=True, timeout=60)
    assert ids(files.answers()) == list(range(10))


@pytest.mark.parametrize("terminal", ["0", "1"])
def test_it_shows_its_progress_and_what_it_waits_for(files, gateway, monkeypatch, terminal):
    monkeypatch.setattr(transfer, "_STALLED_AFTER", 0)
    monkeypatch.setattr(transfer, "_CHECK_INTERVAL", 0)
    monkeypatch.setattr(transfer, "_LINE_INTERVAL", 0)
    gateway.takes, gateway.quota, say = False, 5, transfer.ProgressDisplay.say

    def mend(display, message):
        say(display, message)
        if "no gateway is taking lines" in message:
            gateway.takes = True
        if "no worker is running" in message:
            threading.Timer(0.2, setattr, (gateway, "quota", 10)).start()

    monkeypatch.setattr(transfer.ProgressDisplay, "say", mend)
    shown = files.run(TTY_COMPATIBLE=terminal, TTY_INTERACTIVE=terminal, TERM="xterm").output
    assert shown.count("Waiting: ") == 2
    assert re.search(r"/10 lines, [1-9][\d,]* tokens/s, 0:\d\d:\d\d left", shown)
    assert ("━" in shown) == ("\x1b" in shown) == (terminal == "1")


@pytest.mark.parametrize("folder", ["data", "long" * 30])
def test_it_finds_the_redis_of_a_running_serve(tmp_path, folder):
    files = Files(tmp_path, "--data-dir", tmp_path / folder)
    files.write(TEN)
    with private_redis(tmp_path / folder) as redis, Supervisor() as supervisor:
        supervisor.start(redis.service)
        with StandIn(redis.url, "main"):
            assert files.run().exit_code == 0
    files.output.unlink()
    assert "No `tailrace serve` is running" in error_of(files.run())


def test_flags_for_two_deployments_are_refused(files, tmp_path):
    for ended in (files.run("--model", "m"), Files(tmp_path).run("--dtype", "float32")):
        assert ended.exit_code == 2
        assert "--model" in ended.output.splitlines()[-1]


@pytest.mark.parametrize(
    ("typed", "kept"),
    [
        (set(), {"redis_url", "data_dir"}),
        ({"data_dir"}, {"data_dir"}),
        ({"model"}, {"model", "dtype"}),
    ],
)
def test_a_typed_flag_overrules_the_variables_of_another_deployment(typed, kept):
    values = dict.fromkeys(["model", "dtype", "redis_url", "data_dir"], "set")
    assert set(choose_deployment(values, typed)) == kept
