"""Gated DeltaNet. A program keeps some columns of one head's state in registers over a span."""

import triton
import triton.language as tl
from torch import Tensor

from tailrace.kernels.cuda.launch import blocks, offset, power_of_two
from tailrace.kernels.cuda.tables import SlotTables
from tailrace.kernels.interface import Decay

_COLUMNS = 16


def delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    a: Tensor,
    b: Tensor,
    decay: Decay,
    states: Tensor,
    slots: SlotTables,
    key_last: bool = False,
) -> Tensor:
    """A head's state is `[key_dim, value_dim]`, or with `key_last` the transpose of that."""
    (_, key_heads, key_dim), (_, heads, value_dim) = k.shape, v.shape
    out = v.new_empty(v.shape)
    _delta_rule[(blocks(value_dim, _COLUMNS), heads, len(slots.sources))](
        *(argument for x in (q, k, v, a, b) for argument in (x, x.stride())),
        decay.rate,
        decay.bias,
        states,
        slots.token_offsets,
        slots.sources,
        slots.targets,
        out,
        HEADS=heads,
        SHARING=heads // key_heads,
        KEY_DIM=key_dim,
        VALUE_DIM=value_dim,
        KEY_LAST=key_last,
        ROWS=power_of_two(key_dim),
        COLUMNS=_COLUMNS,
        num_warps=1,  # The sums of each token then need no shared memory and no barrier.
    )
    return out


@triton.jit
def _delta_rule(
    q,
    q_strides,
    k,
    k_strides,
    v,
    v_strides,
    a,
    a_strides,
    b,
    b_strides,
    rates,
    biases,
    states,
    token_offsets,
    sources,
    targets,
    out,
    HEADS: tl.constexpr,
    SHARING: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    KEY_LAST: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    head, span = tl.program_id(1), tl.program_id(2)
    row = tl.arange(0, ROWS)
    column = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    in_key, in_value = row < KEY_DIM, column < VALUE_DIM
    inside = in_key[:, None] & in_value[None, :]
    if KEY_LAST:
        cells = states + (head * VALUE_DIM + column[None, :]) * KEY_DIM + row[:, None]
    else:
        cells = states + (head * KEY_DIM + row[:, None]) * VALUE_DIM + column[None, :]
    source, target = tl.load(sources + span), tl.load(targets + span)
    stored = tl.where(inside, source, -1) >= 0
    state = tl.load(cells + source * (HEADS * KEY_DIM * VALUE_DIM), stored, 0.0)
    rate, bias = tl.load(rates + head), tl.load(biases + head)
    token, end = tl.load(token_offsets + span), tl.load(token_offsets + span + 1)
    while token < end:
        query = tl.load(q + offset(q_strides, token, head // SHARING, row), in_key, 0.0)
        key = tl.load(k + offset(k_strides, token, head // SHARING, row), in_key, 0.0)
        value = tl.load(v + offset(v_strides, token, head, column), in_value, 0.0)
        time = tl.load(a + token * a_strides[0] + head * a_strides[1]).to(tl.float32) + bias
        strength = tl.load(b + token * b_strides[0] + head * b_strides[1]).to(tl.float32)
        state *= tl.exp(-rate * (tl.maximum(time, 0.0) + tl.log(1 + tl.exp(-tl.abs(time)))))
        unit_key = _unit(key)[:, None]
        update = tl.sigmoid(strength) * (value.to(tl.float32) - tl.sum(unit_key * state, 0))
        state += unit_key * update[None, :]
        answer = tl.sum(_unit(query)[:, None] * state, 0) * KEY_DIM**-0.5
        tl.store(out + (token * HEADS + head) * VALUE_DIM + column, answer, in_value)
        token += 1
    tl.debug_barrier()
    tl.store(cells + target * (HEADS * KEY_DIM * VALUE_DIM), state, inside)


@triton.jit
def _unit(x):
    wide = x.to(tl.float32)
    return wide * tl.rsqrt(tl.sum(wide * wide, 0) + 1e-6)
