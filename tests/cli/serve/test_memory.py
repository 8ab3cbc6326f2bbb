import itertools

import pytest

from tailrace.cli.serve.demands import measure
from tailrace.cli.serve.memory import MemoryDemand, divide
from tailrace.protocol.errors import SetupError
from tailrace.worker.settings import WorkerSettings
from tests.support.adapters import save_adapter
from tests.support.checkpoints import tiny_checkpoint

GIB = 2**30


def demand(model, weights, *devices, grows=True, fixed=False):
    return MemoryDemand(model, devices or ("a",), weights * GIB, (weights + 1) * GIB, grows, fixed)


@pytest.mark.parametrize(
    ("demands", "limits"),
    [
        ([demand("chat", 16), demand("encoder", 1, grows=False)], [76, 4]),
        ([demand("large", 18), demand("small", 9)], [52.33, 27.67]),
        ([demand("chat", 16), demand("own", 39, fixed=True)], [40, 40]),
        ([demand("tight", 75), demand("encoder", 1, grows=False)], [77.5, 2.5]),
        ([demand("x", 1, grows=False), demand("y", 1, grows=False)], [40, 40]),
        ([demand("split", 9, "a", "b"), demand("x", 9, "b"), demand("y", 1, "c")], [40, 40, 80]),
    ],
)
def test_memory_is_divided_alike_in_any_order(demands, limits):
    free = {device: 80 * GIB for each in demands for device in each.devices}
    for pairs in itertools.permutations(zip(demands, limits, strict=True)):
        ordered, expected = zip(*pairs, strict=True)
        assert [x / GIB for x in divide(ordered, free)] == pytest.approx(expected, abs=0.01)


def test_models_that_fit_only_one_at_a_time_are_refused_with_their_sizes():
    with pytest.raises(SetupError, match=r"24\.0 GiB .* on a: 17\.0 GiB for x, 9\.0 GiB for y"):
        divide([demand("x", 16), demand("y", 8)], {"a": 24 * GIB})


def test_a_demand_counts_weights_drafts_and_the_cache_that_was_asked_for(tmp_path):
    model = str(tiny_checkpoint(tmp_path))
    options = [{}, {"draft_model": model}, {"kv_cache_size": GIB}, {"max_model_len": 2048}]
    workers = [WorkerSettings(model=model, device="cpu", **each) for each in options]
    (plain, drafted, sized, long), free = measure(workers, 2**20)
    assert plain.weights == pytest.approx((tmp_path / "model.safetensors").stat().st_size, rel=0.05)
    assert drafted.weights == 2 * plain.weights
    assert (sized.least - plain.least, sized.grows, plain.grows) == (GIB, False, True)
    assert long.least - plain.least == 2 * 2**20  # Its 2,048 tokens take 1 MiB.
    assert free == {"cpu": 2**20}


def test_host_tiers_come_out_of_what_the_workers_on_the_cpu_divide(tmp_path, monkeypatch):
    def left(*sizes):
        each = [{"served_names": (f"m{n}",), "host_cache_size": x} for n, x in enumerate(sizes)]
        return measure([WorkerSettings(model=model, device="cpu", **x) for x in each], None)[1]

    model = str(tiny_checkpoint(tmp_path))
    monkeypatch.setattr("tailrace.cli.serve.demands.free_memory", lambda _: 16 * GIB)
    assert left(None, 0)["cpu"] - left(GIB, 2 * GIB)["cpu"] == 3 * GIB
    with pytest.raises(SetupError, match=r"16\.0 GiB .*: 9\.0 GiB for m0, 9\.0 GiB for m1"):
        left(9 * GIB, 9 * GIB)


def test_an_adapter_demands_its_base_and_room_for_itself(tmp_path):
    base = tiny_checkpoint(tmp_path / "base")
    adapter = save_adapter(base, tmp_path / "adapter", r=8)
    workers = [WorkerSettings(model=str(each), device="cpu") for each in (base, adapter)]
    (plain, adapted), _ = measure(workers, None)
    stored = (adapter / "adapter_model.safetensors").stat().st_size
    assert adapted.model == str(adapter)
    assert 0.9 * stored < adapted.weights - plain.weights < 2 * stored


def test_every_model_that_cannot_be_served_is_named(tmp_path):
    with pytest.raises(SetupError, match=r"Cannot serve \S+one: .* Cannot serve \S+two: "):
        measure([WorkerSettings(model=str(tmp_path / name)) for name in ("one", "two")], None)


def test_on_a_gpu_each_model_also_needs_a_context_and_a_share_is_of_the_whole_card(tmp_path):
    pytest.importorskip("triton")
    from tests.support.simulated.device import SimulatedDevice

    model = str(tiny_checkpoint(tmp_path))
    options = [{}, {"device": "cuda:0", "device_memory": 0.25}, {"device": "cpu"}]
    with SimulatedDevice().installed():
        demands, free = measure([WorkerSettings(model=model, **each) for each in options], 0.5)
    assert [each.devices for each in demands] == [("cuda:0",), ("cuda:0",), ("cpu",)]
    assert demands[0].least > GIB > demands[2].least
    assert [each.host_cache for each in demands] == [None, None, 0]
    assert free["cuda:0"] == 40 * GIB
    assert divide(demands, free)[:2] == [20 * GIB, 20 * GIB]
