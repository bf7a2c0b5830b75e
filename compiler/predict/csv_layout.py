"""Finds a CSV file's separator and header from its first lines."""

from __future__ import annotations

import csv
import io
import itertools
import re
from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import dataclass

from compiler.errors import InputError
from compiler.predict.names import fold
from compiler.predict.numbers import MISSING, is_number

MAX_RECORD_BYTES = 16 << 20
BLANKS = " \t\u00a0\x1a"  # DOS ends a file with Ctrl-Z
_SEPARATORS = "\t;|, "  # the earlier wins a tie, since the later are common inside cells
_SAMPLED_RECORDS = 100
_SEPARATOR_LINE = re.compile(r'"?sep=(.)"?[,;\t]*(\r\n|\r|\n)', re.I)


@dataclass(frozen=True)
class Record:
    cells: list[str]
    line: int  # where it starts, from 0
    end: int  # the line after it

    @property
    def width(self) -> int:
        """Up to its last cell that holds something."""
        return next((i for i in range(len(self.cells), 0, -1) if self.cells[i - 1].strip(BLANKS)), 0)


@dataclass(frozen=True)
class Layout:
    separator: str
    names: list[str]
    has_header: bool
    lines_before_data: int
    titles: int  # the lines above the header that hold something


def records(text: str, separator: str) -> Iterator[Record]:
    csv.field_size_limit(max(csv.field_size_limit(), 2 * MAX_RECORD_BYTES))
    reader, line = csv.reader(io.StringIO(text, newline=""), delimiter=separator), 0
    for cells in reader:
        yield Record(cells, line, reader.line_num)
        line = reader.line_num


class _Reading:
    """The first lines, as one separator splits them."""

    def __init__(self, text: str, separator: str, expected: Collection[str]) -> None:
        self.separator, self.expected = separator, expected
        filled = (record for record in records(text, separator) if record.width)
        self.records = list(itertools.islice(filled, _SAMPLED_RECORDS))
        self.headers = [record for record in self.records if self._may_be_header(record)]
        cells = [cell for record in self.records for cell in record.cells[: min(record.width, 200)]]
        self.share_of_numbers = sum(map(is_number, cells)) / max(len(cells), 1)
        self.splits = any(len(record.cells) > 1 for record in self.records)
        self.most_known = max(map(self._known, self.headers), default=0)

    def _known(self, record: Record) -> int:
        return sum(fold(cell) in self.expected for cell in record.cells)

    def _may_be_header(self, record: Record) -> bool:
        """Its only numbers are names that we look for, or the 0, 1, 2 of an unnamed data frame."""
        numbers = [cell.strip() for cell in record.cells if is_number(cell)]
        if len(numbers) > 1 and numbers == list(map(str, range(len(numbers)))):
            return record is self.records[0] or all(number in self.expected for number in numbers)
        known = self._known(record)
        if record is self.records[0] and known > sum(number in self.expected for number in numbers):
            return len(numbers) < len(record.cells) and (known > 1 or record.width >= self._usual_width())
        named = any(cell.strip().lower() not in (*MISSING, "true", "false") for cell in record.cells)
        return named and (not numbers or known >= max(len(numbers), len(self.expected) // 2, 2))

    def _usual_width(self) -> int:
        with_numbers = [record for record in self.records if any(map(is_number, record.cells))] or self.records
        counts = Counter(record.width for record in with_numbers)
        return max(counts, key=lambda width: (counts[width], width))

    def header(self, name: str) -> Record | None:
        if self.most_known:
            return max(self.headers, key=lambda record: (self._known(record), record.width))
        width = self._usual_width()
        first = next(record for record in self.records if record.width >= width or record not in self.headers[:50])
        if first.width < width and not _is_data(first):  # a title such as "Rows:,100"
            first = next(record for record in self.records if record.width >= width)
        if first in self.headers:
            return first
        if _is_data(self.records[0]):
            return None
        raise InputError(
            f"Cannot tell whether line {first.line + 1} of {name} is a header or data. "
            "Give the file a header that holds no numbers, or name its columns with --map."
        )

    def layout(self, name: str) -> Layout:
        if header := self.header(name):
            names = [cell.strip(BLANKS) for cell in header.cells[: header.width]]
            return Layout(self.separator, names, True, header.end, self.records.index(header))
        width = max(max(record.width for record in self.records), 1)
        return Layout(self.separator, [str(i + 1) for i in range(width)], False, 0, 0)


def _is_data(record: Record) -> bool:
    return all(is_number(cell) or cell.strip().lower() in (*MISSING, "true", "false") for cell in record.cells)


def find_layout(name: str, text: str, expected: Collection[str]) -> Layout | None:
    """`expected` holds the folded names that the header is likely to have. None for a file with nothing in it."""
    separators = _SEPARATORS
    if stated := _SEPARATOR_LINE.match(text):
        separators, text = stated[1], "\n" + text[stated.end() :]
    readings = [_Reading(text, separator, expected) for separator in separators]
    if any(not reading.records for reading in readings):
        return None
    best = max(readings, key=lambda it: (it.most_known, it.share_of_numbers, it.splits and it.separator != " "))
    layout = best.layout(name)
    if stated and not layout.has_header:
        return Layout(layout.separator, layout.names, False, 1, 0)
    return layout
