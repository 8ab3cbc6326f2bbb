"""Byte-level tokenizers for each dialect, and a way to read text as a model's output."""

import functools
import json
from dataclasses import dataclass, field

import tokenizers
from tokenizers import AddedToken, decoders, models, pre_tokenizers

from tailrace.protocol.events import Accepted, Arguments, CallEnd, CallStart, Reasoning, Text
from tailrace.protocol.jobs import Reporting, Sampling, Steering, Stopping, Tool
from tailrace.worker.text.dialects.table import DIALECTS
from tailrace.worker.text.parsing.reader import OutputReader
from tailrace.worker.text.tokenizer.tokenizer import PieceDecoder, Tokenizer

KINDS = ["special", "added", "text"]  # What a dialect's markers are to its tokenizer.
TURN, EOS = "<|turn|>", "<|eos|>"
PROPERTIES = {"s": {"type": "string"}, "n": {"type": "integer"}}
TOOLS = (Tool("f", parameters={"type": "object", "properties": PROPERTIES}), Tool("f.g"))


@functools.cache
def tokenizer_for(name, kind="text"):
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = tokenizers.Tokenizer(models.BPE({x: id for id, x in enumerate(alphabet)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens([TURN, EOS])
    # As in real vocabularies, the inner tags of XML dialects are never tokens.
    markers = [x for x in DIALECTS[name].markers if x == "｜DSML｜" or "DSML" not in x]
    markers = [x for x in markers if "function" not in x and "parameter" not in x]
    if kind != "text":
        add = backend.add_special_tokens if kind == "special" else backend.add_tokens
        add([AddedToken(marker, normalized=False) for marker in markers])
    decoder = PieceDecoder()
    decoder.add_step(json.loads(backend.decoder.__getstate__()))
    return Tokenizer(backend, decoder, {"eos_token": EOS}, "")


def encode(tokenizer, text):
    return tokenizer.encode(text, add_special_tokens=False)


def spell(tokenizer, text):
    """One token a byte, even where the text spells a longer one."""
    return [id for character in text for id in encode(tokenizer, character)]


def job_for(tokenizer, *, prompt="", tools=TOOLS, stop=(), parses=True, **steering):
    return Accepted(
        (tuple(encode(tokenizer, f"{TURN}assistant\n{prompt}")),),
        2,
        Sampling(),
        Stopping(strings=stop),
        Reporting(),
        "",
        10**6,
        is_chat=True,
        parses=parses,
        tools=tools,
        steering=Steering(**steering),
    )


@dataclass
class Result:
    reasoning: str = ""
    content: str = ""
    calls: list = field(default_factory=list)  # Of [name, arguments].
    open: bool = False
    malformed: int = 0
    undeclared: int = 0

    @property
    def decoded(self):
        return [(name, json.loads(arguments)) for name, arguments in self.calls]


def gather(events, counts):
    """Also checks that the events come in an order that a client can follow."""
    result = Result(malformed=counts.malformed, undeclared=counts.undeclared)
    for event in events:
        assert result.open == isinstance(event, Arguments | CallEnd)
        assert getattr(event, "text", "x").encode()
        match event:
            case Reasoning(text=text):
                result.reasoning += text
            case Text(text=text):
                result.content += text
            case CallStart(index=index, name=name):
                assert index == len(result.calls)
                result.calls.append([name, ""])
                result.open = True
            case Arguments(index=index, text=text):
                result.calls[index][1] += text
            case CallEnd():
                result.open = False
    assert counts.calls == len(result.calls) - result.open
    return result


def start(name, kind="text", **options):
    tokenizer = tokenizer_for(name, kind)
    job = job_for(tokenizer, **options)
    return OutputReader(DIALECTS[name], tokenizer, job, choice=0, job_id="job")


def read(name, output, kind="text", *, cut_off=False, **options):
    """`output` is text or token ids."""
    reader = start(name, kind, **options)
    ids = encode(tokenizer_for(name, kind), output) if isinstance(output, str) else output
    events = [event for id in ids for event in reader.push(id, True)]
    return gather(events + reader.close(cut_off), reader.sink)
