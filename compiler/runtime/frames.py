"""Reads pandas and Arrow tables, records and arrays of objects in one way, without importing either library."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from compiler.runtime.categories import is_null
from compiler.runtime.failures import unfit_input

NULL = object()  # a missing cell, as a file or a request marks one
_FEW_CELLS = 2048  # Python's own loop is quicker on these than a call to pandas for each column
_WIDE = np.dtype("float64")


class Column(NamedTuple):
    """Either an array of numbers, or a list of values with each row's position in it."""

    dtype: np.dtype[Any]  # which decides the type that a library would compute in
    values: Any
    positions: np.ndarray | None = None
    is_categorical: bool = False  # the positions are pandas' own codes


def _numeric_type(dtype: Any) -> np.dtype[Any]:
    dtype = getattr(dtype, "numpy_dtype", dtype)
    return dtype if isinstance(dtype, np.dtype) and dtype.kind in "fiub" else _WIDE


def _from_cells(cells: Sequence[Any], dtype: np.dtype[Any] = _WIDE) -> Column:
    places: dict[Any, int] = {}
    try:
        positions = [places.setdefault(cell, len(places)) for cell in cells]
    except TypeError:
        raise unfit_input("A table's cells must be single values, not lists.") from None
    return Column(dtype, list(places), np.array(positions, np.intp))


def _from_pandas(series: Any) -> Column:
    dtype = series.dtype
    if isinstance(dtype, np.dtype) and dtype.kind in "fiub":
        return Column(dtype, series.to_numpy())
    if dtype.name == "category":
        return Column(_WIDE, [*dtype.categories.tolist(), np.nan], series.array.codes, is_categorical=True)
    if dtype.kind == "f":
        return Column(_numeric_type(dtype), series.to_numpy(_WIDE, na_value=np.nan))
    try:
        positions, distinct = series.factorize()
    except TypeError:
        return _from_cells(series.tolist())
    gaps = np.flatnonzero(positions < 0)  # position -1 is the last value
    if dtype.name == "object":
        positions[gaps[[cell is None for cell in series.to_numpy()[gaps]]]] = -2
    return Column(_numeric_type(dtype), [*distinct.tolist(), None, getattr(dtype, "na_value", np.nan)], positions)


def _from_arrow(column: Any) -> Column:
    column = column.combine_chunks() if hasattr(column, "combine_chunks") else column
    kind = str(column.type)
    dtype = np.dtype(column.type.to_pandas_dtype()) if kind.startswith(("int", "uint", "bool")) else _WIDE
    if kind in ("float", "double", "halffloat") or (dtype is not _WIDE and not column.null_count):
        numbers = column.to_numpy(zero_copy_only=False)
        return Column(numbers.dtype, numbers)
    if "<" in kind and not kind.startswith("dictionary"):
        return _from_cells(column.to_pylist())
    encoded = column.dictionary_encode()
    values = [NULL if value is None else value for value in encoded.dictionary.to_pylist()]
    return Column(_WIDE, [*values, NULL], encoded.indices.cast("int64").fill_null(-1).to_numpy())


def read_column(cells: Any) -> Column:
    if hasattr(cells, "iloc"):
        return _from_pandas(cells)
    if hasattr(cells, "null_count") and hasattr(cells, "type"):
        return _from_arrow(cells)
    if isinstance(cells, (np.ndarray, np.generic)):
        if cells.dtype.kind in "mMc":
            return _from_cells(list(map(str, cells.ravel())))
        return Column(cells.dtype, cells.ravel()) if cells.dtype.kind in "fiub" else _from_cells(cells.ravel().tolist())
    cells = [cells] if isinstance(cells, (str, bytes)) or not hasattr(cells, "__len__") else cells
    return _from_cells([NULL if is_null(cell) else cell for cell in cells])


class Frame:
    """Named columns. A few rows can also be had as plain lists, with each column's type."""

    def __init__(self, names: Sequence[Any], cells: Any) -> None:
        self.names = tuple(names)
        self._cells = cells

    def column(self, place: int) -> Column:
        return read_column(self._cells(place))

    def few_rows(self) -> tuple[list[list[Any]], Sequence[Any]] | None:
        return None


class _PandasFrame(Frame):
    def __init__(self, frame: Any) -> None:
        super().__init__(frame.columns.tolist(), lambda place: frame.iloc[:, place])
        self._frame = frame

    def few_rows(self) -> tuple[list[list[Any]], Sequence[Any]] | None:
        if not 0 < len(self._frame) * len(self.names) <= _FEW_CELLS:
            return None
        return self._frame.to_numpy(object).tolist(), list(map(_numeric_type, self._frame.dtypes.tolist()))


class _Records(Frame):
    def __init__(self, records: Sequence[Mapping[Any, Any]]) -> None:
        names = [name for name in records[0] if all(name in record for record in records)]
        super().__init__(names, lambda place: [record[names[place]] for record in records])
        self._records = records

    def few_rows(self) -> tuple[list[list[Any]], Sequence[Any]] | None:
        if len(self._records) * len(self.names) > _FEW_CELLS:
            return None
        cells = ([record[name] for name in self.names] for record in self._records)
        rows = [[NULL if cell is None else cell for cell in row] for row in cells]
        return rows, [cell.dtype if isinstance(cell, np.float32) else _WIDE for cell in rows[0]]


def as_frame(table: Any) -> Frame | None:
    """None unless it has named columns."""
    if hasattr(table, "iloc"):
        return _PandasFrame(table) if hasattr(table, "columns") else _Records([table.to_dict()])
    if hasattr(table, "to_arrow") and hasattr(table, "columns"):
        table = table.to_arrow()
    if hasattr(table, "schema") and hasattr(table, "column"):
        return Frame(table.schema.names, table.column)
    if isinstance(table, np.ndarray) and table.dtype.names:
        names = table.dtype.names
        return Frame(names, lambda place: table[names[place]])
    if isinstance(table, Mapping):
        columns = list(table.values())
        is_record = all(isinstance(cell, (str, bytes)) or not hasattr(cell, "__len__") for cell in columns)
        return _Records([table]) if is_record else Frame(list(table), columns.__getitem__)
    if isinstance(table, (list, tuple)) and table and all(isinstance(row, Mapping) for row in table):
        return _Records(table)
    return None
