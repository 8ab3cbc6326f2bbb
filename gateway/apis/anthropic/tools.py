"""Anthropic's `tools`, and which of them the model has at each point of a conversation.

For the tools that Anthropic defines and a client runs, a request gives only the type, since
Anthropic's models know them by training. Other models get a description and the published schema.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from msgspec import Struct, structs

from tailrace.gateway.apis.common.prompt import ToolName, define_tool, make_tool
from tailrace.gateway.http.bodies import Json, dump, missing, quote, unsupported
from tailrace.protocol.errors import RequestError
from tailrace.protocol.jobs import Tool

Definition = tuple[str, Json]
"""A description, and the schema of the input."""

_FILE_COMMANDS = {
    "view": "show a file with line numbers, or list a directory",
    "create": "write file_text to a file",
    "str_replace": "replace old_str with new_str",
    "insert": "add text after insert_line",
}
_COMPUTER_ACTIONS = {
    "screenshot": "capture the screen",
    "cursor_position": "report where the pointer is",
    "key": "press the keys in text, named as for xdotool, such as Return or ctrl+s",
    "type": "type text",
    "mouse_move": "move the pointer to coordinate",
    "left_click": "click the left button",
    "right_click": "click the right button",
    "middle_click": "click the middle button",
    "double_click": "click twice",
    "left_click_drag": "drag to coordinate",
}
_LATER_ACTIONS = {
    "triple_click": "click three times",
    "left_mouse_down": "press the left button and keep it down",
    "left_mouse_up": "release the left button",
    "scroll": "turn the wheel by scroll_amount in scroll_direction",
    "hold_key": "hold the keys in text for duration",
    "wait": "do nothing for duration",
}
_HOSTED = re.compile(r"(advisor|code_execution|web_fetch|web_search)_[0-9]+|mcp_toolset")
_HOSTED_SEARCH = re.compile(r"tool_search_tool_\w+")


class ClientToolSettings(Struct):
    """What an entry of `tools` may say about a tool that Anthropic defines."""

    display_width_px: int | None = None
    display_height_px: int | None = None
    enable_zoom: bool | None = None
    max_characters: int | None = None
    max_wait_seconds: int | None = None


def _field(kind: str, description: str) -> Json:
    return {"type": kind, "description": description}


def _integers(count: int, description: str) -> Json:
    items = {"items": {"type": "integer"}, "minItems": count, "maxItems": count}
    return _field("array", description) | items


def _one_of(meanings: Mapping[str, str]) -> Json:
    description = " ".join(f"{name}: {meaning}." for name, meaning in meanings.items())
    return _field("string", description) | {"enum": list(meanings)}


def _object(properties: Json, *required: str) -> Json:
    return {"type": "object", "properties": properties, "required": list(required)}


_FILE_FIELDS = {
    "path": _field("string", "The file or directory to act on."),
    "view_range": _integers(2, "For view: the first and last line, from 1. -1 is the file's end."),
    "file_text": _field("string", "For create: the whole content."),
    "old_str": _field("string", "For str_replace: text that occurs exactly once, space for space."),
    "new_str": _field("string", "For str_replace: the text to put in its place."),
    "insert_line": _field("integer", "For insert: the line to insert after. 0 is the top."),
}
_INSERT_TEXT = {"insert_text": _field("string", "For insert: the text to add.")}
_INSERT_NEW_STR = {"new_str": _field("string", "For str_replace and insert: the new text.")}

_LATER_FIELDS = {
    "coordinate": _integers(2, "The x and y to move to, drag to, click at or scroll at."),
    "start_coordinate": _integers(2, "For left_click_drag: the x and y to start from."),
    "scroll_direction": {"type": "string", "enum": ["up", "down", "left", "right"]},
    "scroll_amount": _field("integer", "For scroll: steps of the wheel."),
    "duration": _field("number", "For hold_key and wait: seconds."),
}


def _bash(tool: ClientToolSettings) -> Definition:
    description = (
        "Runs a command in a bash shell and returns its output. The working directory and the "
        "variables last from one call to the next. Avoid commands that wait for input."
    )
    command = _field("string", "The command. Needed unless restart is true.")
    restart = _field("boolean", "True starts a fresh shell.")
    return description, _object({"command": command, "restart": restart})


def _editor(tool: ClientToolSettings, *, insertion: Json, undoes: bool = False) -> Definition:
    description = "Views, creates and edits text files."
    if most := tool.max_characters:
        description += f" A view shows at most {most} characters."
    undo = {"undo_edit": "take back the file's last edit"} if undoes else {}
    properties = {"command": _one_of(_FILE_COMMANDS | undo)} | _FILE_FIELDS | insertion
    return description, _object(properties, "command", "path")


def _memory(tool: ClientToolSettings) -> Definition:
    description = (
        "Keeps your notes as files under /memories, which outlast this conversation. View that "
        "directory before you begin a task, and record there what you will need later."
    )
    more = {"delete": "remove a file or directory", "rename": "move old_path to new_path"}
    properties = {"command": _one_of(_FILE_COMMANDS | more)} | _FILE_FIELDS | _INSERT_TEXT
    properties["old_path"] = _field("string", "For rename: the present path.")
    properties["new_path"] = _field("string", "For rename: the new path.")
    return description, _object(properties, "command")


def _computer(tool: ClientToolSettings, *, is_first: bool = False) -> Definition:
    description = (
        "Works a computer's mouse and keyboard. Take a screenshot to see where things are. "
        "The top left pixel is 0, 0."
    )
    if tool.display_width_px and tool.display_height_px:
        description += f" The screen is {tool.display_width_px} by {tool.display_height_px} pixels."
    actions = _COMPUTER_ACTIONS
    properties = {
        "coordinate": _integers(2, "For mouse_move and left_click_drag: the x and y to go to."),
        "text": _field("string", "The text to type, or the keys to press."),
    }
    if not is_first:
        actions, properties = actions | _LATER_ACTIONS, properties | _LATER_FIELDS
    if tool.enable_zoom:
        actions = actions | {"zoom": "capture region, enlarged"}
        properties["region"] = _integers(4, "For zoom: the left, top, right and bottom edges.")
    return description, _object({"action": _one_of(actions)} | properties, "action")


def _wait(tool: ClientToolSettings) -> Definition:
    description = "Waits until a call that is still running has a result."
    if most := tool.max_wait_seconds:
        description += f" One wait lasts at most {most} seconds."
    return description, _object({"timeout_seconds": _field("integer", "When to stop waiting.")})


CLIENT_TOOLS: Mapping[str, Callable[[ClientToolSettings], Definition]] = {
    "bash_20241022": _bash,
    "bash_20250124": _bash,
    "text_editor_20241022": partial(_editor, insertion=_INSERT_NEW_STR, undoes=True),
    "text_editor_20250124": partial(_editor, insertion=_INSERT_NEW_STR, undoes=True),
    "text_editor_20250429": partial(_editor, insertion=_INSERT_NEW_STR),
    "text_editor_20250728": partial(_editor, insertion=_INSERT_TEXT),
    "memory_20250818": _memory,
    "computer_20241022": partial(_computer, is_first=True),
    "computer_20250124": _computer,
    "computer_20251124": _computer,
    "wait_20261101": _wait,
}
"""By `type`."""


class MessagesDeclaration(ClientToolSettings):
    """An entry of `tools`."""

    type: str | None = None
    name: ToolName | None = None
    description: Any = None
    input_schema: Any = None
    input_examples: list[Json] | None = None
    strict: bool | None = None
    defer_loading: bool | None = None
    allowed_callers: list[str] | None = None


class MessagesToolSet:
    """A request's tools. The conversation loads and removes them as it is read.

    The list at the top of the prompt never changes, so the prefix cache outlasts both.
    """

    def __init__(self, declared: Sequence[MessagesDeclaration]) -> None:
        self._offered: dict[str, Tool] = {}
        self._deferred: dict[str, Tool] = {}  # Those that nothing has loaded yet.
        self._loaded: set[str] = set()
        self._removed: set[str] = set()
        self._hosted: list[RequestError] = []  # What to say of each tool that Anthropic would run.
        self._has_search = False
        tools = [self._read(entry, f"tools[{index}]") for index, entry in enumerate(declared)]
        # Without a tool of the client's to find them with, deferred tools would be out of reach.
        defers = not self._has_search and any(tool and not tool.deferred for tool in tools)
        for tool in filter(None, tools):
            if tool.deferred and defers:
                self._deferred[tool.name] = tool
            else:
                self._offered[tool.name] = structs.replace(tool, deferred=False)

    def load(self, name: str) -> str:
        """What the model reads in place of a reference. Only the first one repeats the schema."""
        self._removed.discard(name)
        if (tool := self._deferred.pop(name, None)) is None:
            return f"Tool: {name}"
        self._offered[name] = tool
        self._loaded.add(name)
        return define_tool(tool)

    def add(self, entry: MessagesDeclaration, path: str) -> str:
        """Declare a tool that a message defines, and `load` it."""
        if (tool := self._read(entry, path)) is None:
            return ""
        if (known := self._offered.get(tool.name)) and not known.deferred:
            self._offered[tool.name] = structs.replace(tool, deferred=False)
        else:
            self._deferred[tool.name] = structs.replace(tool, deferred=True)
        return self.load(tool.name)

    def unload(self) -> None:
        """Defer the loaded tools again, as a compaction has dropped their definitions."""
        while self._loaded:
            name = self._loaded.pop()
            self._deferred[name] = self._offered.pop(name)

    def remove(self, name: str) -> str:
        self._removed.add(name)
        return f"You can no longer call the tool {name}."

    def tools(self, chosen: str | None) -> tuple[Tool, ...]:
        """A deferred tool that the request forces is listed, if no message has loaded it."""
        forced = self._deferred.get(chosen or "")
        extra = [structs.replace(forced, deferred=False)] if forced else []
        return (*self._offered.values(), *extra)

    def remaining(self) -> list[str] | None:
        """The names that may still be called, if some no longer may."""
        if self._removed.isdisjoint(self._offered):
            return None
        return [name for name in self._offered if name not in self._removed]

    def refuse_if_only_hosted(self) -> None:
        """Such a request is made for the tool's results, and the model would invent them."""
        if self._hosted and not self._offered:
            raise self._hosted[0]

    def _read(self, tool: MessagesDeclaration, path: str) -> Tool | None:
        kind, description, schema = tool.type or "custom", tool.description, tool.input_schema
        if _HOSTED_SEARCH.fullmatch(kind):
            self._has_search = True
            return None
        if _HOSTED.fullmatch(kind):
            reason = f"is {quote(kind)}, which only Anthropic's servers can run; "
            self._hosted.append(unsupported(f"{path}.type", f"{reason}use a tool of the client's"))
            return None
        if "direct" not in (tool.allowed_callers or ["direct"]):
            reason = "lacks 'direct', and this server executes no code that could call the tool"
            raise unsupported(f"{path}.allowed_callers", reason)
        if kind in CLIENT_TOOLS:
            description, schema = CLIENT_TOOLS[kind](tool)
        elif kind != "custom":
            reason = f"is {quote(kind)}, whose schema this server lacks; declare custom tools"
            raise unsupported(f"{path}.type", reason)
        if tool.name is None:
            raise missing(f"{path}.name")
        made = make_tool(tool.name, description, schema, tool.strict, f"{path}.input_schema")
        if tool.input_examples:
            examples = f"Examples of its input: {dump(tool.input_examples).decode()}"
            description = f"{made.description or ''}\n\n{examples}".lstrip()
            made = structs.replace(made, description=description)
        return structs.replace(made, deferred=bool(tool.defer_loading))
