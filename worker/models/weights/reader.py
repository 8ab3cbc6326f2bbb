"""Reads a checkpoint's tensors by the names that the model gives them, whether plain or packed."""

from __future__ import annotations

import math
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, Protocol

import torch
from msgspec import Struct
from torch import Tensor

from tailrace.kernels.interface.backend import Backend
from tailrace.kernels.interface.packed import (
    PACKINGS,
    Matrix,
    Packed,
    Packing,
    Scheme,
    quantize_matrix,
)
from tailrace.protocol.errors import SetupError
from tailrace.worker.models.config.model import REMEDY, SOURCE, language_fields
from tailrace.worker.models.quantization import methods
from tailrace.worker.models.quantization.columns import Reordered, Weight, cut, unpack
from tailrace.worker.models.quantization.matrix import DRAFTING_HEAD
from tailrace.worker.models.quantization.methods import is_for_activations
from tailrace.worker.models.weights.formats import open_tensors
from tailrace.worker.models.weights.names import renaming
from tailrace.worker.utils.files import RESTORE, Folder, convert
from tailrace.worker.utils.tensor_files import FLOATS, MISMATCH, StoredTensor, TensorFiles

_UNDESCRIBED = (
    "use the model's bfloat16, float16 or float32 release, or one whose config.json describes "
    "its quantisation"
)
_READ_AT_ONCE = 1 << 22  # Weights. A vocabulary read whole would take gigabytes.
_NEAR_ROWS = 2  # Rows this close share a read, though those between them are not wanted.
# Buffers that follow from the config: RoPE's tables, positions, and the causal masks of old GPTs.
_DERIVED = re.compile(
    r"(^|[._])(inv_freq|cos_cached|sin_cached|position_ids|extra_state)$"
    r"|\.(attn|attention)\.(bias|masked_bias|causal_mask)$"
)
# Modules that text does not pass through: towers, their projectors, and further heads. Some
# versions of transformers save them inside the language model.
_BESIDE_TEXT = re.compile(
    r"((language_)?model\.)*("
    r"visual|(vision|audio)_\w+|embed_(vision|audio)|connector|(multi_modal|mm)_projector"
    r"|mtp\w*|medusa_head|v_head|value_head|score"
    r")\."
)
_LAYER = re.compile(r"\.layers\.(\d+)\.")


class PackedMatrix(Protocol):
    """A quantized matrix in a checkpoint's files."""

    @property
    def name(self) -> str:
        """That it would have if it were plain."""

    @property
    def shape(self) -> tuple[int, ...]:
        """`[outputs, inputs]`, or `[experts, outputs, inputs]`."""

    @property
    def rows(self) -> int:
        """Of all its experts, end to end."""

    @property
    def packing(self) -> Packing: ...

    @property
    def tensors(self) -> Iterable[str]:
        """The names of its parts."""

    def read(self, rows: range) -> Packed | Reordered: ...


class Weights:
    """A checkpoint's tensors. Those of a packed matrix appear as one, named as if it were plain."""

    def __init__(
        self,
        files: TensorFiles,
        packed: Iterable[PackedMatrix] = (),
        side_scheme: methods.QuantizationConfig | None = None,
    ) -> None:
        self.files = files
        self.side_scheme = side_scheme  # Of a checkpoint whose config.json names none.
        self.packed = {matrix.name: matrix for matrix in packed}
        parts = {name for matrix in self.packed.values() for name in matrix.tensors}
        self._plain = {
            name: entry
            for name, entry in files.stored.items()
            if name not in parts and not (parts and is_for_activations(name))
        }
        self.stored: dict[str, StoredTensor | PackedMatrix] = {**self._plain, **self.packed}

    @staticmethod
    def open(
        folder: Path | Folder, scheme: methods.QuantizationConfig | None = None, rename: bool = True
    ) -> Weights:
        """Of a folder that transformers saved. `scheme` is the one in config.json.

        Native families know tensors by their usual names. transformers does its own renaming.
        """
        files = open_tensors(Folder(folder) if isinstance(folder, Path) else folder)
        side_scheme = None if scheme else methods.in_side_file(files.folder.path, files.stored)
        method = methods.parse(scheme or side_scheme)
        if method:
            files.leave_out(DRAFTING_HEAD)
        if rename:
            files.rename(renaming(files.stored))
        return Weights(files, methods.matrices(files, method), side_scheme)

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

    def packing(self, name: str) -> Packing | None:
        """Of a matrix, or of a stack of experts."""
        return self.packed[name].packing if name in self.packed else None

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
        return unpack(self.packed[name].read(range(math.prod(shape[:-1])))).reshape(shape)

    def check_indices(self, name: str, shape: tuple[int, ...]) -> None:
        """As `check`, for a tensor of integers."""
        entry = self.files.entry(name)
        if entry.dtype not in ("I32", "I64") or entry.shape != shape:
            raise SetupError(
                f"The tensor {name} is {entry.dtype} {list(entry.shape)}, where the config implies "
                f"integers {list(shape)}; {MISMATCH}"
            )

    def read_indices(self, name: str, shape: tuple[int, ...], below: int) -> Tensor:
        self.check_indices(name, shape)
        indices = self.files.read(name)
        if indices.min() < 0 or indices.max() >= below:
            raise SetupError(f"The tensor {name} has values outside 0 to {below - 1}; {MISMATCH}")
        return indices

    def read_rows(self, name: str, shape: tuple[int, ...], rows: range) -> Tensor:
        """A run of neighbours along the first axis of a plain tensor."""
        self.check(name, shape)
        return self.files.read_rows(name, shape[0], rows).view(len(rows), *shape[1:])


def _float_dtype(name: str) -> torch.dtype:
    if name not in FLOATS:
        raise SetupError(f"Weights stored as {name} are not supported as they are; {_UNDESCRIBED}")
    return FLOATS[name]


@dataclass(frozen=True)
class MatrixReader:
    """A reader of matrices, in the format in which a back end is to keep them."""

    weights: Weights
    backend: Backend
    scheme: Scheme | None = None  # For the plain ones. Those that are packed stay as they are.

    @property
    def packing(self) -> Packing | None:
        return None if self.scheme is None else PACKINGS[self.scheme]

    @property
    def exact(self) -> MatrixReader:
        """For small matrices whose errors grow: a router's pick other experts."""
        return replace(self, scheme=None)

    @property
    def of_vocabulary(self) -> MatrixReader:
        """No later layer averages out the errors of the output head, so it keeps 8 bits."""
        return self if self.scheme is None else replace(self, scheme="int8")

    def nbytes(self, weights: int) -> int:
        """Of that many plain weights, without any padding."""
        if (packing := self.packing) is None:
            return weights * self.backend.dtype.itemsize
        return packing.nbytes(1, weights)

    def read(
        self,
        name: str,
        outputs: int,
        inputs: int,
        rows: range | Tensor | None = None,
        columns: range | None = None,
    ) -> Weight:
        """Of `[outputs, inputs]` as stored, only that part, on the back end's device."""
        shape, backend = (outputs, inputs), self.backend
        self.weights.check(name, shape)  # Before a wrong config can size the result.
        rows = range(outputs) if rows is None else rows
        rows = torch.arange(rows.start, rows.stop) if isinstance(rows, range) else rows
        columns = range(inputs) if columns is None else columns
        if stored := self.weights.packed.get(name):
            span = range(int(rows.min()), int(rows.max()) + 1) if len(rows) else range(1)
            weight = stored.read(span)
            if not torch.equal(rows, torch.arange(span.start, span.stop)):
                weight = weight[rows - span.start]
            return cut(weight, columns).to(backend.device)
        if (packing := self.packing) is not None:
            # Rows are rounded whole, so that the values do not depend on how they are cut.
            packed = Packed.empty(packing, len(rows), inputs, backend.device)
            for place, part in self._parts(name, shape, rows):
                packed[place].copy_(self.round(part))
            return cut(packed, columns)
        plain = torch.empty(len(rows), len(columns), dtype=backend.dtype, device=backend.device)
        for place, part in self._parts(name, shape, rows):
            plain[place] = part[:, columns.start : columns.stop]
        return plain

    def round(self, weight: Tensor) -> Matrix:
        """For a matrix that is not stored as one. With no scheme, it stays as and where it is."""
        if self.scheme is None:
            return weight
        return quantize_matrix(weight.to(self.backend.device), self.scheme)

    def _parts(
        self, name: str, shape: tuple[int, int], rows: Tensor
    ) -> Iterator[tuple[slice, Tensor]]:
        """Neighbouring rows of a plain matrix, a few at a time, and their place among `rows`."""
        first = 0
        for run in rows.tensor_split((rows.diff().abs() > _NEAR_ROWS).nonzero().flatten() + 1):
            for skipped in range(0, len(run), step := max(_READ_AT_ONCE // shape[1], 1)):
                wanted = run[skipped : skipped + step]
                span = range(int(wanted.min()), int(wanted.max()) + 1)
                part = self.weights.read_rows(name, shape, span)
                if (wanted.diff() != 1).any():
                    part = part[wanted - span.start]
                yield slice(first, first + len(wanted)), part
                first += len(wanted)


class _DeclaredLayers(Struct):
    num_hidden_layers: int | None = None
    num_nextn_predict_layers: int | None = None  # They draft tokens, and follow the last layer.
    unused_tensors: list[str] | None = None


class UnusedTensors:
    """The tensors that a model may leave unread. Any other could change its answers."""

    def __init__(self, weights: Weights, written: dict[str, Any], fields: dict[str, Any]) -> None:
        """`written` is config.json, and `fields` has the overrides too."""
        before, after = (
            convert(x | language_fields(x), _DeclaredLayers, SOURCE, REMEDY)
            for x in (written, fields)
        )
        self._weights = weights
        self._patterns = after.unused_tensors or []
        # An override may cut the model short.
        stored = (before.num_hidden_layers or 0) + (after.num_nextn_predict_layers or 0)
        self._layers = range(after.num_hidden_layers or stored, stored)

    def check_text(self, unread: Iterable[str]) -> None:
        """Of the tensors that the language model left."""
        self.check(name for name in unread if not _BESIDE_TEXT.match(name))

    def check(self, unread: Iterable[str]) -> None:
        if names := sorted(name for name in unread if not self._is_harmless(name)):
            more = f" and {len(names) - 1} more" if names[1:] else ""
            raise SetupError(
                f"The weights in {self._weights.files.folder} hold the tensor {names[0]}{more}, "
                f"for which the config's model has no place; {MISMATCH}, or name what changes "
                """no answer in --hf-overrides '{"unused_tensors": ["PATTERN"]}'"""
            )

    def is_past_last_layer(self, name: str) -> bool:
        layer = _LAYER.search(name)
        return layer is not None and int(layer[1]) in self._layers

    def _is_harmless(self, name: str) -> bool:
        return bool(
            _DERIVED.search(name)
            or is_for_activations(name)
            or self.is_past_last_layer(name)
            or any(fnmatchcase(name, pattern) for pattern in self._patterns)
            or (name.endswith(".bias") and self._weights.is_zero(name))
        )
