"""One name for each tensor, of the several that versions of transformers and trainers give it."""

import re

_WRAPPERS = re.compile(r"((_orig_mod|module|model|language_model|backbone)\.)*")
_TOWER = re.compile(r"(visual|(vision|audio)_tower|embed_(vision|audio)|multi_modal_projector)\.")
_DECODER = re.compile(r"(embed_tokens|layers|norm)\.")
_MAMBA_NAMES = {"embeddings.weight": "embed_tokens.weight", "norm_f.weight": "norm.weight"}


def usual_name(name: str) -> str:
    """As transformers 5 has it in memory, with Llama's names for the embedding and the last norm.

    A vision model's decoder may be saved inside `language_model.model`, or inside several
    `language_model`s with its tower. A base model has no prefix, and a compiled one has another.
    """
    rest = _WRAPPERS.sub("", name, count=1)
    rest = _MAMBA_NAMES.get(rest, rest)
    if rest.startswith("lm_head."):
        return rest
    if _TOWER.match(rest):
        return f"model.{rest}"
    if "language_model" in name.removesuffix(rest):
        return f"model.language_model.{rest}"
    return f"model.{rest}" if _DECODER.match(rest) else name
