"""The process that `child.py` starts. It takes pickled calls on stdin, and answers in lines of JSON."""

from __future__ import annotations

import faulthandler
import gc
import importlib
import json
import os
import pickle
import sys
import traceback
from contextlib import suppress
from dataclasses import is_dataclass
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

from compiler.errors import as_compile_error
from compiler.isolation.keeper import fork_worker
from compiler.isolation.sandbox import confine
from compiler.system.scratch import Scratch

if TYPE_CHECKING:
    from compiler.isolation.access import Access


@cache
def _service(name: str) -> Any:
    """One object of each class, so that a call can use what an earlier one loaded."""
    module, _, kind = name.rpartition(".")
    return getattr(importlib.import_module(f"compiler.{module}"), kind)()


def _as_json(value: object) -> object:
    return vars(value) if is_dataclass(value) else str(value)


def _enter_sandbox(access: Access, scratch: Scratch) -> list[str]:
    """Confines this process, and returns words for what the kernel would not deny it."""
    from compiler.isolation.access import file_rules
    from compiler.isolation.cache_broker import start_broker
    from compiler.isolation.installation import installed_paths

    gc.set_threshold(200_000)  # by default, collections take a good part of the time of importing a framework
    installed = installed_paths()
    rules = list(file_rules(access, scratch, installed))
    start_broker(installed, scratch)
    for name in ("HOME", "XDG_CACHE_HOME", "KERAS_HOME"):  # libraries write there, and the user's is out of reach
        os.environ[name] = str(scratch.temporary)
    os.environ.pop("POCL_CACHE_DIR", None)
    os.environ["USER"] = "neo-compile"  # or libraries would look it up in /etc/passwd
    os.chdir(scratch.temporary)
    return confine(rules, access.gpu, access.wine)


def main(folder: str) -> None:
    fork_worker(folder)
    requests = os.fdopen(os.dup(0), "rb")
    events = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)  # whatever a library prints goes to the log
    faulthandler.enable()

    def send(**event: Any) -> None:
        print(json.dumps(event, default=_as_json), file=events)

    def report(stage: str, done: int = 0, total: int = 0) -> None:
        send(stage=stage, done=done, total=total)

    with suppress(EOFError, BrokenPipeError):  # the caller has gone
        access = pickle.load(requests)
        if access:
            send(unconfined=_enter_sandbox(access, Scratch(Path(folder))))
        while True:
            request = pickle.load(requests)
            try:
                name, arguments = pickle.loads(request)
                service, _, method = name.rpartition(".")
                send(result=getattr(_service(service), method)(*arguments, report))
            except Exception as cause:
                error = as_compile_error(cause)
                error.details += traceback.format_exc()
                with suppress(OSError):  # the disk may be full
                    sys.stderr.flush()
                send(error=error.to_json())
    os._exit(0)


if __name__ == "__main__":
    main(sys.argv[1])
