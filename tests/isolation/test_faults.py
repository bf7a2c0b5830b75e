"""Each fault ends in a whole artifact or a clear failure, and leaves no process or temporary folder."""

import json
import os
import shutil
import signal
from contextlib import suppress

import psutil
import pytest

from commands import assert_nothing_left, library_that, neo, pack, processes_under, wait_for, with_disk
from compiler.request.job import STAGES
from compiler.runtime import Model
from compiler.system.scratch import private_folder


def test_sigkill_at_every_stage_then_a_restart(shared):
    """In turn the sidecar dies alone, and with all its processes, as when a container is killed."""
    shared.marker.touch()
    for number, stage in enumerate(STAGES):
        (shared.folder / "COMPILATION_COMPLETE").unlink(missing_ok=True)  # the last kill may have come too late
        process = shared.launch()
        shared.said(f"] {stage}")
        family = [psutil.Process(process.pid), *(processes_under(shared.temp) if number % 2 else ())]
        for how in (signal.SIGSTOP, signal.SIGKILL):
            for member in family:
                with suppress(psutil.NoSuchProcess):
                    member.send_signal(how)
        process.wait()
        wait_for(lambda: not processes_under(shared.temp))
        assert len(os.listdir(shared.temp)) <= number % 2
        for artifact in shared.folder.glob("output/*.tar.gz"):
            assert Model(artifact).input_names == ["x"]
    assert shared.launch().wait() == 0 and shared.factor() == 2
    assert os.listdir(shared.folder / "output") == ["model-host.tar.gz"]
    assert_nothing_left(shared.temp)


def test_only_abandoned_folders_are_removed(tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    for name in ("neo-compile-job-dead/inner", "neo-compile-notes"):
        (tmp_path / name).mkdir(parents=True)
    with private_folder() as first, private_folder() as second:
        assert set(tmp_path.iterdir()) == {first, second, tmp_path / "neo-compile-notes"}


@pytest.mark.parametrize(("size", "padding", "stage"), [("64k", 1 << 20, "unpack"), ("32k", 0, "link")])
def test_a_full_temporary_disk(tmp_path, tiny_bytes, size, padding, stage):
    archive = pack(tmp_path / "m.tar.gz", {"m.onnx": tiny_bytes, "padding": bytes(padding)})
    temp = tmp_path / "temp"
    disk = with_disk(temp, f"size={size}", '"$@"; status=$?; ls -A "$0"; exit $status')
    done = neo("compile", archive, "-o", tmp_path / "out", "--json", env={"TMPDIR": str(temp)}, under=disk)
    result = json.loads(done.stdout)  # which a listed leftover would break
    assert (done.returncode, result["Stage"]) == (5, stage) and "temporary folder is full" in result["FailureReason"]
    assert not (tmp_path / "out").exists() and not processes_under(temp)


def test_a_full_output_disk_keeps_the_old_artifact(cached, tmp_path):
    script = 'echo old > "$0/model-host.tar.gz"; "$@"; status=$?; ls -A "$0"; cat "$0"/*; exit $status'
    done = neo("compile", cached, "-o", tmp_path / "out", under=with_disk(tmp_path / "out", "size=8k", script))
    assert (done.returncode, done.stdout) == (3, "model-host.tar.gz\nold\n") and "No space left" in done.stderr


@pytest.mark.parametrize(("size", "has_reason"), [("12k", True), ("4k", False)])
def test_a_full_shared_folder_still_gets_a_marker(cached, tmp_path, size, has_reason):
    script = 'cp model.tar.gz "$0"; touch "$0/COMPILATION_START"; "$@"; cat "$0/COMPILATION_FAILED"'
    done = neo("sidecar", "--dir", "full", cwd=tmp_path, under=with_disk(tmp_path / "full", f"size={size}", script))
    assert done.returncode == 0 and "No space left" in done.stderr
    assert ("No space left" in done.stdout) == has_reason


def test_a_read_only_output_folder_is_refused_before_any_work(archive, tmp_path):
    disk = with_disk(tmp_path / "out", "ro")
    for command in (["compile", archive, "-o", tmp_path / "out/new"], ["sidecar", "--dir", tmp_path / "out"]):
        done = neo(*command, under=disk)
        (line,) = done.stderr.splitlines()
        assert done.returncode == 3 and line.endswith("its file system is read-only.")


# A grandchild in a session of its own, whose parent has gone: no process group or parent leads to it.
DAEMON = """
import ctypes, os, time
ready, writer = os.pipe()
if not os.fork():
    os.setsid()
    if not os.fork():
        open(os.path.join(os.environ["TMPDIR"], "started"), "w").close()
        print("the daemon started", flush=True)
        os.write(writer, b"!")
        {daemon}
        time.sleep(600)
    os._exit(0)
os.read(ready, 1)
{worker}
"""


def with_daemon(tmp_path, daemon="pass", worker="time.sleep(600)"):
    code = DAEMON.format(daemon=daemon, worker=worker)
    return library_that(code, tmp_path / "lib")


def test_a_child_that_segfaults(shared, tmp_path):
    shared.marker.touch()
    assert shared.launch("--debug", **with_daemon(tmp_path, worker="ctypes.string_at(0)")).wait() == 3
    assert (
        "it crashed (Segmentation fault)" in shared.result()[1]["FailureReason"]
        and "daemon started" in shared.log.read_text()
    )
    assert_nothing_left(shared.temp)


def test_the_memory_limit_counts_and_ends_the_whole_tree(shared, tmp_path):
    shared.marker.touch()
    environment = with_daemon(tmp_path, daemon="held = b'x' * (400 << 20)")
    assert shared.launch("--debug", "--max-memory", "300MiB", **environment).wait() == 5
    assert "more than 300 MiB" in shared.result()[1]["FailureReason"]
    assert "daemon started" in shared.log.read_text()
    assert_nothing_left(shared.temp)


def test_the_time_limit_ends_the_whole_tree(shared, tmp_path):
    """The worker holds the interpreter's lock meanwhile, as native code may."""
    environment = with_daemon(tmp_path, worker="ctypes.PyDLL(None).sleep(600)")
    shared.marker.touch()
    for seconds in (1.5, 10, 100):  # a busy machine may need longer to get as far as the daemon
        assert shared.launch("--debug", "--timeout", str(seconds), **environment).wait() == 5
        assert "TimeOut" in shared.result()[1]["FailureReason"]
        assert_nothing_left(shared.temp)
        if "daemon started" in shared.log.read_text():
            return
    pytest.fail("the daemon never started")


def test_two_sidecars_compile_a_job_once(shared, tmp_path):
    logs = [tmp_path / f"log{number}" for number in range(2)]
    processes = [shared.launch(log=log) for log in logs]
    wait_for(lambda: all("Waiting" in log.read_text() for log in logs))
    shared.marker.touch()
    assert [process.wait() for process in processes] == [0, 0] and shared.factor() == 2
    assert sorted(log.read_text().count("Compiling") for log in logs) == [0, 1]
    assert_nothing_left(shared.temp)


def test_stopping_a_waiting_sidecar_leaves_the_others_job_alone(shared, tmp_path):
    shared.marker.touch()
    first = shared.launch(log=tmp_path / "first", **with_daemon(tmp_path))
    wait_for(lambda: list(shared.temp.glob("*/*/started")))
    second = shared.launch()
    shared.said("Another sidecar")
    second.terminate()
    assert second.wait() == 143 and list(shared.folder.glob("COMPILATION_*")) == [shared.marker]
    first.terminate()
    assert first.wait() == 143 and shared.result()[1]["CompilationJobStatus"] == "STOPPED"
    assert_nothing_left(shared.temp)


@pytest.mark.parametrize("started", [True, False])
def test_stale_result_markers(shared, cached, started):
    shutil.copy(cached, shared.archive)
    earlier = {"CompilationJobStatus": "COMPLETED", "ExitStatus": 0, "ArchiveDigest": "sha256:0"}
    (shared.folder / "COMPILATION_COMPLETE").write_text(json.dumps(earlier))
    (shared.folder / "COMPILATION_FAILED").touch()
    if started:
        shared.marker.touch()
    process = shared.launch("--log-format", "json")
    if not started:  # the producer must not find them once it has started its job
        shared.said("Waiting")
        assert not list(shared.folder.glob("COMPILATION_*"))
        shared.marker.touch()
    assert process.wait() == 0 and shared.factor() == 2
    events = [json.loads(line)["event"] for line in shared.log.read_text().splitlines()]
    assert events == ["waiting", "started", "completed"]
    assert_nothing_left(shared.temp)
