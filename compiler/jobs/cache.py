"""Artifacts of earlier jobs.

An entry is one file: a line with the format's version, the SHA-256 of the rest, a line of JSON, and the artifact.
It appears whole, and a reader keeps what it has opened, so jobs share the folder with no lock.
"""

from __future__ import annotations

import hashlib
import json
import os
import time
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO

from compiler.errors import InputError
from compiler.request.quantities import read_size
from compiler.system.atomic import LEFTOVERS, write_atomically

DEFAULT_SIZE = "5GB"
_MAGIC = b"neo-compile cache 1\n"
_DIGEST_BYTES = 32
_ENTRIES = "[0-9a-f]" * 64 + ".entry"
_MAX_RECORD_BYTES = 64 << 20
_LEFTOVER_SECONDS = 3600


def _copy(key: str, record: bytes, source: BinaryIO, destination: BinaryIO) -> bytes:
    """Returns the entry's digest. It covers the key, so an entry is good only under its own name."""
    digest = hashlib.sha256(key.encode() + record)
    while block := source.read(1 << 20):
        digest.update(block)
        destination.write(block)
    return digest.digest()


class Cache:
    def __init__(self) -> None:
        home = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
        self.folder = Path(os.path.expanduser(os.environ.get("NEO_CACHE_DIR") or f"{home}/neo-compile"))
        try:
            self.max_bytes = read_size(os.environ.get("NEO_CACHE_SIZE") or DEFAULT_SIZE)
        except ValueError as error:
            raise InputError(f"Cannot use NEO_CACHE_SIZE: {error}.") from error

    def read(self, key: str, archive: Path) -> dict[str, Any] | None:
        """Writes the artifact to `archive`, and returns its record. None if the entry is missing or damaged."""
        entry = self.folder / f"{key}.entry"
        try:
            with entry.open("rb") as source, archive.open("wb") as destination:
                head, record = source.read(len(_MAGIC) + _DIGEST_BYTES), source.readline(_MAX_RECORD_BYTES)
                if head != _MAGIC + _copy(key, record, source, destination):
                    return None
        except OSError:
            return None
        with suppress(OSError):  # a read-only cache still serves
            os.utime(entry)
        return dict(json.loads(record))

    def write(self, key: str, archive: Path, record: dict[str, Any]) -> None:
        line = json.dumps(record).encode() + b"\n"
        if (size := len(_MAGIC) + _DIGEST_BYTES + len(line) + archive.stat().st_size) > self.max_bytes:
            self._shrink(self.max_bytes)
            return
        self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        self._shrink(self.max_bytes - size)
        with archive.open("rb") as source, write_atomically(self.folder / f"{key}.entry") as file:
            file.write(_MAGIC + bytes(_DIGEST_BYTES) + line)
            digest = _copy(key, line, source, file)
            file.seek(len(_MAGIC))
            file.write(digest)
        self._shrink(self.max_bytes)  # another job may have taken the same room

    def _shrink(self, room: int) -> None:
        """Keeps the entries that were used last. Files that are not ours are never touched."""
        entries = []
        for path in (*self.folder.glob(_ENTRIES), *self.folder.glob(LEFTOVERS)):
            with suppress(FileNotFoundError):
                status = path.stat()
                if path.suffix == ".entry":
                    entries.append((status.st_mtime_ns, status.st_size, path))
                elif status.st_mtime < time.time() - _LEFTOVER_SECONDS:
                    path.unlink()
        for _, size, path in sorted(entries, reverse=True):
            if (room := room - size) < 0:
                path.unlink(missing_ok=True)
