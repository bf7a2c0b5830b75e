"""The job server, through the real boto3. `make test-sagemaker` drives it with the SageMaker SDK."""

import http.client
import json
import os
import sqlite3
from contextlib import closing
from datetime import UTC, datetime, timedelta

import joblib
import pytest
from botocore.auth import SigV4Auth
from botocore.awsrequest import AWSRequest
from botocore.credentials import Credentials
from botocore.exceptions import ClientError
from botocore.validate import ParamValidator

from commands import assert_nothing_left, library_that, neo, processes_under, wait_for
from job_servers import job_server, request

KEY, SECRET = "builder", "a secret of the tests"


def refusal(call, *arguments, **options):
    with pytest.raises(ClientError) as caught:
        call(*arguments, **options)
    return "{Code}: {Message}".format_map(caught.value.response["Error"])


def post(server, operation, body, **headers):
    """What boto3 would not send."""
    with closing(http.client.HTTPConnection(server.url.removeprefix("http://"))) as connection:
        connection.request("POST", "/", body, {"X-Amz-Target": f"SageMaker.{operation}", **headers})
        reply = connection.getresponse()
        return reply.status, json.loads(reply.read()).get("__type")


@pytest.fixture
def stuck(tmp_path):
    """An environment whose compiles never end, and the folder of their files."""
    (temp := tmp_path / "temp").mkdir()
    return library_that("import time; time.sleep(600)", tmp_path / "library") | {"TMPDIR": str(temp)}, temp


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """Its root is empty, so each job fails at once."""
    root = tmp_path_factory.mktemp("root")
    with job_server(tmp_path_factory.mktemp("state"), "--root", root) as running:
        running.root = root
        yield running


def test_jobs_from_s3_to_s3(empty_bucket, cached, tiny_artifact, tmp_path):
    empty_bucket.upload_file(str(cached), "in/model.tar.gz")
    model, out = f"s3://{empty_bucket.name}/in/model.tar.gz", f"s3://{empty_bucket.name}/out/"
    with job_server(tmp_path / "state", "--inference-image", "registry.example/neo") as server:
        arn = server.create("good", model, out)["CompilationJobArn"]
        server.create("absent", f"{model}.old", out)
        server.create("shapeless", model, out, source={"DataInputConfig": "{oops"})
        assert arn == "arn:aws:sagemaker:eu-west-2:123456789012:compilation-job/good"
        good = server.ended("good")
        assert "ClientError: InputConfiguration: S3 object does not exist" in server.ended("absent")["FailureReason"]
        assert "not valid JSON" in server.ended("shapeless")["FailureReason"]
        assert "ResourceInUse" in refusal(server.create, "good", model, out)
        assert "since it is COMPLETED" in refusal(server.client.stop_compilation_job, CompilationJobName="good")
        assert "only if the server has --root" in refusal(server.create, "local", cached, out)
        server.client.delete_compilation_job(CompilationJobName="good")
        with pytest.raises(server.client.exceptions.ResourceNotFound):
            server.describe("good")

    del good["ResponseMetadata"]
    shape = server.client.meta.service_model.operation_model("DescribeCompilationJob").output_shape
    assert not ParamValidator().validate(good, shape).has_errors()
    assert good["CreationTime"] <= good["CompilationStartTime"] <= good["CompilationEndTime"] <= datetime.now(UTC)
    assert (good["CompilationJobStatus"], good["InferenceImage"]) == ("COMPLETED", "registry.example/neo")
    assert good["ModelArtifacts"]["S3ModelArtifacts"] == f"{out}model-host.tar.gz"
    stored = empty_bucket.Object("out/model-host.tar.gz").get()
    assert (stored["Body"].read(), stored["ContentType"]) == (tiny_artifact, "application/gzip")


def test_listing_pages_filters_and_orders(server):
    names = [f"listed-{number * 7 % 23:02}" for number in range(23)]
    for name in names:
        server.create(name, "absent.tar.gz", "out", TargetPlatform={"Os": "LINUX", "Arch": "ARM64"})
    times = [server.ended(name)["CreationTime"] for name in names]

    def listed(**query):
        pages = server.client.get_paginator("list_compilation_jobs").paginate(
            NameContains="listed", PaginationConfig={"PageSize": 5}, **query
        )
        return list(pages.search("CompilationJobSummaries[].CompilationJobName"))

    assert listed() == listed(SortBy="Status") == listed(StatusEquals="FAILED") == names
    assert listed(SortBy="Name", SortOrder="Descending") == sorted(names, reverse=True)
    assert listed(CreationTimeAfter=times[3], CreationTimeBefore=times[9]) == names[4:9]
    assert listed(StatusEquals="COMPLETED") == listed(LastModifiedTimeBefore=times[0] - timedelta(1)) == []

    first = server.client.list_compilation_jobs(NameContains="listed", MaxResults=2)
    assert first["CompilationJobSummaries"][0]["CompilationTargetPlatformArch"] == "ARM64"
    server.client.delete_compilation_job(CompilationJobName=names[1])
    second = server.client.list_compilation_jobs(NameContains="listed", NextToken=first["NextToken"])
    assert second["CompilationJobSummaries"][0]["CompilationJobName"] == names[2]
    for query in ({"NextToken": "x"}, {"NextToken": first["NextToken"], "SortBy": "Name"}, {"MaxResults": 500}):
        assert refusal(server.client.list_compilation_jobs, **query).startswith("ValidationException")


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"name": "no spaces"}, "CompilationJobName must match"),
        ({"name": "a" * 64}, "must be at most 63"),
        ({"framework": "ONXX"}, "Did you mean onnx"),
        ({"TargetDevice": "ml_inf1"}, "Neuron"),
        ({"TargetDevice": "host", "TargetPlatform": {"Os": "LINUX", "Arch": "X86"}}, "exactly one of"),
        ({"model": "https://example.com/model.tar.gz"}, "Cannot use https://"),
        ({"model": "../model.tar.gz"}, "leads outside"),
        ({"output": "/"}, "leads outside"),
        ({"source": {"DataInputConfig": " @shape.json"}}, "not the name of a file"),
        ({"TargetDevice": "host", "CompilerOptions": "@options.json"}, "not the name of a file"),
    ],
)
def test_an_invalid_request_makes_no_job(server, change, cause):
    said = refusal(server.create, **{"name": "invalid", "model": "m.tar.gz", "output": "out"} | change)
    assert said.startswith("ValidationException") and cause in said
    assert "ResourceNotFound" in refusal(server.describe, "invalid")


def test_what_boto3_would_not_send(server):
    valid = request("raw", "m.tar.gz", "out")
    for change in ({"TrustModel": True}, {"RoleArn": None}, {"Tags": "x"}, {"CompilationJobName": "\ud800"}):
        assert post(server, "CreateCompilationJob", json.dumps(valid | change)) == (400, "ValidationException")
    assert post(server, "ListCompilationJobs", '{"CreationTimeAfter": NaN}') == (400, "ValidationException")
    assert post(server, "ListCompilationJobs", "[" * 5000) == (400, "SerializationException")
    assert post(server, "ListCompilationJobs", " " * 200_000) == (413, "ValidationException")
    assert post(server, "CreateTrainingJob", "{}") == (400, "UnknownOperationException")
    for header in ({"Host": "elsewhere.example"}, {"Origin": "https://elsewhere.example"}):
        assert post(server, "ListCompilationJobs", "{}", **header) == (403, "AccessDeniedException")
    assert post(server, "ListCompilationJobs", "{}") == (200, None)


def test_no_link_leads_out_of_the_root(server, tmp_path):
    (server.root / "link").symlink_to(tmp_path)
    for places in (("link/model.tar.gz", "out"), ("model.tar.gz", "link/out")):
        assert "leads outside" in refusal(server.create, "linked", *places)


def test_a_client_cannot_trust_a_model(server):
    joblib.dump(os.getpid, server.root / "model.joblib")
    server.create("code", "model.joblib", "out", "SKLEARN")
    server.create("asking", "model.joblib", "out", "SKLEARN", TargetDevice="host", CompilerOptions='{"trust_model": 1}')
    assert "--trust-model" in server.ended("code")["FailureReason"]
    assert server.ended("asking")["CompilationJobStatus"] == "FAILED"


def test_a_client_cannot_raise_the_time_limit(archive, stuck, tmp_path):
    with job_server(tmp_path / "state", "--root", tmp_path, "--timeout=1", env=stuck[0]) as server:
        server.create("slow", archive, "out", seconds=3600)
        assert "TimeOut" in (reason := server.ended("slow")["FailureReason"]) and "after 1 s" in reason


def test_stopping_a_full_queue_and_a_restart_after_a_kill(cached, stuck, tiny_artifact, tmp_path):
    env, temp = stuck
    options = (tmp_path / "state", "--root", tmp_path, "--workers=1", "--max-queue=2")
    with job_server(*options, "--no-cache", env=env) as server:
        server.create("running", cached, "a")
        wait_for(lambda: processes_under(temp) or os.listdir(temp))
        for name in ("waiting", "next"):
            server.create(name, cached, name)
        assert "ResourceLimitExceeded" in refusal(server.create, "too-many", cached, "b")
        assert "Stop it" in refusal(server.client.delete_compilation_job, CompilationJobName="running")
        assert "Another job server" in neo("job-server", "--state", options[0], "--port=0").stderr

        server.client.stop_compilation_job(CompilationJobName="waiting")
        assert server.status("waiting") == "STOPPED"
        before = wait_for(lambda: processes_under(temp))
        server.client.stop_compilation_job(CompilationJobName="running")
        assert server.ended("running")["CompilationJobStatus"] == "STOPPED"
        assert not any(process.is_running() for process in before)
        wait_for(lambda: processes_under(temp))
        server.create("last", cached, "last")
    wait_for(lambda: not processes_under(temp))

    with job_server(*options) as server:
        ends = [server.ended(name)["CompilationJobStatus"] for name in ("running", "waiting", "next", "last")]
    assert ends == ["STOPPED", "STOPPED", "COMPLETED", "COMPLETED"]
    assert (tmp_path / "next/model-host.tar.gz").read_bytes() == tiny_artifact and not (tmp_path / "a").exists()


def test_sigterm_leaves_a_running_job_for_the_next_server(archive, stuck, tmp_path):
    env, temp = stuck
    with job_server(tmp_path / "state", "--root", tmp_path, env=env) as server:
        server.create("job", archive, "out")
        wait_for(lambda: processes_under(temp))
        server.process.terminate()
        assert server.process.wait() == 0
    assert_nothing_left(temp)
    with closing(sqlite3.connect(tmp_path / "state/jobs.sqlite")) as jobs:
        assert jobs.execute("SELECT status FROM jobs").fetchall() == [("INPROGRESS",)]
        jobs.execute("PRAGMA user_version = 2")
    assert "A later neo-compile" in neo("job-server", "--state", tmp_path / "state", "--port=0").stderr


def test_signatures(tmp_path):
    (keys := tmp_path / "keys").write_text(f"# The build farm\r\n{KEY}:{SECRET}\r\n", "utf-8-sig")
    with job_server(tmp_path / "state", "--key-file", keys) as server:
        for token in (None, "a session's token"):
            assert server.client_with(KEY, SECRET, token).list_compilation_jobs()["CompilationJobSummaries"] == []
        assert "InvalidSignature" in refusal(server.client_with(KEY, "a guess").list_compilation_jobs)
        assert "UnrecognizedClient" in refusal(server.client_with("other", SECRET).list_compilation_jobs)
        assert post(server, "ListCompilationJobs", "{}") == (403, "MissingAuthenticationTokenException")

        signed = AWSRequest("POST", server.url, {"X-Amz-Target": "SageMaker.ListCompilationJobs"}, b"{}")
        SigV4Auth(Credentials(KEY, SECRET), "sagemaker", "us-east-1").add_auth(signed)
        headers = {name: signed.headers[name] for name in ("Authorization", "X-Amz-Date")}
        assert post(server, "ListCompilationJobs", "{}", **headers) == (200, None)
        assert post(server, "ListCompilationJobs", "{ }", **headers) == (403, "InvalidSignatureException")
        assert post(server, "StopCompilationJob", "{}", **headers) == (403, "InvalidSignatureException")
        stale = headers | {"X-Amz-Date": "20200101T000000Z"}
        assert post(server, "ListCompilationJobs", "{}", **stale) == (400, "InvalidSignatureException")
        assert SECRET not in server.log
    keys.write_text(f"{KEY}:short")
    done = neo("job-server", "--state", tmp_path / "state", "--key-file", keys, "--port=0")
    assert done.returncode == 3 and "Line 1" in done.stderr and "short" not in done.stderr


def test_any_other_address_needs_a_key(tmp_path):
    done = neo("job-server", "--state", tmp_path, "--host=0.0.0.0", "--port=0")
    assert done.returncode == 3 and "needs --key-file" in done.stderr


def test_on_a_cluster_that_stops_a_job_and_starts_again(cached, stuck, dask, tiny_artifact, tmp_path):
    env, temp = stuck
    address = dask.scheduler()
    dask.worker(1, **env, NEO_CACHE_SIZE="0")
    with job_server(tmp_path / "state", "--root", tmp_path, "--scheduler", address) as server:
        server.create("stopped", cached, "out")
        wait_for(lambda: processes_under(temp))
        server.client.stop_compilation_job(CompilationJobName="stopped")
        assert server.ended("stopped")["CompilationJobStatus"] == "STOPPED"
        wait_for(lambda: not processes_under(temp))

        server.create("lost", cached, "out")
        wait_for(lambda: processes_under(temp))
        dask.close()
        assert "ServerError: ClusterFailed" in server.ended("lost")["FailureReason"]
        dask.scheduler(address.rpartition(":")[2])
        dask.worker(1)
        server.create("built", cached, "out")
        assert server.ended("built")["CompilationJobStatus"] == "COMPLETED"
    assert (tmp_path / "out/model-host.tar.gz").read_bytes() == tiny_artifact
