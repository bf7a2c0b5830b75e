"""Which models may have their rows merged and split, and what the others get."""

import json
import shutil
from contextlib import closing

import numpy as np
import pytest

from compiler.artifact.row_axis import RowAxis, find_row_axis
from compiler.serving.loading import LazyModel, Memory
from compiler.serving.merging import answer_all
from graphs import Net, compile_here
from servers import artifact


def without_a_proof(name, folder):
    """The artifact as a neo-compile that had no proof wrote it."""
    path = shutil.copytree(artifact(name), folder / name) / "compiled.meta"
    metadata = json.loads(path.read_text())
    del metadata["Rows"]
    path.write_text(json.dumps(metadata))
    return path.parent


def served(folder, requests):
    """Each request's first output, and how many requests each batch merged."""
    runs = []
    with closing(Memory()) as memory, LazyModel("m", lambda: folder, memory).use() as model:
        batches = answer_all(model, enumerate([x] for x in requests), 100, runs.append)
        return [outputs[0] for batch in batches for _, outputs in batch], runs


def test_the_proof_is_in_the_metadata(compiled):
    assert compiled.metadata["Rows"] == {"Independent": True}
    assert find_row_axis(compiled.metadata) == RowAxis(None)
    centred = json.loads((artifact("centred") / "compiled.meta").read_text())
    assert centred["Rows"]["Independent"] is False and "(ReduceMean)" in centred["Rows"]["Reason"]
    assert find_row_axis(centred) is None


def test_an_unproved_fixed_batch_is_padded_with_the_requests_own_rows(tmp_path):
    net = Net()
    x = net.input(4, 2)
    folder, _ = compile_here(net.model(net.Sub(x, net.ReduceMean(x, np.array([0])))), tmp_path, verify=False)
    requests = [np.arange(2 * rows, dtype="f4").reshape(rows, 2) * rows for rows in (1, 2, 1, 4, 6)]
    results, runs = served(folder, requests)
    assert runs == [1] * len(requests)
    for x, y in zip(requests, results, strict=True):
        np.testing.assert_array_equal(y, np.concatenate([part - part.mean(0) for part in (x[:4], x[4:]) if len(part)]))


@pytest.mark.parametrize(("name", "runs"), [("double", [1, 1]), ("forest", [2])])
def test_without_a_recorded_proof_only_tabular_models_merge(name, runs, tmp_path):
    assert served(without_a_proof(name, tmp_path), [np.ones((1, 4), "f4")] * 2)[1] == runs


def test_without_a_recorded_proof_a_fixed_batch_takes_any_number_of_rows(tmp_path):
    requests = [np.arange(1, 2 * rows + 1).reshape(rows, 2) for rows in (1, 1, 2, 7)]
    results, runs = served(without_a_proof("fixed", tmp_path), requests)
    assert runs == [1] * 4 and [y.tolist() for y in results] == [(60 // x).tolist() for x in requests]
