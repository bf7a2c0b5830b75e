"""A sidecar job's settings: the environment's, overridden by those in the start marker."""

from __future__ import annotations

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from compiler.errors import InputError
from compiler.request.literals import FILE_NAME, MAX_CHARACTERS, LiteralError, read_literal
from compiler.system import log
from compiler.system.text import NotTextError, decode
from compiler.unpack import handover
from compiler.unpack.handover import COMPILATION_START

SETTINGS = {
    "FRAMEWORK": "framework",
    "INPUT_SHAPE": "input_shape",
    "TARGET_DEVICE": "target",
    "COMPILER_OPTIONS": "compiler_options",
}
_MAY_NAME_A_FILE = ("INPUT_SHAPE", "COMPILER_OPTIONS")


def _shared_text(path: Path, folder: Path) -> str:
    with handover.open_shared(path, folder) as file:
        return decode(file.read(4 * MAX_CHARACTERS + 4)).strip().rstrip("\x1a")


def _marker_settings(folder: Path) -> dict[str, Any]:
    """A marker that is not a JSON object is only a signal."""
    marker = folder / COMPILATION_START
    handover.require_inside(marker, folder)
    try:
        text = _shared_text(marker, folder) if marker.is_file() and os.access(marker, os.R_OK) else ""
        given = read_literal(text) if text.startswith("{") else {}
    except (LiteralError, NotTextError) as error:
        raise InputError(f"Cannot load the job in {COMPILATION_START}: {error}.") from error
    return {str(key).upper(): value for key, value in given.items()} if isinstance(given, Mapping) else {}


def _with_file_read(key: str, value: Any, folder: Path, from_producer: bool) -> Any:
    """Reads `@FILE` here if the producer chose its name or can replace it. The job reads any other."""
    named = FILE_NAME.fullmatch(value) if isinstance(value, str) and key in _MAY_NAME_A_FILE else None
    if not named:
        return value
    name = named[1].rstrip()
    if "\0" in name:
        raise InputError(f"The file name in {key} holds a null character.")
    path = folder / name if from_producer else Path(os.path.abspath(os.path.expanduser(name)))
    if not from_producer and not any(parent.resolve() == folder.resolve() for parent in path.parents):
        return value
    try:
        text = _shared_text(path, folder)
    except NotTextError as error:
        raise InputError(f"Cannot load {key} from {name!r}: {error}.") from error
    if not text or FILE_NAME.fullmatch(text):
        raise InputError(f"Cannot load {key}: {name!r} is empty, or names another file.")
    return text


def read_settings(folder: Path) -> dict[str, Any]:
    """Those that are set, by their names in the environment."""
    overrides = _marker_settings(folder)
    for key in overrides.keys() - SETTINGS:
        log.say(f"Ignoring {key!r} in {COMPILATION_START}; its keys are {', '.join(SETTINGS)}.", "warning")
    merged = {key: overrides.get(key, os.environ.get(key)) for key in SETTINGS}
    given = {key: value for key, value in merged.items() if value is not None and str(value).strip()}
    return {key: _with_file_read(key, value, folder, key in overrides) for key, value in given.items()}
