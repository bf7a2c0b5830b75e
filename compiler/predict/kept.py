"""The columns that are carried into the result: one type for each, across tables that disagree."""

from __future__ import annotations

from collections.abc import Collection, Mapping

import pyarrow as pa
import pyarrow.compute as pc

from compiler.errors import InputError
from compiler.predict.numbers import is_text, parse
from compiler.predict.tables import Origin, RowError


def widest_type(types: Collection[pa.DataType]) -> pa.DataType:
    """For text whose parts fit these types. Here int32 stands for integers that a float64 holds too."""
    found = set(types) - {pa.null()}
    if pa.string() in found or {pa.int64(), pa.float64()} <= found:
        return pa.string()
    return next((kind for kind in (pa.float64(), pa.int64(), pa.int32()) if kind in found), pa.null())


def _decoded(kind: pa.DataType) -> pa.DataType:
    kind = kind.value_type if pa.types.is_dictionary(kind) else kind
    return pa.string() if kind == pa.string_view() else kind


def common_type(name: str, types: Mapping[Origin, pa.DataType], is_feature: bool) -> pa.DataType:
    """A typed table has its way, if the text in the others fits."""
    typed = list(dict.fromkeys(kind for origin, kind in types.items() if not origin.untyped and kind != pa.null()))
    text = widest_type([kind for origin, kind in types.items() if origin.untyped])
    text = pa.float64() if is_feature and text == pa.string() else text
    if not typed and types and not any(origin.untyped for origin in types):
        return pa.null()
    if not typed:
        return {pa.null(): pa.string(), pa.int32(): pa.int64()}.get(text, text)
    if len(typed) == 1 and (text == pa.null() or is_text(_decoded(typed[0]))):
        # Dictionaries of several files, or of several row groups, may together outgrow a narrow index.
        one = typed[0]
        return pa.dictionary(pa.int32(), one.value_type, one.ordered) if pa.types.is_dictionary(one) else one
    kinds = list(map(_decoded, typed))
    if text != pa.null() and all(pa.types.is_integer(kind) or pa.types.is_floating(kind) for kind in kinds):
        kinds.append(text)
    try:
        return pa.unify_schemas([pa.schema([(name, kind)]) for kind in kinds], promote_options="permissive").types[0]
    except pa.ArrowException:
        examples = {kind: origin for origin, kind in types.items() if kind != pa.null()}
        listed = " and ".join(f"{kind} in {origin.name}" for kind, origin in examples.items())
        raise InputError(f"The kept column {name!r} has types that do not go together: {listed}.") from None


def carry(cells: pa.Array, kind: pa.DataType, origin: Origin, stated: bool) -> pa.Array:
    if cells.type == kind:
        return cells
    if cells.null_count == len(cells):
        return pa.nulls(len(cells), kind)
    if origin.untyped and pa.types.is_floating(kind):
        cells = parse(cells, False, origin.decimal or ".", stated)
    elif origin.untyped and not is_text(_decoded(kind)):
        cells = pc.utf8_trim_whitespace(cells)
        cells = pc.if_else(pc.equal(cells, ""), None, cells)
    try:
        return cells.cast(kind)
    except (pa.ArrowInvalid, pa.ArrowNotImplementedError):
        for row in range(len(cells)):
            try:
                cells.slice(row, 1).cast(kind)
            except pa.ArrowException:
                raise RowError(row, f"holds {cells[row].as_py()!r}, unlike the {kind} of the other files") from None
        raise
