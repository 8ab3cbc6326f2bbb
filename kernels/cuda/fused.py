"""The back end from SM80 up: one kernel for each operation that torch would take several for."""

from collections.abc import Hashable, Sequence
from dataclasses import replace
from functools import partial

import structlog
import torch
from torch import Tensor
from torch.nn import functional

from tailrace.kernels.cuda import encoder, hyper, rope_pairs
from tailrace.kernels.cuda.backend import FlashInferBackend, FlashInferUnavailable
from tailrace.kernels.cuda.elementwise import gate, rms_norm, rope
from tailrace.kernels.cuda.experts import mix, route, route_by_token
from tailrace.kernels.cuda.heads import FusedAttention, compare_heads
from tailrace.kernels.cuda.linear import PackedEmbedding
from tailrace.kernels.cuda.lora import TritonLoraBank, compare_lora
from tailrace.kernels.cuda.matrices import MatrixKernels
from tailrace.kernels.cuda.narrow import NarrowLinear
from tailrace.kernels.cuda.probing import Comparison, Results, passes, summary
from tailrace.kernels.cuda.rounding import rounded
from tailrace.kernels.cuda.sample import sample
from tailrace.kernels.cuda.sampler import checked_sampler
from tailrace.kernels.interface.backend import (
    Activation,
    AttentionWeights,
    EmbeddingTable,
    EncoderAttention,
    HyperConnection,
    Linear,
    SelfAttention,
)
from tailrace.kernels.interface.experts import ExpertBank, ExpertShape, Router, Routing
from tailrace.kernels.interface.lora import LoraBank, LoraShape
from tailrace.kernels.interface.packed import Matrix, Packed, require_plain
from tailrace.kernels.interface.sampling import Draw, SamplerLimits, TokenSampler
from tailrace.kernels.interface.state import PagedKV, State
from tailrace.kernels.reference.backend import ReferenceBackend

log = structlog.get_logger()


class FusedBackend(FlashInferBackend):
    """The `Backend` of our Triton kernels, with FlashInfer's attention for prompts.

    A kernel with a plainer one behind it serves only once it `passes` its comparison. It is
    compiled for a layer's sizes, and so compared as that layer is built.
    """

    unpacks = False

    def __init__(
        self,
        device: torch.device,
        dtype: torch.dtype,
        shapes: Sequence[State],
        page_dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(device, dtype, shapes, page_dtype)
        self._check_triton()
        self._matrices = MatrixKernels(device, dtype, torch.cuda.get_device_capability(device))
        self._reference = ReferenceBackend(device, dtype, self.page_dtype)
        self._passed: dict[Hashable, bool] = {}

    def linear(self, weight: Matrix, bias: Tensor | None = None) -> Linear:
        if isinstance(weight, Packed):
            return self._matrices.linear(weight, bias)
        return self._narrow_or(super().linear(weight, bias), weight, bias, gated=False)

    def gated_linear(self, gate: Matrix, up: Matrix) -> Linear:
        if isinstance(gate, Packed):
            return self._matrices.gated_linear(gate, up)
        both = torch.cat([gate, require_plain(up)])

        def project(x: Tensor) -> Tensor:
            gated, plain = functional.linear(x, both).chunk(2, dim=-1)
            return self.gate(plain, gated, "silu")

        return self._narrow_or(project, both, None, gated=True)

    def vocabulary(self, weight: Matrix) -> EmbeddingTable:
        if isinstance(weight, Packed):
            return PackedEmbedding(weight, self.dtype)
        return super().vocabulary(weight)

    def lora_bank(self, shape: LoraShape) -> LoraBank:
        zeros = partial(torch.zeros, dtype=self.dtype, device=self.device)
        if self._passes("lora", partial(compare_lora, shape, zeros), shape):
            return TritonLoraBank(shape, zeros)
        return super().lora_bank(shape)

    def attention(self, shape: PagedKV, weights: AttentionWeights) -> SelfAttention:
        comparison = partial(compare_heads, self._reference, shape, weights)
        table = None if weights.table is None else weights.table.shape
        sizes = shape, table, weights.axes is None, weights.norms is None
        if self._passes("rope_and_append", comparison, *sizes):
            return FusedAttention(weights)
        return super().attention(shape, weights)

    def encoder_attention(self, lengths: Sequence[int]) -> EncoderAttention:
        torch.cuda.set_device(self.device)  # Kernels run on the device of the calling thread.
        tiled, plain = encoder.TiledAttention(lengths, self.device), super().encoder_attention

        def attend(q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None = None) -> Tensor:
            sizes = q.shape[1], q.shape[2], bias is not None
            comparison = partial(encoder.compare_attention, self._reference, *sizes)
            is_right = self._passes("encoder attention", comparison, *sizes)
            return (tiled if is_right else plain(lengths))(q, k, v, bias)

        return attend

    def add_layer_norm(
        self, x: Tensor, residual: Tensor, weight: Tensor, bias: Tensor, eps: float
    ) -> Tensor:
        sizes = x.shape[1], residual.dtype
        comparison = partial(encoder.compare_layer_norm, self._reference, *sizes)
        if self._passes("encoder norm", comparison, *sizes):
            return encoder.add_layer_norm(x, residual, weight, bias, eps)
        return super().add_layer_norm(x, residual, weight, bias, eps)

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        return rms_norm(x, None, weight, eps, self.dtype, twin=self._norm_rounds(x))

    def add_rms_norm(self, x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> Tensor:
        return rms_norm(x, residual, weight, eps, self.dtype, twin=self._norm_rounds(x))

    def rope(
        self, q: Tensor, k: Tensor, positions: Tensor, table: Tensor, axes: Tensor | None = None
    ) -> None:
        rope(q, k, positions, table, axes)

    def rope_pairs(
        self, x: Tensor, positions: Tensor, table: Tensor, lag: int = 0, inverse: bool = False
    ) -> None:
        sizes = x.shape[1], table.shape[1], lag, inverse
        serves = self._passes("rope", partial(rope_pairs.compare, self._reference, *sizes), *sizes)
        (rope_pairs.rotate if serves else super().rope_pairs)(x, positions, table, lag, inverse)

    def collapse_streams(
        self, streams: Tensor, products: Tensor, connection: HyperConnection
    ) -> tuple[Tensor, Tensor]:
        sizes = streams.shape[1], streams.shape[2], connection.iterations
        comparison = partial(hyper.compare_collapse, self._reference, *sizes)
        if self._passes("collapse of streams", comparison, *sizes):
            return hyper.collapse(streams, products, connection)
        return super().collapse_streams(streams, products, connection)

    def expand_streams(self, x: Tensor, streams: Tensor, mixing: Tensor) -> Tensor:
        sizes = streams.shape[1], streams.shape[2]
        comparison = partial(hyper.compare_expand, self._reference, *sizes)
        if self._passes("expansion of streams", comparison, *sizes):
            return hyper.expand(x, streams, mixing)
        return super().expand_streams(x, streams, mixing)

    def gate(self, x: Tensor, by: Tensor, activation: Activation) -> Tensor:
        return gate(x, by, activation)

    def route(self, logits: Tensor, router: Router) -> Routing:
        rule = router.experts, router.top_k, router.scoring, router.groups, router.top_groups
        comparison = partial(self._compare_routing, logits.shape[1], router)
        if router.scoring == "softmax" or self._passes("routing", comparison, *rule):
            return route(logits, router)
        return super().route(logits, router)

    def route_by_token(
        self, logits: Tensor, tokens: Tensor, table: Tensor, router: Router
    ) -> Routing:
        def comparison() -> tuple[Results, Results]:
            drawn = torch.randn(5, logits.shape[1], generator=torch.Generator().manual_seed(0))
            some = torch.arange(len(drawn), device=self.device) * len(table) // len(drawn)
            operands = drawn.to(logits), some, table, router
            return route_by_token(*operands), self._reference.route_by_token(*operands)

        if self._passes(
            "routing by token", comparison, router.experts, router.top_k, router.scoring
        ):
            return route_by_token(logits, tokens, table, router)
        return super().route_by_token(logits, tokens, table, router)

    def expert_bank(self, shape: ExpertShape, slots: int) -> ExpertBank:
        return self._matrices.expert_bank(shape, slots)

    def mix_experts(self, outputs: Tensor, routing: Routing) -> Tensor:
        return mix(outputs, routing)

    def sample(self, logits: Tensor, draws: Sequence[Draw]) -> list[int]:
        with torch.cuda.device(self.device):
            return sample(logits, draws)

    def sampler(self, limits: SamplerLimits) -> TokenSampler:
        return checked_sampler(limits, self.device, super().sampler(limits))

    def _narrow_or(
        self, wide: Linear, weight: Tensor, bias: Tensor | None, *, gated: bool
    ) -> Linear:
        if weight.dtype != self.dtype or not weight.is_contiguous():
            return wide
        narrow = NarrowLinear(weight, bias, wide, self._planner.card.sms, gated=gated)
        sizes = weight.shape, bias is None, gated
        return narrow if self._passes("narrow_product", narrow.compare, *sizes) else wide

    def _norm_rounds(self, x: Tensor) -> bool:
        """Whether it also gives the FP8 that a product will want. First asked in the warm-up."""
        wanted, width = self._matrices.rounds_activations and x.ndim == 2, x.shape[-1]
        return wanted and self._passes("rounding norm", partial(self._compare_twin, width), width)

    def _check_triton(self) -> None:
        try:
            with torch.cuda.device(self.device):
                x = torch.ones(1, 16, device=self.device)
                gate(x, x, "silu")
        except Exception as error:  # From a compiler, the linker or the driver.
            log.debug("Triton failed", exc_info=True)
            raise FlashInferUnavailable(
                f"Triton could not compile or run a kernel ({summary(error)}); "
                "it needs a C compiler and Python's headers"
            ) from error

    def _passes(self, name: str, comparison: Comparison, *sizes: Hashable) -> bool:
        """Compares a kernel once for each of the `sizes` that it is compiled for."""
        if (name, sizes) not in self._passed:
            with torch.cuda.device(self.device):
                self._passed[name, sizes] = passes(name, comparison)
        return self._passed[name, sizes]

    def _compare_routing(self, width: int, router: Router) -> tuple[Results, Results]:
        logits = torch.randn(5, width, generator=torch.Generator().manual_seed(0)).to(self.device)
        if router.bias is not None:  # The model's own may leave scores that only rounding parts.
            router = replace(router, bias=logits[0].flip(0) / 8)
        return route(logits, router), self._reference.route(logits, router)

    def _compare_twin(self, width: int) -> tuple[Results, Results]:
        x = torch.rand(3, width, generator=torch.Generator().manual_seed(0)) - 0.5
        x = x.to(self.device, self.dtype)
        ours, theirs = x.flip(1), x.flip(1)
        out = rms_norm(x, ours, x[0], 1e-6, self.dtype, twin=True)
        expected = self._reference.add_rms_norm(x, theirs, x[0], 1e-6)
        return (out, rounded(out).unpack(), ours), (expected, expected, theirs)
