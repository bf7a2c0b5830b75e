"""A table's file and a result's folder, wherever they are, and their local kinds. `s3.py` has the other."""

from __future__ import annotations

import hashlib
import os
import shutil
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path, PurePath
from typing import BinaryIO

import pyarrow as pa

from compiler.errors import InputError
from compiler.system.atomic import write_atomically
from compiler.system.scratch import folder_lock
from compiler.system.stopping import raise_if_stopped

Stamp = tuple[int | str, ...]
_SAMPLED_BYTES = 1 << 16
_HASHED_BYTES = 1 << 20  # at a time


class File(ABC):
    name: str  # for messages
    path: PurePath
    is_remote = False  # each read is then a request, so they should be few and large

    @abstractmethod
    def open(self) -> pa.NativeFile: ...

    @abstractmethod
    def stamp(self) -> Stamp:
        """What changes whenever the content does."""

    @abstractmethod
    def version(self, stamp: Stamp) -> object:
        """JSON that says which file this is."""

    @abstractmethod
    def digest(self, stamp: Stamp) -> str:
        """Text that differs for any other content."""


class LocalFile(File):
    def __init__(self, path: Path) -> None:
        self.name = str(path)
        self.path = PurePath(os.path.abspath(path))
        self._real = path.resolve()

    def open(self) -> pa.NativeFile:
        """Never by name, which pyarrow might take for a URI."""
        return pa.OSFile(os.fsencode(self._real))

    def stamp(self) -> Stamp:
        """A program that writes a file can put back its mtime, but not its ctime."""
        status = self._real.stat()
        return status.st_size, status.st_mtime_ns, status.st_ctime_ns

    def version(self, stamp: Stamp) -> object:
        size, modified, _ = stamp
        with self.open() as file:
            ends = file.read_at(_SAMPLED_BYTES, 0) + file.read_at(_SAMPLED_BYTES, max(file.size() - _SAMPLED_BYTES, 0))
        return [str(self._real), size, modified, hashlib.sha256(ends).hexdigest()]

    def digest(self, stamp: Stamp) -> str:
        digest = hashlib.sha256()
        with self.open() as file:
            while chunk := file.read(_HASHED_BYTES):
                raise_if_stopped()
                digest.update(chunk)
        return digest.hexdigest()


class Folder(ABC):
    """Its methods take names relative to it, with / between their parts. A missing file is no failure to delete."""

    name: str  # for messages
    is_remote = False

    @abstractmethod
    def claim(self) -> AbstractContextManager[None]:
        """Held while a run uses the folder."""

    @abstractmethod
    def names(self, within: str = "") -> set[str]:
        """Of what lies directly there."""

    @abstractmethod
    def holds(self, name: str) -> bool: ...

    @abstractmethod
    def file(self, name: str) -> File: ...

    @abstractmethod
    def reading(self, name: str) -> AbstractContextManager[pa.NativeFile]:
        """For reading all of it."""

    @abstractmethod
    def writing(self, name: str, kind: str) -> AbstractContextManager[BinaryIO]:
        """The file appears whole or not at all, even if we are killed. `kind` is its content type."""

    @abstractmethod
    def make(self, within: str) -> None: ...

    @abstractmethod
    def publish(self, name: str, new_name: str) -> None:
        """Gives a file a new name, without reading it. The old one may stay."""

    @abstractmethod
    def delete(self, name: str) -> None: ...

    @abstractmethod
    def delete_all(self, within: str) -> None: ...


def cannot_write(folder: str, error: OSError) -> InputError:
    return InputError(f"Cannot write to {folder}: {os.strerror(error.errno) if error.errno else error}.")


class LocalFolder(Folder):
    def __init__(self, path: Path) -> None:
        self.name = str(path)
        self._path = path.resolve()

    @contextmanager
    def claim(self) -> Iterator[None]:
        """Makes the folder and locks it. A run that stores nothing leaves no folder behind."""
        if self._path.exists() and not self._path.is_dir():
            raise InputError(f"The output {self.name} is a file. Give a folder.")
        made = not self._path.exists()
        try:
            self._path.mkdir(parents=True, exist_ok=True)
            with folder_lock(self._path) as held:
                if not held:
                    raise InputError(f"Another run is writing to {self.name}. Wait for it, or choose another folder.")
                try:
                    yield
                finally:
                    with suppress(OSError):
                        if made:
                            self._path.rmdir()
        except BrokenPipeError:
            raise
        except OSError as error:
            raise cannot_write(self.name, error) from error

    def names(self, within: str = "") -> set[str]:
        try:
            return set(os.listdir(self._path / within))
        except FileNotFoundError:
            return set()

    def holds(self, name: str) -> bool:
        return (self._path / name).exists()

    def file(self, name: str) -> File:
        return LocalFile(self._path / name)

    def reading(self, name: str) -> AbstractContextManager[pa.NativeFile]:
        return self.file(name).open()

    def writing(self, name: str, kind: str) -> AbstractContextManager[BinaryIO]:
        return write_atomically(self._path / name)

    def make(self, within: str) -> None:
        (self._path / within).mkdir(exist_ok=True)

    def publish(self, name: str, new_name: str) -> None:
        (self._path / name).replace(self._path / new_name)

    def delete(self, name: str) -> None:
        (self._path / name).unlink(missing_ok=True)

    def delete_all(self, within: str) -> None:
        shutil.rmtree(self._path / within, ignore_errors=True)
