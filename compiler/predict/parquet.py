"""Parquet files, read and written a batch at a time."""

from __future__ import annotations

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, BinaryIO

import pyarrow as pa
import pyarrow.parquet as pq

from compiler.predict.files import File
from compiler.predict.tables import FileReader, with_retries

MAGIC = b"PAR1"
CONTENT_TYPE = "application/vnd.apache.parquet"
_RECORD_KEY = b"neo-compile"
_BUFFER_BYTES = 1 << 16  # for each column; without a buffer, a row group is read whole
_REMOTE_BYTES = 64 << 20  # that are fetched ahead, for all columns together
_ROW_GROUP_BYTES = 8 << 20


class ParquetReader(FileReader):
    decimal = "."

    def __init__(self, file: File) -> None:
        super().__init__(file)
        self._group_bytes = 0  # the most that a row group has in the columns that are read
        with file.open() as content:
            parquet = pq.ParquetFile(content)
            self.schema, self.rows = parquet.schema_arrow.remove_metadata(), parquet.metadata.num_rows

    def is_empty(self) -> bool:
        return not self.rows

    def scan(self, features: Sequence[str], numbers: Sequence[str], kept: Sequence[str]) -> dict[str, pa.DataType]:
        self._columns = list(dict.fromkeys([*features, *kept]))
        with self._file.open() as file:
            metadata = pq.read_metadata(file)
        groups = [metadata.row_group(i) for i in range(metadata.num_row_groups)]
        if self.rows:
            largest = max(groups, key=lambda group: group.num_rows)
            chunks, wanted = map(largest.column, range(largest.num_columns)), set(self._columns)
            used = [c for c in chunks if {c.path_in_schema, c.path_in_schema.partition(".")[0]} & wanted]
            self.seek_rows = largest.num_rows
            self._group_bytes = sum(chunk.total_compressed_size for chunk in used)
            self.row_bytes = sum(max(c.total_uncompressed_size, 8 * c.num_values) for c in used) // largest.num_rows
        return {name: self.schema.field(name).type for name in kept}

    def _buffering(self) -> dict[str, Any]:
        """A remote row group is fetched in a few requests, unless it is too large to hold."""
        if not self.is_remote:
            return {"pre_buffer": False, "buffer_size": _BUFFER_BYTES}
        if self._group_bytes <= _REMOTE_BYTES:
            return {"pre_buffer": True}
        return {"pre_buffer": False, "buffer_size": max(_REMOTE_BYTES // len(self._columns), _BUFFER_BYTES)}

    def read(self, rows: range, batch_rows: int) -> Iterator[pa.RecordBatch]:
        start = rows.start
        with self._file.open() as file:
            parquet = pq.ParquetFile(file, page_checksum_verification=True, **self._buffering())
            for group in range(parquet.num_row_groups):
                if start >= (count := parquet.metadata.row_group(group).num_rows):
                    start -= count
                    continue
                for batch in parquet.iter_batches(batch_rows, [group], self._columns, use_threads=False):
                    if start < len(batch):
                        yield batch.slice(start)
                    start = max(start - len(batch), 0)


def recorded_job(file: File) -> str | None:
    """The job whose result the file is, if we wrote it."""

    def read() -> str | None:
        try:
            with file.open() as content:
                return str(json.loads(pq.read_metadata(content).metadata[_RECORD_KEY])["Job"])
        except (IsADirectoryError, ValueError, KeyError, TypeError):
            return None

    return with_retries(file.name, read)


def write_parquet(
    file: BinaryIO, schema: pa.Schema, batches: Iterable[pa.RecordBatch], record: Mapping[str, Any] | None = None
) -> None:
    repetitive = [field.name for field in schema if field.type in (pa.string(), pa.large_string())]
    repetitive += [field.name for field in schema if pa.types.is_dictionary(field.type)]
    with pq.ParquetWriter(file, schema, use_dictionary=repetitive) as writer:
        held, size = [], 0
        for batch in batches:
            held.append(batch)
            if (size := size + batch.nbytes) >= _ROW_GROUP_BYTES:
                writer.write_table(pa.Table.from_batches(held, schema))
                held, size = [], 0
        if held:
            writer.write_table(pa.Table.from_batches(held, schema))
        if record:
            writer.add_key_value_metadata({_RECORD_KEY: json.dumps(record)})
