"""The folder that a producer shares with the sidecar: its markers, and the archive in it.

The producer may change any name in it, at any moment, into a link that leads outside.
"""

from __future__ import annotations

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from io import BufferedReader
from pathlib import Path

from compiler.errors import InputError
from compiler.system.blame import raise_if_ours
from compiler.system.limits import MAX_UNPACKED_BYTES
from compiler.unpack.archive import ARCHIVE_SUFFIXES

COMPILATION_START = "COMPILATION_START"
COMPILATION_COMPLETE = "COMPILATION_COMPLETE"
COMPILATION_FAILED = "COMPILATION_FAILED"
POLL_SECONDS = 0.05


def require_folder(folder: Path) -> None:
    if not folder.is_dir():
        raise InputError(f"Unable to find input archive: {folder} is not a folder.")


def _leads_outside(path: Path, folder: Path) -> InputError:
    return InputError(f"{str(path)!r} leads outside the shared folder {folder}. Put the file itself in that folder.")


def require_inside(path: Path, folder: Path) -> None:
    """The message is the same whether or not there is anything where the path leads."""
    if not Path(os.path.realpath(path)).is_relative_to(os.path.realpath(folder)):
        raise _leads_outside(path, folder)


@contextmanager
def pinned(path: Path, folder: Path) -> Iterator[Path]:
    """Gives a name for the file or folder that `path` leads to within `folder`, which no later link can redirect."""
    require_inside(path, folder)
    descriptor = os.open(path, os.O_PATH)
    try:
        name = Path(f"/proc/self/fd/{descriptor}")
        if not name.readlink().is_relative_to(os.path.realpath(folder)):  # it has changed since the check above
            raise _leads_outside(path, folder)
        yield name
    finally:
        os.close(descriptor)


def open_shared(path: Path, folder: Path) -> BufferedReader:
    """Opens a plain file that lies within `folder`, or raises InputError."""
    try:
        with pinned(path, folder) as name:
            if not name.is_file():  # a pipe would never answer
                raise InputError(f"Cannot read {path}: it is not a plain file.")
            return name.open("rb")
    except OSError as error:
        raise_if_ours(error)
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error


def open_archive(path: Path, folder: Path) -> BufferedReader:
    file = open_shared(path, folder)
    if os.fstat(file.fileno()).st_size > MAX_UNPACKED_BYTES:
        file.close()
        raise InputError(f"{path} is larger than the limit of {MAX_UNPACKED_BYTES >> 30} GiB.")
    return file


def wait_for_start(folder: Path) -> None:
    require_folder(folder)
    while not os.path.exists(folder / COMPILATION_START):
        time.sleep(POLL_SECONDS)


def archives_in(folder: Path) -> list[Path]:
    """Never in a subfolder, where our own output goes. Other kinds of archive count only when there is no *.gz."""
    visible = sorted(path for path in folder.iterdir() if not path.name.startswith("."))
    files = [path for path in visible if path.is_symlink() or path.is_file()]
    gzipped = [path for path in files if path.suffix.lower() == ".gz"]
    return gzipped or [path for path in files if path.suffix.lower() in ARCHIVE_SUFFIXES]


def only_archive(folder: Path) -> Path:
    require_folder(folder)
    found = archives_in(folder)
    if not found:
        raise InputError(f"Unable to find input archive: {folder} holds no *.gz file.")
    if len(found) > 1:
        names = ", ".join(repr(path.name) for path in found)
        raise InputError(f"Exactly one .gz file is allowed in {folder}, but it holds {names}.")
    return found[0]
