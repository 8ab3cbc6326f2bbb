"""From types to JSON Schemas, under names that are fit to publish."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import msgspec
from msgspec import inspect

from tailrace.gateway.http.bodies import Json, Kinds, decode, dump

_REF = "#/components/schemas/"
_REFERENCE = re.compile(f'"{_REF}([^"]+)"')
# Generated clients name their types after schemas, so a schema keeps its name when its class is
# renamed. A class that is not listed is published under its own name.
_PUBLISHED = {
    "_AllowedTools": "ChatAllowed",
    "_BlockSource": "MessagesSource",
    "_ChangedTool": "MessagesChangedTool",
    "_ChosenTool": "ResponsesNamed",
    "_CommandOutcome": "ResponsesOutcome",
    "_CommandResult": "ResponsesCommandResult",
    "_ContextEdit": "MessagesEdit",
    "_ContextManagement": "MessagesContextManagement",
    "_CustomToolFormat": "ResponsesGrammar",
    "_FunctionName": "ChatName",
    "_ImageUrl": "ChatLink",
    "_ItemPart": "ResponsesPart",
    "_JsonSchemaFormat": "Schema",
    "_NamedTool": "ChatNamed",
    "_OutputConfig": "MessagesOutputConfig",
    "_OutputExpiry": "BatchesExpiry",
    "_ShellEnvironment": "ResponsesEnvironment",
    "_Skill": "ResponsesSkill",
    "_TextConfig": "ResponsesText",
    "_TextUpdate": "ResponsesTextUpdate",
    "_ThinkingConfig": "MessagesThinkingConfig",
    "_TurnConfig": "MessagesTurnConfig",
    "InputMessage": "MessagesTurn",
    "OutputFormat": "Format",
    "ThinkingOptions": "Thinking",
}


def reference(name: str) -> Json:
    return {"$ref": _REF + name}


def any_of(schemas: Iterable[Json]) -> Json:
    first, *others = schemas
    return {"anyOf": [first, *others]} if others else first


class Schemas:
    """The document's named schemas, for the given types and for unions that go by `type`."""

    def __init__(self, types: Iterable[Any], unions: Mapping[str, Kinds]) -> None:
        shapes = [shape for kinds in unions.values() for shape in kinds.values()]
        wanted = list(dict.fromkeys([*types, *shapes]))
        schemas, components = msgspec.json.schema_components(wanted, ref_template=_REF + "{name}")
        names = {}  # msgspec spells out the module only where two classes share a name.
        for cls in set(_classes(inspect.multi_type_info(wanted), set())):
            full = f"{cls.__module__}.{cls.__qualname__}"
            names[full if full in components else cls.__name__] = _name(cls)
        if shared := [name for name, count in Counter(names.values()).items() if count > 1]:
            raise TypeError(f"Types would share the names {shared} in the document; rename them")

        text = _REFERENCE.sub(
            lambda found: f'"{_REF}{names.get(found[1], found[1])}"',
            dump([schemas, components]).decode(),
        )
        schemas, components = decode(text.replace('\\\\Z"', '$"'))  # As ECMAScript ends a pattern.
        self._schemas: dict[Any, Json] = dict(zip(wanted, schemas, strict=True))
        self._components: dict[str, Json] = {
            names[name]: schema | {"title": names[name]} for name, schema in components.items()
        }
        for name, kinds in unions.items():
            self.define(name, any_of(self._kind(*kind) for kind in kinds.items()))

    def of(self, shape: Any) -> Json:
        return self._schemas[shape]

    def define(self, name: str, schema: Json) -> Json:
        self._components[name] = {"title": name} | schema
        return reference(name)

    def merged(self, structs: Iterable[type], optional: Iterable[str] = ()) -> Json:
        """One object with the fields of all."""
        properties: Json = {}
        required: set[str] = set()
        for struct in structs:
            schema = self._components[_name(struct)]
            properties |= schema["properties"]
            required.update(schema["required"])
        required.difference_update(optional)
        return {"type": "object", "properties": properties, "required": sorted(required)}

    def used_by(self, value: object) -> Json:
        """The components that a value refers to, however indirectly."""
        used: Json = {}
        waiting = [value]
        while waiting:
            for name in set(_REFERENCE.findall(dump(waiting.pop()).decode())) - set(used):
                used[name] = self._components[name]
                waiting.append(used[name])
        return dict(sorted(used.items()))

    def _kind(self, pattern: str | None, struct: type) -> Json:
        schema = self.merged([struct])
        if pattern is not None:
            is_list = re.fullmatch(r"[\w|]+", pattern)
            kind = {"enum": pattern.split("|")} if is_list else {"pattern": f"^({pattern})$"}
            schema["properties"]["type"] = {"type": "string"} | kind
            schema["required"] = sorted({*schema["required"], "type"})
        return schema


def _name(cls: type) -> str:
    if cls.__module__.startswith("tailrace.protocol."):  # Only the snapshot comes from there.
        return f"Fleet{cls.__name__}"
    return _PUBLISHED.get(cls.__name__, cls.__name__.lstrip("_"))


def _classes(nodes: Iterable[Any], seen: set[type]) -> Iterator[type]:
    for node in nodes:
        if isinstance(node, tuple):
            yield from _classes(node, seen)
        elif isinstance(node, inspect.Type | inspect.Field):
            if cls := getattr(node, "cls", None):
                if cls in seen:
                    continue
                seen.add(cls)
                yield cls
            yield from _classes(msgspec.structs.astuple(node), seen)
