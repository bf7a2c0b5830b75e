"""A result in a folder: one Parquet file, or ordered part files and a marker."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from fnmatch import fnmatch

from compiler.errors import InputError
from compiler.predict import parquet
from compiler.predict.destinations import Destination, Parts, Receipts
from compiler.predict.files import Folder
from compiler.predict.plan import Plan
from compiler.predict.staging import (
    PUBLISHED,
    STAGING_NAME,
    Staging,
    clear,
    open_staging,
    published_name,
    read_record,
    was_publishing,
    write_record,
)
from compiler.runtime.names import show_names
from compiler.system import log
from compiler.system.atomic import LEFTOVERS
from compiler.system.parallel import side_by_side

RESULT_NAME = "predictions.parquet"
MARKER_NAME = "_SUCCESS"
RESULT_VERSION = 1
_COPIES_AT_ONCE = 8


class FolderResult(Destination):
    def __init__(self, folder: Folder, stays_in_parts: bool) -> None:
        self._folder = folder
        self._stays_in_parts = stays_in_parts
        self._committed: str | None = None  # the job whose result is there

    def _files_of_ours(self, names: set[str]) -> set[str]:
        """It notes the job of a finished result that has the form which was asked for."""
        if self._stays_in_parts and (marker := read_record(self._folder, MARKER_NAME, RESULT_VERSION)):
            self._committed = str(marker.get("Job"))
            parts = set(map(published_name, range(int(marker.get("Parts", 0)))))
            if missing := sorted(parts - names):
                raise InputError(f"The result in {self._folder.name} has lost {show_names(missing)}. Delete the rest.")
            return {MARKER_NAME, *parts}
        if not self._stays_in_parts and RESULT_NAME in names:
            self._committed = parquet.recorded_job(self._folder.file(RESULT_NAME))
            return {RESULT_NAME} if self._committed else set()
        parts = set(filter(PUBLISHED.fullmatch, names))
        return parts if parts and was_publishing(self._folder) else set()

    @contextmanager
    def claim(self) -> Iterator[None]:
        folder = self._folder
        with folder.claim():
            names = folder.names()
            others = names - {STAGING_NAME, "lost+found", *self._files_of_ours(names)}
            if foreign := sorted(name for name in others if not fnmatch(name, LEFTOVERS)):
                shown = show_names(foreign)
                raise InputError(f"The output folder {folder.name} already holds {shown}. Choose a new or empty one.")
            yield
            clear(folder)

    def is_finished(self, plan: Plan) -> bool:
        if self._committed and plan.may_be(self._committed):
            unchecked = "An earlier neo-compile wrote the result, and did not record the tables' whole content"
            log.say(f"{unchecked}, so it is computed again.", "warning")
            return False
        if self._committed not in (None, plan.job):
            raise InputError(
                f"{self._folder.name} holds the finished result of other inputs, options or another artifact. "
                "Delete it, or choose another folder."
            )
        return self._committed is not None

    @contextmanager
    def stage(self, plan: Plan) -> Iterator[Parts]:
        self._staging = open_staging(self._folder, plan, self._stays_in_parts)
        try:
            yield self._staging
        except BaseException:
            with suppress(InputError):  # a store that is out of reach must not hide the first failure
                self._abandon(self._staging)
            raise

    def _abandon(self, staging: Staging) -> None:
        self._folder.delete(staging.lease)
        taken_over = any(name.endswith(".lease") for name in self._folder.names(STAGING_NAME))
        if not taken_over and not staging.finished():
            clear(self._folder)

    def commit(self, plan: Plan, receipts: Receipts) -> None:
        record = {"FormatVersion": RESULT_VERSION, "Job": plan.job}
        if self._stays_in_parts:
            write_record(self._folder, MARKER_NAME, {**record, "Rows": plan.rows, "Parts": self._publish_parts(plan)})
        else:
            with self._folder.writing(RESULT_NAME, parquet.CONTENT_TYPE) as file:
                parquet.write_parquet(file, plan.schema, self._staging.read(plan), record)

    def _publish_parts(self, plan: Plan) -> int:
        """Returns how many there are. A result without rows has one, for its columns."""
        staging = self._staging
        parts = plan.parts or range(1)
        if not plan.rows:
            staging.write(0, plan.schema, ())
        waiting = sorted(set(parts) - staging.published())
        side_by_side(lambda it: self._folder.publish(staging.path(it), published_name(it)), waiting, _COPIES_AT_ONCE)
        return len(parts)
