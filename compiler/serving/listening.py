"""What our HTTP servers share: the socket, uvicorn's settings and log, and an orderly end."""

from __future__ import annotations

import asyncio
import logging
import socket
import sys
from collections.abc import AsyncIterator, Coroutine, Sequence
from contextlib import asynccontextmanager
from functools import partial
from types import FrameType
from typing import Any

import uvicorn
import uvloop
from starlette.types import ASGIApp

from compiler.errors import InputError
from compiler.serving.connections import Connection
from compiler.serving.hosts import Hosts, is_loopback
from compiler.system import log

DRAIN_SECONDS = 25  # SageMaker and Kubernetes kill 30 s after SIGTERM
_KEEP_ALIVE_SECONDS = 75  # longer than a load balancer's, which would otherwise send on a closing connection
_BACKLOG = 2048


class _Server(uvicorn.Server):
    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """A drained server has done its job, so it does not raise the signal again. A second one ends the wait."""
        self.force_exit, self.should_exit = self.should_exit, True


class _ToOurLog(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        cause = f" ({record.exc_info[1]!r})" if record.exc_info else ""
        log.say(record.getMessage().strip() + cause, "error" if record.levelno >= logging.ERROR else "warning")


def listen(host: str, port: int) -> socket.socket:
    try:
        family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        return socket.create_server(address, family=family, backlog=_BACKLOG)
    except (OSError, UnicodeError) as error:
        why = str(getattr(error, "strerror", None) or error).partition(" (while")[0]
        raise InputError(f"Cannot listen on {host} port {port}: {why}.") from error


def _drop_clients_that_stop_reading(listener: socket.socket, seconds: float) -> None:
    """Their replies would stay in memory for ever. Connections inherit the option from the listener."""
    if sys.platform == "linux":
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, int(min(seconds * 1000, 2**31 - 1)))


def hosts_of(listener: socket.socket, host: str, allowed: Sequence[str]) -> Hosts | None:
    """A server that faces the network cannot know its own names, unless it is told them."""
    if allowed or is_loopback(listener.getsockname()[0]):
        return Hosts([host.lower(), *allowed])
    return None


@asynccontextmanager
async def serving(app: ASGIApp, listener: socket.socket, patience: float, what: str) -> AsyncIterator[None]:
    """Serves until SIGTERM or Ctrl-C. The block runs after that, where no further signal can interrupt it."""
    _drop_clients_that_stop_reading(listener, patience)
    protocol: Any = partial(Connection, patience=patience)
    config = uvicorn.Config(
        app,
        http=protocol,
        ws="none",
        lifespan="off",
        backlog=_BACKLOG,
        log_config=None,
        access_log=False,
        proxy_headers=False,
        server_header=False,
        timeout_keep_alive=_KEEP_ALIVE_SECONDS,
        timeout_graceful_shutdown=DRAIN_SECONDS,
    )
    server = _Server(config)
    with server.capture_signals():
        address, port = listener.getsockname()[:2]
        url = f"http://{f'[{address}]' if ':' in address else address}:{port}"
        log.say(f"{what} at {url}", "success", "serving", url=url)
        print(url, flush=True)
        await server.serve([listener])
        yield


def run(main: Coroutine[Any, Any, None]) -> None:
    for name in ("uvicorn.error", "asyncio"):
        logger = logging.getLogger(name)
        logger.handlers = [_ToOurLog(logging.WARNING)]
        logger.propagate = False
    with asyncio.Runner(loop_factory=uvloop.new_event_loop) as runner:
        runner.run(main)
