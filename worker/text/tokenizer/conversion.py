"""Has transformers make a tokenizer from the files that came before tokenizer.json."""

import json
import os
from codecs import BOM_UTF8
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import tokenizers

from tailrace.protocol.errors import SetupError
from tailrace.worker.text.tokenizer import kimi
from tailrace.worker.utils.files import explained

# Mistral's, SentencePiece's or tiktoken's, GPT-2's, and BERT's.
_VOCABULARIES = ("tekken.json", "*.model", "vocab.json", "vocab.txt")
_SETTINGS = ("tokenizer_config.json", "special_tokens_map.json", "added_tokens.json")
TOKENIZER_FILES = (*_VOCABULARIES, "merges.txt", *_SETTINGS)
# Early tekken.json files do not list their special tokens, which Mistral's library knows by heart.
_FIRST_TEKKEN_TOKENS = """
    <unk> <s> </s> [INST] [/INST] [AVAILABLE_TOOLS] [/AVAILABLE_TOOLS] [TOOL_RESULTS]
    [/TOOL_RESULTS] [TOOL_CALLS] [IMG] <pad> [IMG_BREAK] [IMG_END] [PREFIX] [MIDDLE] [SUFFIX]
    [SYSTEM_PROMPT] [/SYSTEM_PROMPT] [TOOL_CONTENT]
"""
_REMEDY = "add the model's tokenizer.json"


class Converted(NamedTuple):
    """A tokenizer, with the file that it was made from."""

    origin: Path
    backend: tokenizers.Tokenizer
    config: dict[str, Any]  # As in tokenizer_config.json.


def convert_vocabulary(folder: Path, config: dict[str, Any]) -> Converted:
    """`config` is that of tokenizer_config.json."""
    os.environ.setdefault("TIKTOKEN_CACHE_DIR", "")  # Or each start leaves a copy of its file.
    if kimi.is_named_in(config):
        ranks = folder / kimi.VOCABULARY
        with explained(f"make a tokenizer from {ranks}", f"download it again, or {_REMEDY}"):
            return Converted(ranks, kimi.build(ranks, config), config)
    # transformers would make up a tokenizer: an empty one, or one that splits words another way.
    if (code := config.get("auto_map")) and (isinstance(code, list) or "AutoTokenizer" in code):
        raise SetupError(f"The tokenizer in {folder} is Python code of its own; {_REMEDY}")
    origin = next(
        (path for pattern in _VOCABULARIES for path in sorted(folder.glob(pattern))), None
    )
    if origin is None:
        raise SetupError(
            f"{folder} has no tokenizer.json, tokenizer.model, tekken.json or vocab.json; {_REMEDY}"
        )
    import transformers

    with (
        TemporaryDirectory() as copy,
        explained(f"make a tokenizer from {origin}", f"download it again, or {_REMEDY}"),
    ):
        # transformers takes no byte order mark.
        for path in (x for name in ("config.json", *TOKENIZER_FILES) for x in folder.glob(name)):
            Path(copy, path.name).write_bytes(path.read_bytes().removeprefix(BOM_UTF8))
        if origin.name == "tekken.json":
            made = _from_tekken(Path(copy, origin.name), config)
            return Converted(origin, made.backend_tokenizer, made.special_tokens_map | config)
        made = transformers.AutoTokenizer.from_pretrained(copy, trust_remote_code=False)
    if not isinstance(made, transformers.TokenizersBackend):
        raise SetupError(
            f"transformers runs the tokenizer in {folder}, {type(made).__name__}, only in Python; "
            f"{_REMEDY}"
        )
    backend = made.backend_tokenizer
    if backend.get_vocab_size() <= len(backend.get_added_tokens_decoder()) + 1:
        raise SetupError(f"{type(made).__name__} found no vocabulary in {folder}; {_REMEDY}")
    backend.encode_special_tokens = False
    return Converted(origin, backend, made.special_tokens_map)


def _from_tekken(path: Path, config: dict[str, Any]) -> Any:
    """`AutoTokenizer` may pick another file beside it, and needs Mistral's library for a BOS."""
    from transformers.integrations.mistral.tokenizer import convert_tekken_tokenizer

    fields = json.loads(path.read_bytes())
    if fields.get("special_tokens") is None:
        ranked = enumerate(_FIRST_TEKKEN_TOKENS.split())
        fields["special_tokens"] = [{"rank": rank, "token_str": token} for rank, token in ranked]
        path.write_text(json.dumps(fields))
    made: Any = convert_tekken_tokenizer(str(path), chat_template="")
    made.add_bos_token = config.get("add_bos_token", True)
    return made
