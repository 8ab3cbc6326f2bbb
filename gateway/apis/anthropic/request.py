"""From the body of a Messages request to a job."""

from __future__ import annotations

from itertools import accumulate
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct, structs

from tailrace.gateway.apis.anthropic.content import Content, ConversationReader, InputMessage
from tailrace.gateway.apis.anthropic.reply import MessageView
from tailrace.gateway.apis.anthropic.tools import MessagesDeclaration, MessagesToolSet
from tailrace.gateway.apis.common.api import ParsedRequest
from tailrace.gateway.apis.common.options import (
    GenerationOptions,
    Mode,
    Name,
    OutputFormat,
    Stops,
    steer,
)
from tailrace.gateway.apis.common.prompt import Effort, ThinkingOptions
from tailrace.gateway.apis.common.unsupported import Neutrals, refuse_unsupported
from tailrace.gateway.http.bodies import Json, convert, invalid, load, missing, quote, unsupported
from tailrace.protocol.jobs import Chat, Generate, Message, Tokenize

_MODES: dict[str, Mode] = {"auto": "auto", "none": "none", "any": "required", "tool": "required"}
_NEUTRAL_VALUES: Neutrals = {
    "container": ({},),
    "mcp_servers": ([],),
    "output_config.task_budget": (),
    "resumption.type": ("disabled",),
    "thread": (),
}


class _ThinkingConfig(ThinkingOptions, frozen=True):
    display: str | None = None


class _KeptThinking(Struct, frozen=True):
    type: Literal["thinking_turns", "all"]
    value: Annotated[int, Meta(ge=0)] = 1


class _ContextEdit(Struct):
    type: str
    keep: Any = None


class _ContextManagement(Struct, frozen=True):
    edits: Annotated[tuple[_ContextEdit, ...], Meta(max_length=8)] = ()  # Each walks every message.


class _MessagesToolChoice(Struct, frozen=True):
    type: Literal["auto", "any", "tool", "none"]
    name: str | None = None
    disable_parallel_tool_use: bool | None = None


class _OutputConfig(Struct, frozen=True):
    effort: Effort | None = None
    format: OutputFormat | None = None


class MessagesPrompt(Struct):
    """The fields that make the prompt, which are all that a count of tokens needs."""

    model: Name
    messages: Annotated[list[InputMessage], Meta(min_length=1)]
    system: Content = ""
    tools: list[MessagesDeclaration] = []
    tool_choice: _MessagesToolChoice = _MessagesToolChoice("auto")
    thinking: _ThinkingConfig = _ThinkingConfig()
    context_management: _ContextManagement = _ContextManagement()
    output_config: _OutputConfig = _OutputConfig()
    chat_template_kwargs: Json = {}


class MessagesBody(GenerationOptions, kw_only=True):
    """The fields that say how to generate."""

    max_tokens: Annotated[int, Meta(ge=0)]
    stop_sequences: Stops = ()
    output_format: OutputFormat = OutputFormat()  # The earlier name of `output_config.format`.


def parse(data: bytes) -> ParsedRequest[MessageView | None]:
    fields = load(data)
    refuse_unsupported(fields, {**_NEUTRAL_VALUES, "compaction": ()})
    body, prompt = convert(fields, MessagesBody), convert(fields, MessagesPrompt)
    toolset, choice = MessagesToolSet(prompt.tools), prompt.tool_choice
    chat = _chat(prompt, toolset)
    mode, allowed = _choose(choice, toolset)
    if wanted := prompt.output_config.format:
        constraint = wanted.constraint("output_config.format", always_strict=True)
    else:
        constraint = body.output_format.constraint("output_format", always_strict=True)
    steering = steer(
        chat.tools,
        mode,
        allowed,
        parallel=not choice.disable_parallel_tool_use,
        constraint=constraint,
        budget=prompt.thinking.budget_tokens,
    )
    stopping = body.stopping(body.max_tokens, body.stop_sequences)
    view = MessageView(body.max_tokens == 0, prompt.thinking.display == "omitted")
    if view.only_caches:  # A job that draws no token would not compute its prompt either.
        stopping = structs.replace(stopping, max_tokens=1)
    task = Generate((chat,), sampling=body.sampling(), stopping=stopping, steering=steering)
    return body.request(task, None if view == MessageView() else view)


def parse_count(data: bytes) -> ParsedRequest[None]:
    fields = load(data)
    refuse_unsupported(fields, _NEUTRAL_VALUES)
    prompt = convert(fields, MessagesPrompt)
    chat = _chat(prompt, MessagesToolSet(prompt.tools))
    return ParsedRequest(model=prompt.model, task=Tokenize(chat), view=None)


def _choose(choice: _MessagesToolChoice, toolset: MessagesToolSet) -> tuple[Mode, list[str]]:
    if choice.type != "none":
        toolset.refuse_if_only_hosted()
    if choice.type == "tool":
        if choice.name is None:
            raise missing("tool_choice.name")
        return "required", [choice.name]
    remaining = toolset.remaining()
    if remaining == [] and choice.type == "any":
        raise invalid("tool_choice", "it requires a call, but the messages remove every tool")
    return "none" if remaining == [] else _MODES[choice.type], remaining or []


def _chat(prompt: MessagesPrompt, toolset: MessagesToolSet) -> Chat:
    messages = ConversationReader(toolset).read(prompt.system, prompt.messages)
    if messages[-1:] == (Message("assistant"),):  # An empty prefill.
        messages = messages[:-1]
    if not messages:
        raise invalid("messages", "they hold nothing to answer")
    for index, edit in enumerate(prompt.context_management.edits):
        messages = _edited(messages, edit, f"context_management.edits[{index}]")
    last, choice = messages[-1], prompt.tool_choice
    continues = last.role == "assistant" and bool(last.content) and not last.calls
    efforts = (turn.effort for turn in reversed(prompt.messages) if turn.effort)
    return Chat(
        messages=messages,
        add_generation_prompt=not continues,
        continue_final_message=continues,
        template_kwargs=prompt.chat_template_kwargs,
        tools=toolset.tools(choice.name if choice.type == "tool" else None),
        thinking=prompt.thinking.switch,
        reasoning_effort=next(efforts, prompt.output_config.effort),
    )


def _edited(messages: tuple[Message, ...], edit: _ContextEdit, path: str) -> tuple[Message, ...]:
    """Clears the reasoning of all but the latest turns. A turn lasts until the user speaks."""
    if not edit.type.startswith("clear_thinking_"):
        reason = f"is {quote(edit.type)}, which is not supported; shorten the history in the client"
        raise unsupported(f"{path}.type", reason)
    given = {"type": "all"} if edit.keep == "all" else edit.keep or {"type": "thinking_turns"}
    keep = convert(given, _KeptThinking, f"{path}.keep")
    if keep.type == "all":
        return messages
    turns = list(accumulate(int(message.role == "user") for message in messages))
    reasoned = {turn for turn, message in zip(turns, messages, strict=True) if message.reasoning}
    kept = set(sorted(reasoned, reverse=True)[: keep.value])
    return tuple(
        message if turn in kept else structs.replace(message, reasoning=None)
        for turn, message in zip(turns, messages, strict=True)
    )
