"""An artifact's libraries are checked by what the system would load from them."""

import ctypes
import json
import os
import platform
import re
import subprocess
from pathlib import Path

import numpy as np
import pytest
from onnx import TensorProto

from commands import python, unpack
from compiler.artifact.measures import element_errors
from compiler.runtime import Model
from compiler.runtime.library import loaded_digest
from compiler.targets import find_target
from compiler.toolchain.zig import android_library_name, link_runtime
from graphs import Net, compile_here, tiny

LONG = os.environ.get("NEO_TEST_LONG")  # the rows that take a first link of their own
STORED = Path(__file__).parents[1] / "recorded/artifact-1.tar.gz"
SIGNATURE = b"~signature appended~" * 20


@pytest.fixture(params=["new", "stored"])
def folder(request, compiled, tmp_path):
    if request.param == "stored" and platform.machine() != "x86_64":
        pytest.skip("the stored artifact is for x86-64")
    return unpack(compiled.artifact if request.param == "new" else STORED, tmp_path / "model")


def test_damage_is_refused_or_harmless(folder):
    """In a process of its own, which a damaged library would kill."""
    code = """if True:
        import json, sys, numpy as np
        from pathlib import Path
        from compiler.runtime import Model, ModelError
        def answer():
            with Model(sys.argv[1]) as model:
                shape = np.abs(model.metadata["Model"]["Inputs"][0]["shape"])
                return model.run(np.ones(shape, "f4"))[0].tolist()
        def outcome(damaged):
            path.write_bytes(damaged)
            try:
                return "same" if answer() == expected else "wrong"
            except ModelError as error:
                return "refused" if "libdlr.so" in str(error) else str(error)
        def flipped(at):
            return outcome(whole[:at] + bytes([whole[at] ^ 0x10]) + whole[at + 1:])
        path = Path(sys.argv[1], "libdlr.so")
        whole, expected = path.read_bytes(), answer()
        print(json.dumps({
            "headers": [flipped(at) for at in range(700)],
            "content": [flipped(at) for at in range(700, len(whole) - 2000, 211)],
            "cut": [outcome(whole[:at]) for at in range(0, len(whole) - 2000, 997)],
        }))
    """
    outcomes = json.loads(python(code, folder))
    assert set(outcomes["headers"]) == {"same", "refused"}
    assert set(outcomes["content"]) <= {"same", "refused"} and outcomes["content"].count("same") <= 1
    assert set(outcomes["cut"]) == {"refused"}


def test_a_stripped_and_signed_library_loads(folder):
    library = folder / "libdlr.so"
    with Model(folder) as model:
        x = np.ones(np.abs(model.metadata["Model"]["Inputs"][0]["shape"]), "f4")
        expected = model.run(x)[0]
    whole = library.read_bytes()
    subprocess.run(["strip", "--remove-section=.comment", library], check=True)
    assert library.read_bytes() != whole
    library.write_bytes(library.read_bytes() + SIGNATURE)
    np.testing.assert_array_equal(Model(folder).run(x)[0], expected)


def run_self_test(folder, **settings):
    return subprocess.run([folder / "self_test"], capture_output=True, text=True, env=os.environ | settings)


def test_a_models_library_may_be_stripped_signed_and_renamed(compiled, tmp_path):
    folder = unpack(compiled.artifact, tmp_path / "model")
    library = folder / "compiled.so"
    whole = library.read_bytes()
    subprocess.run(["strip", "--remove-section=.comment", library], check=True)
    assert library.read_bytes() != whole
    library.write_bytes(library.read_bytes() + SIGNATURE)
    assert run_self_test(folder).returncode == 0
    library.rename(folder / "libclassifier.so")
    assert run_self_test(folder).returncode == 0

    # As in an Android app, where only the system's loader knows where the library is.
    digest = (folder / "compiled.params").read_bytes()[16:48]
    (folder / "libclassifier.so").rename(tmp_path / android_library_name(digest))
    assert "There is no compiled.so" in run_self_test(folder).stderr
    assert run_self_test(folder, LD_LIBRARY_PATH=str(tmp_path)).returncode == 0


def test_two_models_find_their_libraries_in_one_folder(tmp_path):
    libraries = tmp_path / "lib"
    libraries.mkdir()
    for factor in (2, 3):
        folder, _ = compile_here(tiny(float(factor)), tmp_path / str(factor))
        (folder / "compiled.so").rename(libraries / f"libtimes{factor}.so")
        (folder / "compiled.params").rename(tmp_path / f"times{factor}.params")
    runtime = ctypes.CDLL(str(folder / "libdlr.so"))
    handles = {factor: ctypes.pointer(ctypes.c_void_p()) for factor in (2, 3)}
    for factor, handle in handles.items():
        assert not runtime.CreateDLRModel(handle, f"{tmp_path}/times{factor}.params:{libraries}".encode(), 1, 0)
    for factor, handle in handles.items():
        row = np.ones((1, 4), "f4")
        assert not runtime.SetDLRInput(handle, b"x", row.ctypes.shape, row.ctypes, 2)
        assert not runtime.RunDLRModel(handle) and not runtime.GetDLROutput(handle, 0, row.ctypes)
        assert (row == factor).all()


def test_the_self_test_program_measures_as_the_compiler_does(seed, tmp_path):
    net = Net(seed=seed)
    x = net.input(5, 7)
    types = [TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.DOUBLE, TensorProto.INT64, TensorProto.BOOL]
    folder, _ = compile_here(net.model(*(net.Cast(net.Mul(x, 9.0), to=kind) for kind in types)), tmp_path)
    arrays = dict(np.load(folder / "check.npz")) | {"samples": np.array(1)}
    outputs = Model(folder).run(arrays["0.input.0"])
    for i, output in enumerate(outputs):
        arrays[f"0.output.{i}"] = (output * net.random.uniform(0.9, 1.1, output.shape)).astype(output.dtype)
        arrays[f"0.slack.{i}"] = net.random.uniform(0, 0.1, output.shape).astype("f4")
    np.savez(folder / "check.npz", **arrays)
    done = run_self_test(folder)
    expected = [element_errors(y, arrays[f"0.output.{i}"], arrays[f"0.slack.{i}"]).max() for i, y in enumerate(outputs)]
    assert done.returncode == 4 and re.findall(r"error (\S+)", done.stdout) == [f"{it:.1e}" for it in expected]

    whole = (folder / "check.npz").read_bytes()
    for at in net.random.integers(1, len(whole) // 2, 20):
        for damaged in (whole[:at], whole[:at] + b"\xff9" + whole[at + 2 :]):
            (folder / "check.npz").write_bytes(damaged)
            assert run_self_test(folder).returncode in (3, 4)


@pytest.mark.parametrize("target", ["rasp3b", "MACOS_ARM64", *["x86_win64", "x86_win32"] * bool(LONG)])
def test_other_systems_libraries(target, tmp_path):
    cpu = find_target(target).cpu
    library = tmp_path / cpu.architecture.runtime_name
    link_runtime(cpu, library)
    whole = library.read_bytes()
    assert loaded_digest(whole + SIGNATURE) == loaded_digest(whole)
    for at in (len(whole) // 4, whole.index(b"Out of memory"), whole.index(b"RunDLRModel")):
        assert loaded_digest(whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :]) != loaded_digest(whole)
    with pytest.raises(ValueError, match="truncated"):
        loaded_digest(whole[: len(whole) // 2])
