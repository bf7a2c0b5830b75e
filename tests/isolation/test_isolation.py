"""What code in the worker can reach. It stands in for the onnx package, and aims only at this test's own things."""

import ctypes
import json
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

from commands import library_that, neo
from compiler import compile_model
from compiler.isolation.installation import installed_paths
from graphs import classifier, tiny

LANDLOCK_VERSION = ctypes.CDLL(None).syscall(444, None, 0, 1)  # from the kernel itself, and not from the product
needs_landlock = pytest.mark.skipif(LANDLOCK_VERSION < 1, reason="needs Landlock")

PROBE = """
import errno, json, os, socket
from pathlib import Path

def allowed(action):
    try:
        exec(action)
    except OSError as error:
        assert error.errno in (errno.EACCES, errno.EPERM, errno.EXDEV), (action, error)
        return False
    return True

seen = [name for name, action in {actions!r}.items() if allowed(action)]
print("seen:", json.dumps([seen, dict(os.environ.items() if {environment} else ())]), flush=True)
os._exit(1)
"""
SECRETS = dict.fromkeys(("AWS_SECRET_ACCESS_KEY", "GITHUB_TOKEN", "DATABASE_URL", "NEO_API_KEY", "ANY_NAME"), "hush")


def probe(actions, environment=False):
    return PROBE.format(actions=actions, environment=environment)


def reached(done):
    """The names of the actions that were allowed, and the environment."""
    assert "seen:" in done.stdout + done.stderr, done.stderr
    names, environment = json.loads((done.stdout + done.stderr).partition("seen:")[2].splitlines()[0])
    return set(names), environment


@pytest.fixture
def outward():
    with (
        socket.create_server(("127.0.0.1", 0)) as tcp,
        socket.socket(socket.AF_UNIX) as unix,
        subprocess.Popen(["cat"], stdin=subprocess.PIPE) as neighbour,
    ):
        port = tcp.getsockname()[1]
        unix.bind(name := f"\0neo-test-{port}")
        unix.listen()
        yield {
            "tcp": f"socket.create_connection(('127.0.0.1', {port}))",
            "udp": "socket.socket(socket.AF_INET, socket.SOCK_DGRAM)",
            "unix": f"socket.socket(socket.AF_UNIX).connect({name!r})",
            "environ": f"open('/proc/{neighbour.pid}/environ')",
            "cmdline": f"open('/proc/{neighbour.pid}/cmdline')",
        }


@needs_landlock
def test_the_worker_has_no_credentials_and_no_network(outward, archive, tmp_path):
    unconfined = subprocess.run([sys.executable, "-c", probe(outward)], capture_output=True, text=True)
    assert reached(unconfined)[0] == set(outward)  # so the probe itself works

    environment = library_that(probe(outward, True), tmp_path / "lib") | SECRETS | {"TVM_NUM_THREADS": "1"}
    allowed, variables = reached(neo("compile", archive, "-o", tmp_path, "--debug", env=environment))
    assert "hush" not in variables.values() and variables["TVM_NUM_THREADS"] == "1"
    assert not allowed

    done = neo("compile", archive, "-o", tmp_path, "--debug", "--target", "deeplens", env=environment)
    assert reached(done)[0] == {"unix"}  # which GPU drivers need


@needs_landlock
def test_the_worker_has_only_its_jobs_files(archive, tmp_path):
    """The user's folder is also the working folder, and so on Python's path."""
    for name in ("secret", "lib/.env", "lib/notes.txt", "out/earlier", "dumps/earlier", "cache/entry", "zig/entry"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("hush")
    np.savez(samples := tmp_path / "x.npz", x=np.ones((1, 4)))
    secret, work = str(tmp_path / "secret"), "Path(os.environ['TMPDIR']).with_name('work')"
    granted = {
        "model": f"open({str(archive)!r})",
        "samples": f"open({str(samples)!r})",
        "temporary files": "os.mkdir('a'); open('a/b', 'w'); os.rename('a/b', 'c')",
        "work": f"open({work} / 'new', 'w')",
    }
    denied = {f"read {path}": f"open({str(path)!r})" for path in tmp_path.rglob("*") if path.is_file()}
    del denied[f"read {archive}"], denied[f"read {samples}"]
    folders = [tmp_path, *filter(Path.is_dir, tmp_path.iterdir())]
    denied |= {f"create in {folder}": f"open({str(folder / 'new')!r}, 'w')" for folder in folders}
    denied |= {
        "change the model": f"open({str(archive)!r}, 'a')",
        "change the installation": f"open({str(tmp_path / 'lib/onnx.py')!r}, 'a')",
        "remove": f"os.remove({secret!r})",
        "through a link": f"os.symlink({secret!r}, 'link'); open('link')",
        "through a hard link": f"os.link({secret!r}, 'hard')",
        "through /proc": f"open('/proc/self/root' + {secret!r})",
        "hand back a link": f"os.symlink({secret!r}, {work} / 'link')",
        "hand back a pipe": f"os.mkfifo({work} / 'pipe')",
        "move in a link": f"os.symlink({secret!r}, 'moved'); os.rename('moved', {work} / 'moved')",
        "move in a folder": f"os.mkdir('d'); os.symlink({secret!r}, 'd/link'); os.rename('d', {work} / 'job1')",
    }
    environment = library_that(probe(granted | denied), tmp_path / "lib")
    environment |= {"NEO_CACHE_DIR": str(tmp_path / "cache"), "ZIG_GLOBAL_CACHE_DIR": str(tmp_path / "zig")}
    options = ["-o", "out", "--dump-ir", "dumps", "--sample-inputs", samples, "--trust-model", "--debug"]
    assert reached(neo("compile", archive, *options, env=environment, cwd=tmp_path))[0] == set(granted)


@needs_landlock
def test_a_folders_links_bring_their_targets_and_nothing_beside_them(tmp_path):
    for name in ("blobs/model", "blobs/other", "far/inner", "further", "secret"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(name)
    (folder := tmp_path / "snapshot").mkdir()
    links = {"model.onnx": "../blobs/model", "variables": "../far", "variables/on": "../further", "up": ".."}
    for name, target in (links | {".hidden": "../secret", "loop": "loop"}).items():
        (folder / name).symlink_to(target)
    names = ["model.onnx", "variables/inner", "variables/on", "../blobs/other", "up/secret", ".hidden"]
    environment = library_that(probe({name: f"open({str(folder / name)!r})" for name in names}), tmp_path / "lib")
    assert reached(neo("compile", folder, "--debug", env=environment))[0] == set(names[:3])


@pytest.mark.parametrize("given", ["", "model.onnx"])
def test_a_hugging_face_cache(tmp_path, given):
    for name in ("blobs", "snapshot"):
        (tmp_path / name).mkdir()
    onnx.save(
        classifier(), tmp_path / "blobs/model.onnx", save_as_external_data=True, location="weights", size_threshold=0
    )
    for number, name in enumerate(("model.onnx", "weights")):
        (tmp_path / "blobs" / name).rename(tmp_path / f"blobs/{number}")
        (tmp_path / "snapshot" / name).symlink_to(f"../blobs/{number}")
    result = compile_model(tmp_path / "snapshot" / given, tmp_path)
    assert result.metadata["Verification"]["Mode"] == "native" and len(result.metadata["Digests"]["Source"]) == 2


def test_every_kind_of_python_installation_is_found(tmp_path, monkeypatch):
    wanted = [
        *("site/plain/data.bin", "site/plain-1.dist-info/METADATA", "store/linked/data.bin", "store/linked.libs/a.so"),
        *("store/linked-1.dist-info/METADATA", "flit/flat/data.bin", "project/src/edited/__init__.py"),
        *("project/src/edited/data.bin", "project/build/lib.so", "path/module.py", "path/space/inner/__init__.py"),
        *("path/package/__init__.py", "path/package/data.bin", "path/space/loose.py", "bundle.zip", "extra/lib.so"),
    ]
    unwanted = ["project/.env", "project/data/rows.csv", "path/key.pem", "path/.git/config", "flit/notes.txt"]
    for name in (*wanted, *unwanted):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    site = tmp_path / "site"
    for name in ("linked-1.dist-info", "edited-1.dist-info"):
        (site / name).mkdir()
    (site / "linked-1.dist-info/METADATA").symlink_to(tmp_path / "store/linked-1.dist-info/METADATA")
    (site / "flat").symlink_to(tmp_path / "flit/flat")
    origin = {"url": (tmp_path / "project").as_uri(), "dir_info": {"editable": True}}
    (site / "edited-1.dist-info/direct_url.json").write_text(json.dumps(origin))
    monkeypatch.setattr(sys, "path", [str(tmp_path / name) for name in ("site", "path", "bundle.zip", "absent")])
    monkeypatch.setenv("NEO_READABLE", str(tmp_path / "extra"))
    paths = installed_paths()
    assert [name for name in (*wanted, *unwanted) if any(map((tmp_path / name).is_relative_to, paths))] == wanted


def test_a_job_leaves_bytecode_that_it_could_not_write_itself(tmp_path):
    waiting = "import glob, helper, time\nwhile not glob.glob(helper.__cached__): time.sleep(0.01)\nraise SystemExit"
    environment = library_that(waiting, tmp_path / "lib") | {"PYTHONDONTWRITEBYTECODE": ""}
    (tmp_path / "lib/helper.py").write_text("VALUE = 1")
    onnx.save(tiny(), model := tmp_path / "model.onnx")
    assert neo("compile", model, "--timeout", "200", env=environment).returncode == 1
    assert list(tmp_path.glob("lib/__pycache__/helper.*.pyc"))


def test_linking_builds_nothing_that_an_earlier_job_built(compiled, tmp_path):
    watch = """
import glob, json, os, sys
def hook(event, arguments):
    if event == "open" and str(arguments[0]).endswith("check.npz"):
        built = glob.glob("linker/*/z/*")
        print("seen:", json.dumps([built, len(glob.glob("linker/*/o/*"))]), flush=True)
        os._exit(1)
if "compiler.isolation.worker" in sys.orig_argv:
    sys.addaudithook(hook)
"""
    onnx.save(tiny(), model := tmp_path / "model.onnx")
    done = neo("compile", model, "--debug", env=library_that(watch, tmp_path / "lib", "sitecustomize"))
    parsed, objects = reached(done)  # zig parses its own library only to build from it
    assert objects and not parsed
