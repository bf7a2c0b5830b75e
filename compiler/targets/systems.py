"""Architectures, each under one operating system: what the linker and LLVM call them, and how they run here."""

from __future__ import annotations

from dataclasses import dataclass

_RUNTIME_NAMES = {"Windows": "dlr.dll", "Darwin": "libdlr.dylib"}
_SOFT = (("mfloat-abi", "soft"),)


@dataclass(frozen=True)
class Architecture:
    name: str
    system: str  # as Python's `platform.system()` spells it
    llvm_triple: str  # in full, since TVM does not normalise it, and LLVM then misreads the ABI
    zig_triple: str
    qemu: str | None = None  # the emulator's suffix
    loader: str | None = None  # where Debian's package of the C library puts its dynamic loader
    llvm_settings: tuple[tuple[str, str], ...] = ()

    @property
    def runtime_name(self) -> str:
        return _RUNTIME_NAMES.get(self.system, "libdlr.so")

    @property
    def self_test_name(self) -> str | None:
        """An Android app cannot run a program of its own, so there it calls the runtime."""
        return {"Windows": "self_test.exe", "Android": None}.get(self.system, "self_test")

    @property
    def zig_cpu(self) -> str:
        """For the runtime, which must load on any CPU in order to say what that one lacks."""
        return {"armv7": "baseline-neon-d32", "aarch64": "baseline+fix_cortex_a53_835769"}.get(self.name, "baseline")

    @property
    def is_musl(self) -> bool:
        return self.zig_triple.endswith("musl")

    def __str__(self) -> str:
        abi = {"gnueabi": " soft-float", "musl": " musl"}.get(self.llvm_triple.rpartition("-")[2], "")
        return f"{self.system.replace('Darwin', 'macOS')} {self.name}{abi}"


def _linux(name: str, llvm: str, zig: str, qemu: str, loader: str, abi: str = "gnu") -> Architecture:
    settings = {"gnueabi": _SOFT, "gnu": (("mabi", "lp64d"),) if name == "riscv64" else ()}.get(abi, ())
    return Architecture(name, "Linux", f"{llvm}-unknown-linux-{abi}", zig, qemu, loader, settings)


def _android(name: str, llvm: str, zig: str, abi: str = "android") -> Architecture:
    triples = f"{llvm}-unknown-linux-{abi}21", f"{zig}-linux-{abi}.21"
    return Architecture(name, "Android", *triples, llvm_settings=_SOFT if name == "armv7" else ())


X86_64 = _linux("x86_64", "x86_64", "x86_64-linux-gnu.2.17", "x86_64", "x86_64-linux-gnu/lib/ld-linux-x86-64.so.2")
X86 = _linux("x86", "i686", "x86-linux-gnu.2.17", "i386", "i686-linux-gnu/lib/ld-linux.so.2")
AARCH64 = _linux(
    "aarch64", "aarch64", "aarch64-linux-gnu.2.17", "aarch64", "aarch64-linux-gnu/lib/ld-linux-aarch64.so.1"
)
ARMHF = _linux(
    "armv7", "armv7a", "arm-linux-gnueabihf.2.17", "arm", "arm-linux-gnueabihf/lib/ld-linux-armhf.so.3", "gnueabihf"
)
ARMEL = _linux("armv7", "armv7a", "arm-linux-gnueabi.2.17", "arm", "arm-linux-gnueabi/lib/ld-linux.so.3", "gnueabi")
RISCV64 = _linux(
    "riscv64", "riscv64", "riscv64-linux-gnu.2.27", "riscv64", "riscv64-linux-gnu/lib/ld-linux-riscv64-lp64d.so.1"
)
X86_64_MUSL = _linux("x86_64", "x86_64", "x86_64-linux-musl", "x86_64", "lib/x86_64-linux-musl/libc.so", "musl")
AARCH64_MUSL = _linux("aarch64", "aarch64", "aarch64-linux-musl", "aarch64", "lib/aarch64-linux-musl/libc.so", "musl")

WINDOWS_X86_64 = Architecture("x86_64", "Windows", "x86_64-w64-windows-gnu", "x86_64-windows-gnu")
WINDOWS_X86 = Architecture("x86", "Windows", "i686-w64-windows-gnu", "x86-windows-gnu")
MACOS_ARM64 = Architecture("aarch64", "Darwin", "arm64-apple-macosx13.0", "aarch64-macos.13.0")

ANDROID_X86_64 = _android("x86_64", "x86_64", "x86_64")
ANDROID_X86 = _android("x86", "i686", "x86")
ANDROID_ARM64 = _android("aarch64", "aarch64", "aarch64")
ANDROID_ARM = _android("armv7", "armv7a", "arm", "androideabi")
