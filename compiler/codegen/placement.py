"""Turns a model's graphs into programs, for the target's GPU if they can run there, and otherwise for its CPUs."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from compiler.artifact.metadata import Rows
from compiler.codegen.levels import Level, choose_levels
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
from compiler.runtime.loaded import BROADCASTING_ENTRY, MAIN_ENTRY
from compiler.system.dumps import dump
from compiler.targets import Cpu, Target
from compiler.targets.catalogue import GPU_TESTING

OPTIMISED_DUMP = "3-optimised.txt"


@dataclass(frozen=True)
class Plan:
    levels: list[Level]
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
    return program, [f"{tested}: check it on your GPU with the artifact's self-test."]


def _independence(graphs: Mapping[str, Graph]) -> Rows:
    obstacles = (find_obstacle(graph) for name, graph in graphs.items() if name != BROADCASTING_ENTRY)
    obstacle = next(filter(None, obstacles), None)
    return Rows(Independent=False, Reason=obstacle) if obstacle else Rows(Independent=True)


def _name_entries(level: Level, entries: Mapping[str, Converted]) -> None:
    for program, graph, (name, model) in zip(level.programs, level.graphs, entries.items(), strict=True):
        is_table = model.source.make_rows is not None
        program.entry = Entry(name, is_table, model.framework is Framework.XGBOOST, model.source.optional_columns)
        program.squeezed_axes = graph.squeezed_axes


def plan(model: Converted, target: Target, precision: str | None, dumps: Path | None) -> Plan:
    """Runs the prove, optimise and lower stages on every entry."""
    entries = {MAIN_ENTRY: model, **model.entries}
    graphs = {name: entry.take_graph(dumps if name == MAIN_ENTRY else None) for name, entry in entries.items()}
    rows = _independence(graphs)
    for graph in graphs.values():
        optimise(graph)

    def lower_for(cpu: Cpu) -> Level:
        own = [graph.copy() for graph in graphs.values()]
        for graph in own:
            specialise(graph, cpu, precision)
        programs = [lower(graph, cpu) for graph in own]
        for program in programs:
            overwrite_residuals(program)
        return Level(target, programs, own)

    on_gpu, notes = _try_gpu(graphs[MAIN_ENTRY], target, not model.entries, dumps)
    if on_gpu:
        levels = [Level(target.for_cpu(target.cpu.with_only(())), [on_gpu], [graphs[MAIN_ENTRY]])]
    else:
        levels = list(choose_levels(target, lower_for))
        dump(dumps, OPTIMISED_DUMP, levels[0].graphs[0])
    for level in levels:
        _name_entries(level, entries)
    return Plan(levels, rows, notes)
