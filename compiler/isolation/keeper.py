"""The keeper is a subreaper: the worker's parent, which kills all that the worker started once it or its caller dies.

It adopts orphans, so no process escapes by leaving its session, and it runs no library's code, so it always answers.
"""

from __future__ import annotations

import json
import os
import select
import shutil
import signal
from contextlib import suppress

import psutil

from compiler.isolation.sandbox import prctl

_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36
_POLL_MILLISECONDS = 20


def _end_descendants() -> None:
    with suppress(ChildProcessError):  # there are none left
        while True:
            for process in psutil.Process().children(recursive=True):
                with suppress(psutil.Error):
                    process.kill()
            os.wait()


def _keep(worker: int, folder: str) -> None:
    """A closed stdin says that the supervisor is done or dead. SIGTERM says that it still needs the folder."""
    hang_up = select.poll()
    hang_up.register(0, select.POLLHUP)
    status = -int(signal.SIGTERM)
    while not hang_up.poll(_POLL_MILLISECONDS) and signal.SIGTERM not in signal.sigpending():
        ended, code = os.waitpid(-1, os.WNOHANG)
        if ended == worker:
            status = os.waitstatus_to_exitcode(code)
            break
    _end_descendants()
    if hang_up.poll(0):
        shutil.rmtree(folder, ignore_errors=True)
    os.set_blocking(1, False)
    with suppress(OSError):
        os.write(1, f"\n{json.dumps({'ended': status})}\n".encode())


def fork_worker(folder: str) -> None:
    """Returns only in the new process. This one becomes its keeper."""
    signal.pthread_sigmask(signal.SIG_SETMASK, [signal.SIGTERM])
    prctl(_PR_SET_CHILD_SUBREAPER, 1)
    worker = os.fork()
    if worker:
        _keep(worker, folder)
        os._exit(0)
    prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    signal.pthread_sigmask(signal.SIG_SETMASK, [])
