"""The format of `--key-file`. No message quotes a value, since any might be a misplaced secret."""

from __future__ import annotations

import contextlib
import hashlib
import re
import stat
import tomllib
from collections.abc import Callable, Collection
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, get_args

from tailrace.gateway.settings import parse_size
from tailrace.protocol.errors import SetupError
from tailrace.protocol.tenants import ANONYMOUS, INBOX, KeyLimits, Role, Tenant

_NAME = re.compile(r"[\w.@+-]{1,64}")
_TAKEN = re.compile(rf"{ANONYMOUS.name}|{INBOX.name}|unknown|key-[0-9a-f]{{8}}")
_WORD = re.compile(r"[A-Za-z_-]{1,24}(256)?")  # A misspelt field, as opposed to a secret.
_LARGEST = 10**15  # Lua counts in doubles.


@dataclass(frozen=True)
class KeyEntry:
    """One table of a key file. Its tenant has no owner yet, because Redis decides that."""

    tenant: Tenant
    sha256: str
    digest: str | None  # As `digest_of` gives it. Only the secret itself can tell.


def sha256_of(secret: str) -> str:
    return hashlib.sha256(secret.encode(errors="surrogateescape")).hexdigest()


def digest_of(secret: str) -> str:
    """The owner of what is stored with this secret as an `--api-key`."""
    return sha256_of(f"tailrace api key:{secret}")


def _text(pattern: str) -> Callable[[Any], bool]:
    return lambda value: isinstance(value, str) and bool(re.fullmatch(pattern, value))


def _is_count(value: object) -> bool:
    return type(value) is int and 1 <= value <= _LARGEST


def _is_size(value: object) -> bool:
    with contextlib.suppress(ValueError):
        return _is_count(parse_size(str(value)))
    return False


def _is_names(value: object) -> bool:
    return isinstance(value, list) and all(map(_text(r"\S.*"), value))


_COUNT = (_is_count, "a whole number, 1 or more; leave it out for no limit")
_FIELDS: dict[str, tuple[Callable[[Any], bool], str]] = {
    "key": (_text("[!-~]+"), "a string of printable ASCII with no space"),
    "sha256": (_text("[0-9A-Fa-f]{64}"), "a string of 64 hexadecimal digits"),
    "role": (_text("|".join(get_args(Role))), '"user", "monitor" or "admin"'),
    "models": (_is_names, 'a list of names, such as ["m"]'),
    "requests_per_minute": _COUNT,
    "tokens_per_minute": _COUNT,
    "concurrency": _COUNT,
    "storage": (_is_size, 'a size such as "1GiB" or "500MB"'),
}


def read_key_file(path: Path) -> bytes:
    try:
        if not stat.S_ISREG(path.stat().st_mode):  # A pipe would be empty the second time.
            raise SetupError(f"The key file {path} is not a regular file")
        return path.read_bytes()
    except OSError as error:
        raise SetupError(f"Cannot read the key file {path}: {error.strerror}") from None


def parse_key_file(path: Path, content: bytes, api_keys: Collection[str]) -> dict[str, KeyEntry]:
    """The entries, by their `sha256`. Raises `SetupError`."""
    try:
        return _entries(tomllib.loads(content.decode("utf-8-sig")), api_keys)
    except UnicodeDecodeError:
        problem = "it is not UTF-8 text; save it as that"
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        # tomllib may quote the file. Its reason comes before that, and the place after.
        reason = re.split(r"""[('"]""", str(error))[0].strip()
        place = re.search(r" \(at [\w ,]+\)$", str(error))
        problem = f"it is not valid TOML: {reason}{place[0] if place else ''}"
    except ValueError as error:
        problem = str(error)
    raise SetupError(f"Cannot use the key file {path}: {problem}")


def _entries(tables: dict[str, Any], api_keys: Collection[str]) -> dict[str, KeyEntry]:
    holders = {sha256_of(key.strip()): "an --api-key" for key in api_keys}
    entries = {}
    for number, (name, table) in enumerate(tables.items(), 1):
        if not isinstance(table, dict):
            raise ValueError("every field belongs under a key's name, as in [search]")
        if not _NAME.fullmatch(name):
            raise ValueError(f"the name of key {number} must be 1 to 64 letters, digits or ._-@+")
        if _TAKEN.fullmatch(name):
            raise ValueError(f"the name [{name}] is reserved; choose another")
        entry = _entry(name, table)
        if holder := holders.get(entry.sha256):
            raise ValueError(f"[{name}] has the same secret as {holder}; keep only one of them")
        holders[entry.sha256] = f"[{name}]"
        entries[entry.sha256] = entry
    return entries


def _entry(name: str, table: dict[str, Any]) -> KeyEntry:
    for field, value in table.items():
        if field not in _FIELDS:
            shown = f" '{field}'" if _WORD.fullmatch(field) else ""
            hint = "; put a name with a dot in quotes" if isinstance(value, dict) else ""
            known = ", ".join(_FIELDS)
            raise ValueError(f"[{name}] has an unknown field{shown}; the fields are {known}{hint}")
        is_valid, expected = _FIELDS[field]
        if not is_valid(value):
            raise ValueError(f"'{field}' of [{name}] must be {expected}")
    if ("key" in table) == ("sha256" in table):
        raise ValueError(f"[{name}] needs either 'key' or 'sha256', and not both")
    secret = table.get("key")
    sha256 = sha256_of(secret) if secret else table["sha256"].lower()
    if sha256 == sha256_of(""):
        raise ValueError(f"'sha256' of [{name}] is that of an empty secret")

    limits = {limit.name: table.get(limit.name, 0) for limit in fields(KeyLimits)}
    tenant = Tenant(
        owner="",
        name=name,
        role=table.get("role", "user"),
        models=frozenset(table["models"]) if "models" in table else None,
        limits=KeyLimits(**limits | {"storage": parse_size(str(limits["storage"]))}),
    )
    return KeyEntry(tenant, sha256, secret and digest_of(secret))
