"""A scripted model, through real processes and the official SDKs, on all three APIs."""

import json
from dataclasses import dataclass

import anthropic
import openai
import pydantic
import pytest

from tests.support.deployment import MODEL, Deployment
from tests.support.scripted import scripted_checkpoint
from tests.worker.scripts import ANSWER, CITIES, CITY, HERMES, RAMBLING, SCRIPTS, THOUGHT

RESULTS = ["rain", "sun [result]"]


@dataclass
class Reply:
    reasoning: str
    text: str
    calls: list  # Of (id, name, arguments).
    end: str
    prompt_tokens: int
    cached_tokens: int
    history: list  # The reply as a client sends it back.


class ChatCompletions:
    ENDS = ("stop", "tool_calls", "length")

    def __init__(self, gateway):
        self.api = gateway.client.chat.completions

    def ask(self, messages, stream, max_tokens=200, budget=None):
        tools = [{"type": "function", "function": {"name": "weather", "parameters": CITY}}]
        request = {"model": MODEL, "messages": messages, "tools": tools, "max_tokens": max_tokens}
        if budget:
            request["extra_body"] = {"thinking": {"type": "enabled", "budget_tokens": budget}}
        if stream:
            with self.api.stream(**request, stream_options={"include_usage": True}) as events:
                reply = events.until_done().current_completion_snapshot
        else:
            reply = self.api.create(**request)
        (choice,), usage = reply.choices, reply.usage
        message = choice.message
        reasoning = getattr(message, "reasoning_content", None) or ""
        assert bool(usage.completion_tokens_details.reasoning_tokens) == bool(reasoning)
        return Reply(
            reasoning,
            message.content or "",
            [(x.id, x.function.name, x.function.arguments) for x in message.tool_calls or ()],
            choice.finish_reason,
            usage.prompt_tokens,
            usage.prompt_tokens_details.cached_tokens,
            [message.model_dump()],
        )

    def answers(self, results):
        return [{"role": "tool", "tool_call_id": id, "content": text} for id, text in results]


class Messages:
    ENDS = ("end_turn", "tool_use", "max_tokens")

    def __init__(self, gateway):
        self.api = anthropic.Anthropic(base_url=gateway.url, api_key="none", max_retries=0).messages

    def ask(self, messages, stream, max_tokens=200, budget=None):
        tools = [{"name": "weather", "input_schema": CITY}]
        request = {"model": MODEL, "messages": messages, "tools": tools, "max_tokens": max_tokens}
        if budget:
            request["thinking"] = {"type": "enabled", "budget_tokens": budget}
        if stream:
            with self.api.stream(**request) as events:
                reply = events.get_final_message()
        else:
            reply = self.api.create(**request)
        blocks, usage = reply.content, reply.usage
        return Reply(
            "".join(x.thinking for x in blocks if x.type == "thinking"),
            "".join(x.text for x in blocks if x.type == "text"),
            [(x.id, x.name, json.dumps(x.input)) for x in blocks if x.type == "tool_use"],
            reply.stop_reason,
            usage.input_tokens + usage.cache_read_input_tokens,
            usage.cache_read_input_tokens,
            [{"role": "assistant", "content": blocks}],
        )

    def answers(self, results):
        blocks = [{"type": "tool_result", "tool_use_id": id, "content": x} for id, x in results]
        return [{"role": "user", "content": blocks}]


class Responses:
    ENDS = ("completed", "completed", "incomplete")

    def __init__(self, gateway):
        self.api = gateway.client.responses

    def ask(self, messages, stream, max_tokens=200, budget=None):
        tools = [{"type": "function", "name": "weather", "parameters": CITY, "strict": False}]
        request = {"model": MODEL, "input": messages, "tools": tools, "store": False}
        if budget:
            request["extra_body"] = {"thinking_token_budget": budget}
        if stream:
            with self.api.stream(**request, max_output_tokens=max_tokens) as events:
                reply = list(events)[-1].response
        else:
            reply = self.api.create(**request, max_output_tokens=max_tokens)
        items, usage = reply.output, reply.usage
        thoughts = [x.content or x.summary for x in items if x.type == "reasoning"]
        assert bool(usage.output_tokens_details.reasoning_tokens) == bool(thoughts)
        return Reply(
            "".join(part.text for parts in thoughts for part in parts),
            reply.output_text,
            [(x.call_id, x.name, x.arguments) for x in items if x.type == "function_call"],
            reply.status,
            usage.input_tokens,
            usage.input_tokens_details.cached_tokens,
            [item.model_dump(exclude_none=True) for item in items],
        )

    def answers(self, results):
        return [{"type": "function_call_output", "call_id": id, "output": x} for id, x in results]


@pytest.fixture(scope="module")
def gateway(tmp_path_factory, redis_server):
    folder = tmp_path_factory.mktemp("agents")
    model = scripted_checkpoint(folder / "model", SCRIPTS, **HERMES)
    with Deployment(folder, redis_server.url, "agents") as deployment:
        worker = deployment.worker(
            model,
            *("--dtype", "float32", "--kv-cache-size", "16MiB", "--thinking-budget", 20),
            *("--default-sampling", '{"temperature": 0}'),
        )
        gateway = deployment.gateway("--expect-model", MODEL).wait_ready()
        worker.wait_ready()
        yield gateway


@pytest.fixture(params=[ChatCompletions, Messages, Responses])
def api(request, gateway):
    return request.param(gateway)


@pytest.fixture(params=[False, True], ids=["whole", "streamed"])
def stream(request):
    return request.param


def user(text):
    return [{"role": "user", "content": text}]


def test_agent_reasons_calls_twice_and_answers_from_the_cached_turn(api, stream):
    question = user(
        f"{type(api).__name__} {stream}: what is the weather in those two cities? [calls]"
    )
    first = api.ask(question, stream)
    assert (first.reasoning, first.text, first.end) == (THOUGHT, "", api.ENDS[1])
    ids, names, arguments = zip(*first.calls, strict=True)
    assert (len(set(ids)), names) == (2, ("weather", "weather"))
    assert list(map(json.loads, arguments)) == CITIES

    results = api.answers(zip(ids, RESULTS, strict=True))
    second = api.ask([*question, *first.history, *results], stream)
    assert (second.text, second.calls, second.end) == (ANSWER, [], api.ENDS[0])
    # The vocabulary spells a prompt in bytes, so its size shows that the past turn is in it.
    said = THOUGHT + "".join(json.dumps(city, ensure_ascii=False) for city in CITIES)
    assert second.prompt_tokens > first.prompt_tokens + len(said.encode()) + 2 * len('"weather"')
    assert first.cached_tokens < first.prompt_tokens - 32 < second.cached_tokens


def test_call_cut_by_max_tokens_is_reported_as_cut(api, stream):
    reply = api.ask(user("[long]"), stream, max_tokens=24)
    assert (reply.text, reply.end) == ("", api.ENDS[2])
    ((_, name, arguments),) = reply.calls
    assert name == "weather"
    if not isinstance(api, Messages):  # Its arguments are an object, whatever came.
        assert '{"city": "Llanfairpwllgwyngyllgogerychwyrndrobwll'.startswith(arguments)


def test_budget_closes_the_reasoning_and_the_answer_comes(api, stream):
    reply = api.ask(user("[ramble]"), stream, budget=6)
    assert RAMBLING.startswith(reply.reasoning)
    assert 0 < len(reply.reasoning) < 14
    assert (reply.text, reply.end) == ("Forty-two.", api.ENDS[0])


def test_budget_of_the_operator_applies_to_a_request_without_one(gateway):
    reply = ChatCompletions(gateway).ask(user("[ramble]"), stream=False)
    assert 14 < len(reply.reasoning) < len(RAMBLING)
    assert reply.text == "Forty-two."


def test_strict_call_by_name_is_parsed_by_the_sdk(gateway):
    class Switch(pydantic.BaseModel):
        on: bool

    reply = gateway.client.chat.completions.parse(
        model=MODEL,
        messages=user("[ramble]"),
        tools=[openai.pydantic_function_tool(Switch)],
        tool_choice={"type": "function", "function": {"name": "Switch"}},
        max_tokens=400,
    )
    (call,) = reply.choices[0].message.tool_calls
    assert isinstance(call.function.parsed_arguments, Switch)
    assert not reply.choices[0].message.content


def claude(gateway, stream, content, **fields):
    api = Messages(gateway).api
    request = {"model": MODEL, "messages": user(content)} | fields
    if not stream:
        return api.create(**request)
    with api.stream(**request) as events:
        return events.get_final_message()


def test_messages_without_tokens_only_fills_the_prefix_cache(gateway, stream):
    question = f"{stream}, and long enough to fill a few of the cache's pages. [plain]"
    warming = claude(gateway, stream, question, max_tokens=0)
    usage = warming.usage
    assert (warming.content, warming.stop_reason, usage.output_tokens) == ([], "max_tokens", 0)
    assert usage.input_tokens > 48
    assert claude(gateway, stream, question, max_tokens=5).usage.input_tokens <= 16


def test_messages_tells_a_full_context_from_max_tokens(gateway, stream):
    api, context = Messages(gateway).api, gateway.client.models.retrieve(MODEL).max_model_len
    bare = api.count_tokens(model=MODEL, messages=user("[plain]")).input_tokens
    question = "a" * (context - bare - 3) + "[plain]"
    for limit, reason in [(3, "max_tokens"), (4, "model_context_window_exceeded")]:
        reply = claude(gateway, stream, question, max_tokens=limit)
        assert (reply.stop_reason, reply.usage.output_tokens) == (reason, 3)
