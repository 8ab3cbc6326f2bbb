"""What a worker makes of a job's pictures before its engine sees them."""

import dataclasses

import pytest
from PIL import Image

from tailrace.protocol.jobs import (
    ApplyTemplate,
    Chat,
    Generate,
    Job,
    Message,
    Picture,
    Tokenize,
)
from tailrace.protocol.pictures import picture_hash, store
from tailrace.worker.pictures import open_media
from tailrace.worker.prepare import prepare
from tailrace.worker.text.template import ChatTemplate
from tests.support.vision import picture, tiny_vision_checkpoint
from tests.worker.support import Bench

A, B = picture(1), picture(2, size=(90, 20))
ALBUM = {picture_hash(data): data for data in (A, B, A[:-200])}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return Bench(tiny_vision_checkpoint(tmp_path_factory.mktemp("vision"))).model


def chat(**turns):
    """A message for each role, with these pictures."""

    def placed(role, files):
        return tuple(Picture(picture_hash(x), f"{role}[{n}]") for n, x in enumerate(files))

    return Chat(tuple(Message(role, "Hi", pictures=placed(role, x)) for role, x in turns.items()))


def prepared(task, model):
    stored = store(Job("j", task), ALBUM)
    return prepare(stored.body, model, stored.album)


def test_accepted_job_says_where_each_picture_starts(model):
    accepted = prepared(Generate((chat(user=[B, A, B]),)), model)
    (ids,), vision = accepted.prompts, model.vision
    pictures = vision.check([B, A, B])
    assert list(ids) == vision.expand(model.template.encode(chat(user=[B, A, B])), pictures)[0]
    for shown, seen in zip(accepted.pictures, pictures, strict=True):
        run, _ = vision.expand([vision.placeholder_id], [seen])
        assert (shown.hash, list(ids[shown.start :][: len(run)])) == (picture_hash(seen.data), run)


def test_known_file_is_opened_once_and_never_in_the_engines_thread(model, monkeypatch):
    task, opened, real = Generate((chat(user=[B, A, B]),)), [], Image.open
    prepared(task, model)
    monkeypatch.setattr(Image, "open", lambda file, **how: opened.append(file) or real(file, **how))
    accepted = prepared(task, model)
    assert len(opened) == 2
    media = open_media(accepted, store(Job("j", task), ALBUM).album, model.vision)[0]
    assert bytes.fromhex(picture_hash(A)) in media.digest(0, len(accepted.prompts[0]))
    assert len(opened) == 2


@pytest.mark.parametrize("kind", [lambda chat: Generate((chat,)), Tokenize, ApplyTemplate])
def test_every_task_names_the_picture_that_it_refuses(model, kind):
    failed = prepared(kind(chat(user=[A, A[:-200], B])), model)
    assert (failed.status, failed.code, failed.param) == (400, "invalid_image", "user[1]")
    assert "Picture 2 is damaged" in failed.message
    failed = prepared(kind(chat(user=[A])), dataclasses.replace(model, vision=None))
    assert (failed.status, failed.code, failed.param) == (400, "unsupported_content", "user[0]")


@pytest.mark.parametrize(
    ("otherwise", "cause"),
    [("", "would not show"), ("<image><image>", "once"), ("{{ raise_exception('No!') }}", "No!")],
)
def test_picture_that_the_template_mistreats_is_refused(model, otherwise, cause):
    is_welcome = "message.role == 'user' and loop.index <= 2"
    written = f"{{% if {is_welcome} %}}<image>{{% else %}}{otherwise}{{% endif %}}"
    template = ChatTemplate(model.template.source.replace("<image>", written), model.tokenizer)
    picky = dataclasses.replace(model, template=template)
    assert len(prepared(Generate((chat(user=[A, B]),)), picky).pictures) == 2
    failed = prepared(Generate((chat(user=[A, B], developer=[A]),)), picky)
    assert (failed.status, failed.param) == (400, "developer[0]")
    assert cause in failed.message


def test_worker_without_the_encoder_is_of_another_pool(model):
    assert dataclasses.replace(model, vision=None).fingerprint != model.fingerprint
