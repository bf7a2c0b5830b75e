"""Writing a file that others see whole or not at all, even if we are killed."""

from __future__ import annotations

import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

LEFTOVERS = ".neo-*.partial"  # what a kill can leave behind


@contextmanager
def write_atomically(path: Path) -> Iterator[BinaryIO]:
    staged = path.with_name(LEFTOVERS.replace("*", secrets.token_hex(8)))
    nameless = _open_nameless(path.parent)
    try:
        with open(staged if nameless is None else nameless, "wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
            if nameless is not None:
                # A directory descriptor makes Python call linkat, which follows the link; the absolute path ignores it.
                os.link(f"/proc/self/fd/{nameless}", staged, src_dir_fd=nameless, follow_symlinks=True)
        staged.replace(path)
    finally:
        staged.unlink(missing_ok=True)


def _open_nameless(folder: Path) -> int | None:
    """None where the system or the file system has no such files."""
    try:
        return os.open(folder, os.O_TMPFILE | os.O_WRONLY, 0o666) if os.path.isdir("/proc/self/fd") else None
    except (OSError, AttributeError):
        return None
