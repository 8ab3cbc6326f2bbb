import hashlib
import os
from pathlib import Path

import pytest

from tailrace.gateway.http.access import check_settings
from tailrace.gateway.http.key_file import parse_key_file
from tailrace.gateway.settings import GatewaySettings
from tailrace.protocol.errors import SetupError
from tailrace.protocol.tenants import KeyLimits, Tenant

SECRET = "sk-1-hush"
SHA256 = hashlib.sha256(SECRET.encode()).hexdigest()
ENTRY = f'[search]\nkey = "{SECRET}"\n'
FULL = f"""{ENTRY}role = "monitor"  # Équipe
models = ["m"]
requests_per_minute = 600
tokens_per_minute = 200_000
concurrency = 16
storage = "1GiB"

["ann@example.org"]
sha256 = "{"AB" * 32}"
"""


def parse(content):
    return parse_key_file(Path("keys.toml"), content, ["flag"])


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n")])
def test_every_field_is_read_as_editors_save_it(encoding, newline):
    entries = parse(FULL.replace("\n", newline).encode(encoding))
    limits = KeyLimits(
        requests_per_minute=600, tokens_per_minute=200_000, concurrency=16, storage=2**30
    )
    assert {sha256: entry.tenant for sha256, entry in entries.items()} == {
        SHA256: Tenant(owner="", name="search", role="monitor", models={"m"}, limits=limits),
        "ab" * 32: Tenant(owner="", name="ann@example.org", role="user"),
    }


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (f'[search]\nkey = "{SECRET}', "not valid TOML: Unterminated string (at end of document)"),
        (f"[search]\nkey = {SECRET}", "not valid TOML: Invalid value (at line 2, column 7)"),
        (f"[{SECRET}]\n[{SECRET}]", "not valid TOML: Cannot declare (at line 2,"),
        (f'{SECRET} = "search"', "every field belongs under a key's name"),
        (f'[[search]]\nkey = "{SECRET}"', "every field belongs under a key's name"),
        (f'["a\\nb"]\nkey = "{SECRET}"', "the name of key 1 must be"),
        (f'[inbox]\nkey = "{SECRET}"', "[inbox] is reserved"),
        (f'[key-0123abcd]\nkey = "{SECRET}"', "[key-0123abcd] is reserved"),
        (f'[team.search]\nkey = "{SECRET}"', "put a name with a dot in quotes"),
        (f"{ENTRY}concurency = 1", "[search] has an unknown field 'concurency'"),
        (f'[search]\n{SECRET} = "admin"', "[search] has an unknown field;"),
        ("[search]", "[search] needs either 'key' or 'sha256'"),
        (f'{ENTRY}sha256 = "{SHA256}"', "and not both"),
        ('[search]\nkey = ""', "'key' of [search] must be"),
        ("[search]\nkey = 1234", "'key' of [search] must be a string"),
        (f'[search]\nsha256 = "{SECRET}"', "'sha256' of [search] must be"),
        (f'[search]\nsha256 = "{hashlib.sha256().hexdigest()}"', "that of an empty secret"),
        (f'{ENTRY}role = "{SECRET}"', "'role' of [search] must be"),
        (f'{ENTRY}models = "m"', "'models' of [search] must be a list"),
        (f"{ENTRY}concurrency = 0", "'concurrency' of [search] must be"),
        (f"{ENTRY}requests_per_minute = true", "'requests_per_minute' of [search] must be"),
        (f"{ENTRY}tokens_per_minute = 1.5", "'tokens_per_minute' of [search] must be"),
        (f'{ENTRY}storage = "lots"', "'storage' of [search] must be a size"),
        (f'{ENTRY}[ads]\nsha256 = "{SHA256}"', "[ads] has the same secret as [search]"),
        ('[search]\nkey = "flag"', "[search] has the same secret as an --api-key"),
    ],
)
def test_a_mistake_is_named_and_no_secret_is(text, cause):
    with pytest.raises(SetupError, match=r"^Cannot use the key file keys\.toml: .*$") as raised:
        parse(text.encode())
    assert cause in str(raised.value)
    assert "hush" not in str(raised.value)


def test_a_file_that_cannot_be_read_stops_the_start(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    (tmp_path / "wide").write_text(ENTRY, encoding="utf-16")
    for name, cause in (("none", "No such file"), ("pipe", "not a regular"), ("wide", "not UTF-8")):
        with pytest.raises(SetupError, match=cause):
            check_settings(GatewaySettings(key_file=tmp_path / name))
