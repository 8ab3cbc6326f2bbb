"""Each check, in this process. A `SetupError` is what the command reports as a failure."""

import asyncio
import functools
import json
import os
import socket
import sys
import threading
from types import SimpleNamespace

import pytest
import torch

from tailrace.cli.doctor import host, kernels, model
from tailrace.cli.doctor.runner import Finding
from tailrace.cli.serve.private_redis import private_redis
from tailrace.kernels.reference.backend import ReferenceBackend
from tailrace.protocol.errors import SetupError
from tailrace.worker.text.tokenizer.tokenizer import Tokenizer
from tests.gateway.conftest import start_gateway  # noqa: F401
from tests.support.checkpoints import tiny_checkpoint
from tests.support.hub import NAME, serving_hub
from tests.support.pooling import tiny_encoder
from tests.support.processes import RedisServer
from tests.support.tokenizers import sentencepiece


@pytest.fixture(scope="module", autouse=True)
def _one_tokenizer():
    """Loading it is most of what the check of a model costs."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Tokenizer, "load", functools.cache(Tokenizer.load))
        yield


def found(check, **values):
    findings = check({"threads": 1, "device": "cpu"} | values)
    return [finding for finding in findings if isinstance(finding, Finding)]


def problems(check, **values):
    return [(x.status, x.message) for x in found(check, **values) if x.status != "ok"]


def program(path, output):
    path.parent.mkdir(exist_ok=True)
    path.write_text(f"#!/bin/sh\necho '{output}'\n")
    path.chmod(0o755)


def test_an_old_redis_program_fails_unless_another_redis_is_named(
    tmp_path, monkeypatch, redis_server
):
    program(tmp_path / "redis-server", "Redis server v=6.2.1")
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr("sys.executable", str(tmp_path / "python"))
    with pytest.raises(SetupError, match=r"Redis 6\.2 is too old"):
        found(host.redis)
    assert not problems(host.redis, redis_url=redis_server.url)


def test_each_master_of_a_cluster_is_judged(redis_cluster):
    *masters, alone = found(host.redis, redis_url=redis_cluster.url)
    for node in redis_cluster.nodes:
        assert sum(f"{node.endpoint}, a master," in x.message for x in masters) == 1
        assert node.endpoint in alone.message
    assert alone.message.startswith("No replica can take over")


def test_a_redis_server_is_judged_and_its_password_is_not_shown(tmp_path):
    with RedisServer(tmp_path) as server:
        server.client.config_set("maxmemory", server.client.info()["used_memory"] * 11 // 10)
        server.client.config_set("requirepass", "sesame")
        url = f"redis://:sesame@127.0.0.1:{server.port}"
        findings = found(host.redis, redis_url=url)
        assert [x.status for x in findings] == ["ok", "warning"]
        assert "nearly full" in findings[1].message
        server.client.config_set("maxmemory-policy", "allkeys-lru")
        with pytest.raises(SetupError, match="allkeys-lru"):
            found(host.redis, redis_url=url)
        with pytest.raises(SetupError, match="refused the user or password") as refusal:
            found(host.redis, redis_url=url.replace("sesame", "sesame2"))
    assert "sesame" not in f"{findings} {refusal.value}"


def test_a_folder_in_use_is_a_warning_and_an_impossible_one_fails(tmp_path):
    with private_redis(tmp_path):
        assert ("warning", "A `tailrace serve` is already running in it") in problems(
            host.data, data_dir=tmp_path
        )
    with pytest.raises(SetupError, match="Not a directory; choose another --data-dir"):
        found(host.data, data_dir=tmp_path / "lock" / "inner")


async def test_a_port_that_tailrace_holds_is_a_warning(start_gateway):  # noqa: F811
    port = (await start_gateway(api_keys=("key",))).port
    assert await asyncio.to_thread(problems, host.port, port=port) == [
        ("warning", f"Tailrace is already serving at 127.0.0.1:{port}")
    ]


def test_a_port_that_another_program_holds_fails():
    def answer():
        with server.accept()[0] as client:
            client.recv(1000)
            client.sendall(b'HTTP/1.0 200 OK\r\n\r\n{"status": "ok"}')

    with socket.create_server(("127.0.0.1", 0)) as server:
        threading.Thread(target=answer, daemon=True).start()
        with pytest.raises(SetupError, match="Address already in use"):
            found(host.port, port=server.getsockname()[1])


def test_a_missing_torch_fails(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(SetupError, match="pip install torch"):
        found(host.pytorch)


def test_more_threads_than_cores_is_a_warning():
    assert "--threads 9999" in problems(host.resources, threads=9999)[0][1]


def test_kernels_that_are_not_built_fail_only_if_they_were_asked_for(monkeypatch):
    monkeypatch.setitem(sys.modules, "tailrace.kernels.cpu.backend", None)
    monkeypatch.setattr(kernels, "_select", kernels.select_backend)
    assert "reference on cpu" in found(kernels.load)[0].message
    with pytest.raises(SetupError, match="not built"):
        found(kernels.load, kernels="native")


def test_an_extension_older_than_its_source_is_stale_in_a_clone_only(tmp_path):
    extension, source = tmp_path / "kernels/_native.so", tmp_path / "kernels/csrc/ops/rope.h"
    source.parent.mkdir(parents=True)
    source.touch()
    extension.touch()
    os.utime(extension, (1, 1))
    assert not list(kernels.staleness(extension))
    (tmp_path / "setup.py").touch()
    assert "before rope.h" in next(kernels.staleness(extension)).message
    os.utime(source, (0, 0))
    assert not list(kernels.staleness(extension))


def test_a_wrong_kernel_and_one_that_raises_are_named():
    backend = ReferenceBackend(torch.device("cpu"), torch.float32)
    backend.sample = lambda logits, draws: [0] * len(draws)
    backend.route = lambda *_: 1 / 0
    raised, wrong, rest = kernels.compare(backend)
    assert raised.message == "Cannot run experts (ZeroDivisionError: division by zero)"
    assert wrong.message.startswith("Wrong results from sampling: off by ")
    assert rest.message.endswith("attention, adapters, DeltaNet, Mamba-2, replay")


def test_an_fp8_cache_is_named_and_its_rounding_is_not_a_wrong_result():
    assert found(kernels.load, kv_cache_dtype="fp8")[-1].message.endswith("with an fp8 KV cache")
    backend = ReferenceBackend(torch.device("cpu"), torch.bfloat16, torch.float8_e4m3fn)
    (agreed,) = kernels.compare(backend)
    assert agreed.message.endswith("experts, adapters, DeltaNet, Mamba-2, sampling, replay")


def test_a_card_is_listed_with_what_builds_its_kernels(tmp_path, monkeypatch):
    pytest.importorskip("triton", reason="Triton is built for Linux only")
    card = SimpleNamespace(name="A card", major=9, minor=0, total_memory=2**36)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: card)
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setitem(sys.modules, "flashinfer", None)
    monkeypatch.setenv("CUDA_HOME", str(tmp_path))
    monkeypatch.setenv("PATH", os.environ["PATH"])  # Loading FlashInfer changes it.
    listed, flashinfer, nvcc, triton = found(kernels.cuda, device="auto")
    assert listed.message == "cuda:0 is A card, compute capability 9.0, 64.0 GiB"
    assert flashinfer.remedy == "install Tailrace with its `cuda` extra"
    assert (nvcc.status, triton.status) == ("warning", "ok")
    program(tmp_path / "bin/nvcc", "Cuda compilation tools, release 12.8, V12.8.93")
    assert (kernels.nvcc("12.6").status, kernels.nvcc("13.0").status) == ("ok", "warning")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"max_model_len": 10**6}, "has 8192 positions"),
        ({"max_model_len": 4096, "kv_cache_size": 2**20}, "this one holds 32 tokens"),
        ({"kv_cache_size": 2**50}, "--kv-cache-size asks for"),
        ({"tensor_parallel_size": 2}, "does not divide this model"),
        ({"dialect": "none-such"}, "none-such"),
        (
            {"hf_overrides": {"architectures": ["Wheel"]}},
            "'Wheel' of model_type 'llama' is unknown",
        ),
    ],
)
def test_a_model_fails_as_a_worker_would_with_these_flags(smol, flags, message):
    with pytest.raises(SetupError, match=message):
        found(model.model, model=str(smol), **flags)


def test_a_template_whose_calls_no_dialect_reads_is_a_warning(smol, tmp_path):
    (template := tmp_path / "odd.jinja").write_text("{{ [tools, messages] }}")
    findings = found(model.model, model=str(smol), chat_template=template)
    assert [x.status for x in findings if "--dialect" in (x.remedy or "")] == ["warning"]


def test_a_model_that_embeds_is_described_and_held_to_its_own_limit(tmp_path):
    folder = str(tiny_encoder(tmp_path))
    *_, task = findings = found(model.model, model=folder)
    assert {finding.status for finding in findings} == {"ok"}
    assert task.message.endswith("embeds inputs of up to 200 tokens in 48 dimensions")
    assert task.facts == {"task": "embed", "dimensions": 48}
    with pytest.raises(SetupError, match="has 200 positions"):
        found(model.model, model=folder, max_model_len=300)


def test_a_model_that_is_too_large_is_told_how_to_fit(smol, monkeypatch):
    monkeypatch.setattr("tailrace.cli.doctor.model.free_memory", lambda _: 200 * 2**20)
    with pytest.raises(SetupError, match=r"need 256\.6 MiB.*--quantize int8"):
        found(model.model, model=str(smol))
    assert not problems(model.model, model=str(smol), quantize="int8")


def test_a_hub_model_is_sized_without_its_weights(tmp_path, monkeypatch):
    folder = tiny_checkpoint(tmp_path / "model", "olmo3", tokenizer=sentencepiece(tmp_path / "w"))
    files = {path.name: path.read_bytes() for path in folder.iterdir()}
    with serving_hub(files, tmp_path / "cache", monkeypatch) as hub:
        assert (found(model.model)[0].status, hub.requests) == ("skipped", {})
        supported, fits, *_ = found(model.model, model=NAME)
        assert supported.message == f"{NAME} runs through transformers, in batches"
        assert "room for a context of up to" in fits.message
        assert "model.safetensors" not in hub.fetched


@pytest.mark.parametrize(
    ("config", "flags", "facts"),
    [
        ({"model_type": "mixtral"}, {}, ("transformers", True)),
        ({"model_type": "mamba"}, {}, ("transformers", False)),
        (None, {}, ("native", True)),
        (None, {"model_impl": "transformers"}, ("transformers", True)),
    ],
)
def test_a_config_alone_says_how_a_model_would_run(smol, tmp_path, config, flags, facts):
    config = config or json.loads((smol / "config.json").read_text())
    (tmp_path / "config.json").write_text(
        json.dumps(config | {"num_hidden_layers": 2, "intermediate_size": 64})
    )
    missing, how, _ = found(model.model, model=str(tmp_path), **flags)
    assert missing.status == "failure"
    assert (how.facts["implementation"], how.facts["batched"]) == facts


def test_a_config_alone_says_whether_a_model_would_fit(smol, tmp_path):
    config = json.loads((smol / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert "about 256.6 MiB" in found(model.model, model=str(tmp_path))[-1].message
    (tmp_path / "config.json").write_text(json.dumps(config | {"intermediate_size": 2**30}))
    with pytest.raises(SetupError, match="The weights need"):
        found(model.model, model=str(tmp_path))
