"""Files that earlier releases wrote still open. `recorded/record_formats.py` stores one of each format version."""

import platform
from pathlib import Path

import numpy as np
import pytest

from commands import neo
from compiler.runtime import Model
from compiler.runtime.neo_runtime import FORMAT_VERSION
from compiler.serving.capture import files

RECORDED = Path(__file__).parent / "recorded"


@pytest.mark.skipif(platform.machine() != "x86_64", reason="the stored artifacts are for x86-64")
@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
def test_a_stored_artifact_runs(version):
    x = np.arange(12, dtype="f4").reshape(3, 4)
    np.testing.assert_array_equal(Model(RECORDED / f"artifact-{version}.tar.gz").run({"x": x})[0], 2 * x)


@pytest.mark.parametrize("version", range(1, files.FORMAT_VERSION + 1))
def test_a_stored_capture_opens_whole(version, tmp_path):
    path = RECORDED / f"capture-{version}.npz"
    found = [(it.id, it.model, it.batch, it.metadata) for it in files.load(path)]
    assert found == [(f"{i:04}", "m", -1, {"shop": shop}) for i, shop in enumerate("abb")]
    neo("samples", path, "-o", tmp_path / "samples.npz", "--match", "shop=b")
    assert sorted(np.load(tmp_path / "samples.npz")["x"].tolist()) == [[1] * 4, [2] * 4]
