"""An S3 server on loopback, and a network before it that fails."""

import socket
import socketserver
import threading
from contextlib import contextmanager, suppress


def aws_environment(port):
    settings = {"ACCESS_KEY_ID": "test", "SECRET_ACCESS_KEY": "test", "DEFAULT_REGION": "us-east-1"}
    settings |= {"ENDPOINT_URL": f"http://127.0.0.1:{port}", "EC2_METADATA_DISABLED": "true"}
    return {f"AWS_{name}": value for name, value in settings.items()} | {"no_proxy": "127.0.0.1"}


@contextmanager
def s3_server():
    """Gives its port."""
    from moto.server import ThreadedMotoServer

    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    try:
        yield server.get_host_and_port()[1]
    finally:
        server.stop()


@contextmanager
def faulty_network(port, monkeypatch, up=None, down=None, times=99, stall=False):
    """A relay to the server, whose first connections end, or go silent, after that many bytes up or down."""
    faults = iter(range(times))

    def relay(source, sink, room):
        with suppress(OSError):
            while room > 0 and (data := source.recv(min(room, 1 << 16))):
                sink.sendall(data)
                room -= len(data)
        for end in () if stall and not room else (source, sink):
            with suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)

    class Handler(socketserver.BaseRequestHandler):
        def handle(self):
            rooms = [room if room and faulty else 1 << 30 for faulty in [next(faults, -1) >= 0] for room in (up, down)]
            with socket.create_connection(("127.0.0.1", port)) as server:
                (back := threading.Thread(target=relay, args=(server, self.request, rooms[1]))).start()
                relay(self.request, server, rooms[0])
                back.join()

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Handler) as front, monkeypatch.context() as patch:
        threading.Thread(target=front.serve_forever, args=(0.01,)).start()
        patch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{front.server_address[1]}")
        try:
            yield
        finally:
            front.shutdown()
