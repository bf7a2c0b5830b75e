"""Runs tasks side by side. Each spends its time waiting on a child process or a cluster, so threads are enough."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")


def side_by_side(task: Callable[[Item], Result], items: Iterable[Item], count: int) -> list[Result]:
    """The results, in order. On a stop signal, it waits for the running tasks, which poll `raise_if_stopped`."""
    pool = ThreadPoolExecutor(count)
    try:
        return list(pool.map(task, items))
    finally:
        pool.shutdown(cancel_futures=True)
