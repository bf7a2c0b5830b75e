"""Models that load on first use, and unload when they are idle or another needs their memory.

An exported Triton model carries a copy of this file, so it needs only numpy and the runtime.
"""

from __future__ import annotations

import json
import mmap
import tarfile
import threading
import time
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from compiler.artifact.row_axis import RowAxis, find_row_axis
from compiler.runtime.failures import ModelError
from compiler.runtime.files import CODE_FILE, WEIGHTS_FILE, check_machine, read_metadata
from compiler.runtime.generator import Generator, open_artifact
from compiler.serving.failures import BadArtifact, Refusal, as_refusal
from compiler.system.heap import trim_heap
from compiler.system.retries import retry

LOAD_ATTEMPTS = 4
_HELD_FILES = (CODE_FILE, WEIGHTS_FILE)
_MIB = 1 << 20
_MAX_HEADER_BYTES = 3500

Listener = Callable[[str, str, str], None]  # takes a model's name, "loaded", "load_failed" or "unloaded", and why


def check_runs_here(artifact: Path) -> None:
    """What can be known without loading it."""
    check_machine(read_metadata(artifact)["Requirements"])


def check_loads(artifact: Path, memory: Memory) -> None:
    """Loads the artifact and lets it go again."""
    memory.check_fits("The model", _held_bytes(artifact))
    open_artifact(artifact).close()
    trim_heap()


def _held_bytes(artifact: Path) -> int:
    """The size of the code and the weights, or 0 if loading is about to say what is wrong with them."""
    with suppress(OSError, EOFError, tarfile.TarError, zlib.error):
        if artifact.is_dir():
            return sum((artifact / name).stat().st_size for name in _HELD_FILES)
        sizes = {}
        with tarfile.open(artifact) as tar:
            for entry in tar:
                if (name := entry.name.rpartition("/")[2]) in _HELD_FILES:
                    sizes[name] = entry.size
                if len(sizes) == len(_HELD_FILES):  # going on would inflate the weights
                    return sum(sizes.values())
    return 0


def _resident_bytes() -> int:
    try:
        return int(Path("/proc/self/statm").read_bytes().split()[1]) * mmap.PAGESIZE
    except OSError:
        return 0


def _classes_header(outputs: Sequence[dict[str, Any]]) -> bytes:
    """A classifier's classes as JSON, unless they are more than proxies accept in a header."""
    text = next((json.dumps(spec["classes"]).encode() for spec in outputs if "classes" in spec), b"")
    return text if len(text) <= _MAX_HEADER_BYTES else b""


class Loaded:
    """A model in memory. `bytes` is its code and weights, plus the working memory that it was seen to take."""

    def __init__(self, name: str, size: int) -> None:
        self.name, self.bytes = name, size
        self.users, self.last_used = 1, time.monotonic()
        self.leaving = ""  # why it is to be unloaded, as soon as it has no users
        self.model: Any = None
        self.framework = ""
        self.inputs: list[dict[str, Any]] = []
        self.outputs: list[dict[str, Any]] = []
        self.axis: RowAxis | None = None
        self.tables: Any = None  # its `TableSchema`
        self.classes_header = b""
        self.artifact = Path()
        self.text: Any = None  # its `TextModel`, from the first request of text on
        self._largest_input = 0

    def run(self, arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
        size = sum(array.nbytes for array in arrays)
        before = _resident_bytes() if size > self._largest_input else 0  # working memory grows with the largest input
        try:
            outputs: list[np.ndarray] = self.model._run_in_full_rank(list(arrays))
        except ModelError as error:
            if as_refusal(error).status == 500:
                self.leaving = "failure"  # such as weights that were overwritten, which a new load mends
            raise
        if before:
            self._largest_input = size
            self.bytes += max(_resident_bytes() - before - sum(output.nbytes for output in outputs), 0)
        return outputs


@dataclass
class Memory:
    """The loaded models of one process. Its thread does all unloading, and only of models that have no users."""

    idle_seconds: float | None = None
    budget: int | None = None
    listener: Listener = lambda *event: None

    def __post_init__(self) -> None:
        self.changed = threading.Condition()
        self.loaded: list[Loaded] = []
        self._turn, self._closing = threading.Lock(), False
        self._keeper = threading.Thread(target=self._keep, name="neo-unloader", daemon=True)
        self._keeper.start()

    def check_fits(self, subject: str, size: int) -> None:
        if self.budget and size > self.budget:
            sizes = f"{size / _MIB:.1f} MiB, over the budget of {self.budget / _MIB:.1f} MiB"
            raise Refusal(507, f"{subject} needs {sizes} (--memory-budget).")

    def reserve(self, name: str, size: int) -> Loaded:
        """Waits for room. The result has one user."""
        self.check_fits(f"The model {name!r}", size)
        with self._turn, self.changed:
            while self._excess(size, self.loaded) > 0:
                self._make_room(size, self.loaded)
                self.changed.notify_all()
                self.changed.wait()
            self.loaded.append(loaded := Loaded(name, size))
            self.changed.notify_all()
            return loaded

    def release(self, loaded: Loaded) -> None:
        with self.changed:
            loaded.users, loaded.last_used = loaded.users - 1, time.monotonic()
            if loaded.leaving or self._excess(0, self.loaded) > 0:
                self.changed.notify_all()

    def unload(self, loaded: Loaded, why: str) -> None:
        """Returns once its users have finished and its memory is free."""
        with self.changed:
            loaded.leaving = loaded.leaving or why
            self.changed.notify_all()
            self.changed.wait_for(lambda: loaded not in self.loaded)

    def close(self) -> None:
        with self.changed:
            self._closing = True
            self.changed.notify_all()
        self._keeper.join()

    def _excess(self, wanted: int, models: Sequence[Loaded]) -> int:
        return wanted + sum(each.bytes for each in models) - self.budget if self.budget else 0

    def _make_room(self, wanted: int, candidates: Sequence[Loaded]) -> None:
        """Idle models go first. A busy one takes no new users, so that steady traffic cannot keep another out."""
        for each in sorted(candidates, key=lambda each: (each.users > 0, each.last_used)):
            if self._excess(wanted, [other for other in self.loaded if not other.leaving]) > 0:
                each.leaving = each.leaving or "budget"

    def _next_to_go(self) -> Loaded | None:
        with self.changed:
            while self.loaded or not self._closing:
                now, idle = time.monotonic(), [each for each in self.loaded if not each.users]
                self._make_room(0, idle)
                for each in self.loaded if self._closing else ():
                    each.leaving = each.leaving or "shutdown"
                for each in idle:
                    if self.idle_seconds is not None and now - each.last_used >= self.idle_seconds:
                        each.leaving = each.leaving or "idle"
                    if each.leaving:
                        return each
                if self.idle_seconds is None or not self.loaded:
                    self.changed.wait()
                else:
                    due = min((each.last_used for each in idle), default=now) + self.idle_seconds
                    self.changed.wait(min(max(due - now, 0.001), 3600))
        return None

    def _keep(self) -> None:
        while loaded := self._next_to_go():
            if loaded.model is not None:
                loaded.model.close()
                loaded.model = None
                trim_heap()
                self.listener(loaded.name, "unloaded", loaded.leaving)
            with self.changed:
                self.loaded.remove(loaded)
                self.changed.notify_all()


class LazyModel:
    """One named artifact. `locate` is asked before every load, since the files may have changed."""

    def __init__(self, name: str, locate: Callable[[], Path], memory: Memory, threads: int | None = None) -> None:
        self.name, self._locate, self._memory, self._threads = name, locate, memory, threads
        self._loading = threading.Lock()
        self._current: Loaded | None = None

    @contextmanager
    def use(self) -> Iterator[Loaded]:
        """The model stays loaded until the block ends."""
        with self._loading:
            with self._memory.changed:
                if (loaded := self._current) and not loaded.leaving:
                    loaded.users += 1
                else:
                    loaded = None
            self._current = loaded = loaded or self._load_with_retries()
        try:
            yield loaded
        finally:
            self._memory.release(loaded)

    def unload(self, why: str) -> None:
        with self._loading:
            loaded = self._current
        if loaded:
            self._memory.unload(loaded, why)

    def _load_with_retries(self) -> Loaded:
        """A file may be half copied, or its disk away for a moment."""

        def attempt() -> Loaded:
            try:
                return self._load()
            except Exception as error:
                if not isinstance(error, Refusal):
                    self._memory.listener(self.name, "load_failed", as_refusal(error).message)
                raise

        try:
            return retry(attempt, LOAD_ATTEMPTS, lambda error: not isinstance(error, Refusal))
        except Refusal:
            raise
        except Exception as error:
            failure = as_refusal(error)
        message = f"The model {self.name!r} did not load in {LOAD_ATTEMPTS} attempts. {failure.message}"
        raise BadArtifact(message) if isinstance(failure, BadArtifact) else Refusal(max(failure.status, 500), message)

    def _load(self) -> Loaded:
        artifact = self._locate()
        loaded = self._memory.reserve(self.name, _held_bytes(artifact))
        try:
            self._open(loaded, artifact)
        except BaseException:
            loaded.leaving = "failure"
            self._memory.release(loaded)
            raise
        self._memory.listener(self.name, "loaded", "")
        return loaded

    def _open(self, loaded: Loaded, artifact: Path) -> None:
        model = open_artifact(artifact, self._threads)
        loaded.inputs, loaded.outputs = (model.metadata["Model"][kind] for kind in ("Inputs", "Outputs"))
        if not isinstance(model, Generator):
            loaded.axis = find_row_axis(model.metadata)
            loaded.tables = model._tables
        loaded.classes_header = _classes_header(loaded.outputs)
        loaded.framework = model.metadata.get("Compilation", {}).get("Framework", "")
        loaded.artifact = artifact
        loaded.model = model
