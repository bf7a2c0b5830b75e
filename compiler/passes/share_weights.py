"""Gives a matrix one layout for all its readers, so that the artifact stores it once.

Products that share weights get one width of panel, whatever their numbers of rows. An embedding that is tied to a
product's weights is looked up in those panels:

    x = lookup(table, i, j);  y = MatMul(h, table.T)    ->    x = lookup(panels, i // width, j, i % width)
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from compiler.ir import formula as f
from compiler.ir import ops, sizes
from compiler.ir.formula import Formula
from compiler.ir.graph import Graph, Node, Value
from compiler.ir.narrow import NarrowWeights
from compiler.ir.packing import Packing
from compiler.kernels.gemm.tiling import Problem, choose_micro_kernel
from compiler.kernels.vectors import compute_type
from compiler.targets import Cpu

MIN_BYTES = 1 << 16  # a smaller matrix is not worth a slower look-up, or a worse tile
_SAMPLES = 16  # along each axis


@dataclass(frozen=True)
class _Packed:
    panels: Value
    columns: int
    transposed: bool  # the table's rows are the product's columns


def _matrix(value: Value) -> np.ndarray | None:
    """The numbers that the artifact stores for a large constant matrix."""
    content = value.content
    if isinstance(content, NarrowWeights):
        content = content.stored
    return content if content is not None and content.ndim == 2 and content.nbytes >= MIN_BYTES else None


def _fingerprint(matrix: np.ndarray) -> Hashable:
    """Equal matrices have equal fingerprints. Reading every weight of a model would take seconds."""
    rows, columns = matrix.shape
    return matrix.shape, matrix.dtype, matrix[:: rows // _SAMPLES + 1, :: columns // _SAMPLES + 1].tobytes()


def _settle_panel(products: list[Node], cpu: Cpu) -> int:
    """Gives the products the panel that suits the one with most rows."""
    rows = max((sizes.product(node.output.shape[:-1]) for node in products), key=sizes.estimate)
    weights = products[0].inputs[1]
    depth, columns = weights.shape
    panel = choose_micro_kernel(cpu, Problem(rows, columns, depth, compute_type(weights.dtype))).panel
    for node in products:
        assert isinstance(node.op, ops.MatMul)
        node.op = replace(node.op, panel=panel)
    return panel


def _in_panels(tied: dict[Value, _Packed], part: Formula) -> Formula:
    if part.op != "lookup" or part.value not in tied:
        return part
    packed = tied[part.value]
    row, column = reversed(part.args) if packed.transposed else part.args
    width = sizes.estimate(packed.panels.shape[-1])
    # An index in the last panel's padding must still be out of range.
    panel = f.apply("where", f.apply("less", column, packed.columns), f.apply("floor_divide", column, width), -1)
    return f.make("lookup", part.dtype, (panel, row, f.apply("floor_mod", column, width)), packed.panels)


def share_weights(graph: Graph, cpu: Cpu) -> None:
    nodes = list(graph.walk())
    readers: defaultdict[Hashable, list[Node]] = defaultdict(list)
    for node in nodes:
        is_float_product = isinstance(node.op, ops.MatMul) and not node.op.instruction
        matrix = _matrix(node.inputs[1]) if is_float_product else None
        if matrix is not None:
            readers[_fingerprint(matrix)].append(node)
    for products in readers.values():
        if len(products) > 1:
            _settle_panel(products, cpu)

    tied: dict[Value, _Packed] = {}
    tables = dict.fromkeys(part.value for node in nodes for part in node.formula_parts() if part.op == "lookup")
    for table in tables:
        matrix = _matrix(table)
        if matrix is None:
            continue
        for transposed, weights in ((True, matrix.T), (False, matrix)):
            products = readers.get(_fingerprint(weights), [])
            theirs = _matrix(products[0].inputs[1]) if products else None
            if theirs is not None and table not in tied and np.array_equal(weights, theirs):
                width = _settle_panel(products, cpu)
                shape = (sizes.ceildiv(weights.shape[1], width), len(weights), width)
                panels = Value(shape, table.dtype, weights, Packing(width))
                tied[table] = _Packed(panels, weights.shape[1], transposed)
    for node in nodes:
        if tied.keys() & set(node.operands()):
            node.rewrite_formulas(partial(_in_panels, tied))
