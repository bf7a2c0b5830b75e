"""`neo-compile samples`: a saved buffer becomes the file that `--sample-inputs` takes."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from compiler.errors import InputError
from compiler.serving.capture import files
from compiler.serving.capture.buffer import Record
from compiler.serving.capture.sampling import sample
from compiler.serving.failures import Refusal
from compiler.system import log


def write_samples(
    capture: Path, output: Path, conditions: Sequence[tuple[str, str]], count: int, **sampling: Any
) -> dict[str, np.ndarray]:
    if output.exists() and capture.exists() and output.samefile(capture):
        raise InputError(f"The output {output} would overwrite the captured requests.")
    held = files.load(capture)
    records = [record for record in held if record.matches(conditions)]
    if not records:
        models = f" It holds {len(held)}, to the models {sorted({record.model for record in held})}." if held else ""
        raise InputError(f"{capture} holds no requests{' that match' if held else ''}.{models}")
    if len(models_found := sorted({record.model for record in records})) > 1:
        raise InputError(f"{capture} holds requests to the models {models_found}. Choose one with --model.")
    try:
        chosen = sample(_of_one_shape(records), count, **sampling)
    except Refusal as refusal:
        raise InputError(refusal.message) from None
    if not chosen:
        raise InputError(f"{capture} holds no run of {sampling['run']} such requests.")
    files.write_privately(output, arrays := _join(chosen))
    log.say(f"Took {len(chosen)} of {len(records)} requests to {records[0].model}", "success")
    return arrays


def _form(record: Record) -> tuple[Any, ...]:
    first = 0 if record.batch is None else 1
    return record.batch, *((name, array.dtype.name, array.shape[first:]) for name, array in record.inputs.items())


def _of_one_shape(records: Sequence[Record]) -> list[Record]:
    """The file has one array for each input. Padding would calibrate on values that nobody sent."""
    ((commonest, count),) = Counter(map(_form, reversed(records))).most_common(1)
    if count < len(records):
        log.say(f"Left out {len(records) - count} requests, whose shapes or types are not the commonest.", "warning")
    return [record for record in records if _form(record) == commonest]


def _join(records: Sequence[Record]) -> dict[str, np.ndarray]:
    batch, arrays = records[0].batch, {}
    for name in records[0].inputs:
        parts = [record.inputs[name] for record in records]
        if batch is None:
            arrays[name] = np.stack(parts) if len(parts) > 1 else parts[0]
        else:  # rows from the start fill the last batch of a model that takes a fixed number
            rows = np.concatenate(parts)
            arrays[name] = np.concatenate([rows, rows[np.arange(-len(rows) % max(batch, 1)) % len(rows)]])
    return arrays
