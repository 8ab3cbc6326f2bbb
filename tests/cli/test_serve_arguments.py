"""`serve` takes several models, vLLM's flags, and a file of flags."""

import codecs
import os
import re
import shlex
from pathlib import Path

import click
import pytest
from structlog.testing import capture_logs

from tailrace.cli.main import serve
from tailrace.cli.serve.vllm_flags import BY_NAME, SAME, SHORT, TABLE, Fate, Takes

CONFIG = """\
# As vLLM reads it, but for the last key.
port: 8001
api-key: [0123, sesame]
max_model_len: 8k
trust-remote-code: yes
enable-prefix-caching: false
speculate: off
revision:
models:
  org/chat: &chat
    served-model-name: [1.10, chât]
    max-model-len: auto
    hf-overrides: {rope_scaling: {factor: 4.0}}
  org/other:
    <<: *chat
    served-model-name: other
  org/embed:
"""


@pytest.fixture(autouse=True)
def bare_environment(monkeypatch, tmp_path):
    kept = {k: v for k, v in os.environ.items() if not k.startswith(("TAILRACE_", "VLLM_"))}
    monkeypatch.setattr(os, "environ", kept)
    monkeypatch.chdir(tmp_path)


def plan(line):
    return serve.make_context("serve", shlex.split(line)).params["plan"]


def problems(line):
    with pytest.raises(click.UsageError) as refusal:
        plan(line)
    return [x.strip() for x in refusal.value.format_message().splitlines()[1:]]


def logged(line):
    with capture_logs() as lines:
        plan(line).adopt()
    return {line["event"].partition(":")[0]: line["log_level"] for line in lines}


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        (
            "--served-model-name a b -tp 2",
            "--served-name a --served-name b --tensor-parallel-size 2",
        ),
        (
            "-tp 16 -n 2 -r 1 --master_addr a --master-port 7 --headless",
            "--tensor-parallel-size 16 --nnodes 2 --node-rank 1 --master-addr a --master-port 7 "
            "--headless true",
        ),
        ("-tp=2 --max_num_seqs=4", "--tensor-parallel-size 2 --max-sequences 4"),
        ("--tensor-parallel 2 --trust-remote", "--tensor-parallel-size 2 --trust-remote-code"),
        ("--max-model-len 8k", "--max-model-len 8000"),
        ("--max-model-len 8K", "--max-model-len 8192"),
        ("--max-model-len 32.3k", "--max-model-len 32300"),
        ("--max-model-len -1", ""),
        ("--dtype half --model-impl vllm", "--dtype float16 --model-impl auto"),
        ("--kv-cache-dtype fp8_e4m3", "--kv-cache-dtype fp8"),
        ("--gpu-memory-utilization .85", "--device-memory 85%"),
        ("--kv-cache-memory-bytes 2G", "--kv-cache-size 2GiB"),
        ("--kv-offloading-size 1.5 --kv-offloading-backend native", "--host-cache-size 1536MiB"),
        ("--swap-space 0", "--host-cache-size 0"),
        ("--api-key a b --api-key c", "--api-key=a --api-key=b --api-key=c"),
        ("""--allowed-origins '["https://a.example"]'""", "--cors-origin https://a.example"),
        ("--no-trust-remote-code", "--trust-remote-code false"),
        ("-q fp8", "--quantize fp8"),
        ("-q awq_marlin -pp 1 -O3 -cc.mode=3 --no-enforce-eager --no-enable-sleep-mode", ""),
        (
            """--enable-lora --lora-modules a=x '{"name": "b", "path": "y=z"}'""",
            "--lora a=x --lora b=y=z",
        ),
        ("--limit-mm-per-prompt.image 0", "--language-model-only"),
        ("--limit-mm-per-prompt image=0,video=0", "--language-model-only"),
        ("""--limit-mm-per-prompt '{"video": 0}'""", ""),
        ("""--speculative-config '{"method": "ngram"}'""", "--speculate ngram"),
        ("--speculative-config.model org/small", "--draft-model org/small"),
        (
            """--override-generation-config '{"top_k": -1, "max_new_tokens": 9}'""",
            """--default-sampling '{"top_k": 0}' --max-output-tokens 9""",
        ),
        (
            """--rope-scaling '{"factor": 4}' --hf-overrides.a.b+ x,y""",
            """--hf-overrides '{"rope_scaling": {"factor": 4}, "a": {"b": ["x", "y"]}}'""",
        ),
    ],
)
def test_vllms_spelling_gives_the_settings_of_ours(theirs, ours):
    assert plan(f"m {theirs}").models == plan(f"--model m {ours}").models


def test_size_of_a_disk_cache_reaches_only_the_models_that_have_one(tmp_path):
    (file := tmp_path / "flags").write_text("models: {a: {disk-cache: kv}}")
    models = plan(f"a b --disk-cache-size 1GiB --config {file}").models
    assert [each.get("disk_cache_size") for each in models] == [2**30, None]


@pytest.mark.parametrize(
    ("line", "values"),
    [
        ("", {}),
        ("--model a --model -b", {"model": "-b"}),
        ("--trust-remote-code m", {"model": "m", "trust_remote_code": True}),
        ("--no-auth false", {"no_auth": False}),
        ("--api-key k --model m", {"model": "m", "api_keys": ("k",)}),
        ("--api-key --x7_Q", {"api_keys": ("--x7_Q",)}),
        ("--api-key k l --model m", {"model": "m", "api_keys": ("k", "l")}),
        ("--stream-interval 1.0", {"stream_interval": 1}),
        ("--stream-interval 0", {"stream_interval": 0}),
        ("""--hf-overrides '{"a": 1}' --hf-overrides '{"b": 2}'""", {"hf_overrides": {"b": 2}}),
    ],
)
def test_our_flags_keep_their_meaning(line, values):
    assert plan(line).models == [values]


def test_all_refusals_come_at_once_each_with_its_remedy():
    found = problems(
        "m -pp 2 --stream-interval 10 --tokenizer t --max-num-seq5 4 --waterwheel a b --port x "
        "--ssl-cert-reqs 2 -q bitsandbytes --host 0.0.0.0 --dtype"
    )
    expected = [
        "^--pipeline-parallel-size: .*--tensor-parallel-size",
        "^--stream-interval: It is in seconds",
        "^--tokenizer: Leave it out",
        "did you mean --max-num-seqs",
        "^--waterwheel: .*no such flag",
        "^--port: expected a port",
        "^--ssl-cert-reqs: .*reverse proxy",
        "^--quantization: .*use `--quantize`",
        "^--dtype: It needs a value",
        "--no-auth",
    ]
    assert all(re.search(*pair) for pair in zip(expected, found, strict=True)), found


def test_no_flag_of_the_table_is_dropped_in_silence():
    assert sum(len(flags.names) for flags in TABLE) == len(BY_NAME)
    assert set(SHORT.values()) <= {*BY_NAME, *SAME}
    for name, flags in BY_NAME.items():
        line = f"m --{name} {'' if flags.names[name] is Takes.NONE else 7}"
        if flags.fate is Fate.REFUSED:
            assert problems(line) == [f"--{name}: {flags.advice}"]
        elif flags.fate is not Fate.KEPT:
            try:
                levels = logged(line)
            except click.UsageError:
                continue
            assert levels == {f"--{name}": "warning" if flags.fate is Fate.DIFFERS else "info"}


@pytest.mark.parametrize(
    "line",
    [
        "--api-key sesame m",
        "m --api-key 'open sesame'",
        "m --api-keys sesame",
        "m --api-key é sesame",
    ],
)
def test_a_doubtful_key_is_refused_and_not_repeated(line):
    (problem,) = problems(line)
    assert problem.startswith("--api-key")
    assert "sesame" not in problem


def test_a_token_goes_to_the_environment():
    assert logged("m --hf-token secret") == {"--hf-token": "info"}
    assert os.environ["HF_TOKEN"] == "secret"


@pytest.mark.parametrize(
    ("flags", "keys"),
    [
        ("", ("sesame",)),
        ("--host 0.0.0.0", ("sesame",)),
        ("--api-key k", ("k",)),
        ("--no-auth", ()),
    ],
)
def test_vllms_variable_is_the_key_unless_a_flag_says_otherwise(flags, keys):
    os.environ["VLLM_API_KEY"] = "sesame"
    assert serve.make_context("serve", ["m", *flags.split()]).params["api_keys"] == keys


@pytest.mark.parametrize(
    "content",
    [
        CONFIG.encode(),
        codecs.BOM_UTF8 + CONFIG.replace("\n", "\r\n").encode(),
        f"---\n{CONFIG}".encode("utf-16"),
    ],
    ids=["plain", "windows", "utf-16"],
)
def test_a_file_gives_shared_flags_and_each_models_own_as_they_are_written(content):
    Path("flags.yaml").write_bytes(content)
    shared = {"port": 8001, "api_keys": ("0123", "sesame"), "trust_remote_code": True}
    shared["speculate"] = "off"
    chat = shared | {"hf_overrides": {"rope_scaling": {"factor": 4.0}}}
    assert plan("--config flags.yaml").models == [
        chat | {"model": "org/chat", "served_names": ("1.10", "chât")},
        chat | {"model": "org/other", "served_names": ("other",)},
        shared | {"model": "org/embed", "max_model_len": 8000},
    ]
    assert logged("--config=flags.yaml")["--no-enable-prefix-caching"] == "warning"


def test_a_models_flags_outrank_the_line_then_the_file_then_the_variables():
    Path("f").write_text(
        "model: x\napi-key: [a]\nthreads: 2\nlease: 2\nmodels:\n  m:\n    port:\n    threads: 4\n"
    )
    os.environ |= {"TAILRACE_CONFIG": "f", "TAILRACE_LEASE": "1", "TAILRACE_MODEL": "y"}
    assert plan("m n --threads 3 --api-key b").models == [
        {"model": "m", "threads": 4, "lease": 2, "api_keys": ("b",)},
        {"model": "n", "threads": 3, "lease": 2, "api_keys": ("b",)},
    ]


def test_a_list_may_follow_a_file_that_names_the_model():
    Path("f").write_text("model: m\nserved-model-name: x")
    found = plan("--config f --served-model-name a b").models
    assert found == [{"model": "m", "served_names": ("a", "b")}]


@pytest.mark.parametrize(
    ("calls", "reasoning"),
    [
        ("deepseek_v32", "deepseek_v3"),
        ("kimi_k2", "kimi_k2"),
        ("glm47", "glm45"),
        ("minimax_m2", "minimax_m2_append_think"),
        ("qwen3_coder", "nemotron_v3"),
    ],
)
def test_vllms_names_of_parsers_are_accepted_and_leave_the_dialect_to_be_detected(calls, reasoning):
    line = f"m --enable-auto-tool-choice --tool-call-parser {calls} --reasoning-parser {reasoning}"
    assert plan(line).models == plan("m").models


def test_the_manuals_file_and_line_are_accepted():
    manual = (Path(__file__).parents[2] / "docs/configuration.md").read_text()
    Path("f").write_text(re.search(r"```yaml\n(.*?)```", manual, re.DOTALL)[1])
    assert [x.get("max_model_len") for x in plan("--config f").models] == [32000, 8000, None]
    line = re.search(r"tailrace serve (\S+ -tp .*?)```", manual, re.DOTALL)[1]
    assert plan(line.replace("\\\n", "")).models[0]["device_memory"] == 0.9


@pytest.mark.parametrize(
    ("line", "content", "problem"),
    [
        ("a b --served-model-name x", "", "--served-name: With several models"),
        ("a --tool-call-parser --api-key sesame", "", "--tool-call-parser: It needs a value"),
        ("a --api-key --port 8001", "", "--api-key: It needs a value"),
        ("a --api-key -tp 2", "", "--api-key: It needs a value"),
        ("a --api-key --max_num_seqs=2", "", "--api-key: It needs a value"),
        ("a b", "models: {a: {lora: b=x}}", "Several models are served as b"),
        ("a b", "models: {a: {lora: c=x}, b: {lora: c=y}}", "Several models are served as c"),
        ("a --lora-d x", "", "did you mean --lora-dir"),
        ("a --swap-space 4GiB", "", "in GiB"),
        ("a --kv-offloading-backend lmcache", "", "use `--disk-cache`"),
        ("a --disk-cache-size 1GiB", "", "--disk-cache-size: Name the folder"),
        ("a -z", "", "-z: Tailrace has no such flag"),
        ("a", "hf-overrides: {a: 2024-13-01}", "not valid YAML"),
        ("a a", "", "Several models are served as a"),
        ("a --model b", "", "--model: Name the models either"),
        ("a b", "models: {b: {served-name: a}}", "Several models are served as a"),
        ("a b", "models: {B: {threads: 1}}", "flags for B, which is not served"),
        ("a", "models: {a: {api-key: sesame}}", "api-key is not for one model"),
        ("org/a", "org/a: {threads: 1}", "put org/a under `models:`"),
        ("a", "port: 1\nport: 2", "f, line 2: port is there twice"),
        ("a", "\nuds: x", "f, line 2: --uds: Leave it out"),
        ("a", "port: [1, 2]", "takes one value"),
        ("a", "no-auth: maybe", "expected true or false"),
        ("a", "api-key:", "--api-key: It needs a value"),
        ("a", "# Nothing", "f is empty"),
        ("a", "- a", "expected lines of `name: value`"),
        ("a", "port: 1\n\tapi-key: sesame", "f, line 2 is not valid YAML"),
        ("a", "hf-overrides: {a: !!python/name:os.system x}", "not valid YAML"),
        ("a --config absent", "", "Cannot read absent: No such file"),
    ],
)
def test_models_and_files_that_cannot_be_meant_are_refused(line, content, problem):
    Path("f").write_text(content or "{}")
    (found,) = problems(f"--config f {line}")
    assert problem in found
    assert "sesame" not in found
