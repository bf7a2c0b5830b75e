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
from compiler.loaders.tabular.input_columns import Coded, InputColumns, is_nan
from compiler.runtime.categories import is_large_id


@dataclass
class RowMaker:
    """Makes input rows that exercise a model, from what its steps say of the values that they expect."""

    columns: int
    centre: dict[int, tuple[float, float]] = field(default_factory=dict)  # a column's middle and spread
    categories: dict[int, np.ndarray] = field(default_factory=dict)
    forests: list[tuple[Forest, Table]] = field(default_factory=list)
    floors: dict[int, float] = field(default_factory=dict)  # a column's values must lie above this
    flags: int = 0  # how many float32 flags follow the columns

    def __call__(self, random: np.random.Generator, count: int) -> np.ndarray:
        rows = random.standard_normal((count, self.columns))
        for column, (middle, spread) in self.centre.items():
            rows[:, column] = rows[:, column] * spread + middle
        for forest, table in self.forests:
            chosen = rows_on_thresholds(forest, table.columns, random, count)
            for i in np.flatnonzero((table.origin >= 0) & ~np.isnan(chosen).all(axis=0)):
                picked = ~np.isnan(chosen[:, i])
                rows[picked, table.origin[i]] = chosen[picked, i] * table.scale[i] + table.shift[i]
        for column, floor in self.floors.items():
            rows[:, column] = floor + np.abs(rows[:, column] - floor)
        for column, values in self.categories.items():
            rows[:, column] = random.choice(values, count)
        if not self.flags:
            return rows
        with np.errstate(over="ignore"):
            narrow = rows.astype(np.float32)
        flagged = (random.random((count, 1)) < 0.25) & np.isfinite(narrow).all(axis=1, keepdims=True)
        return np.hstack([np.where(flagged, narrow, rows), flagged.repeat(self.flags, axis=1)])


@dataclass(frozen=True)
class Table:
    """Column i was input column `origin[i]`, which is `scale[i]` times it plus `shift[i]`; or else origin is -1."""

    writer: OnnxWriter
    rows: RowMaker
    inputs: InputColumns
    wire: Wire
    origin: np.ndarray
    scale: np.ndarray
    shift: np.ndarray
    sparse: bool = False  # the source library holds it as a sparse matrix, whose zeros XGBoost takes for missing
    is_frame: bool = False  # it is the caller's own table, whose columns may differ in type

    @staticmethod
    def of_input(writer: OnnxWriter, inputs: InputColumns) -> Table:
        (wire,) = writer.inputs.values()
        count = inputs.count
        rows = RowMaker(count, flags=(wire.shape[1] or 0) - count)
        data = writer.Slice(wire, [0], [count], [1]) if rows.flags else wire
        return Table(writer, rows, inputs, data, np.arange(count), np.ones(count), np.zeros(count), is_frame=True)

    @property
    def columns(self) -> int:
        return len(self.origin)

    @property
    def dtype(self) -> str:
        return self.wire.dtype

    def holding(self, wire: Wire) -> Table:
        """The same columns, with the same meaning."""
        return replace(self, wire=wire, is_frame=self.is_frame and wire is self.wire)

    def cast(self, dtype: Any) -> Table:
        return self.holding(self.writer.cast(self.wire, np.dtype(dtype).name))

    def derived(self, wire: Wire, sparse: bool = False) -> Table:
        """New columns."""
        count = wire.shape[1] or 0
        return Table(
            self.writer, self.rows, self.inputs, wire, np.full(count, -1), np.ones(count), np.zeros(count), sparse
        )

    def select(self, columns: Any) -> Table:
        at = np.arange(self.columns)[columns]
        wire = self.wire if np.array_equal(at, np.arange(self.columns)) else self.writer.Gather(self.wire, at, axis=1)
        return replace(self, wire=wire, origin=self.origin[at], scale=self.scale[at], shift=self.shift[at])

    def rescaled(self, wire: Wire, scale: Any, shift: Any) -> Table:
        """The old columns are `scale` times the new, plus `shift`."""
        table = replace(self.holding(wire), scale=self.scale * scale, shift=self.scale * shift + self.shift)
        self.rows.centre |= {
            o: (b, a) for o, a, b in zip(table.origin, table.scale, table.shift, strict=True) if o >= 0
        }
        return table

    def expect_categories(self, column: int, values: np.ndarray) -> None:
        if self.origin[column] >= 0 and values.size:
            self.rows.categories[self.origin[column]] = values * self.scale[column] + self.shift[column]

    def expect_rows_like(self, examples: np.ndarray) -> None:
        for column, values in zip(self.origin, examples.T if examples.size else (), strict=False):
            if column >= 0:
                self.rows.centre.setdefault(column, (values.mean(), values.std()))

    def expect_positive(self) -> None:
        self.rows.floors |= {o: shift for o, shift in zip(self.origin, self.shift, strict=True) if o >= 0}

    def mark_read(self) -> None:
        self.inputs.read.update(self.origin[self.origin >= 0].tolist())

    def coded(self, column: int) -> Coded | None:
        return self.inputs.coded.get(int(self.origin[column]))

    def as_numbers(
        self, column: int, values: Sequence[Any], by_code: bool = False, settles_order: bool = False
    ) -> np.ndarray:
        """What this column holds for each of these values: the number itself if it can, or else its code."""
        origin = int(self.origin[column])
        has_text = any(not isinstance(value, int | float | np.number | np.bool_) for value in values)
        has_large_ids = origin >= 0 and any(is_large_id(np.asarray(value).item()) for value in values)
        if not (has_text or has_large_ids or by_code or origin in self.inputs.coded):
            return np.array(values, np.float64)
        if origin < 0:
            raise InputError("it takes categories that an earlier step computes, which is not supported.")
        coded = self.inputs.coded.setdefault(origin, Coded())
        coded.include(values, first=settles_order and origin not in self.inputs.encoded)
        coded.knows_nan |= any(map(is_nan, values))
        if settles_order:
            self.inputs.encoded.add(origin)
        return coded.codes(values)

    def float32_flag(self) -> Wire | None:
        """For each row, whether the caller's frame had these columns in float32. None if the graph is not told."""
        group = self.origin.tolist()
        if self.inputs.surveying and group not in self.inputs.float32_groups:
            self.inputs.float32_groups.append(group)
        if not self.rows.flags:
            return None
        (whole,) = self.writer.inputs.values()
        place = self.inputs.count + self.inputs.float32_groups.index(group)
        return self.writer.Equal(self.writer.Slice(whole, [place], [place + 1], [1]), 1.0)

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

    def for_each_row(self, values: np.ndarray) -> Wire:
        o = self.writer
        repeated = o.Expand(values, o.vector([o.extent(self.wire, 0), len(values)]))
        return replace(repeated, shape=(None, len(values)))

    def through(self, trees: Sequence[Trees], base: np.ndarray) -> Wire:
        if not trees or self.inputs.surveying:
            return self.for_each_row(base)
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
    return Table(first.writer, first.rows, first.inputs, wire, origin, scale, shift, sparse)


def one_target_flat(writer: OnnxWriter, y: Wire) -> Wire:
    return writer.Reshape(y, [-1]) if y.shape[1:] == (1,) else y


def features_of(trees: Sequence[Trees]) -> set[int]:
    """The columns that some split reads."""
    return {column for tree in trees for column in np.asarray(tree.feature)[tree.left >= 0].tolist()}
