"""Loads and runs a neo-compile artifact. This one file needs only numpy, and Python 3.7 or later.

    from neo_runtime import Model
    outputs = Model("path/to/artifact").run({"input": array})

`python neo_runtime.py --self-test` repeats, on this device, the check that was made when compiling.
"""

from __future__ import annotations

import argparse
import contextlib
import ctypes
import enum
import errno
import hashlib
import io
import json
import os
import platform
import re
import shutil
import struct
import sys
import tarfile
import tempfile
import threading
import weakref
import zlib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

FORMAT_VERSION = 2
METADATA_FILE = "compiled.meta"
CODE_FILE = "compiled.so"
WEIGHTS_FILE = "compiled.params"
CHECK_FILE = "check.npz"
_RUNTIMES = {"Windows": "dlr.dll", "Darwin": "libdlr.dylib"}
_DEVICE_TYPES = {"cpu": 1, "gpu": 2, "opencl": 4}
_SMALLEST_SCALE = 1e-3  # of an output's largest element, or of 1 where that is larger
_GZIP = 16 + zlib.MAX_WBITS
_GZIP_MAGIC = b"\x1f\x8b"
_PIECE_BYTES = 1 << 16  # malloc maps larger ones afresh each time, which is several times slower
# Version 0.1 recorded only the digest of its whole runtime. This maps the start of that to the start of loaded_digest.
_FIRST_RUNTIMES = {
    "d382d2a82c099551": "f3632cddded6b83b",  # aarch64-linux-android.21
    "e52322cb1a9c35c9": "9a7335563fde2b1d",  # aarch64-linux-gnu.2.17
    "33be7d6f080a1ce8": "8c1d5de208c4c6c2",  # aarch64-linux-musl
    "4a5d0fc7e8ed081e": "2afe49d3ed05a1e5",  # aarch64-macos.13.0
    "05e2c75407fea1d6": "f2b8f057fda652b7",  # arm-linux-androideabi.21
    "a6b3770b550973ca": "890d552d6e90b6e6",  # arm-linux-gnueabi.2.17
    "ed251a239f9932b7": "e91c7b7d4a0e3ff9",  # arm-linux-gnueabihf.2.17
    "1368ea61b8f3e58c": "74388cd6510faaca",  # riscv64-linux-gnu.2.27
    "d5db26eaa1f6c3eb": "977429b2d0642d79",  # x86-linux-android.21
    "ae59e6ef08f385e3": "3d28cc99d2e60c90",  # x86-linux-gnu.2.17
    "de006c2e72bbc8fe": "631076d0e10e2d7b",  # x86-windows-gnu
    "066e9294a8681ded": "b78838b8f4860cd6",  # x86_64-linux-android.21
    "bae32118a7206142": "779380db29f1c472",  # x86_64-linux-gnu.2.17
    "b68eb0fc474f81b5": "dfce5a95db42030f",  # x86_64-linux-musl
    "35574dda81cb90aa": "514cdf4174b229c1",  # x86_64-windows-gnu
}
_libraries: dict[str, ctypes.CDLL] = {}


class Status(enum.IntEnum):
    """The cause of a failure, as `NeoGetLastStatus` in dlr.h gives it."""

    BAD_CALL = 1
    BAD_INPUT = 2
    BAD_ARTIFACT = 3
    NO_RESOURCES = 4
    SYSTEM_FAILURE = 5


# The runtime in an artifact of format 1 gives only a message.
_FORMAT_1_MESSAGES = {
    Status.NO_RESOURCES: r"^Out of memory|_LIMIT_MB\)\.$|allocate memory\.$|open files\.$|to map segment|\(error 2\)",
    Status.BAD_INPUT: r"^(Input .* has shape|The input|An index is out|An integer is div|The source model refuses)",
    Status.BAD_ARTIFACT: r"^There is no compiled|^(?!Cannot ).*(truncated|damaged|builds|empty|came with|compiled for)",
}


class ModelError(RuntimeError):
    """The artifact cannot be loaded, or cannot run on these inputs. `status` says why."""

    def __init__(self, message: str, status: Status = Status.SYSTEM_FAILURE) -> None:
        super().__init__(message)
        self.status = status


def _bad_artifact(message: str) -> ModelError:
    return ModelError(message, Status.BAD_ARTIFACT)


def _last_error(library: ctypes.CDLL) -> ModelError:
    message = library.DLRGetLastError().decode()
    if hasattr(library, "NeoGetLastStatus"):
        return ModelError(message, Status(library.NeoGetLastStatus()))
    found = (status for status, pattern in _FORMAT_1_MESSAGES.items() if re.search(pattern, message))
    return ModelError(message, next(found, Status.SYSTEM_FAILURE))


def status_of(error: BaseException) -> Status:
    """Classifies a failure to read an artifact. A full disk says nothing against the artifact; a missing file does."""
    code = getattr(error, "errno", None)
    if code in (errno.ENOMEM, errno.ENOBUFS, errno.EMFILE, errno.ENFILE, errno.ENOSPC, errno.EDQUOT):
        return Status.NO_RESOURCES
    return Status.BAD_ARTIFACT if code in (None, errno.ENOENT, errno.EISDIR, errno.ENOTDIR) else Status.SYSTEM_FAILURE


def runtime_file(system: str) -> str:
    return _RUNTIMES.get(system, "libdlr.so")


def loaded_files(system: str) -> list[str]:
    """Lists the files of an artifact that loading reads."""
    return [METADATA_FILE, runtime_file(system), CODE_FILE, WEIGHTS_FILE]


def artifact_files(system: str) -> list[str]:
    """Lists every file in the archive's order. The metadata is first, so that reading it unpacks nothing else."""
    metadata, *rest = loaded_files(system)
    return [metadata, CHECK_FILE, "neo_runtime.py", "dlr.h", *rest]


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
    raise _bad_artifact(f"{archive} is damaged, or is not a neo-compile artifact: it has no {min(missing)}.")


def unpack(archive: Path, folder: Path, names: Sequence[str]) -> None:
    """Takes only the named files, so no entry can land anywhere else, and checks the archive's checksum."""
    with _reading(archive) as tar:
        for name, content in _files_in(archive, tar, names):
            with (folder / name).open("wb") as file:
                shutil.copyfileobj(content, file, _PIECE_BYTES)
        rest: Any = tar.fileobj
        while rest.read(_PIECE_BYTES):  # the checksum comes last
            pass


def _metadata_text(artifact: Path) -> bytes:
    if not artifact.is_file():
        return (artifact / METADATA_FILE).read_bytes()
    with _reading(artifact) as tar:
        _, content = next(_files_in(artifact, tar, [METADATA_FILE]))
        return bytes(content.read())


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
        metadata: dict[str, Any] = json.loads(_metadata_text(path))
        version = int(metadata["FormatVersion"])
        if version > FORMAT_VERSION:
            raise _bad_artifact(f"The artifact has format version {version}. Use the neo_runtime.py inside it.")
        _check_fields(metadata)
    except (OSError, ValueError, KeyError, TypeError) as error:
        if status_of(error) is not Status.BAD_ARTIFACT:
            raise ModelError(f"Cannot read the compiled.meta of {path}: {error}", status_of(error)) from error
        why = (
            f"its compiled.meta lacks {error}"
            if isinstance(error, KeyError)
            else f"cannot read its compiled.meta ({error})"
        )
        raise _bad_artifact(f"{path} is damaged, or is not a neo-compile artifact: {why}.") from error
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
        raise _bad_artifact(
            f"The artifact was compiled for {needs['TargetDevice']} ({needs['System']} {needs['Architecture']}), "
            f"but this machine is {system} {machine}."
        )


def _span(image: bytes, start: int, size: int) -> bytes:
    if start + size > len(image):
        raise ValueError("the library is truncated")
    return image[start : start + size]


def _elf_parts(image: bytes) -> Iterator[object]:
    """The segments. Stripping rewrites the table of sections, which the loader does not read."""
    wide = image[4] == 2
    header = struct.unpack_from("<24sQQ8xIHHH" if wide else "<24sII4xIHHH", image)
    yield header
    _, _, table, _, _, entry_bytes, count = header
    for entry in range(count):
        at = table + entry * entry_bytes
        if wide:
            kind, flags, start, address, size, room, alignment = struct.unpack_from("<IIQQ8xQQQ", image, at)
        else:
            kind, start, address, size, room, flags, alignment = struct.unpack_from("<III4xIIII", image, at)
        yield kind, flags, address, room
        if kind == 1:  # PT_LOAD. The other kinds point into these.
            headers = 0 if start else table + count * entry_bytes
            yield alignment, size
            yield _span(image, start, size)[headers:]


def _mach_o_parts(image: bytes) -> Iterator[object]:
    """The sections and dyld's tables. Signing and stripping rewrite the load commands and the rest of __LINKEDIT."""
    yield _span(image, 0, 16)
    at = 32
    for _ in range(struct.unpack_from("<I", image, 16)[0]):
        kind, length = struct.unpack_from("<II", image, at)
        if length < 8:
            raise ValueError("a load command is empty")
        if kind == 0x19:  # LC_SEGMENT_64
            address, start, size, protection, sections = struct.unpack_from("<Q8xQQ4xII", image, at + 24)
            _span(image, start, size)
            yield address, start if sections else 0, protection
            for section in range(sections):
                address, size, start = struct.unpack_from("<32xQQI", image, at + 72 + 80 * section)
                yield address, size
                yield _span(image, start, size) if start else b""
        elif kind in (0x80000022, 0x80000033, 0x80000034):  # LC_DYLD_INFO_ONLY, exports and chained fixups
            for start, size in struct.iter_unpack("<II", _span(image, at + 8, length - 8)):
                yield _span(image, start, size).rstrip(b"\0")
        at += length


def _pe_parts(image: bytes) -> Iterator[object]:
    """The sections and the addresses of the loader's tables. Signing adds a table, and changes the checksum."""
    (at,) = struct.unpack_from("<I", image, 60)
    machine, count, optional_bytes = struct.unpack_from("<HH12xH", image, at + 4)
    optional = _span(image, at + 24, optional_bytes)
    tables = optional[-128:]
    base = optional[24:32] if optional[1] == 2 else optional[28:32]
    yield machine, base, optional[16:20]  # the last is the entry point
    yield tables[:32] + tables[40:]  # without that of certificates
    for entry in range(count):
        section = at + 24 + optional_bytes + 40 * entry
        room, address, size, start, permissions = struct.unpack_from("<8xIIII15xB", image, section)
        yield room, address, permissions
        yield _span(image, start, size)[:room]


def loaded_digest(image: bytes) -> str:
    """The SHA-256 of what the system loads from a library, which stripping and signing do not change.

    Raises ValueError if `image` is not a whole library.
    """
    readers = {b"\x7fE": _elf_parts, b"\xcf\xfa": _mach_o_parts, b"MZ": _pe_parts}
    digest = hashlib.sha256()
    try:
        for part in readers[image[:2]](image):
            digest.update(part if isinstance(part, bytes) else repr(part).encode())
    except (LookupError, struct.error) as error:
        raise ValueError("it is not a library") from error
    return "sha256:" + digest.hexdigest()


def _is_intact(image: bytes, name: str, digests: Mapping[str, Any]) -> bool:
    try:
        loaded = loaded_digest(image)
    except ValueError:
        return False
    if name not in digests:  # a trial build, made while compiling
        return True
    if "LoadedRuntime" in digests:
        return bool(digests["LoadedRuntime"] == loaded)
    whole = str(digests[name]).partition(":")[2]
    known = _FIRST_RUNTIMES.get(whole[:16])
    return loaded.startswith(f"sha256:{known}") if known else whole == hashlib.sha256(image).hexdigest()


def _load_copy(image: bytes, name: str) -> ctypes.CDLL:
    descriptor, copy = tempfile.mkstemp(prefix="neo-", suffix=name)
    try:
        with open(descriptor, "wb") as file:
            file.write(image)
        return ctypes.CDLL(copy)
    finally:
        with contextlib.suppress(OSError):  # Windows keeps a loaded library
            os.unlink(copy)


def _load_library(path: Path, digests: Mapping[str, Any]) -> ctypes.CDLL:
    """Loads a private copy, once per content. A library that is damaged, or later overwritten, crashes the process."""
    try:
        image = path.read_bytes()
        if not _is_intact(image, path.name, digests):
            raise _bad_artifact(
                f"{path} does not match compiled.meta: it is damaged, or they come from different builds."
            )
        key = hashlib.sha256(image).hexdigest()
        if key not in _libraries:
            try:
                library = _load_copy(image, f"-{key[:16]}-{path.name}")
            except OSError:  # the temporary folder is missing, or forbids running code
                library = ctypes.CDLL(str(path.resolve()))
            library.DLRGetLastError.restype = ctypes.c_char_p
            _libraries[key] = library
    except OSError as error:
        # The dynamic loader gives only a message, and the library is known to be whole.
        no_room = re.search(r"to map segment|zero-fill pages|allocate memory|open files", str(error))
        status = status_of(error) if error.errno else Status.NO_RESOURCES if no_room else Status.SYSTEM_FAILURE
        raise ModelError(f"Cannot load {path}: {error}", status) from error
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
    raise ModelError(
        f"Input {name!r} takes {dtype.name}, which cannot hold these {array.dtype.name} values.", Status.BAD_INPUT
    )


def _address(array: np.ndarray) -> Any:
    try:  # several times quicker than numpy's way, which shows on one row of a table
        return ctypes.byref(ctypes.c_char.from_buffer(array.data))
    except (TypeError, ValueError):  # it is read-only or empty
        return ctypes.c_void_p(array.ctypes.data)


class _Forks:
    """Makes a fork wait for the calls that other threads have begun. Its child could neither finish nor undo them."""

    def __init__(self) -> None:
        self.turn = threading.RLock()  # held during a fork, so that new calls cannot keep it waiting
        self.models: weakref.WeakSet[Model] = weakref.WeakSet()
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


class Model:
    """A loaded artifact. Calls from several threads take turns; load one Model per thread to run them at once."""

    def __init__(self, archive_or_folder: str | os.PathLike[str], threads: int | None = None) -> None:
        path = Path(archive_or_folder)
        self._handle = ctypes.c_void_p()
        self._lock = threading.RLock()  # reentrant, since a signal handler may fork in the middle of a run
        self._running = False
        with _forks.turn:
            _forks.models.add(self)
        self.metadata = read_metadata(path)
        _check_machine(self.metadata["Requirements"])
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
                unpack(archive, Path(folder), loaded_files(platform.system()))
                self.metadata = read_metadata(folder)  # the archive may have been replaced since it was first read
                self._load(Path(folder, runtime))
        except OSError as error:
            status = Status.NO_RESOURCES if status_of(error) is Status.NO_RESOURCES else Status.SYSTEM_FAILURE
            raise ModelError(f"Cannot unpack {archive} into the temporary folder: {error}", status) from error

    def _load(self, runtime: Path) -> None:
        device = _DEVICE_TYPES[self.metadata["Requirements"]["TargetDeviceType"]]
        with self._lock:
            self._library = _load_library(runtime, self.metadata.get("Digests", {}))
            if self._library.CreateDLRModel(ctypes.byref(self._handle), os.fsencode(runtime.parent), device, 0):
                raise _last_error(self._library)
        self._finalizer = weakref.finalize(self, self._library.DeleteDLRModel, ctypes.byref(self._handle))
        self._finalizer.atexit = False  # a daemon thread may still be running it
        self._check_metadata()
        self._inputs = {spec["name"]: np.dtype(spec["dtype"]) for spec in self.metadata["Model"]["Inputs"]}
        self._outputs = [(spec["shape"], np.dtype(spec["dtype"])) for spec in self.metadata["Model"]["Outputs"]]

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
                raise _bad_artifact("compiled.meta and compiled.so come from different builds.")

    def _call(self, function: str, *arguments: Any) -> None:
        if getattr(self._library, function)(ctypes.byref(self._handle), *arguments):
            raise _last_error(self._library)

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
        """Takes a dict of arrays by name, a list in the model's order, or one array. Returns a list of new arrays."""
        arrays = {name: as_type(name, value, self._inputs[name]) for name, value in self._by_name(inputs).items()}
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
                return self._run(arrays)
            finally:
                self._running = False

    def _run(self, arrays: Mapping[str, np.ndarray]) -> list[np.ndarray]:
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
    floor = _SMALLEST_SCALE * min(float(ordinary.max(initial=0)), 1.0)
    underflow = 1e-4 if expected.dtype == np.float16 else 1e-34  # below this, too few digits are left to compare
    typical = max(float(np.median(ordinary)) if ordinary.size else 0.0, floor, underflow)
    with np.errstate(invalid="ignore"):
        errors = np.maximum(np.abs(actual.astype(np.float64) - expected) - slack, 0) / (size + typical)
    return np.where(same, 0.0, np.where(np.isnan(errors), np.inf, errors))


def stored_cases(folder: Path, metadata: Mapping[str, Any]) -> Iterator[tuple[list[Any], list[Any], list[Any]]]:
    """Yields each case of check.npz: its inputs, its expected outputs, and each output's extra tolerance."""
    inputs, outputs = (range(len(metadata["Model"][kind])) for kind in ("Inputs", "Outputs"))
    with np.load(folder / CHECK_FILE) as check:
        for case in range(int(check["samples"])):
            yield (
                [check[f"{case}.input.{i}"] for i in inputs],
                [check[f"{case}.output.{i}"] for i in outputs],
                [check.get(f"{case}.slack.{i}", 0.0) for i in outputs],
            )


def self_test(folder: Path) -> bool:
    errors = []
    with Model(folder) as model:
        tolerance = model.metadata["Verification"]["Tolerance"]
        for sample, (inputs, expected, slack) in enumerate(stored_cases(folder, model.metadata)):
            for i, actual in enumerate(model.run(inputs)):
                fits = actual.shape == expected[i].shape
                error = element_errors(actual, expected[i], slack[i]).max(initial=0) if fits else np.inf
                errors.append(error)
                name = model.output_names[i]
                print(f"sample {sample}, output {name!a}: error {error:.1e} (tolerance {tolerance:.0e})")
    if not errors:
        print("This artifact holds no check. Compile it with --keep-samples to include one.")
        return False
    passed = all(error <= tolerance for error in errors)
    print("Self-test passed." if passed else "Self-test FAILED.")
    return passed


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
