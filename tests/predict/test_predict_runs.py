"""`predict`: shards, failures, resuming and the commit."""

import json
import os
import signal
import subprocess
from contextlib import contextmanager

import psutil
import pyarrow.parquet as pq
import pytest

from commands import COMMAND, library_that, neo, python, wait_for, with_disk
from compiler.predict import folder_result, plan, tables
from compiler.predict.csv_file import CsvReader
from compiler.predict.destinations import Destination
from compiler.predict.parquet import ParquetReader
from compiler.predict.staging import STAGING_NAME
from compiler.system import retries
from predictions import assert_scores, forest, people, predicted, refused, run

FRAME = people(9000)  # five parts


@pytest.fixture
def job(tmp_path):
    """The arguments, apart from the output."""
    FRAME[:7000].to_parquet(tmp_path / "a.parquet")  # one row group, so shards start inside it
    FRAME[7000:].to_csv(tmp_path / "b.csv", index=False)
    return [forest(), tmp_path / "a.parquet", tmp_path / "b.csv", "--keep", "id"]


@pytest.fixture(autouse=True)
def no_pauses(monkeypatch):
    monkeypatch.setattr(retries, "FIRST_PAUSE_SECONDS", 0)


def parts(out):
    return {path.name: path.stat().st_ino for path in out.glob(f"{STAGING_NAME}/*/*.arrows")}


def finish(job, out, says=""):
    done = run(*job, out=out)
    assert done.exit_code == 0 and says in done.stderr, done.stderr
    assert os.listdir(out) == ["predictions.parquet"]
    return pq.read_table(out)


def interrupt(job, out):
    """Leaves the parts that come before the CSV file."""

    def fail(*_):
        raise OSError(5, "")

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(CsvReader, "read", fail)
        done = run(*job, out=out)
    assert done.exit_code == 3 and "b.csv from row 1, after 6 attempts: Input/output error" in done.stderr
    assert len(parts(out)) == 3 and pq.read_table(out).num_rows == 0


def test_workers_give_the_same_result(job, tmp_path):
    done = neo("predict", *job, "-o", tmp_path / "out", "--workers", 3, "--log-format", "json")
    assert done.returncode == 0 and pq.read_table(tmp_path / "out") == predicted(*job)
    assert_scores(pq.read_table(tmp_path / "out"), FRAME)
    counts = [it["rows"] for it in map(json.loads, done.stderr.splitlines()) if it["event"] == "progress"]
    assert counts == sorted(counts) and (counts[0], counts[-1]) == (0, 9000)


def test_parts_of_several_batches(job, monkeypatch):
    monkeypatch.setattr(Destination, "most_parts", 2)
    assert_scores(predicted(*job), FRAME)


def test_a_workers_complaint_comes_back(job):
    job[2].write_text(job[2].read_text() + "1,2,3,oops,5\n")
    assert "b.csv, row 2001 (line 2002): column 'score' holds 'oops'" in refused(*job, "--workers", 2)


@pytest.mark.parametrize("reader", [ParquetReader, CsvReader])
def test_a_failed_read_resumes_at_its_offset(reader, job, monkeypatch):
    starts, real = [], reader.read

    def read(table, rows, batch_rows):
        starts.append(rows.start)
        if len(starts) % 5 == 1:  # as many failures in a row as are allowed
            yield next(real(table, rows, batch_rows)).slice(0, 700)
        raise OSError("the share went away")

    monkeypatch.setattr(reader, "read", read)
    assert_scores(predicted(*job), FRAME)
    assert starts == sorted(starts) and starts[:2] == [0, 700] and len(starts) > tables.READ_ATTEMPTS


def test_a_resumed_run_reads_only_what_is_left(job, tmp_path, monkeypatch):
    interrupt(job, out := tmp_path / "out")
    starts, real = [], ParquetReader.read
    monkeypatch.setattr(ParquetReader, "read", lambda table, *place: starts.append(place[0][0]) or real(table, *place))
    assert_scores(finish(job, out, says="Resuming, with 6,144 of 9,000"), FRAME)
    assert starts == [6144]


@pytest.mark.parametrize("changed", ["input", "artifact", "option"])
def test_another_job_does_not_resume(changed, job, tmp_path):
    interrupt(job, out := tmp_path / "out")
    frame = FRAME.assign(id=FRAME.id[::-1].to_numpy()) if changed == "input" else FRAME
    if changed == "input":
        before = job[1].stat()
        frame[:7000].to_parquet(job[1])
        os.utime(job[1], ns=(before.st_atime_ns, before.st_mtime_ns))
    job = {"artifact": [forest(named=False), *job[1:]], "option": [*job, "--keep=age"]}.get(changed, job)
    assert_scores(finish(job, out, says="starts afresh")[:7000], frame[:7000])


def overwrite_unseen(path, old, new):
    """Changes a few bytes far from both ends of the file, and leaves its size and its mtime as they were."""
    before, content = path.stat(), path.read_bytes()
    assert len(old) == len(new) and 1 << 16 < content.index(old) < len(content) - (1 << 16)
    path.write_bytes(content.replace(old, new))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


@pytest.fixture
def change_an_id(job):
    """Changes the id of row 6000, in the last part that `interrupt` leaves."""
    id_in_the_middle = FRAME[["age", "income", "id", "score", "Debt Ratio"]]
    id_in_the_middle[:7000].to_parquet(job[1], compression=None, use_dictionary=False)
    return lambda: overwrite_unseen(job[1], (6100).to_bytes(8, "little"), (1).to_bytes(8, "little"))


def test_a_changed_table_never_gets_an_old_result(job, change_an_id, tmp_path):
    finish(job, finished := tmp_path / "finished")
    interrupt(job, unfinished := tmp_path / "unfinished")
    change_an_id()
    done = run(*job, out=finished)
    assert done.exit_code == 3 and "holds the finished result of other inputs" in done.stderr
    assert finish(job, unfinished, says="starts afresh")["id"][6000].as_py() == 1


def test_a_table_that_changes_unseen_while_it_is_read(job, change_an_id, tmp_path, monkeypatch):
    real = ParquetReader.read
    monkeypatch.setattr(ParquetReader, "read", lambda *arguments: change_an_id() or real(*arguments))
    done = run(*job, out=tmp_path / "out")
    assert "a.parquet changed while it was being read" in done.stderr and not parts(tmp_path / "out")


def test_work_that_named_only_the_ends_of_its_tables_is_done_again(job, change_an_id, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        real = plan._name_job
        patch.setattr(plan, "_name_job", lambda *arguments: real(*arguments).partition("-")[0])
        finish(job, finished := tmp_path / "finished")
        interrupt(job, unfinished := tmp_path / "unfinished")
    change_an_id()
    assert finish(job, finished, says="computed again")["id"][6000].as_py() == 1
    assert finish(job, unfinished, says="starts afresh")["id"][6000].as_py() == 1
    finish(job, finished, says="Already finished")


def test_stored_progress_is_checked(job, tmp_path):
    interrupt(job, out := tmp_path / "out")
    record = (path := out / STAGING_NAME / "progress.json").read_text()
    path.write_text(record.replace('"FormatVersion": 1', '"FormatVersion": 2'))
    assert "A later neo-compile" in run(*job, out=out).stderr and len(parts(out)) == 3
    path.write_text(record)
    os.truncate(next(out.rglob("1.arrows")), 500)
    assert "was damaged" in run(*job, out=out).stderr and pq.read_table(out).num_rows == 0
    assert_scores(finish(job, out), FRAME)


def test_an_input_that_changes_during_the_run(job, monkeypatch):
    real = CsvReader.read
    monkeypatch.setattr(CsvReader, "read", lambda *arguments: os.utime(job[1], (0, 0)) or real(*arguments))
    assert "a.parquet changed while it was being read" in refused(*job)


def test_what_is_in_the_folder_is_never_lost(job, tmp_path):
    finish(job, out := tmp_path / "out")
    content = (out / "predictions.parquet").read_bytes()
    finish(job, out, says="Already finished")
    assert "holds the finished result of other" in run(*job, "--keep=age", out=out).stderr
    assert (out / "predictions.parquet").read_bytes() == content
    FRAME.to_parquet(out / "predictions.parquet")
    for place, message in ((out, "already holds 'predictions.parquet'"), (tmp_path, "'a.parquet'"), (job[1], "a file")):
        assert (done := run(*job, out=place)).exit_code == 3 and message in done.stderr
    assert pq.read_table(out).shape == FRAME.shape


def test_a_full_disk(job, tmp_path):
    done = neo(
        "predict", *job, "-o", tmp_path / "small", "--workers=1", under=with_disk(tmp_path / "small", "size=64k")
    )
    assert done.returncode == 3 and "small: No space left on device" in done.stderr


KILL_AT_EACH_STEP = """
import itertools, os, signal, sys
import compiler.predict.run
from compiler.cli import main

for step in itertools.count():
    if not os.fork():
        out, steps = f"{sys.argv[1]}/{step}", itertools.count()

        def watch(event, arguments):
            changes = event in ("os.mkdir", "os.link", "os.rename", "os.rmdir") or (
                event == "os.remove" and str(arguments[0]).endswith((".arrows", ".json", ".lease"))
            )
            if changes and next(steps) == step:
                os.kill(os.getpid(), signal.SIGKILL)

        sys.addaudithook(watch)
        main(["predict", *sys.argv[2:], "--workers=1", "-o", out], standalone_mode=False)
        os._exit(0)
    if (status := os.waitstatus_to_exitcode(os.wait()[1])) != -signal.SIGKILL:
        sys.exit(status)
"""


def test_a_kill_before_each_change_to_the_disk(job, tmp_path):
    (outs := tmp_path / "outs").mkdir()
    python(KILL_AT_EACH_STEP, outs, *job, env={"TMPDIR": str(tmp_path)})
    expected, seen = predicted(*job), set()
    for out in outs.iterdir():
        seen.add((pq.read_table(out).num_rows, len(parts(out))))
        assert finish(job, out) == expected
    assert {rows for rows, _ in seen} == {0, 9000} and seen > {(9000, 5), *((0, count) for count in range(6))}


def test_a_kill_at_each_step_of_a_result_in_parts(job, tmp_path):
    (outs := tmp_path / "outs").mkdir()
    python(KILL_AT_EACH_STEP, outs, *job, "--parts", env={"TMPDIR": str(tmp_path)})
    expected = predicted(*job)
    names = ["_SUCCESS", *(f"part-{part:05}.parquet" for part in range(5))]
    for out in outs.iterdir():
        assert not (out / "_SUCCESS").exists() or pq.read_table(out) == expected
        assert run(*job, "--parts", out=out).exit_code == 0
        assert sorted(os.listdir(out)) == names and pq.read_table(out) == expected
    assert "already holds '_SUCCESS'" in run(*job, out=out).stderr
    (out / names[2]).unlink()
    assert "has lost 'part-00001.parquet'" in run(*job, "--parts", out=out).stderr


def test_another_job_removes_the_parts_that_were_half_published(job, tmp_path, monkeypatch):
    out = tmp_path / "out"
    with monkeypatch.context() as patch:
        patch.setattr(folder_result, "write_record", lambda *_: os.close(-1))
        assert run(*job, "--parts", out=out).exit_code == 3
    assert len(list(out.glob("part-*"))) == 5
    assert "starts afresh" in run(*job[:2], "--keep=id", "--parts", out=out).stderr
    assert_scores(pq.read_table(out), FRAME[:7000])


def test_parts_without_rows_keep_the_columns(job, tmp_path):
    FRAME[:0].to_parquet(job[1])
    assert predicted(*job[:2], "--keep=id", "--parts").column_names == ["id", "output"]


STALL = """
import sys, time
stuck = ("1.arrows", "4.arrows")
sys.addaudithook(lambda event, it: event == "os.rename" and it[1].endswith(stuck) and time.sleep(600))
"""


@contextmanager
def stalled(job, out):
    """Two workers have each stored a part, and are stuck on their next."""
    env = os.environ | library_that(STALL, out.with_name("stall"), "sitecustomize")
    command = [*COMMAND, "predict", *job, "-o", out, "--workers=2"]
    with subprocess.Popen(command, env=env, stderr=subprocess.PIPE, text=True) as process:
        try:
            wait_for(lambda: len(parts(out)) == 2)
            yield process, psutil.Process(process.pid).children()
        finally:
            process.kill()


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM])
def test_a_stopped_run_takes_its_workers_with_it(number, job, tmp_path):
    with stalled(job, out := tmp_path / "out") as (process, workers):
        assert "Another run is writing" in run(*job, out=out).stderr
        process.send_signal(number)
        assert process.wait() == {signal.SIGKILL: -9, signal.SIGTERM: 143}[number] and len(workers) == 2
        wait_for(lambda: all(map(has_ended, workers)))
    assert pq.read_table(out).num_rows == 0
    assert_scores(finish(job, out, says="Resuming, with 4,096"), FRAME)


def test_a_worker_that_dies(job, tmp_path):
    with stalled(job, out := tmp_path / "out") as (process, workers):
        for worker in workers:
            worker.kill()
        assert "A worker was ended by SIGKILL" in process.communicate()[1] and process.returncode == 1
    assert_scores(finish(job, out, says="Resuming"), FRAME)


def test_a_dask_cluster_that_loses_a_worker(job, dask, tmp_path):
    unshared, out = with_disk(tmp_path / "private", "rw"), tmp_path / "out"
    job += ["--scheduler", dask.scheduler(), "--workers=2"]
    doomed = dask.worker(2, **library_that(STALL, tmp_path / "stall", "sitecustomize"))
    dask.processes.append(running := subprocess.Popen([*COMMAND, "predict", *job, "-o", out]))
    wait_for(lambda: len(parts(out)) == 2)
    doomed.kill()
    dask.worker(2, under=unshared)
    assert running.wait() == 0
    assert_scores(pq.read_table(out), FRAME)
    assert "must be on a file system that every worker shares" in run(*job, out=tmp_path / "private").stderr
    job[2].write_text(job[2].read_text() + "1,2,3,oops,5\n")
    assert "b.csv, row 2001" in refused(*job)


def test_a_malformed_scheduler_address(job):
    assert "Cannot reach a Dask scheduler" in refused(*job, "--scheduler", "tcp://127.0.0.1:port")
