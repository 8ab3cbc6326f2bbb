"""The real templates that trl ships, and a short way to write conversations."""

import functools
import importlib.util
import json
import re
from pathlib import Path

from tailrace.protocol.jobs import Chat, Message, Tool, ToolCall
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


# The words w01, w02... must each come out once, in that order.
HISTORIES = {
    "leading system messages": [system("w01"), developer("w02"), system("w03"), user("w04")],
    "later system messages": [
        *(system("w01"), user("w02"), assistant("w03"), developer("w04"), user("w05")),
        *(assistant("", call("a", "w06")), result("a", "w07"), system("w08")),
    ],
    "repeated roles": [user("w01"), user("w02"), assistant("w03"), assistant("w04"), user("w05")],
    "an assistant first": [system("w01"), assistant("w02"), user("w03")],
    "a call first": [assistant("", call("a", "w01")), result("a", "w02")],
    "no user": [system("w01")],
    "empty turns": [
        *(system(""), user(""), assistant(""), user("w01")),
        *(assistant("", call("a", raw="")), result("a", "")),
    ],
    "parallel calls, answered out of order": [
        *(user("w01"), assistant("", call("a", "w02"), call("b", "w?"))),
        *(result("b", "w04"), result("a", "w03"), assistant("w05"), user("w06")),
    ],
    "text beside calls": [
        *(user("w01"), assistant("w02", call("a", "w03"), reasoning="Hm"), result("a", "w04")),
        *(assistant("w05", call("b", "w06")), result("b", "w07"), assistant("w08"), user("w09")),
    ],
    "a user straight after a result": [
        *(user("w01"), assistant("", call("a", "w02")), result("a", "w03"), user("w04"))
    ],
    "empty and duplicate ids": [
        *(user("w01"), assistant("", call("", "w02"), call("", "w?")), result("", "w03")),
        *(result(None, "w04"), assistant("", call("x", "w05"), call("x", "w?"))),
        *(result("x", "w06"), result("x", "w07")),
    ],
    "orphan results and unanswered calls": [
        *(result("gone", "w01"), user("w02"), assistant("", call("a", "w03")), user("w04")),
        *(assistant("w05"), result("a", "w06")),
    ],
    "broken arguments": [
        user("w01"),
        *(assistant("", call("a", raw='{"path": "w02')), result("a", "w03")),
        *(assistant("", call("b", raw="{path: w04}")), result("b", "w05")),
        *(assistant("", call("c", raw='["w06"]')), result("c", "w07")),
        *(assistant("", call("d", raw='{"a": "w08", "a": "w09"}')), result("d", "w10")),
        *(assistant("", call("e", raw='{"a":' * 1100 + '"w11"')), result("e", "w12")),
    ],
    "an undeclared tool, and values of every type": [
        user("w01"),
        assistant("", call("a", raw='{"a": [1, null, {"b": "w02"}], "items": true}', name="x.y")),
        result("a", '{"json": "w03"}'),
    ],
    "an answer that mentions reasoning markers": [
        *(user("w01"), assistant("w02 </think> w03 <|channel> w04"), user("w05"))
    ],
}


def assert_nothing_is_lost(template):
    for title, history in HISTORIES.items():
        words = sorted(re.findall(r"w\d\d", repr(history)))
        for tools in (TOOLS, ()):
            prompt = template.render(Chat(tuple(history), tools=tools))
            assert re.findall(r"w\d\d", prompt) == words, title
            assert prompt.count("w?") == repr(history).count("w?"), title
            assert not tools or "Which file." in prompt, title
