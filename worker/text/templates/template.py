"""Turns a chat into a prompt, by the model's own template."""

from __future__ import annotations

import dataclasses
import hashlib
import json
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import jinja2
from msgspec.structs import replace

from tailrace.protocol.errors import RequestError, SetupError
from tailrace.protocol.jobs import Chat, Message, Tool
from tailrace.worker.text.dialects.dialect import Dialect, ReasoningSyntax
from tailrace.worker.text.dialects.table import DIALECTS, VERSION
from tailrace.worker.text.templates import sandbox, tools, typescript
from tailrace.worker.text.templates.detection import UNKNOWN, detect
from tailrace.worker.text.templates.history import HistoryFitter, ImageMarks, TemplateTraits, pair
from tailrace.worker.text.templates.probe import probe
from tailrace.worker.text.tokenizer.markers import (
    Escaper,
    MarkerEncoder,
    SectionEncoder,
    markup_in,
    new_tag,
    untag,
)
from tailrace.worker.text.tokenizer.tokenizer import Tokenizer, well_formed
from tailrace.worker.utils.files import malformed, read_settings, read_text

_RESERVED = frozenset(
    {"messages", "tools", "add_generation_prompt", "continue_final_message", "chat_template"}
)

# Models that publish their format, but no template, by the `model_type` in config.json.
_BUNDLED = {
    "deepseek_v32": "deepseek_v32",
    "deepseek_v4": "deepseek_v4",
    "deepseek_ref": "deepseek_v4",  # SGLang's FP8 releases.
}
_TYPESCRIPT = "tools_ts_str"  # Kimi's tokenizer code gives its template the tools in this form too.
_GREETING = (Message("user", "Hello"),)
_LEVELS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")
_SWITCHES = (
    ("enable_thinking", False, True),
    ("thinking", False, True),
    ("thinking_mode", "chat", "thinking"),
)
_CLOSERS = {
    "<think>\n": "\n</think>\n\n",
    "<think>": "</think>",
    "[THINK]": "[/THINK]",
    "<|channel>thought\n": "<channel|>",
}


class TemplateSources(NamedTuple):
    """Where a template is, its source, and any other that is meant for a chat with tools."""

    path: Path
    source: str | None
    tool_use: str | None = None


class ChatTemplate:
    """A model's chat template: renders a chat, and encodes it as a prompt.

    Special tokens in a client's text stay text, as do the template's other added tokens. So do the
    dialect's markers, except in what the model itself said.
    """

    def __init__(
        self,
        source: str | None,
        tokenizer: Tokenizer,
        *,
        tool_use: str | None = None,
        dialect: str | None = None,
        defaults: Mapping[str, Any] = {},
    ) -> None:
        self.source = source
        texts = [source or "", *([tool_use] if tool_use else [])]
        trees = [sandbox.ENVIRONMENT.parse(text) for text in texts]
        words_of = [sandbox.words(tree) for tree in trees]
        separators = {cut for tree in trees for cut in sandbox.separators(tree)}
        templates = [sandbox.ENVIRONMENT.from_string(tree) for tree in trees]
        if dialect and dialect not in DIALECTS:
            known = ", ".join(DIALECTS)
            raise SetupError(f"There is no dialect `{dialect}`; choose one of {known}")
        self.dialect = DIALECTS.get(dialect or "") or detect(texts[-1], templates[-1], tokenizer)
        self._defaults = dict(defaults)
        self._reserved = {*_RESERVED, *tokenizer.named_tokens, *sandbox.ENVIRONMENT.globals}
        if taken := sorted(self._reserved & self._defaults.keys()):
            raise SetupError(f"The server sets the template keyword `{taken[0]}`; leave it out")
        read_as = "hermes" if self.dialect.name == UNKNOWN else self.dialect.name
        # Stored logs hold this hash, so it covers plain values only, and no class's name.
        identity = [source, tool_use, read_as, VERSION, self._defaults]
        self.fingerprint = hashlib.sha256(json.dumps(identity, sort_keys=True).encode()).hexdigest()

        words = words_of[0] | words_of[-1]
        of_dialect = markup_in(self.dialect.markers, tokenizer)
        used = of_dialect | markup_in(texts, tokenizer)
        encoder = MarkerEncoder(tokenizer, used)
        self._encoder = SectionEncoder(
            encoder, tokenizer, {*used, *tokenizer.named_tokens.values()}
        )
        markers = set(encoder.markers.values())
        special = {tokenizer.added_tokens[id] for id in tokenizer.special_ids}
        template_only = special | (markers - of_dialect)
        # Templates cut an answer at `</think>` and the like, and drop what stands before it.
        cuts = {cut for cut in separators if cut.startswith("<") and cut.endswith(">")}
        self._client_text = Escaper(markers | cuts, words, separators)
        self._model_text = Escaper(template_only | cuts, words, separators)
        self._inline_reasoning = Escaper(template_only, words, separators)

        renderers = [
            _Renderer(
                template, own_words, self.dialect, tokenizer.named_tokens, _TYPESCRIPT in text
            )
            for template, own_words, text in zip(templates, words_of, texts, strict=True)
        ]
        self._without_tools, self._with_tools = renderers[0], renderers[-1]

    @classmethod
    def load(
        cls,
        model: Path | TemplateSources,
        tokenizer: Tokenizer,
        override: Path | None = None,
        *,
        dialect: str | None = None,
        defaults: Mapping[str, Any] = {},
    ) -> ChatTemplate:
        """`model` is a folder, or the templates of a model that has none.

        `defaults` are the operator's template keywords, which a request's own override.
        """
        if override:
            model = TemplateSources(override, read_text(override))
        path, source, tool_use = find_sources(model) if isinstance(model, Path) else model
        try:
            return cls(source, tokenizer, tool_use=tool_use, dialect=dialect, defaults=defaults)
        except jinja2.TemplateSyntaxError as error:
            cause = " ".join(str(error.message).split()).rstrip(".")
            raise SetupError(
                f"The chat template in {path} is broken at line {error.lineno} ({cause}); "
                "pass a working one with --chat-template"
            ) from error

    def render(self, chat: Chat) -> str:
        """The prompt's text. Do not tokenize it: only `encode` knows whose each marker is."""
        return self._render(chat)[0]

    def sketch(self, chat: Chat, count: int) -> str:
        """About the text of the last `count` messages and the first `count` tools.

        Nothing is escaped, so a text that is full of markers takes no longer than another. What
        the template refuses has no text.
        """
        self._check(chat)
        renderer = self._with_tools if chat.tools else self._without_tools
        _, keywords = renderer.switches.resolve(self._defaults, chat, chat.template_kwargs)
        messages, listed = pair(chat.messages[-count:], expects_reply=False), _listed(chat)[:count]
        arguments = messages, listed, keywords, lambda value: value, "", ImageMarks()
        return _or_none(renderer.render, *arguments) or ""

    def encode(self, chat: Chat, salt: str | None = None) -> list[int]:
        """With a `salt`, most of the work is remembered for later chats that have the same."""
        return self._encoder.encode(*self._render(chat), salt)

    def _render(self, chat: Chat) -> tuple[str, list[int]]:
        self._check(chat)
        tag, end_tag, marks = new_tag(), new_tag(), ImageMarks()
        try:
            rendered = self._tagged(chat, tag, end_tag, marks)
        except Exception as error:  # A template can raise whatever a Python expression can.
            cause = well_formed(marks.erase(str(error)).replace(tag, "").replace(f"{end_tag} ", ""))
            field = self._field_at_fault(chat)
            raise RequestError(
                f"The model's chat template refused `{field}`: {cause[:500]}", param=field
            ) from error
        if chat.continue_final_message:
            rendered = _cut_at_final_message(rendered, end_tag)
        return untag(well_formed(rendered), tag)

    def _tagged(self, chat: Chat, tag: str, end_tag: str, marks: ImageMarks) -> str:
        renderer = self._with_tools if chat.tools else self._without_tools
        escape = partial(self._client_text.escape, tag=tag)
        expects_reply = chat.add_generation_prompt and not chat.continue_final_message
        paired = pair(list(map(marks.write, chat.messages)), expects_reply=expects_reply)
        messages = [self._escaped(message, tag, marks) for message in paired]
        if chat.continue_final_message:
            messages[-1] = replace(messages[-1], content=f"{messages[-1].content}{end_tag} ")

        own = {key: escape(value) for key, value in chat.template_kwargs.items()}
        thinks, keywords = renderer.switches.resolve(self._defaults, chat, own)
        variables = {**keywords, "add_generation_prompt": expects_reply}
        rendered = renderer.render(messages, _listed(chat), variables, escape, tag, marks)
        if expects_reply and thinks is False:  # Some templates open reasoning regardless.
            return _without_reasoning(rendered, self.dialect.thinking)
        return rendered

    def _check(self, chat: Chat) -> None:
        if self.source is None:
            raise RequestError(
                "This model has no chat template; use /v1/completions, "
                "or start its worker with --chat-template",
                param="messages",
            )
        if chat.tools and self.dialect.name == UNKNOWN:
            raise RequestError(
                "This model's chat template has a syntax for tool calls that the server cannot "
                "read; leave out `tools`, or start its worker with --dialect or --chat-template",
                param="tools",
            )
        if not chat.messages:
            raise RequestError("`messages` must hold at least one message", param="messages")
        for key in chat.template_kwargs:
            if key in self._reserved:
                raise RequestError(
                    f"`chat_template_kwargs` may not set `{key}`", param="chat_template_kwargs"
                )

    def _escaped(self, message: Message, tag: str, marks: ImageMarks) -> Message:
        """Ids and arguments are escaped later, once it is known what form they take."""
        client = content = self._client_text
        if message.role == "assistant":
            inline = not message.reasoning and message.content.lstrip().startswith("<think>")
            content = self._inline_reasoning if inline else self._model_text
        return replace(
            message,
            content=marks.around(message.content, partial(content.escape, tag=tag)),
            name=client.escape(message.name, tag),
            reasoning=self._model_text.escape(message.reasoning, tag),
            calls=tuple(replace(x, name=client.escape(x.name, tag)) for x in message.calls),
        )

    def _field_at_fault(self, chat: Chat) -> str:
        for field, without in (
            ("chat_template_kwargs", replace(chat, template_kwargs={})),
            ("tools", replace(chat, tools=())),
        ):
            if _or_none(self._tagged, without, new_tag(), new_tag(), ImageMarks()) is not None:
                return field
        return "messages"


def _listed(chat: Chat) -> Sequence[Tool]:
    # Without a list of tools, a template would not say how to call one.
    return [tool for tool in chat.tools if not tool.deferred] or chat.tools


def _without_reasoning(prompt: str, thinking: ReasoningSyntax) -> str:
    if thinking.skipped and (opened := prompt.rstrip()).endswith(thinking.opener):
        return opened.removesuffix(thinking.opener) + thinking.skipped
    return prompt + next((x for opener, x in _CLOSERS.items() if prompt.endswith(opener)), "")


def _cut_at_final_message(rendered: str, end_tag: str) -> str:
    before, found, after = rendered.rpartition(end_tag)
    if not found:
        raise RequestError(
            "The model's chat template leaves out the final message, so it cannot be continued",
            param="continue_final_message",
        )
    # If the space after the tag is gone, the template trims, and would have trimmed the message.
    return before if after.startswith(" ") else before.rstrip()


def find_sources(folder: Path) -> TemplateSources:
    if (path := folder / "chat_template.jinja").exists():
        extra = folder / "additional_chat_templates" / "tool_use.jinja"
        return TemplateSources(path, read_text(path), read_text(extra) if extra.exists() else None)
    for path in (folder / "chat_template.json", folder / "tokenizer_config.json"):
        match read_settings(path).get("chat_template"):
            case None | "" | []:
                continue
            case str(source):
                return TemplateSources(path, source)
            case dict(named):
                pass
            case list(entries):
                named = {str(x.get("name")): x.get("template") for x in entries if type(x) is dict}
            case _:
                raise malformed(path, "`chat_template` is neither text nor a list of templates")
        texts = {name: text for name, text in named.items() if isinstance(text, str)}
        tool_use = texts.get("tool_use")
        return TemplateSources(path, texts.get("default", tool_use), tool_use)
    name = _BUNDLED.get(str(read_settings(folder / "config.json").get("model_type")))
    return TemplateSources(folder, name and sandbox.bundled_template(name))


class _Renderer:
    """One Jinja template, with what probing it has shown."""

    def __init__(
        self,
        template: jinja2.Template,
        words: set[str],
        dialect: Dialect,
        fixed: Mapping[str, Any],
        reads_typescript: bool,
    ) -> None:
        """`fixed` holds the variables that never change, such as `bos_token`."""
        self._template = template
        self._dialect = dialect
        self._reads_typescript = reads_typescript
        self._fixed = {"tools": None, "documents": None, "add_generation_prompt": True, **fixed}
        greeting = {"messages": [{"role": "user", "content": "Hello"}]}
        self.switches = _ThinkingSwitches.probe(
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
        """Raises the template's first error if it takes the chat in no form."""

        def attempt(
            messages: Sequence[Message], traits: TemplateTraits, offered: Sequence[Tool]
        ) -> str:
            plain = [tools.declare(tool) for tool in offered]
            if self._dialect.sorts_tools:
                plain = json.loads(json.dumps(plain, sort_keys=True))
            declared = escape(plain)
            needs_prompt = declared and not traits.tools
            prompt = tools.write_prompt(declared, self._dialect) if needs_prompt else ""
            if declared and (names := traits.skipped_parameters):
                declared = [tools.tag_parameters(tool, names, tag) for tool in declared]
            fitter = HistoryFitter(traits, self._dialect, escape, marks)
            chat = {
                "messages": fitter.messages(messages, prompt),
                "tools": declared if declared and traits.tools else None,
            }
            if self._reads_typescript and plain:
                chat[_TYPESCRIPT] = escape(typescript.declare(plain))
            return fitter.finish(self._template.render({**self._fixed, **variables, **chat}))

        try:
            return attempt(paired, self.traits, offered)
        except Exception:  # A template can raise whatever a Python expression can.
            for traits, form in self._forms_of(offered):
                # The tools' form is chosen without the history, so it is the same on every turn.
                if _or_none(attempt, _GREETING, traits, form) is None:
                    continue
                for fallback in (traits, _minimal_traits(traits)):
                    if (text := _or_none(attempt, paired, fallback, form)) is not None:
                        return text
            raise

    def _forms_of(self, offered: Sequence[Tool]) -> Iterator[tuple[TemplateTraits, Sequence[Tool]]]:
        yield self.traits, offered
        if offered and self.traits.tools:
            yield self.traits, [tools.simplify(tool) for tool in offered]
            yield dataclasses.replace(self.traits, tools=False), offered

    def _try(self, variables: Mapping[str, Any]) -> str | None:
        return _or_none(self._template.render, {**self._fixed, **variables})


def _minimal_traits(traits: TemplateTraits) -> TemplateTraits:
    """Turns that alternate, with calls and results as text, for what no probe foresaw."""
    return TemplateTraits(
        needs_parts=traits.needs_parts,
        tools=traits.tools,
        skipped_parameters=traits.skipped_parameters,
        system=traits.system,
        reasoning_key=traits.reasoning_key,
    )


def _or_none(render: Callable[..., str], *arguments: Any) -> str | None:
    try:
        return render(*arguments)
    except Exception:
        return None


@dataclass(frozen=True)
class _ThinkingSwitches:
    """The keywords by which a template switches reasoning on and off, and sets its effort."""

    off: dict[str, Any]
    on: dict[str, Any]
    effort_key: str = ""
    levels: tuple[str, ...] = ()  # Those that the template knows, from least to most.

    @classmethod
    def probe(
        cls, render: Callable[[dict[str, Any]], str | None], words: Collection[str]
    ) -> _ThinkingSwitches:
        """`render` gives one fixed chat's prompt under some keywords, or `None` if they raise."""
        off: dict[str, Any] = {}
        on: dict[str, Any] = {}
        for key, no, yes in _SWITCHES:
            prompts = {render({key: no}), render({key: yes})}
            if len(prompts - {None}) == 2:
                off, on = {key: no}, {key: yes}
                break

        for key in ("reasoning_effort", "reasoning_strength"):
            by_level = {level: render({**on, key: level}) for level in _LEVELS}
            if len(set(by_level.values()) - {None}) < 2:
                continue
            # A template that prints any word it is given was trained on the usual three.
            prints = "probe" in (render({**on, key: "probe"}) or "").lower()
            known = {*words, *(("low", "medium", "high") if prints else ())}
            levels = tuple(x for x in _LEVELS if x in known and by_level[x] is not None)
            return cls(off, on, key, levels)
        return cls(off, on)

    def resolve(
        self, defaults: Mapping[str, Any], chat: Chat, own: Mapping[str, Any]
    ) -> tuple[bool | None, dict[str, Any]]:
        """Whether the model is to reason, and the keywords: the request's `own` over `defaults`.

        A switch counts under any of its usual names, whichever one the template reads.
        """
        effort = chat.reasoning_effort or _effort(own)
        settings = [_switch(own), chat.thinking, _implied(effort), _switch(defaults)]
        settings.append(_implied(usual_effort := _effort(defaults)))
        thinking = next((setting for setting in settings if setting is not None), None)
        if effort in (None, "none"):
            effort = None if usual_effort == "none" else usual_effort

        # The operator's switches are left out, or they could override the request's.
        used = {key for key, no, yes in _SWITCHES if defaults.get(key) in (no, yes)}
        used |= {"reasoning_effort"} if usual_effort and self.levels else set()
        kept = {key: value for key, value in defaults.items() if key not in used}
        return thinking, {**kept, **self.keywords(thinking, effort), **own}

    def keywords(self, thinking: bool | None, effort: str | None) -> dict[str, Any]:
        if thinking is None:
            return {}
        keywords = dict(self.on if thinking else self.off)
        if self.levels and not thinking and not self.off:
            keywords[self.effort_key] = self.levels[0]
        elif thinking and (level := self._nearest(effort)):
            keywords[self.effort_key] = level
        return keywords

    def _nearest(self, effort: str | None) -> str | None:
        if effort not in _LEVELS:
            if self.on or "none" not in self.levels:
                return None
            effort = "high"  # The effort is this template's only switch.
        wanted = _LEVELS.index(effort)
        levels = [level for level in reversed(self.levels) if level != "none"]
        return min(levels, key=lambda level: abs(_LEVELS.index(level) - wanted), default=None)


def _switch(keywords: Mapping[str, Any]) -> bool | None:
    for key, no, yes in _SWITCHES:
        if keywords.get(key) in (no, yes):
            return bool(keywords[key] == yes)
    return None


def _effort(keywords: Mapping[str, Any]) -> str | None:
    effort = keywords.get("reasoning_effort")
    return str(effort) if effort in _LEVELS else None


def _implied(effort: str | None) -> bool | None:
    return effort != "none" if effort else None
