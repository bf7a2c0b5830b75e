"""Real jobs in the image, started as an engine would start it. `make test-image` builds it first."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import psutil
import pytest
import yaml

from commands import pack
from compiler.runtime import Model
from graphs import assert_same, classifier, reference
from servers import place

ROOT = Path(__file__).parents[2]
# Process 1 of its own namespace, with no network, a read-only root, and an empty /tmp.
START = """
root=$1 shared=$2 user=$3 && shift 3
mount --bind "$root" "$root" && mount -o remount,bind,ro "$root"
mount -t proc proc "$root/proc" && mount --rbind /dev "$root/dev" && mount -t tmpfs none "$root/tmp"
mount --bind "$shared" "$root/compiler" && mount --bind "$shared" "$root/opt/ml/model"
exec chroot --userspec "$user" "$root" env -i -C /compiler "$@"
"""


def buildah(*arguments):
    folder = Path(os.environ.get("NEO_IMAGE_FOLDER", ROOT / "build/image")).absolute()
    command = ["buildah", "--storage-driver", "vfs", "--root", folder / "storage", "--runroot", folder / "run"]
    return subprocess.run([*command, *arguments], check=True, capture_output=True, text=True).stdout.strip()


@pytest.fixture(scope="module")
def image():
    container = buildah("from", "--pull-never", "neo-compile")
    yield Path(buildah("mount", container)), json.loads(buildah("inspect", container))["OCIv1"]["config"]
    buildah("rm", container)


@pytest.fixture
def start(image, tmp_path):
    root, config = image
    (shared := tmp_path / "compiler").mkdir()
    shared.chmod(0o1777)

    def start(*arguments, env=()):
        command = [*config["Env"], *env, *config["Entrypoint"], *(arguments or config["Cmd"])]
        isolated = ["unshare", "--mount", "--net", "--pid", "--kill-child", "sh", "-ec", START, "sh"]
        return subprocess.Popen([*isolated, root, shared, config["User"], *command], stderr=subprocess.PIPE, text=True)

    return start


def producer(name):
    """The producer's script in a deployment example."""
    example = yaml.safe_load((ROOT / "examples/deploy" / name).read_text())
    services = example.get("services") or {
        each["name"]: each for each in example["spec"]["template"]["spec"]["containers"]
    }
    return services["producer"]["command"][-1]


@pytest.mark.parametrize(("example", "target"), [("compose.yaml", "host"), ("kubernetes-job.yaml", "rasp5")])
def test_the_default_command_serves_each_examples_producer(start, tmp_path, example, target):
    pack(tmp_path / "model.tar.gz", {"model.onnx": classifier().SerializeToString()})
    with start(env=[f"TARGET_DEVICE={target}"]) as sidecar:
        assert "Waiting" in sidecar.stderr.readline()
        script = producer(example).replace("/models", str(tmp_path))
        subprocess.run(["sh", "-ec", script], cwd=tmp_path / "compiler", check=True, timeout=900)
        print(sidecar.stderr.read())
    artifact = tmp_path / f"model-{target}.tar.gz"
    assert sidecar.returncode == 0 and artifact.exists()
    assert (tmp_path / "compiler/COMPILATION_COMPLETE").stat().st_uid == 10001
    if target == "host":
        inputs = {"image": np.ones((2, 3, 12, 12), np.float32)}
        assert_same("ab", Model(artifact).run(inputs), reference(classifier(), inputs))


@pytest.mark.parametrize("target", ["ml_c5", "rasp5"])
def test_the_linker_builds_nothing_but_the_model(image, start, tmp_path, target):
    (tmp_path / "compiler/m.onnx").write_bytes(classifier().SerializeToString())
    with start("compile", "m.onnx", "--target", target, env=["TMPDIR=/compiler"]) as job:
        print(job.stderr.read())
    caches = tmp_path / "compiler/zig-cache-10001", image[0] / "opt/neo/zig-cache"
    built, shipped = ({path.relative_to(cache) for path in cache.glob("*/o/*")} for cache in caches)
    assert job.returncode == 0 and shipped and built == shipped


# Run in the container's own network, whose loopback starts switched off.
CLIENT = """
import fcntl, http.client, socket, struct
fcntl.ioctl(socket.socket(), 0x8914, struct.pack("16sH22x", b"lo", 1))  # SIOCSIFFLAGS, IFF_UP
connection = http.client.HTTPConnection("127.0.0.1", 8080)
connection.request("POST", "/invocations", "1,2,3,4", {"Content-Type": "text/csv"})
print(connection.getresponse().read().decode())
"""


def test_it_serves_as_sagemaker_starts_it(image, start, tmp_path):
    assert image[1]["Labels"]["com.amazonaws.sagemaker.capabilities.multi-models"] == "true"
    for file in (place(tmp_path, "double") / "double").iterdir():
        shutil.copy(file, tmp_path / "compiler")
    with start("serve") as container:
        try:
            assert "from /opt/ml/model at http://0.0.0.0:8080" in container.stderr.readline()
            (server,) = psutil.Process(container.pid).children()
            client = ["nsenter", f"--net=/proc/{server.pid}/ns/net", sys.executable, "-c", CLIENT]
            assert subprocess.check_output(client, text=True, timeout=300) == "2.0,4.0,6.0,8.0\n"
            server.terminate()
            assert container.wait(300) == 0
        finally:
            container.kill()


def test_it_holds_no_compiler_or_gpu_library(image):
    assert not list(image[0].glob("usr/bin/*gcc*")) and not list(image[0].glob("opt/neo/lib/*/*/nvidia/cudnn"))
    assert not (image[0] / "source").exists()
