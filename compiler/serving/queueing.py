"""The requests that wait for one model, and the thread that answers them."""

from __future__ import annotations

import asyncio
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass

from compiler.serving.failures import Refusal, as_refusal
from compiler.serving.loading import LazyModel, Loaded
from compiler.serving.merging import Arrays, answer_all


@dataclass(frozen=True)
class Limits:
    requests: int  # that may wait for one model
    batch_rows: int
    waiting_bytes: int = 1 << 30


@dataclass(slots=True)
class Call:
    """`read` and `write` run on the model's thread: they need its signature, and large bodies would stall the loop."""

    size: int
    read: Callable[[Loaded], Arrays]
    write: Callable[[Loaded, Arrays], bytes]
    reply: asyncio.Future[bytes | Refusal]


class ModelQueue:
    """Never waits for company: a batch is whatever arrived while the one before it ran."""

    def __init__(self, model: LazyModel, limits: Limits, threads: Executor, count_run: Callable[[int], None]) -> None:
        self.model, self._limits, self._threads, self._count_run = model, limits, threads, count_run
        self._loop = asyncio.get_running_loop()
        self._calls: deque[Call] = deque()
        self._lock, self._draining = threading.Lock(), False
        self._empty = asyncio.Event()
        self.waiting = self._waiting_bytes = 0  # these count until a call is answered, and belong to the loop

    def submit(self, call: Call) -> None:
        limits = self._limits
        if self.waiting >= limits.requests or (self.waiting and self._waiting_bytes + call.size > limits.waiting_bytes):
            raise Refusal(429, f"The queue of {self.model.name!r} is full, with {self.waiting} requests. Try again.")
        self.waiting, self._waiting_bytes = self.waiting + 1, self._waiting_bytes + call.size
        with self._lock:
            self._calls.append(call)
            idle, self._draining = not self._draining, True
        if idle:  # at the end of this turn of the loop, so that requests that arrived together stay together
            self._loop.call_soon(self._threads.submit, self._drain)

    async def emptied(self) -> None:
        while self.waiting:
            self._empty.clear()
            await self._empty.wait()

    def _drain(self) -> None:
        while True:
            with self._lock:
                self._draining = bool(self._calls)
                if not self._draining:
                    return
            unanswered: dict[int, Call] = {}
            try:
                with self.model.use() as model:
                    unanswered = self._take()
                    self._answer(model, unanswered)
            except Exception as error:  # all that waited for a load share its failure, so that its retries stay bounded
                self._send([(call, as_refusal(error)) for call in (unanswered or self._take()).values()])

    def _take(self) -> dict[int, Call]:
        return {number: self._calls.popleft() for number in range(len(self._calls))}

    def _answer(self, model: Loaded, calls: dict[int, Call]) -> None:
        """Takes each call out of `calls` as it is answered."""

        def readable() -> Iterator[tuple[int, Arrays]]:
            for number in list(calls):
                try:
                    arrays = calls[number].read(model)
                except Exception as error:
                    self._send([(calls.pop(number), as_refusal(error))])
                else:
                    yield number, arrays

        def written(call: Call, result: Arrays | Refusal) -> tuple[Call, bytes | Refusal]:
            try:
                return call, result if isinstance(result, Refusal) else call.write(model, result)
            except Exception as error:
                return call, as_refusal(error)

        for results in answer_all(model, readable(), self._limits.batch_rows, self._count_run):
            self._send([written(calls.pop(number), result) for number, result in results])

    def _send(self, replies: Sequence[tuple[Call, bytes | Refusal]]) -> None:
        self._loop.call_soon_threadsafe(self._deliver, replies)

    def _deliver(self, replies: Sequence[tuple[Call, bytes | Refusal]]) -> None:
        for call, reply in replies:
            self.waiting, self._waiting_bytes = self.waiting - 1, self._waiting_bytes - call.size
            if not call.reply.cancelled():
                call.reply.set_result(reply)
        if not self.waiting:
            self._empty.set()
