"""What the C API does for DLR's callers, and how it takes a table of float64."""

import ast
import ctypes
import mmap
import subprocess
import sys
from collections import Counter

import joblib
import numpy as np
import pytest
import xgboost
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.tree import DecisionTreeRegressor

from compiler import pipeline
from compiler.packaging.standalone import standalone_runtime
from compiler.request.job import Job
from compiler.runtime import Model, ModelError
from graphs import Net, compile_here

DL_CPU, DL_FLOAT = 1, 2


class Tensor(ctypes.Structure):
    _fields_ = [
        ("data", ctypes.c_void_p),
        *((name, ctypes.c_int) for name in ("device", "index", "rank")),
        *((name, ctypes.c_uint8) for name in ("code", "bits")),
        ("lanes", ctypes.c_uint16),
        *((name, ctypes.c_void_p) for name in ("shape", "strides", "offset")),
    ]


class Caller:
    """Calls an artifact of one input as a C program would."""

    def __init__(self, folder, input_name=b"data"):
        self.library, self.handle, self.name = ctypes.CDLL(str(folder / "libdlr.so")), ctypes.c_void_p(), input_name
        self.library.DLRGetLastError.restype = ctypes.c_char_p
        self.call("CreateDLRModel", bytes(folder), DL_CPU, 0)

    def call(self, function, *arguments):
        if getattr(self.library, function)(ctypes.byref(self.handle), *arguments):
            raise RuntimeError(self.library.DLRGetLastError().decode())

    def run(self, x, setter="SetDLRInput"):
        x, shape = np.ascontiguousarray(x), np.array(x.shape, np.int64)
        tensor = Tensor(x.ctypes.data, DL_CPU, 0, x.ndim, DL_FLOAT, 8 * x.itemsize, 1, shape.ctypes.data)
        given = (shape.ctypes, x.ctypes, x.ndim) if setter == "SetDLRInput" else (ctypes.byref(tensor),)
        self.call(setter, self.name, *given)
        self.call("RunDLRModel")
        return self.output()

    def output(self):
        size, rank, dtype = ctypes.c_int64(), ctypes.c_int(), ctypes.c_char_p()
        self.call("GetDLROutputType", 0, ctypes.byref(dtype))
        self.call("GetDLROutputSizeDim", 0, ctypes.byref(size), ctypes.byref(rank))
        shape = np.zeros(rank.value, np.int64)
        self.call("GetDLROutputShape", 0, shape.ctypes)
        y = np.empty(shape, dtype.value.decode())
        self.call("GetDLROutput", 0, y.ctypes)
        return y


def built(model, folder):
    joblib.dump(model, folder / "model.joblib")
    pipeline.compile_job(Job.create(folder / "model.joblib"), folder, lambda *progress: None)
    return folder / "artifact"


def test_xgboost_gives_a_column_and_takes_too_few_columns_as_missing(tmp_path):
    random = np.random.default_rng(0)
    x = random.standard_normal((300, 5)).astype("f4")
    model = xgboost.XGBRegressor(n_estimators=8, n_jobs=1).fit(x, x.sum(axis=1))
    folder = built(model, tmp_path)
    caller, padded = Caller(folder), np.where(np.arange(5) < 3, x, np.nan)
    np.testing.assert_allclose(caller.run(x), model.predict(x)[:, None], 1e-5, 1e-5)
    np.testing.assert_allclose(caller.run(x[:, :3]), model.predict(padded)[:, None], 1e-5, 1e-5)
    np.testing.assert_array_equal(caller.run(x.astype("f8"), "SetDLRInputTensor"), caller.run(x))
    with pytest.raises(RuntimeError, match=r"has shape \[2, 6\]"):
        caller.run(np.ones((2, 6), "f4"))

    caller.call("NeoUseExactShapes")
    assert caller.run(x).shape == Model(folder).run(x)[0].shape == (300,)
    for run in (caller.run, Model(folder).run):
        with pytest.raises((RuntimeError, ModelError), match=r"has shape \[300, 3\]"):
            run(x[:, :3])


def test_a_network_takes_any_shape_of_the_right_size(tmp_path):
    net = Net()
    folder, _ = compile_here(net.model(net.Mul(net.input(1, 2, 3, name="x"), 2.0)), tmp_path)
    caller, x = Caller(folder, b"x"), np.arange(6, dtype="f4")
    for shape in ((6,), (3, 2), (1, 1, 2, 3)):
        np.testing.assert_array_equal(caller.run(x.reshape(shape)), 2 * x.reshape(1, 2, 3), strict=True)
    with pytest.raises(RuntimeError, match=r"has shape \[5\]"):
        caller.run(x[:5])
    with pytest.raises(ModelError, match=r"has shape \[3, 2\]"):
        Model(folder).run(x.reshape(3, 2))


@pytest.fixture(scope="module")
def on_timestamps(tmp_path_factory):
    """Float32 cannot tell these times apart."""
    times = 1.7e9 + np.arange(200.0)[:, None]
    model = make_pipeline(StandardScaler(), DecisionTreeRegressor()).fit(times, times[:, 0] % 7)
    return model, built(model, tmp_path_factory.mktemp("timestamps")), times


@pytest.mark.parametrize("setter", ["SetDLRInputTensor", "SetDLRInputTensorZeroCopy"])
def test_a_float64_tensor_is_not_rounded(on_timestamps, setter):
    model, folder, times = on_timestamps
    caller, rounded = Caller(folder), times.astype("f4")
    assert (model.predict(times) != model.predict(rounded)).any()
    for x, how in ((times, setter), (rounded, "SetDLRInput"), (rounded, setter), (times, setter)):
        np.testing.assert_array_equal(caller.run(x, how), model.predict(x))


def test_an_entry_is_selected_by_name(on_timestamps):
    model, folder, times = on_timestamps
    caller = Caller(folder)
    caller.call("NeoSelectEntry", b"float64")
    np.testing.assert_array_equal(caller.run(times), model.predict(times))
    with pytest.raises(RuntimeError, match="has no entry 'float128'"):
        caller.call("NeoSelectEntry", b"float128")


def test_the_self_test_replays_every_entry(on_timestamps):
    _, folder, _ = on_timestamps
    command = [sys.executable, "-I", folder / "neo_runtime.py", "--self-test"]
    assert subprocess.run(command, capture_output=True).returncode == 0
    check = dict(np.load(folder / "check.npz"))
    wide = next(name for name in check if name.endswith(".entry")).replace("entry", "output.0")
    np.savez(folder / "check.npz", **check | {wide: check[wide] + 1})
    assert subprocess.run(command, capture_output=True).returncode == 4


def test_the_artifacts_loader_suits_python_3_7_and_defines_each_name_once():
    source = standalone_runtime()
    names = Counter()
    for statement in ast.parse(source, feature_version=(3, 7)).body:
        targets = getattr(statement, "targets", [getattr(statement, "target", statement)])
        names.update(getattr(target, "id", getattr(target, "name", None)) for target in targets)
    assert [name for name, count in names.items() if name and count > 1] == []
    assert "compiler." not in source


def test_a_squeezed_output_has_the_sources_shape_unless_shapes_are_exact(tmp_path):
    net = Net()
    caller = Caller(compile_here(net.model(net.Squeeze(net.input("rows", 2, name="data"))), tmp_path)[0])
    assert [caller.run(np.ones((rows, 2), "f4")).shape for rows in (1, 3)] == [(2,), (3, 2)]
    caller.call("NeoUseExactShapes")
    assert caller.run(np.ones((1, 2), "f4")).shape == (1, 2)


@pytest.mark.parametrize("start", [0, 4, 16, 4096 - 1120 - 256, 4096 - 1120 - 240, 4096 - 1120])
def test_lent_memory_is_read_at_each_run_and_never_past_its_page(start, tmp_path):
    """The product loads whole vectors of its right operand, where it lies."""
    net = Net()
    left = net.normal(3, 56)
    folder, _ = compile_here(net.model(net.MatMul(left, net.input(56, 5, name="data"))), tmp_path)
    pages = mmap.mmap(-1, 2 * 4096)
    x = np.frombuffer(pages, "f4", 56 * 5, start).reshape(56, 5)
    assert not ctypes.CDLL(None).mprotect(ctypes.c_void_p(x.ctypes.data - start + 4096), ctypes.c_size_t(4096), 0)
    caller = Caller(folder)
    caller.call("NeoLendInput", b"data", x.ctypes.shape, x.ctypes, 2)
    for _ in range(2):
        x[:] = net.normal(56, 5)
        caller.call("RunDLRModel")
        np.testing.assert_allclose(caller.output(), left @ x, atol=1e-4)
        np.testing.assert_array_equal(Model(folder).run(x)[0], caller.output())
