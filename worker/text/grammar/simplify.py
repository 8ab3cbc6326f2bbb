"""Rewrites a JSON Schema, in place, into the keywords that llguidance implements.

A rewrite may rule out valid values, but never admits an invalid one. What has no rewrite is left as
it is. Schemas come from clients and need not be valid, so nothing here raises.
"""

from __future__ import annotations

import itertools
import json
import math
import re
import sys
from collections import deque
from collections.abc import Iterator
from typing import Any

from tailrace.worker.text.dialects.value_types import (
    as_mapping,
    branches,
    listed_values,
    reference_steps,
    resolve,
    stated_types,
)
from tailrace.worker.text.grammar.patterns import FORMAT_PATTERNS, translate

Schema = dict[str, Any]
Path = tuple[str, ...]

_NAMED_SCHEMAS = frozenset({"properties", "patternProperties"})
_SCHEMAS = frozenset(
    {"items", "prefixItems", "additionalItems", "additionalProperties", "allOf", "anyOf", "oneOf"}
    | {"unevaluatedProperties"}  # It may become `additionalProperties`.
)
_NAMES = frozenset({"$schema", "$id", "id", "$anchor", "$defs", "definitions"})

_OF_ARRAYS = frozenset({"uniqueItems", "contains", "unevaluatedItems"})
_DEPENDENCIES = frozenset({"dependentRequired", "dependentSchemas", "dependencies"})
_OF_OBJECTS = _DEPENDENCIES | {"propertyNames", "unevaluatedProperties"}
UNIMPLEMENTED = _OF_ARRAYS | _OF_OBJECTS | {"not", "if", "$dynamicRef", "$recursiveRef"}

_APPLICATORS = frozenset({"anyOf", "oneOf", "$ref", "$dynamicRef", "if", "dependentSchemas"})
_BEYOND_PROPERTIES = _APPLICATORS | {
    "patternProperties",
    "additionalProperties",
    "unevaluatedProperties",
}
_BOUNDS = {"minimum": -1, "exclusiveMinimum": -1, "maximum": 1, "exclusiveMaximum": 1}
_COUNTS = frozenset(
    end + kind for end in ("min", "max") for kind in ("Length", "Items", "Properties")
)
_RESTRICTIONS = (
    {"$ref", "type", "const", "enum", "required", "pattern", "format", "multipleOf", *_BOUNDS}
    | _COUNTS
    | _NAMED_SCHEMAS
    | _SCHEMAS
    | UNIMPLEMENTED
)
_LARGEST_BOUND = 9 * 10**18  # llguidance's ranges are of 64-bit integers.
_FINITE_TYPES: dict[str, list[Any]] = {"boolean": [False, True], "null": [None]}
_READ_CHARACTERS = 2**22  # Or many references to one large schema would multiply time and memory.
_BRANCH_COST = 64  # Characters.
_MAX_OPTIONS = 256
_ARRANGED_CHARACTERS = 2**16  # For all sets of a schema: three of five members, but none of six.
_ARRANGEMENT_COST = 64  # Characters, at least.

_BUILT_IN_FORMATS = frozenset({"duration", "email", "hostname", "ipv4", "ipv6", "uri"})
_NARROWER_FORMATS = {
    "idn-email": "email",
    "idn-hostname": "hostname",
    "iri": "uri",
    "url": "uri",
    "multi-host-uri": "uri",
    "name-email": "email",
}
# These mean something that no pattern here says in full. Any other unknown name is an annotation.
_UNENFORCED_FORMATS = frozenset(
    {"regex", "uri-reference", "iri-reference", "uri-template", "jwt", "json-string"}
    | {"ipv4network", "ipv6network", "ipvanynetwork"}
)


def parts(root: Schema) -> Iterator[tuple[Path, Schema]]:
    """Each subschema that a grammar needs, once, outer ones first."""
    pending: deque[tuple[Path, Any]] = deque([((), root)])
    seen = set()
    definitions = [
        ((keyword, name), schema)
        for keyword in ("$defs", "definitions")
        for name, schema in as_mapping(root.get(keyword)).items()
    ]
    while pending:
        path, part = pending.popleft()
        if not isinstance(part, dict) or id(part) in seen:
            continue
        seen.add(id(part))
        yield path, part
        for keyword, value in part.items():
            if keyword in _NAMED_SCHEMAS:
                pending += [((*path, keyword, name), x) for name, x in as_mapping(value).items()]
            elif keyword in _SCHEMAS and isinstance(value, list):
                pending += [((*path, keyword, str(index)), x) for index, x in enumerate(value)]
            elif keyword in _SCHEMAS:
                pending.append(((*path, keyword), value))
            elif keyword == "$ref" and (target := resolve(value, root)) is not None:
                pending.append((reference_steps(value), target))
            elif keyword == "$ref":  # It may name an `$id` or an anchor.
                pending += definitions
                definitions = []


def simplify(root: Schema, *, closed: bool = False) -> None:
    """`closed` is as in `Constraint`."""
    found = [part for _, part in parts(root)]
    rewriter = _Rewriter(root)
    references = [(part, resolve(part["$ref"], root)) for part in found if "$ref" in part]
    is_local = all(target is not None for _, target in references) and not (
        references and any("$id" in part for part in found[1:])
    )
    for part in found:
        if closed and part.keys() & _NAMED_SCHEMAS:
            part.setdefault("additionalProperties", False)
        rewriter.rewrite(part)
    # Beside a recursive `$ref`, even an annotation that it does not know stops llguidance.
    for part in found:
        for keyword in part.keys() - _RESTRICTIONS - (set() if is_local else _NAMES):
            del part[keyword]
    if is_local:
        _gather(root, references)


def _gather(root: Schema, references: list[tuple[Schema, Any]]) -> None:
    """zod 3 refers to any place in a schema, and a rewrite may have moved what stood there."""
    names: dict[int, str] = {}
    for part, target in references:
        if target is not root:
            name = names.setdefault(id(target), str(len(names)))
            root.setdefault("$defs", {})[name] = target
            part["$ref"] = f"#/$defs/{name}"


class _Rewriter:
    """The rewrites of one subschema. Some read others, through references into `root`."""

    def __init__(self, root: Schema) -> None:
        self._root = json.loads(json.dumps(root))  # As it was, so that references still lead there.
        self._room = _ARRANGED_CHARACTERS
        self._unread = _READ_CHARACTERS

    def rewrite(self, part: Schema) -> None:
        for keyword in part.keys() & UNIMPLEMENTED:
            if _is_redundant(part, keyword):
                del part[keyword]
        _rewrite_numbers(part)
        _rewrite_strings(part)
        _rewrite_never(part)
        options = part.get("oneOf")
        if isinstance(options, list) and "anyOf" not in part and self._are_disjoint(options):
            part["anyOf"] = part.pop("oneOf")
        if "unevaluatedProperties" in part:
            self._rewrite_unevaluated(part)
        if "propertyNames" in part:
            self._rewrite_names(part)
        if "uniqueItems" in part and not part.keys() & {"prefixItems", "enum"}:
            self._rewrite_set(part)

    def _branches(self, schema: Any) -> Iterator[tuple[Schema, bool]]:
        """As `branches`, until so much has been read that a schema counts as unknown."""
        for branch, whole in branches(schema, self._root) if self._unread > 0 else ():
            self._unread -= len(json.dumps(branch)) + _BRANCH_COST
            if self._unread <= 0:
                break
            yield branch, whole
        if self._unread <= 0:
            yield {}, False

    def _values(self, schema: Any) -> dict[str, Any] | None:
        """By their JSON, a few values among which are all the valid ones."""
        values = []
        for branch, _ in self._branches(schema):
            if not (own := listed_values(branch) or _FINITE_TYPES.get(str(branch.get("type")))):
                return None
            values += json.loads(json.dumps(own), parse_float=_number)
        return {json.dumps(value, sort_keys=True): value for value in values}

    def _are_disjoint(self, options: list[Any]) -> bool:
        """llguidance looks for a discriminator too, but not behind references."""
        kinds: list[tuple[int, str, dict[str | None, set[str]]]] = []
        for index, option in enumerate(options):
            for branch, _ in self._branches(option):
                if not isinstance(kind := branch.get("type"), str) or len(kinds) == _MAX_OPTIONS:
                    return False
                kinds.append((index, "number" if kind == "integer" else kind, self._tags(branch)))
        return all(
            one == other
            or kind != other_kind
            or any(tags[key].isdisjoint(other_tags[key]) for key in tags.keys() & other_tags.keys())
            for (one, kind, tags), (other, other_kind, other_tags) in itertools.combinations(
                kinds, 2
            )
        )

    def _tags(self, branch: Schema) -> dict[str | None, set[str]]:
        """The few values that a schema can take, or else that each of its required keys can."""
        places: dict[str | None, Any] = {None: branch}
        if branch["type"] == "object":
            properties = as_mapping(branch.get("properties"))
            places |= {key: properties.get(key) for key in _required(branch)}
        return {key: set(values) for key, x in places.items() if (values := self._values(x))}

    def _rewrite_names(self, part: Schema) -> None:
        pattern = self._names_pattern(part["propertyNames"])
        if pattern == "":
            del part["propertyNames"]
        elif pattern and not any(map(part.get, _NAMED_SCHEMAS)):
            if names := self._values(part["propertyNames"]):
                # Or a comma may follow the last of them, and then nothing can.
                part.setdefault("maxProperties", len(names))
            del part["propertyNames"]
            part["patternProperties"] = {pattern: part.get("additionalProperties", True)}
            part["additionalProperties"] = False

    def _names_pattern(self, schema: Any) -> str | None:
        """Empty if any name is valid, and `None` if no one pattern says which are."""
        patterns = []
        for branch, whole in self._branches(schema):
            # pydantic lists an `IntEnum`'s numbers, and reads them from keys that spell them.
            is_numbered = branch.get("type") == "integer" and "enum" in branch
            if not whole or not (is_numbered or branch.get("type", "string") == "string"):
                return None
            part = {keyword: x for keyword, x in branch.items() if keyword in _RESTRICTIONS}
            part.pop("type", None)
            if re.fullmatch(r"\^.*\$", str(part.get("pattern"))):
                part.pop("format", None)  # zod 4 spells each format out.
            _rewrite_strings(part)
            if not part:
                return ""
            if part.keys() == {"pattern"}:
                patterns.append(f"(?:{part['pattern']})")
            elif part.keys() <= {"minLength", "maxLength"}:
                least, most = part.get("minLength", 0), part.get("maxLength", "")
                patterns.append(rf"^[\s\S]{{{least},{most}}}$")
            elif part.keys() in ({"enum"}, {"const"}):
                names = [json.dumps(x) if is_numbered else x for x in listed_values(part)]
                if not names or not all(isinstance(name, str) for name in names):
                    return None
                patterns.append(f"^(?:{'|'.join(map(re.escape, names))})$")
            else:
                return None
        return "|".join(patterns)

    def _rewrite_unevaluated(self, part: Schema) -> None:
        """For an intersection of plain objects, as zod 3 writes it."""
        merged = part.get("allOf", [])
        if not isinstance(merged, list) or part.keys() & _APPLICATORS:
            return
        names: dict[str, Any] = {}
        for schema in merged:
            found = list(self._branches(schema))
            if len(found) != 1 or not found[0][1] or found[0][0].keys() & _BEYOND_PROPERTIES:
                return
            names |= dict.fromkeys(as_mapping(found[0][0].get("properties")), True)
        part["properties"] = names | as_mapping(part.pop("properties", None))
        part["additionalProperties"] = part.pop("unevaluatedProperties")

    def _rewrite_set(self, part: Schema) -> None:
        """A grammar has no memory, but it can list every arrangement of a few members."""
        types = sorted(map(str, stated_types(part)))
        if types not in (["array"], ["array", "null"]):
            return
        if not (members := self._values(part.get("items"))):
            return
        most = part.get("maxItems")
        sizes = range(min(len(members), most if isinstance(most, int) else len(members)) + 1)
        count = sum(math.perm(len(members), size) for size in sizes[:8])
        if (cost := count * max(len("".join(members)), _ARRANGEMENT_COST)) <= self._room:
            self._room -= cost
            del part["uniqueItems"]
            arrangements = (itertools.permutations(members.values(), size) for size in sizes)
            part["enum"] = [*map(list, itertools.chain(*arrangements)), *[None] * ("null" in types)]


def _is_redundant(part: Schema, keyword: str) -> bool:
    """Whether a keyword that llguidance lacks holds for every value that the others allow."""
    value, types = part[keyword], stated_types(part) or ["array", "object"]
    if keyword in _OF_ARRAYS and "array" not in types:
        return True
    if keyword in _OF_OBJECTS and "object" not in types:
        return True
    match keyword:
        case "uniqueItems":
            return not value or part.get("maxItems") in (0, 1)
        case "contains":
            return part.get("minContains") == 0 and "maxContains" not in part
        case "unevaluatedItems":
            return value in (True, {}) or isinstance(part.get("items"), dict | bool)
        case "unevaluatedProperties":
            return value in (True, {}) or "additionalProperties" in part
        case "not":
            return value is False
        case "if":
            return all(part.get(outcome, True) in (True, {}) for outcome in ("then", "else"))
    names = _required(part)
    return keyword in _DEPENDENCIES and all(
        needs in (True, {}) or (isinstance(needs, list) and names.issuperset(map(str, needs)))
        for needs in as_mapping(value).values()
    )


def _rewrite_numbers(part: Schema) -> None:
    for keyword in part.keys() & _COUNTS:
        if isinstance(count := part[keyword], float) and count.is_integer() and abs(count) < 2**63:
            part[keyword] = int(count)
    for keyword, sign in _BOUNDS.items():
        if not isinstance(bound := part.get(keyword), int | float):
            continue
        if sign * bound >= sys.float_info.max:
            del part[keyword]
        elif sign * bound > _LARGEST_BOUND:
            part[keyword] = sign * _LARGEST_BOUND


def _rewrite_strings(part: Schema) -> None:
    name = part.get("format")
    if name is None and part.get("contentEncoding") == "base64":
        name = "base64"
    if isinstance(pattern := part.get("pattern"), str):
        part["pattern"], *more = translate(pattern)
        if isinstance(others := part.get("allOf", []), list) and more:
            part["allOf"] = [*others, *({"pattern": pattern} for pattern in more)]
        elif more:
            part["pattern"] = pattern
    if "patternProperties" in part and isinstance(named := part["patternProperties"], dict):
        spelt = {key: translate(key) for key in named}
        part["patternProperties"] = {x[0] if len(x) == 1 else k: named[k] for k, x in spelt.items()}
    if not isinstance(name, str) or name in _BUILT_IN_FORMATS:
        return
    if name in _NARROWER_FORMATS:
        part["format"] = _NARROWER_FORMATS[name]
    elif name in ("date", "time", "date-time", "uuid") and "pattern" in part:
        return
    else:
        if name in FORMAT_PATTERNS:  # zod 4 has a pattern of its own beside each of its formats.
            part.setdefault("pattern", f"^(?:{FORMAT_PATTERNS[name]})$")
        if name not in _UNENFORCED_FORMATS:
            part.pop("format", None)


def _rewrite_never(part: Schema) -> None:
    """zod writes `never`, and the `undefined` of an optional value, as `not` anything."""
    if isinstance(options := part.get("anyOf"), list):
        part["anyOf"] = [option for option in options if not _is_never(option)] or options
    if _is_never(part):
        part.clear()
        part["enum"] = []


def _is_never(schema: Any) -> bool:
    negated = as_mapping(schema).get("not")
    return negated in (True, {}) or str(as_mapping(negated).get("$ref")).endswith("/OpenAiAnyType")


def _number(text: str) -> float:
    """To a schema, 1.0 is 1."""
    return int(value) if (value := float(text)).is_integer() else value


def _required(part: Schema) -> set[str]:
    names = part.get("required")
    return set(map(str, names)) if isinstance(names, list) else set()
