"""Gated DeltaNet on FlashInfer's kernels where they serve, and on ours elsewhere.

FlashInfer's need the CuTe DSL, and CUDA 13 on compute capability 10.x.
"""

import importlib
from collections.abc import Callable, Iterator, Sequence
from itertools import groupby
from typing import NamedTuple, Self

import structlog
import torch
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from tailrace.kernels.cuda.attention import aligned
from tailrace.kernels.cuda.launch import blocks
from tailrace.kernels.cuda.probing import differs, summary
from tailrace.kernels.cuda.recurrent import delta_rule
from tailrace.kernels.cuda.tables import SlotTables, slot_columns, upload
from tailrace.kernels.interface.backend import NOWHERE, Decay, SequenceMetadata

log = structlog.get_logger()

HEAD_DIM = 128  # Of keys and of values. FlashInfer's prefill has no other.
SHORTEST_PROMPT = 32
PROBE_LENGTHS = (70, 1, 67, 3)  # Its chunks are of 64 tokens.
PROBE_STATES = (1, 65, 384)  # Its decode is compiled for three ranges of sequences times heads.


class DeltaOperands(NamedTuple):
    """The arguments of `AttentionMetadata.delta_rule`."""

    q: Tensor
    k: Tensor
    v: Tensor
    a: Tensor
    b: Tensor
    decay: Decay


class Prompts(NamedTuple):
    """Long spans that lie next to each other in a step."""

    first_span: int
    first_token: int
    lengths: list[int]


class DeltaStep(NamedTuple):
    """What the host knows of a step's spans. A graph can capture a step that has no `prompts`."""

    decodes: bool = False  # Each span has one token, and a source unless it is padding.
    prompts: tuple[Prompts, ...] = ()

    @classmethod
    def of(cls, spans: Sequence[SequenceMetadata], shortest: int = SHORTEST_PROMPT) -> Self:
        prompts, span, token = [], 0, 0
        for is_long, run in groupby((span.length for span in spans), lambda n: n >= shortest):
            lengths = list(run)
            if is_long:
                prompts.append(Prompts(span, token, lengths))
            span, token = span + len(lengths), token + sum(lengths)
        decodes = all(span.length == 1 and span.source != NOWHERE for span in spans)
        return cls(decodes, tuple(prompts))


Kernel = Callable[[DeltaOperands, Tensor, SlotTables], Tensor]


class FlashInferDeltaKernels(NamedTuple):
    """FlashInfer's kernels that serve one shape of layer."""

    prefill: Kernel | None = None
    decode: Kernel | None = None


class DeltaKernels:
    """The choice of kernels for each shape of DeltaNet layer, made when the warm-up meets it.

    Only then is the number of key heads known, for which FlashInfer compiles. If either of its
    kernels serves, ours too keeps a head's state as FlashInfer does: a row for each value.
    """

    def __init__(self) -> None:
        self.delegated: dict[tuple[torch.Size, torch.Size], FlashInferDeltaKernels] = {}
        self._log_rates = WeakTensorKeyDictionary()

    def run(
        self,
        x: DeltaOperands,
        states: Tensor,
        slots: SlotTables,
        step: DeltaStep | bool,
        out: Tensor | None = None,
    ) -> Tensor:
        shape = x.k.shape[1:], x.v.shape[1:]
        if shape not in self.delegated:
            self.delegated[shape] = self._choose(x)
        delegated = self.delegated[shape]
        if isinstance(step, DeltaStep):
            kernel = delegated.decode if step.decodes else None
        elif len(x.v) > len(slots.sources):
            kernel = delegated.prefill
        else:  # FlashInfer's decode takes a span with no source for padding, and skips it.
            kernel = delegated.decode if step else None
        if kernel is None:
            return delta_rule(*x, states, slots, key_last=any(delegated), out=out)
        return kernel(x, states, slots) if out is None else out.copy_(kernel(x, states, slots))

    def _prefill(self, x: DeltaOperands, states: Tensor, slots: SlotTables) -> Tensor:
        library = importlib.import_module("flashinfer.gdn_prefill")
        result: tuple[Tensor, Tensor] = library.chunk_gated_delta_rule(
            x.q.contiguous(),
            x.k.contiguous(),
            aligned(x.v.contiguous()),
            g=x.a,
            beta=x.b.float(),  # Or its sigmoid would be rounded to 16 bits.
            use_qk_l2norm_in_kernel=True,
            use_gate_in_kernel=True,
            A_log=self._log_rate(x.decay),
            dt_bias=x.decay.bias,
            beta_is_logit=True,
            cu_seqlens=slots.token_offsets,
            initial_state=states,
            state_indices=slots.sources,
            output_final_state=True,
            output_state=states,
            output_state_indices=slots.targets,
            backend="flashinfer",
        )
        return result[0]

    def _decode(self, x: DeltaOperands, states: Tensor, slots: SlotTables) -> Tensor:
        library = importlib.import_module("flashinfer.gdn_decode")
        out = x.v.new_empty(x.v.shape)
        library.gated_delta_rule_decode_pretranspose(
            *(aligned(part)[:, None] for part in (x.q, x.k, x.v)),
            state=None,
            A_log=self._log_rate(x.decay),
            a=x.a[:, None],
            dt_bias=x.decay.bias,
            b=x.b[:, None],
            output=out[:, None],
            use_qk_l2norm=True,
            initial_state=states,
            initial_state_indices=slots.sources,
            output_state_indices=slots.targets,
            backend="flashinfer",
        )
        return out

    def _log_rate(self, decay: Decay) -> Tensor:
        if decay.rate not in self._log_rates:
            self._log_rates[decay.rate] = decay.rate.log()
        log_rate: Tensor = self._log_rates[decay.rate]
        return log_rate

    def _choose(self, x: DeltaOperands) -> FlashInferDeltaKernels:
        if not x.k.shape[2] == x.v.shape[2] == HEAD_DIM:
            return FlashInferDeltaKernels()
        prefill = _checked("delta_prefill", self._prefill, x, [_prefill_spans()])
        # Its decode rounds float16 to bfloat16, and is not made for cards before Hopper.
        if x.v.dtype != torch.bfloat16 or torch.cuda.get_device_capability(x.v.device) < (9, 0):
            return FlashInferDeltaKernels(prefill)
        steps = [_decode_spans(blocks(states, x.v.shape[1])) for states in PROBE_STATES]
        return FlashInferDeltaKernels(prefill, _checked("delta_decode", self._decode, x, steps))


def _checked(
    name: str, kernel: Kernel, like: DeltaOperands, steps: list[list[SequenceMetadata]]
) -> Kernel | None:
    """The kernel, if it builds and gives the outputs and the states that ours does."""
    try:
        if not any(differs(*pair) for spans in steps for pair in _results(kernel, like, spans)):
            return kernel
        reason = "it differs from ours"
    except Exception as error:  # Compilers, the driver and FlashInfer each raise their own types.
        log.debug("FlashInfer failed", exc_info=True)
        reason = summary(error)
    log.warning("Using our kernel in place of FlashInfer's", kernel=name, reason=reason)
    return None


def _results(
    kernel: Kernel, like: DeltaOperands, spans: list[SequenceMetadata]
) -> Iterator[tuple[Tensor, Tensor]]:
    """The kernel's beside ours, on random operands that are views as a model's are."""
    device, key_heads, heads = like.v.device, like.k.shape[1], like.v.shape[1]
    generator = torch.Generator().manual_seed(0)

    def random(*size: int) -> Tensor:
        return torch.randn(size, generator=generator).to(device)

    tokens, sizes = sum(span.length for span in spans), [key_heads, key_heads, heads]
    q, k, v = random(tokens, sum(sizes), HEAD_DIM).to(like.v.dtype).split_with_sizes(sizes, dim=1)
    b, a = random(tokens, 2 * heads).to(like.v.dtype).chunk(2, dim=1)
    x = DeltaOperands(q, k, v, a, b, Decay(random(heads).exp() / 16, random(heads)))
    slots = SlotTables(*upload(slot_columns(spans), device))
    theirs = random(len(spans) + 1, heads, HEAD_DIM, HEAD_DIM) / 4
    theirs[[span.target for span in spans if span.target != span.source]] = torch.nan
    ours = theirs.clone()
    yield kernel(x, theirs, slots), delta_rule(*x, ours, slots, key_last=True)
    yield theirs, ours


def _prefill_spans() -> list[SequenceMetadata]:
    """A fresh start, a step in place, and two forks of slot 0."""
    pairs = enumerate(zip(PROBE_LENGTHS, (NOWHERE, 2, 0, 0), strict=True), start=1)
    return [SequenceMetadata(0, length, (), (), source, slot) for slot, (length, source) in pairs]


def _decode_spans(count: int) -> list[SequenceMetadata]:
    """Steps in place and forks of slot 0, in turn."""
    return [
        SequenceMetadata(0, 1, (), (), slot if slot % 2 else 0, slot)
        for slot in range(1, count + 1)
    ]
