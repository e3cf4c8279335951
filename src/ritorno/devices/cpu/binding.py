"""Packs a kernel's arguments by the field names and types that the native core exports."""

import struct
from collections.abc import Callable, Mapping
from typing import Any

from ritorno.devices.cpu.memory import address_of
from ritorno.ir.buffers import Buffer, KVCache, Matrix

FieldType = tuple[str, str, list["FieldType"]]
"""The kind, names and members of a FieldType in csrc/fields.h."""

Words = tuple[int | float, ...]
Converter = Callable[[Any], Words]


def packer(kernel: str, arguments: FieldType) -> Callable[[Any], bytes]:
    """Return a function from a kernel's fields, as a dict by name, to the bytes of its struct. A
    field that is missing, unknown or of the wrong type raises TypeError."""
    pack, convert = struct.Struct(_layout(arguments)).pack, _converter(arguments)

    def packed(fields: Any) -> bytes:
        try:
            return pack(*convert(fields))
        except (AttributeError, KeyError, TypeError, struct.error) as problem:
            raise TypeError(f"the kernel {kernel} takes ({arguments[1]}): {problem}") from problem

    return packed


def _layout(field: FieldType) -> str:
    kind, _, members = field
    return "".join(map(_layout, members)) if kind == "struct" else "d" if kind == "real" else "q"


def _converter(field: FieldType) -> Converter:
    kind, names, members = field
    if kind == "address":
        address = _typed_address(names)
        return lambda value: (address(value),)
    if kind == "enum":
        codes = _codes(field)
        return lambda name: (codes[name],)
    return _VIEWS[names](members) if names in _VIEWS else _struct(names.split(", "), members)


def _codes(enum: FieldType) -> dict[str, int]:
    return {name: code for code, name in enumerate(enum[1].split(", "))}


def _typed_address(element: str) -> Callable[[Buffer | int | None], int]:
    """An address is a buffer of the right elements, a number for host memory, or None."""

    def address(value: Buffer | int | None) -> int:
        if not isinstance(value, Buffer):
            return value or 0
        if element not in (value.dtype.label, "any"):
            raise TypeError(f"a buffer of {value.dtype.label} was given for one of {element}")
        return address_of(value)

    return address


def _struct(names: list[str], members: list[FieldType]) -> Converter:
    # Most fields are numbers, which are taken as they are since a call for each slows capture.
    converters = [
        (name, _converter(member) if member[0] in ("address", "enum", "struct") else None)
        for name, member in zip(names, members, strict=True)
    ]

    def convert(fields: Mapping[str, Any]) -> Words:
        if len(fields) != len(converters):
            raise TypeError(f"{sorted(fields.keys() ^ names)} are missing or unknown")
        words: Words = ()
        for name, converter in converters:
            words += converter(fields[name]) if converter else (fields[name],)
        return words

    return convert


def _rows(members: list[FieldType]) -> Converter:
    address = _typed_address(members[0][1])

    def convert(rows: Buffer | None) -> Words:
        return (address(rows), rows.columns + rows.gap_columns) if rows else (0, 0)

    return convert


def _live_rows(members: list[FieldType]) -> Converter:
    return lambda rows: (address_of(rows.live.total), rows.live.skipped, rows.rows)


def _matrix(members: list[FieldType]) -> Converter:
    codes = _codes(members[1])

    def convert(matrix: Matrix) -> Words:
        code = codes[matrix.format_label]
        shape = matrix.outputs, matrix.inputs, matrix.gated
        return address_of(matrix.data), code, *shape, matrix.groups.size, matrix.groups.is_permuted

    return convert


def _cache(members: list[FieldType]) -> Converter:
    codes = _codes(members[1])

    def convert(cache: KVCache | None) -> Words:
        if not cache:
            return (0,) * len(members)
        blocks, shape = cache.blocks, cache.shape
        sizes = cache.block_size, shape.heads, shape.key_size, shape.value_size
        return address_of(blocks), codes[blocks.dtype.label], *sizes, shape.is_latent

    return convert


# The structs that one Python object fills. They are known by their members, so that a change to one
# on the C++ side cannot go unnoticed.
_VIEWS: Mapping[str, Callable[[list[FieldType]], Converter]] = {
    "data, stride": _rows,
    "total, skipped, capacity": _live_rows,
    "data, format, columns, depth, gated, group, permuted": _matrix,
    "data, format, block_size, heads, key_size, value_size, is_latent": _cache,
}
