"""CUDA graphs, which spare the host the launch of each kernel, and the sizes that they come in."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tailrace.kernels.cuda.tables import SHORT_SPAN

# The tokens of a step with no prompt.
BATCH_SIZES: tuple[int, ...] = (1, 2, 4, 8, 16, 24, 32, 48, 64, *range(96, 257, 32), 320, 384, 512)
# Of a step with one. Padding costs as much as a real token here, so the sizes lie closer.
PROMPT_SIZES: tuple[int, ...] = (
    *range(64, 256, 64),
    *range(256, 1024, 128),
    *range(1024, 2560, 256),
    *range(2560, 8193, 512),
)
_LEAST_PROMPT_LIMIT = 2048
_DRAFT_ROWS = 64  # Beside a prompt, beyond one for each sequence.


class GraphSize(NamedTuple):
    """The most that a graph's step may hold. What it lacks of that is padding."""

    tokens: int
    spans: int
    rows: int
    short_tokens: int  # Those whose attention is in the graph.
    prompts: bool = False  # The graph is in pieces, and the rest of attention runs between them.
    decodes: bool = False  # For recurrent layers: each span is one token, and has a source.


def graph_sizes(max_spans: int, *, recurrent: bool, short_rows: bool) -> list[GraphSize]:
    """In the order of preference."""
    most = SHORT_SPAN * max_spans
    batches = sorted({min(size, limit) for size in BATCH_SIZES for limit in (max_spans, most)})
    # The default steps have as many tokens for each sequence as a short span has.
    prompts = [size for size in PROMPT_SIZES if size <= max(most, _LEAST_PROMPT_LIMIT)]
    whole, pieces = [], []
    for tokens in batches:
        size = GraphSize(tokens, min(tokens, max_spans), tokens, tokens)
        if not short_rows:
            pieces.append(size._replace(short_tokens=0, prompts=True))
            continue
        if recurrent and tokens <= max_spans:
            whole.append(size._replace(decodes=True))
        whole.append(size)
    for tokens in prompts:
        rows = min(tokens, max_spans + _DRAFT_ROWS)
        short_tokens = min(rows, most) if short_rows else 0
        pieces.append(GraphSize(tokens, min(tokens, max_spans), rows, short_tokens, prompts=True))
    return whole + sorted(set(pieces))


class CapturedPass:
    """A forward pass as CUDA graphs, with a call on the host between each and the next.

    It owns none of the pass's tensors, so passes that share a pool share all their memory. One
    replay's results therefore last only until the next, of any of them.
    """

    def __init__(self, pool: Any) -> None:
        self._pool = pool
        self._graphs: list[torch.cuda.CUDAGraph] = []
        self._calls: list[tuple[Callable[..., None], list[object]]] = []

    @contextmanager
    def capture(self) -> Iterator[None]:
        """The current stream must not be the default one."""
        self._begin()
        try:
            yield
        except BaseException:
            with suppress(RuntimeError):  # Ending a spoilt capture raises too, and says less.
                self._end()
            raise
        self._end()

    def cut(self, function: Callable[..., None], *operands: object) -> None:
        """Has each replay call `function(argument, *operands)` at this point of the capture."""
        self._end()
        self._calls.append((function, [borrowed(x) if torch.is_tensor(x) else x for x in operands]))
        self._begin()

    def replay(self, argument: object) -> None:
        for graph, (function, operands) in zip(self._graphs, self._calls, strict=False):
            graph.replay()
            function(argument, *operands)
        self._graphs[-1].replay()

    def _begin(self) -> None:
        self._graphs.append(torch.cuda.CUDAGraph())
        # In the default mode, a query from NCCL's watchdog thread would spoil the capture.
        self._graphs[-1].capture_begin(pool=self._pool, capture_error_mode="thread_local")

    def _end(self) -> None:
        try:
            self._graphs[-1].capture_end()
        except RuntimeError:
            # Or torch's allocator takes the capture for running, and never hands memory back.
            with suppress(Exception):
                torch._C._cuda_endAllocateToPool(torch.cuda.current_device(), self._pool)
            raise


def borrowed(x: Tensor) -> Tensor:
    """A view that does not keep the pool from giving `x`'s memory to the graphs' later tensors."""
    if not x.is_cuda:
        return x
    storage = x.untyped_storage()
    memory = SimpleNamespace(
        __cuda_array_interface__={
            "data": (storage.data_ptr(), False),
            "shape": (storage.nbytes(),),
            "typestr": "|u1",  # It has no name for bfloat16.
            "version": 2,
        }
    )
    elements = torch.as_tensor(memory, device=x.device).view(x.dtype)
    return elements.as_strided(x.shape, x.stride(), x.storage_offset())
