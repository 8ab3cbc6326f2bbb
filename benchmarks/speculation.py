"""Output tokens a second with drafts and without, in turns, through HTTP and Redis.

    python -m benchmarks.speculation
    python -m benchmarks.speculation --model HuggingFaceTB/SmolLM2-1.7B-Instruct \
        --draft-model HuggingFaceTB/SmolLM2-135M-Instruct --tokens 64

Other flags, such as `--quantize int8`, go to both workers. Speed is that of one stream, from its
first token to its last. The texts must be equal.
"""

from __future__ import annotations

import argparse
import statistics
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

from benchmarks.expert_cache import next_report
from tests.support.deployment import MODEL, Deployment
from tests.support.processes import RedisServer

CODE = '''\
def summarise(orders, threshold):
    """Group the orders by customer, and keep those who spent enough."""
    totals = {}
    for order in orders:
        if order.status == "cancelled":
            continue
        price = order.quantity * order.unit_price - order.discount
        totals[order.customer] = totals.get(order.customer, 0) + price
    kept = [(name, total) for name, total in totals.items() if total >= threshold]
    kept.sort(key=lambda pair: pair[1], reverse=True)
    for rank, (name, total) in enumerate(kept, start=1):
        print(f"{rank:>3}. {name:<20} {total:>10.2f}")
    return dict(kept)
'''
LETTER = """\
Dear Mrs Alder,

Thank you for your order of 12 March. The oak table and the four chairs will leave our workshop on
Monday, and the carrier expects to reach you before noon on Wednesday. Someone must be at home to
sign for them. Please keep the packing until you have looked at every piece, and tell us of any
damage within seven days. The wood has been oiled twice, and needs no more than a dry cloth during
its first year. We hope that the table will serve you well, Mrs Alder, and we look forward to
hearing from you again.
"""
CHAT = "<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n"
# Each answer is begun for the model, or the smallest would only talk about the task.
EDITS = [
    CHAT.format(f"Rename `orders` to `sales`. Change nothing else.\n\n```python\n{CODE}```")
    + '```python\ndef summarise(sales, threshold):\n    """Group the',
    CHAT.format(f"Rename `threshold` to `minimum`. Change nothing else.\n\n```python\n{CODE}```")
    + '```python\ndef summarise(orders, minimum):\n    """Group the',
    CHAT.format(f"Copy this letter, but address it to Mr Birch.\n\n{LETTER}")
    + "Dear Mr Birch,\n\nThank you for your",
]
PROSE = [
    CHAT.format("Explain at length how a water mill works, and why such mills went out of use."),
    CHAT.format("Write a long story about a lighthouse keeper who receives an unexpected letter."),
    CHAT.format("Describe in detail what a visitor should know before a first trip to Portugal."),
]
TASKS = {"edit": (EDITS, 0.0), "prose": (PROSE, 0.0), "sampled prose": (PROSE, 0.8)}


class Answer(NamedTuple):
    text: str
    speed: float


class Server:
    def __init__(self, deployment: Deployment, model: str, flags: list[str]) -> None:
        self._deployment = deployment
        self._gateway, worker = deployment.gateway(), deployment.worker(model, *flags)
        self._gateway.wait_ready()
        worker.wait_ready()

    def ask(self, prompt: str, temperature: float, tokens: int) -> Answer:
        *chunks, (ended, last) = (
            (time.perf_counter(), chunk)
            for chunk in self._gateway.client.completions.create(
                model=MODEL,
                prompt=prompt,
                temperature=temperature,
                seed=0,
                max_tokens=tokens,
                stream=True,
                stream_options={"include_usage": True},
            )
        )
        text = "".join(chunk.choices[0].text for _, chunk in chunks)
        return Answer(text, (last.usage.completion_tokens - 1) / (ended - chunks[0][0]))

    def counts(self) -> tuple[int, int]:
        report = next_report(self._deployment)
        return report["accepted_tokens"], report["drafted_tokens"]


def compare(plain: Server, drafting: Server, task: str, tokens: int) -> int:
    """Returns how many of the texts differ."""
    prompts, temperature = TASKS[task]
    before, pairs = drafting.counts(), []
    for turn, prompt in enumerate(prompts):
        order = (drafting, plain) if turn % 2 else (plain, drafting)
        answers = {server: server.ask(prompt, temperature, tokens) for server in order}
        pairs.append((answers[plain], answers[drafting]))
    accepted, drafted = (now - then for now, then in zip(drafting.counts(), before, strict=True))
    off, on = (statistics.median(one.speed for one in side) for side in zip(*pairs, strict=True))
    ratios = [fast.speed / slow.speed for slow, fast in pairs]
    print(
        f"  {task}: {off:.1f} tokens/s off, {on:.1f} on; ratio {statistics.median(ratios):.2f} "
        f"({min(ratios):.2f} to {max(ratios):.2f}); {accepted} of {drafted} drafted were accepted",
        flush=True,
    )
    return sum(slow.text != fast.text for slow, fast in pairs)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--draft-model", help="Unset, drafts come from prompt look-up.")
    parser.add_argument("--tokens", type=int, default=128)
    parser.add_argument("--threads", default="2")
    options, flags = parser.parse_known_args()
    flags += ["--threads", options.threads, "--kv-cache-size", "512MiB", "--max-model-len", "1024"]
    drafts = ["--speculate", "ngram"]
    if options.draft_model:
        drafts = ["--draft-model", options.draft_model]
    with (
        tempfile.TemporaryDirectory() as name,
        RedisServer(Path(name)) as redis,
        Deployment(Path(name), redis.url, "off") as off,
        Deployment(Path(name), redis.url, "on") as on,
    ):
        servers = Server(off, options.model, flags), Server(on, options.model, flags + drafts)
        for server in servers:
            server.ask("Once upon a time", 0.0, 16)
        print(options.model, *drafts)
        differing = sum(compare(*servers, task, options.tokens) for task in TASKS)
    if differing:
        raise SystemExit(f"{differing} of the texts differ")
    print("Every text is the same")


if __name__ == "__main__":
    main()
