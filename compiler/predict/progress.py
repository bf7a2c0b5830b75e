"""Shows how many rows are stored: a bar on a terminal, and a line for each tenth anywhere else."""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress

from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn

from compiler.errors import InputError
from compiler.system import log
from compiler.system.stopping import Stop

_POLL_SECONDS = 0.2
_REMOTE_POLL_SECONDS = 2


class _Lines:
    def __init__(self, total: int) -> None:
        self.total, self.tenths = total, -1

    def __call__(self, done: int) -> None:
        if (tenths := 10 * done // self.total) > self.tenths:
            self.tenths = tenths
            text = f"{done:,} of {self.total:,} rows ({100 * done // self.total}%)"
            log.say(text, event="progress", rows=done, total=self.total)


def _bar(stack: ExitStack, done: int, total: int) -> Callable[[int], None]:
    count = TextColumn("{task.completed:,} of {task.total:,} rows")
    columns = (BarColumn(24), TaskProgressColumn(), count, TimeRemainingColumn())
    bar = stack.enter_context(
        Progress(*columns, console=log.console(sys.stderr), transient=True, redirect_stdout=False)
    )
    task = bar.add_task("", total=total, completed=done)
    return lambda rows: bar.update(task, completed=rows)


@contextmanager
def show_progress(count: Callable[[], int], total: int, is_remote: bool) -> Iterator[None]:
    console, ended = log.console(sys.stderr), threading.Event()
    with ExitStack() as stack:
        live = not log.as_json and console.is_interactive and console.encoding.startswith("utf")
        show = _bar(stack, count(), total) if live else _Lines(total)

        def watch() -> None:
            while not ended.wait(_REMOTE_POLL_SECONDS if is_remote else _POLL_SECONDS):
                with suppress(OSError, InputError, Stop):
                    show(count())

        show(count())
        (watcher := threading.Thread(target=watch, daemon=True)).start()
        try:
            yield
        finally:
            ended.set()
            watcher.join()
        show(total)
