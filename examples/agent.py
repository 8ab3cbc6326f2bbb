"""An agent's loop on OpenAI's SDK: the model calls a tool, reads the result, and answers."""

import argparse
import json
import os

from openai import OpenAI

MOST_ROUNDS = 5
LENGTHS = {"Nile": 6650, "Rhine": 1230, "Mekong": 4350}
TOOL = {
    "type": "function",
    "function": {
        "name": "river_length",
        "description": "Look up the length of a river.",
        "strict": True,  # The arguments always fit the schema, so they need no checking.
        "parameters": {
            "type": "object",
            "properties": {"river": {"type": "string", "enum": list(LENGTHS)}},
            "required": ["river"],
            "additionalProperties": False,
        },
    },
}


def river_length(river):
    return f"The {river} is {LENGTHS[river]} km long."


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("question", nargs="?", default="How long is the Rhine?")
parser.add_argument("--url", default=os.environ.get("TAILRACE_URL", "http://127.0.0.1:8000"))
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
parser.add_argument("--auto", action="store_true", help="let the model decide when to call")
options = parser.parse_args()

# The default model is not trained for tools, so it is told when to call and when to answer. Either
# way the last round allows no call, which makes the loop end.
rounds = ["auto"] * MOST_ROUNDS if options.auto else ["required"]
client = OpenAI(base_url=f"{options.url}/v1", api_key="none")
messages = [{"role": "user", "content": options.question}]
for tool_choice in [*rounds, "none"]:
    (choice,) = client.chat.completions.create(
        model=options.model,
        messages=messages,
        tools=[TOOL],
        tool_choice=tool_choice,
        parallel_tool_calls=options.auto,
        temperature=None if options.auto else 0,
        max_tokens=2000 if options.auto else 60,
    ).choices
    if choice.finish_reason != "tool_calls":
        break
    messages.append(choice.message)  # With its reasoning, if it has any.
    for call in choice.message.tool_calls:
        result = river_length(**json.loads(call.function.arguments))
        print(f"Call:   {call.function.name}({call.function.arguments})\nResult: {result}")
        messages.append({"role": "tool", "tool_call_id": call.id, "content": result})

print(f"Answer: {choice.message.content}")
if choice.finish_reason == "length":
    raise SystemExit("The answer was cut off at max_tokens.")
