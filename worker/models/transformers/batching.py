"""Finds out by trial whether an architecture can be batched, before any weight is downloaded.

The model is built with made-up weights that take no memory. It is batched only if its graph, run
over pages in chunks and beside another sequence, gives the logits of its own forward pass.
"""

from __future__ import annotations

import functools
import math
import random
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

from tailrace.kernels.interface.backend import AXES, Backend, EmbeddingTable, ForwardBatch, Linear
from tailrace.kernels.interface.state import PagedKV, SequenceMetadata, State
from tailrace.kernels.reference.backend import ReferenceBackend
from tailrace.protocol.errors import SetupError
from tailrace.worker.models.transformers.architecture import Architecture
from tailrace.worker.models.transformers.fusion import fuse
from tailrace.worker.models.transformers.graph import Unbatchable
from tailrace.worker.models.transformers.kernels import (
    ExpertLayer,
    Kernel,
    Layers,
    MixExperts,
    Part,
)
from tailrace.worker.models.transformers.program import Program
from tailrace.worker.models.transformers.tracing import Interceptor, Mask, Tracer
from tailrace.worker.models.transformers.weights import placeholder
from tailrace.worker.utils.files import explained, summary
from tailrace.worker.utils.memory import trim_heap

_CPU = torch.device("cpu")
_LENGTH = 24
_TOLERANCE = 1e-3  # Of the spread of the logits.
_MOST_WEIGHTS = 1 << 26  # In a matrix that is made up whole.
_LEAST_GPU_HEAD = 64


@dataclass(frozen=True)
class Batching:
    """The pages that an architecture needs, or what keeps it from using any."""

    state: Sequence[PagedKV] = ()
    has_chunks: bool = False
    obstacle: str | None = None

    @property
    def gpu_state(self) -> list[State]:
        return [replace(x, head_dim=_gpu_head_size(x.head_dim)) for x in self.state]

    def state_on(self, backend: Backend) -> list[State]:
        """Refuses a back end that would give wrong answers."""
        if self.has_chunks and backend.page_dtype == torch.int8:
            raise SetupError(
                "This model attends in chunks, whose marks an int8 KV cache would blur; "
                "leave out --kv-cache-dtype"
            )
        return [replace(x, head_dim=_head_size_on(backend)(x.head_dim)) for x in self.state]


def _head_size_on(backend: Backend) -> Callable[[int], int]:
    return _gpu_head_size if backend.name == "flashinfer" else int


def _gpu_head_size(size: int) -> int:
    """FlashInfer has kernels for powers of two, to which zeros fill a head up."""
    return max(_LEAST_GPU_HEAD, 1 << (size - 1).bit_length())


@functools.lru_cache(maxsize=2)  # The served model, and one that drafts.
def examine(architecture: Architecture) -> Batching:
    module = architecture.skeleton(torch.float32)
    with explained("examine the model", "use another model"):
        try:
            _check_cache(architecture)
            return _compare(architecture, _with_made_up_weights(module))
        except Unbatchable as error:
            return Batching(obstacle=str(error))
        except Exception as error:  # Code that expects a real mask or cache fails in any way.
            if repr(Mask.__name__) in str(error):
                return Batching(obstacle="it computes attention in a way of its own")
            return Batching(obstacle=f"it does not run on paged attention ({summary(error)})")
        finally:
            trim_heap()  # Free memory is measured next.


def trace(
    architecture: Architecture, module: Any, layers: Layers, context: int
) -> tuple[Program, Batching]:
    """For positions below `context`. What was recorded is freed by the time that this returns."""
    backend = layers.backend
    tracer = Tracer(architecture, module, layers, context, _head_size_on(backend))
    fuse(graph := tracer.trace(), (architecture.rope_switch or 0) + context, backend.device)
    return Program(graph, backend.device), Batching(tracer.state, tracer.has_chunks)


def _check_cache(architecture: Architecture) -> None:
    """A short trial would miss state that matters only in a long context, such as an indexer's."""
    for layer in transformers.DynamicCache(config=architecture.config).layers:
        is_paged = type(layer) in (DynamicLayer, DynamicSlidingWindowLayer)
        if not is_paged and type(layer).__name__ != "DummyLayer":
            raise Unbatchable(f"it keeps more than keys and values, in a {type(layer).__name__}")


def _compare(architecture: Architecture, module: Any) -> Batching:
    length, layers = min(_LENGTH, architecture.max_positions), _MadeUpLayers(module)
    switch = architecture.rope_switch or 0
    program, batching = trace(architecture, module, layers, length)
    forward, backend = program.bind(layers), layers.backend
    caches = [backend.allocate(shape, 4) for shape in batching.state]
    ours, other = (
        random.Random(seed).choices(range(architecture.vocab_size), k=length) for seed in (0, 1)
    )
    logits = []
    for start, end in ((0, length // 2), (length // 2, length - 1), (length - 1, length)):
        spans = [SequenceMetadata(start, end - start, x, x) for x in ([0, 2], [3, 1])]
        rows = list(range(end - start, 2 * (end - start)))
        shift = switch if length > switch else 0
        places = [place + shift for place in range(start, end) for _ in range(AXES)]
        step = ForwardBatch(other[start:end] + ours[start:end], spans, rows, 2 * places)
        logits.append(forward(backend.inputs(step, caches), caches))
    own = _OwnPass(module, layers, length)
    expected = own.run(architecture.vocab_size, input_ids=torch.tensor([ours]))
    if not relative_error(torch.cat(logits), expected) <= _TOLERANCE:
        raise Unbatchable("it gives other logits on paged attention than on its own")
    return batching


def relative_error(logits: Tensor, expected: Tensor) -> float:
    possible = expected > torch.finfo(torch.float16).min  # Some models mask tokens out.
    spread = expected[possible].std().clamp(min=1e-6)
    error = (logits - expected)[possible].square().mean().sqrt() / spread
    return error.nan_to_num(torch.inf).item()


class _OwnPass(Interceptor):
    """A model's own code and attention, on one whole sequence."""

    def kernel(self, kernel: Kernel, shape: tuple[int, ...], *inputs: Tensor) -> Tensor:
        step = ForwardBatch([], [], list(range(self.rows)))
        operands = [x.reshape(self.rows, -1) for x in inputs]
        result = kernel.bind(self.layers)(self.layers.backend.inputs(step, []), [], *operands)
        return result.view(shape)

    def call(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        return function(*args, **kwargs)

    def has_rows(self, x: Tensor, width: int) -> bool:
        return x.numel() == self.rows * width


def _with_made_up_weights(model: Any) -> Any:
    for module in model.modules():
        buffers = dict(module.named_buffers(recurse=False))
        for name, buffer in buffers.items():
            setattr(module, name, torch.zeros_like(buffer, device=_CPU))
        module._is_hf_initialized = not buffers
    model.initialize_weights()  # Computes buffers such as RoPE's frequencies.
    made: dict[int, tuple[Tensor, nn.Parameter]] = {}  # Keeps tied parameters tied.
    for name, parameter in list(model.named_parameters(remove_duplicate=False)):
        if id(parameter) not in made:
            value = placeholder(parameter.shape, parameter.dtype)
            if parameter.dim() < 2:
                # Small ones, or sharp attention would let rounding errors grow with the depth.
                value = 0.4 + 0.1 * torch.randn(parameter.shape, generator=_generator(name))
                value = value if name.endswith("weight") else value - 0.3
            made[id(parameter)] = parameter, nn.Parameter(value, requires_grad=False)
        owner, _, attribute = name.rpartition(".")
        setattr(model.get_submodule(owner), attribute, made[id(parameter)][1])
    return model


def _generator(name: str) -> torch.Generator:
    return torch.Generator().manual_seed(zlib.crc32(name.encode()))


class _MadeUpLayers:
    """`Layers` in which each output is the difference of two inputs, picked by a matrix's name."""

    backend = ReferenceBackend(_CPU, torch.float32)

    def __init__(self, module: Any) -> None:
        self._shapes = {name: x.shape for name, x in module.named_parameters()}

    def linear(self, parts: Sequence[Part]) -> Linear:
        return lambda x: torch.cat([self._product(part, x) for part in parts], dim=1)

    def gated_linear(self, gate: Part, up: Part) -> Linear:
        return lambda x: self.backend.gate(self._product(up, x), self._product(gate, x), "silu")

    def table(self, name: str) -> EmbeddingTable:
        return _MadeUpTable(name, *self._shapes[name])

    def experts(self, layer: ExpertLayer) -> MixExperts:
        """All are alike, since rounding decides which of two that score the same is picked."""

        def mix(x: Tensor, picks: Tensor, weights: Tensor) -> Tensor:
            mixed = _differences(layer.name, x.shape[1], x)[:, None] + weights[..., None]
            return (mixed.sin() * weights[..., None]).sum(dim=1)

        return mix

    def tensor(self, name: str) -> Tensor:
        if (shape := self._shapes[name]).numel() > _MOST_WEIGHTS:
            raise Unbatchable(f"it uses {name} in a way of its own")
        # Each row is the one before, moved along. Drawing every number would take seconds.
        numbers: Tensor = torch.randn(sum(shape), generator=_generator(name)) * shape[-1] ** -0.5
        return numbers.as_strided(shape, [1] * len(shape)).contiguous()

    def _product(self, part: Part, x: Tensor) -> Tensor:
        outputs = self._shapes[part.name][part.transposed]
        result = _differences(part.name, outputs, x)[:, part.rows.start : part.rows.stop]
        return result if part.bias is None else result + part.bias


@dataclass(frozen=True)
class _MadeUpTable:
    name: str
    tokens: int
    hidden: int
    precision = torch.float32

    def embed(self, tokens: Tensor, embeddings: Tensor | None = None) -> Tensor:
        speeds = torch.rand(self.hidden, generator=_generator(self.name))
        return ((tokens[:, None] + 1) * speeds).sin()

    def logits(self, x: Tensor) -> Tensor:
        return _differences(self.name, self.tokens, x)


def _differences(name: str, outputs: int, x: Tensor) -> Tensor:
    one, other = torch.randint(x.shape[1], (2, outputs), generator=_generator(name))
    return (x.index_select(1, one) - x.index_select(1, other)) / math.sqrt(2)
