import json
import os
import subprocess
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import junitparser
import numpy as np
import onnx
import pytest
from markdown_it import MarkdownIt

from commands import COMMAND, assert_nothing_left, library_that, neo, processes_under, wait_for, with_disk
from compiler import CompileError
from compiler.batch import remote
from compiler.batch.jobs_file import Item, read_jobs
from compiler.batch.results import Results
from compiler.errors import InputError
from compiler.request.job import Outcome
from compiler.runtime import Model
from compiler.system import cluster
from graphs import classifier, tiny

# Logs each load of a model, to a file opened before the sandbox closes, and crashes when it comes to one target.
WATCH = """
import os, sys
if "compiler.isolation.worker" in sys.orig_argv:
    log = open({log!r}, "a", buffering=1)
    def hook(event, arguments):
        if event == "open" and str(arguments[0]).endswith("classifier.onnx") and "_parse" in callers():
            print(arguments[0], file=log)
        if event == "subprocess.Popen" and "aarch64" in str(arguments[1]):
            os.kill(os.getpid(), 11)
    def callers():
        import traceback
        return [frame.name for frame in traceback.extract_stack()]
    sys.addaudithook(hook)
"""


def jobs_in(tmp_path, content, name="jobs.json", **fallbacks):
    (tmp_path / name).write_text(content if isinstance(content, str) else json.dumps(content))
    return [item.job for item in read_jobs(tmp_path / name, Path("/out"), fallbacks)]


def test_a_batch_loads_a_model_once_and_outlives_failures(compiled, tmp_path):
    onnx.save(classifier(), tmp_path / "classifier.onnx")
    (tmp_path / "bad.onnx").write_bytes(b"not a model")
    jobs = [
        {"model": "classifier.onnx", "targets": ["LINUX_X86_64", "ml_c55", "host", "LINUX_ARM64", "lambda"]},
        {"model": "bad.onnx", "targets": ["host", "ml_c5"]},
    ]
    (tmp_path / "jobs.json").write_text(json.dumps(jobs))
    (temp := tmp_path / "temp").mkdir()
    (summary := tmp_path / "summary.md").write_text("earlier\n")
    environment = library_that(WATCH.format(log=str(tmp_path / "loads")), tmp_path / "lib", "sitecustomize")
    environment |= {"GITHUB_STEP_SUMMARY": str(summary), "TMPDIR": str(temp)}
    options = ["-o", tmp_path / "out", "--junit", tmp_path / "junit.xml", "--json", "--workers", "2"]
    done = neo("batch", tmp_path / "jobs.json", *options, env=environment)
    result = json.loads(done.stdout)
    assert [job.get("ExitStatus", 0) for job in result["Jobs"]] == [0, 3, 0, 1, 0, 3, 3], done.stderr
    assert (done.returncode, result["Completed"], result["Failed"]) == (3, 3, 4)
    assert "The link stage crashed" in result["Jobs"][3]["FailureReason"]
    assert len((tmp_path / "loads").read_text().splitlines()) == 2  # once, and again only after the crash
    assert len(os.listdir(tmp_path / "out")) == 3
    assert (tmp_path / "out/classifier-host.tar.gz").read_bytes() == compiled.artifact.read_bytes()
    (suite,) = junitparser.JUnitXml.fromfile(str(tmp_path / "junit.xml"))
    assert (suite.tests, suite.failures, suite.errors) == (7, 3, 1)
    assert [case.is_passed for case in suite] == [True, False, True, False, True, False, False]
    assert summary.read_text().startswith("earlier\n") and summary.read_text().count("**FAILED**") == 4
    assert_nothing_left(temp)


def test_a_toml_batch_prints_a_table(cached, tmp_path):
    text = '[defaults]\nmax-size = "1MB"\n\n[[jobs]]\nmodel = "model.tar.gz"\n'
    (tmp_path / "jobs.toml").write_text(text, "utf-8-sig", newline="\r\n")
    done = neo("batch", "jobs.toml", cwd=tmp_path)
    head, row = map(str.split, done.stdout.splitlines())
    assert done.returncode == 0 and head[:3] == ["Model", "Target", "Status"]
    assert row[:4] == ["model.tar.gz", "host", "cached", "native"] and Model(row[-1]).input_names == ["x"]


def test_sigterm_ends_every_job(archive, tmp_path):
    (tmp_path / "jobs.json").write_text(json.dumps([{"model": str(archive), "timeout": 500 + n} for n in range(3)]))
    (temp := tmp_path / "temp").mkdir()
    environment = os.environ | library_that("import time; time.sleep(600)", tmp_path / "lib") | {"TMPDIR": str(temp)}
    with subprocess.Popen([*COMMAND, "batch", "jobs.json", "--workers", "2"], cwd=tmp_path, env=environment) as process:
        wait_for(lambda: len(processes_under(temp)) >= 4)
        process.terminate()
    assert process.returncode == 143
    assert_nothing_left(temp)


def test_entries_become_jobs(tmp_path):
    (tmp_path / "shape.json").write_text('{"x": [1, 4]}')
    entries = [
        {"models": ["a/model.tar.gz", "b/model.tar.gz"], "targets": ["ml_c5", "rasp4b"], "report": "r.html"},
        {"model": "c.onnx", "--input-shape": "@shape.json", "no-verify": True, "output_dir": "sub", "timeout": 5},
        {"model": "c.onnx", "target": "ml_c5", "input_shape": {"x": [1, 4]}, "timeout": 5, "keep_samples": True},
    ]
    *grid, one, other = jobs_in(tmp_path, {"defaults": {"max_size": "2MB"}, "jobs": entries}, timeout=7)
    assert [job.model.relative_to(tmp_path).parts[0] + job.target.name for job in grid[1:3]] == ["arasp4b", "bml_c5"]
    assert len({job.artifact for job in grid}) == len({job.report for job in grid}) == 4
    assert (grid[0].limits.seconds, one.limits.seconds, one.gates.size, one.verify) == (7, 5, 2_000_000, False)
    assert one.artifact == Path("/out/sub/c-host.tar.gz") and one.conversion == other.conversion != grid[0].conversion


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ({"model": "a", "max_sise": 5}, "Did you mean 'max_size'"),
        ({"targets": ["host"]}, "'model' is missing"),
        ({"model": "a", "targets": []}, "'target' must be a name"),
        ({"model": "a", "trust_model": "no"}, "must be true or false"),
        ({"model": "a", "sample_inputs": 5}, "must be a path"),
        ({"model": "a", "timeout": "soon"}, "Cannot use --timeout"),
        ({"model": "a", "target": "host", "targets": ["ml_c5"]}, "repeats another key"),
        ("a.tar.gz", "is not a table of options"),
    ],
)
def test_a_bad_entry_fails_alone(tmp_path, entry, message):
    bad, good = jobs_in(tmp_path, [entry, {"model": "b"}])
    assert isinstance(bad, InputError) and message in str(bad) and good.model == tmp_path / "b"


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.json", "", "lists no jobs"),
        ("a.json", '[{"model": ', "not valid JSON"),
        ("a.toml", "[[jobs]\n", "at line 1"),
        ("a.json", {"version": 2, "jobs": [{}]}, "its version is 2"),
        ("a.json", {"model": "a"}, "it has the key 'model'"),
        ("a.json", [{"models": list(map(str, range(1001)))}], "limit of 1000 jobs"),
    ],
)
def test_a_bad_file_is_refused(tmp_path, name, content, message):
    with pytest.raises(InputError, match=message):
        jobs_in(tmp_path, content, name)


def test_names_stay_text_in_xml_and_markdown():
    name = "a|b <img src=x> **c** _d_ `e` [f](g) ![h](i) &amp; \\| ~~j~~ https://k.example www.l.example ]]> my_model"
    error = InputError(f"{name}\n\x1b\x00")
    results = Results(name, [(Item(name, name, error), Outcome(error=error))])
    ((case,),) = junitparser.JUnitXml.fromstring(results.junit())
    assert case.classname == name and case.result[0].message.endswith(rf"{name}\n\x1b\x00")
    tokens = MarkdownIt().enable(["table", "strikethrough"]).parse(results.markdown())
    cells = [token.children for token in tokens if token.type == "inline"][9:]
    assert len(cells) == 8 and [(part.type, part.content) for part in cells[0] + cells[1]] == [("text", name)] * 2


def test_a_cluster_with_no_shared_disk_that_loses_a_worker(dask, tmp_path, monkeypatch):
    (home := tmp_path / "home").mkdir()
    for name, factor in (("a", 2.0), ("b", 3.0)):
        model = tiny(factor)
        onnx.save(model, home / f"{name}.onnx", save_as_external_data=True, location=f"{name}.bin", size_threshold=0)
    np.savez(home / "x.npz", x=np.ones((3, 4)))
    jobs = [{"model": "a.onnx", "sample_inputs": "x.npz", "report": "a.html"}, {"models": ["b.onnx", "absent.onnx"]}]
    (home / "jobs.json").write_text(json.dumps(jobs))

    scheduler, workers = dask("scheduler", "--port", "0"), {}
    for temp in (tmp_path / "one", tmp_path / "two"):
        temp.mkdir()
        options = ["--nthreads", "1", "--no-nanny", "--local-directory", f"{temp}-dask"]
        workers[temp] = dask("worker", *options, under=with_disk(home, "ro"), TMPDIR=str(temp))
    written = tmp_path / "scheduler.json"
    address = json.loads(
        wait_for(lambda: written.exists() and written.read_text().endswith("}") and written.read_text())
    )["address"]
    with cluster.connect(address) as connected, ThreadPoolExecutor() as pool:
        wait_for(lambda: connected.slots() == 2)
        running = pool.submit(neo, "batch", "jobs.json", "-o", "out", "--scheduler", address, "--json", cwd=home)
        victim = wait_for(lambda: next(filter(processes_under, workers), None))
        workers.pop(victim).kill()
        done = running.result()
        statuses = [job["CompilationJobStatus"] for job in json.loads(done.stdout)["Jobs"]]
        assert (done.returncode, statuses) == (3, ["COMPLETED", "COMPLETED", "FAILED"]), done.stderr
        assert [Model(home / f"out/{name}-host.tar.gz").run([[1] * 4])[0][0, 0] for name in "ab"] == [2, 3]
        assert "at [3, 4]" in (home / "out/a.html").read_text()
        for temp in (victim, *workers):
            wait_for(lambda temp=temp: not processes_under(temp) and not list(temp.glob("neo-*")))

        with pytest.raises(InputError, match="another version of neo-compile"):
            connected.call(remote._build_sent, "other code", b"", {})
        workers.popitem()[1].kill()
        monkeypatch.setattr(cluster, "NO_WORKER_SECONDS", 0.2)
        with pytest.raises(CompileError, match="has had no worker"):
            connected.call(len, "")
        scheduler.kill()
        monkeypatch.setattr(cluster, "NO_WORKER_SECONDS", 100)
        with pytest.raises(CompileError, match="was lost"):
            connected.call(len, "")
    monkeypatch.setattr(cluster, "CONNECT_SECONDS", 0.2)
    with pytest.raises(InputError, match="Cannot reach a Dask scheduler"), cluster.connect(address):
        pass


def test_a_gate_that_was_not_applied_is_skipped_in_junit(compiled, tmp_path):
    entries = [{"model": "a", "max_latency": 1e6}] * 2 + [{"model": "a", "max_size": "1GB"}]
    untimed = replace(compiled, latency_ms=None)
    outcomes = [Outcome(result=result) for result in (replace(compiled, latency_ms=1.0), untimed, untimed)]
    items = [Item("a", "host", job) for job in jobs_in(tmp_path, entries)]
    report = junitparser.JUnitXml.fromstring(Results("jobs", list(zip(items, outcomes, strict=True))).junit())
    (suite,) = report
    assert (suite.tests, suite.skipped, suite.failures) == (3, 1, 0)
    assert [case.is_skipped for case in suite] == [False, True, False]
    assert "--max-latency was not applied" in list(suite)[1].result[0].message
