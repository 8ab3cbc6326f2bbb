"""A folder with a config and perhaps an index is judged by building its model with no values."""

import functools
import json
import re

import pytest
from safetensors.torch import load_file

from tailrace.cli.doctor import model
from tailrace.cli.doctor.runner import Finding
from tailrace.protocol.errors import SetupError
from tailrace.worker.engine.preflight import check_tensors
from tailrace.worker.models.checkpoint import Checkpoint
from tailrace.worker.models.families import FAMILIES
from tailrace.worker.models.loader import memory_need
from tailrace.worker.models.source import AssumedSource
from tailrace.worker.models.weights.reader import MatrixReader
from tailrace.worker.settings import WorkerSettings
from tests.support.checkpoints import tiny_checkpoint
from tests.support.pooling import tiny_encoder
from tests.support.published import LAYOUTS, published_checkpoint
from tests.support.quantized import quantized_checkpoint
from tests.worker.models.running import cpu_backend, edit_config, edit_weights

INDEX = "model.safetensors.index.json"
TEXT_FAMILIES = [x.model_type for x in FAMILIES if x.architecture.endswith("ForCausalLM")]


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    return functools.cache(lambda family: tiny_checkpoint(tmp_path_factory.mktemp(family), family))


def without_weights(source, folder, index=None):
    """`index` turns the names of the tensors into those that an index is to list."""
    folder.mkdir(exist_ok=True)
    for path in source.glob("*.json"):
        (folder / path.name).write_bytes(path.read_bytes())
    if index:
        places = dict.fromkeys(index(set(load_file(source / "model.safetensors"))), "a.safetensors")
        (folder / INDEX).write_text(json.dumps({"weight_map": places}))
    return folder


def findings(folder, **flags):
    values = {"threads": 1, "device": "cpu", "model": str(folder), **flags}
    return (x for x in model.model(values) if isinstance(x, Finding))


def size(folder, **options):
    checkpoint, backend = Checkpoint.describe(str(folder), **options), cpu_backend("reference")
    check_tensors(WorkerSettings(model=str(folder), language_model_only=True), checkpoint, backend)
    return memory_need(checkpoint, MatrixReader(checkpoint.weights, backend), None).size


@pytest.mark.parametrize("family", [*TEXT_FAMILIES, "mixtral", "gpt2"])
@pytest.mark.parametrize("index", [None, set], ids=["config", "index"])
def test_every_family_is_built_and_sized_as_from_its_weights(plain, tmp_path, family, index):
    folder = without_weights(plain(family), tmp_path, index)
    assert size(folder, folder_source=AssumedSource) == pytest.approx(size(plain(family)), rel=0.01)


@pytest.mark.parametrize("layout", [*LAYOUTS, "awq", "gptq", "nvfp4-compressed", "gpt-oss"])
@pytest.mark.parametrize("index", [None, set], ids=["config", "index"])
def test_a_quantized_layout_is_sized_as_from_its_weights(plain, tmp_path, layout, index):
    source, whole = plain("gpt_oss" if layout == "gpt-oss" else "qwen3_5_moe"), tmp_path / "whole"
    if layout in LAYOUTS:
        published_checkpoint(source, whole, layout, None)
    else:
        quantized_checkpoint(source, whole, layout.removesuffix("-compressed"))
    folder = without_weights(whole, tmp_path / "bare", index)
    assert size(folder, folder_source=AssumedSource) == pytest.approx(size(whole), rel=0.03)


@pytest.mark.parametrize("family", ["qwen3_moe", "mixtral"])
def test_the_names_in_an_index_are_held_to_the_model(plain, tmp_path, family):
    missing, how, listed, _ = findings(without_weights(plain(family), tmp_path, set))
    assert "has none of the files" in missing.message
    assert how.facts["batched"]
    assert INDEX in listed.message
    for change, message in (
        (lambda x: x - {"model.norm.weight"}, "does not list the tensor model.norm.weight"),
        (lambda x: {y for y in x if ".experts.7." not in y}, ".experts.7."),
        (lambda x: x | {"model.layers.0.probe.weight"}, "hold the tensor model.layers.0.probe"),
    ):
        with pytest.raises(SetupError, match=re.escape(message)):
            list(findings(without_weights(plain(family), tmp_path, change)))


@pytest.mark.parametrize(
    ("fields", "flags", "message"),
    [
        ({"num_experts_per_tok": 9}, {}, "exceeds the number of experts"),
        ({"mlp_only_layers": [0], "intermediate_size": 1}, {"tensor_parallel_size": 2}, "columns"),
        ({}, {"expert_cache": 1000}, "cannot hold one of this model's experts"),
        ({"quantization_config": {"quant_method": "fp8", "ignore": ["re:*"]}}, {}, "expression"),
    ],
)
def test_what_only_building_shows_withholds_the_verdict(plain, tmp_path, fields, flags, message):
    with edit_config(without_weights(plain("qwen3_moe"), tmp_path)) as config:
        config |= fields
    found = findings(tmp_path, **flags)
    assert next(found).status == "failure"
    with pytest.raises(SetupError, match=message):
        next(found)


def test_a_model_far_larger_than_memory_is_built_before_it_is_found_too_large(plain, tmp_path):
    with edit_config(without_weights(plain("qwen3_moe"), tmp_path)) as config:
        config |= {"hidden_size": 2**18, "moe_intermediate_size": 2**17}
        config["quantization_config"] = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    found = findings(tmp_path)
    assert [next(found).facts for _ in range(2)][1] == {"implementation": "native", "batched": True}
    with pytest.raises(SetupError, match=r"need 1,?58\d\.\d GiB"):
        next(found)


def test_a_scheme_that_was_left_beside_a_plain_index_means_nothing(plain, tmp_path):
    (without_weights(plain("llama"), tmp_path, set) / "quantize_config.json").write_text("{}")
    assert size(tmp_path, folder_source=AssumedSource) == size(plain("llama"))


def test_an_encoder_is_built_from_its_config_too(tmp_path):
    (tiny_encoder(tmp_path) / "model.safetensors").unlink()
    assert [x.status for x in findings(tmp_path)] == ["failure", "ok", "ok"]


def test_a_drafting_layer_is_neither_read_nor_counted(plain, tmp_path):
    whole = published_checkpoint(plain("llama"), tmp_path / "whole", "fp8-blocks", None)
    expected = size(whole)
    with edit_config(whole) as config, edit_weights(whole) as tensors:
        config["num_nextn_predict_layers"] = 1
        last = {name: x for name, x in tensors.items() if ".layers.1." in name}
        tensors |= {name.replace(".1.", ".2."): x.clone() for name, x in last.items()}
    bare = without_weights(whole, tmp_path / "bare", set)
    assert size(whole) == size(bare, folder_source=AssumedSource) == expected
