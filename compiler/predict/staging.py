"""The hidden folder in DIR where finished parts wait for the commit, and from which a killed run resumes."""

from __future__ import annotations

import json
import os
import secrets
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import pyarrow as pa

from compiler.errors import InputError
from compiler.predict.plan import Plan
from compiler.runtime.names import show_names
from compiler.system import log
from compiler.system.atomic import LEFTOVERS, write_atomically
from compiler.system.scratch import folder_lock
from compiler.version import VERSION

FORMAT_VERSION = 1
STAGING_NAME = ".neo-predict"
_RECORD_NAME = "progress.json"


@dataclass(frozen=True)
class Staging:
    """A cluster's workers can outlive a killed run. They stop when its lease goes, and write only to its own parts."""

    parts: Path
    lease: Path

    def path(self, part: int) -> Path:
        return self.parts / f"{part}.arrows"

    def finished(self) -> set[int]:
        return {int(path.stem) for path in self.parts.glob("[0-9]*.arrows")}

    def write(self, part: int, schema: pa.Schema, batches: Iterable[pa.RecordBatch]) -> None:
        with write_atomically(self.path(part)) as file, pa.ipc.new_stream(file, schema) as writer:
            for batch in batches:
                writer.write_batch(batch)

    def read(self, plan: Plan) -> Iterator[pa.RecordBatch]:
        for part in plan.parts:
            rows = 0
            with suppress(OSError, pa.ArrowInvalid), pa.OSFile(os.fsencode(self.path(part))) as file:
                for batch in pa.ipc.open_stream(file):
                    rows += len(batch)
                    yield batch
            if rows != len(plan.rows_of(part)):
                self.path(part).unlink(missing_ok=True)
                raise InputError(f"The stored part {self.path(part)} was damaged. Run the command again to redo it.")


def cannot_write(folder: Path, error: OSError) -> InputError:
    return InputError(f"Cannot write to {folder}: {os.strerror(error.errno) if error.errno else error}.")


def check_ours(folder: Path, result: str | None) -> None:
    """`result` names the file of a result that we wrote."""
    ours = (STAGING_NAME, result, "lost+found")
    if others := sorted(it.name for it in folder.iterdir() if it.name not in ours and not it.match(LEFTOVERS)):
        raise InputError(f"The output folder {folder} already holds {show_names(others)}. Choose a new or empty one.")


@contextmanager
def claim(folder: Path) -> Iterator[None]:
    """Makes the folder and locks it. A run that stores nothing leaves no folder behind."""
    if folder.exists() and not folder.is_dir():
        raise InputError(f"The output {folder} is a file. Give a folder.")
    made = not folder.exists()
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with folder_lock(folder) as held:
            if not held:
                raise InputError(f"Another run is writing to {folder}. Wait for it, or choose another folder.")
            try:
                yield
            finally:
                with suppress(OSError):
                    if made:
                        folder.rmdir()
    except BrokenPipeError:
        raise
    except OSError as error:
        raise cannot_write(folder, error) from error


def clear(folder: Path) -> None:
    shutil.rmtree(folder / STAGING_NAME, ignore_errors=True)
    for path in folder.glob(LEFTOVERS):
        path.unlink()


def _stored_record(path: Path) -> dict[str, object]:
    try:
        record = dict(json.loads(path.read_bytes()))
        if int(record["FormatVersion"]) > FORMAT_VERSION:
            raise InputError(f"A later neo-compile left {path.parent}. Finish the run with that one, or delete it.")
    except (FileNotFoundError, ValueError, KeyError, TypeError):
        return {}
    return record


@contextmanager
def stage(folder: Path, plan: Plan) -> Iterator[Staging]:
    """Keeps the parts of an earlier run only if that was this very job."""
    root = folder.resolve() / STAGING_NAME
    wanted = {"FormatVersion": FORMAT_VERSION, "CompilerVersion": VERSION, "Job": plan.job, "PartRows": plan.part_rows}
    record = _stored_record(root / _RECORD_NAME)
    if {key: record.get(key) for key in wanted} != wanted or not str(record.get("Parts")).isalnum():
        if record:
            changed = "The inputs, the artifact, the options or neo-compile changed"
            log.say(f"{changed} since the unfinished run in {folder}, so this one starts afresh.", "warning")
        clear(folder)
        root.mkdir(exist_ok=True)
        record = {**wanted, "Parts": secrets.token_hex(8)}
        with write_atomically(root / _RECORD_NAME) as file:
            file.write(json.dumps(record).encode())
    staging = Staging(root / str(record["Parts"]), root / f"{secrets.token_hex(8)}.lease")
    staging.parts.mkdir(exist_ok=True)
    for lease in root.glob("*.lease"):
        lease.unlink()
    staging.lease.touch()
    try:
        yield staging
    finally:
        staging.lease.unlink(missing_ok=True)
        if not staging.finished():
            clear(folder)
