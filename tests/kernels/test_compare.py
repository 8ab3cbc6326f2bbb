import dataclasses

import pytest
import torch

from tailrace.kernels.compare import CASES, TOLERANCE, difference
from tailrace.kernels.reference.attention import ReferenceMetadata
from tailrace.kernels.reference.backend import ReferenceBackend
from tailrace.kernels.reference.linear import ReferenceExpertBank
from tests.kernels.cuda import flashinfer_stand_in

CPU = torch.device("cpu")


def wrong_cases(backend):
    return [case for case in CASES if difference(backend, case) > TOLERANCE]


@pytest.mark.parametrize(
    ("dtype", "int8_cache"),
    [(torch.float32, False), (torch.bfloat16, False), (torch.bfloat16, True)],
)
def test_native_kernels_agree_on_every_instruction_set(dtype, int8_cache):
    native = pytest.importorskip("tailrace.kernels.cpu.backend")
    for isa in native.instruction_sets():
        assert not wrong_cases(native.CpuBackend(dtype, 1, isa, int8_cache=int8_cache))


def test_rounding_to_bfloat16_is_within_the_tolerance():
    assert not wrong_cases(ReferenceBackend(CPU, torch.bfloat16))


def test_gpu_kernels_agree_over_the_stand_in_and_replay_a_graph(monkeypatch):
    pytest.importorskip("triton", reason="Triton is built for Linux only")
    from tailrace.kernels.cuda.fused import FusedBackend

    device = flashinfer_stand_in.install(monkeypatch)
    # The probe of FlashInfer's DeltaNet is slow in the interpreter, and has tests of its own.
    monkeypatch.setattr("tailrace.kernels.cuda.delta_net._checked", lambda _, kernel, *a: kernel)
    backend, replaying = FusedBackend(CPU, torch.float16, []), []
    for case in CASES:
        before = device.replays
        assert difference(backend, case) <= TOLERANCE, case
        replaying += [case] * (device.replays > before)
    assert replaying == ["sampling", "replay"]


@pytest.mark.cuda
@pytest.mark.timeout(1800)  # The first use of each kernel compiles it.
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_gpu_kernels_agree_on_a_card(dtype):
    from tailrace.kernels.cuda.fused import FusedBackend

    assert not wrong_cases(FusedBackend(torch.device("cuda", 0), dtype, []))


def stale_tokens(real, forward, caches, max_spans):
    """As a graph would whose inputs are not copied in."""
    execute = real(forward, caches, max_spans)

    def replay(step):
        if len(step.tokens) == len(step.spans):
            step.tokens = [0] * len(step.tokens)
        return execute(step)

    return replay


def forgetful(real, spans, caches):
    return real([span._replace(source=-1) for span in spans], caches)


def swapped_slots(real, shape, slots):
    bank = real(shape, slots)
    bank.load = lambda slot, expert: ReferenceExpertBank.load(bank, slot ^ 1, expert)
    return bank


def without_sinks(real, spans, caches):
    plan = real(spans, caches)
    plan.attend = lambda q, k, v, cache, sinks=None: ReferenceMetadata.attend(plan, q, k, v, cache)
    return plan


def without(**filters):
    return lambda real, logits, draws: real(logits, [x._replace(**filters) for x in draws])


def ignoring(edit):
    def build(real, limits):
        sampler = real(limits)
        return lambda logits, batch: sampler(logits, dataclasses.replace(batch, **{edit: {}}))

    return build


def misreading_gguf(real, weight, *bias):
    if getattr(weight, "subscales", None) is not None:
        weight = dataclasses.replace(weight, subscales=weight.subscales.roll(1, 1))
    return real(weight, *bias)


@pytest.mark.parametrize(
    ("method", "fault", "cases"),
    [
        ("gated_linear", lambda real, gate, up: real(up, gate), ["products", "packed products"]),
        ("linear", misreading_gguf, ["GGUF products"]),
        ("add_rms_norm", lambda real, x, sum, *rest: real(x, sum.clone(), *rest), ["norms"]),
        (
            "rms_norm",
            lambda real, *operands: real(*operands) * torch.nan,
            ["norms", "Mamba-2", "replay"],
        ),
        ("rope", lambda real, q, k, *rest: real(q, k.clone(), *rest), ["RoPE", "replay"]),
        ("plan", without_sinks, ["attention"]),
        ("plan", forgetful, ["DeltaNet", "Mamba-2"]),
        ("expert_bank", swapped_slots, ["experts"]),
        ("sample", without(key=0), ["sampling"]),
        ("sample", without(top_k=0), ["sampling"]),
        ("sample", without(top_p=1), ["sampling"]),
        ("sample", without(min_p=0), ["sampling"]),
        *(
            ("sampler", ignoring(edit), ["sampling"])
            for edit in ("penalties", "overrides", "banned", "filters", "forced", "logprobs")
        ),
        ("executor", stale_tokens, ["replay"]),
    ],
)
def test_a_wrong_kernel_fails_the_cases_that_use_it(method, fault, cases):
    backend = ReferenceBackend(CPU, torch.float32)
    real = getattr(backend, method)
    setattr(backend, method, lambda *args, **kwargs: fault(real, *args, **kwargs))
    assert wrong_cases(backend) == cases
