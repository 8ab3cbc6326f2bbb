"""The real templates that trl ships, and a short way to write conversations."""

import functools
import importlib.util
import json
from pathlib import Path

from tailrace.protocol.jobs import Message, Tool, ToolCall
from tailrace.worker.text.templates.template import ChatTemplate

FOLDER = Path(importlib.util.find_spec("trl").origin).parent / "chat_templates"
NAMES = sorted(path.stem for path in FOLDER.glob("*.jinja"))

SCHEMA = {
    "type": "object",
    "properties": {"path": {"type": "string", "description": "Which file."}},
    "required": ["path"],
}
TOOLS = (Tool("read_file", "Reads a file.", SCHEMA),)


def source(name):
    return (FOLDER / f"{name}.jinja").read_text(encoding="utf-8")


@functools.cache
def real(name, tokenizer):
    return ChatTemplate(source(name), tokenizer)


system = functools.partial(Message, "system")
developer = functools.partial(Message, "developer")
user = functools.partial(Message, "user")


def assistant(content="", *calls, reasoning=None):
    return Message("assistant", content, reasoning=reasoning, calls=calls)


def call(id, path=None, *, raw=None, name="read_file"):
    return ToolCall(id, name, json.dumps({"path": path}) if raw is None else raw)


def result(id, content):
    return Message("tool", content, call_id=id)
