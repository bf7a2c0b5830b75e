"""The metadata and the notes of a generator's artifact."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from pathlib import Path

from compiler.artifact.metadata import Metadata
from compiler.codegen.levels import Level
from compiler.loaders.source import SourceGenerator
from compiler.packaging.metadata import describe_files
from compiler.precision.generators import Rounding
from compiler.request.frameworks import Framework
from compiler.request.job import Job
from compiler.targets import Target


def describe_generator(
    job: Job, framework: Framework, source: SourceGenerator, rounding: Rounding, levels: Sequence[Level], folder: Path
) -> Metadata:
    metadata = describe_files(job, framework, source.files, source.signature, levels, folder)
    metadata["Rows"] = {"Independent": True}
    step_bytes = sum(rounding.matrices.get(matrix, matrix).bytes for matrix in source.network.step_matrices())
    metadata["Generation"] = {**source.settings, "StepBytes": step_bytes, "WideLayers": rounding.wide_layers}
    return metadata


def generator_notes(metadata: Metadata, target: Target) -> Iterator[str]:
    if wide := metadata["Generation"].get("WideLayers"):
        yield f"To keep the logits close to float32's, these stay in 16 bits: {', '.join(wide)}."
    if target.gpu or target.unused:
        yield f"A generator runs on this device's CPU cores, not on its {target.unused or 'GPU'}."
