"""Images through the official SDKs and real processes, against transformers."""

import json
import signal

import anthropic
import openai
import pytest
from PIL import Image, ImageDraw

from tests.gateway.batches.support import InboxProducer
from tests.support.deployment import MODEL, Deployment
from tests.support.images import anthropic_part, asking, chat_part, responses_part, text_part
from tests.support.models import SMOLVLM, download
from tests.support.processes import wait_until
from tests.support.vision import VisionOracle, image, saved, tiny_vision_checkpoint

CELL = "images"
A, B = image(1), image(2)
QUESTION = "What is in this image, and what is it for?"
GREEDY = {"model": MODEL, "temperature": 0}
LENGTH = 8


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return tiny_vision_checkpoint(tmp_path_factory.mktemp("tiny"), "qwen3_5")


@pytest.fixture(scope="module")
def smolvlm(tmp_path_factory):
    """The real model, told not to cut an image into as many as 17 tiles."""
    folder, settings = tmp_path_factory.mktemp("smolvlm"), "preprocessor_config.json"
    for file in download(SMOLVLM).iterdir():
        if file.name == settings:
            whole = json.loads(file.read_bytes()) | {"do_image_splitting": False}
            (folder / settings).write_text(json.dumps(whole))
        else:
            (folder / file.name).symlink_to(file)
    return folder


@pytest.fixture(scope="module")
def fleet(tmp_path_factory, redis_server, tiny):
    with Deployment(tmp_path_factory.mktemp(CELL), redis_server.url, CELL) as fleet:
        options = ["--dtype", "float32", "--lease", 1.5, "--kv-cache-size", "16MiB"]
        fleet.front = fleet.gateway()
        fleet.workers = [fleet.worker(tiny, *options) for _ in range(2)]
        blind = fleet.worker(tiny, *options, "--language-model-only", name="blind")
        for process in (fleet.front, *fleet.workers, blind):
            process.wait_ready()
        fleet.sdk = fleet.front.client
        fleet.claude = anthropic.Anthropic(base_url=fleet.front.url, api_key="none", max_retries=0)
        yield fleet


@pytest.fixture(scope="module")
def oracle(tiny):
    return VisionOracle(tiny)


def expected(oracle, *parts, length=LENGTH):
    """transformers' prompt and answer."""
    images = [part for part in parts if isinstance(part, bytes)]
    stop = oracle.tokenizer.eos_token_id
    prompt, tokens, _ = oracle.greedy(oracle.render(*parts), images, length, stop)
    return prompt, oracle.tokenizer.decode(tokens, skip_special_tokens=True)


def message(*parts, image=chat_part, kind="text"):
    return asking(*(text_part(x, kind) if isinstance(x, str) else image(x) for x in parts))


def ask(fleet, *parts, **options):
    options = GREEDY | {"max_tokens": LENGTH} | options
    return fleet.sdk.chat.completions.create(messages=message(*parts), **options)


def test_every_api_gives_transformers_answer(fleet, oracle):
    parts = ["Compare ", A, " with ", image(3, (30, 70), "JPEG"), "."]
    prompt, answer = expected(oracle, *parts)
    chat = ask(fleet, *parts, n=2)
    assert [choice.message.content for choice in chat.choices] == [answer] * 2
    assert chat.usage.prompt_tokens == len(prompt)

    blocks = message(*parts, image=anthropic_part)
    reply = fleet.claude.messages.create(
        model=MODEL, messages=blocks, max_tokens=LENGTH, extra_body={"temperature": 0}
    )
    assert reply.content[0].text == answer
    counted = fleet.claude.messages.count_tokens(model=MODEL, messages=blocks)
    assert counted.input_tokens == len(prompt)

    items = message(*parts, image=responses_part, kind="input_text")
    response = fleet.sdk.responses.create(input=items, max_output_tokens=LENGTH, **GREEDY)
    assert response.output_text == answer

    body = GREEDY | {"messages": message(*parts), "max_tokens": LENGTH}
    assert (
        fleet.sdk.post(f"{fleet.front.url}/tokenize", body=body, cast_to=object)["tokens"] == prompt
    )
    rendered = fleet.sdk.post(f"{fleet.front.url}/apply-template", body=body, cast_to=object)
    assert rendered == {"prompt": oracle.render(*parts)}

    producer = InboxProducer(fleet.redis, CELL)
    producer.send([json.dumps({"custom_id": "a", "url": "/v1/chat/completions", "body": body})])
    (result,) = wait_until(producer.read)
    assert result["response"]["body"]["choices"][0]["message"]["content"] == answer


@pytest.mark.parametrize("format", ["WEBP", "GIF"])
def test_other_formats_are_read(fleet, oracle, format):
    parts = [image(4, format=format), QUESTION]
    assert ask(fleet, *parts).choices[0].message.content == expected(oracle, *parts)[1]


def test_placeholder_ids_in_a_completion_are_just_tokens(fleet, oracle):
    prompt, _ = expected(oracle, A, length=1)
    body = GREEDY | {"prompt": prompt, "max_tokens": 1}
    usage = fleet.sdk.post("/completions", body=body, cast_to=object)["usage"]
    assert (usage["prompt_tokens"], usage["completion_tokens"]) == (len(prompt), 1)


def test_image_that_cannot_be_shown_is_refused_by_name(fleet):
    for parts, model, cause in [
        ([A, A[: len(A) // 2]], MODEL, "damaged or cut short"),
        ([A, b"%PDF-1.7"], MODEL, "not a PNG, JPEG, WebP or GIF"),
        ([A, saved(Image.new("1", (9000, 9000)))], MODEL, "pixels"),
        (["Look", A], "blind", "--language-model-only"),
    ]:
        with pytest.raises(openai.BadRequestError, match=cause) as refusal:
            ask(fleet, *parts, model=model)
        assert refusal.value.param == "messages[0].content[1]"
    assert ask(fleet, "Hi", model="blind").usage.completion_tokens


def test_stream_keeps_its_image_when_its_worker_is_killed(fleet):
    def stream(is_fatal):
        options = {"max_tokens": 400, "logprobs": True, "extra_body": {"ignore_eos": True}}
        chunks = ask(fleet, B, QUESTION, stream=True, **options)
        job_id = chunks.response.headers["X-Request-Id"]
        scores = []
        for chunk in chunks:
            if logprobs := chunk.choices[0].logprobs:
                if is_fatal and not scores:
                    fleet.holder(job_id, fleet.workers).signal(signal.SIGKILL)
                scores += [entry.logprob for entry in logprobs.content]
        return scores

    uninterrupted = stream(is_fatal=False)
    assert stream(is_fatal=True) == pytest.approx(uninterrupted, abs=1e-3)
    assert any(worker.logged("job resumed") for worker in fleet.workers)
    wait_until(fleet.is_idle)


def test_prefix_cache_tells_images_apart(fleet, oracle):
    images = [image(seed) for seed in (5, 6, 5)]
    replies = [ask(fleet, data, QUESTION * 3) for data in images]
    answers = [reply.choices[0].message.content for reply in replies]
    assert answers == [expected(oracle, data, QUESTION * 3)[1] for data in images]
    first, other, again = (reply.usage.prompt_tokens_details.cached_tokens for reply in replies)
    assert max(first, other) < 16 < 128 < again


def test_smolvlm_gives_transformers_answer_for_each_image(fleet, smolvlm):
    worker = fleet.worker(smolvlm, "--dtype", "float32", "--kv-cache-size", "64MiB", name="real")
    circle, square = (Image.new("RGB", (320, 240), "white") for _ in range(2))
    ImageDraw.Draw(circle).ellipse((80, 40, 240, 200), "red")
    ImageDraw.Draw(square).rectangle((80, 40, 240, 200), "blue")
    question = "What colour is the shape?"
    reference = expected(VisionOracle(smolvlm), saved(circle), question)
    worker.wait_ready()
    red, blue = (ask(fleet, saved(x), question, model="real") for x in (circle, square))
    assert (red.usage.prompt_tokens, red.choices[0].message.content.strip()) == (
        len(reference[0]),
        reference[1].strip(),
    )
    assert "red" in red.choices[0].message.content.lower()
    assert "blue" in blue.choices[0].message.content.lower()
