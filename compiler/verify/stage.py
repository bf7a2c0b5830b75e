"""The verify stage: checks the artifact, measures what reduced precision costs it, and times it."""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import numpy as np

from compiler.artifact.metadata import Metadata, Verification
from compiler.codegen.build import Build
from compiler.importer.converted import Converted
from compiler.packaging.metadata import write_metadata
from compiler.request.job import Job, Report
from compiler.runtime import Model
from compiler.system import timing
from compiler.verify.cases import stored_arrays
from compiler.verify.check import check
from compiler.verify.precision_error import record_precision_error


@dataclass
class Verdict:
    record: Verification
    self_test: dict[str, np.ndarray]  # the content of check.npz
    notes: list[str] = field(default_factory=list)
    latency_ms: float | None = None
    latency_shapes: list[list[int]] = field(default_factory=list)


def verify(job: Job, model: Converted, build: Build, metadata: Metadata, work: Path, report: Report) -> Verdict:
    if not job.verify:
        return Verdict(metadata["Verification"], stored_arrays([], job.keep_samples))
    report("verify")
    write_metadata(metadata, build.folder)  # the runtime cannot load the artifact without it
    checked = check(model.source, build, model.samples, work, partial(report, "verify"))
    if model.reduction:
        record_precision_error(model.reduction, checked)
    verdict = Verdict(checked.record, stored_arrays(checked.cases, job.keep_samples), checked.notes)
    if checked.record["Mode"] == "native":
        inputs = checked.cases[0].inputs
        with Model(build.folder) as artifact:
            times = timing.run_times(artifact.run, inputs, timing.LATENCY_SECONDS)
        verdict.latency_ms = round(float(np.median(times)), 4)
        verdict.latency_shapes = [list(array.shape) for array in inputs.values()]
    return verdict
