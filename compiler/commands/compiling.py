"""The commands that make artifacts."""

from __future__ import annotations

import signal
import sys
from pathlib import Path
from typing import Any

import click

from compiler.commands import options as shared
from compiler.commands.options import PATH, PLACE, TYPED, debugging, print_json, reports_failure
from compiler.request.defaults import DEFAULT_MAX_ERROR, DOWNLOAD_DIR, PRECISIONS
from compiler.request.quantities import read_amount, read_duration, read_size
from compiler.system.stopping import STOP_SIGNALS


@click.command("compile")
@click.argument("model", type=PLACE, required=False)
@shared.output_option
@click.option("--cli-input-json", metavar="FILE", help="A CreateCompilationJob request, in place of MODEL.")
@shared.framework_option
@shared.shape_option
@click.option("--target", default="host", show_default=True, metavar="NAME", help="See `neo-compile targets`.")
@shared.options_option
@click.option("--precision", type=click.Choice(PRECISIONS, case_sensitive=False), help="By default, the model's.")
@click.option("--sample-inputs", type=PLACE, metavar="X.npz", help="Real inputs to verify on, one array per name.")
@click.option("--keep-samples", is_flag=True, help="Store those samples in the artifact's self-test.")
@click.option("--verify/--no-verify", default=True, help="Check the artifact against the model. [default: on]")
@shared.trust_option
@shared.timeout_option
@shared.memory_option
@click.option(
    "--max-error",
    type=read_amount,
    metavar="ERROR",
    help=f"Fail if the verified error is larger. With --precision it is {DEFAULT_MAX_ERROR}, and guides int8.",
)
@click.option("--max-size", type=read_size, metavar="SIZE", help="Fail if the artifact is larger, such as 25MB.")
@click.option("--max-latency", type=read_duration, metavar="MS", help="Fail if it runs here, and takes longer.")
@click.option("--report", type=PLACE, metavar="FILE.html", help="Write a page on the job, with time per layer.")
@shared.cache_option
@click.option("--dump-ir", type=PLACE, metavar="DIR", help="Write the model as it is after each stage.")
@shared.json_option
@reports_failure
def compile_command(as_json: bool, cli_input_json: str | None, **options: Any) -> None:
    """Compile a model: a tar.gz, a zip, a file, a folder or an s3:// URI.

    Prints the artifact's path, or with --cli-input-json a DescribeCompilationJob response.
    """
    from compiler import api
    from compiler.display import terminal
    from compiler.request.job import Job
    from compiler.request.neo_request import Request
    from compiler.system import log

    context = click.get_current_context()
    request = None
    if cli_input_json is not None:
        request = context.meta["request"] = Request(cli_input_json)
        typed = {key: value for key, value in options.items() if context.get_parameter_source(key) == TYPED}
        options |= request.options() | typed
        for note in request.notes():
            log.say(note, "warning")
    elif options["model"] is None:
        raise click.UsageError("Missing argument 'MODEL'.")
    with terminal.stages() as listener:
        result = api.run_job(Job.create(**options), listener)
    terminal.show_summary(result)
    if request or as_json:
        print_json(request.describe(result) if request else result.to_json())
    else:
        click.echo(result.artifact)


@click.command()
@click.argument("jobs", type=PATH)
@shared.output_option
@click.option("--workers", type=click.IntRange(1, 256), metavar="N", help="How many models to compile at once.")
@click.option("--scheduler", metavar="ADDRESS", help="Compile on this Dask cluster, such as tcp://host:8786.")
@click.option("--junit", type=PLACE, metavar="FILE", help="Write the results as JUnit XML.")
@shared.trust_option
@shared.timeout_option
@shared.memory_option
@shared.cache_option
@shared.json_option
@reports_failure
def batch(jobs: Path, workers: int | None, scheduler: str | None, as_json: bool, **options: Any) -> None:
    """Compile many models for many targets, from a JSON or TOML file.

    JOBS is a list such as [{"model": "a.tar.gz", "targets": ["ml_c5", "rasp4b"]}], whose other keys are the options
    of `compile`. Prints a table, and exits with the status of the first job that failed.
    """
    from compiler.batch import output
    from compiler.batch.jobs_file import read_jobs
    from compiler.batch.results import Results
    from compiler.batch.run import run_batch
    from compiler.display import terminal
    from compiler.system import log
    from compiler.system.locations import locate

    folder = locate(options.pop("output_dir") or ".")
    junit = options.pop("junit")
    items = read_jobs(jobs, folder, options)
    if junit:
        junit = locate(junit)
        output.check_junit(junit, jobs, items)
    log.say(f"Compiling {len(items)} {'job' if len(items) == 1 else 'jobs'} from {jobs}", event="started")
    outcomes = run_batch(items, workers, scheduler, output.Progress(len(items), debugging()))
    results = Results(jobs.name, list(zip(items, outcomes, strict=True)))
    output.write_results(results, junit)
    if as_json:
        print_json(results.to_json())
    else:
        terminal.show_rows(results.table(), sys.stdout)
    log.say(results.headline, "error" if results.statuses else "success", "batch")
    sys.exit(next(iter(results.statuses), 0))


@click.command()
@click.option("--dir", "folder", type=PATH, default=DOWNLOAD_DIR, show_default=True, help="The shared folder.")
@click.option("--watch", is_flag=True, help="After a job, wait for the next.")
@shared.trust_option
@shared.timeout_option
@shared.memory_option
@shared.cache_option
@shared.log_option
@shared.debug_option
def sidecar(folder: Path, watch: bool, debug: bool, **options: Any) -> None:
    """Compile the archive in a shared folder, when told to.

    Waits for COMPILATION_START, and ends with COMPILATION_COMPLETE or COMPILATION_FAILED. The job comes from
    FRAMEWORK, INPUT_SHAPE, TARGET_DEVICE and COMPILER_OPTIONS.
    """
    signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)  # held until the sidecar can answer them
    from compiler.sidecar.service import Sidecar

    sys.exit(Sidecar(folder.absolute(), options, debugging()).serve(watch))


COMMANDS = (compile_command, batch, sidecar)
