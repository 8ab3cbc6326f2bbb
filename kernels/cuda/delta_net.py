"""Gated DeltaNet on FlashInfer's kernels where they serve, and on ours elsewhere.

Prompts go through a chunked kernel, and the other spans of their step through our recurrence.
FlashInfer's kernels need the CuTe DSL, and CUDA 13 on compute capability 10.x.
"""

import importlib
from collections.abc import Callable, Sequence
from functools import partial
from itertools import groupby
from typing import NamedTuple, Self

import torch
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from tailrace.kernels.cuda.attention import aligned
from tailrace.kernels.cuda.delta_chunks import PromptOperands, Prompts, chunked_delta_rule, prepare
from tailrace.kernels.cuda.launch import blocks
from tailrace.kernels.cuda.probing import passes
from tailrace.kernels.cuda.recurrent import DeltaOperands, delta_rule
from tailrace.kernels.cuda.tables import SlotTables, slot_columns, upload
from tailrace.kernels.interface.backend import Decay
from tailrace.kernels.interface.state import NOWHERE, Cache, Recurrent, SequenceMetadata
from tailrace.kernels.reference.attention import ReferenceMetadata

HEAD_DIM = 128  # Of keys and of values. FlashInfer's prefill has no other.
SHORTEST_PROMPT = 32  # A shorter span is not worth the three launches of a chunked kernel.
# FlashInfer gives each head of each prompt one SM. Its parallel prefill cuts prompts into pieces,
# which pays for twice the arithmetic where they are long, and would leave half of an H100 idle.
PARALLEL_FROM_TOKENS, PARALLEL_UP_TO_STATES = 1024, 64
PROBE_LENGTHS = (150, 33, 40)  # Chunks are of 64 tokens.
PROBE_STATES = (1, 65, 384)  # Its decode is compiled for three ranges of sequences times heads.

PromptKernel = Callable[[PromptOperands, Tensor, SlotTables, Prompts, Tensor], None]
DecodeKernel = Callable[[DeltaOperands, Tensor, SlotTables, Tensor], None]


class DeltaStep(NamedTuple):
    """What the host knows of a step's spans. A graph can capture a step that has no `prompts`."""

    decodes: bool = False  # Each span has one token, and a source unless it is padding.
    prompts: tuple[Prompts, ...] = ()
    longest_other: int | None = None  # Of the spans that are not among them.

    @classmethod
    def of(cls, spans: Sequence[SequenceMetadata]) -> Self:
        prompts, longest_other, span, token = [], 0, 0, 0
        for is_long, run in groupby((each.length for each in spans), SHORTEST_PROMPT.__le__):
            lengths = list(run)
            if is_long:
                prompts.append(Prompts(span, token, lengths))
            else:
                longest_other = max(longest_other, *lengths)
            span, token = span + len(lengths), token + sum(lengths)
        decodes = all(each.length == 1 and each.source != NOWHERE for each in spans)
        return cls(decodes, tuple(prompts), longest_other)


class DeltaChoice(NamedTuple):
    """The kernels that serve one shape of layer in place of our recurrence."""

    key_last: bool = False  # A head's state has a row for each value, as FlashInfer needs.
    decode: DecodeKernel | None = None
    chunked: PromptKernel | None = None
    parallel: PromptKernel | None = None

    def run(
        self, x: DeltaOperands, states: Tensor, slots: SlotTables, step: DeltaStep, out: Tensor
    ) -> None:
        if step.decodes and self.decode:
            self.decode(x, states, slots, out)
        elif step.prompts and self.chunked:
            for prompts in step.prompts:
                is_long = max(prompts.lengths) >= PARALLEL_FROM_TOKENS
                are_few = len(prompts.lengths) * x.v.shape[1] <= PARALLEL_UP_TO_STATES
                kernel = self.parallel if self.parallel and is_long and are_few else self.chunked
                kernel(prepare(x, prompts), states, slots, prompts, out)
            if step.longest_other:
                delta_rule(x, states, slots, out, self.key_last, step.longest_other)
        else:
            delta_rule(x, states, slots, out, self.key_last)


class DeltaKernels:
    """The `DeltaChoice` for each shape of layer, made when the warm-up meets it.

    Only then is the number of key heads known, for which FlashInfer compiles.
    """

    def __init__(self) -> None:
        self._choices: dict[tuple[torch.Size, torch.Size], DeltaChoice] = {}

    def run(
        self,
        x: DeltaOperands,
        states: Tensor,
        slots: SlotTables,
        step: DeltaStep,
        out: Tensor | None = None,
    ) -> Tensor:
        shape = x.k.shape[1:], x.v.shape[1:]
        if shape not in self._choices:
            self._choices[shape] = _choose(x)
        out = x.v.new_empty(x.v.shape) if out is None else out
        self._choices[shape].run(x, states, slots, step, out)
        return out

    def is_key_last(self, shape: Recurrent) -> bool:
        """Whether such states lie transposed, which depends on the kernels that have passed."""
        return any(
            choice.key_last and shape.size == (heads, key_dim, value_dim)
            for ((_, key_dim), (heads, value_dim)), choice in self._choices.items()
        )


def flashinfer_chunked(
    x: PromptOperands, states: Tensor, slots: SlotTables, prompts: Prompts, out: Tensor
) -> None:
    _prefill(
        x,
        slots,
        prompts,
        out,
        initial_state=states,
        state_indices=slots.sources[prompts.spans],
        output_state=states,
        output_state_indices=slots.targets[prompts.spans],
        use_cp=False,
    )


def flashinfer_parallel(
    x: PromptOperands, states: Tensor, slots: SlotTables, prompts: Prompts, out: Tensor
) -> None:
    """`output_state_indices` would switch this kernel off, so it works on copies of the states."""
    sources = slots.sources[prompts.spans]
    initial = states[sources].masked_fill_((sources == NOWHERE)[:, None, None, None], 0)
    final = torch.empty_like(initial)
    _prefill(x, slots, prompts, out, initial_state=initial, output_state=final, use_cp=True)
    states.index_copy_(0, slots.targets[prompts.spans], final)


def _prefill(
    x: PromptOperands, slots: SlotTables, prompts: Prompts, out: Tensor, **options: object
) -> None:
    offsets = slots.token_offsets[prompts.spans.start : prompts.spans.stop + 1]
    importlib.import_module("flashinfer.gdn_prefill").chunk_gated_delta_rule(
        x.q,
        x.k,
        x.v,
        g=x.alpha,
        beta=x.beta,
        cu_seqlens=offsets - prompts.first_token if prompts.first_token else offsets,
        max_seqlen=max(prompts.lengths),
        output=out[prompts.tokens],
        output_final_state=True,
        backend="flashinfer",
        **options,
    )


class FlashInferDecode:
    """A `DecodeKernel`. It takes a span with no source for padding, and skips it."""

    def __init__(self) -> None:
        self._log_rates = WeakTensorKeyDictionary()

    def __call__(self, x: DeltaOperands, states: Tensor, slots: SlotTables, out: Tensor) -> None:
        if x.decay.rate not in self._log_rates:
            self._log_rates[x.decay.rate] = x.decay.rate.log()
        importlib.import_module("flashinfer.gdn_decode").gated_delta_rule_decode_pretranspose(
            *(aligned(part)[:, None] for part in (x.q, x.k, x.v)),
            state=None,
            A_log=self._log_rates[x.decay.rate],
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


def _choose(x: DeltaOperands) -> DeltaChoice:
    capability, heads = torch.cuda.get_device_capability(x.v.device), x.v.shape[1]
    if capability < (8, 0):  # Neither FlashInfer nor Triton uses its tensor cores.
        return DeltaChoice()
    prompts = prompt_spans()
    decode = chunked = parallel = None
    if x.k.shape[2] == x.v.shape[2] == HEAD_DIM:
        tried = DeltaChoice(True, chunked=flashinfer_chunked)
        if _checked("flashinfer_delta_prefill", tried, x, [prompts]):
            chunked = flashinfer_chunked
        # On Ampere its parallel prefill pays only from 8,192 tokens, and with few heads.
        if chunked and capability >= (9, 0):
            tried = DeltaChoice(True, chunked=flashinfer_parallel)
            if _checked("flashinfer_parallel_prefill", tried, x, [prompts[:1], prompts]):
                parallel = flashinfer_parallel
        # Its decode rounds float16 to bfloat16, and is not made for cards before Hopper.
        if x.v.dtype == torch.bfloat16 and capability >= (9, 0):
            tried = DeltaChoice(True, FlashInferDecode())
            steps = [_decode_spans(blocks(states, heads)) for states in PROBE_STATES]
            if _checked("flashinfer_delta_decode", tried, x, steps):
                decode = tried.decode
    choice = DeltaChoice(bool(decode or chunked), decode, chunked, parallel)
    if chunked:
        return choice
    tried = choice._replace(chunked=partial(chunked_delta_rule, key_last=choice.key_last))
    return tried if _checked("delta_chunks", tried, x, [prompts]) else choice


def _checked(
    name: str, choice: DeltaChoice, like: DeltaOperands, steps: list[list[SequenceMetadata]]
) -> bool:
    return all(passes(name, partial(_results, choice, like, spans)) for spans in steps)


def _results(
    choice: DeltaChoice, like: DeltaOperands, spans: list[SequenceMetadata]
) -> tuple[list[Tensor], list[Tensor]]:
    """Its outputs and states, then the reference's."""
    device, heads = like.v.device, like.v.shape[1]
    x = _random_operands(like, sum(span.length for span in spans))
    shape = Recurrent.of_delta_rule(heads, like.k.shape[2], like.v.shape[2])
    states = torch.randn(len(spans) + 1, *shape.size, generator=torch.Generator().manual_seed(0))
    states[[span.target for span in spans if span.target != span.source]] = torch.nan
    theirs = Cache(shape, states.to(device))
    ours = (theirs.data.mT if choice.key_last else theirs.data).contiguous().clone()
    out = x.v.new_full(x.v.shape, torch.nan)
    slots = SlotTables(*upload(slot_columns(spans), device))
    choice.run(x, ours, slots, DeltaStep.of(spans), out)
    expected = ReferenceMetadata(spans, 1, device).delta_rule(*x, theirs)
    return [out, ours.mT if choice.key_last else ours], [expected, theirs.data]


def _random_operands(like: DeltaOperands, tokens: int) -> DeltaOperands:
    """Views, as a model's are. Keys are alike, or tokens would hardly affect each other."""
    generator, heads = torch.Generator().manual_seed(0), like.v.shape[1]

    def random(*size: int) -> Tensor:
        return torch.randn(size, generator=generator).to(like.v.device)

    shapes = [part.shape[1:] for part in like[:3]]
    widths = [shape.numel() for shape in shapes]
    qkv = (random(tokens, sum(widths)) + random(sum(widths))).to(like.v.dtype)
    parts = zip(qkv.split_with_sizes(widths, dim=1), shapes, strict=True)
    q, k, v = (torch.unflatten(part, 1, shape) for part, shape in parts)
    b, a = random(tokens, 2 * heads).to(like.v.dtype).chunk(2, dim=1)
    return DeltaOperands(q, k, v, a, b, Decay(random(heads).exp() / 64, random(heads)))


def prompt_spans() -> list[SequenceMetadata]:
    """A fork of slot 0, a step in place, and a fresh start."""
    pairs = enumerate(zip(PROBE_LENGTHS, (0, 2, NOWHERE), strict=True), start=1)
    return [SequenceMetadata(0, length, (), (), source, slot) for slot, (length, source) in pairs]


def _decode_spans(count: int) -> list[SequenceMetadata]:
    """Steps in place and forks of slot 0, in turn."""
    return [
        SequenceMetadata(0, 1, (), (), slot if slot % 2 else 0, slot)
        for slot in range(1, count + 1)
    ]
