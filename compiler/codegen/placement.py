"""Decides whether a model runs on its target's GPU or its CPU."""

from __future__ import annotations

from compiler.gpu.program import lower_for_gpu
from compiler.gpu.text import NotForGpuError
from compiler.ir.graph import Graph
from compiler.lowering.program import Program
from compiler.targets import Target
from compiler.targets.catalogue import GPU_TESTING


def try_gpu(graph: Graph, target: Target) -> tuple[Program | None, list[str]]:
    """Returns the GPU's program, or None if the model must run on the CPU, with notes that say where it runs."""
    notes = [f"The code runs on this device's CPU cores, not on its {target.unused}."] if target.unused else []
    if target.gpu is None:
        return None, notes
    try:
        program = lower_for_gpu(graph, target.gpu)
    except NotForGpuError as error:
        return None, [*notes, f"The model was built for this device's CPU, since our GPU code does not cover {error}."]
    tested = f"Our {target.gpu.device.title} code has been {GPU_TESTING[target.gpu.device]}"
    return program, [f"{tested}: check it on your GPU with `python neo_runtime.py --self-test`."]
