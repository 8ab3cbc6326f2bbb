import json
import os
import signal
import sys
from pathlib import Path

import psutil

from tests.cli.support import running
from tests.support.processes import Process, wait_until

STARTS = ["start redis", "start gateway", "start worker"]


class Supervised(Process):
    def __init__(self, folder):
        self.folder = folder
        command = [sys.executable, Path(__file__).with_name("supervised.py")]
        super().__init__(command, folder / "log", cwd=folder, process_group=0)

    @property
    def events(self):
        return (self.folder / "events").read_text().splitlines()

    def descendants_once_ready(self):
        self.wait_until(lambda: "all ready" in self.output)
        return psutil.Process(self.popen.pid).children(recursive=True)

    def press_ctrl_c(self):
        os.killpg(self.popen.pid, signal.SIGINT)  # As a terminal does: to the whole group.


def test_ctrl_c_stops_the_gateway_then_the_worker_then_redis(tmp_path):
    with Supervised(tmp_path) as supervisor:
        descendants = supervisor.descendants_once_ready()
        supervisor.press_ctrl_c()
        assert supervisor.popen.wait(60) == 0
    assert supervisor.events == [*STARTS, "stop gateway", "stop worker", "stop redis"]
    wait_until(lambda: not running(descendants))


def test_a_second_ctrl_c_ends_a_service_that_will_not_stop(tmp_path):
    (tmp_path / "stuck-gateway").touch()
    with Supervised(tmp_path) as supervisor:
        descendants = supervisor.descendants_once_ready()
        supervisor.press_ctrl_c()
        supervisor.wait_until(lambda: "stop gateway" in supervisor.events)
        assert "stop worker" not in supervisor.events
        supervisor.press_ctrl_c()
        assert supervisor.popen.wait(60) == 0
    wait_until(lambda: not running(descendants))


def test_children_and_grandchildren_follow_a_killed_supervisor(tmp_path):
    with Supervised(tmp_path) as supervisor:
        descendants = supervisor.descendants_once_ready()
        assert len(descendants) >= 9
        supervisor.kill()
        wait_until(lambda: not running(descendants))


def test_a_service_that_was_never_ready_ends_the_supervisor(tmp_path):
    (tmp_path / "broken-worker").touch()
    with Supervised(tmp_path) as supervisor:
        assert supervisor.popen.wait(60) == 3
    assert supervisor.events == STARTS


def test_a_service_that_keeps_dying_is_restarted_ever_more_slowly(tmp_path):
    with Supervised(tmp_path) as supervisor:
        supervisor.descendants_once_ready()
        children = psutil.Process(supervisor.popen.pid).children()
        (worker,) = [child for child in children if "worker" in child.cmdline()]
        its_children = worker.children()
        (tmp_path / "broken-worker").touch()
        worker.kill()
        supervisor.wait_until(lambda: supervisor.output.count('"restarting"') >= 2)
        (tmp_path / "broken-worker").unlink()
        supervisor.wait_until((tmp_path / "ready-worker").exists)
        assert not running(its_children)
    lines = [json.loads(line) for line in supervisor.output.splitlines() if "restarting" in line]
    assert [line["delay"] for line in lines[:2]] == [0.5, 1]
    assert {line["service"] for line in lines} == {"worker"}
