"""A model's files, checked and described before any weight is loaded."""

from __future__ import annotations

import hashlib
import json
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import torch
from msgspec import Meta, Struct

from tailrace.kernels.state import PagedKV
from tailrace.protocol.errors import SetupError
from tailrace.protocol.jobs import Sampling
from tailrace.worker.models import hub
from tailrace.worker.models.config import Config, refuse_quantised, with_overrides
from tailrace.worker.models.families import Family, find_family
from tailrace.worker.models.files import convert, read_json
from tailrace.worker.models.layers import EMBEDDING, HEAD
from tailrace.worker.models.weights import Weights


@dataclass(frozen=True, kw_only=True)
class Checkpoint:
    folder: Path
    family: Family
    config: Config
    weights: Weights
    dtype: torch.dtype  # As stored.
    stop_ids: frozenset[int]
    sampling_defaults: Sampling
    fingerprint: str  # Equal for the same config and weights, wherever they lie.

    @classmethod
    def open(
        cls, model: str, revision: str | None = None, overrides: dict[str, Any] | None = None
    ) -> Checkpoint:
        """`model` is a folder or a hub name. `overrides` replace fields of config.json."""
        local = _local_folder(model, revision)
        folder = local or hub.fetch_config(model, revision or None)
        fields = with_overrides(read_json(folder / "config.json"), overrides or {})
        family = find_family(fields)
        refuse_quantised(fields)
        config = family.config.parse(fields)
        if local is None:
            hub.fetch_rest(model, folder)
        weights = Weights(folder)
        generation = _Generation.read(folder / "generation_config.json")
        stop_ids = _listed(config.eos_token_id) + _listed(generation.eos_token_id)
        identity = json.dumps([fields, weights.digest()], sort_keys=True)
        return cls(
            folder=folder,
            family=family,
            config=config,
            weights=weights,
            dtype=weights.dtype,
            stop_ids=frozenset(token for token in stop_ids if 0 <= token < config.vocab_size),
            sampling_defaults=generation.sampling(),
            fingerprint=hashlib.sha256(identity.encode()).hexdigest()[:32],
        )

    @property
    def vocab_size(self) -> int:
        return self.config.vocab_size

    @property
    def max_positions(self) -> int:
        return self.config.max_positions

    @property
    def shapes(self) -> list[PagedKV]:
        """The state of each layer."""
        return self.config.state

    @property
    def parameters(self) -> int:
        """Tied embeddings count once, though some checkpoints store them twice."""
        counts = {name: math.prod(entry.shape) for name, entry in self.weights.stored.items()}
        if self.config.tie_word_embeddings and EMBEDDING in counts:
            counts.pop(HEAD, None)
        return sum(counts.values())


class _Generation(Struct):
    eos_token_id: int | list[int] | None = None
    temperature: Annotated[float, Meta(ge=0)] | None = None
    top_k: int | None = None
    top_p: Annotated[float, Meta(ge=0, le=1)] | None = None
    min_p: Annotated[float, Meta(ge=0, le=1)] | None = None
    repetition_penalty: Annotated[float, Meta(gt=0)] | None = None

    @classmethod
    def read(cls, path: Path) -> _Generation:
        if not path.exists():
            return cls()
        return convert(read_json(path), cls, str(path), "correct the file")

    def sampling(self) -> Sampling:
        return Sampling(
            temperature=self.temperature,
            top_k=None if self.top_k is None else max(self.top_k, 0),  # Some write -1 for none.
            top_p=self.top_p,
            min_p=self.min_p,
            repetition_penalty=self.repetition_penalty,
        )


def _listed(ids: int | list[int] | None) -> list[int]:
    return [ids] if isinstance(ids, int) else ids or []


def _local_folder(model: str, revision: str | None) -> Path | None:
    """`None` if `model` can only be a hub name."""
    try:
        path = Path(model).expanduser()
        is_folder = bool(model) and path.is_dir()
        is_path = path.is_file() or model.startswith(("/", ".", "~"))
        has_config = is_folder and (path / "config.json").exists()
    except (OSError, RuntimeError) as error:
        raise SetupError(f"Cannot open {model}: {error}; check the path") from error
    if not is_folder and not is_path:
        return None
    if not has_config:
        raise SetupError(
            f"{model} is not a folder with a config.json; give the folder that holds the "
            "model's config and safetensors files, or a hub name"
        )
    if revision:
        raise SetupError(f"{model} is a folder, which has no revisions; leave out --revision")
    return path.resolve()
