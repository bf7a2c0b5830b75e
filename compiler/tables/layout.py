"""Finds a CSV file's separator and header from its first lines."""

from __future__ import annotations

import itertools
import re
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass, replace

from compiler.runtime.names import fold
from compiler.tables.cells import is_number, is_value
from compiler.tables.records import BLANKS, Record, records

_SEPARATORS = "\t;|, "  # the earlier wins a tie, since the later are common inside cells
_SAMPLED_RECORDS, _SAMPLED_CELLS = 100, 200
_SEPARATOR_LINE = re.compile(r'"?sep=(.)"?[,;\t]*(\r\n|\r|\n)', re.I)


@dataclass(frozen=True)
class Layout:
    separator: str
    names: list[str]
    has_header: bool
    lines_before_data: int
    titles: int = 0  # the lines above the header that hold something
    spaced: bool = False  # a space follows each separator, and is no part of the cell
    doubtful_line: int | None = None  # from 1; it is taken for data, but may be a header


class _Reading:
    """The first lines, as one separator splits them."""

    def __init__(self, text: str, separator: str, expected: Collection[str]) -> None:
        self.text, self.separator, self.expected = text, separator, expected
        filled = (record for record in records(text, separator, separator != " ") if record.width)
        self.records = list(itertools.islice(filled, _SAMPLED_RECORDS))
        cells = [cell for record in self.records for cell in record.cells[: min(record.width, _SAMPLED_CELLS)]]
        self.share_of_numbers = sum(map(is_number, cells)) / max(len(cells), 1)
        with_numbers = [record for record in self.records if any(map(is_number, record.cells))]
        widths = Counter(record.width for record in with_numbers or self.records)
        self.width = max(widths, key=lambda width: (widths[width], width), default=0)  # that of most rows
        self.headers = []
        for record in self.records:
            self.headers += [record] if self._may_be_header(record) else []
            if record.width >= self.width and _is_data(record):  # or the rows above a header would be lost
                break
        self.most_known = max(map(self._known, self.headers), default=0)

    def _known(self, record: Record) -> int:
        """How many of the names that we look for it has. One in a short line is only a word of a title."""
        count = len(set(map(fold, record.cells)).intersection(self.expected))
        return count if count > 1 or record.width >= self.width else 0

    def _may_be_header(self, record: Record) -> bool:
        """It has no numbers, or the 0, 1, 2 of an unnamed data frame, or else enough of the names we look for."""
        numbers = [cell.strip() for cell in record.cells if is_number(cell)]
        if not numbers:
            return not _is_data(record)
        known = self._known(record)
        if record is self.records[0] and known > len(set(numbers).intersection(self.expected)):
            return True
        return known >= max(len(numbers), 2) or (len(numbers) > 1 and numbers == list(map(str, range(len(numbers)))))

    def layout(self) -> Layout:
        if self.most_known:
            return self._below(max(self.headers, key=lambda record: (self._known(record), record.width)))
        first = next(record for record in self.records if record.width >= self.width)
        if first in self.headers and not any(map(_is_data, self.records[: self.records.index(first)])):
            return self._below(first)
        width = max(max(record.width for record in self.records), 1)
        doubtful_line = None if _is_data(self.records[0]) else first.line + 1
        return Layout(self.separator, [str(i + 1) for i in range(width)], False, 0, doubtful_line=doubtful_line)

    def _below(self, header: Record) -> Layout:
        names = [cell.strip(BLANKS) for cell in header.cells[: header.width]]
        typed = next(it for it in records(self.text, self.separator, False) if it.end > header.line)
        spaced = len(names) > 1 and all(cell.startswith(" ") for cell in typed.cells[1 : len(names)])
        return Layout(self.separator, names, True, header.end, self.records.index(header), spaced)


def _is_data(record: Record) -> bool:
    return all(map(is_value, record.cells))


def find_layout(text: str, expected: Collection[str]) -> Layout:
    """`expected` holds the folded names that the header is likely to have. A file with nothing in it has no names."""
    separators = _SEPARATORS
    if stated := _SEPARATOR_LINE.match(text):
        separators, text = stated[1], "\n" + text[stated.end() :]
    readings = [_Reading(text, separator, expected) for separator in separators]
    if any(not reading.records for reading in readings):
        return Layout(",", [], True, 0)
    if any(it.width > 1 and it.separator != " " for it in readings):  # then spaces split only titles and text
        readings = [it for it in readings if it.separator != " " and (it.width > 1 or it.share_of_numbers > 0.2)]
    best = max(readings, key=lambda it: (it.most_known, it.width > 1, it.share_of_numbers))
    layout = best.layout()
    return replace(layout, lines_before_data=1) if stated and not layout.has_header else layout
