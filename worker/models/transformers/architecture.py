"""Finds the transformers classes for a config, and makes models of them."""

from __future__ import annotations

import copy
import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
import transformers
from transformers.dynamic_module_utils import get_class_from_dynamic_module
from transformers.models.auto import modeling_auto
from transformers.utils import logging

from tailrace.protocol.errors import SetupError
from tailrace.worker.models.config.generation import OVERRIDE
from tailrace.worker.models.config.model import REMEDY, SOURCE, UnknownArchitecture, architectures
from tailrace.worker.models.config.rope import ROPE_TYPES
from tailrace.worker.models.families import FAMILIES
from tailrace.worker.utils.files import Count, convert, explained
from tailrace.worker.utils.tensor_files import MISMATCH

_GENERATORS = (
    modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
)
_SAME_AS = {"kimi_k2": "deepseek_v3"}  # Model types that transformers knows by another name.
_OWN_MODEL = "AutoModelForCausalLM"
# With these a config could have transformers fetch a kernel's code, or read pickled weights.
_UNSAFE_FIELD = re.compile(
    r"_?(attn|experts)_implementation.*|transformers_weights|(quantization|compression)_config"
)
_POSITION_FIELDS = ("max_position_embeddings", "max_seq_len", "max_target_positions")
_DEFAULT_POSITIONS = 32768  # For models with no limit of their own, such as Mamba.


@dataclass(frozen=True, eq=False)
class Architecture:
    """A model class of transformers, with the config to build it from."""

    model_class: Any
    config: Any

    @classmethod
    def built_in(cls, fields: dict[str, Any]) -> Architecture:
        if same := _SAME_AS.get(str(fields.get("model_type"))):
            fields = fields | {"model_type": same}
        name, kind = _class_name(fields), str(fields.get("model_type"))
        if kind not in transformers.CONFIG_MAPPING or not hasattr(transformers, name):
            remedy = "upgrade transformers, or use another model"
            if has_own_code(fields):
                remedy = "it brings code of its own: read that, then pass --trust-remote-code"
            elif usual := next((table[kind] for table in _GENERATORS if kind in table), None):
                remedy = f"use the config.json of the model's own release, which names {usual}"
            raise UnknownArchitecture(
                f"Architecture {name!r} of model_type {kind!r} is unknown to Tailrace and to "
                f"transformers {transformers.__version__}; {remedy}"
            )
        not_causal = SetupError(
            f"{name} is not a causal language model; use a decoder that generates text"
        )
        if not any(name in table.values() for table in _GENERATORS):
            raise not_causal
        with _config_file(fields) as path:
            config = transformers.AutoConfig.from_pretrained(path, trust_remote_code=False)
        if config.is_encoder_decoder:
            raise not_causal
        with explained(f"import {name}", "install what it needs, or use another model"):
            model_class = getattr(transformers, name)
        if model_class.config_class is config.sub_configs.get("text_config"):
            config = config.get_text_config()
        return cls(model_class, config)

    @classmethod
    def own(cls, fields: dict[str, Any], folder: Path) -> Architecture:
        """Runs the checkpoint's code."""
        names = fields["auto_map"]
        with explained("import the model's own code", "check that it suits this transformers"):
            model_class = get_class_from_dynamic_module(names[_OWN_MODEL], folder)
            config_class: Any = (
                get_class_from_dynamic_module(names["AutoConfig"], folder)
                if "AutoConfig" in names
                else transformers.CONFIG_MAPPING[fields["model_type"]]
            )
        with _config_file(fields) as path:
            return cls(model_class, config_class.from_pretrained(path))

    @property
    def text(self) -> Any:
        """The language model's config, which a multimodal model keeps inside its own."""
        return self.config.get_text_config(decoder=True)

    @property
    def vocab_size(self) -> int:
        return convert(
            getattr(self.text, "vocab_size", None), Count, f"{SOURCE}'s vocab_size", REMEDY
        )

    @property
    def max_positions(self) -> int:
        limits = (getattr(self.text, field, None) for field in _POSITION_FIELDS)
        return next((n for n in limits if isinstance(n, int) and n > 0), _DEFAULT_POSITIONS)

    @property
    def overflows_float16(self) -> bool:
        return str(self.text.model_type).startswith(("gemma2", "gemma3", "gemma4"))

    @property
    def rope_switch(self) -> int | None:
        """LongRoPE turns every key differently once a sequence is longer than this."""
        rope = getattr(self.text, "rope_parameters", None) or {}
        switches = rope.get("rope_type") == "longrope"
        return rope.get("original_max_position_embeddings") if switches else None

    def skeleton(self, dtype: torch.dtype) -> Any:
        """The model on the meta device, with its own attention."""
        config = copy.deepcopy(self.config)
        with explained("build the model", REMEDY), torch.device("meta"):
            module = self.model_class._from_config(config, dtype=dtype, attn_implementation="eager")
        return module.eval()

    def load(self, tensors: dict[str, torch.Tensor], dtype: torch.dtype) -> tuple[Any, Any]:
        """The model on the CPU, and transformers' report of the tensors that did not fit it."""
        logging.disable_progress_bar()  # type: ignore[no-untyped-call]
        with explained("load the weights", MISMATCH):
            module, report = self.model_class.from_pretrained(
                None,
                state_dict=tensors,
                config=self.config,
                generation_config=transformers.GenerationConfig(),  # type: ignore[no-untyped-call]
                dtype=dtype,
                local_files_only=True,
                trust_remote_code=False,  # Here it would only admit a custom `generate`.
                use_kernels=False,  # They are code from the hub.
                ignore_mismatched_sizes=True,
                output_loading_info=True,
            )
        return module.requires_grad_(False), report


def has_own_code(fields: dict[str, Any]) -> bool:
    return isinstance(names := fields.get("auto_map"), dict) and _OWN_MODEL in names


def _class_name(fields: dict[str, Any]) -> str:
    named = architectures(fields)
    kind = str(fields.get("model_type"))
    usual = [table[kind] for table in _GENERATORS if kind in table]
    if usual and any(x.architecture in named and x.model_type != kind for x in FAMILIES):
        named = [name for name in named if name in usual]  # As in `find_family`, the type decides.
    return str([*named, *usual, kind][0])


@contextmanager
def _config_file(fields: dict[str, Any]) -> Iterator[Path]:
    """Overrides given as keywords would miss the fields that transformers derives from them."""
    fields = _translated({key: value for key, value in fields.items() if key != OVERRIDE})
    with TemporaryDirectory() as folder, explained("read the model's config.json", REMEDY):
        path = Path(folder, "config.json")
        path.write_text(json.dumps(fields))
        yield path


def _translated(value: Any) -> Any:
    """Drops the unsafe fields, and folds in YaRN's `attn_factor`, which transformers lacks."""
    if isinstance(value, list):
        return [_translated(item) for item in value]
    if not isinstance(value, dict):
        return value
    fields = {k: _translated(v) for k, v in value.items() if not _UNSAFE_FIELD.fullmatch(k)}
    if fields.get("rope_type", fields.get("type")) == "yarn" and fields.get("attn_factor"):
        # The length has no part in the amplitude, and may be given elsewhere.
        given = {k: v for k, v in fields.items() if v is not None}
        given["original_max_position_embeddings"] = 1
        yarn = convert(given, ROPE_TYPES["yarn"], "The model's RoPE scaling", REMEDY)
        fields["attention_factor"] = yarn.amplitude()
    return fields
