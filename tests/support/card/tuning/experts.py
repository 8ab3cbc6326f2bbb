"""A layer of experts at Qwen3-30B-A3B's and gpt-oss-20b's sizes: tiles, and sorting."""

from functools import partial

import torch

from tailrace.kernels.cuda.experts import FP8_PLAN, PLAN, GroupedExpertBank, group, mix, route
from tailrace.kernels.cuda.product import LARGE, MEDIUM, Tile
from tailrace.kernels.interface.experts import Clamped, Expert, ExpertShape, Router
from tailrace.kernels.interface.packed import PACKINGS, Packed, Packing, quantize_matrix

MXFP4 = Packing("fp4", 32, torch.float8_e8m0fnu)
WIDE = Tile(128, 256, 128, warps=8)
QWEN, GPT_OSS = Router(128, 8, normalize=True), Router(32, 4, normalize=True)
# A shape, its router, and other tiles for some numbers of tokens.
MODELS = {
    "Qwen3-30B-A3B": (
        ExpertShape(2048, 768),
        QWEN,
        {1: [Tile(16, 32, 512, stages=4)], 256: [Tile(32, 128, 128)], 8192: [MEDIUM, WIDE]},
    ),
    "Qwen3-30B-A3B in FP8": (
        ExpertShape(2048, 768, packing=PACKINGS["fp8"]),
        QWEN,
        {256: [Tile(32, 128, 128, stages=4)], 8192: [WIDE]},
    ),
    "gpt-oss-20b": (
        ExpertShape(2880, 2880, clamped=Clamped(7.0, 1.702), packing=MXFP4),
        GPT_OSS,
        {1: [Tile(16, 32, 256)], 256: [LARGE]},
    ),
}
TOYS = {"toy": (ExpertShape(32, 32, packing=MXFP4), Router(2, 1, normalize=True), {1: [MEDIUM]})}


def tune(trial):
    for name, (shape, router, others) in trial.sizes(MODELS, toy=TOYS).items():
        sizes = [(shape.inner, shape.hidden)] * 2 + [(shape.hidden, shape.inner)]
        expert = Expert(*(_matrix(trial, shape.packing, *size) for size in sizes))
        default = FP8_PLAN if shape.packing == PACKINGS["fp8"] else PLAN
        for tokens in trial.sizes([1, 16, 256, 8192], toy=[1]):
            x, logits = trial.random(tokens, shape.hidden), trial.random(tokens, router.experts)
            routing = route(logits, router)
            plans = {"default": default}
            unsorted = default.unsorted if routing.experts.numel() <= default.unsorted else 0
            if unsorted:
                plans["sorted"] = default._replace(unsorted=0)
            for tile in others.get(tokens, ()):
                plans[str(tile)] = default._replace(tiles={0: tile}, unsorted=unsorted)
            banks = {k: _bank(trial, shape, router, plan, expert) for k, plan in plans.items()}
            case = f"{name}, {tokens} tokens"
            trial.compare(
                case,
                {label: partial(bank, x, routing.experts) for label, bank in banks.items()},
                bytes=len(routing.experts.unique()) * sum(x.nbytes for x in expert[:3]),
                flops=6 * routing.experts.numel() * shape.hidden * shape.inner,
            )
            outputs = trial.random(tokens, router.top_k, shape.hidden)
            steps = {
                "route": partial(route, logits, router),
                "sort": partial(group, routing.experts, router.experts, MEDIUM.rows),
                "mix": partial(mix, outputs, routing),
            }
            trial.compare(f"{case}: the other steps, which are no choices", steps, tolerance=None)


def _matrix(trial, packing, outputs, inputs):
    if packing != MXFP4:
        plain = trial.random(outputs, inputs) / inputs**0.5
        return plain if packing is None else quantize_matrix(plain, "fp8")
    matrix = Packed.empty(packing, outputs, inputs, trial.device)
    matrix.codes.random_()
    matrix.scales.view(torch.uint8).fill_(120)
    return matrix


def _bank(trial, shape, router, plan, expert):
    bank = GroupedExpertBank(shape, router.experts, trial.device, trial.dtype, plan)
    for slot in range(router.experts):
        bank.load(slot, expert)
    return bank
