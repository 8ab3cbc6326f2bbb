"""The real Hub client, against a small hub on loopback."""

import io
import json
import shutil
import sys

import pytest
import torch
from huggingface_hub import constants
from safetensors.torch import load, save

from tailrace.protocol.errors import SetupError
from tailrace.worker.models.checkpoint import Checkpoint
from tests.support.checkpoints import tiny_checkpoint
from tests.support.hub import NAME, serving_hub

OTHER_FORMATS = [
    "consolidated.safetensors",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
    "tokenizer.model",
    "a/b.json",
    "model-Q4_K_M.gguf",
]
SHARD = "model-00001-of-00001.safetensors"


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tiny_checkpoint(tmp_path_factory.mktemp("published"))
    (folder / "model.safetensors").rename(folder / SHARD)
    index = {"weight_map": {"model.norm.weight": SHARD}}
    return {path.name: path.read_bytes() for path in folder.iterdir()} | {
        "model.safetensors.index.json": json.dumps(index).encode(),
        "tokenizer.json": b"{}",
        "chat_template.jinja": b"{{ messages }}",
    }


@pytest.fixture
def hub(files, tmp_path, monkeypatch):
    with serving_hub(files, tmp_path, monkeypatch) as server:
        yield server


def refusal(name=NAME, revision=None):
    with pytest.raises(SetupError) as caught:
        Checkpoint.open(name, revision)
    assert "\n" not in str(caught.value)
    return str(caught.value)


def test_only_the_needed_files_are_fetched(hub, files):
    hub.files |= dict.fromkeys(OTHER_FORMATS, b"x")
    checkpoint = Checkpoint.open(NAME)
    assert hub.fetched == set(files) == {path.name for path in checkpoint.folder.iterdir()}


@pytest.mark.parametrize("architecture", ["DistilBertForMaskedLM", "NextYearForCausalLM"])
def test_unsupported_model_is_refused_on_its_config_alone(hub, architecture):
    config = {"architectures": [architecture], "model_type": "distilbert"}
    hub.files["config.json"] = json.dumps(config).encode()
    assert architecture in refusal()
    assert hub.fetched == {"config.json"}


def test_own_code_is_fetched_only_when_trusted(hub, tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "hf"))
    monkeypatch.setattr(sys, "path", list(sys.path))
    own = {"architectures": ["Own"], "auto_map": {"AutoModelForCausalLM": "own.Own"}}
    hub.files["config.json"] = json.dumps(json.loads(hub.files["config.json"]) | own).encode()
    hub.files["own.py"] = b"import transformers\nclass Own(transformers.LlamaForCausalLM): ..."
    assert "--trust-remote-code" in refusal()
    assert hub.fetched == {"config.json"}
    assert Checkpoint.open(NAME, trust_remote_code=True).architecture.model_class.__name__ == "Own"


@pytest.mark.parametrize("refusal", [None, (403, "")])
def test_cached_model_asks_the_hub_nothing_twice(hub, tmp_path, refusal):
    Checkpoint.open(NAME)
    for listing in list(tmp_path.glob("*/trees")):  # Older clients keep none.
        shutil.rmtree(listing)
    hub.asked, hub.refusal = [], refusal
    Checkpoint.open(NAME)
    assert len(hub.asked) == len(set(hub.asked)) <= 3


def test_cached_model_opens_quietly_while_the_hub_is_down(hub, capfd):
    fingerprint = Checkpoint.open(NAME).fingerprint
    hub.shutdown()
    hub.server_close()
    capfd.readouterr()
    assert Checkpoint.open(NAME).fingerprint == fingerprint
    assert "Fetching" not in capfd.readouterr().err


def test_offline_mode_serves_what_is_cached_and_names_what_is_not(hub, monkeypatch):
    folder = Checkpoint.open(NAME).folder
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert Checkpoint.open(NAME).folder == folder
    assert "HF_HUB_OFFLINE" in refusal("owner/other")


def test_offline_mode_says_so_if_the_cache_has_all_but_the_weights(hub, monkeypatch):
    assert Checkpoint.describe(NAME).is_remote
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert "HF_HUB_OFFLINE" in refusal()


def test_older_formats_are_fetched_where_there_are_no_others(hub):
    torch.save(load(hub.files.pop(SHARD)), pickled := io.BytesIO())
    del hub.files["model.safetensors.index.json"], hub.files["tokenizer.json"]
    index = json.dumps({"weight_map": {"model.norm.weight": "a.bin"}}).encode()
    older = {"a.bin": pickled.getvalue(), "pytorch_model.bin.index.json": index, "a.model": b"x"}
    hub.files |= older | {"training_args.bin": b"x", "original/tokenizer.model": b"x"}
    assert "lm_head.weight" in Checkpoint.open(NAME).weights.stored
    assert hub.files.keys() - hub.fetched == {"training_args.bin", "original/tokenizer.model"}


def test_gated_model_asks_for_a_token(hub):
    hub.refusal = (403, "GatedRepo")
    assert "is gated" in refusal()


@pytest.mark.parametrize(
    ("name", "revision", "cause"),
    [
        ("owner/other", None, "nor a model on the hub"),
        ("no such name", None, "OWNER/MODEL"),
        ("", None, "OWNER/MODEL"),
        (NAME, "v9", "no revision 'v9'"),
    ],
)
def test_wrong_name_is_explained(hub, name, revision, cause):
    assert cause in refusal(name, revision)


@pytest.mark.parametrize(
    ("absent", "cause"),
    [("config.json", "GGUF"), ("model.safetensors.index.json", ".bin"), (SHARD, SHARD)],
)
def test_repository_without_a_needed_file_is_explained(hub, absent, cause):
    del hub.files[absent]
    assert cause in refusal()


@pytest.mark.parametrize("places", [{"model.norm.weight": SHARD}, {"mtp.x": "more.safetensors"}])
def test_single_file_is_fetched_beside_an_index_that_omits_it(hub, places):
    hub.files["model.safetensors"] = hub.files.pop(SHARD)
    hub.files["more.safetensors"] = save({"mtp.x": torch.ones(1)})
    hub.files["model.safetensors.index.json"] = json.dumps({"weight_map": places}).encode()
    assert Checkpoint.open(NAME).weights.stored.keys() >= {"lm_head.weight", *places}
