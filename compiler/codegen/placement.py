"""Turns an entry's graph into a program, for the target's GPU if it can run there, and otherwise for its CPU."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

from compiler.artifact.metadata import Rows
from compiler.gpu.passes import specialised_for_gpu
from compiler.gpu.program import lower_for_gpu
from compiler.gpu.text import NotForGpuError
from compiler.importer.converted import Converted
from compiler.independence import find_obstacle
from compiler.ir.graph import Graph
from compiler.lowering.lower import lower
from compiler.lowering.overwrite_residuals import overwrite_residuals
from compiler.lowering.program import Entry, Program
from compiler.passes import optimise, specialise
from compiler.request.frameworks import Framework
from compiler.runtime.neo_runtime import MAIN_ENTRY
from compiler.system.dumps import dump
from compiler.targets import Target
from compiler.targets.catalogue import GPU_TESTING

OPTIMISED_DUMP = "3-optimised.txt"


@dataclass(frozen=True)
class Planned:
    graph: Graph
    program: Program
    rows: Rows
    notes: list[str]  # on where it runs


def _try_gpu(graph: Graph, target: Target, alone: bool, dumps: Path | None) -> tuple[Program | None, list[str]]:
    notes = [f"The code runs on this device's CPU cores, not on its {target.unused}."] if target.unused else []
    if target.gpu is None:
        return None, notes
    try:
        if not alone:
            raise NotForGpuError("a table's float64 form")
        specialised = specialised_for_gpu(graph, target.gpu)
        program = lower_for_gpu(specialised, target.cpu, target.gpu)
    except NotForGpuError as error:
        return None, [*notes, f"The model was built for this device's CPU, since our GPU code does not cover {error}."]
    dump(dumps, OPTIMISED_DUMP, specialised)
    tested = f"Our {target.gpu.device.title} code has been {GPU_TESTING[target.gpu.device]}"
    return program, [f"{tested}: check it on your GPU with `python neo_runtime.py --self-test`."]


def plan(name: str, model: Converted, target: Target, precision: str | None, dumps: Path | None) -> Planned:
    """Runs the prove, optimise and lower stages on one entry."""
    graph = model.take_graph(dumps)
    obstacle = find_obstacle(graph)
    rows = Rows(Independent=False, Reason=obstacle) if obstacle else Rows(Independent=True)
    optimise(graph)
    program, notes = _try_gpu(graph, target, name == MAIN_ENTRY and not model.entries, dumps)
    if program is None:
        specialise(graph, target.cpu, precision)
        program = lower(graph, target.cpu)
        overwrite_residuals(program)
        dump(dumps, OPTIMISED_DUMP, graph)
    is_table = model.source.make_rows is not None
    program.entry = Entry(name, is_table, model.framework is Framework.XGBOOST, model.source.optional_columns)
    program.squeezed_axes = graph.squeezed_axes
    return Planned(graph, program, rows, notes)
