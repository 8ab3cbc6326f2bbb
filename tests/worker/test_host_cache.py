from types import SimpleNamespace

import pytest
import torch

from tailrace.worker.loading import _tiers
from tailrace.worker.settings import WorkerSettings


@pytest.mark.parametrize("is_integrated", [0, 1])
def test_gpu_gets_a_host_tier_by_default_unless_its_memory_is_the_hosts(is_integrated, monkeypatch):
    card = SimpleNamespace(is_integrated=is_integrated)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: card)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (2**30, 2**30))
    backend = SimpleNamespace(device=torch.device("cuda", 0))
    assert bool(_tiers(WorkerSettings(model="any"), None, backend, None)) != is_integrated
