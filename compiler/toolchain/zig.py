"""Compiles C and links for any target, with the `ziglang` package."""

from __future__ import annotations

import hashlib
import io
import os
import subprocess
import tempfile
import zipfile
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

import ziglang

from compiler.errors import CompileError
from compiler.targets import Cpu
from compiler.version import PACKAGE_FOLDER

RUNTIME_SOURCES = PACKAGE_FOLDER / "runtime" / "c"
_DRIVER_HEADERS = PACKAGE_FOLDER / "codegen"
_ERRATUM_OPTIONS = Path(__file__).with_name("cortex_a53.rsp")
_SELF_TEST_SOURCE = Path(__file__).with_name("self_test_program.c")
_ZIG = Path(ziglang.__file__).with_name("zig")
_ANDROID_PARTS = ("libc", "libm", "libdl", "crtbegin_so", "crtend_so")
_KERNEL_HEADERS = {"x86_64": "x86", "armv7": "arm"}
_TRIVIAL_PROGRAM = "int main(void) { return 0; }\n"
_CACHE_PARTS = ("h", "b", "o")  # manifests first, since zig writes one only when what it describes is whole


def _shared_cache(triple: str) -> Path | None:
    """Zig builds its C library stubs once per target, which takes up to a minute, so keep them if we can."""
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    chosen = Path(os.environ.get("ZIG_GLOBAL_CACHE_DIR") or Path(home, "zig"))
    for root in (chosen, Path(tempfile.gettempdir(), f"neo-compile-zig-{os.getuid()}")):
        with suppress(OSError):
            root.mkdir(mode=0o700, parents=True, exist_ok=True)
            if os.access(root, os.W_OK) and (root == chosen or root.stat().st_uid == os.getuid()):
                folder = root / f"neo-compile-{triple}"  # one for each target, so that a job copies only its own
                folder.mkdir(exist_ok=True)
                with suppress(OSError):  # zig's parsed sources are large, and the same for every target
                    (root / "z").mkdir(exist_ok=True)
                    (folder / "z").symlink_to("../z")
                return folder
    return None


cache_folder: Callable[[str], Path | None] = _shared_cache  # by triple; a confined process substitutes its own


def _run_zig(cpu: Cpu, arguments: Sequence[str | Path], beside: Path, one_off: bool, **settings: str) -> None:
    """`one_off` keeps objects that will not recur out of the cache."""
    triple = cpu.architecture.zig_triple
    with tempfile.TemporaryDirectory(dir=beside) as private:
        kept = str(cache_folder(triple) or private)
        settings |= {"ZIG_GLOBAL_CACHE_DIR": kept, "ZIG_LOCAL_CACHE_DIR": private if one_off else kept}
        done = subprocess.run([_ZIG, *arguments], env=os.environ | settings, capture_output=True, text=True)
    if done.returncode:
        error = CompileError(f"The linker failed for {triple}: {done.stderr.strip()[-500:]}")
        error.details = done.stderr
        raise error


def _erratum_flags(cpu: Cpu) -> list[str]:
    """zig refuses lld's option for Cortex-A53's erratum 843419, so it goes in a response file, which lld expands."""
    architecture = cpu.architecture
    may_be_a53 = architecture.name == "aarch64" and architecture.system != "Darwin"
    return ["-Xlinker", "-u", "-Xlinker", f"@{_ERRATUM_OPTIONS}"] if may_be_a53 else []


def run_cc(cpu: Cpu, arguments: Sequence[str | Path], output: Path, one_off: bool = False, **settings: str) -> None:
    """Builds for the architecture's baseline CPU."""
    baseline = ["-target", cpu.architecture.zig_triple, f"-mcpu={cpu.architecture.zig_cpu}"]
    command: list[str | Path] = [
        "cc",
        *baseline,
        *_erratum_flags(cpu),
        "-std=gnu11",
        "-s",
        f"-I{RUNTIME_SOURCES}",
        *arguments,
        "-o",
        output,
    ]
    _run_zig(cpu, command, output.parent, one_off, **settings)


def _write_android_libc(cpu: Cpu, folder: Path) -> Path:
    """Zig has no C library for Android, so describe to it one made of the kernel's headers and our stubs."""
    for name in _ANDROID_PARTS:
        stub = folder / f"{name}.o"
        run_cc(cpu, ["-c", "-O1", "-w", "-ffreestanding", f"-DNEO_{name}", RUNTIME_SOURCES / "android/stubs.c"], stub)
        if name.startswith("lib"):
            _run_zig(cpu, ["ld.lld", "-shared", f"-soname={name}.so", stub, "-o", folder / f"{name}.so"], folder, True)
    headers = _ZIG.parent / "lib/libc/include"
    family = _KERNEL_HEADERS.get(cpu.architecture.name, cpu.architecture.name)
    places = {"include_dir": headers / f"{family}-linux-any", "sys_include_dir": headers / "any-linux-any"}
    for key in ("crt_dir", "cc_dir", "gcc_dir", "msvc_lib_dir", "kernel32_lib_dir", "darwin_sdk_dir"):
        places[key] = folder
    (folder / "libc.txt").write_text("".join(f"{key}={place}\n" for key, place in places.items()))
    return folder / "libc.txt"


def _link_library(cpu: Cpu, flags: Sequence[str], files: Sequence[Path], output: Path, is_model: bool) -> None:
    system = cpu.architecture.system
    # nodelete: a host that calls dlclose must not unmap code that the pool's threads are still in.
    binding = ["-Wl,-Bsymbolic"] if is_model else ["-Wl,-z,nodelete", f"-Wl,-soname,{output.name}"]
    own_flags = {
        "Linux": ["-Wl,-z,defs", *binding, "-pthread", "-ldl", "-lm"],
        "Android": ["-Wl,-z,defs", *binding, "-ffreestanding", "-fno-stack-protector", "-Wl,-z,max-page-size=16384"],
        "Darwin": [f"-Wl,-install_name,@rpath/{output.name}"],
        "Windows": [],
    }
    arguments: list[str | Path] = ["-shared", "-fPIC", "-fvisibility=hidden", *flags, *files, *own_flags[system]]
    if system != "Android":
        run_cc(cpu, arguments, output, one_off=is_model)
        return
    with tempfile.TemporaryDirectory(dir=output.parent) as folder:
        run_cc(cpu, arguments, output, one_off=True, ZIG_LIBC=str(_write_android_libc(cpu, Path(folder))))


def android_library_name(digest: bytes) -> str:
    """Android installs only libraries with such names, and older versions know a library by its name alone."""
    return f"libneo_{digest[:8].hex()}.so"


def link_model(cpu: Cpu, driver: Path, kernels: Sequence[Path], digest: bytes, output: Path) -> None:
    define = f"-DNEO_DIGEST={','.join(map(str, digest))}"
    # The driver is straight-line code that runs once per call; optimising it would only cost time.
    flags = ["-O0", "-fno-sanitize=undefined", "-fno-stack-protector", f"-I{_DRIVER_HEADERS}", define]
    if cpu.architecture.system == "Android":
        flags.append(f"-Wl,-soname,{android_library_name(digest)}")
    _link_library(cpu, flags, [driver, *kernels], output, is_model=True)


def link_runtime(cpu: Cpu, output: Path) -> None:
    _link_library(cpu, ["-O2", "-DNEO_BUILDING_RUNTIME"], sorted(RUNTIME_SOURCES.glob("*.c")), output, is_model=False)


def link_self_test(cpu: Cpu, output: Path) -> None:
    """It opens the runtime by name, so that it is the same for every artifact, and comes from the cache."""
    architecture = cpu.architecture
    libraries = ["-dynamic", "-ldl"] if architecture.system == "Linux" else []
    run_cc(cpu, ["-O1", f'-DNEO_RUNTIME_NAME="{architecture.runtime_name}"', _SELF_TEST_SOURCE, *libraries], output)


def _fill_cache(cpu: Cpu, cache: Path) -> None:
    """Links one of each thing that a job links, unless that has been done for these sources."""
    sources = sorted([_ZIG, Path(__file__), _SELF_TEST_SOURCE, *RUNTIME_SOURCES.rglob("*.[ch]")])
    versions = [(path, path.stat().st_size, path.stat().st_mtime) for path in sources]
    stamp = cache / f"filled-{hashlib.sha256(repr(versions).encode()).hexdigest()}"
    if stamp.exists():
        return
    with tempfile.TemporaryDirectory(dir=cache) as folder:
        program = Path(folder, "program.c")
        program.write_text(_TRIVIAL_PROGRAM)
        runtime = Path(folder, cpu.architecture.runtime_name)
        link_runtime(cpu, runtime)
        link_model(cpu, program, [], b"\0", Path(folder, "compiled.so"))
        if name := cpu.architecture.self_test_name:
            link_self_test(cpu, Path(folder, name))
        if cpu.architecture.system in ("Linux", "Windows"):  # an emulator runs a program
            run_cc(cpu, ["-O1", program, runtime], Path(folder, "program.exe"), one_off=True)
    stamp.touch()


def packed_cache(cpu: Cpu) -> bytes:
    """The shared cache for this CPU's architecture, filled, as a zip file. Empty where there can be no such cache."""
    cache = _shared_cache(cpu.architecture.zig_triple)
    if cache is None:
        return b""
    _fill_cache(cpu, cache)
    packed = io.BytesIO()
    with zipfile.ZipFile(packed, "w") as bundle:
        for part in _CACHE_PARTS:
            for path in (cache / part).rglob("*"):
                with suppress(IsADirectoryError, FileNotFoundError):  # another job may be filling it too
                    bundle.writestr(str(path.relative_to(cache)), path.read_bytes())
    return packed.getvalue()
