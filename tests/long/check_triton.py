"""Exported models in the real Triton server of nvidia-pytriton. `make test-triton` runs this in that environment.

NEO_PYTHON is the Python that has neo-compile, which this one lacks.
"""

import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import sysconfig
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from tritonclient import grpc, http
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

ROOT = Path(__file__).resolve().parents[2]
TRITON = Path(find_spec("pytriton").origin).with_name("tritonserver")
TABLE = np.arange(30, dtype="f4").reshape(10, 3)
BUILD = """
import sys, numpy as np, servers
from commands import neo
for name in ("double", "triple", "lookup", "forest", "fixed", "centred", "odd"):
    idle = ["--idle-unload", 0.002] * (name in ("double", "triple"))
    done = neo("export-triton", servers.artifact(name), "-o", "models", "--name", name, *idle)
    assert done.returncode == 0, done.stderr
import generators
folder, built = generators.built("translator")
done = neo("export-triton", built, "-o", "models", "--name", "translator", "--idle-unload", 0.05)
assert done.returncode == 0, done.stderr
sentences = generators.sentences(24)
translations = [generators.joined(result.hypotheses[0]) for result in generators.translate(folder, sentences)]
rows = servers.forest_rows(50, seed=1)
np.savez("expected.npz", rows=rows, answers=servers.booster().inplace_predict(rows), odd_name=servers.ODD_NAME,
         sentences=list(map(" ".join, sentences)), translations=translations)
"""


def wait_for(condition):
    deadline = time.monotonic() + 300
    while not condition():
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.05)


def free_ports(count):
    with ExitStack() as stack:
        return [stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]


@pytest.fixture(scope="module")
def triton(tmp_path_factory):
    folder = tmp_path_factory.mktemp("triton")
    settings = {"PYTHONPATH": f"{ROOT}/tests/helpers:{ROOT}", "ORT_DISABLE_TELEMETRY": "1"}
    subprocess.run([os.environ["NEO_PYTHON"], "-c", BUILD], cwd=folder, env=os.environ | settings, check=True)
    backend = shutil.copytree(TRITON / "backends/python", folder / "backends/python")
    shutil.copy(TRITON / f"python_backend_stubs/{sysconfig.get_python_version()}/triton_python_backend_stub", backend)
    libraries = [TRITON.parents[1] / "nvidia_pytriton.libs", sysconfig.get_config_var("LIBDIR")]
    environment = {
        "PATH": f"{Path(sys.executable).parent}:{os.defpath}",  # the backend takes the first python3's packages
        "PYTHONHOME": sys.base_prefix,
        "LD_LIBRARY_PATH": ":".join(map(str, libraries)),
    }
    ports = dict(zip((http, grpc), free_ports(2), strict=True))
    command = [TRITON / "bin/tritonserver", "--model-repository=models", f"--backend-directory={backend.parent}"]
    command += ["--http-address=127.0.0.1", f"--http-port={ports[http]}", "--allow-metrics=false"]
    command += ["--grpc-address=127.0.0.1", f"--grpc-port={ports[grpc]}", "--log-verbose=1", "--log-file=log"]
    command += ["--allow-sagemaker=false", "--allow-vertex-ai=false", "--model-load-thread-count=1"]

    def connect(protocol=http):
        return protocol.InferenceServerClient(f"127.0.0.1:{ports[protocol]}")

    def ready():
        assert process.poll() is None, (folder / "log").read_text()[-4000:]
        with suppress(OSError), connect() as client:
            return client.is_server_ready()

    with subprocess.Popen(command, cwd=folder, env=environment, start_new_session=True) as process:
        try:
            wait_for(ready)
            yield SimpleNamespace(connect=connect, log=(folder / "log").read_text, **np.load(folder / "expected.npz"))
            process.terminate()
            assert process.wait(120) == 0 and "'shutdown'" in (folder / "log").read_text()
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def tensors(protocol, **arrays):
    described = [protocol.InferInput(name, x.shape, np_to_triton_dtype(x.dtype)) for name, x in arrays.items()]
    return [each.set_data_from_numpy(x) for each, x in zip(described, arrays.values(), strict=True)]


def merges(triton):
    return len(re.findall(r"neo-compile: merged \d+ requests", triton.log()))


@pytest.mark.parametrize("protocol", [http, grpc])
def test_a_forest(triton, protocol):
    with triton.connect(protocol) as client:
        answers = client.infer("forest", tensors(protocol, data=triton.rows)).as_numpy("output")
    np.testing.assert_allclose(answers, triton.answers[:, None], 1e-5, 1e-5)


def test_a_fixed_batch_takes_any_number_of_rows(triton):
    with triton.connect() as client:
        for x in (np.arange(1, 2 * rows + 1).reshape(rows, 2) for rows in (1, 3, 7)):
            assert client.infer("fixed", tensors(http, x=x)).as_numpy("y:0").tolist() == (60 // x).tolist()


@pytest.mark.parametrize("protocol", [http, grpc])
def test_a_translator_gives_each_request_its_own_sentences(triton, protocol):
    def translate(sentences):
        with triton.connect(protocol) as client:
            inputs = tensors(protocol, INPUT_TEXT_TOKENIZED=np.array(sentences, object))
            return np.char.decode(client.infer("translator", inputs).as_numpy("OUTPUT_TEXT").astype(bytes)).tolist()

    def one_request(number):
        places = np.arange(number, number + 6).reshape([(6, 1), (1, 6), (2, 3)][number % 3])
        assert translate(np.char.encode(triton.sentences[places])) == triton.translations[places].tolist()

    unloads = triton.log().count("'translator' unloaded 'idle'")
    with ThreadPoolExecutor(6) as pool:
        list(pool.map(one_request, range(18)))
    wait_for(lambda: triton.log().count("'translator' unloaded 'idle'") > unloads)
    assert translate([[b"", triton.sentences[0].encode()]]) == [["", triton.translations[0]]]
    with pytest.raises(InferenceServerException, match="not UTF-8"):
        translate([[b"\xff"]])


def test_scalars_and_odd_names(triton):
    name = str(triton.odd_name)
    with triton.connect(grpc) as client:
        inputs = tensors(grpc, **{name: np.float32([1, 2, 3]), "factor": np.float32([2])})
        result = client.infer("odd", inputs)
        assert result.as_numpy(f"{name}:0").tolist() == [2, 4, 6] and result.as_numpy("sum:0").tolist() == [12]
        assert client.infer("odd", inputs, outputs=[grpc.InferRequestedOutput("sum:0")]).as_numpy(f"{name}:0") is None


def at_once(triton, request, count, clients=16):
    def client(first):
        with triton.connect(grpc) as connection:
            for number in range(first, count, clients):
                request(connection, number)

    with ThreadPoolExecutor(clients) as pool:
        list(pool.map(client, range(clients)))


def test_merged_requests_get_their_own_rows_and_a_bad_one_fails_alone(triton):
    def request(client, number):
        ids = np.random.default_rng(number).integers(0, 10, (1 + number % 3, 1 + number % 2))
        scale = np.full((len(ids), 1), number, "f4")
        if number % 7:
            total = client.infer("lookup", tensors(grpc, ids=ids, scale=scale)).as_numpy("total:0")
            assert total.tolist() == (TABLE[ids].sum(axis=1) * scale).tolist()
        else:
            with pytest.raises(InferenceServerException, match=r"INVALID_ARGUMENT.*An index is out of range"):
                client.infer("lookup", tensors(grpc, ids=ids + 10, scale=scale))

    before = merges(triton)
    at_once(triton, request, 600)
    assert merges(triton) > before


def test_rows_that_depend_on_each_other_are_never_merged(triton):
    def request(client, number):
        x = np.arange(8, dtype="f4").reshape(2, 4) * number
        assert client.infer("centred", tensors(grpc, x=x)).as_numpy("y:0").tolist() == (x - x.mean(axis=0)).tolist()

    before = merges(triton)
    at_once(triton, request, 300)
    assert merges(triton) == before


def test_idle_models_unload_and_come_back(triton):
    def request(client, number):
        name, factor, x = *(("double", 2), ("triple", 3))[number % 2], np.full((1, 4), number, "f4")
        assert client.infer(name, tensors(grpc, x=x)).as_numpy("y:0").tolist() == (factor * x).tolist()

    def count(event):
        return triton.log().count(f"neo-compile: 'double' {event}")

    assert count("loaded") == 0
    for wave in range(1, 4):
        at_once(triton, request, 200)
        wait_for(lambda: count("unloaded") == count("loaded"))
        assert count("unloaded") >= wave
