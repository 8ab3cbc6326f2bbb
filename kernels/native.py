"""The native CPU back end: C++ kernels over packed weights, with float32 activations.

Importing this module raises ImportError if the extension was not built. The kernels trust the
shapes that they are given, so every one is checked here.
"""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from tailrace.kernels.interface import Draw, Executor, Forward, Linear, Plan, Vocabulary
from tailrace.kernels.native_calls import (
    PAGE_SIZE,
    Call,
    Machine,
    Op,
    encode_draws,
    encode_plan,
    panel_widths,
)
from tailrace.kernels.native_memory import Packer, reserve
from tailrace.kernels.native_replay import SAMPLE_SPAN, Replay
from tailrace.kernels.state import Cache, PagedKV, Span

_HEAD_MULTIPLE = 16  # The widest vector.


def instruction_sets() -> list[str]:
    """Those that this machine runs, best first."""
    return list(panel_widths())


class NativeBackend:
    name = "native"
    page_size = PAGE_SIZE

    def __init__(self, dtype: torch.dtype, threads: int, isa: str | None = None) -> None:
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
        self._machine = Machine(self.isa, threads, dtype)
        self._packer = Packer(self._machine.panel_width, dtype)

    def linear(self, weight: Tensor, bias: Tensor | None = None) -> Linear:
        fixed = [self._packer.pack([weight])]
        if bias is not None:
            padding = -len(weight) % self._machine.panel_width
            fixed.append(torch.nn.functional.pad(_vector("bias", bias, len(weight)), (0, padding)))
        return _Linear(self._machine, Op.LINEAR, fixed, weight.shape)

    def gated_linear(self, gate: Tensor, up: Tensor) -> Linear:
        return _Linear(self._machine, Op.GATED_LINEAR, [self._packer.pack([gate, up])], gate.shape)

    def vocabulary(self, weight: Tensor) -> Vocabulary:
        head = _Linear(self._machine, Op.LINEAR, [self._packer.pack([weight])], weight.shape)
        return _Vocabulary(head)

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        return self._normalise(Op.RMS_NORM, [x], weight, eps)

    def add_rms_norm(self, x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> Tensor:
        _check("residual", residual, x.shape)
        return self._normalise(Op.ADD_RMS_NORM, [x, residual], weight, eps)

    def _normalise(self, op: Op, inputs: list[Tensor], weight: Tensor, eps: float) -> Tensor:
        x = inputs[0]
        _check_rows(x)
        out = self._machine.output(*x.shape)
        weight = _vector("weight", weight, x.shape[-1])
        self._machine.submit(Call(op, [out, *inputs], [weight], eps))
        return out

    def rope(self, q: Tensor, k: Tensor, positions: Tensor, table: Tensor) -> None:
        _check("q", q, (None, None, None))
        _check("k", k, (len(q), None, q.shape[2]))
        _check("positions", positions, (len(q),), torch.int64)
        _check("table", table, (None, None))
        if table.shape[1] % 2 or table.shape[1] > q.shape[2]:
            raise ValueError(f"a table {table.shape[1]} wide cannot turn heads of {q.shape[2]}")
        self._machine.submit(Call(Op.ROPE, [q, k, positions], [table]))

    def select(self, x: Tensor, rows: Tensor) -> Tensor:
        _check_rows(x)
        _check("rows", rows, (None,), torch.int64)
        out = self._machine.output(len(rows), *x.shape[1:])
        self._machine.submit(Call(Op.SELECT, [out, x, rows]))
        return out

    def page_bytes(self, shape: PagedKV) -> int:
        return shape.kv_heads * _head_elements(shape) * self.dtype.itemsize

    def allocate(self, shape: PagedKV, pages: int) -> Cache:
        # With huge pages, the first token would cost two megabytes in every layer.
        memory = reserve(pages * self.page_bytes(shape), huge_pages=False)
        size = (pages, shape.kv_heads, _head_elements(shape))
        return Cache(shape, memory.view(self.dtype).view(size))

    def plan(self, spans: Sequence[Span], caches: Sequence[Cache]) -> Plan:
        return self._plan(spans)

    def _plan(self, spans: Sequence[Span]) -> _Plan:
        table = torch.frombuffer(encode_plan(spans), dtype=torch.int64)
        return _Plan(self._machine, self.dtype, table, sum(span.length for span in spans))

    def executor(self, forward: Forward, caches: Sequence[Cache], max_spans: int) -> Executor:
        plan = self._plan([SAMPLE_SPAN])
        return Replay(self._machine, forward, caches, plan, plan.table, max_spans)

    def sample(self, logits: Tensor, draws: Sequence[Draw]) -> list[int]:
        _check("logits", logits, (len(draws), None))
        if not draws:
            return []
        tokens = torch.empty(len(draws), dtype=torch.int64)
        self._machine.submit(Call(Op.SAMPLE, [tokens, logits.contiguous(), encode_draws(draws)]))
        return tokens.tolist()


@dataclass(frozen=True)
class _Linear:
    machine: Machine
    op: Op
    fixed: list[Tensor]  # The packed weights, and the bias if there is one.
    shape: torch.Size

    def __call__(self, x: Tensor) -> Tensor:
        _check("x", x, (None, self.shape[1]))
        out = self.machine.output(len(x), self.shape[0])
        self.machine.submit(Call(self.op, [out, x], self.fixed))
        return out


@dataclass(frozen=True)
class _Vocabulary:
    head: _Linear

    def embed(self, tokens: Tensor) -> Tensor:
        _check("tokens", tokens, (None,), torch.int64)
        size, width = self.head.shape
        out = self.head.machine.output(len(tokens), width)
        self.head.machine.submit(Call(Op.EMBED, [out, tokens], self.head.fixed, size))
        return out

    def logits(self, x: Tensor) -> Tensor:
        return self.head(x)


@dataclass(frozen=True)
class _Plan:
    machine: Machine
    dtype: torch.dtype
    table: Tensor
    tokens: int

    def run(self, q: Tensor, k: Tensor, v: Tensor, cache: Cache) -> Tensor:
        shape = cache.shape
        _check("q", q, (self.tokens, shape.heads, shape.head_dim))
        _check("k", k, (self.tokens, shape.kv_heads, shape.head_dim))
        _check("v", v, k.shape)
        _check("the cache", cache.data, (None, shape.kv_heads, _head_elements(shape)), self.dtype)
        out = self.machine.output(*q.shape)
        varying = [out, q, k, v, self.table]
        self.machine.submit(Call(Op.ATTENTION, varying, [cache.data], shape.scale))
        return out.flatten(1)


def _head_elements(shape: PagedKV) -> int:
    """What one KV head takes of a page, as csrc/ops/pages.h lays it out."""
    if min(shape.heads, shape.kv_heads, shape.head_dim) < 1 or shape.heads % shape.kv_heads:
        raise ValueError(f"the native kernels cannot serve {shape}")
    return 2 * PAGE_SIZE * (shape.head_dim + -shape.head_dim % _HEAD_MULTIPLE)


def _check(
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


def _check_rows(x: Tensor) -> None:
    _check("x", x, (None, None, None) if x.dim() > 2 else (None, None))


def _vector(name: str, values: Tensor, size: int) -> Tensor:
    wide = values.detach().float().contiguous()
    _check(name, wide, (size,))
    return wide
