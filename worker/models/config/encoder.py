"""The config.json of BERT and its descendants."""

from typing import Any, ClassVar

from tailrace.kernels.interface.backend import Activation
from tailrace.kernels.interface.state import State
from tailrace.worker.models.config.model import ModelConfig, invalid, unsupported_field
from tailrace.worker.utils.files import Count, Positive

ACTIVATIONS: dict[str, Activation] = {
    "gelu": "gelu",
    "gelu_python": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "silu": "silu",
    "swish": "silu",
}


class BertConfig(ModelConfig, frozen=True, kw_only=True):
    """The config of an encoder, which keeps no state."""

    prefix: ClassVar[str] = "bert."  # Of its tensors, when it is saved with a head.
    # A layer's queries, keys, values, their projection, and the norm after that.
    attention_names: ClassVar[tuple[str, ...]] = (
        "self.query",
        "self.key",
        "self.value",
        "output.dense",
        "output.LayerNorm",
    )
    classifier_names: ClassVar[tuple[str, str]] = ("bert.pooler.dense", "classifier")
    fixed_fields: ClassVar[dict[str, tuple[Any, ...]]] = {
        "add_cross_attention": (False,),
        "is_decoder": (False,),
        "position_embedding_type": ("absolute",),
        "pruned_heads": ({},),
    }

    hidden_act: str = "gelu"
    layer_norm_eps: Positive = 1e-12
    max_position_embeddings: Count = 512
    type_vocab_size: int = 2

    @property
    def state(self) -> list[State]:
        return []

    @property
    def padding_id(self) -> int | None:
        """If positions are counted from the one after this, which the padding token itself has."""
        return None

    @property
    def token_types(self) -> int:
        return self.type_vocab_size

    @property
    def max_positions(self) -> int:
        unused = 0 if self.padding_id is None else self.padding_id + 1
        return self.max_position_embeddings - unused

    def check(self) -> None:
        if self.hidden_act not in ACTIVATIONS:
            remedy = f"use a model with one of: {', '.join(ACTIVATIONS)}"
            raise unsupported_field("hidden_act", self.hidden_act, remedy)
        if self.hidden_size != self.num_attention_heads * self.head_width:
            raise invalid(f"num_attention_heads must divide hidden_size ({self.hidden_size})")


class RobertaConfig(BertConfig, frozen=True, kw_only=True):
    """The config of RoBERTa, XLM-R and CamemBERT."""

    prefix: ClassVar[str] = "roberta."
    classifier_names: ClassVar[tuple[str, str]] = ("classifier.dense", "classifier.out_proj")

    pad_token_id: int = 1

    @property
    def padding_id(self) -> int:
        return self.pad_token_id


class MPNetConfig(RobertaConfig, frozen=True, kw_only=True):
    """The config of MPNet, whose attention has a bias for each distance."""

    prefix: ClassVar[str] = "mpnet."
    attention_names: ClassVar[tuple[str, ...]] = (
        "attn.q",
        "attn.k",
        "attn.v",
        "attn.o",
        "LayerNorm",
    )

    relative_attention_num_buckets: Count = 32

    @property
    def padding_id(self) -> int:
        return 1  # Whatever the config says.

    @property
    def token_types(self) -> int:
        return 0


ENCODERS: dict[str, type[BertConfig]] = {
    "bert": BertConfig,
    "roberta": RobertaConfig,
    "xlm-roberta": RobertaConfig,
    "camembert": RobertaConfig,
    "mpnet": MPNetConfig,
}
"""By `model_type`."""
