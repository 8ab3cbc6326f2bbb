"""From the body of a Messages request to a job."""

from __future__ import annotations

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from tailrace.gateway.apis.base import Call
from tailrace.gateway.apis.messages.content import Content, Turn, read_messages
from tailrace.gateway.apis.options import Generation, Name, Stops
from tailrace.gateway.apis.steering import (
    Effort,
    Format,
    Mode,
    Thinking,
    ToolName,
    make_tool,
    steer,
)
from tailrace.gateway.bodies import Json, convert, invalid, load, missing
from tailrace.protocol.jobs import Chat, Generate, Message, Tokenize

_MODES: dict[str, Mode] = {"auto": "auto", "none": "none", "any": "required", "tool": "required"}


class _Tool(Struct):
    type: str | None = None
    name: ToolName | None = None
    description: Any = None
    input_schema: Any = None
    strict: bool | None = None


class _ToolChoice(Struct, frozen=True):
    type: Literal["auto", "any", "tool", "none"]
    name: str | None = None
    disable_parallel_tool_use: bool | None = None


class _OutputConfig(Struct, frozen=True):
    effort: Effort | None = None
    format: Format | None = None


class Prompt(Struct):
    model: Name
    messages: Annotated[list[Turn], Meta(min_length=1)]
    system: Content = ""
    tools: list[_Tool] = []
    thinking: Thinking = Thinking()
    output_config: _OutputConfig = _OutputConfig()
    chat_template_kwargs: Json = {}


class Body(Generation, kw_only=True):
    max_tokens: Annotated[int, Meta(ge=1)]
    stop_sequences: Stops = ()
    tool_choice: _ToolChoice = _ToolChoice("auto")
    output_format: Format = Format()  # The earlier name of `output_config.format`.


def parse(data: bytes) -> Call[None]:
    fields = load(data)
    body, prompt = convert(fields, Body), convert(fields, Prompt)
    chat = _chat(prompt)
    choice = body.tool_choice
    if choice.type == "tool" and choice.name is None:
        raise missing("tool_choice.name")
    if wanted := prompt.output_config.format:
        constraint = wanted.constraint("output_config.format")
    else:
        constraint = body.output_format.constraint("output_format")
    steering = steer(
        chat.tools,
        _MODES[choice.type],
        [choice.name or ""] if choice.type == "tool" else [],
        parallel=not choice.disable_parallel_tool_use,
        constraint=constraint,
        budget=prompt.thinking.budget_tokens,
    )
    stopping = body.stopping(body.max_tokens, body.stop_sequences)
    task = Generate((chat,), sampling=body.sampling(), stopping=stopping, steering=steering)
    return body.wrap(task, None)


def parse_count(data: bytes) -> Call[None]:
    prompt = convert(load(data), Prompt)
    return Call(model=prompt.model, task=Tokenize(_chat(prompt)), view=None)


def _chat(prompt: Prompt) -> Chat:
    messages = read_messages(prompt.system, prompt.messages)
    if messages[-1] == Message("assistant"):  # An empty prefill.
        messages = messages[:-1]
    if not messages:
        raise invalid("messages", "they hold nothing to answer")
    last = messages[-1]
    continues = last.role == "assistant" and bool(last.content) and not last.calls
    tools = []
    for index, tool in enumerate(prompt.tools):
        if tool.type not in (None, "custom"):
            continue  # Anthropic hosts it, or trained its schema into the model.
        if tool.name is None:
            raise missing(f"tools[{index}].name")
        path = f"tools[{index}].input_schema"
        tools.append(make_tool(tool.name, tool.description, tool.input_schema, tool.strict, path))
    return Chat(
        messages=messages,
        add_generation_prompt=not continues,
        continue_final_message=continues,
        template_kwargs=prompt.chat_template_kwargs,
        tools=tuple(tools),
        thinking=prompt.thinking.switch,
        reasoning_effort=prompt.output_config.effort,
    )
