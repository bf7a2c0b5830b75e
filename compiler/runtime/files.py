"""An artifact's files: their names, and reading them from an archive or a folder."""

from __future__ import annotations

import contextlib
import hashlib
import io
import json
import os
import platform
import shutil
import sys
import tarfile
import zlib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, BinaryIO

from compiler.runtime.failures import ModelError, Status, bad_artifact, status_of

FORMAT_VERSION = 2
METADATA_FILE = "compiled.meta"
CODE_FILE = "compiled.so"
WEIGHTS_FILE = "compiled.params"
CHECK_FILE = "check.npz"
TOKENIZER_FILE = "tokenizer.json"
GENERATION_HEADER = "neo_generate.h"
_RUNTIMES = {"Windows": "dlr.dll", "Darwin": "libdlr.dylib"}
DEVICE_TYPES = {"cpu": 1, "gpu": 2, "opencl": 4}
_GZIP = 16 + zlib.MAX_WBITS
_GZIP_MAGIC = b"\x1f\x8b"
_PIECE_BYTES = 1 << 16  # malloc maps larger ones afresh each time, which is several times slower


def runtime_file(system: str) -> str:
    return _RUNTIMES.get(system, "libdlr.so")


def loaded_files(system: str) -> list[str]:
    """Lists the files that loading reads from any artifact."""
    return [METADATA_FILE, runtime_file(system), CODE_FILE, WEIGHTS_FILE]


def needed_files(metadata: Mapping[str, Any]) -> list[str]:
    """Lists those that it reads from this one."""
    has_tokenizer = "Generation" in metadata and TOKENIZER_FILE in metadata["Digests"]
    return [*loaded_files(metadata["Requirements"]["System"]), *[TOKENIZER_FILE] * has_tokenizer]


class _Inflated:
    """A gzip file, read forwards. Python's own reader works in small pieces, at a quarter of the speed.

    zlib compares a stream's checksum when it reaches the end of that stream.
    """

    def __init__(self, file: BinaryIO) -> None:
        self._file, self._inflater, self._position = file, zlib.decompressobj(_GZIP), 0

    def read(self, size: int) -> bytes:
        parts = []
        while size:
            data = self._inflater.unconsumed_tail
            if self._inflater.eof:
                data = self._inflater.unused_data + self._file.read(len(_GZIP_MAGIC))
                if not data.startswith(_GZIP_MAGIC):  # padding, and not another stream
                    break
                self._inflater = zlib.decompressobj(_GZIP)
            data = data or self._file.read(_PIECE_BYTES)
            part = self._inflater.decompress(data, size)
            if not data and not part and not self._inflater.eof:
                raise EOFError("it is truncated.")
            parts.append(part)
            size -= len(part)
            self._position += len(part)
        return b"".join(parts)

    def tell(self) -> int:
        return self._position

    def seek(self, position: int) -> None:
        while self._position < position and self.read(min(position - self._position, _PIECE_BYTES)):
            pass


def _open_tar(file: io.BufferedReader) -> tarfile.TarFile:
    if file.peek(2).startswith(_GZIP_MAGIC):
        inflated: Any = _Inflated(file)
        return tarfile.open(fileobj=inflated, mode="r:")
    try:
        return tarfile.open(fileobj=file)
    except tarfile.ReadError as error:
        raise tarfile.ReadError("it is not an archive. Give the tar.gz that `neo-compile compile` wrote.") from error


@contextlib.contextmanager
def _reading(archive: Path) -> Iterator[tarfile.TarFile]:
    try:
        with open(archive, "rb") as packed, _open_tar(packed) as tar:
            yield tar
    except (ModelError, MemoryError):
        raise
    except Exception as error:  # tarfile and each decompressor raise their own kinds
        why = f"it is damaged ({error})." if isinstance(error, zlib.error) else str(error).partition("\n")[0]
        raise ModelError(f"Cannot unpack {archive}: {why}", status_of(error)) from error


def _files_in(archive: Path, tar: tarfile.TarFile, names: Sequence[str]) -> Iterator[tuple[str, Any]]:
    """Each named file and a reader of it. The archive is read no further than the last of them."""
    missing = set(names)
    for entry in tar:
        name = entry.name.rpartition("/")[2]
        if name in missing and entry.isfile():
            yield name, tar.extractfile(entry)
            missing.remove(name)
        if not missing:
            return
    raise bad_artifact(f"{archive} is damaged, or is not a neo-compile artifact: it has no {min(missing)}.")


def unpack(archive: Path, folder: Path, names: Sequence[str]) -> None:
    """Takes only the named files, so no entry can land anywhere else, and checks the archive's checksum."""
    with _reading(archive) as tar:
        for name, content in _files_in(archive, tar, names):
            with (folder / name).open("wb") as file:
                shutil.copyfileobj(content, file, _PIECE_BYTES)
        rest: Any = tar.fileobj
        while rest.read(_PIECE_BYTES):  # the checksum comes last
            pass


def read_file(artifact: Path, name: str) -> bytes:
    """One file of an archive or a folder."""
    if not artifact.is_file():
        return (artifact / name).read_bytes()
    with _reading(artifact) as tar:
        _, content = next(_files_in(artifact, tar, [name]))
        return bytes(content.read())


def read_tokenizer(artifact: Path, metadata: Mapping[str, Any]) -> bytes:
    content = read_file(artifact, TOKENIZER_FILE)
    if metadata["Digests"][TOKENIZER_FILE] != f"sha256:{hashlib.sha256(content).hexdigest()}":
        raise bad_artifact(f"{TOKENIZER_FILE} does not match compiled.meta: it is damaged, or from another build.")
    return content


def _check_fields(metadata: Mapping[str, Any]) -> None:
    """Raises KeyError, TypeError or ValueError unless everything that loading reads is there."""
    needs = metadata["Requirements"]
    fields: list[tuple[Any, type]] = [(needs[key], str) for key in ("TargetDevice", "System", "Architecture")]
    fields += [(DEVICE_TYPES[needs["TargetDeviceType"]], int), (metadata.get("Digests", {}), dict)]
    for spec in (*metadata["Model"]["Inputs"], *metadata["Model"]["Outputs"]):
        fields += [(spec["name"], str), (spec["dtype"], str), (spec["shape"], list)]
    for value, kind in fields:
        if not isinstance(value, kind):
            raise TypeError(f"{value!r:.40} is not a {kind.__name__}")


def read_metadata(artifact: str | os.PathLike[str]) -> dict[str, Any]:
    """The content of compiled.meta, from an archive or a folder. The rest of an archive is not read."""
    path = Path(artifact)
    try:
        metadata: dict[str, Any] = json.loads(read_file(path, METADATA_FILE))
        version = int(metadata["FormatVersion"])
        if version > FORMAT_VERSION:
            raise bad_artifact(f"The artifact has format version {version}. Use the neo_runtime.py inside it.")
        _check_fields(metadata)
    except (OSError, ValueError, KeyError, TypeError) as error:
        if status_of(error) is not Status.BAD_ARTIFACT:
            raise ModelError(f"Cannot read the compiled.meta of {path}: {error}", status_of(error)) from error
        why = (
            f"its compiled.meta lacks {error}"
            if isinstance(error, KeyError)
            else f"cannot read its compiled.meta ({error})"
        )
        raise bad_artifact(f"{path} is damaged, or is not a neo-compile artifact: {why}.") from error
    return metadata


def check_machine(needs: Mapping[str, Any]) -> None:
    """By this Python's own width, since a 32-bit system may have a 64-bit kernel."""
    system = "Android" if hasattr(sys, "getandroidapilevel") else platform.system()
    machine, wide = platform.machine().lower(), sys.maxsize > 2**32
    if machine.startswith(("arm", "aarch")):
        machine = "aarch64" if wide else "armv7"
    elif machine.endswith(("86", "86_64", "amd64")):
        machine = "x86_64" if wide else "x86"
    if (needs["System"], needs["Architecture"]) != (system, machine):
        raise bad_artifact(
            f"The artifact was compiled for {needs['TargetDevice']} ({needs['System']} {needs['Architecture']}), "
            f"but this machine is {system} {machine}."
        )
