"""Makes a job of a client's request, within what the operator allows."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path
from typing import Any

from compiler.errors import InputError
from compiler.job_server.settings import Settings
from compiler.request.frameworks import find_framework
from compiler.request.job import Job
from compiler.request.literals import FILE_NAME
from compiler.request.neo_request import Request
from compiler.system.locations import Location, locate
from compiler.targets import find_target
from compiler.unpack import handover


def _place(given: str, root: Path | None) -> Location:
    """The same message serves whether or not anything is at a path outside the root."""
    place = locate(f"./{given}" if given.startswith("~") else given, root)
    if isinstance(place, Path):
        if root is None:
            raise InputError(f"{given!r} is not an s3:// URI. Local paths work only if the server has --root.")
        try:
            handover.require_inside(place, root)
        except InputError:
            raise InputError(f"{given!r} leads outside the server's --root.") from None
    return place


def admitted_options(request: Request, settings: Settings) -> dict[str, Any]:
    """Raises InputError for a request that is refused at once. Any other fault fails the job, as it does in Neo."""
    options = request.options()
    find_framework(options["framework"])
    find_target(options["target"])
    for field, key in (("DataInputConfig", "input_shape"), ("CompilerOptions", "compiler_options")):
        if FILE_NAME.match(options[key] or ""):
            raise InputError(f"{field} must be the JSON itself, and not the name of a file.")
    return options | {
        "model": _place(options["model"], settings.root),
        "output_dir": _place(options["output_dir"], settings.root),
        "timeout": min(options["timeout"] or settings.timeout, settings.timeout),
        "max_memory": settings.max_memory,
        "trust_model": settings.trust_model,
        "cache": settings.cache,
    }


def make_job(request: Request, settings: Settings) -> Job:
    return replace(Job.create(**admitted_options(request, settings)), shared_folder=settings.root)
