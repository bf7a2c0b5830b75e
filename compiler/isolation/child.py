"""Calls our own code in a child process, which ends with this one. `worker.py` is the other end."""

from __future__ import annotations

import json
import os
import pickle
import select
import signal
import subprocess
import sys
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from compiler.errors import CompileError
from compiler.version import PACKAGE_FOLDER

_POLL_MILLISECONDS = 100
_LOG_TAIL_BYTES = 8000
_SHUTDOWN_SECONDS = 10


class CrashError(Exception):
    """The child ended without answering. A negative status is a signal."""

    def __init__(self, status: int) -> None:
        self.status = status


class Child:
    """Starts at the first call, and again after `end`. With an `Access` to files, it confines itself to them."""

    def __init__(self, folder: Path, environment: Mapping[str, str], access: object = None) -> None:
        search = dict.fromkeys([*filter(os.path.isabs, sys.path), str(PACKAGE_FOLDER.parent)])
        self._environment = {**environment, "PYTHONPATH": os.pathsep.join(search)}  # so it finds the same modules
        self._folder = folder
        self._access = access
        self._lines: deque[bytes] = deque()
        self.keeper: subprocess.Popen[bytes] | None = None  # the worker's parent, which `keeper.py` describes

    def call(
        self,
        name: str,
        arguments: Sequence[Any],
        check: Callable[[], None],
        on_event: Callable[[dict[str, Any]], None] | None = None,
    ) -> Any:
        """Calls `module.Class.method`, and raises what it raises. `check` is polled, and may raise to give up."""
        unsent = b"" if self.keeper else self._start()
        request = pickle.dumps((name, arguments))  # pickled twice, so that a failure to unpickle it is answered too
        for event in self._events(unsent + pickle.dumps(request), check):
            if "result" in event:
                return event["result"]
            if "error" in event:
                raise CompileError.from_json(event["error"])
            if "ended" in event:
                raise CrashError(event["ended"])
            if on_event:
                on_event(event)
        raise CrashError(-signal.SIGKILL)  # the keeper itself has gone

    def _start(self) -> bytes:
        """Starts the process, and returns the first message to send it."""
        command = [sys.executable, "-P", "-m", "compiler.isolation.worker", str(self._folder)]
        pipe = subprocess.PIPE
        with (self._folder / "log").open("wb") as log:  # in a group of its own, so that Ctrl-C comes to us alone
            self.keeper = subprocess.Popen(
                command, stdin=pipe, stdout=pipe, stderr=log, env=self._environment, process_group=0
            )
        self._lines = deque([b""])
        return pickle.dumps(self._access)

    def _events(self, unsent: bytes, check: Callable[[], None]) -> Iterator[dict[str, Any]]:
        """Sends and receives without blocking for long, so that `check` runs whatever the child does."""
        assert self.keeper and self.keeper.stdin and self.keeper.stdout
        requests = self.keeper.stdin.fileno()
        answers = self.keeper.stdout.fileno()
        os.set_blocking(requests, False)
        poller = select.poll()
        poller.register(answers, select.POLLIN)
        poller.register(requests, select.POLLOUT)
        rest = memoryview(unsent)
        while True:
            while len(self._lines) > 1:  # the last is not whole yet
                with suppress(ValueError):  # a crash can cut a line short
                    event = json.loads(self._lines.popleft())
                    yield event
            check()
            ready = dict(poller.poll(_POLL_MILLISECONDS))
            if answers in ready:
                data = os.read(answers, 1 << 16)
                if not data:
                    return
                self._lines.extend((self._lines.pop() + data).split(b"\n"))
            if requests in ready:
                try:
                    rest = rest[os.write(requests, rest) :]
                except BrokenPipeError:
                    rest = rest[:0]
                if not rest:
                    poller.unregister(requests)

    def log_tail(self) -> str:
        with suppress(OSError), (self._folder / "log").open("rb") as log:
            log.seek(max(os.fstat(log.fileno()).st_size - _LOG_TAIL_BYTES, 0))
            return log.read(_LOG_TAIL_BYTES).decode(errors="replace")
        return ""

    def end(self, keep_folder: bool) -> None:
        if not self.keeper:
            return
        with self.keeper as keeper:
            assert keeper.stdin and keeper.stdout
            self.keeper = None
            if keep_folder:
                os.kill(keeper.pid, signal.SIGTERM)
            else:
                keeper.stdin.close()
            with suppress(subprocess.TimeoutExpired):
                keeper.wait(_SHUTDOWN_SECONDS)
            with suppress(ProcessLookupError):  # there is something left only if the keeper was killed or is stuck
                os.killpg(keeper.pid, signal.SIGKILL)
