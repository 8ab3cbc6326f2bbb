"""The items of `input`, as a job's messages, tools and settings."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any, Literal

from msgspec import Struct, structs

from tailrace.gateway.apis.common.options import OutputFormat
from tailrace.gateway.apis.common.prompt import (
    MessageBuilder,
    Piece,
    ReasoningOptions,
    UnreadablePart,
    as_text,
    as_text_or_json,
    decode_opaque,
    define_tool,
    unreadable,
)
from tailrace.gateway.apis.responses.items import (
    COMPACTION_TRIGGER,
    SUMMARY_PREFACE,
    ItemHeader,
    PlacedItem,
    is_instruction,
)
from tailrace.gateway.apis.responses.tools import BUILTINS, Declared, ResponsesToolSet, ToolOrigin
from tailrace.gateway.http.bodies import Json, Kinds, convert, invalid, missing, quote, unsupported
from tailrace.protocol.jobs import ImageRef, Message, ToolCall, omission_note

# What hosted tools did in turns that OpenAI served.
_HOSTED = (
    "clock_call",
    "clock_call_output",
    "code_interpreter_call",
    "current_time_reminder",
    "file_search_call",
    "image_generation_call",
    "mcp_approval_request",
    "mcp_approval_response",
    "mcp_call",
    "mcp_list_tools",
    "program",
    "program_output",
    "reasoning_deadline",
    "web_search_call",
)


class _ItemPart(Struct):
    type: str
    text: str | None = None
    refusal: str | None = None
    image_url: str | None = None
    file_id: str | None = None
    encrypted_content: str | None = None


class _InputMessageItem(Struct):
    role: Literal["system", "developer", "user", "assistant"]
    content: str | list[_ItemPart] | None = None


class _AgentMessage(Struct):
    content: str | list[_ItemPart]


class _InputReasoning(Struct):
    content: list[_ItemPart] | None = None
    summary: list[_ItemPart] | None = None
    encrypted_content: str | None = None


class _InputCall(Struct):
    type: str
    call_id: str
    name: str
    namespace: str | None = None
    arguments: str | Json = "{}"
    input: str = ""


class _CallIds(Struct, kw_only=True):
    id: str | None = None  # `local_shell` goes by it.
    call_id: str | None = None
    execution: str | None = None


class _InputBuiltinCall(_CallIds, kw_only=True):
    type: str
    action: Json | None = None
    operation: Json | None = None
    arguments: Json | str | None = None


class _CallOutput(_CallIds, kw_only=True):
    type: str
    name: str | None = None
    status: str | None = None
    output: str | list[_ItemPart] | None = None


class _CommandOutcome(Struct):
    type: Literal["exit", "timeout"]
    exit_code: int | None = None


class _CommandResult(Struct):
    outcome: _CommandOutcome
    stdout: str = ""
    stderr: str = ""


class _ShellResult(Struct):
    call_id: str
    output: list[_CommandResult]


class _ToolList(_CallIds, kw_only=True):
    tools: list[Declared]


class _InputCompaction(Struct):
    type: str
    encrypted_content: str | None = None


class _TextUpdate(Struct):
    format: OutputFormat


class _ConfigurationUpdate(Struct):
    reasoning: ReasoningOptions | None = None
    text: _TextUpdate | None = None
    tools: Any = None


class ItemReader:
    """Reads a conversation's items, in order, into messages, tools and settings."""

    def __init__(self, instructions: str | None, toolset: ResponsesToolSet) -> None:
        self.turns = MessageBuilder()
        self.effort: str | None = None  # These two are the latest that an item has set.
        self.format: OutputFormat | None = None
        self._toolset = toolset
        self._previous = ""
        self._is_at_top = True  # Only instructions have come so far.
        if instructions:
            self.turns.say("system", [instructions])

    def read(self, items: Iterable[PlacedItem]) -> None:
        for path, item in items:
            if (kind := item["type"]) not in _READERS:
                reason = f"items of type {quote(kind)} are not supported"
                raise invalid(path, reason, code="unsupported_content")
            shape, reader = _READERS[kind]
            reader(self, convert(item, shape, path), path)
            self._previous = kind
            self._is_at_top &= is_instruction(item)

    def _message(self, item: _InputMessageItem, path: str) -> None:
        if item.content is None and item.role != "assistant":
            raise missing(f"{path}.content")
        pieces = _pieces(item.content, f"{path}.content")
        if item.role != "assistant":
            self.turns.say(item.role, pieces)
            return
        texts = self.turns.assistant.texts
        if self._previous == "message" and texts:
            texts.append("\n\n")
        texts.append(as_text(pieces))

    def _agent_message(self, item: _AgentMessage, path: str) -> None:
        """What one of Codex's agents tells another."""
        self.turns.say("user", _pieces(item.content, f"{path}.content"))

    def _reasoning(self, item: _InputReasoning, path: str) -> None:
        text = (
            as_text(_pieces(item.content, f"{path}.content"))
            or decode_opaque(item.encrypted_content, f"{path}.encrypted_content")
            or as_text(_pieces(item.summary, f"{path}.summary"))
        )
        if text:
            self.turns.assistant.reasoning.append(text)

    def _call(self, item: _InputCall, path: str) -> None:
        arguments = {"input": item.input} if item.type == "custom_tool_call" else item.arguments
        self._add_call(item.call_id, ToolOrigin(item.name, item.namespace), arguments)

    def _builtin_call(self, item: _InputBuiltinCall, path: str) -> None:
        if item.execution == "server":
            return
        builtin = BUILTINS[name := item.type.removesuffix("_call")]
        if (given := getattr(item, builtin.field)) is None:
            raise missing(f"{path}.{builtin.field}")
        if (call_id := item.call_id or item.id) is None:
            raise missing(f"{path}.call_id")
        arguments = given if isinstance(given, str) else builtin.written(given)
        self._add_call(call_id, ToolOrigin(name, is_builtin=True), arguments)

    def _add_call(self, call_id: str, origin: ToolOrigin, arguments: str | Json) -> None:
        call = ToolCall(call_id, self._toolset.name_of(origin), as_text_or_json(arguments))
        self.turns.assistant.calls.append(call)

    def _result(self, item: _CallOutput, path: str) -> None:
        """A tool may report without having been called, and then only its name is given."""
        call_id = item.call_id or (item.id if item.type == "local_shell_call_output" else None)
        if call_id is None and item.name is None:
            raise missing(f"{path}.call_id")
        message = Message("tool", name=None if call_id else item.name, call_id=call_id)
        self.turns.add(message, _pieces(item.output, f"{path}.output"))

    def _patch_result(self, item: _CallOutput, path: str) -> None:
        verdict = "The patch failed." if item.status == "failed" else "The patch was applied."
        detail = as_text(_pieces(item.output, f"{path}.output"))
        self._result(structs.replace(item, output=f"{verdict}\n{detail}".strip()), path)

    def _shell_result(self, item: _ShellResult, path: str) -> None:
        self.turns.answer(item.call_id, map(_report, item.output))

    def _search_result(self, item: _ToolList, path: str) -> None:
        found = self._toolset.add(item.tools, f"{path}.tools", deferred=True, found=True)
        definitions = [define_tool(tool) for tool in found]
        if item.call_id and item.execution != "server":
            self.turns.answer(item.call_id, definitions or ["No tool was found."])
        elif definitions:
            self.turns.say("developer", definitions)

    def _more_tools(self, item: _ToolList, path: str) -> None:
        """Tools added in mid-conversation are defined there, so the prefix stays cached."""
        added = self._toolset.add(item.tools, f"{path}.tools", deferred=not self._is_at_top)
        if added and not self._is_at_top:
            self.turns.say("developer", map(define_tool, added))

    def _compaction(self, item: _InputCompaction, path: str) -> None:
        at = f"{path}.encrypted_content"
        if (summary := decode_opaque(item.encrypted_content, at)) is not None:
            self.turns.say("user", [SUMMARY_PREFACE, summary])
        elif item.encrypted_content:
            note = omission_note("A summary of the past", "another server encrypted it")
            self.turns.say("user", [note])
        elif item.type != "context_compaction":  # Codex's may only mark the place.
            raise missing(at)

    def _update(self, item: _ConfigurationUpdate, path: str) -> None:
        if item.tools:
            raise unsupported(f"{path}.tools", "is not supported; send an 'additional_tools' item")
        if item.reasoning:
            self.effort = item.reasoning.effort or self.effort
        if item.text:
            self.format = item.text.format

    def _skip(self, item: ItemHeader, path: str) -> None:
        pass


_Reader = tuple[type, Callable[[ItemReader, Any, str], None]]
_BY_PATTERN: dict[str, _Reader] = {
    "message": (_InputMessageItem, ItemReader._message),
    "agent_message": (_AgentMessage, ItemReader._agent_message),
    "reasoning": (_InputReasoning, ItemReader._reasoning),
    "function_call|custom_tool_call": (_InputCall, ItemReader._call),
    "|".join(f"{name}_call" for name in BUILTINS): (_InputBuiltinCall, ItemReader._builtin_call),
    "function_call_output|custom_tool_call_output": (_CallOutput, ItemReader._result),
    "local_shell_call_output": (_CallOutput, ItemReader._result),
    "apply_patch_call_output": (_CallOutput, ItemReader._patch_result),
    "shell_call_output": (_ShellResult, ItemReader._shell_result),
    "tool_search_output": (_ToolList, ItemReader._search_result),
    "additional_tools": (_ToolList, ItemReader._more_tools),
    "compaction|compaction_summary|context_compaction": (_InputCompaction, ItemReader._compaction),
    "configuration_update": (_ConfigurationUpdate, ItemReader._update),
    "|".join(["item_reference", COMPACTION_TRIGGER, *_HOSTED]): (ItemHeader, ItemReader._skip),
}
_READERS = {kind: reader for kinds, reader in _BY_PATTERN.items() for kind in kinds.split("|")}
ITEMS: Kinds = {
    None: _InputMessageItem,
    **{kinds: shape for kinds, (shape, _) in _BY_PATTERN.items()},
}


def _report(result: _CommandResult) -> str:
    outcome = result.outcome
    ending = "Timed out." if outcome.type == "timeout" else f"Exit code: {outcome.exit_code}"
    streams = {"stdout": result.stdout, "stderr": result.stderr}
    return "\n".join([ending, *(f"{name}:\n{text}" for name, text in streams.items() if text)])


def _pieces(content: str | list[_ItemPart] | None, path: str) -> list[Piece]:
    if not isinstance(content, list):
        return [content or ""]
    return [_piece(part, f"{path}[{index}]") for index, part in enumerate(content)]


def _piece(part: _ItemPart, path: str) -> Piece:
    if part.type == "input_image":
        if part.image_url is not None:
            return ImageRef(part.image_url, path)
        if part.file_id is None:
            raise missing(f"{path}.image_url")
        reason = "an image cannot come from a file; send it in 'image_url'"
        return UnreadablePart(
            "An image", invalid(f"{path}.file_id", reason, code="unsupported_content")
        )
    if part.type == "refusal":
        return part.refusal or ""
    if part.type == "encrypted_content":  # Codex passes on an argument that OpenAI would encrypt.
        return part.encrypted_content or ""
    if not part.type.endswith("text"):
        return unreadable(path, part.type)
    if part.text is None:
        raise missing(f"{path}.text")
    return part.text
