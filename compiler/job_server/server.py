"""The process of `neo-compile job-server`."""

from __future__ import annotations

import socket
from contextlib import ExitStack

from compiler.batch.run import builders
from compiler.errors import InputError
from compiler.job_server.app import PATIENCE_SECONDS, App
from compiler.job_server.operations import Operations
from compiler.job_server.runner import Runner
from compiler.job_server.settings import Settings
from compiler.job_server.signatures import read_keys
from compiler.job_server.store import open_store
from compiler.serving import listening
from compiler.serving.hosts import is_loopback
from compiler.system import log


def _check_root(settings: Settings) -> None:
    if settings.root is None:
        return
    if not settings.root.is_dir():
        raise InputError(f"--root {settings.root} is not a folder.")
    if settings.key_file and settings.key_file.resolve().is_relative_to(settings.root):
        raise InputError("--key-file lies under --root, where clients can name files. Put it elsewhere.")


def _keys(settings: Settings, listener: socket.socket) -> dict[str, str]:
    address = listener.getsockname()[0]
    if settings.key_file:
        return read_keys(settings.key_file)
    if not is_loopback(address):
        raise InputError(f"Other machines can reach {address}, so the server needs --key-file.")
    return {}


def serve(settings: Settings, host: str, port: int) -> None:
    """Returns after SIGTERM or Ctrl-C."""
    _check_root(settings)
    with ExitStack() as stack:
        listener = stack.enter_context(listening.listen(host, port))
        keys = _keys(settings, listener)
        store = stack.enter_context(open_store(settings.state))
        build, usual_workers = stack.enter_context(builders(settings.scheduler, lasting=True))
        runner = Runner(store, settings, build)
        app = App(Operations(store, runner, settings), listening.hosts_of(listener, host, settings.allow_host), keys)
        stack.enter_context(runner.working(settings.workers or usual_workers))

        async def run() -> None:
            async with listening.serving(app, listener, PATIENCE_SECONDS, f"Taking jobs, kept in {settings.state},"):
                pass

        listening.run(run())
    log.say("Stopped", event="stopped")
