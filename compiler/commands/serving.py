"""The commands that put artifacts behind an endpoint."""

from __future__ import annotations

import os
import sys
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import click

from compiler.commands.options import PATH, reports_failure, threads_option
from compiler.errors import missing_extra
from compiler.request.quantities import MIB, read_amount, read_duration, read_size
from compiler.serving import settings
from compiler.serving.settings import host_name, read_condition

_SERVE_EXTRA = ("PIL", "httptools", "prometheus_client", "starlette", "uvicorn", "uvloop")
_STREAMED_PAYLOAD_MIB = 100  # SageMaker's largest, for a job that sets no limit
_COUNT = click.IntRange(1)


def _read_bytes(given: object) -> int:
    if not (size := read_size(given, MIB)):
        raise ValueError("it must be more than 0")
    return size


def _read_fraction(given: object) -> float:
    if (share := read_amount(given)) > 1:
        raise ValueError("it must be from 0 to 1")
    return share


def _payload_limit() -> object:
    given = os.environ.get("SAGEMAKER_MAX_PAYLOAD_IN_MB") or settings.MAX_BODY_MIB
    return _STREAMED_PAYLOAD_MIB if given == "0" else given


def _sagemakers_folder() -> Path:
    several = os.environ.get("SAGEMAKER_MULTI_MODEL", "").lower() == "true"
    if not (folder := Path("/opt/ml/models" if several else "/opt/ml/model")).exists():
        raise click.UsageError(f"Missing argument 'ARTIFACT_OR_FOLDER', and there is no {folder}.")
    return folder


size_option = partial(click.option, type=_read_bytes, metavar="MIB")
condition_option = partial(click.option, type=read_condition, multiple=True, metavar="KEY=VALUE")
idle_option = click.option(
    "--idle-unload", type=read_duration, metavar="SECONDS", help="Unload a model this long after its last request."
)
host_option = click.option(
    "--host", default="127.0.0.1", metavar="ADDRESS", help="Where to listen. [default: 127.0.0.1]"
)
allow_host_option = click.option(
    "--allow-host",
    type=host_name,
    multiple=True,
    metavar="NAME",
    help="Admit this name in Host and Origin, as a reverse proxy needs.",
)
rows_option = partial(
    click.option, "--max-batch-rows", type=click.IntRange(1, 2**31 - 1), default=settings.MAX_BATCH_ROWS, metavar="N"
)


@click.command()
@click.argument("root", type=PATH, required=False, metavar="ARTIFACT_OR_FOLDER")
@host_option
@click.option(
    "--port",
    type=click.IntRange(0, 65535),
    default=8080,
    envvar="SAGEMAKER_BIND_TO_PORT",
    metavar="N",
    help="0 takes any free one. [default: 8080]",
)
@allow_host_option
@idle_option
@size_option("--memory-budget", help="Unload the least recently used models to stay within this.")
@size_option("--max-body", default=_payload_limit, help=f"A larger body gets 413. [default: {settings.MAX_BODY_MIB}]")
@click.option(
    "--body-timeout",
    type=read_duration,
    default=settings.BODY_TIMEOUT_SECONDS,
    metavar="SECONDS",
    help=f"A request that stalls for this long gets 408. [default: {settings.BODY_TIMEOUT_SECONDS}]",
)
@click.option(
    "--max-queue",
    type=_COUNT,
    default=settings.MAX_QUEUE,
    metavar="N",
    help=f"With this many requests waiting for a model, the next gets 429. [default: {settings.MAX_QUEUE}]",
)
@rows_option(help=f"Merge requests up to this many rows; 1 merges none. [default: {settings.MAX_BATCH_ROWS}]")
@click.option(
    "--max-input-tokens",
    type=_COUNT,
    default=settings.MAX_INPUT_TOKENS,
    metavar="N",
    help=f"A generator refuses a longer input. [default: {settings.MAX_INPUT_TOKENS}]",
)
@click.option(
    "--max-new-tokens",
    type=_COUNT,
    default=settings.MAX_NEW_TOKENS,
    metavar="N",
    help=f"The most that a request may have a generator write. [default: {settings.MAX_NEW_TOKENS}]",
)
@threads_option
@click.option("--capture", type=_COUNT, metavar="N", help="Keep the last N requests. [default: off]")
@click.option("--capture-file", type=PATH, metavar="FILE", help="Load them from here, and save them here at the end.")
@size_option("--capture-memory", help=f"The most that they may take. [default: {settings.CAPTURE_MIB}]")
@click.option("--capture-rate", type=read_duration, metavar="N", help="Keep at most this many a second.")
@click.option("--capture-fraction", type=_read_fraction, metavar="P", help="Keep each with this probability.")
@condition_option("--capture-match", help="Keep only those with this model or metadata.")
@reports_failure
def serve(root: Path | None, host: str, port: int, capture: int | None, **options: Any) -> None:
    """Answer requests over HTTP, by SageMaker's container protocol.

    Takes an artifact, or a folder of them, each of which loads on first use. Prints the server's address. SIGTERM stops
    it once the requests in progress are answered.
    """
    fields = {"max_bytes": "memory", "file": "file", "rate": "rate", "fraction": "fraction", "conditions": "match"}
    given = {
        field: value for field, flag in fields.items() if (value := options.pop(f"capture_{flag}")) not in (None, ())
    }
    if given and not capture:
        raise click.UsageError(f"--capture-{fields[next(iter(given))]} needs --capture N, which turns capture on.")
    chosen = settings.CaptureSettings(capture, **given) if capture else None
    root = root or _sagemakers_folder()
    if not all(map(find_spec, _SERVE_EXTRA)):
        raise missing_extra("Serving", "serve")
    from compiler.serving import server

    server.serve(settings.Settings(root, capture=chosen, **options), host, port)


@click.command()
@click.argument("capture", type=PATH, metavar="CAPTURE_FILE")
@click.option("-o", "--output", type=PATH, required=True, metavar="X.npz", help="The file for --sample-inputs.")
@click.option("--model", metavar="NAME", help="Whose requests to take, if there are several.")
@condition_option("--match", help="Take only requests with this metadata.")
@click.option("--count", type=_COUNT, default=512, metavar="N", help="How many requests to take. [default: 512]")
@click.option("--by", metavar="KEY", help="Take equally from each value of this metadata.")
@click.option("--run", type=_COUNT, metavar="N", help="Take runs of this many consecutive requests.")
@click.option("--seed", type=click.IntRange(0), default=0, metavar="N", help="Of the random choice. [default: 0]")
@reports_failure
def samples(capture: Path, output: Path, model: str | None, match: tuple[tuple[str, str], ...], **options: Any) -> None:
    """Turn captured requests into a file for --sample-inputs."""
    from compiler.display import terminal
    from compiler.serving.capture.samples import write_samples
    from compiler.system import log

    arrays = write_samples(capture, output, [*match, *([("model", model)] if model else [])], **options)
    if not log.as_json:
        terminal.show_rows([("Input", name, f"{x.dtype} {list(x.shape)}") for name, x in arrays.items()], sys.stderr)
    click.echo(output)


@click.command("export-triton")
@click.argument("artifact", type=PATH)
@click.option("-o", "--output-dir", type=PATH, required=True, metavar="DIR", help="The model repository.")
@click.option("--name", metavar="NAME", help="The model's name. By default, the artifact's.")
@idle_option
@rows_option(help=f"The most rows in a batch, and so in a request. [default: {settings.MAX_BATCH_ROWS}]")
@threads_option
@reports_failure
def export_triton(artifact: Path, output_dir: Path, **options: Any) -> None:
    """Add an artifact to a model repository for Triton Inference Server."""
    from compiler.serving import triton_export

    click.echo(triton_export.export_triton(artifact, output_dir, **options))


COMMANDS = (serve, samples, export_triton)
