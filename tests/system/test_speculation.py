"""Drafts, through HTTP, Redis and the official SDK."""

import pytest

from tests.support.checkpoints import tiny_checkpoint
from tests.support.deployment import MODEL, Deployment
from tests.support.oracle import Oracle
from tests.support.processes import wait_until
from tests.support.tokenizers import sentencepiece

PROMPT, ANSWER = list(range(20, 50)), 40


def test_drafted_stream_is_the_models_own_and_is_counted(tmp_path, redis_server, cell):
    folder = tiny_checkpoint(tmp_path / "model", tokenizer=sentencepiece(tmp_path / "words"))
    with Deployment(tmp_path, redis_server.url, cell) as deployment:
        gateway = deployment.gateway()
        worker = deployment.worker(folder, "--draft-model", folder, "--kv-cache-size", "4MiB")
        oracle = Oracle(folder)
        answer = oracle.greedy(PROMPT, ANSWER, stop=oracle.tokenizer.eos_token_id)
        client = gateway.wait_ready().client
        worker.wait_ready()
        stream = client.completions.create(
            model=MODEL, prompt=PROMPT, temperature=0, max_tokens=ANSWER, logprobs=0, stream=True
        )
        scores = [chunk.choices[0].logprobs for chunk in stream]
        wait_until(lambda: deployment.is_idle() and deployment.reports()[0]["accepted_tokens"])
        (report,) = deployment.reports()

    found = [logprob for score in scores if score for logprob in score.token_logprobs]
    rows = oracle.logprobs(PROMPT + answer)[len(PROMPT) - 1 :]
    assert found == pytest.approx(rows[range(ANSWER), answer].tolist(), abs=1e-3)
    assert report["accepted_tokens"] <= report["drafted_tokens"]
