"""Rows of numbers on their way through a model, and what is known of where they came from."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from compiler.errors import InputError
from compiler.ir.forest import Forest
from compiler.ir.forest_rows import rows_on_thresholds
from compiler.ir.trees import Trees, make_forest
from compiler.loaders.onnx_writer import OnnxWriter, Wire


@dataclass
class RowMaker:
    """Makes input rows that exercise a model, from what its steps say of the values that they expect."""

    columns: int
    centre: dict[int, tuple[float, float]] = field(default_factory=dict)  # a column's middle and spread
    categories: dict[int, np.ndarray] = field(default_factory=dict)
    forests: list[tuple[Forest, Table]] = field(default_factory=list)

    def __call__(self, random: np.random.Generator, count: int) -> np.ndarray:
        rows = random.standard_normal((count, self.columns))
        for column, (middle, spread) in self.centre.items():
            rows[:, column] = rows[:, column] * spread + middle
        for forest, table in self.forests:
            chosen = rows_on_thresholds(forest, table.columns, random, count)
            for i in np.flatnonzero((table.origin >= 0) & ~np.isnan(chosen).all(axis=0)):
                picked = ~np.isnan(chosen[:, i])
                rows[picked, table.origin[i]] = chosen[picked, i] * table.scale[i] + table.shift[i]
        for column, values in self.categories.items():
            rows[:, column] = random.choice(values, count)
        return rows


@dataclass(frozen=True)
class Table:
    """Column i was input column `origin[i]`, which is `scale[i]` times it plus `shift[i]`; or else origin is -1."""

    writer: OnnxWriter
    rows: RowMaker
    wire: Wire
    origin: np.ndarray
    scale: np.ndarray
    shift: np.ndarray
    sparse: bool = False  # the source library holds it as a sparse matrix, whose zeros XGBoost takes for missing

    @staticmethod
    def of_input(writer: OnnxWriter) -> Table:
        (wire,) = writer.inputs.values()
        count = wire.shape[1] or 0
        return Table(writer, RowMaker(count), wire, np.arange(count), np.ones(count), np.zeros(count))

    @property
    def columns(self) -> int:
        return len(self.origin)

    @property
    def dtype(self) -> str:
        return self.wire.dtype

    def holding(self, wire: Wire) -> Table:
        """The same columns, with the same meaning."""
        return replace(self, wire=wire)

    def cast(self, dtype: Any) -> Table:
        return self.holding(self.writer.cast(self.wire, np.dtype(dtype).name))

    def derived(self, wire: Wire, sparse: bool = False) -> Table:
        """New columns."""
        count = wire.shape[1] or 0
        return Table(self.writer, self.rows, wire, np.full(count, -1), np.ones(count), np.zeros(count), sparse)

    def select(self, columns: Any) -> Table:
        at = np.arange(self.columns)[columns]
        wire = self.wire if np.array_equal(at, np.arange(self.columns)) else self.writer.Gather(self.wire, at, axis=1)
        return replace(self, wire=wire, origin=self.origin[at], scale=self.scale[at], shift=self.shift[at])

    def rescaled(self, wire: Wire, scale: Any, shift: Any) -> Table:
        """The old columns are `scale` times the new, plus `shift`."""
        table = replace(self, wire=wire, scale=self.scale * scale, shift=self.scale * shift + self.shift)
        self.rows.centre |= {
            o: (b, a) for o, a, b in zip(table.origin, table.scale, table.shift, strict=True) if o >= 0
        }
        return table

    def expect_categories(self, column: int, values: np.ndarray) -> None:
        if self.origin[column] >= 0 and values.size:
            self.rows.categories[self.origin[column]] = values * self.scale[column] + self.shift[column]

    def require_columns(self, count: int | None) -> None:
        if count is not None and count != self.columns:
            raise InputError(f"it takes {count} columns, but is given {self.columns}.")

    def finite(self, allow_nan: bool = False) -> Table:
        """Fails a run on the values that the source library refuses."""
        o, x = self.writer, self.wire
        size = o.Abs(x)
        return self.holding(o.require(x, o.Not(o.Equal(size, np.inf)) if allow_nan else o.Less(size, np.inf)))

    def where_missing(self, condition: Wire) -> Table:
        return self.holding(self.writer.Where(condition, np.nan, self.wire))

    def through(self, trees: Sequence[Trees], base: np.ndarray) -> Wire:
        if not trees:
            return self.writer.Expand(base, self.writer.vector([self.writer.extent(self.wire, 0), len(base)]))
        forest = make_forest(trees, base, self.dtype, self.columns)
        self.rows.forests.append((forest, self))
        return self.writer.forest(self.wire, forest)

    def times(self, weights: np.ndarray, bias: Any) -> Wire:
        """In the wider of the two types, as numpy would."""
        dtype = np.result_type(self.dtype, weights.dtype)
        self.require_columns(weights.shape[0])
        product = self.writer.MatMul(self.cast(dtype).wire, weights.astype(dtype))
        return self.writer.Add(product, np.asarray(bias, dtype))


def side_by_side(tables: Sequence[Table], sparse: bool) -> Table:
    dtype, first = np.result_type(*(table.dtype for table in tables)), tables[0]
    wire = first.writer.Concat(*(table.cast(dtype).wire for table in tables), axis=1)
    origin, scale, shift = (np.concatenate([getattr(t, name) for t in tables]) for name in ("origin", "scale", "shift"))
    return Table(first.writer, first.rows, wire, origin, scale, shift, sparse)


def one_target_flat(writer: OnnxWriter, y: Wire) -> Wire:
    return writer.Reshape(y, [-1]) if y.shape[1:] == (1,) else y
