"""Times an artifact."""

from __future__ import annotations

import tempfile
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from compiler.artifact.check_file import stored_cases, stored_texts
from compiler.artifact.samples import Inputs, read_samples
from compiler.artifact.signature import TensorSpec
from compiler.errors import InputError
from compiler.request.job import Job, Report
from compiler.runtime import Generator, Model
from compiler.runtime.files import CHECK_FILE, unpack
from compiler.runtime.generator import open_artifact
from compiler.system.timing import run_times

GATE_SECONDS = 0.5


def figures(times: np.ndarray) -> dict[str, Any]:
    found = {"Median": np.median(times), "Fastest": times.min(), "P95": np.percentile(times, 95)}
    return {"Runs": len(times), **{f"{name}Milliseconds": round(float(value), 4) for name, value in found.items()}}


def timed_call(model: Model | Generator) -> Callable[[Inputs], Any]:
    return model._timed_run if isinstance(model, Generator) else model.run


def _kernels(model: Model | Generator, inputs: Inputs, runs: int) -> list[dict[str, Any]]:
    calls = model._profile(inputs, runs)
    total = sum(seconds for _, seconds, _ in calls)
    return [
        {
            "Layers": layers,
            "Milliseconds": round(seconds * 1000, 5),
            "GFLOPS": round(operations / seconds / 1e9, 2) if operations and seconds else None,
            "Share": round(seconds / total, 5) if total else 0.0,
        }
        for layers, seconds, operations in calls
    ]


def benchmark(model: Model | Generator, inputs: Inputs, times: np.ndarray, profile: bool) -> dict[str, Any]:
    """What `bench --json` prints. Kernels are in running order."""
    shapes = {name: list(array.shape) for name, array in inputs.items()}
    report = {"InputShapes": shapes, "Threads": model.threads, "CpuLevel": model.cpu_level, **figures(times)}
    if isinstance(model, Generator):
        count = len(model._timed_run(inputs)[0].ids)
        report |= {"NewTokens": count, "TokensPerSecond": round(count * 1000 / float(np.median(times)), 1)}
    return report | ({"Kernels": _kernels(model, inputs, len(times))} if profile else {})


def input_specs(metadata: Mapping[str, Any]) -> list[TensorSpec]:
    return [TensorSpec.from_json(spec) for spec in metadata["Model"]["Inputs"]]


def stored_inputs(artifact: Path, model: Model | Generator) -> Inputs:
    """Returns the inputs of the first case in the artifact's self-test."""
    with tempfile.TemporaryDirectory() as scratch:
        folder = artifact
        if artifact.is_file():
            folder = Path(scratch)
            unpack(artifact, folder, [CHECK_FILE])
        with suppress(OSError, KeyError, ValueError, IndexError):
            if isinstance(model, Generator):
                return {model.input_names[0]: stored_texts(folder)[0]["input"]}
            for inputs, *_ in stored_cases(folder, model.metadata):
                return dict(zip(model.input_names, inputs, strict=True))
    raise InputError("The artifact stores no inputs to time it on. Give some with --inputs.")


class Timer:
    """Runs in the worker, for --max-latency and --report."""

    def measure(self, job: Job, archive: Path, report: Report) -> dict[str, Any]:
        report("measure")
        with open_artifact(archive) as model:
            samples = read_samples(job.samples_path, input_specs(model.metadata))
            inputs = samples[0] if samples else stored_inputs(archive, model)
            return benchmark(
                model, inputs, run_times(timed_call(model), inputs, GATE_SECONDS), profile=bool(job.report)
            )
