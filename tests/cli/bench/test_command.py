import json
import signal
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest
from tokenizers import Tokenizer

from tailrace.cli.bench import arguments
from tailrace.cli.bench.results import BenchResults, BenchRun
from tailrace.cli.bench.workloads import WORDS
from tests.cli.bench.support import QUICK, bench, rows
from tests.support.processes import TAILRACE, Process, clean_env, free_port


def test_the_four_workloads_send_what_the_manual_says(stand_in):
    server = stand_in(per_chunk=8)
    result = bench(f"a={server.url}", "--rounds=1")
    assert result.exit_code == 0
    assert list(rows(result.stdout)) == [(w, "a") for w in ("single", "batch", "prefill", "agent")]
    sizes = [(len(body["prompt"].split()), body["max_tokens"]) for body in server.bodies[1:]]
    assert sizes[:40] == [(128, 128)] * (4 + 32) + [(2048, 8)] * 4
    assert sorted(sizes[40:]) == [(1600 + 132 * turn, 32) for turn in range(6) for _ in range(4)]
    assert len(set(server.prompts)) == len(server.prompts)

    agent = server.prompts[40:]
    assert [len({tuple(prompt.split()[:n]) for prompt in agent}) for n in (1500, 1510)] == [1, 4]
    continued = [a for a in agent if any(b.startswith(a + " ok" * 32) for b in agent)]
    assert len(continued) == 4 * 5
    assert all(body["ignore_eos"] and body["temperature"] == 0 for body in server.bodies)


def test_each_word_is_one_token_of_smollm2(smol):
    tokenizer = Tokenizer.from_file(str(smol / "tokenizer.json"))
    assert [word for word in WORDS if len(tokenizer.encode(f" {word}")) != 1] == []


def test_servers_take_turns_with_the_same_prompts_which_are_new_each_round(stand_in, tmp_path):
    a, b, file = stand_in(), stand_in(), tmp_path / "runs.json"
    both = [f"a={a.url}/", f"b={b.url}/v1/", *QUICK, "--workload=prefill", "--rounds=2"]
    assert bench(*both, "--json", file).exit_code == 0
    saved = json.loads(file.read_text())
    assert (saved["version"], saved["models"]) == (1, {"a": "first", "b": "first"})
    assert "".join(run["server"] for run in saved["runs"]) == "ababbaba"
    assert a.prompts == b.prompts
    assert len(set(a.prompts)) == 4

    bench(a.url, *QUICK)
    assert a.prompts[-1] not in b.prompts
    bench(a.url, *QUICK, "--seed", saved["runs"][0]["seed"])
    assert a.prompts[-1] == b.prompts[0]


def test_each_server_gets_its_own_model_and_key_and_all_get_the_sampling(stand_in, tmp_path):
    a, b, file = stand_in(key="sesame=="), stand_in(), tmp_path / "runs.json"
    flags = ["--model=all", "--model=b=own", "--temperature=0.8", "--top-p=0.95", "--json", file]
    result = bench(f"a={a.url}", f"b={b.url}", *QUICK, *flags, TAILRACE_BENCH_API_KEY="a=sesame==")
    assert result.exit_code == 0
    sent = [(body["model"], body["temperature"], body["top_p"]) for body in a.bodies + b.bodies]
    assert sent == [("all", 0.8, 0.95)] * 2 + [("own", 0.8, 0.95)] * 2
    assert b.authorizations == {None}
    assert "sesame" not in result.output + file.read_text()


def test_tokens_that_share_a_chunk_are_all_counted_and_share_its_time(stand_in, tmp_path):
    file = tmp_path / "runs.json"
    result = bench(f"a={stand_in(per_chunk=32, pause=0.02).url}", *QUICK, "--json", file)
    (run,) = BenchResults.load(file).runs
    assert (run.output_tokens, run.chunks) == (128, 4)
    assert run.tokens_per_second == pytest.approx(128 / run.seconds)
    assert run.first_token_p50_ms >= 20
    streaming = run.request_p50_ms - run.first_token_p50_ms
    assert run.inter_token_mean_ms == pytest.approx(streaming / 96)
    assert 0 < run.inter_token_p99_ms * 32 < run.request_p50_ms
    assert "a sent 32.0 tokens a chunk" in result.stdout


@pytest.mark.parametrize(
    ("habits", "message"),
    [
        ({"key": "other"}, "answered 401 (Wrong key: Bearer KEY); give its key with --api-key"),
        ({"models": ()}, "it lists no model"),
        ({"fault": "stops early"}, "generated 3 tokens, not 8; it must honour `ignore_eos`"),
        ({"fault": "runs on"}, "went on past 8 tokens"),
        ({"fault": "has no usage"}, "reported no usage"),
        ({"fault": "breaks off"}, "broke off"),
        ({"fault": "errs"}, "out of memory"),
        ({"fault": "babbles"}, "does not answer as OpenAI does"),
        ({"fault": "does not stream"}, "did not stream"),
    ],
)
def test_an_unfit_server_is_named_before_anything_is_written(stand_in, tmp_path, habits, message):
    file = tmp_path / "runs.json"
    file.write_text("earlier")
    result = bench(f"odd={stand_in(**habits).url}", *QUICK, "--api-key=sesame", "--json", file)
    assert result.exit_code == 1
    assert result.stderr.startswith("Error: odd: ")
    assert message in result.stderr
    assert file.read_text() == "earlier"


def test_a_wrong_port_or_path_is_explained(stand_in):
    assert "Connection refused; start the server" in bench(f"http://127.0.0.1:{free_port()}").stderr
    assert "/x/v1/models answered 404" in bench(f"{stand_in().url}/x").stderr


def test_keep_alive_comments_do_not_hide_a_stall_and_a_slow_stream_is_not_one(stand_in):
    stalled = bench(stand_in(fault="stalls").url, *QUICK, "--timeout=0.2")
    assert "sent nothing for 0.2 s" in stalled.stderr
    slow = stand_in(per_chunk=4, pause=0.035)
    assert bench(slow.url, *QUICK, "--timeout=1").exit_code == 0


def test_a_failed_workload_costs_no_other_result(stand_in, tmp_path):
    short, whole, file = stand_in(context=512), stand_in(), tmp_path / "runs.json"
    flags = ["--workload=prefill", *QUICK, "--rounds=2", "--json", file]
    result = bench(f"short={short.url}", f"whole={whole.url}", *flags)
    assert result.exit_code == 1
    assert {key: row["Rounds"] for key, row in rows(result.stdout).items()} == {
        ("prefill", "whole"): "2",
        ("single", "short"): "2",
        ("single", "whole"): "2",
    }
    (failure,) = BenchResults.load(file).failures
    assert "400 (The prompt is [31mtoo long)" in failure.message
    assert f"Error: short, prefill: {failure.message}" in result.stderr


def test_ctrl_c_keeps_the_finished_runs_and_torch_was_never_imported(stand_in, tmp_path):
    server, file = stand_in(fault="stalls", healthy_requests=2), tmp_path / "runs.json"
    command = [*TAILRACE, "bench", f"a={server.url}", *QUICK, "--rounds=2", "--json", file]
    options = {
        "env": clean_env(PYTHONPROFILEIMPORTTIME="1"),
        # A background job inherits a SIGINT that is ignored.
        "preexec_fn": lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    }
    with Process(command, tmp_path / "log", **options) as process:
        process.wait_until(lambda: len(server.bodies) == 3)
        assert len(BenchResults.load(file).runs) == 1
        process.popen.send_signal(signal.SIGINT)
        assert process.popen.wait(30) == 130
    assert list(rows(process.output)) == [("single", "a")]
    assert "Traceback" not in process.output
    imported = {line.rpartition("|")[2].strip() for line in process.output.splitlines()}
    assert imported & {"aiohttp", "numpy", "torch"} == {"aiohttp"}


def test_the_plot_has_a_point_for_each_concurrency_and_keeps_a_label_as_text(stand_in, tmp_path):
    label, file = '_<script>&"</svg>$x^$ 河', tmp_path / "plot.svg"
    a, b = stand_in(per_chunk=16), stand_in(per_chunk=16)
    sweep = ["--rounds=1", "--workload=sweep", "--concurrency=3", "--concurrency=1", "--plot", file]
    result = bench(f"{label}={a.url}", f"b={b.url}", *sweep)
    assert {workload for workload, _ in rows(result.stdout)} == {"sweep-1", "sweep-3"}
    texts = [text.text for text in ElementTree.parse(file).findall(".//{*}text")]
    assert texts[-2:] == [label, "b"]
    assert ["1", "3", "1", "3"] in (texts[start : start + 4] for start in range(len(texts)))
    assert "prefers-color-scheme: dark" in file.read_text()


def test_a_plot_without_matplotlib_is_refused_before_any_request(stand_in, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    monkeypatch.delitem(sys.modules, "tailrace.cli.bench.plot", raising=False)
    server = stand_in()
    result = bench(server.url, "--plot", tmp_path / "plot.svg")
    assert result.exit_code == 1
    assert "install Tailrace with its `plot` extra" in result.stderr
    assert not server.authorizations


@pytest.mark.parametrize(
    "wrong",
    [
        ["127.0.0.1:1"],
        ["b=http://127.0.0.1:99999"],
        ["b\x1b=http://127.0.0.1:1"],
        ["b=http://me:sesame@127.0.0.1:1"],
        ["a=http://127.0.0.1:1"],
        ["--api-key=typo=sesame"],
        ["--api-key=open sesame"],
        ["--model=typo=m"],
        ["--rounds=0"],
        ["--timeout=nan"],
        ["--json=same", "--plot=same"],
    ],
    ids=str,
)
def test_a_wrong_argument_is_refused_before_any_request(stand_in, wrong):
    server = stand_in()
    result = bench(f"a={server.url}", *wrong)
    assert result.exit_code == 2
    assert "sesame" not in result.output
    assert not server.authorizations


def test_a_file_that_cannot_be_written_is_refused_before_any_request(stand_in, tmp_path):
    server = stand_in()
    result = bench(server.url, "--json", tmp_path / "missing/runs.json")
    assert result.exit_code == 1
    assert "Cannot write" in result.stderr
    assert not server.authorizations


def test_the_manual_has_every_flag_and_field():
    docs = Path(__file__).parents[3] / "docs"
    manual = (docs / "operating.md").read_text() + (docs / "configuration.md").read_text()
    flags = [name for parameter in arguments.bench.params[1:] for name in parameter.opts]
    names = [*flags, *BenchResults.__struct_fields__, *BenchRun.__struct_fields__]
    assert [name for name in names if f"`{name}" not in manual] == []
