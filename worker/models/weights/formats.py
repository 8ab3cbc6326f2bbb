"""Finds the weights in a folder that transformers saved: safetensors, or else pickles."""

import math
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from io import BufferedReader
from pathlib import Path

import msgspec

from tailrace.protocol.errors import SetupError
from tailrace.worker.models.weights.pickled import read_pickle
from tailrace.worker.utils.files import RESTORE, Folder, convert, read_json
from tailrace.worker.utils.tensor_files import DTYPES, StoredTensor, TensorFiles

_ADAPTER_FILES = ("adapter_model.safetensors", "adapter_model.bin")
_LFS_POINTER = b"version https://git-lfs"
_MAX_HEADER_BYTES = 100_000_000  # The format's own limit.


class NoWeights(SetupError):
    """A folder that has none of the files of its weights."""


class _ShardIndex(msgspec.Struct):
    weight_map: dict[str, str]


class _HeaderEntry(msgspec.Struct):
    dtype: str
    shape: tuple[int, ...]
    data_offsets: tuple[int, int]


def _read_safetensors(path: Path, file: BufferedReader) -> Iterator[tuple[str, StoredTensor]]:
    damaged = SetupError(f"{path} is cut short or is not a safetensors file; {RESTORE}")
    length = int.from_bytes(file.read(8), "little")
    if length > _MAX_HEADER_BYTES:
        raise damaged
    try:
        header = msgspec.json.decode(file.read(length), type=dict[str, object])
        header.pop("__metadata__", None)
        entries = msgspec.convert(header, dict[str, _HeaderEntry])
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise damaged from error
    start, end = file.tell(), file.seek(0, os.SEEK_END)
    for name, entry in entries.items():
        first, last = entry.data_offsets
        dtype = DTYPES.get(entry.dtype)
        if not 0 <= first <= last <= end - start:
            raise damaged
        if dtype and last - first != math.prod(entry.shape) * dtype.itemsize:
            raise damaged
        yield name, StoredTensor(path, start + first, last - first, entry.dtype, entry.shape)


@dataclass(frozen=True)
class WeightFormat:
    """A way to save weights, in a single file or in shards that an index lists."""

    single: str
    locate: Callable[[Path, BufferedReader], Iterator[tuple[str, StoredTensor]]]

    @property
    def index(self) -> str:
        return f"{self.single}.index.json"

    def tensors(self, folder: Folder, name: str) -> dict[str, StoredTensor]:
        with folder.open(path := folder.path / name) as file:
            if file.peek().startswith(_LFS_POINTER):
                raise SetupError(f"{path} is a Git LFS pointer; run `git lfs pull` in its folder")
            return dict(self.locate(path, file))

    def places(self, folder: Folder) -> dict[str, str]:
        """The file of each tensor, by the index."""
        if not folder.has(self.index):
            return {}
        folder.fetch([self.index])
        index = folder.path / self.index
        places = convert(read_json(index), _ShardIndex, str(index), RESTORE).weight_map
        paths = [Path(name) for name in set(places.values())]
        if not paths or any(path.is_absolute() or ".." in path.parts for path in paths):
            raise SetupError(f"{index} must list files inside its own folder; {RESTORE}")
        return places

    def files(self, folder: Folder) -> list[str]:
        """Those that should hold the weights, whether or not they are there."""
        places = self.places(folder)
        names = set(places.values())
        if not folder.has(self.single):
            return sorted(names)
        # Saving a model as one file over its shards may remove them and leave their index.
        are_gone = places and not any(map(folder.has, names))
        if are_gone and places.keys() & self.tensors(folder, self.single):
            return [self.single]
        return sorted(names | {self.single})


SAFETENSORS = WeightFormat("model.safetensors", _read_safetensors)
FORMATS = SAFETENSORS, WeightFormat("pytorch_model.bin", read_pickle)


def weight_files(folder: Folder) -> tuple[WeightFormat, list[str]]:
    """Of the first format that the folder has any file in. People often copy only one of two."""
    for form in FORMATS:
        if any(map(folder.has, names := form.files(folder))):
            return form, names
    return next(((x, x.files(folder)) for x in FORMATS if folder.has(x.index)), (SAFETENSORS, []))


def open_tensors(folder: Folder) -> TensorFiles:
    form, names = weight_files(folder)
    if not names:
        raise NoWeights(
            f"{folder} has no {' or '.join(x.single for x in FORMATS)}, and no index of shards; "
            "use a release that transformers' save_pretrained wrote"
        )
    if not any(map(folder.has, names)):
        raise NoWeights(
            f"{folder} has none of the files that {form.index} lists, such as {names[0]}; "
            "download or copy them"
        )
    for adapter in _ADAPTER_FILES:
        if (folder.path / adapter).exists():
            raise SetupError(
                f"{folder} holds {adapter}, which its weights may or may not include; move the "
                "adapter out of the folder, and name it with --lora if they lack it"
            )
    files, places = TensorFiles(folder, {}), form.places(folder)
    indexed = {folder.path / name for name in set(places.values())}
    for name in names:
        for key, entry in form.tensors(folder, name).items():
            other = files.stored.setdefault(key, entry)
            is_settled = key in places and {entry.path, other.path} <= indexed
            if not is_settled and not files.hold_the_same(entry, other):
                raise SetupError(
                    f"{other.path} and {entry.path} hold different values of {key}; remove "
                    "the files of the older save"
                )
            if places.get(key) == name:
                files.stored[key] = entry
    return files
