"""The table of dialects. A new one is an entry here."""

from __future__ import annotations

from dataclasses import replace

from tailrace.worker.text.dialects.dialect import (
    BraceSyntax,
    CallSyntax,
    ChannelSyntax,
    Dialect,
    HeaderSyntax,
    KeywordSyntax,
    NamedCallSyntax,
    PairSyntax,
    ReasoningSyntax,
)

VERSION = 1
"""Raise it whenever the same tokens would give other events: a job's log is checked by replay."""

_THINK = ReasoningSyntax("<think>", "</think>")
_DEEPSEEK_TURNS = ("<｜User｜>", "<｜Assistant｜>", "<｜System｜>")


def _xml(name: str, signature: str, prefix: str = "", frame: str = "\n") -> Dialect:
    pairs = PairSyntax("<parameter=", ">", "</parameter>", frame, gap="\n")
    named = NamedCallSyntax("<function=", ">\n", "</function>", pairs, stands_alone=True)
    return Dialect(
        name,
        (signature,),
        CallSyntax(f"<{prefix}tool_call>\n", f"\n</{prefix}tool_call>", named, between="\n"),
        result=(f"<{prefix}tool_response>\n", f"\n</{prefix}tool_response>"),
    )


def _glm(name: str, signatures: tuple[str, ...], gap: str) -> Dialect:
    pairs = PairSyntax("<arg_key>", f"</arg_key>{gap}<arg_value>", "</arg_value>", gap=gap)
    return Dialect(
        name,
        signatures,
        CallSyntax(
            "<tool_call>", "</tool_call>", NamedCallSyntax(after=gap, arguments=pairs), between=gap
        ),
        result=(f"<tool_response>{gap}", f"{gap}</tool_response>"),
        thinking=replace(_THINK, gap=gap, lead=gap),
        stops=("<|observation|>",),
    )


def _deepseek3(
    name: str,
    signatures: tuple[str, ...],
    named: NamedCallSyntax,
    between: str = "",
    tool_prompt: str = "tools",
) -> Dialect:
    return Dialect(
        name,
        signatures,
        CallSyntax("<｜tool▁calls▁begin｜>", "<｜tool▁calls▁end｜>", named, between, grouped=True),
        result=("<｜tool▁output▁begin｜>", "<｜tool▁output▁end｜>"),
        thinking=_THINK,
        tool_prompt=tool_prompt,
        other_markers=(*_DEEPSEEK_TURNS, "<｜tool▁outputs▁begin｜>", "<｜tool▁outputs▁end｜>"),
    )


def _dsml(name: str, signature: str, tag: str, block: str, result: str = "tool_result") -> Dialect:
    pairs = PairSyntax(
        f'<{tag}parameter name="',
        '" string="true">',
        f"</{tag}parameter>",
        gap="\n",
        json_value='" string="false">',
    )
    named = NamedCallSyntax(f'<{tag}invoke name="', '">\n', f"</{tag}invoke>", pairs)
    return Dialect(
        name,
        (signature,),
        CallSyntax(f"<{tag}{block}>\n", f"\n</{tag}{block}>", named, "\n", grouped=True),
        result=(f"<{result}>", f"</{result}>"),
        thinking=_THINK,
        other_markers=(*_DEEPSEEK_TURNS, "<｜latest_reminder｜>", "｜DSML｜"),
    )


def _mistral(
    name: str, signature: str, *, writes_id: bool = False, listed: bool = False
) -> Dialect:
    named = NamedCallSyntax(after="[ARGS]", id_marker="[CALL_ID]", writes_id=writes_id)
    return Dialect(
        name,
        (signature,),
        CallSyntax("[TOOL_CALLS]", named=named, listed=listed),
        result=("[TOOL_RESULTS]", "[/TOOL_RESULTS]"),
        thinking=ReasoningSyntax("[THINK]", "[/THINK]"),
    )


# Dialects whose signatures a template holds are tried in this order, so the narrower come first.
_TABLE = (
    Dialect(
        "harmony",
        ("<|channel|>",),
        CallSyntax(
            "<|channel|>commentary to=functions.",
            "<|call|>",
            NamedCallSyntax(after=" <|constrain|>json<|message|>"),
            between="<|start|>assistant",
            single=True,
        ),
        result=("<|start|>functions to=assistant<|channel|>commentary<|message|>", "<|end|>"),
        thinking=ReasoningSyntax(
            "<|channel|>analysis<|message|>", "<|end|>", gap="<|start|>assistant"
        ),
        channels=ChannelSyntax(
            start="<|start|>",
            channel="<|channel|>",
            constrain="<|constrain|>",
            message="<|message|>",
            end="<|end|>",
            call="<|call|>",
            finish="<|return|>",
        ),
        stops=("<|call|>", "<|return|>"),
    ),
    Dialect(
        "gemma4",
        ("<|tool_call>",),
        CallSyntax(
            "<|tool_call>", "<tool_call|>", NamedCallSyntax("call:", arguments=BraceSyntax('<|"|>'))
        ),
        result=("<|tool_response>", "<tool_response|>"),
        thinking=ReasoningSyntax("<|channel>thought", "\n<channel|>"),
        stops=("<|tool_response>", "<turn|>"),
    ),
    _dsml("deepseek-v3.2", "｜DSML｜function_calls", "｜DSML｜", "function_calls", "result"),
    _dsml("deepseek-v4.1", "｜DSML｜ calls", "｜DSML｜ ", "calls"),
    _dsml("deepseek-v4", "｜DSML｜", "｜DSML｜", "tool_calls"),
    _deepseek3(
        "deepseek-v3",
        ("'```' + '<｜tool▁call▁end｜>", "```<｜tool▁call▁end｜>"),
        NamedCallSyntax(
            "<｜tool▁call▁begin｜>function<｜tool▁sep｜>", "\n```json\n", "\n```<｜tool▁call▁end｜>"
        ),
        between="\n",
    ),
    _deepseek3(
        "deepseek-v3.1",
        ("<｜tool▁calls▁begin｜>",),
        NamedCallSyntax("<｜tool▁call▁begin｜>", "<｜tool▁sep｜>", "<｜tool▁call▁end｜>"),
        tool_prompt="tools_deepseek_v31",
    ),
    Dialect(
        "kimi-k2",
        ("<|tool_calls_section_begin|>",),
        CallSyntax(
            "<|tool_calls_section_begin|>",
            "<|tool_calls_section_end|>",
            NamedCallSyntax(
                "<|tool_call_begin|>",
                "<|tool_call_argument_begin|>",
                "<|tool_call_end|>",
                namespace="functions.",
            ),
            grouped=True,
        ),
        result=("## Return of\n", ""),
        thinking=_THINK,
        sorts_tools=True,
        stops=("<|im_end|>",),
    ),
    Dialect(
        "minimax-m2",
        ("<minimax:tool_call>",),
        CallSyntax(
            "<minimax:tool_call>\n",
            "\n</minimax:tool_call>",
            NamedCallSyntax(
                '<invoke name="',
                '">\n',
                "</invoke>",
                PairSyntax('<parameter name="', '">', "</parameter>", gap="\n"),
            ),
            between="\n",
            grouped=True,
        ),
        result=("<response>", "</response>"),
        stops=("[e~[",),
        stale_stop_ids=(2,),  # A config class's default, saved in the NVFP4 releases.
    ),
    Dialect(
        "nemotron",
        ("<TOOLCALL>",),
        CallSyntax("<TOOLCALL>", "</TOOLCALL>", between="\n", listed=True),
        result=("<TOOL_RESPONSE>[", "]</TOOL_RESPONSE>"),
        thinking=ReasoningSyntax("<think>", "\n</think>", gap="\n\n", skipped="<think></think>"),
        stops=("<SPECIAL_12>",),
    ),
    _xml("zaya", "<zyphra_tool_call>", "zyphra_"),
    replace(_xml("mimo", "_1>value_1</parameter>", frame=""), thinking=_THINK),
    _xml("qwen-xml", "<parameter="),
    _glm("glm-4.5", ("</arg_key>\n<arg_value>", "</arg_key>\\n<arg_value>"), "\n"),
    _glm("glm", ("<arg_key>",), ""),
    _mistral("mistral-call-id", "[CALL_ID]", writes_id=True),
    _mistral("mistral", "[ARGS]"),
    _mistral("mistral-list", "[TOOL_CALLS]", listed=True),
    Dialect(
        "smollm2",
        ("named SmolLM, trained by Hugging Face<|im_end|>", "<tool_call>["),
        CallSyntax("<tool_call>", "</tool_call>", listed=True),
        tool_prompt="tools_smollm2",
        # Its tool prompt allows nothing but calls, so without this an agent's loop never ends.
        after_results=(
            "\nIf these results answer the question, reply in plain words, with no tool call."
        ),
        reasons=False,
    ),
    Dialect(
        "hermes", ("<tool_call>",), CallSyntax("<tool_call>\n", "\n</tool_call>", between="\n")
    ),
    Dialect(
        "llama3",
        ('"parameters": dictionary of argument name', "<|python_tag|>"),
        CallSyntax(
            "<|python_tag|>", between="; ", arguments_key="parameters", unmarked=True, single=True
        ),
        result=("", ""),
        reasons=False,
        stops=("<|eom_id|>", "<|eot_id|>"),
    ),
    Dialect(
        "lfm2",
        ("<|tool_call_start|>", "<|tool_list_start|>", "List of tools: ["),
        CallSyntax(
            "<|tool_call_start|>",
            "<|tool_call_end|>",
            NamedCallSyntax(after="(", end=")", arguments=KeywordSyntax(python=True)),
            listed=True,
        ),
        result=("<|tool_response_start|>", "<|tool_response_end|>"),
        thinking=_THINK,
    ),
    Dialect(
        "olmo3",
        ("<function_calls>",),
        CallSyntax(
            "<function_calls>",
            "</function_calls>",
            NamedCallSyntax(after="(", end=")", arguments=KeywordSyntax()),
            between="\n",
            grouped=True,
        ),
    ),
    Dialect(
        "muse",
        ("<atem:function_calls>",),
        CallSyntax(
            "<atem:function_calls>\n",
            "\n</atem:function_calls>",
            NamedCallSyntax(
                '<atem:invoke name="',
                '">\n',
                "</atem:invoke>",
                PairSyntax('<atem:parameter name="', '">', "</atem:parameter>", gap="\n"),
            ),
            between="<|eom|><|start|>assistant",
        ),
        result=("<tool_output>\n", "\n</tool_output>"),
        thinking=ReasoningSyntax(" to=self<|message|>", "<|eom|>", gap="<|start|>assistant"),
        headers=HeaderSyntax(
            " to=user<|message|>", " to=commentary<|message|>", " to=", "<|message|>"
        ),
        stops=("<|eot|>",),
    ),
    Dialect(
        "inkling",
        ("<|content_invoke_tool_json|>",),
        CallSyntax(
            "<|content_invoke_tool_json|>",
            between="<|end_message|><|message_model|>",
            arguments_key="args",
            compact=True,
        ),
        thinking=ReasoningSyntax(
            "<|content_thinking|>", "<|end_message|>", gap="<|message_model|>"
        ),
        headers=HeaderSyntax("<|content_text|>", "<|content_text|>"),
        stops=("<|content_model_end_sampling|>",),
    ),
)
DIALECTS = {dialect.name: dialect for dialect in _TABLE}
