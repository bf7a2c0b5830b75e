"""What the command line does with an artifact: describe it, run it, and time it."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from compiler.artifact.npz import read_inputs, write_arrays
from compiler.errors import InputError
from compiler.measure.comparison import compare
from compiler.measure.timing import benchmark, input_specs, stored_inputs, timed_call
from compiler.request.input_config import config_for
from compiler.runtime import Generator, Model, ModelError
from compiler.runtime.files import CODE_FILE, METADATA_FILE, read_metadata, runtime_file
from compiler.runtime.generator import open_artifact
from compiler.system.atomic import write_atomically
from compiler.system.timing import run_times
from compiler.unpack.archive import first_entry_names


@contextmanager
def as_input_errors(artifact: Path) -> Iterator[None]:
    if not artifact.exists():
        raise InputError(f"The artifact {artifact} does not exist.")
    try:
        yield
    except ModelError as error:
        raise InputError(str(error)) from error


def is_artifact(path: Path) -> bool:
    if path.is_dir():
        return (path / METADATA_FILE).is_file()
    return any(name.endswith((METADATA_FILE, CODE_FILE, runtime_file("Linux"))) for name in first_entry_names(path))


def describe_artifact(artifact: Path) -> dict[str, Any]:
    with as_input_errors(artifact):
        metadata = read_metadata(artifact)
    config = None if "Generation" in metadata else config_for(input_specs(metadata))
    return {"Kind": "artifact", **metadata, **metadata["Model"], "DataInputConfig": config}


def run_artifact(artifact: Path, inputs: Path, output: Path, threads: int | None) -> dict[str, np.ndarray]:
    if output.exists() and any(path.exists() and output.samefile(path) for path in (artifact, inputs)):
        raise InputError(f"The output {output} would overwrite an input.")
    with as_input_errors(artifact), Model(artifact, threads) as model:
        outputs = dict(zip(model.output_names, model.run(read_inputs(inputs, model.input_names)), strict=True))
    try:
        output.parent.mkdir(parents=True, exist_ok=True)
        with write_atomically(output.resolve()) as file:
            write_arrays(file, outputs)
    except OSError as error:
        raise InputError(f"Cannot write {output}: {error.strerror}.") from error
    return outputs


def bench_artifact(
    artifact: Path, inputs: Path | None, threads: int | None, seconds: float, profile: bool, **source: Any
) -> dict[str, Any]:
    """`source` says which model to time beside it, if any, and how to load that."""
    with as_input_errors(artifact), open_artifact(artifact, threads) as model:
        arrays = read_inputs(inputs, model.input_names) if inputs else stored_inputs(artifact, model)
        if source["model"] is None:
            return benchmark(model, arrays, run_times(timed_call(model), arrays, seconds), profile)
        if isinstance(model, Generator):
            raise InputError("--against does not apply to a model that generates text.")
        times, rival = compare(model, arrays, seconds, source)
        return benchmark(model, arrays, times, profile) | {"Against": rival}
