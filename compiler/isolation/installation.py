"""Where the software that a job runs is installed: the system's, Python's, emulators and GPU drivers."""

from __future__ import annotations

import json
import os
import re
import shlex
import shutil
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from glob import glob
from pathlib import Path
from urllib.parse import unquote, urlsplit

from compiler.version import PACKAGE_FOLDER

# Never a whole prefix: /usr/src often holds an application, and a project's folder may itself be its environment.
_PREFIX_PARTS = (
    *("bin", "sbin", "lib", "lib32", "lib64", "libexec", "include", "*-linux-*", "pyvenv.cfg"),
    *("etc/OpenCL", "share/pocl", "share/wine", "share/zoneinfo"),
)
_SYSTEM_PREFIXES = ("/", "/usr", "/usr/local")
_SYSTEM = (
    *("/usr/share", "/usr/local/share", "/nix/store", "/gnu/store", "/home/linuxbrew/.linuxbrew"),
    *("/etc/ld.so.*", "/etc/ld-musl-*", "/etc/localtime", "/etc/os-release", "/etc/*_version"),
    *("/usr/local/cuda*", "/opt/cuda", "/opt/nvidia", "/opt/rocm*", "/opt/amdgpu*", "/opt/intel", "/opt/wine*"),
    *("/etc/nvidia", "/etc/drirc", "/etc/wine", "/etc/fonts"),
)
_PATH_VARIABLES = (
    *("NEO_READABLE", "LD_LIBRARY_PATH", "LD_PRELOAD", "PYTHONPYCACHEPREFIX", "TVM_LIBRARY_PATH", "ZIG_LIB_DIR"),
    *("QEMU_LD_PREFIX", "OCL_ICD_VENDORS", "WINEDLLPATH"),
)
_STANDARD_LIBRARY = Path(os.__file__).parent
_MODULES = ("*.py", "*.pyc", "*.so", "*.egg-info", "*.libs", "__pycache__")


def _matches(folder: str | Path, *patterns: str) -> list[Path]:
    """As a shell would find them: without hidden names, and nothing from a folder that cannot be read."""
    return [Path(folder, name) for pattern in patterns for name in glob(pattern, root_dir=folder)]


def _absolute(names: Iterable[str]) -> list[Path]:
    return [Path(name) for name in names if os.path.isabs(name)]


def _listed_in(variable: str) -> list[Path]:
    return _absolute(os.environ.get(variable, "").split(os.pathsep))


def _paths_named_in(files: Iterable[Path]) -> Iterator[Path]:
    for file in files:
        with suppress(OSError, ValueError):
            yield from _absolute(line.strip() for line in file.read_text().splitlines())


def _modules_in(folder: Path, namespaces: bool) -> list[Path]:
    """What can be imported from a folder that may hold anything else, such as a script's or a project's."""
    packages = _matches(folder, "*/__init__.py", *(["*/*/__init__.py"] if namespaces else []))
    modules = _matches(folder, *_MODULES, *(["*/*.py"] if namespaces else []))
    found = [*modules, *(marker.parent for marker in packages)]
    return [*found, *(Path(os.path.realpath(marker)).parent for marker in packages if marker.is_symlink())]


def _editable_project(distribution: Path) -> Path | None:
    """The source folder of a distribution that was installed with `pip install -e`."""
    with suppress(OSError, ValueError, LookupError, TypeError):
        origin = json.loads((distribution / "direct_url.json").read_bytes())
        if origin["dir_info"]["editable"]:
            return Path(unquote(urlsplit(origin["url"]).path))
    return None


def _importable_from(entry: Path) -> Iterator[Path]:
    """The files behind one entry of `sys.path`."""
    distributions = _matches(entry, "*.dist-info")
    if not distributions:
        yield from [entry] if os.path.isfile(entry) else _modules_in(entry, namespaces=not _is_working_folder(entry))
        return
    yield entry
    yield from filter(os.path.islink, _matches(entry, "*"))
    for distribution in distributions:
        if os.path.islink(metadata := distribution / "METADATA"):  # installed as links into a store, as uv can
            yield Path(os.path.realpath(metadata)).parent.parent
        if project := _editable_project(distribution):
            yield from _modules_in(project, namespaces=True)
            yield from _matches(project, "build")  # its native libraries


def _is_working_folder(folder: Path) -> bool:
    with suppress(OSError):
        return folder.samefile(".")
    return False


def _emulators() -> Iterator[Path]:
    for folder in _listed_in("PATH"):
        yield from _matches(folder, "qemu-*")
    with suppress(ValueError):  # verification says what is wrong with the command
        for word in shlex.split(os.environ.get("NEO_WINE", "")):
            yield from _absolute([shutil.which(word) or ""])


def _opencl_drivers() -> Iterator[Path]:
    vendors = [Path("/etc/OpenCL/vendors"), Path(sys.prefix, "etc/OpenCL/vendors"), *_listed_in("OCL_ICD_VENDORS")]
    for place in vendors:
        if re.search(r"\.so(\.|$)", place.name):
            yield place
        else:
            yield from _paths_named_in([place] if place.suffix == ".icd" else _matches(place, "*.icd"))
    yield from _listed_in("OCL_ICD_FILENAMES")


def _candidates() -> Iterator[Path]:
    programs = {Path(os.path.realpath(path)) for path in (Path(sys.executable), *_emulators(), *_opencl_drivers())}
    yield from programs
    prefixes = {*_SYSTEM_PREFIXES, sys.prefix, sys.exec_prefix, sys.base_prefix, sys.base_exec_prefix}
    for prefix in prefixes | {str(program.parent.parent) for program in programs}:
        yield from _matches(prefix, *_PREFIX_PARTS)
    yield from _matches("/", *_SYSTEM)
    yield from _paths_named_in(_matches("/etc", "ld.so.conf", "ld.so.conf.d/*.conf"))
    for variable in _PATH_VARIABLES:
        yield from _listed_in(variable)
    yield PACKAGE_FOLDER
    for entry in _absolute(sys.path):
        if entry.is_relative_to(_STANDARD_LIBRARY) and entry.name != "site-packages":
            yield entry
        else:
            yield from _importable_from(entry)


def installed_paths() -> list[Path]:
    """The real paths of the files and folders that hold this process's software. None lies within another."""
    kept: list[Path] = []
    for path in sorted({Path(os.path.realpath(path)) for path in set(_candidates())}):
        if not (kept and path.is_relative_to(kept[-1])):
            kept.append(path)
    return kept
