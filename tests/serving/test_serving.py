"""`neo-compile serve` as a client and an operator meet it."""

import io
import json
import shutil
import socket
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import psutil
import pytest

from commands import neo, python, wait_for
from servers import (
    CSV,
    HEAVY_BYTES,
    LIBSVM,
    NPY,
    NPZ,
    archived,
    artifact,
    booster,
    forest_rows,
    head,
    looked_up,
    npy,
    npz,
    place,
    reply_on,
    serving,
)

ROW = [[1, 2, 3, 4]]
LIMIT = 1 << 20


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    folder = place(tmp_path_factory.mktemp("served"), "double", "forest", "lookup", "fixed")
    archived("triple", folder / "triple.tar.gz")
    return folder


@pytest.fixture(scope="module")
def server(root):
    with serving(root, "--max-body", "1") as server:
        yield server
        assert server.stop() == 0 and "fault" not in server.log


def test_one_artifact_as_sagemaker_runs_it(tmp_path):
    batch = {"SAGEMAKER_BATCH": "true", "SAGEMAKER_MAX_PAYLOAD_IN_MB": "2", "SAGEMAKER_MAX_CONCURRENT_TRANSFORMS": "3"}
    rows = forest_rows(3, seed=1)
    with serving(archived("forest", tmp_path / "model-host.tar.gz"), env=batch) as server:
        assert ((ping := server.get("/ping")).status, ping.body) == (200, b"")
        expected = {"MaxConcurrentTransforms": 3, "BatchStrategy": "MULTI_RECORD", "MaxPayloadInMB": 2}
        assert server.get("/execution-parameters").json == expected
        assert [model["modelName"] for model in server.get("/models").json["models"]] == ["model-host"]
        assert server.metric("neo_model_loaded") == 0
        reply = server.invoke(None, npy(rows), NPY, Accept=CSV, X_Unknown="ignored")
        np.testing.assert_allclose(np.float32(reply.body.splitlines()), booster().inplace_predict(rows), 1e-5, 1e-5)
        assert server.metric("neo_model_loaded") == server.metric("neo_requests_total", status="200") == 1
        assert server.load("other", artifact("double")).is_error(403, "outside")
        maps = Path(f"/proc/{server.process.pid}/maps").read_text()
        assert "libdlr" in maps and not any(f"/{name}" in maps for name in ("tvm", "onnx", "xgboost", "torch"))


def test_a_forest_answers_alike_in_every_format(server):
    rows = forest_rows(20, seed=2)
    table = "\n".join(",".join("" if np.isnan(x) else str(x) for x in row) for row in rows)
    sparse = "\n".join("0 " + " ".join(f"{i}:{x}" for i, x in enumerate(row) if not np.isnan(x)) for row in rows)
    answers = np.load(io.BytesIO(server.invoke("forest", npy(rows), NPY).body))
    np.testing.assert_allclose(answers, booster().inplace_predict(rows), 1e-5, 1e-5)
    for body, kind in ((table, "text/csv; charset=UTF-8"), (sparse, LIBSVM), (sparse, "text/x-libsvm")):
        reply = server.invoke("forest", body, kind, Accept="*/*")
        assert reply.headers["content-type"] == CSV and list(map(float, reply.body.split(b","))) == answers.tolist()
    assert server.invoke("forest", json.dumps(rows.tolist()).replace("NaN", "null")).json == answers.tolist()


def test_several_inputs_and_outputs(server):
    inputs = {"ids": [[1, 2], [9, 0]], "scale": [[2.0], [-1.0]]}
    expected = dict(zip(["total:0", "negated:0"], (y.tolist() for y in looked_up(**inputs)), strict=True))
    assert server.invoke("lookup", inputs).json == expected
    reply = server.invoke("lookup", npz(**inputs), NPY)
    assert reply.headers["content-type"] == NPZ
    assert {name: y.tolist() for name, y in np.load(io.BytesIO(reply.body)).items()} == expected
    assert server.invoke("lookup", {"ids": [[10]], "scale": [[1]]}).is_error(
        400, "ClientError: An index is out of range"
    )


def test_a_fixed_batch_takes_any_number_of_rows(server):
    for rows in (1, 3, 7):
        x = np.arange(1, 2 * rows + 1).reshape(rows, 2)
        assert server.invoke("fixed", x.tolist()).json == (60 // x).tolist()


def test_models_are_found_by_name(server):
    for name in ("triple", "triple.tar.gz"):
        assert server.invoke(name, ROW).json == [[3, 6, 9, 12]]
        assert server.invoke(None, ROW, X_Amzn_SageMaker_Target_Model=name).json == [[3, 6, 9, 12]]
    assert server.metric("neo_model_loads_total", model="triple") == 1
    assert server.invoke(None, ROW).is_error(400, "'double', 'fixed'")
    for name in ("absent", "..", "%2e%2e%2fdouble", "double/", "a%00b", "x" * 5000):
        assert server.invoke(name, ROW).is_error(404, "There is no model")
    assert server.metric("neo_requests_total", model="absent") == 0


def test_the_multi_model_routes(server, root):
    url = place(root / "a1b2", model="triple") / "model"
    described = {"modelName": "m", "modelUrl": str(url)}
    assert server.get("/models/m").status == server.send("DELETE", "/models/m").status == 404
    assert server.load("m", url).status == 200 and server.metric("neo_model_loaded", model="m") == 1
    assert server.load("m", url).is_error(409, "already loaded")
    assert server.get("/models/m").json == described and described in server.get("/models").json["models"]
    assert server.invoke("m", ROW, X_Amzn_SageMaker_Target_Model="m.tar.gz").json == [[3, 6, 9, 12]]
    assert server.send("DELETE", "/models/m").status == 200
    assert server.metric("neo_model_unloads_total", model="m", reason="request") == 1
    assert server.get("/models/m").status == server.invoke("m", ROW).status == 404
    assert server.load("m", f"file://{root}/double").status == 200 and server.invoke("m", ROW).json == [[2, 4, 6, 8]]


def test_a_deleted_model_stays_away_though_its_file_stays(server, root):
    archived("double", root / "gone.tar.gz")
    assert server.invoke("gone", ROW).status == server.send("DELETE", "/models/gone").status == 200
    assert server.invoke("gone", ROW).status == server.invoke("gone.tar.gz", ROW).status == 404
    assert server.load("gone", "gone.tar.gz").status == server.invoke("gone", ROW).status == 200


def test_paging_and_names_that_stay_text(root):
    names = ['a "b" {c} \\n é/d', *(f"m{i}" for i in range(104))]
    with serving(root) as server:
        assert all(server.load(name, "forest").status == 200 for name in names)
        first = server.get("/models").json
        assert server.send("DELETE", "/models/m0").status == 200
        second = server.get(f"/models?next_page_token={first['nextPageToken']}").json
        assert [model["modelName"] for model in first["models"] + second["models"]] == sorted(names)
        assert "nextPageToken" not in second and server.metric("neo_model_loaded", model=names[0]) == 1
        assert server.get("/models?next_page_token=zz").is_error(400, "page token")


def test_nothing_loads_from_outside_the_folder(server, root):
    outside = artifact("triple")
    (root / "link").symlink_to(outside)
    library = place(root, partly="triple") / "partly/libdlr.so"
    library.unlink()
    library.symlink_to(outside / "libdlr.so")
    sibling = place(root.with_name(root.name + "-other"), "triple") / "triple"
    for url in (outside, sibling, f"../{sibling.parent.name}/triple", "link", "partly", root.parent / "absent"):
        assert server.load("x", url).is_error(403, "outside the folder")
    assert server.invoke("link", ROW).status == server.invoke("partly", ROW).status == 403
    assert server.load("x", "s3://bucket/model.tar.gz").is_error(400, "not a path")
    assert server.load("x", "absent").is_error(404, "nothing at") and server.get("/models/x").status == 404


def test_bad_requests_name_their_cause(server, root):
    assert server.invoke("double", [[1, 2]]).is_error(400, "[1, 2], but the model takes [rows, 4]")
    assert server.invoke("double", "").is_error(400, "no body")
    assert server.invoke("double", "x", "image/png").is_error(415, "text/csv")
    assert server.invoke("double", ROW, Accept="text/html").is_error(406, "application/json")
    assert server.invoke("double", ROW, Content_Encoding="gzip").is_error(415, "uncompressed")
    assert server.get("/invocations").status == 405 and server.get("/capture/records").is_error(404, "no route")
    for body in ("{", "[]", {"model_name": "x"}, {"model_name": "a\nb", "url": "double"}):
        assert server.send("POST", "/models", body).status == 400
    (root / "damaged.tar.gz").write_bytes((root / "triple.tar.gz").read_bytes()[:-2000])
    assert server.load("x", "damaged.tar.gz").is_error(400, "Cannot unpack")
    assert server.invoke("damaged", ROW).is_error(500, "did not load in 4 attempts")
    assert server.invoke("double", ROW).json == [[2, 4, 6, 8]]


def test_bodies_past_the_limit(server):
    assert server.invoke("double", json.dumps(ROW).ljust(LIMIT)).status == 200
    assert server.invoke("double", json.dumps(ROW).ljust(LIMIT + 1)).is_error(413, "--max-body")
    assert server.invoke("double", bytes(8 * LIMIT), Connection="close").status == 413
    assert server.invoke("double", iter([b" " * (LIMIT // 2)] * 3)).status == 413  # in chunks, of no stated length
    with server.socket() as client:
        client.sendall(head(10**12))
        assert reply_on(client)[0] == 413


def test_clients_that_leave_hold_nothing(server):
    body, before = json.dumps(ROW).encode(), server.metric("neo_requests_total", model="double")
    for sent in [body[:3], body] * 10:
        with server.socket() as client:
            client.sendall(head(len(body)) + sent)
    wait_for(lambda: server.metric("neo_requests_total", model="double") == before + 20)
    assert server.metric("neo_queued_requests") == 0 and server.invoke("double", ROW).status == 200


def test_sigterm_drains(root):
    def refuses():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", server.port))

    body = json.dumps(ROW).encode()
    with serving(root, "--log-format", "json") as server, server.socket() as client, server.socket():
        client.sendall(head(len(body), "Expect: 100-continue"))
        assert client.recv(100).startswith(b"HTTP/1.1 100")
        server.process.terminate()
        wait_for(refuses)
        client.sendall(body)
        assert reply_on(client) == (200, [[2, 4, 6, 8]]) and server.process.wait(300) == 0
        assert [json.loads(line)["event"] for line in server.log.splitlines()] == ["serving", "loaded", "stopped"]


def test_ten_thousand_requests_between_unloads(root):
    def client(number):
        with server.connect() as connection:
            for request in range(number * 25, number * 25 + 25):
                name, factor = ("triple", 3) if request % 3 else ("double", 2)
                x = np.arange(4 * (1 + request % 4)).reshape(-1, 4) + 16 * request
                assert server.invoke(name, x.tolist(), over=connection).json == (factor * x).tolist()

    with serving(root, "--idle-unload", "0.002") as server, ThreadPoolExecutor(20) as pool:
        for wave in range(10):  # unloads also race with the requests, but these ones are certain
            list(pool.map(client, range(40 * wave, 40 * wave + 40)))
            wait_for(lambda: server.metric("neo_model_loaded") == 0)
        assert server.metric("neo_requests_total") == server.metric("neo_requests_total", status="200") == 10_000
        assert server.metric("neo_model_unloads_total", reason="idle") == server.metric("neo_model_loads_total") >= 20
        assert server.metric("neo_batch_requests_count") < server.metric("neo_batch_requests_sum") == 10_000


def test_memory_comes_back_within_a_budget(tmp_path):
    def models_held():
        return round((psutil.Process(server.process.pid).memory_info().rss - empty) / HEAVY_BYTES)

    with serving(place(tmp_path, "double", a="heavy", b="heavy", c="heavy"), "--memory-budget", "60") as server:
        assert server.invoke("double", ROW).status == 200
        empty = psutil.Process(server.process.pid).memory_info().rss
        for name, held in zip("abac", (1, 2, 2, 2), strict=True):
            assert server.invoke(name, [5]).json == [[20, 21, 22, 23]] and models_held() == held
        assert [server.metric("neo_model_loaded", model=name) for name in "abc"] == [1, 0, 1]
        assert all(server.send("DELETE", f"/models/{name}").status == 200 for name in "ac") and models_held() == 0


def test_it_does_not_start_on_what_it_cannot_serve(server, root, tmp_path):
    meta = place(tmp_path, "double") / "double/compiled.meta"
    meta.write_text(meta.read_text().replace('"System": "Linux"', '"System": "Windows"'))
    shutil.copy(meta, tmp_path / "text.tar.gz")
    for arguments, status, message in (
        ([tmp_path / "absent"], 3, "does not exist"),
        ([tmp_path / "text.tar.gz"], 3, "it is not an archive"),
        ([tmp_path / "double"], 3, "but this machine is Linux"),
        ([root, "--port", server.port], 3, "Address already in use"),
        ([root, "--capture-rate", "5"], 2, "needs --capture N"),
    ):
        done = neo("serve", *arguments)
        assert (done.returncode, done.stdout) == (status, "") and message in done.stderr


def test_it_is_light_and_behind_an_extra(root):
    listing = "import sys, compiler.cli, {}; print(*sys.modules)"
    assert not {"numpy", "starlette", "uvicorn"} & set(python(listing.format("compiler.serving")).split())
    modules = "compiler.serving.server, compiler.serving.triton_export, compiler.serving.capture.samples"
    heavy = {"tvm", "onnx", "onnxruntime", "torch", "xgboost", "compiler.pipeline", "compiler.loaders"}
    assert not heavy & set(python(listing.format(modules)).split())
    without = "import sys, compiler.cli; sys.modules['uvicorn'] = None; sys.stderr = sys.stdout; sys.exit = print"
    assert "pip install 'neo-compile[serve]'\n3" in python(f"{without}; compiler.cli.main()", "serve", root)
