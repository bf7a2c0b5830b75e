"""Generated inputs that stand in for samples, where int8 has none to choose its schemes by."""

from __future__ import annotations

from compiler.artifact.samples import Inputs
from compiler.ir.graph import Graph
from compiler.loaders.source import SourceModel
from compiler.lowering.lower import lower
from compiler.passes import optimise
from compiler.targets import Cpu
from compiler.verify.cases import make_cases
from compiler.verify.expected import MIN_QUANTISED_CASES
from compiler.verify.free_sizes import choose_shapes, usual_shapes
from compiler.verify.inputs import InputMaker


def generated_inputs(source: SourceModel, graph: Graph, cpu: Cpu) -> list[Inputs]:
    """They are made as the check's ordinary cases are, so the model takes them."""
    graph.size_rules = source.size_rules
    optimise(graph)
    program = lower(graph, cpu)
    choices = [*usual_shapes(program, source.usual_sizes), *choose_shapes(program, program.work(cpu))]
    cases = make_cases(source.open_reference(), InputMaker(graph, [], source), choices, [], MIN_QUANTISED_CASES)
    return [case.inputs for case in cases]
