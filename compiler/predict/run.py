"""A prediction run: plan, score the shards, commit."""

from __future__ import annotations

import pickle
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack

import numpy as np

from compiler.errors import InputError
from compiler.predict.parquet import RESULT_NAME, ParquetWriter
from compiler.predict.plan import Plan, Request, make_plan
from compiler.predict.process import run_in_process
from compiler.predict.progress import show_progress
from compiler.predict.shard import Shard, load_model, run_on_cluster
from compiler.predict.staging import Staging, check_ours, claim, clear, stage
from compiler.predict.tables import TableWriter, with_retries
from compiler.system import log
from compiler.system.parallel import side_by_side

MAX_DEFAULT_WORKERS = 16  # each holds the model; further cores become threads
_SHARDS_PER_WORKER = 4  # so that one slow range does not leave the others idle
_LEAST_SPARE_SHARD = 32  # in parts; a shard costs a start-up
_ROWS_PER_SEEK = 8  # the rows passed over to reach a shard stay a small share of its own


def _split(plan: Plan, pending: Sequence[int], workers: int) -> list[list[int]]:
    seek_rows = max(1, *(source.table.seek_rows for source in plan.sources))
    worthwhile = min(len(pending) // _LEAST_SPARE_SHARD, len(pending) * plan.part_rows // (_ROWS_PER_SEEK * seek_rows))
    count = min(len(pending), workers * min(max(worthwhile // workers, 1), _SHARDS_PER_WORKER))
    return [parts.tolist() for parts in np.array_split(pending, count)]


def _on_cluster(stack: ExitStack, scheduler: str) -> tuple[Callable[[Shard], None], int]:
    from compiler.system.cluster import connect
    from compiler.version import code_digest

    cluster = stack.enter_context(connect(scheduler))
    return lambda shard: cluster.call(run_on_cluster, code_digest(), pickle.dumps(shard)), cluster.slots()


def _score(plan: Plan, staging: Staging, cores: int, workers: int | None, scheduler: str | None) -> None:
    def stored_rows() -> int:
        return sum(len(plan.rows_of(part)) for part in staging.finished())

    if done := stored_rows():
        log.say(f"Resuming, with {done:,} of {plan.rows:,} rows done", event="resumed", rows=done, total=plan.rows)
    if not (pending := sorted(set(plan.parts) - staging.finished())):
        return
    failures: list[Exception] = []
    with ExitStack() as stack:
        if scheduler:
            run, slots = _on_cluster(stack, scheduler)
            workers, threads = workers or max(slots, _SHARDS_PER_WORKER * (not slots)), 1
        else:
            on_cpu = plan.metadata["Requirements"]["TargetDeviceType"] == "cpu"
            workers = min(workers or (min(cores, MAX_DEFAULT_WORKERS) if on_cpu else 1), len(pending))
            run, threads = Shard.run if workers == 1 else run_in_process, max(cores // workers, 1)

        def attempt(parts: Sequence[int]) -> None:
            try:
                if not failures:
                    run(Shard(plan, staging, parts, threads))
            except Exception as error:
                failures.append(error)
                staging.lease.unlink(missing_ok=True)  # which stops the others

        with show_progress(stored_rows, plan.rows):
            side_by_side(attempt, _split(plan, pending, workers), workers)
            if failures:
                raise failures[0]
            if not staging.lease.exists():
                raise InputError(f"{staging.lease.parent} was removed, or taken by another run, during this one.")


def predict(request: Request, workers: int | None, scheduler: str | None) -> None:
    started, folder = time.monotonic(), request.output
    with claim(folder):
        writer: TableWriter = ParquetWriter(folder)
        committed = writer.committed_job()
        check_ours(folder, RESULT_NAME if committed else None)
        with load_model(request.artifact, None) as model:
            plan, cores = make_plan(request, model), model.threads
        if committed and plan.may_be(committed):
            unchecked = "An earlier neo-compile wrote the result, and did not record the tables' whole content"
            log.say(f"{unchecked}, so it is computed again.", "warning")
            committed = None
        if committed and committed != plan.job:
            raise InputError(
                f"{folder} holds the finished result of other inputs, options or another artifact. "
                "Delete it, or choose another folder."
            )
        if not committed:
            with stage(folder, plan) as staging:
                _score(plan, staging, cores, workers, scheduler)
                for table in (source.table for source in plan.sources):
                    with_retries(table.name, table.check_unchanged)
                writer.commit(plan.job, plan.schema, staging.read(plan))
        clear(folder)
    rows = f"{plan.rows:,} {'row' if plan.rows == 1 else 'rows'}"
    text = f"Already finished, with {rows}" if committed else f"Predicted {rows} in {time.monotonic() - started:.1f} s"
    log.say(text, "success", "predicted", rows=plan.rows)
