"""The commands that run artifacts over tables."""

from __future__ import annotations

import codecs
from collections.abc import Sequence
from typing import Any

import click

from compiler.commands.generating import search_options, take_search
from compiler.commands.options import PLACE, reports_failure


def _read_maps(_: click.Context, __: click.Parameter, values: Sequence[str]) -> dict[str, str]:
    maps = {name: columns for name, _, columns in (value.partition("=") for value in values)}
    if len(maps) < len(values) or not all(maps.values()):
        raise click.BadParameter("give INPUT=COLUMN or INPUT=A,B,C, once for an input.")
    return maps


def _read_encoding(_: click.Context, __: click.Parameter, value: str | None) -> str | None:
    try:
        return (value and "a".encode(value) and codecs.lookup(value).name) or None
    except LookupError:
        raise click.BadParameter(f"{value!r} is not a known text encoding.") from None


@click.command()
@click.argument("artifact", type=PLACE)
@click.argument("inputs", type=PLACE, nargs=-1, required=True, metavar="INPUT...")
@click.option(
    "-o",
    "--output-dir",
    "output",
    required=True,
    metavar="DIR",
    help="A new or empty folder or s3:// prefix, or an odps:// table.",
)
@click.option("--parts", is_flag=True, help="Leave the result as ordered part files, and write _SUCCESS last.")
@click.option("--overwrite", is_flag=True, help="Replace the rows that a MaxCompute table or partition holds.")
@click.option("--keep", multiple=True, metavar="COLUMN", help="Carry this column into the result. May be repeated.")
@click.option(
    "--map",
    "maps",
    multiple=True,
    callback=_read_maps,
    metavar="NAME=COLUMNS",
    help="Feed the model's input NAME from A,B,C, or from length(A) or mask(A). May be repeated.",
)
@click.option("--decimal", type=click.Choice((".", ",")), help="The decimal mark in CSV. By default, detected.")
@click.option("--encoding", callback=_read_encoding, metavar="NAME", help="Of CSV that is not Unicode, such as cp1251.")
@click.option(
    "--empty-rows",
    type=click.Choice(("missing", "skip")),
    help="What a CSV row of only separators is: a row of missing values, or no row.",
)
@click.option("--truncate", is_flag=True, help="Cut a text that is too long for the model, instead of stopping.")
@search_options
@click.option("--workers", type=click.IntRange(1, 4096), metavar="N", help="Shards at once. By default, one a core.")
@click.option("--scheduler", metavar="ADDRESS", help="Run on this Dask cluster, such as tcp://host:8786.")
@reports_failure
def predict(artifact: str, inputs: Sequence[str], output: str, keep: Sequence[str], **options: Any) -> None:
    """Run an artifact over Parquet and CSV files, or MaxCompute tables.

    Each INPUT is a file, a folder, an s3:// URI or an odps:// table. DIR gets Parquet, with a row for each input row,
    in order. If a run is interrupted, the same command resumes it.
    """
    from compiler.predict import run
    from compiler.predict.places import TableUri, read_place
    from compiler.predict.plan import Request

    model, destination = read_place(artifact), read_place(output)
    if isinstance(model, TableUri):
        raise click.UsageError("ARTIFACT is a local path or an s3:// URI.")
    if options["parts"] and isinstance(destination, TableUri):
        raise click.UsageError("--parts is for a folder or an s3:// prefix.")
    if options["overwrite"] and not isinstance(destination, TableUri):
        raise click.UsageError("--overwrite is for an odps:// table. Give a new or empty folder.")
    workers, scheduler = options.pop("workers"), options.pop("scheduler")
    options["search"] = take_search(options)
    tables = list(map(read_place, inputs))
    run.predict(Request(model, tables, destination, list(dict.fromkeys(keep)), **options), workers, scheduler)
    click.echo(destination)


COMMANDS = (predict,)
