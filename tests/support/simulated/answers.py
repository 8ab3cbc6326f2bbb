"""Requests for a simulated worker, and the tokens that its model answers them with."""

import json
import random

from tailrace.protocol.jobs import Chat, Constraint, Generate, Message, Sampling, Steering, Stopping
from tailrace.worker.jobs.constraints import build_matchers

_TEXT = (
    "The mill stands where the river leaves the hills, and its wheel has turned for two hundred "
    "years. Water comes along a channel from the weir, falls through the buckets, and runs back "
    "to the stream below the bridge. In a dry summer the miller works at night, when the pond has "
    "filled again. Farmers bring barley and wheat from the valley, wait in the yard, and talk "
    "about prices and the weather. A café has opened in the old stable, where visitors buy bread."
)
_WORDS = _TEXT.split()
_NAMES = ("Ada Moreno", "Tomasz Okafor", "Mei Lindqvist", "Rahul Brennan", "Ines Yamamoto")
_CITIES = ("Lisbon", "Nairobi", "Osaka", "Buenos Aires", "Tallinn", "Vancouver")
_FIELDS = {
    "name": {"type": "string"},
    "age": {"type": "integer"},
    "home_city": {"type": "string"},
    "status": {"enum": ["employed", "retired", "student"]},
    "verified": {"type": "boolean"},
    "summary": {"type": "string"},
}
_PERSON = {"properties": _FIELDS, "required": list(_FIELDS), "additionalProperties": False}
_PEOPLE = {"type": "array", "items": {"type": "object"} | _PERSON}

_GREEDY = Sampling(temperature=0.0)
_PENALTIES = Sampling(
    temperature=0.7, top_p=0.9, repetition_penalty=1.1, presence_penalty=0.5, frequency_penalty=0.2
)


def request(kind, number, max_tokens):
    """Prompts are equally long, and have only their template's start in common."""
    constraint = Constraint("json", _PEOPLE, "response_format") if kind == "json" else None
    return Generate(
        (Chat((Message("user", f"Question {number:06}. {_TEXT}"),)),),
        sampling=_PENALTIES if kind == "penalties" else _GREEDY,
        stopping=Stopping(max_tokens=max_tokens),
        steering=Steering(constraint=constraint),
    )


def answer(kind, job, model, length, seed):
    """So many tokens that `job` allows."""
    chance = random.Random(seed)
    if kind == "json":
        text = json.dumps([_person(chance) for _ in range(length // 30 + 1)], ensure_ascii=False)
        return _spell(text, build_matchers(job, model, {0: []})[0], model.tokenizer, length)
    if kind == "repetitive":
        sentences = [_words(chance, 12) for _ in range(4)]
        text = " ".join(chance.choices(sentences, k=length // 12 + 1))
    else:
        text = _words(chance, length)
    return model.tokenizer.encode(text, add_special_tokens=False)[:length]


def _words(chance, count):
    return " ".join(chance.choices(_WORDS, k=count))


def _person(chance):
    return {
        "name": chance.choice(_NAMES),
        "age": chance.randrange(18, 90),
        "home_city": chance.choice(_CITIES),
        "status": chance.choice(_FIELDS["status"]["enum"]),
        "verified": chance.random() < 0.5,
        "summary": _words(chance, chance.randrange(6, 18)),
    }


def _spell(text, matcher, tokenizer, length):
    """The tokenizer's own spelling, which must also be the one that the grammar forces."""
    tokens = tokenizer.encode(text, add_special_tokens=False)[:length]
    for token in tokens:
        assert matcher.mask()[token // 8] >> token % 8 & 1, tokenizer.piece(token)
        matcher.consume([token])
    return tokens
