"""The verify stage: checks the artifact, measures what reduced precision costs it, and times it."""

from __future__ import annotations

from functools import partial
from pathlib import Path

import numpy as np

from compiler.artifact.metadata import Metadata
from compiler.codegen.build import Build
from compiler.importer.converted import Converted
from compiler.packaging.metadata import write_metadata
from compiler.request.job import Job, Report
from compiler.runtime import Model
from compiler.system import timing
from compiler.verify.check import Verdict, check
from compiler.verify.precision_error import record_precision_error


def verify(job: Job, model: Converted, build: Build, metadata: Metadata, work: Path, report: Report) -> Verdict:
    if not job.verify:
        return Verdict(metadata["Verification"])
    report("verify")
    write_metadata(metadata, build.folder)  # the runtime cannot load the artifact without it
    verdict = check(model.source, build, model.samples, work, partial(report, "verify"))
    if model.reduction:
        record_precision_error(model.reduction, verdict)
    if verdict.record["Mode"] == "native":
        inputs = verdict.cases[0].inputs
        with Model(build.folder) as artifact:
            times = timing.run_times(artifact.run, inputs, timing.LATENCY_SECONDS)
        verdict.latency_ms = round(float(np.median(times)), 4)
        verdict.latency_shapes = [list(array.shape) for array in inputs.values()]
    return verdict
