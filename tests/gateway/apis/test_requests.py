import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tailrace.gateway.apis.common.unsupported import NEUTRAL_VALUES
from tailrace.gateway.apis.openai.choices import ChoicesOptions
from tailrace.gateway.apis.table import APIS
from tailrace.gateway.http import limits
from tailrace.protocol import jobs
from tailrace.protocol.errors import RequestError
from tests.gateway.apis.support import (
    AGENT_BASES,
    BASES,
    CHAT,
    HELLO,
    TEXT,
    assert_names,
    parse,
    refusal,
)


@pytest.mark.parametrize("path", BASES)
def test_every_shared_field_reaches_the_job(path):
    sampling = {
        "temperature": 0.5,
        "top_k": 7,
        "top_p": 0.9,
        "min_p": 0.1,
        "repetition_penalty": 1.2,
        "presence_penalty": -1.0,
        "frequency_penalty": 2.0,
        "logit_bias": {5: -100.0},
        "seed": 2**64 - 1,
    }
    call = parse(
        path,
        **sampling,
        n=3,
        max_tokens=9,
        min_tokens=2,
        stop="END",
        stop_token_ids=[4],
        ignore_eos=True,
        prompt_logprobs=2,
        include_stop_str_in_output=True,
        skip_special_tokens=False,
        priority=-5,
    )
    job = jobs.decode_job(jobs.encode_job(call.job("id")))
    assert (job.task.n, job.priority) == (3, jobs.Priority.HIGH)
    assert job.task.sampling == jobs.Sampling(**sampling)
    assert job.task.stopping == jobs.Stopping(
        max_tokens=9, min_tokens=2, strings=("END",), token_ids=(4,), ignore_eos=True
    )
    assert job.task.reporting == jobs.Reporting(
        prompt_logprobs=2, skip_special_tokens=False, include_stop_string=True
    )


@pytest.mark.parametrize("path", BASES)
def test_nulls_and_unknown_fields_change_nothing(path):
    names = {*ChoicesOptions.__struct_fields__, *NEUTRAL_VALUES, "max_tokens", "logprobs", "echo"}
    nulls = dict.fromkeys(names - {"model"})
    assert parse(path, **nulls, user="ann", novel={"a": 1}) == parse(path)


def test_conventions_of_other_servers_are_translated():
    assert parse(CHAT, seed=-1).task.sampling.seed == 2**64 - 1
    assert parse(CHAT, seed=-(2**63)).task.sampling.seed == 2**63
    assert parse(CHAT, top_k=-1).task.sampling.top_k == 0
    assert parse(CHAT, top_p=0).task.sampling.top_k == 1
    assert parse(CHAT, priority=3).priority == jobs.Priority.BATCH


def test_limit_on_output_follows_each_api():
    assert parse(CHAT).task.stopping.max_tokens is None
    assert parse(TEXT).task.stopping.max_tokens == 16
    assert parse(CHAT, max_tokens=5, max_completion_tokens=7.0).task.stopping.max_tokens == 7
    assert parse(CHAT, max_tokens=2**63).task.stopping.max_tokens == limits.MAX_INT


def test_prompt_may_be_text_ids_or_a_list_of_either():
    text, ids = jobs.RawText("a", add_special_tokens=False), jobs.RawTokens((1, 2))
    cases = [("a", (text,)), ([1, 2], (ids,)), (["a", "a"], (text, text)), ([[1, 2]], (ids,))]
    for prompt, expected in cases:
        assert parse(TEXT, prompt=prompt, add_special_tokens=False).task.prompts == expected


def test_history_keeps_parts_reasoning_and_calls():
    call = {"id": "c1", "type": "function", "function": {"name": "f", "arguments": '{"a": '}}
    messages = [
        {"role": "developer", "content": [{"type": "text", "text": t} for t in "ab"]},
        {"role": "assistant", "content": None, "reasoning_content": "hm", "tool_calls": [call]},
        {"role": "tool", "content": "4", "tool_call_id": "c1"},
    ]
    (chat,) = parse(CHAT, messages=messages, chat_template_kwargs={"x": 1}).task.prompts
    assert chat.template_kwargs == {"x": 1}
    assert chat.messages == (
        jobs.Message("developer", "a\nb"),
        jobs.Message("assistant", reasoning="hm", calls=(jobs.ToolCall("c1", "f", '{"a": '),)),
        jobs.Message("tool", "4", call_id="c1"),
    )


def test_continuing_a_message_opens_no_new_turn():
    (chat,) = parse(CHAT, continue_final_message=True).task.prompts
    assert (chat.continue_final_message, chat.add_generation_prompt) == (True, False)
    both = refusal(CHAT, continue_final_message=True, add_generation_prompt=True)
    assert_names(both, "continue_final_message")


@pytest.mark.parametrize("path", BASES)
@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"model": None}, "model"),
        ({"temperature": "hot"}, "temperature"),
        ({"temperature": -0.1}, "temperature"),
        ({"top_p": 1.5}, "top_p"),
        ({"n": True}, "n"),
        ({"n": limits.MAX_N + 1}, "n"),
        ({"seed": 2**64}, "seed"),
        ({"seed": -(2**63) - 1}, "seed"),
        ({"max_tokens": -1}, "max_tokens"),
        ({"max_tokens": 1, "min_tokens": 2}, "min_tokens"),
        ({"logit_bias": {"x": 1}}, "logit_bias"),
        ({"logit_bias": {"-1": 1}}, "logit_bias"),
        ({"logit_bias": {"1": 101}}, "logit_bias"),
        ({"stop": ["a", ""]}, "stop[1]"),
        ({"stop": ["a"] * (limits.MAX_STOP_STRINGS + 1)}, "stop"),
        ({"stop": "a" * (limits.MAX_STOP_LENGTH + 1)}, "stop"),
        ({"stream_options": {"include_usage": 1}}, "stream_options.include_usage"),
        ({"stream": True, "prompt_logprobs": 1}, "prompt_logprobs"),
        ({"best_of": 2}, "best_of"),
        ({"temperature": 10**400}, "temperature"),
        ({"n": 10**30}, "n"),
        ({"response_format": {"type": "yaml"}}, "response_format.type"),
        ({"response_format": {"type": "json_schema"}}, "response_format.json_schema"),
        ({"structured_outputs": {"json": "{"}}, "structured_outputs.json"),
        ({"structured_outputs": {"choice": []}}, "structured_outputs.choice"),
        ({"structured_outputs": {"json": {}, "regex": "a"}}, "structured_outputs.regex"),
        ({"structured_outputs": {"structural_tag": "a"}}, "structured_outputs.structural_tag"),
        ({"deep": json.loads("[" * limits.MAX_DEPTH + "]" * limits.MAX_DEPTH)}, "deep"),
    ],
)
def test_bad_shared_field_is_named(path, fields, param):
    assert_names(refusal(path, **fields), param)


def saying(content):
    return {"messages": [*HELLO, {"role": "user", "content": content}]}


@pytest.mark.parametrize(
    ("path", "fields", "param"),
    [
        (CHAT, {"messages": []}, "messages"),
        (CHAT, {"messages": [{"content": "a"}]}, "messages[0].role"),
        (CHAT, {"messages": [{"role": "x" * 9999}]}, "messages[0].role"),
        (CHAT, saying(5), "messages[1].content"),
        (CHAT, saying([{"type": "text"}]), "messages[1].content[0].text"),
        (CHAT, saying([{"type": "image_url"}]), "messages[1].content[0].image_url"),
        (CHAT, saying([{"type": "input_audio"}]), "messages[1].content[0]"),
        (CHAT, saying([{"type": "file"}]), "messages[1].content[0]"),
        (CHAT, {"top_logprobs": 2}, "top_logprobs"),
        (CHAT, {"echo": True}, "echo"),
        (CHAT, {"tools": [{"type": "function"}]}, "tools[0].function"),
        (CHAT, {"tools": [{"type": "custom"}]}, "tools[0].type"),
        (CHAT, {"tool_choice": "required"}, "tool_choice"),
        (CHAT, {"tool_choice": {"function": {"name": "absent"}}}, "tool_choice"),
        (CHAT, {"tool_choice": {"type": "allowed_tools"}}, "tool_choice.allowed_tools"),
        (CHAT, {"thinking": {"type": "hard"}}, "thinking.type"),
        (CHAT, {"reasoning_effort": "high\n<|system|>"}, "reasoning_effort"),
        (TEXT, {"tools": [{"type": "function"}]}, "tools"),
        (TEXT, {"prompt": []}, "prompt"),
        (TEXT, {"prompt": [[]]}, "prompt[0]"),
        (TEXT, {"prompt": [1, "a"]}, "prompt"),
        (TEXT, {"prompt": [1, -1]}, "prompt[1]"),
        (TEXT, {"prompt": ["a"] * 9, "n": limits.MAX_N}, "prompt"),
        (TEXT, {"logprobs": limits.MAX_LOGPROBS + 1}, "logprobs"),
        ("/tokenize", {}, "prompt"),
        ("/tokenize", {"prompt": "a", "messages": HELLO}, "messages"),
        ("/detokenize", {"tokens": [2**40]}, "tokens[0]"),
        ("/apply-template", {}, "messages"),
    ],
)
def test_bad_field_of_one_api_is_named_in_a_short_message(path, fields, param):
    failure = refusal(path, **fields)
    assert_names(failure, param)
    assert len(failure.message) < 300


def test_unsupported_field_passes_only_with_a_neutral_value():
    def field(name, value):
        outer, _, inner = name.partition(".")
        return {outer: {inner: value} if inner else value}

    for name, neutrals in NEUTRAL_VALUES.items():
        assert_names(refusal(CHAT, **field(name, "something")), name)
        assert all(parse(CHAT, **field(name, value)) == parse(CHAT) for value in neutrals)
    assert parse(TEXT, n=3, best_of=3).task.n == 3


@pytest.mark.parametrize(
    ("body", "status", "cause"),
    [
        (b"", 400, "not valid JSON"),
        (b'{"temperature": NaN}', 400, "not valid JSON"),
        (b"[]", 400, "object"),
        (b'{"prompt": "\xff"}', 400, "'prompt': text must be valid UTF-8"),
        (b"\xff\xfe{\x00", 400, "UTF-8"),
        (b"[" * 100_000 + b"]" * 100_000, 400, "nested"),
        (b"[" + b"0," * limits.MAX_VALUES + b"0,0]", 413, "values"),
        (b"[" + b"[]," * limits.MAX_CONTAINERS + b"0]", 413, "arrays"),
    ],
    ids=["empty", "nan", "array", "latin-1", "utf-16", "deep", "values", "arrays"],
)
def test_body_that_cannot_be_read_says_why(body, status, cause):
    with pytest.raises(RequestError, match=cause) as caught:
        APIS[TEXT].parse(body)
    assert caught.value.event.status == status


def test_byte_order_mark_is_skipped():
    assert APIS[TEXT].parse(json.dumps(BASES[TEXT]).encode("utf-8-sig")) == parse(TEXT)


def test_salt_of_a_client_stays_inside_its_tenant():
    salts = [
        parse(CHAT, cache_salt=s).job("id", t).cache_salt for t in ("", "a") for s in ("", "a")
    ]
    assert salts[0] == ""
    assert len(set(salts)) == 4


VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=5),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(st.sampled_from(["role", "content", "type", "1"]), inner)
    ),
    max_leaves=6,
)
NAMES = [
    *ChoicesOptions.__struct_fields__,
    "messages",
    "prompt",
    "tokens",
    "logprobs",
    "max_tokens",
]
NAMES += ["tools", "tool_choice", "thinking", "response_format", "structured_outputs"]
NAMES += ["system", "output_config", "input", "text", "reasoning"]


@given(st.sampled_from(list(APIS)), st.dictionaries(st.sampled_from(NAMES), VALUES, max_size=2))
def test_any_value_makes_a_storable_job_or_a_refusal(path, fields):
    try:
        job = parse(path, **AGENT_BASES.get(path, {}) | fields).job("id")
    except RequestError as error:
        status = error.event.status
    else:
        assert jobs.decode_job(jobs.encode_job(job)) == job
        return
    assert status == 400
