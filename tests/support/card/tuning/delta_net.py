"""DeltaNet's kernels for prompts and for short spans, and the convolution's tile."""

import importlib.util
from functools import partial

import torch

from tailrace.kernels.cuda import delta_net
from tailrace.kernels.cuda.delta_chunks import Prompts, ScanTile, chunked_delta_rule, prepare
from tailrace.kernels.cuda.recurrent import DeltaOperands, convolve, delta_rule
from tailrace.kernels.cuda.tables import SlotTables, slot_columns, upload
from tailrace.kernels.interface.backend import Convolution, Decay
from tailrace.kernels.interface.state import SequenceMetadata

DIM = delta_net.HEAD_DIM
TILES = [ScanTile(), ScanTile(16), ScanTile(64), ScanTile(32, 4, 3)]


class Step:
    """Spans of one length through a layer of Qwen3.5's shape. Each method returns the outputs."""

    def __init__(self, trial, count, length):
        key_heads, heads = trial.sizes((16, 32), toy=(1, 1))
        tokens, wide = count * length, partial(trial.random, dtype=torch.float32)
        self.name = f"{count} x {length} tokens"
        spans = [SequenceMetadata(0, length, (), (), count, slot) for slot in range(count)]
        self.slots = SlotTables(*upload(slot_columns(spans), trial.device))
        self.prompts = Prompts(0, 0, [length] * count)
        self.qkv = trial.random(tokens, 2 * key_heads + heads, DIM)
        q, k, v = self.qkv.split([key_heads, key_heads, heads], dim=1)
        a, b = trial.random(tokens, 2 * heads).chunk(2, dim=1)
        self.x = DeltaOperands(q, k, v, a, b, Decay(wide(heads).exp() / 64, wide(heads)))
        self.states, self.out = wide(count + 1, heads, DIM, DIM), v.new_empty(v.shape)
        channels = self.qkv[0].numel()
        self.convolution = Convolution(wide(4, 1, channels), silu=True)
        self.recent = wide(count + 1, 3, channels)

    def in_chunks(self, kernel):
        kernel(prepare(self.x, self.prompts), self.states, self.slots, self.prompts, self.out)
        return self.out

    def ours(self, tile):
        return self.in_chunks(partial(chunked_delta_rule, key_last=True, tile=tile))

    def recurrence(self, key_last=True, **options):
        delta_rule(self.x, self.states, self.slots, self.out, key_last, **options)
        return self.out

    def decode(self, kernel):
        kernel(self.x, self.states, self.slots, self.out)
        return self.out

    def convolve(self, **options):
        return convolve(self.qkv.flatten(1), self.convolution, self.recent, self.slots, **options)


def tune(trial):
    has_flashinfer = trial.toy or importlib.util.find_spec("cutlass") is not None
    theirs = [delta_net.flashinfer_chunked, delta_net.flashinfer_parallel] * has_flashinfer
    prompts = [(1, 2048), (4, 2048), (1, 8192), (1, 512), (1, 64), (1, 32), (1, 16)]
    for count, length in trial.sizes(prompts, toy=[(1, 2)]):
        step = Step(trial, count, length)
        choices = {
            str(tuple(tile)): partial(step.ours, tile) for tile in trial.sizes(TILES, TILES[2:3])
        }
        choices |= {kernel.__name__: partial(step.in_chunks, kernel) for kernel in theirs}
        trial.compare(f"Prompts, {step.name}", choices | {"recurrence": step.recurrence})
    for count, length in trial.sizes([(1, 1), (64, 1), (16, 4)], toy=[(1, 1)]):
        step = Step(trial, count, length)
        choices = {f"{n} columns": partial(step.recurrence, columns=n) for n in (16, 8, 32)}
        choices["a row for each key"] = partial(step.recurrence, key_last=False)
        if has_flashinfer and length == 1 and not trial.toy:
            choices["FlashInfer"] = partial(step.decode, delta_net.FlashInferDecode())
        moved = 2 * step.states[:count].nbytes
        trial.compare(f"Short spans, {step.name}", choices, bytes=moved, tolerance=None)
    for count, length in trial.sizes([(1, 2048), (64, 1)], toy=[(1, 2)]):
        step = Step(trial, count, length)
        choices = {f"{n} tokens": partial(step.convolve, tile=n) for n in (8, 16, 32)}
        trial.compare(f"Convolution, {step.name}", choices, bytes=2 * step.qkv.nbytes)
