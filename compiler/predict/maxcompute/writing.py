"""Writes a result to a table. Each part is a block of one session, whose commit shows them all at once."""

from __future__ import annotations

import itertools
import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import odps
import pyarrow as pa
from odps.apis import storage_api

from compiler.errors import InputError, first_line, full_disk, is_full
from compiler.predict.destinations import Destination, Parts, Receipts
from compiler.predict.maxcompute.column_types import arrow_type, holds, type_name
from compiler.predict.maxcompute.service import Service, Status
from compiler.predict.places import Place, TableUri, show_partition
from compiler.predict.plan import Plan
from compiler.runtime.names import show_names
from compiler.system import log
from compiler.system.scratch import private_folder

_NEW_TYPES = {"odps.sql.type.system.odps2": "true", "odps.sql.decimal.odps2": "true"}  # such as FLOAT


@dataclass(frozen=True)
class _Blocks(Parts):
    uri: TableUri
    session: str
    schema: pa.Schema  # the table's
    columns: Sequence[str]  # the table's name for each column of the result
    is_remote = True

    @property
    def name(self) -> str:  # type: ignore[override]
        return str(self.uri)

    def finished(self) -> set[int]:
        return set()

    def are_wanted(self) -> bool:
        """A block that nobody commits does no harm."""
        return True

    def _fitted(self, batch: pa.RecordBatch) -> pa.RecordBatch:
        given = dict(zip(self.columns, batch.columns, strict=True))
        arrays = []
        for field in self.schema:
            try:
                arrays.append(given.get(field.name, pa.nulls(len(batch))).cast(field.type))
            except pa.ArrowException as error:
                column = f"Column {field.name!r} of {self.uri}"
                raise InputError(f"{column} cannot take a value: {first_line(error)}") from error
        return pa.record_batch(arrays, schema=self.schema)

    def write(self, part: int, schema: pa.Schema, batches: Iterable[pa.RecordBatch]) -> str:
        """The block waits on the disk, so that sending it again needs no scoring."""
        service = Service(self.uri)
        attempts = itertools.count()

        def send() -> str:
            writer = service.storage.write_rows_arrow(storage_api.WriteRowsRequest(self.session, part, next(attempts)))
            with pa.OSFile(spool) as file:
                for batch in pa.ipc.open_stream(file):
                    writer.write(batch)
            receipt, succeeded = writer.finish()
            if not succeeded:
                raise OSError("the block was not accepted")
            return str(receipt)

        with private_folder() as folder:
            spool = os.fsencode(folder / "block")
            try:
                with pa.OSFile(spool, "wb") as file, pa.ipc.new_stream(file, self.schema) as spooler:
                    for batch in batches:
                        spooler.write_batch(self._fitted(batch))
            except OSError as error:
                raise full_disk() if is_full(error) else error from None
            return service.call("write", send)


def _column_names(names: Sequence[str], partition_columns: Sequence[str]) -> list[str]:
    """MaxCompute's have only lower-case letters, digits and underscores."""
    plain = [re.sub(r"^(?=[0-9])|[^a-z0-9_]", "_", name.lower())[:120] or "_" for name in names]
    plain = [f"input_{name}" if name in partition_columns else name for name in plain]
    for name, count in Counter(plain).items():
        if count > 1:
            alike = [old for old, new in zip(names, plain, strict=True) if new == name]
            raise InputError(f"The columns {show_names(alike)} would all be named {name!r} in MaxCompute.")
    for old, new in zip(names, plain, strict=True):
        if new != old.lower():
            log.say(f"In MaxCompute, the column {old!r} is named {new!r}.", "warning")
    return plain


def _column(name: str, kind: pa.DataType) -> Any:
    try:
        return odps.types.Column(name, type_name(kind))
    except TypeError:
        raise InputError(f"MaxCompute has no type for the column {name!r}, which holds {kind}.") from None


def _overlaps(output: TableUri, source: Place) -> bool:
    if not isinstance(source, TableUri):
        return False
    names = ((it.project.lower(), (it.schema or "default").lower(), it.table.lower()) for it in (output, source))
    written = output.partitions[0] if output.partitions else ()
    return len(set(names)) == 1 and any(read == written[: len(read)] for read in source.partitions or [()])


class TableResult(Destination):
    most_parts = 256  # a table takes only some hundreds of blocks in five minutes

    def __init__(self, uri: TableUri, overwrite: bool, inputs: Sequence[Place]) -> None:
        if len(uri.partitions) > 1:
            raise InputError(f"The output {uri} names several partitions. Give one.")
        if any(_overlaps(uri, source) for source in inputs):
            raise InputError(f"The output {uri} is also an input. Choose another table or partition.")
        self._uri = uri
        self._overwrite = overwrite
        self._partition = uri.partitions[0] if uri.partitions else ()
        self._levels = [column for column, _ in self._partition]
        self._service = Service(uri)

    def _refuse_if_filled(self) -> None:
        service = self._service
        if self._overwrite or (self._partition and not service.has_partition(self._partition)):
            return
        first = service.call("read", lambda: service.table.table_schema.simple_columns[0].name)
        if rows := service.open_read_session([first], []).record_count:
            raise InputError(f"{self._uri} already holds {rows:,} rows. Give --overwrite to replace them.")

    @contextmanager
    def claim(self) -> Iterator[None]:
        if self._service.exists():
            levels = self._service.partition_columns()
            if levels != self._levels:
                raise InputError(f"The output {self._uri} must name the partition columns, {show_names(levels)}.")
            self._refuse_if_filled()
        yield

    def is_finished(self, plan: Plan) -> bool:
        """A table does not record which job filled it."""
        return False

    def _run_statement(self, start: Any) -> None:
        instance = self._service.call("create", start)
        self._service.wait_until("create", lambda: instance.is_terminated(retry=False))
        self._service.call("create", instance.wait_for_success)

    def _create(self, columns: list[Any]) -> None:
        service, uri = self._service, self._uri
        if not service.exists():
            levels = [odps.types.Partition(name, "string") for name in self._levels]
            schema = odps.models.TableSchema(columns=columns, partitions=levels)
            settings = {"schema": uri.schema, "if_not_exists": True, "async_": True}
            self._run_statement(lambda: service.entry.create_table(uri.table, schema, hints={**_NEW_TYPES}, **settings))
        self._schema = self._table_schema(columns)
        if self._partition and not service.has_partition(self._partition):
            partition = odps.types.PartitionSpec(dict(self._partition))
            self._run_statement(lambda: service.table.create_partition(partition, if_not_exists=True, async_=True))

    def _table_schema(self, columns: list[Any]) -> pa.Schema:
        """The table may have more columns, which get nulls."""
        found = self._service.call("read", lambda: self._service.table.table_schema.simple_columns)
        kinds = {column.name.lower(): column.type for column in found}
        for column in columns:
            kind = kinds.get(column.name)
            if kind is None or not holds(arrow_type(kind), arrow_type(column.type)):
                has = f"is {kind}" if kind else "does not exist"
                raise InputError(f"The result has a {column.type} column {column.name!r}, which in {self._uri} {has}.")
        return pa.schema([(name, arrow_type(kind)) for name, kind in kinds.items()])

    @contextmanager
    def stage(self, plan: Plan) -> Iterator[Parts]:
        service = self._service
        names = _column_names(plan.schema.names, self._levels)
        self._create(list(map(_column, names, plan.schema.types)))
        partition = show_partition(self._partition)
        request = storage_api.TableBatchWriteRequest(partition_spec=partition, overwrite=self._overwrite)
        self._session = service.call("write", lambda: service.storage.create_write_session(request)).session_id
        service.wait_until("write", lambda: self._status() is not Status.INIT)
        yield _Blocks(self._uri, self._session, self._schema, names)

    def _status(self) -> Any:
        return self._service.storage.get_write_session(storage_api.SessionRequest(self._session)).session_status

    def commit(self, plan: Plan, receipts: Receipts) -> None:
        """A commit whose answer was lost may have happened, so the session is asked before each attempt."""
        messages = [receipts[part] for part in plan.parts]

        def advance() -> bool:
            status = self._status()
            if status is Status.NORMAL:
                request = storage_api.SessionRequest(self._session)
                status = self._service.storage.commit_write_session(request, messages).session_status
            if status in (Status.CRITICAL, Status.EXPIRED):
                raise InputError(
                    f"The commit to {self._uri} failed: its session is {status.value}. No row was written."
                )
            return status is Status.COMMITTED

        self._refuse_if_filled()  # by another writer, during this run
        self._service.wait_until("commit", advance)
