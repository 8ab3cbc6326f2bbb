"""`make test-gpu` and the bundle's commands: the whole path of their reports, on a CPU."""

import contextlib
import os
import re
import shutil
import socket
import subprocess
from pathlib import Path

import psutil
import pytest

from tests.deploy.environments import ROOT
from tests.support.card import checks, profiler, runner, targets
from tests.support.card.__main__ import main
from tests.support.card.report import Report, redact
from tests.support.card.trial import Trial
from tests.support.processes import wait_until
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
    monkeypatch.setattr(runner, "ROOT", tmp_path)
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


@pytest.fixture
def no_nvcc(monkeypatch):
    monkeypatch.setattr(checks, "_is_installed", lambda name: False)


@pytest.mark.usefixtures("no_nvcc")
def test_bench_measures_and_profiles_each_target_of_a_server(tmp_path):
    assert main(["bench", "--device=cpu", "--only=smol", f"--out={tmp_path / 'new'}"]) == 0
    report = (tmp_path / "new/gpu-bench.md").read_text()
    goals = re.findall(r"^- measured: Smol.*\. [\d,.]+ .*the target of (\S+)", report, re.M)
    assert goals == ["650", "7,000", "22", "1,400", "90"]
    assert len(re.findall(r"^- measured: Profile .* lies between kernels", report, re.M)) == 5


@pytest.mark.usefixtures("no_nvcc")
def test_bench_measures_the_host_tiers_copies(tmp_path):
    assert main(["bench", "--device=cpu", "--only=copies", f"--out={tmp_path}"]) == 0
    figures = r"^- measured: .* [\d.]+ GB/s to the host .* to the device; .* [\d.]+ meanwhile"
    assert re.search(figures, (tmp_path / "gpu-bench.md").read_text(), re.M)


@pytest.mark.usefixtures("no_nvcc")
def test_served_tokens_are_transformers_own(tmp_path):
    arguments = ["tests", "--device=cpu", "--tests=", "--serve=--threads 1", f"--out={tmp_path}"]
    assert main(arguments) == 0
    assert float(re.search(r"Worst: (\S+)", (tmp_path / "gpu-tests.md").read_text())[1]) < 0.1


def test_process_that_outlasts_the_deadline_ends_with_its_children_and_keeps_its_output(tmp_path):
    with runner.Runner(Report(tmp_path / "report.md"), "cpu", seconds=1) as limited:
        passed, output = limited.run(["sh", "-c", "sleep 600 & echo $!; wait"])
        assert limited.run(["true"]) == (False, "[not run: no time was left]")
    child, verdict = output.split(maxsplit=1)
    assert not passed
    assert verdict.startswith("[out of time")
    with contextlib.suppress(psutil.NoSuchProcess):
        wait_until(lambda: psutil.Process(int(child)).status() == psutil.STATUS_ZOMBIE, 10)


@pytest.mark.parametrize(
    ("server", "card", "goals"),
    [
        ("smol", "NVIDIA H200", [650, 7000, 22, 1400, 90]),
        ("smol", "NVIDIA H100 80GB HBM3", [455, 4900, 22, 980, 90]),
        ("qwen", "NVIDIA H200", [4.41]),
        ("qwen", "NVIDIA L4", [6.3]),
        ("llama-fp8", "NVIDIA H200", [19518]),
    ],
)
def test_only_targets_of_decoding_follow_the_cards_bandwidth(server, card, goals):
    assert [each.goal(card) for each in targets.SERVERS[server].targets] == pytest.approx(goals)


def test_profile_counts_as_idle_only_the_time_in_which_no_kernel_runs():
    spans = [("b", 110, 40), ("a", 0, 100), ("a", 20, 10), ("a", 190, 10)]
    events = [{"cat": "kernel", "name": name, "ts": ts, "dur": dur} for name, ts, dur in spans]
    text = profiler.summary([*events, {"cat": "cuda_runtime"}], 2, "cuda")
    assert "100 us and 2 kernels. 25.0% of it lies between kernels, 20.0% in gaps" in text
    assert text.splitlines()[-2].split() == ["55.0", "1.5", "20.0", "a"]


def test_trial_goes_on_past_a_choice_that_raises_and_marks_one_that_differs(capsys):
    trial = Trial("cpu")
    x = trial.random(4)
    choices = {"old": lambda: x, "broken": lambda: 1 / 0, "wrong": lambda: -x, "new": x.clone}
    assert list(trial.compare("case", choices)) == ["old", "wrong", "new"]
    assert re.findall(r"^  (\w+).*FAILED", capsys.readouterr().out, re.M) == ["broken", "wrong"]
    assert trial.failures == 2


def test_report_says_why_torch_cannot_use_the_card(tmp_path, monkeypatch):
    monkeypatch.setattr(checks, "_NAME_CARDS", "raise SystemExit('The driver is too old')")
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
