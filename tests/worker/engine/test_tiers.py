"""Real models over real tiers: in float32, they give what an engine with none gives."""

import functools
import random
import time

import pytest

from tailrace.kernels.select import select_backend
from tailrace.protocol.errors import SetupError
from tailrace.protocol.jobs import Priority
from tailrace.worker.engine.build import build_engine
from tailrace.worker.engine.cache.sizing import CacheSizing
from tailrace.worker.engine.tiers import TierOptions
from tailrace.worker.models.checkpoint import Checkpoint
from tailrace.worker.models.loader import load_model
from tailrace.worker.models.offload.interface import DiskCache
from tailrace.worker.models.paged import PagedModel
from tests.support.checkpoints import tiny_checkpoint
from tests.worker.engine.support import finish
from tests.worker.engine.tiers import patient, request  # noqa: F401

FAMILIES = ["llama", "gemma3_text", "qwen3_next", "deepseek_v3", "deepseek_v4"]
LENGTH = 192
ON_A_CARD = [pytest.mark.cuda, pytest.mark.timeout(1800)]  # Each kernel compiles at its first use.


@pytest.fixture(scope="module")
def builder(tmp_path_factory):
    """For a family, what starts engines with a KV cache of so many contexts."""

    @functools.cache
    def of(family, device="cpu"):
        checkpoint = Checkpoint.open(str(tiny_checkpoint(tmp_path_factory.mktemp(family), family)))
        backend = select_backend(
            device=device,
            dtype="float32",
            kernels="auto",
            threads=1,
            stored_dtype=checkpoint.dtype,
            shapes=checkpoint.shapes,
        )
        model = load_model(checkpoint, backend, LENGTH)
        context = CacheSizing(model.footprint, backend.page_size).bytes_for(LENGTH)

        def start(contexts, host=0, disk=None, is_default=False, **options):
            tiers = TierOptions(
                host * context, is_default, disk and DiskCache(str(disk), 2**30, family)
            )
            sizes = {"max_model_len": LENGTH, "kv_cache_size": contexts * context}
            return build_engine(
                checkpoint, backend, **sizes, max_step_tokens=56, load=lambda *_: model,
                tiers=tiers, **options,
            )[0]  # fmt: skip

        return start

    return of


def converse(engine, histories, rng):
    """One turn of each. Later arrivals have higher priorities, so that they preempt."""
    turns = []
    for index in rng.sample(range(len(histories)), len(histories)):
        priority = list(Priority)[-1 - len(turns) * len(Priority) // len(histories)]
        histories[index] = histories[index] + rng.choices(range(256), k=6)
        turns.append((index, request(histories[index], 14, priority=priority)))
        engine.add(turns[-1][1])
        for _ in range(200):
            engine.step()
            if turns[-1][1].generated > 2:
                break
            time.sleep(0.0002)
    finish(engine)
    for index, turn in turns:
        histories[index] = turn.tokens
    return [turn for _, turn in turns]


def damage(folder, rng):
    blocks = sorted(path for path in folder.rglob("*") if path.is_file() and len(path.name) > 20)
    for path in rng.sample(blocks, len(blocks) // 4):
        data = path.read_bytes()
        flipped = data[:-99] + bytes([data[-99] ^ 64]) + data[-98:]
        path.write_bytes(rng.choice([flipped, data[: len(data) // 2], blocks[0].read_bytes()]))


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=ON_A_CARD)])
@pytest.mark.parametrize("family", FAMILIES)
def test_output_is_that_of_an_engine_without_tiers(builder, family, device, tmp_path):
    start, rng = builder(family, device), random.Random(0)
    histories = [rng.choices(range(256), k=rng.randint(60, 100)) for _ in range(6)]
    turns, preemptions = [], []

    def live(rounds, **tiers):
        engine = start(2, **tiers)
        for _ in range(rounds):
            turns.extend(converse(engine, histories, rng))
        engine.flush(10)
        preemptions.append(engine.counters()["preemptions"])
        return engine.tier_stats()

    assert live(2, host=16, disk=tmp_path)["host"].hit_tokens > 200
    restarted = live(1, disk=tmp_path)["disk"]
    assert restarted.hit_tokens > 400
    assert not restarted.failures
    damage(tmp_path, rng)
    assert live(1, host=16, disk=tmp_path, drafts="ngram")["disk"].failures
    assert any(preemptions)

    plain = start(16)
    for turn in turns:
        finish(plain, expected := request(turn.tokens[: turn.prompt_length], 14))
        assert turn.tokens == expected.tokens
        found, wanted = ([s.chosen.logprob for s in t.controller.scores] for t in (turn, expected))
        assert found == pytest.approx(wanted, abs=1e-3)


@pytest.mark.parametrize("family", ["llama", "gemma3_text", "qwen3_next"])
@pytest.mark.parametrize("tier", ["host", "disk", None])
def test_eight_conversations_in_a_quarter_of_the_room_reuse_their_prompts(
    builder, family, tier, tmp_path
):
    engine = builder(family)(
        2, host=12 * (tier == "host"), disk=tmp_path if tier == "disk" else None
    )
    rng = random.Random(0)
    histories = [rng.choices(range(256), k=144) for _ in range(8)]
    cached = prompts = 0
    for round in range(4):
        for index, history in enumerate(histories):
            finish(engine, turn := request(history + rng.choices(range(256), k=5), 7))
            engine.flush(10)
            histories[index] = turn.tokens
            if round:
                cached, prompts = cached + turn.cached, prompts + turn.prompt_length
    assert sum(map(len, histories)) == 8 * LENGTH
    assert cached / prompts > 0.85 if tier else cached / prompts < 0.3


def test_a_default_host_tier_gives_way_where_memory_is_short(builder, monkeypatch):
    def transfers(model, executor, host, disk, granted=PagedModel.transfers):
        if host.pages * model.footprint.page > room:
            raise MemoryError
        return granted(model, executor, host, disk)

    start = builder("llama")
    room = start(1, host=3).tier_stats()["host"].size
    monkeypatch.setattr(PagedModel, "transfers", transfers)
    monkeypatch.setattr("tailrace.worker.engine.tiers._LEAST_STAGING", 0)
    assert start(2, host=100, is_default=True).tier_stats()["host"].size == room * 2 // 3
    with pytest.raises(SetupError, match="lower --host-cache-size"):
        start(2, host=4)
    room = 0
    assert start(2, host=100, is_default=True).tier_stats() == {}
