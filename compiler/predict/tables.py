"""The two interfaces that a kind of storage implements, and reading that outlasts a passing failure."""

from __future__ import annotations

import hashlib
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol, TypeVar

import pyarrow as pa

from compiler.errors import InputError, first_line
from compiler.system.retries import retry
from compiler.system.stopping import raise_if_stopped

Result = TypeVar("Result")

READ_ATTEMPTS = 6
_SAMPLED_BYTES = 1 << 16
_HASHED_BYTES = 1 << 20  # at a time


class RowError(Exception):
    """A row that cannot be used. Whoever knows where its batch came from turns this into an InputError."""

    def __init__(self, row: int, problem: str) -> None:
        super().__init__(row, problem)
        self.row, self.problem = row, problem


@dataclass(frozen=True)
class DoubtfulRow:
    """A line that was passed over, although it may be a row whose values are all missing."""

    rows_before: int
    line: int  # from 1


class TableReader(ABC):
    """One table. It is pickled for the workers, so it holds nothing open."""

    name: str
    schema: pa.Schema  # empty if the table has not even a header
    untyped = False  # every cell arrives as text
    # These are set by `scan`.
    rows = 0
    row_bytes = 0  # in memory, on average
    seek_rows = 0  # the most rows that a read passes over to reach its start
    decimal: str | None = None  # the decimal mark of numbers in text, where the table shows which it is
    notes: Sequence[str] = ()  # what the user should know about how it was read
    doubtful_row: DoubtfulRow | None = None  # the first

    @abstractmethod
    def is_empty(self) -> bool: ...

    @abstractmethod
    def scan(self, features: Sequence[str], numbers: Sequence[str], kept: Sequence[str]) -> dict[str, pa.DataType]:
        """Chooses the columns to read, and counts the rows. Returns a type that holds each kept column unharmed."""

    @abstractmethod
    def read(self, start: int, batch_rows: int) -> Iterator[pa.RecordBatch]:
        """The rows from `start` on, in batches of about that size. An OSError is taken to be passing."""

    @abstractmethod
    def check_unchanged(self) -> None:
        """Raises InputError if the table is not as it was when it was opened."""

    @abstractmethod
    def version(self) -> object:
        """JSON that says which table this is, and how it is read. Other content may have the same version."""

    @abstractmethod
    def digest(self) -> str:
        """Text that differs for any other content."""

    def place(self, row: int) -> str:
        return f"{self.name}, row {row + 1}"


class TableWriter(Protocol):
    def committed_job(self) -> str | None:
        """The job whose result is there already, if any."""

    def commit(self, job: str, schema: pa.Schema, batches: Iterable[pa.RecordBatch]) -> None:
        """Readers see all of the rows or none, even if we are killed."""


class FileReader(TableReader):
    def __init__(self, path: Path) -> None:
        self.name, self.path = str(path), path.resolve()
        self._stamp = self._read_stamp()

    def _read_stamp(self) -> tuple[int, int, int]:
        """A program that writes a file can put back its mtime, but not its ctime."""
        status = self.path.stat()
        return status.st_size, status.st_mtime_ns, status.st_ctime_ns

    def _open(self) -> pa.NativeFile:
        """Never by name, which pyarrow might take for a URI."""
        return pa.OSFile(os.fsencode(self.path))

    def check_unchanged(self) -> None:
        if self._read_stamp() != self._stamp:
            raise InputError(f"{self.name} changed while it was being read. Run the command again.")

    def version(self) -> object:
        size, modified, _ = self._stamp
        with self._open() as file:
            ends = file.read_at(_SAMPLED_BYTES, 0) + file.read_at(_SAMPLED_BYTES, max(file.size() - _SAMPLED_BYTES, 0))
        return [str(self.path), size, modified, hashlib.sha256(ends).hexdigest()]

    def digest(self) -> str:
        digest = hashlib.sha256()
        with self._open() as file:
            while chunk := file.read(_HASHED_BYTES):
                raise_if_stopped()
                digest.update(chunk)
        return digest.hexdigest()


def with_retries(name: str, action: Callable[[], Result]) -> Result:
    try:
        return retry(action, READ_ATTEMPTS, lambda error: isinstance(error, OSError))
    except MemoryError:
        raise
    except OSError as error:
        reason = os.strerror(error.errno) if error.errno else first_line(error)
        raise InputError(f"Cannot read {name}, after {READ_ATTEMPTS} attempts: {reason}") from error
    except pa.ArrowException as error:
        raise InputError(f"Cannot read {name}: {first_line(error)}") from error


def read_rows(table: TableReader, start: int, stop: int, batch_rows: int) -> Iterator[pa.RecordBatch]:
    """Exactly those rows. After a failure it reads on from the first row that it has not given yet."""
    batches: Iterator[pa.RecordBatch] | None = None

    def next_batch() -> pa.RecordBatch:
        nonlocal batches
        reader, batches = batches, None  # after a failure, the file is opened again
        try:
            reader = reader or iter(table.read(start, batch_rows))
            batch = next(reader, None)
        finally:
            table.check_unchanged()  # or other content could be stored under this job's digest
        if batch is None:
            raise OSError(f"it ends after {start} of its {table.rows} rows")
        batches = reader
        return batch

    while start < stop:
        batch = with_retries(f"{table.name} from row {start + 1}", next_batch).slice(0, stop - start)
        start += len(batch)
        if batch:
            yield batch
