"""CSV files. A first pass cuts the text into blocks of whole records, so that a read can start at any row."""

from __future__ import annotations

import bisect
import codecs
import functools
import re
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv as arrow_csv

from compiler.errors import InputError
from compiler.predict.csv_layout import BLANKS, MAX_RECORD_BYTES, Record, find_layout, records
from compiler.predict.kept import widest_type
from compiler.predict.numbers import UNSURE, lossless_type, shown_decimal
from compiler.predict.tables import FileReader
from compiler.stopping import raise_if_stopped

BLOCK_BYTES = 2 << 20
_HEAD_BYTES = 1 << 16
_COMPRESSIONS = {b"\x1f\x8b": "gzip", b"BZh91AY": "bz2", b"\x28\xb5\x2f\xfd": "zstd"}
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


@dataclass(frozen=True)
class _Block:
    offset: int  # in the text as UTF-8
    size: int
    row: int
    line: int


def _count_lines(data: bytes) -> int:
    return data.count(b"\n") + (data.count(b"\r") - data.count(b"\r\n") if b"\r" in data else 0)


def _record_pattern(separator: str) -> bytes:
    """A quote opens a quoted cell only at the cell's start; elsewhere, as in 5" nail, it is a letter."""
    mark = re.escape(separator).encode()
    return rb'(?:[^"\r\n]++|(?<![^%b\r\n])"(?:[^"]++|"")*+"|(?<=[^%b\r\n])")*+[\r\n]' % (mark, mark)


class CsvReader(FileReader):
    untyped = True

    def __init__(self, path: Path, expected: Collection[str], encoding: str | None, decimal: str | None) -> None:
        """Raises UnicodeError, here or in `scan`, if the file is not in that encoding."""
        super().__init__(path)
        with self._open() as file:
            start = file.read(8)
        self._compression = next((kind for magic, kind in _COMPRESSIONS.items() if start.startswith(magic)), None)
        self._encoding, self._stated = "utf-8", decimal
        with self._text() as stream:
            start = stream.read(4)
        self._encoding = next((name for mark, name in _MARKS.items() if start.startswith(mark)), encoding or "utf-8")
        head = self._head()
        if b"\0" in head or head.startswith(b"PK\3\4"):
            raise InputError(
                f"{self.name} is neither Parquet nor CSV. Save it as one of those, or if it is text, give --encoding."
            )
        self._layout = find_layout(self.name, head.decode("utf-8-sig"), expected)
        lines = head.splitlines(keepends=True)[: self._layout.lines_before_data] if self._layout else [head]
        self._start = sum(map(len, lines)) or len(codecs.BOM_UTF8) * head.startswith(codecs.BOM_UTF8)
        self._separator = self._layout.separator if self._layout else ","
        self.schema = pa.schema([(name, pa.string()) for name in (self._layout.names if self._layout else ())])
        self.has_header = not self._layout or self._layout.has_header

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
            while _count_lines(head) < 100 and len(head) < MAX_RECORD_BYTES // 4:
                if not (more := stream.read(max(len(head), _HEAD_BYTES))):
                    return head
                head += more
        if not (end := max(head.rfind(b"\n"), head.rfind(b"\r", 0, -1)) + 1) and b"\0" not in head:
            raise InputError(f"The first line of {self.name} is over the limit of {MAX_RECORD_BYTES >> 22} MiB.")
        return head[:end] or head

    def _cut(self) -> Iterator[tuple[bytes, int]]:
        """Whole records, and the number of lines before them."""
        whole_records = re.compile(b"(?:%b)*+" % _record_pattern(self._separator))
        rest, line, more = b"", self._layout.lines_before_data if self._layout else 0, b"."
        with self._text(self._start) as stream:
            while more:
                raise_if_stopped()
                data = rest + ((more := stream.read(BLOCK_BYTES)) or b"\n")
                end = max(data.rfind(b"\n"), data.rfind(b"\r", 0, -1)) + 1  # a last \r may be half of \r\n
                if b'"' in data and (match := whole_records.match(data, 0, end)):
                    end = match.end()
                block, rest = data[: end if more else min(end, len(data) - 1)], data[end:]
                if block:
                    yield block, line
                line += _count_lines(block)
                if len(rest) > MAX_RECORD_BYTES or (rest and not more):
                    problem = f"is over {MAX_RECORD_BYTES >> 20} MiB long, or has" if more else "has"
                    raise InputError(f"{self.name}, line {line + 1}: the row {problem} a quote that is never closed.")

    def _is_row(self, record: Record) -> bool:
        """With one column, "" is how a missing value is written."""
        return bool(record.width) or (len(self.schema) == 1 and record.cells == [""])

    def _parse_slowly(self, data: bytes, block: _Block, columns: Sequence[int]) -> list[pa.Array]:
        """For rows of uneven length, which Arrow refuses."""
        rows: list[list[str]] = []
        width = len(self.schema)
        for record in filter(self._is_row, records(data.decode(), self._separator)):
            if len(record.cells) < width or record.width > width:
                advice = " Quote any cell that holds the separator." if record.width > width else ""
                raise InputError(
                    f"{self.name}, row {block.row + len(rows) + 1} (line {block.line + record.line + 1}): it has "
                    f"{record.width if advice else len(record.cells)} cells, but there are {width} columns.{advice}"
                )
            rows.append(record.cells)
        return [pa.array([row[i] or None for row in rows], pa.string()) for i in columns]

    def _parse_with_arrow(self, data: bytes, width: int, columns: Sequence[int]) -> list[pa.Array]:
        names, wanted = list(map(str, range(width))), list(map(str, columns))
        table = arrow_csv.read_csv(
            pa.BufferReader(data if data.endswith(b"\n") else data + b"\n"),
            arrow_csv.ReadOptions(use_threads=False, block_size=len(data) + 2, column_names=names),
            arrow_csv.ParseOptions(delimiter=self._separator, newlines_in_values=True),
            arrow_csv.ConvertOptions(
                column_types=dict.fromkeys(wanted, pa.string()),
                include_columns=list(dict.fromkeys(wanted)),
                null_values=[""],
                strings_can_be_null=True,
            ),
        )
        return [table[name].combine_chunks() for name in wanted]

    def _parse(self, data: bytes, block: _Block, columns: Sequence[int]) -> tuple[list[pa.Array], int]:
        """Those columns as text, with an empty cell as null; and how many rows were dropped for holding nothing."""
        width = len(self.schema)
        for extra in ([], [width]):  # a separator may end each row
            with suppress(pa.ArrowInvalid):
                first, *cells = self._parse_with_arrow(data, width + len(extra), [0, *columns, *extra])
                if extra and pc.any(_filled(cells.pop())).as_py():
                    break
                if pc.all(_filled(first), min_count=0).as_py():
                    return cells, 0
                if width == 1:
                    break
                everything = self._parse_with_arrow(data, width + len(extra), range(width))
                rows = functools.reduce(pc.or_, map(_filled, everything))
                return [column.filter(rows) for column in cells], rows.false_count
        dropped = sum(len(it.cells) > 1 and not it.width for it in records(data.decode(), self._separator))
        return self._parse_slowly(data, block, columns), dropped

    def is_empty(self) -> bool:
        parsed = (record for data, _ in self._cut() for record in records(data.decode(), self._separator))
        return not self._layout or not any(map(self._is_row, parsed))

    def scan(self, numbers: Sequence[str], kept: Sequence[str]) -> dict[str, pa.DataType]:
        self._columns = list(dict.fromkeys([*numbers, *kept]))
        self._blocks: list[_Block] = []
        self.rows, self.decimal, offset, dropped = 0, self._stated, self._start, 0
        types: dict[str, set[pa.DataType]] = {name: set() for name in kept}
        for data, line in self._cut():
            if not data.isascii():
                data.decode()
            self._blocks.append(block := _Block(offset, len(data), self.rows, line))
            marked = b"." in data or (b"," in data and (self._separator != "," or b'"' in data))
            names = self._columns if marked and not self.decimal else list(kept) or self._columns[:1]
            arrays, empty = self._parse(data, block, list(map(self.schema.get_field_index, names)))
            cells = dict(zip(names, arrays, strict=True))
            if marked and not self.decimal:
                self.decimal = shown_decimal([cells[name] for name in numbers])
            for name in (name for name in kept if pa.string() not in types[name]):
                types[name].add(lossless_type(cells[name], self.decimal or "."))
            self.rows, offset, dropped = self.rows + len(arrays[0]), offset + len(data), dropped + empty
            self.seek_rows = max(self.seek_rows, len(arrays[0]))
        self.decimal = self.decimal or (UNSURE if self._separator == ";" else ".")
        self.row_bytes = 2 * offset // max(self.rows, 1)
        if self._compression or self._encoding != "utf-8":
            self.seek_rows = self.rows // 4  # passing over text is several times quicker than parsing it
        self.notes = list(self._notes(dropped))
        return {name: widest_type(types[name]) for name in kept}

    def _notes(self, dropped: int) -> Iterator[str]:
        if self._layout and self._layout.titles:
            yield f"{self.name}: the header is taken from line {self._layout.lines_before_data}."
        if not self.has_header:
            yield f"{self.name} starts with numbers, so it is read as having no header."
        if dropped:
            yield f"{self.name}: passed over {dropped:,} empty {'row' if dropped == 1 else 'rows'}."

    def _read_blocks(self, row: int) -> Iterator[tuple[_Block, bytes]]:
        first = bisect.bisect_right(self._blocks, row, key=lambda block: block.row) - 1
        with self._text(self._blocks[first].offset) as stream:
            for block in self._blocks[first:]:
                if len(data := stream.read(block.size)) < block.size:
                    raise OSError("the file ends early")
                yield block, data

    def read(self, start: int, batch_rows: int) -> Iterator[pa.RecordBatch]:
        columns = list(map(self.schema.get_field_index, self._columns))
        for block, data in self._read_blocks(start):
            batch = pa.record_batch(self._parse(data, block, columns)[0], self._columns)
            yield batch.slice(max(start - block.row, 0))

    def place(self, row: int) -> str:
        with suppress(OSError, IndexError):
            block, data = next(self._read_blocks(row))
            record = list(filter(self._is_row, records(data.decode(), self._separator)))[row - block.row]
            return f"{super().place(row)} (line {block.line + record.line + 1})"
        return super().place(row)

    def version(self) -> object:
        return [super().version(), self._encoding, self._stated]


def _filled(cells: pa.Array) -> pa.Array:
    return pc.not_equal(pc.utf8_trim(cells, BLANKS), "").fill_null(False)
