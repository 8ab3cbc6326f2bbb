"""Awkward values, and ways to put them into JSON and into bytes."""

import copy
import json

_TEXTS = ["", " ", "\0", "\ud800", "\udc00x", "\ufeff", "\u2028", "😀" * 9, "a" * 1025, "\r\n\r\n"]
_TEXTS += ["<|im_end|>", "<tool_call>", "</think>", "{{ 7 }}", "{", "(a*)*b", "data:;base64,AAAA"]
_TEXTS += ["9" * 4400, "٣", "resp_" + "0" * 32, 'start: "a" start', "[a-z]{0,99999}"]
_NUMBERS = [0, -1, 1, 2**31, 2**63, 2**64, -(2**63) - 1, 10**400, 1e308, -1e308, 5e-324, 0.5]
_OTHERS = [None, True, [], {}, [[]], [None], {"": {}}, {"type": None}, {"type": []}]
_DEPTHS = [120, 126, 127, 128, 250]
_BYTES = [b"\xff", b"\xed\xa0\x80", b"\xef\xbb\xbf", b"\xff\xfe", b"\\ud800", b"\\u0000", b"\x1a"]
_BYTES += [b"1e999", b"NaN", b"9" * 5000, b"[" * 1100, b'{"a":' * 600, b"[" * 990 + b"]" * 990]
_BYTES += [b"}, {", b"\r\n", b"\n  ", *(bytes([byte]) for byte in b'{}[]",:\\\n\r\t\0 -')]
_TYPES = ["object", "array", "string", "integer", "number", "boolean", "null"]
_BOUNDS = ["minimum", "maximum", "multipleOf", "minLength", "maxLength", "minItems", "maxItems"]
_OPEN = ["const", "enum", "default", "description", "format", "pattern", "required", "type"]


def awkward(rng):
    value = copy.deepcopy(rng.choice(rng.choice([_TEXTS, _TEXTS, _NUMBERS, _OTHERS])))
    for _ in range(rng.choice(_DEPTHS) if rng.random() < 0.05 else 0):
        value = rng.choice([[value], {"a": value}])
    return value


def json_schema(rng, depth=3):
    """Mostly sound, and with no reference that leads outside it."""
    schema = {"type": rng.choice(["object", rng.choice(_TYPES), rng.sample(_TYPES, 2)])}
    for _ in range(rng.randrange(4)):
        match rng.randrange(7 if depth else 3):
            case 0:
                schema[rng.choice(_BOUNDS)] = rng.choice(_NUMBERS)
            case 1:
                schema[rng.choice(_OPEN)] = awkward(rng)
            case 2:
                schema["$ref"] = rng.choice(["#", "#/$defs/a", "#/properties/a", "#/type"])
            case 3:
                schema[rng.choice(["items", "additionalProperties"])] = json_schema(rng, depth - 1)
            case 4:
                schema[rng.choice(["anyOf", "allOf", "oneOf"])] = [json_schema(rng, depth - 1)] * 2
            case _:
                members = {name: json_schema(rng, depth - 1) for name in rng.sample("ab<é", 2)}
                schema[rng.choice(["properties", "properties", "$defs"])] = members
    return schema


def places(value):
    """Each container with each of its keys."""
    if isinstance(value, dict | list):
        for key in list(value) if isinstance(value, dict) else range(len(value)):
            yield value, key
            yield from places(value[key])


def spoil(value, rng):
    if found := list(places(value)):
        container, key = rng.choice(found)
        container[key] = awkward(rng)


def damage(data, rng):
    data = bytearray(data)
    for _ in range(rng.choice([1, 1, 2, 8])):
        at, start = rng.randrange(len(data) + 1), rng.randrange(len(data) + 1)
        pieces = [b"", rng.choice(_BYTES), rng.randbytes(2), data[start : start + 40]]
        data[at : at + rng.choice([0, 0, 1, 5, 60])] = rng.choice(pieces)
    return bytes(data)


def batch_file(rng, requests):
    """From paths and bodies, saved in some way, and perhaps damaged."""
    lines = [
        {"custom_id": f"line-{number}", "method": "POST", "url": path, "body": copy.deepcopy(body)}
        for number, (path, body) in enumerate(requests)
    ]
    for line in lines:
        if rng.random() < 0.4:
            spoil(line, rng)
    options = {"indent": rng.choice([None, None, 0, 2]), "ensure_ascii": rng.random() < 0.5}
    text = rng.choice(["\n", "\r\n", ",\n", ""]).join(json.dumps(x, **options) for x in lines)
    if rng.random() < 0.2:
        text = json.dumps(lines, **options)
    encoding = rng.choice(["utf-8"] * 6 + ["utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
    data = text.encode(encoding, "surrogatepass")
    return damage(data, rng) if rng.random() < 0.6 else data


def cut(sequence, rng):
    """Into pieces of any sizes."""
    longest, at = rng.choice([1, 3, 20, 500]) + len(sequence) // 200, 0
    while at < len(sequence):
        yield sequence[at : (at := at + rng.randint(1, longest))]
