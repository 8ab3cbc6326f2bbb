"""What spans shards, with a worker in each."""

import asyncio
import contextlib

import openai
import pytest

from tailrace.gateway.serving.store import ResponseStore
from tailrace.protocol.queue.shards import Shards
from tests.gateway.batches.support import finish, line, outcomes, start_batch
from tests.gateway.support import MODEL, RESPONSE, RESPONSES_PATH
from tests.gateway.worker import ScriptedWorker

pytestmark = pytest.mark.parametrize("deployment", ["cluster"], indirect=True)


@pytest.fixture
def workers(deployment, cell):
    with contextlib.ExitStack() as stack:
        yield [
            stack.enter_context(ScriptedWorker(deployment.url, cell, MODEL, shard=shard))
            for shard in Shards(deployment.url, cell).refresh()
        ]


async def test_batch_lines_continue_responses_that_any_shard_made(workers, start_gateway):
    first, second = (await start_gateway()).sdk, (await start_gateway()).sdk
    made = []
    while not all(worker.jobs for worker in workers):
        made.append(await first.responses.create(**RESPONSE))
    lines = [
        line(each.id, RESPONSES_PATH, previous_response_id=each.id, store=True) for each in made
    ]
    _, output, _ = await finish(second, await start_batch(first, lines, RESPONSES_PATH))
    assert outcomes(output) == {each.id: 200 for each in made}
    stored = await second.responses.retrieve(output[0]["response"]["body"]["id"])
    assert stored.previous_response_id == output[0]["custom_id"]


async def test_response_that_is_deleted_while_it_is_being_stored_stays_deleted(
    gateway, worker, monkeypatch
):
    keep, responses, kept = ResponseStore._keep, gateway.sdk.responses, asyncio.Event()

    async def keep_late(store, spec, *arguments):
        await responses.delete(f"resp_{spec.meta.id}")
        await keep(store, spec, *arguments)
        kept.set()

    monkeypatch.setattr(ResponseStore, "_keep", keep_late)
    made = await responses.create(**RESPONSE, extra_headers={"Idempotency-Key": "k"})
    assert kept.is_set()
    with pytest.raises(openai.NotFoundError):
        await responses.retrieve(made.id)
