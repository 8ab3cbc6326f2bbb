"""A forward pass as a list of calls, and the recorder that makes one by watching torch.

The model is run on a batch of sequences of one token each. So its code keeps tokens apart, as it
would keep sequences apart, and they meet only in our attention.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tailrace.worker.models.transformers.kernels import Kernel

# These give views of a single row, though they copied the rows that were recorded.
_MAY_ALIAS = {"contiguous", "reshape", "reshape_as", "flatten"}
_SHAPED_BY_VALUES = {"nonzero", "argwhere", "masked_select", "unique", "bincount"}


class Unbatchable(Exception):
    """What a model does that paged attention cannot, as a clause that starts with "it"."""


class Fixed(int):
    """An argument that does not count tokens, whatever divides it."""


@dataclass(eq=False)
class GraphNode:
    """One call, of torch or of a kernel. The tensors that it took and gave stand for its values."""

    function: Callable[..., Any] | Kernel
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    outputs: list[Tensor]
    writes: list[Tensor] = field(default_factory=list)  # The inputs that it changes in place.

    @property
    def name(self) -> str:
        return name_of(self.function)

    @property
    def inputs(self) -> list[Tensor]:
        return tensors_in((self.args, self.kwargs))


class Columns(NamedTuple):
    """A run of the columns of a `[tokens, width]` value, named by the `id` of that value."""

    owner: int
    start: int
    width: int


class Graph:
    """The calls that depend on a step. Any other tensor that they take is a constant.

    `rows`, the number of tokens recorded, divides no size of the model. So a multiple of it among a
    call's arguments counts tokens.
    """

    def __init__(self, tokens: Tensor, positions: Tensor, places: Tensor) -> None:
        self.rows = len(tokens)
        self.inputs = {"tokens": tokens, "positions": positions, "places": places}
        self.nodes: list[GraphNode] = []
        self.logits = tokens  # Until the pass has ended.
        self._values: dict[int, Tensor] = {}
        self._makers: dict[int, GraphNode] = {}
        self._owners: dict[int, Tensor] = {}  # Of each storage, the first value.
        self._holders: dict[int, Tensor] = {}
        self._written: set[int] = set()
        for value in self.inputs.values():
            self._values[id(value)] = self._owners[_storage(value)] = value

    def call(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Calls torch, and records that if the result depends on the step."""
        inputs, name = tensors_in((args, kwargs)), name_of(function)
        if name == "getitem":
            args = args[0], _fixed_indices(args[1])
        versions = [x._version for x in inputs]
        result = function(*args, **kwargs)
        writes = [x for x, before in zip(inputs, versions, strict=True) if x._version != before]
        # A range as long as the sequence numbers its tokens, which must not reach the logits.
        numbers_tokens = name == "arange" and len(result) == 1
        if not (numbers_tokens or any(map(self.varies, leaves((args, kwargs))))):
            return result
        outputs = tensors_in(result)
        if not (outputs or writes) or _is_shaped_by_values(name, args):
            raise Unbatchable(f"it branches on its activations, through `{name}`")
        if not all(map(self.varies, writes)):
            raise Unbatchable("it keeps state outside attention")
        if writes or not all(map(self.varies, outputs)):
            self.add(GraphNode(function, args, kwargs, outputs, writes))
        return result

    def add(self, node: GraphNode) -> None:
        self.nodes.append(node)
        self._written.update(map(_storage, node.writes))
        for value in node.outputs:
            if id(value) not in self._values:
                self._values[id(value)], self._makers[id(value)] = value, node
                owner = self._owners.setdefault(_storage(value), value)
                if owner is not value or node.name in _MAY_ALIAS:
                    self._holders[id(value)] = self.holder(node.inputs[0])

    def varies(self, x: object) -> bool:
        if isinstance(x, Tensor):
            return id(x) in self._values
        return type(x) is int and x > 0 and x % self.rows == 0

    def holder(self, value: Tensor) -> Tensor:
        """The value whose memory this one may lie in."""
        return self._holders.get(id(value), value)

    def columns(self, value: Tensor) -> Columns | None:
        """Where a value's rows lie side by side, if they do and nothing ever changes them."""
        owner = self._owners.get(_storage(value))
        if owner is None or _storage(value) in self._written or value.dtype != owner.dtype:
            return None
        if value.shape[:1] != (self.rows,) or owner.shape[:1] != (self.rows,):
            return None
        if value.stride(0) != owner.stride(0) or not (
            owner.is_contiguous() and value[0].is_contiguous()
        ):
            return None
        return Columns(id(owner), int(value.storage_offset()), value[0].numel())

    def maker(self, value: object) -> GraphNode | None:
        """The call that computed what `value` views, unless something changes that later."""
        if not isinstance(value, Tensor) or _storage(value) in self._written:
            return None
        return self._makers.get(id(self._owners.get(_storage(value))))

    def direct(self, value: Tensor) -> Columns | None:
        """`columns`, if a kernel can take them with no call of torch between."""
        maker = self.maker(value)
        return self.columns(value) if maker is None or isinstance(maker.function, Kernel) else None

    def reads(self, node: GraphNode) -> list[Tensor]:
        """The values that must exist for a call: a kernel needs no view to be taken."""
        if isinstance(node.function, Kernel):
            return [self.source(x) for x in node.inputs]
        return [x for x in node.inputs if self.varies(x)]

    def source(self, value: Tensor) -> Tensor:
        return self._values[found.owner] if (found := self.direct(value)) else value

    def needed_for(self, value: Tensor) -> list[GraphNode]:
        values, storages, needed = {id(value)}, {_storage(value)}, []
        for node in reversed(self.nodes):
            if values.isdisjoint(map(id, node.outputs)) and storages.isdisjoint(
                map(_storage, node.writes)
            ):
                continue
            needed.append(node)
            values.update(map(id, reads := self.reads(node)))
            storages.update(map(_storage, reads))
        return needed[::-1]

    def prune(self) -> None:
        self.nodes = self.needed_for(self.source(self.logits))
        if any(node.name == "arange" and len(node.outputs[0]) == 1 for node in self.nodes):
            raise Unbatchable("it counts positions itself")
        if pooling := next(filter(self._pools_tokens, self.nodes), None):
            raise Unbatchable(f"it looks at the whole batch, through `{pooling.name}`")

    def _pools_tokens(self, node: GraphNode) -> bool:
        """Whether a result has no part for each token. A trial's values might not show that."""
        if node.name.startswith("new") or not (node.inputs and self.varies(node.inputs[0])):
            return False
        is_whole = node.inputs[0].numel() % self.rows == 0
        return is_whole and any(x.numel() % self.rows for x in node.outputs)


def name_of(function: object) -> str:
    """The same for an operator and for its method."""
    return str(getattr(function, "__name__", "")).strip("_")


def tensors_in(tree: object) -> list[Tensor]:
    return [x for x in leaves(tree) if isinstance(x, Tensor)]


def leaves(tree: object) -> Iterator[object]:
    if isinstance(tree, slice):
        tree = tree.start, tree.stop, tree.step
    if isinstance(tree, dict | list | tuple):
        branches: Iterable[object] = tree.values() if isinstance(tree, dict) else tree
        for branch in branches:
            yield from leaves(branch)
    else:
        yield tree


def _fixed_indices(index: Any) -> Any:
    """A single index may be a layer's number, and is never a count of tokens."""
    if type(index) is tuple:
        return tuple(map(_fixed_indices, index))
    return Fixed(index) if type(index) is int else index


def _is_shaped_by_values(name: str, args: tuple[Any, ...]) -> bool:
    masked = name == "getitem" and any(x.dtype == torch.bool for x in tensors_in(args[1]))
    return masked or name in _SHAPED_BY_VALUES or (name == "where" and len(args) == 1)


def _storage(x: Tensor) -> int:
    return x.untyped_storage().data_ptr() or id(x)
