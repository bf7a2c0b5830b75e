"""Parquet files, read and written a batch at a time."""

from __future__ import annotations

import json
import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from compiler.predict.tables import FileReader
from compiler.system.atomic import write_atomically

MAGIC = b"PAR1"
RESULT_NAME = "predictions.parquet"
RESULT_VERSION = 1
_RECORD_KEY = b"neo-compile"
_BUFFER_BYTES = 1 << 16  # for each column; without a buffer, a row group is read whole
_ROW_GROUP_BYTES = 8 << 20


class ParquetReader(FileReader):
    decimal = "."

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        with self._open() as file:
            parquet = pq.ParquetFile(file)
            self.schema, self.rows = parquet.schema_arrow.remove_metadata(), parquet.metadata.num_rows

    def is_empty(self) -> bool:
        return not self.rows

    def scan(self, features: Sequence[str], numbers: Sequence[str], kept: Sequence[str]) -> dict[str, pa.DataType]:
        self._columns = list(dict.fromkeys([*features, *kept]))
        with self._open() as file:
            metadata = pq.read_metadata(file)
        groups = [metadata.row_group(i) for i in range(metadata.num_row_groups)]
        if self.rows:
            largest = max(groups, key=lambda group: group.num_rows)
            chunks, wanted = map(largest.column, range(largest.num_columns)), set(self._columns)
            used = [c for c in chunks if {c.path_in_schema, c.path_in_schema.partition(".")[0]} & wanted]
            self.seek_rows = largest.num_rows
            self.row_bytes = sum(max(c.total_uncompressed_size, 8 * c.num_values) for c in used) // largest.num_rows
        return {name: self.schema.field(name).type for name in kept}

    def read(self, start: int, batch_rows: int) -> Iterator[pa.RecordBatch]:
        with self._open() as file:
            parquet = pq.ParquetFile(file, buffer_size=_BUFFER_BYTES, pre_buffer=False, page_checksum_verification=True)
            for group in range(parquet.num_row_groups):
                if start >= (rows := parquet.metadata.row_group(group).num_rows):
                    start -= rows
                    continue
                for batch in parquet.iter_batches(batch_rows, [group], self._columns, use_threads=False):
                    if start < len(batch):
                        yield batch.slice(start)
                    start = max(start - len(batch), 0)


class ParquetWriter:
    """The result is one file, so that one rename commits it, and every reader finds the rows in order."""

    def __init__(self, folder: Path) -> None:
        self.path = folder / RESULT_NAME

    def committed_job(self) -> str | None:
        try:
            with pa.OSFile(os.fsencode(self.path)) as file:
                return str(json.loads(pq.read_metadata(file).metadata[_RECORD_KEY])["Job"])
        except (OSError, ValueError, KeyError, TypeError):
            return None

    def commit(self, job: str, schema: pa.Schema, batches: Iterable[pa.RecordBatch]) -> None:
        repetitive = [field.name for field in schema if field.type in (pa.string(), pa.large_string())]
        repetitive += [field.name for field in schema if pa.types.is_dictionary(field.type)]
        with write_atomically(self.path) as file:
            with pq.ParquetWriter(file, schema, use_dictionary=repetitive) as writer:
                held, size = [], 0
                for batch in batches:
                    held.append(batch)
                    if (size := size + batch.nbytes) >= _ROW_GROUP_BYTES:
                        writer.write_table(pa.Table.from_batches(held, schema))
                        held, size = [], 0
                if held:
                    writer.write_table(pa.Table.from_batches(held, schema))
                writer.add_key_value_metadata({_RECORD_KEY: json.dumps({"FormatVersion": RESULT_VERSION, "Job": job})})
