"""The kernels between a dense layer's products, for a prompt."""

from functools import partial

import torch

from tailrace.kernels.cuda import elementwise
from tailrace.kernels.cuda.heads import TILE, HeadTile, rope_and_append
from tailrace.kernels.cuda.rounding import gate_and_round
from tailrace.kernels.interface.backend import AttentionWeights, HeadNorms
from tailrace.kernels.interface.state import PagedKV
from tailrace.kernels.reference.attention import FP8, allocate_pages


def tune(trial):
    tokens, counts, width = trial.sizes(2048, toy=2), trial.sizes([32, 8, 8], toy=[2, 1, 1]), 128
    table = trial.random(tokens, width, dtype=torch.float32)
    weights = AttentionWeights(table, norms=HeadNorms(*trial.random(2, width), 1e-6))
    qkv, slots = trial.random(tokens, sum(counts), width), torch.arange(tokens, device=trial.device)
    fused = partial(rope_and_append, *qkv.split(counts, dim=1), weights, slots)
    shape = PagedKV(*counts[:2], width, 1.0)
    plain, small = (allocate_pages(shape, 128, 16, x, trial.device) for x in (trial.dtype, FP8))
    trial.compare(
        f"Head norms, RoPE and append, {tokens} tokens",
        {str(x): partial(fused, plain, slots, x) for x in (TILE, HeadTile(2048, 4))}
        | {"into an FP8 cache": partial(fused, small, slots)},
        bytes=2 * qkv.nbytes,
    )

    x, residual = trial.random(2, tokens, counts[0] * width)
    norm = partial(elementwise.rms_norm, x, residual, x[0], 1e-6, trial.dtype)
    choices = {"plain": norm, "with FP8 too": partial(norm, twin=True)}
    # Each call changes the residual.
    trial.compare(f"Sum and norm, {tokens} tokens", choices, bytes=4 * x.nbytes, tolerance=None)

    pairs = trial.random(tokens, 7 * x.shape[1])
    choices = {
        "plain": partial(elementwise.gate, *pairs.chunk(2, dim=1), "silu"),
        "with FP8 too": partial(gate_and_round, pairs),
    }
    trial.compare(f"SiLU, {tokens} tokens", choices, bytes=1.5 * pairs.nbytes, tolerance=None)
