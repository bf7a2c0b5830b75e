"""The package stage: an artifact's folder becomes a reproducible tar.gz."""

from __future__ import annotations

import shutil
import struct
import tarfile
import zlib
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from compiler.artifact.metadata import Metadata
from compiler.artifact.npz import write_arrays
from compiler.loaders.source import Tokenizer
from compiler.packaging.metadata import write_metadata
from compiler.packaging.standalone import standalone_runtime
from compiler.request.job import ARCHIVE_NAME
from compiler.runtime.files import (
    CHECK_FILE,
    CODE_FILE,
    GENERATION_HEADER,
    METADATA_FILE,
    TOKENIZER_FILE,
    WEIGHTS_FILE,
    needed_files,
)
from compiler.targets import Cpu
from compiler.targets.host import usable_threads
from compiler.toolchain.zig import RUNTIME_SOURCES, link_self_test
from compiler.version import file_digest

_BLOCK_BYTES = 1 << 20
_ALWAYS_DEFLATED = 4 << 20  # this much unpacks in no time
_WORTHWHILE = 0.85
_SAMPLE_STEP = 17  # odd, so that it meets every byte of a number
_CODE_ENDINGS = (".so", ".dll", ".dylib", ".exe", "")
_GZIP_HEADER = b"\x1f\x8b\x08" + bytes(6) + b"\x03"
_LAST_BLOCK = b"\x03\x00"


def _deflate(block: bytes, level: int = 1, strategy: int = zlib.Z_RLE) -> bytes:
    """Weights hold almost no repeats, so looking only for runs is faster, and about as small."""
    compressor = zlib.compressobj(level, wbits=-15, memLevel=9, strategy=strategy)
    return compressor.compress(block) + compressor.flush(zlib.Z_SYNC_FLUSH)


def _deflate_if_worthwhile(block: bytes) -> bytes:
    """Float weights shrink by a tenth, and unpacking them would then be most of the time to a first result."""
    sample = block[::_SAMPLE_STEP]
    return _deflate(block, level=int(len(_deflate(sample)) < _WORTHWHILE * len(sample)))


def _deflate_code(block: bytes) -> bytes:
    return _deflate(block, 4, zlib.Z_DEFAULT_STRATEGY)


class _Gzip:
    """One gzip stream, whose blocks are compressed on several threads."""

    def __init__(self, file: BinaryIO, pool: ThreadPoolExecutor) -> None:
        self.file = file
        self.pool = pool
        self.checksum = 0
        self.size = 0
        self.code = range(0)  # where compiled.so lies, which is full of repeats
        self.pending: deque[Future[bytes]] = deque()
        file.write(_GZIP_HEADER)

    def write(self, block: bytes) -> None:
        self.checksum = zlib.crc32(block, self.checksum)
        self.size += len(block)
        deflate: Callable[[bytes], bytes] = _deflate if self.size <= _ALWAYS_DEFLATED else _deflate_if_worthwhile
        if self.size > self.code.start and self.size - len(block) < self.code.stop:
            deflate = _deflate_code
        self.pending.append(self.pool.submit(deflate, block))
        if len(self.pending) > 2 * usable_threads():
            self.file.write(self.pending.popleft().result())

    def finish(self) -> None:
        self.file.writelines(block.result() for block in self.pending)
        self.file.write(_LAST_BLOCK + struct.pack("<II", self.checksum, self.size % 2**32))


def _write_archive(folder: Path, names: Sequence[str], archive: Path, build_time: int) -> None:
    with archive.open("wb") as file, ThreadPoolExecutor(usable_threads()) as pool:
        stream: Any = _Gzip(file, pool)
        with tarfile.open(fileobj=stream, mode="w|", bufsize=_BLOCK_BYTES) as tar:
            tar.copybufsize = _BLOCK_BYTES  # type: ignore[attr-defined]
            for name in names:
                entry = tarfile.TarInfo(name)
                entry.size = (folder / name).stat().st_size
                entry.mtime = build_time
                entry.mode = 0o755 if Path(name).suffix in _CODE_ENDINGS else 0o644
                if name == CODE_FILE:
                    stream.code = range(tar.offset, tar.offset + entry.size)
                with (folder / name).open("rb") as content:
                    tar.addfile(entry, content)
        stream.finish()


def add_tokenizer(tokenizer: Tokenizer | None, metadata: Metadata, folder: Path) -> None:
    if tokenizer:
        (folder / TOKENIZER_FILE).write_text(tokenizer.content, "utf-8")
        metadata["Digests"][TOKENIZER_FILE] = file_digest(folder / TOKENIZER_FILE)
        if tokenizer.use:
            metadata["Text"] = tokenizer.use


def _file_names(folder: Path, cpu: Cpu, metadata: Metadata) -> list[str]:
    """In the archive's order. The metadata is first, so that reading it unpacks nothing else."""
    tokenizer = [TOKENIZER_FILE] * (TOKENIZER_FILE in metadata["Digests"])
    headers = ["dlr.h", *[GENERATION_HEADER] * ("Generation" in metadata)]
    programs = [cpu.architecture.self_test_name, *(path.name for path in folder.glob("libneo_*.so"))]
    names = [METADATA_FILE, *tokenizer, CHECK_FILE, "neo_runtime.py", *headers, *programs, *needed_files(metadata)]
    return list(dict.fromkeys(filter(None, names)))


def package(folder: Path, cpu: Cpu, metadata: Metadata, check: Mapping[str, np.ndarray], build_time: int) -> Path:
    """Completes the artifact in `folder`, and returns the archive that it packs beside that."""
    write_metadata(metadata, folder)
    (folder / "neo_runtime.py").write_text(standalone_runtime(), "utf-8")
    if "Generation" in metadata:
        shutil.copyfile(RUNTIME_SOURCES / GENERATION_HEADER, folder / GENERATION_HEADER)
    if name := cpu.architecture.self_test_name:
        link_self_test(cpu, folder / name)
    with (folder / CHECK_FILE).open("wb") as file:
        write_arrays(file, {"tolerance": np.array(metadata["Verification"]["Tolerance"] or 0.0), **check})
    archive = folder.with_name(ARCHIVE_NAME)
    _write_archive(folder, _file_names(folder, cpu, metadata), archive, build_time)
    return archive


def measure_sizes(sources: Sequence[Path], folder: Path, cpu: Cpu, archive: Path) -> dict[str, int]:
    files = {
        "Source": sources,
        "Artifact": [archive],
        "Code": [folder / CODE_FILE, folder / cpu.architecture.runtime_name],
        "Weights": [folder / WEIGHTS_FILE],
    }
    return {name: sum(path.stat().st_size for path in paths) for name, paths in files.items()}
