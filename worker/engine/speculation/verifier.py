"""Judges drafts: a token is accepted only if it is the very one that the sampler draws.

A row of logits is sampled only once every token before it has been taken for good. So penalties,
bans, grammars and budgets never see a draft, and have nothing to undo.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import structlog

from tailrace.kernels.interface import NO_TOKEN
from tailrace.worker.engine.sequence import Sampled, Sequence

log = structlog.get_logger()


class Verdict(NamedTuple):
    accepted: int
    is_sound: bool  # If not, a row gave no token, and the draft itself may be the cause.


def verify(
    first: dict[Sequence, Sampled],
    draw: Callable[[list[Sequence], int], list[Sampled]],
    take: Callable[[Sequence, Sampled], bool],
) -> dict[Sequence, Verdict]:
    """`first` has each sequence's next token, and `draw` gives those after so many of a draft.

    `take` adds a token to its sequence, and returns whether that goes on.
    """
    verdicts = {}
    latest, depth = first, 0
    while True:
        right = []
        for sequence, drawn in latest.items():
            token = drawn[0]
            if token != NO_TOKEN and take(sequence, drawn) and token in sequence.draft[depth:][:1]:
                right.append(sequence)
            else:
                verdicts[sequence] = Verdict(depth, token != NO_TOKEN)
        if not right:
            return verdicts
        depth += 1
        try:
            latest = dict(zip(right, draw(right, depth), strict=True))
        except Exception:
            log.exception("sampling failed; running its sequences one by one")
            latest = dict.fromkeys(right, (NO_TOKEN, None))
