"""The steps by which attention over latent pages is compared with the reference at start."""

from collections.abc import Callable, Iterator, Sequence
from itertools import product

import torch
from torch import Tensor

from tailrace.kernels.interface.backend import Backend, Executor, ForwardBatch, ModelInputs
from tailrace.kernels.interface.state import Cache, Entries, LatentKV, SequenceMetadata

# A prompt that is worth expanding, drafts and single tokens, and then a prompt that is not.
STEPS = ((400, 3), (1, 5), (9, 1), (34, 2))
_ROWS = 16
_TOKENS = 61
_CHOSEN = 24

Attend = Callable[[ModelInputs, Sequence[Cache]], list[Tensor]]


def attend_latent(
    backend: Backend, bind: Callable[..., Executor], shapes: Sequence[LatentKV]
) -> Iterator[Tensor]:
    """Attention among stale NaN, to caches that differ only in their windows and strides."""
    shape, generator = shapes[0], torch.Generator().manual_seed(0)

    def noise(*size: int) -> Tensor:
        return torch.randn(size, generator=generator).to(backend.device, backend.dtype)

    pages = list(range(sum(x for x, _ in STEPS) // backend.page_size + 1, 0, -1))
    caches = [backend.allocate(x, len(pages) + 1) for x in shapes]
    for cache in caches:
        cache.data.fill_(torch.nan)
    entries = noise(_TOKENS, shape.width)
    attend = (_to_entries if shape.expanded is None else _by_heads)(backend, shape, noise)

    def forward(inputs: ModelInputs, caches: Sequence[Cache]) -> Tensor:
        for cache in caches:
            inputs.plan.append_latent(*_parts(entries[inputs.tokens], shape.latent), cache)
        return torch.cat([x[inputs.rows] for x in attend(inputs, caches)], dim=1).float()

    execute = bind(forward, caches, 2)
    starts = [0, 0]
    for lengths in STEPS:
        spans = [
            SequenceMetadata(starts[key], lengths[key], table, table, key=key)
            for key, table in enumerate((pages, [0]))
        ]
        tokens = [(sum(starts) + index) % _TOKENS for index in range(sum(lengths))]
        rows = list(range(len(tokens)))[-_ROWS:]
        logits = execute(ForwardBatch(tokens, spans, rows)).clone()
        # Apart, since a long context's results are the smaller, and a share of the largest counts.
        yield from logits.tensor_split([len(rows) - lengths[1]])
        starts = [start + length for start, length in zip(starts, lengths, strict=True)]


def _by_heads(backend: Backend, shape: LatentKV, noise: Callable[..., Tensor]) -> Attend:
    assert shape.expanded is not None
    keys, values = (noise(shape.heads, x, shape.latent) / shape.latent**0.5 for x in shape.expanded)
    heads = backend.latent_attention(shape, keys, values)
    queries = noise(_TOKENS, shape.heads, keys.shape[1] + shape.rope)

    def attend(inputs: ModelInputs, caches: Sequence[Cache]) -> list[Tensor]:
        q, q_rope = queries[inputs.tokens].tensor_split([keys.shape[1]], dim=2)
        return [heads(q, q_rope, inputs.plan, Entries(cache)) for cache in caches]

    return attend


def _to_entries(backend: Backend, shape: LatentKV, noise: Callable[..., Tensor]) -> Attend:
    """To each cache, whole and by a list. If one has a window, beside that one and with sinks."""
    queries = noise(_TOKENS, shape.heads, shape.width) / (shape.scale * shape.width**0.5)
    lists = (noise(_TOKENS, 2 * _CHOSEN).argsort(stable=True)[:, :_CHOSEN] - 1).int()
    sinks = torch.linspace(-2, 4, shape.heads, device=backend.device)

    def attend(inputs: ModelInputs, caches: Sequence[Cache]) -> list[Tensor]:
        windows: list[list[Entries]] = []
        others: list[list[Entries]] = []
        for cache in caches:
            if isinstance(cache.shape, LatentKV) and cache.shape.window:
                windows.append([Entries(cache)])
            else:
                others += [Entries(cache)], [Entries(cache, lists[inputs.tokens])]
        q = _parts(queries[inputs.tokens], shape.latent)
        pairs = [first + second for first, second in product(windows, [[], *others])]
        results = (
            inputs.plan.attend_latent(*q, x, sinks if pairs else None) for x in pairs or others
        )
        return [x.flatten(1) for x in results]

    return attend


def _parts(x: Tensor, latent: int) -> tuple[Tensor, Tensor | None]:
    return x[..., :latent], x[..., latent:] if x.shape[-1] > latent else None
