"""Builds on a cluster's worker, which shares no disk with us and needs no credentials: files go by value."""

from __future__ import annotations

import pickle
from collections.abc import Generator, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from compiler.errors import InputError, caught
from compiler.jobs.building import build_jobs
from compiler.request.job import ARCHIVE_NAME, Job, Listener, Outcome
from compiler.system.locations import local
from compiler.system.scratch import private_folder
from compiler.unpack.source_files import source_files
from compiler.version import code_digest

if TYPE_CHECKING:
    from compiler.system.cluster import Cluster

MAX_SENT_BYTES = 2 << 30  # a model passes through the memory of this machine, the scheduler and the worker


def _pack(job: Job) -> tuple[dict[str, Path | None], dict[str, bytes]]:
    """The job's paths, and its files' content, both relative to the folder that they will be put in."""
    model, samples = local(job.model), job.samples_path
    if not model.exists():
        raise InputError(f"Unable to find input archive: {model} does not exist.")
    paths = {"model": Path("sent", model.name), "sample_inputs": samples and Path("samples", samples.name)}
    files = {f"sent/{path.relative_to(model.parent)}": path for path in source_files(model)}
    if not files:
        raise InputError(f"No model file found in {model}.")
    files |= {str(paths["sample_inputs"]): samples} if samples else {}
    try:
        if sum(path.stat().st_size for path in files.values()) > MAX_SENT_BYTES:
            raise InputError(f"{model} is over the limit of {MAX_SENT_BYTES >> 30} GiB for a cluster. Compile it here.")
        return paths, {name: path.read_bytes() for name, path in files.items()}
    except OSError as error:
        raise InputError(f"Cannot read {error.filename}: {error.strerror}.") from error


def _build_sent(code: str, request: bytes, files: Mapping[str, bytes]) -> list[tuple[Outcome, bytes]]:
    """Runs on the worker. The request stays pickled until we know that both sides mean the same by it."""
    if code != code_digest():
        raise InputError("The cluster's worker has another version of neo-compile. Install the same on every machine.")
    jobs, paths, spent = pickle.loads(request)
    with private_folder() as folder:
        for name, content in files.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(content)
        here = [replace(job, **{key: path and folder / path for key, path in paths.items()}) for job in jobs]
        with closing(build_jobs(here, folder, spent, None)) as outcomes:
            return [(each, local(each.result.artifact).read_bytes() if each.result else b"") for each in outcomes]


def build_on(
    cluster: Cluster, jobs: Sequence[Job], folder: Path, spent: float, listener: Listener | None
) -> Generator[Outcome, None, None]:
    """Stands in for `build_jobs`, which it runs over there."""
    try:
        if any(job.dump_ir for job in jobs):
            raise InputError("dump_ir cannot be used with --scheduler. Compile this model here.")
        paths, files = _pack(jobs[0])
        built = cluster.call(_build_sent, code_digest(), pickle.dumps((jobs, paths, spent)), files)
    except Exception as cause:
        built = [(Outcome(error=caught(cause)), b"")] * len(jobs)
    for outcome, content in built:
        if outcome.result:
            try:
                (folder / ARCHIVE_NAME).write_bytes(content)
                outcome = replace(outcome, result=replace(outcome.result, artifact=folder / ARCHIVE_NAME))
            except OSError as cause:
                outcome = Outcome(outcome.seconds, error=caught(cause))
        yield outcome
