"""Loads an artifact into the C runtime, and lets one call at a time use it."""

from __future__ import annotations

import contextlib
import ctypes
import os
import platform
import tempfile
import threading
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from compiler.runtime.failures import ModelError, Status, last_error, status_of
from compiler.runtime.files import DEVICE_TYPES, check_machine, needed_files, read_metadata, runtime_file, unpack
from compiler.runtime.library import load_library

LEVEL_VARIABLE = "NEO_CPU_LEVEL"
MAIN_ENTRY = "main"
WIDE_ENTRY = "float64"
BROADCASTING_ENTRY = "broadcasting"
_Self = TypeVar("_Self")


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
        device = DEVICE_TYPES[self.metadata["Requirements"]["TargetDeviceType"]]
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
