import pytest
import torch

from tailrace.worker.utils.devices import free_memory

CPU = torch.device("cpu")
MIB = 2**20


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
