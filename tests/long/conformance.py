"""The ONNX standard's operator tests, compiled, verified and run in this process.

    PYTHONPATH=tests/helpers:tests/long python -m conformance [PATTERN ...]

Counted are the inference tests on plain tensor types that ONNX Runtime passes. None may be wrong, and exactly those in
known_refusals.txt may be refused: a test that starts to pass must be taken off that list.
"""

import re
import sys
import tempfile
import warnings
from collections import Counter
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np
import onnx
from onnx.backend.test.loader import load_model_tests

from compiler.artifact.signature import DTYPES
from compiler.errors import CompileError
from compiler.importer.tvm_startup import load_tvm
from compiler.runtime import Model, ModelError
from compiler.system import timing
from graphs import compile_here, reference

KNOWN_REFUSALS = set(Path(__file__).with_name("known_refusals.txt").read_text().split())
_TRAINING_OR_RANDOM = re.compile("training|adagrad|adam|momentum|gradient|_sce_|nllloss|bernoulli|random|image_decoder")
_SIZED_BY_FLOATS = ("Resize", "Upsample", "NonMaxSuppression", "OneHot")


@dataclass
class Case:
    name: str
    model: onnx.ModelProto
    inputs: dict
    expected: list

    def fault(self, outputs):
        """What is wrong with them, or None."""
        half = any(array.dtype == np.float16 for array in self.expected)
        rtol, atol = (1e-2, 1e-3) if half else (1e-3, 1e-5)
        for number, (ours, theirs) in enumerate(zip(outputs, self.expected, strict=True)):
            if (ours.dtype, ours.shape) != (theirs.dtype, theirs.shape):
                return f"output {number} is {ours.dtype} {ours.shape}, not {theirs.dtype} {theirs.shape}"
            if not np.allclose(ours.astype("f8"), theirs.astype("f8"), rtol, atol, equal_nan=True):
                return f"output {number} has wrong values"
        return None

    def counts(self):
        try:
            return self.fault(reference(self.model, self.inputs)) is None
        except Exception:  # ONNX Runtime's errors share no base class
            return False

    def outcome(self):
        """Right, refused or wrong, with the reason."""
        with tempfile.TemporaryDirectory() as folder:
            np.savez(samples := Path(folder, "samples.npz"), **self.inputs)
            try:
                with Model(compile_here(self.model, folder, sample_inputs=samples)[0]) as model:
                    fault = self.fault(model.run(self.inputs))
            except (CompileError, ModelError) as error:
                return "refused", str(error)
        return ("wrong", fault) if fault else ("right", "")


def _as_exported(test):
    """Exporters write axes, shapes and limits as constants, where these tests have inputs."""
    given, expected = test.data_sets[0]
    plain = all(isinstance(x, np.ndarray | np.generic) and x.dtype.name in DTYPES for x in (*given, *expected))
    if not plain or not given or _TRAINING_OR_RANDOM.search(test.name):
        return None
    model = onnx.ModelProto.FromString(test.model.SerializeToString())
    graph, inputs = model.graph, {}
    any_type = any(node.op_type in _SIZED_BY_FLOATS for node in graph.node)
    for slot, array in zip(list(graph.input), map(np.asarray, given), strict=False):
        is_list = array.ndim == 1 and array.size <= 8 and (any_type or array.dtype == np.int64)
        if inputs and (is_list or not array.ndim):
            graph.input.remove(slot)
            graph.initializer.append(onnx.numpy_helper.from_array(array, slot.name))
        else:
            inputs[slot.name] = array
    return Case(test.name, model, inputs, list(map(np.asarray, expected)))


@cache
def all_cases():
    with warnings.catch_warnings(action="ignore"):
        return sorted(filter(None, map(_as_exported, load_model_tests(kind="node"))), key=lambda case: case.name)


def surprise(case, outcome, reason):
    if outcome == ("refused" if case.name in KNOWN_REFUSALS else "right"):
        return None
    return f"{case.name}: {outcome}: {reason or 'take it off known_refusals.txt'}"


def main(patterns):
    load_tvm()
    timing.LATENCY_SECONDS = 0
    tally, surprises = Counter(), 0
    for case in all_cases():
        if any(re.search(pattern, case.name) for pattern in patterns or [""]) and case.counts():
            outcome, reason = case.outcome()
            tally[outcome] += 1
            if text := surprise(case, outcome, reason):
                surprises += 1
                print(text, flush=True)
    print(f"{tally['right']} right, {tally['refused']} refused, {tally['wrong']} wrong of {tally.total()}")
    return int(surprises > 0 or not tally)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
