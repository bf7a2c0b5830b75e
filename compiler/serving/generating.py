"""Runs a generator's requests as one batch, which each joins between two steps and leaves when it ends."""

from __future__ import annotations

import asyncio
import threading
from collections.abc import AsyncIterator, Callable, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass, field

from compiler.runtime import Generator, Result
from compiler.runtime.generator import Request
from compiler.serving.failures import Refusal, as_refusal
from compiler.serving.formats.generation import Question, event
from compiler.serving.loading import LazyModel, Loaded


@dataclass(eq=False)
class Ticket:
    """One HTTP request's work. The batch's thread puts the parts of its reply in `parts`, and then None."""

    questions: Sequence[Question]
    join: Callable[[list[bytes]], bytes]  # makes one body of the questions' replies
    parts: asyncio.Queue[bytes | Refusal | None] = field(default_factory=asyncio.Queue)
    is_abandoned: bool = False
    requests: list[Request] = field(default_factory=list)
    results: list[Result] = field(default_factory=list)  # of the first so many requests

    @property
    def streams(self) -> bool:
        return self.questions[0].streams

    async def reply(self) -> AsyncIterator[bytes | Refusal]:
        while (part := await self.parts.get()) is not None:
            yield part

    def start(self, model: Generator) -> None:
        for question in self.questions:
            self.requests += model._submit(question.arrays, question.options)

    def new_parts(self) -> list[bytes | Refusal | None]:
        if self.streams:
            return self._new_events()
        while len(self.results) < len(self.requests) and self.requests[len(self.results)].has_finished:
            self.results.append(self.requests[len(self.results)].result())
        if len(self.results) < len(self.requests):
            return []
        results = iter(self.results)
        return [
            self.join([question.reply([next(results) for _ in question.arrays]) for question in self.questions]),
            None,
        ]

    def _new_events(self) -> list[bytes | Refusal | None]:
        result = self.requests[0].result()
        token = {"token": {"text": self.requests[0].new_text(result)}}
        if result.finish_reason:
            return [event(token | self.questions[0].answer(0, result)), None]
        return [event(token | {"generated_text": None})] if token["token"]["text"] else []


class RunningBatch:
    """Its thread lasts while there are tickets, and keeps the model loaded."""

    def __init__(self, model: LazyModel, threads: Executor, count_run: Callable[[int], None]) -> None:
        self._model = model
        self._threads = threads
        self._count_run = count_run
        self._loop = asyncio.get_running_loop()
        self._lock = threading.Lock()
        self._arrived: list[Ticket] = []
        self._is_running = False

    def add(self, ticket: Ticket) -> None:
        with self._lock:
            if not self._is_running:
                self._threads.submit(self._run)
                self._is_running = True
            self._arrived.append(ticket)

    def _take(self) -> list[Ticket]:
        with self._lock:
            taken = self._arrived
            self._arrived = []
        return taken

    def _send(self, ticket: Ticket, parts: Sequence[bytes | Refusal | None]) -> None:
        for part in parts:
            self._loop.call_soon_threadsafe(ticket.parts.put_nowait, part)

    def _run(self) -> None:
        while True:
            with self._lock:
                self._is_running = bool(self._arrived)
                if not self._is_running:
                    return
            tickets: list[Ticket] = []
            try:
                with self._model.use() as loaded:
                    self._step_until_empty(loaded, tickets)
            except Exception as error:
                for ticket in tickets or self._take():
                    self._send(ticket, [as_refusal(error), None])

    def _step_until_empty(self, loaded: Loaded, tickets: list[Ticket]) -> None:
        """A model that is to be unloaded takes no more tickets, so that steady traffic cannot keep it."""
        model: Generator = loaded.model
        without_cache = loaded.bytes - model.cache_bytes
        tickets += self._take()
        while tickets:
            tickets[:] = [ticket for ticket in tickets if self._advance(model, ticket)]
            if tickets:
                self._count_run(len(tickets))
                model._step()
                loaded.bytes = without_cache + model.cache_bytes
            tickets += [] if loaded.leaving else self._take()

    def _advance(self, model: Generator, ticket: Ticket) -> bool:
        """Sends what is new, and returns whether the ticket needs more steps."""
        parts: Sequence[bytes | Refusal | None]
        try:
            if not ticket.requests and not ticket.is_abandoned:
                ticket.start(model)
            parts = [None] if ticket.is_abandoned else ticket.new_parts()
        except Exception as error:
            parts = [as_refusal(error), None]
        self._send(ticket, parts)
        if None in parts:
            model._release(ticket.requests)
        return None not in parts
