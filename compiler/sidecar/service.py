"""The sidecar: takes jobs from a shared folder, and answers each with exactly one marker."""

from __future__ import annotations

import hashlib
import json
import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from compiler import api
from compiler.display import terminal
from compiler.errors import InputError, caught, is_full
from compiler.jobs import storage
from compiler.request.job import Job
from compiler.sidecar.settings import SETTINGS, read_settings
from compiler.system import log
from compiler.system.atomic import LEFTOVERS, write_atomically
from compiler.system.scratch import folder_lock
from compiler.system.stopping import Stop, stop_on_signals
from compiler.unpack import handover
from compiler.unpack.handover import COMPILATION_COMPLETE, COMPILATION_FAILED, COMPILATION_START, POLL_SECONDS

MARKER_VERSION = 1
SETTLE_SECONDS = 2.0  # a file that has not changed for this long is taken to be whole
_MAX_MARKER_BYTES = 64 << 20


def _is_final(result: Mapping[str, Any]) -> bool:
    """Another try could not end differently. A failure outside the stages, as of a full folder, may pass."""
    return result["ExitStatus"] == 0 or (result["ExitStatus"] in (3, 4) and result["Stage"] is not None)


def _stamp(path: Path) -> tuple[int, ...] | None:
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns


def _changes(look: Callable[[], object], before: object, deadline: float) -> bool:
    while look() == before:
        if time.monotonic() >= deadline:
            return False
        time.sleep(POLL_SECONDS)
    return True


def _describe_archive(archive: Path, folder: Path) -> dict[str, str]:
    with handover.open_archive(archive, folder) as file:
        digest = hashlib.file_digest(file, "sha256").hexdigest()
    return {"Archive": archive.name, "ArchiveDigest": f"sha256:{digest}"}


class Sidecar:
    def __init__(self, folder: Path, fixed_options: Mapping[str, Any], debug: bool) -> None:
        self.folder, self.debug = folder, debug
        self.fixed_options = fixed_options  # limits and trust, which a producer cannot change
        self.start, self.output = folder / COMPILATION_START, folder / "output"
        self.results = (folder / COMPILATION_COMPLETE, folder / COMPILATION_FAILED)
        self.request: dict[str, Any] = {}  # what identifies the job in hand
        self.start_stamp: object = None
        self.queued = False  # behind another sidecar, whose answer then stands for both

    def serve(self, watch: bool) -> int:
        """Returns the exit status. The caller has blocked the stop signals, so none can interrupt an answer."""
        try:
            handover.require_folder(self.folder)
            storage.check_folder(self.folder)
            with folder_lock(self.folder) as held:
                # Only --watch removes a start marker, so here a result without one is left from another run.
                if held and not watch and not self.start.exists():
                    self._remove_results()
            while True:
                status = self._serve_one(watch)
                if not watch:
                    return status
        except Stop as stop:
            terminal.show_error(stop.error, debug=False)
            return stop.error.exit_status
        except (InputError, OSError) as cause:
            error = (
                cause if isinstance(cause, InputError) else InputError(f"Cannot use {self.folder}: {cause.strerror}.")
            )
            terminal.show_error(error, self.debug)
            return error.exit_status

    def _serve_one(self, watch: bool) -> int:
        self.request, self.queued = {}, False
        with ExitStack() as turn:
            try:
                with stop_on_signals():
                    log.say(f"Waiting for {self.start}", event="waiting")
                    while not self._take_turn(turn):
                        turn.close()
                        time.sleep(POLL_SECONDS)
                    time.sleep(POLL_SECONDS)  # a marker is often created empty, then written
                    while (result := self._attempt()) is None:
                        log.say("The job changed while it was being read; starting again.")
            except Stop as stop:
                turn.close()
                with suppress(OSError), folder_lock(self.folder) as held:  # stopping matters more than saying so
                    # Another sidecar's job, and an answer that its producer has yet to read, are left alone.
                    if held and not self._answered():
                        self._answer(stop.error.as_result())
                raise
            status = self._answer(result)
            if watch and _stamp(self.start) == self.start_stamp:  # a quick producer may have started the next job
                self.start.unlink(missing_ok=True)
            return status

    def _take_turn(self, turn: ExitStack) -> bool:
        """Waits for a job. True if it is ours; the folder is then locked until `turn` closes."""
        if not self.start.exists():
            self.queued = False
            handover.wait_for_start(self.folder)
        if turn.enter_context(folder_lock(self.folder)):
            return self.start.exists()
        if not self.queued:
            log.say("Another sidecar has this job; waiting for its answer.")
        self.queued = True
        return False

    def _answered(self) -> bool:
        """Whether there is a result, and no newer job that it fails to answer."""
        started = _stamp(self.start)
        return any(stamp and (not started or stamp[2] >= started[2]) for stamp in map(_stamp, self.results))

    def _state(self) -> object:
        return _stamp(self.start), [(path, _stamp(path)) for path in handover.archives_in(self.folder)]

    def _attempt(self) -> dict[str, Any] | None:
        """None if the producer was still writing."""
        before, began = self._state(), time.monotonic()
        self.start_stamp, self.request = _stamp(self.start), {}
        try:
            settings = self.request["Options"] = read_settings(self.folder)
            self.request["TrustModel"] = self.fixed_options["trust_model"]
            archive = handover.only_archive(self.folder)
            self.request |= _describe_archive(archive, self.folder)
            handover.require_inside(self.output, self.folder)
            result = self._earlier_result() or self._compile(archive, settings)
            # The marker must not vouch for an archive other than the one that was compiled.
            return None if self._state() != before and archive.exists() and self.start.exists() else result
        except Exception as cause:
            error = caught(cause)
        self._remove_results()
        unfinished = error.stage == "unpack" or "ArchiveDigest" not in self.request
        if _changes(self._state, before, began + SETTLE_SECONDS if unfinished else 0):
            _wait_until_quiet(self._state)
            return None
        terminal.show_error(error, self.debug)
        return error.as_result()

    def _earlier_result(self) -> dict[str, Any] | None:
        for path in self.results:
            with suppress(InputError, OSError, ValueError, LookupError, TypeError):  # then it is not a marker of ours
                with handover.open_shared(path, self.folder) as file:
                    result = json.loads(file.read(_MAX_MARKER_BYTES))
                same = all(result[key] == value for key, value in self.request.items())
                whole = (
                    result["ExitStatus"]
                    or (self.output / Path(result["ModelArtifacts"]["S3ModelArtifacts"]).name).is_file()
                )
                shared = self.queued and result["CompilationJobStatus"] != "STOPPED"
                if same and whole and (shared or _is_final(result)):
                    log.say(f"This job is already answered. {result.get('FailureReason', '')}".strip())
                    return result
        return None

    def _compile(self, archive: Path, settings: dict[str, Any]) -> dict[str, Any]:
        self._remove_results()
        for place in filter(Path.is_dir, (self.folder, self.output)):
            with handover.pinned(place, self.folder) as folder:
                for leftover in folder.glob(LEFTOVERS):
                    leftover.unlink(missing_ok=True)
        options = {SETTINGS[key]: value for key, value in settings.items()}
        job = Job.create(archive, output_dir=self.output, **self.fixed_options, **options)
        log.say(f"Compiling {archive.name} for {job.target.name}", event="started")
        with terminal.stages() as listener:
            result = api.run_job(replace(job, shared_folder=self.folder), listener)
        terminal.show_summary(result)
        if not log.as_json:  # a container's log has both streams in it
            print(result.artifact, flush=True)
        return result.to_json() | {"ExitStatus": 0}

    def _remove_results(self) -> None:
        for path in self.results:
            path.unlink(missing_ok=True)

    def _answer(self, result: dict[str, Any]) -> int:
        marker, other = self.results if result["ExitStatus"] == 0 else reversed(self.results)
        other.unlink(missing_ok=True)
        record = json.dumps({"FormatVersion": MARKER_VERSION, **result, **self.request}, indent=2)
        try:
            with write_atomically(marker) as file:
                file.write(f"{record}\n".encode())
        except OSError as error:
            if is_full(error):  # an empty file needs no room, and saves the producer from waiting for ever
                self._remove_results()
                self.results[1].touch(exist_ok=False)
            raise
        return int(result["ExitStatus"])


def _wait_until_quiet(look: Callable[[], object]) -> None:
    """Saves unpacking a growing archive over and over."""
    while _changes(look, look(), time.monotonic() + 10 * POLL_SECONDS):
        continue
