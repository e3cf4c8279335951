"""A grammar can only offer a schema's branches, which is `oneOf` if no value fits two of them."""

import json
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

_MOST_DEPTH = 4
_TYPES = {str: "string", bool: "boolean", int: "number", float: "number", type(None): "null"}


def are_disjoint(
    given: Sequence[Any], resolve: Callable[[Any], Any], tag: object = None, depth: int = 0
) -> bool:
    """True only where that is certain. `tag` is a key that every object is made to have."""
    branches = [*map(resolve, given)]
    if depth > _MOST_DEPTH or not all(isinstance(one, Mapping) for one in branches):
        return len(branches) < 2
    values: Counter[str] = Counter()
    listed_types, by_type = set[str](), defaultdict[str, list[Mapping[str, Any]]](list)
    for branch in branches:
        if isinstance(
            listed := [branch["const"]] if "const" in branch else branch.get("enum"), list
        ):
            if any(type(one) not in _TYPES for one in listed):
                return False
            values.update({json.dumps(int(one) if _is_whole(one) else one) for one in listed})
            listed_types |= {_TYPES[type(one)] for one in listed}
        elif isinstance(types := branch.get("type"), str | list):
            for name in {str(one) for one in ([types] if isinstance(types, str) else types)}:
                by_type["number" if name == "integer" else name].append(branch)
        else:
            return len(branches) < 2
    if max(values.values(), default=0) > 1 or listed_types & by_type.keys():
        return False
    objects = by_type.pop("object", [])
    if any(len(alike) > 1 for alike in by_type.values()):
        return False
    if len(objects) < 2:
        return True
    required = [{*map(str, _part(one, "required", list))} | {tag} - {None} for one in objects]
    properties = [_part(one, "properties", dict) for one in objects]
    for key in set.intersection(*required):
        if are_disjoint([own.get(key) for own in properties], resolve, depth=depth + 1):
            return True
    # Or else each must have a key that no other allows.
    allowing = Counter(key for own in properties for key in own)
    return all(
        one.get("additionalProperties") is False
        and "patternProperties" not in one
        and any(key in own and allowing[key] == 1 for key in keys)
        for one, keys, own in zip(objects, required, properties, strict=True)
    )


def _is_whole(value: object) -> bool:
    return isinstance(value, float) and value.is_integer()


def _part(schema: Mapping[str, Any], key: str, kind: type) -> Any:
    return schema[key] if isinstance(schema.get(key), kind) else kind()
