"""Calls into the C++ extension, encoded as csrc/call.h lays them out.

The kernels trust the shapes that they are given, so every operand first passes a `check`.
"""

from __future__ import annotations

import enum
import struct
from array import array
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, get_args

import torch
from torch import Tensor

import tailrace.kernels._native as extension
from tailrace.kernels.interface.backend import Activation
from tailrace.kernels.interface.packed import PACKINGS, Codes, Packing
from tailrace.kernels.interface.sampling import Draw
from tailrace.kernels.interface.state import SequenceMetadata

PAGE_SIZE = 16
NO_SLOT = -1
ACTIVATIONS: tuple[Activation, ...] = ("silu", "sigmoid", "gelu", "gelu_tanh", "relu2")
FORMATS = (torch.float32, torch.bfloat16, torch.float16)
SCALE_FORMATS = (*FORMATS, torch.float8_e4m3fn, torch.float8_e8m0fnu)
_MAX_OPERANDS = 10
_MAX_PARAMETERS = 8
_HEADER = struct.Struct(f"q{_MAX_PARAMETERS}d")
_OPERAND = struct.Struct("7q")
_LEFT_OUT = _OPERAND.pack(NO_SLOT, 0, 0, 0, 0, 0, 0)
_DRAW = struct.Struct("Qdqdd")
_SPAN_WORDS = 10
_CODES: tuple[Codes | None, ...] = (None, *get_args(Codes))


def check(
    name: str, x: Tensor, shape: Sequence[int | None], dtype: torch.dtype = torch.float32
) -> None:
    """`None` in `shape` stands for any size."""
    if (
        x.dtype != dtype
        or x.dim() != len(shape)
        or any(wanted not in (None, size) for wanted, size in zip(shape, x.shape, strict=True))
    ):
        sizes = ", ".join("any" if size is None else str(size) for size in shape)
        raise ValueError(f"{name} must be {dtype} [{sizes}], not {x.dtype} {list(x.shape)}")


def check_rows(x: Tensor) -> None:
    check("x", x, (None, None, None) if x.dim() > 2 else (None, None))


def constant(name: str, values: Tensor, *shape: int | None) -> Tensor:
    """`values`, as contiguous float32."""
    wide = values.detach().float().contiguous()
    check(name, wide, shape)
    return wide


def optional(name: str, values: Tensor | None, *shape: int) -> Tensor | None:
    return None if values is None else constant(name, values, *shape)


class Op(enum.IntEnum):
    """The C++ kernels, by their numbers in csrc/call.h."""

    LINEAR = 0
    GATED_LINEAR = 1
    EMBED = 2
    RMS_NORM = 3
    ADD_RMS_NORM = 4
    ROPE = 5
    SELECT = 6
    ATTENTION = 7
    SAMPLE = 8
    PACK = 9
    CONVOLVE = 10
    DELTA_RULE = 11
    ROUTE = 12
    EXPERTS = 13
    MIX_EXPERTS = 14
    ADD = 15
    AFFINE = 16
    ACTIVATE = 17
    GATE = 18
    MIX_HEADS = 19
    PACK_CODES = 20
    SELECT_COLUMNS = 21
    COPY = 22
    SOFT_CAP = 23
    ADD_LAYER_NORM = 24
    ENCODER_ATTENTION = 25
    LORA = 26
    FLOAT32_LINEAR = 27
    APPEND_LATENT = 28
    LATENT_ATTENTION = 29
    HEAD_LINEAR = 30
    CHOOSE_ENTRIES = 31
    ADD_EMBEDDINGS = 32
    COMPRESS = 33
    ROPE_PAIRS = 34
    COLLAPSE_STREAMS = 35
    EXPAND_STREAMS = 36
    CLAMP = 37
    ROUTE_BY_TOKEN = 38
    SELECTIVE_SCAN = 39


class KernelCall(NamedTuple):
    """One call of a kernel. Its operands are `varying`, which each step changes, then `fixed`."""

    op: Op
    varying: Sequence[Tensor | None]
    fixed: Sequence[Tensor | None] = ()
    parameters: Sequence[float] = ()

    def encode(self, locate: Callable[[Tensor], tuple[int, int]]) -> bytes:
        """`locate` gives a varying operand's slot, and its offset there in bytes."""
        operands = [_LEFT_OUT if x is None else _operand(x, *locate(x)) for x in self.varying]
        operands += [_LEFT_OUT if x is None else _operand(x, *_in_place(x)) for x in self.fixed]
        operands += [_LEFT_OUT] * (_MAX_OPERANDS - len(operands))
        unused = [0] * (_MAX_PARAMETERS - len(self.parameters))
        return _HEADER.pack(self.op, *self.parameters, *unused) + b"".join(operands)


class CollectiveCall(NamedTuple):
    """A Python function that runs between two kernels, for ranks to exchange results."""

    function: Callable[..., None]
    varying: Sequence[Tensor]


class Recording(NamedTuple):
    """The calls of one forward pass, and the activations that they write."""

    calls: list[KernelCall | CollectiveCall]
    outputs: list[Tensor]


class KernelRunner:
    """The extension's threads on one instruction set. Runs each call at once, or records it."""

    def __init__(self, isa: str, threads: int, dtype: torch.dtype) -> None:
        self.panel_width = panel_widths()[isa]
        self.dtype = dtype
        self.recording: Recording | None = None
        self._handle = extension.create(isa, threads, dtype == torch.bfloat16)
        self._run = extension.run

    def output(self, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        """The executor gives each element four bytes, or eight."""
        if self.recording is None:
            return torch.empty(shape, dtype=dtype)
        with torch.inference_mode(False):  # Keeps the count of changes, which the recorder reads.
            self.recording.outputs.append(torch.empty(shape, dtype=dtype))
        return self.recording.outputs[-1]

    def submit(self, call: KernelCall) -> None:
        if self.recording is None:
            self.run_now(call)
        else:
            self.recording.calls.append(call)

    def run_now(self, call: KernelCall) -> None:
        self.run(call.encode(_in_place))

    def run(self, calls: bytes, slots: bytes = b"") -> None:
        self._run(self._handle, calls, slots)


def panel_widths() -> dict[str, int]:
    return extension.panel_widths()


def encode_packing(packing: Packing | None) -> int:
    if packing is None:
        return 0
    flags = (
        packing.has_zeros,
        packing.has_row_scales,
        packing.subgroup is not None,
        # Integer products are written for these alone, and for GGUF's types.
        packing in (PACKINGS["int8"], PACKINGS["int4"]),
        packing.is_gguf,
    )
    codes, scales = _CODES.index(packing.codes), SCALE_FORMATS.index(packing.scale_dtype)
    bits = sum(flag << bit for bit, flag in enumerate(flags))
    return int.from_bytes(struct.pack("<BBHB", codes, scales, packing.group, bits), "little")


def encode_plan(
    spans: Sequence[SequenceMetadata], images: Mapping[int, Sequence[range]] | None = None
) -> array[int]:
    plan, pages = array("q", [len(spans)]), array("q")
    base = 1 + _SPAN_WORDS * len(spans)
    for index, span in enumerate(spans):
        if span.start < 0 or span.length < 0:
            raise ValueError(f"a span cannot have {span.length} tokens after {span.start}")
        needed = -(-(span.start + span.length) // PAGE_SIZE)
        first = len(pages)
        pages.extend(span.pages[:needed])
        middle = len(pages)
        pages.extend(span.window_pages[:needed])
        tables = (base + first, middle - first, base + middle, len(pages) - middle)
        own = images.get(index, ()) if images else ()
        runs = base + len(pages), len(own)
        for image in own:
            pages.extend((image.start, image.stop))
        plan.extend((span.start, span.length, *tables, span.source, span.target, *runs))
    return plan + pages


def encode_draws(draws: Sequence[Draw]) -> Tensor:
    encoded = bytearray()
    for key, temperature, top_k, top_p, min_p in draws:
        encoded += _DRAW.pack(key, temperature, min(top_k, 2**62), top_p, min_p)
    return torch.frombuffer(encoded, dtype=torch.int64)


def _in_place(x: Tensor) -> tuple[int, int]:
    return NO_SLOT, x.data_ptr()


def _operand(x: Tensor, slot: int, address: int) -> bytes:
    shape, strides = x.shape, x.stride()
    if not x.is_cpu or not 1 <= len(shape) <= 3:
        raise ValueError(f"the native kernels cannot take a {list(shape)} tensor on {x.device}")
    if len(shape) > 1 and shape[-1] > 1 and strides[-1] != 1 and shape[0] > 0:
        raise ValueError(f"the last axis of a {list(shape)} tensor must be contiguous")
    heads, head_stride = (shape[1], strides[1]) if len(shape) == 3 else (1, 0)
    width = shape[-1] if len(shape) > 1 else 1
    return _OPERAND.pack(slot, address, shape[0], heads, width, strides[0], head_stride)
