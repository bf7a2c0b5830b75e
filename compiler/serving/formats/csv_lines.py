"""Splits CSV into cells, a block of lines at a time. A regular block takes no step in Python for each line."""

from __future__ import annotations

import csv
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import chain, compress, repeat
from typing import Literal

from compiler.serving.failures import bad_input
from compiler.tables.records import BLANKS, records, whole_records_pattern

BLOCK_CHARACTERS = 32 << 10


@dataclass(slots=True)
class Table:
    """How a body's rows are laid out."""

    separator: str
    width: int
    width_source: str  # as a message words it
    lines_before_data: int = 0
    empty_rows: Literal["missing", "skip", "refuse"] = "missing"  # what a line of only separators is
    features: Sequence[int] = ()  # their columns, if there is a header

    @property
    def spaced(self) -> bool:
        return self.separator != " "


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


def blocks(text: str, table: Table) -> Iterator[Cells]:
    """The features of the rows below any header. Each line of `text` must end in a line feed alone."""
    last_line = table.lines_before_data
    for cells in _split(text, table):
        if cells.lines:
            if table.width == 1:
                _refuse_gaps(last_line, cells.lines)
            last_line = cells.lines[-1]
            yield cells.select(table.features) if table.features else cells


def _split(text: str, table: Table) -> Iterator[Cells]:
    text = text.split("\n", table.lines_before_data)[-1]
    line = table.lines_before_data + 1
    start = 0
    while start < len(text):
        end = text.find("\n", start + BLOCK_CHARACTERS) + 1 or len(text)
        cells = _regular_rows(text[start:end], line, table)
        if not cells:
            end = _end_of_records(text, start, table)
            if end == start:
                raise bad_input(f"Line {line} is not valid CSV: it has a quote that is never closed.")
            cells = _row_by_row(text[start:end], line, table)
        yield cells
        line += text.count("\n", start, end)
        start = end


def _end_of_records(text: str, start: int, table: Table) -> int:
    """Where a block of whole records ends. That is `start` only if the first one never does."""
    size = BLOCK_CHARACTERS
    while True:
        end = text.find("\n", start + size) + 1 or len(text)
        whole = re.compile(whole_records_pattern(table.separator, table.spaced)).match(text, start, end)
        if whole and (whole.end() > start or end == len(text)):
            return whole.end()
        size *= 2


@lru_cache(16)
def _empty_line(separator: str) -> re.Pattern[str]:
    """Finds a line of nothing but separators, quotes and blanks, between two line feeds."""
    return re.compile(rf'\n[{re.escape(separator)}"{BLANKS}]*+\n')


def _regular_rows(block: str, first_line: int, table: Table) -> Cells | None:
    """None unless every line that is not blank is one row, and all have the same number of cells."""
    separator, width = table.separator, table.width
    lines = block[:-1].split("\n")
    numbers: Sequence[int] = range(first_line, first_line + len(lines))
    if _empty_line(separator).search("\n" + block):
        numbers = list(compress(numbers, lines))
        lines = list(filter(None, lines))
        are_rows = table.empty_rows == "missing" and table.spaced and width > 1
        if not are_rows and _empty_line(separator).search("\n".join(["", *lines, ""])):
            return None
    if '"' in block:
        try:
            rows = list(csv.reader(lines, delimiter=separator, skipinitialspace=table.spaced, strict=True))
        except csv.Error:
            return None
        counts = set(map(len, rows)) if len(rows) == len(lines) else set()
        texts = list(chain.from_iterable(rows))
    else:
        counts = {count + 1 for count in set(map(str.count, lines, repeat(separator)))}
        texts = separator.join(lines).split(separator)
    if counts == {width + 1} and not any(texts[width :: width + 1]):  # a separator may end each row
        del texts[width :: width + 1]
    elif counts != {width}:
        return None
    return Cells(texts, numbers, range(width))


def _row_by_row(block: str, first_line: int, table: Table) -> Cells:
    width = table.width
    texts: list[str] = []
    numbers = []
    for record in records(block, table.separator, table.spaced):
        line = first_line + record.line
        if not record.is_filled(width):
            is_blank = len(record.cells) < 2 or not table.spaced
            if is_blank or table.empty_rows == "skip":
                continue
            if table.empty_rows == "refuse":
                raise bad_input(f"Line {line} has only separators. Remove it, or write nan for its missing values.")
        count = record.count_for(width)
        if count != width:
            found = f"Line {line} has {count} {'value' if count == 1 else 'values'}, but {table.width_source} {width}."
            raise bad_input(f"{found} It starts with {record.cells[0]!r:.40}.")
        texts += record.cells[:width]
        numbers.append(line)
    return Cells(texts, numbers, range(width))


def _refuse_gaps(last_line: int, lines: Sequence[int]) -> None:
    if lines[-1] - last_line > len(lines):
        empty = next(expected for expected, line in enumerate(lines, last_line + 1) if line != expected)
        raise bad_input(f"Line {empty} is empty, which in one column may be a missing value. Write nan for it.")
