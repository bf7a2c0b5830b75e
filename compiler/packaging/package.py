"""The package stage: an artifact's folder becomes a reproducible tar.gz."""

from __future__ import annotations

import shutil
import struct
import tarfile
import zlib
from collections import deque
from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from compiler.artifact.npz import write_arrays
from compiler.runtime import neo_runtime
from compiler.targets.host import usable_threads

# The metadata is first and the weights last, so that reading about an artifact need not unpack it.
FILES = ("compiled.meta", "check.npz", "neo_runtime.py", "dlr.h", "{runtime}", "compiled.so", "compiled.params")
_BLOCK_BYTES = 1 << 20
_ALWAYS_DEFLATED = 4 << 20  # this much unpacks in no time
_WORTHWHILE = 0.85
_SAMPLE_STEP = 17  # odd, so that it meets every byte of a number
_GZIP_HEADER = b"\x1f\x8b\x08" + bytes(6) + b"\x03"
_LAST_BLOCK = b"\x03\x00"


def _deflate(block: bytes, level: int = 1) -> bytes:
    """Weights hold almost no repeats, so looking only for runs is faster, and about as small."""
    compressor = zlib.compressobj(level, wbits=-15, memLevel=9, strategy=zlib.Z_RLE)
    return compressor.compress(block) + compressor.flush(zlib.Z_SYNC_FLUSH)


def _deflate_if_worthwhile(block: bytes) -> bytes:
    """Float weights shrink by a tenth, and unpacking them would then be most of the time to a first result."""
    sample = block[::_SAMPLE_STEP]
    return _deflate(block, level=int(len(_deflate(sample)) < _WORTHWHILE * len(sample)))


class _Gzip:
    """One gzip stream, whose blocks are compressed on several threads."""

    def __init__(self, file: BinaryIO, pool: ThreadPoolExecutor) -> None:
        self.file, self.pool, self.checksum, self.size = file, pool, 0, 0
        self.pending: deque[Future[bytes]] = deque()
        file.write(_GZIP_HEADER)

    def write(self, block: bytes) -> None:
        self.checksum, self.size = zlib.crc32(block, self.checksum), self.size + len(block)
        self.pending.append(
            self.pool.submit(_deflate if self.size <= _ALWAYS_DEFLATED else _deflate_if_worthwhile, block)
        )
        if len(self.pending) > 2 * usable_threads():
            self.file.write(self.pending.popleft().result())

    def finish(self) -> None:
        self.file.writelines(block.result() for block in self.pending)
        self.file.write(_LAST_BLOCK + struct.pack("<II", self.checksum, self.size % 2**32))


def package(folder: Path, check: Mapping[str, np.ndarray], archive: Path, runtime: str, build_time: int) -> None:
    shutil.copyfile(neo_runtime.__file__, folder / "neo_runtime.py")
    with (folder / "check.npz").open("wb") as file:
        write_arrays(file, check)
    with archive.open("wb") as file, ThreadPoolExecutor(usable_threads()) as pool:
        stream: Any = _Gzip(file, pool)
        with tarfile.open(fileobj=stream, mode="w|", bufsize=_BLOCK_BYTES) as tar:
            tar.copybufsize = _BLOCK_BYTES  # type: ignore[attr-defined]
            for name in (pattern.format(runtime=runtime) for pattern in FILES):
                entry = tarfile.TarInfo(name)
                entry.size, entry.mtime = (folder / name).stat().st_size, build_time
                entry.mode = 0o755 if name in (runtime, "compiled.so") else 0o644
                with (folder / name).open("rb") as content:
                    tar.addfile(entry, content)
        stream.finish()
