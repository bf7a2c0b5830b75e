"""A sample of the sweep of PyTorch's operators. It runs apart, since loading their database changes PyTorch's state."""

import os
import subprocess
import sys
from pathlib import Path

TESTS = Path(__file__).parents[2]
SAMPLE = r"^(atan2|div.floor_rounding|index_put|logaddexp|logcumsumexp|logit|remainder|scatter_reduce.mean|sort) "


def test_a_sample():
    paths = os.pathsep.join(map(str, [TESTS.parent, TESTS / "helpers", TESTS / "long"]))
    command = [sys.executable, "-m", "sweeps.pytorch_operators", SAMPLE]
    done = subprocess.run(command, env=os.environ | {"PYTHONPATH": paths}, capture_output=True, text=True)
    assert done.returncode == 0 and " 0 wrong" in done.stdout, done.stdout + done.stderr
