"""The language model of Idefics3 and SmolVLM: a Llama, stored beside a vision tower."""

from tailrace.worker.models.config.model import NotNative
from tailrace.worker.models.families import llama
from tailrace.worker.utils.files import Count


class Idefics3Config(llama.LlamaConfig, frozen=True, kw_only=True):
    """The `text_config` of Idefics3 and SmolVLM."""

    model_type: str = "llama"  # That of `text_config`.
    # A nested config is saved without the fields that equal Llama's defaults.
    vocab_size: Count = 32000
    hidden_size: Count = 4096
    intermediate_size: Count = 11008
    num_hidden_layers: Count = 32
    num_attention_heads: Count = 32

    def check(self) -> None:
        if self.model_type != "llama":
            raise NotNative(
                f"Language model {self.model_type!r} is not supported; use a model built on llama"
            )
        super().check()
