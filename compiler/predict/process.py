"""Runs a shard in a process of its own, which ends with the process that started it."""

from __future__ import annotations

import os
import signal

from compiler.errors import CompileError
from compiler.isolation.child import Child, CrashError
from compiler.predict.destinations import Receipts
from compiler.predict.shard import Shard
from compiler.system.scratch import private_folder
from compiler.system.stopping import raise_if_stopped


class ShardRunner:
    """The child's side."""

    def run(self, shard: Shard, report: object) -> list[tuple[int, str]]:
        return list(shard.run().items())


def run_in_process(shard: Shard) -> Receipts:
    with private_folder() as folder:
        child = Child(folder, os.environ | {"OPENBLAS_NUM_THREADS": "1"})
        try:
            return dict(child.call("predict.process.ShardRunner.run", [shard], raise_if_stopped))
        except CrashError as crash:
            status = crash.status
            how = f"was ended by {signal.Signals(-status).name}" if status < 0 else f"ended with status {status}"
            error = CompileError(
                f"A worker {how}. Run the command again to resume; if memory ran out, use fewer --workers."
            )
            error.details = child.log_tail()
            raise error from None
        finally:
            child.end(keep_folder=False)
