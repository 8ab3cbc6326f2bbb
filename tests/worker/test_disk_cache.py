"""Two workers share the blocks in a folder only if they would compute the same ones."""

import os
import shutil
import time
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file
from structlog.testing import capture_logs

from tailrace.protocol.errors import SetupError
from tailrace.worker.disk_cache import disk_cache
from tailrace.worker.models.checkpoint import Checkpoint
from tailrace.worker.models.offload.interface import Group
from tailrace.worker.models.offload.store import DiskStore
from tailrace.worker.settings import WorkerSettings
from tests.support.checkpoints import tiny_checkpoint
from tests.worker.models.running import cpu_backend

KEYS = [bytes(16)]


@pytest.fixture(scope="module")
def original(tmp_path_factory, smol):
    return tiny_checkpoint(tmp_path_factory.mktemp("llama"), tokenizer=smol)


@pytest.fixture
def model(original, tmp_path):
    return shutil.copytree(original, tmp_path / "model")


@pytest.fixture
def cache_of(tmp_path):
    def cache_of(model, backend=None, vision=None, **flags):
        settings = replace(WorkerSettings(model=str(model), disk_cache=tmp_path / "cache"), **flags)
        checkpoint = Checkpoint.open(str(model), overrides=settings.hf_overrides)
        return disk_cache(settings, checkpoint, backend or cpu_backend("reference"), vision)

    return cache_of


def as_pickle(model):
    torch.save(load_file(model / "model.safetensors"), model / "pytorch_model.bin")
    (model / "model.safetensors").unlink()
    return model


def as_gguf(model):
    from tests.support.gguf_files import convert

    return convert(model).write(model.parent / "gguf/model.gguf")


def change_an_unsampled_byte(model):
    """In place, and with the file's size and time as they were."""
    entry = max(Checkpoint.open(str(model)).weights.files.stored.values(), key=lambda x: x.size)
    before = entry.path.stat()
    with entry.path.open("r+b") as file:
        entry.seek(file, entry.size // 4)
        byte = file.read(1)[0]
        entry.seek(file, entry.size // 4)
        file.write(bytes([byte ^ 1]))
    os.utime(entry.path, ns=(before.st_atime_ns, before.st_mtime_ns))


@pytest.mark.parametrize("saved", [lambda model: model, as_pickle, as_gguf])
def test_checkpoints_that_differ_in_one_unsampled_byte_share_nothing(model, cache_of, saved):
    model = saved(model)
    pool = Checkpoint.open(str(model)).pool_fingerprint
    assert DiskStore(cache_of(model)).write(Group.PAGES, KEYS, [memoryview(b"kv")]) == [True]
    assert DiskStore(cache_of(model)).find(Group.PAGES, KEYS) == [True]
    change_an_unsampled_byte(model)
    assert Checkpoint.open(str(model)).pool_fingerprint == pool
    assert DiskStore(cache_of(model)).find(Group.PAGES, KEYS) == [False]


def test_weights_are_read_again_only_once_they_have_changed(model, cache_of, monkeypatch):
    plain = time.time_ns
    monkeypatch.setattr(time, "time_ns", lambda: plain() + 10**10)  # The files are no longer new.
    with capture_logs() as lines:
        first, second = cache_of(model), cache_of(model)
        assert len(lines) == 1
        change_an_unsampled_byte(model)
        assert first == second != cache_of(model)


def test_copy_of_the_weights_shares_their_blocks(original, model, cache_of):
    assert cache_of(model, max_model_len=64, threads=1) == cache_of(original)


def test_whatever_changes_a_block_changes_the_identity(original, cache_of):
    def backend(**changes):
        names = "name", "dtype", "page_dtype", "page_size"
        return SimpleNamespace(
            **{name: getattr(cpu_backend("reference"), name) for name in names} | changes
        )

    variants = [
        {},
        {"hf_overrides": {"rms_norm_eps": 0.1}},
        {"quantize": "int8"},
        {"quantize": "int4"},
        {"tensor_parallel_size": 2},
        {"backend": backend(name="other")},
        {"backend": backend(dtype=torch.float16)},
        {"backend": backend(page_dtype=torch.int8)},
        {"vision": SimpleNamespace(fingerprint="a")},
        {"vision": SimpleNamespace(fingerprint="b")},
    ]
    assert len({cache_of(original, **each).identity for each in variants}) == len(variants)


def test_path_that_is_no_folder_is_refused(original, cache_of):
    with pytest.raises(SetupError, match="Not a directory; give --disk-cache"):
        cache_of(original, disk_cache=original / "config.json")


@pytest.mark.skipif(os.geteuid() != 0, reason="giving a folder away takes privileges")
def test_folder_that_another_user_has_made_is_refused(original, cache_of, tmp_path):
    (planted := tmp_path / "cache/tailrace-blocks-1").mkdir(parents=True)
    os.chown(planted, 12345, 12345)
    with pytest.raises(SetupError, match="another user"):
        cache_of(original)
