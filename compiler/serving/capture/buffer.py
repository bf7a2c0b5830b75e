"""The records of recent requests, within a count and a size. The oldest are dropped first."""

from __future__ import annotations

import json
import secrets
import threading
import time
from collections import OrderedDict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from functools import cached_property
from typing import Any

import numpy as np

from compiler.serving.failures import Refusal, bad_input

MAX_METADATA_BYTES = 16 << 10
_OVERHEAD_BYTES = 1024  # about what Python takes for a record


def _new_id() -> str:
    """Ids sort by time, and do not collide when two servers' files are loaded into one."""
    return f"{time.time_ns():016x}{secrets.token_hex(4)}"


def _now() -> str:
    return datetime.now(UTC).isoformat(timespec="milliseconds")


@dataclass(frozen=True)
class Record:
    """`batch` is the number of rows that the model takes: -1 for any, or None if its first axis is not one of rows."""

    model: str
    inputs: Mapping[str, np.ndarray]
    batch: int | None
    metadata: Mapping[str, Any]
    id: str = field(default_factory=_new_id)
    time: str = field(default_factory=_now)

    @cached_property
    def bytes(self) -> int:
        return _OVERHEAD_BYTES + len(json.dumps(self.metadata)) + sum(array.nbytes for array in self.inputs.values())

    def text_of(self, key: str) -> str | None:
        """What grouping and matching compare: the model's name, or a value of the metadata."""
        value = self.model if key == "model" else self.metadata.get(key)
        return value if value is None or isinstance(value, str) else json.dumps(value, sort_keys=True)

    def matches(self, conditions: Iterable[tuple[str, str]]) -> bool:
        return all(self.text_of(key) == value for key, value in conditions)


class Buffer:
    """Any thread may call it. Records never change, so a list of them is a snapshot."""

    def __init__(self, max_records: int, max_bytes: int) -> None:
        self.max_records, self.max_bytes = max_records, max_bytes
        self._records: OrderedDict[str, Record] = OrderedDict()
        self._bytes, self._lock = 0, threading.Lock()

    def records(self) -> list[Record]:
        """Oldest first."""
        with self._lock:
            return list(self._records.values())

    def add(self, record: Record) -> None:
        with self._lock:
            self._put(record)

    def merge(self, records: Iterable[Record]) -> None:
        """Adds those that it does not hold, each in its place by time."""
        with self._lock:
            together = {record.id: record for record in records} | self._records
            self._records, self._bytes = OrderedDict(), 0
            for key in sorted(together):
                self._put(together[key])

    def get(self, key: str) -> Record:
        if not (record := self._records.get(key)):
            raise Refusal(404, f"There is no record {key!r:.60}. It may have been dropped as the oldest.")
        return record

    def update(self, key: str, changes: Mapping[str, Any]) -> Record:
        """A value of None removes its key."""
        with self._lock:
            record = self.get(key)
            metadata = {name: value for name, value in {**record.metadata, **changes}.items() if value is not None}
            try:
                size = len(json.dumps(metadata, allow_nan=False))
            except (ValueError, RecursionError):
                raise bad_input("Metadata cannot hold NaN or infinity, or be nested so deeply.") from None
            record = replace(record, metadata=metadata)
            if size > MAX_METADATA_BYTES or record.bytes > self.max_bytes:
                raise Refusal(
                    413, f"A record's metadata may take {MAX_METADATA_BYTES:,} bytes, and must fit the buffer."
                )
            self._put(record)
            return record

    def delete(self, keys: Iterable[str]) -> int:
        with self._lock:
            gone = [record for key in keys if (record := self._records.pop(key, None))]
            self._bytes -= sum(record.bytes for record in gone)
            return len(gone)

    def _put(self, record: Record) -> None:
        if record.bytes > self.max_bytes:  # it would push out every other, and then itself
            return
        old = self._records.get(record.id)
        self._records[record.id] = record
        self._bytes += record.bytes - (old.bytes if old else 0)
        while len(self._records) > self.max_records or self._bytes > self.max_bytes:
            self._bytes -= self._records.popitem(last=False)[1].bytes
