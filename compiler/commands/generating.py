"""The command that generates text, and the options that `predict` shares with it."""

from __future__ import annotations

import json
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import click

from compiler.commands.options import PATH, PLACE, json_option, reports_failure, threads_option


def _read_options(_: click.Context, __: click.Parameter, values: Sequence[str]) -> dict[str, Any]:
    options = {}
    for name, equals, value in (it.partition("=") for it in values):
        if not equals:
            raise click.BadParameter("give NAME=VALUE, such as temperature=0.7.")
        try:
            options[name] = json.loads({"True": "true", "False": "false", "None": "null"}.get(value, value))
        except (ValueError, RecursionError):
            options[name] = value
    return options


def search_options(command: Callable[..., None]) -> Callable[..., None]:
    options = (
        click.option("--chat", is_flag=True, help="Put each text in the model's chat template, as a user's message."),
        click.option("--beams", type=click.IntRange(1), metavar="N", help="The width of beam search."),
        click.option("--max-new-tokens", type=click.IntRange(1), metavar="N", help="By default, the model's, or 256."),
        click.option(
            "--option",
            "search",
            multiple=True,
            callback=_read_options,
            metavar="NAME=VALUE",
            help="Any other option of generation, by transformers' name. May be repeated.",
        ),
    )
    for option in reversed(options):
        command = option(command)
    return command


def take_search(options: dict[str, Any]) -> dict[str, Any]:
    """Removes those of `search_options` but --chat, and returns them under transformers' names."""
    named = {"num_beams": options.pop("beams"), "max_new_tokens": options.pop("max_new_tokens")}
    return options.pop("search") | {name: value for name, value in named.items() if value}


@click.command()
@click.argument("artifact", type=PATH)
@click.argument("texts", nargs=-1, metavar="[TEXT]...")
@click.option("--input", "file", type=PLACE, metavar="FILE", help="Take each of its lines. - is standard input.")
@click.option("--audio", type=PATH, multiple=True, metavar="FILE", help="Transcribe this recording. May be repeated.")
@search_options
@click.option("--truncate", is_flag=True, help="Cut an input that is too long for the model, instead of stopping.")
@threads_option
@json_option
@reports_failure
def generate(artifact: Path, truncate: bool, threads: int | None, **options: Any) -> None:
    """Translate, transcribe or continue text.

    One TEXT or recording is answered as it is generated. Several, or a file's lines, each get one line, in order.
    """
    from compiler.generate import run
    from compiler.measure.artifact_tasks import as_input_errors
    from compiler.runtime import Generator

    kinds = sum(map(bool, (options["texts"], options["file"] is not None, options["audio"])))
    if kinds > 1 or (not kinds and sys.stdin.isatty()):
        raise click.UsageError("Give one of TEXT, --input and --audio.")
    options["file"] = options["file"] if kinds else "-"
    search = take_search(options) | ({"truncation": True} if truncate else {})
    with as_input_errors(artifact), Generator(artifact, threads) as model:
        run.generate(model, options=search, **options)


COMMANDS = (generate,)
