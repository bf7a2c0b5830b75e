"""The commands that describe, run and time things."""

from __future__ import annotations

import sys
from pathlib import Path
from typing import Any

import click

from compiler.commands import options as shared
from compiler.commands.options import PATH, PLACE, print_json, reports_failure
from compiler.request.quantities import read_duration


@click.command()
@click.argument("path", type=PLACE, metavar="MODEL_OR_ARTIFACT")
@shared.framework_option
@shared.shape_option
@shared.options_option
@shared.trust_option
@shared.json_option
@reports_failure
def inspect(path: str, as_json: bool, **options: Any) -> None:
    """Show inputs, outputs, and a config to paste."""
    from compiler import api
    from compiler.display import terminal
    from compiler.measure import artifact_tasks
    from compiler.request.job import Job

    if artifact_tasks.is_artifact(Path(path)):
        description = artifact_tasks.describe_artifact(Path(path))
    else:
        description = api.describe_model(Job.create(path, **options))
    (print_json if as_json else terminal.show_description)(description)


@click.command()
@click.argument("artifact", type=PATH)
@click.option("--inputs", type=PATH, required=True, metavar="X.npz", help="One array per input name.")
@click.option("--output", type=PATH, required=True, metavar="Y.npz", help="Gets one array per output name.")
@shared.threads_option
@reports_failure
def run(artifact: Path, inputs: Path, output: Path, threads: int | None) -> None:
    """Run an artifact once."""
    from compiler.display import terminal
    from compiler.measure import artifact_tasks
    from compiler.system import log

    outputs = artifact_tasks.run_artifact(artifact, inputs, output, threads)
    if not log.as_json:
        terminal.show_rows([("Output", name, f"{x.dtype} {list(x.shape)}") for name, x in outputs.items()], sys.stderr)
    click.echo(output)


@click.command()
@click.argument("artifact", type=PATH)
@click.option("--inputs", type=PATH, metavar="X.npz", help="By default, those of the artifact's self-test.")
@shared.threads_option
@click.option(
    "--seconds",
    type=read_duration,
    metavar="SECONDS",
    default=2.0,
    show_default=True,
    help="How long to keep running it.",
)
@click.option("--profile", is_flag=True, help="Also list each kernel's layers, time, share and GFLOP/s.")
@click.option("--against", "model", type=PLACE, metavar="MODEL", help="Also time this model in its own framework.")
@shared.framework_option
@shared.trust_option
@shared.json_option
@reports_failure
def bench(as_json: bool, **options: Any) -> None:
    """Measure an artifact's latency on this machine."""
    from compiler.display import terminal
    from compiler.measure import artifact_tasks

    (print_json if as_json else terminal.show_benchmark)(artifact_tasks.bench_artifact(**options))


@click.command()
@shared.json_option
@reports_failure
def targets(as_json: bool) -> None:
    """List the devices that --target takes."""
    from compiler.display.terminal import show_targets
    from compiler.targets import all_targets
    from compiler.targets.catalogue import describe

    (print_json if as_json else show_targets)(list(map(describe, all_targets())))


COMMANDS = (inspect, run, bench, targets)
