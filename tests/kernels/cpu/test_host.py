import os

import pytest

from tailrace.kernels.cpu.host import usable_cores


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
