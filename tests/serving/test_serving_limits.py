"""A server stays useful among slow clients, foreign pages, damaged models and a machine that runs short."""

import asyncio
import json
import os
import threading
from contextlib import ExitStack

import numpy as np
import psutil
import pytest

from commands import neo, wait_for
from compiler.serving import app as app_module
from compiler.serving.app import App
from compiler.serving.bodies import SMALL_BYTES
from compiler.serving.formats.media import Exchange
from compiler.serving.settings import Settings
from servers import NPY, archived, call, head, npy, place, reply_on, serving

ROW = [[1, 2, 3, 4]]
DOUBLED = [[2, 4, 6, 8]]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    root = place(tmp_path_factory.mktemp("served"), "double")
    with serving(root, "--body-timeout", "1", "--allow-host", "Models.Example.com") as server:
        yield server


@pytest.mark.parametrize("name", ["localhost", "LOCALHOST.:80", "127.0.0.1:9", "[::1]:8080", "models.example.com:443"])
def test_its_own_names_are_admitted(name, server):
    assert server.invoke("double", ROW, Host=name, Origin=f"https://{name}").json == DOUBLED


@pytest.mark.parametrize("header", ["Host", "Origin"])
@pytest.mark.parametrize(
    "name", ["example.com", "localhost.example.com", "127.0.0.1.example.com", "a@localhost", "null"]
)
def test_foreign_names_are_refused_on_every_route(header, name, server):
    for method, path in (("POST", "/invocations"), ("GET", "/models"), ("DELETE", "/models/double")):
        assert server.send(method, path, ROW, **{header: name}).is_error(403, "--allow-host")
    assert server.invoke("double", ROW).json == DOUBLED


def test_names_are_checked_by_default(tmp_path):
    with serving(place(tmp_path, "double")) as server:
        assert server.invoke("double", ROW, Host="models.example.com").is_error(403, "Host 'models.example.com'")
    done = neo("serve", tmp_path, "--allow-host", "*")
    assert done.returncode == 2 and "not a host's name" in done.stderr


def test_unfinished_requests_time_out(server):
    starts = [head(100) + b"[[1,", head(100)[:30], head(100).replace(b"/double/invoke", b"") + b"{"]
    with ExitStack() as stack:
        silent, *clients = (stack.enter_context(server.socket()) for _ in range(len(starts) + 1))
        for client, start in zip(clients, starts, strict=True):
            client.sendall(start)
        for client in clients:
            status, content = reply_on(client)
            assert status == 408 and "--body-timeout" in content["error"] and client.recv(1) == b""
        assert silent.recv(1) == b""
    assert server.invoke("double", ROW).json == DOUBLED


def test_endless_headers_are_refused(server):
    with server.socket() as client:
        client.sendall(head(1)[:-2] + b"X-Long: " + b"x" * (1 << 20))
        assert reply_on(client)[0] == 431


def test_bodies_share_one_allowance_with_room_kept_for_small_ones(tmp_path, monkeypatch):
    size = 4 * SMALL_BYTES
    large = json.dumps(ROW).ljust(size).encode()

    async def scenario():
        app = App(Settings(place(tmp_path, "double"), max_body=size))
        finish = asyncio.Event()
        stalled = [asyncio.create_task(call(app, "POST", "/invocations", large, until=finish)) for _ in range(7)]
        while app.allowance.held_bytes < 7 * size:
            await asyncio.sleep(0)
        status, text = await call(app, "POST", "/invocations", large)
        assert status == 429 and "no room" in text
        assert (await call(app, "POST", "/invocations", ROW))[0] == 200
        finish.set()
        assert [status for status, _ in await asyncio.gather(*stalled)] == [200] * 7
        assert app.allowance.held_bytes == 0

    monkeypatch.setattr(app_module, "TOTAL_BYTES", 8 * size)
    asyncio.run(asyncio.wait_for(scenario(), 120))


def test_a_small_request_passes_a_large_one_that_is_being_parsed(tmp_path, monkeypatch):
    def read(exchange, model, original=Exchange.read):
        if len(exchange.body) > SMALL_BYTES:
            parsing.set()
            assert finish.wait(120)
        return original(exchange, model)

    async def scenario():
        app = App(Settings(place(tmp_path, "double")))
        large = asyncio.create_task(call(app, "POST", "/invocations", ROW * SMALL_BYTES))
        await asyncio.to_thread(parsing.wait, 120)
        assert json.loads((await call(app, "POST", "/invocations", ROW))[1]) == DOUBLED and not large.done()
        finish.set()
        assert json.loads((await large)[1]) == DOUBLED * SMALL_BYTES

    parsing = threading.Event()
    finish = threading.Event()
    monkeypatch.setattr(Exchange, "read", read)
    asyncio.run(scenario())


def test_a_lack_of_descriptors_is_507(tmp_path):
    archived("triple", place(tmp_path, "double") / "triple.tar.gz")
    with serving(tmp_path) as server, server.connect() as connection:
        assert server.invoke("double", ROW, over=connection).json == DOUBLED
        process = psutil.Process(server.process.pid)
        usual = process.rlimit(psutil.RLIMIT_NOFILE)
        taken = set(map(int, os.listdir(f"/proc/{process.pid}/fd")))
        first_free = min(set(range(len(taken) + 1)) - taken)
        process.rlimit(psutil.RLIMIT_NOFILE, (first_free, usual[1]))
        assert server.invoke("triple", ROW, over=connection).is_error(507, "Too many open files")
        assert (
            server.send("POST", "/models", {"model_name": "m", "url": "triple.tar.gz"}, over=connection).status == 507
        )
        process.rlimit(psutil.RLIMIT_NOFILE, (first_free + 1, usual[1]))
        assert server.invoke("double", ROW).is_error(507, "ulimit -n")
        process.rlimit(psutil.RLIMIT_NOFILE, usual)
        assert server.invoke("triple", ROW).json == [[3, 6, 9, 12]]


def test_a_lack_of_memory_is_507(tmp_path):
    with serving(place(tmp_path, "double", "heavy"), "--threads", "1", env={"MALLOC_ARENA_MAX": "1"}) as server:
        assert server.invoke("double", ROW).json == DOUBLED
        process = psutil.Process(server.process.pid)
        usual = process.rlimit(psutil.RLIMIT_AS)
        process.rlimit(psutil.RLIMIT_AS, (process.memory_info().vms + (16 << 20), usual[1]))
        assert server.invoke("heavy", [5]).is_error(507, "ServerError")
        assert server.invoke("double", npy(np.ones((1 << 20, 4), "u1")), NPY).is_error(507, "ServerError")
        process.rlimit(psutil.RLIMIT_AS, usual)
        assert server.invoke("heavy", [5]).json == [[20, 21, 22, 23]]


@pytest.mark.parametrize("file", ["libdlr.so", "compiled.so", "compiled.params", "compiled.meta"])
def test_a_damaged_model_fails_alone(file, tmp_path):
    damaged = place(tmp_path, "double", bad="triple") / "bad" / file
    os.truncate(damaged, damaged.stat().st_size // 2)
    with serving(tmp_path) as server:
        assert server.invoke("bad", ROW).is_error(500, "did not load")
        assert server.load("posted", "bad").status == 400
        assert server.get("/ping").status == 200 and server.invoke("double", ROW).json == DOUBLED


def test_ping_follows_the_only_model(tmp_path):
    library = place(tmp_path, "double") / "double/compiled.so"
    whole = library.read_bytes()
    with serving(tmp_path / "double") as server:
        assert server.get("/ping").status == 200 and server.metric("neo_model_loaded") == 0
        library.write_bytes(whole[:1000])
        assert server.get("/ping").is_error(500, "The model cannot load")
        assert server.invoke(None, ROW).status == 500
        library.write_bytes(whole)
        wait_for(lambda: server.get("/ping").status == 200)
        assert server.invoke(None, ROW).json == DOUBLED


def test_ping_fails_for_a_model_that_cannot_load_here(tmp_path):
    meta = place(tmp_path / "foreign", "double") / "double/compiled.meta"
    meta.write_text(meta.read_text().replace('"System": "Linux"', '"System": "Windows"'))
    with serving(tmp_path / "foreign") as server:
        assert server.get("/ping").is_error(500, "but this machine is Linux")
    with serving(tmp_path / "foreign", env={"SAGEMAKER_MULTI_MODEL": "true"}) as server:
        assert server.get("/ping").status == 200
    with serving(place(tmp_path / "large", "heavy"), "--memory-budget", "8") as server:
        assert server.get("/ping").is_error(507, "--memory-budget")
