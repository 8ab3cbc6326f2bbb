"""Log-probabilities, as the model gives them: before temperature, penalties and bias."""

from __future__ import annotations

from torch import Tensor

from tailrace.worker.engine.sequence import Logprobs, TokenLogprob

_LOWEST = -9999.0  # JSON has no -inf, and this is what OpenAI sends for it.


def compute_logprobs(
    logits: Tensor, tokens: list[int], alternatives: list[int]
) -> list[Logprobs | None]:
    """Score one token in each row. A row that is not finite gives `None`."""
    logprobs = logits.log_softmax(dim=-1)
    chosen = logprobs[range(len(tokens)), tokens]
    ranks = (logprobs > chosen[:, None]).sum(dim=-1) + 1
    top = logprobs.topk(min(max(alternatives), logprobs.shape[-1]), dim=-1)
    rows = zip(
        map(TokenLogprob, tokens, chosen.clamp(min=_LOWEST).tolist(), ranks.tolist()),
        top.indices.tolist(),
        top.values.clamp(min=_LOWEST).tolist(),
        alternatives,
        chosen.isnan().tolist(),
        strict=True,
    )
    return [
        None if broken else Logprobs(own, list(map(TokenLogprob, ids, values, range(1, count + 1))))
        for own, ids, values, count, broken in rows
    ]
