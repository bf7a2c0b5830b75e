"""`predict` with S3, against moto's server on loopback, and folders whose names give columns."""

import gzip
import io
import os
import subprocess

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from moto.s3.models import s3_backends

from commands import COMMAND, library_that, neo, pack, wait_for, with_disk
from compiler.predict import row_groups, s3
from compiler.predict.parquet import ParquetReader
from compiler.system import retries
from compiler.system.locations import S3Uri
from predictions import FEATURES, assert_scores, forest, people, predicted, refused, run
from s3_servers import faulty_network

FRAME = people(9000)  # five parts


@pytest.fixture
def bucket(empty_bucket, tmp_path, monkeypatch):
    monkeypatch.setattr(retries, "FIRST_PAUSE_SECONDS", 0)
    bucket = empty_bucket
    bucket.uri = f"s3://{bucket.name}"
    packed = pack(tmp_path / "model.tar.gz", {file.name: file.read_bytes() for file in forest().iterdir()})
    bucket.upload_file(str(packed), "model.tar.gz")
    bucket.put_object(Key="in put/a/1+1.parquet", Body=FRAME[:5000].to_parquet(row_group_size=3000))
    bucket.put_object(Key="in put/a-2.csv", Body=FRAME[5000:7000].to_csv(index=False, sep=";", decimal=","))
    bucket.put_object(Key="in put/b.csv.gz", Body=gzip.compress(FRAME[7000:].to_csv(index=False).encode("utf-16")))
    bucket.job = [f"{bucket.uri}/model.tar.gz", f"{bucket.uri}/in put/", "--keep=id"]
    bucket.out = f"{bucket.uri}/in put/scores"
    return bucket


def written(bucket):
    """Without the empty objects by which pyarrow marks a folder."""
    items = bucket.objects.filter(Prefix="in put/scores/")
    return {item.key.removeprefix("in put/scores/"): item for item in items if not item.key.endswith("/")}


def result(bucket):
    files = [item.get() for name, item in written(bucket).items() if name.endswith(".parquet") and name[0] != "."]
    assert {file["ContentType"] for file in files} == {"application/vnd.apache.parquet"}
    return pa.concat_tables(pq.read_table(io.BytesIO(file["Body"].read())) for file in files)


def test_from_s3_to_s3(bucket):
    done = neo("predict", *bucket.job, "-o", bucket.out, "--workers=2")
    assert (done.returncode, done.stdout) == (0, f"{bucket.out}\n"), done.stderr
    assert list(written(bucket)) == ["predictions.parquet"]
    assert_scores(result(bucket), FRAME)
    assert "Already finished" in run(*bucket.job, out=bucket.out).stderr
    bucket.put_object(Key="in put/a-2.csv", Body=FRAME[5000:7000][::-1].to_csv(index=False, sep=";", decimal=","))
    assert "finished result of other inputs" in run(*bucket.job, out=bucket.out).stderr


def test_only_the_needed_chunks_are_fetched_in_any_size_of_request(bucket, monkeypatch):
    monkeypatch.setattr(row_groups, "REQUEST_BYTES", 20_000)
    monkeypatch.setattr(row_groups, "_GAP_BYTES", 0)
    frame = FRAME.assign(**{"a.b": [[number] for number in FRAME.id]})
    frame.insert(2, "remark", [f"{number:0300}" for number in FRAME.id])
    bucket.put_object(Key="wide.parquet", Body=frame.to_parquet(row_group_size=1000, compression=None))
    fetched, real = [], row_groups._joined
    monkeypatch.setattr(row_groups, "_joined", lambda spans: fetched.extend(real(spans)) or real(spans))
    rows = predicted(forest(), f"{bucket.uri}/wide.parquet", "--keep=id", "--keep=a.b")
    assert_scores(rows, FRAME)
    assert rows["a.b"].to_pylist() == frame["a.b"].tolist() and sum(map(len, fetched)) < 100 * len(FRAME)


def test_parts_from_workers_that_share_no_disk(bucket, dask, tmp_path):
    address = dask.scheduler()
    (private := tmp_path / "private").mkdir()
    dask.worker(2, under=with_disk(private, "rw"))
    options = ["--parts", "--scheduler", address, "--workers=2"]
    done = neo("predict", *bucket.job, "-o", bucket.out, *options, env={"TMPDIR": str(private)})
    assert done.returncode == 0, done.stderr
    files = written(bucket)
    assert list(files) == ["_SUCCESS", *(f"part-{part:05}.parquet" for part in range(5))]
    assert files["_SUCCESS"].get()["ContentType"] == "application/json"
    assert_scores(result(bucket), FRAME)


STALL = """
import itertools, sys, time
uploads = itertools.count()
sys.addaudithook(
    lambda event, it: event == "open" and str(it[0]).endswith("upload") and it[1] == "r"
    and next(uploads) == 4 and time.sleep(600)
)
"""


@pytest.mark.parametrize("form", [[], ["--parts"]])
def test_a_killed_run_resumes(bucket, form, tmp_path):
    env = os.environ | library_that(STALL, tmp_path / "stall", "sitecustomize")
    with subprocess.Popen([*COMMAND, "predict", *bucket.job, *form, "-o", bucket.out, "--workers=1"], env=env) as first:
        wait_for(lambda: len(written(bucket)) == 4, pause=0.1)  # the record, the lease and two parts
        first.kill()
    assert all(name.startswith(".") for name in written(bucket))
    assert "Resuming, with 4,096 of 9,000" in run(*bucket.job, *form, out=bucket.out).stderr
    assert_scores(result(bucket), FRAME)
    assert not any(name.startswith(".") for name in written(bucket))


def test_a_listing_of_several_pages(bucket):
    backend = s3_backends["123456789012"]["aws"]
    for number in range(1100):
        backend.put_object(bucket.name, f"in put/_logs/{number}", b"")
    assert_scores(predicted(*bucket.job), FRAME)


def test_connections_that_break(bucket, s3_port, monkeypatch):
    with faulty_network(s3_port, monkeypatch, up=9000, down=30_000, times=12):
        done = run(*bucket.job, out=bucket.out)
    assert done.exit_code == 0, done.stderr
    assert_scores(result(bucket), FRAME)


def test_an_upload_that_fails_midway_stores_nothing(bucket, s3_port, monkeypatch):
    monkeypatch.setattr("compiler.predict.tables.PATIENCE_SECONDS", 0)
    with faulty_network(s3_port, monkeypatch, up=6 << 20, times=999), pytest.raises(Exception, match="Cannot write"):
        with s3.S3Folder(S3Uri(bucket.out)).writing("large", "text/plain") as file:
            file.write(bytes(11 << 20))
    assert not written(bucket)


def test_an_object_that_is_replaced_while_it_is_read(bucket, monkeypatch):
    real = ParquetReader.read

    def read(*arguments):
        bucket.put_object(Key="in put/a/1+1.parquet", Body=FRAME[:5000][::-1].to_parquet(row_group_size=3000))
        return real(*arguments)

    monkeypatch.setattr(ParquetReader, "read", read)
    assert "1+1.parquet changed while it was being read" in run(*bucket.job, out=bucket.out).stderr
    assert not written(bucket)


def test_what_is_missing_or_in_the_way(bucket):
    model, tables, _ = bucket.job
    assert f"S3 object does not exist: {model}.old" in refused(f"{model}.old", tables)
    assert f"The input {bucket.uri}/in does not exist" in refused(model, f"{bucket.uri}/in")
    assert "a-2.csv" in refused(f"{tables}a-2.csv", tables)
    assert "does not exist" in refused(model, "s3://no-such-bucket/in")
    assert "S3 bucket does not exist" in run(*bucket.job, out="s3://no-such-bucket/out").stderr
    assert "already holds 'a', 'a-2.csv'" in run(*bucket.job, out=tables).stderr
    assert "is an object" in run(*bucket.job, out=model).stderr


@pytest.mark.parametrize("place", ["here", "s3"])
def test_folders_give_the_columns_that_are_named(place, bucket, tmp_path):
    frame = FRAME[:60].assign(age=[20, 45, None] * 20, city=["a/b", "007"] * 30, x=1).astype({"age": "Int64"})
    frame.to_parquet(folder := tmp_path / "x=5" / "people", partition_cols=["age", "city", "x"], index=False)
    for path in folder.rglob("*.parquet"):
        bucket.upload_file(str(path), f"people/{path.relative_to(folder)}")
    folder = folder if place == "here" else f"{bucket.uri}/people"

    rows = predicted(forest(), folder, "--keep=id", "--keep=city", "--keep=Age").sort_by("id")
    assert_scores(rows, frame.astype({"age": float}))
    assert rows["city"].to_pylist() == frame.city.tolist() and rows["Age"].to_pylist() == [20, 45, None] * 20
    assert predicted(forest(), f"{folder}/age=45/city=007", "--keep=age")["age"].to_pylist() == [45] * 10


def test_a_folder_that_nothing_names_adds_no_column(tmp_path):
    (folder := tmp_path / "data=1" / "day=2").mkdir(parents=True)
    FRAME[:9][["id", *FEATURES]].to_csv(folder / "rows.csv", index=False)
    assert_scores(predicted(forest(named=False), tmp_path, "--keep=id"), FRAME[:9])
    rows = predicted(forest(named=False), tmp_path, "--keep=id", "--keep=day").to_pandas()
    pd.testing.assert_series_equal(rows.day, pd.Series([2] * 9, name="day"))
