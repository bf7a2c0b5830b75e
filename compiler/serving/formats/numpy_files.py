"""numpy's own files: .npy for one array, and .npz for several by name. Never pickles."""

from __future__ import annotations

import io
import math
import zipfile
from collections.abc import Sequence
from typing import IO

import numpy as np

from compiler.artifact.npz import write_arrays
from compiler.errors import first_line
from compiler.serving.failures import Refusal, bad_input, is_shortage
from compiler.serving.formats.arrays import Spec, by_name, only_input
from compiler.serving.merging import Arrays


def read(body: bytes, specs: Sequence[Spec], max_bytes: int) -> Arrays:
    """The content says which of the two it is."""
    file = io.BytesIO(body)
    try:
        if body.startswith(b"PK"):
            return _read_several(body, specs, max_bytes)
        only_input(specs, "an .npy file")
        array = _read_array(file, len(body))
    except Refusal:
        raise
    except Exception as error:  # numpy, zipfile and the decompressors each raise their own kinds
        if is_shortage(error):
            raise
        raise bad_input(f"The body is not a valid .npy or .npz file: {first_line(error, 200)}") from None
    if file.read(1):
        raise bad_input("The body goes on after its .npy file. Send one array, or an .npz file.")
    return [array]


def _read_several(body: bytes, specs: Sequence[Spec], max_bytes: int) -> Arrays:
    with zipfile.ZipFile(io.BytesIO(body)) as bundle:
        entries = {entry.filename.removesuffix(".npy"): entry for entry in bundle.infolist()}
        unnamed = list(entries) == [f"arr_{i}" for i in range(len(specs))]
        chosen = list(entries.values()) if unnamed else by_name(entries, specs)
        if (size := sum(entry.file_size for entry in chosen)) > max_bytes:
            raise Refusal(413, f"The .npz file unpacks to {size:,} bytes, over the limit of {max_bytes:,}.")
        if any(entry.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED) for entry in chosen):
            raise ValueError("it is compressed in a way that numpy does not use.")  # whose reads have no bound
        return [_read_array(bundle.open(entry), entry.file_size) for entry in chosen]


def _read_array(file: IO[bytes], size: int) -> np.ndarray:
    """numpy allocates whatever a header asks for, and a false one must not pass for the server's lack of memory."""
    npy = np.lib.format
    read_header = npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
    shape, _, dtype = read_header(file)
    if not dtype.hasobject and (min(shape, default=0) < 0 or math.prod(shape) * max(dtype.itemsize, 1) > size):
        raise ValueError(f"its header has the shape {list(shape)}, but it holds only {size:,} bytes.")
    file.seek(0)
    return npy.read_array(file, allow_pickle=False)


def write_one(array: np.ndarray) -> bytes:
    np.lib.format.write_array(file := io.BytesIO(), array, allow_pickle=False)
    return file.getvalue()


def write_several(names: Sequence[str], arrays: Arrays) -> bytes:
    write_arrays(file := io.BytesIO(), dict(zip(names, arrays, strict=True)))
    return file.getvalue()
