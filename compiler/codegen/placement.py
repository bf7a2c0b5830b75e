"""Decides whether a model runs on its target's GPU or its CPU, and lowers it for that."""

from __future__ import annotations

from compiler.gpu.program import lower_for_gpu
from compiler.gpu.text import NotForGpuError
from compiler.ir.graph import Graph
from compiler.lowering.lower import lower
from compiler.lowering.overwrite_residuals import overwrite_residuals
from compiler.lowering.program import Program
from compiler.passes import specialise
from compiler.targets import Target
from compiler.targets.catalogue import GPU_TESTING


def place(graph: Graph, target: Target, winograd: bool = True, bfloat16: bool = False) -> tuple[Program, list[str]]:
    """The program, and notes that say where it runs."""
    notes = [f"The code runs on this device's CPU cores, not on its {target.unused}."] if target.unused else []
    if gpu := target.gpu:
        try:
            program = lower_for_gpu(graph, gpu)
        except NotForGpuError as error:
            notes.append(f"The model was built for this device's CPU, since our GPU code does not cover {error}.")
        else:
            tested = f"Our {gpu.device.title} code has been {GPU_TESTING[gpu.device]}"
            return program, [f"{tested}: check it on your GPU with `python neo_runtime.py --self-test`."]
    specialise(graph, target.cpu, winograd, bfloat16)
    overwrite_residuals(program := lower(graph, target.cpu))
    return program, notes
