"""Every TFLite operator that we accept, as a file of its own, beside LiteRT."""

import sys
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np

from sweeps.hard_values import difference
from sweeps.ledger import Outcome, known_refusals, run_sweep
from sweeps.tensorflow_judge import Input, between, close_enough, judge_file
from sweeps.tflite_cases import CASES
from sweeps.tflite_files import QUANTISED, stored, write

REFUSALS = known_refusals(Path(__file__).with_name("tflite_refusals.txt"))


def _input(slot, dtype):
    """A quantised input takes values from the whole of its range."""
    dtype = slot.dtype or dtype
    if dtype not in QUANTISED or slot.draw:
        return replace(slot, dtype=stored(dtype))
    limits = np.iinfo(stored(dtype))
    return between(limits.min, limits.max + 1, *slot.shape, dtype=stored(dtype), free=slot.free)


def _within_a_step(arrays, ours, theirs):
    """LiteRT's integer kernels round on the way. A step is a 256th of the type's range."""
    if theirs.dtype.name not in ("int8", "uint8", "int16") or ours.dtype != theirs.dtype:
        return difference(ours, theirs)
    step = 256 if theirs.dtype == np.int16 else 1
    near = ours.shape == theirs.shape and np.all(np.abs(ours.astype(int) - theirs) <= step)
    return None if near else difference(ours, theirs)


def judge(name) -> Outcome:
    case = CASES[name]
    operator = case.operator
    given = {f"t{i}": slot for i, slot in enumerate(x for x in operator.operands if x is not None)}
    slots = {name: _input(slot, operator.dtype) for name, slot in given.items() if isinstance(slot, Input)}
    try:
        content = write(operator, [slot.ordinary(np.random.default_rng(0)) for slot in slots.values()])
    except (RuntimeError, ValueError) as error:
        return Outcome("left out", str(error))
    quantised = not QUANTISED.keys().isdisjoint([operator.dtype, *operator.results])
    compare = _within_a_step if quantised else close_enough(case.sums)
    options = {"input_shape": {name: slot.declared(operator.free) for name, slot in slots.items()}}
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.tflite")
        path.write_bytes(content)
        return judge_file(path, options, list(slots.values()), case.without, compare)


if __name__ == "__main__":
    sys.exit(run_sweep(CASES, judge, REFUSALS))
