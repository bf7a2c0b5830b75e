"""Runs a batch: each model is one task, which builds all its targets."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from functools import partial

from compiler.api import Build, run_jobs
from compiler.batch.jobs_file import Item
from compiler.batch.remote import build_on
from compiler.jobs.building import build_jobs
from compiler.request.job import Job, Outcome
from compiler.system.parallel import side_by_side
from compiler.targets.host import usable_threads

MAX_DEFAULT_WORKERS = 4  # each may hold a framework, and compiles on several threads


@contextmanager
def builders(scheduler: str | None, lasting: bool = False) -> Iterator[tuple[Build, int]]:
    """How to build, here or on that cluster, and how many models to build at once unless the user says."""
    if not scheduler:
        yield build_jobs, min(usable_threads(), MAX_DEFAULT_WORKERS)
        return
    from compiler.system.cluster import connect

    with connect(scheduler, lasting) as cluster:
        yield partial(build_on, cluster), max(cluster.slots(), MAX_DEFAULT_WORKERS)


def run_batch(
    items: Sequence[Item], workers: int | None, scheduler: str | None, finished: Callable[[Item, Outcome], None]
) -> list[Outcome]:
    """The outcomes, in the items' order. `finished` is called as each job ends, from any thread."""
    outcomes: dict[int, Outcome] = {}
    models: dict[str, dict[int, Job]] = {}

    def record(index: int, outcome: Outcome) -> None:
        outcomes[index] = outcome
        finished(items[index], outcome)

    def run_model(build: Build, jobs: dict[int, Job]) -> None:
        with closing(run_jobs(list(jobs.values()), None, build)) as ended:
            for index, outcome in zip(jobs, ended, strict=True):
                record(index, outcome)

    with builders(scheduler) as (build, usual):
        for index, item in enumerate(items):
            if isinstance(item.job, Job):
                models.setdefault(item.job.conversion, {})[index] = item.job
            else:
                record(index, Outcome(error=item.job))
        side_by_side(partial(run_model, build), models.values(), workers or usual)
    return [outcomes[index] for index in range(len(items))]
