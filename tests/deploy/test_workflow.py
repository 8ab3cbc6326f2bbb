"""The GitHub Actions workflow, which is only read here."""

import shutil
import subprocess

import pytest
import yaml

from tests.deploy.environments import ROOT

WORKFLOW = ROOT / ".github/workflows/ci.yml"


@pytest.mark.skipif(not shutil.which("actionlint"), reason="needs actionlint")
def test_actionlint_finds_nothing():
    result = subprocess.run(["actionlint", WORKFLOW], cwd=ROOT, capture_output=True, text=True)
    assert (result.returncode, result.stdout + result.stderr) == (0, "")


def test_workflow_runs_the_checks_and_builds_every_image_with_no_right_to_write():
    workflow = yaml.safe_load(WORKFLOW.read_text())
    jobs = workflow["jobs"]
    assert workflow["permissions"] == {"contents": "read"}
    assert not any("permissions" in job for job in jobs.values())
    assert jobs["test"]["steps"][-1]["run"] == ".ci/run"
    images = {file.stem for file in ROOT.glob("deploy/*.Dockerfile")}
    assert set(jobs["image"]["strategy"]["matrix"]["image"]) == images
