"""Decoded tokens a second at 16 sequences, for each native family, against transformers' generate.

Each model is a random bfloat16 checkpoint of about 300M parameters. The two sides take turns of a
few steps, on the same number of threads. Prefill and the first decode step are not timed.

python -m benchmarks.families [FAMILY ...]
"""

from __future__ import annotations

import argparse
import logging
import random
import statistics
import tempfile
import time
import timeit

import structlog
import torch
import transformers
from torch.nn import functional

from tailrace.kernels.cpu.host import usable_cores
from tailrace.kernels.select import select_backend
from tailrace.worker.engine.build import build_engine
from tailrace.worker.models.checkpoint import Checkpoint
from tests.support.checkpoints import mean_and_spread
from tests.worker.engine.support import sequence

SEQUENCES, TURN = 16, 4
UNTIMED = 2  # Tokens: one from the prefill, and one from a step that warms up.

COMMON = {
    "vocab_size": 32000,
    "intermediate_size": 2816,
    "num_hidden_layers": 20,
    "num_attention_heads": 16,
    "num_key_value_heads": 4,
    "head_dim": 64,
    "max_position_embeddings": 4096,
    "bos_token_id": None,
    "eos_token_id": None,
    "pad_token_id": 0,
}
EXPERTS = {"num_hidden_layers": 8, "num_experts": 32, "num_experts_per_tok": 4}
# The heads of Qwen3.5-0.8B.
HYBRID = {
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 256,
    "linear_num_value_heads": 16,
}
HYBRID_EXPERTS = (
    HYBRID | EXPERTS | {"moe_intermediate_size": 192, "shared_expert_intermediate_size": 192}
)
FAMILIES = {
    "llama": {},
    "qwen2": {},
    "qwen3": {},
    "mistral": {"sliding_window": 128},
    "qwen3_moe": EXPERTS | {"moe_intermediate_size": 256},
    "qwen3_next": HYBRID_EXPERTS,
    "qwen3_5_text": HYBRID | {"num_hidden_layers": 12, "intermediate_size": 3328},
    "qwen3_5_moe_text": HYBRID_EXPERTS,
    "gpt_oss": {
        "num_hidden_layers": 8,
        "num_local_experts": 32,
        "intermediate_size": 256,
        "max_position_embeddings": 131072,
    },
    "zaya": {
        "num_hidden_layers": 10,
        "num_attention_heads": 8,
        "num_key_value_heads": 2,
        "head_dim": 128,
        "moe_intermediate_size": 512,
    },
}


def write_checkpoint(folder: str, family: str, hidden_size: int) -> None:
    fields = COMMON | FAMILIES[family] | {"hidden_size": hidden_size}
    with torch.device("meta"):
        config = transformers.AutoConfig.for_model(family, **fields)
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.to_empty(device="cpu").tie_weights()
    # Drawing every weight would take longer than the measurement. A prime length keeps rows apart.
    noise = torch.randn(1_000_003)
    for name, weight in model.state_dict().items():
        mean, spread = mean_and_spread(family, name, weight)
        values = (noise.roll(random.randrange(len(noise))) * spread + mean).bfloat16()
        for part in weight.view(-1).split(len(values)):
            part.copy_(values[: len(part)])
    model.save_pretrained(folder)


def faster_dtype() -> torch.dtype:
    """Without bfloat16 instructions, torch may multiply float32 faster."""

    def seconds(dtype: torch.dtype) -> float:
        x, weight = (torch.ones(rows, 1024, dtype=dtype) for rows in (SEQUENCES, 32768))
        return min(timeit.repeat(lambda: functional.linear(x, weight), number=1, repeat=3))

    return min(torch.bfloat16, torch.float32, key=seconds)


class Turns:
    """A streamer for `generate`, which it holds up every few tokens for the engine's turn."""

    def __init__(self, step) -> None:
        self.ours: list[float] = []
        self.theirs: list[float] = []
        self._step = step
        self._timed = -1 - UNTIMED  # The first call brings the prompt.
        self._started = 0.0

    def put(self, tokens: torch.Tensor) -> None:
        self._timed += 1
        if self._timed < 0 or self._timed % TURN:
            return
        if self._timed:
            self.theirs.append(self._stop())
            self._start()
            for _ in range(TURN):
                self._step()
            self.ours.append(self._stop())
        self._start()

    def end(self) -> None:
        pass

    def _start(self) -> None:
        time.sleep(0.05)  # The other side's threads spin for a while before they sleep.
        self._started = time.perf_counter()

    def _stop(self) -> float:
        return SEQUENCES * TURN / (time.perf_counter() - self._started)


def measure(folder: str, options: argparse.Namespace, their_dtype: torch.dtype) -> Turns:
    checkpoint = Checkpoint.open(folder)
    backend = select_backend(
        device="cpu",
        dtype="bfloat16",
        kernels=options.kernels,
        threads=options.threads,
        stored_dtype=checkpoint.dtype,
        shapes=checkpoint.shapes,
    )
    prompts = torch.randint(1, checkpoint.vocab_size, (SEQUENCES, options.prompt_tokens))
    new_tokens = UNTIMED + options.rounds * TURN
    engine, _ = build_engine(
        checkpoint,
        backend,
        kv_cache_size=2**31,
        max_sequences=SEQUENCES,
        max_step_tokens=prompts.numel(),
    )
    # With tokens to spare, so that none ends early if their prefills fall in different steps.
    sequences = [sequence(prompt, 2 * new_tokens) for prompt in prompts.tolist()]
    for added in sequences:
        engine.add(added)

    def step() -> None:
        engine.step()
        if error := next(filter(None, (each.controller.error for each in sequences)), None):
            raise error

    while min(each.generated for each in sequences) < UNTIMED:
        step()
    before = sum(each.generated for each in sequences)
    turns = Turns(step)
    transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=their_dtype).generate(
        prompts,
        attention_mask=torch.ones_like(prompts),
        do_sample=False,
        max_new_tokens=new_tokens,
        streamer=turns,
    )
    if sum(each.generated for each in sequences) - before != SEQUENCES * TURN * options.rounds:
        raise RuntimeError("Some steps did not decode every sequence, so the figures are void")
    return turns


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("families", nargs="*", metavar="FAMILY", help=", ".join(FAMILIES))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--prompt-tokens", type=int, default=8)
    parser.add_argument("--threads", type=int, default=usable_cores())
    parser.add_argument("--kernels", choices=["native", "reference"], default="native")
    parser.add_argument("--hidden-size", type=int, default=1024, help="64 makes a quick trial")
    options = parser.parse_args()
    if unknown := set(options.families) - set(FAMILIES):
        parser.error(f"no family is named {min(unknown)}; choose from {', '.join(FAMILIES)}")
    structlog.configure(wrapper_class=structlog.make_filtering_bound_logger(logging.WARNING))
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    torch.set_num_threads(options.threads)
    their_dtype = faster_dtype()
    print(f"{options.threads} threads; transformers in {their_dtype}; medians over the rounds\n")
    print("| Family | Parameters | Tailrace | transformers | Ratio | Ratio in each round |")
    print("| --- " * 6 + "|")
    for family in options.families or FAMILIES:
        with tempfile.TemporaryDirectory() as folder:
            write_checkpoint(folder, family, options.hidden_size)
            parameters = Checkpoint.open(folder).parameters
            turns = measure(folder, options, their_dtype)
        ratios = [ours / theirs for ours, theirs in zip(turns.ours, turns.theirs, strict=True)]
        print(
            f"| {family} | {parameters / 1e6:.0f}M | {statistics.median(turns.ours):.1f} "
            f"| {statistics.median(turns.theirs):.1f} | {statistics.median(ratios):.2f} "
            f"| {', '.join(f'{ratio:.2f}' for ratio in ratios)} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
