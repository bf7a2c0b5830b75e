"""Which files the worker may use: its job's, the installation, and its scratch folder."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from glob import glob
from itertools import chain
from pathlib import Path

from compiler.errors import InputError
from compiler.isolation.landlock import ALL_RIGHTS, Rights, Rule
from compiler.request.job import Job
from compiler.system.locations import local
from compiler.system.scratch import Scratch
from compiler.unpack.source_files import link_targets, source_files

_READ = Rights.READ_FILE | Rights.READ_DIR
_RUN = _READ | Rights.EXECUTE
_READ_WRITE = _READ | Rights.WRITE_FILE | Rights.TRUNCATE
_TEMPORARY = ALL_RIGHTS & ~(Rights.MAKE_CHAR | Rights.MAKE_BLOCK)
# Our unconfined side opens files in the work folder, so none may be a link or a pipe. Nor may a folder of them be moved
# in, which Landlock refuses if it would gain a right. Hence MAKE_BLOCK, which is of no use without a capability.
_WORK = ALL_RIGHTS & ~(Rights.MAKE_SYM | Rights.MAKE_FIFO | Rights.MAKE_CHAR)

_MACHINE_FACTS = (
    *("/proc/self", "/proc/cpuinfo", "/proc/meminfo", "/proc/stat", "/proc/filesystems", "/proc/sys/vm"),
    *("/sys/devices", "/sys/bus", "/sys/fs/cgroup", "/sys/kernel/mm"),
)
_PLAIN_DEVICES = ("/dev/null", "/dev/zero", "/dev/random", "/dev/urandom")
_GPU_FACTS = ("/proc/[a-z]*", "/sys")  # all but other processes
_GPU_DEVICES = (
    *("/dev/nvidia*", "/dev/nvhost*", "/dev/nvmap", "/dev/nvgpu", "/dev/nvsciipc", "/dev/host1x*", "/dev/dxg"),
    *("/dev/dri", "/dev/kfd", "/dev/mali*", "/dev/galcore", "/dev/kgsl*", "/dev/dma_heap"),
    "/proc/self/task",  # CUDA names its threads there
)


@dataclass(frozen=True)
class Access:
    """What a worker's jobs need, beyond the installation and the scratch folder."""

    model: Path
    samples: Path | None = None
    gpu: bool = False
    wine: bool = False

    @staticmethod
    def of(jobs: Sequence[Job]) -> Access:
        """For jobs that share their model and samples, which have been fetched."""
        windows = any(job.target.cpu.architecture.system == "Windows" for job in jobs)
        return Access(
            model=local(jobs[0].model),
            samples=jobs[0].samples_path,
            gpu=any(job.target.gpu for job in jobs),
            wine=windows and bool(os.environ.get("NEO_WINE")),
        )


def _rules(paths: Iterable[str | Path], rights: Rights) -> list[Rule]:
    return [Rule(Path(path), rights) for path in paths]


def _model_rules(model: Path) -> Iterator[Rule]:
    yield Rule(model, _READ)
    with suppress(OSError, InputError):  # the unpack stage says what is wrong with the files
        files = source_files(model)
        if model.is_dir():
            root = model.resolve()
            yield from _rules(link_targets(model), _READ)
            yield from _rules((path for path in files if not path.resolve().is_relative_to(root)), Rights.READ_FILE)
            return
        yield from _rules(files, Rights.READ_FILE)
        # Their names are found by listing: MXNet's weights beside the symbol, and a SavedModel's in its subfolders.
        listed = {path.parent for path in files if path.parent != model.parent or path.suffix == ".params"}
        yield from _rules(listed, Rights.READ_DIR)


def _wine_rules() -> list[Rule]:
    prefix = Path(os.environ.setdefault("WINEPREFIX", os.path.expanduser("~/.wine")))
    server = Path(f"/tmp/.wine-{os.getuid()}")
    for folder in (prefix, server):
        with suppress(OSError):  # wine will say so
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    return [*_rules([prefix, server], _TEMPORARY), *_rules(["/proc", "/sys"], _READ)]  # its server reads its clients


def file_rules(access: Access, scratch: Scratch, installed: Sequence[Path]) -> Iterator[Rule]:
    yield Rule(scratch.work, _WORK)
    yield Rule(scratch.temporary, _TEMPORARY)
    yield from _rules(_MACHINE_FACTS, _READ)
    yield from _rules(_PLAIN_DEVICES, _READ_WRITE)
    if access.gpu:
        yield from _rules(chain(*map(glob, _GPU_FACTS)), _READ)
        yield from _rules(chain(*map(glob, _GPU_DEVICES)), _READ_WRITE)
    if access.wine:
        yield from _wine_rules()
    if access.samples:
        yield Rule(access.samples, Rights.READ_FILE)
    yield from _model_rules(access.model)
    yield from _rules(installed, _RUN)
    yield from _rules(filter(os.path.isabs, sys.path), Rights.READ_DIR)  # an import lists the folder
