"""A worker's task: to score a range of rows, and store it part by part."""

from __future__ import annotations

import itertools
import pickle
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import pyarrow as pa

from compiler.errors import InputError
from compiler.predict.plan import Plan
from compiler.predict.source import Source
from compiler.predict.staging import Staging, cannot_write
from compiler.predict.tables import RowError
from compiler.runtime import Model, ModelError
from compiler.system.stopping import raise_if_stopped


class _CalledOffError(Exception):
    """The run was stopped, or another shard failed."""


def load_model(artifact: Path, threads: int | None) -> Model:
    if not artifact.exists():
        raise InputError(f"The artifact {artifact} does not exist.")
    try:
        return Model(artifact, threads)
    except ModelError as error:
        raise InputError(str(error)) from error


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
    staging: Staging
    parts: Sequence[int]
    threads: int

    def run(self) -> None:
        """It may be run again after any interruption."""
        plan = self.plan
        with load_model(plan.artifact, self.threads) as model:
            if model.metadata != plan.metadata:
                raise InputError(f"The artifact {plan.artifact} changed during the run. Run the command again.")
            pending = [part for part in self.parts if not self.staging.path(part).exists()]
            try:
                for _, pairs in itertools.groupby(enumerate(pending), lambda pair: pair[1] - pair[0]):
                    self._run_consecutive(model, [part for _, part in pairs])
            except (_CalledOffError, OSError) as error:
                if isinstance(error, OSError) and self.staging.lease.exists():
                    raise cannot_write(self.staging.lease.parents[1], error) from error

    def _run_consecutive(self, model: Model, parts: Sequence[int]) -> None:
        """In one pass, since reaching a row can mean decoding all that come before it."""
        plan = self.plan
        results = self._score(model, range(plan.rows_of(parts[0]).start, plan.rows_of(parts[-1]).stop))
        for part in parts:
            batches = len(plan.rows_of(part)[:: plan.batch_rows])
            self.staging.write(part, plan.schema, itertools.islice(results, batches))

    def _score(self, model: Model, rows: range) -> Iterator[pa.RecordBatch]:
        plan, kept = self.plan, len(self.plan.schema) - len(self.plan.scorer.outputs)
        pieces = (it.read(start, stop, plan.batch_rows) for it, start, stop in _overlaps(plan.sources, rows))
        batches = in_batches(itertools.chain.from_iterable(pieces), plan.batch_rows)
        for first, batch in zip(rows[:: plan.batch_rows], batches, strict=True):
            raise_if_stopped()
            if not self.staging.lease.exists():
                raise _CalledOffError
            try:
                outputs = plan.scorer.score(model, batch.columns[kept:])
            except RowError as error:
                source, row, _ = next(_overlaps(plan.sources, range(first + error.row, rows.stop)))
                raise source.failure(row, error.problem) from error
            yield pa.record_batch([*batch.columns[:kept], *outputs], schema=plan.schema)


def run_on_cluster(code: str, request: bytes) -> None:
    """Runs on a Dask worker. The shard stays pickled until we know that both sides mean the same by it."""
    from compiler.version import code_digest

    if code != code_digest():
        raise InputError("The cluster's worker has another version of neo-compile. Install the same on every machine.")
    shard: Shard = pickle.loads(request)
    if not shard.staging.lease.exists():
        raise InputError(
            f"The cluster's worker cannot see {shard.staging.lease.parents[1]}. The artifact, the inputs and the "
            "output must be on a file system that every worker shares, under the same paths."
        )
    shard.run()
