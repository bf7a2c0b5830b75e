"""Lowers a forest. Whole groups of rows are swept together, and the few left over walk the trees one row at a time.

Both add the leaves in the same order, so a row's result does not depend on its batch.
"""

from __future__ import annotations

import numpy as np

from compiler.ir import ops, sizes
from compiler.ir.graph import Node
from compiler.ir.sizes import Size
from compiler.kernels.byte_lookup import has_byte_lookup
from compiler.kernels.forest_keys import RowKeys, RowRanks
from compiler.kernels.forest_sweep import MAX_SWEPT_DEPTH, ForestSweep, group_rows
from compiler.kernels.forest_walk import ForestWalk
from compiler.lowering.emitter import Emitter
from compiler.lowering.forest_tables import WalkTables, sweep_tables, walk_tables
from compiler.lowering.program import View


def _rows(view: View, start: Size, count: Size) -> View:
    return view.slice((start, 0), (count, view.shape[1]))


def _keys(e: Emitter, data: View, walk: WalkTables) -> View:
    keys = e.allocate(walk.nodes.dtype.name, (data.shape[0], walk.columns.shape[1]))
    views = [data, View.constant(walk.columns), keys]
    e.call(RowKeys(tuple(view.layout for view in views)), views)
    return keys


def lower_forest(e: Emitter, node: Node, op: ops.Trees) -> None:
    forest, data, group = op.forest, e.view(node.inputs[0]), group_rows(e.cpu)
    rows, width, depth = data.shape[0], forest.leaves.shape[1], sum(1 for _ in forest.levels())
    e.require(data.shape[1], int(forest.feature.max()) + 1, "there are too few columns", equal=False)
    walk, swept_depth = walk_tables(forest), min(depth, MAX_SWEPT_DEPTH)
    nodes, leaves = View.constant(walk.nodes), View.constant(forest.leaves)
    first_output, base = View.constant(forest.first_output), View.constant(forest.base)

    # Where no row has to walk, sweeping a group that is mostly padding still beats walking its rows.
    padding = group * 3 // 4 if depth == swept_depth else 0
    groups = (rows + padding) // group if depth else 0
    rest = sizes.maximum(rows - groups * group, 0)
    output = e.allocate(node.output.dtype, (rows + padding, len(forest.base)), (1, 0) if width == 1 else None)
    e.views[node.output] = _rows(output, 0, rows)

    if groups != 0:
        top = sweep_tables(forest, walk, swept_depth, group)
        ranks = e.allocate("int8", (groups, len(top.planes), group))
        views = [data, *map(View.constant, (top.features, top.cuts, top.planes)), ranks]
        e.call(RowRanks(tuple(view.layout for view in views)), views)

        if depth > swept_depth:
            ending, below = "walk", [View.constant(top.ends), leaves, nodes]
            below.append(_keys(e, _rows(data, 0, groups * group), walk))
        elif width == 1:
            values, ending = forest.leaves[walk.nodes[top.ends, 0], 0], "values"
            if has_byte_lookup(e.cpu):
                values, ending = values[..., None].view(np.int8).swapaxes(1, 2), "planes"
            below = [View.constant(values)]
        else:
            ending, below = "leaves", [View.constant(walk.nodes[top.ends, 0]), leaves]
        views = [ranks, View.constant(top.offsets), View.constant(top.thresholds), first_output, base, *below]
        views.append(_rows(output, 0, groups * group))
        e.call(ForestSweep(tuple(view.layout for view in views), op.combine, ending, depth - swept_depth), views)

    if rest != 0:
        keys = _keys(e, _rows(data, groups * group, rest), walk)
        views = [keys, nodes, leaves, first_output, base, _rows(output, groups * group, rest)]
        e.call(ForestWalk(tuple(view.layout for view in views), op.combine, depth), views)
