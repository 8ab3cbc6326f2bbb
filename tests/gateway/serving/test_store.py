import openai
import pytest
from openai.types.responses import ResponseItemList

from tailrace.gateway.serving.store import ResponseStore
from tailrace.protocol.queue.cell import Keys
from tests.gateway import script
from tests.gateway.support import MODEL, RESPONSE, RESPONSES_PATH, also_on_a_cluster, steps_of
from tests.gateway.worker import ScriptedWorker
from tests.support.processes import RedisServer


@pytest.fixture
def stored_keys(redis_server, cell):
    return lambda: redis_server.client.keys(f"{Keys(cell).prefix}response:*")


def said(worker):
    return [(m.role, m.content) for m in worker.jobs[-1].task.prompts[0].messages]


async def follow(gateway, previous, text="Go on", **fields):
    create = gateway.sdk.responses.create
    return await create(model=MODEL, input=text, previous_response_id=previous.id, **fields)


async def test_response_is_there_at_its_last_event_on_any_gateway(gateway, start_gateway, worker):
    other = await start_gateway()
    worker.script = script.AGENT_TURN
    async for step in await gateway.sdk.responses.create(
        **RESPONSE, stream=True, metadata={"a": "b"}
    ):
        if step.type == "response.completed":
            stored = await other.sdk.responses.retrieve(step.response.id)
    assert stored.to_dict() == step.response.to_dict()
    assert stored.metadata == {"a": "b"}

    await other.sdk.responses.delete(stored.id)
    for action in (gateway.sdk.responses.retrieve, gateway.sdk.responses.delete):
        with pytest.raises(openai.NotFoundError):
            await action(stored.id)


@also_on_a_cluster
async def test_chain_carries_items_but_not_instructions(gateway, worker):
    first = await gateway.sdk.responses.create(**RESPONSE, instructions="Old")
    second = await follow(gateway, first, "Two")
    await follow(gateway, second, "Three", instructions="New", store=False)
    answer = ("assistant", "Olé 0")
    turns = [("user", "Hi"), answer, ("user", "Two"), answer, ("user", "Three")]
    assert said(worker) == [("system", "New"), *turns]


async def test_chain_takes_even_room_and_its_start_lasts_as_long_as_its_end(
    gateway, worker, redis_server, stored_keys
):
    worker.script, redis = script.AGENT_TURN, redis_server.client
    response = await gateway.sdk.responses.create(**RESPONSE)
    (start,) = stored_keys()
    assert 86_000 < redis.ttl(start) <= 86_400
    redis.expire(start, 60)
    for _ in range(5):
        response = await follow(gateway, response)
    assert redis.ttl(start) > 86_000
    sizes = {sum(map(len, redis.hvals(key))) for key in stored_keys() if key != start}
    assert len(sizes) == 1


async def test_chain_that_has_lost_its_start_says_so(gateway):
    first = await gateway.sdk.responses.create(**RESPONSE)
    second = await follow(gateway, first)
    await gateway.sdk.responses.delete(first.id)
    with pytest.raises(openai.BadRequestError, match=first.id) as caught:
        await follow(gateway, second)
    assert caught.value.code == "previous_response_not_found"


async def test_nothing_is_kept_without_store(gateway, stored_keys):
    response = await gateway.sdk.responses.create(**RESPONSE, store=False)
    await steps_of(gateway, store=False)
    assert stored_keys() == []
    with pytest.raises(openai.BadRequestError, match="never stored"):
        await follow(gateway, response)


async def test_references_stand_for_stored_items_up_to_a_limit(worker, start_gateway):
    responses = (await start_gateway(max_body_size=2000)).sdk.responses
    first = await responses.create(**RESPONSE)
    (asked,) = (await responses.input_items.list(first.id)).data
    answer = {"type": "item_reference", "id": first.output[0].id}
    await responses.create(model=MODEL, input=[{"id": asked.id}, answer])
    assert said(worker) == [("user", "Hi"), ("assistant", "Olé 0")]
    with pytest.raises(openai.BadRequestError, match=r"input\[1\].*'msg_0' was not found"):
        await responses.create(model=MODEL, input=[answer, {"id": "msg_0"}])
    with pytest.raises(openai.APIStatusError, match="referred to exceed"):
        await responses.create(model=MODEL, input=[answer] * 20)


async def test_input_items_are_paged_in_either_order(gateway):
    items = [{"role": role, "content": str(i)} for i, role in enumerate(["user", "assistant"] * 3)]
    response = await gateway.sdk.responses.create(model=MODEL, input=items)
    path = f"{RESPONSES_PATH}/{response.id}/input_items"
    ResponseItemList.model_validate(await (await gateway.http.get(path)).json(), strict=True)
    for order, texts in [({}, "543210"), ({"order": "asc"}, "012345")]:
        pages = gateway.sdk.responses.input_items.list(response.id, limit=4, **order)
        assert "".join([item.content[0].text async for item in pages]) == texts
    for name in ("limit", "order", "after"):
        refusal = await gateway.http.get(path, params={name: "0"})
        assert (await refusal.json())["error"]["param"] == name


async def test_key_sees_only_its_own_responses(worker, start_gateway):
    sdk = (await start_gateway(api_keys=("unused", "other"))).sdk
    own, other = await sdk.responses.create(**RESPONSE), sdk.with_options(api_key="other").responses
    for action in (other.retrieve, other.delete, other.input_items.list):
        with pytest.raises(openai.NotFoundError):
            await action(own.id)
    for fields in ({"previous_response_id": own.id}, {"input": [{"id": own.output[0].id}]}):
        with pytest.raises(openai.BadRequestError, match="not found"):
            await other.create(**RESPONSE | fields)
    assert (await sdk.responses.retrieve(own.id)).id == own.id


async def test_unknown_format_is_not_guessed_at(gateway, redis_server, stored_keys):
    response = await gateway.sdk.responses.create(**RESPONSE)
    redis_server.client.hset(stored_keys()[0], "format", 2)
    with pytest.raises(openai.InternalServerError, match="another version"):
        await gateway.sdk.responses.retrieve(response.id)


async def test_redis_that_fills_up_before_the_end_fails_the_response_and_says_why(
    start_gateway, tmp_path, cell, monkeypatch
):
    save = ResponseStore.save

    async def save_while_full(*arguments, **options):
        redis.client.config_set("maxmemory", 1)
        try:
            await save(*arguments, **options)
        finally:
            redis.client.config_set("maxmemory", 0)

    monkeypatch.setattr(ResponseStore, "save", save_while_full)
    with RedisServer(tmp_path) as redis, ScriptedWorker(redis.url, cell, MODEL):
        gateway = await start_gateway(redis.url)
        with pytest.raises(openai.RateLimitError, match="too full to store"):
            await gateway.sdk.responses.create(**RESPONSE)
        failed = (await steps_of(gateway))[-1]["response"]
    assert (failed["status"], failed["error"]["code"]) == ("failed", "rate_limit_exceeded")
    assert failed["output"][0]["content"][0]["text"] == "Olé 0"


async def test_an_idempotency_key_stays_taken_while_its_response_is_stored(
    start_gateway, worker, redis_server, cell
):
    gateway, keyed = await start_gateway(), {"extra_headers": {"Idempotency-Key": "k"}}
    responses = gateway.sdk.responses
    first = await responses.create(**RESPONSE, **keyed)
    assert await responses.create(**RESPONSE, **keyed) == first
    job, log = (f"{Keys(cell).prefix}{kind}:{worker.jobs[0].id}" for kind in ("job", "log"))
    assert redis_server.client.delete(job, log) == 2  # As --stream-retention does.
    with pytest.raises(openai.UnprocessableEntityError, match=first.id):
        await follow(gateway, first, **keyed)
    assert await responses.retrieve(first.id) == first
    await responses.delete(first.id)
    assert (await responses.create(**RESPONSE, **keyed)).status == "completed"
