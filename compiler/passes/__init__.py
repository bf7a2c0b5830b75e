"""Rewrites of the graph, one to a file."""

from compiler.ir.graph import Graph
from compiler.passes.avoid_division import avoid_division
from compiler.passes.chain_layers import chain_layers
from compiler.passes.choose_winograd import choose_winograd
from compiler.passes.fuse_epilogues import fuse_epilogues
from compiler.passes.fuse_formulas import fuse_formulas
from compiler.passes.fuse_normalisation import fuse_normalisation
from compiler.passes.integer_products import integer_products
from compiler.passes.narrow_lookups import narrow_lookups
from compiler.passes.narrow_products import bfloat16_products
from compiler.passes.remove_unused import remove_unused
from compiler.passes.round_at_source import round_at_source
from compiler.passes.share_weights import share_weights
from compiler.passes.simplify_requantising import simplify_requantising
from compiler.passes.sink_transposes import sink_transposes
from compiler.targets import Cpu

PASSES = (
    remove_unused,
    fuse_normalisation,
    remove_unused,
    fuse_formulas,
    sink_transposes,
    remove_unused,
    fuse_epilogues,
)


def optimise(graph: Graph) -> None:
    """Runs the passes that suit every device."""
    for rewrite in PASSES:
        rewrite(graph)
    for node in graph.nodes:
        if node.body:
            optimise(node.body)


def specialise(graph: Graph, cpu: Cpu, precision: str | None) -> None:
    """Runs the passes that follow `optimise` for a model that runs on a CPU."""
    _specialise_block(graph, cpu, precision)
    share_weights(graph, cpu)


def _specialise_block(graph: Graph, cpu: Cpu, precision: str | None) -> None:
    for node in graph.nodes:
        if node.body:
            _specialise_block(node.body, cpu, precision)
    narrow_lookups(graph)
    avoid_division(graph)
    round_at_source(graph)
    integer_products(graph, cpu)
    remove_unused(graph)
    simplify_requantising(graph)
    if precision == "bfloat16":
        bfloat16_products(graph, cpu)
    choose_winograd(graph, cpu)
    chain_layers(graph, cpu)
