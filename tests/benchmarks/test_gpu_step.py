"""What `benchmarks.gpu_step` counts, and that its simulated device would notice."""

from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

pytest.importorskip("triton", reason="Triton is built for Linux only")

from tests.support.simulated.device import CUDA, SimulatedDevice
from tests.support.simulated.worker import Load, SimulatedWorker

LAYERS = 3
LOADS = {
    "greedy": Load("greedy", 4, 30, 16),
    "penalties": Load("penalties", 4, 30, 16),
    "json": Load("json", 16, 60, 100),
    "drafts": Load("repetitive", 4, 30, 400),
}


@pytest.fixture(scope="module")
def steps(smol, redis_server):
    small = {"hf_overrides": {"num_hidden_layers": LAYERS}, "max_sequences": 16}
    served = {}
    for speculate, names in (("off", ["greedy", "penalties", "json"]), ("ngram", ["drafts"])):
        with (
            ThreadPoolExecutor(1) as clients,
            SimulatedWorker.start(smol, redis_server.url, 1e-3, speculate=speculate, **small) as on,
        ):
            served |= {name: on.serve(LOADS[name], clients) for name in names}
    return served


@pytest.mark.parametrize("name", LOADS)
def test_step_without_a_prompt_is_one_graph(steps, name):
    plain = [step for step in steps[name] if not step.has_prompt]
    assert {step.is_one_graph for step in plain} == {True}
    assert any(step.tokens > step.sequences for step in plain) == (name in ("json", "drafts"))


def test_step_with_a_prompt_takes_two_host_calls_a_layer_and_ten_more(steps):
    prompts = [step for each in steps.values() for step in each if step.has_prompt]
    assert max(step.host_calls for step in prompts) <= 2 * LAYERS + 10


@pytest.mark.parametrize("name", LOADS)
def test_host_waits_only_to_read_tokens(steps, name):
    assert not sum((step.waits for step in steps[name]), Counter())


@pytest.mark.parametrize(
    ("work", "calls", "wait"),
    [
        (lambda x, _: x[1:].view(-1), 0, None),
        (lambda x, _: (x + 1).mul_(2), 2, None),
        (lambda x, pinned: x.copy_(pinned, non_blocking=True), 1, None),
        (lambda x, pinned: pinned.copy_(x), 1, "blocking copy"),
        (lambda x, _: x.copy_(torch.ones(4), non_blocking=True), 1, "pageable copy"),
        (lambda x, _: x.cpu(), 1, "pageable copy"),
        (lambda x, _: torch.tensor([1], device=x.device), 1, "pageable copy"),
        (lambda x, _: x[[0, 1]], 1, "index on the host"),
        (lambda x, _: x.tolist(), 0, "tolist"),
        (lambda x, _: x[0].item(), 0, "item"),
        (lambda x, _: torch.cuda.synchronize(), 0, "synchronize"),
    ],
)
def test_device_counts_calls_and_waits(work, calls, wait):
    with SimulatedDevice().installed() as device:
        work(torch.empty(4, device=CUDA), torch.empty(4, pin_memory=True))
    assert (device.calls.total(), list(device.waits)) == (calls, [wait] if wait else [])
