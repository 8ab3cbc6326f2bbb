"""Jinja, set up as chat templates expect it, and sandboxed as a template is untrusted."""

from __future__ import annotations

import json
from datetime import date
from importlib.resources import files
from typing import Any, NoReturn

import jinja2
from jinja2 import nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from tailrace.worker.utils.budget import checkpoint

_CUTTERS = frozenset({"replace", "split", "rsplit", "partition", "rpartition", "removesuffix"})


class _GenerationTag(Extension):
    """`{% generation %}` marks what a trainer scores. Here it only renders its body."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return nodes.Scope(body, lineno=line)


class RawArguments(dict[str, Any]):
    """A call's broken arguments: an object that `tojson` writes as the text that it came from."""

    def __init__(self, value: dict[str, Any], text: str) -> None:
        super().__init__(value)
        self._text = text  # Private, since a template reads `x.text` as an attribute before a key.

    def __str__(self) -> str:
        return self._text


def _tojson(
    value: Any,
    ensure_ascii: bool = False,
    indent: int | str | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    if isinstance(value, RawArguments):
        return str(value)
    # Jinja's own filter sorts keys and escapes HTML, which no model was trained on.
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _strftime_now(format: str) -> str:
    # A prompt that held the time of day would never hit the prefix cache.
    return date.today().strftime(format)


class _Environment(ImmutableSandboxedEnvironment):
    """A template can be stopped wherever it looks into a value, as each of its loops does."""

    def getattr(self, obj: Any, attribute: str) -> Any:
        checkpoint()
        return super().getattr(obj, attribute)

    def getitem(self, obj: Any, argument: Any) -> Any:
        checkpoint()
        return super().getitem(obj, argument)


ENVIRONMENT = _Environment(
    trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, loopcontrols]
)
ENVIRONMENT.filters["tojson"] = _tojson
ENVIRONMENT.globals.update(raise_exception=_raise_exception, strftime_now=_strftime_now)


def bundled_template(name: str) -> str:
    """The source of one of the templates in this folder."""
    return files(__package__).joinpath(f"{name}.jinja").read_text(encoding="utf-8")


def words(template: nodes.Template) -> set[str]:
    """The keys that a template may look up, and the plain words it may compare a value with."""
    constants = (node.value for node in template.find_all(nodes.Const))
    found = {word for word in constants if isinstance(word, str) and word.isidentifier()}
    return found | {node.attr for node in template.find_all(nodes.Getattr)}


def separators(template: nodes.Template) -> set[str]:
    """The strings at which a template cuts text, after which it may join the parts anew."""
    calls: list[nodes.Call | nodes.Filter] = [
        *(node for node in template.find_all(nodes.Filter) if node.name in _CUTTERS),
        *(n for n in template.find_all(nodes.Call) if getattr(n.node, "attr", "") in _CUTTERS),
    ]
    values = (getattr(call.args[0], "value", None) for call in calls if call.args)
    return {value for value in values if isinstance(value, str) and value}
