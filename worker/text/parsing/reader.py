"""Tells a special token from text that spells it.

Each special token in a dialect's markers is given a lone surrogate as its symbol. Decoded text
never holds one, so the parser needs nothing but strings.

The parser: one turn, in any dialect.

One choice's whole way from tokens to events.
"""

from __future__ import annotations

import re
from dataclasses import fields, is_dataclass, replace
from functools import lru_cache
from typing import Any

from tailrace.protocol.events import Accepted, Output
from tailrace.worker.text.dialects import Dialect
from tailrace.worker.text.dialects.dialect import TurnState
from tailrace.worker.text.parsing.cursor import Steps, TextCursor
from tailrace.worker.text.parsing.messages import ChannelReader, HeaderReader
from tailrace.worker.text.parsing.parser import AnswerReader, read_reasoning
from tailrace.worker.text.parsing.sink import EventSink
from tailrace.worker.text.tokenizer.detokenizer import ByteAlignment, Detokenizer
from tailrace.worker.text.tokenizer.stops import StopMatcher
from tailrace.worker.text.tokenizer.tokenizer import Tokenizer

_FIRST = 0xD800


class MarkerSymbols:
    def __init__(self, dialect: Dialect, tokenizer: Tokenizer) -> None:
        # The tokens that end a turn or wrap a result are no business of the parser's.
        read = "\0".join(replace(dialect, result=("", ""), stops=(), other_markers=()).markers)
        tokens = {id: tokenizer.added_tokens[id] for id in sorted(tokenizer.special_ids)}
        ids = [id for id, token in tokens.items() if len(token) > 2 and token in read]
        self.by_id = {id: chr(_FIRST + index) for index, id in enumerate(ids)}
        self.spellings = {ord(symbol): tokens[id] for id, symbol in self.by_id.items()}
        self._by_token = {tokens[id]: symbol for id, symbol in self.by_id.items()}
        longest_first = sorted(self._by_token, key=len, reverse=True)
        self._token = re.compile("|".join(map(re.escape, longest_first)) or "(?!)")
        self.dialect: Dialect = self._respell(dialect)

    def _respell(self, value: Any) -> Any:
        if isinstance(value, str):
            return self._token.sub(lambda match: self._by_token[match[0]], value)
        if is_dataclass(value) and not isinstance(value, type):
            parts = {x.name: self._respell(getattr(value, x.name)) for x in fields(value)}
            return replace(value, **parts)
        return value


symbols_of = lru_cache(maxsize=64)(MarkerSymbols)


_NEWLINES = re.compile("\n*")


def read_turn(
    cursor: TextCursor, events: EventSink, dialect: Dialect, turn: TurnState
) -> Steps[None]:
    if dialect.channels:
        yield from ChannelReader(cursor, events, dialect.channels, turn).read()
        return
    if dialect.headers:
        yield from HeaderReader(cursor, events, dialect, dialect.headers, turn).read()
        return

    thinking = dialect.thinking
    opened = turn.stage == "reasoning"
    if turn.stage == "fresh" and (dialect.reasons or not turn.verbatim):
        if not turn.verbatim:
            yield from cursor.space()
        opened = bool((yield from cursor.take(thinking.opener, thinking.lead + thinking.opener)))

    if opened:
        events.in_reasoning = True
        if not turn.midway:
            if turn.stage == "reasoning":  # Models repeat what the prompt has opened.
                yield from cursor.take(thinking.opener)
            yield from cursor.span(_NEWLINES)
        events.markup(cursor.claim())
        yield from read_reasoning(cursor, events, dialect, turn)
        events.in_reasoning = False

    if opened or (turn.stage == "reasoned" and not turn.midway):
        if not turn.verbatim:
            yield from cursor.span(_NEWLINES)
        elif opened:  # The grammar put exactly this here, and any more is the answer's own.
            yield from cursor.take(thinking.gap)
        events.markup(cursor.claim())
        cursor.at_line_start = True
    events.text(cursor.claim())
    yield from AnswerReader(cursor, events, dialect.calls, turn).read()


class OutputReader:
    """Its state follows from the job and the tokens alone, so replaying them rebuilds it."""

    def __init__(
        self, dialect: Dialect, tokenizer: Tokenizer, job: Accepted, *, choice: int, job_id: str
    ) -> None:
        self.reasoning_tokens = 0
        self._dialect = dialect
        self._tokenizer = tokenizer
        self._job = job
        alignment = None if job.reporting.logprobs is None else ByteAlignment()
        self._detokenizer = Detokenizer(
            tokenizer,
            starts_text=job.is_chat,
            skip_special_tokens=job.reporting.skip_special_tokens,
            alignment=alignment,
        )
        self._stops = StopMatcher(
            job.stopping.strings,
            include=job.reporting.include_stop_string,
            specials=[tokenizer.added_tokens[id] for id in job.stop_specials],
        )
        self._turn = turn = TurnState.of(dialect, tokenizer, job, choice) if job.parses else None
        self._events = EventSink(job_id, choice, turn.tools if turn else (), self._stops, alignment)
        self._thoughts_ended = 0
        if turn:
            self._symbols = symbols = symbols_of(dialect, tokenizer)
            self._cursor = TextCursor(symbols.spellings)
            self._steps = read_turn(self._cursor, self._events, symbols.dialect, turn)
            next(self._steps)

    @property
    def stop_matched(self) -> str | None:
        return self._stops.matched

    @property
    def in_reasoning(self) -> bool:
        return self._events.in_reasoning

    @property
    def calls(self) -> int:
        """How many calls are complete."""
        return self._events.calls

    @property
    def malformed(self) -> int:
        return self._events.malformed

    @property
    def undeclared(self) -> int:
        return self._events.undeclared

    def push(self, token_id: int, armed: bool = True, *, last: bool = False) -> list[Output]:
        """Stop strings count only in text that is released while `armed`.

        `last` says that the token ends the choice, as an end token does.
        """
        self._events.armed = armed
        left_out = last and not self._job.reporting.include_stop_string
        if self._is_hidden_stop(token_id, last, left_out):
            self._hide(token_id, armed, last)
        elif not left_out:
            was_reasoning = self.in_reasoning
            self._read(self._spell(token_id) if self._turn else self._detokenizer.push(token_id))
            self.reasoning_tokens += was_reasoning or self.in_reasoning
            self._thoughts_ended += was_reasoning and not self.in_reasoning
        return self._events.drain()

    def close(self, cut_off: bool) -> list[Output]:
        """`cut_off` says that the model had not finished."""
        self._read_rest(cut_off=cut_off)
        self._events.close()
        return self._events.drain()

    def end_reasoning(self) -> list[int]:
        """The tokens that close the reasoning by force."""
        thinking = self._dialect.thinking
        text = thinking.closer + thinking.gap
        # Left at a header, the model can still call a tool, but it can also start to reason again.
        may_call = self._turn and self._turn.tools and not self._thoughts_ended
        if not may_call:
            text += self._dialect.answer_header
        return _continuation(self._tokenizer, text)

    def _read(self, text: str) -> None:
        if self._turn is None:
            self._events.text(text)
        else:
            self._cursor.feed(text)
            next(self._steps, None)

    def _read_rest(self, *, cut_off: bool) -> None:
        if self._turn:
            self._cursor.end(cut_off=cut_off)
        self._read(self._detokenizer.flush())

    def _is_hidden_stop(self, id: int, last: bool, left_out: bool) -> bool:
        """Whether a stop string spells the token, and would not meet it in the text."""
        if id not in self._job.stop_specials or not self._events.in_answer:
            return False
        is_marker = not last and self._turn is not None and id in self._symbols.by_id
        return left_out or (self._job.reporting.skip_special_tokens and not is_marker)

    def _hide(self, id: int, armed: bool, last: bool) -> None:
        # Where nothing will follow, the parser must give up what it holds before the token.
        if last or (armed and self._tokenizer.added_tokens[id] in self._job.stopping.strings):
            self._read_rest(cut_off=False)
        else:
            self._read(self._detokenizer.flush())
        self._events.hide(self._detokenizer.spell(id))

    def _spell(self, id: int) -> str:
        tokenizer = self._tokenizer
        if symbol := self._symbols.by_id.get(id):
            unfinished = self._detokenizer.flush()
            self._detokenizer.spell(id)
            return unfinished + symbol
        text = self._detokenizer.push(id)
        is_stop = (
            id == tokenizer.eos_id
            or id in self._job.stopping.token_ids
            or tokenizer.added_tokens.get(id) in self._dialect.stops
        )
        if not text and not is_stop and (id in tokenizer.special_ids or id not in tokenizer):
            self._events.fault(f"token {id} is special or unknown, and was left out")
        return text


def _continuation(tokenizer: Tokenizer, text: str) -> list[int]:
    """Tokens for text that does not start a prompt, so without SentencePiece's leading space."""
    ids = tokenizer.encode(text, add_special_tokens=False)
    return [id for id in ids if " " in text or tokenizer.piece(id) != b" "]
