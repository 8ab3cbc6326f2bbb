"""Fetches a model from the Hugging Face Hub, or finds it in the Hub's cache."""

import glob
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub import errors
from huggingface_hub.utils.tqdm import tqdm

from tailrace.protocol.errors import SetupError
from tailrace.worker.models.quantization.methods import SIDE_FILES
from tailrace.worker.utils.files import summary
from tailrace.worker.utils.tensor_files import INDEX_FILE, SINGLE_FILE, weight_files

_SMALL_FILES = [
    INDEX_FILE,
    *SIDE_FILES,
    "generation_config.json",
    "preprocessor_config.json",
    "processor_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
    "additional_chat_templates/*.jinja",
]


class _NoProgressBar(tqdm):
    """The client draws a bar even when every file is in the cache."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs | {"disable": True})  # type: ignore[no-untyped-call]


def fetch_config(name: str, revision: str | None) -> Path:
    """Returns the snapshot's folder, which so far may hold config.json alone."""
    with _explained(name, revision):
        return Path(huggingface_hub.hf_hub_download(name, "config.json", revision=revision)).parent


def fetch_rest(name: str, folder: Path) -> None:
    """Complete a snapshot. Repositories often hold other formats too, so files go by name."""
    _fetch(name, folder, _SMALL_FILES, tqdm_class=_NoProgressBar)
    _fetch_missing(name, folder, weight_files(folder))
    # With no numbered shards, the index is stale or names only what goes with the single file.
    if not any(folder.glob("*-of-*.safetensors")):
        _fetch_missing(name, folder, [SINGLE_FILE])


def fetch_code(name: str, folder: Path) -> None:
    _fetch(name, folder, ["*.py"], tqdm_class=_NoProgressBar)


def _fetch_missing(name: str, folder: Path, files: list[str]) -> None:
    if missing := [glob.escape(file) for file in files if not (folder / file).exists()]:
        _fetch(name, folder, missing)


def _fetch(name: str, folder: Path, patterns: list[str], **options: Any) -> None:
    commit = folder.name  # Not the branch, which may have moved since the config was read.
    with _explained(name, commit):
        huggingface_hub.snapshot_download(name, revision=commit, allow_patterns=patterns, **options)


@contextmanager
def _explained(name: str, revision: str | None) -> Iterator[None]:
    try:
        yield
    # The Hub's client lets through the errors of whichever transport it used.
    except Exception as error:
        raise SetupError(_explain(error, name, revision)) from error


def _explain(error: Exception, name: str, revision: str | None) -> str:
    match error:
        case errors.HFValidationError():
            return f"{name!r} is neither a folder nor a hub name; give a folder, or OWNER/MODEL"
        case errors.GatedRepoError():
            return (
                f"{name} is gated; accept its terms on its Hugging Face page, and set HF_TOKEN "
                "to a token of that account"
            )
        case errors.RepositoryNotFoundError():
            return (
                f"{name} is neither a folder nor a model on the hub; check the name, and set "
                "HF_TOKEN if the model is private"
            )
        case errors.RevisionNotFoundError():
            return f"{name} has no revision {revision!r}; check --revision"
        case errors.RemoteEntryNotFoundError():
            return f"{name} has no config.json; use a release in transformers' format, not GGUF"
        case errors.LocalEntryNotFoundError():
            return (
                f"{name} is not in the cache, and the hub did not supply it "
                f"({summary(error.__cause__ or error)}); check the name, the network and "
                "HF_HUB_OFFLINE, or give a folder"
            )
        case _:
            return (
                f"Cannot download {name} ({summary(error)}); check the network, and that the "
                "cache (HF_HOME) is writable and has room"
            )
