"""The grammar of a choice's whole output. The parser reads back all that it allows."""

from __future__ import annotations

from tailrace.protocol.errors import RequestError
from tailrace.protocol.events import Accepted
from tailrace.protocol.jobs import Tool
from tailrace.worker.text.dialects.dialect import (
    ChannelSyntax,
    Dialect,
    HeaderSyntax,
    TurnState,
)
from tailrace.worker.text.grammar.arguments import arguments_rule
from tailrace.worker.text.grammar.custom_tools import input_rule
from tailrace.worker.text.grammar.lark import LarkBuilder, quote
from tailrace.worker.text.tokenizer.tokenizer import Tokenizer

_SPACE = r"/[ \t\r\n]*/"
_ENVELOPE_START = rf'{_SPACE} "{{" {_SPACE} /"(name|arguments|parameters|type|id)"/'


def output_grammar(
    dialect: Dialect, tokenizer: Tokenizer, job: Accepted, answer: str | None
) -> str | None:
    """`answer` is the right-hand side of a Lark rule. Returns `None` if all output is allowed."""
    if not job.parses:
        return answer and f"start: {answer}\n"
    turn, steering = TurnState.of(dialect, tokenizer, job), job.steering
    allowed = steering.allowed_tools or turn.tools
    tools = [tool for name, tool in turn.tools.items() if name in allowed]
    if turn.tools and not tools:
        raise RequestError("`tool_choice` names no tool that is in `tools`.", param="tool_choice")
    single = not steering.parallel_calls
    enforced = any(tool.grammar or turn.enforces(tool) for tool in tools)
    limited = len(tools) < len(turn.tools) or single or enforced
    if answer is None and not (tools and limited):
        return None
    return _OutputRules(LarkBuilder(tokenizer), dialect, turn, tools, answer, single).source()


class _OutputRules:
    def __init__(
        self,
        lark: LarkBuilder,
        dialect: Dialect,
        turn: TurnState,
        tools: list[Tool],
        answer: str | None,
        single: bool,
    ) -> None:
        self._lark = lark
        self._dialect = dialect
        self._syntax = syntax = dialect.calls
        self._named = syntax.written
        self._turn = turn
        self._answer = answer and lark.rule(answer)
        self._single = single or syntax.single
        self._arguments = {
            tool.name: input_rule(lark, self._named, tool.grammar)
            if tool.grammar
            else arguments_rule(lark, self._named, tool, enforced=turn.enforces(tool))
            for tool in tools
        }

    def source(self) -> str:
        lark, thinking, stage = self._lark, self._dialect.thinking, self._turn.stage
        if channels := self._dialect.channels:
            return lark.source(self._messages(channels))
        if headers := self._dialect.headers:
            return lark.source(self._headed_messages(headers))
        if self._turn.forced:
            gap = r"/\n{1,2}/?"
        else:
            gap = lark.literal(thinking.gap) if self._answer else ""
        reasoned = f"{lark.until(thinking.closer.strip())} {gap} {self._body()}"
        if stage == "reasoning":
            return lark.source(reasoned)
        if stage != "fresh":
            return lark.source(self._body())
        unreasoned = self._body(not_start=f"{_SPACE} {quote(thinking.opener)}")
        if not self._dialect.reasons:
            return lark.source(unreasoned)
        openers = map(
            lark.literal, dict.fromkeys([thinking.opener, thinking.lead + thinking.opener])
        )
        return lark.source(f"{lark.either(openers)} {reasoned} | {unreasoned}")

    def _body(self, not_start: str = "") -> str:
        """All that follows the reasoning."""
        lark, syntax, named = self._lark, self._syntax, self._named
        if not self._arguments:
            return self._answer or ""
        opener = syntax.opener.strip()
        first = syntax.opener.removeprefix(opener) + self._before()
        calls = self._calls()
        options = [f"{lark.literal(opener + first)} {calls}"]
        unmarked = [calls] if syntax.unmarked else []
        if self._turn.forced:
            return lark.either(options + unmarked)
        if self._answer:  # Only its opener can tell a call from an answer in JSON.
            return lark.either([*options, self._answer])

        if syntax.unmarked:
            not_start = " | ".join(filter(None, [not_start, _ENVELOPE_START]))
        alone = named.before if named and named.stands_alone else ""
        opened = lark.until(opener, [alone], not_start)
        options = [lark.text([opener, alone], not_start), f"{opened} {lark.literal(first)} {calls}"]
        if alone:
            options.append(f"{lark.until_line(alone, [opener], not_start)} {calls}")
        if syntax.listed:
            options.append(f"{opened} {lark.literal('[]' + syntax.closer)}")
        return lark.either(options + unmarked)

    def _before(self) -> str:
        return "[" if self._syntax.listed else self._named.before if self._named else ""

    def _calls(self) -> str:
        """From the first call's name, or its envelope, to the end of the turn."""
        lark, syntax = self._lark, self._syntax
        call = lark.either(self._call(name) for name in self._arguments)
        closer = lark.literal("]" * syntax.listed + syntax.closer)
        if syntax.listed:
            calls = f'{call} (", " {call})* {closer}'
        elif syntax.grouped:
            calls = f"{call} ({lark.literal(syntax.between + self._before())} {call})* {closer}"
        else:
            again = lark.literal(syntax.between + syntax.opener + self._before())
            calls = f"{call} {closer} ({again} {call} {closer})*"
        # Some models end the last call's line. If that could only lead to a call, they would loop.
        newline = '"\\n"?' if syntax.between == "\n" and not syntax.grouped else ""
        return lark.rule(f"{f'{call} {closer}' if self._single else calls} {newline}")

    def _call(self, name: str) -> str:
        lark, named, arguments = self._lark, self._named, self._arguments[name]
        if named is None:
            return f'{quote(self._syntax.envelope_head(name))} {arguments} "}}"'
        head = lark.literal(name + named.after)
        if named.writes_id:
            id = "/[a-zA-Z0-9]{9}/"
            head = f"{lark.literal(name + named.id_marker)} {id} {lark.literal(named.after)}"
        return f"{head} {arguments} {lark.literal(named.end)}"

    def _messages(self, channels: ChannelSyntax) -> str:
        """The token that ends the last message is a stop token, so it is left to the engine."""
        lark, thinking, turn = self._lark, self._dialect.thinking, self._turn
        breaks = [channels.start, channels.channel, channels.call, channels.finish]
        ended = f"{lark.until(channels.end, breaks)} {lark.literal(thinking.gap)}"
        answer = self._answer or lark.text([channels.end, *breaks])
        if turn.stage == "answering" and not turn.forced:
            return answer

        def header(channel: str) -> str:
            return channels.channel + channel + channels.message

        typed = f"commentary {channels.constrain}json"
        options = []
        for name, arguments in self._arguments.items():
            heads = [f" to=functions.{name}{header(x)}" for x in (typed, "commentary json")]
            heads.append(header(f"commentary to=functions.{name} {channels.constrain}json"))
            options.append(f"{lark.either(map(lark.literal, heads))} {arguments}")
        if not turn.forced:
            if options and not self._answer:
                preamble = f"{lark.literal(header('commentary'))} {ended}"
                options.append(f"{preamble} {lark.either(options)}")
            options.append(f"{lark.literal(header('final'))} {answer}")
        last = lark.either(options)
        if turn.stage == "fresh":
            return f"({lark.literal(thinking.opener)} {ended})? {last}"
        if turn.stage == "reasoning":
            return f"{ended} {last}"
        return f"{lark.literal(channels.end + thinking.gap)} {last}"

    def _headed_messages(self, headers: HeaderSyntax) -> str:
        """The same, where headers are fixed. A model may end its last message before it stops."""
        lark, syntax, thinking, turn = self._lark, self._syntax, self._dialect.thinking, self._turn
        end, start = lark.rule(lark.literal(thinking.closer)), lark.literal(thinking.gap)
        ended = lark.until(thinking.closer, [thinking.gap])
        options, calls = [], ""
        if self._arguments:
            opener, closer = syntax.opener + self._before(), lark.literal(syntax.closer)
            call = lark.either(
                f"{lark.literal(headers.of_call(name) + opener)} {self._call(name)} {closer}"
                for name in self._arguments
            )
            more = "" if self._single else f"({end} {start} {call})*"
            options.append(calls := lark.rule(f"{call} {more} {end}?"))
        then_calls = f"({start} {calls})?" if calls else ""
        text = self._answer or lark.either(
            [lark.text([thinking.closer, thinking.gap]), f"{ended} {then_calls}"]
        )
        if turn.stage == "answering":
            return f"{end} {start} {calls}" if turn.forced else text
        if not turn.forced:
            says = [headers.answer] if self._answer else {headers.answer, headers.commentary}
            options.append(f"{lark.either(map(lark.literal, sorted(says)))} {text}")
        last = lark.either(options)
        if turn.stage == "reasoning":
            return f"{ended} {start} {last}"
        return f"({lark.literal(thinking.opener)} {ended} {start})? {last}"
