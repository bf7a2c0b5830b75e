"""The jobs, in SQLite. A change is on the disk before its call returns."""

from __future__ import annotations

import json
import sqlite3
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from compiler.errors import InputError
from compiler.job_server.failures import ServiceError, invalid
from compiler.system.scratch import folder_lock

FORMAT_VERSION = 1
FILE_NAME = "jobs.sqlite"
STARTING, INPROGRESS, STOPPING, STOPPED = "STARTING", "INPROGRESS", "STOPPING", "STOPPED"
_UNFINISHED = (STARTING, INPROGRESS, STOPPING)
_SCHEMA = f"""
BEGIN;
CREATE TABLE jobs (
    number INTEGER PRIMARY KEY AUTOINCREMENT, name TEXT UNIQUE NOT NULL, arn TEXT NOT NULL, request TEXT NOT NULL,
    status TEXT NOT NULL, created REAL NOT NULL, modified REAL NOT NULL, started REAL, ended REAL, ending TEXT
);
CREATE INDEX by_status ON jobs (status, number);
CREATE INDEX by_creation ON jobs (created, number);
PRAGMA user_version = {FORMAT_VERSION};
COMMIT;
"""
SORT_COLUMNS = {"CreationTime": "created", "Name": "name", "Status": "status"}
_FILTERS = {
    "CreationTimeAfter": "created > ?",
    "CreationTimeBefore": "created < ?",
    "LastModifiedTimeAfter": "modified > ?",
    "LastModifiedTimeBefore": "modified < ?",
    "NameContains": "instr(name, ?)",
    "StatusEquals": "status = ?",
}


@dataclass(frozen=True)
class Record:
    number: int
    name: str
    arn: str
    request: str  # CreateCompilationJob's, as JSON
    status: str
    created: float
    modified: float
    started: float | None
    ended: float | None
    ending: str | None  # what Describe adds for a job that has ended, as JSON


def _now() -> float:
    """In whole milliseconds, so that a time which a client sends back as a filter is the same time."""
    return round(time.time(), 3)


def _find(connection: sqlite3.Connection, name: str) -> Record:
    row = connection.execute("SELECT * FROM jobs WHERE name = ?", [name]).fetchone()
    if row is None:
        raise ServiceError("ResourceNotFound", f"There is no compilation job named {name!r}.")
    return Record(*row)


class Store:
    """Any thread may change it. Reading has a connection of its own, so that it never waits for the disk's sync."""

    def __init__(self, writer: sqlite3.Connection, reader: sqlite3.Connection) -> None:
        self._writer = writer
        self._reader = reader
        self._lock = threading.Lock()

    @contextmanager
    def _changing(self) -> Iterator[sqlite3.Connection]:
        with self._lock, self._writer:
            yield self._writer

    def find(self, name: str) -> Record:
        return _find(self._reader, name)

    def page(self, query: Mapping[str, Any], after: tuple[Any, int] | None, count: int) -> list[Record]:
        """`query` has ListCompilationJobs's parameters. `after` is the last sort key and number that were given."""
        column = SORT_COLUMNS[query["SortBy"]]
        order, beyond = ("DESC", "<") if query["SortOrder"] == "Descending" else ("ASC", ">")
        conditions = [condition for name, condition in _FILTERS.items() if name in query]
        values = [query[name] for name in _FILTERS if name in query]
        if after:
            conditions.append(f"({column}, number) {beyond} (?, ?)")
            values += after
        where = " AND ".join(conditions) or "1"
        statement = f"SELECT * FROM jobs WHERE {where} ORDER BY {column} {order}, number {order} LIMIT ?"
        return [Record(*row) for row in self._reader.execute(statement, [*values, count])]

    def add(self, name: str, arn: str, request: str, most_waiting: int) -> None:
        with self._changing() as jobs:
            if jobs.execute("SELECT 1 FROM jobs WHERE name = ?", [name]).fetchone():
                raise ServiceError("ResourceInUse", f"A compilation job named {name!r} already exists.")
            (waiting,) = jobs.execute("SELECT count(*) FROM jobs WHERE status = ?", [STARTING]).fetchone()
            if waiting >= most_waiting:
                raise ServiceError("ResourceLimitExceeded", f"The queue is full, with {waiting} jobs (--max-queue).")
            now = _now()
            statement = "INSERT INTO jobs (name, arn, request, status, created, modified) VALUES (?, ?, ?, ?, ?, ?)"
            jobs.execute(statement, [name, arn, request, STARTING, now, now])

    def start_next(self) -> Record | None:
        """The job that has waited longest."""
        with self._changing() as jobs:
            row = jobs.execute("SELECT name FROM jobs WHERE status = ? ORDER BY number", [STARTING]).fetchone()
            if row is None:
                return None
            now = _now()
            statement = "UPDATE jobs SET status = ?, started = ?, modified = ? WHERE name = ?"
            jobs.execute(statement, [INPROGRESS, now, now, *row])
            return _find(jobs, *row)

    def finish(self, name: str, ending: Mapping[str, Any]) -> None:
        with self._changing() as jobs:
            now = _now()
            statement = "UPDATE jobs SET status = ?, ended = ?, modified = ?, ending = ? WHERE name = ?"
            jobs.execute(statement, [ending["CompilationJobStatus"], now, now, json.dumps(ending), name])

    def stop(self, name: str) -> None:
        with self._changing() as jobs:
            status = _find(jobs, name).status
            now = _now()
            if status == STARTING:
                statement = "UPDATE jobs SET status = ?, ended = ?, modified = ? WHERE name = ?"
                jobs.execute(statement, [STOPPED, now, now, name])
            elif status == INPROGRESS:
                jobs.execute("UPDATE jobs SET status = ?, modified = ? WHERE name = ?", [STOPPING, now, name])
            elif status not in (STOPPING, STOPPED):
                raise invalid(f"The compilation job {name!r} cannot be stopped, since it is {status}.")

    def delete(self, name: str) -> None:
        with self._changing() as jobs:
            if (status := _find(jobs, name).status) in _UNFINISHED:
                raise invalid(f"The compilation job {name!r} is {status}. Stop it, and delete it once it has ended.")
            jobs.execute("DELETE FROM jobs WHERE name = ?", [name])

    def recover(self) -> None:
        """For the jobs that were running when the last server ended."""
        with self._changing() as jobs:
            now = _now()
            statement = "UPDATE jobs SET status = ?, started = NULL, modified = ? WHERE status = ?"
            jobs.execute(statement, [STARTING, now, INPROGRESS])
            statement = "UPDATE jobs SET status = ?, ended = ?, modified = ? WHERE status = ?"
            jobs.execute(statement, [STOPPED, now, now, STOPPING])


def _prepare(connection: sqlite3.Connection, path: Path) -> None:
    (version,) = connection.execute("PRAGMA user_version").fetchone()
    if version > FORMAT_VERSION:
        raise InputError(f"A later neo-compile wrote {path}, in format {version}. Use that one, or another --state.")
    connection.execute("PRAGMA journal_mode = WAL")
    connection.execute("PRAGMA synchronous = FULL")
    if not version:
        connection.executescript(_SCHEMA)


@contextmanager
def open_store(folder: Path) -> Iterator[Store]:
    path = folder / FILE_NAME
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        with folder_lock(folder) as held:
            if not held:
                raise InputError(f"Another job server is using {folder}. Give each its own --state.")
            with closing(sqlite3.connect(path, check_same_thread=False)) as writer:
                _prepare(writer, path)
                with closing(sqlite3.connect(path)) as reader:
                    store = Store(writer, reader)
                    store.recover()
                    yield store
    except (FileExistsError, NotADirectoryError, PermissionError, sqlite3.Error) as error:
        raise InputError(f"Cannot keep jobs in {path}: {getattr(error, 'strerror', error)}.") from error
