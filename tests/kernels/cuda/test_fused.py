"""Whole layers on the fused back end: what they launch, and what happens when a kernel is wrong."""

import inspect
from functools import partial

import pytest
import torch
from structlog.testing import capture_logs
from torch.utils._python_dispatch import TorchDispatchMode

pytest.importorskip("triton", reason="Triton is built for Linux only")

from triton.runtime.jit import JITFunction

from tailrace.kernels.cuda import fused, heads, narrow
from tailrace.kernels.cuda.fused import FusedBackend
from tailrace.kernels.cuda.probing import passes
from tailrace.kernels.interface.backend import AttentionWeights, ForwardBatch, HeadNorms
from tailrace.kernels.interface.state import PagedKV, SequenceMetadata
from tailrace.kernels.reference.attention import FP8
from tailrace.kernels.reference.backend import ReferenceBackend
from tailrace.kernels.reference.fp8 import Fp8ReferenceBackend
from tailrace.worker.models.checkpoint import Checkpoint
from tailrace.worker.models.loader import load_model
from tests.kernels.cuda import flashinfer_stand_in
from tests.support.checkpoints import tiny_checkpoint

pytestmark = pytest.mark.timeout(1800)  # On a card, the first use of each kernel compiles it.

CPU = torch.device("cpu")
SMALL = {"head_dim": 64, "num_attention_heads": 2, "num_key_value_heads": 1, "vocab_size": 64}
ATTENTION = ["_rope_and_append", "attention"]
DENSE = [*ATTENTION, *["_narrow_product", "_rms_norm", "_narrow_product"] * 2]


class Launches(TorchDispatchMode):
    """Lists Triton's kernels, FlashInfer's, and each torch operation that is not a mere view.

    A call of a library counts once, though cuBLAS and FlashInfer add a kernel where they split a
    sum. On a card, the torch operations in FlashInfer's own Python count too.
    """

    def __init__(self, monkeypatch, device):
        import flashinfer

        super().__init__()
        self.names, self._depth, self._stands_in = [], 0, device == CPU
        real = flashinfer.BatchPrefillWithPagedKVCacheWrapper
        wrapper = real if inspect.isclass(real) else flashinfer_stand_in.Prefill
        watch = partial(self._watch, monkeypatch)
        watch(JITFunction, "run", lambda kernel, *_: kernel.fn.__name__)
        watch(wrapper, "run", lambda *_: "attention")

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        name = operation.overloadpacket.__name__
        if not (self._depth or operation.is_view or "empty" in name or name == "_unsafe_view"):
            self.names.append(name)
        return operation(*args, **kwargs or {})

    def _watch(self, monkeypatch, owner, attribute, name_of):
        function = getattr(owner, attribute)

        def watched(*args, **kwargs):
            self.names.append(name_of(*args))
            self._depth += self._stands_in
            try:
                return function(*args, **kwargs)
            finally:
                self._depth -= self._stands_in

        monkeypatch.setattr(owner, attribute, watched)

    def of_a_layer(self):
        """From the first layer's RoPE up to the second's."""
        first = self.names.index("_rope_and_append")
        return self.names[first : self.names.index("_rope_and_append", first + 1)]


@pytest.fixture(params=["cpu", pytest.param("cuda:0", marks=pytest.mark.cuda)])
def device(request, monkeypatch):
    if request.param == "cpu":
        flashinfer_stand_in.install(monkeypatch)
    return torch.device(request.param)


@pytest.fixture(scope="module")
def checkpoints(tmp_path_factory):
    def make(family):
        folder = tmp_path_factory.mktemp(family)
        tiny_checkpoint(folder, family, num_hidden_layers=2, intermediate_size=32, **SMALL)
        return Checkpoint.open(str(folder))

    return {family: make(family) for family in ("llama", "qwen3")}


def step_of(checkpoint, backend, tokens, **loading):
    """A function that gives the logits of a prompt."""
    model = load_model(checkpoint, backend, 32, **loading)
    caches = [backend.allocate(shape, 2) for shape in model.state]
    rows = list(range(tokens))
    inputs = backend.inputs(ForwardBatch(rows, [SequenceMetadata(0, tokens, [0, 1])], rows), caches)
    return lambda: model.forward(inputs, caches).cpu()


def assert_as_the_reference(logits, checkpoint, tolerance, page_dtype=None):
    reference = ReferenceBackend(CPU, torch.float32, page_dtype)
    expected = step_of(checkpoint, reference, len(logits))()
    assert (logits - expected).norm() < tolerance * expected.norm()


@pytest.mark.parametrize(("family", "page_dtype"), [("llama", None), ("qwen3", FP8)])
def test_dense_layer_takes_eight_launches(device, checkpoints, monkeypatch, family, page_dtype):
    dtype = torch.float16 if device == CPU else torch.bfloat16
    step = step_of(checkpoints[family], FusedBackend(device, dtype, [], page_dtype), 2)
    step()  # FlashInfer makes some constants at its first call.
    with Launches(monkeypatch, device) as launches:
        logits = step()
    assert launches.of_a_layer() == DENSE
    assert len(DENSE) == 8
    assert_as_the_reference(logits, checkpoints[family], 0.05, page_dtype)


def test_fp8_layer_takes_two_launches_more(device, checkpoints, monkeypatch):
    if torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("needs a GPU with 8-bit tensor cores")
    if device == CPU:  # The products' comparisons are slow here, and have tests of their own.
        monkeypatch.setattr("tailrace.kernels.cuda.matrices.passes", lambda *_, **__: True)
    step = step_of(checkpoints["qwen3"], FusedBackend(device, torch.float16, []), 2, quantize="fp8")
    step()  # The warm-up, in which the norm is compared.
    with Launches(monkeypatch, device) as launches:
        logits = step()
    half = ["_round_rows", "_fp8_product", "_rms_norm", "_fp8_product"]
    assert launches.of_a_layer() == [*ATTENTION, *half, *half]
    reference = Fp8ReferenceBackend(CPU, torch.float16)
    expected = step_of(checkpoints["qwen3"], reference, 2, quantize="fp8")()
    assert (logits - expected).norm() < 0.05 * expected.norm()


def test_many_tokens_go_to_cublas_for_one_launch_more(device, checkpoints, monkeypatch):
    monkeypatch.setattr(
        fused, "NarrowLinear", partial(narrow.NarrowLinear, tiles=[narrow.TILES[0]])
    )
    step = step_of(checkpoints["llama"], FusedBackend(device, torch.float16, []), 17)
    step()
    with Launches(monkeypatch, device) as launches:
        logits = step()
    half = ["mm", "_rms_norm", "mm"]
    assert launches.of_a_layer() == [*ATTENTION, *half, "_gate", *half]
    assert_as_the_reference(logits, checkpoints["llama"], 0.01)


@pytest.mark.parametrize("page_dtype", [None, FP8])
def test_every_option_of_attention_passes_its_comparison_at_once(device, page_dtype):
    random = partial(torch.rand, generator=torch.Generator().manual_seed(0))
    table, gains, sinks = (random(size).to(device) for size in [(9, 16), (2, 64), (3,)])
    axes = torch.arange(8, device=device) % 3
    weights = AttentionWeights(table, axes, HeadNorms(*(1 + gains), 1e-6), sinks)
    dtype = torch.float16 if device == CPU else torch.bfloat16
    backend = FusedBackend(device, dtype, [], page_dtype)
    attention = backend.attention(PagedKV(3, 1, 64, 0.125, sinks=True), weights)
    assert isinstance(attention, heads.FusedAttention)


def fails(*args, **kwargs):
    raise RuntimeError("out of resources: shared memory")


@pytest.mark.parametrize("fault", ["differs", "raises"])
def test_wrong_kernels_give_way_to_the_separate_ones(checkpoints, monkeypatch, fault):
    flashinfer_stand_in.install(monkeypatch)
    append, product = heads.rope_and_append, narrow.NarrowLinear.__call__

    def swaps_keys_and_values(q, k, v, *rest):
        return append(q, v, k, *rest)

    def swaps_tokens(linear, x):
        return product(linear, x.flip(0))

    wrong = fault == "differs"
    monkeypatch.setattr(heads, "rope_and_append", swaps_keys_and_values if wrong else fails)
    monkeypatch.setattr(narrow.NarrowLinear, "__call__", swaps_tokens if wrong else fails)
    with capture_logs() as logs:
        step = step_of(checkpoints["qwen3"], FusedBackend(CPU, torch.float16, []), 3)
    gave_way = {entry["kernel"] for entry in logs if "gives way" in entry["event"]}
    assert gave_way == {"rope_and_append", "narrow_product"}
    assert_as_the_reference(step(), checkpoints["qwen3"], 0.01)


@pytest.mark.parametrize(
    ("actual", "expected", "agree"),
    [
        ([100.0, 4.0], [100.0, 0.0], True),
        ([0.0], [0.0], True),
        ([100.0, 6.0], [100.0, 0.0], False),
        ([torch.nan], [torch.nan], False),
        ([1.0], [torch.inf], False),
        ([1.0], [1.0, 1.0], False),
        ([1000], [1001], False),
    ],
)
def test_comparison_allows_rounding_and_nothing_else(actual, expected, agree):
    assert passes("kernel", lambda: (torch.tensor(actual), torch.tensor(expected))) == agree
