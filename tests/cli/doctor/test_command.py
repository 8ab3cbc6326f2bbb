"""The command itself, and what it does with a check that goes wrong."""

import json
from unittest.mock import Mock

import pytest
from click.testing import CliRunner

from tailrace.cli.doctor import command
from tailrace.cli.doctor.runner import Check, CheckRunner, Finding
from tailrace.cli.main import main
from tests.cli.support import tailrace
from tests.support.processes import free_port

CHECKS = """
import os, signal, time
import structlog
from tailrace.cli.doctor.runner import Finding, MoreTime

def fine(values):
    yield Finding("ok", "fine")

def dies(values):
    yield Finding("ok", "so far")
    print("last words", flush=True)
    os.kill(os.getpid(), signal.SIGKILL)

def hangs(values):
    yield MoreTime(-59.9)
    time.sleep(60)

def leaks(values):
    raise ValueError(f"{values['redis_url']} se/same {values['api_keys']} \\x1b[2J")

def logs(values):
    structlog.get_logger().warning("slow", reason="a cause (x; y); a remedy")
    for _ in range(2):
        structlog.get_logger().warning("odd", count=2)
    return []
"""


@pytest.fixture
def doctor(tmp_path, monkeypatch):
    (tmp_path / "checks.py").write_text(CHECKS)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=":")
    monkeypatch.setattr("tailrace.logs.configure_logging", Mock())

    def run(checks, *arguments, columns=1000):
        monkeypatch.setattr(command, "CHECKS", checks)
        words = ["doctor", "--check-timeout=60", *arguments]
        return CliRunner().invoke(main, words, env={"COLUMNS": str(columns)})

    return run


def check(name, **options):
    return Check(name, f"checks:{name}", f"mend {name}", **options)


def test_a_sound_machine_passes_and_is_left_as_it_was(tmp_path, smol):
    where = ["--port", free_port(), "--data-dir", tmp_path / "data", "--device", "cpu"]
    result = tailrace("doctor", "--json", "--model", smol, "--threads", 1, *where)
    report = json.loads(result.stdout)
    assert (result.returncode, report["ok"], result.stderr) == (0, True, "")
    said = {x["check"]: x["message"] for x in report["findings"] if x["status"] == "ok"}
    assert said.keys() == {
        "redis",
        "data",
        "port",
        "torch",
        "machine",
        "kernels",
        "parity",
        "model",
    }
    assert "attention, experts, adapters, DeltaNet, Mamba-2, sampling, replay" in said["parity"]
    assert "256.6 MiB" in result.stdout
    assert not list(tmp_path.iterdir())


def test_a_broken_torch_fails_and_the_other_checks_still_run(doctor, tmp_path):
    (tmp_path / "torch.py").write_text("raise OSError('libtorch.so: cannot open')")
    result = doctor(command.CHECKS, f"--port={free_port()}", f"--data-dir={tmp_path}")
    assert (result.exit_code, result.stderr) == (1, "")
    assert "ok       redis" in result.stdout
    assert "libtorch.so: cannot open\n                  Remedy: install PyTorch" in result.stdout
    assert "skipped  kernels" in result.stdout
    assert "1 problem would stop `tailrace serve`" in result.stdout


def test_checks_go_on_after_one_that_dies_or_hangs_and_warnings_do_not_fail(doctor):
    checks = [check("dies"), check("fine", needs="dies"), check("hangs"), check("logs")]
    result = doctor(checks, "--json")
    assert result.exit_code == 0
    found = [tuple(finding.values()) for finding in json.loads(result.stdout)["findings"]]
    assert "signal 9" in found[1][2]
    assert found == [
        ("dies", "ok", "so far", None),
        ("dies", "warning", found[1][2].partition(": ")[0] + ": last words", "mend dies"),
        ("fine", "skipped", "Needs the dies check to pass", None),
        ("hangs", "warning", "The check gave no answer in 0.1 s", found[3][3]),
        ("logs", "warning", "Slow: a cause (x; y)", "a remedy"),
        ("logs", "warning", "Odd (count=2)", "mend logs"),
    ]


def test_a_narrow_terminal_loses_no_word_and_ctrl_c_is_no_failure(doctor, monkeypatch):
    def run(*_):
        yield Finding("warning", "Only the smallest models fit in this memory", "free some")
        raise KeyboardInterrupt

    monkeypatch.setattr(CheckRunner, "run", run)
    result = doctor([check("fine")], columns=30)
    assert result.exit_code == 130
    assert result.output.splitlines() == [
        "warning  fine",
        "  Only the smallest models fit",
        "  in this memory",
        "  Remedy: free some",
    ]


def test_a_crash_quotes_no_secret_and_no_escape(doctor):
    secrets = ["--redis-url=redis://me:se%2Fsame@127.0.0.1:1", "--api-key=samekey"]
    result = doctor([check("leaks", crash="failure")], *secrets)
    assert result.exit_code == 1
    assert "redis://me:***@127.0.0.1:1 *** ('***',) \\x1b[2J" in result.output
