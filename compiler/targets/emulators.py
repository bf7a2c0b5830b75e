"""Chooses the program that can run another system's code here: qemu-user for a CPU, or wine for Windows."""

from __future__ import annotations

import os
import platform
import shlex
import shutil
from pathlib import Path

from compiler.targets.cpus import Cpu
from compiler.targets.host import has_features


def qemu_command(cpu: Cpu) -> list[str] | None:
    """None without qemu, a CPU model for it, or the target's C library."""
    architecture = cpu.architecture
    qemu = shutil.which(f"qemu-{architecture.qemu}") or shutil.which(f"qemu-{architecture.qemu}-static")
    if not qemu or not cpu.qemu_name or not architecture.loader:
        return None
    command = [qemu, "-cpu", cpu.qemu_name]
    if architecture.name == platform.machine() and not architecture.is_musl:
        return [*command, "-E", "LD_LIBRARY_PATH=."]
    loader = Path("/usr", architecture.loader)
    if root := os.environ.get("QEMU_LD_PREFIX"):
        loader = next(Path(root).glob(f"lib*/{loader.name}"), loader)
    # Starting the loader by hand keeps it away from this machine's own libraries.
    return [*command, str(loader), "--library-path", f".:{loader.parent}"] if loader.exists() else None


def emulator_command(cpu: Cpu) -> list[str] | None:
    """Wine is used only when NEO_WINE names it, since its first run fills a folder in the user's home."""
    if cpu.architecture.system != "Windows":
        return qemu_command(cpu)
    return shlex.split(os.environ.get("NEO_WINE", "")) or None if has_features(cpu) else None
