"""Builds the artifacts of jobs that share a model: from the cache, or in one worker. Every route ends here."""

from __future__ import annotations

import re
import shutil
from collections.abc import Generator, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

from compiler.errors import CompileError, InputError, caught
from compiler.isolation.access import Access
from compiler.isolation.supervisor import Worker
from compiler.jobs import storage
from compiler.jobs.cache import Cache
from compiler.jobs.cache_key import Sources
from compiler.request.job import ARCHIVE_NAME, CompileResult, Job, Listener, Outcome
from compiler.system.log import say
from compiler.system.scratch import private_folder
from compiler.system.stopping import Deadline

_SHARED_STAGES = ("unpack", "load", "import")
_DUMP_NAME = re.compile(r"\d+-[\w-]+\.(txt|c|cl)")
_CACHED_FIELDS = ("metadata", "sizes", "notes")  # a measured time says nothing about a later run


def _copy_dumps(dumps: Path, destination: Path) -> None:
    """The worker cannot write outside its own folder. Only files that are named like dumps leave it."""
    for path in sorted(dumps.glob("*")):
        if _DUMP_NAME.fullmatch(path.name):
            with path.open("rb") as content:
                storage.write_file(content, destination / path.name)


class _Builder:
    def __init__(self, worker: Worker, listener: Listener | None) -> None:
        self.worker = worker
        self.listener = listener
        self.sources: Sources | None = None
        self.unusable: CompileError | None = None  # why the model did not load, which no target will change

    def outcome(self, job: Job, work: Path, deadline: Deadline, last: bool) -> Outcome:
        try:
            work.mkdir(parents=True)
            result = self._result(job, work, deadline, last)
            benchmark = None
            if (job.report or job.gates.latency_ms) and result.metadata["Verification"]["Mode"] == "native":
                benchmark = self.worker.call("measure.timing.Timer.measure", (job, result.artifact), deadline)
                shapes = list(benchmark["InputShapes"].values())
                result = replace(result, latency_ms=benchmark["MedianMilliseconds"], latency_shapes=shapes)
            return Outcome(deadline.spent, result, benchmark=benchmark)
        except Exception as cause:
            return Outcome(deadline.spent, error=caught(cause))

    def _key(self, job: Job, cache: Cache, deadline: Deadline) -> str | None:
        with suppress(OSError, InputError):  # the worker will say what is wrong with the files
            if job.cache and cache.max_bytes:
                self.sources = self.sources or Sources(job, deadline)
                return self.sources.key(job)
        return None

    def _result(self, job: Job, work: Path, deadline: Deadline, last: bool) -> CompileResult:
        archive = work / ARCHIVE_NAME
        cache = Cache()
        key = self._key(job, cache, deadline)
        record = cache.read(key, archive) if key and not job.dump_ir else None
        if record:
            return CompileResult(archive, **record, cached=True)
        result = self._compile(job, work, deadline, last)
        try:
            if key and self.sources and self.sources.unchanged():
                cache.write(key, archive, {name: getattr(result, name) for name in _CACHED_FIELDS})
        except OSError as error:
            result.notes.append(f"The artifact was not cached in {cache.folder}: {error.strerror}.")
        return result

    def _compile(self, job: Job, work: Path, deadline: Deadline, last: bool) -> CompileResult:
        if self.unusable:
            raise self.unusable
        confined = replace(job, dump_ir=work / "dumps") if job.dump_ir else job
        try:
            answer = self.worker.call(
                "jobs.in_worker.Compiler.compile", (confined, work, last), deadline, self.listener
            )
            answer["artifact"] = work / ARCHIVE_NAME  # the worker may be running a model's code, so it names no file
            return CompileResult(**answer)
        except CompileError as error:
            self.unusable = error if error.stage in _SHARED_STAGES else None
            raise
        finally:
            if job.dump_ir:
                _copy_dumps(work / "dumps", job.dump_ir)
            if self.worker.unconfined and (job.trust_model or job.shared_folder):
                say(f"This kernel lets the model's code {' and '.join(self.worker.unconfined)}.", "warning")


def _clear(work: Path) -> None:
    """All but the unpacked model, which the next target may need."""
    for path in work.glob("*"):
        if path.is_dir() and path.name != "model":
            shutil.rmtree(path, ignore_errors=True)
    (work / ARCHIVE_NAME).unlink(missing_ok=True)


@contextmanager
def worker_for(job: Job, deadline: Deadline) -> Iterator[tuple[Job, Worker]]:
    """Fetches a job's inputs, and gives the job on those files with a worker that may read them."""
    with private_folder() as folder:
        fetched = storage.fetch_inputs(job, folder, deadline)
        with Worker(folder, Access.of([fetched])) as worker:
            yield fetched, worker


def build_jobs(
    jobs: Sequence[Job], folder: Path, spent: float, listener: Listener | None
) -> Generator[Outcome, None, None]:
    """An artifact lasts until the next is asked for. `spent` counts against the first job's time."""
    with Worker(folder, Access.of(jobs), jobs[0].limits.memory_mb) as worker:
        builder = _Builder(worker, listener)
        for number, job in enumerate(jobs):
            work = worker.scratch.work / f"job{number}"
            deadline = Deadline(job.limits.seconds, 0 if number else spent)
            yield builder.outcome(job, work, deadline, last=number == len(jobs) - 1)
            _clear(work)
