"""A checkpoint's tensors by the names that the model gives them, whether plain or packed."""

from __future__ import annotations

import math
from collections import Counter
from pathlib import Path

import torch
from torch import Tensor

from tailrace.protocol.errors import SetupError
from tailrace.worker.files import RESTORE
from tailrace.worker.models.linears import Reordered
from tailrace.worker.models.quantised import methods
from tailrace.worker.models.quantised.matrix import DRAFTING_HEAD, StoredMatrix
from tailrace.worker.models.tensor_files import FLOATS, MISMATCH, StoredTensor, TensorFiles

_UNDESCRIBED = (
    "use the model's bfloat16, float16 or float32 release, or one whose config.json describes "
    "its quantisation"
)


class Weights:
    """The several tensors of a packed matrix appear as one, named as if it were plain."""

    def __init__(self, folder: Path, scheme: methods.QuantizationConfig | None = None) -> None:
        """`scheme` is the one in config.json."""
        self.files = files = TensorFiles(folder)
        self.side_scheme = None if scheme else methods.in_side_file(files)
        method = methods.parse(scheme or self.side_scheme)
        if method:
            files.leave_out(DRAFTING_HEAD)
        self.packed = {matrix.name: matrix for matrix in methods.matrices(files, method)}
        parts = {name for matrix in self.packed.values() for name in matrix.tensors}
        self._plain = {
            name: entry
            for name, entry in files.stored.items()
            if name not in parts and not (method and methods.is_for_activations(name))
        }
        self.stored: dict[str, StoredTensor | StoredMatrix] = {**self._plain, **self.packed}

    @property
    def dtype(self) -> torch.dtype:
        """The dtype that takes up the most bytes, packed matrices apart."""
        sizes = Counter[str]()
        for entry in self._plain.values():
            sizes[entry.dtype] += entry.size
        if not sizes:
            raise SetupError(f"The weights in {self.files.folder} hold no tensor; {RESTORE}")
        return _float_dtype(sizes.most_common(1)[0][0])

    @property
    def parameters(self) -> dict[str, int]:
        """How many each tensor holds."""
        return {name: math.prod(entry.shape) for name, entry in self.stored.items()}

    def are_equal(self, one: str, other: str) -> bool:
        """A packed matrix equals only one that is packed in the same way."""
        ones, others = (
            [x for x in self.packed[name].tensors if x in self.files.stored]
            if name in self.packed
            else [name]
            for name in (one, other)
        )
        return len(ones) == len(others) and all(map(self.files.are_equal, ones, others))

    def is_zero(self, name: str) -> bool:
        entry = self._plain.get(name)
        return entry is not None and entry.dtype in FLOATS and not self.files.read(name).any()

    def check(self, name: str, shape: tuple[int, ...]) -> None:
        """Fails unless the tensor is there, in that shape, and in a dtype that can be read."""
        if name not in self.stored:
            for end in ("qweight", "weight_packed"):
                if (other := name.removesuffix("weight") + end) in self.stored:
                    raise SetupError(f"{other} is packed in an unknown way; {_UNDESCRIBED}")
        entry = self.stored.get(name) or self.files.entry(name)
        if isinstance(entry, StoredTensor):
            _float_dtype(entry.dtype)
        if entry.shape != shape:
            raise SetupError(
                f"The tensor {name} has shape {list(entry.shape)}, where the config implies "
                f"{list(shape)}; {MISMATCH}"
            )

    def read(self, name: str, shape: tuple[int, ...]) -> Tensor:
        """A packed matrix comes unpacked, in float32."""
        self.check(name, shape)
        if name not in self.packed:
            return self.files.read(name)
        weight = self.packed[name].read(range(math.prod(shape[:-1])))
        if isinstance(weight, Reordered):
            return weight.matrix.unpack()[:, weight.order.argsort()].view(shape)
        return weight.unpack().reshape(shape)

    def read_rows(self, name: str, shape: tuple[int, ...], rows: range) -> Tensor:
        """A run of neighbours along the first axis of a plain tensor."""
        self.check(name, shape)
        return self.files.read_rows(name, shape[0], rows).view(len(rows), *shape[1:])


def _float_dtype(name: str) -> torch.dtype:
    if name not in FLOATS:
        raise SetupError(f"Weights stored as {name} are not supported as they are; {_UNDESCRIBED}")
    return FLOATS[name]
