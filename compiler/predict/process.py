"""Runs a shard in a process of its own, which ends with the process that started it."""

from __future__ import annotations

import json
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import threading
from contextlib import suppress
from pathlib import Path

from compiler.errors import CompileError, caught
from compiler.predict.shard import Shard
from compiler.system.stopping import raise_if_stopped

_POLL_SECONDS = 0.05


def run_in_process(shard: Shard) -> None:
    command = [sys.executable, "-P", "-m", "compiler.predict.process"]
    paths = filter(None, [os.environ.get("PYTHONPATH"), str(Path(__file__).parents[2])])
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(paths), "OPENBLAS_NUM_THREADS": "1"}
    with tempfile.TemporaryFile() as answer, tempfile.TemporaryFile() as errors:
        # In a group of its own, so that Ctrl-C comes to us alone.
        child = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=answer, stderr=errors, env=environment, process_group=0
        )
        assert child.stdin
        try:
            with suppress(BrokenPipeError):
                pickle.dump(shard, child.stdin)
                child.stdin.flush()
            while child.poll() is None:
                raise_if_stopped()
                with suppress(subprocess.TimeoutExpired):
                    child.wait(_POLL_SECONDS)
        finally:
            child.kill()
            child.wait()
            with suppress(BrokenPipeError):
                child.stdin.close()
        if status := child.returncode:
            answer.seek(0)
            with suppress(ValueError):
                raise CompileError.from_json(json.load(answer))
            how = f"was ended by {signal.Signals(-status).name}" if status < 0 else f"ended with status {status}"
            error = CompileError(
                f"A worker {how}. Run the command again to resume; if memory ran out, use fewer --workers."
            )
            errors.seek(0)
            error.details = errors.read().decode(errors="replace")
            raise error


def _end_with_parent() -> None:
    os.read(0, 1)
    os._exit(1)


def _main() -> None:
    shard: Shard = pickle.load(sys.stdin.buffer)
    threading.Thread(target=_end_with_parent, daemon=True).start()
    try:
        shard.run()
    except Exception as cause:
        json.dump(caught(cause).to_json(), sys.stdout)
        sys.exit(1)


if __name__ == "__main__":
    _main()
