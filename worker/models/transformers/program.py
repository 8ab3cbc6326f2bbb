"""Turns a graph into a `Forward`, which a back end records and replays like a native model's.

Each stretch of torch's calls between two kernels is one of the back end's collectives.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass
from functools import partial
from operator import itemgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tailrace.kernels.interface.backend import Backend, Forward, ModelInputs
from tailrace.kernels.interface.state import Cache
from tailrace.worker.models.transformers.graph import Columns, Graph, GraphNode, tensors_in
from tailrace.worker.models.transformers.kernels import Attend, Bound, Head, Kernel, Layers

Values = dict[int, Any]  # By the `id` of the tensor that was recorded.
_ROWS = 0  # The key of their number.


class Replay:
    """A run of torch's calls, for any number of rows, on a device."""

    def __init__(
        self,
        graph: Graph,
        nodes: Sequence[GraphNode],
        device: torch.device,
        kept: Container[int],
        constants: dict[int, Tensor] | None = None,
    ) -> None:
        """Of the values that the calls take or give, only those `kept` outlast them."""
        self._calls = []
        argument = partial(_argument, graph, device, {} if constants is None else constants)
        last = {id(x): node for node in nodes for x in (*graph.reads(node), *node.outputs)}
        for node in nodes:
            function = node.function
            # Rows that were recorded end to end may now be columns of a fused product.
            if function is Tensor.view and not isinstance(node.args[-1], torch.dtype):
                function = Tensor.reshape
            used = {id(x) for x in (*graph.reads(node), *node.outputs)}
            dropped = [key for key in used if last[key] is node and key not in kept]
            kwargs = node.kwargs
            if not node.inputs:
                kwargs = kwargs | {"device": device}
            arguments = argument(node.args), argument(kwargs)
            self._calls.append((function, *arguments, [*map(id, node.outputs)], dropped))

    def __call__(self, values: Values, rows: int) -> None:
        values[_ROWS] = rows
        for function, args, kwargs, outputs, dropped in self._calls:
            result = function(*args(values), **kwargs(values))  # type: ignore[operator]
            if type(result) is Tensor:
                values[outputs[0]] = result
            else:
                values.update(zip(outputs, tensors_in(result), strict=True))
            for key in dropped:
                del values[key]


def _argument(
    graph: Graph, device: torch.device, constants: dict[int, Tensor], recorded: Any
) -> Callable[[Values], Any]:
    part = partial(_argument, graph, device, constants)
    if graph.varies(recorded):
        if isinstance(recorded, Tensor):
            return itemgetter(id(recorded))
        each = recorded // graph.rows
        return lambda values: each * values[_ROWS]
    if isinstance(recorded, dict):
        named = [(name, part(x)) for name, x in recorded.items()]
        return lambda values: {name: get(values) for name, get in named}
    if isinstance(recorded, slice):
        ends = part((recorded.start, recorded.stop, recorded.step))
        return lambda values: slice(*ends(values))
    if isinstance(recorded, list | tuple):
        kind, parts = list if isinstance(recorded, list) else tuple, [*map(part, recorded)]
        return lambda values: kind([get(values) for get in parts])
    if isinstance(recorded, Tensor):
        if id(recorded) not in constants:
            constants[id(recorded)] = recorded.detach().to(device)
        recorded = constants[id(recorded)]
    constant = device if isinstance(recorded, torch.device) else recorded
    return lambda _: constant


class _ColumnRange(NamedTuple):
    """Columns of an activation of the back end."""

    activation: int
    total: int  # Its width.
    start: int
    width: int

    def of(self, whole: Tensor) -> Tensor:
        rows = whole.reshape(-1, self.total)
        return rows if self.width == self.total else rows[:, self.start : self.start + self.width]


class _Export(NamedTuple):
    """A value of torch's, copied into an activation for a kernel."""

    value: int
    operand: _ColumnRange
    dtype: torch.dtype


class _Stretch(NamedTuple):
    """The calls of torch before a kernel."""

    replay: Replay
    activations: list[int]  # Those that it reads, even through a view that an earlier one took.
    imports: list[
        tuple[int, _ColumnRange, tuple[int, ...]]
    ]  # A value, its place, and a row's shape.
    exports: list[_Export]
    dropped: list[int]

    def run(self, values: Values, counter: Tensor, *operands: Tensor) -> None:
        if not len(counter):
            return
        wholes = dict(zip(self.activations, operands, strict=False))
        for value, operand, shape in self.imports:
            values[value] = operand.of(wholes[operand.activation]).view(-1, *shape)
        self.replay(values, len(counter))
        for export, blank in zip(self.exports, operands[len(self.activations) :], strict=True):
            blank.view(values[export.value].shape).copy_(values[export.value])
        for value in self.dropped:
            del values[value]


class _Step(NamedTuple):
    stretch: _Stretch | None
    kernel: Kernel
    operands: list[_ColumnRange]
    result: int
    dropped: list[int]  # Activations.


class Program:
    """A graph's steps on a device. It keeps none of the values that were recorded."""

    def __init__(self, graph: Graph, device: torch.device) -> None:
        self._inputs = {id(value): name for name, value in graph.inputs.items()}
        self._steps = _Compiler(graph, device).steps()

    def bind(self, layers: Layers) -> Forward:
        """Loads the matrices of its kernels."""
        # The head comes first, so that the copy made while packing it is not the memory's peak.
        bound = [step.kernel.bind(layers) for step in reversed(self._steps)]
        return partial(self._run, layers.backend, bound[::-1])

    def _run(
        self, backend: Backend, bound: list[Bound], inputs: ModelInputs, caches: Sequence[Cache]
    ) -> Tensor:
        counter = inputs.tokens
        wholes = {key: getattr(inputs, name) for key, name in self._inputs.items()}
        values: Values = {}
        for run, (stretch, kernel, operands, result, dropped) in zip(
            bound, self._steps, strict=True
        ):
            if stretch is not None:
                for _, operand, dtype in stretch.exports:
                    like = counter.new_empty(len(counter), 0, dtype=dtype)
                    wholes[operand.activation] = backend.blank(like, operand.width)
                keys = [*stretch.activations, *(x.operand.activation for x in stretch.exports)]
                backend.collective(partial(stretch.run, values), counter, *map(wholes.get, keys))  # type: ignore[arg-type]
            wholes[result] = run(inputs, caches, *(x.of(wholes[x.activation]) for x in operands))
            counter = inputs.rows if isinstance(kernel, Head) else counter
            for key in dropped:
                del wholes[key]
        logits: Tensor = wholes[self._steps[-1].result]
        return logits


class _Result(Kernel):
    """Ends a program, so that its logits are an activation."""

    def bind(self, layers: Layers) -> Bound:
        return lambda _, __, logits: logits


@dataclass(frozen=True)
class _Copied(Kernel):
    """Gives a copy of another kernel's result."""

    kernel: Kernel

    def bind(self, layers: Layers) -> Bound:
        run, join = self.kernel.bind(layers), layers.backend.join_columns
        return lambda *arguments: join([run(*arguments).flatten(1)])


class _Compiler:
    """Splits a graph into steps, from the last, so as to know which values are still wanted."""

    def __init__(self, graph: Graph, device: torch.device) -> None:
        self._graph = graph
        self._device = device
        self._nodes = [
            *graph.nodes,
            GraphNode(_Result(), (graph.logits,), {}, [graph.logits.clone()]),
        ]
        self._places: dict[int, _ColumnRange] = {}
        kernels = (node for node in self._nodes if isinstance(node.function, Kernel))
        for outputs in (*([x] for x in graph.inputs.values()), *(x.outputs for x in kernels)):
            widths = [x[0].numel() for x in outputs]
            for index, value in enumerate(outputs):
                start = sum(widths[:index])
                self._places[id(value)] = _ColumnRange(
                    id(outputs[0]), sum(widths), start, widths[index]
                )
        self._readers = Counter(key for x in self._nodes for key in {*map(id, graph.reads(x))})
        self._constants: dict[int, Tensor] = {}
        self._wanted: set[int] = set()
        self._copies = 0

    def steps(self) -> list[_Step]:
        groups: list[list[GraphNode]] = [[]]
        for node in self._nodes:
            groups[-1].append(node)
            if isinstance(node.function, Kernel):
                groups.append([])
        steps: list[_Step] = []
        live: set[int] = set()
        past_attention: set[int] = set()
        for *calls, node in reversed(groups[:-1]):
            assert isinstance(node.function, Kernel)
            kernel, result = node.function, id(node.outputs[0])
            if isinstance(node.function, Attend):
                if result in past_attention:  # On a GPU the next attention would overwrite it.
                    kernel = _Copied(kernel)
                past_attention = set(live)
            exports: list[_Export] = []
            operands = [self._operand(node, index, exports) for index in range(len(node.args))]
            stretch = self._stretch(calls, node, exports) if calls or exports else None
            used = {x.activation for x in operands} | {*(stretch.activations if stretch else ())}
            steps.append(_Step(stretch, kernel, operands, result, [*used - live]))
            live |= used
        return steps[::-1]

    def _operand(self, node: GraphNode, index: int, exports: list[_Export]) -> _ColumnRange:
        value = node.args[index]
        if (found := self._graph.direct(value)) and not self._would_spoil(node, index, found):
            place = self._places[found.owner]
            return place._replace(start=place.start + found.start, width=found.width)
        self._copies -= 1
        operand = _ColumnRange(self._copies, value[0].numel(), 0, value[0].numel())
        exports.append(_Export(id(value), operand, value.dtype))
        return operand

    def _would_spoil(self, node: GraphNode, index: int, found: Columns) -> bool:
        """Whether a kernel would overwrite an input that something else reads."""
        assert isinstance(node.function, Kernel)
        twice = [*map(self._graph.direct, node.args)].count(found) > 1
        return index < node.function.overwrites and (twice or self._readers[found.owner] > 1)

    def _stretch(
        self, calls: list[GraphNode], kernel: GraphNode, exports: list[_Export]
    ) -> _Stretch:
        graph, exported = self._graph, {x.value for x in exports}
        reads = {id(x): x for node in calls for x in graph.reads(node)}
        reads |= {id(x): x for x in kernel.args if id(x) in exported}
        imports = []
        for key, value in reads.items():
            if place := self._places.get(key):
                imports.append((key, place, tuple(value.shape[1:])))
            elif key in exported and (found := graph.direct(value)):
                place = self._places[found.owner]
                place = place._replace(start=place.start + found.start, width=found.width)
                imports.append((key, place, tuple(value.shape[1:])))
        holders = (self._places.get(id(graph.holder(x))) for x in reads.values())
        activations = [*{place.activation for place in holders if place}]
        replay = Replay(graph, calls, self._device, self._wanted | exported, self._constants)
        stretch = _Stretch(replay, activations, imports, exports, [*exported - self._wanted])
        self._wanted |= reads.keys() - {key for key, _, _ in imports}
        return stretch
