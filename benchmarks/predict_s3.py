"""`neo-compile predict` from and to an S3 server on loopback, beside the same run on the local disk.

The server is moto's, or MinIO's with --minio. It shares the machine, so its work counts against the S3 runs.
"""

import argparse
import os
import shutil
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import boto3
import pyarrow.parquet as pq
from pyarrow import fs

import forest_models
from compiler import compile_model
from models import FOLDER
from predict import measure, write_rows

KEY = "benchmark"
BUCKET = "tables"


def is_listening(port):
    with socket.socket() as client:
        return client.connect_ex(("127.0.0.1", port)) == 0


def use_server(address):
    settings = {"ACCESS_KEY_ID": KEY, "SECRET_ACCESS_KEY": KEY, "DEFAULT_REGION": "us-east-1"}
    settings |= {"ENDPOINT_URL": address, "EC2_METADATA_DISABLED": "true"}
    os.environ.update({f"AWS_{name}": value for name, value in settings.items()}, no_proxy="127.0.0.1")


@contextmanager
def s3_server(minio, folder):
    """Points this process and its children at the server, and gives a bucket."""
    with socket.create_server(("127.0.0.1", 0)) as spare:
        port = spare.getsockname()[1]
    command = [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(port)]
    if minio:
        command = [minio, "server", "--quiet", "--address", f"127.0.0.1:{port}", folder / "minio"]
    settings = {"ROOT_USER": KEY, "ROOT_PASSWORD": KEY, "UPDATE": "off", "BROWSER": "off", "CALLHOME_ENABLE": "off"}
    environment = os.environ | {f"MINIO_{name}": value for name, value in settings.items()}
    with subprocess.Popen(command, env=environment, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server:
        try:
            while server.poll() is None and not is_listening(port):
                time.sleep(0.1)
            use_server(f"http://127.0.0.1:{port}")
            yield boto3.resource("s3").create_bucket(Bucket=BUCKET)
        finally:
            server.kill()


def upload_rows(rows, file_rows, folder, bucket):
    """In several files, as an export is."""
    write_rows(whole := folder / "whole.parquet", rows)
    (tables := folder / "rows").mkdir()
    for number, batch in enumerate(pq.ParquetFile(whole).iter_batches(file_rows)):
        with pq.ParquetWriter(path := tables / f"{number:04}.parquet", batch.schema) as writer:
            writer.write_batch(batch)
        bucket.upload_file(str(path), f"{rows}/{path.name}")
    whole.unlink()
    return tables


def race(artifact, rows, options, folder, bucket):
    tables = upload_rows(rows, options.file_rows, folder, bucket)
    store = fs.S3FileSystem(endpoint_override=os.environ["AWS_ENDPOINT_URL"], region="us-east-1")
    command = [sys.executable, "-m", "compiler", "predict", "--keep=id"]
    remote = [*command, f"s3://{BUCKET}/model.tar.gz", f"s3://{BUCKET}/{rows}/"]
    results = []
    for _ in range(options.rounds):
        sides = [measure([*command, artifact, tables, "-o", folder / "scores"])]
        expected = pq.read_table(folder / "scores")
        shutil.rmtree(folder / "scores")
        for form in ([], ["--parts"]):
            sides.append(measure([*remote, *form, "-o", f"s3://{BUCKET}/scores"]))
            assert pq.read_table(f"{BUCKET}/scores", filesystem=store) == expected
            bucket.objects.filter(Prefix="scores").delete()
        results.append(sides)
    cells = []
    for place, side in enumerate(zip(*results, strict=True)):
        ratio = statistics.median(sides[place][0] / sides[0][0] for sides in results)
        seconds = f"{statistics.median(seconds for seconds, _ in side):.1f} s"
        cells.append(f"{seconds}{f' (**{ratio:.2f}**)' * bool(place)}, {max(peak for _, peak in side) >> 20:,} MiB")
    return f"| {rows:,} | {' | '.join(cells)} |"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=[1_000_000, 10_000_000])
    parser.add_argument("--file-rows", type=int, default=1 << 20)
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--minio", metavar="PROGRAM", help="such as conda-forge's minio-server")
    options = parser.parse_args()
    artifact = compile_model(forest_models.model_file("shallow"), FOLDER / "compiled").artifact
    with tempfile.TemporaryDirectory(dir=FOLDER) as scratch, s3_server(options.minio, Path(scratch)) as bucket:
        bucket.upload_file(str(artifact), "model.tar.gz")
        print(f"| Rows | Local | S3 | S3, with `--parts` |\n{'|---' * 4}|")
        for rows in options.rows:
            with tempfile.TemporaryDirectory(dir=scratch) as folder:
                print(race(artifact, rows, options, Path(folder), bucket), flush=True)


if __name__ == "__main__":
    main()
