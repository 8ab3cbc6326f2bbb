"""Every kind of state comes back bit for bit, on every back end."""

import functools
import threading
from types import SimpleNamespace

import pytest
import torch

from tailrace.kernels.interface.copies import HostBlocks
from tailrace.kernels.interface.ranks import ALONE, Ranks
from tailrace.kernels.interface.state import PagedKV
from tailrace.kernels.reference.backend import ReferenceBackend
from tailrace.worker.models.checkpoint import Checkpoint
from tailrace.worker.models.loader import load_model
from tailrace.worker.models.offload.interface import Action, DiskCache, Group, Transfer
from tailrace.worker.models.offload.transfers import RankTransfers, share_of
from tests.support.checkpoints import tiny_checkpoint
from tests.support.processes import wait_until
from tests.support.transfers import SECOND, Mover

CPU = torch.device("cpu")
INT8, FP8 = torch.int8, torch.float8_e4m3fn
# Between them: full, windowed, latent and compressed pages, an indexer's keys, and all slots.
FAMILIES = ["gemma4_text", "qwen3_next", "nemotron_h", "deepseek_v32", "deepseek_v4", "zaya"]


def native(dtype=torch.float32, **options):
    module = pytest.importorskip("tailrace.kernels.cpu.backend", exc_type=ImportError)
    return module.CpuBackend(dtype, 1, **options)


BACKENDS = {
    "native": native,
    "native int8": lambda: native(torch.bfloat16, int8_cache=True),
    "reference": lambda: ReferenceBackend(CPU, torch.float32),
    "reference int8": lambda: ReferenceBackend(CPU, torch.float32, INT8),
    "reference fp8": lambda: ReferenceBackend(CPU, torch.bfloat16, FP8),
}
CASES = [(kernels, family) for kernels in ("native", "reference") for family in FAMILIES]
CASES += [(kernels, "gemma4_text") for kernels in BACKENDS if "8" in kernels]


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    @functools.cache
    def write(family):
        return Checkpoint.open(str(tiny_checkpoint(tmp_path_factory.mktemp(family), family)))

    return write


@pytest.mark.parametrize(("kernels", "family"), CASES)
def test_sequence_goes_on_from_other_blocks_with_the_same_logits(checkpoint, kernels, family):
    mover = Mover(load_model(checkpoint(family), BACKENDS[kernels](), 64))
    expected = mover.save()
    assert not torch.equal(mover.next_logits(SECOND), expected)
    assert torch.equal(mover.restore(), expected)


@pytest.mark.parametrize("count", [0, 1, 2, 7, 100])
def test_host_blocks_do_not_overlap_and_runs_cover_them_in_order(count):
    blocks = HostBlocks([torch.empty(1, size) for size in (3, 0, 8)], count)
    for block in range(count):
        blocks.view(block)[:] = bytes([block]) * 44
    wanted = [*range(count), *reversed(range(0, count, 3))]
    runs = list(blocks.runs(wanted))
    assert [row for run in runs for row in run.tolist()] == [[block] * 44 for block in wanted]
    assert len(list(blocks.runs(range(count)))) <= count.bit_length() + 1


def test_no_two_layouts_or_ranks_share_blocks():
    def identity(backend, ranks=ALONE, heads=(2, 32)):
        caches = {Group.PAGES: [backend.allocate(PagedKV(4, *heads, 1.0), 1)]}
        return share_of(DiskCache("folder", 1, "weights"), ranks, backend, caches).identity

    from tailrace.kernels.cpu.backend import instruction_sets

    found = [identity(backend()) for backend in BACKENDS.values()]
    found += [identity(native(isa=isa)) for isa in instruction_sets()[1:]]
    found += [identity(native(), Ranks(rank, 2)) for rank in range(2)]
    found += [identity(native(), heads=(1, 64)), identity(native(torch.bfloat16))]
    assert len(set(found)) == len(found)
    assert identity(native()) == found[0]


def test_write_that_hangs_holds_up_nothing_else_and_a_store_that_raises_is_a_miss():
    def read(*arguments):
        raise RuntimeError

    released = threading.Event()
    store = SimpleNamespace(write=lambda *arguments: [released.wait(60)], read=read)
    backend = ReferenceBackend(CPU, torch.float32)
    groups = {Group.SLOTS: HostBlocks([torch.zeros(1, 3)], 3)}
    transfers, ended = RankTransfers(backend.copier(groups), groups, store), {}

    def have_ended(count):
        ended.update((outcome.number, outcome.done) for outcome in transfers.poll())
        return len(ended) == count

    for number, action in enumerate([Action.WRITE, Action.READ, Action.TO_HOST]):
        transfers.start(Transfer(number, action, Group.SLOTS, [0], [number], [bytes(16)]))
    wait_until(lambda: have_ended(2))
    assert ended == {1: [False], 2: [True]}
    released.set()
    wait_until(lambda: have_ended(3))
    assert ended[0] == [True]


def test_memory_is_pinned_in_pieces_that_drivers_grant_and_a_refusal_is_a_shortage(monkeypatch):
    def empty(blocks, size, plain=torch.empty, **options):
        asked.append(blocks * size)
        if sum(asked) > 6 * 2**30:
            raise RuntimeError("CUDA error: invalid argument")
        return plain(0, size, dtype=torch.uint8)

    asked, pages = [], [torch.empty(1, 2**20)]
    monkeypatch.setattr(torch, "empty", empty)
    with pytest.raises(MemoryError):
        HostBlocks(pages, 2**12)
    assert max(asked) < 2 * 2**30
