import dataclasses
import os
import shutil
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import click
import pytest

from tailrace.cli import main
from tailrace.cli.common.flags import FLAGS, IMAGE_HOST
from tailrace.cli.common.options import build_settings, command_line, given
from tailrace.cli.common.settings import LogSettings, ServeSettings
from tailrace.gateway.settings import GatewaySettings
from tailrace.worker.settings import WorkerSettings
from tests.cli.support import tailrace

ROOT = Path(__file__).parents[3]


@pytest.fixture
def parse(monkeypatch):
    def parse(command, *arguments, **variables):
        with monkeypatch.context() as patch:
            for name in [name for name in os.environ if name.startswith("TAILRACE_")]:
                patch.delenv(name)
            for name, value in variables.items():
                patch.setenv(name, value)
            parameters = command.make_context(command.name, list(arguments)).params
            return given(parameters | {"plan": None})

    return parse


def test_every_setting_has_one_flag():
    classes = [GatewaySettings, WorkerSettings, ServeSettings, LogSettings]
    fields = {field.name for cls in classes for field in dataclasses.fields(cls)}
    assert sorted(flag.field for flag in FLAGS) == sorted(fields)


def test_without_flags_the_settings_keep_their_defaults(parse):
    assert build_settings(GatewaySettings, parse(main.gateway)) == GatewaySettings()
    assert build_settings(WorkerSettings, parse(main.worker, "--model=m")) == WorkerSettings(
        model="m"
    )


def test_flags_fill_the_settings(parse):
    values = parse(
        main.worker,
        *["--model", "org/name", "--served-name", "a", "--served-name", "b,c"],
        *["--hf-overrides", '{"rope_scaling": {"factor": 4.0}}', "--device", "cuda:1"],
        *["--kv-cache-size", "4GiB", "--threads", "3", "--lease", "1.5", "--grace-period", "0"],
    )
    assert build_settings(WorkerSettings, values) == WorkerSettings(
        model="org/name",
        served_names=("a", "b,c"),
        hf_overrides={"rope_scaling": {"factor": 4.0}},
        device="cuda:1",
        kv_cache_size=4 * 2**30,
        threads=3,
        lease=1.5,
        grace_period=0,
    )


def test_variables_fill_the_settings_and_flags_win(parse):
    values = parse(
        main.gateway,
        "--port=2",
        TAILRACE_PORT="1",
        TAILRACE_API_KEY="one, two",
        TAILRACE_EXPECT_MODEL="/my models/a",
    )
    assert build_settings(GatewaySettings, values) == GatewaySettings(
        port=2, api_keys=("one", "two"), expect_models=("/my models/a",)
    )


def test_an_empty_variable_counts_as_unset(parse):
    assert parse(main.serve, **{flag.variable: "" for flag in FLAGS}) == {}


@pytest.mark.parametrize(
    ("text", "size"),
    [("123", 123), ("1.5GiB", 3 * 2**29), ("64 mib", 2**26), ("2GB", 2 * 10**9), ("4.35kB", 4350)],
)
def test_sizes_take_units(parse, text, size):
    assert parse(main.gateway, f"--max-body-size={text}") == {"max_body_size": size}


@pytest.mark.parametrize(
    "argument",
    [
        "--kv-cache-size=4G",
        "--kv-cache-size=0",
        "--kv-cache-size=-1GiB",
        "--host-cache-size=-1",
        "--disk-cache-size=500",
        "--disk-cache=",
        "--hf-overrides=[1]",
        "--hf-overrides={",
        "--cell=a}b",
        "--cell=a*",
        "--cell=",
        "--device=gpu",
        "--device-memory=101%",
        "--device-memory=0.9",
        "--lora=folder",
        "--dtype=int4",
        "--port=65536",
        "--threads=0",
        "--threads=1.5",
        "--lease=nan",
        "--queue-timeout=inf",
        "--model=",
        "--data-dir=",
        "--api-key=",
        "--redis-url=localhost",
    ],
)
def test_a_bad_value_is_refused_by_name(parse, argument):
    with pytest.raises(click.BadParameter) as refusal:
        parse(main.serve, argument)
    assert argument.partition("=")[0] in refusal.value.format_message()


def test_a_list_of_empty_keys_does_not_open_the_gateway(parse):
    with pytest.raises(click.BadParameter):
        parse(main.gateway, TAILRACE_API_KEY=" , ")


@pytest.mark.parametrize("flag", ["--api-key", "--redis-url"])
def test_a_refused_secret_is_not_repeated(parse, flag):
    with pytest.raises(click.BadParameter) as refusal:
        parse(main.gateway, flag, "open sesame")
    assert "sesame" not in refusal.value.format_message()


@pytest.mark.parametrize(
    ("command", "settings"), [(main.gateway, GatewaySettings), (main.worker, WorkerSettings)]
)
def test_serve_hands_each_child_its_settings_with_no_secret_in_the_arguments(
    parse, command, settings
):
    values = parse(
        main.serve,
        *["--model=-a, b", "--served-name=x,y", "--expect-model=z", '--hf-overrides={"a": "é"}'],
        *["--api-key=sesame1", "--api-key=sesame2", "--redis-url=redis://:sesame,3@127.0.0.1"],
        *["--kv-cache-size=1001", "--max-body-size=3MiB", "--lease=0.25", "--health-file=ready"],
    )
    arguments, variables = command_line(settings, values)
    assert "sesame" not in " ".join(arguments)
    assert build_settings(settings, parse(command, *arguments, **variables)) == build_settings(
        settings, values
    )


def test_version_is_the_installed_one():
    assert tailrace("--version").stdout == f"tailrace {version('tailrace')}\n"


def test_the_manual_lists_the_current_flags(tmp_path):
    manual = ROOT / "docs/configuration.md"
    fresh = Path(shutil.copy(manual, tmp_path))
    subprocess.run([sys.executable, ROOT / "scripts/document_flags.py", fresh], check=True)
    assert manual.read_text() == fresh.read_text(), "run `make docs`"
    assert all(f"`--{flag.name} " in manual.read_text() for flag in FLAGS)


def test_image_host_is_a_host_and_perhaps_a_port():
    for text in ("images.example", "10.0.0.7:8080", "[::1]:81"):
        assert IMAGE_HOST.parse(text) == text
    for text in ("", "*", "https://a.example", "a.example/x", "me@a.example", "a:70000", "[:]"):
        with pytest.raises(ValueError):  # noqa: PT011
            IMAGE_HOST.parse(text)
