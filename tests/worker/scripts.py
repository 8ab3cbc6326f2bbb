"""What a scripted model that speaks Hermes says, and the tools that it knows."""

import json

from tailrace.protocol.jobs import Tool

TEMPLATE = """\
{%- if tools %}<|im_start|>system
Tools: {{ tools | tojson }}
Call one as <tool_call>
{"name": NAME, "arguments": ARGUMENTS}
</tool_call><|im_end|>
{% endif %}
{%- for m in messages %}<|im_start|>{{ m.role }}
{% if m.reasoning_content %}<think>
{{ m.reasoning_content }}
</think>

{% endif %}{{ m.content }}
{%- for call in m.tool_calls or [] %}{{ '' if loop.first else '\\n' }}<tool_call>
{"name": "{{ call.function.name }}", "arguments": {{ call.function.arguments | tojson }}}
</tool_call>
{%- endfor %}<|im_end|>
{% endfor %}
{%- if add_generation_prompt %}<|im_start|>assistant
{% endif %}"""
HERMES = {
    "template": TEMPLATE,
    "special": ["<|im_start|>"],
    "added": ["<think>", "</think>", "<tool_call>", "</tool_call>"],
}

CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
WEATHER = Tool("weather", "Today's weather.", CITY)
SWITCH = Tool(
    "switch",
    parameters={
        "type": "object",
        "properties": {"lamp": {"enum": ["hall", "küche"]}, "on": {"type": "boolean"}},
        "required": ["lamp", "on"],
        "additionalProperties": False,
    },
    strict=True,
)

THOUGHT = "Two cities 🙂 need two calls."
CITIES = [{"city": "Zürich"}, {"city": "東京"}]
ANSWER = "Rain in Zürich, sun in 東京."
PLAIN = "One, two, three; four and five."
RAMBLING = "Hmm: 長い or 考え事, and on it goes, and further on, with no end in sight at all."


def hermes_call(name, arguments):
    call = json.dumps({"name": name, "arguments": arguments}, ensure_ascii=False)
    return f"<tool_call>\n{call}\n</tool_call>"


SCRIPTS = {
    "[plain]": PLAIN,
    "[calls]": f"<think>\n{THOUGHT}\n</think>\n\n"
    + "\n".join(hermes_call("weather", city) for city in CITIES),
    "[ramble]": [f"<think>\n{RAMBLING}\n</think>\n\n", "Forty-two."],
    "[broken]": "<tool_call>\nnot JSON\n</tool_call>\n" + hermes_call("unknown", {}),
    "[long]": hermes_call(
        "weather", {"city": "Llanfairpwllgwyngyllgogerychwyrndrobwllllantysilio"}
    ),
    "[turns]": "Bye.<|im_start|>user, are you there?",
    "[result]": ANSWER,
}
