"""libdlr.so is checked before it is loaded, by what the system would load from it."""

import json
import os
import platform
import subprocess
from pathlib import Path

import numpy as np
import pytest

from commands import python, unpack
from compiler.runtime import Model
from compiler.runtime.library import loaded_digest
from compiler.targets import find_target
from compiler.toolchain.zig import link_runtime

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
