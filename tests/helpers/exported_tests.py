"""Carries tests to a machine that has a GPU and numpy, but no compiler. There, run this file on the folder."""

import json
import os
import runpy
import shutil
import sys
import tempfile
from pathlib import Path

import numpy as np

ROUNDS = 3  # a shape's kernels are launched one by one, then recorded, and then replayed


def assert_same(names, actual, expected, rtol=1e-4):
    for name, ours, theirs in zip(names, actual, expected, strict=True):
        if theirs.dtype.kind == "f":
            scale = np.abs(theirs[np.isfinite(theirs)]).max(initial=0)
            np.testing.assert_allclose(ours, theirs, rtol, rtol / 10 * scale, err_msg=name, strict=True)
        else:
            np.testing.assert_array_equal(ours, theirs, err_msg=name, strict=True)


def export(artifact, cases, rtol, folder):
    """`cases` are pairs of inputs by name and expected outputs."""
    folder.mkdir(parents=True, exist_ok=True)
    own = Path(tempfile.mkdtemp(prefix="test-", dir=folder))
    shutil.copytree(artifact, own, dirs_exist_ok=True)
    for number, (inputs, outputs) in enumerate(cases):
        np.savez(own / f"case{number}.npz", *inputs.values(), *outputs)
    test = {"name": os.environ["PYTEST_CURRENT_TEST"], "rtol": rtol, "inputs": [list(inputs) for inputs, _ in cases]}
    (own / "test.json").write_text(json.dumps(test))


def replay(folder, test):
    with runpy.run_path(str(folder / "neo_runtime.py"))["Model"](folder) as model:
        for number, names in list(enumerate(test["inputs"])) * ROUNDS:
            arrays = list(np.load(folder / f"case{number}.npz").values())
            actual = model.run(dict(zip(names, arrays, strict=False)))
            assert_same(model.output_names, actual, arrays[len(names) :], test["rtol"])


def main(folder):
    paths = sorted(folder.glob("*/test.json"))
    failures = 0
    for path in paths:
        test = json.loads(path.read_text())
        try:
            replay(path.parent, test)
        except Exception as error:
            failures += 1
            print(f"FAILED {test['name']} in {path.parent.name}: {str(error)[:400]}")
    print(f"{len(paths) - failures} passed, {failures} failed")
    return int(failures > 0 or not paths)


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1])))
