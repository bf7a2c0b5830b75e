"""A saved buffer: an .npz file with no pickles, which docs/capture.md describes."""

from __future__ import annotations

import json
import os
import zipfile
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from compiler.artifact.npz import write_arrays
from compiler.errors import InputError, first_line
from compiler.serving.capture.buffer import Record
from compiler.system.atomic import write_atomically

FORMAT_VERSION = 1
_FIELDS = {"id": str, "time": str, "model": str, "batch": int | None, "metadata": dict}


def write_privately(path: Path, arrays: Mapping[str, np.ndarray]) -> None:
    """Only the owner may read the file, since it holds what users sent."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with write_atomically(path.resolve()) as file:
            os.fchmod(file.fileno(), 0o600)
            write_arrays(file, arrays)
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}.") from error


def save(path: Path, records: Sequence[Record]) -> None:
    index = [{name: getattr(record, name) for name in _FIELDS} | {"inputs": list(record.inputs)} for record in records]
    arrays = {"capture_version": np.array(FORMAT_VERSION), "records": np.frombuffer(json.dumps(index).encode(), "u1")}
    for number, record in enumerate(records):
        arrays |= {f"{number}.input.{i}": array for i, array in enumerate(record.inputs.values())}
    write_privately(path, arrays)


def load(path: Path) -> list[Record]:
    try:
        with zipfile.ZipFile(path) as bundle:
            if "capture_version.npy" not in bundle.namelist():
                raise ValueError("it is not a saved capture buffer")
            if (version := int(_array(bundle, "capture_version"))) > FORMAT_VERSION:
                raise ValueError(f"it has format version {version}, which needs a later neo-compile")
            index = json.loads(_array(bundle, "records").tobytes())
            return [_record(bundle, number, entry) for number, entry in enumerate(index)]
    except (OSError, ValueError, EOFError, KeyError, TypeError, MemoryError, zipfile.BadZipFile, zlib.error) as error:
        why = getattr(error, "strerror", None) or first_line(error)
        raise InputError(f"Cannot read the captured requests in {path}: {why}.") from error


def _array(bundle: zipfile.ZipFile, name: str) -> np.ndarray:
    with bundle.open(f"{name}.npy") as entry:
        return np.lib.format.read_array(entry, allow_pickle=False)


def _record(bundle: zipfile.ZipFile, number: int, entry: Mapping[str, Any]) -> Record:
    if wrong := [name for name, kind in _FIELDS.items() if not isinstance(entry[name], kind)]:
        raise ValueError(f"record {number} has a damaged {wrong[0]}")
    inputs = {name: _array(bundle, f"{number}.input.{i}") for i, name in enumerate(entry["inputs"])}
    return Record(inputs=inputs, **{name: entry[name] for name in _FIELDS})
