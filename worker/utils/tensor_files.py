"""The tensors in a folder's safetensors files.

They are read, not mapped: a mapped page would count against the worker's memory beside the copy
that a back end packs from it.
"""

import hashlib
import math
import os
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from io import BufferedReader
from pathlib import Path

import msgspec
import torch
from torch import Tensor

from tailrace.protocol.errors import SetupError
from tailrace.worker.utils.files import RESTORE, convert, read_json, unreadable

SINGLE_FILE = "model.safetensors"
INDEX_FILE = "model.safetensors.index.json"

FLOATS = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32}
DTYPES = FLOATS | {
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E8M0": torch.float8_e8m0fnu,
    "U8": torch.uint8,
    "I8": torch.int8,
    "I32": torch.int32,
    "I64": torch.int64,
}
MISMATCH = "check that config.json and any --hf-overrides belong to these weights"

_ADAPTER_FILE = "adapter_model.safetensors"
_MAX_HEADER_BYTES = 100_000_000  # The format's own limit.
_SAMPLE_BYTES = 1024
_COMPARED_AT_ONCE = 1 << 22  # Elements.


class NoWeights(SetupError):
    """A folder without weights. Its config has passed every check by the time this is raised."""


class _ShardIndex(msgspec.Struct):
    weight_map: dict[str, str]


class _HeaderEntry(msgspec.Struct):
    dtype: str
    shape: tuple[int, ...]
    data_offsets: tuple[int, int]


@dataclass(frozen=True)
class StoredTensor:
    """Where a tensor lies in a safetensors file, and its dtype and shape."""

    path: Path
    offset: int
    size: int
    dtype: str
    shape: tuple[int, ...]
    modified: int  # The file's time, in nanoseconds, when its header was read.


def weight_files(folder: Path) -> list[str]:
    """The files that should hold the weights, whether or not they are there yet."""
    places = _read_index(folder)
    names = set(places.values())
    if not (folder / SINGLE_FILE).exists():
        return sorted(names) or [SINGLE_FILE]
    # Saving a model as one file over its shards may remove them and leave their index.
    are_gone = not any((folder / name).exists() for name in names)
    if are_gone and any(tensor in places for tensor, _ in _read_header(folder / SINGLE_FILE)):
        return [SINGLE_FILE]
    return sorted(names | {SINGLE_FILE})


def _read_index(folder: Path) -> dict[str, str]:
    """The file of each tensor."""
    if not (index := folder / INDEX_FILE).exists():
        return {}
    places = convert(read_json(index), _ShardIndex, str(index), RESTORE).weight_map
    paths = [Path(name) for name in set(places.values())]
    if not paths or any(path.is_absolute() or ".." in path.parts for path in paths):
        raise SetupError(f"{index} must list files inside its own folder; {RESTORE}")
    return places


class TensorFiles:
    """The index of all tensors in a folder's safetensors files, from which it reads them."""

    def __init__(self, folder: Path) -> None:
        names = weight_files(folder)
        if names == [SINGLE_FILE] and not (folder / SINGLE_FILE).exists():
            raise NoWeights(
                f"{folder} has neither {SINGLE_FILE} nor {INDEX_FILE}; Tailrace does not read "
                ".bin or GGUF weights, so use the model's safetensors release, or convert it "
                "with transformers' save_pretrained"
            )
        if (folder / _ADAPTER_FILE).exists():
            raise SetupError(
                f"{folder} holds {_ADAPTER_FILE}, which Tailrace does not apply; merge the adapter "
                "into the weights with PEFT if they lack it, and move it out of the folder"
            )
        self.folder = folder
        self.stored: dict[str, StoredTensor] = {}
        # transformers reads the single file alone, and of two shards' copies the later one.
        self.suits_transformers = SINGLE_FILE not in names or len(names) == 1
        places = _read_index(folder)
        indexed = {folder / name for name in set(places.values())}
        for name in names:
            for key, entry in _read_header(folder / name):
                if (other := self.stored.setdefault(key, entry)) is entry:
                    continue
                self.suits_transformers = False
                is_settled = key in places and {entry.path, other.path} <= indexed
                if not is_settled and not _are_equal(key, entry, other):
                    raise SetupError(
                        f"{other.path} and {entry.path} hold different values of {key}; remove "
                        "the files of the older save"
                    )
                if places.get(key) == name:
                    self.stored[key] = entry

    def leave_out(self, prefix: str) -> None:
        self.stored = {name: x for name, x in self.stored.items() if not name.startswith(prefix)}

    def digest(self) -> str:
        """Hashes both ends and the middle of every tensor, which any training changes."""
        digest = hashlib.sha256()
        for name, entry in sorted(self.stored.items()):
            digest.update(repr((name, entry.dtype, entry.shape)).encode())
            length = min(_SAMPLE_BYTES, entry.size)
            with _opened(entry.path) as file:
                for half in range(3):
                    file.seek(entry.offset + (entry.size - length) * half // 2)
                    digest.update(file.read(length))
        return digest.hexdigest()

    def entry(self, name: str) -> StoredTensor:
        if (entry := self.stored.get(name)) is None:
            raise SetupError(f"The weights in {self.folder} lack the tensor {name}; {MISMATCH}")
        return entry

    def expect(self, name: str, dtypes: Collection[str], *shape: int | None) -> StoredTensor:
        """The entry of a quantized tensor, checked. `None` is any size, and no shape is any."""
        entry = self.entry(name)
        fits = not shape or (
            len(shape) == len(entry.shape)
            and all(wanted in (None, size) for wanted, size in zip(shape, entry.shape, strict=True))
        )
        if entry.dtype not in dtypes or not fits or not entry.size:
            raise self.bad_tensor(name)
        return entry

    def bad_tensor(self, name: str) -> SetupError:
        entry = self.stored[name]
        return SetupError(
            f"The tensor {name} is {entry.dtype} {list(entry.shape)}, which does not fit its "
            f"matrix and the config's quantisation; {MISMATCH}"
        )

    def stems(self, end: str) -> Iterator[str]:
        """What comes before `end`, in the names that have it."""
        return (name.removesuffix(end) for name in self.stored if name.endswith(end))

    def if_stored(self, name: str) -> str | None:
        return name if name in self.stored else None

    def are_equal(self, one: str, other: str) -> bool:
        return _are_equal(one, self.stored[one], self.stored[other])

    def read(self, name: str) -> Tensor:
        return _read(name, self.stored[name], self.stored[name].shape, 0)

    def read_rows(self, name: str, count: int, rows: range) -> Tensor:
        """Some neighbours, of the tensor seen as a matrix of `count` rows."""
        width = math.prod(self.stored[name].shape) // count
        return _read(name, self.stored[name], (len(rows), width), rows.start * width)


def _read(name: str, entry: StoredTensor, shape: tuple[int, ...], skipped: int) -> Tensor:
    dtype = DTYPES[entry.dtype]
    tensor = torch.empty(math.prod(shape), dtype=dtype)
    with _opened(entry.path) as file:
        file.seek(entry.offset + skipped * dtype.itemsize)
        if file.readinto(tensor.view(torch.uint8).numpy().data) != tensor.nbytes:
            raise SetupError(f"{entry.path} ends inside the tensor {name}; {RESTORE}")
        # Cached experts are read for as long as the worker runs.
        if os.fstat(file.fileno()).st_mtime_ns != entry.modified:
            raise SetupError(f"{entry.path} changed while in use; start the worker again")
    return tensor.view(shape)


def _are_equal(name: str, one: StoredTensor, other: StoredTensor) -> bool:
    """By value, so a copy in a wider dtype counts. Neither is ever in memory whole."""
    if one.shape != other.shape or not {one.dtype, other.dtype} <= DTYPES.keys():
        return False
    count = math.prod(one.shape)
    for start in range(0, count, _COMPARED_AT_ONCE):
        size = (min(_COMPARED_AT_ONCE, count - start),)
        parts = (_read(name, entry, size, start) for entry in (one, other))
        ours, theirs = (
            x.view(torch.uint8) if one.dtype == other.dtype else x.float() for x in parts
        )
        if not torch.equal(ours, theirs):
            return False
    return True


@contextmanager
def _opened(path: Path) -> Iterator[BufferedReader]:
    try:
        with path.open("rb") as file:
            yield file
    except OSError as error:
        raise unreadable(path, error) from error


def _read_header(path: Path) -> Iterator[tuple[str, StoredTensor]]:
    damaged = SetupError(f"{path} is cut short or is not a safetensors file; {RESTORE}")
    with _opened(path) as file:
        if file.peek().startswith(b"version https://git-lfs"):
            raise SetupError(f"{path} is a Git LFS pointer; run `git lfs pull` in its folder")
        length = int.from_bytes(file.read(8), "little")
        if length > _MAX_HEADER_BYTES:
            raise damaged
        try:
            header = msgspec.json.decode(file.read(length), type=dict[str, object])
            header.pop("__metadata__", None)
            entries = msgspec.convert(header, dict[str, _HeaderEntry])
        except (msgspec.DecodeError, UnicodeDecodeError) as error:
            raise damaged from error
        start, status = file.tell(), os.fstat(file.fileno())
    for name, entry in entries.items():
        first, last = entry.data_offsets
        dtype = DTYPES.get(entry.dtype)
        if not 0 <= first <= last <= status.st_size - start:
            raise damaged
        if dtype and last - first != math.prod(entry.shape) * dtype.itemsize:
            raise damaged
        offset, size = start + first, last - first
        yield name, StoredTensor(path, offset, size, entry.dtype, entry.shape, status.st_mtime_ns)
