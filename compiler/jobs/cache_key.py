"""A digest of everything that decides a job's artifact."""

from __future__ import annotations

import hashlib
import os
import sys
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import fields
from glob import glob
from pathlib import Path

from compiler.request.job import Job
from compiler.system.limits import MAX_UNPACKED_BYTES
from compiler.system.locations import local
from compiler.system.stopping import Deadline
from compiler.targets import Target, emulators, host_cpu, runs_here
from compiler.unpack.source_files import source_files
from compiler.version import code_digest, file_digest

_BY_CONTENT = ("model", "sample_inputs")
_NOT_IN_ARTIFACT = ("output_dir", "dump_ir", "limits", "gates", "report", "cache", "kms_key", "shared_folder")


def _installed() -> Iterator[str]:
    """Every distribution's name and version, since what our dependencies depend on matters too."""
    for folder in filter(os.path.isabs, sys.path):
        with suppress(OSError):
            yield from (name for name in os.listdir(folder) if name.endswith(".dist-info"))


def _means_of_checking(target: Target) -> Iterator[object]:
    """What `verify/runners.py` goes by, so that installing qemu or a driver brings a truer check."""
    yield host_cpu()
    for cpu in target.levels:
        yield runs_here(cpu) or emulators.emulator_command(cpu)
    if target.gpu:
        yield sorted(glob("/etc/OpenCL/vendors/*") + glob("/dev/nvidia*") + glob("/dev/dri/render*"))
        yield sorted(item for item in os.environ.items() if item[0].startswith(("OCL_", "POCL_", "CUDA_VISIBLE")))


class Sources:
    """The content of a model and its samples, read once for all its targets."""

    def __init__(self, job: Job, deadline: Deadline) -> None:
        """Raises OSError where the job cannot be cached. The worker says what is wrong with a file."""
        self._model, self._samples = local(job.model), job.samples_path
        self._stamps = self._look()
        files = [path for path, *_ in self._stamps]
        if not all(map(os.path.isfile, files)) or sum(size for _, size, *_ in self._stamps) > MAX_UNPACKED_BYTES:
            raise OSError("these are not plain files of a model's size")
        root = self._model if self._model.is_dir() else self._model.parent
        self._content = []
        for path in files:
            deadline.check("reading the model")
            role = {self._model: "/model", self._samples: "/samples"}.get(path) or str(path.relative_to(root))
            self._content.append((role, file_digest(path)))

    def _look(self) -> list[tuple[Path, int, int, int]]:
        files = [*(source_files(self._model) or [self._model]), *filter(None, [self._samples])]
        return [(path, (found := path.stat()).st_size, found.st_ino, found.st_ctime_ns) for path in files]

    def unchanged(self) -> bool:
        return self._look() == self._stamps

    def key(self, job: Job) -> str:
        names = [each.name for each in fields(job) if each.name not in (*_BY_CONTENT, *_NOT_IN_ARTIFACT)]
        settings = [(name, getattr(job, name)) for name in names]
        settings.append(("bound", job.error_bound))
        checking = list(_means_of_checking(job.target)) if job.verify else None
        software = (code_digest(), sys.version, sorted(set(_installed())))
        return hashlib.sha256(repr((self._content, settings, checking, software)).encode()).hexdigest()
