"""Unpacks a model archive, which may be damaged or hostile. Only plain files are ever created."""

from __future__ import annotations

import bz2
import glob
import gzip
import lzma
import os
import posixpath
import shutil
import stat
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import islice
from pathlib import Path, PurePosixPath
from typing import IO, Any

from compiler.errors import InputError, first_line, is_machine_fault
from compiler.system.limits import MAX_UNPACKED_BYTES

MAX_ENTRIES = 10_000
ARCHIVE_SUFFIXES = (".gz", ".tgz", ".tar", ".zip")

_DECOMPRESSORS: dict[bytes, Callable[..., Any]] = {b"\x1f\x8b": gzip.open, b"BZh": bz2.open, b"\xfd7zXZ": lzma.open}
_DAMAGE = (tarfile.TarError, zipfile.BadZipFile, zlib.error, lzma.LZMAError, EOFError, OSError, ValueError)
_MAX_PADDING = 64 << 20
_MAX_LINK_HOPS = 8
_FIRST_ENTRIES = 10


@dataclass(frozen=True)
class _Entry:
    name: str
    size: int = 0
    open: Callable[[], IO[bytes] | None] | None = None  # of a plain file
    link: str | None = None  # relative to the archive's root


def _is_hidden(path: PurePosixPath | Path) -> bool:
    return any(part.startswith(".") or part == "__MACOSX" for part in path.parts)


def _tar_entries(archive: Path, head: bytes) -> Iterator[_Entry]:
    opener = next((opener for magic, opener in _DECOMPRESSORS.items() if head.startswith(magic)), open)
    with opener(archive, "rb") as stream, tarfile.open(fileobj=stream, mode="r:") as tar:
        for member in tar:
            if member.isfile():
                yield _Entry(member.name, member.size, partial(tar.extractfile, member))
            elif member.issym():
                yield _Entry(member.name, link=posixpath.join(posixpath.dirname(member.name), member.linkname))
            else:
                yield _Entry(member.name, link=member.linkname if member.islnk() else None)
        stream.read(_MAX_PADDING)  # the checksum comes last


def _zip_entries(archive: Path) -> Iterator[_Entry]:
    with zipfile.ZipFile(archive) as bundle:
        for member in bundle.infolist():
            name = member.filename.replace("\\", "/")  # as Windows PowerShell writes them
            if member.flag_bits & 1:
                raise ValueError("it is protected by a password")
            if stat.S_ISLNK(member.external_attr >> 16):
                with bundle.open(member) as link:
                    yield _Entry(name, link=posixpath.join(posixpath.dirname(name), os.fsdecode(link.read(4096))))
            else:
                yield _Entry(name, member.file_size, None if name.endswith("/") else partial(bundle.open, member))


def _inside(name: str, what: str) -> PurePosixPath:
    path = PurePosixPath(posixpath.normpath(name))
    if path.is_absolute() or path.parts[:1] == ("..",):
        raise InputError(
            f"The archive's {what} leads outside its folder. Pack the files themselves, by relative paths."
        )
    return path


class _Extraction:
    def __init__(self, folder: Path) -> None:
        self.folder, self.bytes = folder, 0
        self.files: set[PurePosixPath] = set()
        self.links: dict[PurePosixPath, PurePosixPath] = {}

    def write(self, path: PurePosixPath, size: int, content: Callable[[], IO[bytes] | None]) -> None:
        self.bytes += size
        if self.bytes > MAX_UNPACKED_BYTES:
            raise InputError(f"The archive unpacks to more than the limit of {MAX_UNPACKED_BYTES >> 30} GiB.")
        (self.folder / path).parent.mkdir(parents=True, exist_ok=True)
        source = content()
        assert source is not None
        with source, (self.folder / path).open("wb") as file:
            shutil.copyfileobj(source, file, 1 << 20)

    def run(self, entries: Iterator[_Entry]) -> None:
        for count, entry in enumerate(entries, start=1):
            if count > MAX_ENTRIES:
                raise InputError(f"The archive has more than the limit of {MAX_ENTRIES} entries.")
            path = _inside(entry.name, f"entry {entry.name!r}")
            if entry.link is not None:
                self.links[path] = _inside(entry.link, f"link {entry.name!r} to {entry.link!r}")
            elif entry.open:
                self.write(path, entry.size, entry.open)
                self.files.add(path)
        for path, target in self.links.items():
            self.copy_link(path, target)

    def copy_link(self, path: PurePosixPath, target: PurePosixPath) -> None:
        for _ in range(_MAX_LINK_HOPS):
            target = self.links.get(target, target)
        if target in self.files and path not in self.files:
            source = self.folder / target
            self.write(path, source.stat().st_size, lambda: source.open("rb"))
            if path.suffix != target.suffix or _is_hidden(target):  # otherwise it is a second name, not a second model
                self.files.add(path)


def _head(path: Path) -> bytes:
    if not os.path.exists(path):
        raise InputError(f"Unable to find input archive: {path} does not exist.")
    if not path.is_file():
        raise InputError(f"Unable to find input archive: {path} is not a plain file.")
    try:
        with path.open("rb") as file:
            return file.read(512)
    except OSError as error:
        if is_machine_fault(error):
            raise
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error


def extract(archive: Path, folder: Path) -> list[Path]:
    """Fills the empty `folder`. Returns the files, without hidden ones."""
    head, extraction = _head(archive), _Extraction(folder)
    failure = f"Unable to untar input model {archive.name!r}"
    if not head:
        raise InputError(f"{failure}: the file is empty.")
    try:
        extraction.run(_zip_entries(archive) if head.startswith(b"PK") else _tar_entries(archive, head))
    except (*_DAMAGE, NotImplementedError) as error:
        if is_machine_fault(error):
            raise
        why = getattr(error, "strerror", None) or first_line(error)
        raise InputError(f"{failure}: it is truncated, damaged, or not a tar or zip archive ({why}).") from error
    return [folder / path for path in sorted(extraction.files) if not _is_hidden(path)]


def first_entry_names(archive: Path) -> Iterator[str]:
    """Nothing, where it is not a tar archive."""
    with suppress(InputError, *_DAMAGE):
        yield from (entry.name for entry in islice(_tar_entries(archive, _head(archive)), _FIRST_ENTRIES))


def files_in(folder: Path) -> list[Path]:
    found: list[Path] = []
    for parent, folders, names in os.walk(folder):
        folders[:] = [name for name in folders if not _is_hidden(Path(name))]
        found += [path for name in names if not _is_hidden(Path(name)) and (path := Path(parent, name)).is_file()]
        if len(found) > MAX_ENTRIES:
            raise InputError(f"{folder} has more than the limit of {MAX_ENTRIES} files. Give the model's own folder.")
    return sorted(found)


def partners(model: Path) -> list[Path]:
    """A Darknet or MXNet model is two files, and naming the one that describes it is enough."""
    if model.suffix.lower() == ".cfg":
        return [path for path in [model.with_suffix(".weights")] if path.is_file()]
    prefix = model.name.removesuffix("-symbol.json")
    return sorted(model.parent.glob(f"{glob.escape(prefix)}-*.params")) if prefix != model.name else []


def model_files(model: Path, folder: Path, is_model: Callable[[Path], bool]) -> list[Path]:
    """The files of an archive, a folder or a bare model. `is_model` knows the model formats that look like archives."""
    if model.is_dir():
        return files_in(model)
    head = _head(model)
    packed = head.startswith((b"PK\x03\x04", b"PK\x05\x06", *_DECOMPRESSORS)) or head[257:262] == b"ustar"
    if (packed or model.suffix.lower() in ARCHIVE_SUFFIXES) and not (packed and is_model(model)):
        return extract(model, folder)
    return [model, *partners(model)]
