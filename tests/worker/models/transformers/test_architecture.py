"""Which checkpoints go to transformers, and what they may do there."""

import json
import shutil
import subprocess
import sys

import pytest
from safetensors.torch import load_file, save_file
from structlog.testing import capture_logs

from tailrace.protocol.errors import SetupError
from tailrace.worker.models.checkpoint import Checkpoint
from tailrace.worker.models.transformers.architecture import Architecture
from tests.support.checkpoints import tiny_checkpoint
from tests.support.tokenizers import sentencepiece
from tests.worker.models.transformers.support import load, tiny

CODE = """
import pathlib
import transformers

pathlib.Path({marker!r}).touch()

class OwnConfig(transformers.GPT2Config):
    model_type = "own"

class OwnModel(transformers.GPT2LMHeadModel):
    config_class = OwnConfig

def generate(*arguments, **options): ...
"""
AUTO_MAP = {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnModel"}
OWN = {"model_type": "own", "architectures": ["OwnModel"]}


@pytest.fixture(scope="module")
def gpt2(tmp_path_factory):
    return tiny(tmp_path_factory.mktemp("gpt2"), "gpt2")


@pytest.fixture
def folder(gpt2, tmp_path):
    return shutil.copytree(gpt2, tmp_path / "model")


@pytest.fixture
def marker(folder, tmp_path, monkeypatch):
    """The file that `folder`'s own code would leave."""
    marker = tmp_path / "marker"
    (folder / "custom_generate").mkdir()
    for name in ("own.py", "custom_generate/generate.py"):
        (folder / name).write_text(CODE.format(marker=str(marker)))
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"auto_map": AUTO_MAP}))
    monkeypatch.setattr("builtins.input", lambda *_: pytest.fail("It asked on stdin"))
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "hf"))
    monkeypatch.setattr(sys, "path", list(sys.path))
    return marker


def refusal(folder, **options):
    with pytest.raises(SetupError) as caught:
        load(folder, **options)
    assert "\n" not in str(caught.value)
    assert "; " in str(caught.value), "a cause, then a remedy"
    return str(caught.value)


def test_start_says_how_the_model_runs_and_why(gpt2, tmp_path):
    with capture_logs() as logs:
        load(gpt2)
        load(tiny(tmp_path / "llama", "llama"))
        load(tiny(tmp_path / "gemma2", "gemma2"))
    assert ["slower" in entry["event"] for entry in logs] == [False, False, True]
    assert [entry["reason"] for entry in logs] == [
        "The architecture has no native file",
        "Activation 'gelu' is not supported by the native file",
        "The architecture has no native file, and it gives attention a `softcap`, which our "
        "kernels lack",
    ]


def test_own_code_needs_the_flag(folder, marker):
    assert "--trust-remote-code" in refusal(folder, overrides=OWN)
    assert load(folder).batched, "transformers' own GPT-2 serves"
    assert not marker.exists()


def test_own_code_runs_with_the_flag_and_counts_in_the_fingerprint(folder, marker):
    options = {"overrides": OWN, "trust_remote_code": True}
    assert load(folder, **options).batched
    assert marker.exists()
    before = Checkpoint.open(str(folder), **options).fingerprint
    (folder / "own.py").write_text((folder / "own.py").read_text() + "\n")
    assert Checkpoint.open(str(folder), **options).fingerprint != before


def test_config_names_no_kernels(gpt2):
    fields = ("attn_implementation", "_attn_implementation_internal")
    assert load(gpt2, overrides=dict.fromkeys(fields, "absent")).batched


@pytest.mark.parametrize(
    ("overrides", "cause"),
    [
        ({"architectures": ["GPT2ForTokenClassification"]}, "not a causal language model"),
        ({"architectures": None, "model_type": "t5"}, "unknown to Tailrace"),
        ({"architectures": ["BartForCausalLM"], "model_type": "bart"}, "not a causal"),
        ({"architectures": ["NextYearForCausalLM"]}, "which names GPT2LMHeadModel"),
        ({"model_type": "next_year"}, "upgrade transformers"),
        ({"n_embd": "wide"}, "cannot read the model's config.json"),
        ({"n_head": 5}, "divisible"),
        ({"n_layer": 3}, "lack the tensor transformer.h.2"),
        ({"n_layer": 1}, "hold the tensor transformer.h.1"),
        ({"transformers_weights": "adapter_model.bin"}, "sets transformers_weights"),
        ({"n_inner": 8}, "shape [256], where the config implies [8]"),
        ({"quantization_config": {"quant_method": "fp8"}}, "fp8"),
    ],
)
def test_config_that_cannot_be_served_is_named(gpt2, overrides, cause):
    assert cause in refusal(gpt2, overrides=overrides)


@pytest.mark.parametrize(
    "fields",
    [
        {"model_type": "gemma3", "text_config": {"quantization_config": {"quant_method": "fp8"}}},
        {
            "model_type": "gpt_oss",
            "vocab_size": 8,
            **dict.fromkeys(("hidden_size", "intermediate_size", "num_hidden_layers"), 32),
            "num_attention_heads": 8,
            "hidden_act": "gelu",
            "quantization_config": {"quant_method": "mxfp4"},
        },
    ],
)
def test_quantized_config_never_reaches_transformers_which_would_fetch_kernels(fields):
    architecture = Architecture.built_in(fields)
    for config in (architecture.config, architecture.text):
        assert not hasattr(config, "quantization_config")


def test_encoder_with_a_language_head_is_refused(tmp_path):
    assert "looks at later tokens" in refusal(tiny(tmp_path, "ernie"))


def test_weights_that_give_nan_are_refused(folder):
    tensors = load_file(folder / "model.safetensors")
    save_file({name: value * float("nan") for name, value in tensors.items()}, folder / "new")
    (folder / "new").replace(folder / "model.safetensors")
    assert "not finite" in refusal(folder)


def test_kimi_k2_runs_as_the_deepseek_v3_that_it_is(tmp_path):
    assert load(tiny(tmp_path, "deepseek_v3"), overrides={"model_type": "kimi_k2"}).batched


def test_overrides_reach_a_nested_config(tmp_path):
    overrides = {"text_config": {"max_position_embeddings": 99, "eos_token_id": 7}}
    checkpoint = Checkpoint.open(str(tiny(tmp_path, "gemma4")), overrides=overrides, native=False)
    assert (checkpoint.max_positions, checkpoint.vocab_size) == (99, 256)
    assert 7 in checkpoint.stop_ids


def test_native_model_never_imports_transformers(tmp_path):
    script = (
        "import sys; from tailrace.worker import loading, main, settings; "
        "options = settings.WorkerSettings(model=sys.argv[1], threads=1, kv_cache_size=2**24); "
        "loading.load(options); "
        "sys.exit('transformers' in sys.modules)"
    )
    folder = tiny_checkpoint(tmp_path / "model", tokenizer=sentencepiece(tmp_path / "words"))
    subprocess.run([sys.executable, "-c", script, folder], check=True, timeout=120)
