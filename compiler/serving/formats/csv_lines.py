"""Splits CSV into cells, a block of lines at a time. A regular block takes no step in Python for each line."""

from __future__ import annotations

import csv
import io
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import chain, compress, repeat
from typing import Literal

from compiler.serving.failures import bad_input

BLOCK_CHARACTERS = 32 << 10


@dataclass(slots=True)
class Table:
    """How a body's rows are laid out."""

    separator: str
    width: int
    width_source: str  # as a message words it
    lines_before_data: int = 0
    empty_rows: Literal["missing", "skip", "refuse"] = "missing"  # what a line of only separators is


@dataclass(slots=True)
class Cells:
    """Some columns of some lines, row after row."""

    texts: list[str]
    lines: Sequence[int]  # from 1
    columns: Sequence[int]  # from 0

    def select(self, columns: Sequence[int]) -> Cells:
        by_column = [self.texts[column :: len(self.columns)] for column in columns]
        return Cells(list(chain.from_iterable(zip(*by_column, strict=True))), self.lines, columns)

    def place(self, text: str) -> tuple[int, int]:
        """The line and column of the first cell with this text, both from 1."""
        row, column = divmod(self.texts.index(text), len(self.columns))
        return self.lines[row], self.columns[column] + 1


def first_record(text: str, separator: str) -> tuple[list[str], int]:
    """Its cells, and the number of its last line."""
    reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True)
    return next((cells for cells in reader if len(cells) > 1 or "".join(cells).strip()), []), reader.line_num


def blocks(text: str, table: Table) -> Iterator[Cells]:
    """The rows below any header. Each line of `text` must end in a line feed alone."""
    last_line = table.lines_before_data
    for block, first_line in _cut(text, table):
        cells = _regular_rows(block, first_line, table) or _row_by_row(block, first_line, table)
        if cells.lines:
            if table.width == 1:
                _refuse_gaps(last_line, cells.lines)
            last_line = cells.lines[-1]
            yield cells


def _cut(text: str, table: Table) -> Iterator[tuple[str, int]]:
    """Whole records, and the number of their first line."""
    text = text.split("\n", table.lines_before_data)[-1]
    line = table.lines_before_data + 1
    start = 0
    while start < len(text):
        end = text.find("\n", start + BLOCK_CHARACTERS) + 1 or len(text)
        if text.count('"', start, end) % 2:
            end = len(text)
        block = text[start:end]
        yield block, line
        line += block.count("\n")
        start = end


@lru_cache(16)
def _empty_row(separator: str) -> re.Pattern[str]:
    return re.compile(rf'\n(?:[{re.escape(separator)}"]|[^\S\n])*+\n')


def _regular_rows(block: str, first_line: int, table: Table) -> Cells | None:
    """None unless every line that is not blank is one row, and all have the same number of cells."""
    separator, width = table.separator, table.width
    lines = block[:-1].split("\n")
    numbers: Sequence[int] = range(first_line, first_line + len(lines))
    if _empty_row(separator).search("\n" + block):
        filled = [bool(line.strip()) or separator in line for line in lines]
        lines = list(compress(lines, filled))
        numbers = list(compress(numbers, filled))
        if table.empty_rows != "missing" and _empty_row(separator).search("\n".join(["", *lines, ""])):
            return None
    if '"' in block:
        try:
            rows = list(csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True))
        except csv.Error:
            return None
        if len(rows) != len(lines) or set(map(len, rows)) != {width}:
            return None
        return Cells(list(chain.from_iterable(rows)), numbers, range(width))
    if set(map(str.count, lines, repeat(separator))) != {width - 1}:
        return None
    return Cells(separator.join(lines).split(separator), numbers, range(width))


def _row_by_row(block: str, first_line: int, table: Table) -> Cells:
    texts: list[str] = []
    numbers = []
    reader = csv.reader(io.StringIO(block), delimiter=table.separator, skipinitialspace=True, strict=True)
    try:
        for cells in reader:
            line = first_line + reader.line_num - 1
            if not "".join(cells).strip():
                if len(cells) < 2:
                    continue
                if table.empty_rows == "refuse":
                    raise bad_input(f"Line {line} has only separators. Remove it, or write nan for its missing values.")
            if len(cells) != table.width:
                found = f"Line {line} has {len(cells)} values, but {table.width_source} {table.width}."
                raise bad_input(f"{found} It starts with {cells[0]!r:.40}.")
            texts += cells
            numbers.append(line)
    except csv.Error as error:
        raise bad_input(f"Line {first_line + reader.line_num - 1} is not valid CSV: {error}.") from None
    return Cells(texts, numbers, range(table.width))


def _refuse_gaps(last_line: int, lines: Sequence[int]) -> None:
    if lines[-1] - last_line > len(lines):
        empty = next(expected for expected, line in enumerate(lines, last_line + 1) if line != expected)
        raise bad_input(f"Line {empty} is empty, which in one column may be a missing value. Write nan for it.")
