"""A fault of ours, or of the machine, is never reported as the client's."""

import errno
import json
import signal

import onnx
import pytest

from commands import library_that, neo
from compiler.errors import CompileError, InputError, caught
from compiler.isolation import supervisor
from compiler.loaders import base
from compiler.loaders.onnx_loader import OnnxModelLoader
from graphs import compile_here, tiny


def reported(code, parsing, folder):
    """The error for `code`, run as if it were a loader's own."""
    (folder / "broken.py").write_text("import json; json.loads('')")
    with pytest.raises(CompileError) as failure, OnnxModelLoader([])._loading(folder / "model", parsing):
        exec(code, {"__name__": base.__name__, "json": json, "onnx": onnx, "errno": errno})
    return failure.value


@pytest.mark.parametrize(
    ("code", "when_parsing", "when_converting"),
    [
        ("json.loads('{')", 3, 3),
        ("json.loads(None)", 3, 3),  # a TypeError, but the library's
        ("onnx.ModelProto.FromString(b'no model')", 3, 3),
        ("raise ValueError('it is truncated')", 3, 3),
        ("{}['nodes']", 3, 1),
        ("None.shape", 3, 1),
        ("1 // 0", 3, 1),
        ("undefined", 1, 1),
        ("assert False", 1, 1),
        ("json.lods", 1, 1),
        ("json.loads()", 1, 1),
        ("import no_such_module", 1, 1),
        ("import broken", 1, 1),
        ("raise OSError(errno.EMFILE, 'Too many open files')", 1, 1),
        ("raise OSError(errno.ENOSPC, 'No space')", 5, 5),
        ("bytes(1 << 60)", 5, 5),
        ("raise RuntimeError('std::bad_alloc')", 5, 5),
        ("raise ValueError('cannot load') from MemoryError()", 5, 5),
    ],
)
def test_whose_fault_it_is(tmp_path, monkeypatch, code, when_parsing, when_converting):
    monkeypatch.syspath_prepend(tmp_path)
    for parsing, status in ((True, when_parsing), (False, when_converting)):
        error = reported(code, parsing, tmp_path)
        assert error.exit_status == status
        assert error.failure_reason.startswith("ClientError" if status == 3 else "ServerError")


def test_a_memory_error_shows_through_a_refusal():
    refusal = InputError("The file is damaged.")
    refusal.__cause__ = MemoryError()
    assert caught(refusal).failure_reason.startswith("ServerError: LimitExceeded: The job ran out of memory")
    assert caught(InputError("Input 'MemoryError' is missing.")).users_fault


@pytest.mark.parametrize("fault", [MemoryError, KeyError])
@pytest.mark.parametrize(
    "place",
    [
        "compiler.loaders.detect.decompressed",
        "compiler.loaders.onnx_reference.open_session",
        "compiler.importer.onnx_to_relax._Importer.convert",
    ],
)
def test_a_fault_inside_a_broad_handler(tmp_path, monkeypatch, place, fault):
    def fail(*_):
        raise fault

    monkeypatch.setattr(place, fail)
    with pytest.raises(CompileError) as failure:
        compile_here(tiny(), tmp_path)
    assert failure.value.failure_reason.startswith("ServerError")


def test_a_worker_that_runs_out_of_memory(archive, tmp_path):
    done = neo("compile", archive, "-o", tmp_path, env=library_that("bytes(1 << 60)", tmp_path / "lib"))
    assert done.returncode == 5 and "ServerError: LimitExceeded: The job ran out of memory" in done.stderr


@pytest.mark.parametrize(
    ("number", "log", "status"),
    [
        (signal.SIGSEGV, "", 3),
        (signal.SIGILL, "", 1),  # a library that was built for another CPU
        (signal.SIGKILL, "", 5),
        (signal.SIGABRT, "terminate called after throwing an instance of 'std::bad_alloc'", 5),
    ],
)
def test_a_crash_while_loading(number, log, status):
    error = supervisor._crash("load", -number, log)
    assert (error.exit_status, error.users_fault) == (status, status == 3)
