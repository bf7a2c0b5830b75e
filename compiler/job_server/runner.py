"""Takes jobs from the store and runs them, several at a time."""

from __future__ import annotations

import sqlite3
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from compiler.api import Build, run_jobs
from compiler.errors import CompileError, caught
from compiler.job_server.admission import make_job
from compiler.job_server.settings import Settings
from compiler.job_server.store import STOPPED, Record, Store
from compiler.request.job import CompileResult
from compiler.request.neo_request import Request, describe_end
from compiler.system import log
from compiler.system.stopping import Stop, stop_when

_STORE_PAUSE_SECONDS = 2


class Runner:
    def __init__(self, store: Store, settings: Settings, build: Build) -> None:
        self._store = store
        self._settings = settings
        self._build = build
        self._changed = threading.Condition()  # held while a job starts or is stopped, so that no stop is missed
        self._stops: dict[str, threading.Event] = {}  # of the jobs that are running
        self._closing = threading.Event()

    @contextmanager
    def working(self, workers: int) -> Iterator[None]:
        """The jobs that are running at its end stay unfinished in the store, for the next server."""
        threads = [threading.Thread(target=self._work, name="neo-job") for _ in range(workers)]
        for thread in threads:
            thread.start()
        try:
            yield
        finally:
            with self._changed:
                self._closing.set()
                self._changed.notify_all()
            for thread in threads:
                thread.join()

    def submit(self, name: str, arn: str, request: str) -> None:
        self._store.add(name, arn, request, self._settings.max_queue)
        with self._changed:
            self._changed.notify()

    def stop(self, name: str) -> None:
        with self._changed:
            self._store.stop(name)
            if stop := self._stops.get(name):
                stop.set()

    def _next(self) -> Record | None:
        with self._changed:
            while not self._closing.is_set():
                if record := self._store.start_next():
                    self._stops[record.name] = threading.Event()
                    return record
                self._changed.wait()
        return None

    def _work(self) -> None:
        """A job's end is kept until the store takes it, so that a full disk only delays jobs."""
        ended: tuple[str, dict[str, Any]] | None = None
        while ended or not self._closing.is_set():
            try:
                if ended:
                    with self._changed:
                        self._store.finish(*ended)
                        del self._stops[ended[0]]
                    _announce(*ended)
                    ended = None
                elif (record := self._next()) and (ending := self._run(record)):
                    ended = record.name, ending
            except sqlite3.Error as error:
                log.say(f"Cannot record a job's progress in {self._settings.state}: {error}.", "error")
                if self._closing.wait(_STORE_PAUSE_SECONDS):
                    return

    def _run(self, record: Record) -> dict[str, Any] | None:
        """How the job ended, or None if the server is closing."""
        log.say(f"{record.name}: started", event="started", job=record.name)
        stop = self._stops[record.name]
        end: CompileResult | CompileError
        try:
            with stop_when(lambda: stop.is_set() or self._closing.is_set()):
                (outcome,) = run_jobs([make_job(Request(record.request), self._settings)], None, self._build)
            end = outcome.error or outcome.unwrap()
        except Stop:
            return {"CompilationJobStatus": STOPPED} if stop.is_set() else None
        except Exception as cause:
            end = caught(cause)
        return describe_end(end)


def _announce(name: str, ending: dict[str, Any]) -> None:
    status = ending["CompilationJobStatus"].lower()
    reason = ending.get("FailureReason")
    text = f"{name}: {status}. {reason}" if reason else f"{name}: {status}"
    log.say(text, "warning" if reason else "info", status, job=name)
