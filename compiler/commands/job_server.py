"""The command that stands in for SageMaker's compilation service."""

from __future__ import annotations

from importlib.util import find_spec
from pathlib import Path
from typing import Any

import click

from compiler.commands import options as shared
from compiler.commands.options import PATH, reports_failure
from compiler.commands.serving import allow_host_option, host_option
from compiler.errors import missing_extra
from compiler.job_server.settings import MAX_QUEUE, Settings

_EXTRA = ("PIL", "boto3", "httptools", "starlette", "uvicorn", "uvloop")


@click.command("job-server")
@click.option("--state", type=PATH, required=True, metavar="DIR", help="The folder where jobs are kept.")
@host_option
@click.option(
    "--port", type=click.IntRange(0, 65535), default=8090, metavar="N", help="0 takes any free one. [default: 8090]"
)
@click.option("--root", type=PATH, metavar="DIR", help="Let requests name local paths under this folder.")
@click.option("--key-file", type=PATH, metavar="FILE", help="Lines of ID:SECRET. Requests must be signed with one.")
@allow_host_option
@click.option("--workers", type=click.IntRange(1, 256), metavar="N", help="How many jobs to run at once.")
@click.option("--scheduler", metavar="ADDRESS", help="Compile on this Dask cluster, such as tcp://host:8786.")
@click.option(
    "--max-queue",
    type=click.IntRange(1),
    default=MAX_QUEUE,
    metavar="N",
    help=f"With this many jobs waiting, the next is refused. [default: {MAX_QUEUE}]",
)
@click.option("--inference-image", metavar="URI", help="The image that Describe names for serving an artifact.")
@shared.trust_option
@shared.timeout_option
@shared.memory_option
@shared.cache_option
@reports_failure
def job_server(host: str, port: int, root: Path | None, **options: Any) -> None:
    """Answer SageMaker's compilation API, for boto3 and the SageMaker SDK.

    Prints the server's address, which is the clients' endpoint. Jobs outlast the server: one that was cut short runs
    again when it next starts.
    """
    if not all(map(find_spec, _EXTRA)):
        raise missing_extra("The job server", "job-server")
    from compiler.job_server import server

    server.serve(Settings(root=root and root.resolve(), **options), host, port)


COMMANDS = (job_server,)
