"""The store in which torch's ranks leave their addresses. It has no port, unlike a `TCPStore`."""

import hashlib
import tempfile
import time
from collections.abc import Callable
from datetime import timedelta
from pathlib import Path
from typing import Self

from torch import distributed


class StoreFiles:
    """A store's values, as files in a node's private folder. Each is named by its key's hash."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def names(self) -> set[bytes]:
        return {bytes.fromhex(path.stem) for path in self._folder.glob("*.entry")}

    def read(self, name: bytes) -> bytes:
        return self._path(name).read_bytes()

    def write(self, name: bytes, value: bytes) -> None:
        with tempfile.NamedTemporaryFile(dir=self._folder, delete=False) as file:
            file.write(value)
        Path(file.name).replace(self._path(name))

    def _path(self, name: bytes) -> Path:
        return self._folder / f"{name.hex()}.entry"


class FolderStore(distributed.Store):  # type: ignore[name-defined, misc]
    """As much of a store as Gloo and NCCL use, who set each key once. torch keeps no reference.

    It waits without a limit, since the group ends if the rank that it waits for does.
    """

    def __init__(self, folder: Path, before_set: Callable[[], None]) -> None:
        super().__init__()
        self._entries = StoreFiles(folder)
        self._before_set = before_set

    def set(self, key: str, value: str | bytes) -> None:
        self._before_set()
        self._entries.write(_name(key), value.encode() if isinstance(value, str) else value)

    def get(self, key: str) -> bytes:
        self.wait([key])
        return self._entries.read(_name(key))

    def check(self, keys: list[str]) -> bool:
        return self._entries.names().issuperset(map(_name, keys))

    def wait(self, keys: list[str], timeout: timedelta | None = None) -> None:
        while not self.check(keys):
            time.sleep(0.01)

    def clone(self) -> Self:
        return self


def _name(key: str) -> bytes:
    return hashlib.sha256(key.encode()).digest()
