"""Reads a multipart form, which is how OpenAI's clients send audio."""

from typing import Any

from python_multipart import FormParser
from python_multipart.exceptions import FormParserError
from python_multipart.multipart import Field, File, parse_options_header

from ritorno.core.errors import RequestError
from ritorno.core.request_limits import MAX_BODY_BYTES, MAX_FORM_FIELDS


def parse_form(content_type: str, data: bytes | bytearray) -> dict[str, Any]:
    """`file` is bytes, a field whose name ends in [] is a list of texts, and any other a text."""
    parts: list[tuple[str, bytes]] = []
    ended = []

    def add(name: bytes | None, value: bytes) -> None:
        if len(parts) == MAX_FORM_FIELDS:
            raise RequestError(f"the form has over {MAX_FORM_FIELDS} fields, the limit")
        parts.append(((name or b"").decode(), value))

    def add_file(file: File) -> None:
        file.file_object.seek(0)
        add(file.field_name, file.file_object.read())

    def add_field(field: Field) -> None:
        add(field.field_name, field.value or b"")

    try:
        FormParser(
            "multipart/form-data",
            add_field,
            add_file,
            lambda: ended.append(True),
            parse_options_header(content_type)[1].get(b"boundary"),
            config={"MAX_MEMORY_FILE_SIZE": MAX_BODY_BYTES},  # Nothing goes to the disk.
        ).write(bytes(data))
        if not ended:
            raise RequestError("the form is not valid: it is cut short")
        return _fields_of(parts)
    except (FormParserError, UnicodeDecodeError) as problem:
        raise RequestError(f"the form is not valid: {problem}") from None


def _fields_of(parts: list[tuple[str, bytes]]) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    for name, value in parts:
        key = name.removesuffix("[]")
        if key != name and isinstance(fields.setdefault(key, []), list):
            fields[key].append(value.decode())
        elif key in fields:
            raise RequestError(f"the form has {key[:100]} twice", key[:100])
        else:
            fields[key] = value if key == "file" else value.decode() or None
    return fields
