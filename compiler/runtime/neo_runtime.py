"""Loads and runs a neo-compile artifact. It needs only numpy, and Python 3.7 or later.

    from neo_runtime import Model
    outputs = Model("path/to/artifact").run({"input": array})

    from neo_runtime import Generator  # for a model that generates text
    results = Generator("path/to/artifact").generate(["some text"])

`python neo_runtime.py --self-test` repeats, on this device, the check that was made when compiling.
"""

from __future__ import annotations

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
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, BinaryIO, TypeVar

import numpy as np

from compiler.runtime.failures import ModelError, Status, bad_artifact, last_error, status_of
from compiler.runtime.library import load_library
from compiler.runtime.small_calls import MOST_SMALL_CALLS, SMALL_CALL_BYTES, SmallCall
from compiler.runtime.tables import TableSchema, as_type

FORMAT_VERSION = 2
METADATA_FILE = "compiled.meta"
CODE_FILE = "compiled.so"
WEIGHTS_FILE = "compiled.params"
CHECK_FILE = "check.npz"
TOKENIZER_FILE = "tokenizer.json"
GENERATION_HEADER = "neo_generate.h"
LEVEL_VARIABLE = "NEO_CPU_LEVEL"
MAIN_ENTRY = "main"
WIDE_ENTRY = "float64"
BROADCASTING_ENTRY = "broadcasting"
_RUNTIMES = {"Windows": "dlr.dll", "Darwin": "libdlr.dylib"}
_DEVICE_TYPES = {"cpu": 1, "gpu": 2, "opencl": 4}
_GZIP = 16 + zlib.MAX_WBITS
_GZIP_MAGIC = b"\x1f\x8b"
_PIECE_BYTES = 1 << 16  # malloc maps larger ones afresh each time, which is several times slower
_Self = TypeVar("_Self")


def runtime_file(system: str) -> str:
    return _RUNTIMES.get(system, "libdlr.so")


def loaded_files(system: str) -> list[str]:
    """Lists the files that loading reads from any artifact."""
    return [METADATA_FILE, runtime_file(system), CODE_FILE, WEIGHTS_FILE]


def needed_files(metadata: Mapping[str, Any]) -> list[str]:
    """Lists those that it reads from this one."""
    has_tokenizer = "Generation" in metadata and TOKENIZER_FILE in metadata["Digests"]
    return [*loaded_files(metadata["Requirements"]["System"]), *[TOKENIZER_FILE] * has_tokenizer]


class _Inflated:
    """A gzip file, read forwards. Python's own reader works in small pieces, at a quarter of the speed.

    zlib compares a stream's checksum when it reaches the end of that stream.
    """

    def __init__(self, file: BinaryIO) -> None:
        self._file, self._inflater, self._position = file, zlib.decompressobj(_GZIP), 0

    def read(self, size: int) -> bytes:
        parts = []
        while size:
            data = self._inflater.unconsumed_tail
            if self._inflater.eof:
                data = self._inflater.unused_data + self._file.read(len(_GZIP_MAGIC))
                if not data.startswith(_GZIP_MAGIC):  # padding, and not another stream
                    break
                self._inflater = zlib.decompressobj(_GZIP)
            data = data or self._file.read(_PIECE_BYTES)
            part = self._inflater.decompress(data, size)
            if not data and not part and not self._inflater.eof:
                raise EOFError("it is truncated.")
            parts.append(part)
            size -= len(part)
            self._position += len(part)
        return b"".join(parts)

    def tell(self) -> int:
        return self._position

    def seek(self, position: int) -> None:
        while self._position < position and self.read(min(position - self._position, _PIECE_BYTES)):
            pass


def _open_tar(file: io.BufferedReader) -> tarfile.TarFile:
    if file.peek(2).startswith(_GZIP_MAGIC):
        inflated: Any = _Inflated(file)
        return tarfile.open(fileobj=inflated, mode="r:")
    try:
        return tarfile.open(fileobj=file)
    except tarfile.ReadError as error:
        raise tarfile.ReadError("it is not an archive. Give the tar.gz that `neo-compile compile` wrote.") from error


@contextlib.contextmanager
def _reading(archive: Path) -> Iterator[tarfile.TarFile]:
    try:
        with open(archive, "rb") as packed, _open_tar(packed) as tar:
            yield tar
    except (ModelError, MemoryError):
        raise
    except Exception as error:  # tarfile and each decompressor raise their own kinds
        why = f"it is damaged ({error})." if isinstance(error, zlib.error) else str(error).partition("\n")[0]
        raise ModelError(f"Cannot unpack {archive}: {why}", status_of(error)) from error


def _files_in(archive: Path, tar: tarfile.TarFile, names: Sequence[str]) -> Iterator[tuple[str, Any]]:
    """Each named file and a reader of it. The archive is read no further than the last of them."""
    missing = set(names)
    for entry in tar:
        name = entry.name.rpartition("/")[2]
        if name in missing and entry.isfile():
            yield name, tar.extractfile(entry)
            missing.remove(name)
        if not missing:
            return
    raise bad_artifact(f"{archive} is damaged, or is not a neo-compile artifact: it has no {min(missing)}.")


def unpack(archive: Path, folder: Path, names: Sequence[str]) -> None:
    """Takes only the named files, so no entry can land anywhere else, and checks the archive's checksum."""
    with _reading(archive) as tar:
        for name, content in _files_in(archive, tar, names):
            with (folder / name).open("wb") as file:
                shutil.copyfileobj(content, file, _PIECE_BYTES)
        rest: Any = tar.fileobj
        while rest.read(_PIECE_BYTES):  # the checksum comes last
            pass


def read_file(artifact: Path, name: str) -> bytes:
    """One file of an archive or a folder."""
    if not artifact.is_file():
        return (artifact / name).read_bytes()
    with _reading(artifact) as tar:
        _, content = next(_files_in(artifact, tar, [name]))
        return bytes(content.read())


def read_tokenizer(artifact: Path, metadata: Mapping[str, Any]) -> bytes:
    content = read_file(artifact, TOKENIZER_FILE)
    if metadata["Digests"][TOKENIZER_FILE] != f"sha256:{hashlib.sha256(content).hexdigest()}":
        raise bad_artifact(f"{TOKENIZER_FILE} does not match compiled.meta: it is damaged, or from another build.")
    return content


def _check_fields(metadata: Mapping[str, Any]) -> None:
    """Raises KeyError, TypeError or ValueError unless everything that loading reads is there."""
    needs = metadata["Requirements"]
    fields: list[tuple[Any, type]] = [(needs[key], str) for key in ("TargetDevice", "System", "Architecture")]
    fields += [(_DEVICE_TYPES[needs["TargetDeviceType"]], int), (metadata.get("Digests", {}), dict)]
    for spec in (*metadata["Model"]["Inputs"], *metadata["Model"]["Outputs"]):
        fields += [(spec["name"], str), (spec["dtype"], str), (spec["shape"], list)]
    for value, kind in fields:
        if not isinstance(value, kind):
            raise TypeError(f"{value!r:.40} is not a {kind.__name__}")


def read_metadata(artifact: str | os.PathLike[str]) -> dict[str, Any]:
    """The content of compiled.meta, from an archive or a folder. The rest of an archive is not read."""
    path = Path(artifact)
    try:
        metadata: dict[str, Any] = json.loads(read_file(path, METADATA_FILE))
        version = int(metadata["FormatVersion"])
        if version > FORMAT_VERSION:
            raise bad_artifact(f"The artifact has format version {version}. Use the neo_runtime.py inside it.")
        _check_fields(metadata)
    except (OSError, ValueError, KeyError, TypeError) as error:
        if status_of(error) is not Status.BAD_ARTIFACT:
            raise ModelError(f"Cannot read the compiled.meta of {path}: {error}", status_of(error)) from error
        why = (
            f"its compiled.meta lacks {error}"
            if isinstance(error, KeyError)
            else f"cannot read its compiled.meta ({error})"
        )
        raise bad_artifact(f"{path} is damaged, or is not a neo-compile artifact: {why}.") from error
    return metadata


def check_machine(needs: Mapping[str, Any]) -> None:
    """By this Python's own width, since a 32-bit system may have a 64-bit kernel."""
    system = "Android" if hasattr(sys, "getandroidapilevel") else platform.system()
    machine, wide = platform.machine().lower(), sys.maxsize > 2**32
    if machine.startswith(("arm", "aarch")):
        machine = "aarch64" if wide else "armv7"
    elif machine.endswith(("86", "86_64", "amd64")):
        machine = "x86_64" if wide else "x86"
    if (needs["System"], needs["Architecture"]) != (system, machine):
        raise bad_artifact(
            f"The artifact was compiled for {needs['TargetDevice']} ({needs['System']} {needs['Architecture']}), "
            f"but this machine is {system} {machine}."
        )


def _address(array: np.ndarray) -> Any:
    try:  # several times quicker than numpy's way, which shows on one row of a table
        return ctypes.byref(ctypes.c_char.from_buffer(array.data))
    except (TypeError, ValueError):  # it is read-only or empty
        return ctypes.c_void_p(array.ctypes.data)


def squeezed(outputs: list[np.ndarray], signature: Mapping[str, Any]) -> list[np.ndarray]:
    """Drops the free dimensions that are 1, where the source model does."""
    return [
        output.squeeze(tuple(axis for axis in spec.get("squeezed_axes", ()) if output.shape[axis] == 1))
        for output, spec in zip(outputs, signature["Outputs"])  # noqa: B905
    ]


class _Forks:
    """Makes a fork wait for the calls that other threads have begun. Its child could neither finish nor undo them."""

    def __init__(self) -> None:
        self.turn = threading.RLock()  # held during a fork, so that new calls cannot keep it waiting
        self.models: weakref.WeakSet[LoadedArtifact] = weakref.WeakSet()
        self._held = contextlib.ExitStack()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(before=self._before, after_in_parent=self._after, after_in_child=self._in_child)

    def _before(self) -> None:
        self._held.enter_context(self.turn)
        for model in list(self.models):
            self._held.enter_context(model._lock)

    def _after(self) -> None:
        self._held.pop_all().close()

    def _in_child(self) -> None:
        """The locks are new ones, in case Ctrl-C ended the wait while another thread had one."""
        self._held = contextlib.ExitStack()
        self.turn = threading.RLock()
        for model in self.models:
            model._lock = threading.RLock()


_forks = _Forks()


class LoadedArtifact:
    """A handle of the C runtime, with the metadata that describes it."""

    def __init__(self, archive_or_folder: str | os.PathLike[str], threads: int | None = None) -> None:
        path = Path(archive_or_folder)
        self._handle = ctypes.c_void_p()
        self._pointer = ctypes.byref(self._handle)
        self._lock = threading.RLock()  # reentrant, since a signal handler may fork in the middle of a run
        self._running = False
        with _forks.turn:
            _forks.models.add(self)
        self.metadata = read_metadata(path)
        self._check_kind()
        check_machine(self.metadata["Requirements"])
        runtime = runtime_file(platform.system())
        if path.is_file():
            self._load_archive(path, runtime)
        else:
            self._load(path / runtime)
        if threads is not None:
            self._call("SetDLRNumThreads", threads)

    def _load_archive(self, archive: Path, runtime: str) -> None:
        try:
            with tempfile.TemporaryDirectory(prefix="neo-model-") as folder:
                unpack(archive, Path(folder), needed_files(self.metadata))
                self.metadata = read_metadata(folder)  # the archive may have been replaced since it was first read
                self._load(Path(folder, runtime))
        except OSError as error:
            status = Status.NO_RESOURCES if status_of(error) is Status.NO_RESOURCES else Status.SYSTEM_FAILURE
            raise ModelError(f"Cannot unpack {archive} into the temporary folder: {error}", status) from error

    def _load(self, runtime: Path) -> None:
        device = _DEVICE_TYPES[self.metadata["Requirements"]["TargetDeviceType"]]
        with self._lock:
            self._library = load_library(runtime, self.metadata.get("Digests", {}))
            if self._library.CreateDLRModel(self._pointer, os.fsencode(runtime.parent), device, 0):
                raise last_error(self._library)
        self._finalizer = weakref.finalize(self, self._library.DeleteDLRModel, self._pointer)
        self._finalizer.atexit = False  # a daemon thread may still be running it
        self._entry = MAIN_ENTRY
        self._set_up(runtime.parent)

    def _check_kind(self) -> None:
        raise NotImplementedError

    def _set_up(self, folder: Path) -> None:
        raise NotImplementedError

    def _call(self, function: str, *arguments: Any) -> None:
        if getattr(self._library, function)(self._pointer, *arguments):
            raise last_error(self._library)

    def _select(self, entry: str) -> None:
        if entry != self._entry:
            self._call("NeoSelectEntry", entry.encode())
            self._entry = entry

    def _exclusively(self, action: Callable[..., Any], *arguments: Any) -> Any:
        with _forks.turn:
            pass
        with self._lock:
            if not self._handle:
                raise ModelError("The model is closed.", Status.BAD_CALL)
            if self._running:
                raise ModelError(
                    "The model cannot run from a signal handler that interrupted its own run.", Status.BAD_CALL
                )
            try:
                self._running = True
                return action(*arguments)
            finally:
                self._running = False

    def _profile_rows(self, runs: int) -> list[tuple[str, float, float]]:
        """Each kernel call's source layers, and its seconds and arithmetic operations in a run."""
        rows: list[tuple[str, float, float]] = []
        layers, operations, seconds = ctypes.c_char_p(), ctypes.c_double(), ctypes.c_double()
        arguments = (ctypes.byref(layers), ctypes.byref(operations), ctypes.byref(seconds))
        while not self._library.NeoGetProfile(self._pointer, len(rows), *arguments):
            rows.append(((layers.value or b"").decode(errors="replace"), seconds.value / runs, operations.value / runs))
        return rows

    @property
    def input_names(self) -> list[str]:
        return [spec["name"] for spec in self.metadata["Model"]["Inputs"]]

    @property
    def threads(self) -> int:
        count = ctypes.c_int()
        self._call("NeoGetNumThreads", ctypes.byref(count))
        return count.value

    @property
    def cpu_level(self) -> str | None:
        """The kind of CPU whose code is in use, such as "avx2". An artifact of format 1 does not say."""
        if not hasattr(self._library, "NeoGetCpuLevel"):
            return None
        level = ctypes.c_char_p()
        self._call("NeoGetCpuLevel", ctypes.byref(level))
        return (level.value or b"").decode()

    def close(self) -> None:
        with self._lock:
            self._finalizer()

    def __enter__(self: _Self) -> _Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class Model(LoadedArtifact):
    """A loaded artifact. Calls from several threads take turns; load one Model per thread to run them at once."""

    def _check_kind(self) -> None:
        if "Generation" in self.metadata:
            advice = "Use `neo-compile generate`, or in Python the Generator class."
            raise ModelError(f"This model generates text. {advice}", Status.BAD_CALL)

    def _set_up(self, folder: Path) -> None:
        self._entries = {}
        if hasattr(self._library, "NeoUseExactShapes"):  # format 1 has no other way
            self._call("NeoUseExactShapes")
        for name, signature in {**self.metadata.get("Entries", {}), MAIN_ENTRY: self.metadata["Model"]}.items():
            self._select(name)
            self._check_signature(signature)
            inputs = {spec["name"]: np.dtype(spec["dtype"]) for spec in signature["Inputs"]}
            self._entries[name] = inputs, [(spec["shape"], np.dtype(spec["dtype"])) for spec in signature["Outputs"]]
        self._inputs = self._entries[MAIN_ENTRY][0]
        self._squeezes = any("squeezed_axes" in spec for spec in self.metadata["Model"]["Outputs"])
        self._tables = TableSchema(self.metadata)
        self._set_input = "NeoLendInput" if hasattr(self._library, "NeoLendInput") else "SetDLRInput"
        self._small_calls: dict[object, SmallCall] = {}

    def _check_signature(self, signature: Mapping[str, Any]) -> None:
        """Arrays are sized from compiled.meta, so it must describe this very library."""
        for kind in ("Input", "Output"):
            specs = signature[kind + "s"]
            count, dtype, size, rank = ctypes.c_int(), ctypes.c_char_p(), ctypes.c_int64(), ctypes.c_int()
            self._call(f"GetDLRNum{kind}s", ctypes.byref(count))
            actual = []
            for i in range(count.value):
                self._call(f"GetDLR{kind}Type", i, ctypes.byref(dtype))
                self._call(f"GetDLR{kind}SizeDim", i, ctypes.byref(size), ctypes.byref(rank))
                actual.append(((dtype.value or b"").decode(), self._shape(kind, i, rank.value)))
            if actual != [(spec["dtype"], spec["shape"]) for spec in specs]:
                raise bad_artifact("compiled.meta and compiled.so come from different builds.")

    def _shape(self, kind: str, index: int, rank: int) -> list[int]:
        shape = (ctypes.c_int64 * rank)()
        self._call(f"GetDLR{kind}Shape", index, shape)
        return shape[:]

    @property
    def output_names(self) -> list[str]:
        return [spec["name"] for spec in self.metadata["Model"]["Outputs"]]

    def seed(self, value: int) -> None:
        """Makes the noise of the runs that follow repeatable, in a model that draws any."""
        with self._lock:
            if hasattr(self._library, "NeoSetSeed"):  # no older artifact draws noise
                self._call("NeoSetSeed", ctypes.c_int64(value))

    def _checked_run(self, entry: str, inputs: Mapping[str, Any]) -> list[np.ndarray]:
        """With the noise that the source was given when the artifact was checked."""
        self.seed(0)
        return squeezed(self._run_entry(entry, inputs), self.metadata["Model"])

    def _by_name(self, inputs: Any) -> Mapping[str, Any]:
        if isinstance(inputs, np.ndarray) and len(self._inputs) == 1:
            return dict.fromkeys(self._inputs, inputs)
        if not isinstance(inputs, Mapping):
            listed = isinstance(inputs, (list, tuple))
            arrays = inputs if listed and all(isinstance(x, (np.ndarray, np.generic)) for x in inputs) else [inputs]
            if len(arrays) != len(self._inputs):
                raise ModelError(
                    f"The model takes {len(self._inputs)} inputs, not {len(arrays)}: {self.input_names}.",
                    Status.BAD_CALL,
                )
            return {name: arrays[i] for i, name in enumerate(self._inputs)}
        if inputs.keys() != self._inputs.keys():
            raise ModelError(
                f"The model's inputs are {self.input_names}, but it was given {list(inputs)}.", Status.BAD_CALL
            )
        return inputs

    def run(self, inputs: Any) -> list[np.ndarray]:
        """Takes a dict of arrays by name, a list in the model's order, one array, or a table. Returns new arrays."""
        outputs = self._run_in_full_rank(inputs)
        return squeezed(outputs, self.metadata["Model"]) if self._squeezes else outputs

    def _run_in_full_rank(self, inputs: Any) -> list[np.ndarray]:
        arrays = (
            dict.fromkeys(self._inputs, inputs) if type(inputs) is np.ndarray and len(self._inputs) == 1 else inputs
        )
        kind = self._kind_of_call(arrays) if type(arrays) is dict else None
        if kind is None:
            return self._run_any(inputs)
        call = self._small_calls.get(kind)
        if call:
            return self._exclusively(self._run_small, call, arrays)
        outputs = self._run_any(inputs)
        is_small = sum(array.nbytes for array in (*arrays.values(), *outputs)) <= SMALL_CALL_BYTES
        if is_small and len(self._small_calls) < MOST_SMALL_CALLS and self._is_plain(inputs):
            self._small_calls[kind] = SmallCall([arrays[name] for name in self._inputs], outputs)
        return outputs

    def _kind_of_call(self, arrays: dict[Any, Any]) -> object:
        """The inputs' shapes, if they are arrays with the model's own names and types."""
        shapes = []
        for name, dtype in self._inputs.items():
            array = arrays.get(name)
            if type(array) is not np.ndarray or array.dtype != dtype:
                return None
            shapes.append(array.shape)
        return tuple(shapes) if len(arrays) == len(shapes) else None

    def _is_plain(self, inputs: Any) -> bool:
        """Whether they go to the main entry as they are."""
        if not hasattr(self._library, "NeoRunPacked") or self._tables.read(inputs) is not None:
            return False
        arrays = self._by_name(inputs)
        ranks = [len(spec["shape"]) for spec in self.metadata["Model"]["Inputs"]]
        return not self._tables.is_wide(arrays) and [arrays[name].ndim for name in self._inputs] == ranks

    def _run_small(self, call: SmallCall, arrays: Mapping[str, np.ndarray]) -> list[np.ndarray]:
        self._select(MAIN_ENTRY)
        status = self._library.NeoRunPacked(
            self._pointer, call.plan, b"".join([arrays[it].tobytes() for it in self._inputs])
        )
        if status < 0:
            raise last_error(self._library)
        return self._outputs(MAIN_ENTRY) if status else [output.copy() for output in call.outputs]

    def _run_any(self, inputs: Any) -> list[np.ndarray]:
        if type(inputs) is np.ndarray and inputs.dtype.char == "f":
            return self._run_entry(MAIN_ENTRY, self._by_name(inputs))
        table = self._tables.read(inputs)
        if table is None:
            arrays = self._by_name(inputs)
            return self._run_entry(WIDE_ENTRY if self._tables.is_wide(arrays) else MAIN_ENTRY, arrays)
        entry = WIDE_ENTRY if table.is_wide else MAIN_ENTRY
        parts = [self._run_entry(entry, arrays) for arrays in table.batches()]
        outputs = parts[0] if len(parts) == 1 else [np.concatenate(pieces) for pieces in zip(*parts)]  # noqa: B905
        return self._tables.labelled(outputs) if table.is_named else outputs

    def _run_entry(self, entry: str, inputs: Mapping[str, Any]) -> list[np.ndarray]:
        types = self._entries[entry][0]
        arrays = {name: as_type(name, value, types[name]) for name, value in inputs.items()}
        return self._exclusively(self._run, entry, arrays)

    def _run(self, entry: str, arrays: Mapping[str, np.ndarray]) -> list[np.ndarray]:
        self._select(entry)
        for name, array in arrays.items():
            shape = struct.pack("q" * array.ndim, *array.shape)
            self._call(self._set_input, name.encode(), shape, _address(array), array.ndim)
        self._call("RunDLRModel")
        return self._outputs(entry)

    def _outputs(self, entry: str) -> list[np.ndarray]:
        outputs = []
        for i, (declared, dtype) in enumerate(self._entries[entry][1]):
            outputs.append(np.empty(self._shape("Output", i, len(declared)) if -1 in declared else declared, dtype))
            self._call("GetDLROutput", i, _address(outputs[-1]))
        return outputs

    def _profile(self, inputs: Any, runs: int) -> list[tuple[str, float, float]]:
        self.run(inputs)  # which selects their entry
        self._call("NeoStartProfile")
        for _ in range(runs):
            self.run(inputs)
        return self._profile_rows(runs)
