"""The loads, and the prompts that they send."""

from __future__ import annotations

import random
from dataclasses import dataclass

# With a space before it, each is one token of SmolLM2's, so a prompt needs no tokenizer.
_VOCABULARY = """
    river stone bridge mill wheel field road hill tree leaf rain snow wind cloud sun moon star sky
    sea lake boat ship port town farm barn horse bird fish dog cat sheep corn bread milk salt tea
    fire wood iron glass paper wall roof floor table chair bed lamp clock key box bag coat hat shoe
    red green blue white black brown warm cold dry wet deep wide slow fast soft hard dark light
    heavy quiet clean full empty short walk turn carry build open close bring send read write speak
    sing sleep eat drink grow fall rise stand sit wait watch count draw cut pull push hold follow
    north south east west spring summer winter evening today often never always again soon here
    under over near between through before after above below inside against along around behind
"""
WORDS = _VOCABULARY.split()


@dataclass(frozen=True, kw_only=True)
class Workload:
    """A load of clients, each of which sends its next request as soon as its last has ended."""

    name: str
    clients: int
    requests: int  # For each client.
    new_words: int = 128
    output_tokens: int = 128
    shared_words: int = 0  # Begin every client's prompts.
    multi_turn: bool = False  # A prompt begins with the client's last prompt and its answer.


WORKLOADS = {
    workload.name: workload
    for workload in (
        Workload(name="single", clients=1, requests=4),
        Workload(name="batch", clients=16, requests=2),
        Workload(name="prefill", clients=1, requests=4, new_words=2048, output_tokens=8),
        Workload(
            name="agent",
            clients=4,
            requests=6,
            new_words=100,
            output_tokens=32,
            shared_words=1500,
            multi_turn=True,
        ),
    )
}
WARM_UP = Workload(name="warm-up", clients=1, requests=1, new_words=32, output_tokens=8)
SWEEP = "sweep"


def sweep_point(clients: int) -> Workload:
    return Workload(name=f"{SWEEP}-{clients}", clients=clients, requests=2)


def words(count: int, *seed: object) -> str:
    chosen = random.Random(repr(seed)).choices(WORDS, k=count)
    return "".join(" " + word for word in chosen)
