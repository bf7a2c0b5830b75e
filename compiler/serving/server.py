"""The process of `neo-compile serve`: its socket, its log, and its end."""

from __future__ import annotations

import asyncio
import logging
import socket
import sys
import tempfile
from contextlib import suppress
from functools import partial
from types import FrameType
from typing import Any

import uvicorn
import uvloop

from compiler.errors import InputError
from compiler.runtime import ModelError
from compiler.serving.app import App
from compiler.serving.connections import Connection
from compiler.serving.folder import Folder
from compiler.serving.hosts import Hosts, is_loopback
from compiler.serving.loading import LazyModel, check_runs_here
from compiler.serving.settings import Settings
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


def _check(folder: Folder) -> None:
    if not folder.root.exists():
        raise InputError(f"The artifact or folder {folder.root} does not exist.")
    try:
        if folder.is_one_artifact:
            check_runs_here(folder.root)
        elif not folder.names():
            log.say(f"{folder.root} holds no artifact yet. Put one there, or load one by POST /models.", "warning")
    except ModelError as error:
        raise InputError(str(error)) from error
    except OSError as error:
        raise InputError(f"Cannot list {folder.root}: {error.strerror}.") from error


def _listen(host: str, port: int) -> socket.socket:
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


def _hosts(settings: Settings, host: str, listener: socket.socket) -> Hosts | None:
    """A server that faces the network cannot know its own names, unless it is told them."""
    if settings.allow_host or is_loopback(listener.getsockname()[0]):
        return Hosts([host.lower(), *settings.allow_host])
    return None


def serve(settings: Settings, host: str, port: int, model_class: type[LazyModel] = LazyModel) -> None:
    """Returns after SIGTERM or Ctrl-C, once the requests that were accepted have their answers."""
    _check(folder := Folder(settings.root))
    for name in ("uvicorn.error", "asyncio"):
        logger = logging.getLogger(name)
        logger.handlers, logger.propagate = [_ToOurLog(logging.WARNING)], False
    # Python looks for this folder once, and a search without descriptors would report that there is none.
    with suppress(OSError):
        tempfile.gettempdir()

    async def run(listener: socket.socket) -> None:
        _drop_clients_that_stop_reading(listener, settings.body_timeout)
        app = App(settings, model_class, _hosts(settings, host, listener))
        protocol: Any = partial(Connection, patience=settings.body_timeout)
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
        with server.capture_signals():  # from before the address is known until the capture buffer is saved
            bound, bound_port = listener.getsockname()[:2]
            url = f"http://{f'[{bound}]' if ':' in bound else bound}:{bound_port}"
            names = folder.names()
            what = ", ".join(names) if 0 < len(names) <= 5 else f"{len(names)} models"
            log.say(f"Serving {what} from {folder.root} at {url}", "success", "serving", url=url)
            print(url, flush=True)
            await server.serve([listener])
            app.close()
        log.say("Stopped", event="stopped")

    with _listen(host, port) as listener, asyncio.Runner(loop_factory=uvloop.new_event_loop) as runner:
        runner.run(run(listener))
