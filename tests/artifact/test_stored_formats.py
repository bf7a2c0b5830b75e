"""Files that earlier releases wrote still open. `recorded/record_formats.py` stores one of each format version."""

import json
import os
import platform
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest

from commands import neo
from compiler.runtime import Model, ModelError, Status
from compiler.runtime.files import FORMAT_VERSION, loaded_files, unpack
from compiler.serving.capture import files

RECORDED = Path(__file__).parents[1] / "recorded"


ROWS = np.arange(12, dtype="f4").reshape(3, 4)


@pytest.fixture(params=range(1, FORMAT_VERSION + 1))
def artifact(request):
    """It doubles its input, `x`."""
    if platform.machine() != "x86_64":
        pytest.skip("the stored artifacts are for x86-64")
    return RECORDED / f"artifact-{request.param}.tar.gz"


def test_a_stored_artifact_runs(artifact):
    np.testing.assert_array_equal(Model(artifact).run({"x": ROWS})[0], 2 * ROWS)


def test_its_failures_have_a_status(artifact, tmp_path, monkeypatch):
    def status_of(action):
        with pytest.raises(ModelError) as failure:
            action()
        return failure.value.status

    assert status_of(lambda: Model(artifact).run(ROWS[:, :3])) is Status.BAD_INPUT
    assert status_of(lambda: Model(artifact).run({"y": ROWS})) is Status.BAD_CALL
    monkeypatch.setenv("NEO_MEMORY_LIMIT_MB", "1")
    assert status_of(lambda: Model(artifact).run(np.ones((1 << 18, 4), "f4"))) is Status.NO_RESOURCES
    unpack(artifact, tmp_path, loaded_files("Linux"))
    os.truncate(tmp_path / "compiled.params", 100)
    assert status_of(lambda: Model(tmp_path)) is Status.BAD_ARTIFACT


def test_every_command_takes_a_stored_artifact(artifact, tmp_path):
    np.savez(tmp_path / "x.npz", x=ROWS)
    neo("run", artifact, "--inputs", tmp_path / "x.npz", "--output", tmp_path / "y.npz")
    np.testing.assert_array_equal(*np.load(tmp_path / "y.npz").values(), 2 * ROWS)
    assert json.loads(neo("bench", artifact, "--seconds", "0.01", "--json").stdout)["InputShapes"]
    assert "[batch, 4]" in neo("inspect", artifact).stdout
    np.savetxt(tmp_path / "x.csv", ROWS, delimiter=",")
    neo("predict", artifact, tmp_path / "x.csv", "-o", tmp_path / "out")
    assert pq.read_table(tmp_path / "out/predictions.parquet").column(0).to_pylist() == (2 * ROWS).tolist()
    neo("export-triton", artifact, "-o", tmp_path / "repository")
    assert list((tmp_path / "repository").glob("*/config.pbtxt"))


@pytest.mark.parametrize("version", range(1, files.FORMAT_VERSION + 1))
def test_a_stored_capture_opens_whole(version, tmp_path):
    path = RECORDED / f"capture-{version}.npz"
    found = [(it.id, it.model, it.batch, it.metadata) for it in files.load(path)]
    assert found == [(f"{i:04}", "m", -1, {"shop": shop}) for i, shop in enumerate("abb")]
    neo("samples", path, "-o", tmp_path / "samples.npz", "--match", "shop=b")
    assert sorted(np.load(tmp_path / "samples.npz")["x"].tolist()) == [[1] * 4, [2] * 4]
