from types import SimpleNamespace

import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from tailrace.worker.engine.cache.sizing import CacheSizing, cpu_cache_size, default_host_size
from tailrace.worker.models.interface import Capacity, Footprint

KIB, MIB, GIB = 2**10, 2**20, 2**30
STEP = 128, 512  # Sequences and tokens.
BYTES = st.just(0) | st.integers(1, 500)


@given(BYTES, BYTES, BYTES, st.integers(1, 300), st.integers(0, 50_000), st.integers(1, 2000))
def test_division_stays_within_the_size_and_holds_the_longest_sequence(
    page, window_page, slot, window, size, limit
):
    sizing = CacheSizing(Footprint(page, window_page, slot, window), 16)
    length = sizing.longest(size, limit)
    assert length == limit or sizing.bytes_of(sizing.least(length + 1)) > size
    assume(length)
    capacity, least = sizing.divide(size, length, *STEP), sizing.least(length)
    assert sizing.bytes_of(capacity) <= size
    for kind in ("pages", "window_pages", "slots"):
        assert getattr(capacity, kind) >= getattr(least, kind)
        assert bool(getattr(capacity, kind)) == bool(getattr(least, kind))


def divide(**footprint):
    return CacheSizing(Footprint(**footprint), 16).divide(4 * GIB, 32768, *STEP)


def test_large_slots_take_half_and_small_ones_what_they_need():
    assert divide(page=512 * KIB, slot=64 * MIB) == Capacity(4096, 0, 32)
    assert divide(page=512 * KIB, slot=MIB) == Capacity(7168, 0, 512)


def test_narrow_windows_leave_most_to_full_pages():
    capacity = divide(page=256 * KIB, window_page=256 * KIB, window=128)
    assert capacity == Capacity(16384 - 2336, 2 * 128 * 9 + 32, 0)


def test_model_with_only_windows_gives_them_everything():
    assert divide(window_page=2 * MIB, window=4096) == Capacity(0, 2048, 0)


@pytest.mark.parametrize(
    ("free", "length", "required", "size"),
    [
        pytest.param(256, 1024, False, 4, id="short context"),
        pytest.param(8, 1024, False, 2, id="short context, small host"),
        pytest.param(256, 8192, False, 16, id="sixteen contexts"),
        pytest.param(64, 40960, False, 16, id="a quarter"),
        pytest.param(14, 40960, False, 5, id="one context"),
        pytest.param(6, 40960, False, 3, id="never more than half"),
        pytest.param(48, 262144, False, 16, id="enough for an agent"),
        pytest.param(80, 262144, True, 32, id="the context asked for"),
    ],
)
def test_cpu_cache_follows_the_free_memory_and_the_context(free, length, required, size):
    sizing = CacheSizing(Footprint(page=2 * MIB), 16)  # 8,192 tokens in each GiB.
    assert cpu_cache_size(free * GIB, [sizing], length, required=required) == size * GIB


@pytest.mark.parametrize(
    ("gpus", "visible", "installed", "limit", "expected"),
    [
        (1, 1, 1, None, 64),
        (0.5, 1, 1, None, 32),  # Two workers on one card.
        (4, 8, 8, None, 32),
        (1, 1, 8, None, 8),  # Seven more workers may each see one of the others.
        (1, 1, 8, 16, 4),
        (1, 2, 8, 16, 2),
    ],
)
def test_a_default_host_tier_leaves_room_for_the_other_gpus(
    gpus, visible, installed, limit, expected, tmp_path, monkeypatch
):
    for gpu in range(installed):
        (tmp_path / f"proc/driver/nvidia/gpus/{gpu}").mkdir(parents=True)
    (group := tmp_path / "sys/fs/cgroup").mkdir(parents=True)
    (tmp_path / "proc/self").mkdir()
    (tmp_path / "proc/self/cgroup").write_text("0::/\n")
    (group / "memory.max").write_text(str(limit * GIB) if limit else "max")
    (group / "memory.current").write_text("0")
    (group / "memory.stat").write_text("")
    monkeypatch.setattr("torch.cuda.device_count", lambda: visible)
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(available=256 * GIB))
    assert default_host_size(gpus, tmp_path) == expected * GIB
