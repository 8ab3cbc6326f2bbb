"""The package, installed outside the checkout beside its declared dependencies and no others."""

import shutil
import subprocess
import sys
import urllib.request

import openai
import pytest

from tailrace.gateway.routes.console import page
from tests.cli.support import Serve
from tests.deploy.environments import ROOT, declared, environment
from tests.support.checkpoints import tiny_checkpoint
from tests.support.oracle import Oracle
from tests.support.processes import clean_env


def run(*command, **options):
    result = subprocess.run(command, capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.fixture(autouse=True)
def only_what_is_installed(monkeypatch):
    monkeypatch.delenv("PYTHONPATH", raising=False)


@pytest.fixture(scope="module")
def oracle(tmp_path_factory, smol):
    return Oracle(tiny_checkpoint(tmp_path_factory.mktemp("model"), tokenizer=smol))


@pytest.fixture
def source(tmp_path):
    """A repository with the working tree's files, so that uncommitted changes are tested too."""
    folder = tmp_path / "source"
    listing = run("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=ROOT)
    for name in filter(None, listing.split("\0")):
        if (ROOT / name).exists():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / name, follow_symlinks=False)
    settings = ["-c", "user.name=test", "-c", "user.email=", "-c", "commit.gpgsign=false"]
    run("git", "init", cwd=folder)
    run("git", "add", ".", cwd=folder)
    run("git", *settings, "commit", "--no-verify", "-m", "Snapshot", cwd=folder)
    return folder


def install(folder, what, **variables):
    """Return the installed `tailrace` command."""
    python = environment(folder, declared("base"))
    offline = ["--no-deps", "--no-index", "--no-build-isolation", "--no-cache-dir"]
    pip = [sys.executable, "-m", "pip", "--python", python]
    run(*pip, "install", "--no-compile", *offline, what, env=clean_env(**variables))
    return [python.with_name("tailrace")]


def hasty_compiler(folder):
    """A C++ compiler, without the optimising that takes most of its time."""
    compiler = shutil.which("clang++") or "c++"  # It gets through the templates sooner than g++.
    script = folder / "hasty-c++"
    script.write_text(f'#!/bin/sh\nexec {compiler} "$@" -O0\n')
    script.chmod(0o755)
    return str(script)


def assert_answers_as_transformers(serve, oracle):
    messages = [{"role": "user", "content": "What is the capital of France?"}]
    prompt = oracle.tokenizer.apply_chat_template(messages, add_generation_prompt=True)
    answer = oracle.greedy(prompt["input_ids"], 6, stop=oracle.tokenizer.eos_token_id)
    serve.curl_line()
    with openai.OpenAI(base_url=f"http://127.0.0.1:{serve.port}/v1", api_key="none") as api:
        reply = api.chat.completions.create(
            model=str(oracle.folder), messages=messages, temperature=0, max_tokens=6
        )
    expected = oracle.tokenizer.decode(answer, skip_special_tokens=True)
    assert reply.choices[0].message.content == expected


def test_a_wheel_built_from_the_sdist_answers_on_the_native_kernels(source, oracle, tmp_path):
    if not shutil.which("c++"):
        pytest.skip("needs a C++ compiler")
    build = [sys.executable, "-m", "build", "--no-isolation", "--outdir", tmp_path]
    run(*build, cwd=source, env=clean_env(CXX=hasty_compiler(tmp_path)))
    shutil.rmtree(source)
    (wheel,) = tmp_path.glob("*.whl")
    program = install(tmp_path / "env", wheel)
    with Serve(tmp_path, oracle.folder, "--kernels", "native", program=program) as serve:
        assert_answers_as_transformers(serve, oracle)
        console = f"http://127.0.0.1:{serve.port}"
        assert f"The console is at {console}/\n" in serve.output
        for path in page.PATHS:
            with urllib.request.urlopen(console + path) as file:
                assert file.read()


def failed_build(source, preamble="", **variables):
    code = f"import runpy, setuptools\n{preamble}\nrunpy.run_path('setup.py')"
    command = [sys.executable, "-c", code, "build_ext"]
    env = clean_env(CXX="") | variables
    result = subprocess.run(command, cwd=source, env=env, capture_output=True, text=True)
    assert result.returncode == 1
    assert "CXX=none" in result.stderr
    return result.stderr


def test_without_pythons_headers_the_build_fails_and_names_their_package(source, tmp_path):
    hidden = f"import distutils.sysconfig as s; s.get_python_inc = lambda **_: {str(tmp_path)!r}"
    assert "Python's headers are missing; install python3." in failed_build(
        source, hidden, CXX="sh"
    )


def test_any_compiler_on_the_path_is_tried_and_its_errors_fail_the_build(source, tmp_path):
    (tmp_path / "clang++").write_text("#!/bin/sh\necho 'error: no such header' >&2; exit 1")
    (tmp_path / "clang++").chmod(0o755)
    errors = failed_build(source, PATH=str(tmp_path))
    assert "no such header" in errors
    assert "The fast CPU kernels did not build" in errors


def test_a_git_url_installs_with_no_compiler_and_says_that_it_runs_the_reference(
    source, oracle, tmp_path
):
    absent = str(tmp_path / "no-compiler")
    program = install(tmp_path / "env", f"git+{source.as_uri()}", CC=absent, CXX=absent)
    shutil.rmtree(source)
    with Serve(tmp_path, oracle.folder, "--device", "cpu", program=program) as serve:
        assert_answers_as_transformers(serve, oracle)
    warnings = [line for line in serve.output.splitlines() if '"level": "warning"' in line]
    assert any("reference" in line and "compiler" in line for line in warnings), serve.output
