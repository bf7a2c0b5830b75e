"""What this machine's CPU can run."""

from __future__ import annotations

import os
import platform
from dataclasses import replace
from functools import cache
from pathlib import Path

from compiler.errors import InputError
from compiler.targets.cpus import AVX512_BF16, AVX512_VNNI, FAMILIES, KIB, ZEN4, ZEN5, ZEN_CORE, Cpu

_COOPER_LAKE_MODEL = "85"
_AMD_FAMILIES = {"25": ZEN4, "26": ZEN5}
_KERNEL_SPELLING = {
    "sse3": "pni",
    "sse4.1": "sse4_1",
    "sse4.2": "sse4_2",
    "lzcnt": "abm",
    "avx512vnni": "avx512_vnni",
    "avx512bf16": "avx512_bf16",
    "dotprod": "asimddp",
    "avxvnni": "avx_vnni",
    "amx-int8": "amx_int8",
    "amx-bf16": "amx_bf16",
}


@cache
def _described(*keys: str) -> str:
    try:
        lines = Path("/proc/cpuinfo").read_text().splitlines()
    except OSError:
        return ""
    return next((line.partition(":")[2].strip() for line in lines if line.startswith(keys)), "")


def _flags() -> frozenset[str]:
    is_amd = _described("vendor_id") == "AuthenticAMD"
    return frozenset(_described("flags", "Features").split() + [ZEN_CORE] * is_amd)


def usable_threads() -> int:
    """For the compiler's own work. More would gain little, and each takes memory."""
    return min(len(os.sched_getaffinity(0)), 8)


def has_features(cpu: Cpu) -> bool:
    return all(_KERNEL_SPELLING.get(feature, feature) in _flags() for feature in cpu.features)


def runs_here(cpu: Cpu) -> bool:
    architecture = cpu.architecture
    same_system = (architecture.system, architecture.name) == (platform.system(), platform.machine())
    return same_system and architecture.system == "Linux" and not architecture.is_musl and has_features(cpu)


def _cache_bytes(level: int, default: int) -> int:
    for folder in sorted(Path("/sys/devices/system/cpu/cpu0/cache").glob("index*")):
        try:
            found_level, kind, size = ((folder / name).read_text().strip() for name in ("level", "type", "size"))
            if int(found_level) == level and kind != "Instruction":
                return int(size.removesuffix("K")) * KIB or default
        except (OSError, ValueError):
            break
    return default


def _for_this_core(cpu: Cpu) -> Cpu:
    """Of Intel's cores, only Cooper Lake gains from vdpbf16ps. Later ones list it even where AMX is hidden."""
    if cpu != AVX512_BF16:
        return cpu
    if _described("vendor_id") == "GenuineIntel":
        return cpu if _described("model\t") == _COOPER_LAKE_MODEL else AVX512_VNNI
    return _AMD_FAMILIES.get(_described("cpu family"), cpu)


@cache
def host_cpu() -> Cpu:
    """The best row that runs here, with this machine's own cache sizes."""
    for cpu in map(_for_this_core, FAMILIES.get(platform.machine(), ())):
        if runs_here(cpu):
            return replace(cpu, l1_bytes=_cache_bytes(1, cpu.l1_bytes), l2_bytes=_cache_bytes(2, cpu.l2_bytes))
    raise InputError(
        f"This machine ({platform.system()} on {platform.machine()}) cannot run artifacts, so it cannot verify them. "
        "Compile on x86-64 or AArch64 Linux."
    )
