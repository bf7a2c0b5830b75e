"""Calls `worker.py` under time and memory limits, so that a crash or a hang becomes an ordinary error."""

from __future__ import annotations

import json
import os
import pickle
import select
import shutil
import signal
import subprocess
import sys
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

from compiler.errors import CompileError, InputError, LimitError, ResourceError, full_disk, says_no_memory
from compiler.isolation.access import Access
from compiler.isolation.sandbox import without_credentials
from compiler.request.job import STAGES, Listener
from compiler.system.scratch import Scratch
from compiler.system.stopping import Deadline
from compiler.version import PACKAGE_FOLDER

POLL_SECONDS = 0.1
MEMORY_SHARE = 0.9  # of the machine's: past it, the kernel would pick a process to kill
_CGROUP_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")
_LOG_TAIL = 8000
_KEEPER_SECONDS = 10
_PARSER_CRASHES = (signal.SIGSEGV, signal.SIGBUS, signal.SIGABRT, signal.SIGFPE)
_FULL_BYTES = 1 << 20
_FULL_WORDS = ("No space left on device", "NoSpaceLeft", "Disk quota exceeded", "DiskQuota")


def _default_memory_mb() -> int:
    available = [psutil.virtual_memory().total]
    for path in _CGROUP_LIMITS:
        with suppress(OSError, ValueError):
            available.append(int(Path(path).read_text()))
    return int(min(available) * MEMORY_SHARE) >> 20


def _resident_mb(keeper: int) -> int:
    total = 0
    for process in psutil.Process(keeper).children(recursive=True):
        with suppress(psutil.Error):  # a process may end while we count
            total += process.memory_info().rss
    return total >> 20


def _environment(temporary: Path) -> dict[str, str]:
    """The worker finds the modules that we found, and its temporary files go when its folder does."""
    search = dict.fromkeys([*filter(os.path.isabs, sys.path), str(PACKAGE_FOLDER.parent)])
    settings = {"PYTHONPATH": os.pathsep.join(search), "PYTHONHASHSEED": "0", "TMPDIR": str(temporary)}
    return without_credentials(os.environ) | settings | {"ORT_DISABLE_TELEMETRY": "1"}


def _crash(stage: str, status: int, log: str) -> CompileError:
    if status == -signal.SIGKILL:
        return ResourceError(f"The system killed the {stage} stage, most likely for want of memory.")
    if says_no_memory(log):
        return ResourceError(f"The job ran out of memory in the {stage} stage.")
    how = signal.strsignal(-status) if status < 0 else f"exit status {status}"
    if stage == "load" and -status in _PARSER_CRASHES:
        return InputError(f"Framework cannot load the model: it crashed ({how}). The file is probably damaged.")
    return CompileError(f"The {stage} stage crashed ({how}). Run again with --debug to see its log.")


class Worker:
    """Starts at the first call, and again after a crash or a limit. Closing it removes `folder`."""

    def __init__(self, folder: Path, access: Access, memory_mb: int | None = None) -> None:
        self.folder = folder
        self.scratch = Scratch(folder)
        self.access = access
        self.memory_mb = memory_mb or _default_memory_mb()
        self._over_memory = LimitError if memory_mb else ResourceError  # by whose limit it is
        self.unconfined: Sequence[str] = ()  # what the kernel would not deny it
        self._keeper: subprocess.Popen[bytes] | None = None
        self._lines: deque[bytes] = deque()
        self._stage: str | None = None

    def __enter__(self) -> Worker:
        return self

    def __exit__(self, *_: object) -> None:
        self._end(keep_folder=False)

    def call(self, name: str, arguments: Sequence[Any], deadline: Deadline, listener: Listener | None = None) -> Any:
        """`name` is `module.Class.method`. The method also gets a function that reports its stage."""
        self._stage = None
        try:
            answer = self._answer(pickle.dumps((name, arguments)), deadline, listener)
        except CompileError as error:
            self._end(keep_folder=True)
            raise self._explained(error) from None
        if "error" in answer:
            raise self._explained(CompileError.from_json(answer["error"]))
        return answer["result"]

    def _answer(self, request: bytes, deadline: Deadline, listener: Listener | None) -> dict[str, Any]:
        unsent = b"" if self._keeper else self._start()
        for event in self._events(unsent + pickle.dumps(request), deadline):
            if "stage" in event:
                self._stage = event["stage"]
                if listener:
                    listener(event["stage"], event["done"], event["total"])
            elif "unconfined" in event:
                self.unconfined = event["unconfined"]
            elif "ended" in event:
                raise _crash(self._stage or STAGES[0], event["ended"], self._log_tail())
            else:
                return event
        raise _crash(self._stage or STAGES[0], -signal.SIGKILL, "")  # the keeper itself has gone

    def _start(self) -> bytes:
        """Returns the worker's first message."""
        for part in (self.scratch.work, self.scratch.temporary):
            part.mkdir(exist_ok=True)
        command, pipe = [sys.executable, "-P", "-m", "compiler.isolation.worker", str(self.folder)], subprocess.PIPE
        with (self.folder / "log").open("wb") as log:
            self._keeper = subprocess.Popen(
                command, stdin=pipe, stdout=pipe, stderr=log, env=_environment(self.scratch.temporary), process_group=0
            )
        self._lines = deque([b""])
        return pickle.dumps(self.access)

    def _events(self, unsent: bytes, deadline: Deadline) -> Iterator[dict[str, Any]]:
        """Never blocks for long, not even to send, so that the limits hold whatever the worker does."""
        assert self._keeper and self._keeper.stdin and self._keeper.stdout
        requests, answers, poller = self._keeper.stdin.fileno(), self._keeper.stdout.fileno(), select.poll()
        os.set_blocking(requests, False)
        poller.register(answers, select.POLLIN)
        poller.register(requests, select.POLLOUT)
        rest = memoryview(unsent)
        while True:
            while len(self._lines) > 1:  # the last is not whole yet
                with suppress(ValueError):  # a crash can cut a line short
                    event = json.loads(self._lines.popleft())
                    yield event
            deadline.check(f"in the {self._stage or STAGES[0]} stage")
            if _resident_mb(self._keeper.pid) > self.memory_mb:
                stage = self._stage or STAGES[0]
                raise self._over_memory(
                    f"The {stage} stage needed more than {self.memory_mb} MiB of memory (--max-memory)."
                )
            ready = dict(poller.poll(POLL_SECONDS * 1000))
            if answers in ready:
                if not (data := os.read(answers, 1 << 16)):
                    return
                self._lines.extend((self._lines.pop() + data).split(b"\n"))
            if requests in ready:
                try:
                    rest = rest[os.write(requests, rest) :]
                except BrokenPipeError:
                    rest = rest[:0]
                if not rest:
                    poller.unregister(requests)

    def _log_tail(self) -> str:
        with suppress(OSError), (self.folder / "log").open("rb") as log:
            log.seek(max(os.fstat(log.fileno()).st_size - _LOG_TAIL, 0))
            return log.read(_LOG_TAIL).decode(errors="replace")
        return ""

    def _explained(self, error: CompileError) -> CompileError:
        error.details = self._log_tail() + error.details
        with suppress(OSError):  # LLVM and the linker each fail in their own way on a full disk
            said = any(words in error.message + error.details for words in _FULL_WORDS)
            if said or (not error.users_fault and shutil.disk_usage(self.folder).free < _FULL_BYTES):
                details, error = error.details, full_disk()
                error.details = details
        error.stage = self._stage
        return error

    def _end(self, keep_folder: bool) -> None:
        if not self._keeper:
            return
        with self._keeper as keeper:
            assert keeper.stdin and keeper.stdout
            self._keeper = None
            if keep_folder:
                os.kill(keeper.pid, signal.SIGTERM)
            else:
                keeper.stdin.close()
            with suppress(subprocess.TimeoutExpired):
                keeper.wait(_KEEPER_SECONDS)
            with suppress(ProcessLookupError):  # there is something left only if the keeper was killed or is stuck
                os.killpg(keeper.pid, signal.SIGKILL)
