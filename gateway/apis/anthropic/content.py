"""Anthropic's `system` and `messages`, as a job's messages."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Annotated, Any, Literal

from msgspec import Struct

from tailrace.gateway.apis.anthropic.arguments import written
from tailrace.gateway.apis.anthropic.tools import MessagesDeclaration, MessagesToolSet
from tailrace.gateway.apis.common.prompt import (
    Effort,
    MessageBuilder,
    Piece,
    UnreadablePart,
    as_text,
    decode_opaque,
    drop_billing_header,
    only_text,
    unreadable,
)
from tailrace.gateway.http.bodies import (
    Json,
    Kinds,
    convert,
    described_as,
    invalid,
    missing,
    unsupported,
)
from tailrace.protocol.errors import RequestError
from tailrace.protocol.jobs import ImageRef, Message, ToolCall

Content = str | list[Annotated[Json, described_as("ContentBlock")]]

_SKIPPED = ("redacted_thinking", "fallback", "mcp_tool_listing")


class _TurnConfig(Struct, frozen=True):
    effort: Effort | None = None


class InputMessage(Struct):
    """An entry of `messages`."""

    role: Literal["user", "assistant", "system"]
    content: Content | None = None  # Only a system message that sets the effort may lack it.
    clear_at: Literal["next_user_message", "never"] | None = None
    output_config: _TurnConfig | None = None

    @property
    def effort(self) -> str | None:
        return self.output_config.effort if self.output_config and self.role == "system" else None


class _AnyBlock(Struct):
    type: str


class _TextParam(Struct):
    text: str


class _ThinkingParam(Struct):
    thinking: str
    signature: str | None = None


class _ToolUseParam(Struct):
    id: str
    name: str
    input: Any = None


class _ToolResultParam(Struct):
    tool_use_id: str
    content: Content | None = None
    is_error: bool | None = None
    status: Literal["running", "completed", "failed"] | None = None


class _ToolReference(Struct):
    tool_name: str


class _ChangedTool(Struct):
    type: Literal["tool_reference", "tool_definition"]
    name: str | None = None
    definition: MessagesDeclaration | None = None


class _ToolChange(Struct):
    tool: _ChangedTool


class _CompactionParam(Struct):
    content: str | None = None
    tool_changes: Content | None = None


class _Citations(Struct):
    enabled: bool | None = None


class _Transformations(Struct):
    oversized_image: str | None = None


class _BlockOptions(Struct):
    citations: _Citations | None = None
    transformations: _Transformations | None = None


class _BlockSource(Struct):
    type: str
    data: str = ""
    content: Content = ""
    url: str | None = None


class _ImageParam(Struct):
    source: _BlockSource


class _DocumentParam(Struct):
    source: _BlockSource
    title: str | None = None
    context: str | None = None


class _SearchResult(Struct):
    source: str
    title: str
    content: Content


BLOCKS: Kinds = {
    "text": _TextParam,
    "image": _ImageParam,
    "thinking": _ThinkingParam,
    "tool_use": _ToolUseParam,
    "tool_result": _ToolResultParam,
    "tool_reference": _ToolReference,
    "document": _DocumentParam,
    "search_result": _SearchResult,
    "tool_addition|tool_removal": _ToolChange,
    "compaction": _CompactionParam,
    "|".join([*_SKIPPED, "[a-z_]+_tool_(use|result)"]): _AnyBlock,
}


class ConversationReader:
    """Reads one conversation in order, and tells `tools` which of them it loads and removes."""

    def __init__(self, tools: MessagesToolSet) -> None:
        self._tools = tools
        self._turns = MessageBuilder()

    def read(self, system: Content, messages: Sequence[InputMessage]) -> tuple[Message, ...]:
        instructions = drop_billing_header(only_text(self._read(system, "system")))
        last_user = max((i for i, turn in enumerate(messages) if turn.role == "user"), default=-1)
        for index, message in enumerate(messages):
            path, content = f"messages[{index}].content", message.content
            if content is None:
                if not message.effort:
                    raise missing(path)
            elif message.role == "assistant":
                self._read_assistant(content, path)
            elif message.role == "user":
                self._read_user(content, path)
                if index == last_user:
                    _refuse_block_options(content, path)
            else:
                is_cleared = message.clear_at == "next_user_message" and index < last_user
                self._read_system(content, path, is_cleared)
        opening = [Message("system", instructions)] if instructions else []
        return (*opening, *self._turns.messages())

    def _read_system(self, content: Content, path: str, is_cleared: bool) -> None:
        said = [
            piece
            for kind, block, at in _blocks(content, path)
            if not (is_cleared and kind == "text")
            for piece in self._pieces(kind, block, at)
        ]
        if any(said):
            self._turns.say("system", said)

    def _read_assistant(self, content: Content, path: str) -> None:
        turn = self._turns.assistant
        for kind, block, at in _blocks(content, path):
            if kind == "thinking":
                thought = convert(block, _ThinkingParam, at)
                opaque = decode_opaque(thought.signature, f"{at}.signature")
                turn.reasoning.append(opaque or thought.thinking)
            elif kind == "tool_use":
                use = convert(block, _ToolUseParam, at)
                turn.calls.append(ToolCall(use.id, use.name, written(use.input)))
            elif kind == "compaction":
                self._compact(convert(block, _CompactionParam, at), at)
                turn = self._turns.assistant
            elif not _is_anthropics_own(kind):
                turn.texts.append(as_text(self._pieces(kind, block, at)))

    def _compact(self, compaction: _CompactionParam, at: str) -> None:
        """A summary that Anthropic wrote replaces all that came before it."""
        if compaction.content:
            self._turns = MessageBuilder()
            self._tools.unload()
            changes = self._read(compaction.tool_changes or [], f"{at}.tool_changes")
            self._turns.say("user", [compaction.content, *changes])

    def _read_user(self, content: Content, path: str) -> None:
        """Results go first, because templates look for them straight after their calls."""
        said: list[Piece] = []
        for kind, block, at in _blocks(content, path):
            if kind == "tool_result":
                result = convert(block, _ToolResultParam, at)
                pieces = self._read(result.content or "", f"{at}.content")
                if result.is_error or result.status == "failed":
                    pieces = _labelled("Error", pieces)
                elif result.status == "running":
                    pieces = _labelled("Still running", pieces)
                self._turns.answer(result.tool_use_id, pieces)
            elif kind == "compaction":
                self._compact(convert(block, _CompactionParam, at), at)
            else:
                said += self._pieces(kind, block, at)
        if said or not content:
            self._turns.say("user", said)

    def _read(self, content: Content, path: str) -> list[Piece]:
        return [piece for block in _blocks(content, path) for piece in self._pieces(*block)]

    def _pieces(self, kind: str, block: Json, at: str) -> list[Piece]:
        if kind == "text":
            return [convert(block, _TextParam, at).text]
        if kind == "image":
            return [_image(convert(block, _ImageParam, at).source, at)]
        if kind == "document":
            return self._document(convert(block, _DocumentParam, at), at)
        if kind == "search_result":
            result = convert(block, _SearchResult, at)
            body = self._read(result.content, f"{at}.content")
            return [result.title, result.source, *(body or [""])]
        if kind == "tool_reference":
            return [self._tools.load(convert(block, _ToolReference, at).tool_name)]
        if kind in ("tool_addition", "tool_removal"):
            return [self._change(kind, convert(block, _ToolChange, at).tool, f"{at}.tool")]
        if kind in ("thinking", "tool_use", "tool_result"):
            role = "a user" if kind == "tool_result" else "an assistant"
            raise invalid(at, f"a '{kind}' block belongs in {role} message")
        return [unreadable(at, kind)]

    def _document(self, document: _DocumentParam, at: str) -> list[Piece]:
        source = document.source
        heading = filter(None, (document.title, document.context))
        if source.type not in ("text", "content"):
            # Claude Code takes the PDF out of its history when an error begins in this way.
            message = (
                f"The PDF specified was not valid. This server reads no PDF or uploaded file, and "
                f"'{at}' is such a 'document'; send its text, or its pages as images"
            )
            error = RequestError(message, param=at, code="unsupported_content")
            return [*heading, UnreadablePart("A document", error)]
        body = self._read(source.data or source.content, f"{at}.source.content")
        return [*heading, *([] if body == [""] else body)] or [""]

    def _change(self, kind: str, tool: _ChangedTool, at: str) -> str:
        if kind == "tool_addition" and tool.definition is not None:
            return self._tools.add(tool.definition, f"{at}.definition")
        if tool.name is None:
            raise missing(f"{at}.name")
        change = self._tools.load if kind == "tool_addition" else self._tools.remove
        return change(tool.name)


def _is_anthropics_own(kind: str) -> bool:
    """Encrypted reasoning and the work of hosted tools, from turns that Anthropic served."""
    return kind in _SKIPPED or kind.endswith(("_tool_use", "_tool_result"))


def _refuse_block_options(content: Content, path: str) -> None:
    """Refuse what the latest message's blocks ask of the answer. Earlier ones no longer matter."""
    for kind, block, at in _blocks(content, path):
        if kind not in ("document", "search_result", "image"):
            continue
        options = convert(block, _BlockOptions, at)
        if options.citations and options.citations.enabled:
            raise unsupported(f"{at}.citations")
        if options.transformations and options.transformations.oversized_image == "error":
            reason = "is not supported, as the model's preprocessor scales every image"
            raise unsupported(f"{at}.transformations", reason)


def _labelled(label: str, pieces: list[Piece]) -> list[Piece]:
    first, *rest = pieces
    if not isinstance(first, str):
        return [f"{label}: ", *pieces]
    return pieces if first.startswith(label) else [f"{label}: {first}", *rest]


def _blocks(content: Content, path: str) -> Iterator[tuple[str, Json, str]]:
    if isinstance(content, str):
        yield "text", {"text": content}, path
        return
    for index, block in enumerate(content):
        at = f"{path}[{index}]"
        yield convert(block, _AnyBlock, at).type, block, at


def _image(source: _BlockSource, at: str) -> ImageRef | UnreadablePart:
    if source.type == "base64":
        return ImageRef(f"data:;base64,{source.data}", at)
    if source.type != "url":
        reason = "expected 'base64' or 'url'"
        error = invalid(f"{at}.source.type", reason, code="unsupported_content")
        return UnreadablePart("An image", error)
    if source.url is None:
        raise missing(f"{at}.source.url")
    return ImageRef(source.url, at)
