"""What a run needs of the place that takes its result."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from contextlib import AbstractContextManager

import pyarrow as pa

from compiler.predict.plan import Plan

Receipts = Mapping[int, str]  # for each part that was written, whatever the commit needs to know of it


class Parts(ABC):
    """Where finished parts wait, unseen by readers. It is pickled for the workers."""

    name: str  # of the result, for messages
    is_remote: bool

    @abstractmethod
    def finished(self) -> set[int]:
        """As far as the place itself can tell."""

    @abstractmethod
    def write(self, part: int, schema: pa.Schema, batches: Iterable[pa.RecordBatch]) -> str:
        """Stores all of the part or none, and returns its receipt. A part may be written again."""

    @abstractmethod
    def are_wanted(self) -> bool:
        """False once the run has ended, or another has taken its place."""


class Destination(ABC):
    most_parts = 10_000

    @abstractmethod
    def claim(self) -> AbstractContextManager[None]:
        """Refuses a place that holds something else. It is held during the run."""

    @abstractmethod
    def is_finished(self, plan: Plan) -> bool:
        """Whether this job's result is there already."""

    @abstractmethod
    def stage(self, plan: Plan) -> AbstractContextManager[Parts]: ...

    @abstractmethod
    def commit(self, plan: Plan, receipts: Receipts) -> None:
        """Shows readers the parts of the stage that is open."""
