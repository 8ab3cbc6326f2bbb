"""The targets of speed, measured through HTTP on random weights, with a profile of each load."""

import asyncio
import contextlib
import itertools
import re
import statistics
import time
from concurrent.futures import Future, wait
from dataclasses import replace
from typing import NamedTuple

import uvloop

from tailrace.cli.bench.measure import BenchTarget, measure
from tailrace.cli.bench.workloads import WORKLOADS, Workload, words
from tests.support.card import shapes
from tests.support.card.profiler import Profiler, summary
from tests.support.card.report import abridged
from tests.support.card.runner import Server, complete, module

_BANDWIDTH = {"H100": 0.7, "H200": 1.0}
_PATIENCE = 60  # Seconds for which a server may be silent.
_FIGURES = {
    "ms a token": "inter_token_mean_ms",
    "tokens/s": "tokens_per_second",
    "ms to the first token": "first_token_p50_ms",
}
_OF_FREE_TEXT = "% of free text"
_PERSON = [
    {"type": "string", "maxLength": 30},
    {"type": "integer", "minimum": 0, "maximum": 99},
    {"type": "string", "maxLength": 30},
    {"type": "boolean"},
]
_PEOPLE = {
    "type": "array",
    "minItems": 50,  # Longer than any answer.
    "items": {
        "type": "object",
        "properties": dict(zip(shapes.FIELDS, _PERSON, strict=True)),
        "required": shapes.FIELDS,
        "additionalProperties": False,
    },
}


class Target(NamedTuple):
    load: Workload
    unit: str
    goals: dict[str, float]  # By the card for which each was set.
    rounds: int = 3
    traced: tuple[int, int] = (20, 40)  # The steps to let pass, and those to profile.

    def goal(self, card):
        """Decoding is bound by bandwidth, so on another card it is scaled by that."""
        kind = next((kind for kind in _BANDWIDTH if kind in card), None)
        set_for, goal = next(iter(self.goals.items()))
        if kind is None or kind in self.goals:
            return self.goals.get(kind, goal)
        ratio = _BANDWIDTH[kind] / _BANDWIDTH[set_for]
        return goal * {"tokens/s": ratio, "ms a token": 1 / ratio}.get(self.unit, 1)

    def is_met(self, figure, card):
        goal = self.goal(card)
        return figure <= goal if self.unit.startswith("ms") else figure >= goal


class Served(NamedTuple):
    shape: str
    flags: str
    targets: list[Target]


class _Started(NamedTuple):
    served: Served
    server: Server
    profiler: Profiler
    ready: Future


_FOUR = Workload(name="4 clients", clients=4, requests=1, output_tokens=256)
_SATURATED = Workload(name="saturated", clients=384, requests=1, new_words=1000, output_tokens=1000)
_JSON = Workload(name="16 streams under a JSON Schema", clients=16, requests=1, output_tokens=256)
_SMALL = "--max-model-len 4096 --max-sequences 64 --kv-cache-size"
# Those that set the size of their cache share the card, so that they can start side by side.
SERVERS = {
    "qwen": Served("Qwen3-8B", f"{_SMALL} 2GiB", [Target(_FOUR, "ms a token", {"H100": 6.3})]),
    "qwen-fp8": Served(
        "Qwen3-8B", f"{_SMALL} 2GiB --quantize fp8", [Target(_FOUR, "ms a token", {"H100": 4.5})]
    ),
    "smol": Served(
        "SmolLM2-1.7B",
        f"{_SMALL} 8GiB",
        [
            Target(WORKLOADS["single"], "tokens/s", {"H200": 650}),
            Target(WORKLOADS["batch"], "tokens/s", {"H200": 7000}),
            Target(WORKLOADS["prefill"], "ms to the first token", {"H200": 22}, traced=(0, 16)),
            Target(WORKLOADS["agent"], "tokens/s", {"H200": 1400}),
            Target(_JSON, _OF_FREE_TEXT, {"H200": 90}),
        ],
    ),
    "llama-fp8": Served(
        "Llama-3.1-8B",
        "--max-model-len 4096 --max-sequences 384 --stream-interval 0.25 "
        "--quantize fp8 --kv-cache-dtype fp8",
        [Target(_SATURATED, "tokens/s", {"H100": 16742, "H200": 19518}, 1, (100, 20))],
    ),
}


COPIES, _COPIED_SHAPE = "copies", "SmolLM2-1.7B"
NAMES = [*SERVERS, COPIES]


def measure_all(runner, names):
    names = names or NAMES
    chosen = [SERVERS[name] for name in names if name != COPIES]
    models = {
        shape: runner.submit(shapes.write, runner.folder(), shape, runner.toy)
        for shape in {served.shape for served in chosen}
        | ({_COPIED_SHAPE} if COPIES in names else set())
    }
    sharing = [served for served in chosen if "--kv-cache-size" in served.flags]
    for group in [sharing, *([served] for served in chosen if served not in sharing)]:
        with contextlib.ExitStack() as stack:
            started = []
            for served in group:
                with runner.going_on(f"{served.shape} {served.flags}"):
                    profiler, model = Profiler(runner.folder()), models[served.shape].result()
                    # The worker holds the interpreter while it saves a trace.
                    flags = f"{served.flags} --lease 60" + " --kv-cache-size 64MiB" * runner.toy
                    server = Server(runner, served.shape, model, flags, **profiler.env)
                    stack.enter_context(server)
                    ready = runner.submit(server.wait, spared=runner.left / 4)
                    started.append(_Started(served, server, profiler, ready))
            wait([*(each.ready for each in started), *models.values()])  # They would slow the rest.
            # Profiles come last, since the profiler slows a process for good.
            for check, each in itertools.product([_measure, _profile], started):
                for target in each.served.targets:
                    title = f"{'Profile of ' * (check is _profile)}{_title(each.served, target)}"
                    with runner.going_on(title):
                        notes = each.ready.result()
                        verdict, _, table = check(runner, each, target).partition("\n")
                        note = f"{verdict} {notes}" if check is _measure else verdict
                        runner.report.add(title, table, True, note, success="measured")
        if group is sharing and COPIES in names:  # Its kernels are compiled by now.
            _measure_copies(runner, models[_COPIED_SHAPE])


def _measure_copies(runner, model):
    with runner.going_on(title := f"{_COPIED_SHAPE}, copies of the host tier"):
        command = module("tests.support.card.copies", model.result(), runner.device)
        passed, output = runner.run(command, runner.left / 2)
        verdict = "".join(re.findall(r"^At least .*", output, re.MULTILINE))
        runner.report.add(title, abridged(output, 40), passed, verdict, success="measured")


def _title(served, target):
    return f"{served.shape}{' in FP8' * ('fp8' in served.flags)}, {target.load.name}"


def _measure(runner, started, target):
    server = started.server
    _run(runner, server, target, _shortened(target.load, 8), seed=0)  # Warms it up.
    seeds = range(1, 2 if runner.toy else target.rounds + 1)
    figure = statistics.median(_figure(runner, server, target, seed) for seed in seeds)
    met = "met" if target.is_met(figure, runner.card) else "MISSED"
    goal = target.goal(runner.card)
    return f"{figure:,.2f} {target.unit}; the target of {goal:,.5g} is {met}."


def _figure(runner, server, target, seed):
    result = _run(runner, server, target, target.load, seed)
    if target.unit == _OF_FREE_TEXT:
        return 100 * result / _unstreamed(runner, server, _sized(runner, target.load), -seed)
    return getattr(result, _FIGURES[target.unit])


def _profile(runner, started, target):
    server, profiler = started.server, started.profiler
    skipped, steps = (1, 2) if runner.toy else target.traced
    profiler.ask(skipped, steps)
    for seed in range(100, 110):
        _run(runner, server, target, _shortened(target.load, 2 * (skipped + steps)), seed)
        if events := profiler.trace():
            return summary(events, steps, runner.device)
    raise TimeoutError("the worker wrote no trace")


def _shortened(load, tokens):
    return replace(load, output_tokens=min(load.output_tokens, tokens))


def _sized(runner, load):
    toy = {"clients": 2, "requests": 2, "new_words": 8, "output_tokens": 8, "shared_words": 16}
    changes = {name: min(getattr(load, name), most) for name, most in toy.items()}
    return replace(load, **changes) if runner.toy else load


def _run(runner, server, target, load, seed):
    load = _sized(runner, load)
    if target.unit == _OF_FREE_TEXT:
        return _unstreamed(runner, server, load, seed, structured_outputs={"json": _PEOPLE})
    bench = BenchTarget("tailrace", f"{server.url}/v1", Server.NAME, timeout=_PATIENCE)
    return uvloop.run(asyncio.wait_for(measure(bench, load, seed), runner.left))


def _unstreamed(runner, server, load, seed, **more):
    """Tokens a second. `tailrace bench` sends no schema."""

    def tokens(client):
        request = server.url, words(load.new_words, seed, client), load.output_tokens
        reply = complete(*request, min(_PATIENCE, runner.left), ignore_eos=True, **more)
        return reply["usage"]["completion_tokens"]

    started = time.perf_counter()
    replies = [runner.submit(tokens, client) for client in range(load.clients)]
    return sum(reply.result() for reply in replies) / (time.perf_counter() - started)
