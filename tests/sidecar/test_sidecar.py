import io
import json
import os
import signal
import time
from dataclasses import replace

import onnx
import psutil
import pytest

from commands import pack, wait_for
from compiler import api
from compiler.errors import InputError
from compiler.jobs import storage
from compiler.loaders import load_model
from compiler.request.job import Job
from compiler.sidecar.settings import read_settings
from compiler.unpack import handover
from graphs import tiny


def test_a_job_then_restarts(shared):
    settings = {"FRAMEWORK": "ONNX", "INPUT_SHAPE": "{'x': [1, 4]}"}
    process = shared.launch(**settings)
    shared.said("Waiting")
    assert not (shared.folder / "output").exists()
    shared.marker.touch()
    assert process.wait() == 0 and shared.factor() == 2
    names = ["COMPILATION_COMPLETE", "COMPILATION_START", "model.tar.gz", "output"]
    assert sorted(os.listdir(shared.folder)) == names and not os.listdir(shared.temp)

    assert shared.launch(**settings).wait() == 0 and "already answered" in shared.log.read_text()
    shared.put(3.0)
    assert shared.launch(**settings).wait() == 0 and shared.factor() == 3
    assert shared.launch(FRAMEWORK="keras").wait() == 3
    kind, result = shared.result()
    assert (kind, result["CompilationJobStatus"]) == ("FAILED", "FAILED")
    assert result["FailureReason"].startswith("ClientError: InputConfiguration: No model file found")


def test_watching_survives_a_failure_and_takes_settings_from_the_marker(shared):
    process = shared.launch("--watch", TARGET_DEVICE="nonsense")
    shared.marker.touch()
    wait_for(lambda: not shared.marker.exists())
    assert "Unsupported target" in shared.result()[1]["FailureReason"]

    shared.marker.write_text(json.dumps({"TARGET_DEVICE": "host", "INPUT_SHAPE": {"x": [1, 4]}}), "utf-8-sig")
    wait_for(lambda: not shared.marker.exists())
    assert shared.factor() == 2 and shared.result()[1]["Inputs"][0]["shape"] == [1, 4]
    process.terminate()
    assert process.wait() == 143 and shared.factor() == 2


def test_an_archive_that_is_still_arriving(shared):
    whole = shared.archive.read_bytes()
    shared.archive.write_bytes(whole[:20])
    shared.marker.touch()
    process = shared.launch()
    shared.said("unpack")
    for size in range(21, 40):
        shared.archive.write_bytes(whole[:size])
        time.sleep(0.1)
    shared.archive.write_bytes(whole)
    assert process.wait() == 0 and shared.factor() == 2


@pytest.mark.parametrize(
    ("case", "message"),
    [
        ("truncated", "Unable to untar input model"),
        ("absent", "Unable to find input archive"),
        ("two", "Exactly one .gz file"),
        ("marker", "Cannot load the job in COMPILATION_START"),
    ],
)
def test_a_bad_handover_ends_with_a_marker(shared, case, message):
    shared.marker.write_text('{"FRAMEWORK": ' if case == "marker" else "go\n")
    if case == "truncated":
        shared.archive.write_bytes(shared.archive.read_bytes()[:50])
    elif case == "absent":
        (shared.folder / "output").mkdir()
        shared.archive.rename(shared.folder / "output/model-host.tar.gz")
    elif case == "two":
        pack(shared.folder / "other.tar.gz", {})
    assert shared.launch().wait() == 3 and message in shared.result()[1]["FailureReason"]


def test_sigterm_stops_it_and_a_restart_tries_again(shared):
    shared.marker.touch()
    process = shared.launch()
    shared.said("import")
    children = psutil.Process(process.pid).children(recursive=True)
    process.send_signal(signal.SIGTERM)
    assert process.wait() == 143
    assert (shared.result()[0], shared.result()[1]["CompilationJobStatus"]) == ("FAILED", "STOPPED")
    assert children and not any(child.is_running() for child in children) and not os.listdir(shared.temp)
    assert shared.launch().wait() == 0 and shared.factor() == 2


def test_sigterm_before_any_job(shared):
    process = shared.launch()
    shared.said("Waiting")
    process.terminate()
    assert process.wait() == 143 and shared.result()[1]["CompilationJobStatus"] == "STOPPED"


def test_a_producer_cannot_make_it_read_or_write_outside(shared, tmp_path):
    """One sidecar meets each trick in turn, and then still compiles."""
    (outside := tmp_path / "outside").mkdir()
    secret, whole = outside / "secret", shared.archive.read_bytes()
    secret.write_text('{"hush": "hush"}')
    (outside / "model.tar.gz").write_bytes(whole)
    (outside / ".neo-1.partial").touch()
    (shared.folder / "link").symlink_to(secret)
    (shared.folder / "onward").write_text(f"\ufeff \ufeff@{secret}")
    os.mkfifo(shared.folder / "pipe")
    shared.launch("--watch", "--debug")

    def answer(link=None, **settings):
        staged = shared.folder / "staged"
        staged.symlink_to(link) if link else staged.write_text(json.dumps(settings))
        staged.rename(shared.marker)
        wait_for(lambda: not os.path.lexists(shared.marker))
        return shared.result()[1].get("FailureReason")

    assert "outside the shared folder" in answer(link=secret)
    for name in (secret, outside / "absent", "../outside/secret", "link"):
        assert "outside the shared folder" in answer(INPUT_SHAPE=f"@{name}")
    assert "outside the shared folder" in answer(compiler_options=f"\ufeff @{secret}")
    assert "names another file" in answer(INPUT_SHAPE="@onward")
    assert "not a plain file" in answer(INPUT_SHAPE="@pipe")

    shared.archive.unlink()
    shared.archive.symlink_to(outside / "model.tar.gz")
    assert "outside the shared folder" in answer() and "ArchiveDigest" not in shared.result()[1]

    shared.archive.unlink()
    (shared.folder / "stored").write_bytes(whole)
    shared.archive.symlink_to("stored")
    (shared.folder / "output").symlink_to(outside)
    assert "outside the shared folder" in answer()

    (shared.folder / "output").unlink()
    (shared.folder / "shape.json").write_text('{"x": [1, 4]}')
    assert answer(INPUT_SHAPE="@shape.json", SAMPLE_INPUTS=str(secret)) is None
    assert shared.factor() == 2 and shared.result()[1]["Inputs"][0]["shape"] == [1, 4]
    assert "hush" not in shared.log.read_text()
    assert sorted(os.listdir(outside)) == [".neo-1.partial", "model.tar.gz", "secret"]


def test_the_operators_own_file_may_lie_anywhere(shared, tmp_path, monkeypatch):
    shared.marker.touch()
    monkeypatch.setenv("INPUT_SHAPE", given := f"@{tmp_path / 'shape.json'}")
    assert read_settings(shared.folder)["INPUT_SHAPE"] == given
    (shared.folder / "shape.json").symlink_to(tmp_path / "shape.json")
    monkeypatch.setenv("INPUT_SHAPE", f"@{shared.folder / 'shape.json'}")
    with pytest.raises(InputError, match="outside the shared folder"):
        read_settings(shared.folder)


def test_a_link_that_appears_after_the_check_is_still_refused(shared, tmp_path, monkeypatch):
    monkeypatch.setattr(handover, "require_inside", lambda *_: None)
    (tmp_path / "secret").touch()
    (shared.folder / "late.tar.gz").symlink_to(tmp_path / "secret")
    (shared.folder / "output").symlink_to(shared.temp)
    job = replace(Job.create(shared.folder / "late.tar.gz"), shared_folder=shared.folder)
    with pytest.raises(InputError, match="outside the shared folder"):
        api.run_job(job)
    with pytest.raises(InputError, match="outside the shared folder"):
        storage.write_file(io.BytesIO(), shared.folder / "output/artifact", shared.folder)
    assert not os.listdir(shared.temp)


@pytest.mark.parametrize("location", ["../secret", "/secret"])
@pytest.mark.parametrize("sparse", [False, True])
def test_external_data_stays_in_the_models_folder(tmp_path, location, sparse):
    model = tiny()
    tensor = model.graph.sparse_initializer.add().values if sparse else model.graph.initializer[0]
    tensor.data_location = onnx.TensorProto.EXTERNAL
    tensor.external_data.add(key="location", value=location)
    (tmp_path / "model.onnx").write_bytes(model.SerializeToString())
    with pytest.raises(InputError, match="outside the model's folder"):
        load_model(tmp_path / "model.onnx")
