"""Refuses a precision that would cost a target accuracy, and gain it nothing."""

from __future__ import annotations

from compiler.errors import InputError
from compiler.targets import Cpu, Target
from compiler.targets.gpus import FIRST_WITH_TENSOR_CORES
from compiler.targets.instructions import DotProduct
from compiler.targets.table import DEVICES


def instructions_for(cpu: Cpu, precision: str) -> list[DotProduct]:
    """Those of the CPU's instructions that would gain from the precision, the best first."""
    return cpu.dot_products_of("float32" if precision == "bfloat16" else "int32")


def _check_tensor_cores(target: Target) -> None:
    if not (target.gpu and target.gpu.has_tensor_cores):
        names = [row.name for row in DEVICES if row.gpu and row.gpu.has_tensor_cores]
        raise InputError(
            f"--precision float16 needs an NVIDIA GPU of sm_{FIRST_WITH_TENSOR_CORES} or later, and "
            f"{target.name} does not name one. These do: {', '.join(names)}, and an NVIDIA platform with the option "
            "gpu-code."
        )


def check_precision(target: Target, precision: str) -> None:
    if precision == "float16":
        _check_tensor_cores(target)
        return
    if target.gpu:
        instead = " Its GPU takes --precision float16." if target.gpu.has_tensor_cores else ""
        raise InputError(f"--precision {precision} is for CPUs, and {target.name} has a GPU.{instead}")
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
