import openai
import pytest

from tests.gateway.script import MAX_MODEL_LEN
from tests.gateway.support import CHAT, MODEL

# The SDK warns at each use of plain completions.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")


async def test_chat_reply_has_text_usage_and_the_id_of_its_job(gateway, worker):
    reply = await gateway.sdk.chat.completions.create(**CHAT)
    type(reply).model_validate(reply.to_dict())
    (choice,) = reply.choices
    assert (choice.message.content, choice.finish_reason, choice.logprobs) == (
        "Olé 0",
        "stop",
        None,
    )
    assert reply.usage.to_dict() == {
        "prompt_tokens": 19,
        "completion_tokens": 6,
        "total_tokens": 25,
        "prompt_tokens_details": {"cached_tokens": 1},
        "completion_tokens_details": {"reasoning_tokens": 0},
    }
    assert reply._request_id == worker.jobs[0].id
    assert (reply.id, reply.model) == (f"chatcmpl-{reply._request_id}", MODEL)


async def test_stream_helper_assembles_every_choice_with_its_logprobs(gateway):
    options = {
        "n": 3,
        "logprobs": True,
        "top_logprobs": 2,
        "stream_options": {"include_usage": True},
    }
    async with gateway.sdk.chat.completions.stream(**CHAT, **options) as stream:
        reply = await stream.get_final_completion()
    assert reply.usage.completion_tokens == 18
    assert [choice.message.content for choice in reply.choices] == ["Olé 0", "Olé 1", "Olé 2"]
    for choice in reply.choices:
        entries = choice.logprobs.content
        assert bytes(b for entry in entries for b in entry.bytes).decode() == choice.message.content
        assert entries[2].token == "bytes:\\xc3"
        assert [top.token for top in entries[0].top_logprobs] == ["O", "0"]


async def test_choices_of_several_prompts_stream_under_their_own_indices(gateway):
    stream = await gateway.sdk.completions.create(
        model=MODEL, prompt=["a", "b"], n=2, echo=True, stream=True
    )
    texts = [""] * 4
    async for chunk in stream:
        (choice,) = chunk.choices
        texts[choice.index] += choice.text
    assert texts == ["aOlé 0", "aOlé 1", "bOlé 2", "bOlé 3"]


async def test_echo_scores_a_prompt_as_evaluation_harnesses_ask(gateway):
    reply = await gateway.sdk.completions.create(
        model=MODEL, prompt=[list(b"abc")], echo=True, logprobs=1, max_tokens=0
    )
    (choice,) = reply.choices
    assert (choice.text, choice.finish_reason) == ("abc", "length")
    assert choice.logprobs.to_dict() == {
        "tokens": ["a", "b", "c"],
        "token_logprobs": [None, -0.5, -0.5],
        "top_logprobs": [None, {"b": -0.5}, {"c": -0.5}],
        "text_offset": [0, 1, 2],
    }


async def test_text_offsets_count_characters(gateway):
    reply = await gateway.sdk.completions.create(model=MODEL, prompt="é", echo=True, logprobs=0)
    assert reply.choices[0].text == "éOlé 0"
    assert reply.choices[0].logprobs.text_offset == [0, 0, 1, 2, 3, 3, 4, 5]


async def test_prompt_logprobs_have_vllms_shape(gateway):
    extra = {"prompt_logprobs": 2}
    text = await gateway.sdk.completions.create(model=MODEL, prompt="ab", extra_body=extra)
    assert text.choices[0].prompt_logprobs == [
        None,
        {
            "98": {"logprob": -0.5, "rank": 1, "decoded_token": "b"},
            "48": {"logprob": -1.0, "rank": 2, "decoded_token": "0"},
        },
    ]
    chat = await gateway.sdk.chat.completions.create(**CHAT, extra_body=extra)
    assert len(chat.prompt_logprobs) == chat.usage.prompt_tokens


async def test_models_are_listed_and_found_by_an_id_with_a_slash(gateway):
    (model,) = (await gateway.sdk.models.list()).data
    assert (model.id, model.max_model_len, model.implementation) == (MODEL, MAX_MODEL_LEN, "native")
    assert await gateway.sdk.models.retrieve(MODEL) == model
    assert await (await gateway.http.get(f"/v1/models/{MODEL}")).json() == model.to_dict()


async def test_unknown_model_is_not_found(gateway):
    with pytest.raises(openai.NotFoundError) as caught:
        await gateway.sdk.chat.completions.create(**CHAT | {"model": "other"})
    assert (caught.value.param, caught.value.code) == ("model", "model_not_found")


@pytest.mark.parametrize("stream", [False, True])
async def test_refusal_by_the_worker_is_a_true_400(gateway, stream):
    messages = [{"role": "user", "content": "a" * MAX_MODEL_LEN}]
    with pytest.raises(openai.BadRequestError) as caught:
        await gateway.sdk.chat.completions.create(model=MODEL, messages=messages, stream=stream)
    assert (caught.value.param, caught.value.code) == ("messages", "context_length_exceeded")
