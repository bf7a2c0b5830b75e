"""Loads and runs a neo-compile artifact. This one file needs only numpy, and Python 3.7 or later.

    from neo_runtime import Model
    outputs = Model("path/to/artifact").run({"input": array})

`python neo_runtime.py --self-test` repeats, on this device, the check that was made when compiling.
"""

from __future__ import annotations

import argparse
import contextlib
import ctypes
import hashlib
import io
import json
import os
import platform
import shutil
import struct
import sys
import tarfile
import tempfile
import threading
import weakref
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

FORMAT_VERSION = 1
_RUNTIMES = {"Windows": "dlr.dll", "Darwin": "libdlr.dylib"}
_DEVICE_TYPES = {"cpu": 1, "gpu": 2, "opencl": 4}
_SMALLEST_SCALE = 1e-3
_GZIP = 16 + zlib.MAX_WBITS
_PIECE_BYTES = 1 << 16  # malloc maps larger ones afresh each time, which is several times slower
_libraries: dict[bytes, ctypes.CDLL] = {}


class ModelError(RuntimeError):
    """The artifact cannot be loaded, or cannot run on these inputs."""


class _Inflated:
    """A gzip file, read forwards. Python's own reader works in small pieces, at a quarter of the speed."""

    def __init__(self, file: BinaryIO) -> None:
        self._file, self._inflater, self._position = file, zlib.decompressobj(_GZIP), 0

    def read(self, size: int) -> bytes:
        parts = []
        while size:
            data = self._inflater.unconsumed_tail
            if self._inflater.eof:  # another stream may follow
                data, self._inflater = self._inflater.unused_data, zlib.decompressobj(_GZIP)
            data = data or self._file.read(_PIECE_BYTES)
            parts.append(self._inflater.decompress(data, size))
            if not data and not parts[-1]:
                break
            size, self._position = size - len(parts[-1]), self._position + len(parts[-1])
        return b"".join(parts)

    def tell(self) -> int:
        return self._position

    def seek(self, position: int) -> None:
        while self._position < position and self.read(min(position - self._position, _PIECE_BYTES)):
            pass


def _open_tar(file: io.BufferedReader) -> tarfile.TarFile:
    if file.peek(2).startswith(b"\x1f\x8b"):
        inflated: Any = _Inflated(file)
        return tarfile.open(fileobj=inflated, mode="r:")
    try:
        return tarfile.open(fileobj=file)
    except tarfile.ReadError as error:
        raise tarfile.ReadError("it is not an archive. Give the tar.gz that `neo-compile compile` wrote.") from error


def unpack(archive: Path, folder: Path, names: Sequence[str]) -> None:
    """Takes only the named files, so no entry can land anywhere else."""
    missing = set(names)
    try:
        with open(archive, "rb") as packed, _open_tar(packed) as tar:
            for entry in tar:
                name = entry.name.rpartition("/")[2]
                content = tar.extractfile(entry) if name in missing and entry.isfile() else None
                if content:
                    with (folder / name).open("wb") as file:
                        shutil.copyfileobj(content, file, _PIECE_BYTES)
                    missing.remove(name)
                if not missing:
                    return
    except (tarfile.TarError, EOFError, OSError, zlib.error) as error:
        raise ModelError(f"Cannot unpack {archive}: {str(error).splitlines()[0]}") from error
    raise ModelError(f"{archive} is not a neo-compile artifact: it has no {min(missing)}.")


def read_metadata(artifact: str | os.PathLike[str]) -> dict[str, Any]:
    """The content of compiled.meta, from an archive or a folder."""
    path = Path(artifact)
    if path.is_file():
        with tempfile.TemporaryDirectory() as folder:
            unpack(path, Path(folder), ["compiled.meta"])
            return read_metadata(folder)
    try:
        metadata: dict[str, Any] = json.loads((path / "compiled.meta").read_bytes())
        version = int(metadata["FormatVersion"])
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise ModelError(f"{path} is not a neo-compile artifact: cannot read its compiled.meta ({error}).") from error
    if version > FORMAT_VERSION:
        raise ModelError(f"The artifact has format version {version}. Use the neo_runtime.py inside it.")
    return metadata


def _check_machine(needs: Mapping[str, Any]) -> None:
    """By this Python's own width, since a 32-bit system may have a 64-bit kernel."""
    system = "Android" if hasattr(sys, "getandroidapilevel") else platform.system()
    machine, wide = platform.machine().lower(), sys.maxsize > 2**32
    if machine.startswith(("arm", "aarch")):
        machine = "aarch64" if wide else "armv7"
    elif machine.endswith(("86", "86_64", "amd64")):
        machine = "x86_64" if wide else "x86"
    if (needs["System"], needs["Architecture"]) != (system, machine):
        raise ModelError(
            f"The artifact was compiled for {needs['TargetDevice']} ({needs['System']} {needs['Architecture']}), "
            f"but this machine is {system} {machine}."
        )


def _load_copy(image: bytes, name: str) -> ctypes.CDLL:
    descriptor, copy = tempfile.mkstemp(prefix="neo-", suffix=name)
    try:
        with open(descriptor, "wb") as file:
            file.write(image)
        return ctypes.CDLL(copy)
    finally:
        with contextlib.suppress(OSError):  # Windows keeps a loaded library
            os.unlink(copy)


def _load_library(path: Path) -> ctypes.CDLL:
    """Loads a private copy, once per content: overwriting a loaded library crashes the process."""
    try:
        image = path.read_bytes()
        key = hashlib.sha256(image).digest()
        if key not in _libraries:
            try:
                library = _load_copy(image, f"-{key.hex()[:16]}-{path.name}")
            except OSError:  # the temporary folder is missing, or forbids running code
                library = ctypes.CDLL(str(path.resolve()))
            library.DLRGetLastError.restype = ctypes.c_char_p
            _libraries[key] = library
    except OSError as error:
        raise ModelError(f"Cannot load {path}: {error}") from error
    return _libraries[key]


def as_type(name: str, value: Any, dtype: np.dtype[Any]) -> np.ndarray:
    """Rounding to a float type is expected; any other change of value is an error."""
    array = np.asarray(value)
    if array.dtype == dtype:
        return np.asarray(array, order="C")
    if array.dtype.kind in "fiub":
        with np.errstate(invalid="ignore"):
            converted = array.astype(dtype, order="C")
        if dtype.kind == "f" or np.array_equal(converted, array):
            return converted
    raise ModelError(f"Input {name!r} takes {dtype.name}, which cannot hold these {array.dtype.name} values.")


def _address(array: np.ndarray) -> Any:
    try:  # several times quicker than numpy's way, which shows on one row of a table
        return ctypes.byref(ctypes.c_char.from_buffer(array.data))
    except (TypeError, ValueError):  # it is read-only or empty
        return ctypes.c_void_p(array.ctypes.data)


class Model:
    """A loaded artifact. Calls from several threads take turns; load one Model per thread to run them at once."""

    def __init__(self, archive_or_folder: str | os.PathLike[str], threads: int | None = None) -> None:
        path = Path(archive_or_folder)
        self._handle, self._lock = ctypes.c_void_p(), threading.Lock()
        self.metadata = read_metadata(path)
        _check_machine(self.metadata["Requirements"])
        runtime = _RUNTIMES.get(platform.system(), "libdlr.so")
        if path.is_file():
            with tempfile.TemporaryDirectory(prefix="neo-model-") as folder:
                unpack(path, Path(folder), [runtime, "compiled.so", "compiled.params"])
                self._load(Path(folder, runtime))
        else:
            self._load(path / runtime)
        if threads is not None:
            self._call("SetDLRNumThreads", threads)

    def _load(self, runtime: Path) -> None:
        self._inputs = {spec["name"]: np.dtype(spec["dtype"]) for spec in self.metadata["Model"]["Inputs"]}
        self._outputs = [(spec["shape"], np.dtype(spec["dtype"])) for spec in self.metadata["Model"]["Outputs"]]
        self._library = _load_library(runtime)
        device = _DEVICE_TYPES[self.metadata["Requirements"]["TargetDeviceType"]]
        self._call("CreateDLRModel", os.fsencode(runtime.parent), device, 0)
        self._finalizer = weakref.finalize(self, self._library.DeleteDLRModel, ctypes.byref(self._handle))
        self._finalizer.atexit = False  # a daemon thread may still be running it
        self._check_metadata()

    def _check_metadata(self) -> None:
        """Arrays are sized from compiled.meta, so it must describe this very library."""
        for kind in ("Input", "Output"):
            specs = self.metadata["Model"][kind + "s"]
            count, dtype, size, rank = ctypes.c_int(), ctypes.c_char_p(), ctypes.c_int64(), ctypes.c_int()
            self._call(f"GetDLRNum{kind}s", ctypes.byref(count))
            actual = []
            for i in range(count.value):
                self._call(f"GetDLR{kind}Type", i, ctypes.byref(dtype))
                self._call(f"GetDLR{kind}SizeDim", i, ctypes.byref(size), ctypes.byref(rank))
                actual.append(((dtype.value or b"").decode(), self._shape(kind, i, rank.value)))
            if actual != [(spec["dtype"], spec["shape"]) for spec in specs]:
                raise ModelError("compiled.meta and compiled.so come from different builds.")

    def _call(self, function: str, *arguments: Any) -> None:
        if getattr(self._library, function)(ctypes.byref(self._handle), *arguments):
            raise ModelError(self._library.DLRGetLastError().decode())

    def _shape(self, kind: str, index: int, rank: int) -> list[int]:
        shape = (ctypes.c_int64 * rank)()
        self._call(f"GetDLR{kind}Shape", index, shape)
        return shape[:]

    @property
    def input_names(self) -> list[str]:
        return list(self._inputs)

    @property
    def output_names(self) -> list[str]:
        return [spec["name"] for spec in self.metadata["Model"]["Outputs"]]

    @property
    def threads(self) -> int:
        count = ctypes.c_int()
        self._call("NeoGetNumThreads", ctypes.byref(count))
        return count.value

    def _by_name(self, inputs: Any) -> Mapping[str, Any]:
        if isinstance(inputs, np.ndarray) and len(self._inputs) == 1:
            return dict.fromkeys(self._inputs, inputs)
        if not isinstance(inputs, Mapping):
            listed = isinstance(inputs, (list, tuple))
            arrays = inputs if listed and all(isinstance(x, (np.ndarray, np.generic)) for x in inputs) else [inputs]
            if len(arrays) != len(self._inputs):
                raise ModelError(f"The model takes {len(self._inputs)} inputs, not {len(arrays)}: {self.input_names}.")
            return {name: arrays[i] for i, name in enumerate(self._inputs)}
        if inputs.keys() != self._inputs.keys():
            raise ModelError(f"The model's inputs are {self.input_names}, but it was given {list(inputs)}.")
        return inputs

    def run(self, inputs: Any) -> list[np.ndarray]:
        """Takes a dict of arrays by name, a list in the model's order, or one array. Returns a list of new arrays."""
        arrays = {name: as_type(name, value, self._inputs[name]) for name, value in self._by_name(inputs).items()}
        with self._lock:
            if not self._handle:
                raise ModelError("The model is closed.")
            for name, array in arrays.items():
                shape = struct.pack("q" * array.ndim, *array.shape)
                self._call("SetDLRInput", name.encode(), shape, _address(array), array.ndim)
            self._call("RunDLRModel")
            outputs = []
            for i, (declared, dtype) in enumerate(self._outputs):
                outputs.append(np.empty(self._shape("Output", i, len(declared)) if -1 in declared else declared, dtype))
                self._call("GetDLROutput", i, _address(outputs[-1]))
            return outputs

    def _profile(self, inputs: Any, runs: int) -> list[tuple[str, float, float]]:
        """Each kernel call's source layers, and its seconds and arithmetic operations in a run."""
        self._call("NeoStartProfile")
        for _ in range(runs):
            self.run(inputs)
        rows: list[tuple[str, float, float]] = []
        layers, operations, seconds = ctypes.c_char_p(), ctypes.c_double(), ctypes.c_double()
        arguments = (ctypes.byref(layers), ctypes.byref(operations), ctypes.byref(seconds))
        while not self._library.NeoGetProfile(ctypes.byref(self._handle), len(rows), *arguments):
            rows.append(((layers.value or b"").decode(errors="replace"), seconds.value / runs, operations.value / runs))
        return rows

    def close(self) -> None:
        with self._lock:
            self._finalizer()

    def __enter__(self) -> Model:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def element_errors(actual: np.ndarray, expected: np.ndarray, slack: Any = 0.0) -> np.ndarray:
    """Each element's error beyond `slack`, relative to its own size plus the output's typical size.

    Integers must be within their slack, and NaN and infinity must appear in the same places.
    """
    same = (actual == expected) | ((actual != actual) & (expected != expected)) | np.isinf(slack)
    if expected.dtype.kind != "f":
        close = (np.asarray(slack) > 0) & (np.abs(actual.astype(np.float64) - expected) <= slack)
        return np.where(same | close, 0.0, np.inf)
    size = np.abs(expected.astype(np.float64))
    ordinary = size[np.isfinite(size) & (size > 0)]
    typical = max(float(np.median(ordinary)) if ordinary.size else 0.0, _SMALLEST_SCALE)
    with np.errstate(invalid="ignore"):
        errors = np.maximum(np.abs(actual.astype(np.float64) - expected) - slack, 0) / (size + typical)
    return np.where(same, 0.0, np.where(np.isnan(errors), np.inf, errors))


def self_test(folder: Path) -> bool:
    with Model(folder) as model, np.load(folder / "check.npz") as check:
        tolerance, passed = model.metadata["Verification"]["Tolerance"], True
        if not check["samples"]:
            print("This artifact holds no check. Compile it with --keep-samples to include one.")
            return False
        for sample in range(int(check["samples"])):
            outputs = model.run([check[f"{sample}.input.{i}"] for i in range(len(model.input_names))])
            for i, name in enumerate(model.output_names):
                expected, slack = check[f"{sample}.output.{i}"], check.get(f"{sample}.slack.{i}", 0.0)
                fits = outputs[i].shape == expected.shape
                error = element_errors(outputs[i], expected, slack).max(initial=0) if fits else np.inf
                passed = passed and error <= tolerance
                print(f"sample {sample}, output {name!a}: error {error:.1e} (tolerance {tolerance:.0e})")
    print("Self-test passed." if passed else "Self-test FAILED.")
    return bool(passed)


def main() -> int:
    parser = argparse.ArgumentParser(description="Check the artifact in this file's folder.")
    parser.add_argument("--self-test", action="store_true", required=True, help="replay the compile-time check")
    parser.parse_args()
    try:
        return 0 if self_test(Path(__file__).resolve().parent) else 4
    except (ModelError, OSError) as error:
        print(error, file=sys.stderr)
        return 3


if __name__ == "__main__":
    sys.exit(main())
