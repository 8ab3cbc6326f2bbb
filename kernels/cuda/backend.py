"""FlashInfer's attention and CUDA graphs, around the reference's other operations."""

import importlib
import os
import shutil
import sysconfig
from collections.abc import Sequence
from types import ModuleType

import structlog
import torch
from torch import Tensor

from tailrace.kernels.cuda.attention import AttentionPlanner, attention_shapes
from tailrace.kernels.cuda.delta_net import DeltaKernels
from tailrace.kernels.cuda.graphs import CudaMetadata, DecodeGraphs, NotCaptured
from tailrace.kernels.cuda.probing import PROBE_TOLERANCE, summary
from tailrace.kernels.cuda.tables import SlotTables, all_resume, slot_columns, token_columns, upload
from tailrace.kernels.interface.backend import (
    AXES,
    Agree,
    AttentionMetadata,
    Cache,
    Executor,
    Forward,
    ForwardBatch,
    ModelInputs,
    PagedKV,
    SequenceMetadata,
    State,
)
from tailrace.kernels.reference.backend import ReferenceBackend

log = structlog.get_logger()

HEAD_DIMS = (64, 128, 256, 512)


class FlashInferUnavailable(Exception):
    """A reason why FlashInfer cannot serve here, in one line: the cause, then the remedy."""


class FlashInferBackend(ReferenceBackend):
    """The `Backend` for cards before SM80, and the base of `FusedBackend`."""

    name = "flashinfer"

    def __init__(self, device: torch.device, dtype: torch.dtype, shapes: Sequence[State]) -> None:
        super().__init__(device, dtype)
        paged = {shape for shape in shapes if isinstance(shape, PagedKV)}
        _check_supported(dtype, paged)
        self._library = import_flashinfer()
        self.delta = DeltaKernels()
        log.info("Loading FlashInfer's kernels; the first start compiles them, which takes minutes")
        try:
            with torch.cuda.device(device):
                self._attention = AttentionPlanner(self._library, device, dtype, self.page_size)
                errors = [self._probe(shape) for shape in paged]
        # Compilers, the driver and FlashInfer's own checks each raise types of their own.
        except Exception as error:
            log.debug("FlashInfer failed", exc_info=True)
            raise FlashInferUnavailable(
                f"FlashInfer could not compile or run its kernels ({summary(error)}); it needs "
                "nvcc, from the CUDA toolkit of torch's version, on PATH or under CUDA_HOME"
            ) from error
        if not all(error < PROBE_TOLERANCE for error in errors):
            raise FlashInferUnavailable(
                "FlashInfer's attention differs from the reference's on this GPU; "
                "use --kernels reference, and send us the report of `make test-gpu`"
            )

    def allocate(self, shape: State, pages: int) -> Cache:
        """The page or slot past those asked for takes the writes of a graph's padding."""
        return super().allocate(shape, pages + 1)

    def plan(self, spans: Sequence[SequenceMetadata], caches: Sequence[Cache]) -> AttentionMetadata:
        # Kernels run on the current device, which is set for each thread.
        torch.cuda.set_device(self.device)
        attention = self._attention.plan(spans, attention_shapes(caches))
        slots = SlotTables(*upload(slot_columns(spans), self.device))
        return CudaMetadata(attention, slots, self.delta, all_resume(spans))

    def inputs(self, step: ForwardBatch, caches: Sequence[Cache]) -> ModelInputs:
        plan = self.plan(step.spans, caches)
        tokens, positions, rows, places = upload(token_columns(step), self.device)
        return ModelInputs(tokens, positions, rows, plan, places.view(-1, AXES), step.embeddings)

    def executor(
        self, forward: Forward, caches: Sequence[Cache], max_spans: int, agree: Agree | None = None
    ) -> Executor:
        graphs = self._capture(forward, caches, max_spans, agree)

        def execute(step: ForwardBatch) -> Tensor:
            with torch.cuda.device(self.device):
                logits = graphs.run(step) if graphs else None
                return forward(self.inputs(step, caches), caches) if logits is None else logits

        return execute

    def _capture(
        self, forward: Forward, caches: Sequence[Cache], max_spans: int, agree: Agree | None
    ) -> DecodeGraphs | None:
        try:
            with torch.cuda.device(self.device):
                return DecodeGraphs(self._attention, self.delta, forward, caches, max_spans, agree)
        except NotCaptured as error:
            log.warning("Decoding without CUDA graphs, which is slower", reason=summary(error))
            return None

    def _probe(self, shape: PagedKV) -> float:
        """The largest difference from the reference, over a prefill and a decode among NaN.

        FlashInfer compiles on first use, so this also finds a missing compiler before any request.
        """
        reference = ReferenceBackend(self.device, self.dtype)
        ours, theirs = self.allocate(shape, 2), reference.allocate(shape, 2)
        ours.data.fill_(torch.nan)
        heads = [shape.heads, shape.kv_heads, shape.kv_heads]
        generator = torch.Generator().manual_seed(0)
        sinks = torch.linspace(-2, 4, shape.heads, device=self.device) if shape.sinks else None
        prompt, pages = self.page_size + 3, [1, 0]
        differences = []
        for span in (
            SequenceMetadata(0, prompt, pages, pages),
            SequenceMetadata(prompt, 1, pages, pages),
        ):
            qkv = torch.randn(span.length, sum(heads), shape.head_dim, generator=generator)
            q, k, v = qkv.to(self.device, self.dtype).split_with_sizes(heads, dim=1)
            actual = self.plan([span], [ours]).attend(q, k, v, ours, sinks)
            expected = reference.plan([span], [theirs]).attend(q, k, v, theirs, sinks)
            differences.append(actual - expected)
        return float(torch.cat(differences).abs().max())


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
    # FlashInfer runs the ninja that pip put beside us, in an environment that need not be active.
    if shutil.which("ninja") is None:
        os.environ["PATH"] = os.pathsep.join([*os.get_exec_path(), sysconfig.get_path("scripts")])
    # Its other norms are compiled for each width, so a probe would not speak for the model's.
    os.environ.setdefault("FLASHINFER_USE_CUDA_NORM", "1")
    try:
        return importlib.import_module("flashinfer")
    # It loads shared libraries, checks versions and makes folders as it is imported.
    except Exception as error:
        raise FlashInferUnavailable(
            f"FlashInfer does not load ({summary(error)}); install Tailrace with its `cuda` extra"
        ) from error
