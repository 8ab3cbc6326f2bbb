"""`make test-gpu`: its refusal, and the whole path of its report on a CPU."""

import os
import re
import shutil
import socket
import subprocess
from pathlib import Path

from tests.deploy.environments import ROOT
from tests.support.card import checks
from tests.support.card.__main__ import main
from tests.support.card.report import Report, redact
from tests.support.scripted import scripted_checkpoint
from tests.worker.scripts import HERMES

CRASHING = """
import os

def test_before():
    pass

def test_fault():
    os._exit(9)
"""
FAILING = """
import os

def test_wrong():
    assert not os.environ["HF_TOKEN"], os.path.expanduser("~/model")

def test_right():
    pass
"""


def test_without_a_card_it_says_so_and_fails_before_installing_anything(tmp_path):
    shutil.copy(ROOT / "Makefile", tmp_path)
    (tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho 'No devices were found'; exit 6\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    env = {"PATH": f"{tmp_path}:{os.environ['PATH']}"}
    result = subprocess.run(["make", "test-gpu"], cwd=tmp_path, env=env, capture_output=True)
    assert result.returncode
    assert b"needs an NVIDIA GPU" in result.stderr
    assert sorted(path.name for path in tmp_path.iterdir()) == ["Makefile", "nvidia-smi"]


def test_report_goes_on_past_failures_and_holds_every_outcome(tmp_path, monkeypatch):
    model = scripted_checkpoint(tmp_path / "model", {"France is": " Paris."}, **HERMES)
    monkeypatch.setenv("HF_TOKEN", "open-sesame")
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    monkeypatch.setattr(checks, "ROOT", tmp_path)
    (tmp_path / "test_a.py").write_text(CRASHING)
    (tmp_path / "test_b.py").write_text(FAILING)
    path = tmp_path / "report.md"
    arguments = ["--device=cpu", f"--model={model}", f"--report={path}", "--tests=."]
    arguments += ["--serve=--quantize int3", "--serve=--threads 1 --dtype float32"]
    assert main([*arguments, "--bench=--workload single --requests 1 --rounds 1"]) == 1

    report = path.read_text()
    assert report.startswith("# Tailrace GPU report, format 1: 3 failed, on cpu")
    assert re.findall(r"^- (\w+):", report, re.M) == ["FAILED", "FAILED", "FAILED", "passed"]
    for expected in [
        r"\ntorch \d",
        r"test_before PASSED.*\n.*test_fault \n\[exit status 9\]",
        "test_b.py. 1 failed, 1 passed",
        "AssertionError: ~/model",
        "not 'int3'",
        "not of the GPU kernels",
        "France is: ' Paris",
        r"single, tailrace: [\d.,]+ tokens/s",
        "model loaded",
    ]:
        assert re.search(expected, report), expected
    assert "sesame" not in report
    assert str(Path.home()) not in report


def test_report_says_why_torch_cannot_use_the_card(tmp_path, monkeypatch):
    monkeypatch.setattr(checks, "_COUNT_CARDS", "raise SystemExit('The driver is too old')")
    assert main([f"--report={tmp_path / 'report.md'}"]) == 1
    report = (tmp_path / "report.md").read_text()
    assert "1 failed, on cuda" in report
    assert "The driver is too old" in report


def test_file_whose_tests_were_all_skipped_is_not_said_to_have_passed(tmp_path):
    Report(tmp_path / "report.md").add("test_two_cards.py", "", True, "3 skipped in 1s")
    assert "- skipped: test_two_cards.py" in (tmp_path / "report.md").read_text()


def test_secrets_and_names_are_left_out(monkeypatch):
    for name, value in {"HOME": "/home/ada", "USER": "ada", "MY_API_KEY": "first1,second"}.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(socket, "gethostname", lambda: "engine")
    text = (
        f"{ROOT}/a.py /home/ada/b pytest-of-ada engine:12 adapter second hf_{'x' * 34} "
        "redis://me:word@host https://host/file?Signature=abc hf_overrides"
    )
    assert redact(text) == (
        "<checkout>/a.py ~/b pytest-of-<user> <host>:12 adapter <secret> <secret> "
        "redis://<secret>@host https://host/file?<secret> hf_overrides"
    )
