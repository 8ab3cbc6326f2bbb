"""Kimi's tokenizer, which is published as tiktoken's ranks and a Python class that is never run."""

from pathlib import Path
from typing import Any

import tokenizers

VOCABULARY = "tiktoken.model"

_CLASS = "tokenization_kimi.TikTokenTokenizer"
_RESERVED = 256  # Ids after the ranks, whether or not the configuration names them.
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
_CONTRACTION = "(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
_WORDS = (
    r"\p{Han}+",
    f"{_LEAD}{_UPPER}*{_LOWER}+{_CONTRACTION}",
    f"{_LEAD}{_UPPER}+{_LOWER}*{_CONTRACTION}",
    r"\p{N}{1,3}",
    r" ?[^\s\p{L}\p{N}]+[\r\n]*",
    r"\s*[\r\n]+",
    r"\s+(?!\S)",
    r"\s+",
)


def is_named_in(config: dict[str, Any]) -> bool:
    """`config` is that of tokenizer_config.json."""
    return _CLASS in str(config.get("auto_map"))


def build(vocabulary: Path, config: dict[str, Any]) -> tokenizers.Tokenizer:
    from transformers.convert_slow_tokenizer import TikTokenConverter

    converter: Any = TikTokenConverter
    backend: tokenizers.Tokenizer = converter(str(vocabulary), "|".join(_WORDS)).converted()
    named = {int(id): entry for id, entry in config["added_tokens_decoder"].items()}
    first = backend.get_vocab_size()
    if min(named) != first:
        raise ValueError(f"it has {first} tokens, but the added ones begin at {min(named)}")
    # The library numbers added tokens in turn, so those between the named ones must be there too.
    entries = (
        named.get(id, {"content": f"<|reserved_token_{id}|>", "special": True})
        for id in range(first, max(first + _RESERVED, max(named) + 1))
    )
    backend.add_tokens(
        [
            tokenizers.AddedToken(x["content"], special=x.get("special", False), normalized=False)
            for x in entries
        ]
    )
    return backend
