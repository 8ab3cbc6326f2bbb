"""Replaces calls of a graph by the back end's fused kernels, wherever they compute the same."""

from __future__ import annotations

from dataclasses import replace

import torch
from torch import Tensor

from tailrace.kernels.interface.backend import AXES
from tailrace.worker.models.transformers.graph import Graph, GraphNode
from tailrace.worker.models.transformers.kernels import (
    Add,
    Attend,
    GatedProduct,
    Kernel,
    Part,
    Product,
    Scale,
)
from tailrace.worker.models.transformers.program import Replay


def fuse(graph: Graph, places: int, device: torch.device) -> None:
    """RoPE's tables get a row for each of so many positions or places, on that device."""
    graph.prune()
    rope = _RopeFinder(graph, places, device)
    for node in graph.nodes:
        if isinstance(node.function, Attend):
            rope.fuse(node, node.function)
        elif pair := _operands(node, "mul"):
            _fuse_gate(graph, node, *pair)
            _fuse_gate(graph, node, *pair[::-1])
        elif (pair := _operands(node, "add")) and _are_alike(graph, *pair, *node.outputs):
            node.function = Add()
        elif node.name == "mul" and not node.kwargs:
            x, factor = node.args
            if isinstance(factor, float) and _are_alike(graph, x, x, *node.outputs):
                node.function, node.args = Scale(factor), (x,)
    graph.prune()
    _join_products(graph)


def _operands(node: GraphNode | None, name: str) -> tuple[Tensor, Tensor] | None:
    if node is None or node.name != name or node.kwargs or node.writes or len(node.inputs) != 2:
        return None
    return node.inputs[0], node.inputs[1]


def _are_alike(graph: Graph, x: Tensor, y: Tensor, result: Tensor) -> bool:
    """Whether both are activations of the back end, of the result's shape and dtype."""
    same = len({(each.shape, each.dtype) for each in (x, y, result)}) == 1
    fits = same and result.is_floating_point() and result.is_contiguous()
    return fits and bool(graph.direct(x) and graph.direct(y))


def _whole_maker(graph: Graph, value: Tensor) -> GraphNode | None:
    """The call whose result is this very value."""
    node = graph.maker(value)
    return node if node and node.outputs[0] is value else None


def _fuse_gate(graph: Graph, node: GraphNode, gate: Tensor, up: Tensor) -> None:
    silu = _whole_maker(graph, gate)
    if (
        silu is None
        or silu.name != "silu"
        or not _are_alike(graph, silu.args[0], up, *node.outputs)
    ):
        return
    one, other = _projection(graph, silu.args[0]), _projection(graph, up)
    if one and other and graph.columns(one[0]) == graph.columns(other[0]):
        node.function, node.args = GatedProduct(one[1], other[1]), (one[0],)


def _projection(graph: Graph, value: Tensor) -> tuple[Tensor, Part] | None:
    """The input and the part of a matrix that give a value."""
    node, found = graph.maker(value), graph.columns(value)
    if not (node and found and isinstance(node.function, Product) and graph.columns(node.args[0])):
        return None
    (part,), cut = node.function.parts, slice(found.start, found.start + found.width)
    bias = None if part.bias is None else part.bias[cut]
    return node.args[0], part._replace(rows=part.rows[cut], bias=bias)


def _join_products(graph: Graph) -> None:
    """Those of one input become one, as a layer's queries, keys and values do."""
    firsts: dict[object, GraphNode] = {}
    nodes = []
    for node in graph.nodes:
        first = node
        if isinstance(node.function, Product) and graph.columns(node.outputs[0]):
            first = firsts.setdefault(graph.columns(node.args[0]) or node, node)
        if first is node:
            nodes.append(node)
        else:
            assert isinstance(first.function, Product)
            assert isinstance(node.function, Product)
            first.function = Product(first.function.parts + node.function.parts)
            first.outputs += node.outputs
    graph.nodes = nodes


class _RopeFinder:
    """Finds `x * cos + rotate_half(x) * sin` before attention, and tabulates its angles."""

    def __init__(self, graph: Graph, places: int, device: torch.device) -> None:
        self._graph = graph
        self._places = places
        self._device = device
        self._tables: dict[object, tuple[Tensor, bool] | None] = {}

    def fuse(self, node: GraphNode, attend: Attend) -> None:
        q, k = (self._unrotated(x) for x in node.args[:2])
        if q is None or k is None:
            return
        angles = [*map(self._graph.columns, q[1:])]
        if None in angles or angles != [*map(self._graph.columns, k[1:])]:
            return
        if (key := tuple(angles)) not in self._tables:
            self._tables[key] = self._table(*q[1:])
        if found := self._tables[key]:
            node.function = replace(attend, table=found[0], by_place=found[1])
            node.args = q[0], k[0], node.args[2]

    def _unrotated(self, value: Tensor) -> tuple[Tensor, Tensor, Tensor] | None:
        """What was rotated, the cosines, and the sines."""
        graph = self._graph
        terms = _operands(_whole_maker(graph, value), "add") or ()
        factors = [_operands(_whole_maker(graph, x), "mul") for x in terms]
        if not (factors and factors[0] and factors[1]):
            return None
        (x, cos), (turned, sin) = factors[0], factors[1]
        row = graph.rows, 1, 1, value.shape[-1]
        if (x.shape, x.dtype, cos.shape, sin.shape) != (value.shape, value.dtype, row, row):
            return None
        low, high = x.chunk(2, dim=-1)
        is_rotation = graph.maker(x) and torch.equal(turned, torch.cat([-high, low], dim=-1))
        return (x, cos, sin) if is_rotation else None

    def _table(self, cos: Tensor, sin: Tensor) -> tuple[Tensor, bool] | None:
        """Also says whether its rows are places. Both halves of a head must turn alike."""
        graph, halves, read = self._graph, [], set()
        every = torch.arange(self._places)[:, None]
        for value in (cos, sin):
            nodes = graph.needed_for(value)
            taken = {id(x) for node in nodes for x in node.inputs}
            read |= {name for name, x in graph.inputs.items() if id(x) in taken}
            if read not in ({"positions"}, {"places"}):
                return None
            if any(isinstance(node.function, Kernel) for node in nodes):
                return None
            values = {id(graph.inputs["positions"]): every}
            values[id(graph.inputs["places"])] = every.expand(-1, AXES)
            Replay(graph, nodes, torch.device("cpu"), {id(value)})(values, self._places)
            low, high = values[id(value)].flatten(1).chunk(2, dim=1)
            if not torch.equal(low, high):
                return None
            halves.append(low)
        return torch.cat(halves, dim=1).to(self._device, torch.float32), "places" in read
