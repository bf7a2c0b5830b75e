"""Named arrays on disk. Unlike `numpy.savez`, any name works, and equal arrays give equal bytes."""

from __future__ import annotations

import zipfile
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import BinaryIO

import numpy as np

from compiler.errors import InputError, first_line


def write_arrays(file: BinaryIO, arrays: Mapping[str, np.ndarray]) -> None:
    with zipfile.ZipFile(file, "w") as bundle:
        for name, array in arrays.items():
            with bundle.open(zipfile.ZipInfo(f"{name}.npy"), "w", force_zip64=True) as entry:
                np.lib.format.write_array(entry, np.asarray(array, order="C"), allow_pickle=False)


def read_inputs(path: Path, names: Sequence[str]) -> dict[str, np.ndarray]:
    """One array for each name. Arrays that were saved without names are taken in order."""
    try:
        with path.open("rb") as file:
            if not file.read(6).startswith((b"PK", b"\x93NUMPY")):
                raise ValueError("it is not an .npz or .npy file")
            file.seek(0)
            loaded = np.load(file)
            arrays = {"arr_0": loaded} if isinstance(loaded, np.ndarray) else dict(loaded)
    except (OSError, ValueError, EOFError, MemoryError, zipfile.BadZipFile, zlib.error) as error:
        why = getattr(error, "strerror", None) or first_line(error)
        raise InputError(f"Cannot read the inputs in {path}: {why}.") from error
    if set(arrays) != set(names) and list(arrays) == [f"arr_{i}" for i in range(len(names))]:
        arrays = dict(zip(names, arrays.values(), strict=True))
    if set(arrays) != set(names) or not all(isinstance(array, np.ndarray) for array in arrays.values()):
        raise InputError(f"{path.name} holds the arrays {list(arrays)}, but the model's inputs are {list(names)}.")
    return {name: arrays[name] for name in names}
