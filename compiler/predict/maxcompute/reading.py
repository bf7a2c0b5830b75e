"""Reads a table through one session, of which each worker takes its own range of rows."""

from __future__ import annotations

import time
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from typing import Any

import pyarrow as pa
from odps.apis import storage_api

from compiler.errors import InputError
from compiler.predict.maxcompute.column_types import arrow_type
from compiler.predict.maxcompute.service import ATTEMPTS, Service, Status
from compiler.predict.places import TableUri, show_partition
from compiler.predict.tables import TableReader
from compiler.runtime.names import fold, show_names

REFRESH_SECONDS = 300  # or sooner, where the session would not last three times as long
_MOST_BATCH_ROWS = 4096  # the service's own default
_SAMPLED_ROWS = 64


def _check_partitions(service: Service) -> None:
    uri = service.uri
    levels = service.partition_columns()
    for partition in uri.partitions:
        shown = show_partition(partition)
        if [column for column, _ in partition] != levels[: len(partition)]:
            raise InputError(f"{shown} does not suit {uri.table}, whose partition columns are {show_names(levels)}.")
        if any(other != partition and other == partition[: len(other)] for other in uri.partitions):
            raise InputError(f"{uri} names {shown} twice, once as a part of a larger partition.")
        if not service.has_partition(partition):
            raise InputError(f"The table {uri.table} of {uri.project} has no partition {shown}.")


class MaxComputeReader(TableReader):
    """Partition columns are there only if they are among `named`."""

    decimal = "."
    is_remote = True
    attempts = ATTEMPTS

    def __init__(self, uri: TableUri, named: Collection[str]) -> None:
        self.name = str(uri)
        self._uri = uri
        service = Service(uri)
        if not service.exists():
            raise InputError(f"The project {uri.project} has no table {uri.table}.")
        _check_partitions(service)
        table = service.table
        schema, self._modified = service.call("read", lambda: (table.table_schema, table.last_data_modified_time))
        partitions = [column for column in schema.partitions or () if fold(column.name) in named]
        self._partition_columns = [column.name for column in partitions]
        self.schema = pa.schema([(it.name, arrow_type(it.type)) for it in (*schema.simple_columns, *partitions)])

    def is_empty(self) -> bool:
        """Only a session can tell, and a table without rows still has its columns."""
        return False

    def scan(self, features: Sequence[str], numbers: Sequence[str], kept: Sequence[str]) -> dict[str, pa.DataType]:
        self._columns = [name for name in self.schema.names if name in {*features, *kept}]
        partition_columns = [name for name in self._columns if name in self._partition_columns]
        columns = [name for name in self._columns if name not in partition_columns]
        session = Service(self._uri).open_read_session(columns, partition_columns)
        self.session = session.session_id
        self.rows = session.record_count
        if self.rows:
            sample = pa.Table.from_batches(self.read(range(min(self.rows, _SAMPLED_ROWS)), _SAMPLED_ROWS))
            self.row_bytes = 1 << (sample.nbytes // max(len(sample), 1)).bit_length()
        return {name: self.schema.field(name).type for name in kept}

    def rejoin(self, session: str) -> bool:
        service = Service(self._uri)
        with suppress(InputError):
            found = service.call("read", lambda: service.read_session(session))
            if found.session_status is Status.NORMAL and found.record_count == self.rows:
                self.session = session
        return self.session == session

    def _refresh(self, service: Service) -> float:
        """Returns when to do so again."""
        assert self.session
        found = service.read_session(self.session)
        if found.session_status is not Status.NORMAL:
            raise InputError(
                f"The read session of {self.name} is {found.session_status.value}. Another may give the rows in "
                "another order, so run the command again to start afresh."
            )
        left = (found.expiration_time or 0) / 1000 - time.time()
        return time.monotonic() + (min(left / 3, REFRESH_SECONDS) if left > 0 else REFRESH_SECONDS)

    def read(self, rows: range, batch_rows: int) -> Iterator[pa.RecordBatch]:
        service = Service(self._uri)
        schema = pa.schema(map(self.schema.field, self._columns))
        request = storage_api.ReadRowsRequest(
            self.session, row_index=rows.start, row_count=len(rows), max_batch_rows=min(batch_rows, _MOST_BATCH_ROWS)
        )
        with service.failures("read"):
            next_refresh = self._refresh(service)
            stream: Any = service.storage.read_rows_arrow(request)
            while (batch := stream.read()) is not None:
                yield batch.select(self._columns).cast(schema)
                if time.monotonic() > next_refresh:
                    next_refresh = self._refresh(service)

    def check_unchanged(self) -> None:
        """A session is a snapshot."""

    def version(self) -> object:
        return [self.name, self._columns]

    def digest(self) -> str:
        return f"{self._modified} {self.rows}"
