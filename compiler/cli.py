"""The `neo-compile` command."""

import sys

import click

from compiler.commands import compiling, examining, generating, job_server, predicting, serving
from compiler.commands.options import debug_option, log_option
from compiler.version import VERSION

_MODULES = (compiling, examining, generating, serving, predicting, job_server)


@click.group(
    commands=[command for module in _MODULES for command in module.COMMANDS],
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)
@click.version_option(VERSION, prog_name="neo-compile")
@log_option
@debug_option
def main(debug: bool) -> None:
    """Compile a trained model into a small, checked, self-contained native library."""
    for stream in (sys.stdout, sys.stderr):
        if hasattr(stream, "reconfigure"):  # a name that the locale cannot spell must not crash a finished job
            stream.reconfigure(errors="surrogateescape" if stream is sys.stdout else "backslashreplace")
