"""Finds how a checkpoint says that it is quantised, and the file that reads that method."""

from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any, Protocol

from tailrace.protocol.errors import SetupError
from tailrace.worker.models.quantization.auto_round import AutoRound
from tailrace.worker.models.quantization.awq import Awq
from tailrace.worker.models.quantization.compressed_tensors import FORMATS, CompressedTensors
from tailrace.worker.models.quantization.floats import Fp8, ModelOpt, Mxfp4
from tailrace.worker.models.quantization.gptq import Gptq
from tailrace.worker.models.quantization.matrix import StoredMatrix, unsupported
from tailrace.worker.utils.files import convert, read_json
from tailrace.worker.utils.tensor_files import MISMATCH, TensorFiles

QuantizationConfig = dict[str, Any]  # A `quantization_config`.


class QuantizationMethod(Protocol):
    """A parsed `quantization_config`, which finds its matrices in a checkpoint."""

    def check(self) -> None:
        """Refuses settings that cannot be read, from the config alone."""

    def matrices(self, files: TensorFiles) -> Iterator[StoredMatrix]: ...


METHODS: dict[str, type[QuantizationMethod]] = {
    "auto-round": AutoRound,
    "awq": Awq,
    "compressed-tensors": CompressedTensors,
    "fp8": Fp8,
    "gptq": Gptq,
    "modelopt": ModelOpt,
    "mxfp4": Mxfp4,
}

SIDE_FILES = {
    "quantize_config.json": ("gptq", ".qweight"),
    "hf_quant_config.json": ("modelopt", ".weight_scale"),
}
"""Where older writers keep the scheme. Each has its method, and an end of its tensors' names."""

_ACTIVATIONS = (
    *(
        f".{x}_{y}"
        for x in ("input", "output", "q", "k", "v")
        for y in ("scale", "global_scale", "zero_point")
    ),
    "_proj_input_scale",
    "_proj_input_global_scale",
    ".kv_scale",
    ".input_scale_ub",
    ".prob_output_scale",
    *(f".{x}_proj.{x}_bias" for x in "kv"),
    *(f".{x}_quantizer._amax" for x in ("input", "output", "q_bmm", "k_bmm", "v_bmm")),
    "activation_scale",
)
_SOURCE, _REMEDY = "The model's quantization_config", "correct it, or use --hf-overrides"


def in_config(fields: dict[str, Any]) -> QuantizationConfig | None:
    if fields.get("quantization"):
        return {"quant_method": "MLX"}
    if scheme := fields.get("quantization_config"):
        return convert(scheme, QuantizationConfig, _SOURCE, _REMEDY)
    # Where compressed-tensors first kept it. Pruned models with plain weights have that key too.
    older = fields.get("compression_config")
    if isinstance(older, dict) and older.get("format") in FORMATS:
        return {"quant_method": "compressed-tensors"} | older
    nested = fields.get("text_config")
    return in_config(nested) if isinstance(nested, dict) else None


def in_side_file(folder: Path, tensors: Collection[str]) -> QuantizationConfig | None:
    """A file that was left beside plain weights means nothing. With no tensors, it is believed."""
    for file, (method, end) in SIDE_FILES.items():
        if (folder / file).exists() and (not tensors or any(x.endswith(end) for x in tensors)):
            fields = read_json(folder / file)
            scheme = convert(
                fields.get("quantization", fields), QuantizationConfig, file, "correct the file"
            )
            return {"quant_method": method} | scheme
    return None


def name(scheme: QuantizationConfig) -> str:
    if scheme.get("load_in_4bit") or scheme.get("load_in_8bit"):
        return "bitsandbytes"
    return str(scheme.get("quant_method") or ("modelopt" if "quant_algo" in scheme else "unnamed"))


def parse(scheme: QuantizationConfig | None) -> QuantizationMethod | None:
    if scheme is None:
        return None
    if (kind := METHODS.get(name(scheme).lower().removeprefix("intel/"))) is None:
        raise unsupported(f"the method {name(scheme)!r}")
    method = convert(scheme, kind, f"{_SOURCE} ({name(scheme)})", _REMEDY)
    method.check()
    return method


def matrices(files: TensorFiles, method: QuantizationMethod | None) -> list[StoredMatrix]:
    """Copies of gpt-oss often keep its config and unpack its tensors, or do the opposite.

    compressed-tensors also describes models whose weights are plain.
    """
    found = list((method or Mxfp4()).matrices(files))
    if not found and not isinstance(method, Mxfp4 | CompressedTensors | None):
        raise SetupError(
            f"The config says that the weights are quantised ({type(method).__name__.lower()}), "
            f"but no tensor in {files.folder} is; {MISMATCH}"
        )
    return found


def is_for_activations(tensor: str) -> bool:
    """Activations, keys and values are not rounded as the checkpoint's maker planned."""
    return tensor.endswith(_ACTIVATIONS)
