"""libdlr.so, as C programs and the `dlr` package use it."""

import ctypes
import importlib.util
import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

from commands import python, unpack
from compiler.targets import find_target, host_cpu
from compiler.targets.emulators import qemu_command
from compiler.toolchain.zig import RUNTIME_SOURCES, run_cc
from graphs import classifier, compile_here, reference

HERE = Path(__file__).parent


@pytest.fixture(scope="module")
def folder(compiled, tmp_path_factory):
    return unpack(compiled.artifact, tmp_path_factory.mktemp("unpacked") / "model")


@pytest.fixture(scope="module")
def example(folder):
    """The program in the docs, built by the command in the docs."""
    if not shutil.which("cc"):
        pytest.skip("needs a C compiler")
    page = (HERE.parents[1] / "docs/c-api.md").read_text()
    source, commands = (re.search(f"```{kind}\n(.*?)```", page, re.DOTALL)[1] for kind in ("c", "sh"))
    (folder.parent / "example.c").write_text(source)
    done = subprocess.run(["sh", "-ec", commands], cwd=folder.parent, capture_output=True, text=True, check=True)
    return folder.parent / "example", done.stdout


def scores(batch):
    return reference(classifier(), {"image": np.ones((batch, 3, 12, 12), np.float32)})[0]


def test_the_example_in_the_docs(example):
    np.testing.assert_allclose(np.float32(example[1].split()), scores(1)[0], rtol=1e-4)


def test_a_cpu_that_lacks_an_instruction_set_gets_an_error(example, tmp_path):
    if not (qemu := qemu_command(find_target("LINUX_X86_64").cpu)) or host_cpu().architecture.name != "x86_64":
        pytest.skip("needs qemu-user on x86-64")
    artifact, _ = compile_here(classifier(), tmp_path, "ml_c4", verify=False)
    done = subprocess.run([*qemu, example[0], artifact], capture_output=True, text=True)
    assert done.returncode == 1 and re.search("compiled for ml_c4, but this CPU lacks.*avx2", done.stderr)


def test_the_dlr_package(folder, tmp_path):
    package = shutil.copytree(Path(importlib.util.find_spec("dlr").origin).parent, tmp_path / "dlr")
    (package / "counter/ccm_config.json").write_text('{"enable_phone_home": false}')
    code = """if True:
        import json, sys, numpy as np
        sys.path.insert(0, sys.argv[2])
        import dlr
        model = dlr.DLRModel(sys.argv[1])
        runs = [model.run({"image": np.ones((n, 3, 12, 12), "f4")})[0].tolist() for n in (1, 4)]
        print(json.dumps([model.get_input_names(), model.get_output_names(), runs]))
    """
    inputs, outputs, runs = json.loads(python(code, folder, tmp_path).splitlines()[-1])
    assert (inputs, outputs) == (["image"], ["scores:0", "features:0"])
    for batch, result in zip((1, 4), runs, strict=True):
        np.testing.assert_allclose(result, scores(batch), rtol=1e-4)


def test_every_declared_function_is_exported_and_takes_a_null_handle(folder):
    library = ctypes.CDLL(str(folder / "libdlr.so"))
    declared = re.findall(r"^DLR_DLL .*?(\w+)\((DLRModelHandle)?", (folder / "dlr.h").read_text(), re.MULTILINE)
    assert len(declared) > 35
    for name, takes_handle in declared:
        function = getattr(library, name)
        if takes_handle:
            status = function(ctypes.byref(ctypes.c_void_p()), *[None] * 4)
            assert status == (0 if name == "DeleteDLRModel" else -1), name


def test_the_libraries_need_only_an_old_libc(folder):
    if not shutil.which("readelf"):
        pytest.skip("needs binutils")
    for name in ("libdlr.so", "compiled.so"):
        image = (folder / name).read_bytes()
        dynamic = subprocess.run(["readelf", "-d", folder / name], capture_output=True, check=True).stdout
        needed = set(re.findall(rb"\(NEEDED\).*\[(lib.+?)\.so", dynamic))
        assert needed <= {b"libc", b"libm", b"libdl", b"libpthread", b"librt"} and (needed or name == "compiled.so")
        assert max(map(int, re.findall(rb"GLIBC_2\.(\d+)", image)), default=0) <= 17


@pytest.fixture(scope="module")
def probe(tmp_path_factory):
    """The runtime, in a program that counts its allocations, and finds /proc and /sys in the current folder."""
    program = tmp_path_factory.mktemp("probe") / "probe"
    sources = [HERE / "runtime_probe.c", *sorted(RUNTIME_SOURCES.glob("*.c"))]
    counted = [f"-D{name}=counted_{name}" for name in ("malloc", "calloc", "realloc", "mmap")]
    run_cc(host_cpu(), ['-DNEO_SYSTEM_ROOT="."', *counted, "-O1", "-pthread", *sources, "-ldl"], program)

    def run(artifact, root):
        done = subprocess.run([program, artifact], cwd=root, capture_output=True, text=True, check=True)
        return json.loads(done.stdout)

    return run


def test_no_allocation_once_shapes_repeat(probe, folder, tmp_path):
    counts = probe(folder, tmp_path)
    assert counts["first"] > 0 and counts["again"] == 0


@pytest.mark.parametrize(
    ("files", "limit"),
    [
        ({"proc/self/cgroup": "0::/\n", "sys/fs/cgroup/cpu.max": "max 100000\n"}, None),
        ({"proc/self/cgroup": "0::/\n", "sys/fs/cgroup/cpu.max": "50000 100000\n"}, 1),
        ({"proc/self/cgroup": "0::/pod/box\n", "sys/fs/cgroup/pod/cpu.max": "100000 100000\n"}, 1),
        (
            {
                "proc/self/cgroup": "4:cpu,cpuacct:/docker/abc\n",
                "sys/fs/cgroup/cpu/cpu.cfs_quota_us": "100000\n",
                "sys/fs/cgroup/cpu/cpu.cfs_period_us": "100000\n",
            },
            1,
        ),
    ],
)
def test_cgroup_quotas(probe, folder, tmp_path, files, limit):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert probe(folder, tmp_path)["threads"] == (limit or len(os.sched_getaffinity(0)))
