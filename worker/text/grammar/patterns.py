"""A JSON Schema's `pattern` and `format`, as regular expressions that llguidance can compile.

Schemas speak JavaScript's dialect and llguidance Rust's, which has no look-around.
"""

from __future__ import annotations

import re

_HEX = "[0-9a-fA-F]"
_OCTET = "(?:25[0-5]|2[0-4][0-9]|1[0-9][0-9]|[1-9]?[0-9])"
_IPV4 = rf"(?:{_OCTET}\.){{3}}{_OCTET}"
_GROUP = f"{_HEX}{{1,4}}"
_IPV6 = "(?:{})".format(
    "|".join(
        [f"(?:{_GROUP}:){{7}}{_GROUP}", f"(?:{_GROUP}:){{1,7}}:", f":(?::{_GROUP}){{1,7}}", "::"]
        + [f"(?:{_GROUP}:){{{n}}}(?::{_GROUP}){{1,{7 - n}}}" for n in range(1, 7)]
    )
)
_IPV4_PREFIX = f"{_IPV4}/(?:3[0-2]|[12]?[0-9])"
_IPV6_PREFIX = f"{_IPV6}/(?:12[0-8]|1[01][0-9]|[1-9]?[0-9])"
_YEAR = "(?:[1-9][0-9]{3}|0[1-9][0-9]{2}|00[1-9][0-9]|000[1-9])"
_FOURTH = "(?:0[48]|[2468][048]|[13579][26])"
_DATE = (
    f"(?:{_YEAR}-(?:(?:0[13578]|1[02])-31|(?:0[13-9]|1[0-2])-(?:29|30)"
    "|(?:0[1-9]|1[0-2])-(?:0[1-9]|1[0-9]|2[0-8]))"
    f"|(?:[0-9]{{2}}{_FOURTH}|{_FOURTH}00)-02-29)"
)
_TIME = (
    r"(?:[01][0-9]|2[0-3]):[0-5][0-9]:[0-5][0-9](?:\.[0-9]+)?"
    "(?:Z|[+-](?:[01][0-9]|2[0-3]):[0-5][0-9])"
)
_POINTER = "(?:/(?:[^/~]|~[01])*)*"


def _uuid(version: str, variant: str) -> str:
    return f"{_HEX}{{8}}-{_HEX}{{4}}-{version}{_HEX}{{3}}-{variant}{_HEX}{{3}}-{_HEX}{{12}}"


def _base64(digit: str) -> str:
    return f"(?:{digit}{{4}})*(?:{digit}{{2}}==|{digit}{{3}}=)?"


FORMAT_PATTERNS = {
    # llguidance has these three, but allows 29 February in any year, and a 60th second.
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "uuid": _uuid(_HEX, _HEX),
    **{f"uuid{version}": _uuid(version, "[89abAB]") for version in "1345678"},
    "base64": _base64("[A-Za-z0-9+/]"),
    "base64url": _base64("[A-Za-z0-9_-]"),
    "fraction": r"-?[0-9]+(?:/[1-9][0-9]*|\.[0-9]+)?",
    "json-pointer": _POINTER,
    "relative-json-pointer": f"(?:0|[1-9][0-9]*)(?:#|{_POINTER})",
    "ipvanyaddress": f"{_IPV4}|{_IPV6}",
    **dict.fromkeys(["ipv4interface", "ipv4network"], _IPV4_PREFIX),
    **dict.fromkeys(["ipv6interface", "ipv6network"], _IPV6_PREFIX),
    **dict.fromkeys(["ipvanyinterface", "ipvanynetwork"], f"{_IPV4_PREFIX}|{_IPV6_PREFIX}"),
}
"""For a whole string. A network's also lets the host's bits be set, which is not valid."""

_TOKEN = re.compile(
    r"\\[pPux]\{[^{}]*\}|\\.|\[\^?(?:\[:\w+:\]|\\.|[^\\\]])*+\]?|\{\d+(?:,\d*)?\}|.", re.DOTALL
)
_IN_CLASS = re.compile(r"\[:\w+:\]|\\.|\[", re.DOTALL)
_RESPELT = {"[^]": r"[\s\S]", "{": r"\{", "[": r"\[", r"\0": r"\x00"}

_DECIMAL = "^(?!^[-+.]*$)"  # How pydantic 2.12 starts the pattern of a `Decimal`.
_DECIMAL_LENGTH = re.compile(r"\(\?=\[\\d\.\]\{1,(\d{1,2})\}0\*\$\)(\\d\*\\\.\\d\*)?")
_NO_STRAY_DOT = r"^(?!\.)(?!.*\.\.)"  # How early releases of zod 4 start that of an email address.
_DURATION = (  # zod 4's.
    r"^P(?:(\d+W)|(?!.*W)(?=\d|T\d)(\d+Y)?(\d+M)?(\d+D)?(T(?=\d)(\d+H)?(\d+M)?(\d+([.,]\d+)?S)?)?)$"
)


def translate(pattern: str) -> list[str]:
    """Patterns whose common matches all match this one. Some may still fail to compile."""
    if pattern == _DURATION:
        return [re.sub(r"\(\?[=!][^)]*\)", "", pattern), r"^PT?\d", "[^T]$"]
    if pattern.startswith(_DECIMAL):
        return [f"^{_DECIMAL_LENGTH.sub(_digits, pattern.removeprefix(_DECIMAL))}$", r"\d"]
    if pattern.startswith(_NO_STRAY_DOT):
        return ["^" + pattern.removeprefix(_NO_STRAY_DOT), r"^(?:[^.]+\.?)*$"]
    return _split_lookaheads([_respell(token) for token in _TOKEN.findall(pattern)])


def _digits(lookahead: re.Match[str]) -> str:
    if not lookahead[2]:
        return ""  # The places on each side of the point are bounded, and so is their sum.
    most = int(lookahead[1]) - 1
    return "(?:{})".format("|".join(rf"\d{{{n}}}\.\d{{0,{most - n}}}" for n in range(most + 1)))


def _respell(token: str) -> str:
    if token in _RESPELT:
        return _RESPELT[token]
    if token.startswith("[") and not token.startswith("[:"):
        return "[" + _IN_CLASS.sub(lambda found: _respell(found[0]), token[1:])
    is_needless = token.startswith("\\") and (not token.isascii() or token[1:] in ("<", ">"))
    return token[1:] if is_needless else token


def _split_lookaheads(tokens: list[str]) -> list[str]:
    """`^(?=A)B` matches what both `^A` and `^B` do."""
    patterns, start, depth = [], 1, 0
    for index, token in enumerate(tokens):
        depth += (token == "(") - (token == ")")
        if tokens[0] != "^" or (token == "|" and not depth):
            return ["".join(tokens)]
        if token == ")" and not depth and tokens[start : start + 3] == ["(", "?", "="]:
            patterns.append(f"^(?:{''.join(tokens[start + 3 : index])})")
            start = index + 1
    return ["".join(tokens[:1] + tokens[start:]), *patterns]
