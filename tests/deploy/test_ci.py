""".ci/run, on a PATH where whatever installs or builds is a stand-in that notes its arguments."""

import shutil
import subprocess
import sys

import pytest

from tests.deploy.environments import ROOT
from tests.support.processes import clean_env


@pytest.fixture
def ci(tmp_path):
    def ci(**programs):
        (folder := tmp_path / "bin").mkdir()
        for name in ("bash", "dirname", "env", "ln", "mkdir", "rm"):
            (folder / name).symlink_to(shutil.which(name))
        # grep finds no Ubuntu, unless a test says so.
        usual = {"make": "", "apt_get": "", "micromamba": "", "sudo": '"$@"', "grep": "false"}
        for name, body in (usual | programs).items():
            if body is not None:
                program = folder / name.replace("_", "-")
                program.write_text(f'#!/bin/sh\necho {program.name} "$@" >> calls\n{body}\n')
                program.chmod(0o755)
        script = shutil.copytree(ROOT / ".ci", tmp_path / ".ci") / "run"
        result = subprocess.run(script, env={"PATH": str(folder)}, capture_output=True, text=True)
        return result, (tmp_path / "calls").read_text()

    return ci


def test_tools_from_an_earlier_run_get_what_they_lack(ci, tmp_path):
    (tmp_path / ".tools/conda-meta").mkdir(parents=True)
    (tmp_path / ".tools/bin").mkdir()
    for name in ("aichat", "docker-compose", "valkey-server", "redis-server"):
        (tmp_path / ".tools/bin" / name).touch(0o755)
    result, calls = ci(make='[ "$2" != test ] || [ "$TEST_NO_SKIPS" ]')
    assert (result.returncode, result.stderr) == (0, "")
    assert "micromamba install" in calls
    assert "-c conda-forge actionlint kubernetes-helm prometheus\n" in calls
    assert " redis-server chromium " in calls  # Valkey's alias does not stand in for Redis.


def test_ubuntu_uses_chrome_and_never_the_snap(ci, tmp_path):
    result, calls = ci(grep="true", google_chrome="")
    assert result.returncode == 0
    assert "micromamba create" in calls
    assert not {"chromium", "google-chrome"} & set(calls.split())
    assert (tmp_path / ".tools/bin/chromium").resolve().name == "google-chrome"


@pytest.mark.parametrize(
    ("programs", "error"),
    [
        ({"micromamba": None}, "need micromamba"),
        ({"grep": "true"}, "need Google Chrome"),
        ({"make": '[ "$2" != install ]'}, ""),
        ({"make": '[ "$2" != test ]'}, ""),
        ({"micromamba": "false"}, ""),
    ],
)
def test_any_step_that_fails_fails_the_run(ci, programs, error):
    result, _ = ci(**programs)
    assert result.returncode
    assert error in result.stderr


def test_only_missing_hardware_excuses_a_skip(tmp_path):
    (tmp_path / "test_module.py").write_text("import pytest\npytest.importorskip('absent')")
    (tmp_path / "test_two.py").write_text(
        "import pytest\n"
        "def test_card(): pytest.skip('needs an NVIDIA GPU')\n"
        "@pytest.mark.skip(reason='needs helm')\n"
        "def test_chart(): pass\n"
    )
    options = ["-p", "tests.support.skips", "--continue-on-collection-errors"]
    env = clean_env(TEST_NO_SKIPS="1", PYTEST_DISABLE_PLUGIN_AUTOLOAD="1", PYTHONPATH=str(ROOT))
    command = [sys.executable, "-m", "pytest", *options]
    result = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)
    assert "1 skipped, 2 errors" in result.stdout
    assert "needs helm. TEST_NO_SKIPS forbids that" in result.stdout
