"""Fills, on the worker's behalf, the two caches that later jobs will trust: the linker's, and Python's bytecode.

A worker that could write to them could put code into every later artifact. So a process that is forked before any model
is opened does the writing, from installed files alone. The worker only names an architecture or a module's file.
"""

from __future__ import annotations

import io
import os
import py_compile
import tempfile
import threading
import traceback
import zipfile
from collections.abc import Sequence
from contextlib import suppress
from importlib.machinery import SourceFileLoader
from multiprocessing.connection import Connection, Pipe
from pathlib import Path

from compiler.system.scratch import Scratch
from compiler.targets import all_targets, host_cpu
from compiler.toolchain import zig

_LINKER, _MODULE = b"L", b"M"
_MAX_REQUEST_BYTES = 8192


def _packed_linker_cache(triple: str) -> bytes:
    cpus = [host_cpu(), *(target.cpu for target in all_targets())]
    return zig.packed_cache(next(cpu for cpu in cpus if cpu.architecture.zig_triple == triple))


def _write_bytecode(source: str, installed: Sequence[Path], scratch: Path) -> None:
    real = Path(os.path.realpath(source))
    ours = any(real.is_relative_to(path) for path in installed) and not real.is_relative_to(scratch)
    if ours and real.suffix == ".py" and os.access(os.path.dirname(source), os.W_OK):
        py_compile.compile(source, quiet=2)


def _serve(worker: Connection, installed: Sequence[Path], scratch: Path) -> None:
    os.environ["TMPDIR"] = tempfile.tempdir = str(scratch.parent)  # the worker can change what is in its own folder
    while True:
        request = worker.recv_bytes(_MAX_REQUEST_BYTES)
        kind, name = request[:1], os.fsdecode(request[1:])
        packed = b""
        try:
            if kind == _LINKER:
                packed = _packed_linker_cache(name)
            else:
                _write_bytecode(name, installed, scratch)
        except Exception:  # the worker manages without a cache, and meets any lasting fault itself
            traceback.print_exc()
        if kind == _LINKER:
            worker.send_bytes(packed)


class _Broker:
    """The worker's end. If the broker has gone, the job is only slower."""

    def __init__(self, connection: Connection, root: Path) -> None:
        self._connection = connection
        self._root = root
        self._lock = threading.RLock()

    def _packed_cache(self, triple: str) -> bytes:
        with suppress(OSError, EOFError):
            self._connection.send_bytes(_LINKER + triple.encode())
            return self._connection.recv_bytes()
        return b""

    def linker_cache(self, triple: str) -> Path:
        """Returns the worker's own copy of the linker's cache for this triple."""
        folder = self._root / triple
        with self._lock:
            packed = b"" if folder.exists() else self._packed_cache(triple)
            if packed:
                zipfile.ZipFile(io.BytesIO(packed)).extractall(folder)
            folder.mkdir(parents=True, exist_ok=True)
        return folder

    def write_bytecode(self, source: str) -> None:
        with self._lock, suppress(OSError):
            self._connection.send_bytes(_MODULE + os.fsencode(source))


def start_broker(installed: Sequence[Path], scratch: Scratch) -> None:
    """Forks the broker, and has this process's linker and imports go through it."""
    near, far = Pipe()
    if not os.fork():
        try:
            near.close()
            _serve(far, installed, scratch.root.resolve())
        finally:
            os._exit(0)
    far.close()
    broker = _Broker(near, scratch.temporary / "linker")
    zig.cache_folder = broker.linker_cache
    # Some installers write no bytecode, and every job would then spend many seconds compiling its framework.
    SourceFileLoader.set_data = lambda loader, *_, **__: broker.write_bytecode(loader.path)  # type: ignore[method-assign]
