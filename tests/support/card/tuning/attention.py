"""Paged attention: how short spans' contexts are split, and FA3 against FA2 for prompts."""

from dataclasses import replace
from functools import cache, partial

import torch

from tailrace.kernels.cuda.attention import AttentionOptions, AttentionPlanner
from tailrace.kernels.cuda.backend import import_flashinfer
from tailrace.kernels.cuda.decode import FEW, MANY, DecodeAttention
from tailrace.kernels.cuda.graphs import BATCH_SIZES
from tailrace.kernels.cuda.launch import Card, blocks
from tailrace.kernels.cuda.page_tables import PageTable
from tailrace.kernels.cuda.tables import Spans
from tailrace.kernels.interface.state import Cache, PagedKV, SequenceMetadata
from tailrace.kernels.reference.attention import FP8

PAGE = 16
SHAPES = {"Qwen3-8B": PagedKV(32, 8, 128, 128**-0.5), "SmolLM2-1.7B": PagedKV(32, 32, 64, 0.125)}
DEFAULT = AttentionOptions()
TILES = [FEW, FEW._replace(least_chunk=128), MANY._replace(per_sm=2), MANY]
TILES += [MANY._replace(stages=2), MANY._replace(per_sm=16), MANY._replace(key_bytes=4096, warps=1)]
# The context and the new tokens of each span.
SHORT = {
    "4 at 1k": [(1000, 1)] * 4,
    "384 at 1.5k": [(1400 + index % 200, 1) for index in range(384)],
    "255 at 500 and one at 128k": [(500, 1)] * 255 + [(128_000, 1)],
    "1 at 1k": [(1000, 1)],
    "16 at 2k": [(2000, 1)] * 16,
    "32 at 2k": [(2000, 1)] * 32,
    "64 from 100 to 8k": [(100 + 125 * index, 1) for index in range(64)],
    "16 drafts of 5 at 4k": [(4000, 5)] * 16,
    "one run of 32 among 15 at 4k": [(4000, 32)] + [(4000, 1)] * 15,
}
PROMPTS = {
    "2,048": [(0, 2048)],
    "8 of 1,000": [(0, 1000)] * 8,
    **{f"{new} after {old}": [(old, new)] for new in (100, 250, 500) for old in (0, 4000, 32_000)},
}


class Step:
    """Spans on scattered pages of random keys and values."""

    def __init__(self, trial, shape, parts, in_fp8=False):
        counts = [blocks(start + length, PAGE) for start, length in parts]
        tables = torch.randperm(sum(counts)).split(counts)
        pairs = zip(parts, tables, strict=True)
        self.spans = Spans([SequenceMetadata(*part, own.tolist()) for part, own in pairs])
        self.lists = PageTable(shape, PAGE, trial.device, sum(counts), keeps=False).update(
            self.spans
        )
        data = trial.random(sum(counts), 2, PAGE, shape.kv_heads, shape.head_dim)
        scales = torch.ones_like(data[..., 0], dtype=torch.float32)
        self.cache = Cache(shape, data.to(FP8), scales) if in_fp8 else Cache(shape, data)
        self.q = trial.random(self.spans.tokens, shape.heads, shape.head_dim)

    def plan_short(self, tile):
        size = min(size for size in BATCH_SIZES if size >= self.spans.tokens)
        stored = self.cache.shape, self.lists.pages, PAGE, self.cache.data.dtype
        return DecodeAttention(*stored, size, Card.of(self.q.device), tile).plan(
            size, self.spans, self.lists, len(self.spans)
        )

    def choice(self, plan):
        """Plans at its first call, which is not timed, so that a failure is that choice's alone."""
        planned, out = cache(plan), torch.zeros_like(self.q)

        def run():
            planned().run(self.q, self.cache, out, None)
            return out

        return run


def tune(trial):
    shapes = trial.sizes(SHAPES, toy={"toy": PagedKV(2, 1, 64, 0.125)})
    cases = [(model, False) for model in shapes] + [(next(iter(shapes)), True)]
    for model, in_fp8 in cases:
        dtypes = trial.dtype, FP8 if in_fp8 else trial.dtype
        planner = AttentionPlanner(import_flashinfer(), trial.device, *dtypes, PAGE)
        title, step = model + " in FP8" * in_fp8, partial(Step, trial, shapes[model], in_fp8=in_fp8)
        for name, parts in trial.sizes(SHORT, toy={"toy": [(150, 1), (3, 2)]}).items():
            short_spans(trial, planner, f"{title}, {name}", step(parts))
        for name, parts in trial.sizes(PROMPTS, toy={"toy": [(5, 40)]}).items():
            prompts(trial, planner, f"{title}, prompts: {name}", step(parts))


def short_spans(trial, planner, case, step):
    plans = {"default": partial(step.plan_short, None)}
    plans |= {str(tuple(x)): partial(step.plan_short, x) for x in trial.sizes(TILES, toy=[])}
    plans["FlashInfer"] = partial(
        planner.prompts, step.cache.shape, step.spans, step.lists, 0, DEFAULT
    )
    choices = {name: step.choice(each) for name, each in plans.items()}
    trial.compare(case, choices, bytes=step.cache.data.nbytes)


def prompts(trial, planner, case, step):
    shape, spans = step.cache.shape, step.spans
    hopper = replace(DEFAULT, fa3=frozenset([shape]))
    options = {"default": hopper, "FA2": DEFAULT, "FA3": replace(hopper, fa3_fill=0)}
    if torch.cuda.get_device_capability(trial.device)[0] != 9 or step.cache.scales is not None:
        options = {"FA2": DEFAULT}
    choices = {
        name: step.choice(partial(planner.prompts, shape, spans, step.lists, 0, each))
        for name, each in options.items()
    }
    pairs = int(spans.lengths @ (spans.starts + spans.lengths // 2))
    trial.compare(case, choices, flops=4 * pairs * shape.heads * shape.head_dim)
