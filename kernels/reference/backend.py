"""The reference's operations that have no state."""

import math
from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from tailrace.kernels.interface.backend import (
    AXES,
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
from tailrace.kernels.interface.experts import (
    NO_EXPERT,
    ExpertBank,
    ExpertShape,
    Router,
    Routing,
    Scoring,
)
from tailrace.kernels.interface.lora import LoraBank, LoraShape
from tailrace.kernels.interface.packed import Matrix, concatenate
from tailrace.kernels.interface.sampling import Draw, SamplerLimits, TokenSampler
from tailrace.kernels.interface.state import (
    Cache,
    LatentKV,
    Paged,
    PagedKV,
    Recurrent,
    SequenceMetadata,
    State,
)
from tailrace.kernels.reference import hyper, sampling
from tailrace.kernels.reference.attention import (
    ReferenceMetadata,
    SeparateAttention,
    allocate_pages,
    attend_within,
)
from tailrace.kernels.reference.copies import MemoryCopier, StreamCopier
from tailrace.kernels.reference.latent import AbsorbedAttention, allocate_entries, project_heads
from tailrace.kernels.reference.linear import ReferenceEmbedding, ReferenceExpertBank, project
from tailrace.kernels.reference.lora import ReferenceLoraBank

_ACTIVATIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    "silu": functional.silu,
    "sigmoid": torch.sigmoid,
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "relu2": lambda x: x.relu().square(),
}
_SCORINGS: dict[Scoring, Callable[[Tensor], Tensor]] = {
    "softmax": partial(torch.softmax, dim=-1),
    "sigmoid": torch.sigmoid,
    "sqrtsoftplus": lambda x: functional.softplus(x).sqrt(),
}
_LEAST_SUM = 1e-20  # Every score but a softmax's may round to zero.


class ReferenceBackend:
    """The `Backend` in plain torch, to which the others are held."""

    name = "reference"
    page_size = 16
    unpacks = True
    runs_ahead = False

    def __init__(
        self, device: torch.device, dtype: torch.dtype, page_dtype: torch.dtype | None = None
    ) -> None:
        self.device = device
        self.dtype = dtype
        self.page_dtype = page_dtype or dtype

    def linear(self, weight: Matrix, bias: Tensor | None = None) -> Linear:
        return lambda x: project(x, weight, bias)

    def float32_linear(self, weight: Tensor) -> Linear:
        return lambda x: functional.linear(x.float(), weight)

    def gated_linear(self, gate: Matrix, up: Matrix) -> Linear:
        both = concatenate([gate, up])

        def gated_product(x: Tensor) -> Tensor:
            gated, plain = project(x, both).chunk(2, dim=-1)
            return functional.silu(gated) * plain

        return gated_product

    def head_linear(self, weight: Tensor) -> Linear:
        return partial(project_heads, weight)

    def vocabulary(self, weight: Matrix) -> EmbeddingTable:
        return ReferenceEmbedding(weight, self.dtype)

    def lora_bank(self, shape: LoraShape) -> LoraBank:
        return ReferenceLoraBank(shape, partial(torch.zeros, dtype=self.dtype, device=self.device))

    def attention(self, shape: PagedKV, weights: AttentionWeights) -> SelfAttention:
        return SeparateAttention(self, weights)

    def latent_attention(self, shape: LatentKV, keys: Tensor, values: Tensor) -> LatentHeads:
        return AbsorbedAttention(self, keys, values)

    def encoder_attention(self, lengths: Sequence[int]) -> EncoderAttention:
        return partial(attend_within, list(lengths))

    def add_layer_norm(
        self, x: Tensor, residual: Tensor, weight: Tensor, bias: Tensor, eps: float
    ) -> Tensor:
        summed = x.float() + residual
        return functional.layer_norm(summed, x.shape[-1:], weight, bias, eps).to(x.dtype)

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        wide = x.float()
        unit = wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + eps)
        return (unit * weight).to(self.dtype)

    def add_rms_norm(self, x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> Tensor:
        return self.rms_norm(residual.add_(x), weight, eps)

    def rope(
        self, q: Tensor, k: Tensor, positions: Tensor, table: Tensor, axes: Tensor | None = None
    ) -> None:
        rows = table[positions] if axes is None else table.gather(0, positions[:, axes.repeat(2)])
        cos, sin = rows[:, None].chunk(2, dim=-1)
        for x in (q, k):
            turning = x[..., : table.shape[-1]]
            a, b = turning.float().chunk(2, dim=-1)
            turning.copy_(torch.cat([a * cos - b * sin, b * cos + a * sin], dim=-1))

    def rope_pairs(
        self, x: Tensor, positions: Tensor, table: Tensor, lag: int = 0, inverse: bool = False
    ) -> None:
        cos, sin = table[(positions - lag).clamp(min=0), None].chunk(2, dim=-1)
        sin = -sin if inverse else sin
        pairs = torch.unflatten(x[..., -table.shape[-1] :], -1, (-1, 2))
        a, b = pairs.float().unbind(-1)
        pairs.copy_(torch.stack([a * cos - b * sin, b * cos + a * sin], dim=-1))

    def collapse_streams(
        self, streams: Tensor, products: Tensor, connection: HyperConnection
    ) -> tuple[Tensor, Tensor]:
        return hyper.collapse(streams, products, connection)

    def expand_streams(self, x: Tensor, streams: Tensor, mixing: Tensor) -> Tensor:
        return hyper.expand(x, streams, mixing)

    def clamp(self, x: Tensor, low: float, high: float) -> Tensor:
        return x.clamp(low, high)

    def add(self, x: Tensor, y: Tensor) -> Tensor:
        return x + y

    def add_embeddings(self, x: Tensor, inputs: ModelInputs, offset: int) -> None:
        if inputs.embeddings is not None:
            rows = inputs.embeddings[(-1 - inputs.tokens).clamp(min=0) + offset]
            x.add_(rows.masked_fill_(inputs.tokens[:, None] >= 0, 0))

    def affine(self, x: Tensor, scale: Tensor, shift: Tensor | None = None) -> Tensor:
        return x * scale if shift is None else x * scale + shift

    def scale(self, x: Tensor, factor: float | Tensor) -> Tensor:
        return x * factor

    def soft_cap(self, x: Tensor, cap: float) -> Tensor:
        return x.div_(cap).tanh_().mul_(cap)

    def activate(self, x: Tensor, activation: Activation) -> Tensor:
        return _ACTIVATIONS[activation](x)

    def gate(self, x: Tensor, by: Tensor, activation: Activation) -> Tensor:
        return (x * self.activate(by.float(), activation)).to(x.dtype)

    def mix_heads(self, x: Tensor, matrix: Tensor) -> Tensor:
        return (matrix @ x.float()).to(x.dtype)

    def route(self, logits: Tensor, router: Router) -> Routing:
        scores = _SCORINGS[router.scoring](logits.float())
        biased = scores if router.bias is None else scores + router.bias
        if router.top_groups < router.groups:
            groups = biased.view(len(biased), router.groups, biased.shape[1] // router.groups)
            order = groups.topk(2).values.sum(dim=-1).argsort(descending=True, stable=True)
            dropped = order[:, router.top_groups :, None].expand(-1, -1, groups.shape[2])
            biased = groups.scatter(1, dropped, -math.inf).flatten(1)
        picks = biased.argsort(dim=-1, descending=True, stable=True)[:, : router.top_k]
        return _weighed(picks, scores, router)

    def route_by_token(
        self, logits: Tensor, tokens: Tensor, table: Tensor, router: Router
    ) -> Routing:
        return _weighed(table[tokens].long(), _SCORINGS[router.scoring](logits.float()), router)

    def expert_bytes(self, shape: ExpertShape) -> int:
        bank = ReferenceExpertBank(shape, 1, torch.device("meta"), self.dtype)
        return sum(stack.nbytes for stack in bank.stacks)

    def expert_bank(self, shape: ExpertShape, slots: int) -> ExpertBank:
        return ReferenceExpertBank(shape, slots, self.device, self.dtype)

    def mix_experts(self, outputs: Tensor, routing: Routing) -> Tensor:
        weighted = outputs * routing.weights[..., None]
        skipped = routing.experts[..., None] == NO_EXPERT
        return weighted.masked_fill(skipped, 0).sum(dim=1).to(outputs.dtype)

    def select(self, x: Tensor, rows: Tensor) -> Tensor:
        return x[rows]

    def select_columns(self, x: Tensor, columns: Tensor) -> Tensor:
        return x.index_select(1, columns)

    def join_columns(self, parts: Sequence[Tensor]) -> Tensor:
        return torch.cat(tuple(parts), dim=1)

    def blank(self, like: Tensor, width: int | None = None) -> Tensor:
        return like.new_empty(like.shape if width is None else (len(like), width))

    def collective(self, function: Callable[..., None], *operands: Tensor) -> None:
        function(*operands)

    def page_bytes(self, shape: State) -> int:
        if isinstance(shape, Recurrent):
            return math.prod(shape.size) * torch.float32.itemsize
        page = self._allocate_pages(shape, 1, torch.device("meta"))
        return page.data.nbytes + (0 if page.scales is None else page.scales.nbytes)

    def allocate(self, shape: State, pages: int) -> Cache:
        if isinstance(shape, Recurrent):
            slots = torch.empty(pages, *shape.size, dtype=torch.float32, device=self.device)
            return Cache(shape, slots)
        return self._allocate_pages(shape, pages, self.device)

    def layout(self, shape: State) -> str:
        return self.name

    def copier(self, groups: Groups) -> Copier:
        if self.device.type == "cuda":
            return StreamCopier(groups, self.device)
        return MemoryCopier(groups)

    def _allocate_pages(self, shape: Paged, pages: int, device: torch.device) -> Cache:
        if isinstance(shape, LatentKV):
            return allocate_entries(shape, pages, self.page_size, self.dtype, device)
        return allocate_pages(shape, pages, self.page_size, self.page_dtype, device)

    def plan(self, spans: Sequence[SequenceMetadata], caches: Sequence[Cache]) -> AttentionMetadata:
        return ReferenceMetadata(spans, self.page_size, self.device)

    def inputs(self, step: ForwardBatch, caches: Sequence[Cache]) -> ModelInputs:
        flat = [span.start + i for span in step.spans for i in range(span.length)]
        slots = [span.adapter for span in step.spans for _ in range(span.length)]
        tokens, positions, rows, places, adapters = (
            torch.tensor(values, dtype=torch.int64, device=self.device)
            for values in (step.tokens, flat, step.rows, step.places or [], slots)
        )
        take_pending(step, tokens)
        places = places.view(-1, AXES) if step.places else positions[:, None].repeat(1, AXES)
        plan = ReferenceMetadata(step.spans, self.page_size, self.device, step.images())
        return ModelInputs(tokens, positions, rows, plan, places, step.embeddings, adapters)

    def executor(
        self, forward: Forward, caches: Sequence[Cache], max_spans: int, agree: Agree | None = None
    ) -> Executor:
        return lambda step: forward(self.inputs(step, caches), caches)

    def sample(self, logits: Tensor, draws: Sequence[Draw]) -> list[int]:
        return sampling.sample(logits, draws)

    def sampler(self, limits: SamplerLimits) -> TokenSampler:
        return sampling.HostSampler(self.sample)


def _weighed(picks: Tensor, scores: Tensor, router: Router) -> Routing:
    weights = scores.gather(-1, picks)
    if router.normalize:
        weights = weights / (weights.sum(dim=-1, keepdim=True) + _LEAST_SUM)
    if router.scales is not None:
        weights = weights * router.scales[picks]
    held = router.local
    elsewhere = (picks < held.start) | (picks >= held.stop)
    return Routing((picks - held.start).masked_fill(elsewhere, NO_EXPERT).int(), weights)


def take_pending(step: ForwardBatch, tokens: Tensor) -> None:
    """Copies a step's pending tokens into its other ones, on the device."""
    if step.sampled is not None and step.pending:
        indices = torch.tensor([list(step.pending), list(step.pending.values())])
        at, source = indices.to(tokens.device, non_blocking=True)
        tokens[at] = step.sampled[source].clamp(min=0)
