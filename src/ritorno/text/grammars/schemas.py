"""Reads JSON schemas, and reduces them to what a grammar can enforce."""

import json
import re
from collections.abc import Collection, Mapping
from typing import Any
from urllib.parse import unquote

from ritorno.core.errors import RequestError
from ritorno.text.grammars.one_of import are_disjoint

Schema = Mapping[str, Any]

JSON_TYPES = frozenset({"array", "boolean", "integer", "null", "number", "object", "string"})

_UNENFORCED = {
    *("contains", "maxContains", "minContains", "uniqueItems", "unevaluatedItems"),
    *("dependencies", "dependentRequired", "dependentSchemas", "unevaluatedProperties"),
    *("if", "then", "else", "not", "propertyNames"),
}
_ONE_SCHEMA = {"additionalItems", "additionalProperties", "items"}
_LISTED_SCHEMAS = {"allOf", "anyOf", "oneOf", "items", "prefixItems"}
_NAMED_SCHEMAS = {"$defs", "definitions", "patternProperties", "properties"}
_COMBINERS = {"$ref", "allOf", "anyOf", "oneOf"}
_FORMATS = {
    *("date", "date-time", "duration", "time"),
    *("email", "hostname", "ipv4", "ipv6", "uri", "uuid"),
}
# Any string fits these, and numbers have no format in JSON Schema.
_FREE_FORMATS = {"binary", "directory-path", "file-path", "password", "path"}
_FREE_FORMATS |= {"double", "float", "int32", "int64", "uint", "uint32", "uint64"}
_UUID = "^[0-9a-f]{{8}}-[0-9a-f]{{4}}-{}[0-9a-f]{{3}}-[89ab][0-9a-f]{{3}}-[0-9a-f]{{12}}$"
_NOT_REGULAR = re.compile(r"\(\?<?[=!]|\\[bBk1-9]")  # Lookarounds and backreferences.
_TYPE_NAMES = {str: "string", bool: "boolean", type(None): "null", dict: "object", list: "array"}


def styled_schema(schema: Schema, is_compact: bool = False) -> str:
    """The whitespace is fixed, since a model that may add some can go on adding it for ever."""
    space = "" if is_compact else " "
    style = {"item_separator": "," + space, "key_separator": ":" + space}
    options = style | {"whitespace_flexible": False, "coerce_one_of": True}
    return json.dumps({**schema, "x-guidance": options})


def referent(root: Schema, reference: object) -> Any:
    """What a reference within the schema points to. True, which is any value, if to nothing."""
    found: Any = root
    for step in str(reference).split("/")[1:]:
        key = unquote(step).replace("~1", "/").replace("~0", "~")
        if isinstance(found, list):
            found = {str(at): item for at, item in enumerate(found)}
        found = found.get(key, True) if isinstance(found, Mapping) else True
    return found


def property_schema(root: Schema, schema: Schema, key: str) -> Schema:
    """Gather what an object's property may be, in any of the object's alternatives."""
    found = []
    for owner in _alternatives(root, schema):
        properties = owner.get("properties")
        own = properties.get(key) if isinstance(properties, Mapping) else None
        found.append(own or owner.get("additionalProperties"))
    return {"anyOf": found}


def item_schema(root: Schema, schema: Schema) -> Schema:
    return {"anyOf": [owner.get("items") for owner in _alternatives(root, schema)]}


def allowed_types(root: Schema, schema: Schema) -> frozenset[str] | None:
    """Return the types that a value may have, with integers as numbers, or None for any."""
    types: set[str] = set()
    for one in _alternatives(root, schema):
        values = [one["const"]] if "const" in one else one.get("enum")
        named = one.get("type", [])
        if isinstance(values, list):
            named = [_TYPE_NAMES.get(type(value), "number") for value in values]
        types.update(map(str, named if isinstance(named, list) else [named]))
    return frozenset("number" if one == "integer" else one for one in types) or None


def _alternatives(root: Schema, schema: object) -> list[Schema]:
    found: dict[int, Schema] = {}
    pending = [schema]
    while pending:
        if isinstance(one := pending.pop(), Mapping) and id(one) not in found:
            found[id(one)] = one
            pending += [referent(root, one["$ref"])] if "$ref" in one else []
            for combiner in ("allOf", "anyOf", "oneOf"):
                pending += one[combiner] if isinstance(one.get(combiner), list) else []
    return [*found.values()]


def enforceable(root: Schema, closes_objects: bool = False) -> tuple[Schema, set[str]]:
    """The schema without the keywords that cannot be enforced, and their names. If it
    `closes_objects`, an object that does not say otherwise has only its declared keys."""
    dropped: set[str] = set()
    objects: list[dict[str, Any]] = []
    intersects = False

    def reduced(given: Any) -> Any:
        nonlocal intersects
        if not isinstance(given, Mapping):
            return given
        schema = dict(given)
        _rewrite_key_names(schema, root)
        _reduce_text_keywords(schema, dropped)
        _check_one_of(schema, root, dropped)
        for key in _UNENFORCED & schema.keys():
            if schema.pop(key) is not False or key != "uniqueItems":
                dropped.add(key)
        for key, value in schema.items():
            if key in _NAMED_SCHEMAS and isinstance(value, Mapping):
                schema[key] = {name: reduced(one) for name, one in value.items()}
            elif key in _LISTED_SCHEMAS and isinstance(value, list):
                schema[key] = [*map(reduced, value)]
            elif key in _ONE_SCHEMA:
                schema[key] = reduced(value)
        combines = not _COMBINERS.isdisjoint(schema)
        intersects |= len(schema.get("allOf", ())) > 1 or (combines and "properties" in schema)
        if not combines and (schema.get("properties") or given is root):
            objects.append(schema)
        return schema

    schema = reduced(root)
    # Where schemas are intersected, each one's keys are additional to the others.
    for one in objects if closes_objects and not intersects else ():
        if "additionalProperties" not in one:
            properties = one.get("properties", {})
            undeclared = {key: True for key in one.get("required", ()) if key not in properties}
            one |= {"properties": properties | undeclared, "additionalProperties": False}
    return schema, dropped


def _rewrite_key_names(schema: dict[str, Any], root: Schema) -> None:
    """A record's keys are often any string, or one of a few, and both can be enforced."""
    names = schema.get("propertyNames")
    if isinstance(names, Mapping) and "$ref" in names:
        names = referent(root, names["$ref"])
    if not isinstance(names, Mapping):
        return
    listed = [names["const"]] if "const" in names else names.get("enum")
    if listed and "properties" not in schema:
        value = schema.get("additionalProperties", True)
        schema |= {"properties": dict.fromkeys(listed, value), "additionalProperties": False}
    elif names.keys() - {"type", "title", "description"}:
        return
    del schema["propertyNames"]


def _check_one_of(schema: dict[str, Any], root: Schema, dropped: set[str]) -> None:
    """A discriminator's key is always written, even where it has a default."""

    def resolve(one: Any) -> Any:
        return referent(root, one["$ref"]) if isinstance(one, Mapping) and "$ref" in one else one

    if not isinstance(branches := schema.get("oneOf"), list):
        return
    discriminator, required = schema.get("discriminator"), schema.get("required", [])
    tag = discriminator.get("propertyName") if isinstance(discriminator, Mapping) else None
    if isinstance(tag, str) and isinstance(required, list):
        schema["required"] = required + [tag] * (tag not in required)
    else:
        tag = None
    if not are_disjoint(branches, resolve, tag):
        dropped.add("oneOf whose branches may overlap (anyOf allows that)")


def _reduce_text_keywords(schema: dict[str, Any], dropped: set[str]) -> None:
    if isinstance(name := schema.get("format"), str) and name not in _FORMATS:
        del schema["format"]
        if re.fullmatch("uuid[1-8]", name):
            schema.setdefault("pattern", _UUID.format(name[-1]))
        elif name not in _FREE_FORMATS:
            dropped.add(f"format {name}")
    pattern = schema.get("pattern")
    if isinstance(pattern, str) and _NOT_REGULAR.search(pattern.replace("\\\\", "")):
        del schema["pattern"]
        dropped.add("pattern with a lookaround or a backreference")


def refuse_unenforced(keywords: Collection[str], owner: str) -> None:
    if keywords:
        raise RequestError(
            f"the schema of {owner} has what cannot be enforced: {', '.join(sorted(keywords))}; "
            "remove that, and check the reply for it"
        )
