"""The throughput of `serve`, beside the same server calling XGBoost once a request. Run it with nothing else running.

32 clients each send one CSV row and wait for its answer. The servers take turns in short rounds, and every answer is
checked. XGBoost gets `inplace_predict` on one thread, both from the model's thread and from the event loop.
"""

import argparse
import itertools
import select
import socket
import statistics
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path
from types import SimpleNamespace

import numpy as np

import forest_models
from compiler import compile_model
from models import FOLDER

ROWS = 4096
WARM_SECONDS = 0.3
OURS, UNMERGED = "neo-compile", "neo-compile, with --max-batch-rows 1"
RIVALS = {"thread": "XGBoost, on the model's thread", "loop": "XGBoost, in the event loop"}


def serve_xgboost(artifact, where):
    """The artifact lends its signature. With no axis of rows, the server merges nothing."""
    from compiler.serving import catalogue, server
    from compiler.serving.loading import LazyModel
    from compiler.serving.settings import Settings

    booster = forest_models.load("shallow")
    booster.set_param({"nthread": 1})  # one row is not worth waking a second

    class XGBoost(LazyModel):
        def _open(self, loaded, artifact):
            super()._open(loaded, artifact)
            loaded.axis = None
            loaded.model = SimpleNamespace(run=lambda x: [booster.inplace_predict(x[0], validate_features=False)])

    if where == "loop":
        catalogue.ThreadPoolExecutor = lambda *_: SimpleNamespace(submit=lambda work, *arguments: work(*arguments))
    server.serve(Settings(artifact), "127.0.0.1", 0, XGBoost)


@contextmanager
def started(*arguments):
    """Gives the server's port."""
    with subprocess.Popen([sys.executable, *map(str, arguments)], stdout=subprocess.PIPE, text=True) as process:
        try:
            yield int(process.stdout.readline().rpartition(":")[2])
        finally:
            process.terminate()


def request_for(row):
    body = ",".join("" if np.isnan(value) else str(value) for value in row)
    head = f"POST /invocations HTTP/1.1\r\nHost: localhost\r\nContent-Type: text/csv\r\nContent-Length: {len(body)}"
    return f"{head}\r\n\r\n{body}".encode()


def is_whole(reply):
    head, _, body = reply.partition(b"\r\n\r\n")
    return body and len(body) == int(head.partition(b"content-length: ")[2].partition(b"\r")[0])


def drive(port, requests, clients, seconds):
    """Each reply with its row's number and latency, and the time taken. Bare sockets leave the cores to the server."""
    with ExitStack() as stack:
        poll, numbers = stack.enter_context(select.epoll()), itertools.cycle(range(len(requests)))
        sockets = [stack.enter_context(socket.create_connection(("127.0.0.1", port))) for _ in range(clients)]
        waiting, replies, start = {}, [], time.perf_counter()

        def send(client):
            waiting[client.fileno()] = client, (number := next(numbers)), time.perf_counter(), b""
            client.sendall(requests[number])

        for client in sockets:
            poll.register(client, select.EPOLLIN)
            send(client)
        while waiting:
            for descriptor, _ in poll.poll():
                client, number, sent, reply = waiting.pop(descriptor)
                if not (more := client.recv(4096)):
                    raise ConnectionError("The server closed a connection.")
                if not is_whole(reply := reply + more):
                    waiting[descriptor] = client, number, sent, reply
                    continue
                replies.append((number, (now := time.perf_counter()) - sent, reply))
                if now - start < seconds:
                    send(client)
        return replies, time.perf_counter() - start


def one_round(port, requests, expected, clients, seconds):
    """Requests a second, and the median and 99th percentile of the latency in milliseconds."""
    drive(port, requests, clients, WARM_SECONDS)
    replies, taken = drive(port, requests, clients, seconds)
    numbers, latencies, texts = zip(*replies, strict=True)
    assert all(text.startswith(b"HTTP/1.1 200") for text in texts)
    answers = [float(text.partition(b"\r\n\r\n")[2]) for text in texts]
    np.testing.assert_allclose(answers, expected[list(numbers)], rtol=1e-5, atol=1e-5)
    return len(replies) / taken, *np.percentile(latencies, [50, 99]) * 1000


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--clients", type=int, default=32)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--seconds", type=float, default=2, help="of each round")
    parser.add_argument("--rival", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.rival:
        return serve_xgboost(Path(options.rival[0]), options.rival[1])

    artifact = compile_model(forest_models.model_file("shallow"), FOLDER / "compiled").artifact
    rows = forest_models.data()[2][:ROWS]
    requests, expected = list(map(request_for, rows)), forest_models.load("shallow").inplace_predict(rows)
    ours = ("-m", "compiler", "serve", artifact, "--port", 0)
    commands = {OURS: ours, UNMERGED: (*ours, "--max-batch-rows", 1)}
    commands |= {title: (__file__, "--rival", artifact, where) for where, title in RIVALS.items()}
    figures = {title: [] for title in commands}
    with ExitStack() as stack:
        ports = {title: stack.enter_context(started(*command)) for title, command in commands.items()}
        for _, (title, port) in itertools.product(range(options.rounds), ports.items()):
            figures[title].append(one_round(port, requests, expected, options.clients, options.seconds))

    print(f"| Server | Requests a second | Median latency | 99th percentile |\n{'|---' * 4}|")
    for title, rounds in figures.items():
        print("| {} | {:,.0f} | {:.1f} ms | {:.1f} ms |".format(title, *np.median(rounds, axis=0)))
    rival = max(RIVALS.values(), key=lambda title: np.median(figures[title], axis=0)[0])
    ratios = [a[0] / b[0] for a, b in zip(figures[OURS], figures[rival], strict=True)]
    spread = f"{min(ratios):.2f} to {max(ratios):.2f} in {len(ratios)} alternating rounds"
    print(
        f"\n{statistics.median(ratios):.2f} times the faster XGBoost server ({spread}), at {options.clients} clients."
    )


if __name__ == "__main__":
    main()
