"""Writes `compiled.params`: a header, then the weights. `docs/artifact.md` gives the format."""

from __future__ import annotations

import hashlib
import struct
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from compiler.kernels.gemm.tiling import OVERREAD_BYTES
from compiler.lowering.memory_plan import aligned
from compiler.lowering.program import Buffer

MAGIC = b"NEOPARAM"
VERSION = 2
HEADER_BYTES = 4096
_HEADER = struct.Struct("<8sQ32sQQQQQ")
_BLOCK_BYTES = 4096
_LARGE_BYTES = 1 << 20
_MULTIPLIER = 0x9E3779B97F4A7C15


def checksum(path: Path, start: int = 0) -> int:
    """The same as `checksum` in `model_files.c`, which has to run at the speed of memory."""
    total = 0
    with path.open("rb") as file:
        file.seek(start)
        while data := file.read(1024 * _BLOCK_BYTES):
            words = np.frombuffer(data + bytes(-len(data) % _BLOCK_BYTES), "<u8").reshape(-1, _BLOCK_BYTES // 8)
            for block in words.sum(axis=1, dtype="u8").tolist():
                total = (total * _MULTIPLIER + block) % 2**64
    return total


def write_weights(buffers: Iterable[Buffer], path: Path) -> tuple[dict[Buffer, int], bytes]:
    """Returns each weight's offset, and a digest of them all. Equal weights are stored once.

    Each buffer's data is then mapped from the file, so that the packed copy leaves memory.
    """
    offsets: dict[Buffer, int] = {}
    stored: dict[bytes, int] = {}
    with path.open("wb") as file:
        file.write(bytes(HEADER_BYTES))
        for buffer in buffers:
            if buffer.data is not None:
                data = np.ascontiguousarray(buffer.data).reshape(-1).view("u1").data
                key = hashlib.sha256(data).digest()
                if key not in stored:
                    stored[key] = file.tell() - HEADER_BYTES
                    file.write(data)
                    file.write(bytes(aligned(len(data)) - len(data)))
                offsets[buffer] = stored[key]
        file.write(bytes(OVERREAD_BYTES))
    written = np.memmap(path, "u1", "r", HEADER_BYTES)
    for buffer, offset in offsets.items():
        if buffer.data is not None and buffer.data.nbytes >= _LARGE_BYTES:
            buffer.data = np.ndarray(buffer.data.shape, buffer.data.dtype, written, offset)
    return offsets, hashlib.sha256(b"".join(stored)).digest()


def write_header(path: Path, digest: bytes, library: Path, device: int) -> None:
    """Binds the weights to the library that was linked for them."""
    library_fields = (library.stat().st_size, checksum(library))
    weight_fields = (path.stat().st_size - HEADER_BYTES, checksum(path, HEADER_BYTES))
    with path.open("r+b") as file:
        file.write(_HEADER.pack(MAGIC, VERSION, digest, *library_fields, *weight_fields, device))
