import os
import subprocess
import sys

import pytest
import torch
from structlog.testing import capture_logs

from tailrace.kernels.select import BackendError, select_backend, usable_cores
from tailrace.kernels.state import PagedKV, Recurrent


def select(**choices):
    defaults = {
        "device": "cpu",
        "dtype": "auto",
        "kernels": "auto",
        "threads": 2,
        "stored_dtype": torch.bfloat16,
        "shapes": [PagedKV(4, 2, 80, 0.1)],
    }
    return select_backend(**defaults | choices)


@pytest.fixture(autouse=True)
def _restore_threads():
    before = torch.get_num_threads()
    yield
    torch.set_num_threads(before)


@pytest.fixture
def unbuilt(monkeypatch):
    monkeypatch.setitem(sys.modules, "tailrace.kernels.native", None)


@pytest.fixture
def two_cards(monkeypatch):
    """cuda:0 has bfloat16, and cuda:1 is older."""
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "set_device", lambda index: None)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda d: [(8, 6), (7, 5)][d.index])


def test_native_is_the_default_on_a_cpu_and_has_the_cores_to_itself():
    pytest.importorskip("tailrace.kernels.native", exc_type=ImportError)
    assert select().name == "native"
    assert torch.get_num_threads() == 1


def test_dtype_that_the_native_kernels_lack_falls_back():
    pytest.importorskip("tailrace.kernels.native", exc_type=ImportError)
    with capture_logs() as logs:
        assert select(dtype="float16").name == "reference"
    assert "not torch.float16" in logs[0]["reason"]


def test_reference_takes_the_threads():
    assert select(kernels="reference", threads=3).name == "reference"
    assert torch.get_num_threads() == 3


def test_unbuilt_kernels_fall_back_and_say_why(unbuilt):
    with capture_logs() as logs:
        assert select().name == "reference"
    assert "C++ compiler" in logs[0]["reason"]
    assert torch.get_num_threads() == 2


def test_unbuilt_kernels_are_an_error_if_asked_for(unbuilt):
    with pytest.raises(BackendError, match="install g"):
        select(kernels="native")


def test_shape_that_flashinfer_lacks_falls_back_unless_asked_for(two_cards):
    pytest.importorskip("triton")
    with capture_logs() as logs:
        backend = select(device="auto")
    assert (backend.name, str(backend.device)) == ("reference", "cuda:0")
    assert "size 80" in logs[0]["reason"]
    with pytest.raises(BackendError, match="size 80"):
        select(device="cuda", kernels="flashinfer")


def test_recurrent_layers_fall_back_on_a_card_too_old_for_triton(two_cards):
    pytest.importorskip("triton")
    with capture_logs() as logs:
        assert select(device="cuda:1", shapes=[Recurrent((3, 8))]).name == "reference"
    assert "capability 8.0" in logs[0]["reason"]


def test_missing_triton_is_named(two_cards, monkeypatch):
    monkeypatch.setitem(sys.modules, "tailrace.kernels.cuda.fused", None)
    with pytest.raises(BackendError, match="Triton does not load"):
        select(device="cuda", kernels="flashinfer")


def test_triton_is_imported_only_for_a_card():
    code = "import sys, tailrace.kernels.select; sys.exit('triton' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


@pytest.mark.parametrize(
    ("device", "asked", "stored", "chosen"),
    [
        ("cpu", "auto", torch.float32, torch.float32),
        ("cpu", "auto", torch.float16, torch.bfloat16),
        ("cpu", "float16", torch.float32, torch.float16),
        ("cuda", "auto", torch.float32, torch.bfloat16),
        ("cuda", "auto", torch.float16, torch.float16),
        ("cuda", "float32", torch.bfloat16, torch.float32),
        ("cuda:1", "auto", torch.bfloat16, torch.float16),
    ],
)
def test_dtype_suits_the_device(two_cards, device, asked, stored, chosen):
    backend = select(device=device, dtype=asked, stored_dtype=stored, kernels="reference")
    assert backend.dtype == chosen


@pytest.mark.parametrize(
    ("choices", "message"),
    [
        ({"device": "tpu"}, "Unknown device 'tpu'"),
        ({"device": "cuda:-1"}, "Unknown device"),
        ({"device": "cuda:2"}, "cuda:0 to cuda:1"),
        ({"device": "cuda:1", "dtype": "bfloat16"}, "--dtype float16"),
        ({"device": "cuda", "kernels": "native"}, "do not run on cuda:0"),
        ({"kernels": "flashinfer"}, "do not run on cpu"),
        ({"kernels": "fast"}, "Unknown kernels"),
        ({"dtype": "int8"}, "Unknown dtype"),
        ({"threads": 0}, "--threads"),
    ],
)
def test_choice_that_cannot_be_met_is_named(two_cards, choices, message):
    with pytest.raises(BackendError, match=message):
        select(**choices)


def test_cuda_without_a_card_names_the_way_out(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(BackendError, match="--device cpu"):
        select(device="cuda")


@pytest.mark.parametrize(
    ("cpus", "groups", "limits", "cores"),
    [
        (range(16), "0::/", {}, 8),
        ([0, 8, 1], "0::/", {"cpu.max": "max 100000"}, 2),
        (range(16), "0::/", {"cpu.max": "350000 100000"}, 3),
        (range(16), "0::/", {"cpu.max": "50000 100000"}, 1),
        (range(16), "0::/a/b", {"a/cpu.max": "20 10", "a/b/cpu.max": "40 10"}, 2),
        (
            range(16),
            "3:cpu,cpuacct:/x",
            {"cpu/cpu.cfs_quota_us": 40, "cpu/cpu.cfs_period_us": 10},
            4,
        ),
        (range(16), "3:cpu:/", {"cpu/cpu.cfs_quota_us": -1, "cpu/cpu.cfs_period_us": 10}, 8),
    ],
)
def test_cores_count_once_within_affinity_and_quota(
    tmp_path, monkeypatch, cpus, groups, limits, cores
):
    files = {f"sys/fs/cgroup/{name}": limit for name, limit in limits.items()}
    files["proc/self/cgroup"] = groups
    for cpu in range(16):
        siblings = f"{cpu % 8},{cpu % 8 + 8}"
        files[f"sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list"] = siblings
    for name, content in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{content}\n")
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(cpus), raising=False)
    assert usable_cores(tmp_path) == cores


@pytest.mark.parametrize("kernels", ["auto", "reference"])
def test_an_int8_cache_has_smaller_pages(kernels):
    shape = PagedKV(4, 2, 80, 0.1)
    small, full = (select(kernels=kernels, kv_cache_dtype=name) for name in ("int8", "auto"))
    assert small.page_bytes(shape) < 0.55 * full.page_bytes(shape)


def test_an_int8_cache_is_refused_on_flashinfer(two_cards):
    with pytest.raises(BackendError, match="no 8-bit KV cache; leave out --kv-cache-dtype"):
        select(device="cuda", kv_cache_dtype="int8")
