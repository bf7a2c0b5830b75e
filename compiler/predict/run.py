"""A prediction run: plan, score the shards, commit."""

from __future__ import annotations

import pickle
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack

import numpy as np

from compiler.errors import InputError
from compiler.predict.destinations import Destination, Parts, Receipts
from compiler.predict.files import LocalFolder
from compiler.predict.folder_result import FolderResult
from compiler.predict.places import TableUri
from compiler.predict.plan import Plan, Request, make_plan
from compiler.predict.process import run_in_process
from compiler.predict.progress import show_progress
from compiler.predict.shard import Shard, load_model, local_artifact, run_on_cluster
from compiler.predict.tables import with_retries
from compiler.system import log
from compiler.system.locations import Location, S3Uri
from compiler.system.parallel import side_by_side
from compiler.system.stopping import Stop, stop_when

MAX_DEFAULT_WORKERS = 16  # each holds the model; further cores become threads
_SHARDS_PER_WORKER = 4  # so that one slow range does not leave the others idle
_LEAST_SPARE_SHARD = 32  # in parts; a shard costs a start-up
_ROWS_PER_SEEK = 8  # the rows passed over to reach a shard stay a small share of its own


def _split(plan: Plan, pending: Sequence[int], workers: int) -> list[list[int]]:
    seek_rows = max(1, *(source.table.seek_rows for source in plan.sources))
    worthwhile = min(len(pending) // _LEAST_SPARE_SHARD, len(pending) * plan.part_rows // (_ROWS_PER_SEEK * seek_rows))
    count = min(len(pending), workers * min(max(worthwhile // workers, 1), _SHARDS_PER_WORKER))
    return [parts.tolist() for parts in np.array_split(pending, count)]


def _on_cluster(stack: ExitStack, scheduler: str) -> tuple[Callable[[Shard], Receipts], int]:
    from compiler.system.cluster import connect
    from compiler.version import code_digest

    cluster = stack.enter_context(connect(scheduler))
    return lambda shard: cluster.call(run_on_cluster, code_digest(), pickle.dumps(shard)), cluster.slots()


def _score(
    plan: Plan, artifact: Location, store: Parts, cores: int, workers: int | None, scheduler: str | None
) -> Receipts:
    receipts: dict[int, str] = {}

    def stored_rows() -> int:
        return sum(len(plan.rows_of(part)) for part in store.finished().union(list(receipts)))

    if done := stored_rows():
        log.say(f"Resuming, with {done:,} of {plan.rows:,} rows done", event="resumed", rows=done, total=plan.rows)
    if not (pending := sorted(set(plan.parts) - store.finished())):
        return receipts
    failures: list[BaseException] = []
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
                    with stop_when(lambda: bool(failures)):
                        receipts.update(run(Shard(plan, artifact, store, parts, threads)))
            except (Exception, Stop) as error:
                failures.append(error)

        with show_progress(stored_rows, plan.rows, store.is_remote):
            side_by_side(attempt, _split(plan, pending, workers), workers)
            if failures:
                raise failures[0]
            if not store.are_wanted():
                raise InputError(f"The work in {store.name} was removed, or taken by another run, during this one.")
    return receipts


def _destination(request: Request) -> Destination:
    if isinstance(request.output, TableUri):
        from compiler.predict.maxcompute.writing import TableResult

        return TableResult(request.output, request.overwrite, request.inputs)
    if isinstance(request.output, S3Uri):
        from compiler.predict.s3 import S3Folder

        return FolderResult(S3Folder(request.output), request.parts)
    return FolderResult(LocalFolder(request.output), request.parts)


def predict(request: Request, workers: int | None, scheduler: str | None) -> None:
    started = time.monotonic()
    destination = _destination(request)
    with destination.claim(), local_artifact(request.artifact) as path:
        with load_model(path, request.artifact, None) as model:
            plan = make_plan(request, model, path, destination.most_parts)
            cores = model.threads
        was_finished = destination.is_finished(plan)
        if not was_finished:
            artifact = request.artifact if scheduler and isinstance(request.artifact, S3Uri) else path.resolve()
            with destination.stage(plan) as store:
                receipts = _score(plan, artifact, store, cores, workers, scheduler)
                side_by_side(lambda it: with_retries(it.table.name, it.table.check_unchanged), plan.sources, cores)
                destination.commit(plan, receipts)
    rows = f"{plan.rows:,} {'row' if plan.rows == 1 else 'rows'}"
    seconds = time.monotonic() - started
    text = f"Already finished, with {rows}" if was_finished else f"Predicted {rows} in {seconds:.1f} s"
    log.say(text, "success", "predicted", rows=plan.rows)
