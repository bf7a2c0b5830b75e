"""Refuses a precision that would cost a target accuracy, and gain it nothing."""

from __future__ import annotations

from compiler.errors import InputError
from compiler.ir.packing import Packing, packings
from compiler.targets import Cpu, Target
from compiler.targets.table import DEVICES


def _has(cpu: Cpu, precision: str) -> bool:
    return any((packing is Packing.BFLOAT16) == (precision == "bfloat16") for packing in packings(cpu))


def check_precision(target: Target, precision: str) -> None:
    if target.gpu:
        raise InputError(f"--precision {precision} is for CPUs; on {target.name}, the GPU code computes in float32.")
    if not _has(target.cpu, precision):
        family = target.cpu.architecture.name
        able = sorted((row for row in DEVICES if _has(row.cpu, precision) and not row.gpu), key=lambda row: row.name)
        names = [row.name for row in able if row.cpu.architecture.name == family] or [row.name for row in able]
        raise InputError(
            f"The CPU of {target.name} has no {precision} dot-product instructions, so --precision {precision} would "
            f"only lose accuracy. Targets that have them include {', '.join(names[:6])}."
        )
