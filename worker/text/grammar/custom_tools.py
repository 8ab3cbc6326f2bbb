"""Grammar rules for the input of a custom tool, which the model writes as one string argument.

The client's grammar describes the input itself, but most dialects write it inside a JSON string.
So the grammar is taken apart into single characters, and each is spelt as the dialect writes it.

llguidance's lexer is greedy and never goes back, which would let a terminal swallow the backslash
of the next one, or the marker after the input. A grammar without recursion therefore becomes one
terminal, and any other has a terminal for each character.
"""

from __future__ import annotations

import functools
import graphlib
import json
import re

from tailrace.protocol.jobs import InputGrammar
from tailrace.worker.text.dialects.dialect import (
    BraceSyntax,
    KeywordSyntax,
    NamedCallSyntax,
    PairSyntax,
    json_escape,
)
from tailrace.worker.text.grammar.lark import LarkBuilder, quote
from tailrace.worker.text.grammar.validation import TOO_COMPLEX, compile_error
from tailrace.worker.text.tokenizer.tokenizer import Tokenizer

_LONGEST = 2**16  # Characters.
_ESCAPED = [*map(chr, range(0x20)), '"', "\\"]
_JSON_OPENING = r'/\{( |\n {0,8})?"input": ?"/'
_JSON_CLOSING = r'/"[ \n]?\}/'

_STRING = r'"(?:\\.|[^"\\])*"'
_LARK_TOKEN = re.compile(
    rf"(?://|#)[^\n]*|{_STRING}[ \t]*\.\.[ \t]*{_STRING}|{_STRING}i?|/(?:\\.|[^/\\])+/[imslux]*"
    r"|~ *\d+(?: *\.\. *\d+)?|\{[\d, ]+\}|->|%?\w(?:[\w.]|-(?!>))*|\n|\S",
    re.DOTALL,
)
_REGEX_TOKEN = re.compile(
    r"(?P<group>\((?:\?P?<\w+>|\?(?P<on>[a-zA-Z]*)(?:-(?P<off>[a-zA-Z]*))?(?P<scope>[:)]))?)"
    r"|(?P<repeat>[*+?]|\{[\d, ]+\})\??|(?P<anchor>[$^]|\\[Az])"
    r"|\\[pPxuU]\{[^}]*\}|\\[pP].|\\x..|\\u.{4}|\\U.{8}|\\."
    r"|\[\^?\]?(?:\\.|\[(?:\\.|[^\\\]])*+\]|[^\\\]])*+\]|.",
    re.DOTALL,
)

_FLOAT = r"([0-9]+\.[0-9]*|\.[0-9]+)([eE][+-]?[0-9]+)?|[0-9]+[eE][+-]?[0-9]+"
_COMMON = {  # What `%import common.NAME` gives.
    "DIGIT": "[0-9]",
    "HEXDIGIT": "[0-9A-Fa-f]",
    "INT": "[0-9]+",
    "SIGNED_INT": "[+-]?[0-9]+",
    "DECIMAL": r"[0-9]+\.[0-9]*|\.[0-9]+",
    "FLOAT": _FLOAT,
    "SIGNED_FLOAT": f"[+-]?({_FLOAT})",
    "NUMBER": f"[0-9]+|{_FLOAT}",
    "SIGNED_NUMBER": f"[+-]?([0-9]+|{_FLOAT})",
    "ESCAPED_STRING": r'"(\\.|[^"\\\n])*"',
    "LCASE_LETTER": "[a-z]",
    "UCASE_LETTER": "[A-Z]",
    "LETTER": "[A-Za-z]",
    "WORD": "[A-Za-z]+",
    "CNAME": "[A-Za-z_][A-Za-z0-9_]*",
    "WS_INLINE": r"[ \t]+",
    "WS": r"[ \t\f\r\n]+",
    "CR": r"\r",
    "LF": r"\n",
    "NEWLINE": r"(\r?\n)+",
    "SH_COMMENT": r"#[^\n]*",
    "CPP_COMMENT": r"\/\/[^\n]*",
    "C_COMMENT": r"\/\*([^*]|\*+[^*\/])*\*+\/",
    "SQL_COMMENT": r"--[^\n]*",
}
_IGNORED = "%ignore"


class _UnsupportedSyntax(Exception):
    """The grammar uses one of llguidance's additions to Lark."""


def input_rule(lark: LarkBuilder, named: NamedCallSyntax | None, grammar: InputGrammar) -> str:
    """The rule for a call's arguments. The grammar must have passed `input_error`."""
    syntax = named and named.arguments
    rules = _InputRules(lark, grammar, in_json=not isinstance(syntax, PairSyntax | BraceSyntax))
    match syntax:
        case PairSyntax(key, value, end, frame, gap):
            opening = lark.literal(f"{key}input{value}{frame}")
            return lark.rule(f"{opening} {rules.until(frame, end)} {lark.literal(gap)}")
        case BraceSyntax(mark):
            return lark.rule(f'{lark.literal("{input:" + mark)} {rules.until("", mark)} "}}"')
        case KeywordSyntax():
            return rules.between(quote('input="'), quote('"'))
    return rules.between(_JSON_OPENING, _JSON_CLOSING)


def input_error(tokenizer: Tokenizer, named: NamedCallSyntax | None, grammar: InputGrammar) -> str:
    """Why a grammar cannot be enforced, or nothing if it can."""
    if len(grammar.definition) > _LONGEST:
        return TOO_COMPLEX
    if cause := compile_error(_as_lark(grammar)):
        return cause
    lark = LarkBuilder(tokenizer)
    try:
        return compile_error(lark.source(input_rule(lark, named, grammar)))
    except _UnsupportedSyntax as error:
        return f"`{str(error)[:40]}` is not supported"


def _as_lark(grammar: InputGrammar) -> str:
    from llguidance import regex_to_lark

    if grammar.syntax == "lark":
        return grammar.definition
    return f"start: /({regex_to_lark(grammar.definition + ')', 'd')}/"


def _definitions(source: str) -> dict[str, list[str]]:
    """The tokens of each rule and terminal, and of all that is `_IGNORED`."""
    lines: list[list[str]] = [[]]
    for token in _LARK_TOKEN.findall(source):
        if token == "\n":
            lines += [[]] if lines[-1] else []
        elif not token.startswith(("#", "//")):
            if token == "|" and not lines[-1]:
                lines.pop()
            lines[-1].append(token)
    definitions: dict[str, list[str]] = {}
    for line in filter(None, lines):
        match line[next(at for at, token in enumerate(line) if token not in "?!") :]:
            case ["%ignore", *body]:
                earlier = definitions.get(_IGNORED)
                definitions[_IGNORED] = [*earlier, "|", *body] if earlier else body
            case ["%import", "common", "(", *names, ")"]:
                definitions |= {name: _common(name) for name in names[::2]}
            case ["%import", path, *alias]:
                name = path.removeprefix("common.")
                definitions[alias[-1] if alias else name] = _common(name)
            case [name, ":", *body]:
                aliases = {at + x for at, token in enumerate(body) if token == "->" for x in (0, 1)}
                definitions[name] = [token for at, token in enumerate(body) if at not in aliases]
            case _:
                raise _UnsupportedSyntax(" ".join(line))
    return definitions


def _common(name: str) -> list[str]:
    if name not in _COMMON:
        raise _UnsupportedSyntax(name)
    return [f"/{_COMMON[name]}/"]


class _InputRules:
    """A client's grammar, written into ours under names of our own."""

    def __init__(self, lark: LarkBuilder, grammar: InputGrammar, *, in_json: bool) -> None:
        self._lark = lark
        self._in_json = in_json
        definitions = _definitions(_as_lark(grammar))
        uses = {name: definitions.keys() & body for name, body in definitions.items()}
        try:
            graphlib.TopologicalSorter(uses).prepare()
            self._is_regular = True
        except graphlib.CycleError:
            self._is_regular = False
        spell = str.upper if self._is_regular else str
        self._names = {name: spell(lark.new_name()) for name in definitions}
        gap = f"{self._names[_IGNORED]}*" if _IGNORED in definitions else ""
        for name, body in definitions.items():
            is_rule = name.islower() and name != _IGNORED
            items = (self._item(token, gap if is_rule else "") for token in body)
            lark.define(self._names[name], f'"" {" ".join(items)}')
        self._start = f"{self._names['start']} {gap}"

    def between(self, opening: str, closing: str) -> str:
        whole = f"{opening} {self._start} {closing}"
        return self._lark.rule(self._lark.terminal(whole) if self._is_regular else whole)

    def until(self, frame: str, marker: str) -> str:
        lark = self._lark
        lead, rest = lark.split(marker)
        whole = f"{self._start} {self._text(frame)}"
        if self._is_regular:
            if frame:  # A model that leaves it out must still be able to end the value.
                whole += f" | ({self._start}) & ~(/(?s:.*)/ {quote(frame)})"
            whole = lark.terminal(f"(({whole}) & {lark.avoiding([marker])}) {quote(lead)}")
        else:
            whole += f" {self._text(lead)}"
        return f"{whole} {lark.literal(rest)}"

    def _item(self, token: str, gap: str) -> str:
        """`gap` is what may be ignored before a terminal."""
        if token in ("(", "[", "|"):
            return f'{token} ""'
        if token in (")", "]", "?", "*", "+") or re.fullmatch(r"\{.+\}|~.+", token):
            return token
        if token in self._names and token.islower():
            return self._names[token]
        return f"({gap} {self._names.get(token) or self._terminal(token)})"

    def _terminal(self, token: str) -> str:
        if len(token) > 1 and token[0] == "/":
            pattern, _, flags = token[1:].rpartition("/")
            return self._pattern(pattern, set(flags))
        strings = [re.sub(r"\\(\\)|\\x", _as_json, x) for x in re.findall(_STRING, token)]
        match list(map(json.loads, strings)):
            case [first, last]:
                return self._character(f"[{_code(first)}-{_code(last)}]")
            case [text] if token.endswith("i"):
                return self._pattern("".join(map(_code, text)), {"i"})
            case [text]:
                return self._text(text)
        raise _UnsupportedSyntax(token)

    def _text(self, text: str) -> str:
        spelt = [json_escape(x) if self._in_json else x for x in text]
        return " ".join(map(quote, ["".join(spelt)] if self._is_regular else spelt)) or '""'

    def _pattern(self, pattern: str, flags: set[str]) -> str:
        items, scopes = ['( ""'], [flags]
        for token in _REGEX_TOKEN.finditer(pattern):
            text, flags = token[0], scopes[-1]
            if "x" in flags:
                raise _UnsupportedSyntax("(?x)")
            if token["group"]:
                changed = flags.union(token["on"] or "").difference(token["off"] or "")
                if token["scope"] == ")":
                    scopes[-1] = changed
                else:
                    scopes.append(changed)
                    items.append('( ""')
            elif text == ")" and scopes[1:]:
                scopes.pop()
                items.append(text)
            elif text == "|" or token["repeat"]:
                items.append(token["repeat"] or '| ""')
            elif not token["anchor"]:
                if text == ".":
                    text = r"[\s\S]" if "s" in flags else r"[^\n]"
                items.append(self._character(_code(text) if len(text) == 1 else text, "i" in flags))
        return " ".join([*items, ")"])

    def _character(self, pattern: str, any_case: bool = False) -> str:
        """A terminal for a pattern that matches one character."""
        options = []
        if self._in_json and (escaped := _escaped_matches(pattern)):
            options = [quote(json_escape(character)) for character in escaped]
            pattern = rf'[{pattern}&&[^"\\\x00-\x1f]]'
        return self._lark.terminal(" | ".join([f"/{pattern}/{'i' * any_case}", *options]))


@functools.lru_cache(maxsize=1024)
def _escaped_matches(pattern: str) -> tuple[str, ...]:
    """Which of the characters that JSON escapes match. Only llguidance knows its own syntax."""
    from llguidance import LLMatcher, LLTokenizer

    matcher = LLMatcher(LLTokenizer("byte"), f"start: /{pattern}/", log_level=0)
    return tuple(x for x in _ESCAPED if matcher.validate_tokens([ord(x)]))


def _as_json(escape: re.Match[str]) -> str:
    return escape[0] if escape[1] else r"\u00"


def _code(character: str) -> str:
    return rf"\x{{{ord(character):x}}}"
