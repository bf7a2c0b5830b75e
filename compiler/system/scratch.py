"""Private temporary folders. One whose owner was killed is removed when the next is made."""

from __future__ import annotations

import fcntl
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from compiler.errors import InputError, full_disk, is_full

_PREFIX = "neo-compile-job-"


@dataclass(frozen=True)
class Scratch:
    """The parts of a job's private folder that its worker may write to."""

    root: Path

    @property
    def work(self) -> Path:
        """For the stages' files, and what the worker hands back."""
        return self.root / "work"

    @property
    def temporary(self) -> Path:
        """The worker's TMPDIR and home, which nothing else reads."""
        return self.root / "tmp"


@contextmanager
def folder_lock(folder: Path, wait: bool = False) -> Iterator[bool]:
    """Gives False if another holds it. The kernel frees the lock of a process that dies."""
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        held = True
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
        except BlockingIOError:
            held = False
        except OSError:
            pass  # a file system without locks must not stop all work
        yield held
    finally:
        os.close(descriptor)


def _remove_abandoned(parent: Path) -> None:
    for folder in parent.glob(f"{_PREFIX}*"):
        with suppress(OSError), folder_lock(folder) as abandoned:
            # A second lock fails only where locks work. Elsewhere, every folder would look abandoned.
            with folder_lock(folder) as again:
                if abandoned and not again and folder.lstat().st_uid == os.getuid():
                    shutil.rmtree(folder, ignore_errors=True)


def _new_folder() -> Path:
    try:
        _remove_abandoned(Path(tempfile.gettempdir()))
        return Path(tempfile.mkdtemp(prefix=_PREFIX))
    except OSError as error:
        if is_full(error):
            raise full_disk() from error
        raise InputError(f"Cannot make a temporary folder ({error}). Set TMPDIR to a writable one.") from error


@contextmanager
def private_folder() -> Iterator[Path]:
    made = False
    while not made:  # until it is locked, another process may take it for abandoned
        folder = _new_folder()
        try:
            with folder_lock(folder, wait=True):
                if made := folder.is_dir():
                    try:
                        yield folder
                    finally:
                        shutil.rmtree(folder, ignore_errors=True)
        except FileNotFoundError:
            if made:
                raise
