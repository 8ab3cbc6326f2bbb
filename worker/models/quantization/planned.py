"""Which matrices a quantization config says are packed, and how, where no tensor can show it."""

import math
import re
from fnmatch import translate
from typing import Any

import torch
from msgspec import Struct

from tailrace.kernels.interface.packed import GROUPS, Codes, Packing
from tailrace.protocol.errors import SetupError
from tailrace.worker.models.quantization import methods
from tailrace.worker.models.quantization.auto_round import AutoRound
from tailrace.worker.models.quantization.awq import Awq
from tailrace.worker.models.quantization.compressed_tensors import CompressedTensors
from tailrace.worker.models.quantization.floats import Fp8, ModelOpt
from tailrace.worker.models.quantization.gptq import Gptq
from tailrace.worker.utils.files import convert

_NVFP4 = Packing("fp4", 16, torch.float8_e4m3fn, has_row_scales=True)
_MXFP4 = Packing("fp4", 32, torch.float8_e8m0fnu)
_FP8 = Packing("fp8", GROUPS[-1], torch.float32, rounds_activations=True)
_ROOTS = re.compile(r"((model|language_model|backbone)\.)*")
# Tables, routers, compressors and an indexer's `weights_proj` stay plain, whatever a config says.
_PLAIN = re.compile(
    r"compressor\.(indexer\.)?(kv|gate)|"
    r"embed|(^|\.)(lm_head|head|gate|router|shared_expert_gate|weights_proj)($|\.proj$)"
)


class _Exceptions(Struct):
    """The names under which writers list the layers that differ from the rest."""

    modules_to_not_convert: list[str] | None = None
    ignore: list[str] | None = None
    ignored_layers: list[str] | None = None
    exclude_modules: list[str] | None = None
    quantized_layers: dict[str, dict[str, Any]] = {}


class QuantizationPlan:
    """What a quantizer with these settings would have made of each matrix."""

    def __init__(self, scheme: methods.QuantizationConfig, expert_dtype: object = None) -> None:
        """DeepSeek V4 has its `expert_dtype` beside the scheme."""
        layers = convert(scheme, _Exceptions, "The model's quantization_config", "correct it")
        method = methods.parse(scheme)
        self.usual = _usual_packing(method)
        self._named = {
            _layer_of(name).replace(".ffn.", ".mlp."): _of_algorithm(str(layer.get("quant_algo")))
            for name, layer in layers.quantized_layers.items()
        }
        self._only_experts = self.usual is _MXFP4 and not isinstance(method, CompressedTensors)
        self._of_experts = _MXFP4 if expert_dtype == "fp4" else self.usual
        self._only_named = isinstance(method, ModelOpt) and bool(self._named)
        lists = layers.modules_to_not_convert, layers.ignored_layers, layers.exclude_modules
        # Beside FP8's own settings, `ignore` lists what ModelOpt left in FP8.
        ignored = None if isinstance(method, Fp8) and self._named else layers.ignore
        patterns = [_regex(pattern) for each in (*lists, ignored) for pattern in each or ()]
        try:
            self._excluded = re.compile("|".join(patterns) or "(?!)")
        except re.error as error:
            raise SetupError(
                "The model's quantization_config names layers by a regular expression that is not "
                f"valid ({error.msg}); correct it"
            ) from error
        self._known: dict[str, Packing | None] = {}

    def packing(self, tensor: str) -> Packing | None:
        """Of a matrix, or of a stack of experts."""
        layer = _layer_of(tensor)
        if layer not in self._known:
            self._known[layer] = self._named.get(layer) or self._unnamed(layer)
        return self._known[layer]

    def _unnamed(self, layer: str) -> Packing | None:
        is_experts = layer.endswith(".experts")
        if self._only_named or (self._only_experts and not is_experts) or _PLAIN.search(layer):
            return None
        if self._excluded.match(f"model.{layer}"):
            return None
        return self._of_experts if is_experts else self.usual


def _rootless(name: str) -> str:
    return _ROOTS.sub("", name, count=1)


def _layer_of(name: str) -> str:
    """The routed experts of a layer count as one."""
    layer, experts, _ = _rootless(name).removesuffix(".weight").partition(".experts.")
    return layer + experts.removesuffix(".")


def _regex(pattern: str) -> str:
    """A pattern is a regular expression, or else a glob for whole parts of a module's name."""
    if pattern.startswith("re:"):
        return f"(?:{pattern.removeprefix('re:')})"
    glob = _rootless(pattern)
    return rf"(?:.*\.(?:{translate(glob)}|{translate(f'{glob}.*')}))"


def _of_algorithm(name: str) -> Packing:
    return _NVFP4 if "NVFP4" in name.upper() else _FP8


def _grouped(codes: Codes, size: int | None, scales: torch.dtype, **more: Any) -> Packing:
    """A whole row has no size, or -1."""
    return Packing(codes, math.gcd(max(size or 0, 0), GROUPS[-1]), scales, **more)


def _usual_packing(method: methods.QuantizationMethod | None) -> Packing | None:
    match method:
        case Fp8(weight_block_size=(_, inputs)):
            return _grouped("fp8", inputs, torch.float32, rounds_activations=True)
        case Fp8():
            return _FP8
        case ModelOpt():
            return _of_algorithm(method.quant_algo)
        case Awq() | Gptq() | AutoRound():
            codes: Codes = "int8" if method.bits == 8 else "int4"
            return _grouped(codes, method.group_size, torch.float16, has_zeros=True)
        case CompressedTensors():
            if not method.groups or (weights := method.groups[-1].weights) is None:
                return None
            if weights.coding == "fp4":
                return _NVFP4 if weights.group_size == _NVFP4.group else _MXFP4
            size, zeros = weights.block.inputs, not weights.symmetric
            return _grouped(weights.coding, size, torch.bfloat16, has_zeros=zeros)
    return _MXFP4
