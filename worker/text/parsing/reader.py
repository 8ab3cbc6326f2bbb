"""One choice's way from tokens to events: decoding, parsing, and then stop strings."""

from __future__ import annotations

import hashlib
import json
import math
from bisect import bisect_right
from collections import deque
from collections.abc import Collection, Iterable, Iterator

import structlog

from tailrace.protocol.events import (
    Accepted,
    Arguments,
    CallEnd,
    CallStart,
    Output,
    Reasoning,
    Text,
)
from tailrace.worker.text.dialects.dialect import Dialect, TurnState
from tailrace.worker.text.parsing.arguments import is_object
from tailrace.worker.text.parsing.cursor import Cursor, Steps, symbols_of
from tailrace.worker.text.parsing.messages import ChannelReader, HeaderReader
from tailrace.worker.text.parsing.parser import read_plain_turn
from tailrace.worker.text.tokenizer.tokenizer import ByteAlignment, Detokenizer, TextSpan, Tokenizer

log = structlog.get_logger()


class OutputReader:
    """Turns one choice's tokens into events of reasoning, text and tool calls.

    Events only append, and how the text is split into tokens never changes what they add up to.
    Its state follows from the job and the tokens alone, so replaying them rebuilds it.
    """

    def __init__(
        self, dialect: Dialect, tokenizer: Tokenizer, job: Accepted, *, choice: int, job_id: str
    ) -> None:
        self.reasoning_tokens = 0
        self._dialect = dialect
        self._tokenizer = tokenizer
        self._job = job
        self._choice = choice
        self._words = tokenizer.words
        # While nothing is held back anywhere, a word that lacks these characters is plain text.
        self._initials: frozenset[str] | None = None
        alignment = None if job.reporting.logprobs is None else ByteAlignment()
        self._detokenizer = Detokenizer(
            tokenizer,
            starts_text=job.is_chat,
            skip_special_tokens=job.reporting.skip_special_tokens,
            alignment=alignment,
        )
        self._stops = stops = StopMatcher(
            job.stopping.strings,
            include=job.reporting.include_stop_string,
            specials=[tokenizer.added_tokens[id] for id in job.stop_specials],
        )
        self._turn = turn = TurnState.of(dialect, tokenizer, job, choice) if job.parses else None
        self._tools = turn.tools if turn else ()
        self.sink = EventSink(job_id, choice, self._tools, stops, alignment)
        self._reasonings_ended = 0
        if turn:
            self._symbols = symbols = symbols_of(dialect, tokenizer)
            self._cursor = Cursor(symbols.spellings)
            self._steps = read_turn(self._cursor, self.sink, symbols.dialect, turn)
            next(self._steps)

    def push(self, token_id: int, may_stop: bool = True, *, last: bool = False) -> list[Output]:
        """Stop strings count only in text that is released with `may_stop`.

        `last` says that the token ends the choice, as an end token does.
        """
        if self._initials is not None and not last:
            # Most tokens. The stages count characters only to agree with each other, so all
            # of them can be passed by.
            word = self._words[token_id]
            may_frame_call = self._tools and word[-1:].isspace()
            if word and not may_frame_call and self._initials.isdisjoint(word):
                return [Text(self._choice, word)]
        self.sink.may_stop = may_stop
        left_out = last and not self._job.reporting.include_stop_string
        if self._is_hidden_stop(token_id, last, left_out):
            self._hide(token_id, may_stop, last)
        elif not left_out:
            was_reasoning = self.sink.in_reasoning
            self._read(self._spell(token_id) if self._turn else self._detokenizer.push(token_id))
            self.reasoning_tokens += was_reasoning or self.sink.in_reasoning
            self._reasonings_ended += was_reasoning and not self.sink.in_reasoning
        self._initials = self._initials_at_rest()
        return self.sink.drain()

    def close(self, cut_off: bool) -> list[Output]:
        """`cut_off` says that the model had not finished."""
        self._read_rest(cut_off=cut_off)
        self.sink.close()
        return self.sink.drain()

    def end_reasoning(self) -> list[int]:
        """The tokens that close the reasoning by force."""
        thinking = self._dialect.thinking
        text = thinking.closer + thinking.gap
        # Left at a header, the model can still call a tool, but it can also start to reason again.
        may_call = self._turn and self._turn.tools and not self._reasonings_ended
        if not may_call:
            text += self._dialect.answer_header
        return _continuation(self._tokenizer, text)

    def _initials_at_rest(self) -> frozenset[str] | None:
        markers = self._cursor.passes_to(self.sink.text) if self._turn else frozenset()
        if markers is None or not self._detokenizer.is_at_rest or not self.sink.is_at_rest:
            return None
        return markers | self._stops.initials

    def _read(self, text: str) -> None:
        if self._turn is None:
            self.sink.text(text)
        else:
            self._cursor.feed(text)
            next(self._steps, None)

    def _read_rest(self, *, cut_off: bool) -> None:
        if self._turn:
            self._cursor.end(cut_off=cut_off)
        self._read(self._detokenizer.flush())

    def _is_hidden_stop(self, id: int, last: bool, left_out: bool) -> bool:
        """Whether a stop string spells the token, and would not meet it in the text."""
        if id not in self._job.stop_specials or self.sink.in_reasoning or self.sink.in_call:
            return False
        is_marker = not last and self._turn is not None and id in self._symbols.by_id
        return left_out or (self._job.reporting.skip_special_tokens and not is_marker)

    def _hide(self, id: int, may_stop: bool, last: bool) -> None:
        # Where nothing will follow, the parser must give up what it holds before the token.
        if last or (may_stop and self._tokenizer.added_tokens[id] in self._job.stopping.strings):
            self._read_rest(cut_off=False)
        else:
            self._read(self._detokenizer.flush())
        self.sink.hide(self._detokenizer.spell(id))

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
            self.sink.report_malformed(f"token {id} is special or unknown, and was left out")
        return text


def _continuation(tokenizer: Tokenizer, text: str) -> list[int]:
    """Tokens for text that does not start a prompt, so without SentencePiece's leading space."""
    ids = tokenizer.encode(text, add_special_tokens=False)
    return [id for id in ids if " " in text or tokenizer.piece(id) != b" "]


def read_turn(cursor: Cursor, sink: EventSink, dialect: Dialect, turn: TurnState) -> Steps[None]:
    """The parser of one turn. Advance it after each time that the cursor is fed."""
    if dialect.channels:
        return ChannelReader(cursor, sink, dialect.channels, turn).read()
    if dialect.headers:
        return HeaderReader(cursor, sink, dialect, turn).read()
    return read_plain_turn(cursor, sink, dialect, turn)


class EventSink:
    """The `TurnSink` that gathers one choice's events. Nothing after a stop string counts."""

    def __init__(
        self,
        job_id: str,
        choice: int,
        tools: Collection[str],
        stops: StopMatcher,
        alignment: ByteAlignment | None = None,
    ) -> None:
        self.may_stop = True
        self.in_reasoning = False
        self.calls = self.malformed = self.undeclared = 0  # A call counts once it is complete.
        self._job_id = job_id
        self._choice = choice
        self._tools = tools
        self._stops = stops
        self._alignment = alignment
        self._events: list[Output] = []
        self._index = -1
        self._arguments: list[str] = []
        self._space: list[TextSpan] = []  # It is only framing if a call comes next.
        self._after_call = False
        self._offset = 0  # Characters that the parser has handed on, and hidden ones among them.
        self._hidden: deque[TextSpan] = deque()  # They wait for what the parser still holds.

    @property
    def stop_matched(self) -> str | None:
        return self._stops.matched

    @property
    def in_call(self) -> bool:
        return self.calls <= self._index

    @property
    def is_at_rest(self) -> bool:
        """Whether it is in the answer's text, and holds nothing back."""
        is_busy = self.in_reasoning or self._after_call or self._space or self._hidden
        return not is_busy and self._stops.is_at_rest

    def drain(self) -> list[Output]:
        events, self._events = self._events, []
        return events

    def reasoning(self, text: str) -> None:
        self._advance(text)
        if text:
            self._add(Reasoning(self._choice, text))

    def text(self, text: str) -> None:
        for span in self._spans(text):
            if not self._tools:
                self._emit_text([span])
            elif words := span.text.rstrip():
                self._emit_text([*self._space, TextSpan(span.start, words)])
                space = span.text[len(words) :]
                self._space = [TextSpan(span.start + len(words), space)] if space else []
                self._after_call = False
            else:
                self._space.append(span)

    def markup(self, text: str) -> None:
        self._advance(text)

    def hide(self, token: TextSpan) -> None:
        """Takes a special token that the parser does not get, for the stop strings to see."""
        self._hidden.append(token._replace(hidden=True))
        self._advance("")

    def begin(self, name: str) -> None:
        if self.stop_matched is not None:
            return
        self._space.clear()
        self._add_text(self._stops.flush())
        self._after_call = True
        self._index += 1
        self._arguments.clear()
        self.undeclared += name not in self._tools
        key = json.dumps([self._job_id, self._choice, self._index]).encode()
        id = f"call_{hashlib.sha256(key).hexdigest()[:24]}"
        self._add(CallStart(self._choice, self._index, id, name))

    def arguments(self, text: str) -> None:
        if text:
            self._arguments.append(text)
            self._add(Arguments(self._choice, self._index, text))

    def end(self) -> None:
        if self.stop_matched is None:
            if not is_object("".join(self._arguments)):
                self.report_malformed("a call's arguments are not a JSON object")
            self.calls += 1
            self._add(CallEnd(self._choice, self._index))

    def report_malformed(self, cause: str) -> None:
        if self.stop_matched is not None:
            return
        if not self.malformed:  # One line for each choice, as every token may be at fault.
            log.warning("malformed output", request_id=self._job_id, cause=cause)
        self.malformed += 1

    def close(self) -> None:
        if not self._after_call:
            self._emit_text(self._space)
        self._add_text(self._stops.flush())

    def _advance(self, text: str) -> None:
        for _ in self._spans(text):
            pass

    def _spans(self, text: str) -> Iterator[TextSpan]:
        """Cuts the parser's text at hidden tokens, and deals with each of those in its turn."""
        while self._hidden and (before := self._hidden[0].start - self._offset) <= len(text):
            yield TextSpan(self._offset, text[:before])
            token, text = self._hidden.popleft(), text[before:]
            self._offset = token.start + len(token.text)
            if not self.in_reasoning and not self.in_call:
                space = [span._replace(hidden=self._after_call) for span in self._space]
                self._emit_text([*space, token])
                self._space = []
        yield TextSpan(self._offset, text)
        self._offset += len(text)

    def _emit_text(self, spans: list[TextSpan]) -> None:
        self._add_text([part for span in spans for part in self._stops.push(span, self.may_stop)])

    def _add_text(self, spans: list[TextSpan]) -> None:
        if text := "".join([span.text for span in spans]):
            source = self._alignment.source(spans) if self._alignment else None
            self._events.append(Text(self._choice, text, source))

    def _add(self, event: Output) -> None:
        if self.stop_matched is not None:
            return
        last = self._events[-1] if self._events else None
        if isinstance(event, Arguments) and isinstance(last, Arguments):
            self._events[-1] = Arguments(event.choice, event.index, last.text + event.text)
        else:
            self._events.append(event)


class StopMatcher:
    """Finds stop strings in text that arrives in pieces.

    The string that ends first wins, and of those that end together, the longest.
    Only a string that spells one of `specials` sees hidden text, so `end` does not stop at
    `<|im_end|>`. With `include` the stop string is part of the output, hidden text and all.
    """

    def __init__(
        self, strings: Collection[str], *, include: bool, specials: Collection[str] = ()
    ) -> None:
        self.matched: str | None = None
        self._include = include
        self._in_shown = _StringSearch(strings)
        self._in_all = _StringSearch(x for x in strings if any(token in x for token in specials))
        self._held: deque[TextSpan] = deque()  # One character each.
        self.initials = self._in_shown.initials

    @property
    def is_at_rest(self) -> bool:
        """Whether no string has matched, and none is under way."""
        return self.matched is None and self._in_shown.passes("") and self._in_all.passes("")

    def push(self, span: TextSpan, may_stop: bool = True) -> list[TextSpan]:
        """Returns the text that is safe to release, and nothing once a string has matched.

        A stop string counts if its last character arrives with `may_stop`, wherever it began.
        """
        if self.matched is not None:
            return []
        if self._in_shown.passes(span.text) and self._in_all.passes(span.text):
            return [] if span.hidden else [span]
        searches = [self._in_all] if span.hidden else [self._in_shown, self._in_all]
        for offset, character in enumerate(span.text, span.start):
            self._held.append(TextSpan(offset, character, span.hidden))
            found = (search.add(offset, character, may_stop) for search in searches)
            if matches := list(filter(None, found)):
                return self._stop(min(matches))
        if self._include:  # All that is in doubt is whether hidden text will show.
            return self._release(self._in_all.start)
        return self._release(min(self._in_shown.start, self._in_all.start))

    def flush(self) -> list[TextSpan]:
        """Ends the text, and returns what was held back."""
        self._in_shown.clear()
        self._in_all.clear()
        return self._release(math.inf)

    def _stop(self, match: TextSpan) -> list[TextSpan]:
        self.matched = match.text
        released = self._release(match.start)
        if self._include:
            shows_hidden = "".join(span.text for span in self._held) == match.text
            released += [span for span in self._held if shows_hidden or not span.hidden]
        self._held.clear()
        return released

    def _release(self, end: float) -> list[TextSpan]:
        released = []
        while self._held and self._held[0].start < end:
            if not (span := self._held.popleft()).hidden:
                released.append(span)
        return released


class _StringSearch:
    """Looks for some strings in a text that it gets one character at a time."""

    def __init__(self, strings: Iterable[str]) -> None:
        self._strings = tuple(sorted(set(strings) - {""}))
        self.initials = frozenset(string[0] for string in self._strings)
        self._partial = ""  # The longest end of the text that may yet grow into one of them.
        self._offsets: deque[int] = deque()  # Of its characters.

    @property
    def start(self) -> float:
        """No match can begin before this offset."""
        return self._offsets[0] if self._offsets else math.inf

    def passes(self, text: str) -> bool:
        """Whether no string is under way, and none can begin in the text."""
        return not self._partial and self.initials.isdisjoint(text)

    def add(self, offset: int, character: str, may_stop: bool) -> TextSpan | None:
        """Returns the longest string that the character completes."""
        self._partial += character
        self._offsets.append(offset)
        if may_stop and self._partial.endswith(self._strings):
            string = max(filter(self._partial.endswith, self._strings), key=len)
            return TextSpan(self._offsets[-len(string)], string)
        while self._partial and not self._may_grow():
            self._partial = self._partial[1:]
            self._offsets.popleft()
        return None

    def clear(self) -> None:
        self._partial = ""
        self._offsets.clear()

    def _may_grow(self) -> bool:
        # In sorted order, a string's extensions come straight after it.
        index = bisect_right(self._strings, self._partial)
        return index < len(self._strings) and self._strings[index].startswith(self._partial)
