"""A tiny DeepSeek V4 with the real strides, under its publisher's names and config."""

import json
import re

import torch
from safetensors.torch import load_file, save_file

from tests.support.checkpoints import tiny_checkpoint
from tests.support.quantized import FORMATS, Fp8, quantized_checkpoint

UNPACKED = r"\.gate\b|compressor|weights_proj"  # Beside the embedding and the head.
_ROUTED = r"\.experts\."
_RATIOS = {"sliding_attention": 0, "compressed_sparse_attention": 4}
_RATIOS |= {"heavily_compressed_attention": 128}
_OF_TRANSFORMERS = ("layer_types", "mlp_layer_types", "compress_rates", "partial_rotary_factor")
_LEFT_OUT_BY_SGL = ("rms_norm_eps", "rope_theta", "routed_scaling_factor", "norm_topk_prob")


class _Blocks(Fp8):
    """A power of two for each block, under the name `scale`."""

    def __init__(self, dtype):
        super().__init__([32, 32])
        self.dtype = dtype

    def config(self, ignored, others):
        return super().config(None, others) | {"scale_fmt": "ue8m0"}

    def pack(self, name, weight):
        blocks = weight.unflatten(1, (-1, 32)).unflatten(0, (-1, 32))
        scales = (blocks.abs().amax((1, 3), keepdim=True) / 448).log2().ceil().exp2()
        codes = (blocks / scales).to(torch.float8_e4m3fn)
        parts = {name: codes.view_as(weight), _scale(name): scales[:, 0, :, 0].to(self.dtype)}
        return parts, (codes.float() * scales).view_as(weight)


class _Fp4(Fp8):
    def pack(self, name, weight):
        parts, unpacked = FORMATS["mxfp4"].pack_layer(weight)
        scales = parts["weight_scale"].view(torch.float8_e8m0fnu)
        return {name: parts["weight_packed"].view(torch.int8), _scale(name): scales}, unpacked


def _scale(weight):
    return weight.removesuffix("weight") + "scale"


_POWERS = _Blocks(torch.float8_e8m0fnu)
RELEASES = {
    "deepseek": (_POWERS, {_ROUTED: _Fp4()}),
    "nvidia": (_POWERS, {_ROUTED: "modelopt-nvfp4"}),
    "sgl": (_Blocks(torch.float32), None),
}


def plain_checkpoint(folder):
    rates = {kind: ratio for kind, ratio in _RATIOS.items() if ratio}
    return tiny_checkpoint(folder, "deepseek_v4", compress_rates=rates)


def released(source, folder, release, twin=None):
    """Saves a `plain_checkpoint` as one of `RELEASES`. `twin` gets the dequantized weights."""
    form, mixed = RELEASES[release]
    quantized_checkpoint(source, folder, form, twin, f"^head|{UNPACKED}", mixed)
    path = folder / "model.safetensors"
    tensors = {_published(name): x for name, x in load_file(path).items()}
    drafting = {x: y for x, y in tensors.items() if x.startswith("layers.0.")}
    tensors |= {name.replace("layers", "mtp"): x.clone() for name, x in drafting.items()}
    save_file(tensors, path)

    config = json.loads((folder / "config.json").read_text())
    ropes = config.pop("rope_parameters")
    scaling = ("type", "factor", "original_max_position_embeddings")
    config |= {
        "compress_ratios": [*(_RATIOS[kind] for kind in config["layer_types"]), 0],
        "num_hash_layers": config["mlp_layer_types"].count("hash_moe"),
        "rope_scaling": {name: ropes["compress"][name] for name in scaling},
    }
    left_out = _OF_TRANSFORMERS + _LEFT_OUT_BY_SGL * (release == "sgl")
    config = {name: value for name, value in config.items() if name not in left_out}
    config |= {"model_type": "deepseek_ref"} if release == "sgl" else {"expert_dtype": "fp4"}
    if release == "nvidia":
        layers = {f"layers.{index}.ffn.experts": {"quant_algo": "NVFP4"} for index in range(3)}
        config["quantization_config"] |= {
            "quant_algo": "MIXED_PRECISION",
            "quantized_layers": layers,
        }
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def _published(name):
    """transformers saves most of the publisher's names, but not these."""
    name = name.removeprefix("model.").replace("embed_tokens", "embed")
    return re.sub(r"^hc_head\.hc_", "hc_head_", name.replace("attn.norm", "attn.kv_norm"))
