"""Products on the 8-bit tensor cores, against the reference that rounds its activations alike."""

from dataclasses import replace

import pytest
import torch
from structlog.testing import capture_logs

pytest.importorskip("triton", reason="Triton is built for Linux only")

from tailrace.kernels.cuda import experts, fp8
from tailrace.kernels.cuda.experts import FP8_PLAN, ExpertPlan, GroupedExpertBank
from tailrace.kernels.cuda.fp8 import Fp8Linear
from tailrace.kernels.cuda.linear import interleave
from tailrace.kernels.cuda.matrices import MatrixKernels
from tailrace.kernels.cuda.rounding import gate_and_round, rounded
from tailrace.kernels.interface.experts import NO_EXPERT, Expert, ExpertShape
from tailrace.kernels.interface.packed import PACKINGS, Packing, quantize_matrix, round_to_fp8
from tailrace.kernels.reference.fp8 import Fp8ReferenceBackend
from tests.kernels.cuda import cublas_stand_in
from tests.kernels.cuda.triton_operands import Operands, checks

ROWS = replace(PACKINGS["fp8"], scale_dtype=torch.bfloat16)
BLOCKS = Packing("fp8", 128, torch.float32, rounds_activations=True)
every_packing = pytest.mark.parametrize("packing", [ROWS, BLOCKS], ids=["rows", "blocks"])


@pytest.fixture
def on(on, monkeypatch):
    if on.device.type == "cpu":
        on.cublas_calls = cublas_stand_in.install(monkeypatch)
    elif torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("needs a GPU with 8-bit tensor cores")
    on.rounding = Fp8ReferenceBackend(on.device, on.dtype)
    return on


def matrix(on, packing, outputs, inputs):
    weight = quantize_matrix(on.wide(outputs, inputs) / inputs**0.5, "fp8")
    weight.codes[:, inputs:] = 0x70
    groups = 1 if packing.uniform_rows else packing.groups(inputs)
    scales = weight.scales * on.wide(outputs, groups).div(4).exp()
    return replace(weight, packing=packing, scales=scales.to(packing.scale_dtype))


def assert_near(actual, expected, share):
    assert (actual - expected).float().norm() < share * expected.float().norm()


def assert_same_codes(actual, expected):
    assert torch.equal(actual.codes.view(torch.uint8), expected.codes.view(torch.uint8))
    assert torch.equal(actual.scales, expected.scales)


@checks("_round_rows")
@pytest.mark.parametrize("size", [(19, 70), (2, 2880), (0, 16)], ids=str)
def test_rounding_gives_the_references_bits(on, size):
    x = (on.view(*size) * on.wide(*size).mul(3).exp()).bfloat16().to(on.dtype)
    x[:1] = 0
    assert_same_codes(rounded(x), round_to_fp8(x))


def test_a_gates_result_comes_rounded(on):
    pairs = on.view(19, 140).contiguous()
    out = gate_and_round(pairs)
    on.assert_close(out, torch.nn.functional.silu(pairs[:, ::2]) * pairs[:, 1::2])
    assert rounded(out) is rounded(out)
    assert_same_codes(rounded(out), round_to_fp8(out))


def test_an_input_that_is_filled_again_is_rounded_again(on):
    x = on.view(2, 32).contiguous()
    rounded(x)
    assert_same_codes(rounded(x.neg_()), round_to_fp8(x))


@checks("_fp8_product")
@every_packing
@pytest.mark.parametrize(("tokens", "inputs"), [(1, 512), (5, 300), (70, 256), (131, 150)])
def test_tiles_equal_the_reference(on, packing, tokens, inputs):
    weight, up = (matrix(on, packing, 37, inputs) for _ in range(2))
    x, bias = on.view(tokens, inputs), on.wide(37).to(on.dtype)
    on.assert_close(Fp8Linear(weight, bias)(x), on.rounding.linear(weight, bias)(x))
    gated = Fp8Linear(interleave(weight, up), gated=True)
    on.assert_close(gated(x), on.rounding.gated_linear(weight, up)(x))


@pytest.mark.parametrize(("packing", "calls"), [(ROWS, [67, 67, 68, 68]), (BLOCKS, [68])])
def test_many_tokens_go_to_cublas_if_it_takes_them(on, packing, calls):
    if on.device.type == "cuda" and torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("cuBLAS takes every kind of scale only on a Hopper GPU")
    weight, up = (matrix(on, packing, 32, 256) for _ in range(2))
    bias = on.wide(33).to(on.dtype)[1:]
    plain, gated = Fp8Linear(weight, bias), Fp8Linear(interleave(weight, up), gated=True)
    for x in (on.view(tokens, 256) for tokens in (64, 67, 68)):
        on.assert_close(plain(x), on.rounding.linear(weight, bias)(x))
        on.assert_close(gated(x), on.rounding.gated_linear(weight, up)(x))
    assert getattr(on, "cublas_calls", calls) == calls


@pytest.mark.parametrize("tokens", [4, 68])
@pytest.mark.parametrize("poison", [torch.nan, torch.inf, 1e4])
def test_a_token_changes_no_other(on, tokens, poison):
    linear, x = Fp8Linear(matrix(on, ROWS, 16, 80)), on.view(tokens, 80)
    clean = linear(x)
    x[1::2, 0] = poison
    spoiled = linear(x)
    assert torch.equal(spoiled[::2], clean[::2])
    assert (spoiled[1::2].isfinite() == (poison == 1e4)).all()


def filled(on, shape, *banks):
    sizes = [(shape.inner, shape.hidden)] * 2 + [(shape.hidden, shape.inner)]
    for slot in range(2):
        biases = tuple(on.wide(rows) for rows, _ in sizes) if shape.bias else None
        expert = Expert(*(matrix(on, shape.packing, *size) for size in sizes), biases)
        for bank in banks:
            bank.load(slot, expert)
    return banks


@checks("_grouped_product")
@pytest.mark.parametrize(
    ("packing", "tile", "unsorted"), [(ROWS, 0, 128), (BLOCKS, 129, 0), (ROWS, 513, 0)]
)
def test_experts_equal_the_reference(on, packing, tile, unsorted):
    tokens, plan = 9, ExpertPlan({0: FP8_PLAN.tiles[tile]}, unsorted, fp8=True)
    shape = ExpertShape(140, 130, bias=True, packing=packing)
    ours = GroupedExpertBank(shape, 2, on.device, on.dtype, plan)
    ours, theirs = filled(on, shape, ours, on.rounding.expert_bank(shape, 2))
    x, slots = on.view(tokens, 140), on.integers(-2, 2, tokens, 2).clamp(min=NO_EXPERT).int()
    x[1], slots[:2] = torch.nan, 1
    actual, expected = (bank(x, slots, x.new_zeros(tokens, 2, 140)) for bank in (ours, theirs))
    assert torch.equal(actual.isnan(), expected.isnan())
    # An inner value that differs in its last bit may get the next code.
    assert_near(actual.nan_to_num(), expected.nan_to_num(), 0.001 if x.is_cpu else 0.03)


def fail(*_, **__):
    raise RuntimeError("no such kernel")


@pytest.mark.parametrize(
    ("capability", "packing", "broken", "rounds", "lines"),
    [
        ((8, 9), ROWS, {}, True, 0),
        ((8, 6), ROWS, {}, False, 0),
        ((9, 0), replace(ROWS, rounds_activations=False), {}, False, 0),
        ((9, 0), ROWS, {(torch, "_scaled_mm"): fail}, True, 1),
        ((9, 0), ROWS, {(fp8, "rounded"): lambda x: rounded(-x)}, False, 2),
    ],
    ids=["ada", "ampere", "weights only", "cublas raises", "rounding differs"],
)
def test_a_product_is_the_fastest_that_works(
    on, monkeypatch, capability, packing, broken, rounds, lines
):
    for place, stand_in in broken.items():
        monkeypatch.setattr(*place, stand_in)
    kernels, weight = MatrixKernels(on.device, on.dtype, capability), matrix(on, packing, 16, 32)
    with capture_logs() as logs:
        linears = [kernels.linear(weight) for _ in range(2)]
    assert sum(line["log_level"] == "info" for line in logs) == lines
    assert kernels.rounds_activations == rounds
    x, reference = on.view(68, 32), on.rounding if rounds else on.reference
    assert_near(linears[1](x), reference.linear(weight)(x), 0.01)


@pytest.mark.parametrize("broken", [False, True])
def test_experts_run_by_the_fastest_plan_that_works(on, monkeypatch, broken):
    if broken:
        monkeypatch.setattr(experts, "rounded", fail)
    kernels, shape = MatrixKernels(on.device, on.dtype, (9, 0)), ExpertShape(32, 16, packing=BLOCKS)
    reference = on.reference if broken else on.rounding
    ours, theirs = filled(on, shape, kernels.expert_bank(shape, 2), reference.expert_bank(shape, 2))
    x, slots = on.view(5, 32), on.integers(0, 2, 5, 2).int()
    assert kernels.rounds_activations == (not broken)
    assert_near(ours(x, slots), theirs(x, slots), 0.001 if x.is_cpu else 0.03)


@pytest.mark.cuda
@every_packing
@pytest.mark.parametrize("size", [(6144, 4096), (4096, 12288)], ids=str)
def test_a_real_models_matrix_equals_the_reference_in_any_batch(packing, size):
    on = Operands("cuda", torch.bfloat16)
    kernels = MatrixKernels(on.device, on.dtype, torch.cuda.get_device_capability())
    weight, x = matrix(on, packing, *size), on.view(1000, size[1])
    with capture_logs() as logs:
        ours = kernels.linear(weight)
    assert not logs or torch.cuda.get_device_capability() != (9, 0)
    reference = Fp8ReferenceBackend(on.device, on.dtype)
    expected = (reference if kernels.rounds_activations else on.reference).linear(weight)(x)
    for tokens in (1, 16, 64, 131, 256, 1000):
        assert_near(ours(x[:tokens]), expected[:tokens], 0.01)
