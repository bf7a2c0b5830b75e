"""What a batch says while it runs, and the files that it writes at its end."""

from __future__ import annotations

import io
import itertools
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from compiler.batch.jobs_file import Item
from compiler.batch.results import Results, job_json
from compiler.jobs import storage
from compiler.request.defaults import DEFAULT_TIMEOUT
from compiler.request.job import Job, Outcome
from compiler.system import log
from compiler.system.locations import Location
from compiler.system.stopping import Deadline


class Progress:
    """Says how each job ended."""

    def __init__(self, total: int, debug: bool) -> None:
        self._total, self._debug, self._count = total, debug, itertools.count(1)

    def __call__(self, item: Item, outcome: Outcome) -> None:
        title = f"[{next(self._count)}/{self._total}] {' for '.join(filter(None, (item.model, item.target)))}"
        record: Mapping[str, Any] = job_json(item, outcome)
        if error := outcome.error:
            log.fail(f"{title}: {error.full_reason}", error.details if self._debug else "", record)
            return
        log.say(f"{title}: done in {outcome.seconds:.1f} s", "success", "completed", result=record)
        for note in () if log.as_json else outcome.unwrap().notes:
            log.say(f"  {note}")


def check_junit(junit: Location, jobs_file: Path, items: list[Item]) -> None:
    jobs = [item.job for item in items if isinstance(item.job, Job)]
    places = (place for job in jobs for place in (job.model, job.sample_inputs, job.artifact, job.report))
    storage.check_file(junit, jobs_file, *places)


def write_results(results: Results, junit: Location | None) -> None:
    if summary := os.environ.get("GITHUB_STEP_SUMMARY"):
        try:
            with open(summary, "a", encoding="utf-8") as file:
                file.write(results.markdown())
        except OSError as error:
            log.say(f"Cannot write the step summary {summary}: {error.strerror}.", "warning")
    if junit:
        storage.publish(io.BytesIO(results.junit()), junit, "application/xml", None, Deadline(DEFAULT_TIMEOUT))
