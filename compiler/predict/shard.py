"""A worker's task: to score a range of rows, and store it part by part."""

from __future__ import annotations

import itertools
import pickle
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pyarrow as pa

from compiler.errors import InputError
from compiler.predict.destinations import Parts, Receipts
from compiler.predict.files import cannot_write
from compiler.predict.plan import Plan
from compiler.predict.source import Source
from compiler.predict.tables import RowError, with_retries
from compiler.runtime import ModelError
from compiler.runtime.generator import open_artifact
from compiler.system.locations import Location, S3Uri
from compiler.system.stopping import raise_if_stopped

_REMOTE_POLL_SECONDS = 2


class _CalledOffError(Exception):
    """The run was stopped, or another shard failed."""


@contextmanager
def local_artifact(artifact: Location) -> Iterator[Path]:
    if isinstance(artifact, S3Uri):
        from compiler.predict import s3

        with s3.downloaded(artifact) as copy:
            yield copy
    elif artifact.exists():
        yield artifact
    else:
        raise InputError(f"The artifact {artifact} does not exist.")


def load_model(path: Path, artifact: Location, threads: int | None) -> Any:
    """`path` is the artifact, or a copy of it."""
    try:
        return open_artifact(path, threads)
    except ModelError as error:
        raise InputError(str(error).replace(str(path), str(artifact))) from error


def _join(batches: Sequence[pa.RecordBatch]) -> pa.RecordBatch:
    (joined,) = pa.Table.from_batches(batches).combine_chunks().to_batches()
    return joined


def in_batches(batches: Iterable[pa.RecordBatch], rows: int) -> Iterator[pa.RecordBatch]:
    """The same rows, in batches of exactly that many but for the last."""
    held: list[pa.RecordBatch] = []
    count = 0
    for batch in batches:
        while count + len(batch) >= rows:
            yield _join([*held, batch.slice(0, rows - count)])
            batch, held, count = batch.slice(rows - count), [], 0
        if len(batch):
            held.append(batch)
            count += len(batch)
    if held:
        yield _join(held)


def _overlaps(sources: Sequence[Source], rows: range) -> Iterator[tuple[Source, int, int]]:
    """Each source that holds some of these rows, with their range in it."""
    first = 0
    for source in sources:
        start, stop = max(rows.start - first, 0), min(rows.stop - first, source.table.rows)
        if start < stop:
            yield source, start, stop
        first += source.table.rows


@dataclass(frozen=True)
class Shard:
    plan: Plan
    artifact: Location
    store: Parts
    parts: Sequence[int]
    threads: int

    def run(self) -> Receipts:
        """It may be run again after any interruption."""
        receipts: dict[int, str] = {}
        with ExitStack() as stack:
            path = stack.enter_context(local_artifact(self.artifact))
            model = stack.enter_context(load_model(path, self.artifact, self.threads))
            if model.metadata != self.plan.metadata:
                raise InputError(f"The artifact {self.artifact} changed during the run. Run the command again.")
            pending = sorted(set(self.parts) - self.store.finished())
            try:
                for _, pairs in itertools.groupby(enumerate(pending), lambda pair: pair[1] - pair[0]):
                    receipts |= self._run_consecutive(model, [part for _, part in pairs])
            except (_CalledOffError, OSError) as error:
                if isinstance(error, OSError) and self.store.are_wanted():
                    raise cannot_write(self.store.name, error) from error
        return receipts

    def _run_consecutive(self, model: Any, parts: Sequence[int]) -> Receipts:
        """In one pass, since reaching a row can mean decoding all that come before it."""
        plan = self.plan
        results = self._score(model, range(plan.rows_of(parts[0]).start, plan.rows_of(parts[-1]).stop))
        return {part: self.store.write(part, plan.schema, self._part(part, results)) for part in parts}

    def _part(self, part: int, results: Iterator[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        rows = self.plan.rows_of(part)
        yield from itertools.islice(results, len(rows[:: self.plan.batch_rows]))
        for source, _, _ in _overlaps(self.plan.sources, rows):
            with_retries(source.table.name, source.table.check_unchanged)

    def _score(self, model: Any, rows: range) -> Iterator[pa.RecordBatch]:
        plan, kept = self.plan, len(self.plan.schema) - len(self.plan.scorer.outputs)
        pieces = (it.read(start, stop, plan.batch_rows) for it, start, stop in _overlaps(plan.sources, rows))
        batches = in_batches(itertools.chain.from_iterable(pieces), plan.batch_rows)
        next_poll = 0.0
        for first, batch in zip(rows[:: plan.batch_rows], batches, strict=True):
            raise_if_stopped()
            if time.monotonic() >= next_poll:
                if not self.store.are_wanted():
                    raise _CalledOffError
                next_poll = time.monotonic() + _REMOTE_POLL_SECONDS * self.store.is_remote
            try:
                outputs = plan.scorer.score(model, batch.columns[kept:])
            except RowError as error:
                source, row, _ = next(_overlaps(plan.sources, range(first + error.row, rows.stop)))
                raise source.failure(row, error.problem) from error
            yield pa.record_batch([*batch.columns[:kept], *outputs], schema=plan.schema)


def run_on_cluster(code: str, request: bytes) -> Receipts:
    """Runs on a Dask worker. The shard stays pickled until we know that both sides mean the same by it."""
    from compiler.version import code_digest

    if code != code_digest():
        raise InputError("The cluster's worker has another version of neo-compile. Install the same on every machine.")
    shard: Shard = pickle.loads(request)
    lacks_artifact = isinstance(shard.artifact, Path) and not shard.artifact.exists()
    if lacks_artifact or not shard.store.are_wanted():
        raise InputError(
            f"The cluster's worker cannot see {shard.artifact if lacks_artifact else shard.store.name}. Whatever is "
            "not in S3 or MaxCompute must be on a file system that every worker shares, under the same paths."
        )
    return shard.run()
