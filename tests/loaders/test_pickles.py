"""Nothing that a model file names is run."""

import os
import pickle

import joblib
import numpy as np
import pytest
import skops.io
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.linear_model import Ridge

from compiler.errors import InputError
from compiler.loaders.pickles import files
from damage import assert_loads_or_is_refused, damaged
from graphs import assert_close, compile_file
from recordings import read_recordings

X = np.eye(3, dtype="f4")
FOREST = read_recordings("scikit-learn.zip.xz")[0]["1.2.2/named frame text"]["model.joblib"]


class Call:
    def __init__(self, function, *arguments):
        self.call = function, arguments

    def __reduce__(self):
        return self.call


def carrying(extra):
    model = Ridge().fit(X, [1, 2, 4])
    model.extra = extra
    return model


@pytest.mark.parametrize("framework", ["sklearn", "xgboost", "lightgbm"])
@pytest.mark.parametrize("inside_array", [False, True])
def test_an_unlisted_global_is_refused_by_name(framework, inside_array, tmp_path):
    call = Call(os.mkdir, str(tmp_path / "ran"))
    joblib.dump(np.array([call]) if inside_array else call, tmp_path / "model.pkl")
    with pytest.raises(InputError, match=r"'posix.mkdir'.*--trust-model"):
        compile_file(tmp_path, framework=framework)
    assert not (tmp_path / "ran").exists()


def test_a_trusted_file_compiles_and_still_runs_nothing(tmp_path):
    model = carrying(Call(os.mkdir, str(tmp_path / "ran")))
    (tmp_path / "model.pkl").write_bytes(pickle.dumps(model))
    with pytest.raises(InputError, match=r"posix\.mkdir"):
        compile_file(tmp_path)
    assert_close(compile_file(tmp_path, trust_model=True)[0].run(X), [model.predict(X)])
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("name", [b"numpy\nload", b"sklearn.linear_model._ridge\nnp.load", b"builtins\neval"])
def test_the_list_is_exact(name, tmp_path):
    (tmp_path / "model.pkl").write_bytes(b"\x80\x04c" + name + b"\n.")
    with pytest.raises(InputError, match=name.decode().replace("\n", ".")):
        compile_file(tmp_path)


def test_a_skops_file_meets_the_same_list(tmp_path):
    skops.io.dump(carrying(os.mkdir), tmp_path / "model.skops")
    with pytest.raises(InputError, match="mkdir"):
        compile_file(tmp_path)


def test_sizes_are_bounded(tmp_path, monkeypatch):
    (tmp_path / "model.pkl").write_bytes(pickle.dumps(carrying(Call(bytearray, 1 << 50))))
    with pytest.raises(InputError, match="cannot load"):
        compile_file(tmp_path)
    monkeypatch.setattr(files, "MAX_BYTES", 100_000)
    joblib.dump(carrying(np.zeros(100_000)), tmp_path / "model.pkl", compress=3)
    with pytest.raises(InputError, match="over the limit"):
        compile_file(tmp_path)


def test_truncation_is_the_files_fault(tmp_path):
    joblib.dump(carrying(None), path := tmp_path / "model.joblib")
    whole = path.read_bytes()
    for size in range(0, len(whole), 23):
        path.write_bytes(whole[:size])
        with pytest.raises(InputError, match="cannot load the scikit-learn model"):
            compile_file(tmp_path)


@settings(max_examples=150)
@given(st.data())
def test_damage_is_the_files_fault(tmp_path_factory, data):
    assert_loads_or_is_refused(tmp_path_factory, "sklearn", {"model.joblib": data.draw(damaged(FOREST))})
