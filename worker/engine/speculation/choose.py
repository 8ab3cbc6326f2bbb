"""From the flags to a source of drafts, checked before any weight is loaded."""

from __future__ import annotations

from typing import Literal

import structlog

from tailrace.protocol.errors import SetupError
from tailrace.worker.models.checkpoint import Checkpoint, NativeCheckpoint
from tailrace.worker.text.tokenizer.tokenizer import Tokenizer

Drafts = Checkpoint | Literal["ngram"] | None

log = structlog.get_logger()


def choose_drafts(
    speculate: str, draft_model: str | None, served: Checkpoint, tokenizer: Tokenizer
) -> Drafts:
    if draft_model is None and speculate == "off":
        return None
    if draft_model is not None and speculate != "off":
        raise SetupError(
            f"--speculate {speculate} and --draft-model both make drafts; leave out one of them"
        )
    if not isinstance(served, NativeCheckpoint):
        log.warning("This model runs through transformers, and so without drafts")
        return None
    if draft_model is None:
        return "ngram"
    try:
        draft = Checkpoint.open(draft_model)
        own = Tokenizer.load(draft.folder)
    except SetupError as error:
        raise SetupError(f"Cannot use --draft-model {draft_model}: {error}") from error
    if not isinstance(draft, NativeCheckpoint):
        raise SetupError(
            f"The draft model {draft_model} would run through transformers, which cannot take "
            "tokens back; use one of a native family"
        )
    if difference := _difference(own, tokenizer):
        raise SetupError(
            f"The draft model {draft_model} has another vocabulary than the served one: "
            f"{difference}; use a smaller model with the same tokenizer"
        )
    return draft


def _difference(draft: Tokenizer, served: Tokenizer) -> str | None:
    for id in range(max(draft.size, served.size)):
        theirs, ours = (tokenizer.backend.id_to_token(id) for tokenizer in (draft, served))
        if theirs != ours:
            return f"its token {id} is {theirs!r}, not {ours!r}"
    return None
