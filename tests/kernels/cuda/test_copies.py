"""The host tier's copies: over stand-ins, and on a real card under `pytest -m cuda`."""

import random

import pytest
import torch
from structlog.testing import capture_logs

pytest.importorskip("triton", reason="Triton is built for Linux only")

from tailrace.kernels.cuda import copies, delta_net
from tailrace.kernels.cuda.backend import FlashInferBackend
from tailrace.kernels.cuda.copies import StagedCopier
from tailrace.kernels.cuda.fused import FusedBackend
from tailrace.kernels.interface.backend import Decay
from tailrace.kernels.interface.copies import STAGING_BYTES, Copy, HostBlocks
from tailrace.kernels.interface.state import NOWHERE, Recurrent, SequenceMetadata
from tailrace.kernels.reference.copies import StreamCopier
from tailrace.worker.models.checkpoint import Checkpoint
from tailrace.worker.models.loader import load_model
from tests.kernels.cuda import flashinfer_stand_in, streams_stand_in
from tests.support.checkpoints import tiny_checkpoint
from tests.support.processes import wait_until
from tests.support.simulated.device import SimulatedDevice
from tests.support.transfers import Mover

pytestmark = pytest.mark.timeout(1800)  # On a card, the first use of each kernel compiles it.

CPU, CUDA, FP8 = torch.device("cpu"), torch.device("cuda", 0), torch.float8_e4m3fn
each_copier = pytest.mark.parametrize("kind", [StagedCopier, StreamCopier])


class Blocks:
    """Caches of random bytes, with as many blocks on the host, and a copier between them."""

    def __init__(self, kind, device=CPU, widths=(24, 8, 32), count=8):
        generator = torch.Generator().manual_seed(0)
        self.pieces = [
            torch.randint(256, (count, width), generator=generator, dtype=torch.uint8).to(device)
            for width in widths
        ]
        self.before = self.on_device()
        self.host = HostBlocks(self.pieces, count)
        self.copier = kind({"pages": self.host}, device)

    def start(self, device, host, *, to_host, number=0):
        self.copier.start(Copy(number, "pages", device, host, to_host))

    def fill(self, value):
        for piece in self.pieces:
            piece.fill_(value)

    def on_device(self):
        return torch.cat(self.pieces, dim=1).cpu()

    def on_host(self, blocks):
        return torch.cat(list(self.host.runs(blocks)))


@pytest.fixture
def streams(monkeypatch):
    return streams_stand_in.install(monkeypatch)


def finish(streams, blocks):
    """The copies that end, and the most work that their stream ever holds."""
    ended, most = {}, 0
    while streams.steps or streams.copies:
        most = max(most, len(streams.copies))
        streams.steps.run()
        streams.copies.run()
        ended |= blocks.copier.poll()
    return ended, most


@each_copier
def test_copy_waits_for_earlier_steps_and_no_later_step_waits_for_it(streams, kind):
    blocks = Blocks(kind)
    streams.steps.append(lambda: blocks.fill(7))
    blocks.start([5], [2], to_host=True)
    streams.copies.run()
    streams.steps.run()
    assert not streams.steps
    assert not blocks.copier.poll()
    assert finish(streams, blocks)[0] == {0: 0.001}
    assert (blocks.on_host([2]) == 7).all()
    assert not blocks.copier.poll()


@each_copier
def test_step_after_a_fence_waits_even_for_copies_that_were_held_back(streams, kind, monkeypatch):
    monkeypatch.setattr("tailrace.kernels.reference.copies._CALLS_AHEAD", 1)
    blocks = Blocks(kind)
    for block in range(3):
        blocks.start([block], [7 - block], to_host=True, number=block)
    blocks.copier.fence()
    streams.steps.append(lambda: blocks.fill(7))
    assert list(finish(streams, blocks)[0]) == [0, 1, 2]
    assert torch.equal(blocks.on_host([7, 6, 5]), blocks.before[:3])


@pytest.mark.parametrize(
    ("staging", "widths", "passes", "moved"),
    [
        (STAGING_BYTES, (24, 8, 32), True, [256, 64]),
        (192, (24, 8, 32), True, [192, 64, 64]),
        (60, (24, 8, 32), True, [24, 8, 32] * 5),
        (STAGING_BYTES, (26, 6, 32), True, [26, 6, 32] * 5),
        (STAGING_BYTES, (24, 8, 32), False, [24, 8, 32] * 5),
    ],
    ids=["staged", "in turns", "larger than the buffer", "unaligned", "kernel fails"],
)
def test_blocks_come_back_in_few_copies(streams, monkeypatch, staging, widths, passes, moved):
    monkeypatch.setattr(copies, "STAGING_BYTES", staging)
    if not passes:
        monkeypatch.setattr(copies, "passes", lambda *comparison: False)
    blocks, host = Blocks(StagedCopier, widths=widths), [2, 0, 7, 3, 1]
    blocks.start([4, 3, 2, 1, 0], host, to_host=True)
    blocks.start([0, 7, 5, 3, 6], host, to_host=False, number=1)
    assert list(finish(streams, blocks)[0]) == [0, 1]
    assert torch.equal(blocks.on_device(), blocks.before[[4, 1, 2, 1, 4, 2, 0, 3]])
    is_staged = moved[0] > 32  # Each turn then also sends 16 or more bytes of indices.
    assert [size for size in streams.moved if size >= 64 or not is_staged] == moved * 2


def test_long_copy_never_fills_the_queue_of_launches(streams):
    blocks = Blocks(StreamCopier, count=400)
    blocks.start(range(400), range(400), to_host=True)
    ended, most = finish(streams, blocks)
    assert list(ended) == [0]
    assert most < 700
    assert torch.equal(blocks.on_host(range(400)), blocks.before)


def test_host_makes_three_calls_for_each_full_buffer_and_never_waits():
    with SimulatedDevice().installed() as device:
        layers = [torch.empty(64, 2**15, dtype=torch.uint8, device=CUDA) for _ in range(32)]
        host = HostBlocks(layers, 64)
        copier = StagedCopier({"pages": host}, CUDA)
        device.calls.clear()
        device.waits.clear()
        for number in range(2):
            copier.start(Copy(number, "pages", range(63, -1, -1), range(64), to_host=not number))
        copier.fence()
        assert list(copier.poll()) == [0, 1]
    assert device.calls.total() == 3 * 2 * 64 * host.block_bytes // STAGING_BYTES
    assert not device.waits


@pytest.mark.cuda
@each_copier
def test_copies_keep_their_order_with_a_busy_card_and_the_host_never_waits(kind):
    with capture_logs() as logs:
        blocks = Blocks(kind, CUDA, [65536, 512] * 8, count=256)
    assert not logs
    assert all(run.is_pinned() for run in blocks.host.runs(range(256)))
    order, ended = random.Random(0).sample(range(256), 256), {}
    torch.cuda._sleep(10**9)
    for piece in blocks.pieces:
        piece.add_(1)
    blocks.start(range(256), order, to_host=True)
    assert not blocks.copier.poll()
    assert not torch.cuda.current_stream().query()
    blocks.copier.fence()
    blocks.fill(0)
    blocks.start(range(255, -1, -1), order, to_host=False, number=1)
    wait_until(lambda: ended.update(blocks.copier.poll()) or len(ended) == 2)
    assert torch.equal(blocks.on_device(), blocks.before.flip(0) + 1)


_ON_A_CARD = [(family, None) for family in ("llama", "qwen3_next", "nemotron_h", "deepseek_v32")]
_ON_A_CARD += [("gemma3_text", None), ("gemma3_text", FP8)]


@pytest.mark.parametrize(
    ("device", "family", "page_dtype"),
    [
        (CPU, "gemma3_text", FP8),
        *(pytest.param(CUDA, *case, marks=pytest.mark.cuda) for case in _ON_A_CARD),
    ],
)
def test_graphs_go_on_from_restored_blocks(tmp_path, monkeypatch, device, family, page_dtype):
    kind = FusedBackend
    if device == CPU:
        flashinfer_stand_in.install(monkeypatch, {"BATCH_SIZES": (1,), "PROMPT_SIZES": ()})
        kind = FlashInferBackend
    checkpoint = Checkpoint.open(str(tiny_checkpoint(tmp_path, family, head_dim=64)))
    mover = Mover(load_model(checkpoint, kind(device, torch.float16, [], page_dtype), 64))
    expected = mover.save()
    assert torch.equal(mover.restore(), expected)


def test_layout_tells_whether_delta_net_keeps_its_states_transposed(monkeypatch):
    def layout(key_last):
        monkeypatch.setattr(delta_net, "_choose", lambda x: delta_net.DeltaChoice(key_last))
        backend, shape = (
            FlashInferBackend(CPU, torch.float16, []),
            Recurrent.of_delta_rule(2, 16, 32),
        )
        span = SequenceMetadata(0, 1, (), (), NOWHERE, 0)
        caches, decay = [backend.allocate(shape, 1)], Decay(torch.ones(2), torch.ones(2))
        q, v, a = (torch.ones(1, *size, dtype=torch.float16) for size in ((1, 16), (2, 32), (2,)))
        backend.plan([span], caches).delta_rule(q, q, v, a, a, decay, caches[0])
        return backend.layout(shape)

    flashinfer_stand_in.install(monkeypatch)
    assert layout(True) != layout(False)
