"""A gateway never looks inside an image, so any bytes stand for one here."""

import base64
import functools
from urllib.parse import quote

import openai
import pytest

from tailrace.gateway.http.limits import MAX_IMAGES
from tests.gateway import script
from tests.gateway.serving.images.support import received, show
from tests.gateway.support import MODEL
from tests.support.images import anthropic_part, asking, chat_part, responses_part, text_part

A, B = b"first", b"second"
TOO_MANY = "[An image is left out here, because there are too many images. You cannot see it.]"


async def test_chat_keeps_images_in_their_places_among_the_text(gateway, worker):
    parts = [chat_part(A), text_part("é"), text_part("b"), chat_part(B), chat_part(A)]
    result = {"role": "tool", "tool_call_id": "c", "content": [text_part("got"), chat_part(B)]}
    await gateway.sdk.chat.completions.create(model=MODEL, messages=[*asking(*parts), result])
    assert received(worker) == [("user", A, "é\nb", B, A), ("tool", "got", B)]


async def test_messages_has_images_in_turns_results_and_documents(gateway, worker):
    result = {"type": "tool_result", "tool_use_id": "c", "content": [anthropic_part(B)]}
    source = {"type": "content", "content": [anthropic_part(A)]}
    document = {"type": "document", "title": "T", "source": source}
    messages = asking(text_part("see"), anthropic_part(A), result | {"is_error": True}, document)
    await gateway.claude.messages.create(model=MODEL, max_tokens=9, messages=messages)
    assert received(worker) == [("tool", "Error: ", B), ("user", "see", A, "T", A)]


async def test_later_response_still_has_the_images_of_earlier_ones(gateway, worker):
    create = gateway.sdk.responses.create
    first = await create(model=MODEL, input=asking(responses_part(A), text_part("?", "input_text")))
    output = {"type": "function_call_output", "call_id": "c", "output": [responses_part(B)]}
    await create(model=MODEL, previous_response_id=first.id, input=[output])
    assert received(worker) == [("user", A, "?"), ("assistant", "Olé 0"), ("tool", B)]


async def test_base64_is_read_however_an_encoder_spells_it(gateway, worker):
    data = bytes(range(256))
    usual = base64.b64encode(data).decode()
    spellings = [
        base64.encodebytes(data).decode().replace("\n", "\r\n"),
        base64.urlsafe_b64encode(data).decode(),
        usual.rstrip("="),
        quote(usual),
        quote(base64.encodebytes(data), safe="").replace("%2F", "%2f"),
    ]
    links = [f"data:image/jpeg;base64,{text}" for text in spellings]
    assert await show(gateway, *links, f"DATA:;charset=utf-8;BASE64,{usual}") == (200, None)
    assert received(worker) == [("user", *[data] * 6)]


async def test_data_that_cannot_be_read_is_named(gateway, worker):
    for link, cause in [
        ("data:image/png;base64,b'QUJD'", "not valid base64"),
        ("data:image/png;base64,QUJDé", "not valid base64"),
        ("data:image/png;base64,", "empty"),
        ("data:image/png,QUJD", "expected data:"),
    ]:
        status, error = await show(gateway, A, link)
        assert (status, error["code"]) == (400, "invalid_image")
        assert error["param"] == "messages[0].content[1]"
        assert cause in error["message"]
    status, error = await show(gateway, *[A] * (MAX_IMAGES + 1))
    assert (status, error["code"]) == (400, "too_many_images")
    assert not worker.jobs


async def test_past_image_that_cannot_be_had_becomes_a_note(gateway, worker):
    links = ["data:image/png;base64,é", "http://127.0.0.1:9/not-listed.png"]
    lost = [{"type": "image_url", "image_url": {"url": link}} for link in links]
    result = {"role": "tool", "tool_call_id": "c", "content": [lost[0], chat_part(A), lost[1]]}
    await gateway.sdk.chat.completions.create(model=MODEL, messages=[result])
    note = "[An image is left out here, because it could not be loaded. You cannot see it.]"
    assert received(worker) == [("tool", note, A, note)]


async def test_image_with_no_place_in_a_prompt_is_noted_or_refused(gateway, worker):
    said = {"role": "assistant", "content": [chat_part(A)]}
    await gateway.sdk.chat.completions.create(model=MODEL, messages=[said])
    assert "An image is left out" in worker.jobs[0].task.prompts[0].messages[0].content
    filed = asking({"type": "input_image", "file_id": "file-1"})
    with pytest.raises(openai.BadRequestError, match="cannot come from a file"):
        await gateway.sdk.responses.create(model=MODEL, input=filed)


async def test_stored_turns_cannot_pile_up_more_images_than_a_body_holds(start_gateway, worker):
    gateway = await start_gateway(max_body_size=10_000)
    create = functools.partial(gateway.sdk.responses.create, model=MODEL)
    previous = None
    for data in (b"a" * 3000, b"b" * 3000, b"c" * 3000):
        turn = asking(responses_part(data))
        previous = (await create(input=turn, previous_response_id=previous)).id
    asked = [message[1] for message in received(worker) if message[0] == "user"]
    assert asked == [TOO_MANY, b"b" * 3000, b"c" * 3000]


@pytest.mark.parametrize(("excess", "notes"), [(0, 0), (1, 16), (16, 16), (17, 32)])
async def test_oldest_of_too_many_images_become_notes_in_steps(gateway, worker, excess, notes):
    worker.script = script.saying()  # To a prompt of any length.
    images = [b"%d" % number for number in range(MAX_IMAGES + excess)]
    results = [{"role": "tool", "tool_call_id": "c", "content": [chat_part(i)]} for i in images]
    await gateway.sdk.chat.completions.create(model=MODEL, messages=results)
    assert [shown for _, shown in received(worker)] == [TOO_MANY] * notes + images[notes:]


async def test_image_in_another_servers_field_is_refused(gateway, worker):
    create = functools.partial(gateway.sdk.chat.completions.create, model=MODEL)
    message = {"role": "user", "content": "What is this?"}
    with pytest.raises(openai.BadRequestError, match=r"messages\[0\].images.*image_url"):
        await create(messages=[message | {"images": ["QUJD"]}])
    with pytest.raises(openai.BadRequestError, match="image_data"):
        await create(messages=[message], extra_body={"image_data": ["QUJD"]})
    await create(messages=[message | {"images": []}], extra_body={"image_data": []})
