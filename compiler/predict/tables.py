"""What a kind of table implements, and reading that outlasts a passing failure."""

from __future__ import annotations

import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeVar

import pyarrow as pa

from compiler.errors import InputError, first_line
from compiler.predict.files import File
from compiler.system.retries import retry
from compiler.system.stopping import Deadline, pause

Result = TypeVar("Result")

READ_ATTEMPTS = 6
PATIENCE_SECONDS = 300  # after which a failure is not tried again, however few the attempts were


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


@dataclass(frozen=True)
class Origin:
    """Where a column's cells come from, and how they are spelled there."""

    name: str
    untyped: bool
    decimal: str | None


class TableReader(ABC):
    """One table. It is pickled for the workers, so it holds nothing open."""

    name: str
    schema: pa.Schema  # empty if the table has not even a header
    untyped = False  # every cell arrives as text
    is_remote = False
    attempts = READ_ATTEMPTS
    constants: Mapping[str, str | None] = {}  # columns that the names of its folders give
    # These are set by `scan`.
    session: str | None = None  # where the rows have their order only within one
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
    def read(self, rows: range, batch_rows: int) -> Iterator[pa.RecordBatch]:
        """Those rows and perhaps more, in batches of about that size. An OSError is taken to be passing."""

    @abstractmethod
    def check_unchanged(self) -> None:
        """Raises InputError if the table is not as it was when it was opened."""

    @abstractmethod
    def version(self) -> object:
        """JSON that says which table this is, and how it is read. Other content may have the same version."""

    @abstractmethod
    def digest(self) -> str:
        """Text that differs for any other content."""

    def rejoin(self, session: str) -> bool:
        """Reads through an earlier run's session from now on, if that is still open."""
        return False

    def place(self, row: int) -> str:
        return f"{self.name}, row {row + 1}"

    def add_constants(self, values: Mapping[str, str | None]) -> None:
        """They join the schema, but `scan` and `read` know nothing of them."""
        self.constants = values
        self.schema = pa.schema([*self.schema, *((name, pa.string()) for name in values)])

    def origin(self, column: str) -> Origin:
        if column in self.constants:
            return Origin(f"a folder's name above {self.name}", True, ".")
        return Origin(self.name, self.untyped, self.decimal)


class FileReader(TableReader):
    def __init__(self, file: File) -> None:
        self.name = file.name
        self.is_remote = file.is_remote
        self._file = file
        self._stamp = file.stamp()

    def check_unchanged(self) -> None:
        if self._file.stamp() != self._stamp:
            raise InputError(f"{self.name} changed while it was being read. Run the command again.")

    def version(self) -> object:
        return self._file.version(self._stamp)

    def digest(self) -> str:
        return self._file.digest(self._stamp)


def with_retries(name: str, action: Callable[[], Result], verb: str = "read", attempts: int = READ_ATTEMPTS) -> Result:
    deadline = Deadline(PATIENCE_SECONDS)
    made = 0

    def counted() -> Result:
        nonlocal made
        made += 1
        return action()

    def may_pass(error: Exception) -> bool:
        return isinstance(error, OSError) and deadline.spent < deadline.seconds

    try:
        return retry(counted, attempts, may_pass, pause)
    except MemoryError:
        raise
    except OSError as error:
        reason = os.strerror(error.errno) if error.errno else first_line(error)
        raise InputError(f"Cannot {verb} {name}, after {made} attempts: {reason}") from error
    except pa.ArrowException as error:
        raise InputError(f"Cannot {verb} {name}: {first_line(error)}") from error


def read_rows(table: TableReader, start: int, stop: int, batch_rows: int) -> Iterator[pa.RecordBatch]:
    """Exactly those rows. After a failure it reads on from the first row that it has not given yet."""
    batches: Iterator[pa.RecordBatch] | None = None

    def next_batch() -> pa.RecordBatch:
        nonlocal batches
        reader, batches = batches, None  # after a failure, the file is opened again
        batch = None
        try:
            reader = reader or iter(table.read(range(start, stop), batch_rows))
            batch = next(reader, None)
        finally:
            # Other content must not be stored under this job's digest. A remote table is asked once for each part.
            if batch is None or not table.is_remote:
                table.check_unchanged()
        if batch is None:
            raise OSError(f"it ends after {start} of its {table.rows} rows")
        batches = reader
        return batch

    while start < stop:
        batch = with_retries(f"{table.name} from row {start + 1}", next_batch, attempts=table.attempts)
        batch = batch.slice(0, stop - start)
        start += len(batch)
        if batch:
            yield batch
