"""Running the command as a user does, and making the files that it reads."""

import io
import os
import shutil
import subprocess
import sys
import tarfile
import time
from contextlib import suppress

import psutil
import pytest

COMMAND = [sys.executable, "-m", "compiler"]


def neo(*arguments, env=None, cwd=None, under=()):
    environment = os.environ | (env or {})
    command = [*under, *COMMAND, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, env=environment, cwd=cwd, timeout=900)


def with_disk(folder, options, script='exec "$@"'):
    """The start of a command that sees a new, private file system at `folder`. In `script`, $0 is that folder."""
    if not shutil.which("unshare") or subprocess.run(["unshare", "-Urm", "true"], capture_output=True).returncode:
        pytest.skip("needs user and mount namespaces")
    folder.mkdir(exist_ok=True)
    return ["unshare", "-Urm", "sh", "-c", f'mount -t tmpfs -o {options} none "$0" && {{ {script}; }}', str(folder)]


def library_that(code, folder, name="onnx"):
    """An environment in which the worker runs `code` where it would import that library."""
    folder.mkdir(exist_ok=True)
    (folder / f"{name}.py").write_text(code)
    return {"PYTHONPATH": os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")]))}


def processes_under(temp):
    """The live processes of jobs whose TMPDIR is `temp`."""
    found = []
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            if process.environ().get("TMPDIR", "").startswith(f"{temp}/"):
                found.append(process)
    return found


def assert_nothing_left(temp):
    assert not processes_under(temp) and not os.listdir(temp)


def python(code, *arguments, env=None):
    """Runs code in a new interpreter, and returns what it printed."""
    command = [sys.executable, "-c", code, *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | (env or {}), timeout=300)
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


def link(target, kind=tarfile.SYMTYPE):
    entry = tarfile.TarInfo()
    entry.type, entry.linkname = kind, target
    return entry


def pack(path, files, mode="w:gz"):
    """`files` maps names to bytes, or to a `link`."""
    with tarfile.open(path, mode) as tar:
        for name, content in files.items():
            if isinstance(content, bytes):
                entry = tarfile.TarInfo(name)
                entry.size = len(content)
                tar.addfile(entry, io.BytesIO(content))
            else:
                tar.addfile(content.replace(name=name))
    return path


def unpack(archive, folder):
    with tarfile.open(archive) as tar:
        tar.extractall(folder, filter="data")
    return folder


def wait_for(condition, seconds=120, pause=0.01):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(pause)
    return result
