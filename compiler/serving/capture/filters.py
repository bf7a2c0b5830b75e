"""The middleware between a request and the buffer. Each takes the next step, and returns a step that may call it."""

from __future__ import annotations

import random
import threading
import time
from collections.abc import Callable, Sequence
from functools import reduce

from compiler.serving.capture.buffer import Record

Step = Callable[[Record], None]
Middleware = Callable[[Step], Step]


def chain(middleware: Sequence[Middleware], last: Step) -> Step:
    return reduce(lambda step, wrap: wrap(step), reversed(middleware), last)


def _only_if(wanted: Callable[[Record], bool]) -> Middleware:
    return lambda step: lambda record: step(record) if wanted(record) else None


def matching(conditions: Sequence[tuple[str, str]]) -> Middleware:
    return _only_if(lambda record: record.matches(conditions))


def fraction(share: float, draw: Callable[[], float] = random.random) -> Middleware:
    return _only_if(lambda record: draw() < share)


def rate_limit(per_second: float, clock: Callable[[], float] = time.monotonic) -> Middleware:
    """A token bucket that holds one second's worth, and at least one."""
    most = max(per_second, 1.0)
    tokens, last, lock = most, clock(), threading.Lock()

    def has_token(record: Record) -> bool:
        nonlocal tokens, last
        with lock:
            now = clock()
            tokens, last = min(tokens + (now - last) * per_second, most), now
            allowed = tokens >= 1
            tokens -= allowed
            return allowed

    return _only_if(has_token)
