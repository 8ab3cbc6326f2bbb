"""Gives a transformers model a checkpoint's tensors, and reads its matrices when they are wanted.

transformers matches the names, ties the weights and checks the shapes. It gets a placeholder for
each matrix, so that one that is packed stays so, and one that text never meets is never read.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize
from transformers import core_model_loading as loading
from transformers.conversion_mapping import get_model_conversion_mapping

from tailrace.kernels.interface.backend import EmbeddingTable, Linear
from tailrace.kernels.interface.experts import ExpertShape, Routing
from tailrace.kernels.interface.packed import Matrix, Packed, Packing, common_packing, packing_of
from tailrace.kernels.interface.ranks import ALONE
from tailrace.protocol.errors import SetupError
from tailrace.worker.models.experts.cache import ExpertCache, ExpertLoader
from tailrace.worker.models.experts.ordered import StoredExpert
from tailrace.worker.models.experts.stored import StoredExperts, is_expert
from tailrace.worker.models.layers import linears
from tailrace.worker.models.quantization.columns import Reordered, Weight
from tailrace.worker.models.transformers.architecture import Architecture
from tailrace.worker.models.transformers.experts import (
    bank_shape,
    expert_layers,
    one_by_one,
    use_experts,
)
from tailrace.worker.models.transformers.kernels import ExpertLayer, MixExperts, Part
from tailrace.worker.models.weights.assumed import AssumedWeights
from tailrace.worker.models.weights.names import usual_name
from tailrace.worker.models.weights.reader import MatrixReader, UnusedTensors, Weights
from tailrace.worker.utils.tensor_files import MISMATCH

_ONE_EXPERT = re.compile(r"(.*\.experts)\.(\d+)\.(gate_proj|up_proj|down_proj|w[123])\.weight")
_ROLES = {"w1": "gate_proj", "w3": "up_proj", "w2": "down_proj"}
_STACKS = {"gate_up_proj": ("gate_proj", "up_proj"), "up_proj": ("up_proj",)}
_STACKS |= {"down_proj": ("down_proj",)}


def placeholder(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """Takes no memory. Being NaN, it equals no other, and spoils whatever is computed from it."""
    return torch.full((), torch.nan, dtype=dtype).expand(tuple(shape))


class _StoredParameter(NamedTuple):
    """Where a parameter is stored: as one tensor, or as parts that transformers would join."""

    name: str = ""
    swapped: bool = False  # Its last two axes are.
    experts: Sequence[Sequence[str]] = ()
    halves: Sequence[str] = ()  # Step's stacks: of the experts' gates, and of their up matrices.

    @property
    def parts(self) -> list[str]:
        return [*self.halves, *(name for matrices in self.experts for name in matrices)]


class _Names:
    """The parameter that each of a checkpoint's tensors goes to, by transformers' own tables."""

    def __init__(self, skeleton: Any) -> None:
        self.state: dict[str, Tensor] = skeleton.state_dict()
        self.parameters = {name for name, _ in skeleton.named_parameters(remove_duplicate=False)}
        self.layers = {layer.name: layer for layer, _ in expert_layers(skeleton)}
        steps = get_model_conversion_mapping(skeleton)
        self._renamings = [x for x in steps if isinstance(x, loading.WeightRenaming)]
        self._converters = [x for x in steps if isinstance(x, loading.WeightConverter)]
        self._prefix = skeleton.base_model_prefix

    def spelling(self, name: str) -> str:
        """One that transformers knows, where a trainer has added prefixes."""
        spellings = name, name.removeprefix("_orig_mod."), usual_name(name)
        return next((x for x in spellings if self._follow(x)[0] in self.state), name)

    def target(self, name: str) -> tuple[str, list[Any]]:
        """Also gives the operations that the tensor goes through."""
        return self._follow(self.spelling(name))

    def _follow(self, name: str) -> tuple[str, list[Any]]:
        target, pattern = loading.rename_source_key(
            name, self._renamings, self._converters, self._prefix, self.state
        )
        if target not in self.state and name in self.state:
            return name, []
        return target, next(
            (x.operations for x in self._converters if pattern in x.source_patterns), []
        )

    def is_transposed(self, target: str) -> bool:
        layer = self.layers.get(target.rpartition(".")[0])
        return layer is not None and layer.transposed


class _Loaded(NamedTuple):
    module: Any
    sources: dict[str, _StoredParameter]


def check_tensors(architecture: Architecture, weights: Weights, unused: UnusedTensors) -> None:
    """Refuses tensors that do not fit the model, from their names and shapes alone."""
    if isinstance(weights, AssumedWeights):
        _assume(architecture.skeleton(torch.float32), weights, unused)
    else:
        _load(architecture, weights, unused, torch.float32, reads=False)


def _assume(skeleton: Any, weights: AssumedWeights, unused: UnusedTensors) -> None:
    """Holds the names in any index to the model's, and then gives `weights` the model's own."""
    names, own = _Names(skeleton), dict(skeleton.named_parameters())
    if weights.index:
        _, stacks = _separate_experts(weights, names, torch.float32)
        spare = weights.stored.keys() - {
            name for source in stacks.values() for name in source.parts
        }
        targets = {name: names.target(name)[0] for name in spare}
        for name in sorted(own.keys() - stacks.keys() - {*targets.values()})[:1]:
            weights.check(name, tuple(own[name].shape))
        known = names.state.keys() | dict(skeleton.named_buffers()).keys()
        unused.check_text(name for name, target in targets.items() if target not in known)
    weights.reset({name: tuple(parameter.shape) for name, parameter in own.items()})


def check_expert_cache(architecture: Architecture, matrices: MatrixReader, size: int) -> None:
    """From the headers alone, so as if every expert had the narrowest packing that any has."""
    skeleton, loader = architecture.skeleton(torch.float32), ExpertLoader(matrices.backend, ALONE)
    packings = {x.packing for name, x in matrices.weights.packed.items() if is_expert(name)}
    for layer, _ in expert_layers(skeleton):
        down = skeleton.get_parameter(f"{layer.name}.down_proj")
        count, hidden, inner = (down.mT if layer.transposed else down).shape
        if (shape := bank_shape(layer, hidden, inner)) is None:
            raise _stays_in_memory(layer)
        shapes = [replace(shape, packing=x) for x in packings or [matrices.packing]]
        smallest = min(shapes, key=matrices.backend.expert_bytes)
        loader.add(_BankedExperts(smallest, count, read=lambda index: []))
    loader.slots_in(size, matrices.backend)


def _stays_in_memory(layer: ExpertLayer) -> SetupError:
    return SetupError(
        f"The experts {layer.name} are of a kind that stays in memory; leave out --expert-cache"
    )


def _load(
    architecture: Architecture,
    weights: Weights,
    unused: UnusedTensors,
    dtype: torch.dtype,
    *,
    reads: bool = True,
) -> _Loaded:
    names = _Names(architecture.skeleton(dtype))
    tensors, sources = _separate_experts(weights, names, dtype)
    taken = {name for source in sources.values() for name in source.parts}
    stacked = {name.rpartition(".")[0] for name in tensors}
    spare = {x for x in weights.stored if x.rsplit(".", 3)[0] in stacked and _ONE_EXPERT.match(x)}
    unused.check_text(spare - taken)
    for name in (name for name in weights.stored if name not in spare and name not in taken):
        (target, operations), shape = names.target(name), weights.stored[name].shape
        tensors[name] = placeholder(shape, dtype)
        if (own := names.state.get(target)) is None:
            continue
        if own.is_floating_point():
            weights.check(name, shape)
        is_matrix = own.is_floating_point() and own.dim() > 1 and target in names.parameters
        if is_matrix and not operations:
            # A stack in 4 bits has a row for each output, whatever the model's own order.
            packed = weights.packed.get(name) if names.is_transposed(target) else None
            swapped = bool(packed and (packed.packing.codes == "fp4" or shape != own.shape))
            tensors[name] = tensors[name].mT if swapped else tensors[name]
            sources[target] = _StoredParameter(name, swapped)
        elif is_matrix and _only_swaps(operations, shape, own.shape):
            tensors[name], sources[target] = tensors[name].mT, _StoredParameter(name, swapped=True)
        elif reads:
            is_float = own.is_floating_point()
            tensors[name] = weights.read(name, shape) if is_float else weights.files.read(name)
    spelled = {names.spelling(name): tensor for name, tensor in tensors.items()}
    if len(spelled) < len(tensors):
        raise SetupError(f"The weights in {weights.files.folder} hold a tensor twice; {MISMATCH}")
    module, report = architecture.load(spelled, dtype)
    # transformers fills these with random numbers, and carries on.
    if missing := report["missing_keys"]:
        weights.check(min(missing), tuple(names.state[min(missing)].shape))
        raise SetupError(f"transformers has no use for the tensor {min(missing)}; {MISMATCH}")
    if mismatched := report["mismatched_keys"]:
        name, stored, implied = min(mismatched)
        raise SetupError(
            f"The tensor {name} has shape {list(stored)}, where the config implies "
            f"{list(implied)}; {MISMATCH}"
        )
    # Older versions saved buffers that the model now computes.
    unused.check_text({*report["unexpected_keys"]} - dict(module.named_buffers()).keys())
    return _Loaded(module, sources)


def _only_swaps(operations: list[Any], stored: Sequence[int], own: Sequence[int]) -> bool:
    """Whether a stack of experts is transposed only if it lacks the parameter's shape, and does."""
    (first, *others), (*stack, rows, columns) = operations, own
    swaps = isinstance(first, loading.Transpose) and first.check_dims and not others
    return swaps and rows != columns and tuple(stored) == (*stack, columns, rows)


def _separate_experts(
    weights: Weights, names: _Names, dtype: torch.dtype
) -> tuple[dict[str, Tensor], dict[str, _StoredParameter]]:
    """A placeholder and a source for each stack that is stored in parts."""
    layers: defaultdict[str, dict[tuple[int, str], str]] = defaultdict(dict)
    for match in filter(None, map(_ONE_EXPERT.fullmatch, weights.stored)):
        layers[match[1]][int(match[2]), _ROLES.get(match[3], match[3])] = match[0]
    tensors, sources = {}, {}
    for layer, matrices in layers.items():
        for stack, roles in _STACKS.items():
            target, _ = names.target(f"{layer}.{stack}")
            if (own := names.state.get(target)) is None:
                continue
            count, outputs, inputs = (own.mT if names.is_transposed(target) else own).shape
            experts = [
                [matrices.get((index, role), f"{layer}.{index}.{role}.weight") for role in roles]
                for index in range(count)
            ]
            for name in (name for parts in experts for name in parts):
                weights.check(name, (outputs // len(roles), inputs))
            tensors[f"{layer}.{stack}"] = placeholder(own.shape, dtype)
            sources[target] = _StoredParameter(experts=experts)
    for gate in [x for x in weights.stored if x.endswith(".moe.gate_proj.weight")]:
        target, _ = names.target(gate)
        if (own := names.state.get(target)) is not None and target.endswith(".gate_up_proj"):
            halves = gate, gate.removesuffix("gate_proj.weight") + "up_proj.weight"
            for name, half in zip(halves, own.chunk(2, dim=1), strict=True):
                weights.check(name, tuple(half.shape))
            tensors[target] = placeholder(own.shape, dtype)
            sources[target] = _StoredParameter(halves=halves)
    return tensors, sources


class StoredLayers:
    """The `Layers` of a checkpoint, and the transformers module whose matrices they are."""

    def __init__(
        self,
        architecture: Architecture,
        matrices: MatrixReader,
        unused: UnusedTensors,
        dtype: torch.dtype,
        expert_cache: int | None,
    ) -> None:
        """The module computes in `dtype`. `expert_cache` is in bytes."""
        self.backend = matrices.backend
        self.module, sources = _load(architecture, matrices.weights, unused, dtype)
        self._expert_loader = ExpertLoader(self.backend, ALONE)
        self.replays = True  # Whether no layer needs the host to look at a step's values.
        self._matrices = matrices
        self._weights = matrices.weights
        self._parameters = dict(self.module.named_parameters(remove_duplicate=False))
        self._sources = {id(self._parameters[name]): source for name, source in sources.items()}
        self._expert_cache = expert_cache
        stacks = (self._parameters[f"{x.name}.down_proj"] for x, _ in expert_layers(self.module))
        self._most_experts = max(map(len, stacks), default=0)
        self._tables: dict[int, EmbeddingTable] = {}
        self._experts: dict[str, MixExperts] = {}
        self._tie_equal_tables()

    def linear(self, parts: Sequence[Part]) -> Linear:
        return linears.linear(self.backend, [*map(self._part, parts)], self._bias(parts))

    def gated_linear(self, gate: Part, up: Part) -> Linear:
        halves = self._part(gate), self._part(up)
        return linears.gated_linear(self.backend, *halves, self._bias([gate, up]))

    def table(self, name: str) -> EmbeddingTable:
        parameter = self._parameters[name]
        if id(parameter) not in self._tables:
            weight = self._part(Part(name, range(len(parameter))))
            self._tables[id(parameter)] = linears.vocabulary(self.backend, weight)
        return self._tables[id(parameter)]

    def experts(self, layer: ExpertLayer) -> MixExperts:
        """The result may be called after `load_experts`."""
        if layer.name not in self._experts:
            self._experts[layer.name] = self._bank(layer) or self._one_by_one(layer)
        return self._experts[layer.name]

    def load_experts(self) -> ExpertCache | None:
        self._expert_loader.load(self._expert_cache)
        return self._expert_loader.cache

    def tensor(self, name: str) -> Tensor:
        parameter = self._parameters[name]
        if (source := self._sources.get(id(parameter))) is None:
            return parameter.detach()  # type: ignore[no-any-return]
        if source.experts:
            whole = torch.stack([torch.cat([*map(self._plain, x)]) for x in source.experts])
        elif source.halves:
            whole = torch.cat([*map(self._plain, source.halves)], dim=1)
        else:
            whole = self._plain(source.name)
        return (whole.mT if source.swapped else whole).to(parameter.dtype).contiguous()

    def fill_module(self) -> Any:
        """Puts every weight into the module, on the device, for its own forward pass."""
        filled: dict[int, Weight] = {}
        stacks = set()
        for layer, module in expert_layers(self.module):
            use_experts(ExitStack(), module, partial(_mix_in_any_dtype, self.experts(layer)))
            stacks |= {f"{layer.name}.{part}" for part in (layer.first, "down_proj")}
        for name, parameter in self._parameters.items():
            path, _, attribute = name.rpartition(".")
            owner, key = self.module.get_submodule(path), id(parameter)
            if parametrize.is_parametrized(owner, attribute):  # A module with two names.
                continue
            if name in stacks:  # Only its shape is still of use.
                filled[key] = parameter.new_empty(*parameter.shape[:-1], 0)
            elif key not in filled:
                is_layer = parameter.dim() == 2 and isinstance(owner, nn.Linear | nn.Embedding)
                if is_layer and (self._reader(name).scheme or self._is_packed(name)):
                    filled[key] = self._part(Part(name, range(len(parameter))))
                else:
                    filled[key] = self.tensor(name).to(self.backend.device)
            _assign(owner, attribute, filled[key], parameter.dtype)
        return self.module.to(self.backend.device)

    def _tie_equal_tables(self) -> None:
        """Some checkpoints store a tied table twice. One that training has changed stays apart."""
        for copy, original in self.module.get_expanded_tied_weights_keys(True).items():
            one, other = (self._source(name) for name in (copy, original))
            if one and other and one != other and self._weights.are_equal(one.name, other.name):
                path, _, attribute = copy.rpartition(".")
                self._parameters[copy] = self._parameters[original]
                setattr(self.module.get_submodule(path), attribute, self._parameters[copy])

    def _source(self, name: str) -> _StoredParameter | None:
        """`None` for a parameter that holds its values, since transformers had to convert them."""
        return self._sources.get(id(self._parameters.get(name)))

    def _is_packed(self, name: str) -> bool:
        return bool((source := self._source(name)) and source.name in self._weights.packed)

    def _plain(self, stored: str) -> Tensor:
        return self._weights.read(stored, self._weights.stored[stored].shape)

    def _reader(self, name: str) -> MatrixReader:
        """`--quantize` treats tables and routers as it does in a native family."""
        parameter, owner = (
            self._parameters[name],
            self.module.get_submodule(name.rpartition(".")[0]),
        )
        if isinstance(owner, nn.Embedding) or owner is self.module.get_output_embeddings():
            return self._matrices.of_vocabulary
        is_router = len(parameter) <= self._most_experts
        return self._matrices.exact if is_router else self._matrices

    def _part(self, part: Part) -> Weight:
        source, reader = self._source(part.name), self._reader(part.name)
        if source and part.transposed == source.swapped:
            outputs, inputs = self._weights.stored[source.name].shape
            return reader.read(source.name, outputs, inputs, part.rows)
        whole = self.tensor(part.name)
        matrix = (whole.T if part.transposed else whole)[part.rows.start : part.rows.stop]
        return self._on_device(reader.round(matrix))

    def _on_device(self, matrix: Matrix) -> Matrix:
        if isinstance(matrix, Packed):
            return matrix.to(self.backend.device)
        return matrix.to(self.backend.device, self.backend.dtype).contiguous()

    def _bias(self, parts: Sequence[Part]) -> Tensor | None:
        if all(part.bias is None for part in parts):
            return None
        each = [torch.zeros(len(x.rows)) if x.bias is None else x.bias.detach() for x in parts]
        return torch.cat(each).to(self.backend.device, self.backend.dtype)

    def _expert(self, layer: ExpertLayer, stack: str, index: int) -> list[Weight]:
        """One expert's part of a stack, as matrices with a row for each output."""
        parameter = self._parameters[name := f"{layer.name}.{stack}"]
        if (source := self._source(name)) is None:
            matrix = parameter.detach()[index]
            return [self._matrices.round(matrix.T if layer.transposed else matrix)]
        if source.experts:
            shape = self._weights.stored[source.experts[index][0]].shape
            return [self._matrices.read(x, shape[0], shape[1]) for x in source.experts[index]]
        turned = layer.transposed != source.swapped
        return [self._of_stack(x, index, turned) for x in source.halves or [source.name]]

    def _of_stack(self, name: str, index: int, turned: bool) -> Weight:
        shape = self._weights.stored[name].shape
        if packed := self._weights.packed.get(name):
            weight = packed.read(range(index * shape[1], (index + 1) * shape[1]))
            if not turned:
                return weight
            matrix = _unpacked(weight, torch.float32)
        else:
            matrix = self._weights.read_rows(name, shape, range(index, index + 1))[0]
        return self._matrices.round(matrix.T if turned else matrix)

    def _bank(self, layer: ExpertLayer) -> MixExperts | None:
        down = self._parameters[f"{layer.name}.down_proj"]
        count, hidden, inner = (down.mT if layer.transposed else down).shape
        if (shape := bank_shape(layer, hidden, inner)) is None:
            return None

        def read(index: int) -> list[Weight]:
            first = self._expert(layer, layer.first, index)
            if len(first) == 1:
                first = [first[0][half] for half in torch.arange(2 * inner).chunk(2)]
            return [*first, *self._expert(layer, "down_proj", index)]

        if (packings := self._packings(layer, read(0))) is None:
            return None
        shape = replace(shape, packing=packings[0] if len({*packings}) == 1 else packings)
        run = self._expert_loader.add(_BankedExperts(shape, count, read))
        mix = self.backend.mix_experts
        return lambda x, picks, weights: mix(run(x, picks), Routing(picks, weights))

    def _packings(
        self, layer: ExpertLayer, first: list[Weight]
    ) -> tuple[Packing | None, ...] | None:
        """Of the gate, the up matrix and the down one, if each is alike in all the experts."""
        orders = [x.order.tolist() if isinstance(x, Reordered) else None for x in first[:2]]
        if orders[0] != orders[1]:
            return None
        matrices = [x.matrix if isinstance(x, Reordered) else x for x in first]
        packings = [*map(packing_of, matrices)]
        sources = [self._source(f"{layer.name}.{x}") for x in (layer.first, "down_proj")]
        roles = [names for x in sources if x for names in zip(*x.experts, strict=True)]
        for index, names in enumerate(roles if len(roles) == len(first) else ()):
            if packed := [x.packing for x in map(self._weights.packed.get, names) if x]:
                packings[index] = common_packing({*packed})
                if len(packed) < len(names) or packings[index] is None:
                    return None
        # A bank fuses the gate with the up matrix where they are alike. GGUF's keep their types.
        kinds = {x for x in packings if x and not x.is_gguf}
        shared = common_packing(kinds) if kinds.issuperset(packings) else None
        return (shared,) * len(packings) if shared else tuple(packings)

    def _one_by_one(self, layer: ExpertLayer) -> MixExperts:
        if self._expert_cache is not None:
            raise _stays_in_memory(layer)
        self.replays = False
        biases = cache(lambda stack: self.tensor(f"{layer.name}.{stack}_bias"))

        def product(stack: str, index: int) -> Linear:
            weights = [
                x.to(self.backend.device) if isinstance(x, Reordered) else self._on_device(x)
                for x in self._expert(layer, stack, index)
            ]
            bias = biases(stack)[index] if layer.biased else None
            bias = None if bias is None else bias.to(self.backend.device, self.backend.dtype)
            return linears.linear(self.backend, weights, bias)

        count = len(self._parameters[f"{layer.name}.down_proj"])
        experts = [(product(layer.first, x), product("down_proj", x)) for x in range(count)]
        return partial(one_by_one, experts, layer.activate)


class _BankedExperts(StoredExperts):
    """A layer's experts, in whichever layout transformers takes them."""

    def __init__(self, shape: ExpertShape, count: int, read: Callable[[int], list[Weight]]) -> None:
        self.shape = shape
        self.total = count
        self.held = range(count)
        self._matrices_of = read

    def read(self, index: int) -> StoredExpert:
        gate, up, down = map(_widened, self._matrices_of(index), self.shape.packings)
        return StoredExpert(gate, up, down)


def _widened(weight: Weight, packing: Packing | None) -> Weight:
    if isinstance(weight, Tensor) or packing is None:
        return weight
    if isinstance(weight, Reordered):
        return Reordered(weight.matrix.widen(packing), weight.order)
    return weight.widen(packing)


def _mix_in_any_dtype(mix: MixExperts, x: Tensor, picks: Tensor, weights: Tensor) -> Tensor:
    return mix(x, picks.int(), weights.float())


def _unpacked(weight: Packed | Reordered, dtype: torch.dtype) -> Tensor:
    if isinstance(weight, Reordered):
        return weight.matrix.unpack(dtype)[:, weight.order.argsort()]
    return weight.unpack(dtype)


@dataclass(eq=False)
class _Unpacking(nn.Module):
    """Stands for a parameter whose matrix stays packed, and is unpacked for each use."""

    weight: Packed | Reordered
    dtype: torch.dtype

    def __post_init__(self) -> None:
        super().__init__()

    def forward(self, _: Tensor) -> Tensor:
        return _unpacked(self.weight, self.dtype)


def _assign(owner: nn.Module, name: str, weight: Weight, dtype: torch.dtype) -> None:
    value = weight if isinstance(weight, Tensor) else torch.empty(0, dtype=dtype)
    setattr(owner, name, nn.Parameter(value, requires_grad=False))
    if not isinstance(weight, Tensor):
        parametrize.register_parametrization(owner, name, _Unpacking(weight, dtype), unsafe=True)
