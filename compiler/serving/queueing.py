"""The requests that wait for one model, and the threads that answer them."""

from __future__ import annotations

import asyncio
import threading
from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor
from contextlib import contextmanager
from dataclasses import dataclass, field

from compiler.serving.bodies import SMALL_BYTES
from compiler.serving.failures import Refusal, as_refusal
from compiler.serving.formats.json_texts import Texts
from compiler.serving.generating import RunningBatch, Ticket
from compiler.serving.loading import LazyModel, Loaded
from compiler.serving.merging import Arrays, answer_all

_LANE_BYTES = (SMALL_BYTES, 1 << 20)  # the largest body of each lane but the last


@dataclass(frozen=True)
class Limits:
    requests: int  # that may wait for one model
    batch_rows: int


@dataclass(slots=True)
class Call:
    """`read` and `write` run on a lane's thread: they need its signature, and large bodies would stall the loop."""

    size: int
    read: Callable[[Loaded], Arrays | Texts | Ticket]
    write: Callable[[Loaded, Arrays], bytes]
    reply: asyncio.Future[bytes | Refusal | Ticket]


@dataclass
class _Lane:
    """Calls of like size, which one thread answers. Small bodies thus never wait while a large one is parsed."""

    calls: list[Call] = field(default_factory=list)
    draining: bool = False


def _answer_texts(model: Loaded, requests: Sequence[Texts]) -> list[Arrays | Refusal]:
    """Texts share calls across requests. If a call fails, each request is run by itself."""
    try:
        results = iter(model.text.answer(model.run, [text for request in requests for text in request.encoded]))
    except Exception as error:
        return [_answer_texts(model, [it])[0] for it in requests] if requests[1:] else [as_refusal(error)]
    return [[next(results) for _ in request.encoded] for request in requests]


class ModelQueue:
    """Never waits for company: a batch is whatever arrived in its lane while the one before it ran."""

    def __init__(self, model: LazyModel, limits: Limits, threads: Executor, count_run: Callable[[int], None]) -> None:
        self.model, self._limits, self._threads, self._count_run = model, limits, threads, count_run
        self._loop = asyncio.get_running_loop()
        self._lanes = [_Lane() for _ in range(len(_LANE_BYTES) + 1)]
        self._lock = threading.Lock()
        self._empty = asyncio.Event()
        self._batch = RunningBatch(model, threads, count_run)
        self.waiting = 0  # it counts a call until that is answered, and belongs to the loop

    def submit(self, call: Call) -> None:
        if self.waiting >= self._limits.requests:
            raise Refusal(429, f"The queue of {self.model.name!r} is full, with {self.waiting} requests. Try again.")
        lane = self._lanes[bisect_left(_LANE_BYTES, call.size)]
        with self._lock:
            lane.calls.append(call)
            idle = not lane.draining
            lane.draining = True
        self.waiting += 1
        if idle:  # at the end of this turn of the loop, so that requests that arrived together stay together
            self._loop.call_soon(self._start, lane)

    @contextmanager
    def generating(self, ticket: Ticket) -> Iterator[None]:
        """The ticket counts as waiting until the block ends."""
        self._batch.add(ticket)
        self.waiting += 1
        try:
            yield
        finally:
            self.waiting -= 1
            if not self.waiting:
                self._empty.set()

    async def emptied(self) -> None:
        while self.waiting:
            self._empty.clear()
            await self._empty.wait()

    def _start(self, lane: _Lane) -> None:
        try:
            self._threads.submit(self._drain, lane)
        except (RuntimeError, MemoryError) as error:  # the system has no room for another thread
            lane.draining = False
            self._deliver([(call, as_refusal(error)) for call in self._take(lane).values()])

    def _drain(self, lane: _Lane) -> None:
        while True:
            with self._lock:
                lane.draining = bool(lane.calls)
                if not lane.draining:
                    return
            unanswered: dict[int, Call] = {}
            try:
                with self.model.use() as model:
                    unanswered = self._take(lane)
                    self._answer(model, unanswered)
            except Exception as error:  # all that waited for a load share its failure, so that its retries stay bounded
                self._send([(call, as_refusal(error)) for call in (unanswered or self._take(lane)).values()])

    def _take(self, lane: _Lane) -> dict[int, Call]:
        with self._lock:
            taken = dict(enumerate(lane.calls))
            lane.calls.clear()
        return taken

    def _answer(self, model: Loaded, calls: dict[int, Call]) -> None:
        """Takes each call out of `calls` as it is answered."""

        texts: dict[int, Texts] = {}

        def readable() -> Iterator[tuple[int, Arrays]]:
            for number in list(calls):
                try:
                    arrays = calls[number].read(model)
                except Exception as error:
                    self._send([(calls.pop(number), as_refusal(error))])
                    continue
                if isinstance(arrays, Ticket):
                    self._send([(calls.pop(number), arrays)])
                elif isinstance(arrays, Texts):
                    texts[number] = arrays
                else:
                    yield number, arrays

        def written(call: Call, result: Arrays | Refusal) -> tuple[Call, bytes | Refusal]:
            try:
                return call, result if isinstance(result, Refusal) else call.write(model, result)
            except Exception as error:
                return call, as_refusal(error)

        for results in answer_all(model, readable(), self._limits.batch_rows, self._count_run):
            self._send([written(calls.pop(number), result) for number, result in results])
        if texts:
            self._count_run(len(texts))
            results_of = zip(texts, _answer_texts(model, list(texts.values())), strict=True)
            self._send([written(calls.pop(number), result) for number, result in results_of])

    def _send(self, replies: Sequence[tuple[Call, bytes | Refusal | Ticket]]) -> None:
        self._loop.call_soon_threadsafe(self._deliver, replies)

    def _deliver(self, replies: Sequence[tuple[Call, bytes | Refusal | Ticket]]) -> None:
        for call, reply in replies:
            self.waiting -= 1
            if isinstance(reply, Refusal):  # its traceback would keep the body until the next garbage collection
                reply = Refusal(reply.status, reply.message)
            if not call.reply.cancelled():
                call.reply.set_result(reply)
        if not self.waiting:
            self._empty.set()
