"""The Compose files, read by Compose itself. Their services run as processes, not containers."""

import contextlib
import json
import os
import re
import shutil
import ssl
import subprocess
import sys
import urllib.error
import urllib.request
from pathlib import Path

import pytest
import redis

from tailrace.cli.common.flags import FLAGS
from tailrace.cli.common.settings import ServeSettings
from tailrace.cli.main import main
from tailrace.gateway.settings import GatewaySettings
from tailrace.worker.settings import WorkerSettings
from tests.cli.support import ask_capital
from tests.deploy.environments import ROOT, declared
from tests.support.certificates import self_signed
from tests.support.processes import TAILRACE, Process, clean_env, free_port, wait_until

GPU = ("compose.yaml", "compose.gpu.yaml")
OTHERS = ("HF_", "CUDA_", "NCCL_", "OTEL_")  # Variables that libraries read.


@pytest.fixture(scope="module")
def compose():
    for command in (["docker-compose"], ["docker", "compose"]):
        with contextlib.suppress(OSError, subprocess.CalledProcessError):
            subprocess.run([*command, "version"], capture_output=True, check=True)
            return command
    pytest.skip("needs Docker Compose")


@pytest.fixture(scope="module")
def services(compose):
    def services(files=("compose.yaml",), env_file=os.devnull, **variables):
        command = [*compose, *(f"--file={file}" for file in files), f"--env-file={env_file}"]
        env = {"PATH": os.environ["PATH"], "HOME": str(Path.home()), **variables}
        result = subprocess.run(
            [*command, "config", "--format=json"], cwd=ROOT, env=env, capture_output=True, text=True
        )
        assert (result.returncode, result.stderr) == (0, "")
        found = json.loads(result.stdout)["services"]
        for service in found.values():  # A container lacks a variable that has no value.
            given = service.get("environment", {}).items()
            service["environment"] = {name: text for name, text in given if text is not None}
        return found

    return services


def stop_seconds(service):
    parts = re.findall(r"(\d+)([hms])", service["stop_grace_period"])
    return sum(int(number) * {"h": 3600, "m": 60, "s": 1}[unit] for number, unit in parts)


@pytest.mark.parametrize("files", [GPU[:1], GPU], ids=["cpu", "gpu"])
def test_services_are_checked_unprivileged_and_given_time_to_drain(services, files):
    found = services(files)
    flags = {flag.variable for flag in FLAGS}
    for service in found.values():
        assert service["healthcheck"]["test"][0] == "CMD"
        assert service["user"] not in ("root", "0")
    for name, settings in [("gateway", GatewaySettings), ("worker", WorkerSettings)]:
        service = found[name]
        assert stop_seconds(service) > settings.grace_period
        assert (ROOT / service["build"]["dockerfile"]).is_file()
        ours = {name for name in service["environment"] if not name.startswith(OTHERS)}
        assert ours <= flags


def test_only_the_gateway_is_published_on_loopback_and_workers_can_scale(services):
    found = services()
    assert [port["host_ip"] for port in found["gateway"]["ports"]] == ["127.0.0.1"]
    assert "ports" not in found["redis"]
    assert not {"ports", "container_name"} & set(found["worker"])
    assert found["worker"]["environment"]["TAILRACE_MODEL"] == ServeSettings.model


def test_the_example_file_names_every_variable_that_is_no_flag_with_its_default(services):
    used = {name for f in GPU for name in re.findall(r"\$\{(\w+)", (ROOT / f).read_text())}
    named = set(re.findall(r"^(\w+)=", (ROOT / ".env.example").read_text(), re.M))
    assert used - {flag.variable for flag in FLAGS} - {"COMPOSE_PROJECT_NAME"} <= named <= used
    assert services(GPU, env_file=".env.example") == services(GPU)


@pytest.mark.parametrize("files", [GPU[:1], GPU], ids=["cpu", "gpu"])
def test_every_flag_in_the_env_file_reaches_the_services_that_take_it(services, tmp_path, files):
    values = {flag.variable: str(1000 + number) for number, flag in enumerate(FLAGS)}
    (tmp_path / "env").write_text("".join(f"{name}={text}\r\n" for name, text in values.items()))
    found = services(files, tmp_path / "env")
    fixed = {f"TAILRACE_{name}" for name in ("HOST", "PUBLISHED_HOST", "PORT", "HEALTH_FILE")}
    for name in ("gateway", "worker"):
        given = found[name]["environment"]
        passed = {key for key, text in values.items() if text in given.get(key, "").split(",")}
        assert passed == {option.envvar for option in main.commands[name].params} - fixed
        margin = {"gateway": 15, "worker": 1800}[name]
        assert stop_seconds(found[name]) == int(values["TAILRACE_GRACE_PERIOD"]) + margin
    assert found["gateway"]["ports"][0]["published"] == values["TAILRACE_PORT"]


def test_the_retrieval_profile_adds_two_workers_that_take_none_of_the_chat_models_flags(services):
    assert services().keys() == {"redis", "gateway", "worker"}
    found = services(
        GPU, COMPOSE_PROFILES="retrieval", RERANKING_MODEL="a/b", TAILRACE_SERVED_NAME="chat"
    )
    for name, model in [
        ("embedder", "sentence-transformers/all-MiniLM-L6-v2"),
        ("reranker", "a/b"),
    ]:
        service = found[name]
        assert {key: text for key, text in service["environment"].items() if text} == {
            "TAILRACE_MODEL": model,
            "TAILRACE_DEVICE_MEMORY": "25%",
            "TAILRACE_REDIS_URL": "redis://redis:6379",
        }
        assert service["command"] == found["worker"]["command"]
        assert service["healthcheck"]["test"] == found["worker"]["healthcheck"]["test"]
        assert service["build"]["dockerfile"] == "deploy/worker.Dockerfile"


def test_the_cluster_file_gives_every_service_three_masters_in_place_of_redis(services):
    found = services((*GPU, "compose.cluster.yaml"), COMPOSE_PROFILES="retrieval")
    nodes = ["redis-1", "redis-2", "redis-3"]
    assert sorted(name for name in found if name.startswith("redis")) == nodes
    for name in ("gateway", "worker", "embedder", "reranker"):
        url = found[name]["environment"]["TAILRACE_REDIS_URL"]
        assert url == "redis://redis-1:6379,redis-2:6379,redis-3:6379"
        assert sorted(found[name]["depends_on"]) == nodes
    for name in nodes:
        assert found[name]["command"] == [found[name]["volumes"][0]["source"]] == [name]
        assert "ports" not in found[name]


def test_variables_reach_only_the_service_that_needs_them(services):
    found = services(
        GPU, TAILRACE_MODEL="a/b", HF_TOKEN="sesame", GPUS="2", FLASHINFER_COMMIT="abc123"
    )
    worker = found["worker"]
    assert found["gateway"]["environment"]["TAILRACE_EXPECT_MODEL"] == "a/b"
    assert [name for name, service in found.items() if "sesame" in str(service)] == ["worker"]
    assert worker["deploy"]["resources"]["reservations"]["devices"][0]["device_ids"] == ["2"]
    assert worker["build"]["dockerfile"] == "deploy/cuda.Dockerfile"
    assert worker["build"]["args"]["FLASHINFER_COMMIT"] == "abc123"


def test_tracing_variables_in_the_env_file_reach_both_services_and_unset_ones_neither(
    services, tmp_path
):
    (tmp_path / "env").write_text("OTEL_EXPORTER_OTLP_ENDPOINT=http://collector:4318\n")
    found = services(env_file=tmp_path / "env")
    for name in ("gateway", "worker"):
        passed = {k: v for k, v in found[name]["environment"].items() if k.startswith("OTEL_")}
        assert passed == {"OTEL_EXPORTER_OTLP_ENDPOINT": "http://collector:4318"}


def test_the_recipe_for_two_cards_needs_only_its_env_file(services, tmp_path):
    recipe = re.search(r"```ini\n(.*?)```", (ROOT / "docs/hardware.md").read_text(), re.S)
    (tmp_path / "env").write_text(recipe[1])
    found = services((), tmp_path / "env")
    worker, variables = found["worker"], found["worker"]["environment"]
    assert variables["TAILRACE_MODEL"] == found["gateway"]["environment"]["TAILRACE_EXPECT_MODEL"]
    assert variables["TAILRACE_TENSOR_PARALLEL_SIZE"] == "2"
    assert "CUDA_VISIBLE_DEVICES" not in variables  # The container numbers its cards anew.
    assert worker["deploy"]["resources"]["reservations"]["devices"][0]["device_ids"] == ["0,1"]
    assert (int(worker["shm_size"]), worker["ulimits"]["memlock"]) == (2**31, -1)
    assert worker["healthcheck"]["start_period"] == "3h0m0s"
    image = (ROOT / worker["build"]["dockerfile"]).read_text()
    for cache in ("HF_HOME", "FLASHINFER_WORKSPACE_BASE", "TRITON_CACHE_DIR"):
        assert f"{cache}={worker['volumes'][0]['target']}/" in image


def test_flashinfer_comes_from_git_when_asked_and_else_from_the_pinned_release():
    def source(repo, commit):
        env = clean_env(FLASHINFER_REPO=repo, FLASHINFER_COMMIT=commit)
        env["PATH"] = f"{Path(sys.executable).parent}:{env['PATH']}"
        command = ["sh", ROOT / "deploy/flashinfer-source.sh"]
        return subprocess.check_output(command, env=env, text=True).strip()

    assert source("", "") == declared("cuda")[0]
    assert source("file:///fork", "abc") == "flashinfer-python[cu13] @ git+file:///fork@abc"
    assert source("file:///fork", "") == "flashinfer-python[cu13] @ git+file:///fork"
    assert source("", "abc").endswith("/flashinfer-ai/flashinfer.git@abc")


class Stack(contextlib.ExitStack):
    """Runs services with this machine's addresses and paths in place of a container's."""

    def __init__(self, services, folder):
        super().__init__()
        self.services, self.folder = services, folder
        self.port, redis_port = free_port(), str(free_port())
        self.redis = redis.Redis("127.0.0.1", int(redis_port))
        self.swaps = {
            "redis:6379": f"127.0.0.1:{redis_port}",
            "0.0.0.0": "127.0.0.1",
            "8000": str(self.port),
            "/data": str(folder),
            "/run/secrets": str(folder),
            "/tmp/worker-ready": str(folder / "worker-ready"),
        }
        flavour = "redis" if shutil.which("redis-server") else "valkey"
        self.programs = {
            "redis-server": [f"{flavour}-server", "--bind", "127.0.0.1", "--port", redis_port],
            "redis-cli": [f"{flavour}-cli", "-p", redis_port],
            "tailrace": [Path(sys.executable).with_name("tailrace")],
            "python": [sys.executable],
        }

    def swap(self, text):
        return re.sub("|".join(map(re.escape, self.swaps)), lambda m: self.swaps[m[0]], text)

    def command(self, words):
        return self.programs[words[0]] + [self.swap(word) for word in words[1:]]

    def env(self, name):
        given = self.services[name]["environment"]
        paths = (key for key in given if key.endswith(("_URL", "FILE")))
        return clean_env(**given | {key: self.swap(given[key]) for key in paths})

    def healthy(self, name):
        _, *words = self.services[name]["healthcheck"]["test"]
        return (
            subprocess.run(self.command(words), env=self.env(name), capture_output=True).returncode
            == 0
        )

    def up(self, name):
        service, env = self.services[name], self.env(name)
        assert not self.healthy(name)
        command, log = self.command(service["command"]), self.folder / f"{name}.log"
        process = self.enter_context(Process(command, log, env=env, cwd=self.folder))
        wait_until(lambda: self.healthy(name) or process.popen.poll() is not None, 120, 0.5)
        assert process.popen.poll() is None, process.output
        return process


def test_with_no_key_the_gateway_answers_to_composes_names_and_no_other(services, tmp_path):
    def status(host):
        url = f"http://127.0.0.1:{stack.port}/metrics"
        try:
            with urllib.request.urlopen(urllib.request.Request(url, headers={"Host": host})):
                return 200
        except urllib.error.HTTPError as error:
            return error.code

    with Stack(services(TAILRACE_ALLOWED_HOST="llm.example"), tmp_path) as stack:
        stack.up("redis")
        stack.up("gateway")
        names = ["gateway:8000", "tailrace-gateway-1:8000", "llm.example", "other.example"]
        assert [*map(status, names)] == [200, 200, 200, 403]


def test_gateway_with_mounted_keys_and_certificate_is_healthy_and_redis_has_a_limit(
    services, tmp_path
):
    certificate, key = self_signed(tmp_path)
    (tmp_path / "keys.toml").write_text('[team]\nkey = "sesame"\n')
    found = services(
        SECRETS_DIR=str(tmp_path),
        PUBLISH_HOST="0.0.0.0",
        TAILRACE_KEY_FILE="/run/secrets/keys.toml",
        TAILRACE_SSL_CERTFILE=f"/run/secrets/{certificate.name}",
        TAILRACE_SSL_KEYFILE=f"/run/secrets/{key.name}",
    )
    (mount,) = found["gateway"]["volumes"]
    assert (mount["source"], mount["target"]) == (str(tmp_path), "/run/secrets")
    with Stack(found, tmp_path) as stack:
        stack.up("redis")
        stack.up("gateway")
        url, trust = (
            f"https://127.0.0.1:{stack.port}/v1/models",
            ssl.create_default_context(cafile=certificate),
        )
        with urllib.request.urlopen(
            urllib.request.Request(url, headers={"X-Api-Key": "sesame"}), context=trust
        ) as reply:
            assert json.load(reply)["data"]
        memory = stack.redis.info("memory")
        assert (memory["maxmemory"], memory["maxmemory_policy"]) == (4 * 2**30, "noeviction")
    assert "9gb" in services(REDIS_MAXMEMORY="9gb")["redis"]["command"]


@pytest.mark.parametrize(
    ("variables", "starts"),
    [
        ({}, True),
        ({"PUBLISH_HOST": "[::1]"}, True),
        ({"PUBLISH_HOST": "0.0.0.0"}, False),
        ({"PUBLISH_HOST": "192.0.2.1"}, False),
        ({"PUBLISH_HOST": "0.0.0.0", "TAILRACE_API_KEY": "sesame"}, True),
        ({"PUBLISH_HOST": "0.0.0.0", "TAILRACE_NO_AUTH": "true"}, True),
    ],
)
def test_the_gateway_is_published_beyond_loopback_only_with_a_key(services, variables, starts):
    service = services(**variables)["gateway"]
    # A gateway that gets past the check stops at this URL, and so never listens.
    env = clean_env(**service["environment"] | {"TAILRACE_REDIS_URL": "no://redis"})
    result = subprocess.run([*TAILRACE, *service["command"][1:]], env=env, capture_output=True)
    assert (b"--redis-url is not valid" if starts else b"With no API key") in result.stderr


def test_the_services_own_commands_answer_and_their_health_checks_tell_the_truth(
    services, smol, tmp_path
):
    found = services(TAILRACE_MODEL=str(smol), TAILRACE_THREADS="1", TAILRACE_API_KEY="sesame")
    with Stack(found, tmp_path) as stack:
        server, gateway, worker = map(stack.up, ["redis", "gateway", "worker"])
        assert "Paris" in ask_capital(stack.port, str(smol), key="sesame")
        assert (tmp_path / "appendonlydir").is_dir()

        worker.kill()
        os.utime(tmp_path / "worker-ready", (0, 0))  # As if it had died long ago.
        assert not stack.healthy("worker")
        server.kill()
        wait_until(lambda: not stack.healthy("gateway"))
        gateway.popen.terminate()
        assert gateway.popen.wait(60) == 0
