import os
import shutil
import uuid
from contextlib import closing

import boto3
import onnx
import pytest
from hypothesis import HealthCheck, Phase, settings

from clusters import Dask
from commands import pack
from compiler import compile_model
from compiler.importer.tvm_startup import load_tvm
from compiler.system import timing
from graphs import classifier, tiny
from s3_servers import aws_environment, s3_server
from sidecars import Shared

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
for name in ("FRAMEWORK", "INPUT_SHAPE", "TARGET_DEVICE", "COMPILER_OPTIONS", "SOURCE_DATE_EPOCH", "TVM_NUM_THREADS"):
    os.environ.pop(name, None)
for name in [
    name for name in os.environ if name.startswith(("AWS_", "ODPS_", "ALIBABA_", "DASK_", "GITHUB_STEP", "NEO_LOG"))
]:
    del os.environ[name]
os.environ.update(NEO_CACHE_SIZE="0", NEO_CACHE_DIR=os.devnull)  # a test that wants a cache asks for one below
os.environ.update(AWS_EC2_METADATA_DISABLED="true", AWS_CONFIG_FILE=os.devnull, AWS_SHARED_CREDENTIALS_FILE=os.devnull)
load_tvm()
timing.LATENCY_SECONDS = 0  # hundreds of tests compile in this process, and none needs the timing

settings.register_profile(
    "seeded", derandomize=True, deadline=None, suppress_health_check=list(HealthCheck), phases=[Phase.generate]
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--seeds", type=int, default=1, help="how many seeds each property test of the kernels takes")


def pytest_generate_tests(metafunc):
    if "seed" in metafunc.fixturenames:
        metafunc.parametrize("seed", range(metafunc.config.getoption("seeds")))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.skipped and os.environ.get("CI") and not item.get_closest_marker("shared_cases"):
        report.outcome, report.longrepr = "failed", f"A skip is a failure in CI: {report.longrepr}"
    return report


@pytest.fixture(scope="session")
def tiny_bytes():
    return tiny().SerializeToString()


@pytest.fixture
def archive(tmp_path, tiny_bytes):
    return pack(tmp_path / "model.tar.gz", {"model.onnx": tiny_bytes})


@pytest.fixture(scope="session")
def compiled(tmp_path_factory):
    """The result of compiling `graphs.classifier()`."""
    folder = tmp_path_factory.mktemp("classifier")
    onnx.save(classifier(), folder / "classifier.onnx")
    return compile_model(folder / "classifier.onnx", folder)


@pytest.fixture
def shared(tmp_path):
    yield (shared := Shared(tmp_path))
    for process in shared.processes:
        process.kill()
        process.wait()


@pytest.fixture(scope="session")
def s3_port():
    with s3_server() as port:
        yield port


@pytest.fixture
def empty_bucket(s3_port, monkeypatch):
    for name, value in aws_environment(s3_port).items():
        monkeypatch.setenv(name, value)
    return boto3.Session().resource("s3").create_bucket(Bucket=f"b{uuid.uuid4().hex}")


@pytest.fixture
def dask(tmp_path):
    with closing(Dask(tmp_path)) as cluster:
        yield cluster


def _use_cache(patch, folder):
    patch.setenv("NEO_CACHE_DIR", str(folder))
    patch.delenv("NEO_CACHE_SIZE")
    return folder


@pytest.fixture
def cache(tmp_path_factory, monkeypatch):
    """Turns the cache on, in an empty folder of the test's own."""
    return _use_cache(monkeypatch, tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session")
def _built_once(tmp_path_factory, tiny_bytes):
    folder = tmp_path_factory.mktemp("built")
    with pytest.MonkeyPatch.context() as patch:
        _use_cache(patch, folder / "cache")
        assert not compile_model(pack(folder / "model.tar.gz", {"model.onnx": tiny_bytes}), folder).cached
    return folder


@pytest.fixture
def cached(_built_once, cache, tmp_path):
    """The archive of `graphs.tiny()`, already in the cache, for tests of what happens after a build."""
    shutil.copytree(_built_once / "cache", cache, dirs_exist_ok=True)
    return shutil.copy(_built_once / "model.tar.gz", tmp_path / "model.tar.gz")


@pytest.fixture
def tiny_artifact(_built_once):
    """The bytes that `cached` compiles to."""
    return (_built_once / "model-host.tar.gz").read_bytes()
