"""The user's own inputs (`--sample-inputs`), split into samples."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import TypeAlias

import numpy as np

from compiler.artifact.npz import read_inputs
from compiler.artifact.signature import TensorSpec, show_shape
from compiler.errors import InputError
from compiler.runtime.failures import ModelError
from compiler.runtime.tables import as_type

Inputs: TypeAlias = dict[str, np.ndarray]


def _split(spec: TensorSpec, array: np.ndarray) -> list[np.ndarray]:
    def fits(shape: Sequence[int]) -> bool:
        pairs = zip(shape, spec.shape, strict=False)
        return len(shape) == len(spec.shape) and all(n > 0 if isinstance(want, str) else n == want for n, want in pairs)

    if fits(array.shape):
        return [array]
    rows = spec.shape[0] if spec.shape else None
    if array.size and isinstance(rows, int) and fits((rows, *array.shape[1:])) and len(array) % rows == 0:
        return np.split(array, len(array) // rows)
    if array.size and array.ndim and fits(array.shape[1:]):
        return [array[i, ...] for i in range(len(array))]
    raise InputError(
        f"The sample for input {spec.name!r} has the shape {show_shape(array.shape)}, but the input has "
        f"{show_shape(spec.shape)}. Stack several samples along the first axis."
    )


def read_samples(path: Path | None, specs: Sequence[TensorSpec], optional_columns: int = 0) -> list[Inputs]:
    """Reads the samples in `path`, if there is one. An input with a single sample keeps it while the others vary."""
    if path is None:
        return []
    arrays = read_inputs(path, [spec.name for spec in specs])
    if optional_columns:
        arrays = {name: np.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, optional_columns)]) for name, x in arrays.items()}
    try:
        parts = {spec.name: _split(spec, as_type(spec.name, arrays[spec.name], np.dtype(spec.dtype))) for spec in specs}
    except ModelError as error:
        raise InputError(f"{path.name}: {error}") from error
    counts = {name: len(samples) for name, samples in parts.items()}
    if len(set(counts.values()) - {1}) > 1:
        raise InputError(f"The arrays in {path.name} hold different numbers of samples: {counts}.")
    total = max(counts.values(), default=0)
    return [{name: samples[i % len(samples)] for name, samples in parts.items()} for i in range(total)]
