"""From the body of a Responses request to a job."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Annotated

from msgspec import Meta, Struct, field, structs

from tailrace.gateway.apis.base import Call
from tailrace.gateway.apis.options import Generation, Name
from tailrace.gateway.apis.responses.items import read_items, typed
from tailrace.gateway.apis.responses.tools import Origin, Toolbox
from tailrace.gateway.apis.steering import Budget, Effort, Format, Mode, read_effort, steer
from tailrace.gateway.apis.unsupported import Neutrals, refuse_unsupported, unsupported
from tailrace.gateway.bodies import Json, convert, described_as, invalid, load
from tailrace.protocol.jobs import Chat, Generate, Message

_UNSUPPORTED: Neutrals = {
    "conversation": (),
    "prompt": (),
    "structured_outputs": ({},),
    "top_logprobs": (0,),
}


class View(Struct, frozen=True, omit_defaults=True):
    echo: Json  # The fields of the request that its response repeats.
    origins: dict[str, Origin] = {}
    seals_reasoning: bool = False
    input: list[Json] = []  # The request's own items, for the store.
    ancestors: tuple[str, ...] = ()  # The jobs whose responses come before them.


class _ReasoningOptions(Struct, frozen=True):
    effort: Effort | None = None


class _Text(Struct, frozen=True):
    format: Format | None = None


class Body(Generation, kw_only=True):
    input: str | tuple[Annotated[Json, described_as("InputItem")], ...] = ()
    instructions: str | None = None
    max_output_tokens: Annotated[int, Meta(ge=1)] | None = None
    tools: tuple[Annotated[Json, described_as("ResponsesTool")], ...] = ()
    tool_choice: Mode | Annotated[Json, described_as("ResponsesChoice")] = "auto"
    parallel_tool_calls: bool = True
    reasoning: _ReasoningOptions = _ReasoningOptions()
    thinking_token_budget: Budget | None = None
    chat_template_kwargs: Json = field(default_factory=dict)
    text: _Text = _Text()
    include: tuple[str, ...] = ()
    metadata: dict[str, str] = field(default_factory=dict)
    store: bool = True
    background: bool = False
    previous_response_id: Name | None = None


def parse(data: bytes) -> Call[View]:
    fields = load(data)
    body = convert(fields, Body)
    refuse_unsupported(fields, _UNSUPPORTED)
    if "message.output_text.logprobs" in body.include:
        raise unsupported("include", "cannot ask for log-probabilities; chat completions have them")
    if body.background and not body.store:
        raise invalid("background", "it needs 'store' to be true")
    given = [{"role": "user", "content": body.input}] if isinstance(body.input, str) else body.input
    items = [typed(item, f"input[{index}]") for index, item in enumerate(given)]
    refers_to = None
    if body.previous_response_id:
        refers_to = "previous_response_id"
    elif any(item["type"] == "item_reference" for item in items):
        refers_to = "input"

    toolbox = Toolbox(body.tools)
    messages = _messages(body.instructions, (), items, toolbox.origins)
    if not messages and not refers_to:
        raise invalid("input", "it holds nothing to answer")
    view = View(
        echo=_echo(fields, body, toolbox),
        origins=toolbox.origins,
        seals_reasoning="reasoning.encrypted_content" in body.include,
        input=items if body.store or refers_to else [],
    )
    call = body.wrap(_task(body, messages, toolbox), view)
    return structs.replace(call, refers_to=refers_to, background=body.background)


def with_history(
    call: Call[View], ancestors: Sequence[str], earlier: Sequence[Json], items: list[Json]
) -> Call[View]:
    """Complete a call with its ancestors' items, and with its own once references are resolved."""
    task, view = call.task, call.view
    assert isinstance(task, Generate)
    (chat,) = task.prompts
    assert isinstance(chat, Chat)
    messages = _messages(view.echo["instructions"], earlier, items, view.origins)
    task = structs.replace(task, prompts=(structs.replace(chat, messages=messages),))
    kept = items if view.echo["store"] else []
    view = structs.replace(view, input=kept, ancestors=tuple(ancestors))
    return structs.replace(call, task=task, view=view, refers_to=None)


def _messages(
    instructions: str | None,
    earlier: Sequence[Json],
    items: Sequence[Json],
    origins: dict[str, Origin],
) -> tuple[Message, ...]:
    before = [("previous_response_id", item) for item in earlier]
    own = [(f"input[{index}]", item) for index, item in enumerate(items)]
    return read_items(instructions, before + own, origins)


def _task(body: Body, messages: tuple[Message, ...], toolbox: Toolbox) -> Generate:
    thinking, effort = read_effort(body.reasoning.effort)
    if isinstance(switch := body.chat_template_kwargs.get("enable_thinking"), bool):
        thinking = switch
    chat = Chat(
        messages=messages,
        template_kwargs=body.chat_template_kwargs,
        tools=tuple(toolbox.tools),
        thinking=thinking,
        reasoning_effort=effort,
    )
    choice = body.tool_choice
    is_named = isinstance(choice, dict) and choice.get("type") != "allowed_tools"
    steering = steer(
        chat.tools,
        *toolbox.choose(choice),
        parallel=body.parallel_tool_calls and not is_named,
        constraint=body.text.format.constraint("text.format") if body.text.format else None,
        budget=body.thinking_token_budget,
    )
    stopping = body.stopping(body.max_output_tokens)
    return Generate((chat,), sampling=body.sampling(), stopping=stopping, steering=steering)


def _echo(fields: Json, body: Body, toolbox: Toolbox) -> Json:
    return {
        "background": body.background,
        "instructions": body.instructions,
        "max_output_tokens": body.max_output_tokens,
        "metadata": body.metadata,
        "parallel_tool_calls": body.parallel_tool_calls,
        "previous_response_id": body.previous_response_id or None,
        "reasoning": {"effort": body.reasoning.effort, "summary": None},
        "store": body.store,
        "temperature": body.temperature,
        "text": {"format": fields["text"]["format"] if body.text.format else {"type": "text"}},
        "tool_choice": body.tool_choice,
        "tools": toolbox.kept,
        "top_p": body.top_p,
        "truncation": "disabled",
    }
