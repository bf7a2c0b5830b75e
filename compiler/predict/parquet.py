"""Parquet files, read and written a batch at a time."""

from __future__ import annotations

import json
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import accumulate
from typing import Any, BinaryIO

import pyarrow as pa
import pyarrow.parquet as pq

from compiler.predict.files import File
from compiler.predict.row_groups import fetched_groups, used_chunks
from compiler.predict.tables import FileReader, with_retries

MAGIC = b"PAR1"
CONTENT_TYPE = "application/vnd.apache.parquet"
_RECORD_KEY = b"neo-compile"
# Each column gets a buffer; without one, a row group is read whole.
_READING = {"buffer_size": 1 << 16, "pre_buffer": False, "page_checksum_verification": True}
_ROW_GROUP_BYTES = 8 << 20


class ParquetReader(FileReader):
    decimal = "."

    def __init__(self, file: File) -> None:
        super().__init__(file)
        with file.open() as content:
            parquet = pq.ParquetFile(content)
        self.schema = parquet.schema_arrow.remove_metadata()
        self.rows = parquet.metadata.num_rows
        self._footer = parquet.metadata

    def is_empty(self) -> bool:
        return not self.rows

    def scan(self, features: Sequence[str], numbers: Sequence[str], kept: Sequence[str]) -> dict[str, pa.DataType]:
        self._columns = list(dict.fromkeys([*features, *kept]))
        groups = [self._footer.row_group(i) for i in range(self._footer.num_row_groups)]
        del self._footer  # those of many files would make the plan large
        if self.rows:
            largest = max(groups, key=lambda group: group.num_rows)
            used = used_chunks(largest, set(self._columns))
            self.seek_rows = largest.num_rows
            self.row_bytes = sum(max(c.total_uncompressed_size, 8 * c.num_values) for c in used) // largest.num_rows
        return {name: self.schema.field(name).type for name in kept}

    def read(self, rows: range, batch_rows: int) -> Iterator[pa.RecordBatch]:
        with self._file.open() as file:
            metadata = pq.read_metadata(file)
            counts = (metadata.row_group(i).num_rows for i in range(metadata.num_row_groups))
            starts = list(accumulate(counts, initial=0))
            groups = range(bisect_right(starts, rows.start) - 1, bisect_left(starts, rows.stop))
            unwanted = rows.start - starts[groups.start]
            columns = set(self._columns)
            for local, held in fetched_groups(file, metadata, groups, columns) if self.is_remote else [(file, groups)]:
                parquet = pq.ParquetFile(local, metadata=metadata, **_READING)
                for group in held:
                    for batch in parquet.iter_batches(batch_rows, [group], self._columns, use_threads=False):
                        if unwanted < len(batch):
                            yield batch.slice(unwanted)
                        unwanted = max(unwanted - len(batch), 0)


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
