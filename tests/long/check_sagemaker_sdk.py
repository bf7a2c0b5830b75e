"""The job server under both versions of the SageMaker Python SDK. `make test-sagemaker` installs and runs this."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from job_servers import ROLE, job_server

PRELUDE = f"""
import sys

def only_loopback(event, arguments):
    if event == "socket.getaddrinfo" and arguments[0] != "127.0.0.1":
        raise SystemExit(f"the SDK looked for {{arguments[0]}}")

sys.addaudithook(only_loopback)
role, (model, out) = {ROLE!r}, sys.argv[1:]
"""
VERSION_2 = """
from sagemaker.exceptions import UnexpectedStatusException
from sagemaker.model import Model

def compiled(name, data):
    options = {"input_shape": {"x": [1, 4]}, "output_path": out, "job_name": name, "framework": "onnx"}
    return Model("source-image", data, role).compile("ml_c5", role=role, tags=[{"Key": "a", "Value": "b"}], **options)

good = compiled("good", model)
print(good.model_data, good.image_uri)
try:
    compiled("bad", model + ".old")
except UnexpectedStatusException as error:
    print(error)
"""
VERSION_3 = """
from sagemaker.core import shapes
from sagemaker.core.resources import CompilationJob
from sagemaker.core.utils.exceptions import FailedStatusError

def created(name, data):
    return CompilationJob.create(
        compilation_job_name=name,
        role_arn=role,
        input_config=shapes.InputConfig(s3_uri=data, framework="ONNX", data_input_config='{"x": [1, 4]}'),
        output_config=shapes.OutputConfig(s3_output_location=out, target_device="ml_c5"),
        stopping_condition=shapes.StoppingCondition(max_runtime_in_seconds=900),
    )

stopped, good, bad = created("stopped", model), created("good", model), created("bad", model + ".old")
stopped.stop()
for job in (stopped, good):
    job.wait(poll=1)
assert stopped.compilation_job_status == "STOPPED"
print(good.model_artifacts.s3_model_artifacts, good.inference_image)
try:
    bad.wait(poll=1)
except FailedStatusError as error:
    print(error)
stopped.delete()
assert [job.compilation_job_name for job in CompilationJob.get_all()] == ["good", "bad"]
"""
NO_TELEMETRY = "SchemaVersion: '1.0'\nSageMaker: {PythonSDK: {Modules: {TelemetryOptOut: true}}}\n"


@pytest.mark.parametrize(("version", "script"), [(2, VERSION_2), (3, VERSION_3)], ids=["2", "3"])
def test_only_the_endpoint_changes(version, script, empty_bucket, archive, tmp_path):
    empty_bucket.upload_file(str(archive), "model.tar.gz")
    bucket = f"s3://{empty_bucket.name}"
    (config := tmp_path / "config.yaml").write_text(NO_TELEMETRY)
    python = Path(sys.prefix, f"sagemaker-{version}/bin/python")
    with job_server(tmp_path / "state", "--inference-image=neo-image") as server:
        settings = {"AWS_ENDPOINT_URL_SAGEMAKER": server.url, "SAGEMAKER_USER_CONFIG_OVERRIDE": str(config)}
        command = [python, "-c", PRELUDE + script, f"{bucket}/model.tar.gz", f"{bucket}/out"]
        done = subprocess.run(command, env=os.environ | settings, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    assert f"{bucket}/out/model-ml_c5.tar.gz neo-image" in done.stdout and "S3 object does not exist" in done.stdout
    assert empty_bucket.Object("out/model-ml_c5.tar.gz").content_length
