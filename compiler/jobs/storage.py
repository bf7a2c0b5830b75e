"""Fetches a job's inputs and writes its outputs, here or in S3. An output appears whole or not at all."""

from __future__ import annotations

import importlib
import os
import shutil
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import BinaryIO

from compiler.errors import InputError
from compiler.request.job import Job
from compiler.system.atomic import write_atomically
from compiler.system.limits import MAX_UNPACKED_BYTES
from compiler.system.locations import Location, S3Uri
from compiler.system.stopping import Deadline
from compiler.unpack import handover


def check_folder(folder: Location) -> None:
    """Found out first, though the folder is made only when there is something to put in it."""
    if isinstance(folder, S3Uri):
        importlib.import_module("compiler.system.s3")  # says so if boto3 is missing
        return
    nearest = next(place for place in (folder, *folder.parents) if os.path.exists(place))
    if not nearest.is_dir():
        raise InputError(f"Cannot write to {folder}: {nearest} is not a folder.")
    if not os.access(nearest, os.W_OK | os.X_OK):
        why = "its file system is read-only" if os.statvfs(nearest).f_flag & os.ST_RDONLY else "permission denied"
        raise InputError(f"Cannot write to {folder}: {why}.")


def check_file(place: Location, *others: Location | None) -> None:
    """`others` are files that it must not replace."""
    if not place.name or os.path.isdir(place):
        raise InputError(f"Cannot write {place}: it is a folder. Name a file.")
    if str(place.parent) in ("/dev", "/dev/fd") or (os.path.exists(place) and not os.path.isfile(place)):
        raise InputError(f"Cannot write {place}: it is a device or a pipe. Name a file.")
    if os.path.realpath(place) in map(os.path.realpath, filter(None, others)):
        raise InputError(f"Cannot write {place}: that would overwrite another of the job's files.")
    check_folder(place.parent)


def _fetch(place: Location, folder: Path, deadline: Deadline) -> Path:
    if isinstance(place, Path):
        return place
    from compiler.system import s3

    if place.name in ("", ".", ".."):
        raise InputError(f"{place} names no object. Give a model's archive or file, not a prefix.")
    folder.mkdir()
    s3.download(place, path := folder / place.name[-60:], deadline)  # a key may be longer than a file's name
    return path


def _copy_shared(archive: Path, shared: Path, folder: Path, deadline: Deadline) -> Path:
    """The worker gets a copy, since the producer could change what the archive's name leads to."""
    folder.mkdir()
    with handover.open_archive(archive, shared) as source, (folder / archive.name).open("wb") as copy:
        while copy.tell() <= MAX_UNPACKED_BYTES and (block := source.read(1 << 20)):
            deadline.check("reading the model")
            copy.write(block)
    return folder / archive.name


def fetch_inputs(job: Job, folder: Path, deadline: Deadline) -> Job:
    """The same job, on local files."""
    if job.shared_folder and isinstance(job.model, Path):
        model = _copy_shared(job.model, job.shared_folder, folder / "download", deadline)
    else:
        model = _fetch(job.model, folder / "download", deadline)
    samples = job.sample_inputs and _fetch(job.sample_inputs, folder / "samples", deadline)
    return replace(job, model=model, sample_inputs=samples)


def write_file(content: BinaryIO, path: Path, shared: Path | None = None) -> None:
    """With `shared`, the file must lie within that folder."""
    try:
        if shared:
            handover.require_inside(path.parent, shared)
        path.parent.mkdir(parents=True, exist_ok=True)
        parent = handover.pinned(path.parent, shared) if shared else nullcontext(path.parent)
        with parent as folder, write_atomically(folder / path.name) as file:
            shutil.copyfileobj(content, file, 1 << 20)
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}.") from error


def publish(
    content: BinaryIO, place: Location, kind: str, kms_key: str | None, deadline: Deadline, shared: Path | None = None
) -> None:
    """`kind` is the content type."""
    if isinstance(place, S3Uri):
        from compiler.system import s3

        s3.upload(content, place, kind, kms_key, deadline)
    else:
        write_file(content, place, shared)
