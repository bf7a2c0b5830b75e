"""Keeps other values out of the registers that a micro-kernel needs.

LLVM loads an epilogue's constants once, before every loop, and would then spill a tile's totals to make room for them.
"""

from __future__ import annotations

from contextlib import AbstractContextManager
from pathlib import Path
from string import Template

from tvm import tirx
from tvm.tirx.script import builder as T

from compiler.targets import Cpu

_PREFIXES = {"x86_64": "xmm", "x86": "xmm", "aarch64": "v", "armv7": "q"}


def definition(cpu: Cpu) -> AbstractContextManager[object]:
    """What a kernel must be inside, once, to use `free_all`."""
    count = 0 if cpu.vector_isa == "none" else cpu.vector_registers
    if cpu.architecture.name == "x86_64" and "avx512f" not in cpu.features:  # a twin may have fewer than its target
        count = min(count, 16)
    clobbers = ",".join(f"~{{{_PREFIXES[cpu.architecture.name]}{number}}}" for number in range(count))
    source = Template(Path(__file__).with_name("free_registers.ll").read_text())
    return T.attr(0, "pragma_import_llvm", source.substitute(clobbers=clobbers))


def free_all() -> None:
    T.evaluate(tirx.call_extern("void", "neo_free_registers"))
