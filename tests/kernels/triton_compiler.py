"""Compiles every kernel for the card named, at real models' sizes, and prints what each needs."""

import json
import sys
import types

import torch
from triton.backends.compiler import GPUTarget
from triton.runtime import driver
from triton.runtime.jit import JITFunction

from tailrace.kernels.cuda import (
    convolve,
    delta_rule,
    experts,
    gate,
    mix,
    norm,
    rope,
    route,
    sample,
)
from tailrace.kernels.cuda.tables import Slots, slot_columns, upload
from tailrace.kernels.experts import Clamped, ExpertShape, Router
from tailrace.kernels.interface import Convolution, Decay, Draw
from tailrace.kernels.state import Span


def launch_all(tokens):
    def half(*size):
        return torch.empty(tokens, *size, dtype=torch.bfloat16)

    wide, cpu = torch.empty, torch.device("cpu")
    slots = Slots(*upload(slot_columns([Span(0, tokens, [])]), cpu))
    places, axes = wide(tokens, 3, dtype=torch.int64), wide(32, dtype=torch.int64)
    norm.rms_norm(half(2880), half(2880), wide(2880), 1e-6, torch.bfloat16)
    rope.rope(half(2, 256), half(2, 256), places, wide(8, 64), axes)
    gate.gate(half(2048), half(2048), "gelu")
    routing = route.route(half(512), Router(512, 10, True, wide(512)))
    mix.mix(half(10, 2048), routing)
    bank = experts.GroupedBank(
        ExpertShape(2880, 2880, True, Clamped(7.0, 1.7)), 2, cpu, half().dtype
    )
    bank(half(2880), wide(tokens, 4, dtype=torch.int32))
    convolve.convolve(half(1280), Convolution(wide(2, 128, 1280), wide(1280), True), wide(1), slots)
    keys, decay = half(16, 128), Decay(wide(32), wide(32))
    delta_rule.delta_rule(keys, keys, half(32, 128), half(32), half(32), decay, wide(1), slots)
    sample.sample(wide(tokens, 151936), [Draw(0)] * tokens)


def main(capabilities):
    compiled = {capability: {} for capability in capabilities}
    launch = JITFunction.run

    def only_compile(self, *args, warmup, **kwargs):
        kernel = launch(self, *args, warmup=True, **kwargs)
        assert kernel.asm["cubin"]
        compiled[capability][kernel.hash] = (kernel.name, kernel.metadata.shared)

    JITFunction.run = only_compile
    card = types.SimpleNamespace(
        get_current_device=lambda: capability,
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
    )
    driver.set_active(card)
    for capability in capabilities:  # noqa: B007 - The functions above read it.
        for tokens in (1, 16, 37, 200):
            launch_all(tokens)
    print(json.dumps({capability: list(found.values()) for capability, found in compiled.items()}))


if __name__ == "__main__":
    main([int(argument) for argument in sys.argv[1:]])
