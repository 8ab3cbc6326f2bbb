"""One answer for a script, or a chat for a person."""

from __future__ import annotations

import contextlib
import os
import re
import sys
from collections.abc import Callable, Sequence

import click

from tailrace.cli.chat.conversation import CONTENT, REASONING, ChatError, ChatHistory
from tailrace.cli.terminal import escape_controls

_CUT_SHORT = "The answer was cut short, by --max-tokens or by the end of the context."
_HELP = """\
/retry          Answer the last question again
/undo           Forget the last question and its answer
/clear          Forget them all
/system [TEXT]  Set the system prompt, or remove it
/model [NAME]   Switch to a model, or list them
/exit           Leave, as Ctrl-D does
Ctrl-C stops an answer. A backslash at the end of a line continues it."""


def run(conversation: ChatHistory, words: Sequence[str]) -> None:
    if words or not sys.stdin.isatty():
        _answer_once(conversation, words or ["-"])
    else:
        ChatRepl(conversation).run()


def _answer_once(conversation: ChatHistory, words: Sequence[str]) -> None:
    piped = sys.stdin.buffer.read().decode(errors="replace") if "-" in words else ""
    question = " ".join(piped.rstrip("\n") if word == "-" else word for word in words)
    if not question.strip():
        raise click.UsageError("The prompt is empty; give one as an argument, or pipe one in")
    with AnswerPrinter(shown=[CONTENT]) as screen:
        reason = conversation.ask(question, screen.show)
    if reason == "length":
        click.echo(_CUT_SHORT, err=True)


class AnswerPrinter(contextlib.AbstractContextManager["Screen"]):
    """Writes one answer, and ends its last line."""

    def __init__(self, shown: Sequence[str] = (REASONING, CONTENT)) -> None:
        self._shown = shown
        self._kind: str | None = None
        self._in_line = False

    def show(self, kind: str, piece: str) -> None:
        if kind not in self._shown or not (text := escape_controls(piece)):
            return
        if self._kind not in (None, kind):
            click.echo("\n" if self._in_line else "")
        self._kind, self._in_line = kind, not text.endswith("\n")
        click.echo(_dim(text) if kind == REASONING else text, nl=False)

    def __exit__(self, *_: object) -> None:
        if self._in_line:
            click.echo()


class ChatRepl:
    def __init__(self, conversation: ChatHistory) -> None:
        self._conversation = conversation
        self._unanswered: str | None = None
        self._commands: dict[str, Callable[[str], None]] = {
            "retry": self._retry,
            "undo": self._undo,
            "clear": self._clear,
            "system": self._system,
            "model": self._model,
            "help": lambda _: _note(_HELP),
            "exit": lambda _: sys.exit(),
        }

    def run(self) -> None:
        _edit_lines()
        conversation = self._conversation
        _note(f"{conversation.model} at {conversation.gateway.url}. /help lists the commands.")
        while True:
            try:
                self._handle(_read())
            except KeyboardInterrupt:
                _note("\nStopped. Ctrl-D leaves.")
            except EOFError:
                click.echo()
                return
            except ChatError as error:
                error.show()
                if error.code == "context_length_exceeded":
                    _note("The context is full. /undo and /clear make room; /retry asks again.")

    def _handle(self, line: str) -> None:
        # A path such as /etc/hosts is no command.
        if found := re.fullmatch(r"/([a-z]+)(?:\s+(.*))?", line.strip(), re.DOTALL):
            if found[1] not in self._commands:
                raise ChatError(f"There is no /{found[1]}; /help lists the commands")
            self._commands[found[1]](found[2] or "")
        elif line.strip():
            self._ask(line)

    def _ask(self, question: str) -> None:
        turns = self._conversation.turns
        before = len(turns)
        try:
            with AnswerPrinter() as screen:
                reason = self._conversation.ask(question, screen.show)
        finally:
            self._unanswered = question if len(turns) == before else None
        if reason == "length":
            _note(_CUT_SHORT)

    def _retry(self, _: str) -> None:
        self._ask(self._unanswered or self._take_last())

    def _undo(self, _: str) -> None:
        self._take_last()
        _note("The last turn is forgotten.")

    def _take_last(self) -> str:
        if not self._conversation.turns:
            raise ChatError("There is no earlier question")
        return self._conversation.turns.pop()[0]

    def _clear(self, _: str) -> None:
        self._conversation.turns.clear()
        _note("The history is empty.")

    def _system(self, text: str) -> None:
        self._conversation.system = text
        _note(f"The system prompt is {'set' if text else 'removed'}.")

    def _model(self, name: str) -> None:
        conversation = self._conversation
        if name:
            conversation.model = conversation.gateway.choose_model(name)
        for each in conversation.gateway.models():
            _note(f"{'*' if each == conversation.model else ' '} {each}")


def _edit_lines() -> None:
    with contextlib.suppress(ImportError):  # Python can be built without it.
        import readline

        if "libedit" not in (readline.__doc__ or ""):
            readline.parse_and_bind("set enable-bracketed-paste on")  # A paste is one question.


def _read() -> str:
    click.echo()
    lines = [input(">>> ")]
    while lines[-1].endswith("\\"):
        lines[-1:] = lines[-1].removesuffix("\\"), input("... ")
    return "\n".join(lines)


def _note(text: str) -> None:
    click.echo(_dim(escape_controls(text)))


def _dim(text: str) -> str:
    return text if os.environ.get("NO_COLOR") else click.style(text, dim=True)
