"""Reads one expert at a time, from each of the layouts in which checkpoints store them."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial

from torch import Tensor

from tailrace.kernels.interface.experts import ExpertShape
from tailrace.kernels.interface.packed import Packing, common_packing
from tailrace.kernels.interface.ranks import ALONE, Ranks
from tailrace.protocol.errors import SetupError
from tailrace.worker.models.experts.ordered import StoredExpert
from tailrace.worker.models.quantization.columns import Weight
from tailrace.worker.models.quantization.floats import turned_stack
from tailrace.worker.models.quantization.matrix import unsupported
from tailrace.worker.models.weights.reader import MatrixReader, PackedMatrix

ExpertPackings = tuple[Packing | None, Packing | None, Packing | None]
_STEP_STACKS = tuple(f".moe.{part}_proj.weight" for part in ("gate", "up", "down"))


def is_expert(name: str) -> bool:
    """Whether a tensor belongs to routed experts."""
    return ".experts." in name or name.endswith(_STEP_STACKS)


def bank_packing(layer: str, matrices: Iterable[PackedMatrix]) -> Packing | None:
    """One that is wide enough for each matrix of a layer's experts. GGUF's all keep their own."""
    packings = {matrix.packing for matrix in matrices}
    if any(packing.is_gguf for packing in packings):
        return None
    if packing := common_packing(packings):
        return packing
    raise unsupported(f"several kinds of code among the experts {layer}")


class StoredExperts:
    """One layer's experts. Every tensor is checked at once, though some may be read much later."""

    def __init__(
        self,
        matrices: MatrixReader,
        name: str,
        shape: ExpertShape,
        count: int,
        ranks: Ranks = ALONE,
    ) -> None:
        self.shape = shape
        self.total = count
        self.held = ranks.share(count)
        self.tensors: set[str] = set()
        self._weights = matrices.weights
        self._round = matrices.round
        self._name = name
        self._packed: list[PackedMatrix | None] = []
        if not shape.gated:
            self._read = self._ungated()
        elif (
            shape.clamped
            and shape.bias
            and f"{name}.0.gate_proj.weight" not in self._weights.stored
        ):
            self._read = self._interleaved()
        elif f"{name}.gate_up_proj" in self._weights.stored:
            self._read = self._stacked()
        else:
            self._read = self._separate()
        self.shape = replace(shape, packing=self._packing(matrices.packing))

    def read(self, index: int) -> StoredExpert:
        """One of those that this rank holds, which it numbers from 0."""
        return self._read(self.held[index])

    def _packing(self, of_plain: Packing | None) -> Packing | ExpertPackings | None:
        if not (packed := [matrix for matrix in self._packed if matrix]):
            return of_plain
        if packed[0].packing.is_gguf:
            gate, up, down = (x.packing if x else of_plain for x in self._packed[:3])
            return gate if gate == up == down else (gate, up, down)
        if len(packed) < len(self._packed):
            raise unsupported(f"only some of the experts {self._name} packed")
        return bank_packing(self._name, packed)

    def _separate(self) -> Callable[[int], StoredExpert]:
        hidden, inner = self.shape.hidden, self.shape.inner
        is_numbered = f"{self._name}.0.w1.weight" in self._weights.stored
        names = ("w1", "w3", "w2") if is_numbered else ("gate_proj", "up_proj", "down_proj")
        sizes = dict(zip(names, [(inner, hidden), (inner, hidden), (hidden, inner)], strict=True))
        experts = [
            [self._matrix(f"{index}.{part}.weight", *size) for part, size in sizes.items()]
            for index in range(self.total)
        ]
        biases = [
            [self._vector(f"{index}.{part}.bias", size[0]) for part, size in sizes.items()]
            for index in range(self.total if self.shape.bias else 0)
        ]

        def read(index: int) -> StoredExpert:
            gate, up, down = experts[index]
            expert = StoredExpert(gate(0), up(0), down(0))
            if not biases:
                return expert
            of_gate, of_up, of_down = biases[index]
            return expert._replace(biases=(of_gate(), of_up(), of_down()))

        return read

    def _ungated(self) -> Callable[[int], StoredExpert]:
        hidden, inner = self.shape.hidden, self.shape.inner
        if f"{self._name}.up_proj" in self._weights.stored:
            up = self._matrix("up_proj", self.total, inner, hidden)
            down = self._matrix("down_proj", self.total, hidden, inner)
            return lambda index: StoredExpert(None, up(index), down(index))
        ups = [self._matrix(f"{x}.up_proj.weight", inner, hidden) for x in range(self.total)]
        downs = [self._matrix(f"{x}.down_proj.weight", hidden, inner) for x in range(self.total)]
        return lambda index: StoredExpert(None, ups[index](0), downs[index](0))

    def _stacked(self) -> Callable[[int], StoredExpert]:
        hidden, inner = self.shape.hidden, self.shape.inner
        sizes = {"gate_up_proj": (2 * inner, hidden), "down_proj": (hidden, inner)}
        stored = (self._weights.stored.get(f"{self._name}.{part}") for part in sizes)
        # Qwen3-VL's have a row for each input. At most one of the two is square.
        is_turned = [x and x.shape[:0:-1] for x in stored] == [*sizes.values()]
        gate_up, down = (
            self._turned(part, *size) if is_turned else self._matrix(part, self.total, *size)
            for part, size in sizes.items()
        )

        def read(index: int) -> StoredExpert:
            both = gate_up(index)
            return StoredExpert(both[:inner], both[inner:], down(index))

        return read

    def _interleaved(self) -> Callable[[int], StoredExpert]:
        """gpt-oss: the gate has the even outputs of one matrix, and all have biases."""
        hidden, inner = self.shape.hidden, self.shape.inner
        gate_up = self._transposed("gate_up_proj", 2 * inner, hidden)
        down = self._transposed("down_proj", hidden, inner)
        gate_up_bias = self._stack("gate_up_proj_bias", 2 * inner)
        down_bias = self._stack("down_proj_bias", hidden)

        def read(index: int) -> StoredExpert:
            both, bias = gate_up(index), gate_up_bias(index)
            biases = bias[0::2], bias[1::2], down_bias(index)
            return StoredExpert(both[0::2], both[1::2], down(index), biases)

        return read

    def _transposed(self, part: str, outputs: int, inputs: int) -> Callable[[int], Weight]:
        """Unless it is in MXFP4, such a matrix has a row for each input."""
        if packing := self._weights.packing(name := f"{self._name}.{part}"):
            if packing.codes != "fp4":
                raise SetupError(
                    f"{name} is packed as {packing.codes}; use a release of this "
                    "model whose experts are plain or in MXFP4"
                )
            return self._matrix(part, self.total, outputs, inputs)
        return self._turned(part, outputs, inputs)

    def _turned(self, part: str, outputs: int, inputs: int) -> Callable[[int], Weight]:
        """A stack of matrices with a row for each input."""
        name = self._claim(part, (self.total, inputs, outputs))
        if packed := self._weights.packed.get(name):
            self._packed.append(packed := turned_stack(packed))
            return partial(self._read_packed, packed)
        self._packed.append(None)
        stack = self._stack(part, inputs, outputs)
        return lambda index: self._round(stack(index).T)

    def _matrix(self, part: str, *size: int) -> Callable[[int], Weight]:
        """The result takes a place in the stack. A lone matrix is a stack of one."""
        name = self._claim(part, size)
        self._packed.append(packed := self._weights.packed.get(name))
        if packed:
            return partial(self._read_packed, packed)
        if len(size) == 2:
            return lambda _: self._round(self._weights.read(name, size))
        stack = self._stack(part, *size[1:])
        return lambda index: self._round(stack(index))

    def _read_packed(self, stored: PackedMatrix, index: int) -> Weight:
        outputs = stored.shape[-2]
        matrix = stored.read(range(index * outputs, (index + 1) * outputs))
        packing = self.shape.packing
        return matrix.widen(packing) if isinstance(packing, Packing) else matrix

    def _vector(self, part: str, size: int) -> Callable[[], Tensor]:
        return partial(self._weights.read, self._claim(part, (size,)), (size,))

    def _stack(self, part: str, *size: int) -> Callable[[int], Tensor]:
        name = self._claim(part, shape := (self.total, *size))
        return lambda index: self._weights.read_rows(name, shape, range(index, index + 1))[0]

    def _claim(self, part: str, size: tuple[int, ...]) -> str:
        name = f"{self._name}.{part}"
        self._weights.check(name, size)
        self.tensors.add(name)
        return name
