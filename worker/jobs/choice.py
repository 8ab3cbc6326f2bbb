"""The thinking budget: when a choice's reasoning is closed by force, and with which tokens.

One choice of a job: turns its tokens into events, and decides when it ends.

All of its state follows from the job and the tokens so far, so replaying them rebuilds it.
"""

from __future__ import annotations

import codecs
from collections.abc import Callable, Collection, Sequence
from typing import Literal

from tailrace.protocol.events import (
    Accepted,
    CallEnd,
    CallStart,
    Event,
    Finish,
    Output,
    Scored,
    Tokens,
)
from tailrace.worker.jobs.constraints import is_constrained
from tailrace.worker.jobs.served import ServedModel
from tailrace.worker.text.parsing.reader import OutputReader
from tailrace.worker.text.tokenizer.tokenizer import Tokenizer

_LEAST_RESERVE = 16
_MOST_RESERVE = 1024
_CHARACTER = 4  # The most tokens that one can take.
_PATIENCE = 8  # Tokens past the budget, in which to find one that ends between characters.


class ThinkingBudget:
    """Follows from the tokens so far, like the rest of a choice, so replay rebuilds it."""

    def __init__(
        self, budget: int, max_tokens: int, reader: OutputReader, tokenizer: Tokenizer
    ) -> None:
        self._budget = budget
        # A budget near `max_tokens`, or above it, would leave nothing for the answer.
        reserve = min(max(max_tokens // 4, _LEAST_RESERVE), max_tokens // 2, _MOST_RESERVE)
        self._last_chance = max_tokens - reserve
        self._reader = reader
        self._tokenizer = tokenizer
        self._closing: list[int] = []
        self.note(())

    @property
    def due(self) -> list[int]:
        """The tokens that should come next. If another does, the closing starts afresh."""
        return self._closing

    def note(self, tokens: Sequence[int]) -> None:
        """Call with all of the choice's tokens, whenever the reader has taken another."""
        self._closing = self._closing[1:] if tokens and tokens[-1] in self._closing[:1] else []
        if self._closing or not self._reader.in_reasoning:
            return
        excess = max(self._reader.reasoning_tokens - self._budget, len(tokens) - self._last_chance)
        if excess >= _PATIENCE or (excess >= 0 and not self._splits_character(tokens)):
            self._closing = self._reader.end_reasoning()

    def _splits_character(self, tokens: Sequence[int]) -> bool:
        decoder = codecs.getincrementaldecoder("utf-8")(errors="ignore")
        decoder.decode(b"".join(map(self._tokenizer.piece, tokens[-_CHARACTER:])))
        return bool(decoder.getstate()[0])


class ChoiceState:
    def __init__(
        self,
        index: int,
        job: Accepted,
        job_id: str,
        model: ServedModel,
        emit: Callable[[Event], None],
    ) -> None:
        self.index = index
        self.prompt = job.prompts[index // job.n]
        self.tokens: list[int] = []
        self.cached_tokens = 0
        self.finished = False
        self._emit = emit
        self._stopping = stopping = job.stopping
        room = job.max_model_len - len(self.prompt)
        self.max_tokens = room if stopping.max_tokens is None else min(room, stopping.max_tokens)

        self._stop_ids = frozenset(stopping.token_ids)
        self._shunned: frozenset[int] = frozenset()
        if not stopping.ignore_eos:
            self._stop_ids |= model.stop_ids
        elif is_constrained(job):
            # No grammar goes on after an end token, so one comes only when nothing else can.
            self._stop_ids |= model.stop_ids
            self._shunned = model.stop_ids - set(stopping.token_ids)

        self._in_call = False
        self._reader = OutputReader(
            model.template.dialect, model.tokenizer, job, choice=index, job_id=job_id
        )
        self.budget: ThinkingBudget | None = None
        if job.parses and (budget := job.steering.thinking_budget) is not None:
            self.budget = ThinkingBudget(budget, self.max_tokens, self._reader, model.tokenizer)

    @property
    def reasoning_tokens(self) -> int:
        return self._reader.reasoning_tokens

    def banned(self) -> Collection[int]:
        return self._stop_ids if len(self.tokens) < self._stopping.min_tokens else self._shunned

    def is_stop(self, token: int) -> bool:
        return token in self._stop_ids

    def push(self, token: int, scores: tuple[Scored, ...] = ()) -> None:
        self._emit(Tokens(self.index, (token,), scores, 0 if self.tokens else self.cached_tokens))
        self.tokens.append(token)
        armed = len(self.tokens) >= self._stopping.min_tokens
        self._say(self._reader.push(token, armed, last=self.is_stop(token)))
        if self.is_stop(token):
            self.finish("stop", token if token in self._stopping.token_ids else None)
        elif self._reader.stop_matched is not None:
            self.finish("stop")
        elif len(self.tokens) >= self.max_tokens:
            self.finish("length")
        elif self.budget:
            self.budget.note(self.tokens)

    def finish(
        self, reason: Literal["stop", "length", "tool_calls"], stop: str | int | None = None
    ) -> None:
        """A stop string overrides the reason, even one that only the last bytes complete."""
        reader = self._reader
        self._say(reader.close(reason == "length"))
        if reader.stop_matched is not None:
            reason, stop = "stop", reader.stop_matched
        if self._in_call:  # Whatever cut it off, a client must not take it for whole.
            reason = "length"
        elif reason == "stop" and reader.calls:
            reason = "tool_calls"
        self._emit(Finish(self.index, reason, stop, reader.malformed, reader.undeclared))
        self.finished = True

    def _say(self, outputs: list[Output]) -> None:
        for output in outputs:
            if isinstance(output, CallStart | CallEnd):
                self._in_call = isinstance(output, CallStart)
            self._emit(output)
