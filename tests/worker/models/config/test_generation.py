import json

import pytest

from tailrace.protocol.errors import SetupError
from tailrace.protocol.jobs import Sampling
from tailrace.worker.loading import load
from tailrace.worker.models.checkpoint import Checkpoint
from tailrace.worker.settings import WorkerSettings
from tests.support.checkpoints import tiny_checkpoint
from tests.worker.models.running import edit_config
from tests.worker.support import Bench


@pytest.fixture
def folder(tmp_path):
    return tiny_checkpoint(tmp_path)


def generation(folder, fields, **overrides):
    (folder / "generation_config.json").write_text(json.dumps(fields))
    return Checkpoint.open(str(folder), overrides=overrides).generation


def test_stops_add_to_those_of_the_config(folder):
    read = generation(folder, {"eos_token_id": [5, 6, 999], "stop_strings": "END"}, eos_token_id=0)
    assert (read.stop_ids, read.stop_strings) == ({0, 5, 6}, ("END",))


@pytest.mark.parametrize(
    ("fields", "sampling"),
    [
        (
            {"temperature": 0.6, "top_k": -1, "top_p": 0.9},
            Sampling(temperature=0.6, top_k=0, top_p=0.9),
        ),
        ({"do_sample": False, "temperature": 0.6}, Sampling(temperature=0)),
        ({"do_sample": True, "presence_penalty": 1.5}, Sampling(presence_penalty=1.5)),
        (
            {"suppress_tokens": [3, 999], "bad_words_ids": [[4], [9]], "eos_token_id": 9},
            Sampling(logit_bias={3: -100, 4: -100}),
        ),
        ({"sequence_bias": [[[7], 2.5]]}, Sampling(logit_bias={7: 2.5})),
        ({"num_beams": 1, "typical_p": 1.0, "bad_words_ids": None}, Sampling()),
    ],
)
def test_settings_become_defaults(folder, fields, sampling):
    read = generation(folder, fields)
    assert (read.sampling, read.unsupported) == (sampling, ())


def test_config_stands_in_for_a_missing_file(folder):
    (folder / "generation_config.json").unlink()
    assert Checkpoint.open(str(folder)).generation.sampling == Sampling()
    with edit_config(folder) as fields:
        fields |= {"repetition_penalty": 1.2, "do_sample": False, "top_k": 50}
    assert Checkpoint.open(str(folder)).generation.sampling == Sampling(repetition_penalty=1.2)


def test_setting_that_the_sampler_lacks_is_refused_with_the_override_that_drops_it(folder):
    fields = {"no_repeat_ngram_size": 3, "bad_words_ids": [[4, 5]]}
    generation(folder, fields)
    with pytest.raises(SetupError, match="sets no_repeat_ngram_size, bad_words_ids") as caught:
        load(WorkerSettings(model=str(folder), device="cpu"))
    overrides = json.loads(str(caught.value).split("'")[-2])
    assert generation(folder, fields, **overrides).unsupported == ()


def test_requests_get_the_stop_strings_and_the_bans(tmp_path, smol):
    folder = tiny_checkpoint(tmp_path, tokenizer=smol)
    generation(folder, {})
    free = Bench(folder).run("Hello", max_tokens=4)
    first, text = free.tokens()[0], free.text()

    generation(folder, {"stop_strings": [text[2:]]})
    assert Bench(folder).run("Hello", max_tokens=8).text() == text[:2]

    generation(folder, {"suppress_tokens": [first]})
    bench = Bench(folder)
    assert bench.run("Hello", max_tokens=1).tokens() != [first]
    assert bench.run("Hello", max_tokens=1, logit_bias={first: 0}).tokens() == [first]
