"""Where the parser puts what it reads, and how that becomes events."""

from __future__ import annotations

import hashlib
import json
from collections import deque
from collections.abc import Collection, Iterator
from typing import Protocol

import structlog

from tailrace.protocol.events import Arguments, CallEnd, CallStart, Output, Reasoning, Text
from tailrace.worker.text.parsing.json_text import is_object
from tailrace.worker.text.tokenizer.detokenizer import ByteAlignment
from tailrace.worker.text.tokenizer.stops import StopMatcher, TextSpan

log = structlog.get_logger()


class Sink(Protocol):
    """Each character that is read arrives once, as `text` or as `markup`.

    A call's characters are markup, and arrive after its `begin`.
    """

    def text(self, text: str) -> None: ...
    def markup(self, text: str) -> None: ...
    def begin(self, name: str) -> None: ...
    def arguments(self, text: str) -> None: ...
    def end(self) -> None: ...
    def fault(self, cause: str) -> None: ...


class EventSink:
    """Gathers one choice's events. Nothing that follows a stop string counts."""

    def __init__(
        self,
        job_id: str,
        choice: int,
        tools: Collection[str],
        stops: StopMatcher,
        alignment: ByteAlignment | None = None,
    ) -> None:
        self.armed = True
        self.in_reasoning = False
        self.calls = self.malformed = self.undeclared = 0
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
    def in_answer(self) -> bool:
        """Neither in reasoning nor in a call."""
        return not self.in_reasoning and self.calls > self._index

    def drain(self) -> list[Output]:
        events, self._events = self._events, []
        return events

    def reasoning(self, text: str) -> None:
        self._pass_over(text)
        if text:
            self._add(Reasoning(self._choice, text))

    def text(self, text: str) -> None:
        for span in self._spans(text):
            if not self._tools:
                self._say([span])
            elif words := span.text.rstrip():
                self._say([*self._space, TextSpan(span.start, words)])
                self._space = [TextSpan(span.start + len(words), span.text[len(words) :])]
                self._after_call = False
            else:
                self._space.append(span)

    def markup(self, text: str) -> None:
        self._pass_over(text)

    def hide(self, token: TextSpan) -> None:
        """Takes a special token that the parser does not get, for the stop strings to see."""
        self._hidden.append(token._replace(hidden=True))
        self._pass_over("")

    def begin(self, name: str) -> None:
        if self._stops.matched is not None:
            return
        self._space.clear()
        self._release()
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
        if self._stops.matched is None:
            if not is_object("".join(self._arguments)):
                self.fault("a call's arguments are not a JSON object")
            self.calls += 1
            self._add(CallEnd(self._choice, self._index))

    def fault(self, cause: str) -> None:
        if self._stops.matched is not None:
            return
        if not self.malformed:  # A model that has lost its way may err at every token.
            log.warning("malformed output", request_id=self._job_id, cause=cause)
        self.malformed += 1

    def close(self) -> None:
        if not self._after_call:
            self._say(self._space)
        self._release()

    def _pass_over(self, text: str) -> None:
        for _ in self._spans(text):
            pass

    def _spans(self, text: str) -> Iterator[TextSpan]:
        """Cuts the parser's text at hidden tokens, and deals with each of those in its turn."""
        while self._hidden and (before := self._hidden[0].start - self._offset) <= len(text):
            yield TextSpan(self._offset, text[:before])
            token, text = self._hidden.popleft(), text[before:]
            self._offset = token.start + len(token.text)
            if self.in_answer:
                self._say([*(x._replace(hidden=self._after_call) for x in self._space), token])
                self._space = []
        yield TextSpan(self._offset, text)
        self._offset += len(text)

    def _say(self, spans: list[TextSpan]) -> None:
        self._add_text([part for span in spans for part in self._stops.push(span, self.armed)])

    def _release(self) -> None:
        self._add_text(self._stops.flush())

    def _add_text(self, spans: list[TextSpan]) -> None:
        if text := "".join([span.text for span in spans]):
            source = self._alignment.source(spans) if self._alignment else None
            self._events.append(Text(self._choice, text, source))

    def _add(self, event: Output) -> None:
        if self._stops.matched is not None:
            return
        last = self._events[-1] if self._events else None
        if isinstance(event, Arguments) and isinstance(last, Arguments):
            self._events[-1] = Arguments(event.choice, event.index, last.text + event.text)
        else:
            self._events.append(event)
