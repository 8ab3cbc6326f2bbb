"""What a request's images may be, and how their encoding is spread over steps."""

import itertools
import math
from types import SimpleNamespace

import pytest
import torch

from tailrace.kernels.interface.backend import ForwardBatch
from tailrace.kernels.interface.state import SequenceMetadata
from tailrace.worker.vision import encoder, tower
from tailrace.worker.vision import vision as limits
from tailrace.worker.vision.images import ImageError
from tests.support.vision import image


@pytest.fixture
def vision(sighted):
    return sighted("idefics3").vision()


def prompt(vision):
    images = vision.check([image()])
    ids, _ = vision.expand([7, 8, vision.placeholder_id, 9], images)
    return ids, vision.media(ids, images)


def filled(ids, media):
    step = ForwardBatch(list(ids), [SequenceMetadata(0, len(ids), [])], [])
    media.fill(step, 0, len(ids))
    return step


def test_damaged_image_is_named_every_time(vision):
    for _ in range(2):
        with pytest.raises(ImageError, match="Image 2 is damaged"):
            vision.check([image(), image()[:500]])


def test_images_past_the_context_are_refused_before_any_is_decoded(vision):
    with pytest.raises(ImageError, match="maximum context length of 2048"):
        vision.check([image()[:500]] * 100)


def test_pixels_of_a_request_are_limited(vision, monkeypatch):
    monkeypatch.setattr(limits, "MAX_REQUEST_PIXELS", 250)
    with pytest.raises(ImageError, match="Image 3 takes the request past 250 pixels"):
        vision.check([image(size=(10, 10))] * 3)


def test_oldest_optional_images_make_way_for_the_others(vision, monkeypatch):
    monkeypatch.setattr(limits, "MAX_REQUEST_PIXELS", 250)
    checked = vision.check([image(size=(10, 10))] * 4, optional={1, 2, 3})
    assert [each is not None for each in checked] == [False, False, True, True]


def test_prompt_must_fit_its_images(vision):
    ids, _ = prompt(vision)
    with pytest.raises(ValueError, match="room for 45 image tokens, but its images take 27"):
        vision.media(ids, vision.check([image(size=(40, 10))]))


def test_digest_begins_at_the_first_placeholder(vision):
    ids, media = prompt(vision)
    first = ids.index(vision.placeholder_id)
    assert media.digest(0, first) == media.digest(len(ids) - 1, len(ids) + 16) == b""
    assert media.digest(0, first + 1) not in (
        b"",
        vision.media(ids, vision.check([image(1)])).digest(0, first + 1),
    )


def test_only_the_tiles_of_a_slice_are_encoded(vision):
    ids, media = prompt(vision)
    end = ids.index(vision.placeholder_id) + 1
    assert media.reach(0, end, math.inf) == end
    assert vision.encoder.encoded == 1


def test_encoding_stops_at_the_deadline_and_goes_on_later(sighted, vision, monkeypatch):
    expected = filled(*prompt(sighted("idefics3").vision()))
    clock = itertools.count()
    monkeypatch.setattr(encoder, "time", SimpleNamespace(monotonic=lambda: next(clock)))
    ids, media = prompt(vision)
    reached = [media.reach(0, len(ids), next(clock) + 3)]
    while reached[-1] < len(ids):
        reached.append(media.reach(0, len(ids), next(clock) + 3))
    assert reached[:2] == [ids.index(vision.placeholder_id)] * 2
    assert torch.equal(filled(ids, media).embeddings, expected.embeddings)
    assert vision.encoder.encoded == 5


def test_encoding_that_failed_can_be_tried_again(vision, monkeypatch):
    ids, media = prompt(vision)
    with monkeypatch.context() as patch:
        patch.setattr(tower.VisionMLP, "__call__", lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            filled(ids, media)
    assert len(filled(ids, media).embeddings) == 45


@pytest.mark.parametrize(
    ("family", "expected"),
    [
        ("idefics3", "a21dd44e163fc7bea89fb0dc607904c9"),
        ("qwen3_5", "383b653757435e4304bfadf7fb5cfc3a"),
    ],
)
def test_fingerprint_is_that_of_the_first_release(sighted, family, expected):
    """It is part of a pool's id, so another value would strand the jobs of a running fleet."""
    assert sighted(family).vision().fingerprint == expected
