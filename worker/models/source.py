"""Where a model's config, tokenizer and tensors come from, whatever the format of its files."""

from __future__ import annotations

import hashlib
from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any

from tailrace.worker.models.config.generation import GenerationConfig
from tailrace.worker.models.config.model import (
    language_fields,
    unsupported_field,
    with_overrides,
)
from tailrace.worker.models.config.pooling import PoolingConfig, read_pooling
from tailrace.worker.models.quantization import methods
from tailrace.worker.models.weights.assumed import AssumedWeights
from tailrace.worker.models.weights.formats import FORMATS, SAFETENSORS, weight_files
from tailrace.worker.models.weights.hub import CONFIG, HubCommit
from tailrace.worker.models.weights.reader import Weights
from tailrace.worker.text.templates.template import TemplateSources
from tailrace.worker.text.tokenizer.tokenizer import Tokenizer
from tailrace.worker.utils.files import Folder, read_json


class Source(ABC):
    """A model's files, in transformers' terms. Those on the hub are fetched when first needed."""

    def __init__(self, path: Path, written: dict[str, Any], overrides: dict[str, Any]) -> None:
        self.path = path  # Opens the same model again, once its weights are here.
        self.written = written  # As in config.json.
        self.overrides = overrides
        self.fields = with_overrides(written, overrides)

    @property
    def original_spelling(self) -> dict[str, Any]:
        """`fields`, with RoPE as written unless overridden: some models spell it their own way."""
        if with_overrides({}, self.overrides)["rope_parameters"]:
            return self.fields
        return self.written | {key: self.fields[key] for key in self.overrides.keys() & self.fields}

    @abstractmethod
    def weights(self, native: bool) -> Weights:
        """From their headers, so none is downloaded. `native` is for a family of our own."""

    @abstractmethod
    def download(self) -> None:
        """The files of the weights, if they are on the hub."""

    @abstractmethod
    def generation(self, eos: list[int], vocab_size: int) -> GenerationConfig:
        """`eos` are the end tokens that the config names."""

    @abstractmethod
    def tokenizer(self) -> Tokenizer: ...

    @abstractmethod
    def templates(self) -> Path | TemplateSources:
        """For `ChatTemplate.load`."""

    def pooling(self) -> PoolingConfig | None:
        """Nothing for a model that generates."""
        return None

    def stage_weights(self, folder: str) -> Weights:
        """Those of one of the stages that `pooling` names."""
        raise NotImplementedError

    def code(self) -> str:
        """Fetches the checkpoint's Python files, and returns their hash."""
        return ""


class FolderSource(Source):
    """A folder as transformers saves it, which for a hub model may so far hold config.json only."""

    def __init__(self, folder: Folder, overrides: dict[str, Any]) -> None:
        super().__init__(folder.path, read_json(folder.path / CONFIG), overrides)
        self._folder = folder
        named = self.fields.get("transformers_weights")
        if named not in (None, SAFETENSORS.single, SAFETENSORS.index):
            remedy = f"name the weights {SAFETENSORS.single} or {SAFETENSORS.index}"
            raise unsupported_field(
                "transformers_weights", named, f"{remedy}, and remove the field"
            )

    def weights(self, native: bool) -> Weights:
        if isinstance(self._folder, HubCommit):
            self._folder.fetch_small_files()
        return Weights.open(self._folder, methods.in_config(self.fields), rename=native)

    def download(self) -> None:
        self._folder.fetch(weight_files(self._folder)[1])

    def generation(self, eos: list[int], vocab_size: int) -> GenerationConfig:
        flat = language_fields(self.fields) | self.fields
        return GenerationConfig.read(self.path, flat, self.overrides, eos, vocab_size)

    def tokenizer(self) -> Tokenizer:
        return Tokenizer.load(self.path)

    def templates(self) -> Path:
        return self.path

    def pooling(self) -> PoolingConfig | None:
        return read_pooling(self._folder, self.fields)

    def stage_weights(self, folder: str) -> Weights:
        names = (f"{folder}/{form.single}" for form in FORMATS)
        self._folder.fetch([*filter(self._folder.has, names)][:1])
        return Weights.open(self.path / folder, rename=False)

    def code(self) -> str:
        if isinstance(self._folder, HubCommit):
            self._folder.fetch_code()
        files = sorted(self.path.glob("*.py"))
        return hashlib.sha256(b"".join(path.read_bytes() for path in files)).hexdigest()


class AssumedSource(FolderSource):
    """A folder with no weights, whose model can still be built as a trial."""

    def weights(self, native: bool) -> Weights:
        return AssumedWeights(self._folder, self.fields, rename=native)
