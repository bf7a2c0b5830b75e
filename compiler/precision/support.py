"""Refuses a precision that would cost a target accuracy, and gain it nothing."""

from __future__ import annotations

from compiler.errors import InputError
from compiler.targets import Cpu, Target
from compiler.targets.instructions import DotProduct
from compiler.targets.table import DEVICES


def instructions_for(cpu: Cpu, precision: str) -> list[DotProduct]:
    """Those of the CPU's instructions that would gain from the precision, the best first."""
    return cpu.dot_products_of("float32" if precision == "bfloat16" else "int32")


def check_precision(target: Target, precision: str) -> None:
    if target.gpu:
        raise InputError(f"--precision {precision} is for CPUs; on {target.name}, the GPU code computes in float32.")
    if not instructions_for(target.cpu, precision):
        family = target.cpu.architecture.name
        able = sorted(
            (row for row in DEVICES if instructions_for(row.cpu, precision) and not row.gpu), key=lambda row: row.name
        )
        names = [row.name for row in able if row.cpu.architecture.name == family] or [row.name for row in able]
        raise InputError(
            f"The CPU of {target.name} has no {precision} dot-product instructions, so --precision {precision} would "
            f"only lose accuracy. Targets that have them include {', '.join(names[:6])}."
        )
