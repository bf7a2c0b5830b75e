"""Lowers a graph to a driver program. Each tensor gets its layout here, and what only moves data becomes a view."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, TypeAlias

from compiler.ir import ops, sizes
from compiler.ir.graph import Graph, Node
from compiler.ir.layout import Layout, merge_axes
from compiler.ir.sizes import Shape
from compiler.kernels.reduction import Reduction
from compiler.kernels.rows import RowNormalize, RowSoftmax
from compiler.lowering import control, selection
from compiler.lowering.chains import lower_chain
from compiler.lowering.convolutions import lower_conv, lower_pool
from compiler.lowering.emitter import Destination, Emitter, Operands, inherited_order, innermost
from compiler.lowering.forests import lower_forest
from compiler.lowering.products import lower_matmul
from compiler.lowering.program import Buffer, Program, View
from compiler.lowering.size_checks import in_plain_words, require_rules
from compiler.targets import Cpu, Device

MAX_TERMS = 1 << 36
Lowerings: TypeAlias = Mapping[type, Callable[[Any, Node, Any], None]]


def _lower_map(e: Emitter, node: Node, _: ops.Map) -> None:
    assert node.formula is not None
    shape = node.output.shape
    operands = e.operands(node.formula, shape)
    e.compute(Destination(operands, e.output(node.output, inherited_order(operands.views, shape))))


def _lower_reduce(e: Emitter, node: Node, op: ops.Reduce) -> None:
    assert node.term is not None
    if isinstance(e, control.BlockEmitter) and e.from_data(op.extents):  # its terms may need no memory at all
        e.require(MAX_TERMS, sizes.product(op.extents), "there are too many terms", equal=False)
    term = e.operands(node.term, op.extents)
    order = inherited_order(term.views, op.extents)
    kept, reduced = [axis for axis in order if axis not in op.axes], [axis for axis in order if axis in op.axes]
    along_kept = next((axis for axis in reversed(order) if op.extents[axis] != 1), order[-1]) in kept

    def kept_only(layout: Layout) -> Layout:
        return layout.transpose(kept) if kept else Layout(layout.dtype, (1,), (0,))

    destination = e.destination(node, node.term.dtype, order).change(kept_only)
    term = term.transpose([*kept, *reduced])
    extents = tuple(op.extents[axis] for axis in reduced)
    if not kept:
        term = term.with_leading_axis()
    if term.formula.is_pointwise() and term.views:
        term, extents = _merge_reduced(term, len(destination.output.shape))
    kernel = Reduction(op.combine, extents, term.bound(), destination.store(), along_kept)
    e.call(kernel, [*term.views, *destination.views])


def _merge_reduced(term: Operands, kept: int) -> tuple[Operands, Shape]:
    layouts = [view.layout for view in term.views]
    merged = merge_axes(layouts, kept)
    return term.change(dict(zip(layouts, merged, strict=True)).__getitem__), merged[0].shape[kept:]


def _rows(e: Emitter, node: Node, axis: int) -> tuple[View, Destination]:
    """The input and the destination, with `axis` last and contiguous."""
    data = e.contiguous_along(e.view(node.inputs[0]), axis)
    order = innermost(data.layout.order(), axis)
    return data.transpose(order), e.destination(node, data.layout.dtype, order).transpose(order)


def _lower_softmax(e: Emitter, node: Node, op: ops.Softmax) -> None:
    data, destination = _rows(e, node, op.axis)
    e.call(RowSoftmax(data.layout, destination.store(), op.log), [data, *destination.views])


def _lower_normalize(e: Emitter, node: Node, op: ops.Normalize) -> None:
    data, destination = _rows(e, node, -1)
    e.call(RowNormalize(data.layout, destination.store(), op.epsilon, op.centre), [data, *destination.views])


def _lower_concat(e: Emitter, node: Node, op: ops.Concat) -> None:
    parts = tuple(map(e.view, node.inputs))
    widest = max(parts, key=lambda part: sizes.estimate(part.shape[op.axis]))
    order = inherited_order((widest,), node.output.shape)
    for number, part in enumerate(parts):
        if (place := e.place_in(node, number, order)) != part:
            e.copy(part, place)


def _lower_reshape(e: Emitter, node: Node, _: ops.Reshape) -> None:
    view, shape = e.view(node.inputs[0]), node.output.shape
    for extent in shape:
        e.require(extent, 0, "the input is too small", equal=False)
    e.require(sizes.product(view.shape), sizes.product(shape), "the reshape changes the number of elements")
    if (layout := view.layout.reshape(shape)) is None:
        view, layout = e.rearranged(view), Layout.dense(node.output.dtype, shape)
    e.views[node.output] = view.with_layout(layout)


def _lower_broadcast(e: Emitter, node: Node, _: ops.Broadcast) -> None:
    for extent in node.output.shape:
        e.require(extent, 0, "the input is too small", equal=False)
    e.views[node.output] = e.broadcast(e.view(node.inputs[0]), node.output.shape)


def _lower_transpose(e: Emitter, node: Node, op: ops.Transpose) -> None:
    e.views[node.output] = e.view(node.inputs[0]).transpose(op.order)


def _lower_slice(e: Emitter, node: Node, op: ops.Slice) -> None:
    view = e.view(node.inputs[0])
    for have, start, extent, step in zip(view.shape, op.starts, node.output.shape, op.steps, strict=True):
        e.require(extent, 0, "the input is too small", equal=False)
        if step > 0 and extent != 0:
            e.require(start, 0, "the input is too small", equal=False)
            e.require(have, start + (extent - 1) * step + 1, "the input is too small", equal=False)
    e.views[node.output] = view.slice(op.starts, node.output.shape, op.steps)


_LOWERINGS: Lowerings = {
    ops.Map: _lower_map,
    ops.Reduce: _lower_reduce,
    ops.Conv: lower_conv,
    ops.MatMul: lower_matmul,
    ops.Chain: lambda e, node, op: lower_chain(e, node, op, _lower_nodes),
    ops.Pool: lower_pool,
    ops.Softmax: _lower_softmax,
    ops.Normalize: _lower_normalize,
    ops.TopK: selection.lower_top_k,
    ops.Cumulative: selection.lower_cumulative,
    ops.Compact: selection.lower_compact,
    ops.Scatter: selection.lower_scatter,
    ops.Suppress: selection.lower_suppress,
    ops.RoiAlign: selection.lower_roi_align,
    ops.Trees: lower_forest,
    ops.Loop: control.lower_loop,
    ops.If: control.lower_if,
    ops.Fail: control.lower_fail,
    ops.ReadSize: control.lower_read_size,
    ops.Concat: _lower_concat,
    ops.Reshape: _lower_reshape,
    ops.Broadcast: _lower_broadcast,
    ops.Transpose: _lower_transpose,
    ops.Slice: _lower_slice,
}


def _require_tables(e: Emitter, node: Node) -> None:
    """A kernel reads a table's first element in place of one that is out of range, so there has to be one."""

    def filled(shape: Shape) -> sizes.Size:
        return sizes.product(sizes.minimum(extent, 1) for extent in shape if sizes.lower_bound(extent) < 1)

    for part in node.formula_parts():
        if part.op in ("fetch", "lookup") and (present := filled(part.value.shape)) != 1:
            wanted = filled(node.op.extents if isinstance(node.op, ops.Reduce) else node.output.shape)
            e.require(present, wanted, "an index is out of range, as its table is empty", equal=False)


def _lower_nodes(e: Emitter, graph: Graph, lowerings: Lowerings = _LOWERINGS) -> None:
    e.look_ahead(graph)
    for node in graph.nodes:
        e.layers = node.layers
        _require_tables(e, node)
        lowerings[type(node.op)](e, node, node.op)


def _as_output(e: Emitter, view: View) -> View:
    """An output must outlive the next `SetDLRInput`, so it never points into an input."""
    ready = view.buffer.input_index is None and view.layout == Layout.dense(view.layout.dtype, view.shape)
    return view if ready else e.rearranged(view)


def lower(graph: Graph, cpu: Cpu, device: Device = Device.CPU, own: Lowerings | None = None) -> Program:
    """`own` has the operators that the device lowers in another way than a CPU."""
    lower_nodes = partial(_lower_nodes, lowerings={**_LOWERINGS, **(own or {})})
    e = control.BlockEmitter(cpu, graph, lower_nodes, device)
    for number, value in enumerate(graph.inputs.values()):
        e.views[value] = View.of(Buffer(value.dtype, value.shape, input_index=number))
    require_rules(e, graph)
    lower_nodes(e, graph)
    outputs = []
    for name, value in graph.outputs:
        e.layers = (name,)
        outputs.append((name, _as_output(e, e.view(value))))
    inputs = {name: e.view(value) for name, value in graph.inputs.items()}
    # These checks depend only on the inputs' dimensions, so a bad shape is refused before any work.
    body = [*(in_plain_words(check, graph) for check in e.checks.values()), *e.statements]
    return Program(inputs, outputs, e.symbols, body, device, graph.operators, e.preparation or [])
