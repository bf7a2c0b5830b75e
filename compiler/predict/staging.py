"""The hidden folder in DIR where finished parts wait for the commit, and from which a killed run resumes."""

from __future__ import annotations

import json
import re
import secrets
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from fnmatch import filter as matching
from typing import Any

import pyarrow as pa

from compiler.errors import InputError
from compiler.predict import parquet
from compiler.predict.destinations import Parts
from compiler.predict.files import Folder
from compiler.predict.plan import Plan
from compiler.system import log
from compiler.system.atomic import LEFTOVERS
from compiler.version import VERSION

FORMAT_VERSION = 1
STAGING_NAME = ".neo-predict"
PUBLISHED = re.compile(r"part-(\d{5})\.parquet")
_RECORD = f"{STAGING_NAME}/progress.json"


def published_name(part: int) -> str:
    return f"part-{part:05}.parquet"


@dataclass(frozen=True)
class Staging(Parts):
    """A cluster's workers can outlive a killed run. They stop when its lease goes, and write only to its own parts."""

    folder: Folder
    own: str  # the job's folder of parts
    lease: str
    stays_in_parts: bool

    @property
    def name(self) -> str:  # type: ignore[override]
        return self.folder.name

    @property
    def is_remote(self) -> bool:  # type: ignore[override]
        return self.folder.is_remote

    def path(self, part: int) -> str:
        return f"{self.own}/{part}.{'parquet' if self.stays_in_parts else 'arrows'}"

    def published(self) -> set[int]:
        found = map(PUBLISHED.fullmatch, self.folder.names() if self.stays_in_parts else ())
        return {int(match[1]) for match in found if match}

    def finished(self) -> set[int]:
        stems = (name.partition(".")[0] for name in self.folder.names(self.own))
        return {int(stem) for stem in stems if stem.isdecimal()} | self.published()

    def write(self, part: int, schema: pa.Schema, batches: Iterable[pa.RecordBatch]) -> str:
        if self.stays_in_parts:
            with self.folder.writing(self.path(part), parquet.CONTENT_TYPE) as file:
                parquet.write_parquet(file, schema, batches)
        else:
            with self.folder.writing(self.path(part), "application/vnd.apache.arrow.stream") as file:
                with pa.ipc.new_stream(file, schema) as writer:
                    for batch in batches:
                        writer.write_batch(batch)
        return ""

    def read(self, plan: Plan) -> Iterator[pa.RecordBatch]:
        for part in plan.parts:
            rows = 0
            with suppress(OSError, pa.ArrowInvalid), self.folder.reading(self.path(part)) as file:
                for batch in pa.ipc.open_stream(file):
                    rows += len(batch)
                    yield batch
            if rows != len(plan.rows_of(part)):
                self.folder.delete(self.path(part))
                place = f"{self.name.rstrip('/')}/{self.path(part)}"
                raise InputError(f"The stored part {place} was damaged. Run the command again to redo it.")

    def are_wanted(self) -> bool:
        return self.folder.holds(self.lease)


def read_record(folder: Folder, name: str, latest_version: int) -> dict[str, Any]:
    """Empty unless the file is a record of ours."""
    if not folder.holds(name):
        return {}
    try:
        with folder.reading(name) as file:
            record = dict(json.loads(file.read()))
        version = int(record["FormatVersion"])
    except (ValueError, KeyError, TypeError):
        return {}
    if version > latest_version:
        raise InputError(f"A later neo-compile left its work in {folder.name}. Run that one, or delete the work.")
    return record


def write_record(folder: Folder, name: str, record: dict[str, Any]) -> None:
    with folder.writing(name, "application/json") as file:
        file.write(json.dumps(record).encode())


def was_publishing(folder: Folder) -> bool:
    """Whether the part files in the folder may be those of an unfinished run."""
    return bool(read_record(folder, _RECORD, FORMAT_VERSION).get("StaysInParts"))


def clear(folder: Folder) -> None:
    folder.delete_all(STAGING_NAME)
    for name in matching(folder.names(), LEFTOVERS):
        folder.delete(name)


def _why_afresh(record: dict[str, Any], wanted: dict[str, Any], plan: Plan) -> str | None:
    if any(record.get(key) != value for key, value in wanted.items()) or not str(record.get("Parts")).isalnum():
        return "The inputs, the artifact, the options or neo-compile changed"
    tables = [source.table for source in plan.sources if source.table.session]
    sessions = record.get("Sessions", [])
    if len(sessions) != len(tables) or not all(map(lambda table, old: table.rejoin(old), tables, sessions)):
        return "A table's read session has expired"
    return None


def open_staging(folder: Folder, plan: Plan, stays_in_parts: bool) -> Staging:
    """Keeps the parts of an earlier run only if that was this very job."""
    wanted = {"FormatVersion": FORMAT_VERSION, "CompilerVersion": VERSION, "Job": plan.job, "PartRows": plan.part_rows}
    wanted["StaysInParts"] = stays_in_parts or None
    record = read_record(folder, _RECORD, FORMAT_VERSION)
    if why := _why_afresh(record, wanted, plan):
        if record:
            log.say(f"{why} since the unfinished run in {folder.name}, so this one starts afresh.", "warning")
        for name in filter(PUBLISHED.fullmatch, folder.names()):
            folder.delete(name)
        clear(folder)
        folder.make(STAGING_NAME)
        sessions = [source.table.session for source in plan.sources if source.table.session]
        record = {**wanted, "Parts": secrets.token_hex(8), "Sessions": sessions}
        write_record(folder, _RECORD, record)
    own = f"{STAGING_NAME}/{record['Parts']}"
    staging = Staging(folder, own, f"{STAGING_NAME}/{secrets.token_hex(8)}.lease", stays_in_parts)
    folder.make(own)
    for lease in matching(folder.names(STAGING_NAME), "*.lease"):
        folder.delete(f"{STAGING_NAME}/{lease}")
    write_record(folder, staging.lease, {})
    return staging
