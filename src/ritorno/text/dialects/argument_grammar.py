"""The grammar of one tool's arguments, in a dialect's syntax.

llguidance compiles schemas only to JSON. It is given every part that is JSON, and the rest is
spelt out here.
"""

import json
import re
from collections.abc import Mapping, Sequence
from os.path import commonprefix
from typing import Any

from ritorno.text.chat.conversation import FREE_FORM_KEY
from ritorno.text.dialects.description import JSON, Elements, Literals, Syntax, Tags
from ritorno.text.dialects.escaped_grammar import escaped_grammar
from ritorno.text.dialects.lark import ANY_TEXT, Rules, either
from ritorno.text.dialects.writing import written_content, written_key, written_literal
from ritorno.text.grammars.schemas import JSON_TYPES, Schema, referent, styled_schema

_NAME = "/[A-Za-z_][A-Za-z0-9_.-]*/"
_TAG_NAME = "/[A-Za-z_][A-Za-z0-9_.-]*>/"
_IN_PATTERN = {"/": "\\/", "\n": "\\n"}
# What only llguidance's own compiler enforces.
_JSON_ONLY = ("allOf", "patternProperties", "prefixItems", "minProperties", "maxProperties")


class ArgumentGrammar:
    def __init__(self, rules: Rules, root: Schema) -> None:
        self._rules, self._root = rules, root
        self._by_reference: dict[str, str] = {}
        self.unenforced: set[str] = set()

    def arguments(self, syntax: Syntax) -> str:
        if syntax == JSON:
            return self._rules.rule(f"%json {styled_schema({'type': 'object', **self._root})}")
        objects = [one for one in self._branches(self._root) if "object" in _types(one)]
        return either(self._top_object(one, syntax) for one in objects or [{}])

    def free_form(self, grammar: str, syntax: Syntax) -> str:
        """The arguments of a tool whose one text is a sentence of a Lark grammar."""
        if isinstance(syntax, Tags):
            before = syntax.before_key + FREE_FORM_KEY + syntax.before_value
            after = syntax.after_value + syntax.after_argument
        elif isinstance(syntax, Elements):
            before, after = syntax.opening(FREE_FORM_KEY), f"{syntax.end}{FREE_FORM_KEY}>"
        else:
            quote, key = syntax.raw_quote or '"', written_key(FREE_FORM_KEY, syntax, True)
            before, after = syntax.opening + key + quote, quote + syntax.closing
            grammar = grammar if syntax.raw_quote else escaped_grammar(grammar)
        text = self._rules.rule(f"%lark {{\n{grammar}\n}}")
        return f"{self._rules.literal(before)} {text} {self._rules.literal(after)}"

    def _top_object(self, schema: Schema, syntax: Syntax) -> str:
        if isinstance(syntax, Literals):
            return self._object(schema, syntax, is_argument=True)
        if isinstance(syntax, Elements):
            return self._children(schema, syntax, is_argument=True)
        rules, required, parts = self._rules, schema.get("required", ()), []
        for key, value in schema.get("properties", {}).items():
            opening = rules.literal(syntax.before_key + key + _shared_start(syntax))
            name = rules.rule(f"{opening} {self._tagged(value, syntax)}")
            parts.append(name + "?" * (key not in required))
        if (others := schema.get("additionalProperties", False)) is not False:
            opening = f"{rules.literal(syntax.before_key)} /[\\w.-]+/"
            value = self._tagged(others, syntax)
            parts.append(f"({opening} {rules.literal(_shared_start(syntax))} {value})*")
        return rules.rule(" ".join(parts))

    def _branches(self, schema: object) -> list[Schema]:
        """The alternatives of a schema, with references followed."""
        found, pending, seen = list[Schema](), [schema], set()
        while pending:
            one = pending.pop()
            if not isinstance(one, Mapping):
                found += [{}] * (one is not False)
            elif "$ref" in one:
                if str(one["$ref"]) not in seen:
                    seen.add(str(one["$ref"]))
                    pending.append(referent(self._root, one["$ref"]))
            elif len(one.get("allOf", ())) == 1:
                pending.append(one["allOf"][0])
            elif (options := one.get("anyOf") or one.get("oneOf")) and "properties" not in one:
                pending += reversed(options)
            else:
                self.unenforced.update(key for key in (*_JSON_ONLY, "anyOf", "oneOf") if key in one)
                found.append(one)
        return found

    def _json(self, schema: Schema) -> str:
        text = styled_schema(schema)
        if '"$ref"' in text:  # References start at the tool's schema, which must come along.
            text = styled_schema({**schema, "$defs": {"tool": self._root}})
            text = text.replace('"$ref": "#', '"$ref": "#/$defs/tool')
        return self._rules.rule(f"%json {text}")

    def _tagged(self, schema: object, tags: Tags) -> str:
        rules, options = self._rules, []
        ending, shared = rules.literal(tags.after_value), len(_shared_start(tags))
        as_text, as_json = (tags.before(is_string)[shared:] for is_string in (True, False))
        for one in self._branches(schema):
            if (values := _listed(one)) is not None:
                texts = (
                    as_text + v if isinstance(v, str) else as_json + written_literal(v, JSON)
                    for v in values
                )
                options += [rules.literal(text + tags.after_value) for text in texts]
                continue
            if "string" in (types := _types(one)):
                text = rules.text_before(tags.after_value, self._raw_text(one))
                options.append(f"{rules.literal(as_text)} {text}")
            if (others := sorted(types - {"string"})) and (types != JSON_TYPES or as_json):
                value = self._json({**one, "type": others})
                options.append(f"{rules.literal(as_json)} {value} {ending}")
        empty = rules.literal(as_text + tags.after_value)
        return f"{either(options or [empty])} {rules.literal(tags.after_argument)}"

    def _raw_text(self, schema: Schema) -> str:
        self.unenforced.update({"format"} & schema.keys())
        terms = []
        if "minLength" in schema or "maxLength" in schema:
            least, most = int(schema.get("minLength", 0)), schema.get("maxLength")
            terms.append(f"/(?s:.{{{least},{'' if most is None else int(most)}}})/")
        if pattern := schema.get("pattern"):
            before = "" if pattern.startswith("^") else "(?s:.*)"
            after = "" if pattern.endswith("$") and not pattern.endswith("\\$") else "(?s:.*)"
            inner = pattern[not before : len(pattern) - (not after)]
            inner = re.sub(r"\\.|[/\n]", lambda match: _IN_PATTERN.get(match[0], match[0]), inner)
            terms.append(f"/{before}(?:{inner}){after}/")
        return " & ".join(terms) or ANY_TEXT

    def _value(self, schema: object, syntax: Literals | Elements) -> str:
        """Named before it is built, since a schema may refer to itself."""
        key = json.dumps(schema)
        if key not in self._by_reference:
            name = self._by_reference[key] = self._rules.new_name()
            options = [text for one in self._branches(schema) for text in self._forms(one, syntax)]
            self._rules.define(name, " | ".join(options))
        return self._by_reference[key]

    def _element(self, key: str, schema: object, syntax: Elements) -> str:
        opening, name = map(self._rules.literal, (syntax.opening(key), f"{key}>"))
        return self._rules.rule(f"{opening} {self._value(schema, syntax)} {name}")

    def _children(self, schema: Schema, syntax: Elements, is_argument: bool) -> str:
        """A grammar cannot hold a closing tag to a name that the model chose, so the reader
        passes over that name."""
        required, properties = schema.get("required", ()), schema.get("properties", {})
        parts = [
            self._element(key, own, syntax) + "?" * (key not in required)
            for key, own in properties.items()
        ]
        others = schema.get("additionalProperties", not is_argument)
        if others is not False:
            start, value = self._rules.literal(syntax.start), self._value(others, syntax)
            parts.append(f"({start} {_TAG_NAME} {value} {_TAG_NAME})*")
        return self._rules.rule(" ".join(parts))

    def _contents(self, schema: Schema, syntax: Elements) -> list[str]:
        """Each form runs on into the closing tag, up to its name."""
        rules, types, end = self._rules, _types(schema), self._rules.literal(syntax.end)
        if (values := _listed(schema)) is not None:
            return [rules.literal(written_content(one, syntax) + syntax.end) for one in values]
        forms = [rules.text_before(syntax.end, self._raw_text(schema))] if "string" in types else []
        if scalars := sorted(types - {"array", "object", "string"}):
            forms.append(f"{self._json(_of_scalars(schema, scalars))} {end}")
        if "array" in types:
            item = self._element(syntax.item, schema.get("items", True) or True, syntax)
            least, most = int(schema.get("minItems", 0)), schema.get("maxItems")
            count = f"{{{least},{'' if most is None else int(most)}}}"
            forms.append(end if most == 0 else f"{item}{count} {end}")
        if "object" in types:
            forms.append(f"{self._children(schema, syntax, is_argument=False)} {end}")
        return forms

    def _forms(self, schema: Schema, syntax: Literals | Elements) -> list[str]:
        if isinstance(syntax, Elements):
            return self._contents(schema, syntax)
        rules, types = self._rules, _types(schema)
        if (values := _listed(schema)) is not None:
            return [rules.literal(written_literal(value, syntax)) for value in values]
        words = [syntax.true, syntax.false] * ("boolean" in types)
        forms = [*map(rules.literal, words + [syntax.null] * ("null" in types))]
        as_json = types & {"integer", "number", *(() if syntax.raw_quote else ["string"])}
        if as_json:
            forms.append(self._json(_of_scalars(schema, sorted(as_json))))
        if "string" in types and syntax.raw_quote:
            text = rules.text_before(syntax.raw_quote, self._raw_text(schema))
            forms.append(f"{rules.literal(syntax.raw_quote)} {text}")
        if "array" in types:
            forms.append(self._array(schema, syntax))
        if "object" in types:
            forms.append(self._object(schema, syntax, is_argument=False))
        return forms

    def _array(self, schema: Schema, syntax: Literals) -> str:
        item = self._value(schema.get("items", True) or True, syntax)
        least, most = int(schema.get("minItems", 0)), schema.get("maxItems")
        if most == 0:
            return '"[]"'
        more = f"{{{max(least - 1, 0)},{'' if most is None else int(most) - 1}}}"
        items = f"({item} ({self._rules.literal(syntax.comma)} {item}){more})"
        return f'"[" {items}{"?" * (not least)} "]"'

    def _object(self, schema: Schema, syntax: Literals, is_argument: bool) -> str:
        rules, properties = self._rules, schema.get("properties", {})
        members = [
            (
                f"{rules.literal(written_key(key, syntax, is_argument))} "
                + self._value(properties[key], syntax),
                key in schema.get("required", ()),
            )
            for key in (sorted(properties, key=str.lower) if syntax.raw_quote else properties)
        ]
        other = None
        if (others := schema.get("additionalProperties", not is_argument)) is not False:
            name = _NAME if syntax.raw_quote or is_argument else self._json({"type": "string"})
            assign = rules.literal(syntax.assign if is_argument else syntax.colon)
            other = f"{name} {assign} {self._value(others, syntax)}"
        opening, closing = (syntax.opening, syntax.closing) if is_argument else "{}"
        inside = self._separated(members, other, rules.literal(syntax.comma))
        return f"{rules.literal(opening)} {inside} {rules.literal(closing)}"

    def _separated(self, members: Sequence[tuple[str, bool]], other: str | None, comma: str) -> str:
        """Built from the end: `rest` follows some member, and `first` follows none."""
        rest = f"({comma} {other})*" if other else ""
        first = f"({other} {rest})?" if other else ""
        for member, is_required in reversed(members):
            with_it = f"{member} {rest}"
            first = self._rules.rule(
                with_it if is_required else f"{with_it} | {first or chr(34) * 2}"
            )
            rest = self._rules.rule(f"({comma} {member}){'?' * (not is_required)} {rest}")
        return first


def _listed(schema: Schema) -> list[Any] | None:
    return [schema["const"]] if "const" in schema else schema.get("enum")


def _of_scalars(schema: Schema, types: list[str]) -> Schema:
    own = {key: value for key, value in schema.items() if not isinstance(value, dict | list)}
    return {**own, "type": types}


def _types(schema: Schema) -> frozenset[str]:
    named = schema.get("type", "object" if "properties" in schema else JSON_TYPES)
    return frozenset([named] if isinstance(named, str) else named)


def _shared_start(tags: Tags) -> str:
    """Return what follows a key whatever its value is."""
    return commonprefix([tags.before(True), tags.before(False)])  # noqa: RUF071
