"""Runs latent attention over several steps, on any back end."""

import random
from dataclasses import replace
from typing import NamedTuple

import torch

from tailrace.kernels.interface.backend import ForwardBatch
from tailrace.kernels.interface.state import NOWHERE, Entries, LatentKV, SequenceMetadata


class Source(NamedTuple):
    window: int | None = None
    stride: int = 1
    chosen: int = 0  # The length of each token's list, if it has one.


class Case(NamedTuple):
    shape: LatentKV
    sources: tuple[Source, ...] = (Source(),)
    sinks: bool = False


def tokens_of(case, lengths, dtype):
    """For each sequence, `[tokens, heads + sources, width]`: the queries, then the new entries."""
    size = case.shape.heads + len(case.sources), case.shape.width
    return [
        torch.randn(length, *size, generator=torch.Generator().manual_seed(seed)).to(dtype).float()
        for seed, length in enumerate(lengths)
    ]


def attend(backend, case, inputs, steps, *, activations=torch.float32, executor=False):
    """Each step lists a number of new tokens for each sequence. Unwritten entries hold NaN."""
    shape, device = case.shape, backend.device
    needed = [-(-len(tokens) // backend.page_size) for tokens in inputs]
    free = random.Random(0).sample(range(sum(needed)), sum(needed))
    pages = [[free.pop() for _ in range(count)] for count in needed]
    shapes = [replace(shape, window=x.window, stride=x.stride) for x in case.sources]
    caches = [backend.allocate(own, sum(needed)) for own in shapes]
    for cache in caches:
        cache.data.fill_(torch.nan)
    table = torch.cat(inputs).to(device, activations)
    firsts = [sum(map(len, inputs[:i])) for i in range(len(inputs))]
    lists = [
        _lists(source, inputs).to(device) if source.chosen else None for source in case.sources
    ]
    sinks = torch.linspace(-2, 4, shape.heads, device=device) if case.sinks else None

    def parts(x):
        return x[..., : shape.latent], x[..., shape.latent :] if shape.rope else None

    def forward(step, caches):
        rows = table[step.tokens]
        for index, cache in enumerate(caches):
            step.plan.append_latent(*parts(rows[:, shape.heads + index]), cache)
        chosen = [x if x is None else x[step.tokens] for x in lists]
        sources = list(map(Entries, caches, chosen))
        attended = step.plan.attend_latent(*parts(rows[:, : shape.heads]), sources, sinks)
        return attended.flatten(1)[step.rows].float()

    def eager(step):
        return forward(backend.inputs(step, caches), caches)

    execute = backend.executor(forward, caches, len(inputs)) if executor else eager
    outputs = [torch.empty(0, shape.heads * shape.latent) for _ in inputs]
    for step in steps:
        spans = {
            i: _span(shapes[0], len(outputs[i]), new, pages[i], i)
            for i, new in enumerate(step)
            if new
        }
        tokens = [firsts[i] + x.start + j for i, x in spans.items() for j in range(x.length)]
        attended = execute(ForwardBatch(tokens, list(spans.values()), list(range(len(tokens)))))
        for i, part in zip(spans, attended.cpu().split([x for x in step if x]), strict=True):
            outputs[i] = torch.cat([outputs[i], part])
    return outputs


def _span(shape, start, length, pages, key):
    freed = SequenceMetadata(start, length, ()).first_visible(shape) // 16
    return SequenceMetadata(start, length, pages, [NOWHERE] * freed + pages[freed:], key=key)


def _lists(source, inputs):
    """In no order, with padding and with entries that lie ahead of the token."""
    rows = []
    for seed, tokens in enumerate(inputs):
        generator = torch.Generator().manual_seed(seed)
        count = max(len(tokens) // source.stride + 5, source.chosen)
        order = torch.rand(len(tokens), count, generator=generator).argsort()
        rows.append((order[:, : source.chosen] - 3).clamp(min=-1).int())
    return torch.cat(rows)
