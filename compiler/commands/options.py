"""The options that several commands share, and how each reports a failure."""

from __future__ import annotations

import functools
import json
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click
from click.core import ParameterSource

from compiler.errors import caught
from compiler.request.defaults import DEFAULT_TIMEOUT
from compiler.request.quantities import read_duration, read_memory
from compiler.system.stopping import Stop, stop_on_signals

PATH = click.Path(path_type=Path, readable=False)
TYPED = ParameterSource.COMMANDLINE
PLACE = click.Path(readable=False)  # it stays text, since it may be an s3:// URI


def _set_log_format(context: click.Context, _: click.Parameter, value: str | None) -> None:
    if value and not (context.meta.get("log_format") and context.get_parameter_source("log_format") != TYPED):
        from compiler.system import log

        context.meta["log_format"], log.as_json = value, value == "json"


json_option = click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")
debug_option = click.option("--debug", is_flag=True, help="Show a failure's log and traceback.")
threads_option = click.option("--threads", type=click.IntRange(1, 4096), help="By default, every usable core.")
framework_option = click.option("--framework", metavar="NAME", help="By default, detected from the content.")
shape_option = click.option(
    "--input-shape",
    metavar="CONFIG",
    help="Such as '{\"input\": [1, 3, 224, 224]}', or @FILE. By default, the model's.",
)
trust_option = click.option("--trust-model", is_flag=True, help="Accept a model that holds code, which may run.")
options_option = click.option("--compiler-options", metavar="JSON", help="Neo's CompilerOptions, or @FILE.")
timeout_option = click.option(
    "--timeout",
    type=read_duration,
    default=DEFAULT_TIMEOUT,
    metavar="SECONDS",
    help="A job's time limit. [default: 900]",
)
memory_option = click.option(
    "--max-memory", type=read_memory, metavar="MIB", help="A job's memory limit. [default: 90% of the machine's]"
)
cache_option = click.option("--cache/--no-cache", default=True, help="Reuse an equal job's artifact. [default: on]")
output_option = click.option(
    "-o", "--output-dir", type=PLACE, metavar="DIR", help="A folder or an s3:// prefix for artifacts. [default: .]"
)
log_option = click.option(
    "--log-format",
    type=click.Choice(("text", "json"), case_sensitive=False),
    envvar="NEO_LOG_FORMAT",
    callback=_set_log_format,
    expose_value=False,
    help="With json, stderr gets one object a line. [default: text]",
)


def debugging() -> bool:
    context = click.get_current_context()
    return bool(context.params["debug"] or context.find_root().params["debug"])


def print_json(value: Any) -> None:
    click.echo(json.dumps(value, indent=2))


def reports_failure(command: Callable[..., None]) -> Callable[..., None]:
    """Turns any failure into one message and an exit status."""

    @log_option
    @debug_option
    @functools.wraps(command)
    def run(debug: bool, **options: Any) -> None:
        from compiler.display.terminal import show_error

        try:
            with stop_on_signals():
                command(**options)
        except (BrokenPipeError, click.UsageError):
            raise
        except (Exception, Stop) as cause:
            error = cause.error if isinstance(cause, Stop) else caught(cause)
            show_error(error, debugging())
            if request := click.get_current_context().meta.get("request"):
                print_json(request.describe(error))
            elif options.get("as_json") or options.get("cli_input_json"):
                print_json(error.as_result())
            sys.exit(error.exit_status)

    return run
