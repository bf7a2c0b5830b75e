"""The rewrites of the graph that are for GPUs alone, one to a file."""

from compiler.gpu.passes.fuse_attention import fuse_attention
from compiler.gpu.passes.merge_products import merge_products
from compiler.ir.graph import Graph
from compiler.passes.remove_unused import remove_unused
from compiler.targets import Gpu


def specialised_for_gpu(optimised: Graph, gpu: Gpu) -> Graph:
    """Returns a new graph, since the CPU may yet need the given one."""
    graph = optimised.copy()
    fuse_attention(graph, gpu)
    remove_unused(graph)
    merge_products(graph)
    return graph
