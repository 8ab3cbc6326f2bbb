"""A JSON Schema as a rule of llguidance's Lark, less any keywords that cannot be enforced."""

from __future__ import annotations

import json
from collections.abc import Iterator, Set
from typing import Any, NamedTuple
from urllib.parse import quote

from tailrace.protocol.errors import RequestError
from tailrace.worker.text.dialects.value_types import resolve
from tailrace.worker.text.grammar.simplify import UNIMPLEMENTED, Path, Schema, parts, simplify
from tailrace.worker.text.grammar.validation import LARGEST, TOO_COMPLEX, compile_error, is_late

# Room for pretty-printing. Given endless white space, a small model gets lost in it.
_WHITESPACE = r" |\n[ \t]{0,32}"
_SELF_CONTAINED = ("pattern", "format", "multipleOf")  # Whether these compile needs no context.
# Of two keywords that cannot go together, the earlier is kept. `oneOf` needs its branches whole.
_RANKS = {"$ref": -3, "type": -2, "required": -1, "oneOf": 1}
_LOOP = "it leads back to itself, and so describes no value"

_Keyword = tuple[int, str]  # A subschema's number, and one of its keywords.


class Omission(NamedTuple):
    """A keyword that cannot be enforced."""

    path: Path  # Ends in the keyword. Empty if no one keyword is at fault.
    cause: str

    @property
    def fragment(self) -> str:
        """As in a `$ref`, and so in ASCII with no space, comma or control character."""
        steps = (step.replace("~", "~0").replace("/", "~1") for step in self.path)
        return "/".join(["#", *(quote(step, safe="$") for step in steps)])

    def refusal(self, param: str, preface: str = "") -> RequestError:
        subject = f"The JSON Schema in `{param}`"
        if self.path:
            subject = f"The keyword `{self.path[-1]}` at `{self.fragment[:200]}` of t{subject[1:]}"
        hint = ". One large `multipleOf` can be enough." if self.cause == TOO_COMPLEX else ""
        return RequestError(
            f"{preface}{subject} cannot be enforced: {self.cause}{hint}",
            param=param,
            code="invalid_schema",
        )


def json_rule(schema: Any, param: str = "tools", whitespace: str | None = None) -> str:
    """A `%json` expression. Raises `RequestError` for a schema that does not compile as it is."""
    if not isinstance(schema, dict | bool):
        raise RequestError(f"The JSON Schema in `{param}` must be an object.", param=param)
    if cause := _schema_error(schema, whitespace):
        raise Omission((), cause).refusal(param)
    return _expression(schema, whitespace)


def make_enforceable(schema: Schema, *, strict: bool, closed: bool = False) -> list[Omission]:
    """Rewrites a schema in place so that it compiles, and returns what that took out of it.

    If it is `strict`, the first omission is all that is sought, and the schema is then of no use.
    Once the request has no time left for trials, all that is in doubt is an omission.
    """
    written = list(parts(schema))  # Kept, so that no other object takes the `id` of one.
    places = {id(part): path for path, part in written}
    loops = [Omission((*places[id(x)], "$ref"), _LOOP) for x in _cut_loops(schema)]
    if strict and loops:
        return loops[:1]
    if len(_expression(schema)) <= LARGEST:  # Rewrites can make it many times longer.
        simplify(schema, closed=closed)
    if not (cause := _schema_error(schema)):
        return loops
    if strict and cause == TOO_COMPLEX:
        return [Omission((), cause)]
    omissions = _OmissionSearch(schema, places).omissions()
    return [next(omissions, Omission((), cause))] if strict else [*loops, *omissions]


def _cut_loops(root: Schema) -> Iterator[Schema]:
    """Takes a `$ref` out of each ring of them, which llguidance compiles but nothing matches."""
    reached_from: dict[int, Schema] = {}
    for _, start in list(parts(root)):
        part = start
        while isinstance(part, dict) and "$ref" in part and id(part) not in reached_from:
            reached_from[id(part)] = start
            part = _unwrap(resolve(part["$ref"], root))
        if reached_from.get(id(part)) is start:
            del part["$ref"]
            yield part


def _unwrap(schema: Any) -> Any:
    """What is inside any lists of one option."""
    match schema:
        case {"$ref": _}:
            return schema
        case {"allOf": [only]} | {"anyOf": [only]} | {"oneOf": [only]}:
            return _unwrap(only)
    return schema


class _OmissionSearch:
    """Finds keywords without which a schema compiles, each of which would stop it again."""

    def __init__(self, schema: Schema, places: dict[int, Path]) -> None:
        self._schema = schema
        self._parts: list[Schema] = []
        self._paths: list[Path] = []
        origins: dict[Path, Path] = {}
        for path, part in parts(schema):
            # What a rewrite has added is reported as part of the schema that holds it.
            origins[path] = places.get(id(part), origins.get(path[:-2], path))
            self._parts.append(part)
            self._paths.append(origins[path])
        self._whole = [dict(part) for part in self._parts]

    def omissions(self) -> Iterator[Omission]:
        """Leaves the schema without them, once all are taken."""
        candidates, omitted = [], set()
        for number, part in enumerate(self._whole):
            for keyword, value in part.items():
                if cause := self._keyword_error(keyword, value):
                    omitted.add((number, keyword))
                    yield Omission((*self._paths[number], keyword), cause)
                elif not _is_structure(keyword, value):
                    candidates.append((number, keyword))
        if not self._error_without(omitted):
            return
        omitted.update(candidates)
        if cause := self._error_without(omitted):
            self._schema.clear()
            if (kind := self._whole[0].get("type")) in ("object", "array"):
                self._schema["type"] = kind
            yield Omission((), cause)
            return
        groups = [sorted(candidates, key=lambda candidate: _RANKS.get(candidate[1], 0))]
        while groups:
            group, late = groups.pop(), is_late()
            if not (cause := TOO_COMPLEX if late else self._error_without(omitted - {*group})):
                omitted -= {*group}
            elif late or len(group) == 1:
                yield from (Omission((*self._paths[x], keyword), cause) for x, keyword in group)
            else:
                groups += [group[len(group) // 2 :], group[: len(group) // 2]]
        self._omit(omitted)

    def _keyword_error(self, keyword: str, value: Any) -> str:
        if keyword in UNIMPLEMENTED:
            return "no grammar can express it here"
        is_tried = keyword in _SELF_CONTAINED and not is_late()
        return _schema_error({keyword: value}) if is_tried else ""

    def _error_without(self, omitted: Set[_Keyword]) -> str:
        self._omit(omitted)
        return _schema_error(self._schema)

    def _omit(self, omitted: Set[_Keyword]) -> None:
        for number, (part, whole) in enumerate(zip(self._parts, self._whole, strict=True)):
            part.clear()
            part.update(whole)
            for keyword in whole:
                if (number, keyword) in omitted:
                    _loosen(part, keyword)


def _is_structure(keyword: str, value: Any) -> bool:
    """Whether a keyword only holds subschemas, and so compiles if those do."""
    if keyword == "properties" and isinstance(value, dict):
        held = list(value.values())
    elif keyword in ("allOf", "anyOf", "prefixItems", "items") and isinstance(value, list):
        held = value or [None]
    elif keyword in ("items", "additionalItems", "additionalProperties"):
        held = [value]
    else:
        return keyword in ("$defs", "definitions")
    return all(isinstance(schema, dict | bool) for schema in held)


def _loosen(part: Schema, keyword: str) -> None:
    """Takes a keyword out, but keeps what it says of its subschemas where that can be done."""
    value = part.pop(keyword)
    if keyword == "oneOf" and _is_structure("anyOf", value):
        part.setdefault("anyOf", value)
    elif keyword == "properties" and isinstance(value, dict):
        part[keyword] = {key: x if isinstance(x, dict | bool) else {} for key, x in value.items()}
    elif keyword == "patternProperties" and "additionalProperties" in part:
        options = [*(value.values() if isinstance(value, dict) else [{}])]
        options.append(part["additionalProperties"])
        part["additionalProperties"] = {"anyOf": options} if _is_structure("anyOf", options) else {}


def _expression(schema: Schema | bool, whitespace: str | None = None) -> str:
    if schema is False:
        return "%json false"
    keywords = {} if schema is True else json.loads(json.dumps(schema))
    for _, part in parts(keywords):  # Prose is most of a schema, and a small one is cheaper.
        part.pop("description", None)
        part.pop("title", None)
    # These replace any options of the schema's own, which could lift bounds or loosen the check.
    options = {
        "whitespace_pattern": _WHITESPACE if whitespace is None else whitespace,
        "json_allow_general_unicode_escapes": True,
    }
    return "%json " + json.dumps({**keywords, "x-guidance": options})


def _schema_error(schema: Schema | bool, whitespace: str | None = None) -> str:
    try:
        return compile_error(f"start: {_expression(schema, whitespace)}")
    except RecursionError:
        return TOO_COMPLEX
