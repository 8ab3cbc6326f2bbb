"""Fields of OpenAI's and others' that would change the answer, and that Tailrace lacks.

To ignore one would give a wrong answer in silence. Many clients send every field that they know,
though, so each is accepted while it is null or holds a value that asks for nothing.
"""

from __future__ import annotations

from collections.abc import Mapping

from tailrace.gateway.bodies import Json
from tailrace.protocol.errors import RequestError

Neutrals = Mapping[str, tuple[object, ...]]

NEUTRAL_VALUES: Neutrals = {
    "allowed_token_ids": ([],),
    "audio": (),
    "bad_words": ([],),
    "best_of": (1,),
    "chat_template": (),
    "documents": ([],),
    "function_call": ("none", "auto"),
    "functions": ([],),
    "guided_choice": ([],),
    "guided_grammar": (),
    "guided_json": (),
    "guided_regex": (),
    "image_data": ([],),
    "include_reasoning": (True,),
    "length_penalty": (1,),
    "logits_processors": ([],),
    "logprob_token_ids": ([],),
    "mm_processor_kwargs": ({},),
    "modalities": (["text"],),
    "parse_special": (True,),
    "prompt_embeds": (),
    "repetition_detection": (),
    "return_token_ids": (False,),
    "return_tokens_as_token_ids": (False,),
    "structural_tag": (),
    "suffix": ("",),
    "truncate_prompt_tokens": (),
    "use_beam_search": (False,),
    "verbosity": ("medium",),
    "vllm_xargs": ({},),
    "web_search_options": (),
}

# These work on a raw prompt only.
NEUTRAL_VALUES_IN_CHAT: Neutrals = {"add_special_tokens": (False,), "echo": (False,)}

# These need a chat template.
NEUTRAL_VALUES_IN_COMPLETIONS: Neutrals = {
    "reasoning_effort": (),
    "thinking_token_budget": (),
    "tool_choice": ("none", "auto"),
    "tools": ([],),
}


def unsupported(param: str, reason: str = "is not supported; leave it out") -> RequestError:
    return RequestError(f"'{param}' {reason}", param=param, code="unsupported_parameter")


def refuse_unsupported(fields: Json, table: Neutrals = NEUTRAL_VALUES) -> None:
    for name, value in fields.items():
        if name in table and value not in table[name]:
            # The best `n` of `n` are all of them.
            if name == "best_of" and value == fields.get("n"):
                continue
            raise unsupported(name)
