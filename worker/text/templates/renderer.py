"""One template, with all that probing it has shown."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from jinja2 import Template

from tailrace.protocol.jobs import Message, Tool
from tailrace.worker.text.dialects import Dialect
from tailrace.worker.text.templates import tools
from tailrace.worker.text.templates.history import HistoryFitter, ImageMarks, TemplateTraits
from tailrace.worker.text.templates.probe import probe
from tailrace.worker.text.templates.thinking import ThinkingSwitches

_GREETING = (Message("user", "Hello"),)


class TemplateRenderer:
    def __init__(
        self, template: Template, words: set[str], dialect: Dialect, fixed: Mapping[str, Any]
    ) -> None:
        """`fixed` holds the variables that never change, such as `bos_token`."""
        self._template = template
        self._dialect = dialect
        self._fixed = {"tools": None, "documents": None, "add_generation_prompt": True, **fixed}
        greeting = {"messages": [{"role": "user", "content": "Hello"}]}
        self.switches = ThinkingSwitches.probe(
            lambda keywords: self._try(greeting | keywords), words
        )
        self.traits = probe(self._try, dialect, self.switches.keywords(True, None))

    def render(
        self,
        paired: Sequence[Message],
        offered: Sequence[Tool],
        variables: Mapping[str, Any],
        escape: Callable[[Any], Any],
        tag: str,
        marks: ImageMarks,
    ) -> str:
        """Raises the template's first complaint if it takes the chat in no form."""

        def attempt(
            messages: Sequence[Message], traits: TemplateTraits, offered: Sequence[Tool]
        ) -> str:
            declared = escape([tools.declare(tool) for tool in offered]) or None
            prompt = tools.write(declared, self._dialect) if declared and not traits.tools else ""
            if declared and (names := traits.skipped_parameters):
                declared = [tools.disguise(tool, names, tag) for tool in declared]
            fitting = HistoryFitter(traits, self._dialect, escape, marks)
            chat = {
                "messages": fitting.messages(messages, prompt),
                "tools": declared if traits.tools else None,
            }
            return fitting.finish(self._template.render({**self._fixed, **variables, **chat}))

        try:
            return attempt(paired, self.traits, offered)
        except Exception:  # A template can raise whatever a Python expression can.
            for traits, form in self._forms_of(offered):
                # The tools' form is chosen without the history, so it is the same on every turn.
                if _succeeds(attempt, _GREETING, traits, form) is None:
                    continue
                for fallback in (traits, _plainest(traits)):
                    if (text := _succeeds(attempt, paired, fallback, form)) is not None:
                        return text
            raise

    def _forms_of(self, offered: Sequence[Tool]) -> Iterator[tuple[TemplateTraits, Sequence[Tool]]]:
        yield self.traits, offered
        if offered and self.traits.tools:
            yield self.traits, [tools.simplify(tool) for tool in offered]
            yield replace(self.traits, tools=False), offered

    def _try(self, variables: Mapping[str, Any]) -> str | None:
        return _succeeds(self._template.render, {**self._fixed, **variables})


def _plainest(traits: TemplateTraits) -> TemplateTraits:
    """Turns that alternate, with calls and results as text, for what no probe foresaw."""
    return TemplateTraits(
        needs_parts=traits.needs_parts,
        tools=traits.tools,
        skipped_parameters=traits.skipped_parameters,
        system=traits.system,
        reasoning_key=traits.reasoning_key,
    )


def _succeeds(render: Callable[..., str], *arguments: Any) -> str | None:
    try:
        return render(*arguments)
    except Exception:
        return None
