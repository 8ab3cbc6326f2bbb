"""The real Codex, set up as docs/clients.md says, against a model that recites its part."""

import itertools
import json

import pytest
from PIL import Image

from tests.support.agents import AgentServer, calls

codex_cli_bin = pytest.importorskip("codex_cli_bin")


def shell(command):
    return "exec_command", {"cmd": command}


def flood(first, count):
    """Outputs of 10,000 digits. Each digit is a token, and Codex takes it for a quarter of one."""
    return calls(*(shell(f"head -c {first + 137 * i} digits.txt") for i in range(count)))


def patch(name):
    return f"*** Begin Patch\n*** Add File: {name}\n+patched\n*** End Patch\n"


PROGRAM = f"""await tools.apply_patch({json.dumps(patch("scripted.txt"))});
text((await tools.exec_command({{cmd: "cat cipher.txt"}})).output);"""

# Each cue is in the prompt only if the step before it has worked. The last one present counts.
SCRIPTS = {
    "Mend the greeting": calls(shell("cat greeting.txt")),
    "Helo, wrold": calls(("view_image", {"path": "logo.png"})),
    "You cannot see it": calls(shell("sed -i 's/H.*d/Hello, world/' greeting.txt; cat stamp.txt")),
    "STAMP-OF-THE-EDIT": flood(11_000, 16),  # Past the limit at which Codex compacts.
    "Dump the figures": flood(15_000, 6),  # Past the context, but not that limit.
    "CONTEXT CHECKPOINT COMPACTION": "Everything is finished but the report.",
    "Another language model started": "All done.",
    "Write a program": calls(("exec", {"input": PROGRAM})),
    "CIPHER-OF-THE-PROGRAM": "The program ran.",
    "Look for helpers": calls(("tool_search", {"query": "resume agent", "limit": 1})),
    "You can now call this": calls(("multi_agent_v1__resume_agent", {"id": "nobody"})),
    "invalid agent id": calls(("apply_patch", {"input": patch("freeform.txt")})),
    "A freeform.txt": "The patch is in.",
}
# Under its built-in names, Codex has a grammar for a tool, and so one for the whole turn.
NAMES = ("exec", "tool_search", "multi_agent_v1__resume_agent", "apply_patch")
FORCED = ['\n{"name": "', '{"input": "', *(f'{name}", "arguments": ' for name in NAMES)]
FORCED += [r'{"input": "*** Begin Patch\n*** ', r"Add File: freeform.txt\n+", "*** End Patch"]
FILES = {
    "greeting.txt": "Helo, wrold\n",
    "stamp.txt": "STAMP-OF-THE-EDIT\n",
    "cipher.txt": "CIPHER-OF-THE-PROGRAM\n",
    "digits.txt": "0123456789" * 2000,
}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with AgentServer(tmp_path_factory.mktemp("codex"), SCRIPTS, FORCED) as server:
        (server.home / ".codex").mkdir()
        (server.home / ".codex/config.toml").write_text(server.documented("Codex", "toml"))
        for name, text in FILES.items():
            (server.project / name).write_text(text)
        Image.new("RGB", (32, 32), "teal").save(server.project / "logo.png")
        yield server


def codex(server, *arguments):
    """Returns how it ended, and its requests. Its sandbox needs rights that CI may not have."""
    before = len(server.logged("status"))
    run = server.run(
        codex_cli_bin.bundled_codex_path(),
        server.documented("Codex", "sh"),
        *("exec", "--skip-git-repo-check", "--sandbox", "danger-full-access", *arguments),
    )
    requests = server.logged("status")[before:]
    assert {(r["route"], int(r["status"])) for r in requests} == {("/v1/responses", 200)}, (
        run.stderr
    )
    return run, requests


def test_codex_reads_a_file_and_an_image_edits_and_goes_on_after_an_overflow(server):
    run, requests = codex(server, "Mend the greeting")
    assert (run.returncode, run.stdout) == (0, "All done.\n"), run.stderr[-3000:]
    assert (server.project / "greeting.txt").read_text() == "Hello, world\n"
    assert {request.get("error") for request in requests} == {None, "context_length_exceeded"}
    first, second = requests[:2]
    assert int(second["cached_tokens"]) > 0.99 * int(first["prompt_tokens"])


def test_codex_compacts_on_the_next_message_after_an_overflow_that_it_did_not_foresee(server):
    run, requests = codex(server, "Dump the figures")
    assert "ran out of room" in run.stderr
    assert [request.get("error") for request in requests] == [None, "context_length_exceeded"]
    run, _ = codex(server, "resume", "--last", "Go on")
    assert (run.returncode, run.stdout) == (0, "All done.\n"), run.stderr[-3000:]


@pytest.mark.parametrize(
    ("model", "task", "answer", "made"),
    [
        ("gpt-6.2-sol", "Write a program", "The program ran.", "scripted.txt"),
        ("gpt-5.5", "Look for helpers", "The patch is in.", "freeform.txt"),
    ],
    ids=["additional tools", "tool search"],
)
def test_codex_works_under_its_built_in_model_names(server, model, task, answer, made):
    run, requests = codex(server, "--model", model, task)
    assert (run.returncode, run.stdout) == (0, f"{answer}\n"), run.stderr[-3000:]
    assert (server.project / made).read_text() == "patched\n"
    for earlier, later in itertools.pairwise(requests):
        assert int(later["cached_tokens"]) > 0.99 * int(earlier["prompt_tokens"])
