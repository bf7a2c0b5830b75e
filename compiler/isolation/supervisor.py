"""Holds a confined child process to limits of time and memory. A crash or a hang becomes an ordinary error."""

from __future__ import annotations

import os
import shutil
import signal
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import psutil

from compiler.errors import CompileError, InputError, LimitError, ResourceError, full_disk, says_no_memory
from compiler.isolation.access import Access
from compiler.isolation.child import Child, CrashError
from compiler.isolation.sandbox import without_credentials
from compiler.request.job import STAGES, Listener
from compiler.system.scratch import Scratch
from compiler.system.stopping import Deadline

MEMORY_SHARE = 0.9  # of the machine's: past it, the kernel would pick a process to kill
_CGROUP_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")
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
    """A confined child process. It starts again after a crash or a limit. Closing it removes `folder`."""

    def __init__(self, folder: Path, access: Access, memory_mb: int | None = None) -> None:
        self.scratch = Scratch(folder)
        self.unconfined: Sequence[str] = ()  # what the kernel would not deny it
        self._memory_mb = memory_mb or _default_memory_mb()
        self._over_memory = LimitError if memory_mb else ResourceError  # by whose limit it is
        self._stage: str | None = None
        settings = {"PYTHONHASHSEED": "0", "TMPDIR": str(self.scratch.temporary), "ORT_DISABLE_TELEMETRY": "1"}
        self._child = Child(folder, without_credentials(os.environ) | settings, access)

    def __enter__(self) -> Worker:
        return self

    def __exit__(self, *_: object) -> None:
        self._child.end(keep_folder=False)

    def call(self, name: str, arguments: Sequence[Any], deadline: Deadline, listener: Listener | None = None) -> Any:
        """Calls `module.Class.method` with the arguments, and with a function that reports its stage."""
        self._stage = None
        for part in (self.scratch.work, self.scratch.temporary):
            part.mkdir(exist_ok=True)
        try:
            return self._child.call(name, arguments, partial(self._enforce, deadline), partial(self._note, listener))
        except CrashError as crash:
            self._child.end(keep_folder=True)
            raise self._explained(_crash(self._stage or STAGES[0], crash.status, self._child.log_tail())) from None
        except CompileError as error:
            raise self._explained(error) from None

    def _note(self, listener: Listener | None, event: dict[str, Any]) -> None:
        if "unconfined" in event:
            self.unconfined = event["unconfined"]
            return
        self._stage = event["stage"]
        if listener:
            listener(event["stage"], event["done"], event["total"])

    def _enforce(self, deadline: Deadline) -> None:
        """Ends the process, and raises, if it has passed a limit."""
        assert self._child.keeper
        stage = self._stage or STAGES[0]
        try:
            deadline.check(f"in the {stage} stage")
            if _resident_mb(self._child.keeper.pid) > self._memory_mb:
                raise self._over_memory(
                    f"The {stage} stage needed more than {self._memory_mb} MiB of memory (--max-memory)."
                )
        except CompileError:
            self._child.end(keep_folder=True)
            raise

    def _explained(self, error: CompileError) -> CompileError:
        details = self._child.log_tail() + error.details
        with suppress(OSError):  # LLVM and the linker each fail in their own way on a full disk
            said = any(words in error.message + details for words in _FULL_WORDS)
            if said or (not error.users_fault and shutil.disk_usage(self.scratch.root).free < _FULL_BYTES):
                error = full_disk()
        error.details = details
        error.stage = self._stage
        return error
