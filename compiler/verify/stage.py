"""The verify stage: checks the artifact, measures what reduced precision costs it, and times it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from compiler.artifact.metadata import Metadata
from compiler.codegen.build import Build
from compiler.codegen.levels import Level
from compiler.importer.converted import Converted
from compiler.packaging.metadata import write_metadata
from compiler.request.job import Job, Report
from compiler.runtime import Model
from compiler.system import timing
from compiler.verify.check import Verdict, check
from compiler.verify.precision_error import record_precision_error
from compiler.verify.runners import own_level_first


def _include(verdict: Verdict, other: Verdict, entry: str) -> None:
    """Adds the check of another entry."""
    record, more = verdict.record, other.record
    record["Error"] = max(record["Error"] or 0.0, more["Error"] or 0.0)
    record["Samples"] += more["Samples"]
    record["NearTies"] += more["NearTies"]
    record["Unchecked"] = list(dict.fromkeys([*record["Unchecked"], *more["Unchecked"]]))
    verdict.cases += [replace(case, entry=entry) for case in other.cases]
    verdict.cases.sort(key=lambda case: case.hardness is not None)


def verify(
    job: Job, model: Converted, levels: Sequence[Level], folder: Path, metadata: Metadata, report: Report
) -> Verdict:
    if not job.verify:
        return Verdict(metadata["Verification"])
    report("verify")
    write_metadata(metadata, folder)  # the runtime cannot load the artifact without it

    def check_entry(number: int, entry: Converted) -> Verdict:
        builds = [Build(it.graphs[number], it.programs[number], it.target, folder) for it in own_level_first(levels)]
        return check(entry.source, builds, entry.samples, folder.parent, partial(report, "verify"))

    verdict = check_entry(0, model)
    for number, (name, entry) in enumerate(model.entries.items(), start=1):
        _include(verdict, check_entry(number, entry), name)
    if model.reduction:
        record_precision_error(model.reduction, verdict)
    if verdict.record["Mode"] == "native":
        inputs = verdict.cases[0].inputs
        with Model(folder) as artifact:
            times = timing.run_times(artifact.run, inputs, timing.LATENCY_SECONDS, fewest=1)
        verdict.latency_ms = round(float(np.median(times)), 4)
        verdict.latency_shapes = [list(array.shape) for array in inputs.values()]
    return verdict
