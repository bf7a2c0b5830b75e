"""Every TensorFlow operator that we accept, as a frozen graph, beside TensorFlow."""

import sys
import tempfile
from pathlib import Path

from compiler.loaders.tensorflow.startup import tf
from sweeps import tensorflow_control_cases, tensorflow_tensor_cases  # noqa: F401
from sweeps.ledger import Outcome, known_refusals, run_sweep
from sweeps.tensorflow_cases import CASES
from sweeps.tensorflow_judge import close_enough, judge_file

REFUSALS = known_refusals(Path(__file__).with_name("tensorflow_refusals.txt"))


def graph_of(name):
    """The case's GraphDef, with the names of its outputs."""
    case = CASES[name]
    with tf.Graph().as_default() as graph:
        shapes = [[None if extent < 0 else extent for extent in slot.declared(case.free)] for slot in case.inputs]
        slots = [tf.compat.v1.placeholder(slot.dtype, shapes[i], f"x{i}") for i, slot in enumerate(case.inputs)]
        results = tf.nest.flatten(case.build(*slots))
        return_names = [tf.identity(y, f"y{i}").op.name for i, y in enumerate(results)]
    return graph.as_graph_def(), return_names


def judge(name) -> Outcome:
    case = CASES[name]
    graph, outputs = graph_of(name)
    shapes = {f"x{i}": slot.declared(case.free) for i, slot in enumerate(case.inputs)}
    options = {"framework": "tensorflow", "input_shape": shapes, "compiler_options": {"output_names": outputs}}
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "graph.pb")
        path.write_bytes(graph.SerializeToString())
        return judge_file(path, options, case.inputs, case.without, close_enough(case.sums))


if __name__ == "__main__":
    sys.exit(run_sweep(CASES, judge, REFUSALS))
