"""One choice's whole way from tokens to events."""

from __future__ import annotations

from tailrace.protocol.events import Accepted, Output
from tailrace.worker.text.detokenizer import ByteAlignment, Detokenizer
from tailrace.worker.text.dialects import Dialect
from tailrace.worker.text.dialects.turn import TurnState
from tailrace.worker.text.parsing.cursor import TextCursor
from tailrace.worker.text.parsing.parser import read_turn
from tailrace.worker.text.parsing.sink import EventSink
from tailrace.worker.text.parsing.symbols import symbols_of
from tailrace.worker.text.stops import StopMatcher
from tailrace.worker.text.tokenizer import Tokenizer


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
