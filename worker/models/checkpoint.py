"""A model's files, checked and described before any weight is loaded."""

from __future__ import annotations

import hashlib
import json
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import msgspec
import torch

from tailrace.kernels.interface.state import State
from tailrace.protocol.errors import SetupError
from tailrace.protocol.jobs import ModelTask
from tailrace.worker.models.config.encoder import ENCODERS, BertConfig
from tailrace.worker.models.config.generation import GenerationConfig, listed
from tailrace.worker.models.config.model import (
    ModelConfig,
    NotNative,
    UnknownArchitecture,
    architectures,
    native_config,
    unsupported_field,
)
from tailrace.worker.models.config.parallel import config_share
from tailrace.worker.models.config.pooling import Dense, PoolingConfig
from tailrace.worker.models.families import FAMILIES, Family, find_family
from tailrace.worker.models.gguf.files import locate
from tailrace.worker.models.layers.builder import HEAD, Builder, embedding_name
from tailrace.worker.models.layers.headless import HeadlessBuilder
from tailrace.worker.models.quantization import methods
from tailrace.worker.models.source import FolderSource, Source
from tailrace.worker.models.weights.reader import UnusedTensors, Weights

if TYPE_CHECKING:
    from tailrace.worker.models.transformers.architecture import Architecture

ConfigCheck = Callable[["ModelConfig | Architecture"], None]
"""May refuse a model by its native config, or by the classes that transformers has for it."""

# How the names of the architectures end whose hidden states can be pooled.
_POOLED = ("Model", "ForCausalLM", "ForMaskedLM", "ForPreTraining", "ForSequenceClassification")
# The families that the first release ran natively, and so never with a checkpoint's own code.
_ALWAYS_NATIVE = (
    *("GptOss", "Idefics3", "Llama", "Mistral", "Qwen2", "Qwen3", "Qwen3_5", "Qwen3_5Moe"),
    *("Qwen3Moe", "Qwen3Next", "SmolVLM", "Zaya"),
)


@dataclass(frozen=True, kw_only=True)
class Checkpoint(ABC):
    """A config and weights, and what can be known of its model without loading it."""

    source: Source
    fields: dict[str, Any]  # Of config.json, with the overrides.
    weights: Weights
    unused: UnusedTensors
    dtype: torch.dtype  # As stored.
    vocab_size: int
    max_positions: int
    generation: GenerationConfig
    code: tuple[str, ...] = ()  # The hash of its own Python files, if they run.
    unrun_code: tuple[str, ...] = ()  # The same, if they would have run in an earlier release.
    pooling: PoolingConfig | None = None  # Unless it generates.
    stage_weights: dict[str, Weights] = field(default_factory=dict)  # By `Dense.folder`.

    @staticmethod
    def open(
        model: str,
        revision: str | None = None,
        overrides: dict[str, Any] | None = None,
        trust_remote_code: bool = False,
        check_config: ConfigCheck = lambda config: None,
        native: bool = True,
    ) -> Checkpoint:
        """`model` is a folder or a hub name. `overrides` replace fields of config.json.

        `check_config` is called before anything but the config is downloaded. Unless it may be
        `native`, the model runs through transformers.
        """
        arguments = model, revision, overrides, trust_remote_code, check_config, native
        return Checkpoint.describe(*arguments).downloaded()

    @staticmethod
    def describe(
        model: str,
        revision: str | None = None,
        overrides: dict[str, Any] | None = None,
        trust_remote_code: bool = False,
        check_config: ConfigCheck = lambda config: None,
        native: bool = True,
        folder_source: type[FolderSource] = FolderSource,
    ) -> Checkpoint:
        """As `open`, but weights that are on the hub stay there. Only their headers are read."""
        source = open_source(model, revision, overrides or {}, folder_source)
        methods.parse(methods.in_config(source.fields))  # Refuses before any download.
        if pooling := source.pooling():
            return _open_pooling(source, pooling, check_config, native)
        through = partial(_open_through_transformers, source, trust_remote_code, check_config)
        if not native:
            return through("--model-impl asks for it")
        if (family := find_family(source.fields)) is None:
            return through("The architecture has no native file")
        try:
            config = native_config(family.config, source.written, overrides or {})
        except NotNative as error:
            with suppress(UnknownArchitecture):
                return through(f"{str(error).partition('; ')[0]} by the native file")
            raise
        check_config(config)
        limits = config.vocab_size, config.max_positions
        described = _described(source, source.weights(native=True), *limits, config.eos_token_id)
        if trust_remote_code and family.architecture.partition("For")[0] not in _ALWAYS_NATIVE:
            described["unrun_code"] = _own_code(source)
        return NativeCheckpoint(family=family, config=config, **described)

    @property
    def is_remote(self) -> bool:
        files = self.weights.files
        return any(map(files.folder.is_remote, files.paths))

    def downloaded(self) -> Self:
        """What samples had to decide is decided again, from the whole files."""
        was_remote = self.is_remote
        self.source.download()
        if not was_remote:
            return self
        weights = self.source.weights(native=isinstance(self, NativeCheckpoint))
        unused = UnusedTensors(weights, self.source.written, self.fields)
        return replace(self, weights=weights, unused=unused)

    @cached_property
    def fingerprint(self) -> str:
        """Of the config, samples of the weights, and any code that runs."""
        return self._fingerprint(self.code)

    @property
    def pool_fingerprint(self) -> str:
        """Its part of a pool's id, which must not change when a model gains a native file."""
        return self._fingerprint(self.unrun_code) if self.unrun_code else self.fingerprint

    def _fingerprint(self, code: tuple[str, ...]) -> str:
        side = [self.weights.side_scheme] if self.weights.side_scheme else []
        identity = [self.fields, self.weights.files.digest(), *code, *side]
        if self.pooling is not None:
            stages = (weights.files.digest() for weights in self.stage_weights.values())
            identity += [msgspec.to_builtins(self.pooling), *stages]
        return hashlib.sha256(json.dumps(identity, sort_keys=True).encode()).hexdigest()[:32]

    @property
    @abstractmethod
    def description(self) -> ModelConfig | Architecture:
        """What a `ConfigCheck` was given."""

    @abstractmethod
    def rank_shapes(self, ranks: int) -> list[State]:
        """The state that each rank's back end keeps, for a number that passed `check_size`."""

    @property
    def task(self) -> ModelTask:
        return "generate" if self.pooling is None else self.pooling.task

    @property
    def pools_last_token(self) -> bool:
        """Whether a result comes from the one row that a language model would sample from."""
        modes = self.pooling.modes if self.pooling else ()
        return isinstance(self, NativeCheckpoint) and modes == ("lasttoken",)

    @property
    def widths(self) -> list[int]:
        """See `PoolingConfig.widths`."""
        assert self.pooling is not None
        assert isinstance(self.description, ModelConfig)
        return self.pooling.widths(self.description.hidden_size)

    @property
    def dimensions(self) -> int:
        """Of a pooling model's results."""
        assert self.pooling is not None
        return min(self.widths[-1], self.pooling.dimensions or self.widths[-1])

    @property
    def folder(self) -> Path:
        return self.source.path

    @property
    def stop_ids(self) -> frozenset[int]:
        return self.generation.stop_ids

    @property
    def shapes(self) -> list[State]:
        return self.rank_shapes(1)

    @property
    def counts(self) -> dict[str, int]:
        """The parameters in each tensor."""
        return self.weights.parameters

    @property
    def parameters(self) -> int:
        return sum(self.counts.values())


@dataclass(frozen=True, kw_only=True)
class NativeCheckpoint(Checkpoint):
    """A checkpoint that one of our own families runs."""

    family: Family
    config: ModelConfig

    @property
    def description(self) -> ModelConfig:
        return self.config

    def rank_shapes(self, ranks: int) -> list[State]:
        return config_share(self.config, ranks).state

    @property
    def builder_type(self) -> type[Builder]:
        return Builder if self.pooling is None else HeadlessBuilder

    @cached_property
    def shared_table(self) -> str | None:
        """The tensor that is both embedding and head. Writers keep either name for it, or both.

        A head that training has changed is a table of its own, whatever the config says.
        """
        weights, embedding = self.weights, embedding_name(self.weights)
        if not self.config.tie_word_embeddings:
            return None
        if HEAD not in weights.stored:
            return embedding
        if embedding not in weights.stored:
            return HEAD
        return embedding if weights.are_equal(embedding, HEAD) else None

    @property
    def counts(self) -> dict[str, int]:
        """Tied embeddings count once, though some checkpoints store them twice."""
        counts = self.weights.parameters
        if self.shared_table not in (None, HEAD):
            counts.pop(HEAD, None)
        return counts


@dataclass(frozen=True, kw_only=True)
class EncoderCheckpoint(Checkpoint):
    """A checkpoint of BERT or one of its descendants."""

    config: BertConfig

    @property
    def description(self) -> BertConfig:
        return self.config

    def rank_shapes(self, ranks: int) -> list[State]:
        return []


@dataclass(frozen=True, kw_only=True)
class TransformersCheckpoint(Checkpoint):
    """A checkpoint that runs through transformers' model code."""

    architecture: Architecture
    reason: str  # Why it does not run natively.

    @property
    def description(self) -> Architecture:
        return self.architecture

    def rank_shapes(self, ranks: int) -> list[State]:
        """As on a GPU, whose back end is the only one that is chosen by them."""
        from tailrace.worker.models.transformers.batching import examine

        return examine(self.architecture).gpu_state


def open_source(
    model: str,
    revision: str | None,
    overrides: dict[str, Any],
    folder_source: type[FolderSource] = FolderSource,
) -> Source:
    folder, name = locate(model, revision)
    if name is None:
        return folder_source(folder, overrides)
    from tailrace.worker.models.gguf.source import GgufSource

    return GgufSource(folder, name, overrides)


def _described(
    source: Source,
    weights: Weights,
    vocab_size: int,
    max_positions: int,
    eos: int | list[int] | None,
) -> dict[str, Any]:
    """The fields that every `Checkpoint` has."""
    return {
        "source": source,
        "fields": source.fields,
        "weights": weights,
        "unused": UnusedTensors(weights, source.written, source.fields),
        "dtype": weights.dtype,
        "vocab_size": vocab_size,
        "max_positions": max_positions,
        "generation": source.generation(listed(eos), vocab_size),
    }


def _open_pooling(
    source: Source, pooling: PoolingConfig, check_config: ConfigCheck, native: bool
) -> Checkpoint:
    if not native:
        raise SetupError("Embeddings and rerankers run only natively; leave out --model-impl")
    family, config = _pooled_config(source)
    if pooling.task == "rerank" and (scores := pooling.widths(config.hidden_size)[-1]) != 1:
        raise SetupError(f"This reranker gives {scores} scores for a pair; use one that gives one")
    check_config(config)
    limits = config.vocab_size, min(config.max_positions, pooling.max_length)
    described = _described(source, source.weights(native=family is not None), *limits, None)
    folders = [x.folder for x in pooling.stages if isinstance(x, Dense) and x.folder]
    described |= {
        "pooling": pooling,
        "stage_weights": {x: source.stage_weights(x) for x in folders},
    }
    if isinstance(config, BertConfig):
        return EncoderCheckpoint(config=config, **described)
    assert family is not None
    return NativeCheckpoint(family=family, config=config, **described)


def _pooled_config(source: Source) -> tuple[Family | None, ModelConfig]:
    """An encoder has no family."""
    fields, model_type = source.fields, str(source.fields.get("model_type"))
    family = next((x for x in FAMILIES if x.model_type == model_type), None)
    if (kind := family.config if family else ENCODERS.get(model_type)) is None:
        raise SetupError(
            f"Tailrace cannot embed or rerank with a model of type {model_type}; use one of "
            f"{', '.join(ENCODERS)}, or a language model that runs natively"
        )
    if own := (fields.get("auto_map") or {}).get("AutoModel"):
        raise SetupError(
            f"This model's hidden states come from code of its own, {own}, which Tailrace does "
            "not run for embeddings or scores; use a model that needs none"
        )
    for name in architectures(fields):
        if not name.endswith(_POOLED):
            raise SetupError(
                f"Tailrace cannot apply the head of a {name}; use a model that embeds or reranks"
            )
    config = native_config(kind, source.written, source.overrides)
    if cap := getattr(config, "final_logit_softcapping", None):
        raise unsupported_field(
            "final_logit_softcapping", cap, "set it to null with --hf-overrides"
        )
    return family, config


def _own_code(source: Source) -> tuple[str, ...]:
    from tailrace.worker.models.transformers.architecture import has_own_code

    return (source.code(),) if has_own_code(source.original_spelling) else ()


def _open_through_transformers(
    source: Source, trust_remote_code: bool, check_config: ConfigCheck, reason: str
) -> TransformersCheckpoint:
    from tailrace.worker.models.transformers.architecture import Architecture

    fields, code = source.original_spelling, _own_code(source) if trust_remote_code else ()
    architecture = Architecture.own(fields, source.path) if code else Architecture.built_in(fields)
    check_config(architecture)
    configs = (architecture.config, architecture.text)
    eos = [token for config in configs for token in listed(getattr(config, "eos_token_id", None))]
    limits = architecture.vocab_size, architecture.max_positions
    described = _described(source, source.weights(native=False), *limits, eos)
    return TransformersCheckpoint(architecture=architecture, reason=reason, code=code, **described)
