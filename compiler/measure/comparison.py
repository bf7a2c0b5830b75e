"""`bench --against`: times an artifact and its source framework in alternating rounds."""

from __future__ import annotations

import time
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from compiler.artifact.samples import Inputs
from compiler.jobs.building import worker_for
from compiler.measure.timing import figures, input_specs
from compiler.request.input_config import config_for
from compiler.request.job import Job
from compiler.runtime import Model
from compiler.runtime.tables import as_type
from compiler.system import log
from compiler.system.stopping import Deadline
from compiler.system.timing import run_times

ROUNDS = 5
_SETTLE_SECONDS = 0.1  # a thread pool spins for a while after its last run


def compare(
    model: Model, inputs: Inputs, seconds: float, source: Mapping[str, Any]
) -> tuple[np.ndarray, dict[str, Any]]:
    """The artifact's times, and the framework's figures. `source` holds `model`, `framework` and `trust_model`."""
    specs = [replace(spec, shape=inputs[spec.name].shape) for spec in input_specs(model.metadata)]
    inputs = {spec.name: as_type(spec.name, inputs[spec.name], np.dtype(spec.dtype)) for spec in specs}
    options = model.metadata["Compilation"]["CompilerOptions"]
    job = Job.create(input_shape=config_for(specs), compiler_options=options, **source)
    deadline = Deadline(job.limits.seconds + 2 * seconds)
    ours, theirs = [], []
    with worker_for(job, deadline) as (job, worker):
        arguments = (job, worker.scratch.work, inputs, model.run(inputs), model.threads)
        rival = worker.call("measure.rival.Rival.open", arguments, deadline)
        if rival["Threads"] != model.threads:
            log.say(f"{rival['Name']} is timed on one thread, so the artifact is too.")
            model._call("SetDLRNumThreads", rival["Threads"])
        for _ in range(ROUNDS):
            time.sleep(_SETTLE_SECONDS)
            ours.append(run_times(model.run, inputs, seconds / ROUNDS))
            time.sleep(_SETTLE_SECONDS)
            theirs.append(worker.call("measure.rival.Rival.time", (seconds / ROUNDS,), deadline))
    # A ratio within each round cancels what slows the whole machine for a while.
    ratios = [round(float(np.median(b) / np.median(a)), 3) for a, b in zip(ours, theirs, strict=True)]
    speedup = {"Speedup": float(np.median(ratios)), "SpeedupByRound": ratios}
    return np.concatenate(ours), rival | figures(np.concatenate(theirs)) | speedup
