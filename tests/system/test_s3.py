"""S3, and Neo's job files, against moto's server on loopback."""

import json
import re

import botocore.session
import numpy as np
import pytest
from botocore.validate import ParamValidator

from commands import neo, python
from compiler import CompileError, compile_model
from compiler.jobs import storage
from compiler.request.job import Job
from compiler.request.neo_request import REQUEST, Request
from compiler.system import s3
from compiler.system.stopping import Deadline
from s3_servers import faulty_network


@pytest.fixture
def port(s3_port):
    return s3_port


@pytest.fixture
def bucket(empty_bucket, cached, monkeypatch):
    monkeypatch.setattr("botocore.retries.standard.ExponentialBackoff.delay_amount", lambda *_: 0)
    bucket = empty_bucket
    bucket.upload_file(str(cached), "in/my model+1.tar.gz")
    bucket.model, bucket.out = f"s3://{bucket.name}/in/my model+1.tar.gz", f"s3://{bucket.name}/out"
    return bucket


def written(bucket):
    assert not list(bucket.multipart_uploads.all())
    return {item.key: item.get()["Body"].read() for item in bucket.objects.filter(Prefix="out")}


def failure(*arguments, **options):
    with pytest.raises(CompileError) as caught:
        compile_model(*arguments, **options)
    return f"{caught.value.exit_status} {caught.value}"


def test_from_s3_to_s3(bucket, tiny_artifact):
    result = compile_model(bucket.model, f"{bucket.out}/", report=f"{bucket.out}/r.html")
    assert result.artifact == f"{bucket.out}/my model+1-host.tar.gz"
    objects = written(bucket)
    assert objects.pop("out/r.html").startswith(b"<!DOCTYPE") and objects == {
        "out/my model+1-host.tar.gz": tiny_artifact
    }


def test_samples_are_fetched_too(bucket, tmp_path):
    np.savez(tmp_path / "x.npz", x=np.ones((1, 4)))
    bucket.upload_file(str(tmp_path / "x.npz"), "x.npz")
    job = Job.create(bucket.model, sample_inputs=f"s3://{bucket.name}/x.npz")
    assert (
        storage.fetch_inputs(job, tmp_path, Deadline(100)).samples_path.read_bytes()
        == (tmp_path / "x.npz").read_bytes()
    )


def test_each_fault_has_its_own_message(bucket, cached, monkeypatch):
    assert failure(f"{bucket.model}x", bucket.out).startswith("3 InputConfiguration: S3 object does not exist: s3://")
    assert "S3 bucket does not exist: 'nowhere'" in failure("s3://nowhere/m.tar.gz", bucket.out)
    assert "S3 bucket does not exist: 'nowhere'" in failure(cached, "s3://nowhere")
    assert "names no object" in failure(f"s3://{bucket.name}/in/", bucket.out)
    assert "names no bucket" in failure("s3:///m.tar.gz") and "Cannot use gs://" in failure("gs://a/m.tar.gz")
    with monkeypatch.context() as patch:
        patch.setattr(s3, "MAX_UNPACKED_BYTES", 10)
        assert "larger than the limit" in failure(bucket.model, bucket.out)

    denial = {"Effect": "Deny", "Principal": "*", "Action": "s3:*Object", "Resource": f"arn:aws:s3:::{bucket.name}/*"}
    bucket.Policy().put(Policy=json.dumps({"Version": "2012-10-17", "Statement": [denial]}))
    assert re.match("3 .*S3 denied access to .*s3:GetObject", failure(bucket.model, bucket.out))
    assert re.match("3 .*S3 denied access to .*s3:PutObject", failure(cached, bucket.out))
    assert not written(bucket)
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
        monkeypatch.delenv(name)
    assert "There are no AWS credentials" in failure(bucket.model, bucket.out)


def test_a_broken_transfer_leaves_nothing_and_is_tried_again(
    bucket, port, cached, tiny_artifact, tmp_path, monkeypatch
):
    bucket.put_object(Key="large.onnx", Body=(content := bytes(range(256)) * 1000))
    large = f"s3://{bucket.name}/large.onnx"
    with faulty_network(port, monkeypatch, down=5000):
        assert failure(large, bucket.out).startswith(f"1 TransferFailed: The download of {large} broke off")
    with faulty_network(port, monkeypatch, up=5000):
        assert failure(cached, bucket.out).startswith("1 TransferFailed: The upload of s3://")
    with faulty_network(port, monkeypatch, down=5000, stall=True):
        assert failure(large, bucket.out, timeout=0.5).startswith("5 LimitExceeded: TimeOut")
    assert not written(bucket)

    with faulty_network(port, monkeypatch, down=5000, times=2):
        assert storage.fetch_inputs(Job.create(large), tmp_path, Deadline(100)).model.read_bytes() == content
    with faulty_network(port, monkeypatch, up=5000, times=2):
        compile_model(cached, bucket.out)
    assert written(bucket) == {"out/model-host.tar.gz": tiny_artifact}


def test_a_missing_extra_is_named(tmp_path):
    code = """if True:
        import sys
        sys.modules.update(boto3=None, distributed=None)
        from compiler.cli import main
        for command in (["compile", "s3://a/m.onnx"], ["batch", sys.argv[1], "--scheduler", "tcp://127.0.0.1:1"]):
            try:
                main([*command, "--json"])
            except SystemExit as end:
                assert end.code == 3
    """
    (tmp_path / "jobs.json").write_text('[{"model": "m.onnx"}]')
    assert re.findall(r"neo-compile\[(\w+)\]", python(code, tmp_path / "jobs.json")) == ["s3", "dask"]


# Neo's job files


@pytest.fixture(scope="module")
def sagemaker():
    return botocore.session.get_session().get_service_model("sagemaker")


def assert_fits(value, shape):
    """By botocore's validator, and by the patterns, choices and lengths that it leaves to the service."""
    report = ParamValidator().validate(value, shape)
    assert not report.has_errors(), report.generate_report()
    if shape.type_name == "structure":
        for key, member in value.items():
            assert_fits(member, shape.members[key])
    elif shape.type_name == "string" and value:
        assert re.fullmatch(shape.metadata.get("pattern", ".*"), value, re.DOTALL)
        assert value in (shape.enum or [value]) and len(value) <= shape.metadata.get("max", len(value))


def request(model="s3://b/m.tar.gz", **output):
    return {
        "CompilationJobName": "my-job",
        "RoleArn": "arn:aws:iam::123456789012:role/compile",
        "InputConfig": {"S3Uri": model, "DataInputConfig": "{'x': [1, 4]}", "Framework": "ONNX"},
        "OutputConfig": {"S3OutputLocation": "s3://b/out", **(output or {"TargetDevice": "ml_c5"})},
        "StoppingCondition": {"MaxRuntimeInSeconds": 900},
        "Tags": [{"Key": "team", "Value": ""}],
    }


def test_the_request_has_the_service_models_fields(sagemaker):
    def outline(shape):
        if shape.type_name == "structure":
            return {key + "*" * (key in shape.required_members): outline(each) for key, each in shape.members.items()}
        return (
            [outline(shape.member)] if shape.type_name == "list" else {"string": str, "integer": int}[shape.type_name]
        )

    assert outline(sagemaker.operation_model("CreateCompilationJob").input_shape) == REQUEST


def test_a_request_in_and_a_description_out(bucket, sagemaker, tmp_path):
    platform = {"Os": "LINUX", "Arch": "X86_64"}
    given = request(bucket.model, S3OutputLocation=bucket.out, TargetPlatform=platform, KmsKeyId="alias/models")
    assert_fits(given, sagemaker.operation_model("CreateCompilationJob").input_shape)
    (tmp_path / "job.json").write_text(json.dumps(given, indent=2), "utf-16", newline="\r\n")
    done = neo("compile", "--cli-input-json", "file://job.json", "--no-verify", cwd=tmp_path)
    response, shape = json.loads(done.stdout), sagemaker.operation_model("DescribeCompilationJob").output_shape
    assert_fits(response, shape)
    assert (done.returncode, response["CompilationJobStatus"], response["FailureReason"]) == (0, "COMPLETED", "")
    assert response["ModelArtifacts"] == {"S3ModelArtifacts": f"{bucket.out}/my model+1-LINUX_X86_64.tar.gz"}
    assert response["InputConfig"] == given["InputConfig"] and ":123456789012:" in response["CompilationJobArn"]
    assert json.loads(response["DerivedInformation"]["DerivedDataInputConfig"]) == {"x": [1, 4]}
    assert bucket.Object("out/my model+1-LINUX_X86_64.tar.gz").ssekms_key_id == "alias/models"


def test_max_runtime_is_honoured(sagemaker, archive, tmp_path):
    (tmp_path / "onnx.py").write_text("import time; time.sleep(600)")
    given = json.dumps(request() | {"StoppingCondition": {"MaxRuntimeInSeconds": 1}})
    done = neo("compile", archive, "-o", tmp_path, "--cli-input-json", given, env={"PYTHONPATH": str(tmp_path)})
    assert_fits(response := json.loads(done.stdout), sagemaker.operation_model("DescribeCompilationJob").output_shape)
    assert (done.returncode, response["CompilationJobStatus"]) == (5, "FAILED")
    assert re.search("TimeOut.* after 1 s", response["FailureReason"])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"RoleArn": None}, "RoleArn is missing"),
        ({"InputConfigs": {}}, r"InputConfigs is not a field \(did you mean InputConfig\?"),
        ({"InputConfig": None, "ModelPackageVersionArn": "arn"}, "only SageMaker can look up"),
        ({"CompilationJobName": "my job"}, "up to 63 letters"),
        ({"StoppingCondition": {"MaxRuntimeInSeconds": 0}}, "MaxRuntimeInSeconds must be a whole number from 1"),
        ({"Tags": [{"Key": 5, "Value": ""}]}, r"Tags\[0\].Key must be text"),
        (request(TargetDevice="ml_c5", TargetPlatform={"Os": "LINUX", "Arch": "X86"}), "exactly one of"),
    ],
)
def test_bad_requests(change, message):
    with pytest.raises(CompileError, match=message):
        Request(json.dumps(request() | change))


def test_addresses_and_platforms():
    platform = {"Accelerator": "MALI", "Arch": "ARM64", "Os": "LINUX"}
    for host in ("my.bucket.s3.eu-west-1.amazonaws.com", "s3-us-west-2.amazonaws.com/my.bucket"):
        job = Job.create(**Request(json.dumps(request(f"https://{host}/a%20b.tgz", TargetPlatform=platform))).options())
        assert (job.model, job.artifact) == ("s3://my.bucket/a b.tgz", "s3://b/out/a b-LINUX_ARM64_MALI.tar.gz")


def test_replacing_another_models_artifact_is_noted(bucket, compiled):
    bucket.upload_file(str(compiled.artifact), "out/my model+1-host.tar.gz")
    (note,) = compile_model(bucket.model, bucket.out).notes
    assert "replaced the artifact of another model" in note
    assert not compile_model(bucket.model, bucket.out).notes


def test_each_upload_has_its_content_type(bucket, tmp_path):
    (jobs := tmp_path / "jobs.json").write_text(json.dumps([{"model": bucket.model, "report": "report"}]))
    assert neo("batch", jobs, "-o", bucket.out, "--junit", f"{bucket.out}/junit").returncode == 0
    assert {key: bucket.Object(key).content_type for key in written(bucket)} == {
        "out/junit": "application/xml",
        "out/my model+1-host.tar.gz": "application/gzip",
        "out/report": "text/html; charset=utf-8",
    }
