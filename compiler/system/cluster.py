"""Calls functions on a Dask distributed cluster. It knows nothing of what they do."""

from __future__ import annotations

import logging
import time
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, TypeVar

from compiler.errors import CompileError, InputError, first_line, missing_extra
from compiler.system.stopping import raise_if_stopped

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


class Cluster:
    """Several threads may call it at once."""

    def __init__(self, client: Any, address: str) -> None:
        self._client, self._address = client, address
        self._had_workers = time.monotonic()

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
        try:
            future = self._client.submit(function, *arguments, pure=False)
            patience = NO_WORKER_SECONDS
            while True:
                self._wait(future)
                with suppress(TimeoutError):  # the result may be lost with its worker, and then is computed again
                    return future.result(timeout=patience)
                patience *= 2  # or the network is slow
        except CompileError:
            raise
        except distributed.KilledWorker as error:
            raise ClusterError(f"{error.allowed_failures + 1} workers in turn died while running this.") from error
        except Exception as error:  # a lost connection shows as several kinds, and a worker can raise any
            if isinstance(error, CancelledError) or self._client.status != "running":
                raise ClusterError(f"The connection to the scheduler at {self._address} was lost.") from error
            advice = "Its scheduler and workers need the same neo-compile and Dask as this machine."
            raise ClusterError(f"The cluster could not run this ({first_line(error)}). {advice}") from error


@contextmanager
def connect(address: str) -> Iterator[Cluster]:
    """Dask's own logs and warnings are silenced: every failure comes back as an error of ours."""
    with ExitStack() as stack:
        stack.enter_context(warnings.catch_warnings(action="ignore"))
        stack.enter_context(dask.config.set({"distributed.comm.timeouts.connect": CONNECT_SECONDS}))
        stack.callback(logging.disable, logging.NOTSET)
        logging.disable()
        try:
            if distributed.comm.parse_address(address)[0] in ("tcp", "tls"):
                distributed.comm.get_address_host_port(address)  # a client with a malformed one hangs when deleted
            client = distributed.Client(address, timeout=CONNECT_SECONDS, set_as_default=False)
        except (OSError, ValueError, TypeError, AssertionError) as error:
            raise InputError(f"Cannot reach a Dask scheduler at {address}: {first_line(error)}") from error
        try:
            yield Cluster(client, address)
        finally:
            with suppress(Exception):  # the scheduler may have gone
                client.close(timeout=CONNECT_SECONDS)
