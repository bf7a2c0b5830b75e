"""CSV files. A first pass cuts the text into blocks of whole records, so that a read can start at any row."""

from __future__ import annotations

import bisect
import codecs
import re
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import pyarrow as pa

from compiler.errors import InputError
from compiler.predict.csv_cells import BLOCK_BYTES, Block, Splitter, count_lines, end_of_lines
from compiler.predict.csv_layout import MAX_RECORD_BYTES, find_layout
from compiler.predict.kept import widest_type
from compiler.predict.numbers import UNSURE, lossless_type, shown_decimal
from compiler.predict.tables import FileReader

_TOTALS = re.compile(rb"[\s,;|\"]*((grand |sub-?)?totals?|sum)\b", re.I)
_HEAD_BYTES = 1 << 16
_COMPRESSIONS = {
    b"\x1f\x8b": "gzip",
    **{b"BZh%d1AY" % level: "bz2" for level in range(1, 10)},
    b"\x28\xb5\x2f\xfd": "zstd",
}
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


@dataclass(frozen=True)
class CsvOptions:
    """What the user has said of the files, where they do not show it."""

    encoding: str | None = None
    decimal: str | None = None
    empty_rows: str | None = None  # "missing" or "skip"


class CsvReader(FileReader):
    untyped = True

    def __init__(self, path: Path, expected: Collection[str], options: CsvOptions) -> None:
        """Raises UnicodeError, here or in `scan`, if the file is not in that encoding."""
        super().__init__(path)
        with self._open() as file:
            start = file.read(8)
        self._compression = next((kind for magic, kind in _COMPRESSIONS.items() if start.startswith(magic)), None)
        self._encoding = "utf-8"
        self._options = options
        with self._text() as stream:
            start = stream.read(4)
        marked = next((name for mark, name in _MARKS.items() if start.startswith(mark)), None)
        self._encoding = marked or options.encoding or "utf-8"
        head = self._head()
        if b"\0" in head or head.startswith(b"PK\3\4"):
            raise InputError(
                f"{self.name} is neither Parquet nor CSV. Save it as one of those, or if it is text, give --encoding."
            )
        self._layout = find_layout(self.name, head.decode("utf-8-sig"), expected)
        lines = head.splitlines(keepends=True)[: self._layout.lines_before_data]
        self._start = sum(map(len, lines)) or len(codecs.BOM_UTF8) * head.startswith(codecs.BOM_UTF8)
        self._splitter = Splitter(self.name, self._layout, keeps_empty=options.empty_rows == "missing")
        self.schema = pa.schema([(name, pa.string()) for name in self._layout.names])

    @contextmanager
    def _text(self, offset: int = 0) -> Iterator[pa.NativeFile]:
        """As UTF-8."""
        with self._open() as file:
            stream = pa.CompressedInputStream(file, self._compression) if self._compression else file
            stream = pa.transcoding_input_stream(stream, self._encoding, "utf-8")
            if stream is file:
                file.seek(offset)
            while stream is not file and offset and (passed := len(stream.read(min(offset, BLOCK_BYTES)))):
                offset -= passed
            yield stream

    def _head(self) -> bytes:
        """Enough whole lines to tell the layout."""
        head = b""
        with self._text() as stream:
            while count_lines(head) < 100 and len(head) < MAX_RECORD_BYTES // 4:
                if not (more := stream.read(max(len(head), _HEAD_BYTES))):
                    return head
                head += more
        if not (end := end_of_lines(head)) and b"\0" not in head:
            raise InputError(f"The first line of {self.name} is over the limit of {MAX_RECORD_BYTES >> 22} MiB.")
        return head[:end] or head

    def _cut(self) -> Iterator[tuple[bytes, int]]:
        with self._text(self._start) as stream:
            yield from self._splitter.blocks(stream)

    def is_empty(self) -> bool:
        """Rows of only separators count, unless they are to be skipped, since they may have to be refused."""
        counts_empty = self._options.empty_rows != "skip"
        splitter = Splitter(self.name, self._layout, keeps_empty=counts_empty)
        return not any(any(splitter.rows(data)) for data, _ in self._cut())

    def scan(self, numbers: Sequence[str], kept: Sequence[str]) -> dict[str, pa.DataType]:
        self._columns = list(dict.fromkeys([*numbers, *kept]))
        self._blocks: list[Block] = []
        self.rows, self.decimal, offset, dropped = 0, self._options.decimal, self._start, 0
        types: dict[str, set[pa.DataType]] = {name: set() for name in kept}
        last_line, unproved = b"", UNSURE if self._layout.separator == ";" else "."
        # In a column that is no feature, such as an id, a real row would have something.
        in_doubt = not self._options.empty_rows and set(numbers).issuperset(self._layout.names)
        for data, line in self._cut():
            if not data.isascii():
                data.decode()  # even a column that we pass over shows the encoding
            last_line = data.rstrip().rpartition(b"\n")[2] or last_line
            self._blocks.append(block := Block(offset, len(data), self.rows, line))
            marked = b"." in data or (b"," in data and (self._layout.separator != "," or b'"' in data))
            names = self._columns if marked and not self.decimal else list(kept) or self._columns[:1]
            arrays, empty = self._splitter.cells(data, block, list(map(self.schema.get_field_index, names)))
            if len(self.schema) == 1 and arrays[0].null_count:  # it writes a missing value as "", not as a blank line
                in_doubt = False
                self.doubtful_row = None
            if empty and in_doubt and not self.doubtful_row:
                self.doubtful_row = self._splitter.first_empty_row(data, block)
            cells = dict(zip(names, arrays, strict=True))
            if marked and not self.decimal:
                self.decimal = shown_decimal([cells[name] for name in numbers])
            for name in (name for name in kept if pa.string() not in types[name]):
                types[name].add(lossless_type(cells[name], self.decimal or unproved))
            self.rows, offset, dropped = self.rows + len(arrays[0]), offset + len(data), dropped + empty
            self.seek_rows = max(self.seek_rows, len(arrays[0]))
        self.decimal = self.decimal or unproved
        self.row_bytes = 2 * offset // max(self.rows, 1)
        if self._compression or self._encoding != "utf-8":
            self.seek_rows = self.rows // 4  # passing over text is several times quicker than parsing it
        self.notes = list(self._notes(dropped, last_line))
        return {name: widest_type(types[name]) for name in kept}

    def _notes(self, dropped: int, last_line: bytes) -> Iterator[str]:
        if self._layout.titles:
            yield f"{self.name}: the header is taken from line {self._layout.lines_before_data}."
        if not self._layout.has_header:
            yield f"{self.name} starts with numbers, so it is read as having no header."
        if _TOTALS.match(last_line):
            yield f"{self.name}: the last row looks like a total. It gets a prediction as any other does."
        if dropped:
            advice = " To score such rows as missing values, give --empty-rows missing." if self.doubtful_row else ""
            yield f"{self.name}: passed over {dropped:,} empty {'row' if dropped == 1 else 'rows'}.{advice}"

    def _read_blocks(self, row: int) -> Iterator[tuple[Block, bytes]]:
        first = bisect.bisect_right(self._blocks, row, key=lambda block: block.row) - 1
        with self._text(self._blocks[first].offset) as stream:
            for block in self._blocks[first:]:
                if len(data := stream.read(block.size)) < block.size:
                    raise OSError("the file ends early")
                yield block, data

    def read(self, start: int, batch_rows: int) -> Iterator[pa.RecordBatch]:
        columns = list(map(self.schema.get_field_index, self._columns))
        for block, data in self._read_blocks(start):
            batch = pa.record_batch(self._splitter.cells(data, block, columns)[0], self._columns)
            yield batch.slice(max(start - block.row, 0))

    def place(self, row: int) -> str:
        with suppress(OSError, IndexError):
            block, data = next(self._read_blocks(row))
            record = list(self._splitter.rows(data))[row - block.row]
            return f"{super().place(row)} (line {block.line + record.line + 1})"
        return super().place(row)

    def version(self) -> object:
        return [super().version(), self._encoding, self._options.decimal]
