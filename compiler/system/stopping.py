"""SIGTERM, Ctrl-C and the time limit as exceptions, so that a job cleans up on its way out."""

from __future__ import annotations

import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from compiler.errors import CompileError, LimitError

STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT)
_received: list[int] = []  # for other threads, which a signal does not interrupt
_conditions: ContextVar[tuple[Callable[[], bool], ...]] = ContextVar("conditions", default=())


class _StoppedError(CompileError):
    category = "Stopped"
    users_fault = True

    def as_result(self) -> dict[str, Any]:
        return super().as_result() | {"CompilationJobStatus": "STOPPED"}


class Stop(BaseException):
    """Not an Exception, so that nothing on the way takes it for a failure."""

    def __init__(self, number: int) -> None:
        self.error = _StoppedError(f"The job was stopped by {signal.Signals(number).name}.")
        self.error.exit_status = 128 + number


def raise_if_stopped() -> None:
    if _received:
        raise Stop(_received[0])
    if any(is_met() for is_met in _conditions.get()):
        raise Stop(signal.SIGTERM)


def pause(seconds: float) -> None:
    """A sleep that a stop cuts short in any thread."""
    end = time.monotonic() + seconds
    while (left := end - time.monotonic()) > 0:
        raise_if_stopped()
        time.sleep(min(left, 0.1))


@contextmanager
def stop_when(is_met: Callable[[], bool]) -> Iterator[None]:
    """Stops this thread's work alone, as a signal would stop that of all."""
    token = _conditions.set((*_conditions.get(), is_met))
    try:
        yield
    finally:
        _conditions.reset(token)


class Deadline:
    """A job's clock. Whatever waits calls `check` as it does."""

    def __init__(self, seconds: float, spent: float = 0.0) -> None:
        self.seconds, self._start = seconds, time.monotonic() - spent

    @property
    def spent(self) -> float:
        return time.monotonic() - self._start

    def check(self, doing: str) -> None:
        raise_if_stopped()
        if self.spent >= self.seconds:
            raise LimitError(f"TimeOut: the job was still {doing} after {self.seconds:g} s (--timeout).")


@contextmanager
def stop_on_signals() -> Iterator[None]:
    """The first signal raises Stop. Later ones, and any that come between two such blocks, wait."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return

    def stop(number: int, _: object) -> None:
        for each in STOP_SIGNALS:
            signal.signal(each, signal.SIG_IGN)
        _received.append(number)
        raise Stop(number)

    handlers = [signal.signal(number, stop) for number in STOP_SIGNALS]
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, ())
    try:
        signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        _received.clear()
        for number, handler in zip(STOP_SIGNALS, handlers, strict=True):
            if signal.getsignal(number) is stop:
                signal.signal(number, handler)
