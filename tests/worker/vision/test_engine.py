"""In float32, answers about images are those of transformers, however they are scheduled."""

import functools

import pytest

from tailrace.worker.vision import encoder
from tests.support.vision import image
from tests.worker.engine.support import Bench, finish, sequence

ANSWER = 12
SYSTEM = "Look closely, and answer in a few words. "
ONE = (SYSTEM, image(1), "What is in this image, and where?")
OTHER = (SYSTEM, image(2), "What is in this image, and where?")
THREE = (image(3, (20, 60)), image(1), "and", image(4, (70, 9), "JPEG"), "?")
TEXT = ("Paris is",)


@functools.cache
def expectation(oracle, parts):
    images = [part for part in parts if isinstance(part, bytes)]
    text = oracle.render(*parts)
    return oracle.tokenizer.encode(text), images, oracle.greedy(text, images, ANSWER)


class Scene:
    def __init__(self, model, bench):
        self.engine = bench.engine
        self.oracle, self.vision = model.oracle, model.vision()
        self._expected = {}

    def ask(self, parts):
        ids, files, (prompt, *answer) = expectation(self.oracle, parts)
        images = self.vision.check(files)
        assert self.vision.expand(ids, images)[0] == prompt
        media = self.vision.media(prompt, images) if images else None
        asked = sequence(prompt, ANSWER, media=media, logprobs=5, sampling={"temperature": 0})
        self._expected[asked] = answer
        return asked

    def check(self, *sequences):
        for asked in sequences:
            tokens, logprobs = self._expected[asked]
            assert asked.controller.error is None
            assert asked.controller.tokens == tokens
            for score, row in zip(asked.controller.scores, logprobs, strict=True):
                for token, logprob, _ in score.top:
                    assert logprob == pytest.approx(row[token].item(), abs=1e-3)

    def run(self, engine, *prompts):
        sequences = [self.ask(parts) for parts in prompts]
        finish(engine, *sequences)
        self.check(*sequences)
        return sequences


@pytest.fixture(
    scope="module",
    params=[
        "idefics3-reference",
        "smolvlm-auto",
        "qwen3_5-reference",
        "qwen3_5_moe-auto",
        "qwen3_vl-reference",
        "qwen3_vl_moe-auto",
        "gemma3-reference",
        "gemma3-auto",
        "gemma4-reference",
        "gemma4-auto",
        "gemma4_unified-auto",
    ],
)
def loaded(request, sighted):
    family, kernels = request.param.split("-")
    return sighted(family), Bench(sighted(family).folder, kernels)


@pytest.fixture
def scene(loaded):
    return Scene(*loaded)


@pytest.mark.parametrize("step_tokens", [256, 7])
def test_images_among_text_sequences(scene, step_tokens):
    scene.run(scene.engine(step_tokens), TEXT, THREE, ONE, TEXT)


def test_drafts_after_images_have_the_right_places(scene):
    class Proposer:
        """Two right tokens, and then a placeholder."""

        def odds(self, asked):
            return [1.0] * 3

        def propose(self, wanted):
            right = {s: scene._expected[s][0][s.generated :][:2] for s in wanted}
            return {s: [*right[s], scene.vision.placeholder_id][: wanted[s]] for s in wanted}

        def forget(self, asked):
            pass

    engine = scene.engine(proposer=Proposer())
    scene.run(engine, TEXT, THREE, ONE)
    assert engine.counters()["accepted_tokens"]


def test_same_text_shares_pages_only_before_another_image(scene):
    engine = scene.engine()
    (first,) = scene.run(engine, ONE)
    (second,) = scene.run(engine, OTHER)
    assert first.tokens[: first.prompt_length] == second.tokens[: second.prompt_length]
    assert first.controller.scores != second.controller.scores
    assert second.cached <= second.tokens.index(scene.vision.placeholder_id)


def test_cached_prefix_is_not_encoded_again(scene, loaded):
    engine = scene.engine()
    scene.run(engine, ONE)
    later = Scene(*loaded)
    (again,) = later.run(engine, ONE)
    assert again.cached > 0
    assert later.vision.encoder.encoded == 0


def test_image_is_encoded_once_for_different_prompts(scene):
    scene.run(scene.engine(), THREE)
    encoded = scene.vision.encoder.encoded
    scene.run(scene.engine(), ONE)
    assert scene.vision.encoder.encoded == encoded > 0


def test_recomputed_from_its_tokens_with_no_room_for_embeddings(loaded, monkeypatch):
    """Preemption and failover both leave only the tokens and the images' files."""
    monkeypatch.setattr(encoder, "_EMBEDDING_BYTES", 0)
    scene = Scene(*loaded)
    first, resumed = scene.engine(), scene.ask(THREE)
    first.add(resumed)
    while resumed.generated < ANSWER // 2:
        first.step()
    first.abort(resumed)
    finish(scene.engine(32), resumed)
    scene.check(resumed)


def test_preempted_for_want_of_pages(scene):
    sequences = [scene.ask(THREE), scene.ask(ONE)]
    size = scene.engine().backend.page_size
    pages = sum(-(-each.prompt_length // size) for each in sequences)
    engine = scene.engine(32, pool_tokens=pages * size)
    finish(engine, *sequences)
    assert engine.counters()["preemptions"] > 0
    scene.check(*sequences)
