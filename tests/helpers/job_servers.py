"""A `neo-compile job-server` on loopback, and boto3's client for it."""

import os
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

import boto3
from botocore.config import Config

from commands import COMMAND, wait_for

ROLE = "arn:aws:iam::123456789012:role/compiler"
ENDED = ("COMPLETED", "FAILED", "STOPPED")


def request(name, model, output, framework="ONNX", seconds=900, source=(), **target):
    return {
        "CompilationJobName": name,
        "RoleArn": ROLE,
        "InputConfig": {"S3Uri": str(model), "Framework": framework, **dict(source)},
        "OutputConfig": {"S3OutputLocation": str(output), **(target or {"TargetDevice": "host"})},
        "StoppingCondition": {"MaxRuntimeInSeconds": seconds},
    }


class JobServer:
    def __init__(self, process, url, log):
        self.process, self.url, self._log = process, url, log
        self.client = self.client_with("any", "any")

    def client_with(self, key, secret, token=None):
        config = Config(retries={"total_max_attempts": 1}, proxies={})
        return boto3.Session(key, secret, token, "eu-west-2").client("sagemaker", endpoint_url=self.url, config=config)

    def create(self, *arguments, **options):
        return self.client.create_compilation_job(**request(*arguments, **options))

    def describe(self, name):
        return self.client.describe_compilation_job(CompilationJobName=name)

    def status(self, name):
        return self.describe(name)["CompilationJobStatus"]

    def ended(self, name):
        wait_for(lambda: self.status(name) in ENDED, pause=0.1)
        return self.describe(name)

    @property
    def log(self):
        return Path(self._log.name).read_text()


@contextmanager
def job_server(state, *options, env=None):
    command = [*COMMAND, "job-server", "--state", str(state), "--port=0", *map(str, options)]
    with (
        tempfile.NamedTemporaryFile() as log,
        subprocess.Popen(command, stdout=subprocess.PIPE, stderr=log, text=True, env=os.environ | (env or {})) as child,
    ):
        try:
            url = child.stdout.readline().strip()
            assert url.startswith("http://127.0.0.1:"), Path(log.name).read_text()
            yield JobServer(child, url, log)
        finally:
            child.kill()
