"""Between MaxCompute's column types and Arrow's."""

from __future__ import annotations

import re
from typing import Any

import pyarrow as pa
from odps import types

from compiler.predict.places import NAME
from compiler.predict.tensors import is_list

_PLAIN = {
    "boolean": pa.bool_(),
    "tinyint": pa.int8(),
    "smallint": pa.int16(),
    "int": pa.int32(),
    "bigint": pa.int64(),
    "float": pa.float32(),
    "double": pa.float64(),
    "string": pa.string(),
    "binary": pa.binary(),
    "date": pa.date32(),
    "datetime": pa.timestamp("ms"),
    "timestamp": pa.timestamp("ns"),
}
# MaxCompute lacks these, so each takes the narrowest type that holds all its values.
_WIDER = {
    pa.uint8(): "smallint",
    pa.uint16(): "int",
    pa.uint32(): "bigint",
    pa.uint64(): "decimal(20,0)",
    pa.float16(): "float",
    pa.date64(): "date",
    pa.null(): "string",
    pa.large_string(): "string",
    pa.string_view(): "string",
    pa.large_binary(): "binary",
}
_NAMES = {kind: name for name, kind in _PLAIN.items()} | _WIDER


def arrow_type(kind: Any) -> pa.DataType:
    """As the storage API sends it. PyODPS's own table takes a decimal's scale of 0 for 18."""
    if isinstance(kind, types.Array):
        return pa.list_(arrow_type(kind.value_type))
    if isinstance(kind, types.Map):
        return pa.map_(arrow_type(kind.key_type), arrow_type(kind.value_type))
    if isinstance(kind, types.Struct):
        return pa.struct([(name, arrow_type(member)) for name, member in kind.field_types.items()])
    if isinstance(kind, types.Decimal):
        return pa.decimal128(38, 18) if kind.precision is None else pa.decimal128(kind.precision, kind.scale or 0)
    return _PLAIN.get(kind.name.removesuffix("_ntz"), pa.string())


def type_name(kind: pa.DataType) -> str:
    """As SQL spells it. Raises TypeError where MaxCompute has none."""
    if isinstance(kind, pa.BaseExtensionType):
        return type_name(kind.storage_type)
    if pa.types.is_dictionary(kind):
        return type_name(kind.value_type)
    if is_list(kind):
        return f"array<{type_name(kind.value_type)}>"
    if pa.types.is_map(kind):
        return f"map<{type_name(kind.key_type)},{type_name(kind.item_type)}>"
    if pa.types.is_struct(kind) and all(re.fullmatch(NAME, member.name) for member in kind):
        return f"struct<{','.join(f'`{member.name}`:{type_name(member.type)}' for member in kind)}>"
    if pa.types.is_decimal(kind) and kind.precision <= 38:
        return f"decimal({kind.precision},{kind.scale})"
    if pa.types.is_timestamp(kind):
        return "datetime" if kind.unit in ("s", "ms") else "timestamp"
    if kind not in _NAMES:
        raise TypeError(kind)
    return _NAMES[kind]


def holds(column: pa.DataType, given: pa.DataType) -> bool:
    """Whether a column takes every value of the given type unchanged. Both are among MaxCompute's."""
    if is_list(column) and is_list(given):
        return holds(column.value_type, given.value_type)
    is_same_kind = any(test(column) and test(given) for test in (pa.types.is_integer, pa.types.is_floating))
    return bool(column == given or (is_same_kind and column.bit_width > given.bit_width))
