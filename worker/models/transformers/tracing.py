"""Runs a transformers model with our kernels in place of its products, experts and attention."""

from __future__ import annotations

import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from transformers import AttentionMaskInterface
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from tailrace.kernels.interface.backend import AXES
from tailrace.kernels.interface.state import PagedKV
from tailrace.worker.models.transformers.architecture import Architecture
from tailrace.worker.models.transformers.experts import expert_layers, use_experts
from tailrace.worker.models.transformers.graph import (
    Fixed,
    Graph,
    GraphNode,
    Unbatchable,
    leaves,
    name_of,
    tensors_in,
)
from tailrace.worker.models.transformers.kernels import (
    Attend,
    EmbedTokens,
    Experts,
    Head,
    Kernel,
    Layers,
    Norm,
    Part,
    Product,
)

_IMPLEMENTATION = "tailrace"
# These say nothing of a tensor's values.
_DESCRIBING = {"get", "size", "dim", "ndimension", "numel", "len", "stride", "element_size"}
_DESCRIBING |= {"is_floating_point", "is_complex", "is_contiguous"}
# Arguments of attention that have no effect at inference, or that the mask repeats.
_IDLE = {"dropout", "sliding_window", "position_ids", "cache_position", "use_cache", "return_dict"}
_IDLE |= {"output_attentions", "output_hidden_states", "output_router_logits", "logits_to_keep"}
_MASKED = -30000.0  # A score that gets no weight, and that float16 holds.
_LARGEST_EPS = 1e-2
_LEAST_ROWS = 17  # Smaller primes divide differences of sizes too often, and could name an axis.


class Interceptor(TorchFunctionMode, ABC):
    """While it is entered, a product with one of the model's matrices is a call of `kernel`."""

    def __init__(self, module: Any, layers: Layers, rows: int) -> None:
        super().__init__()
        self.module = module
        self.layers = layers
        self.rows = rows
        self.dtype = module.get_input_embeddings().weight.dtype
        self._names = {id(x): name for name, x in module.named_parameters() if x.dim() > 1}
        self._head = getattr(module.get_output_embeddings(), "weight", None)
        self._tensors: dict[str, Tensor] = {}
        self._is_paused = False

    @abstractmethod
    def kernel(self, kernel: Kernel, shape: tuple[int, ...], *inputs: Tensor) -> Tensor:
        """Returns a result of that shape."""

    @abstractmethod
    def call(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Any other call of torch."""

    @abstractmethod
    def has_rows(self, x: Tensor, width: int) -> bool:
        """Whether `x` has that many numbers for each token."""

    @contextmanager
    def paused(self) -> Iterator[None]:
        before, self._is_paused = self._is_paused, True
        try:
            yield
        finally:
            self._is_paused = before

    def run(self, vocab_size: int, **inputs: Tensor) -> Tensor:
        """Returns `[rows, vocab_size]`, in float32."""
        with ExitStack() as stack, torch.no_grad():
            for layer, module in expert_layers(self.module):
                use_experts(stack, module, partial(self._experts, Experts(layer)))
            with self:
                logits = self.module(**inputs, use_cache=False, return_dict=True).logits
                logits = logits.flatten(0, 1).float()
                # A few heads are wider or narrower than the config's vocabulary.
                if margin := vocab_size - logits.shape[1]:
                    logits = functional.pad(logits, (0, Fixed(margin)), value=-torch.inf)
        return logits  # type: ignore[no-any-return]

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: object,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        if self._is_paused:
            return func(*args, **kwargs)
        if name_of(func) in _DESCRIBING and not tensors_in(result := func(*args, **kwargs)):
            return result
        if (result := self._product(func, *args, **kwargs)) is not None:
            return result
        return self.call(func, *self._loaded(args), **self._loaded(kwargs))

    def _product(self, func: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Tensor | None:
        if func is functional.embedding and (name := self._names.get(id(args[1]))):
            ids, table = args[:2]
            if ids.dtype == torch.int64 and self.has_rows(ids, 1) and not kwargs.get("max_norm"):
                return self.kernel(EmbedTokens(name), (*ids.shape, table.shape[1]), ids)
        if func is functional.linear:
            x, weight, bias = args[0], args[1], args[2] if args[2:] else kwargs.get("bias")
        elif func is torch.addmm and not kwargs and args[0].dim() == 1:  # GPT-2's layers.
            bias, x, weight = args
        else:
            return None
        if (name := self._names.get(id(weight))) is None or weight.dim() != 2:
            return None
        outputs, inputs = weight.shape[:: -1 if func is torch.addmm else 1]
        if x.dtype != self.dtype or not self.has_rows(x, inputs):
            return None
        part = Part(name, range(outputs), bias, transposed=func is torch.addmm)
        kernel = Head(part) if weight is self._head else Product((part,))
        return self.kernel(kernel, (*x.shape[:-1], outputs), x)

    def _experts(self, kernel: Experts, x: Tensor, picks: Tensor, weights: Tensor) -> Tensor:
        inputs = x.to(self.dtype), picks.int(), weights.float()
        return self.kernel(kernel, x.shape, *inputs).to(x.dtype)

    def _loaded(self, tree: Any) -> Any:
        """With the values of any matrix in place of its placeholder."""
        if isinstance(tree, dict):
            return {key: self._loaded(x) for key, x in tree.items()}
        if type(tree) in (list, tuple):
            return type(tree)(map(self._loaded, tree))
        if (name := self._names.get(id(tree))) is None:
            return tree
        if name not in self._tensors:
            self._tensors[name] = self.layers.tensor(name)
        return self._tensors[name]


@dataclass(frozen=True, eq=False)
class Mask:
    """What a model hands its attention in place of a mask. Code that would change it raises."""

    allows: Callable[..., Tensor]
    local_size: int | None

    def window(self, positions: int) -> tuple[int | None, bool]:
        """How many tokens one sees at most, and whether those are only of its own chunk."""
        size = self.local_size or positions
        edges = [0, 1, size - 1, size, size + 1, 2 * size - 1, 2 * size + 1, 3 * size]
        queries = torch.tensor(edges).clamp(max=positions - 1)[:, None]
        keys, zero = torch.arange(int(queries.max()) + 1), torch.tensor(0)
        allowed, causal = self.allows(zero, zero, queries, keys), keys <= queries
        if torch.equal(allowed, causal):
            return None, False
        if torch.equal(allowed, causal & (keys > queries - size)):
            return size, False
        if torch.equal(allowed, causal & (keys // size == queries // size)):
            return size, True
        raise Unbatchable("it has a mask that is not causal, a window or a chunk")


def _mask(*, mask_function: Callable[..., Tensor], local_size: int | None = None, **_: Any) -> Mask:
    return Mask(mask_function, local_size)


class Tracer(Interceptor):
    """Records a model's graph. A kernel gives random numbers, so no matrix is read for one."""

    def __init__(
        self,
        architecture: Architecture,
        module: Any,
        layers: Layers,
        context: int,
        head_size: Callable[[int], int] = int,
    ) -> None:
        """The graph serves positions below `context`. Heads are padded to `head_size`."""
        super().__init__(module, layers, _foreign_prime(module))
        self.state: list[PagedKV] = []
        self.has_chunks = False
        self._architecture = architecture
        self._context = context
        self._head_size = head_size
        self._random = torch.Generator().manual_seed(0)
        self._windows: dict[Mask, tuple[int | None, bool]] = {}
        ids = partial(torch.randint, size=(self.rows, 1), generator=self._random)
        positions = ids(context)
        self.graph = Graph(ids(architecture.vocab_size), positions, positions.repeat(1, AXES))

    def trace(self) -> Graph:
        tokens, positions, _ = self.graph.inputs.values()
        AttentionMaskInterface.register(_IMPLEMENTATION, _mask)
        with ExitStack() as stack:
            ALL_ATTENTION_FUNCTIONS[_IMPLEMENTATION] = self._attention
            stack.callback(ALL_ATTENTION_FUNCTIONS.pop, _IMPLEMENTATION)
            for module in self.module.modules():
                self._adapt(stack, module)
            # Without a mask, transformers would look at the positions for packed sequences.
            inputs = {"position_ids": positions, "attention_mask": torch.ones_like(tokens)}
            self.graph.logits = self.run(self._architecture.vocab_size, input_ids=tokens, **inputs)
        if not self.state:
            raise Unbatchable("it does not attend through transformers' attention interface")
        if sum(isinstance(node.function, Head) for node in self.graph.nodes) != 1:
            raise Unbatchable("it has an output head of its own kind")
        return self.graph

    def kernel(self, kernel: Kernel, shape: tuple[int, ...], *inputs: Tensor) -> Tensor:
        with self.paused():
            dtype = torch.float32 if isinstance(kernel, Head) else self.dtype
            result = torch.randn(shape, generator=self._random, dtype=dtype)
            self.graph.add(GraphNode(kernel, inputs, {}, [result]))
        return result

    def call(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        return self.graph.call(function, *args, **kwargs)

    def has_rows(self, x: Tensor, width: int) -> bool:
        return self.graph.varies(x) and len(x) == self.rows and x.numel() == self.rows * width

    def _adapt(self, stack: ExitStack, module: Any) -> None:
        def replace(owner: object, name: str, value: object) -> None:
            stack.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, value)

        if hasattr(config := getattr(module, "config", None), "_attn_implementation"):
            replace(config, "_attn_implementation", _IMPLEMENTATION)
        # Llama 4 takes these positions from its cache, so `_attention` applies them instead.
        if getattr(module, "attn_temperature_tuning", False) and not module.use_rope:
            replace(module, "attn_temperature_tuning", False)
            module.tunes_by_position = True
        if getattr(module, "rope_type", None) in ("dynamic", "longrope"):
            replace(module, "forward", partial(self._angles, module.forward))
        elif not any(module.children()):
            numbers = (x for x in vars(module).values() if isinstance(x, float))
            if eps := next((x for x in numbers if 0 < x < _LARGEST_EPS), None):
                replace(module, "forward", partial(self._norm, module, module.forward, eps))

    def _angles(self, rotary: Callable[..., Any], x: Tensor, position_ids: Tensor) -> Any:
        """Such a RoPE looks at the longest sequence of a batch, so its results become tables."""
        switch = self._architecture.rope_switch
        with self.paused():
            ends = [switch, self._context] if switch else [self._context]
            parts = [rotary(x, torch.arange(end)[None]) for end in ends]
            tables = [torch.cat(each, dim=1)[0] for each in zip(*parts, strict=True)]
        places = self.graph.inputs["places"][:, :1] if switch else position_ids
        return tuple(table[places] for table in tables)

    def _norm(
        self, module: nn.Module, forward: Callable[..., Tensor], eps: float, *args: Any, **more: Any
    ) -> Tensor:
        x = args[0] if len(args) == 1 and not more else None
        if self.graph.varies(x) and isinstance(x, Tensor) and x.dtype == self.dtype:
            with self.paused():
                weight = _rms_weight(module, forward, eps, x.shape[-1])
            if weight is not None and len(x) == self.rows:
                return self.kernel(Norm(weight, eps), x.shape, x)
        return forward(*args, **more)

    def _attention(
        self,
        module: Any,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        attention_mask: object = None,
        scaling: float | None = None,
        s_aux: Tensor | None = None,
        **more: Any,
    ) -> tuple[Tensor, None]:
        """Takes `[tokens, heads, 1, head_dim]`, and returns `[tokens, 1, heads, head_dim]`."""
        if unknown := [x for x, value in more.items() if value is not None and x not in _IDLE]:
            raise Unbatchable(f"it gives attention a `{unknown[0]}`, which our kernels lack")
        if not isinstance(attention_mask, Mask):
            raise Unbatchable("it makes an attention mask of its own")
        if any((len(x), x.shape[2]) != (self.rows, 1) for x in (q, k, v)):
            raise Unbatchable("it attends to more than its tokens")
        if attention_mask not in self._windows:
            with self.paused():
                positions = self._architecture.max_positions
                self._windows[attention_mask] = attention_mask.window(positions)
        window, is_chunk = self._windows[attention_mask]
        scale, values = q.shape[-1] ** -0.5 if scaling is None else float(scaling), v.shape[-1]
        place = self.graph.inputs["positions"][:, :, None, None]
        if getattr(module, "tunes_by_position", False):
            steps = ((place.float() + 1) / module.floor_scale).floor()
            q = q * (steps.log1p() * module.attn_scale + 1)
        if window and is_chunk:
            self.has_chunks = True
            q, k = _within_chunks(q, k, place // window)
        size = self._head_size(max(q.shape[-1], values))
        q, k, v = (_padded(x.to(self.dtype), size) for x in (q, k, v))
        shape = PagedKV(q.shape[1], k.shape[1], size, scale, window, sinks=s_aux is not None)
        attend = Attend(shape, len(self.state), s_aux)
        self.state.append(shape)
        return self.kernel(attend, (self.rows, 1, shape.heads, size), q, k, v)[..., :values], None


def _within_chunks(q: Tensor, k: Tensor, chunk: Tensor) -> tuple[Tensor, Tensor]:
    """Adds two elements to each head, whose product masks a key in a neighbouring chunk.

    A window as long as a chunk reaches no further than that.
    """
    odd = chunk % 2
    own, other = torch.cat([odd, 1 - odd], dim=-1), torch.cat([1 - odd, odd], dim=-1)
    q, k = (
        torch.cat([x, extra.to(x.dtype).expand(-1, x.shape[1], -1, -1)], dim=-1)
        for x, extra in ((q, own * _MASKED), (k, other))
    )
    return q, k


def _padded(x: Tensor, size: int) -> Tensor:
    return x if x.shape[-1] == size else functional.pad(x, (0, Fixed(size - x.shape[-1])))


def _rms_weight(
    module: nn.Module, forward: Callable[..., Tensor], eps: float, width: int
) -> Tensor | None:
    """The weight with which a module acts as an RMS norm, if it does."""
    own = getattr(module, "weight", None)
    own = torch.ones(width) if own is None else own.detach()
    if own.shape != (width,) or any(x is not module.weight for x in module.parameters()):
        return None
    sizes = torch.tensor([[math.sqrt(eps)], [1.0], [1000.0]])
    x = sizes * (1 + torch.randn(3, width, generator=torch.Generator().manual_seed(0)))
    try:
        result = forward(x).float()
    except Exception:  # It takes other shapes or dtypes, and so is something else.
        return None
    unit = x * torch.rsqrt(x.square().mean(-1, keepdim=True) + eps)
    weights = own, 1 + own.float()
    return next((w for w in weights if torch.allclose(result, unit * w, 1e-5, 1e-7)), None)


def _foreign_prime(module: Any) -> int:
    """One that divides none of a model's sizes, and no number of its config."""
    sizes = {size for x in (*module.parameters(), *module.buffers()) for size in x.shape}
    for owner in (module.config.get_text_config(decoder=True), *module.modules()):
        # To pass every layer's number, a deep model would trace several times as many tokens.
        numbers = leaves(vars(owner) | {"layer_idx": None})
        sizes.update(x for x in numbers if type(x) is int and x > 0)
    primes = (n for n in itertools.count(_LEAST_ROWS) if all(n % d for d in range(2, n)))
    return next(n for n in primes if all(size % n for size in sizes - {0}))
