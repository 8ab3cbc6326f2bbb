import pytest
import torch

from tailrace.worker.engine import recovery as memory
from tailrace.worker.engine.build import build_engine
from tailrace.worker.engine.cache.sizing import CacheSizing
from tailrace.worker.models import loader as native_model
from tailrace.worker.models.interface import Footprint
from tailrace.worker.utils.devices import free_memory
from tests.support.checkpoints import tiny_checkpoint
from tests.worker.engine.support import open_model

CPU = torch.device("cpu")
MIB, GIB = 2**20, 2**30


@pytest.mark.parametrize(
    "files",
    [
        {
            "proc/self/cgroup": "0::/pod/box",
            "sys/fs/cgroup/pod/box/memory.max": "max",
            "sys/fs/cgroup/pod/memory.max": 100 * MIB,
            "sys/fs/cgroup/pod/memory.current": 70 * MIB,
            "sys/fs/cgroup/pod/memory.stat": f"anon 1\ninactive_file {10 * MIB}",
        },
        {
            "proc/self/cgroup": "3:cpu:/\n2:memory:/seen/only/by/the/host",
            "sys/fs/cgroup/memory/memory.limit_in_bytes": 100 * MIB,
            "sys/fs/cgroup/memory/memory.usage_in_bytes": 70 * MIB,
            "sys/fs/cgroup/memory/memory.stat": f"total_inactive_file {10 * MIB}",
        },
    ],
    ids=["v2", "v1"],
)
def test_limit_of_a_container_counts(tmp_path, files):
    for name, content in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{content}\n")
    assert free_memory(CPU, tmp_path) == 40 * MIB


@pytest.mark.parametrize(
    ("free", "length", "required", "pool"),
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
def test_cpu_pool_follows_the_free_memory_and_the_context(free, length, required, pool):
    sizing = CacheSizing(Footprint(page=2 * MIB), 16)  # 8,192 tokens in each GiB.
    assert memory.cpu_cache_size(free * GIB, [sizing], length, required=required) == pool * GIB


@pytest.mark.parametrize(
    ("free", "options", "length"),
    [
        (3 * MIB, {}, 2048),
        (MIB, {}, 1024),
        (3 * MIB, {"expert_cache": 2 * MIB}, 1536),
        (5 * MIB, {"drafts": True}, 2048),
    ],
)
def test_default_cache_grows_to_hold_the_context(tmp_path, monkeypatch, free, options, length):
    """The model's 2,048 tokens take 1 MiB."""
    monkeypatch.setattr(native_model, "least_free_memory", lambda device: free)
    checkpoint, backend = open_model(tiny_checkpoint(tmp_path), "reference")
    if "drafts" in options:
        options = {"drafts": checkpoint}
    assert build_engine(checkpoint, backend, **options)[1] == length
