"""FlashInfer's gated DeltaNet on a CPU: its documented contract, around its own reference."""

import ast
import functools
import itertools
import sys
import types
from pathlib import Path

import torch

PREFILL = """q k v g beta cu_seqlens max_seqlen output initial_state state_indices
output_final_state output_state output_state_indices use_cp backend"""
DECODE = """q k v state A_log a dt_bias b output use_qk_l2norm initial_state initial_state_indices
output_state_indices backend"""


@functools.cache
def declared(path, name):
    """A function with the signature in the source, which imports only beside NVIDIA's CuTe DSL."""
    source = path.read_text()
    start = source.index(f"\ndef {name}(")
    (function,) = ast.parse(source[start : source.index("\n) ->", start)] + "): ...").body
    for argument in function.args.args + function.args.kwonlyargs:
        argument.annotation = None
    scope = {}
    exec(ast.unparse(function), scope)
    return scope[name]


def check_operands(q, k, v, pool, call):
    assert q.dtype == k.dtype == v.dtype != torch.float32
    assert q.shape == k.shape
    assert q.shape[-1] == v.shape[-1] == 128
    assert all(x.stride(-1) == 1 and x.data_ptr() % 16 == 0 for x in (q, k, v))
    assert pool.shape[1:] == (v.shape[-2], 128, 128)
    assert pool.is_contiguous()
    assert pool.dtype == torch.float32
    assert call.backend == "flashinfer"


def check_slots(sources, targets, count):
    for indices in (sources, targets):
        assert indices.shape == (count,)
        assert indices.is_contiguous()
        assert indices.dtype in (torch.int32, torch.int64)


def advance(reference, q, k, v, state, gates):
    """One sequence's outputs and final state. Queries and keys are of unit length."""
    out, states = reference(q, k, v, state[None], *gates, torch.tensor([0, len(q)]), None)
    return out, states[0]


def raw_gates(alpha, beta):
    """The reference takes `A_log`, `a`, `dt_bias` and `b`."""
    zeros, time = torch.zeros(alpha.shape[1]), -(alpha.double() + 1e-10).clamp(max=1).log()
    return zeros, time.expm1().log().float(), zeros, beta.logit()


def rows(offsets, sources, targets):
    """Sequences run in any order, so none may touch a row that another writes."""
    spans = list(zip(itertools.pairwise(offsets), sources.tolist(), targets.tolist(), strict=True))
    for (_, _, written), (_, *touched) in itertools.permutations(spans, 2):
        assert written not in touched
    return [(slice(*ends), source, target) for ends, source, target in spans]


def prefill(device, reference, call):
    count, initial = len(call.cu_seqlens) - 1, call.initial_state
    assert device.capability >= (8, 0)
    check_operands(call.q, call.k, call.v, initial, call)
    tensors = call.q, call.k, call.v, call.g, call.beta, call.output, call.cu_seqlens
    assert all(x.is_contiguous() for x in (*tensors, call.output_state))
    assert call.g.shape == call.beta.shape == call.v.shape[:2]
    assert call.g.dtype == call.beta.dtype == call.output_state.dtype == torch.float32
    assert (call.output.shape, call.output.dtype) == (call.v.shape, call.v.dtype)
    assert call.output.data_ptr() % 16 == 0
    assert call.output_state.shape == initial.shape
    assert call.output_final_state
    assert type(call.max_seqlen) is int
    assert call.use_cp in (True, False), "its own choice would compile in the middle of a request"
    if call.use_cp:
        assert call.state_indices is call.output_state_indices is None, "they switch it off"
        assert len(initial) == count
        sources = targets = torch.arange(count)
    else:
        check_slots(sources := call.state_indices, targets := call.output_state_indices, count)

    def kernel():
        device.delta_kernels.append("parallel" if call.use_cp else "prefill")
        offsets = call.cu_seqlens.tolist()
        assert (offsets[0], offsets[-1]) == (0, len(call.q))
        assert call.cu_seqlens.diff().max() <= call.max_seqlen <= len(call.q)
        for own, source, target in rows(offsets, sources, targets):
            state = initial[source] if source >= 0 else torch.zeros_like(initial[0])
            gates = raw_gates(call.g[own], call.beta[own])
            # Hopper's kernel loads whole chunks, and gives the rows past the end a weight of zero.
            beyond = slice(own.stop, own.stop + (own.start - own.stop) % 64)
            leak = sum((0 * x[beyond]).sum() for x in (call.k, call.v))
            call.output[own], call.output_state[target] = advance(
                reference, call.q[own], call.k[own], call.v[own] + leak, state, gates
            )

    device.launch(kernel)
    return call.output, call.output_state


def decode(device, reference, call):
    assert device.capability >= (9, 0)
    assert call.q.dtype == torch.bfloat16, "it would round to bfloat16"
    check_operands(call.q, call.k, call.v, call.initial_state, call)
    check_slots(call.initial_state_indices, call.output_state_indices, len(call.q))
    assert call.a.shape == call.b.shape == call.v.shape[:3] == (len(call.q), 1, len(call.A_log))
    assert (call.output.shape, call.output.dtype) == (call.v.shape, torch.bfloat16)
    assert call.A_log.dtype == call.dt_bias.dtype == torch.float32
    assert call.A_log.shape == call.dt_bias.shape == (call.v.shape[-2],)
    assert call.state is None
    assert call.use_qk_l2norm

    def kernel():
        device.delta_kernels.append("decode")
        call.output.zero_()
        live = (call.initial_state_indices >= 0).nonzero()[:, 0]  # The rest are skipped.
        slots = call.initial_state_indices[live], call.output_state_indices[live]
        for row, (_, source, target) in zip(live, rows(range(len(live) + 1), *slots), strict=True):
            q, k = (x[row].float() for x in (call.q, call.k))
            q, k = (x * (x.square().sum(-1, keepdim=True) + 1e-6).rsqrt() for x in (q, k))
            gates = call.A_log, call.a[row], call.dt_bias, call.b[row]
            call.output[row], call.initial_state[target] = advance(
                reference, q, k, call.v[row], call.initial_state[source], gates
            )

    device.launch(kernel)
    return call.output, call.initial_state


def install(monkeypatch, real, device, bind):
    from flashinfer.trace.templates.gdn import _gdn_prefill_reference as reference

    def module(file, name, known, stand_in):
        signature = declared(Path(real.__file__).with_name(f"{file}.py"), name)

        def function(*args, **kwargs):
            return stand_in(device, reference, bind(signature, args, kwargs, known))

        fake = types.SimpleNamespace(**{name: function})
        monkeypatch.setitem(sys.modules, f"flashinfer.{file}", fake)

    module("gdn_prefill", "chunk_gated_delta_rule", PREFILL, prefill)
    module("gdn_decode", "gated_delta_rule_decode_pretranspose", DECODE, decode)
