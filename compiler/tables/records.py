"""Where a CSV record ends, and which records are rows."""

from __future__ import annotations

import csv
import io
import re
from collections.abc import Iterator
from dataclasses import dataclass

MAX_RECORD_BYTES = 16 << 20
BLANKS = " \t\u00a0\x1a"  # DOS ends a file with Ctrl-Z


@dataclass(slots=True)
class Record:
    cells: list[str]
    line: int  # where it starts, from 0
    end: int  # the line after it

    @property
    def width(self) -> int:
        """Up to its last cell that holds something."""
        width = len(self.cells)
        while width and not self.cells[width - 1].strip(BLANKS):
            width -= 1
        return width

    def is_filled(self, columns: int) -> bool:
        """With one column, "" is how a missing value is written."""
        return bool(self.width) or (columns == 1 and self.cells == [""])

    def is_empty_row(self, columns: int) -> bool:
        """Whether it holds only separators. A table of one column has none, so there a blank line is such a row."""
        return not self.is_filled(columns) and (len(self.cells) > 1 or columns == 1)

    def count_for(self, columns: int) -> int:
        """How many cells it has, not counting empty ones after the last column."""
        return min(len(self.cells), max(self.width, columns))


def records(text: str, separator: str, spaced: bool) -> Iterator[Record]:
    """With `spaced`, the spaces after a separator are no part of the next cell."""
    csv.field_size_limit(max(csv.field_size_limit(), 2 * MAX_RECORD_BYTES))
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=separator, skipinitialspace=spaced)
    line = 0
    for cells in reader:
        yield Record(cells, line, reader.line_num)
        line = reader.line_num


def whole_records_pattern(separator: str, spaced: bool) -> str:
    """Matches as many whole records as the text starts with. A line break inside a quoted cell does not end one.

    Every repeat is possessive (`*+`, `++`), so that a quote which is never closed causes no backtracking.
    """
    mark = re.escape(separator)
    line_break = r"[\r\n]"
    at_cell_start = rf"(?<![^{mark}\r\n])"  # after a separator, a line break, or nothing at all
    if spaced:
        at_cell_start = rf"(?:{at_cell_start}|(?<={mark} ))"

    ordinary_text = r'[^"\r\n]++'
    inside_quotes = r'(?:[^"]++|"")*+'  # a quote is written twice there
    quoted_cell = f'{at_cell_start}"{inside_quotes}"'
    literal_quote = f'(?!{at_cell_start})"'  # as in 5" nail

    record = f"(?:{ordinary_text}|{quoted_cell}|{literal_quote})*+{line_break}"
    return f"(?:{record})*+"
