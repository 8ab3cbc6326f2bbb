"""Schemas as libraries write them: all that is allowed is valid, and what is usual is allowed."""

import collections
import copy
import datetime
import decimal
import enum
import fractions
import ipaddress
import json
import pathlib
import random
import re
import uuid
from typing import Annotated, Any, Literal

import jsonschema_rs
import pydantic
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from llguidance import LLMatcher, LLTokenizer

from tailrace.worker.text.dialects.value_types import resolve
from tailrace.worker.text.grammar import validation
from tailrace.worker.text.grammar.schemas import json_rule, make_enforceable
from tailrace.worker.text.grammar.simplify import simplify

BYTES = LLTokenizer("byte")


class Colour(enum.Enum):
    RED = "red"
    BLUE = "blue (dark)"


class Level(enum.IntEnum):
    LOW = -1
    HIGH = 2


class Cat(pydantic.BaseModel):
    kind: Literal["cat"]


class Dog(pydantic.BaseModel):
    kind: Literal["dog", "wolf"]
    friend: "Pet | None" = None
    pup: "Dog" = pydantic.Field(None, json_schema_extra={"deprecated": True})


Pet = Annotated[Cat | Dog, pydantic.Field(discriminator="kind")]
Dog.model_rebuild()

ID = "0b7e6f0c-52a1-4c1e-9d2b-3f1a7c9e5d40"
# Each type, and a value of it in JSON.
PYDANTIC = [
    (bytes, "any text"),
    (datetime.date, "2024-02-29"),
    (datetime.datetime, "2023-12-31T23:59:59.5+01:00"),
    (datetime.time, "07:30:00Z"),
    (uuid.UUID, ID),
    (pathlib.Path, "/tmp/a b.txt"),
    (ipaddress.IPv4Address, "192.0.2.1"),
    (ipaddress.IPv6Address, "2001:db8::1"),
    (ipaddress.IPv4Interface, "192.0.2.1/24"),
    (ipaddress.IPv6Interface, "2001:db8::1/64"),
    (Colour, "red"),
    (int | None, None),
    (tuple[int, str], [1, "a"]),
    (collections.deque[bool], [True, True]),
    (collections.Counter[str], {"a": 1}),
    (set[Colour], ["blue (dark)", "red"]),
    (frozenset[Literal[1, 2, 3, 4]], [4, 1, 3]),
    (set[bool | None], [None, False]),
    (pydantic.conset(str, max_length=1), ["a"]),
    (dict[str, Any], {"a": [1]}),
    (dict[Colour, int], {"blue (dark)": 1, "red": 2}),
    (dict[Literal["a", "b"], int], {"b": 1}),
    (dict[uuid.UUID, bool], {ID: True}),
    (dict[datetime.date, bool], {"2020-01-31": True}),
    (dict[pathlib.Path, bool], {"a/b": True}),
    (dict[pydantic.constr(min_length=2), bool], {"ab": True}),
    (Pet, {"kind": "dog", "friend": {"kind": "cat"}, "pup": {"kind": "wolf"}}),
    (pydantic.conint(ge=-(2**63), lt=2**63), -5),
    (pydantic.PositiveFloat, 0.5),
    (pydantic.JsonValue, {"a": None}),
    (pydantic.UUID4, ID),
    (pydantic.SecretStr, "hunter2"),
    (pydantic.Base64Bytes, "aGk="),
    (pydantic.Base64UrlBytes, "_-8="),
    (pydantic.IPvAnyAddress, "::1"),
    (pydantic.IPvAnyInterface, "192.0.2.1/8"),
]
# pydantic asks more of these than their schemas say.
PYDANTIC_UNDERSTATED = [
    (complex, "1+2j"),
    (decimal.Decimal, "1.50"),
    (fractions.Fraction, "-1/3"),
    (datetime.timedelta, "P1DT2H"),
    (dict[int, str], {"1": "a"}),
    (pydantic.HttpUrl, "https://example.com/a?b=c"),
    (pydantic.PostgresDsn, "postgres://user@db.example/name"),
    (pydantic.FilePath, "a.txt"),
    (pydantic.DirectoryPath, "."),
    (pydantic.ByteSize, "1 MB"),
    (pydantic.Json[list[int]], "[1]"),
]

STRING, NUMBER = {"type": "string"}, {"type": "number"}
NEVER, ANYTHING = {"not": {}}, "#/definitions/OpenAiAnyType"


def string(pattern, format=None):
    return STRING | {"pattern": pattern} | ({"format": format} if format else {})


def record(names, values=NUMBER):
    return {"type": "object", "propertyNames": names, "additionalProperties": values}


def shape(**properties):
    return {"type": "object", "properties": properties, "required": list(properties)}


# The forms of zod 4's `toJSONSchema` and of `zod-to-json-schema` for zod 3, each with a value.
ZOD = {
    "4 record": (record(STRING), {"a": 1}),
    "4 record of an enum": (
        record(STRING | {"enum": ["a", "b"]}) | {"required": ["a", "b"]},
        {"a": 1, "b": 2},
    ),
    "4 record of literals": (record({"anyOf": [STRING | {"const": x} for x in "ab"]}), {"b": 1}),
    "4 record of numbers": (record(string(r"^-?\d+(?:\.\d+)?$")), {"-1.5": 1}),
    "4 record of a format": (record(string("^[0-9a-z]+$", "cuid2")), {"a1": 1}),
    "4 never": (shape(a=NEVER) | {"required": [], "additionalProperties": False}, {}),
    "4 json": (
        {
            "anyOf": [
                NUMBER,
                {"type": "array", "items": {"$ref": "#"}},
                record(STRING, {"$ref": "#"}),
            ]
        },
        [{"a": [1]}],
    ),
    "4 tuple": (
        {"type": "array", "prefixItems": [STRING, NUMBER], "items": False, "minItems": 2},
        ["a", 1],
    ),
    "4 discriminated union": (
        {
            "oneOf": [{"$ref": "#/$defs/A"}, {"$ref": "#/$defs/B"}],
            "$defs": {"A": shape(k={"const": "a"}), "B": shape(k={"enum": ["b", "c"]})},
        },
        {"k": "c"},
    ),
    "4 int": ({"type": "integer", "minimum": 1 - 2**53, "maximum": 2**53 - 1}, 12),
    "4 float32": (
        NUMBER | {"minimum": -3.4028234663852886e38, "maximum": 3.4028234663852886e38},
        1.5,
    ),
    "4 float64": (NUMBER | {"maximum": 1.7976931348623157e308}, 1e300),
    "4 startsWith": (string(r"^a-b\/c .*", "starts_with"), "a-b/c d"),
    "4 e164": (string(r"^\+[1-9]\d{6,14}$", "e164"), "+4712345678"),
    "4 base64url": (string("^(?:[A-Za-z0-9_-]{4})*(?:[A-Za-z0-9_-]{2,3})?$", "base64url"), "aGk"),
    "4 file": (STRING | {"format": "binary", "contentEncoding": "binary"}, "text"),
    "4 two patterns": (STRING | {"allOf": [{"pattern": "^a"}, {"pattern": "b$"}]}, "a b"),
    "4.1 email": (
        string(
            r"^(?!\.)(?!.*\.\.)([A-Za-z0-9_'+\-\.]*)[A-Za-z0-9_+-]"
            r"@([A-Za-z0-9][A-Za-z0-9\-]*\.)+[A-Za-z]{2,}$",
            "email",
        ),
        "ada.l@example.com",
    ),
    "4 hostname": (string(r"^(?=.{1,253}\.?$)[a-z]+(?:\.[a-z]+)*\.?$", "hostname"), "example.com"),
    "4 duration": (
        string(
            r"^P(?:(\d+W)|(?!.*W)(?=\d|T\d)(\d+Y)?(\d+M)?(\d+D)?"
            r"(T(?=\d)(\d+H)?(\d+M)?(\d+([.,]\d+)?S)?)?)$",
            "duration",
        ),
        "PT1H30M",
    ),
    "4 emoji": (
        string(
            r"^(?=[\s\S]*[\p{Extended_Pictographic}\p{Regional_Indicator}\u20E3])"
            r"[\p{Extended_Pictographic}\p{Emoji_Component}]+$",
            "emoji",
        ),
        "😀",
    ),
    "3 record of an enum": (record({"enum": ["a", "b"]}), {"b": 1, "a": 2}),
    "3 record of a length": (record({"minLength": 2}), {"ab": 1}),
    "3 record of uuids": (record({"format": "uuid"}), {ID: 1}),
    "3 nullish": ({"anyOf": [{"anyOf": [NEVER, STRING]}, {"type": "null"}]}, None),
    "3 optional, for OpenAI": (
        {
            "anyOf": [{"not": {"$ref": ANYTHING}}, STRING],
            "definitions": {
                "OpenAiAnyType": {"type": ["string", "array"], "items": {"$ref": ANYTHING}}
            },
        },
        "a",
    ),
    "3 reuse": (
        shape(a=record({"enum": ["k"]}), b={"$ref": "#/properties/a/additionalProperties"}),
        {"a": {"k": 1}, "b": 2},
    ),
    "3 intersection": (
        {"allOf": [shape(b=STRING), shape(a=NUMBER)], "unevaluatedProperties": False},
        {"b": "x", "a": 1},
    ),
    "3 tuple": (
        {
            "$schema": "http://json-schema.org/draft-07/schema#",
            "type": "array",
            "items": [STRING],
            "additionalItems": NUMBER,
        },
        ["a", 1, 2],
    ),
    "3 set": ({"type": "array", "uniqueItems": True, "items": {"enum": ["a", "b"]}}, ["b", "a"]),
    "3 bigint": ({"type": "integer", "format": "int64"}, 7),
    "3 ip": (STRING | {"anyOf": [{"format": "ipv4"}, {"format": "ipv6"}]}, "::1"),
    "3 base64": (STRING | {"contentEncoding": "base64"}, "aGk="),
    "a password": (string(r"^(?=.*[A-Z])(?=.*(\d|!)).{4,9}$"), "abC1"),
}


def settle(schema, *, strict, **options):
    """A matcher for all that can be enforced, and the names of the rest."""
    schema = json.loads(json.dumps(schema))
    omissions = make_enforceable(schema, strict=strict, **options)
    names = [omission.fragment for omission in omissions]
    return None if strict and names else LLMatcher(BYTES, f"start: {json_rule(schema)}"), names


def allows(matcher, value):
    matcher = matcher.deep_copy()
    text = list(json.dumps(value, ensure_ascii=False).encode())
    return matcher.try_consume_tokens(text) == len(text) and matcher.is_accepting()


def samples(matcher, count=8):
    """Random texts that the grammar allows. The longer one is, the likelier it is to close."""
    for rng in map(random.Random, range(count)):
        walker, text = matcher.deep_copy(), b""
        while not walker.is_accepting() or (rng.random() < 0.7 and not walker.is_stopped()):
            mask = int.from_bytes(walker.compute_bitmask(), "little")
            if not (options := [byte for byte in range(255) if mask >> byte & 1]):
                assert walker.is_accepting()
                break
            closers = [byte for byte in b'"]}@b' if byte in options]
            if closers and rng.random() < min(len(text) / 40, 0.9):
                options = closers
            elif rng.random() < 0.9:
                options = [byte for byte in options if byte < 128 and byte not in b"eE"] or options
            text += bytes([rng.choice(options)])
            assert walker.consume_token(text[-1])
            assert len(text) < 5000
        yield text


def check(schema, example):
    matcher, unenforced = settle(schema, strict=True)
    assert not unenforced
    assert allows(matcher, example)
    validator = jsonschema_rs.validator_for(schema, validate_formats=False)
    texts = list(samples(matcher))
    for text in texts:
        validator.validate(json.loads(text))
    return texts


@pytest.mark.parametrize(("kind", "example"), PYDANTIC, ids=str)
def test_pydantic_reads_all_that_the_grammar_of_its_type_allows(kind, example):
    adapter = pydantic.TypeAdapter(kind)
    for text in check(adapter.json_schema(), example):
        adapter.validate_json(text)


@pytest.mark.parametrize(("kind", "example"), PYDANTIC_UNDERSTATED, ids=str)
def test_other_types_of_pydantic_are_held_to_their_schemas(kind, example):
    check(pydantic.TypeAdapter(kind).json_schema(), example)


@pytest.mark.parametrize("name", ZOD)
def test_what_zod_writes_is_enforced_whole(name):
    check(*ZOD[name])


@pytest.mark.parametrize(
    ("schema", "valid", "invalid"),
    [
        (STRING | {"format": "date"}, ["2000-02-29"], ["1900-02-29", "2023-02-29", "0000-01-01"]),
        (STRING | {"format": "time"}, ["23:59:59Z"], ["23:59:60Z"]),
        (STRING | {"format": "colour"}, ["anything"], [1]),
        (ZOD["3 set"][0], [[], ["a"]], [["a", "a"]]),
        (ZOD["3 set"][0] | {"type": ["array", "null"]}, [None, ["a"]], [["a", "a"]]),
        (pydantic.TypeAdapter(dict[Level, int]).json_schema(), [{"-1": 0}], [{"1": 0}]),
        (
            {"unevaluatedProperties": {"$ref": "#/$defs/n"}, "$defs": {"n": record(STRING)}},
            [{"a": {"b": 1}}],
            [{"a": {"b": "c"}}],
        ),
        (ZOD["3 intersection"][0], [], [{"b": "x", "a": 1, "c": 1}]),
        (string(ZOD["4.1 email"][0]["pattern"]), ["a.b@c.de"], [".a@c.de", "a..b@c.de"]),
        (string(ZOD["4 duration"][0]["pattern"]), ["P2W", "PT0,5S"], ["P", "PT", "P1DT"]),
        # JavaScript's syntax, where Rust's differs.
        (string(r"^x\_\é\<[^[\]]{[^]$"), ["x_é<a{\n"], ["x_é<[{\n"]),
        # A `Decimal` in pydantic 2.12: plain, with `max_digits`, and with `decimal_places` too.
        (string(r"^(?!^[-+.]*$)[+-]?0*\d*\.?\d*$"), ["-1.50", ".5"], ["", "-."]),
        (
            string(r"^(?!^[-+.]*$)[+-]?0*(?:\d{0,3}|(?=[\d.]{1,4}0*$)\d*\.\d*0*$)"),
            ["123", "1.230", "12.3"],
            ["12.34", "1x"],
        ),
        (
            string(r"^(?!^[-+.]*$)[+-]?0*(?:\d{0,1}|(?=[\d.]{1,4}0*$)\d{0,1}\.\d{0,2}0*$)"),
            ["1.23"],
            ["12.3", "1.234"],
        ),
    ],
)
def test_rewritten_keyword_keeps_its_meaning(schema, valid, invalid):
    matcher, _ = settle(schema, strict=True)
    assert [value for value in valid + invalid if allows(matcher, value)] == valid


@pytest.mark.parametrize(
    "idle",
    [
        {"propertyNames": True},
        {"uniqueItems": True, "contains": STRING},  # It is no array.
        {"not": False},
        {"if": {"required": ["a"]}},
        {"then": False},
        {"unevaluatedProperties": {}},
        {"dependentRequired": {"b": ["a"]}, "dependencies": {}},
        {"$defs": {"unused": {"not": STRING}}},
        {"$id": "not a URI", "x-guidance": 1},
    ],
    ids=str,
)
def test_keyword_that_restricts_nothing_is_no_obstacle(idle):
    matcher, _ = settle(shape(a=NUMBER) | idle, strict=True)
    assert (allows(matcher, {"a": 1, "b": 2}), allows(matcher, {})) == (True, False)


@pytest.mark.parametrize(
    ("schema", "place", "allowed", "refused"),
    [
        (pydantic.TypeAdapter(set[int]).json_schema(), "uniqueItems", [1, 1], ["a"]),
        (pydantic.TypeAdapter(re.Pattern).json_schema(), "format", "(", 1),
        (pydantic.TypeAdapter(ipaddress.IPv4Network).json_schema(), "format", "10.0.0.1/8", "a"),
        (string(r"\bword\b") | {"maxLength": 3}, "pattern", "abc", "abcd"),
        (string("^(?=a)b|c"), "pattern", "d", 1),
        (string(r"^(?=.*\ba)[a-c]+$"), "pattern", "b", "d"),
        ({"oneOf": [NUMBER, {"type": "integer"}]}, "oneOf", 1, "a"),
        ({"oneOf": [shape(k={"const": 1}), shape(k={"enum": [1.0, 2]})]}, "oneOf", {"k": 2}, {}),
        ({"oneOf": [{"type": "array", "const": [x]} for x in (1, 1.0)]}, "oneOf", [1], [2]),
        (ZOD["3 set"][0] | {"type": ["array", "string"]}, "uniqueItems", "c", ["c"]),
        ({"uniqueItems": True, "items": {"enum": ["a"]}}, "uniqueItems", "c", ["c"]),
        (record({"enum": []}), "propertyNames", {}, {"a": "b"}),
        (record(STRING | {"enum": ["a", 1]}), "propertyNames", {"a": 1}, {"a": "b"}),
        ({"type": "array", "$ref": "#/properties/odd"}, "$ref", [], 1),
        (record({"format": "email"}), "propertyNames", {"a": 1}, {"a": "b"}),
        (record(string(r"\ba")), "patternProperties", {"b": 1}, {"b": "c"}),
        (STRING | {"not": {"const": "a"}}, "not", "a", 1),
        (STRING | {"minLength": 3, "maxLength": 2}, "maxLength", "abc", "ab"),
        ({"type": "array", "items": {"$ref": "#/$defs/gone"}}, "items/$ref", [1], 1),
        ({"type": "array", "items": {"type": "int"}}, "items/type", ["a"], 1),
        (shape(a="string", b=NUMBER), "properties", {"a": 1, "b": 1}, {"a": 1, "b": "c"}),
        (shape(a=NUMBER) | {"required": True}, "required", {}, {"a": "b"}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_all_but_the_keyword_that_cannot_be_kept_is_enforced(schema, place, allowed, refused):
    whole = shape(first=STRING, odd=schema, last={"enum": [1]})
    matcher, unenforced = settle(whole, strict=False)
    assert unenforced == settle(whole, strict=True)[1] == [f"#/properties/odd/{place}"]
    assert allows(matcher, {"first": "", "odd": allowed, "last": 1})
    assert not allows(matcher, {"first": "", "odd": refused, "last": 1})
    assert not allows(matcher, {"first": "", "odd": allowed, "last": 2})
    assert not allows(matcher, {"odd": allowed, "last": 1})


def test_omission_is_named_where_the_client_wrote_it():
    tags = {"type": "array", "uniqueItems": True}
    schema = shape(**{"a/b~, é\n": record({"enum": ["k"]}, tags), "c": {"$ref": "#/definitions/T"}})
    assert settle(schema | {"definitions": {"T": copy.copy(tags)}}, strict=False)[1] == [
        "#/properties/a~1b~0%2C%20%C3%A9%0A/additionalProperties/uniqueItems",
        "#/definitions/T/uniqueItems",
    ]


def test_past_the_deadline_all_that_is_in_doubt_is_left_out_and_named(monkeypatch):
    monkeypatch.setattr(validation, "_SECONDS", 0)
    with validation.one_request():
        matcher, unenforced = settle(shape(a=string(r"\b")), strict=False)
    assert {"#/required", "#/properties/a/pattern"} <= set(unenforced)
    assert allows(matcher, {})


def test_closed_object_takes_only_its_properties_unless_it_says_otherwise():
    schema = shape(a=shape() | {"additionalProperties": NUMBER}, b={"type": "object"})
    matcher, _ = settle(schema, strict=True, closed=True)
    assert allows(matcher, {"a": {"x": 1}, "b": {"x": 1}})
    assert not allows(matcher, {"a": {}, "b": {}, "x": 1})


def test_schema_that_is_too_large_loses_only_what_makes_it_so():
    schema = shape(a={"type": "string", "enum": ["x" * 2**20]}, b=NUMBER)
    matcher, unenforced = settle(schema, strict=False)
    assert unenforced == ["#/properties/a/enum"]
    assert (allows(matcher, {"a": "", "b": 1}), allows(matcher, {"a": ""})) == (True, False)


KEYWORDS = """type properties patternProperties additionalProperties required propertyNames items
prefixItems uniqueItems minItems maxItems maxLength pattern format enum const anyOf oneOf allOf not
$ref $defs $id minimum multipleOf minProperties unevaluatedProperties dependentRequired a"""
LEAVES = [None, True, False, 0, 2, -1.5, 1e300, "", "a", "(", "#", "#/$defs/a", "#/items", "uuid"]
JUNK = st.recursive(
    st.sampled_from([*LEAVES, "object", "array", "string", "integer"]),
    lambda inner: (
        st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(KEYWORDS.split()), inner)
    ),
    max_leaves=12,
)


@settings(max_examples=150, derandomize=True, deadline=None)
@given(st.dictionaries(st.sampled_from(KEYWORDS.split()), JUNK, max_size=5))
def test_any_object_is_made_into_a_schema_that_compiles(schema):
    matcher, _ = settle(schema, strict=False)
    assert not matcher.is_error()


def test_references_to_one_large_schema_do_not_multiply_it():
    names = {"$ref": "#/$defs/names"}
    schema = shape(**{str(n): record(names) for n in range(300)})
    schema = json.loads(json.dumps(schema | {"$defs": {"names": {"enum": ["x" * 2**18]}}}))
    simplify(schema)
    assert len(json.dumps(schema)) < 2**23


@pytest.mark.parametrize(
    ("schema", "place"),
    [
        ({"$ref": "#"}, "#/$ref"),
        ({"$ref": "#/a", "a": {"$ref": "#/b"}, "b": {"$ref": "#/a"}}, "#/a/$ref"),
    ],
)
def test_ring_of_references_is_named_as_one(schema, place):
    (omission,) = make_enforceable(copy.deepcopy(schema), strict=True)
    assert omission.fragment == place
    assert "leads back to itself" in omission.cause
    matcher, unenforced = settle(schema, strict=False)
    assert (unenforced, allows(matcher, {})) == ([place], True)


def test_reference_into_a_list_reads_only_the_item_that_it_names():
    class Unread(list):
        __iter__ = None

    root = {"x": Unread([STRING, NUMBER])}
    found = [resolve(f"#/x/{step}", root) for step in ("1", "2", "-1", "01", "9" * 5000)]
    assert found == [NUMBER, None, None, None, None]
