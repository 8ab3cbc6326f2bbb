"""The folder of blocks: what it gives back, what it evicts, and how it meets faults."""

import errno
import fcntl
import os
import random
import shutil
import signal
import stat
import subprocess
import sys
import time

import pytest
from structlog.testing import capture_logs

from tailrace.worker.models.offload.interface import DiskCache, Group
from tailrace.worker.models.offload.store import DiskStore

BLOCK, FILE = 5000, 8192  # Bytes.


def open_store(folder, files=100, identity="model"):
    return DiskStore(DiskCache(str(folder), files * FILE, identity))


def chain(name, count):
    return [f"{name}{index}".encode().ljust(16) for index in range(count)]


def content(key):
    return random.Random(key).randbytes(BLOCK)


def write(store, keys, start=0):
    blocks = [memoryview(content(key)) for key in keys[start:]]
    return store.write(Group.PAGES, keys[start:], blocks, [b"", *keys][start:-1])


def read(store, keys, group=Group.PAGES):
    """Unlike `find`, this is no use of them."""
    blocks = [memoryview(bytearray(BLOCK)) for _ in keys]
    whole = store.read(group, keys, blocks)
    assert [block == content(key) for key, block in zip(keys, blocks, strict=True)] == whole
    return whole


def leading(count, of):
    return [True] * count + [False] * (of - count)


def files(folder):
    return sorted(folder.glob("tailrace-blocks-1/??/*"), key=lambda path: -path.stat().st_mtime_ns)


def held(folder):
    return sum(path.stat().st_size for path in files(folder))


def locked(folder):
    fcntl.flock(ledger := (folder / "tailrace-blocks-1/ledger").open("r+b"), fcntl.LOCK_EX)
    return ledger


def test_blocks_are_found_only_by_the_same_identity_and_group(tmp_path):
    keys = chain("a", 70)
    assert all(write(first := open_store(tmp_path), keys))
    second, stranger = open_store(tmp_path), open_store(tmp_path, identity="other")
    assert all(second.find(Group.PAGES, keys) + read(second, keys))
    assert not any(second.find(Group.SLOTS, keys) + read(second, keys, Group.SLOTS))
    assert not any(stranger.find(Group.PAGES, keys) + read(stranger, keys))
    assert first.usage() == stranger.usage() == (first.usage().folder_id, 70 * FILE, 0)
    assert open_store(tmp_path / "other").usage().folder_id != first.usage().folder_id


def flipped(place):
    return lambda data, other: data[:place] + bytes([data[place] ^ 1]) + data[place + 1 :]


DAMAGE = {
    "a bit of the block": flipped(3000),
    "another version": flipped(8),
    "empty": lambda data, other: b"",
    "truncated": lambda data, other: data[:4096],
    "grown": lambda data, other: data + b"x",
    "half written": lambda data, other: data[:4096] + bytes(4096),
    "another block": lambda data, other: other,
}


@pytest.mark.parametrize("damage", DAMAGE.values(), ids=DAMAGE)
def test_damaged_block_is_removed_and_can_be_written_again(tmp_path, damage):
    write(store := open_store(tmp_path), keys := chain("a", 3))
    first, second, _ = files(tmp_path)
    second.write_bytes(damage(second.read_bytes(), first.read_bytes()))
    assert read(store, keys) == store.find(Group.PAGES, keys) == [True, False, True]
    assert all(write(store, keys) + read(store, keys))
    assert store.usage().used == held(tmp_path) == 3 * FILE


def test_discarded_block_is_gone(tmp_path):
    write(store := open_store(tmp_path), keys := chain("a", 3))
    store.discard(Group.PAGES, keys[1:] + chain("never", 1))
    assert read(store, keys) == leading(1, 3)


def test_prefix_larger_than_the_folder_keeps_its_beginning(tmp_path):
    store, keys = open_store(tmp_path, 10), chain("a", 20)
    for end in range(1, 21):
        write(store, keys[:end], end - 1)
    assert read(store, keys) == leading(10, 20)


@pytest.mark.parametrize("seed", range(3))
def test_workers_evict_exactly_by_last_use_and_from_the_end(tmp_path, seed):
    choose, room = random.Random(seed), 30
    stores = [open_store(tmp_path, room) for _ in range(3)]
    lengths = {}  # Of each conversation, the least recently used first.
    for _ in range(80):
        name, store = choose.choice("abcdef"), choose.choice(stores)
        if name not in lengths or not lengths[name] or choose.random() < 0.5:
            lengths[name] = lengths.pop(name, 0)
            assert all(store.find(Group.PAGES, chain(name, lengths[name])))
        # Its next pages are as old as its first, and so displace only what is older.
        write(store, chain(name, lengths[name] + 4), lengths[name])
        lengths[name] += 4
        for oldest in lengths:
            lengths[oldest] -= min(lengths[oldest], max(0, sum(lengths.values()) - room))
        assert held(tmp_path) == sum(lengths.values()) * FILE
        other = choose.choice(list(lengths))
        assert read(store, chain(other, 32)) == leading(lengths[other], 32)


def test_blocks_of_several_sizes_share_the_room(tmp_path):
    choose, store = random.Random(0), open_store(tmp_path, 12)
    for key in chain("a", 60):
        block = choose.randbytes(choose.choice([100, BLOCK, 3 * BLOCK]))
        copy = memoryview(bytearray(len(block)))
        assert store.write(Group.SLOTS, [key], [memoryview(block)]) == [True]
        assert (store.read(Group.SLOTS, [key], [copy]), copy) == ([True], block)
        assert held(tmp_path) == store.usage().used <= 12 * FILE
    assert store.write(Group.SLOTS, chain("b", 1), [memoryview(bytes(12 * FILE))]) == [False]
    assert held(tmp_path) > 10 * FILE


def test_eviction_looks_at_few_files_for_each_write(tmp_path, monkeypatch):
    store = open_store(tmp_path, 3000)
    for name in range(32):
        write(store, chain(f"{name}-", 100))
    looks, plain = [], os.stat
    monkeypatch.setattr(os, "stat", lambda *a, **k: looks.append(a) or plain(*a, **k))
    for name in range(100):
        assert all(write(store, chain(f"new{name}-", 1)))
    assert len(looks) < 100 * 25


WRITER = """
import os, sys
from tailrace.worker.models.offload.interface import DiskCache, Group
from tailrace.worker.models.offload.store import DiskStore

def work():
    store = DiskStore(DiskCache(sys.argv[1], int(sys.argv[2]), "model"))
    for _ in range(2000):
        store.write(Group.SLOTS, [os.urandom(16) for _ in range(8)], [memoryview(bytes(5000))] * 8)

for _ in sys.stdin:
    if not (pid := os.fork()):
        work()
        os._exit(0)
    print(pid, flush=True)
"""


def test_folder_keeps_its_size_while_its_writers_are_killed(tmp_path):
    open_store(tmp_path)
    choose, command = random.Random(0), [sys.executable, "-c", WRITER, tmp_path, str(40 * FILE)]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
    with subprocess.Popen(command, **pipes) as parent:
        for _ in range(12):
            parent.stdin.write(b"\n" * 3)
            writers = [int(parent.stdout.readline()) for _ in range(3)]
            for pid in writers:
                time.sleep(choose.uniform(0.01, 0.03))
                os.kill(pid, signal.SIGKILL)
            with locked(tmp_path):  # Once the dead have left it.
                assert held(tmp_path) <= min(open_store(tmp_path, 40).usage().used, 40 * FILE)
    store, keys = open_store(tmp_path, 40), chain("a", 40)
    assert all(write(store, keys) + read(store, keys))
    assert held(tmp_path) == store.usage().used == 40 * FILE


def test_frozen_writer_holds_up_no_start_and_no_load(tmp_path):
    write(open_store(tmp_path), keys := chain("a", 3))
    with locked(tmp_path):
        store = open_store(tmp_path)
        assert all(store.find(Group.PAGES, keys) + read(store, keys))


def test_what_a_dead_writer_left_is_removed(tmp_path):
    write(open_store(tmp_path), chain("a", 1))
    part = files(tmp_path)[0].with_suffix(".0123456789abcdef.part")
    part.write_bytes(bytes(FILE))
    os.utime(part, (time.time() - 3600,) * 2)
    write(open_store(tmp_path), chain("b", 1))
    assert not part.exists()


@pytest.mark.parametrize("fault", ["ledger lost", "ledger damaged", "ledger old", "clock ahead"])
def test_folder_recovers_its_size_and_order(tmp_path, fault):
    store, ledger = open_store(tmp_path, 10), tmp_path / "tailrace-blocks-1/ledger"
    empty = ledger.read_bytes()
    write(store, chain("a", 10))
    if fault == "ledger lost":
        ledger.unlink()
    elif fault == "ledger damaged":
        ledger.write_bytes(empty[:100])
    elif fault == "ledger old":  # As after a power cut.
        ledger.write_bytes(empty)
        store = open_store(tmp_path, 10)
    else:
        for path in files(tmp_path):
            os.utime(path, (time.time() + 10**6,) * 2)
    assert all(write(store, chain("b", 10)))
    assert held(tmp_path) == store.usage().used == 10 * FILE


@pytest.mark.parametrize("umask", [0, 0o777])
def test_everything_is_private_whatever_the_umask(tmp_path, umask):
    before = os.umask(umask)
    try:
        assert all(write(open_store(tmp_path / "new/cache"), chain("a", 3)))
    finally:
        os.umask(before)
    modes = {(path.is_dir(), stat.S_IMODE(path.stat().st_mode)) for path in tmp_path.rglob("*")}
    assert modes == {(True, 0o700), (False, 0o600)}


def test_files_of_others_are_left_alone(tmp_path):
    tmp_path.chmod(0o755)
    write(store := open_store(tmp_path, 2), chain("a", 2))
    block = files(tmp_path)[0]
    others = [tmp_path / block.name, block.parents[1] / "notes", block.with_suffix(".txt")]
    for path in others:
        path.write_text("mine")
        os.utime(path, (1, 1))
    for name in "bcd":
        assert all(write(open_store(tmp_path, 2), chain(name, 2)))
    assert not any(read(store, chain("a", 2)))
    assert [path.read_text() for path in others] == ["mine"] * 3
    assert stat.S_IMODE(tmp_path.stat().st_mode) == 0o755


def test_vanished_folder_is_made_again_and_logged_once(tmp_path):
    write(store := open_store(tmp_path / "cache"), keys := chain("a", 3))
    with capture_logs() as lines:
        shutil.rmtree(tmp_path / "cache")
        assert not any(store.find(Group.PAGES, keys) + read(store, keys))
        assert all(write(store, keys) + read(store, keys))
    assert len(lines) == 1


@pytest.mark.parametrize(
    ("code", "calls"),
    [
        (errno.ENOSPC, ["write"]),
        (errno.EDQUOT, ["ftruncate"]),
        (errno.EIO, ["rename"]),
        (errno.EROFS, ["utime", "pwrite", "unlink"]),
    ],
)
def test_disk_that_takes_no_writes_is_still_read_and_logged_once(
    tmp_path, monkeypatch, code, calls
):
    def fail(*arguments, **options):
        raise OSError(code, os.strerror(code))

    write(store := open_store(tmp_path), keys := chain("a", 3))
    with capture_logs() as lines, monkeypatch.context() as patch:
        for call in calls:
            patch.setattr(os, call, fail)
        for name in "bcd":
            assert not any(write(store, chain(name, 3)))
            assert all(store.find(Group.PAGES, keys) + read(store, keys))
    assert [line["cause"] for line in lines] == [os.strerror(code)]
    assert all(write(store, chain("b", 3)))
    assert held(tmp_path) == store.usage().used == 6 * FILE
