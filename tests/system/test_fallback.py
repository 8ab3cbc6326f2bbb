"""A model with no native file, through HTTP, Redis and the official SDK."""

import random
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.deployment import MODEL, Deployment
from tests.support.oracle import Oracle
from tests.support.processes import wait_until
from tests.support.tokenizers import sentencepiece
from tests.worker.models.transformers.support import tiny

ANSWER = 4


@pytest.mark.parametrize(("family", "batched"), [("gemma2", False), ("mixtral", True)])
def test_sixty_requests_on_shared_prefixes(tmp_path, redis_server, cell, family, batched):
    folder = tiny(tmp_path / "model", family, tokenizer=sentencepiece(tmp_path / "words"))
    draw = random.Random(0)
    prefixes = [draw.choices(range(8, 256), k=length) for length in (37, 52, 70)]
    prompts = [
        draw.choice(prefixes)[: draw.choice([20, 70, 70])] + draw.choices(range(8, 256), k=n % 7)
        for n in range(60)
    ]

    with Deployment(tmp_path, redis_server.url, cell) as deployment:
        gateway, worker = deployment.gateway(), deployment.worker(folder, "--kv-cache-size", "4MiB")
        oracle = Oracle(folder)
        end = oracle.tokenizer.eos_token_id
        answers = [oracle.greedy(prompt, ANSWER, stop=end) for prompt in prompts]
        client = gateway.wait_ready().client
        worker.wait_ready()

        def complete(prompt):
            return client.completions.create(
                model=MODEL, prompt=prompt, temperature=0, max_tokens=ANSWER, logprobs=0
            )

        with ThreadPoolExecutor(8) as pool:
            replies = list(pool.map(complete, prompts))
        cards = [(model.implementation, model.batched) for model in client.models.list()]
        assert cards == [("transformers", batched)]
        assert ("slower path" in worker.output) != batched
        wait_until(deployment.is_idle)

    # Another token, at any place, would have another log-probability.
    for prompt, answer, reply in zip(prompts, answers, replies, strict=True):
        rows = oracle.logprobs(prompt + answer)[len(prompt) - 1 :]
        expected = rows[range(len(answer)), answer].tolist()
        actual = reply.choices[0].logprobs.token_logprobs
        assert reply.usage.completion_tokens == len(answer)
        assert len(actual) >= len(answer) - (answer[-1] == end)
        assert actual == pytest.approx(expected[: len(actual)], abs=1e-3)
    assert sum(reply.usage.prompt_tokens_details.cached_tokens for reply in replies) > 600
