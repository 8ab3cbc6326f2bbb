"""What lets CUDA graphs capture every native family, and their replay on a real card."""

import contextlib
import functools
import sys

import pytest
import torch
from structlog.testing import capture_logs
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

pytest.importorskip("triton", reason="Triton is built for Linux only")

from tailrace.kernels.cuda import graphs
from tailrace.kernels.cuda.backend import FlashInferBackend
from tailrace.kernels.cuda.fused import FusedBackend
from tailrace.kernels.interface.backend import ForwardBatch
from tailrace.kernels.interface.state import NOWHERE, Cache, PagedKV, SequenceMetadata
from tailrace.worker.models.checkpoint import Checkpoint
from tailrace.worker.models.families import FAMILIES
from tailrace.worker.models.loader import load_model
from tests.kernels.cuda import flashinfer_stand_in
from tests.support.checkpoints import tiny_checkpoint

pytestmark = pytest.mark.timeout(1800)  # On a card, the first use of each kernel compiles it.

CPU = torch.device("cpu")
SHAPE = PagedKV(heads=4, kv_heads=2, head_dim=64, scale=0.125)
PLACES = 8  # Pages or slots.
# One for each way of building a forward pass.
TYPES = {family.build: family.model_type for family in reversed(FAMILIES)}.values()
MODELS = [
    *((name, None) for name in sorted({*TYPES, "qwen3_5_moe_text"})),
    ("qwen3_moe", "int4"),
    ("qwen3_5_moe_text", "int8"),
]
MIXTURES = ("qwen3_moe", "qwen3_next", "qwen3_5_moe_text", "gpt_oss", "zaya")
TOWER = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}


@pytest.fixture
def stand_in(monkeypatch):
    return flashinfer_stand_in.install(monkeypatch)


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    @functools.cache
    def write(family, experts=8):
        fields = {"head_dim": 64}
        if family in MIXTURES:
            fields["num_local_experts" if family == "gpt_oss" else "num_experts"] = experts
        if family == "qwen3_next":  # The size for which FlashInfer has kernels.
            fields |= {"linear_key_head_dim": 128, "linear_value_head_dim": 128}
        if family == "idefics3":
            fields["outer"] = {"vision_config": TOWER | {"image_size": 8, "patch_size": 4}}
        folder = tiny_checkpoint(tmp_path_factory.mktemp(family), family, **fields)
        return Checkpoint.open(str(folder))

    return write


def step_of(sequences, start, length=1):
    """Each sequence keeps to the page and the slot of its number."""
    spans = [
        SequenceMetadata(start, length, [i], [i], i if start else NOWHERE, i) for i in sequences
    ]
    tokens = [(31 * i + start + n) % 256 for i in sequences for n in range(length)]
    return ForwardBatch(tokens, spans, list(range(len(tokens))))


class HostAccess(AssertionError):
    pass


class Operations(TorchDispatchMode):
    """Lists torch's operations, and refuses those whose result the host would have to wait for."""

    def __init__(self, found):
        super().__init__()
        self.found = found

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        name = operation.name()
        if name.startswith(("aten::index.", "aten::index_put")):  # Only masks set a shape here.
            waits = any(index is not None and index.dtype == torch.bool for index in args[1])
        else:
            tags = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
            waits = tags & set(operation.tags) or "lift_fresh" in name
        if waits:
            raise HostAccess(name)
        if not operation.is_view:
            self.found.append(name)
        return operation(*args, **kwargs or {})


class NoCopies(TorchFunctionMode):
    """Refuses the copies between host and device, which on a CPU reach no operation."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        name, given = function.__name__, [*args, *(kwargs or {}).values()]
        moves = name == "to" and any(isinstance(x, torch.device | str) for x in given)
        if moves or name in ("tolist", "numpy", "__array__", "cpu", "cuda", "tensor", "as_tensor"):
            raise HostAccess(name)
        return function(*args, **kwargs or {})


@contextlib.contextmanager
def unrun(device):
    """Kernels are listed and not run: no value that they write may matter to the host."""
    device.capturing = []
    try:
        yield device.capturing
    finally:
        device.capturing = None


@contextlib.contextmanager
def launches(device):
    with unrun(device) as kernels, NoCopies(), Operations(operations := []):
        yield operations
    operations += ["kernel"] * len(kernels)


@pytest.mark.parametrize(
    "access",
    [
        lambda x: x[0].item(),
        lambda x: bool(x.any()),
        lambda x: x.tolist(),
        lambda x: x.nonzero(),
        lambda x: x.unique(),
        lambda x: x.bincount(),
        lambda x: x[x > 0],
        lambda x: x[[0, 1]],
        lambda x: x.to(CPU),
        lambda x: x.new_tensor([1]),
        lambda x: torch.tensor([1]),
    ],
)
def test_each_way_to_reach_the_host_is_noticed(access):
    x = torch.arange(3)
    with pytest.raises(HostAccess), launches(flashinfer_stand_in.Device()):
        access(x)


@pytest.mark.parametrize(("family", "quantize"), MODELS)
def test_decode_never_reaches_the_host_and_has_no_loop_over_sequences_or_experts(
    stand_in, checkpoint, monkeypatch, family, quantize
):
    # No kernel runs, so none can pass its probe.
    monkeypatch.setattr(FusedBackend, "_check_triton", lambda self: None)
    for name, module in list(sys.modules.items()):
        if name.startswith("tailrace.kernels.cuda.") and hasattr(module, "passes"):
            monkeypatch.setattr(module, "passes", lambda *comparison: True)
    backend = FusedBackend(CPU, torch.bfloat16, [])
    counted = []
    for experts, sequences in [(8, 2), (8, 7), (3, 2)][: 3 if family in MIXTURES else 2]:
        model = load_model(checkpoint(family, experts), backend, 16, quantize=quantize)
        caches = [backend.allocate(shape, PLACES) for shape in model.state]
        inputs = backend.inputs(step_of(range(sequences), start=5), caches)
        with unrun(stand_in):
            model.forward(inputs, caches)  # The warm-up, which may compile, and look at weights.
        with launches(stand_in) as found:
            model.forward(inputs, caches)
        counted.append(found)
    assert "kernel" in counted[0]
    assert all(found == counted[0] for found in counted)


def echo(inputs, caches):
    return inputs.tokens[:, None].float()


def test_steps_never_wait_for_the_whole_device(stand_in):
    backend = FlashInferBackend(CPU, torch.float16, [])
    execute = backend.executor(echo, [backend.allocate(SHAPE, PLACES)], 2)
    stalls = stand_in.stalls
    for step in (step_of([0, 1], 0, 3), step_of([0, 1], 3), step_of([0, 1], 4), step_of([2], 0, 2)):
        assert execute(step).flatten().tolist() == step.tokens
    assert (stand_in.stalls, stand_in.replays) == (stalls, 4)


def start_rank(stand_in, others, fail=lambda inputs: False):
    """Returns its votes, and the size of each pass whose collectives would really have run."""
    backend = FlashInferBackend(CPU, torch.float16, [])
    votes, passes = [], []

    def agree(vote):
        votes.append(vote)
        return vote and next(others, True)

    def forward(inputs, caches):
        if fail(inputs):
            raise torch.OutOfMemoryError("CUDA out of memory")
        if stand_in.capturing is None:
            passes.append(len(inputs.tokens))
        return echo(inputs, caches)

    backend.executor(forward, [backend.allocate(SHAPE, PLACES)], 4, agree)(step_of([0, 1, 2], 1))
    return votes, passes


def test_capture_that_fails_on_one_rank_leaves_all_of_them_eager_and_in_step(stand_in):
    def fail(inputs):
        return stand_in.capturing is not None and len(inputs.tokens) == 4

    failing_votes, failing_passes = start_rank(stand_in, iter([]), fail)
    votes, passes = start_rank(stand_in, iter(failing_votes))
    assert votes == [True] * len(failing_votes)
    assert passes == failing_passes == [40, 8, 4, 8, 4, 3]
    assert stand_in.replays == 0


def test_short_spans_keep_their_graphs_when_those_for_prompts_do_not_fit(stand_in):
    with capture_logs() as logs:
        _, passes = start_rank(
            stand_in, iter([]), lambda inputs: stand_in.in_graph and len(inputs.tokens) == 40
        )
    assert "prompts without CUDA graphs" in logs[-1]["event"]
    assert (passes, stand_in.replays) == ([40, 8, 4, 1], 1)


def test_failed_capture_leaves_the_worker_on_its_own_stream(stand_in):
    start_rank(stand_in, iter([]), fail=lambda inputs: stand_in.capturing is not None)
    assert stand_in.stream == "default"


def test_ranks_that_all_capture_replay(stand_in):
    assert start_rank(stand_in, iter([]))[1] == [40, 8, 4, 1]
    assert stand_in.replays == 1


def test_rank_that_fails_among_real_collectives_stops(stand_in):
    with pytest.raises(torch.OutOfMemoryError):
        start_rank(stand_in, iter([]), fail=lambda inputs: True)


@contextlib.contextmanager
def no_synchronising():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.cuda
@pytest.mark.parametrize(("family", "quantize"), MODELS)
def test_replay_equals_an_eager_step_and_neither_synchronises(
    checkpoint, monkeypatch, family, quantize
):
    monkeypatch.setattr(graphs, "BATCH_SIZES", (1, 4, 24))
    monkeypatch.setattr(graphs, "PROMPT_SIZES", (64,))
    backend = FusedBackend(torch.device("cuda", 0), torch.float16, [])
    model = load_model(checkpoint(family), backend, 16, quantize=quantize)
    caches = [backend.allocate(shape, PLACES) for shape in model.state]
    eager_passes = []

    def forward(inputs, caches):
        eager_passes.append(len(inputs.tokens))
        return model.forward(inputs, caches)

    with capture_logs() as logs:
        execute = backend.executor(forward, caches, 4)
    assert not [entry for entry in logs if "graphs" in entry["event"]]
    eager_passes.clear()
    for step in (
        step_of(range(4), 0, 7),  # In pieces.
        step_of([0, 1, 2, 3], 7),
        step_of([3, 1, 0, 2], 8, 3),
        step_of([2, 0, 3], 11),
        step_of([3], 12),
    ):
        spare, copies = ([Cache(c.shape, c.data.clone()) for c in caches] for _ in range(2))
        model.forward(backend.inputs(step, spare), spare)  # First use may compile.
        with no_synchronising():
            expected = model.forward(backend.inputs(step, copies), copies)
            actual = execute(step)
        # Padding changes how products and attention are split, and so their rounding. Where two
        # experts all but tie, that may change a token's pick.
        close = (actual - expected).abs().amax(1) <= 0.02 * expected.abs().max()
        assert (~close).sum() <= (family in MIXTURES and len(close) > 4)
    assert not eager_passes
