"""Many jobs from several boto3 clients through one job server, between buckets on loopback.

It checks how each job ends, and prints the server's memory and how long Describe takes while jobs compile.
"""

import argparse
import io
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import boto3
import numpy as np
import psutil
from botocore.config import Config
from onnx import TensorProto, helper, numpy_helper

from compiler.runtime import Model
from predict_s3 import BUCKET, s3_server

CLIENTS = 8
POLL_SECONDS = 0.25
# For each kind of job, how it must end and what its reason must say.
KINDS = {
    "good": ("COMPLETED", ""),
    "damaged": ("FAILED", "ClientError"),
    "repeated": ("COMPLETED", ""),
    "absent": ("FAILED", "S3 object does not exist"),
    "misshapen": ("FAILED", "ClientError"),
    "stopped": ("STOPPED", ""),
}


def scaling(factor):
    x, y = (helper.make_tensor_value_info(name, TensorProto.FLOAT, [1, 4]) for name in "xy")
    weights = [numpy_helper.from_array(np.float32(factor), "factor")]
    graph = helper.make_graph([helper.make_node("Mul", ["x", "factor"], ["y"])], "scaling", [x], [y], weights)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=9).SerializeToString()


class Client:
    """Takes one job at a time from its creation to its end."""

    def __init__(self, url, folder):
        session = boto3.Session()
        self.jobs = session.client("sagemaker", endpoint_url=url, config=Config(retries={"total_max_attempts": 1}))
        self.s3 = session.client("s3")
        self.folder = folder
        self.describe_seconds = []

    def create(self, name, kind):
        source = {"S3Uri": f"s3://{BUCKET}/{name}.onnx", "Framework": "ONNX"}
        if kind == "misshapen":
            source["DataInputConfig"] = '{"z": [1, 4]}'
        self.jobs.create_compilation_job(
            CompilationJobName=name,
            RoleArn="arn:aws:iam::123456789012:role/compiler",
            InputConfig=source,
            OutputConfig={"S3OutputLocation": f"s3://{BUCKET}/out", "TargetDevice": "host"},
            StoppingCondition={"MaxRuntimeInSeconds": 900},
        )

    def describe(self, name):
        time.sleep(POLL_SECONDS)
        start = time.perf_counter()
        job = self.jobs.describe_compilation_job(CompilationJobName=name)
        self.describe_seconds.append(time.perf_counter() - start)
        return job

    def run(self, number):
        kind = list(KINDS)[number % len(KINDS)]
        name, factor = f"{kind}-{number}", 2 if kind == "repeated" else number
        if kind != "absent":
            content = scaling(factor)[: 40 if kind == "damaged" else None]
            self.s3.upload_fileobj(io.BytesIO(content), BUCKET, f"{name}.onnx")
        self.create(name, kind)
        while (job := self.describe(name))["CompilationJobStatus"] in ("STARTING", "INPROGRESS", "STOPPING"):
            if kind == "stopped" and job["CompilationJobStatus"] == "INPROGRESS":
                self.jobs.stop_compilation_job(CompilationJobName=name)
        status, reason = KINDS[kind]
        assert job["CompilationJobStatus"] == status and reason in job["FailureReason"], job
        if status == "COMPLETED":
            self.s3.download_file(BUCKET, f"out/{name}-host.tar.gz", path := str(self.folder / f"{name}.tar.gz"))
            with Model(path, threads=1) as model:
                assert model.run(np.ones((1, 4), "f4"))[0].tolist() == [[factor] * 4]
        return status


def load(url, server, count, folder):
    clients = [Client(url, folder) for _ in range(CLIENTS)]
    ends, memory = [], []

    def work(place):
        for number in range(place, count, CLIENTS):
            ends.append(clients[place].run(number))
            memory.append(server.memory_info().rss >> 20)

    start = time.perf_counter()
    with ThreadPoolExecutor(CLIENTS) as pool:
        list(pool.map(work, range(CLIENTS)))
    times = np.array([seconds for client in clients for seconds in client.describe_seconds[1:]]) * 1000
    quarters = [f"{statistics.median(part):.0f}" for part in np.array_split(memory, 4)]
    print(f"{count} jobs in {time.perf_counter() - start:.0f} s, each ending as it should: {dict(Counter(ends))}")
    print(f"The server's memory in each quarter of them: {', '.join(quarters)} MiB, with {server.num_fds()} files open")
    median, slow = np.percentile(times, [50, 99])
    print(f"Describe, {len(times):,} times: median {median:.1f} ms, 99% {slow:.1f} ms, slowest {times.max():.1f} ms")
    assert not server.children()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, default=200)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch, s3_server(None, Path(scratch)):
        os.environ["NEO_CACHE_DIR"] = f"{scratch}/cache"
        command = [sys.executable, "-m", "compiler", "job-server", "--state", f"{scratch}/state", "--port=0"]
        with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True) as server:
            try:
                load(server.stdout.readline().strip(), psutil.Process(server.pid), options.jobs, Path(scratch))
            finally:
                server.terminate()


if __name__ == "__main__":
    main()
