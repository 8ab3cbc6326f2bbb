"""The CPU back end. Importing it raises ImportError if the C++ extension was not built."""

import math
import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import get_args

import torch
from torch import Tensor

from tailrace.kernels.cpu.attention import CpuEncoderAttention, CpuMetadata, page_format
from tailrace.kernels.cpu.calls import (
    ACTIVATIONS,
    PAGE_SIZE,
    CollectiveCall,
    KernelCall,
    KernelRunner,
    Op,
    check,
    check_rows,
    constant,
    encode_draws,
    optional,
    panel_widths,
)
from tailrace.kernels.cpu.executor import RecordedExecutor
from tailrace.kernels.cpu.latent import CpuHeadLinear
from tailrace.kernels.cpu.linear import (
    CpuEmbedding,
    CpuExpertBank,
    CpuLinear,
    Float32Linear,
    expert_part_bytes,
    given_rows,
)
from tailrace.kernels.cpu.lora import CpuLoraBank
from tailrace.kernels.cpu.memory import WeightMemory, reserve
from tailrace.kernels.interface.backend import (
    Activation,
    Agree,
    AttentionMetadata,
    AttentionWeights,
    EmbeddingTable,
    EncoderAttention,
    Executor,
    Forward,
    ForwardBatch,
    HyperConnection,
    LatentHeads,
    Linear,
    ModelInputs,
    SelfAttention,
)
from tailrace.kernels.interface.copies import Copier, Groups
from tailrace.kernels.interface.experts import ExpertBank, ExpertShape, Router, Routing, Scoring
from tailrace.kernels.interface.lora import LoraBank, LoraShape
from tailrace.kernels.interface.packed import Matrix
from tailrace.kernels.interface.sampling import Draw, SamplerLimits, TokenSampler
from tailrace.kernels.interface.state import Cache, LatentKV, PagedKV, SequenceMetadata, State
from tailrace.kernels.reference.attention import SeparateAttention
from tailrace.kernels.reference.backend import ReferenceBackend
from tailrace.kernels.reference.copies import MemoryCopier
from tailrace.kernels.reference.latent import AbsorbedAttention
from tailrace.kernels.reference.sampling import HostSampler


def instruction_sets() -> list[str]:
    """Those that this machine runs, best first."""
    return list(panel_widths())


class CpuBackend:
    """The `Backend` that turns each operation into a call of a C++ kernel."""

    name = "native"
    page_size = PAGE_SIZE
    unpacks = False
    runs_ahead = False

    def __init__(
        self, dtype: torch.dtype, threads: int, isa: str | None = None, *, int8_cache: bool = False
    ) -> None:
        if dtype not in (torch.float32, torch.bfloat16):
            raise ValueError(f"the native kernels take float32 or bfloat16, not {dtype}")
        available = instruction_sets()
        self.isa = isa or os.environ.get("TAILRACE_CPU_ISA") or available[0]
        if self.isa not in available:
            raise ValueError(
                f"this machine does not run the instruction set {self.isa!r}; "
                f"set TAILRACE_CPU_ISA to one of {', '.join(available)}"
            )
        self.device = torch.device("cpu")
        self.dtype = dtype
        self.page_dtype = torch.int8 if int8_cache else dtype
        self._runner = KernelRunner(self.isa, threads, dtype)
        self._memory = WeightMemory()

    def linear(self, weight: Matrix, bias: Tensor | None = None) -> Linear:
        return CpuLinear(self._runner, self._memory, [weight], bias)

    def float32_linear(self, weight: Tensor) -> Linear:
        return Float32Linear(self._runner, weight.contiguous())

    def gated_linear(self, gate: Matrix, up: Matrix) -> Linear:
        return CpuLinear(self._runner, self._memory, [gate, up])

    def head_linear(self, weight: Tensor) -> Linear:
        return CpuHeadLinear(self._runner, self._memory, weight)

    def vocabulary(self, weight: Matrix) -> EmbeddingTable:
        return CpuEmbedding(self._runner, self._memory, [weight])

    def lora_bank(self, shape: LoraShape) -> LoraBank:
        return CpuLoraBank(self._runner, self._memory, shape)

    def attention(self, shape: PagedKV, weights: AttentionWeights) -> SelfAttention:
        return SeparateAttention(self, weights)

    def latent_attention(self, shape: LatentKV, keys: Tensor, values: Tensor) -> LatentHeads:
        return AbsorbedAttention(self, keys, values)

    def encoder_attention(self, lengths: Sequence[int]) -> EncoderAttention:
        return CpuEncoderAttention(self._runner, lengths)

    def add_layer_norm(
        self, x: Tensor, residual: Tensor, weight: Tensor, bias: Tensor, eps: float
    ) -> Tensor:
        check("x", x, (None, None))
        check("residual", residual, x.shape)
        fixed = [constant("weight", weight, x.shape[1]), constant("bias", bias, x.shape[1])]
        return self._map(Op.ADD_LAYER_NORM, [x, residual], fixed, eps)

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        weight = constant("weight", weight, *(x.shape[1:] if weight.dim() > 1 else x.shape[-1:]))
        return self._map(Op.RMS_NORM, [x], [weight[None]], eps)

    def add_rms_norm(self, x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> Tensor:
        check("residual", residual, x.shape)
        weight = constant("weight", weight, x.shape[-1])
        return self._map(Op.ADD_RMS_NORM, [x, residual], [weight], eps)

    def rope(
        self, q: Tensor, k: Tensor, positions: Tensor, table: Tensor, axes: Tensor | None = None
    ) -> None:
        check("q", q, (None, None, None))
        check("k", k, (len(q), None, q.shape[2]))
        check("positions", positions, (len(q),) if axes is None else (len(q), None), torch.int64)
        _check_angles(table, q)
        if axes is not None:
            check("axes", axes, (table.shape[1] // 2,), torch.int64)
        self._runner.submit(KernelCall(Op.ROPE, [q, k, positions], [table, axes]))

    def rope_pairs(
        self, x: Tensor, positions: Tensor, table: Tensor, lag: int = 0, inverse: bool = False
    ) -> None:
        check("x", x, (None, None, None))
        check("positions", positions, (len(x),), torch.int64)
        _check_angles(table, x)
        self._runner.submit(KernelCall(Op.ROPE_PAIRS, [x, positions], [table], (lag, inverse)))

    def collapse_streams(
        self, streams: Tensor, products: Tensor, connection: HyperConnection
    ) -> tuple[Tensor, Tensor]:
        check("streams", streams, (None, None, None))
        (tokens, count, width), (scale, bias, *parameters) = streams.shape, connection
        check("products", products, (tokens, logits := (count + 2) * count))
        fixed = [constant("scale", scale, logits), constant("bias", bias, logits)]
        x, mixing = (
            self._runner.output(tokens, width),
            self._runner.output(tokens, count + 1, count),
        )
        operands = [x, mixing, streams, products]
        self._runner.submit(KernelCall(Op.COLLAPSE_STREAMS, operands, fixed, parameters))
        return x, mixing

    def expand_streams(self, x: Tensor, streams: Tensor, mixing: Tensor) -> Tensor:
        check("streams", streams, (None, None, None))
        tokens, count, width = streams.shape
        check("x", x, (tokens, width))
        check("mixing", mixing, (tokens, count + 1, count))
        out = self._runner.output(tokens, count, width)
        self._runner.submit(KernelCall(Op.EXPAND_STREAMS, [out, x, streams, mixing]))
        return out

    def clamp(self, x: Tensor, low: float, high: float) -> Tensor:
        return self._map(Op.CLAMP, [x], [], low, high)

    def add(self, x: Tensor, y: Tensor) -> Tensor:
        check("y", y, x.shape)
        return self._map(Op.ADD, [x, y])

    def add_embeddings(self, x: Tensor, inputs: ModelInputs, offset: int) -> None:
        check("x", x, (None, None))
        check("tokens", inputs.tokens, (len(x),), torch.int64)
        given = given_rows(self._runner, inputs.embeddings, x.shape[1])
        self._runner.submit(KernelCall(Op.ADD_EMBEDDINGS, [x, inputs.tokens, given], (), (offset,)))

    def affine(self, x: Tensor, scale: Tensor, shift: Tensor | None = None) -> Tensor:
        shift = None if shift is None else _as_row("shift", shift, x)
        return self._map(Op.AFFINE, [x], [_as_row("scale", scale, x), shift])

    def scale(self, x: Tensor, factor: float | Tensor) -> Tensor:
        return self.affine(x, torch.as_tensor(factor))

    def soft_cap(self, x: Tensor, cap: float) -> Tensor:
        return self._map(Op.SOFT_CAP, [x], [], cap)

    def activate(self, x: Tensor, activation: Activation) -> Tensor:
        return self._map(Op.ACTIVATE, [x], [], ACTIVATIONS.index(activation))

    def gate(self, x: Tensor, by: Tensor, activation: Activation) -> Tensor:
        check("by", by, (*x.shape[:-1], 1) if by.shape[-1] == 1 else x.shape)
        return self._map(Op.GATE, [x, by], [], ACTIVATIONS.index(activation))

    def mix_heads(self, x: Tensor, matrix: Tensor) -> Tensor:
        check("x", x, (None, None, None))
        return self._map(Op.MIX_HEADS, [x], [constant("matrix", matrix, x.shape[1], x.shape[1])])

    def route(self, logits: Tensor, router: Router) -> Routing:
        check("logits", logits, (None, None))
        width = logits.shape[1]
        if not 0 < router.top_k <= width:
            raise ValueError(f"a router cannot pick {router.top_k} of {width} logits")
        if router.groups > 1 and (width % router.groups or width < 2 * router.groups):
            raise ValueError(f"a router cannot form {router.groups} groups of {width} logits")
        fixed = [optional("bias", router.bias, width), optional("scales", router.scales, width)]
        return self._route(Op.ROUTE, [logits], fixed, router)

    def route_by_token(
        self, logits: Tensor, tokens: Tensor, table: Tensor, router: Router
    ) -> Routing:
        check("logits", logits, (None, None))
        check("tokens", tokens, (len(logits),), torch.int64)
        check("table", table, (None, router.top_k), torch.int32)
        fixed = [table, optional("scales", router.scales, logits.shape[1])]
        return self._route(Op.ROUTE_BY_TOKEN, [logits, tokens], fixed, router)

    def expert_bytes(self, shape: ExpertShape) -> int:
        return sum(expert_part_bytes(self._runner, shape))

    def expert_bank(self, shape: ExpertShape, slots: int) -> ExpertBank:
        return CpuExpertBank(self._runner, shape, slots)

    def mix_experts(self, outputs: Tensor, routing: Routing) -> Tensor:
        check("outputs", outputs, (None, None, None))
        check("experts", routing.experts, outputs.shape[:2], torch.int32)
        check("weights", routing.weights, outputs.shape[:2])
        out = self._runner.output(len(outputs), outputs.shape[2])
        self._runner.submit(KernelCall(Op.MIX_EXPERTS, [out, outputs, *routing]))
        return out

    def select(self, x: Tensor, rows: Tensor) -> Tensor:
        check_rows(x)
        check("rows", rows, (None,), torch.int64)
        out = self._runner.output(len(rows), *x.shape[1:])
        self._runner.submit(KernelCall(Op.SELECT, [out, x, rows]))
        return out

    def select_columns(self, x: Tensor, columns: Tensor) -> Tensor:
        check("x", x, (None, None))
        check("columns", columns, (None,), torch.int64)
        out = self._runner.output(len(x), len(columns))
        self._runner.submit(KernelCall(Op.SELECT_COLUMNS, [out, x], [columns.contiguous()]))
        return out

    def join_columns(self, parts: Sequence[Tensor]) -> Tensor:
        dtype = torch.int32 if parts[0].dtype == torch.int32 else torch.float32
        for part in parts:
            check("a part", part, (len(parts[0]), None), dtype)
        widths = [part.shape[1] for part in parts]
        out = self._runner.output(len(parts[0]), sum(widths), dtype=dtype)
        for place, part in zip(out.split_with_sizes(widths, dim=1), parts, strict=True):
            self._runner.submit(KernelCall(Op.COPY, [place, part]))
        return out

    def blank(self, like: Tensor, width: int | None = None) -> Tensor:
        shape = like.shape if width is None else (len(like), width)
        return self._runner.output(*shape, dtype=like.dtype)

    def collective(self, function: Callable[..., None], *operands: Tensor) -> None:
        if self._runner.recording is None:
            function(*operands)
        else:
            self._runner.recording.calls.append(CollectiveCall(function, operands))

    def page_bytes(self, shape: State) -> int:
        size, dtype = self._page_format(shape)
        return math.prod(size) * dtype.itemsize

    def allocate(self, shape: State, pages: int) -> Cache:
        size, dtype = self._page_format(shape)
        # With huge pages, the first token would cost two megabytes in every layer.
        memory = reserve(pages * self.page_bytes(shape), huge_pages=False)
        return Cache(shape, memory.view(dtype).view(pages, *size))

    def layout(self, shape: State) -> str:
        """The width of a vector decides the order within pages and slots."""
        return f"{self.name} {self.isa}"

    def copier(self, groups: Groups) -> Copier:
        return MemoryCopier(groups)

    def plan(self, spans: Sequence[SequenceMetadata], caches: Sequence[Cache]) -> AttentionMetadata:
        return CpuMetadata(self._runner, spans)

    def inputs(self, step: ForwardBatch, caches: Sequence[Cache]) -> ModelInputs:
        tensors = ReferenceBackend(self.device, self.dtype).inputs(step, caches)
        return replace(tensors, plan=CpuMetadata(self._runner, step.spans, step.images()))

    def executor(
        self, forward: Forward, caches: Sequence[Cache], max_spans: int, agree: Agree | None = None
    ) -> Executor:
        return RecordedExecutor(self._runner, forward, caches, max_spans)

    def sample(self, logits: Tensor, draws: Sequence[Draw]) -> list[int]:
        check("logits", logits, (len(draws), None))
        if not draws:
            return []
        tokens = torch.empty(len(draws), dtype=torch.int64)
        self._runner.submit(
            KernelCall(Op.SAMPLE, [tokens, logits.contiguous(), encode_draws(draws)])
        )
        return tokens.tolist()

    def sampler(self, limits: SamplerLimits) -> TokenSampler:
        return HostSampler(self.sample)

    def _route(
        self, op: Op, inputs: Sequence[Tensor], fixed: Sequence[Tensor | None], router: Router
    ) -> Routing:
        experts = self._runner.output(len(inputs[0]), router.top_k, dtype=torch.int32)
        weights = self._runner.output(len(inputs[0]), router.top_k)
        held, scoring = router.local, get_args(Scoring).index(router.scoring)
        groups = router.groups, router.top_groups
        parameters = (held.start, held.stop, router.normalize, scoring, *groups)
        self._runner.submit(KernelCall(op, [experts, weights, *inputs], fixed, parameters))
        return Routing(experts, weights)

    def _page_format(self, shape: State) -> tuple[tuple[int, ...], torch.dtype]:
        return page_format(shape, self.dtype if isinstance(shape, LatentKV) else self.page_dtype)

    def _map(
        self,
        op: Op,
        inputs: Sequence[Tensor],
        fixed: Sequence[Tensor | None] = (),
        *parameters: float,
    ) -> Tensor:
        """An operation whose result has the shape of its first input."""
        check_rows(inputs[0])
        out = self._runner.output(*inputs[0].shape)
        self._runner.submit(KernelCall(op, [out, *inputs], fixed, parameters))
        return out


def _check_angles(table: Tensor, x: Tensor) -> None:
    check("table", table, (None, None))
    if not 0 < table.shape[1] <= x.shape[2] or table.shape[1] % 2:
        raise ValueError(f"a table {table.shape[1]} wide cannot turn heads of {x.shape[2]}")


def _as_row(name: str, values: Tensor, x: Tensor) -> Tensor:
    row = x.shape[1:]
    try:
        spread = values.expand(row)
    except RuntimeError:
        raise ValueError(f"{name} must be {list(row)}, not {list(values.shape)}") from None
    return constant(name, spread, *row)
