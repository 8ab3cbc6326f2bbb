"""Whole dense layers for few tokens. Their kernels overlap, so none can be timed alone."""

from functools import partial
from unittest import mock

import torch
from torch.nn import functional

from tailrace.kernels.cuda import launch
from tailrace.kernels.cuda.elementwise import gate, rms_norm
from tailrace.kernels.cuda.heads import rope_and_append
from tailrace.kernels.cuda.narrow import TILES, NarrowLinear
from tailrace.kernels.interface.backend import AttentionWeights
from tailrace.kernels.interface.state import PagedKV
from tests.support.card.tuning.attention import SHAPES, Step

LAYERS = 4
# The attention, the MLP's inner size, and numbers of sequences.
MODELS = [(SHAPES["Qwen3-8B"], 12288, (4, 32, 64)), (SHAPES["SmolLM2-1.7B"], 8192, (1, 16))]
TOYS = [(PagedKV(2, 1, 64, 0.125), 32, (1,))]
OTHER_TILES = [
    {"stages": 3},
    {"stages": 5},
    {"depth": 64, "stages": 5},
    {"depth": 64, "stages": 5, "per_sm": 4},
    {"depth": 256, "stages": 3},
    {"per_sm": 1},
    {"per_sm": 3},
]


class Layers:
    def __init__(self, trial, shape, inner, sequences):
        hidden, self.heads = shape.heads * shape.head_dim, [shape.heads, *[shape.kv_heads] * 2]
        qkv = sum(self.heads) * shape.head_dim
        sizes = (qkv, hidden), (hidden, hidden), (2 * inner, hidden), (hidden, inner)
        self.weights = [
            [trial.random(*size) * size[1] ** -0.5 for size in sizes]
            for _ in range(trial.sizes(LAYERS, toy=1))
        ]
        self.step = Step(trial, shape, [(trial.sizes(250, toy=3), 1)] * sequences)
        self.planned = self.step.plan_short(None)
        self.slots = torch.tensor(self.step.lists.token_slots, device=trial.device)
        self.rope = AttentionWeights(trial.random(1, shape.head_dim, dtype=torch.float32).tanh())
        self.positions, self.x = torch.zeros_like(self.slots), trial.random(sequences, hidden)
        self.norm = partial(rms_norm, weight=self.x[0], eps=1e-6, dtype=trial.dtype)
        self.sms = launch.Card.of(trial.device).sms

    def choice(self, tiles=TILES, **settings):
        """`settings` replace names in `launch`."""
        layers = [
            [self._linear(weight, tiles, gated=index == 2) for index, weight in enumerate(layer)]
            for layer in self.weights
        ]

        def run():
            with mock.patch.dict(vars(launch), settings):
                x, residual = self.x, self.x.clone()
                for qkv, output, up, down in layers:
                    x = output(self._attend(qkv(self.norm(x, residual))))
                    x = down(up(self.norm(x, residual)))
            return x

        return run

    def _linear(self, weight, tiles, gated):
        def wide(x):
            out = functional.linear(x, weight)
            return gate(*out.chunk(2, dim=-1)[::-1], "silu") if gated else out

        return NarrowLinear(weight, None, wide, self.sms, gated=gated, tiles=tiles)

    def _attend(self, qkv):
        parts = qkv.view(len(qkv), sum(self.heads), -1).split(self.heads, dim=1)
        q = rope_and_append(*parts, self.rope, self.positions, self.step.cache, self.slots)
        self.planned.run(q, self.step.cache, out := torch.empty_like(q), None)
        return out.flatten(1)


def tune(trial):
    for shape, inner, counts in trial.sizes(MODELS, toy=TOYS):
        for count in counts:
            layers = Layers(trial, shape, inner, count)
            tile = next(tile for tile in TILES if count <= tile.tokens)
            choices = {
                "default": layers.choice(),
                "cuBLAS": layers.choice(tiles=()),
                "no overlap": layers.choice(_overlaps_kernels=lambda device: False, PREFETCHED=0),
            }
            for size in trial.sizes([0, 4, 16], toy=[]):
                choices[f"{size} MiB ahead"] = layers.choice(PREFETCHED=size * 2**20)
            for changes in trial.sizes(OTHER_TILES, toy=[]):
                other = tile._replace(**changes)
                choices[f"tile {tuple(other)}"] = layers.choice(tiles=[other])
            weights = sum(weight.nbytes for layer in layers.weights for weight in layer)
            case = f"{LAYERS} layers of {len(layers.x[0])} x {inner}, {count} sequences"
            trial.compare(case, choices, bytes=weights, tolerance=0.2)
