"""The commands that put artifacts behind an endpoint."""

import click

COMMANDS: tuple[click.Command, ...] = ()
