"""Paged attention and CUDA graphs, around the reference's other operations."""

import gc
import importlib
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from types import ModuleType
from typing import Any

import structlog
import torch
from torch import Tensor

from tailrace.kernels.cuda import toolkit
from tailrace.kernels.cuda.attention import FA3_HEAD_DIMS, AttentionOptions, AttentionPlanner
from tailrace.kernels.cuda.copies import StagedCopier
from tailrace.kernels.cuda.delta_net import DeltaKernels
from tailrace.kernels.cuda.executor import (
    ComparedKernels,
    CudaExecutor,
    CudaLatentHeads,
    NotCaptured,
    StepPlanner,
    together,
)
from tailrace.kernels.cuda.graphs import GraphSize, graph_sizes
from tailrace.kernels.cuda.indexer import IndexerKernels
from tailrace.kernels.cuda.latent_probe import attend_latent
from tailrace.kernels.cuda.launch import blocks
from tailrace.kernels.cuda.mamba import MambaKernels
from tailrace.kernels.cuda.mla import paths_for
from tailrace.kernels.cuda.probing import differs, passes, summary
from tailrace.kernels.cuda.tables import Spans
from tailrace.kernels.interface.backend import (
    Agree,
    AttentionMetadata,
    Backend,
    Executor,
    Forward,
    ForwardBatch,
    LatentHeads,
    ModelInputs,
)
from tailrace.kernels.interface.copies import Copier, Groups
from tailrace.kernels.interface.state import (
    Cache,
    HeadMatrices,
    LatentKV,
    PagedKV,
    Recurrent,
    SequenceMetadata,
    State,
)
from tailrace.kernels.reference.backend import ReferenceBackend

log = structlog.get_logger()

HEAD_DIMS = (64, 128, 256, 512)
_PLAINEST = AttentionOptions(graphs=False, short_rows=False, kept_tables=False)
_PROBE_PROMPT = 400  # Tokens: more than FA3's largest tile, and than a chunk of the context.
_PROBE_IMAGES = (6, 5)


class FlashInferUnavailable(Exception):
    """A reason why FlashInfer cannot serve here, in one line: the cause, then the remedy."""


class FlashInferBackend(ReferenceBackend):
    """The `Backend` for cards before SM80, and the base of `FusedBackend`."""

    name = "flashinfer"

    def __init__(
        self,
        device: torch.device,
        dtype: torch.dtype,
        shapes: Sequence[State],
        page_dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(device, dtype, page_dtype)
        self.runs_ahead = True
        paged = {shape for shape in shapes if isinstance(shape, PagedKV)}
        _check_supported(dtype, paged)
        # A cache with no heads is only storage.
        latent = list(dict.fromkeys(x for x in shapes if isinstance(x, LatentKV) and x.heads))
        library = import_flashinfer()
        self._kernels = ComparedKernels(DeltaKernels(), MambaKernels(), IndexerKernels())
        log.info("Loading FlashInfer's kernels; the first start compiles them, which takes minutes")
        try:
            with torch.cuda.device(device):
                self._planner = AttentionPlanner(
                    library, device, dtype, self.page_dtype, self.page_size
                )
                wrong = any(map(differs, *self._probe(paged, _PLAINEST)))
        # Compilers, the driver and FlashInfer's own checks each raise types of their own.
        except Exception as error:
            log.debug("FlashInfer failed", exc_info=True)
            raise FlashInferUnavailable(
                f"FlashInfer could not compile or run its kernels ({summary(error)}); it needs "
                "nvcc, from the CUDA toolkit of torch's version, on PATH or under CUDA_HOME"
            ) from error
        if wrong:
            raise FlashInferUnavailable(
                "FlashInfer's attention differs from the reference's on this GPU; "
                "use --kernels reference, and send us the report of `make test-gpu`"
            )
        with torch.cuda.device(device):
            self.options = self._best_options(paged)
            self.options = self._with_latent(latent)

    def latent_attention(self, shape: LatentKV, keys: Tensor, values: Tensor) -> LatentHeads:
        return CudaLatentHeads(self, keys, values)

    def allocate(self, shape: State, pages: int) -> Cache:
        """The page or slot past those asked for takes the writes of a graph's padding."""
        return super().allocate(shape, pages + 1)

    def layout(self, shape: State) -> str:
        if isinstance(shape, HeadMatrices) and self._kernels.delta.is_key_last(shape):
            return f"{self.name} key last"
        return self.name

    def copier(self, groups: Groups) -> Copier:
        return StagedCopier(groups, self.device)

    def plan(self, spans: Sequence[SequenceMetadata], caches: Sequence[Cache]) -> AttentionMetadata:
        tokens = [0] * sum(span.length for span in spans)
        return self.inputs(ForwardBatch(tokens, list(spans), []), caches).plan

    def inputs(self, step: ForwardBatch, caches: Sequence[Cache]) -> ModelInputs:
        # Kernels run on the current device, which is set for each thread.
        torch.cuda.set_device(self.device)
        planner = StepPlanner(self._planner, self._kernels, caches, self.options)
        spans = Spans(step.spans)
        return planner.eager(step, spans, planner.list_pages(spans))

    def executor(
        self, forward: Forward, caches: Sequence[Cache], max_spans: int, agree: Agree | None = None
    ) -> Executor:
        options = self.options
        if agree is not None:  # These two decide how a step is padded.
            graphs, short_rows = agree(options.graphs), agree(options.short_rows)
            options = replace(options, graphs=graphs, short_rows=short_rows)
        recurrent = any(isinstance(cache.shape, Recurrent) for cache in caches)
        sizes = graph_sizes(max_spans, recurrent=recurrent, short_rows=options.short_rows)
        bind = partial(self._executor, forward, caches, max_spans, options)
        with torch.cuda.device(self.device):
            # The graphs for prompts take the most memory, and matter the least.
            for lost, kept in [("prompts", sizes), ("steps", [x for x in sizes if not x.prompts])]:
                if options.graphs and kept:
                    try:
                        return bind(kept, agree)
                    except NotCaptured as error:
                        message = f"Running {lost} without CUDA graphs, which is slower"
                        log.warning(message, reason=summary(error))
            return bind([])

    def _executor(
        self,
        forward: Forward,
        caches: Sequence[Cache],
        max_spans: int,
        options: AttentionOptions,
        sizes: Sequence[GraphSize],
        agree: Agree | None = None,
    ) -> Executor:
        gc.collect()  # Freeing graphs that have failed would spoil a capture under way.
        with together(agree) if sizes else nullcontext():
            planner = StepPlanner(self._planner, self._kernels, caches, options, max_spans, sizes)
        return CudaExecutor(planner, forward, caches, sizes, agree)

    def _best_options(self, shapes: set[PagedKV]) -> AttentionOptions:
        """Takes each faster path that the card has, if it gives the reference's results."""
        major, _ = torch.cuda.get_device_capability(self.device)
        # FA3 reads an 8-bit cache only with 8-bit queries.
        has_fa3 = major == 9 and self.page_dtype == self.dtype
        fa3 = frozenset(shape for shape in shapes if has_fa3 and shape.head_dim in FA3_HEAD_DIMS)
        paths: dict[str, Any] = {
            "graphs": True,
            "short_rows": major >= 8,  # Triton needs SM80.
            "kept_tables": major >= 8,
            "fa3": fa3,
        }
        best = replace(_PLAINEST, **paths)
        if passes("attention by kind of row", partial(self._probe, shapes, best)):
            return best
        best = _PLAINEST
        for name, wanted in paths.items():
            tried = replace(best, **{name: wanted})
            if wanted and passes(name, partial(self._probe, shapes, tried)):
                best = tried
        return best

    def _with_latent(self, shapes: Sequence[LatentKV]) -> AttentionOptions:
        """Gives each shape the best of FlashInfer's paths that is right, or else our kernel."""
        options, is_hopper = self.options, torch.cuda.get_device_capability(self.device)[0] == 9
        alike: dict[LatentKV, list[LatentKV]] = {}
        for shape in shapes:
            alike.setdefault(replace(shape, window=None, stride=1), []).append(shape)
        for shape, own in alike.items():
            tries = [
                (f"latent attention by {path}", replace(options, mla={**options.mla, shape: path}))
                for path in paths_for(shape, is_hopper=is_hopper)
            ]
            for name, tried in [*tries, ("latent attention", options)]:
                if passes(name, partial(self._compare, attend_latent, [own], tried)):
                    options = tried
                    break
            else:
                raise FlashInferUnavailable(
                    "No kernel for latent attention gives the reference's results on this GPU; "
                    "use --kernels reference, and send us the report of `make test-gpu`"
                )
        return options

    def _probe(
        self, shapes: set[PagedKV], options: AttentionOptions
    ) -> tuple[list[Tensor], list[Tensor]]:
        return self._compare(_attend, shapes, options)

    def _compare(
        self,
        attend: Callable[..., Iterator[Tensor]],
        shapes: Collection[object],
        options: AttentionOptions,
    ) -> tuple[list[Tensor], list[Tensor]]:
        """Our results and the reference's, with thresholds so low that small steps take each path.

        FlashInfer compiles on first use, so this also finds a missing compiler before any request.
        """
        options = replace(options, fa3_fill=0)
        short = 16 * options.short_rows
        sizes = [
            GraphSize(16, 2, 16, short, prompts=not short),
            GraphSize(_PROBE_PROMPT + 16, 2, 16, short, prompts=True),
        ]
        bind = partial(self._executor, options=options, sizes=sizes * options.graphs)
        reference = ReferenceBackend(self.device, self.dtype, self.page_dtype)
        return (
            [x for shape in shapes for x in attend(self, bind, shape)],
            [x for shape in shapes for x in attend(reference, reference.executor, shape)],
        )


def _attend(backend: Backend, bind: Callable[..., Executor], shape: PagedKV) -> Iterator[Tensor]:
    """Attention among stale NaN: a prompt, then drafts and single tokens, then any images."""
    pages = list(range(blocks(_PROBE_PROMPT + 16, backend.page_size), 0, -1))
    cache = backend.allocate(shape, len(pages) + 1)
    for stored in (cache.data, cache.scales):
        if stored is not None:
            stored.fill_(torch.nan)
    heads = [shape.heads, shape.kv_heads, shape.kv_heads]
    qkv = torch.randn(61, sum(heads), shape.head_dim, generator=torch.Generator().manual_seed(0))
    qkv = qkv.to(backend.device, backend.dtype)
    sinks = torch.linspace(-2, 4, shape.heads, device=backend.device) if shape.sinks else None

    def forward(inputs: ModelInputs, caches: Sequence[Cache]) -> Tensor:
        q, k, v = qkv[inputs.tokens].split_with_sizes(heads, dim=1)
        return inputs.plan.attend(q, k, v, caches[0], sinks)[inputs.rows].float()

    execute = bind(forward, [cache], 2)
    starts = [0, 0]
    for lengths in [(_PROBE_PROMPT, 3), (1, 5), (9, 1), *[_PROBE_IMAGES] * shape.bidirectional]:
        spans = [
            SequenceMetadata(starts[key], lengths[key], table, table, key=key)
            for key, table in enumerate((pages, [0]))
        ]
        tokens = [(sum(starts) + index) % len(qkv) for index in range(sum(lengths))]
        rows = list(range(len(tokens)))[-16:]
        step = ForwardBatch(tokens, spans, rows)
        if lengths == _PROBE_IMAGES:
            step.tokens, step.embeddings = [-1 - token for token in tokens], qkv[:, 0].float()
        logits = execute(step).clone()
        # Apart, since a long context's results are the smaller, and a share of the largest counts.
        yield from logits.tensor_split([len(rows) - lengths[1]])
        starts = [start + length for start, length in zip(starts, lengths, strict=True)]


def _check_supported(dtype: torch.dtype, shapes: set[PagedKV]) -> None:
    if dtype not in (torch.bfloat16, torch.float16):
        raise FlashInferUnavailable(
            f"FlashInfer has no kernels for {str(dtype).removeprefix('torch.')}; "
            "use --dtype bfloat16 or float16"
        )
    for shape in shapes:
        if shape.head_dim not in HEAD_DIMS:
            raise FlashInferUnavailable(
                f"FlashInfer has no kernels for heads of size {shape.head_dim}, only for "
                f"{', '.join(map(str, HEAD_DIMS))}; use --kernels reference"
            )


def import_flashinfer() -> ModuleType:
    try:
        toolkit.configure()
        return importlib.import_module("flashinfer")
    # It loads shared libraries, checks versions and makes folders as it is imported.
    except Exception as error:
        raise FlashInferUnavailable(
            f"FlashInfer does not load ({summary(error)}); install Tailrace with its `cuda` extra"
        ) from error
