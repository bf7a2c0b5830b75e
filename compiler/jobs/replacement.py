"""Notices that a job's artifact takes the place of another model's, as when two models are both called model.onnx."""

from __future__ import annotations

import gzip
import json
import tarfile
import zlib
from contextlib import AbstractContextManager, suppress
from typing import BinaryIO

from compiler.errors import CompileError
from compiler.request.job import CompileResult, Job
from compiler.system.locations import S3Uri
from compiler.system.stopping import Deadline
from compiler.unpack import handover

_MAX_METADATA_BYTES = 64 << 20
_NOT_AN_ARTIFACT = (OSError, EOFError, ValueError, LookupError, TypeError, RecursionError, tarfile.TarError, zlib.error)


def _open_earlier(job: Job, deadline: Deadline) -> AbstractContextManager[BinaryIO]:
    place = job.artifact
    if isinstance(place, S3Uri):
        from compiler.system import s3

        return s3.reading(place, deadline)
    return handover.open_shared(place, job.shared_folder or place.parent)


def _source_digests(packed: BinaryIO) -> list[str] | None:
    """Reads no more than an artifact's first entry, which is its metadata."""
    with gzip.open(packed) as stream:
        entry = tarfile.TarInfo.frombuf(stream.read(tarfile.BLOCKSIZE), "utf-8", "replace")
        if entry.name != "compiled.meta" or not 0 < entry.size <= _MAX_METADATA_BYTES:
            return None
        return sorted(json.loads(stream.read(entry.size))["Digests"]["Source"])


def replacement_notes(job: Job, result: CompileResult, deadline: Deadline) -> list[str]:
    """To be called just before the artifact is written. What cannot be read there is not remarked on."""
    earlier = None
    with suppress(CompileError, *_NOT_AN_ARTIFACT), _open_earlier(job, deadline) as packed:
        earlier = _source_digests(packed)
    if earlier is None or earlier == sorted(result.metadata["Digests"]["Source"]):
        return []
    return [f"{job.artifact} replaced the artifact of another model, or of another version of this one."]
