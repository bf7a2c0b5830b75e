"""CSV files. A first pass cuts the text into blocks of whole records, so that a read can start at any row."""

from __future__ import annotations

import bisect
import codecs
import re
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass

import pyarrow as pa

from compiler.errors import InputError
from compiler.predict.csv_cells import BLOCK_BYTES, Block, Splitter, count_lines, end_of_lines
from compiler.predict.files import File
from compiler.predict.kept import widest_type
from compiler.predict.numbers import lossless_type, shown_decimal
from compiler.predict.tables import FileReader
from compiler.system.text import decode, decode_and_name, whole_characters
from compiler.tables.cells import unproved_decimal
from compiler.tables.layout import find_layout
from compiler.tables.records import MAX_RECORD_BYTES

_TOTALS = re.compile(rb"[\s,;|\"]*((grand |sub-?)?totals?|sum)\b", re.I)
_HEAD_BYTES = 1 << 16
_REMOTE_BYTES = 4 << 20  # in a request
_COMPRESSIONS = {
    b"\x1f\x8b": "gzip",
    **{b"BZh%d1AY" % level: "bz2" for level in range(1, 10)},
    b"\x28\xb5\x2f\xfd": "zstd",
}


@dataclass(frozen=True)
class CsvOptions:
    """What the user has said of the files, where they do not show it."""

    encoding: str | None = None
    decimal: str | None = None
    empty_rows: str | None = None  # "missing" or "skip"


class CsvReader(FileReader):
    untyped = True

    def __init__(self, file: File, expected: Collection[str], options: CsvOptions) -> None:
        """Raises UnicodeError, here or in `scan`, if the file is not text in one encoding throughout."""
        super().__init__(file)
        with file.open() as content:
            start = content.read(8)
        self._compression = next((kind for magic, kind in _COMPRESSIONS.items() if start.startswith(magic)), None)
        self._options = options
        self._encoding: str | None = None  # for as long as all that was read is ASCII
        self._encoding = self._opening_encoding()
        head = self._head()
        if b"\0" in head or head.startswith(b"PK\3\4"):
            raise InputError(
                f"{self.name} is neither Parquet nor CSV. Save it as one of those, or if it is text, give --encoding."
            )
        head = self._as_utf8(head) if self._encoding is None else head
        self._layout = find_layout(decode(head, "utf-8"), expected)
        if self._layout.doubtful_line:
            raise InputError(
                f"Cannot tell whether line {self._layout.doubtful_line} of {self.name} is a header or data. "
                "Give the file a header that holds no numbers, or name its columns with --map."
            )
        lines = head.splitlines(keepends=True)[: self._layout.lines_before_data]
        self._start = sum(map(len, lines)) or len(codecs.BOM_UTF8) * head.startswith(codecs.BOM_UTF8)
        self._splitter = Splitter(self.name, self._layout, keeps_empty=options.empty_rows == "missing")
        self.schema = pa.schema([(name, pa.string()) for name in self._layout.names])

    def _opening_encoding(self) -> str | None:
        with self._text() as stream:
            opening = whole_characters(stream.read(_HEAD_BYTES))
        found = None
        with suppress(UnicodeError):  # if the user has named no other, reading the head reports it
            found = None if opening.isascii() else decode_and_name(opening)[1]
        # These have a byte-order mark, which outranks an option that may be meant for the other files.
        return found if found in ("utf-16", "utf-32") else self._options.encoding or found

    def _as_utf8(self, lines: bytes) -> bytes:
        """For lines that were read before the encoding was known. The first that are not ASCII show it."""
        if lines.isascii():
            return lines
        self._encoding = self._encoding or decode_and_name(lines)[1]
        return lines if self._encoding == "utf-8" else decode(lines, self._encoding).encode()

    @contextmanager
    def _text(self, offset: int = 0) -> Iterator[pa.NativeFile]:
        """As UTF-8."""
        with self._file.open() as file:
            can_seek = not self._compression and self._encoding in (None, "utf-8")
            if can_seek:
                file.seek(offset)
            stream = pa.BufferedInputStream(file, _REMOTE_BYTES) if self.is_remote else file
            stream = pa.CompressedInputStream(stream, self._compression) if self._compression else stream
            stream = pa.transcoding_input_stream(stream, self._encoding or "utf-8", "utf-8")
            while not can_seek and offset and (passed := len(stream.read(min(offset, BLOCK_BYTES)))):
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
        transcoded = self._encoding is not None
        with self._text(self._start) as stream:
            for data, line in self._splitter.blocks(stream):
                yield data if transcoded else self._as_utf8(data), line

    def is_empty(self) -> bool:
        """Rows of only separators count, unless they are to be skipped, since they may have to be refused."""
        counts_empty = self._options.empty_rows != "skip"
        splitter = Splitter(self.name, self._layout, keeps_empty=counts_empty)
        return not any(any(splitter.rows(data)) for data, _ in self._cut())

    def scan(self, features: Sequence[str], numbers: Sequence[str], kept: Sequence[str]) -> dict[str, pa.DataType]:
        self._columns = list(dict.fromkeys([*features, *kept]))
        self._blocks: list[Block] = []
        self.rows, self.decimal, offset, dropped = 0, self._options.decimal, self._start, 0
        types: dict[str, set[pa.DataType]] = {name: set() for name in kept}
        last_line, unproved = b"", unproved_decimal(self._layout.separator)
        # In a column that is no feature, such as an id, a real row would have something.
        in_doubt = not self._options.empty_rows and set(features).issuperset(self._layout.names)
        for data, line in self._cut():
            if not data.isascii():
                data.decode()  # even a column that we pass over shows the encoding
            last_line = data.rstrip().rpartition(b"\n")[2] or last_line
            self._blocks.append(block := Block(offset, len(data), self.rows, line))
            marked = b"." in data or (b"," in data and (self._layout.separator != "," or b'"' in data))
            names = self._columns if marked and not self.decimal else list(kept) or self._columns[:1]
            arrays, empty = self._splitter.cells(data, block, list(map(self.schema.get_field_index, names)))
            if len(self._layout.names) == 1 and arrays[0].null_count:  # a missing value is "", and not a blank line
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
        if self._compression or self._encoding not in (None, "utf-8"):
            self.seek_rows = self.rows // 4  # passing over text is several times quicker than parsing it
        self.notes = list(self._notes(dropped, last_line))
        return {name: widest_type(types[name]) for name in kept}

    def _notes(self, dropped: int, last_line: bytes) -> Iterator[str]:
        if self._encoding == "cp1252" and not self._options.encoding:
            yield f"{self.name} is not UTF-8, so it is read as Windows-1252. Give --encoding for another."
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

    def read(self, rows: range, batch_rows: int) -> Iterator[pa.RecordBatch]:
        columns = list(map(self.schema.get_field_index, self._columns))
        for block, data in self._read_blocks(rows.start):
            batch = pa.record_batch(self._splitter.cells(data, block, columns)[0], self._columns)
            yield batch.slice(max(rows.start - block.row, 0))

    def place(self, row: int) -> str:
        with suppress(OSError, IndexError):
            block, data = next(self._read_blocks(row))
            record = list(self._splitter.rows(data))[row - block.row]
            return f"{super().place(row)} (line {block.line + record.line + 1})"
        return super().place(row)

    def version(self) -> object:
        return [super().version(), self._encoding or "utf-8", self._options.decimal]
