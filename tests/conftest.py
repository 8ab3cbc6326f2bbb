import gc
import os
import sys
import uuid
from types import SimpleNamespace

import pytest
from hypothesis import HealthCheck, settings

from tailrace.protocol.queue.shards import Shards
from tests.support.cluster import RedisCluster
from tests.support.models import download
from tests.support.processes import RedisServer

pytest_plugins = ["tests.support.skips", "tests.support.slow"]

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
for name in [name for name in os.environ if name.startswith("OTEL_")]:
    del os.environ[name]  # Or the tests' spans would go to a developer's own collector.
# The cores are shared with other tests, and a thread that spins while it waits takes one of them.
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("OMP_WAIT_POLICY", "passive")
gc.set_threshold(20_000)  # At the default, a sixth of each large import goes on collections.

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_collection_finish():
    gc.freeze()  # Or each full collection would walk all that the tests import.


def pytest_runtest_setup(item):
    if "torch" in sys.modules:  # Selecting a back end leaves it a thread for each core.
        sys.modules["torch"].set_num_threads(int(os.environ["OMP_NUM_THREADS"]))
    if item.get_closest_marker("cuda"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs an NVIDIA GPU")


@pytest.fixture(scope="session")
def smol():
    """The folder of SmolLM2-135M-Instruct."""
    return download()


@pytest.fixture(scope="session")
def redis_server(tmp_path_factory):
    """One Redis for all tests that leave it running. Each keeps to a `cell` of its own."""
    with RedisServer(tmp_path_factory.mktemp("redis")) as server:
        yield server


@pytest.fixture(scope="session")
def redis_cluster(tmp_path_factory):
    """Three masters, for all tests that leave them running. A test may move its shards' slots."""
    with RedisCluster(tmp_path_factory.mktemp("cluster")) as cluster:
        yield cluster


@pytest.fixture
def deployment(request, redis_server, cell):
    """One Redis, or under `also_on_a_cluster` one whose only worker is not in the home shard."""
    is_cluster = getattr(request, "param", None) == "cluster"
    url = request.getfixturevalue("redis_cluster").url if is_cluster else redis_server.url
    home, *others = Shards(url, cell).refresh()
    return SimpleNamespace(url=url, home=home, workers_shard=(others or [home])[-1])


@pytest.fixture
def cell():
    return uuid.uuid4().hex[:8]
