"""What only the Messages API has: its tools, its blocks and its fields."""

import json
import typing

import jsonschema
import pytest
from anthropic.types import beta
from anthropic.types.beta.message_create_params import MessageCreateParamsBase

from tailrace.gateway.apis.anthropic import API
from tailrace.protocol.errors import RequestError
from tailrace.protocol.jobs import Message, Steering

HELLO = {"role": "user", "content": "Hi"}
SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}}
FIND = {"name": "find", "input_schema": SCHEMA}
RARE = {
    "name": "rare",
    "description": "Seldom used.",
    "input_schema": SCHEMA,
    "defer_loading": True,
}
WEB_SEARCH = {"type": "web_search_20250305", "name": "web_search"}
PDF = {"type": "document", "source": {"type": "base64", "data": "JVBERi0="}}


def task(*messages, **fields):
    body = {"model": "m", "max_tokens": 9, "messages": messages or [HELLO]} | fields
    return API.parse(json.dumps(body).encode()).task


def chat(*messages, **fields):
    return task(*messages, **fields).prompts[0]


def refusal(*messages, **fields):
    with pytest.raises(RequestError) as caught:
        task(*messages, **fields)
    return caught.value.event


def turn(role, *blocks, **fields):
    return {"role": role, "content": list(blocks)} | fields


def text(words):
    return {"type": "text", "text": words}


def result(*blocks, **fields):
    return {"type": "tool_result", "tool_use_id": "c", "content": list(blocks)} | fields


def reference(name):
    return {"type": "tool_reference", "tool_name": name}


def change(kind, name):
    return {"type": f"tool_{kind}", "tool": {"type": "tool_reference", "name": name}}


def listed(prompt):
    return {tool.name: not tool.deferred for tool in prompt.tools}


def test_deferred_tool_is_defined_once_where_it_is_loaded():
    assert listed(chat(tools=[RARE, FIND])) == {"find": True}
    loading = turn("user", result(reference("rare")))
    prompt = chat(HELLO, loading, loading, tools=[RARE, FIND])
    assert listed(prompt) == {"find": True, "rare": False}
    _, first, again = prompt.messages
    definition = json.loads(first.content[first.content.index("{") :])
    assert definition == {"name": "rare", "description": "Seldom used.", "parameters": SCHEMA}
    assert again.content == "Tool: rare"


@pytest.mark.parametrize(
    "fields",
    [
        {"tools": [RARE]},
        {"tools": [RARE, FIND, {"type": "tool_search_tool_bm25_20251119"}]},
        {"tools": [RARE, FIND], "tool_choice": {"type": "tool", "name": "rare"}},
    ],
    ids=["no other tool", "hosted search", "forced"],
)
def test_deferred_tool_that_nothing_could_load_is_listed(fields):
    assert listed(chat(**fields))["rare"]


def test_system_messages_add_and_remove_tools_and_leave_the_list_alone():
    inline = {"type": "tool_definition", "definition": {"name": "new", "input_schema": SCHEMA}}
    added = turn("system", change("addition", "rare"), {"type": "tool_addition", "tool": inline})
    generate = task(HELLO, added, turn("system", change("removal", "find")), tools=[FIND, RARE])
    (prompt,) = generate.prompts
    assert listed(prompt) == {"find": True, "rare": False, "new": False}
    assert prompt.messages[1].content.count('"parameters"') == 2
    assert generate.steering == Steering(allowed_tools=("rare", "new"))
    none_left = task(HELLO, turn("system", change("removal", "find")), tools=[FIND])
    assert none_left.steering.tool_choice == "none"


def test_request_whose_only_tool_is_hosted_is_refused_and_not_answered_from_memory():
    for choice in ({"type": "auto"}, {"type": "tool", "name": "web_search"}):
        failure = refusal(tools=[WEB_SEARCH], tool_choice=choice)
        assert (failure.status, failure.param) == (400, "tools[0].type")
        assert "web_search_20250305" in failure.message
    assert listed(chat(tools=[WEB_SEARCH, FIND])) == {"find": True}
    assert not chat(tools=[WEB_SEARCH], tool_choice={"type": "none"}).tools


def literal(shape, field):
    hint = typing.get_type_hints(shape).get(field)
    return typing.get_args(hint)[0] if typing.get_origin(hint) is typing.Literal else None


@pytest.mark.parametrize("shape", typing.get_args(beta.BetaToolUnionParam))
def test_no_tool_of_the_sdk_is_dropped_in_silence(shape):
    entry = {"type": literal(shape, "type"), "name": literal(shape, "name") or "f"}
    kind = entry["type"] or "custom"
    if kind.startswith("tool_search"):
        assert listed(chat(tools=[entry, RARE, FIND]))["rare"]
    elif kind.startswith(("custom", "bash", "text_editor", "memory", "computer_2", "wait")):
        (tool,) = chat(tools=[FIND | entry]).tools
        jsonschema.Draft202012Validator.check_schema(tool.parameters)
        assert (tool.name, bool(tool.description)) == (entry["name"], kind != "custom")
    else:
        assert kind in refusal(tools=[entry]).message


SCREEN = {"display_width_px": 1280, "display_height_px": 800}
INSERT = {"command": "insert", "path": "a", "insert_line": 0}


@pytest.mark.parametrize(
    ("kind", "settings", "valid", "invalid"),
    [
        ("bash_20250124", {}, {"command": "ls", "restart": False}, {"command": 1}),
        ("text_editor_20250124", {}, INSERT | {"new_str": "b"}, INSERT | {"insert_text": "b"}),
        ("text_editor_20250124", {}, {"command": "undo_edit", "path": "a"}, {"command": "view"}),
        (
            "text_editor_20250728",
            {},
            INSERT | {"insert_text": "b"},
            INSERT | {"command": "undo_edit"},
        ),
        ("memory_20250818", {}, {"command": "rename", "old_path": "a", "new_path": "b"}, {}),
        ("computer_20241022", SCREEN, {"action": "key", "text": "a"}, {"action": "scroll"}),
        ("computer_20251124", SCREEN, {"action": "wait", "duration": 1}, {"action": "zoom"}),
        ("computer_20251124", {"enable_zoom": True}, {"action": "zoom", "region": [0] * 4}, {}),
    ],
)
def test_tool_that_the_client_runs_has_its_versions_schema(kind, settings, valid, invalid):
    (tool,) = chat(tools=[{"type": kind, "name": "f"} | settings]).tools
    validator = jsonschema.Draft202012Validator(tool.parameters | {"additionalProperties": False})
    assert (validator.is_valid(valid), validator.is_valid(invalid)) == (True, False)
    assert ("1280 by 800" in tool.description) == (settings == SCREEN)


def test_examples_of_a_tools_input_reach_the_model():
    (tool,) = chat(tools=[FIND | {"description": "D", "input_examples": [{"city": "Bern"}]}]).tools
    assert tool.description == 'D\n\nExamples of its input: [{"city":"Bern"}]'


FILED = {"type": "image", "source": {"type": "file", "file_id": "f"}}


@pytest.mark.parametrize("part", [PDF, FILED, {"type": "browser_state"}])
def test_unreadable_part_is_refused_in_the_question_and_a_note_in_the_history(part):
    asked, answer = turn("user", part), {"role": "assistant", "content": "So?"}
    for messages in ([asked], [asked, answer], [asked, turn("system", text("Be brief"))]):
        assert refusal(*messages).code == "unsupported_content"
    assert refusal(system=[part]).code == "unsupported_content"
    for messages in (
        [asked, answer, HELLO],
        [asked, HELLO],
        [turn("assistant", part), HELLO],
        [turn("user", result(part))],
        [turn("user", result(), part)],
    ):
        contents = "".join(message.content for message in chat(*messages).messages)
        assert contents.count("You cannot see it.]") == 1


def test_refusal_of_a_pdf_begins_with_the_words_that_claude_code_recovers_from():
    assert refusal(turn("user", PDF)).message.startswith("The PDF specified was not valid. ")


def test_results_status_reaches_the_model():
    results = [result(text("a"), status=status) for status in ("running", "failed", "completed")]
    contents = [message.content for message in chat(turn("user", *results)).messages]
    assert contents == ["Still running: a", "Error: a", "a"]


def test_system_message_sets_the_effort_and_may_last_for_one_turn():
    brief = turn("system", text("Be brief"), clear_at="next_user_message")
    effort = {"role": "system", "output_config": {"effort": "low"}}
    prompt = chat(HELLO, brief, HELLO, effort, brief, output_config={"effort": "max"})
    assert [message.content for message in prompt.messages] == ["Hi", "Hi", "Be brief"]
    assert prompt.reasoning_effort == "low"


def test_summary_of_a_compaction_replaces_what_came_before():
    summary = turn("assistant", {"type": "compaction", "content": "So far"}, text("Yes"))
    assert chat(HELLO, summary, HELLO, system="S").messages == (
        *(Message("system", "S"), Message("user", "So far")),
        *(Message("assistant", "Yes"), Message("user", "Hi")),
    )
    loading = turn("user", result(reference("rare")))
    assert "Seldom used" in chat(loading, summary, loading, tools=[RARE, FIND]).messages[-1].content


@pytest.mark.parametrize(
    ("keep", "kept"),
    [("all", "abc"), (None, "bc"), ({"type": "thinking_turns", "value": 2}, "abc")],
)
def test_thinking_of_older_turns_is_cleared_on_request(keep, kept):
    a, b, c = (turn("assistant", {"type": "thinking", "thinking": x}) for x in "abc")
    edits = {"edits": [{"type": "clear_thinking_20251015", "keep": keep}]}
    prompt = chat(HELLO, a, HELLO, b, turn("user", result()), c, HELLO, context_management=edits)
    assert "".join(message.reasoning or "" for message in prompt.messages) == kept


REFUSED = {
    "compaction": {"type": "summarize"},
    "container": "container_1",
    "context_management": {"edits": [{"type": "clear_tool_uses_20250919"}]},
    "mcp_servers": [{"type": "url", "name": "n"}],
    "output_config": {"task_budget": {"type": "tokens", "total": 9}},
    "resumption": {"type": "enabled"},
    "thread": {"type": "continue", "previous_message_id": "msg_1"},
    "tools": [FIND | {"allowed_callers": ["code_execution_20250825"]}],
}
WITHOUT_EFFECT = {
    *("betas", "billing_policy", "cache_control", "diagnostics", "fallback_credit_token"),
    *("fallbacks", "inference_geo", "metadata", "server_timeout_minutes", "service_tier"),
    *("speed", "user_profile_id", "workspace_id"),
}


def test_every_field_of_the_sdk_is_read_refused_or_without_effect_on_the_answer():
    read = {field for struct in API.reads for field in struct.__struct_fields__}
    assert set(MessageCreateParamsBase.__annotations__) - read - set(REFUSED) == WITHOUT_EFFECT
    for field, value in REFUSED.items():
        failure = refusal(**{field: value})
        assert (failure.code, failure.param.startswith(field)) == ("unsupported_parameter", True)


def test_demand_for_citations_is_refused_only_in_the_latest_message():
    source = {"type": "text", "data": "Body"}
    cited = turn("user", {"type": "document", "source": source, "citations": {"enabled": True}})
    assert refusal(cited).param == "messages[0].content[0].citations"
    assert chat(cited, HELLO).messages[0].content == "Body"


@pytest.mark.parametrize("role", ["user", "assistant", "system"])
@pytest.mark.parametrize("fields", [{}, {"content": None}])
def test_message_without_content_is_refused(role, fields):
    failure = refusal({"role": role} | fields, HELLO)
    assert (failure.status, failure.param) == (400, "messages[0].content")
