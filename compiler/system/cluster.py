"""Calls functions on a Dask distributed cluster. It knows nothing of what they do."""

from __future__ import annotations

import logging
import threading
import time
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError
from contextlib import ExitStack, closing, contextmanager, suppress
from typing import Any, TypeVar

from compiler.errors import CompileError, InputError, first_line, missing_extra
from compiler.system.stopping import Stop, raise_if_stopped, stop_when

try:
    import dask.config
    import distributed
except ImportError:
    raise missing_extra("--scheduler", "dask") from None

Result = TypeVar("Result")

CONNECT_SECONDS = 10
NO_WORKER_SECONDS = 60  # time for a worker to restart, or for a cluster to grow from nothing
_POLL_SECONDS = 0.1


class ClusterError(CompileError):
    category = "ClusterFailed"


def _until_cancelled(function: Callable[..., Result], *arguments: Any) -> Result:
    """Runs on the worker. Dask only marks a running task that nobody wants any more, so we watch for that mark."""
    worker = distributed.get_worker()
    task = worker.state.tasks[worker.get_current_task()]
    try:
        with stop_when(lambda: task.state == "cancelled"):
            return function(*arguments)
    except Stop as stop:
        raise stop.error from None


def _new_client(address: str) -> Any:
    try:
        if distributed.comm.parse_address(address)[0] in ("tcp", "tls"):
            distributed.comm.get_address_host_port(address)  # a client with a malformed one hangs when deleted
        return distributed.Client(address, timeout=CONNECT_SECONDS, set_as_default=False)
    except (OSError, ValueError, TypeError, AssertionError) as error:
        raise InputError(f"Cannot reach a Dask scheduler at {address}: {first_line(error)}") from error


class Cluster:
    """Several threads may call it at once."""

    def __init__(self, address: str, lasting: bool) -> None:
        self._address = address
        self._lasting = lasting
        self._client = _new_client(address)
        self._lock = threading.Lock()
        self._had_workers = time.monotonic()

    def close(self) -> None:
        with suppress(Exception):  # the scheduler may have gone
            self._client.close(timeout=CONNECT_SECONDS)

    def _renew(self) -> None:
        """A server's calls come long after it connected, and perhaps after the scheduler has started again."""
        with self._lock:
            self._had_workers = time.monotonic()
            if self._client.status != "running":
                self.close()
                try:
                    self._client = _new_client(self._address)
                except InputError as error:
                    raise ClusterError(error.message) from error

    def slots(self) -> int:
        """How many calls its workers can run at once."""
        return sum(self._client.nthreads().values())

    def _wait(self, future: Any) -> None:
        while not future.done():
            raise_if_stopped()
            if self._client.status != "running":
                raise CancelledError
            if (unseen := time.monotonic() - self._had_workers) > NO_WORKER_SECONDS / 20 and self.slots():
                self._had_workers = time.monotonic()
            elif unseen > NO_WORKER_SECONDS:
                raise ClusterError(f"The scheduler at {self._address} has had no worker for {NO_WORKER_SECONDS} s.")
            time.sleep(_POLL_SECONDS)

    def call(self, function: Callable[..., Result], *arguments: Any) -> Result:
        """The arguments go through the scheduler, which keeps them, so it can repeat a call whose worker dies."""
        if self._lasting:
            self._renew()
        future = None
        try:
            future = self._client.submit(_until_cancelled, function, *arguments, pure=False)
            patience = NO_WORKER_SECONDS
            while True:
                self._wait(future)
                with suppress(TimeoutError):  # the result may be lost with its worker, and then is computed again
                    return future.result(timeout=patience)
                patience *= 2  # or the network is slow
        except (CompileError, Stop):
            if future is not None:
                future.release()
            raise
        except distributed.KilledWorker as error:
            raise ClusterError(f"{error.allowed_failures + 1} workers in turn died while running this.") from error
        except Exception as error:  # a lost connection shows as several kinds, and a worker can raise any
            if isinstance(error, CancelledError) or self._client.status != "running":
                raise ClusterError(f"The connection to the scheduler at {self._address} was lost.") from error
            advice = "Its scheduler and workers need the same neo-compile and Dask as this machine."
            raise ClusterError(f"The cluster could not run this ({first_line(error)}). {advice}") from error


@contextmanager
def connect(address: str, lasting: bool = False) -> Iterator[Cluster]:
    """Dask's own logs and warnings are silenced: every failure comes back as an error of ours."""
    with ExitStack() as stack:
        stack.enter_context(warnings.catch_warnings(action="ignore"))
        stack.enter_context(dask.config.set({"distributed.comm.timeouts.connect": CONNECT_SECONDS}))
        stack.callback(logging.disable, logging.NOTSET)
        logging.disable()
        yield stack.enter_context(closing(Cluster(address, lasting)))
