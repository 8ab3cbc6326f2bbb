"""The fused kernels of a dense layer, and attention over an FP8 cache."""

from functools import partial

import torch
from torch.nn import functional

from tailrace.kernels.cuda import elementwise
from tailrace.kernels.cuda.backend import import_flashinfer
from tailrace.kernels.cuda.gated import GatedTile, gated_product, tile_for
from tailrace.kernels.cuda.heads import TILE, HeadTile, rope_and_append
from tailrace.kernels.interface.backend import AttentionWeights, HeadNorms, PagedKV
from tailrace.kernels.reference.attention import FP8, allocate_pages

QWEN3_8B, SMOLLM2 = (4096, 12288), (2048, 8192)  # Hidden and inner sizes.
OTHER_TILES = {
    4: [GatedTile(16, 32, 64, stages=5), GatedTile(16, 32, 256, stages=3), GatedTile(16, 64, 128)],
    32: [GatedTile(32, 64, 64)],
    64: [GatedTile(64, 32, 128), GatedTile(64, 64, 128, warps=8)],
    128: [GatedTile(128, 64, 64, warps=8), GatedTile(128, 32, 64)],
    256: [GatedTile(128, 64, 64, warps=8), GatedTile(256, 64, 64, warps=8)],
}


def tune(trial):
    library = import_flashinfer()
    gated_products(
        trial, library, trial.sizes(QWEN3_8B, toy=(64, 32)), trial.sizes(OTHER_TILES, [4])
    )
    heads(trial)
    norms(trial, library)
    if not trial.toy:
        gated_products(trial, library, SMOLLM2, [4])
        fp8_cache(trial, library)


def gated_products(trial, library, sizes, counts):
    hidden, inner = sizes
    both = trial.random(2 * inner, hidden) * hidden**-0.5
    for tokens in counts:
        x = trial.random(tokens, hidden)
        choices = {
            tile: partial(gated_product, x, both, tile)
            for tile in filter(None, [tile_for(tokens), *OTHER_TILES[tokens]])
        }
        choices[None] = lambda x=x: library.silu_and_mul(functional.linear(x, both))
        default = {tile_for(tokens): None}
        trial.compare(
            f"Gate, up and SiLU of {hidden} x {inner}, {tokens} tokens",
            {name(tile): run for tile, run in (default | choices).items()},
            bytes=both.nbytes,
            flops=2 * tokens * both.numel(),
        )


def name(tile):
    return "cuBLAS, then SiLU" if tile is None else "tile " + ", ".join(map(str, tile))


def heads(trial):
    counts, width = trial.sizes([32, 8, 8], toy=[2, 1, 1]), 128
    table = trial.random(4096, width, dtype=torch.float32)
    weights = AttentionWeights(table, norms=HeadNorms(*trial.random(2, width), 1e-6))
    for tokens in trial.sizes([4, 2048], toy=[2]):
        qkv = trial.random(tokens, sum(counts), width)
        slots = torch.arange(tokens, device=trial.device)
        fused = partial(rope_and_append, *qkv.split(counts, dim=1), weights, slots)
        shape = PagedKV(*counts[:2], width, 1.0)
        plain, small = (allocate_pages(shape, 128, 16, x, trial.device) for x in (trial.dtype, FP8))
        tiles = TILE, HeadTile(256, 1), HeadTile(2048, 4)
        trial.compare(
            f"Head norms, RoPE and append, {tokens} tokens",
            {name(tile): partial(fused, plain, slots, tile) for tile in tiles}
            | {"into an FP8 cache": partial(fused, small, slots)},
            bytes=2 * qkv.nbytes,
        )


def norms(trial, library):
    for tokens, width in trial.sizes([(4, 4096), (2048, 4096)], toy=[(2, 64)]):
        x, residual, weight = *trial.random(2, tokens, width), trial.random(width)
        ours = partial(elementwise.rms_norm, x, residual, weight, 1e-6, trial.dtype)
        trial.compare(
            f"Sum and norm, {tokens} tokens",
            {"FlashInfer": partial(library.fused_add_rmsnorm, x, residual, weight), "Triton": ours},
            bytes=4 * x.nbytes,
            tolerance=None,  # Each call changes the residual.
        )


def fp8_cache(trial, library, sequences=256, pages=96):
    """What the scales cost, on Llama-3.1-8B's heads. Only the real FlashInfer can tell."""
    shape, total = PagedKV(32, 8, 128, 128**-0.5), sequences * pages
    counting = partial(torch.arange, dtype=torch.int32)
    tables = counting(sequences + 1), counting(sequences + 1) * pages, counting(total).cuda()
    q, stored = trial.random(sequences, 32, 128), trial.random(total, 2, 16, 8, 128).to(FP8)
    scales = torch.ones(stored.shape[:-1], device=trial.device).unbind(1)
    workspace = torch.zeros(2**27, dtype=torch.uint8, device=trial.device)

    def planned(data, scales=None):
        wrapper = library.BatchPrefillWithPagedKVCacheWrapper(workspace, "NHD", backend="fa2")
        wrapper.plan(
            *tables,
            torch.full((sequences,), 16, dtype=torch.int32),
            shape.heads,
            shape.kv_heads,
            shape.head_dim,
            16,
            causal=True,
            q_data_type=trial.dtype,
            kv_data_type=data.dtype,
            use_token_head_sf=scales is not None,
        )
        return partial(wrapper.run, q, data, out=torch.empty_like(q), kv_cache_sf=scales)

    case = f"Decoding {sequences} sequences of {16 * pages} tokens"
    choices = {"FP8": planned(stored, scales), "16 bits": planned(stored.to(trial.dtype))}
    trial.compare(case, choices)
    # Last, since nothing else needs this kernel, and so it may have to be compiled.
    trial.compare(case, {"FP8 with no scales": planned(stored)}, bytes=stored.nbytes)
