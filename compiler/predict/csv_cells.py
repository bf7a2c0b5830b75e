"""Splits a CSV file's text into blocks of whole records, and a block into cells."""

from __future__ import annotations

import functools
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv as arrow_csv

from compiler.errors import InputError
from compiler.predict.tables import DoubtfulRow
from compiler.system.stopping import raise_if_stopped
from compiler.tables.layout import Layout
from compiler.tables.records import BLANKS, MAX_RECORD_BYTES, Record, records, whole_records_pattern

BLOCK_BYTES = 2 << 20
_BYTES_PER_COLUMN = 1024  # each column of a block has a cost of its own, which must be shared by enough rows
_MAX_BLOCK_BYTES = 64 << 20


@dataclass(frozen=True)
class Block:
    offset: int  # in the text as UTF-8
    size: int
    row: int
    line: int


def count_lines(data: bytes) -> int:
    return data.count(b"\n") + (data.count(b"\r") - data.count(b"\r\n") if b"\r" in data else 0)


def end_of_lines(data: bytes) -> int:
    """A last \\r does not count, since it may be half of \\r\\n."""
    return max(data.rfind(b"\n"), data.rfind(b"\r", 0, -1)) + 1


def _filled(cells: pa.Array) -> pa.Array:
    return pc.not_equal(pc.utf8_trim(cells, BLANKS), "").fill_null(False)


class Splitter:
    def __init__(self, name: str, layout: Layout, keeps_empty: bool) -> None:
        """If `keeps_empty`, a row of only separators is a row of missing values."""
        self.name, self.layout, self.width = name, layout, len(layout.names)
        self.keeps_empty = keeps_empty

    def blocks(self, stream: pa.NativeFile) -> Iterator[tuple[bytes, int]]:
        """Whole records, and the number of lines before them."""
        pattern = re.compile(whole_records_pattern(self.layout.separator, self.layout.spaced).encode())
        line = self.layout.lines_before_data
        size = max(BLOCK_BYTES, min(self.width * _BYTES_PER_COLUMN, _MAX_BLOCK_BYTES))
        rest = b""
        more = b"."
        while more:
            raise_if_stopped()
            data = rest + ((more := stream.read(size)) or b"\n")
            end = end_of_lines(data)
            if b'"' in data and (match := pattern.match(data, 0, end)):
                end = match.end()
            block, rest = data[: end if more else min(end, len(data) - 1)], data[end:]
            if block:
                yield block, line
            line += count_lines(block)
            if len(rest) > MAX_RECORD_BYTES or (rest and not more):
                problem = f"is over {MAX_RECORD_BYTES >> 20} MiB long, or has" if more else "has"
                raise InputError(f"{self.name}, line {line + 1}: the row {problem} a quote that is never closed.")

    def _records(self, data: bytes) -> Iterator[Record]:
        return records(data.decode(), self.layout.separator, self.layout.spaced)

    def rows(self, data: bytes) -> Iterator[Record]:
        for record in self._records(data):
            if record.is_filled(self.width):
                yield record
            elif self.keeps_empty and record.is_empty_row(self.width):
                yield replace(record, cells=[""] * self.width)

    def first_empty_row(self, data: bytes, block: Block) -> DoubtfulRow | None:
        rows = block.row
        for record in self._records(data):
            if record.is_empty_row(self.width):
                return DoubtfulRow(rows, block.line + record.line + 1)
            rows += record.is_filled(self.width)
        return None

    def cells(self, data: bytes, block: Block, columns: Sequence[int]) -> tuple[list[pa.Array], int]:
        """Those columns as text, with an empty cell as null; and how many rows of only separators were dropped."""
        if not self.layout.spaced and (parsed := self._parse_quickly(data, columns)):
            return parsed
        rows: list[list[str]] = []
        for record in self.rows(data):
            count = record.count_for(self.width)
            if count != self.width:
                advice = " Quote any cell that holds the separator." if count > self.width else ""
                raise InputError(
                    f"{self.name}, row {block.row + len(rows) + 1} (line {block.line + record.line + 1}): it has "
                    f"{count} {'cell' if count == 1 else 'cells'}, but the table has {self.width}.{advice}"
                )
            rows.append(record.cells)
        dropped = 0 if self.keeps_empty else sum(it.is_empty_row(self.width) for it in self._records(data))
        return [pa.array([row[i] or None for row in rows], pa.string()) for i in columns], dropped

    def _parse_quickly(self, data: bytes, columns: Sequence[int]) -> tuple[list[pa.Array], int] | None:
        """None for what Arrow refuses, such as rows of uneven length."""
        for extra in ([], [self.width]):  # a separator may end each row
            with suppress(pa.ArrowInvalid):
                first, *cells = self._parse_with_arrow(data, self.width + len(extra), [0, *columns, *extra])
                if extra and pc.any(_filled(cells.pop())).as_py():
                    return None
                if self.width == 1 and len(first) != len(data.splitlines()):  # Arrow passes over blank lines
                    return None
                if not _filled(first).false_count:
                    return cells, 0
                if self.width == 1:
                    return None
                everything = self._parse_with_arrow(data, self.width + len(extra), range(self.width))
                rows = functools.reduce(pc.or_, map(_filled, everything))
                if self.keeps_empty:
                    return [pc.if_else(rows, column, None) for column in cells], 0
                return [column.filter(rows) for column in cells], rows.false_count
        return None

    def _parse_with_arrow(self, data: bytes, width: int, columns: Sequence[int]) -> list[pa.Array]:
        names, wanted = list(map(str, range(width))), list(map(str, columns))
        table = arrow_csv.read_csv(
            pa.BufferReader(data if data.endswith(b"\n") else data + b"\n"),
            arrow_csv.ReadOptions(use_threads=False, block_size=len(data) + 2, column_names=names),
            arrow_csv.ParseOptions(delimiter=self.layout.separator, newlines_in_values=True),
            arrow_csv.ConvertOptions(
                column_types=dict.fromkeys(wanted, pa.string()),
                include_columns=list(dict.fromkeys(wanted)),
                null_values=[""],
                strings_can_be_null=True,
            ),
        )
        return [table[name].combine_chunks() for name in wanted]
