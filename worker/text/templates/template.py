"""Turns a chat into a prompt, by the model's own template."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import jinja2
from msgspec.structs import replace

from tailrace.protocol.errors import RequestError, SetupError
from tailrace.protocol.jobs import Chat, Message
from tailrace.worker.text import dialects
from tailrace.worker.text.templates import sandbox, thinking
from tailrace.worker.text.templates.detection import UNKNOWN, detect
from tailrace.worker.text.templates.history import ImageMarks, pair
from tailrace.worker.text.templates.renderer import TemplateRenderer
from tailrace.worker.text.templates.sources import TemplateSources, find_sources
from tailrace.worker.text.tokenizer.markers import (
    Escaper,
    MarkerEncoder,
    SectionEncoder,
    markup_in,
    new_tag,
    untag,
)
from tailrace.worker.text.tokenizer.tokenizer import Tokenizer, well_formed
from tailrace.worker.utils.files import read_text

_RESERVED = frozenset(
    {"messages", "tools", "add_generation_prompt", "continue_final_message", "chat_template"}
)


class ChatTemplate:
    """Special tokens in a client's text stay text, as do the template's other added tokens.

    So do the dialect's markers, except in what the model itself said.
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
        self.dialect = _named(dialect) if dialect else detect(texts[-1], templates[-1], tokenizer)
        self._defaults = dict(defaults)
        self._reserved = {*_RESERVED, *tokenizer.named_tokens, *sandbox.ENVIRONMENT.globals}
        if taken := sorted(self._reserved & self._defaults.keys()):
            raise SetupError(f"The server sets the template keyword `{taken[0]}`; leave it out")
        read_as = "hermes" if self.dialect.name == UNKNOWN else self.dialect.name
        identity = [source, tool_use, read_as, dialects.VERSION, self._defaults]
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
        never_said = special | (markers - of_dialect)
        # Templates cut an answer at `</think>` and the like, and drop what stands before it.
        cuts = {cut for cut in separators if cut.startswith("<") and cut.endswith(">")}
        self._client_text = Escaper(markers | cuts, words, separators)
        self._model_text = Escaper(never_said | cuts, words, separators)
        self._inline_reasoning = Escaper(never_said, words, separators)

        renderers = [
            TemplateRenderer(template, own_words, self.dialect, tokenizer.named_tokens)
            for template, own_words in zip(templates, words_of, strict=True)
        ]
        self._without_tools, self._with_tools = renderers[0], renderers[-1]

    @classmethod
    def load(
        cls,
        folder: Path,
        tokenizer: Tokenizer,
        override: Path | None = None,
        *,
        dialect: str | None = None,
        defaults: Mapping[str, Any] = {},
    ) -> ChatTemplate:
        """`defaults` are the operator's template keywords, which a request's own override."""
        found = TemplateSources(override, read_text(override)) if override else find_sources(folder)
        try:
            return cls(
                found.default,
                tokenizer,
                tool_use=found.tool_use,
                dialect=dialect,
                defaults=defaults,
            )
        except jinja2.TemplateSyntaxError as error:
            cause = " ".join(str(error.message).split()).rstrip(".")
            raise SetupError(
                f"The chat template in {found.path} is broken at line {error.lineno} ({cause}); "
                "pass a working one with --chat-template"
            ) from error

    def render(self, chat: Chat) -> str:
        """The prompt's text. Do not tokenize it: only `encode` knows whose each marker is."""
        return self._render(chat)[0]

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
            rendered = _leave_open(rendered, end_tag)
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
        thinks, keywords = thinking.resolve(renderer.switches, self._defaults, chat, own)
        variables = {**keywords, "add_generation_prompt": expects_reply}
        # Without a list of tools, a template would not say how to call one.
        listed = [tool for tool in chat.tools if not tool.deferred] or chat.tools
        rendered = renderer.render(messages, listed, variables, escape, tag, marks)
        return thinking.close_reasoning(rendered) if expects_reply and thinks is False else rendered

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
        suspects: dict[str, dict[str, Any]] = {
            "chat_template_kwargs": {"template_kwargs": {}},
            "tools": {"tools": ()},
        }
        for field, without in suspects.items():
            try:
                self._tagged(replace(chat, **without), new_tag(), new_tag(), ImageMarks())
            except Exception:
                continue
            return field
        return "messages"


def _named(name: str) -> dialects.Dialect:
    if name not in dialects.DIALECTS:
        known = ", ".join(dialects.DIALECTS)
        raise SetupError(f"There is no dialect `{name}`; choose one of {known}")
    return dialects.DIALECTS[name]


def _leave_open(rendered: str, end_tag: str) -> str:
    """Cuts the prompt where the final message ends."""
    before, found, after = rendered.rpartition(end_tag)
    if not found:
        raise RequestError(
            "The model's chat template leaves out the final message, so it cannot be continued",
            param="continue_final_message",
        )
    # If the space after the tag is gone, the template trims, and would have trimmed the message.
    return before if after.startswith(" ") else before.rstrip()
