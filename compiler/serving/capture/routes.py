"""Capture in a running server: what it records, and the routes under /capture."""

from __future__ import annotations

import asyncio
import re
import threading
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from compiler.errors import InputError
from compiler.serving.capture import files, filters
from compiler.serving.capture.buffer import MAX_METADATA_BYTES, Buffer, Record
from compiler.serving.capture.sampling import sample
from compiler.serving.failures import Refusal, bad_input, is_shortage
from compiler.serving.formats.json_values import as_lists
from compiler.serving.loading import Loaded
from compiler.serving.merging import Arrays
from compiler.serving.messages import PAGE_SIZE, json_reply, page, read_object
from compiler.serving.settings import CaptureSettings, read_condition
from compiler.system import log

MAX_SAMPLE = 10_000
_HEADERS = {
    "content_type": b"content-type",
    "inference_id": b"x-amzn-sagemaker-inference-id",
    "custom_attributes": b"x-amzn-sagemaker-custom-attributes",
}
_HEADER_LENGTH = 1024  # SageMaker's limit on custom attributes


def _metadata(headers: Mapping[bytes, bytes]) -> dict[str, str]:
    """Only these headers, since others may hold credentials. Attributes such as `a=1, b=2` also become keys."""
    found = {
        key: headers[name][:_HEADER_LENGTH].decode(errors="replace")
        for key, name in _HEADERS.items()
        if name in headers
    }
    pairs = (item.partition("=") for item in re.split("[,;]", found.get("custom_attributes", "")))
    return {key.strip(): value.strip() for key, equals, value in pairs if equals and key.strip()} | found


def _describe(record: Record, values: bool = False) -> dict[str, Any]:
    def described(array: np.ndarray) -> dict[str, Any]:
        return {"dtype": array.dtype.name, "shape": array.shape} | ({"values": as_lists(array)} if values else {})

    inputs = {name: described(array) for name, array in record.inputs.items()}
    return {"id": record.id, "time": record.time, "model": record.model, "metadata": record.metadata, "inputs": inputs}


def _whole_number(request: Request, name: str, least: int, most: int) -> int | None:
    if (text := request.query_params.get(name)) is None:
        return None
    if not (text.isdecimal() and len(text) < 30 and least <= int(text) <= most):
        raise bad_input(f"{name} must be a whole number from {least} to {most}, not {text!r:.40}.")
    return int(text)


def _only_parameters(request: Request, *known: str) -> None:
    """A misspelt condition must not list or delete every record."""
    if unknown := set(request.query_params) - set(known):
        raise bad_input(f"There is no parameter {min(unknown)!r:.40} here, only {', '.join(known)}.")


class Capture:
    def __init__(self, settings: CaptureSettings) -> None:
        self.buffer, self._file = Buffer(settings.records, settings.max_bytes), settings.file
        middleware = [filters.matching(settings.conditions), filters.fraction(settings.fraction)]
        middleware += [filters.rate_limit(settings.rate)] if settings.rate else []  # last, to count only what is kept
        self._offer = filters.chain(middleware, self.buffer.add)
        self._saving = threading.Lock()
        if self._file and self._file.exists():
            saved = files.load(self._file)
            self.buffer.merge(saved)
            if len(self.buffer.records()) < len(saved):
                advice = "Raise --capture or --capture-memory, or name another file."
                raise InputError(f"The {len(saved)} requests in {self._file} do not fit the buffer. {advice}")
        elif self._file:
            files.save(self._file, [])  # now, and not at the end, is the time to learn that it cannot be written

    def recorder(self, headers: Mapping[bytes, bytes]) -> Callable[[Loaded, Arrays], None]:
        def record(model: Loaded, arrays: Arrays) -> None:
            inputs = {spec["name"]: array for spec, array in zip(model.inputs, arrays, strict=True)}
            batch = (model.axis.size or -1) if model.axis else None
            self._offer(Record(model.name, inputs, batch, _metadata(headers)))

        return record

    def save(self, path: Path) -> int:
        with self._saving:  # so that an older snapshot cannot land last
            files.save(path, records := self.buffer.records())
        log.say(f"Saved {len(records)} captured requests to {path}", event="saved")
        return len(records)

    def routes(self) -> list[Route]:
        return [
            Route("/capture/records", self._records, methods=["GET", "DELETE"]),
            Route("/capture/records/{id}", self._record, methods=["GET", "PATCH", "DELETE"]),
            Route("/capture/sample", self._sample),
            Route("/capture/save", self._save, methods=["POST"]),
            Route("/capture/load", self._load, methods=["POST"]),
        ]

    def _matching(self, request: Request) -> list[Record]:
        try:
            conditions = list(map(read_condition, request.query_params.getlist("match")))
        except ValueError as error:
            raise bad_input(f"match: {error}.") from None
        return [record for record in self.buffer.records() if record.matches(conditions)]

    async def _records(self, request: Request) -> Response:
        if request.method == "DELETE":
            _only_parameters(request, "match")
            return json_reply({"deleted": self.buffer.delete(record.id for record in self._matching(request))})
        _only_parameters(request, "match", "next_page_token", "nextPageToken")
        records = {record.id: record for record in self._matching(request)}
        return json_reply(page(request, "records", records, _describe))

    async def _record(self, request: Request) -> Response:
        record = self.buffer.get(request.path_params["id"])
        if request.method == "DELETE":
            return json_reply({"deleted": self.buffer.delete([record.id])})
        if request.method == "PATCH":
            changes = await read_object(request, 4 * MAX_METADATA_BYTES)
            if list(changes) != ["metadata"] or not isinstance(changes["metadata"], dict):
                raise bad_input('Only metadata can be changed. Send {"metadata": {"key": value}}.')
            return json_reply(_describe(self.buffer.update(record.id, changes["metadata"])))
        return await asyncio.to_thread(lambda: json_reply(_describe(record, values=True)))

    async def _sample(self, request: Request) -> Response:
        _only_parameters(request, "count", "by", "run", "seed", "match")
        count, run = (_whole_number(request, name, 1, MAX_SAMPLE) for name in ("count", "run"))
        by, seed = request.query_params.get("by"), _whole_number(request, "seed", 0, 2**64)
        chosen = sample(self._matching(request), count or PAGE_SIZE, by, run, seed)
        return json_reply({"records": list(map(_describe, chosen))})

    async def _on_file(self, work: Callable[[Path], int]) -> Response:
        if not self._file:
            raise Refusal(409, "The server was started without --capture-file.")
        try:
            return json_reply({"records": await asyncio.to_thread(work, self._file)})
        except InputError as error:
            raise Refusal(507 if is_shortage(error) else 500, error.message) from None

    async def _save(self, request: Request) -> Response:
        return await self._on_file(self.save)

    async def _load(self, request: Request) -> Response:
        def load(path: Path) -> int:
            self.buffer.merge(files.load(path))
            return len(self.buffer.records())

        return await self._on_file(load)
