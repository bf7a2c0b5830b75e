"""Reads the markers whose elements depend on their position, as formulas: ranges, tables of sizes, and gathers."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from compiler.importer.markers import Marker
from compiler.ir import formula as f
from compiler.ir.formula import Formula
from compiler.ir.graph import Value


def _read_range(m: Marker) -> list[Value]:
    start, step = m.setting
    (result,) = m.new_results()
    offset = f.axis(0) if step == 1 else f.axis(0) * f.size(step)
    return [m.graph.map(offset if start == 0 else f.size(start) + offset, result.shape)]


def _read_sizes(m: Marker) -> list[Value]:
    (result,) = m.new_results()
    values = m.setting
    flat = f.const(0, "int64")
    for axis, extent in enumerate(result.shape):
        flat = flat * f.size(extent) + f.axis(axis) if axis else f.axis(0)

    def pick(start: int, stop: int) -> Formula:
        """Chooses by halves, since a chain with a link for each element would be too deep to read."""
        if len(set(values[start:stop])) == 1:
            return f.size(values[start])
        middle = (start + stop) // 2
        return f.apply("where", f.apply("less", flat, middle), pick(start, middle), pick(middle, stop))

    return [m.graph.map(f.cast(pick(0, len(values)), result.dtype), result.shape)]


def _gathered(m: Marker, index: Formula, axes_after: range) -> list[Value]:
    """Looks up the table at `index` along the marker's axis. A negative index counts from the end."""
    table = m.operands[0]
    (result,) = m.new_results()
    axis = int(m.text)
    index = f.cast(index, "int64")
    index = f.apply("where", f.apply("less", index, 0), index + f.size(table.shape[axis]), index)
    position = (*map(f.axis, range(axis)), index, *map(f.axis, axes_after))
    return [m.graph.map(f.make("lookup", table.dtype, position, table), result.shape)]


def _read_gather(m: Marker) -> list[Value]:
    table, indices = m.operands
    axis = int(m.text)
    rank = len(indices.shape)
    if axis == len(table.shape) - 1 or set(indices.shape) <= {1}:  # they broadcast against the result
        index = indices.read()
    else:
        index = f.make("fetch", indices.dtype, tuple(map(f.axis, range(axis, axis + rank))), indices)
    return _gathered(m, index, range(axis + rank, len(table.shape) + rank - 1))


def _read_gather_elements(m: Marker) -> list[Value]:
    table, indices = m.operands
    return _gathered(m, indices.read(), range(int(m.text) + 1, len(table.shape)))


READERS: dict[str, Callable[[Marker], Any]] = {
    "neo.gather": _read_gather,
    "neo.gather_elements": _read_gather_elements,
    "neo.range": _read_range,
    "neo.sizes": _read_sizes,
}
