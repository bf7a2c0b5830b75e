"""A job from end to end: fetch its inputs, build, apply its gates, and write its artifact and report."""

from __future__ import annotations

import io
from collections.abc import Callable, Generator, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeAlias

from compiler.errors import CompileError, caught
from compiler.jobs import storage
from compiler.jobs.building import build_jobs, worker_for
from compiler.jobs.replacement import replacement_notes
from compiler.request import gates
from compiler.request.defaults import DEFAULT_TIMEOUT
from compiler.request.job import CompileResult, Job, Listener, Outcome
from compiler.system.locations import PathLike, local
from compiler.system.scratch import private_folder
from compiler.system.stopping import Deadline

Build: TypeAlias = Callable[[Sequence[Job], Path, float, Listener | None], Generator[Outcome, None, None]]


def compile_model(
    model: PathLike,
    output_dir: PathLike = ".",
    *,
    framework: str | None = None,
    input_shape: str | Mapping[str, Any] | Sequence[Any] | None = None,
    target: str = "host",
    compiler_options: str | Mapping[str, Any] | None = None,
    precision: str | None = None,
    sample_inputs: PathLike | None = None,
    keep_samples: bool = False,
    verify: bool = True,
    trust_model: bool = False,
    timeout: float = DEFAULT_TIMEOUT,
    max_memory: int | str | None = None,
    max_error: float | None = None,
    max_size: int | str | None = None,
    max_latency: float | None = None,
    report: PathLike | None = None,
    cache: bool = True,
    dump_ir: PathLike | None = None,
) -> CompileResult:
    """Compile `model` as `neo-compile compile` does, with its options as keywords. Raises `CompileError`."""
    return run_job(Job.create(**locals()))


def _refusal(job: Job) -> CompileError | None:
    try:
        for folder in filter(None, (job.output_dir, job.dump_ir)):
            storage.check_folder(folder)
        if job.report:
            storage.check_file(job.report, job.model, job.sample_inputs, job.artifact)
    except CompileError as error:
        return error
    return None


def _publish(job: Job, outcome: Outcome) -> Outcome:
    if outcome.result is None:
        return outcome
    result = outcome.result
    deadline = Deadline(job.limits.seconds, outcome.seconds)
    try:
        notes = [*result.notes, *gates.enforce(job.gates, result), *replacement_notes(job, result, deadline)]
        with local(result.artifact).open("rb") as archive:
            storage.publish(archive, job.artifact, "application/gzip", job.kms_key, deadline, job.shared_folder)
    except Exception as cause:
        return replace(outcome, error=caught(cause))
    result = replace(result, artifact=job.artifact, notes=notes, seconds=deadline.spent)
    return replace(outcome, result=result, seconds=result.seconds)


def _report(job: Job, outcome: Outcome) -> Outcome:
    """A failed job gets one too, even if it ran out of time."""
    try:
        if job.report:
            from compiler.display.report import render_report

            page = io.BytesIO(render_report(job, outcome).encode())
            storage.publish(page, job.report, "text/html; charset=utf-8", job.kms_key, Deadline(job.limits.seconds))
    except Exception as cause:
        return replace(outcome, error=outcome.error or caught(cause))
    return outcome


def _built(jobs: Sequence[Job], listener: Listener | None, build: Build) -> Generator[Outcome, None, None]:
    deadline = Deadline(jobs[0].limits.seconds)
    with ExitStack() as stack:
        try:
            folder = stack.enter_context(private_folder())
            fetched = storage.fetch_inputs(jobs[0], folder, deadline)
        except Exception as cause:
            yield from [Outcome(deadline.spent, error=caught(cause))] * len(jobs)
            return
        here = [replace(job, model=fetched.model, sample_inputs=fetched.sample_inputs) for job in jobs]
        yield from build(here, folder, deadline.spent, listener)


def run_jobs(
    jobs: Sequence[Job], listener: Listener | None = None, build: Build = build_jobs
) -> Generator[Outcome, None, None]:
    """The outcomes, in order, of jobs that share a `conversion`."""
    refusals = list(map(_refusal, jobs))
    accepted = [job for job, refusal in zip(jobs, refusals, strict=True) if not refusal]
    with closing(_built(accepted, listener, build)) as built:
        for job, refusal in zip(jobs, refusals, strict=True):
            yield Outcome(error=refusal) if refusal else _report(job, _publish(job, next(built)))


def run_job(job: Job, listener: Listener | None = None) -> CompileResult:
    (outcome,) = run_jobs([job], listener)
    return outcome.unwrap()


def describe_model(job: Job) -> dict[str, Any]:
    deadline = Deadline(job.limits.seconds)
    with worker_for(job, deadline) as (fetched, worker):
        return worker.call("jobs.in_worker.Compiler.describe", (fetched, worker.scratch.work), deadline)
