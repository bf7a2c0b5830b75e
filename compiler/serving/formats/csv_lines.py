"""Splits CSV into cells, a block of lines at a time, with no step in Python for each cell."""

from __future__ import annotations

import csv
import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain, compress

import numpy as np

from compiler.serving.failures import bad_input

BLOCK_CHARACTERS = 32 << 10
_BLANK_LINE = re.compile(r"\n[^\S\n]*\n")


@dataclass(frozen=True)
class Lines:
    cells: list[str]  # those of all the lines, in order
    counts: np.ndarray  # how many cells each line has
    numbers: np.ndarray  # each line's place in the body, from 1

    def __len__(self) -> int:
        return len(self.counts)

    def cells_of(self, line: int) -> list[str]:
        start = int(self.counts[:line].sum())
        return self.cells[start : start + self.counts[line]]

    def only(self, kept: np.ndarray) -> Lines:
        cells = compress(self.cells, np.repeat(kept, self.counts).tolist())
        return Lines(list(cells), self.counts[kept], self.numbers[kept])


class _OpenQuote(Exception):
    """The block ends inside a quoted cell."""


def blocks(text: str, separator: str) -> Iterator[Lines]:
    """Every line that is not blank, in blocks of one or more. Each line of `text` must end in a line feed alone."""
    start = lines_before = 0
    size = BLOCK_CHARACTERS
    while start < len(text):
        end = text.find("\n", start + size) + 1 or len(text)
        block = text[start:end]
        try:
            lines = (
                _quoted(block, separator, lines_before, end == len(text)) if '"' in block else _plain(block, separator)
            )
        except _OpenQuote:
            size = 2 * len(block)
            continue
        lines = _without_blanks(lines, block)
        if len(lines):
            yield Lines(lines.cells, lines.counts, lines.numbers + lines_before)
        lines_before += block.count("\n")
        start = end
        size = BLOCK_CHARACTERS


def _plain(block: str, separator: str) -> Lines:
    codes = np.frombuffer(block.encode(errors="surrogatepass"), np.uint8)
    cell_ends = codes[(codes == ord(separator)) | (codes == ord("\n"))]
    counts = np.diff(np.flatnonzero(cell_ends == ord("\n")), prepend=-1)
    cells = block[:-1].replace("\n", separator).split(separator)
    return Lines(cells, counts, np.arange(1, len(counts) + 1))


def _quoted(block: str, separator: str, lines_before: int, is_last: bool) -> Lines:
    raw = block.replace("\n", "\n\0").split("\0")[:-1]  # splitlines would also break at a form feed
    reader = csv.reader(raw, delimiter=separator, skipinitialspace=True, strict=True)
    try:
        rows = list(reader)
    except csv.Error as error:
        if reader.line_num == len(raw) and not is_last:
            raise _OpenQuote from None
        raise bad_input(f"Line {lines_before + reader.line_num} is not valid CSV: {error}.") from None
    spans = [1] * len(rows) if len(rows) == len(raw) else ["".join(row).count("\n") + 1 for row in rows]
    return Lines(list(chain.from_iterable(rows)), np.array(list(map(len, rows))), np.cumsum(spans))


def _without_blanks(lines: Lines, block: str) -> Lines:
    """A line of only separators, or of an empty pair of quotes, is not blank."""
    if not _BLANK_LINE.search("\n" + block):
        return lines
    filled = np.array(list(map(bool, map(str.strip, block.split("\n")))))
    return lines.only((lines.counts > 1) | filled[lines.numbers - 1])
