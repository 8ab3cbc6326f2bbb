"""The weights that a config implies, for a folder that holds none."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any, NoReturn

import torch

from tailrace.kernels.interface.packed import GROUPS, Packing
from tailrace.protocol.errors import SetupError
from tailrace.worker.models.config.model import language_fields
from tailrace.worker.models.quantization import methods
from tailrace.worker.models.quantization.matrix import DRAFTING_HEAD
from tailrace.worker.models.quantization.planned import QuantizationPlan
from tailrace.worker.models.weights.formats import weight_files
from tailrace.worker.models.weights.names import renaming
from tailrace.worker.models.weights.outline import WeightsOutline
from tailrace.worker.models.weights.reader import Weights
from tailrace.worker.utils.files import Folder
from tailrace.worker.utils.tensor_files import MISMATCH, StoredTensor, TensorFiles

# The tensors beside a packed matrix's codes, or in their place.
_PARTS = r"packed|scale|scale_inv|scale_2|global_scale|shape|zero_point|g_idx"
_OF_MATRIX = re.compile(rf"(.*)\.(?:weight_(?:{_PARTS})|qweight|qzeros|scales|g_idx)")
_OF_STACK = re.compile(rf"(.*\.experts\.\w+?_proj)_(?:weight_)?(?:{_PARTS}|blocks|scales)")
_UNKNOWN = (0, 0)  # The shape of a listed tensor, until the model asks for it.


@dataclass(frozen=True, slots=True)
class _PlannedMatrix:
    """A `PackedMatrix` that is in no file."""

    name: str
    shape: tuple[int, ...]
    packing: Packing
    tensors: Iterable[str] = ()

    @property
    def rows(self) -> int:
        return math.prod(self.shape[:-1])

    def read(self, rows: range) -> NoReturn:
        raise NotImplementedError


class AssumedWeights(WeightsOutline):
    """An outline in which each tensor has the shape that the model asks for.

    If the folder has an index, the tensors are those that it lists, and are packed where it lists
    scales. Otherwise any name is there, and the config says which are packed.
    """

    def __init__(self, folder: Folder, fields: dict[str, Any], rename: bool) -> None:
        super().__init__(Weights(TensorFiles(folder, {})))
        form, _ = weight_files(folder)
        places = form.places(folder)
        scheme = methods.in_config(fields) or methods.in_side_file(folder.path, places)
        self._plan = QuantizationPlan(scheme, fields.get("expert_dtype")) if scheme else None
        declared = language_fields(fields) | fields
        self._dtype = str(declared.get("dtype") or declared.get("torch_dtype"))
        listed = [x for x in places if not (scheme and x.startswith(DRAFTING_HEAD))]
        self.index = folder.path / form.index if listed else None
        self._with_scales: set[str] = set()
        for name in map(renaming(listed) if rename else str, listed):
            if scheme and (matrix := _matrix_of(name)):
                self._with_scales.add(matrix)
                self._assume(matrix, _UNKNOWN)
            elif not (name in self.stored or (scheme and methods.is_for_activations(name))):
                self._assume(name, _UNKNOWN)

    @property
    def dtype(self) -> torch.dtype:
        return {"float32": torch.float32, "float16": torch.float16}.get(self._dtype, torch.bfloat16)

    def packing(self, name: str) -> Packing | None:
        if self._plan is None or (self.index and name not in self._with_scales):
            return None
        return self._plan.packing(name) or (self._plan.usual if self.index else None)

    def are_equal(self, one: str, other: str) -> bool:
        return True

    def check(self, name: str, shape: tuple[int, ...]) -> None:
        if self.index and name not in self.stored:
            raise SetupError(f"{self.index} does not list the tensor {name}; {MISMATCH}")
        self._assume(name, shape)

    def check_indices(self, name: str, shape: tuple[int, ...]) -> None:
        self.check(name, shape)

    def reset(self, shapes: dict[str, tuple[int, ...]]) -> None:
        """Has these tensors in place of any that an index listed."""
        self.index, self.stored, self.packed = None, {}, {}
        for name, shape in shapes.items():
            self._assume(name, shape)

    def _assume(self, name: str, shape: tuple[int, ...]) -> None:
        """Adds a tensor, or gives it its shape."""
        is_matrix = len(shape) == 2 and name.endswith(".weight")
        is_stack = len(shape) == 3 and ".experts." in name
        if (is_matrix or is_stack or self.index) and (packing := self.packing(name)):
            if shape and shape[-1] % packing.group:
                packing = replace(packing, group=max(math.gcd(shape[-1], packing.group), GROUPS[0]))
            self.stored[name] = self.packed[name] = _PlannedMatrix(name, shape, packing)
        else:
            self.stored[name] = StoredTensor(self.files.folder.path, 0, 0, "BF16", shape)


def _matrix_of(part: str) -> str | None:
    if match := _OF_MATRIX.fullmatch(part):
        return f"{match[1]}.weight"
    return match[1] if (match := _OF_STACK.fullmatch(part)) else None
