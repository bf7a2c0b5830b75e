"""A sample of the TensorFlow and TFLite sweeps, and that each has a case for every operator that we accept."""

import zlib

import pytest

from compiler.loaders.tensorflow.conversion import ACCEPTED
from compiler.loaders.tflite.operators import CONVERTERS
from sweeps import tensorflow_operators, tflite_operators
from sweeps.ledger import surprise

pytestmark = pytest.mark.filterwarnings("ignore")
SWEEPS = {"tensorflow": tensorflow_operators, "tflite": tflite_operators}
ONE_IN = 25
# Keras takes seconds to build each of these, and its recurrent layers have tests of their own.
# A file of one operator cannot hold these, so test_tflite_graphs.py has them.
IN_FILES = {"COMPLEX_ABS", "DENSIFY", "IMAG", "REAL", "RFFT2D"}
SLOW = "Layer "


def sample(sweep):
    """Chosen by name, so that a new case does not change which others run."""
    return [name for name in sweep.CASES if zlib.crc32(name.encode()) % ONE_IN == 0 and not name.startswith(SLOW)]


@pytest.mark.parametrize(("title", "name"), [(title, name) for title in SWEEPS for name in sample(SWEEPS[title])])
def test_a_sample(title, name):
    sweep = SWEEPS[title]
    assert surprise(name, sweep.judge(name), sweep.REFUSALS) is None


def test_every_accepted_tensorflow_operator_has_a_case():
    cases = tensorflow_operators.CASES
    builders = {cases[name].build: name for name in reversed(cases) if name not in tensorflow_operators.REFUSALS}
    covered = set()
    for name in builders.values():
        if not name.startswith(SLOW):
            graph, _ = tensorflow_operators.graph_of(name)
            covered |= {node.op for node in graph.node}
            covered |= {node.op for function in graph.library.function for node in function.node_def}
    assert ACCEPTED - covered == set()


def test_every_accepted_tflite_operator_has_a_case():
    answered = tflite_operators.CASES.keys() - tflite_operators.REFUSALS
    assert CONVERTERS.keys() - {tflite_operators.CASES[name].operator.kind for name in answered} == IN_FILES


@pytest.mark.parametrize("sweep", SWEEPS.values(), ids=SWEEPS)
def test_known_refusals_name_cases(sweep):
    assert sweep.REFUSALS - sweep.CASES.keys() == set()
