"""The commands that run artifacts over tables."""

import click

COMMANDS: tuple[click.Command, ...] = ()
