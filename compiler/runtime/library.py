"""Checks libdlr.so against its digest, and loads it."""

from __future__ import annotations

import contextlib
import ctypes
import hashlib
import os
import re
import struct
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from compiler.runtime.failures import ModelError, Status, bad_artifact, status_of

# Version 0.1 recorded only the digest of its whole runtime. This maps the start of that to the start of loaded_digest.
_FIRST_RUNTIMES = {
    "d382d2a82c099551": "f3632cddded6b83b",  # aarch64-linux-android.21
    "e52322cb1a9c35c9": "9a7335563fde2b1d",  # aarch64-linux-gnu.2.17
    "33be7d6f080a1ce8": "8c1d5de208c4c6c2",  # aarch64-linux-musl
    "4a5d0fc7e8ed081e": "2afe49d3ed05a1e5",  # aarch64-macos.13.0
    "05e2c75407fea1d6": "f2b8f057fda652b7",  # arm-linux-androideabi.21
    "a6b3770b550973ca": "890d552d6e90b6e6",  # arm-linux-gnueabi.2.17
    "ed251a239f9932b7": "e91c7b7d4a0e3ff9",  # arm-linux-gnueabihf.2.17
    "1368ea61b8f3e58c": "74388cd6510faaca",  # riscv64-linux-gnu.2.27
    "d5db26eaa1f6c3eb": "977429b2d0642d79",  # x86-linux-android.21
    "ae59e6ef08f385e3": "3d28cc99d2e60c90",  # x86-linux-gnu.2.17
    "de006c2e72bbc8fe": "631076d0e10e2d7b",  # x86-windows-gnu
    "066e9294a8681ded": "b78838b8f4860cd6",  # x86_64-linux-android.21
    "bae32118a7206142": "779380db29f1c472",  # x86_64-linux-gnu.2.17
    "b68eb0fc474f81b5": "dfce5a95db42030f",  # x86_64-linux-musl
    "35574dda81cb90aa": "514cdf4174b229c1",  # x86_64-windows-gnu
}
_libraries: dict[str, ctypes.CDLL] = {}


def _span(image: bytes, start: int, size: int) -> slice:
    if start + size > len(image):
        raise ValueError("the library is truncated")
    return slice(start, start + size)


def _elf_parts(image: bytes) -> Iterator[object]:
    """The segments. Stripping rewrites the table of sections, which the loader does not read."""
    wide = image[4] == 2
    header = struct.unpack_from("<24sQQ8xIHHH" if wide else "<24sII4xIHHH", image)
    yield header
    _, _, table, _, _, entry_bytes, count = header
    for entry in range(count):
        at = table + entry * entry_bytes
        if wide:
            kind, flags, start, address, size, room, alignment = struct.unpack_from("<IIQQ8xQQQ", image, at)
        else:
            kind, start, address, size, room, flags, alignment = struct.unpack_from("<III4xIIII", image, at)
        yield kind, flags, address, room
        if kind == 1:  # PT_LOAD. The other kinds point into these.
            headers = 0 if start else table + count * entry_bytes
            yield alignment, size
            yield slice(start + min(headers, size), _span(image, start, size).stop)


def _mach_o_parts(image: bytes) -> Iterator[object]:
    """The sections and dyld's tables. Signing and stripping rewrite the load commands and the rest of __LINKEDIT."""
    yield _span(image, 0, 16)
    at = 32
    for _ in range(struct.unpack_from("<I", image, 16)[0]):
        kind, length = struct.unpack_from("<II", image, at)
        if length < 8:
            raise ValueError("a load command is empty")
        if kind == 0x19:  # LC_SEGMENT_64
            address, start, size, protection, sections = struct.unpack_from("<Q8xQQ4xII", image, at + 24)
            _span(image, start, size)
            yield address, start if sections else 0, protection
            for section in range(sections):
                address, size, start = struct.unpack_from("<32xQQI", image, at + 72 + 80 * section)
                yield address, size
                yield _span(image, start, size) if start else b""
        elif kind in (0x80000022, 0x80000033, 0x80000034):  # LC_DYLD_INFO_ONLY, exports and chained fixups
            for start, size in struct.iter_unpack("<II", image[_span(image, at + 8, length - 8)]):
                yield _span(image, start, len(image[_span(image, start, size)].rstrip(b"\0")))
        at += length


def _pe_parts(image: bytes) -> Iterator[object]:
    """The sections and the addresses of the loader's tables. Signing adds a table, and changes the checksum."""
    (at,) = struct.unpack_from("<I", image, 60)
    machine, count, optional_bytes = struct.unpack_from("<HH12xH", image, at + 4)
    optional = image[_span(image, at + 24, optional_bytes)]
    tables = optional[-128:]
    base = optional[24:32] if optional[1] == 2 else optional[28:32]
    yield machine, base, optional[16:20]  # the last is the entry point
    yield tables[:32] + tables[40:]  # without that of certificates
    for entry in range(count):
        section = at + 24 + optional_bytes + 40 * entry
        room, address, size, start, permissions = struct.unpack_from("<8xIIII15xB", image, section)
        yield room, address, permissions
        yield slice(start, min(_span(image, start, size).stop, start + room))


def _loaded_parts(image: bytes) -> list[object]:
    """Slices of the content, and the values of the fields that describe them."""
    readers = {b"\x7fE": _elf_parts, b"\xcf\xfa": _mach_o_parts, b"MZ": _pe_parts}
    try:
        return list(readers[image[:2]](image))
    except (LookupError, struct.error) as error:
        raise ValueError("it is not a library") from error


def _elf_headers(image: bytes) -> Iterator[slice]:
    """Those that the loader trusts: the file's own, and those of the loaded and the dynamic segments."""
    wide = image[4] == 2
    table, entry_bytes, count = struct.unpack_from("<32xQ14xHH" if wide else "<28xI10xHH", image)
    yield from (slice(0, 40), slice(48, 58)) if wide else (slice(0, 32), slice(36, 46))
    for at in range(table, table + count * entry_bytes, entry_bytes):
        is_placed = struct.unpack_from("<I", image, at)[0] in (1, 2)
        yield slice(at, at + (entry_bytes if is_placed else 4))


def loaded_spans(image: bytes) -> list[slice]:
    """The parts of a library that stripping and signing leave as they are, and where they are."""
    headers = _elf_headers(image) if image.startswith(b"\x7fE") else ()
    return [*headers, *(part for part in _loaded_parts(image) if isinstance(part, slice))]


def loaded_digest(image: bytes) -> str:
    """The SHA-256 of what the system loads from a library, which stripping and signing do not change.

    Raises ValueError if `image` is not a whole library.
    """
    digest = hashlib.sha256()
    for part in _loaded_parts(image):
        content = image[part] if isinstance(part, slice) else part
        digest.update(content if isinstance(content, bytes) else repr(content).encode())
    return "sha256:" + digest.hexdigest()


def _is_intact(image: bytes, name: str, digests: Mapping[str, Any]) -> bool:
    try:
        loaded = loaded_digest(image)
    except ValueError:
        return False
    if name not in digests:  # a trial build, made while compiling
        return True
    if "LoadedRuntime" in digests:
        return bool(digests["LoadedRuntime"] == loaded)
    whole = str(digests[name]).partition(":")[2]
    known = _FIRST_RUNTIMES.get(whole[:16])
    return loaded.startswith(f"sha256:{known}") if known else whole == hashlib.sha256(image).hexdigest()


def _load_copy(image: bytes, name: str) -> ctypes.CDLL:
    descriptor, copy = tempfile.mkstemp(prefix="neo-", suffix=name)
    try:
        with open(descriptor, "wb") as file:
            file.write(image)
        return ctypes.CDLL(copy)
    finally:
        with contextlib.suppress(OSError):  # Windows keeps a loaded library
            os.unlink(copy)


def load_library(path: Path, digests: Mapping[str, Any]) -> ctypes.CDLL:
    """Loads a private copy, once per content. A library that is damaged, or later overwritten, crashes the process."""
    try:
        image = path.read_bytes()
        if not _is_intact(image, path.name, digests):
            raise bad_artifact(
                f"{path} does not match compiled.meta: it is damaged, or they come from different builds."
            )
        key = hashlib.sha256(image).hexdigest()
        if key not in _libraries:
            try:
                library = _load_copy(image, f"-{key[:16]}-{path.name}")
            except OSError:  # the temporary folder is missing, or forbids running code
                library = ctypes.CDLL(str(path.resolve()))
            library.DLRGetLastError.restype = ctypes.c_char_p
            _libraries[key] = library
    except OSError as error:
        # The dynamic loader gives only a message, and the library is known to be whole.
        no_room = re.search(r"to map segment|zero-fill pages|allocate memory|open files", str(error))
        status = status_of(error) if error.errno else Status.NO_RESOURCES if no_room else Status.SYSTEM_FAILURE
        raise ModelError(f"Cannot load {path}: {error}", status) from error
    return _libraries[key]
