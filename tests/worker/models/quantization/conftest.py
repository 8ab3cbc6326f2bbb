import functools

import pytest

from tests.support.checkpoints import tiny_checkpoint
from tests.support.quantized import quantized_checkpoint

SIZES = {
    "llama": {"attention_bias": True, "mlp_bias": True, "num_hidden_layers": 1},
    "qwen3_moe": {"num_experts": 4, "mlp_only_layers": [0]},  # A dense layer, then a sparse one.
}


@pytest.fixture(scope="session")
def plain(tmp_path_factory):
    @functools.cache
    def write(family):
        return tiny_checkpoint(tmp_path_factory.mktemp(family), family, **SIZES.get(family, {}))

    return write


@pytest.fixture
def write(plain, tmp_path):
    """Returns a quantised checkpoint's folder. Its plain twin is in `tmp_path / "twin"`."""

    def write(form, family="qwen3_moe", **options):
        twin = tmp_path / "twin"
        return quantized_checkpoint(plain(family), tmp_path / "packed", form, twin, **options)

    return write
