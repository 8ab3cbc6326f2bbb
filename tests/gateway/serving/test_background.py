import asyncio

import openai
import pytest
from openai.types.responses import Response

from tests.gateway import script
from tests.gateway.support import (
    CHAT,
    CHAT_PATH,
    MODEL,
    RESPONSE,
    RESPONSES_PATH,
    also_on_a_cluster,
    until,
)

BACKGROUND = RESPONSE | {"background": True}


@pytest.fixture
def all_ended(deployment):
    shard = deployment.workers_shard
    with shard.connect() as client:
        yield lambda: until(lambda: not client.xlen(shard.keys.queue(MODEL)))


@also_on_a_cluster
async def test_response_goes_from_queued_to_completed(gateway, start_gateway, worker, all_ended):
    worker.takes_jobs, worker.hold_back = False, 3
    made = await gateway.sdk.responses.create(**BACKGROUND)
    Response.model_validate(made.to_dict())
    responses = (await start_gateway()).sdk.responses
    assert (made.status, made.background) == ("queued", True)
    assert await responses.retrieve(made.id) == made
    worker.takes_jobs = True
    await until(lambda: worker.is_running_a_job)
    assert (await responses.retrieve(made.id)).status == "in_progress"
    assert (await responses.input_items.list(made.id)).data[0].content[0].text == "Hi"
    with pytest.raises(openai.BadRequestError, match="has not completed"):
        await responses.create(**RESPONSE, previous_response_id=made.id)
    worker.hold_back = 0
    await all_ended()
    done = await responses.retrieve(made.id)
    assert (done.status, done.output_text) == ("completed", "Olé 0")
    assert await responses.cancel(made.id) == done


@also_on_a_cluster
async def test_reply_that_nobody_saw_end_is_stored_from_its_log(
    gateway, worker, all_ended, deployment
):
    redis, keys = deployment.workers_shard.connect(), deployment.workers_shard.keys
    made = await gateway.sdk.responses.create(**BACKGROUND)
    await all_ended()
    log = keys.log(worker.jobs[0].id)
    assert redis.ttl(log) > 86_000
    await gateway.sdk.responses.create(**RESPONSE, previous_response_id=made.id, store=False)
    assert [m.content for m in worker.jobs[1].task.prompts[0].messages] == ["Hi", "Olé 0", "Hi"]
    assert 0 < redis.ttl(log) <= 600
    redis.delete(log, f"{keys.prefix}job:{worker.jobs[0].id}")
    assert (await gateway.sdk.responses.retrieve(made.id)).output_text == "Olé 0"


@pytest.mark.parametrize("running", [False, True])
async def test_cancel_ends_the_job_and_shows_in_the_status(gateway, worker, all_ended, running):
    worker.takes_jobs, worker.hold_back, responses = running, 3, gateway.sdk.responses
    made = await responses.create(**BACKGROUND)
    await until(lambda: worker.is_running_a_job == running)
    for action in (responses.cancel, responses.cancel, responses.retrieve):
        assert (await action(made.id)).status == "cancelled"
    await all_ended()


async def test_refusal_shows_as_failed(gateway, all_ended):
    made = await gateway.sdk.responses.create(**BACKGROUND | {"input": "a" * 600})
    await all_ended()
    failed = await gateway.sdk.responses.retrieve(made.id)
    assert (failed.status, failed.error.code) == ("failed", "context_length_exceeded")


async def test_stream_starts_again_after_any_sequence_number(gateway, start_gateway, worker):
    worker.script, responses = script.AGENT_TURN, (await start_gateway()).sdk.responses
    steps = [step async for step in await gateway.sdk.responses.create(**BACKGROUND, stream=True)]
    assert [step.response.status for step in steps[:3]] == ["queued", "queued", "in_progress"]
    made = steps[0].response
    for number in range(len(steps) + 1):
        rest = await responses.retrieve(made.id, stream=True, starting_after=number)
        assert [step async for step in rest] == steps[number + 1 :]
    async with responses.stream(response_id=made.id) as again:
        assert (await again.get_final_response()).output_text == "Let me look."
    refusal = await gateway.http.get(f"{RESPONSES_PATH}/{made.id}?stream=true&starting_after=x")
    assert (await refusal.json())["error"]["param"] == "starting_after"


async def test_shutdown_takes_no_sequence_number(gateway, start_gateway, worker):
    worker.hold_back, steps = 3, []
    stream = await gateway.sdk.responses.create(**BACKGROUND, stream=True)
    gateway.relay.drain(0.05)

    async def read():
        async for step in stream:
            steps.append(step)

    with pytest.raises(openai.APIError, match="shutting down"):
        await read()
    worker.hold_back, responses = 0, (await start_gateway()).sdk.responses
    last = steps[-1].sequence_number
    stream = await responses.retrieve(steps[0].response.id, stream=True, starting_after=last)
    await read()
    assert [step.sequence_number for step in steps] == list(range(len(steps)))
    assert steps[-1].response.output_text == "Olé 0"


@pytest.mark.parametrize("stage", ["running", "ended", "stored"])
@also_on_a_cluster
async def test_no_replay_brings_back_a_deleted_response(gateway, worker, all_ended, stage):
    worker.hold_back, responses = 3 if stage == "running" else 0, gateway.sdk.responses
    request = BACKGROUND | {"extra_headers": {"Idempotency-Key": "k"}}
    made = await responses.create(**request)
    await (until(lambda: worker.is_running_a_job) if stage == "running" else all_ended())
    if stage == "stored":
        await responses.retrieve(made.id)
    await responses.delete(made.id)
    await all_ended()
    assert (await gateway.http.get(f"/v1/streams/{worker.jobs[0].id}")).status == 404
    outcomes = await asyncio.gather(
        responses.create(**request),
        responses.retrieve(made.id, stream=True),
        responses.retrieve(made.id),
        responses.delete(made.id),
        return_exceptions=True,
    )
    assert {type(outcome) for outcome in outcomes} == {openai.NotFoundError}


async def test_other_keys_and_other_jobs_are_not_found(worker, start_gateway):
    gateway, worker.hold_back = await start_gateway(api_keys=("unused", "other")), 3
    own, other = gateway.sdk.responses, gateway.sdk.with_options(api_key="other").responses
    made = await own.create(**BACKGROUND)
    headers = {"X-Resumable": "true", "x-api-key": "unused"}
    chat = await gateway.http.post(CHAT_PATH, json=CHAT | {"stream": True}, headers=headers)
    for responses, wanted in [(other, made.id), (own, f"resp_{chat.headers['X-Request-Id']}")]:
        for action in (responses.retrieve, responses.cancel, responses.delete):
            with pytest.raises(openai.NotFoundError):
                await action(wanted)
        with pytest.raises(openai.NotFoundError):
            await responses.retrieve(wanted, stream=True)
    assert not worker.lost


async def test_plain_response_can_be_neither_followed_nor_cancelled(gateway):
    made = await gateway.sdk.responses.create(**RESPONSE)
    with pytest.raises(openai.BadRequestError, match="background"):
        await gateway.sdk.responses.cancel(made.id)
    with pytest.raises(openai.BadRequestError, match="background"):
        await gateway.sdk.responses.retrieve(made.id, stream=True)
