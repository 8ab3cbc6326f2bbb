"""Anthropic's `tools`, and which of them the model has at each point of a conversation."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any

from msgspec import structs

from tailrace.gateway.apis.messages.client_tools import CLIENT_TOOLS, ClientToolSettings
from tailrace.gateway.apis.steering import ToolName, make_tool
from tailrace.gateway.apis.turns import define_tool
from tailrace.gateway.apis.unsupported import unsupported
from tailrace.gateway.bodies import Json, dump, missing, quote
from tailrace.protocol.errors import RequestError
from tailrace.protocol.jobs import Tool

_HOSTED = re.compile(r"(advisor|code_execution|web_fetch|web_search)_[0-9]+|mcp_toolset")
_HOSTED_SEARCH = re.compile(r"tool_search_tool_\w+")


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
        """The same, for a tool that a message defines."""
        if (tool := self._read(entry, path)) is None:
            return ""
        if (known := self._offered.get(tool.name)) and not known.deferred:
            self._offered[tool.name] = structs.replace(tool, deferred=False)
        else:
            self._deferred[tool.name] = structs.replace(tool, deferred=True)
        return self.load(tool.name)

    def unload(self) -> None:
        """The messages that defined the deferred tools are gone from the prompt."""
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
