"""A table with its columns bound to the model. Its batches look the same whatever the file's types and spelling."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from compiler.artifact.signature import show_shape
from compiler.errors import InputError
from compiler.predict.kept import carry
from compiler.predict.mapping import Feed, Input, Kind
from compiler.predict.numbers import first_true, to_numbers
from compiler.predict.tables import RowError, TableReader, read_rows
from compiler.predict.tensors import Ragged, is_list, row_of, unnest
from compiler.runtime.failures import UnfitCellError
from compiler.runtime.frames import NULL, read_column
from compiler.runtime.tables import Feature
from compiler.tables.cells import MISSING, category_in

_FEW_ROWS = 1024


@contextmanager
def _in_column(name: str) -> Iterator[None]:
    try:
        yield
    except RowError as error:
        raise RowError(error.row, f"column {name!r} {error.problem}") from None


def _split_lists(cells: pa.Array) -> pa.Array:
    """From text such as [1, 2, 3] or [1 2 3], as data frames write a list."""
    cells = pc.utf8_trim_whitespace(cells)
    cells = pc.if_else(pc.is_in(pc.utf8_lower(cells), pa.array(MISSING)), None, cells)
    if (row := first_true(pc.invert(pc.match_substring_regex(cells, r"^\[[^\[\]]*\]$")))) is not None:
        raise RowError(row, f"holds {cells[row].as_py()[:60]!r}, which is not a flat list such as [1, 2, 3]")
    inner = pc.utf8_trim_whitespace(pc.utf8_slice_codeunits(cells, 1, -1))
    lists = pc.split_pattern_regex(inner, r"\s*,\s*|\s+")
    return pc.if_else(pc.equal(inner, ""), pa.scalar([], lists.type), lists)


def _fill_null_lists(lists: pa.Array, shape: Sequence[int | str]) -> pa.Array:
    """A null list becomes a list of nulls."""
    lists = lists.storage if isinstance(lists, pa.ExtensionArray) else lists
    if not is_list(lists.type):
        return lists
    counts = pc.list_value_length(lists).fill_null(0).to_numpy().astype(np.int64)
    inner = lists.flatten()
    if lists.null_count:
        absent = lists.is_null().to_numpy(zero_copy_only=False)
        counts[absent] = shape[0] if isinstance(shape[0], int) else 1
        gaps = np.repeat(absent, counts)
        inner = inner.take(pa.array(np.cumsum(~gaps) - 1, mask=gaps))
    return pa.LargeListArray.from_arrays(np.concatenate([[0], np.cumsum(counts)]), _fill_null_lists(inner, shape[1:]))


@dataclass(frozen=True)
class Source:
    table: TableReader
    feeds: Sequence[Feed]
    kept: Sequence[str]
    kept_types: Sequence[pa.DataType]
    decimal_stated: bool
    may_pad: bool  # a short list is a fault where the elements are features
    takes_null_text: bool = False

    def read(self, start: int, stop: int, batch_rows: int) -> Iterator[pa.RecordBatch]:
        """The kept columns, and then one for each feed that has columns, as lists nested to its input's shape."""
        for batch in read_rows(self.table, start, stop, batch_rows):
            for name, value in self.table.constants.items():
                batch = batch.append_column(name, pa.repeat(pa.scalar(value, pa.string()), len(batch)))
            try:
                columns = list(self._convert(batch))
            except RowError as error:
                raise self.failure(start + error.row, error.problem) from None
            yield pa.record_batch(columns, list(map(str, range(len(columns)))))
            start += len(batch)

    def failure(self, row: int, problem: str) -> InputError:
        return InputError(f"{self.table.place(row)}: {problem}{'' if problem[-1] in '.,' else '.'}")

    def _convert(self, batch: pa.RecordBatch) -> Iterator[pa.Array]:
        for name, kind in zip(self.kept, self.kept_types, strict=True):
            with _in_column(name):
                cells = carry(batch[name], kind, self.table.origin(name), self.decimal_stated)
            yield cells
        for feed in self.feeds:
            if feed.kind is Kind.CELLS:
                yield self._pack(batch, feed)
            elif feed.kind is Kind.LIST:
                with _in_column(feed.columns[0]):
                    lists = self._lists(batch[feed.columns[0]], feed.input)
                yield lists
            elif feed.kind is Kind.TEXT:
                yield self._texts(batch, feed.columns[0])

    def _texts(self, batch: pa.RecordBatch, name: str) -> pa.Array:
        """CSV has one spelling for an empty text and for none."""
        cells = batch[name].cast(pa.large_string())
        if cells.null_count and not self.takes_null_text and not self.table.origin(name).untyped:
            raise RowError(first_true(cells.is_null()) or 0, f"column {name!r} is null, where the model needs a text")
        return cells.fill_null("")

    def _pack(self, batch: pa.RecordBatch, feed: Feed) -> pa.Array:
        target = feed.input
        read = {at: name for at, name in zip(feed.positions, feed.columns, strict=True) if at not in target.unused}
        plain = {at: name for at, name in read.items() if at not in target.categories}
        dense = np.zeros((target.width or len(read), len(batch)), target.dtype)
        together = None
        if len(batch) < _FEW_ROWS and plain and self.table.constants.keys().isdisjoint(plain.values()):
            together = self._all_at_once(batch.select(list(plain.values())).columns, dense.dtype)
        if together is not None:
            dense[list(plain)] = together
        problems = []
        for at, name in read.items():
            try:
                if at in target.categories:
                    dense[at] = self._codes(batch[name], Feature(name, target.name, at, target.categories[at]))
                elif together is None:
                    with _in_column(name):
                        dense[at] = self._numbers(batch[name], dense.dtype, name)
            except RowError as error:
                problems.append(error)
        if problems:
            raise min(problems, key=lambda error: error.row)
        return pa.FixedSizeListArray.from_arrays(dense.T.ravel(), len(dense))

    def _codes(self, cells: pa.Array, feature: Feature) -> np.ndarray:
        assert feature.categories
        if not self.table.origin(feature.name).untyped:
            column = read_column(cells)
        elif feature.categories.is_read_as_text:
            column = read_column(cells)
            column = column._replace(
                values=[category_in("" if it is NULL else it, feature.categories) for it in column.values]
            )
        else:
            with _in_column(feature.name):
                column = read_column(self._numbers(cells, np.dtype("float64"), feature.name))
        try:
            return feature.numbers(column)
        except UnfitCellError as error:
            raise RowError(error.row, error.problem) from None

    def _numbers(self, cells: pa.Array, dtype: np.dtype[Any], column: str = "") -> np.ndarray:
        return to_numbers(cells, dtype, self.table.origin(column).decimal or ".", self.decimal_stated)

    def _all_at_once(self, columns: Sequence[pa.Array], dtype: np.dtype[Any]) -> np.ndarray | None:
        """A wide table's batches are short, so a call for each column would cost more than its cells do.

        None where a cell is at fault, and for integers, which one column's 1e3 would send through float64.
        """
        types = {column.type for column in columns}
        if dtype.kind != "f" or len(types) > 1 or pa.types.is_dictionary(types.pop()):
            return None
        try:
            return self._numbers(pa.concat_arrays(columns), dtype).reshape(len(columns), -1)
        except RowError:
            return None

    def _lists(self, cells: pa.Array, target: Input) -> pa.Array:
        cells = cells if is_list(cells.type) else _split_lists(cells)
        flat = len(unnest(cells.slice(0, 0))[1]) != len(target.shape)
        shape = (target.width or 1,) if flat else target.shape
        leaves, lengths = unnest(_fill_null_lists(cells, shape))
        for level, (counts, extent) in enumerate(zip(lengths, shape, strict=True)):
            if isinstance(extent, int):
                wrong = counts > extent if self.may_pad and not flat else counts != extent
                if wrong.any():
                    raise RowError(
                        row_of(at := int(wrong.argmax()), lengths[:level]),
                        f"holds a list of {counts[at]}, too {'long' if counts[at] > extent else 'short'} for input "
                        f"{target.name!r}, whose rows have the shape {show_shape(target.shape)}",
                    )
        try:
            values = to_numbers(leaves, target.dtype, ".", stated=False)
        except RowError as error:
            raise RowError(row_of(error.row, lengths), error.problem) from None
        if flat:
            sizes = list(map(int, target.shape)) or [1]
            lengths = [np.full(len(cells) * int(np.prod(sizes[:i])), size) for i, size in enumerate(sizes)]
        return Ragged(values, lengths).to_arrow()
