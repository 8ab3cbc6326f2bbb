"""The layouts in which the large models are published, for any tiny checkpoint."""

import json
import re
import types

import torch
from safetensors.torch import load_file, save_file

from tests.support.quantized import FORMATS, PLAIN, Fp8, quantized_checkpoint

_SMALL = rf"{PLAIN}|\.(gate|router|weights_proj)$|vision_tower|mm_projector"
_ROUTED = r"\.experts\."
_ALL_BUT_ROUTED = rf"^(?!.*{_ROUTED})"


def published_checkpoint(source, folder, layout, twin):
    """Save the checkpoint in `source` in `folder`, in one of `LAYOUTS`.

    `twin` becomes a plain copy with the dequantized weights. Matrices need a multiple of 32 inputs.
    """
    form, plain, mixed, finish = LAYOUTS[layout]
    folder = quantized_checkpoint(source, folder, form, twin, plain, mixed)
    config = json.loads((folder / "config.json").read_text())
    finish(folder, config)
    (folder / "config.json").write_text(json.dumps(config))
    return folder


class _Blocks(Fp8):
    """Few tiny matrices have a whole number of these, as `kv_a_proj_with_mqa` has not of 128."""

    def __init__(self, scale_fmt="float"):
        super().__init__([48, 32])
        self.scale_fmt = scale_fmt

    def config(self, ignored, others):
        return super().config(ignored, others) | {"scale_fmt": self.scale_fmt}

    def takes(self, name, weight):
        return weight.ndim == 2 and name.endswith(".weight")

    def pack(self, name, weight):
        from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

        (rows, columns), (high, wide) = weight.shape, self.block
        padded = torch.nn.functional.pad(weight, (0, -columns % wide, 0, -rows % high))
        settings = types.SimpleNamespace(weight_block_size=self.block, scale_fmt=self.scale_fmt)
        quantizer = types.SimpleNamespace(quantization_config=settings)
        parts = Fp8Quantize(quantizer).convert({name: padded})
        parts[f"{name}_scale_inv"] = parts[f"{name}_scale_inv"].float()
        unpacked = Fp8Dequantize(quantizer).convert(parts)[name][0]
        return parts | {name: parts[name][:rows, :columns]}, unpacked[:rows, :columns].float()


def _as_written(folder, config):
    pass


def _nested(folder, config):
    if "text_config" in config:
        config["text_config"]["quantization_config"] = config.pop("quantization_config")


def _in_side_file(folder, config):
    """Also adds the scales that ModelOpt leaves for an FP8 cache."""
    scheme = config.pop("quantization_config")
    fields = {"quant_algo": scheme["quant_algo"], "exclude_modules": scheme["ignore"]}
    fields["kv_cache_quant_algo"] = "FP8"
    (folder / "hf_quant_config.json").write_text(json.dumps({"quantization": fields}))
    tensors = load_file(path := folder / "model.safetensors")
    for name in [x for x in tensors if x.endswith(".o_proj.weight")]:
        layer = name.removesuffix(".o_proj.weight")
        tensors |= {f"{layer}.{x}_proj.{x}_scale": torch.tensor(0.03) for x in "kv"}
    save_file({name: x.clone() for name, x in tensors.items()}, path, metadata={"format": "pt"})


def _mixed_precision(folder, config):
    tensors, layers = load_file(folder / "model.safetensors"), {}
    for layer in (x.removesuffix(".weight_scale") for x in tensors if x.endswith(".weight_scale")):
        algorithm = "W4A16_NVFP4" if f"{layer}.weight_scale_2" in tensors else "FP8"
        layers[re.sub(rf"{_ROUTED}.*", ".experts", layer)] = {"quant_algo": algorithm}
    config["quantization_config"] |= {"quant_algo": "MIXED_PRECISION", "quantized_layers": layers}


_NVFP4, _FP8 = FORMATS["modelopt-nvfp4"], FORMATS["modelopt-fp8"]
LAYOUTS = {
    # DeepSeek V3, Kimi K2, GLM, MiniMax M2 and Qwen3.
    "fp8-blocks": (_Blocks(), _SMALL, None, _as_written),
    # DeepSeek V3.2, whose scales are powers of two.
    "fp8-ue8m0": (_Blocks("ue8m0"), _SMALL, None, _as_written),
    # Kimi K2.5.
    "int4-experts": ("w4a16", _ALL_BUT_ROUTED, None, _nested),
    # NVIDIA's releases.
    "nvfp4": (_NVFP4, _SMALL, None, _in_side_file),
    "nvfp4-experts": (_NVFP4, _ALL_BUT_ROUTED, None, _as_written),
    "fp8-tensors": (_FP8, _SMALL, None, _in_side_file),
    "mixed-precision": (
        _NVFP4,
        _SMALL.removeprefix("lm_head|"),
        {r"attn\.|mixer\.(in|out|[qkvo])_proj": _FP8},
        _mixed_precision,
    ),
    "nvfp4-experts-in-fp8": (_Blocks("ue8m0"), _SMALL, {_ROUTED: _NVFP4}, _mixed_precision),
}
