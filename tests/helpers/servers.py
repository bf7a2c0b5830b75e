"""Small artifacts to serve, and a `neo-compile serve` on loopback to send requests to."""

import http.client
import io
import json
import os
import shutil
import socket
import subprocess
import tempfile
from contextlib import closing, contextmanager
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np
from prometheus_client.parser import text_string_to_metric_families

from commands import COMMAND, pack
from compiler import pipeline
from compiler.request.job import Job
from graphs import Net, compile_here, tiny

FEATURES = ["age", "Height cm", "größe", "score"]
TABLE = np.arange(30, dtype="f4").reshape(10, 3)
HEAVY_BYTES = 24 << 20
ODD_NAME = 'a "b"\\\n} é %s'
JSON, CSV, LIBSVM, NPY, NPZ = "application/json", "text/csv", "text/libsvm", "application/x-npy", "application/x-npz"
_built = tempfile.TemporaryDirectory(prefix="neo-served-")


def lookup():
    """Two inputs and two outputs, with a free length. An id of 10 or more fails the run."""
    net = Net()
    ids, scale = net.input("batch", "length", name="ids", dtype="int64"), net.input("batch", 1, name="scale")
    total = net.ReduceSum(net.Gather(TABLE, ids), np.array([1]), keepdims=0)
    return net.model(net.Mul(total, scale, name="total"), net.Neg(ids, name="negated"))


def looked_up(ids, scale):
    return [TABLE[np.array(ids)].sum(axis=1) * np.float32(scale), -np.array(ids)]


def fixed():
    """Takes exactly three rows, and fails on a zero."""
    net = Net()
    return net.model(net.Div(np.array(60), net.input(3, 2, name="x", dtype="int64"), name="y"))


def centred():
    """Each row's answer depends on the others."""
    net = Net()
    x = net.input("batch", 4, name="x")
    return net.model(net.Sub(x, net.ReduceMean(x, np.array([0])), name="y"))


def heavy():
    net = Net()
    table = np.arange(HEAVY_BYTES // 4, dtype="i4").reshape(-1, 4)
    return net.model(net.Gather(table, net.input("batch", name="row", dtype="int64"), name="y"))


def odd():
    """A scalar, a vector, and names that need quoting."""
    net = Net()
    scaled = net.Mul(net.input("n", name=ODD_NAME), net.input(name="factor"), name=ODD_NAME)
    return net.model(scaled, net.ReduceSum(scaled, keepdims=0, name="sum"))


GRAPHS = {"double": tiny, "triple": lambda: tiny(3.0)} | {f.__name__: f for f in (lookup, fixed, centred, heavy, odd)}


@cache
def booster():
    import xgboost

    x = forest_rows(400)
    y = np.nan_to_num(x, nan=2) @ [1, -2, 3, 0.5]
    return xgboost.train({"max_depth": 4, "nthread": 1}, xgboost.DMatrix(x, y, feature_names=FEATURES), 10)


def forest_rows(count, seed=0):
    random = np.random.default_rng(seed)
    return np.where(random.random((count, 4)) < 0.2, np.nan, random.standard_normal((count, 4))).astype("f4")


@cache
def artifact(name):
    """An unpacked artifact, built once in this process. Do not change it."""
    folder = Path(_built.name, name)
    if name != "forest":
        return compile_here(GRAPHS[name](), folder, verify=name != "heavy")[0]
    folder.mkdir()
    booster().save_model(folder / "model.json")
    pipeline.compile_job(Job.create(folder / "model.json"), folder, lambda *progress: None)
    return folder / "artifact"


def place(folder, *names, **copies):
    """Copies artifacts into a folder to serve, each under its own name or under its keyword."""
    for name, source in (dict(zip(names, names, strict=True)) | copies).items():
        shutil.copytree(artifact(source), folder / name)
    return folder


def archived(name, path):
    return pack(path, {file.name: file.read_bytes() for file in artifact(name).iterdir()})


def npy(array, **options):
    np.save(file := io.BytesIO(), array, **options)
    return file.getvalue()


def npz(*unnamed, **arrays):
    np.savez_compressed(file := io.BytesIO(), *unnamed, **arrays)
    return file.getvalue()


@dataclass
class Reply:
    status: int
    headers: dict
    body: bytes

    @property
    def json(self):
        def refuse(word):
            raise AssertionError(f"{word} is not JSON")

        assert self.headers["content-type"] == JSON
        return json.loads(self.body, parse_constant=refuse)

    def is_error(self, status, cause):
        assert self.status == status and cause in self.json["error"], self
        return True


def metric(text, name, **labels):
    """The sum of the series that have these labels."""
    samples = (sample for family in text_string_to_metric_families(text) for sample in family.samples)
    return sum(s.value for s in samples if s.name == name and labels.items() <= s.labels.items())


@dataclass
class Server:
    process: subprocess.Popen
    port: int
    log_file: object

    def connect(self):
        return closing(http.client.HTTPConnection("127.0.0.1", self.port, timeout=300))

    def socket(self):
        return socket.create_connection(("127.0.0.1", self.port), timeout=300)

    def send(self, method, path, body=None, kind=JSON, over=None, **headers):
        """A list or a dict goes as JSON. `over` is a connection to keep."""
        if over is None:
            with self.connect() as connection:
                return self.send(method, path, body, kind, connection, **headers)
        body = json.dumps(body) if isinstance(body, list | dict) else body
        headers = {name.replace("_", "-"): value for name, value in headers.items()} | {"Content-Type": kind}
        over.request(method, path, body.encode() if isinstance(body, str) else body, headers)
        reply = over.getresponse()
        return Reply(reply.status, {name.lower(): value for name, value in reply.getheaders()}, reply.read())

    def get(self, path):
        return self.send("GET", path)

    def invoke(self, model, body, kind=JSON, **options):
        return self.send("POST", f"/models/{model}/invoke" if model else "/invocations", body, kind, **options)

    def load(self, name, url):
        return self.send("POST", "/models", {"model_name": name, "url": str(url)})

    def metric(self, name, **labels):
        return metric(self.get("/metrics").body.decode(), name, **labels)

    @property
    def log(self):
        return Path(self.log_file.name).read_text()

    def stop(self):
        self.process.terminate()
        return self.process.wait(300)


@contextmanager
def serving(*arguments, env=None):
    command, environment = [*COMMAND, "serve", *map(str, arguments)], os.environ | {"SAGEMAKER_BIND_TO_PORT": "0"}
    with (
        tempfile.NamedTemporaryFile() as log,
        subprocess.Popen(
            command, stdout=subprocess.PIPE, stderr=log, text=True, env=environment | (env or {})
        ) as child,
    ):
        try:
            host, _, port = child.stdout.readline().rpartition(":")
            assert host == "http://127.0.0.1", Path(log.name).read_text()
            yield Server(child, int(port), log)
        finally:
            child.kill()


def head(length, *more):
    lines = [
        "POST /models/double/invoke HTTP/1.1",
        "Host: localhost",
        f"Content-Type: {JSON}",
        f"Content-Length: {length}",
    ]
    return "\r\n".join([*lines, *more, "", ""]).encode()


def reply_on(client):
    (reply := http.client.HTTPResponse(client)).begin()
    return reply.status, json.loads(reply.read())


async def call(app, method, path, content=None, until=None):
    """Sends JSON straight to the application. With the event `until`, the body stays unfinished till that is set."""

    async def receive():
        if pieces:
            return {"type": "http.request", "body": pieces.pop(), "more_body": bool(until)}
        await until.wait()
        return {"type": "http.request"}

    async def send(message):
        sent.append(message)

    pieces = [content if isinstance(content, bytes) else json.dumps(content).encode()]
    sent = []
    await app({"type": "http", "method": method, "path": path, "headers": [], "query_string": b""}, receive, send)
    return sent[0]["status"], sent[1]["body"].decode()
