import subprocess
import sys

import pytest
import torch
from structlog.testing import capture_logs

from tailrace.kernels.interface.state import PagedKV, Recurrent
from tailrace.kernels.select import BackendError, select_backend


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
    monkeypatch.setitem(sys.modules, "tailrace.kernels.cpu.backend", None)


@pytest.fixture
def two_cards(monkeypatch):
    """cuda:0 has bfloat16, and cuda:1 is older."""
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "set_device", lambda index: None)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda d: [(8, 6), (7, 5)][d.index])


def test_native_is_the_default_on_a_cpu_and_has_the_cores_to_itself():
    pytest.importorskip("tailrace.kernels.cpu.backend", exc_type=ImportError)
    assert select().name == "native"
    assert torch.get_num_threads() == 1


def test_dtype_that_the_native_kernels_lack_falls_back():
    pytest.importorskip("tailrace.kernels.cpu.backend", exc_type=ImportError)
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


@pytest.mark.parametrize(("device", "chosen"), [("cuda", torch.float16), ("cpu", torch.float32)])
def test_model_that_prefers_float16_gets_it_on_a_card(two_cards, device, chosen):
    choices = {"stored_dtype": torch.float32, "kernels": "reference", "prefers_float16": True}
    assert select(device=device, **choices).dtype == chosen


@pytest.mark.parametrize(("card", "chosen"), [(0, torch.bfloat16), (1, torch.float32)])
def test_model_that_overflows_float16_never_gets_it(two_cards, card, chosen):
    choices = {"stored_dtype": torch.float16, "kernels": "reference", "overflows_float16": True}
    assert select(device=f"cuda:{card}", **choices).dtype == chosen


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


@pytest.mark.parametrize("kernels", ["auto", "reference"])
@pytest.mark.parametrize("eight_bits", ["int8", "fp8"])
def test_an_8_bit_cache_has_smaller_pages(kernels, eight_bits):
    shape = PagedKV(4, 2, 80, 0.1)
    small, full = (select(kernels=kernels, kv_cache_dtype=name) for name in (eight_bits, "auto"))
    assert small.page_bytes(shape) < 0.55 * full.page_bytes(shape)


def test_an_int8_cache_is_refused_on_flashinfer(two_cards):
    with pytest.raises(BackendError, match="no int8 KV cache; use --kv-cache-dtype fp8"):
        select(device="cuda", kv_cache_dtype="int8")


def test_an_fp8_cache_on_a_cpu_takes_the_reference_and_names_the_better_choice():
    remedy = "no fp8 KV cache; use --kv-cache-dtype int8"
    with capture_logs() as logs:
        backend = select(kv_cache_dtype="fp8")
    assert (backend.name, backend.page_dtype) == ("reference", torch.float8_e4m3fn)
    assert remedy in logs[0]["reason"]
    with pytest.raises(BackendError, match=remedy):
        select(kernels="native", kv_cache_dtype="fp8")
