"""A model that gains a native file stays in the pool that it had through transformers."""

import pytest

from tailrace.worker.models.checkpoint import Checkpoint
from tests.support.checkpoints import tiny_checkpoint
from tests.support.vision import tiny_vision_checkpoint
from tests.worker.models.running import edit_config
from tests.worker.support import Bench

CODE = """
import transformers

class Config(transformers.{0}Config): ...

class Model(transformers.{0}ForCausalLM):
    config_class = Config
"""


def with_code(folder, name):
    (folder / "own.py").write_text(CODE.format(name))
    with edit_config(folder) as config:
        config["auto_map"] = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}
    return folder


def pools(folder, **settings):
    ours, theirs = (Bench(folder, model_impl=x, **settings) for x in ("auto", "transformers"))
    assert ours.engine.model.implementation == "native"
    return ours.model.text_fingerprint, theirs.model.fingerprint


@pytest.mark.parametrize("trust", [False, True])
def test_model_with_code_of_its_own_keeps_its_pool(tmp_path, reciter, monkeypatch, trust):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "hf"))
    monkeypatch.syspath_prepend(tmp_path / "hf")
    folder = tiny_checkpoint(tmp_path / "model", "minimax_m2", tokenizer=reciter)
    ours, theirs = pools(with_code(folder, "MiniMaxM2"), trust_remote_code=trust)
    assert ours == theirs


def test_model_that_gains_a_tower_can_finish_the_jobs_of_its_old_pool(tmp_path):
    ours, theirs = pools(tiny_vision_checkpoint(tmp_path, "qwen3_vl"))
    assert ours == theirs


def test_code_never_counts_for_a_model_that_was_always_native(tmp_path):
    folder = str(with_code(tiny_checkpoint(tmp_path), "Llama"))
    trusted = Checkpoint.open(folder, trust_remote_code=True)
    assert trusted.pool_fingerprint == Checkpoint.open(folder).fingerprint
