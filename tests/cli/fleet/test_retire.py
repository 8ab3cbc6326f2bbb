import asyncio

import pytest

from tailrace.protocol.queue.producer import Producer
from tailrace.protocol.reports import ModelCard
from tests.protocol.admin.support import beat, leave
from tests.protocol.support import events_of, job

NAME = "org/m 1%"
CARD = ModelCard(NAME, NAME, 0)


async def test_model_goes_with_its_aliases_and_its_waiting_jobs_get_the_cause(
    operate, hands, redis_server, cell
):
    beat(hands(names=["other"]), model="other")
    worker = beat(hands(names=[NAME, "alias"]), model=NAME)
    async with (
        Producer(redis_server.url, cell) as producer,
        producer.submit(job(), CARD) as prepared,
    ):
        worker.prepare_all()
        worker.heartbeat(0, alive=False)
        for _ in range(300):  # More than one script ends.
            redis_server.client.xadd(producer.keys.queue(NAME), {"id": "nobody's"})
        async with producer.submit(job(), CARD) as queued:
            result = await asyncio.to_thread(operate, "retire", "alias")
            ends = [(await events_of(reader))[-1] for reader in (prepared, queued)]
        assert [card.name for card in await producer.models()] == ["other"]
    assert result.stdout == f"Retired {NAME} (also named alias), and ended 2 waiting jobs.\n"
    assert all((end.status, end.code) == (404, "model_not_found") for end in ends)
    assert "retired" in ends[0].message
    assert NAME not in (await asyncio.to_thread(operate, "status")).stdout


@pytest.mark.parametrize(
    ("wanted", "draining", "error"),
    [("m", False, "has a worker"), ("m", True, "has a worker"), ("n", False, "No model is named")],
)
def test_refusal_changes_nothing(operate, hands, redis_server, cell, wanted, draining, error):
    worker = beat(hands(), draining=draining)
    leave(redis_server.url, cell, job())
    result = operate("retire", wanted)
    assert result.exit_code == 1
    assert error in result.stderr
    assert redis_server.client.hexists(f"tailrace:{{{cell}}}:models", "m")
    assert worker.claim_all()


def test_queue_is_kept_for_a_worker_that_has_its_name_as_an_alias(
    operate, hands, redis_server, cell
):
    leave(redis_server.url, cell, job())
    beat(hands(names=["n", "m"]), model="n")
    assert "has a worker" in operate("retire", "m").stderr
