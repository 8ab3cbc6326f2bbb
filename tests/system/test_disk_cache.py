"""A prompt that one worker has computed is loaded by those that come after it."""

from tests.support.checkpoints import tiny_checkpoint
from tests.support.deployment import MODEL, Deployment
from tests.support.processes import wait_until

PAGES = 20
REQUEST = {
    "model": MODEL,
    "prompt": list(range(100, 100 + 16 * PAGES + 1)),
    "temperature": 0,
    "extra_body": {"ignore_eos": True},
}


def hit_tokens(fleet):
    return int(fleet.redis.hget(fleet.keys.totals(MODEL), "tier_hit_tokens:disk") or 0)


def test_prefix_outlives_a_takeover_and_a_restart(tmp_path, smol, redis_server, cell):
    model = tiny_checkpoint(tmp_path / "model", tokenizer=smol, max_position_embeddings=4096)
    flags = "--dtype", "float32", "--lease", 1.5, "--disk-cache", tmp_path / "cache"
    with Deployment(tmp_path, redis_server.url, cell) as fleet:
        gateway, workers = fleet.gateway(), [fleet.worker(model, *flags) for _ in range(2)]
        for process in (gateway, *workers):
            process.wait_ready()
        create = gateway.client.completions.create

        with create(**REQUEST, max_tokens=3000, stream=True) as stream:
            text = next(stream).choices[0].text
            first = fleet.holder(stream.response.headers["X-Request-Id"], workers)
            wait_until(lambda: len(list(tmp_path.glob("cache/*/??/" + "?" * 32))) >= PAGES)
            first.kill()
            (second,) = (worker for worker in workers if worker is not first)
            wait_until(lambda: hit_tokens(fleet) >= 16 * PAGES)
            while len(text) < 200:
                text += next(stream).choices[0].text
        second.kill()

        fleet.worker(model, *flags).wait_ready()
        reply = create(**REQUEST, max_tokens=8)
    assert reply.usage.prompt_tokens_details.cached_tokens == 16 * PAGES
    assert text.startswith(reply.choices[0].text)
