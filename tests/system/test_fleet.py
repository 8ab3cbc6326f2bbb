"""Several workers and models on one Redis."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.cli.bench.support import bench, rows
from tests.support.checkpoints import tiny_checkpoint
from tests.support.deployment import MODEL, Deployment
from tests.support.processes import wait_until


@pytest.fixture(scope="module")
def fleet(tmp_path_factory, redis_server, smol):
    folder = tmp_path_factory.mktemp("fleet")
    first, second = (
        tiny_checkpoint(folder / f"{seed}", seed=seed, tokenizer=smol) for seed in (0, 1)
    )
    with Deployment(folder, redis_server.url, "fleet") as fleet:
        fleet.front = fleet.gateway()
        fleet.pair = [fleet.worker(first), fleet.worker(first)]
        other = fleet.worker(second, name="other")
        for process in (fleet.front, *fleet.pair, other):
            process.wait_ready()
        yield fleet


def complete(fleet, prompt, model=MODEL):
    options = {"max_tokens": 40, "temperature": 0, "extra_body": {"ignore_eos": True}}
    return fleet.front.client.completions.create(model=model, prompt=prompt, **options)


def test_two_workers_share_one_queue(fleet):
    with ThreadPoolExecutor(16) as pool:
        texts = list(pool.map(lambda i: complete(fleet, f"{i % 4}").choices[0].text, range(32)))
    assert texts == texts[:4] * 8
    served = [{line["request_id"] for line in w.logged("job ended")} for w in fleet.pair]
    assert all(served)
    assert served[0].isdisjoint(served[1])
    wait_until(fleet.is_idle)


def test_each_model_answers_from_its_own_queue(fleet):
    assert {model.id for model in fleet.front.client.models.list()} == {MODEL, "other"}
    texts = [complete(fleet, "Hello", model).choices[0].text for model in (MODEL, "other")]
    assert texts[0] != texts[1]


def test_bench_compares_two_models(fleet):
    servers = [f"a={fleet.front.url}", f"b={fleet.front.url}/v1", "--model=b=other"]
    result = bench(*servers, "--workload=agent", "--requests=2", "--rounds=1")
    assert result.exit_code == 0, result.stderr
    shown = rows(result.stdout)
    assert [float(row["Ratio"]) > 0 for row in shown.values()] == [True, True]
    assert 70 < int(shown["agent", "b"]["Cached"].removesuffix("%")) < 90
