"""numpy's own files: .npy for one array, and .npz for several by name. Never pickles."""

from __future__ import annotations

import io
import zipfile
from collections.abc import Sequence

import numpy as np

from compiler.errors import first_line
from compiler.npz import write_arrays
from compiler.serving.failures import Refusal, bad_input
from compiler.serving.formats.arrays import Spec, by_name, only_input
from compiler.serving.merging import Arrays


def read(body: bytes, specs: Sequence[Spec], max_bytes: int) -> Arrays:
    """The content says which of the two it is."""
    try:
        if body.startswith(b"PK"):
            return _read_several(body, specs, max_bytes)
        only_input(specs, "an .npy file")
        array = np.lib.format.read_array(file := io.BytesIO(body), allow_pickle=False)
    except Refusal:
        raise
    except Exception as error:  # numpy, zipfile and the decompressors each raise their own kinds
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
        return [np.lib.format.read_array(bundle.open(entry), allow_pickle=False) for entry in chosen]


def write_one(array: np.ndarray) -> bytes:
    np.lib.format.write_array(file := io.BytesIO(), array, allow_pickle=False)
    return file.getvalue()


def write_several(names: Sequence[str], arrays: Arrays) -> bytes:
    write_arrays(file := io.BytesIO(), dict(zip(names, arrays, strict=True)))
    return file.getvalue()
