"""What goes to stderr: text for a person, or with `--log-format json` one JSON object a line."""

from __future__ import annotations

import json
import sys
import threading
from collections.abc import Mapping
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any, TextIO

from rich.console import Console
from rich.text import Text

FORMAT_VERSION = 1
_STYLES = {"info": "", "success": "bold green", "warning": "yellow", "error": "red"}

as_json = False  # the command line sets this
_lock = threading.Lock()


def console(file: TextIO) -> Console:
    return Console(file=file, force_terminal=file.isatty() and None, soft_wrap=True, highlight=False)


def printable(text: str) -> str:
    """A name from a model must not move the cursor or start a line."""
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text)


def say(text: str, level: str = "info", event: str = "message", **fields: Any) -> None:
    """`event` and `fields` appear only in JSON."""
    with _lock, suppress(OSError):  # a log on a full disk must not fail the job
        if as_json:
            time = datetime.now(UTC).isoformat(timespec="milliseconds")
            head = {"version": FORMAT_VERSION, "time": time, "level": level.replace("success", "info"), "event": event}
            print(json.dumps({**head, "message": text, **fields}), file=sys.stderr, flush=True)
        else:
            console(sys.stderr).print(Text(printable(text), _STYLES[level]))


def fail(text: str, details: str, result: Mapping[str, Any]) -> None:
    """`details` is a log or a traceback, of many lines."""
    if details and not as_json:
        print("\n".join(map(printable, details.splitlines())), file=sys.stderr)
    say(text, "error", "failed", result=result, **({"details": details} if details else {}))
