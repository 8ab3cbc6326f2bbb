"""From the body of a request for a response, a count of its tokens or a compaction, to a job."""

from __future__ import annotations

from collections.abc import Callable
from typing import Annotated, Any

from msgspec import Meta, Struct, field, structs

from tailrace.gateway.apis.common.api import ParsedRequest, ResolvedInput, StoredReferences
from tailrace.gateway.apis.common.options import (
    Mode,
    Name,
    OutputFormat,
    TextOptions,
    parse_constraint,
    steer,
)
from tailrace.gateway.apis.common.prompt import PromptOptions, Verbosity
from tailrace.gateway.apis.common.unsupported import NEUTRAL_VALUES_IN_RESPONSES, refuse_unsupported
from tailrace.gateway.apis.responses.history import ItemReader
from tailrace.gateway.apis.responses.items import (
    COMPACTION_TRIGGER,
    SUMMARY_REQUEST,
    drop_compacted,
    retained_items,
    typed,
)
from tailrace.gateway.apis.responses.tools import Declared, ResponsesToolSet, ToolOrigin
from tailrace.gateway.http.bodies import Json, convert, described_as, invalid, load, unsupported
from tailrace.protocol.jobs import Chat, Constraint, Generate, Steering, Tokenize

_Limit = Annotated[int, Meta(ge=1)]
_NAMED_FORMAT: Json = {"name": "response", "description": None, "strict": False}


class ResponseView(Struct, frozen=True, omit_defaults=True):
    """The options that shape a response, and what storing it takes."""

    echo: Json  # The fields of the request that its response repeats.
    origins: dict[str, ToolOrigin] = {}
    seals_reasoning: bool = False
    input: list[Json] = []  # The request's own items, for the store.
    ancestors: tuple[str, ...] = ()  # The jobs whose responses come before them.
    compacts: bool = False  # The model's text is a summary of the conversation.

    @property
    def is_stored(self) -> bool:
        return bool(self.echo["store"])

    @property
    def format(self) -> int:
        """The reply spec's version. Version 1 has no compactions and no built-in tools."""
        return 2 if self.compacts or any(o.is_builtin for o in self.origins.values()) else 1


class _TextConfig(Struct, frozen=True):
    format: OutputFormat | None = None
    verbosity: Verbosity | None = None


class ResponsesPrompt(PromptOptions, kw_only=True):
    """The fields that make the prompt."""

    model: Name | None = None
    input: str | tuple[Annotated[Json, described_as("InputItem")], ...] = ()
    instructions: str | None = None
    previous_response_id: Name | None = None
    tools: tuple[Declared, ...] = ()
    tool_choice: Mode | Annotated[Json, described_as("ResponsesChoice")] = "auto"
    parallel_tool_calls: bool = True
    text: _TextConfig = _TextConfig()


class ResponsesBody(TextOptions, kw_only=True):
    """The fields that say how to generate, and whether to store the response."""

    max_output_tokens: _Limit | None = None
    max_completion_tokens: _Limit | None = None  # Chat's two names.
    max_tokens: _Limit | None = None
    include: tuple[str, ...] = ()
    store: bool = True
    background: bool = False
    # These are only repeated.
    metadata: dict[str, str] = field(default_factory=dict)
    max_tool_calls: int | None = None
    prompt_cache_key: str | None = None
    safety_identifier: str | None = None

    @property
    def limit(self) -> int | None:
        return self.max_output_tokens or self.max_completion_tokens or self.max_tokens


class _ResolvedPrompt:
    """A request's conversation, with the responses that it continues."""

    def __init__(
        self, options: ResponsesPrompt, resolved: ResolvedInput, *, compacts: bool = False
    ) -> None:
        before = [("previous_response_id", item) for item in resolved.earlier]
        own = [(f"input[{index}]", item) for index, item in enumerate(resolved.items)]
        self.items = drop_compacted(before + own)
        self.compacts = compacts or any(item["type"] == COMPACTION_TRIGGER for _, item in own[-1:])
        self.toolset = ResponsesToolSet(options.tools)
        reader = ItemReader(options.instructions, self.toolset)
        reader.read(self.items)
        if self.compacts:
            reader.turns.say("user", [SUMMARY_REQUEST])
        messages = reader.turns.messages()
        if len(messages) <= self.compacts:
            raise invalid("input", "it holds nothing to answer")

        self.options = options = structs.replace(
            options,
            reasoning_effort=reader.effort or options.reasoning_effort,
            verbosity=options.text.verbosity or options.verbosity,
            text=structs.replace(options.text, format=reader.format or options.text.format),
        )
        self._mode, self._chosen = self.toolset.choose(options.tool_choice)
        self.chat = options.apply(Chat(messages, tools=self.toolset.tools(self._chosen)))

    def task(self, body: ResponsesBody, constraint: Constraint | None = None) -> Generate:
        chat = self.chat
        if self.compacts:  # Room is short, and the tools stay only so that the prefix does.
            chat, steering = structs.replace(chat, thinking=False), steer(chat.tools, "none")
        else:
            steering = self._steering(constraint)
        return Generate(
            (chat,),
            sampling=body.sampling(),
            stopping=body.stopping(body.limit, body.stops),
            reporting=body.reporting(),
            steering=steering,
        )

    def _steering(self, other: Constraint | None) -> Steering:
        options, choice = self.options, self.options.tool_choice
        own = options.text.format.constraint("text.format") if options.text.format else None
        if own and other:
            raise invalid(other.param, "it cannot go with 'text.format'")
        is_named = isinstance(choice, dict) and choice.get("type") != "allowed_tools"
        return steer(
            self.chat.tools,
            self._mode,
            self._chosen,
            parallel=options.parallel_tool_calls and not is_named,
            constraint=own or other,
            budget=options.budget,
        )


def parse(data: bytes) -> ParsedRequest[ResponseView]:
    fields, options = _read(data)
    body, constraint = convert(fields, ResponsesBody), parse_constraint(fields)
    if "message.output_text.logprobs" in body.include:
        raise unsupported("include", "cannot ask for log-probabilities; chat completions have them")
    if body.background and not body.store:
        raise invalid("background", "it needs 'store' to be true")

    def resolve(resolved: ResolvedInput) -> ParsedRequest[ResponseView]:
        prompt = _ResolvedPrompt(options, resolved)
        view = ResponseView(
            echo=_echo(fields, body, prompt),
            origins=prompt.toolset.origins,
            seals_reasoning="reasoning.encrypted_content" in body.include,
            input=resolved.items if body.store else [],
            ancestors=resolved.ancestors,
            compacts=prompt.compacts,
        )
        parsed = body.request(prompt.task(body, constraint), view)
        return structs.replace(parsed, background=body.background)

    return _resolve_or_defer(options, resolve)


def parse_count(data: bytes) -> ParsedRequest[None]:
    _, options = _read(data)

    def resolve(resolved: ResolvedInput) -> ParsedRequest[None]:
        chat = _ResolvedPrompt(options, resolved).chat
        return ParsedRequest(model=options.model, task=Tokenize(chat), view=None)

    return _resolve_or_defer(options, resolve)


def parse_compact(data: bytes) -> ParsedRequest[list[Json]]:
    """Its view is the items that are to come before the summary."""
    fields, options = _read(data)
    body = convert(fields, ResponsesBody)
    if body.stream or body.background:
        reason = f"is not supported here; end a response's input with a '{COMPACTION_TRIGGER}' item"
        raise unsupported("stream" if body.stream else "background", reason)

    def resolve(resolved: ResolvedInput) -> ParsedRequest[list[Json]]:
        prompt = _ResolvedPrompt(options, resolved, compacts=True)
        return body.request(prompt.task(body), [item for _, item in retained_items(prompt.items)])

    return _resolve_or_defer(options, resolve)


def _read(data: bytes) -> tuple[Json, ResponsesPrompt]:
    fields = load(data)
    refuse_unsupported(fields, NEUTRAL_VALUES_IN_RESPONSES)
    return fields, convert(fields, ResponsesPrompt)


def _resolve_or_defer(
    options: ResponsesPrompt, resolve: Callable[[ResolvedInput], ParsedRequest[Any]]
) -> ParsedRequest[Any]:
    """A request that refers to stored items has no task until those are fetched."""
    given = options.input
    if isinstance(given, str):
        given = ({"role": "user", "content": given},)
    items = [typed(item, f"input[{index}]") for index, item in enumerate(given)]
    previous = options.previous_response_id
    if not previous and not any(item["type"] == "item_reference" for item in items):
        return resolve(ResolvedInput(items))
    reference = StoredReferences(previous, items, resolve)
    return ParsedRequest(model=options.model, task=Generate(()), view=None, refers_to=reference)


def _echo(fields: Json, body: ResponsesBody, prompt: _ResolvedPrompt) -> Json:
    options = prompt.options
    form = fields.get("text", {}).get("format") or {}
    if form.get("type") == "json_schema":
        form = _NAMED_FORMAT | {name: value for name, value in form.items() if value is not None}
    choice = options.tool_choice
    if isinstance(choice, dict) and choice["type"] == "allowed_tools":
        choice = {"mode": "auto", "tools": []} | choice
    return {
        "background": body.background,
        "frequency_penalty": body.frequency_penalty,
        "instructions": options.instructions,
        "max_output_tokens": body.limit,
        "max_tool_calls": body.max_tool_calls,
        "metadata": body.metadata,
        "parallel_tool_calls": options.parallel_tool_calls,
        "presence_penalty": body.presence_penalty,
        "previous_response_id": options.previous_response_id or None,
        "prompt_cache_key": body.prompt_cache_key,
        "reasoning": {"effort": options.effort, "summary": None},
        "safety_identifier": body.safety_identifier,
        "store": body.store,
        "temperature": body.temperature,
        "text": {"format": {"type": "text"} | form, "verbosity": options.verbosity or "medium"},
        "tool_choice": choice,
        "tools": prompt.toolset.kept,
        "top_p": body.top_p,
        "truncation": "disabled",
    }
