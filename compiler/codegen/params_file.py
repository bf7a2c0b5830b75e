"""Writes `compiled.params`: a header, then the weights. `docs/artifact.md` gives the format."""

from __future__ import annotations

import hashlib
import struct
from collections.abc import Hashable, Iterable
from pathlib import Path

import numpy as np

from compiler.ir.sizes import estimate
from compiler.kernels.gemm.tiling import OVERREAD_BYTES
from compiler.lowering.memory_plan import aligned
from compiler.lowering.program import Buffer
from compiler.runtime.library import loaded_spans

MAGIC = b"NEOPARAM"
VERSION = 2
HEADER_BYTES = 4096
_HEADER = struct.Struct("<8sQ32sQQQQ")
_SPAN = struct.Struct("<QQQ")
_BLOCK_BYTES = 4096
_LARGE_BYTES = 1 << 20
_MULTIPLIER = 0x9E3779B97F4A7C15


def _folded(total: int, data: bytes) -> int:
    words = np.frombuffer(data + bytes(-len(data) % _BLOCK_BYTES), "<u8").reshape(-1, _BLOCK_BYTES // 8)
    for block in words.sum(axis=1, dtype="u8").tolist():
        total = (total * _MULTIPLIER + block) % 2**64
    return total


def checksum(path: Path, start: int = 0) -> int:
    """The same as `checksum` in `model_files.c`, which has to run at the speed of memory."""
    total = 0
    with path.open("rb") as file:
        file.seek(start)
        while data := file.read(1024 * _BLOCK_BYTES):
            total = _folded(total, data)
    return total


def _content(buffer: Buffer) -> memoryview:
    assert buffer.data is not None
    array = buffer.packing.apply(buffer.data) if buffer.packing else np.ascontiguousarray(buffer.data)
    return array.reshape(-1).view("u1").data


def write_weights(buffers: Iterable[Buffer], path: Path) -> tuple[dict[Buffer, int], bytes]:
    """Returns each weight's offset, and a digest of them all. Equal weights are stored once.

    Each large buffer's data is then mapped from the file, so that any copy leaves memory.
    """
    offsets: dict[Buffer, int] = {}
    stored: dict[bytes, int] = {}
    digests: dict[Hashable, bytes] = {}  # levels often share the very same array
    with path.open("wb") as file:
        file.write(bytes(HEADER_BYTES))
        for buffer in buffers:
            if buffer.data is None:
                continue
            array = (buffer.data.ctypes.data, buffer.data.shape, buffer.data.strides, buffer.dtype, buffer.packing)
            if array not in digests:
                data = _content(buffer)
                digests[array] = hashlib.sha256(data).digest()
                if digests[array] not in stored:
                    stored[digests[array]] = file.tell() - HEADER_BYTES
                    file.write(data)
                    file.write(bytes(aligned(len(data)) - len(data)))
            offsets[buffer] = stored[digests[array]]
        file.write(bytes(OVERREAD_BYTES))
    written = np.memmap(path, "u1", "r", HEADER_BYTES)
    for buffer, offset in offsets.items():
        if estimate(buffer.bytes) >= _LARGE_BYTES:
            buffer.data = written[offset : offset + estimate(buffer.bytes)]
            buffer.packing = None
    return offsets, hashlib.sha256(b"".join(stored)).digest()


def write_header(path: Path, digest: bytes, library: Path, device: int) -> None:
    """Binds the weights to the library that was linked for them."""
    image = library.read_bytes()
    spans = loaded_spans(image)
    fields = (path.stat().st_size - HEADER_BYTES, checksum(path, HEADER_BYTES), device, len(spans))
    with path.open("r+b") as file:
        file.write(_HEADER.pack(MAGIC, VERSION, digest, *fields))
        for span in spans:
            file.write(_SPAN.pack(span.start, span.stop - span.start, _folded(0, image[span])))
        assert file.tell() <= HEADER_BYTES
