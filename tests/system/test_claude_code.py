"""The real Claude Code, set up as docs/clients.md says, against a scripted model."""

import importlib.util
import json
from itertools import pairwise
from pathlib import Path

import pytest
from PIL import Image

from tests.support.agents import AgentServer, calls

SDK = importlib.util.find_spec("claude_agent_sdk")
pytestmark = [
    pytest.mark.skipif(not SDK, reason="needs claude-agent-sdk"),
    pytest.mark.timeout(900),
]


def read(*names):
    return calls(*(("Read", {"file_path": name}) for name in names))


# Each cue reaches the prompt only if the step before it has worked.
SCRIPTS = {
    "[task]": read("gauge.txt"),
    "[gauge]": read("chart.png", "survey.pdf"),
    "You cannot see it": calls(("ToolSearch", {"query": "select:WebSearch"})),
    "You can now call this": calls(("WebSearch", {"query": "river levels"})),
    "only Anthropic's servers": read("north.log", "south.log"),
    "[south]": read("east.log", "west.log"),
    "[correction]": calls(
        ("Edit", {"file_path": "gauge.txt", "old_string": "level = 3", "new_string": "depth = 4"})
    ),
    "has been updated": "The gauge is put right.",
    "create a detailed summary": "<summary>What is left: [correction]</summary>",
    "[question]": "I was shown nothing.",
}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with AgentServer(tmp_path_factory.mktemp("claude"), SCRIPTS) as server:
        for name in ("chart.png", "survey.pdf"):
            Image.new("RGB", (40, 30), "teal").save(server.project / name)
        yield server


def claude(server, task):
    """Claude Code's answer, and what the server logged of its requests."""
    before = len(server.logged("status"))
    run = server.run(
        Path(SDK.origin).parent / "_bundled/claude",
        server.documented("Claude Code", "sh"),
        *("--print", task, "--output-format", "json", "--max-turns", "12"),
        *("--allowedTools", "Edit,WebSearch"),
        DISABLE_TELEMETRY="1",
        DISABLE_ERROR_REPORTING="1",
        DISABLE_AUTOUPDATER="1",
    )
    assert run.returncode == 0, run.stdout + run.stderr
    return json.loads(run.stdout)["result"], server.logged("status")[before:]


def test_task_outlasts_an_image_a_pdf_a_web_search_and_a_full_context(server):
    gauge = server.project / "gauge.txt"
    gauge.write_text("[gauge]\nlevel = 3\n")
    # Claude Code underrates the tokens of these, so it is the server that finds the context full.
    for name, lines in {"north": 84, "south": 84, "east": 113, "west": 113}.items():
        (server.project / f"{name}.log").write_text(f"[{name}]\n" + ("ꙮ" * 43 + "\n") * lines)

    answer, requests = claude(server, "[task]")

    assert (answer, gauge.read_text()) == ("The gauge is put right.", "[gauge]\ndepth = 4\n")
    errors = [request.get("error") for request in requests]
    assert set(errors) == {None, "unsupported_parameter", "context_length_exceeded"}
    before = requests[: errors.index("context_length_exceeded")]
    turns = [request for request in before if "cached_tokens" in request]
    assert len(turns) == 6
    for earlier, later in pairwise(turns):  # Not even the loading of a tool changes the prefix.
        assert later["cached_tokens"] > earlier["prompt_tokens"] - 32
    seen = "".join(job["prompts"][0] for job in server.logged("prompts"))
    assert "[An image is left out here" in seen
    assert "[A document is left out here" in seen


def test_question_about_an_image_is_refused_in_words_that_claude_code_recovers_from(server):
    answer, requests = claude(server, "[question] @chart.png")
    assert answer == "I was shown nothing."
    assert [request.get("error") for request in requests] == ["unsupported_content", None]
