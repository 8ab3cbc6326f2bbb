"""Granite 4.0-H, with experts and without."""

import pytest

from tailrace.worker.models.checkpoint import Checkpoint
from tailrace.worker.models.families.granite_hybrid import GraniteHybridConfig
from tests.support.checkpoints import tiny_checkpoint
from tests.worker.models.families.support import SEQUENCES, assert_same
from tests.worker.models.running import cpu_backend, expected_logits, our_logits

FAMILY = "granitemoehybrid"


def test_dense_model_as_published_equals_transformers(tmp_path):
    dense = {"num_local_experts": 0, "num_experts_per_tok": 0, "tie_word_embeddings": True}
    folder = tiny_checkpoint(tmp_path, FAMILY, mamba_n_groups=1, **dense)
    old_names = {"layer_types": ["mamba", "attention"]}
    actual = our_logits(folder, cpu_backend("native"), SEQUENCES, overrides=old_names)
    assert_same(actual, expected_logits(folder, SEQUENCES))


@pytest.mark.parametrize(
    ("overrides", "cause"),
    [({"position_embedding_type": "rope"}, "RoPE")],
)
def test_what_the_file_lacks_is_left_to_transformers(tmp_path, overrides, cause):
    folder = tiny_checkpoint(tmp_path, FAMILY)
    assert cause in Checkpoint.open(str(folder), overrides=overrides).reason


def test_a_head_size_of_auto_follows_from_the_expansion():
    sizes = {"vocab_size": 8, "hidden_size": 64, "intermediate_size": 8, "num_hidden_layers": 1}
    fields = sizes | {"num_attention_heads": 4, "mamba_n_heads": 8, "mamba_expand": 3}
    explicit = GraniteHybridConfig.parse(fields | {"mamba_d_head": 24})
    assert GraniteHybridConfig.parse(fields).state == explicit.state
