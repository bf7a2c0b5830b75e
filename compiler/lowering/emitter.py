"""Collects a program's statements, and offers what every operator's lowering needs."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from compiler.errors import InputError
from compiler.ir import formula as f
from compiler.ir import ops, sizes
from compiler.ir.formula import TENSOR_OPS, Formula
from compiler.ir.graph import Graph, Node, Value
from compiler.ir.layout import Layout, merge_axes
from compiler.ir.sizes import Shape, Size
from compiler.kernels.bands import Bands
from compiler.kernels.elementwise import Elementwise
from compiler.kernels.formulas import BoundFormula, Store
from compiler.kernels.interface import Kernel
from compiler.lowering.program import Block, Buffer, Call, GpuKernel, Require, View
from compiler.targets import Cpu

MAX_TENSOR_BYTES = 64 << 30


@dataclass(frozen=True)
class Operands:
    """A formula and the views that it numbers. Those that it `read`s have the shape of the space being computed."""

    formula: Formula
    views: tuple[View, ...]

    def aligned(self) -> set[int]:
        return {part.value for part in self.formula.parts() if part.op == "read"}

    def change(self, layouts: Callable[[Layout], Layout]) -> Operands:
        aligned = self.aligned()
        views = (view.with_layout(layouts(view.layout)) if i in aligned else view for i, view in enumerate(self.views))
        return replace(self, views=tuple(views))

    def transpose(self, order: Sequence[int]) -> Operands:
        return self.change(lambda layout: layout.transpose(order))._renumber_axes(order.index)

    def with_leading_axis(self) -> Operands:
        return self.change(lambda layout: layout.broadcast((1, *layout.shape)))._renumber_axes(lambda axis: axis + 1)

    def _renumber_axes(self, new: Callable[[int], int]) -> Operands:
        def renumber(part: Formula) -> Formula:
            return f.make("axis", part.dtype, value=new(part.value)) if part.op == "axis" else part

        return replace(self, formula=self.formula.rewrite(renumber))

    def bound(self) -> BoundFormula:
        return BoundFormula(self.formula, tuple(view.layout for view in self.views))


@dataclass(frozen=True)
class Destination:
    """What a kernel stores, and where."""

    operands: Operands
    output: View

    @property
    def views(self) -> list[View]:
        return [*self.operands.views, self.output]

    def change(self, layouts: Callable[[Layout], Layout]) -> Destination:
        return Destination(self.operands.change(layouts), self.output.with_layout(layouts(self.output.layout)))

    def transpose(self, order: tuple[int, ...]) -> Destination:
        return Destination(self.operands.transpose(order), self.output.transpose(order))

    def merge_axes(self, start: int = 0, stop: int | None = None) -> Destination:
        """Fewer axes make for longer vector loops, and less index arithmetic."""
        if not self.operands.formula.is_pointwise():
            return self
        layouts = [view.layout for view in self.views]
        return self.change(dict(zip(layouts, merge_axes(layouts, start, stop), strict=True)).__getitem__)

    def store(self) -> Store:
        return Store(self.operands.bound(), self.output.layout)


class Emitter:
    def __init__(self, cpu: Cpu, preparation: list[Call] | None) -> None:
        """`preparation` collects the calls to make at load. Without it, narrow weights are widened while compiling."""
        self.cpu = cpu
        self.preparation = preparation
        self.views: dict[Value, View] = {}
        self.concats: dict[Value, tuple[Node, int]] = {}  # values that are best written straight into a Concat
        self.turns: dict[Value, tuple[int, ...]] = {}  # values that are about to be transposed
        self.transformed: dict[tuple[Value, int, int], tuple[View, View]] = {}  # Winograd's weights, before and after
        self.layers: tuple[str, ...] = ()
        self.checks: dict[tuple[Size, Size, bool], Require] = {}
        self.statements: Block = []
        self._copies: dict[tuple[View, tuple[int, ...]], tuple[Block, View]] = {}

    def view(self, value: Value) -> View:
        if value not in self.views and value.is_constant:
            self.views[value] = View.of(Buffer(value.dtype, value.shape, value.data, packing=value.packing))
        return self.views[value]

    def require(self, left: Size, right: Size, what: str, equal: bool = True) -> None:
        """Settles a condition on sizes now where it can, and otherwise leaves it to the driver."""
        if left == right or (not equal and sizes.lower_bound(left - right) >= 0):
            return
        relation = "must equal" if equal else "must be at least"
        message = f"layer '{self.layers[0] if self.layers else 'output'}': {what}: {left} {relation} {right}"
        if isinstance(left - right, int):
            raise InputError(f"The input shapes do not suit {message}.")
        self.checks.setdefault((left, right, equal), Require(left, right, equal, message))

    def rows_in_all(self, rows: Size) -> Size:
        """How many rows will pass over an operand that is prepared for these."""
        return rows

    def allocate(self, dtype: str, shape: Shape, order: tuple[int, ...] | None = None) -> View:
        for extent in shape:
            self.require(extent, 0, "the input is too small", equal=False)
        buffer = Buffer(dtype, shape)
        if isinstance(buffer.bytes, int) and buffer.bytes > MAX_TENSOR_BYTES:
            raise InputError(
                f"Layer {self.layers[:1]} needs a tensor of shape {list(shape)}, over the limit of "
                f"{MAX_TENSOR_BYTES >> 30} GiB. Check the input shapes."
            )
        return View.of(buffer, order)

    def look_ahead(self, graph: Graph) -> None:
        """Notes the values whose layout is best chosen by what happens to them next."""
        made_here = graph.producers()
        for node in graph.nodes:
            if isinstance(node.op, ops.Transpose):
                self.turns.setdefault(node.inputs[0], node.op.order)
            if isinstance(node.op, ops.Concat):
                axis, whole = node.op.axis, node.output.shape
                for number, value in enumerate(node.inputs):
                    # The whole is laid out early, so its size must be known by then.
                    fits = value.shape == (*whole[:axis], value.shape[axis], *whole[axis + 1 :])
                    if fits and value in made_here and isinstance(whole[axis], int):
                        self.concats.setdefault(value, (node, number))

    def row_order(self, value: Value) -> tuple[int, ...]:
        """For a value that is computed row by row: an order that makes its transpose dense, as merging heads needs."""
        plain = tuple(range(len(value.shape)))
        return order if (order := self.turns.get(value, plain))[-1] == plain[-1] else plain

    def place_in(self, concat: Node, number: int, order: tuple[int, ...] | None) -> View:
        """Where a Concat's input goes. The first to ask chooses the order of the axes."""
        assert isinstance(concat.op, ops.Concat)
        whole, axis = self.views.get(concat.output) or self.output(concat.output, order), concat.op.axis
        extents = [self.views.get(value, value).shape[axis] for value in concat.inputs[: number + 1]]
        starts = tuple(sum(extents[:-1]) if i == axis else 0 for i in range(len(whole.shape)))
        return whole.slice(starts, (*whole.shape[:axis], extents[-1], *whole.shape[axis + 1 :]))

    def output(self, value: Value, order: tuple[int, ...] | None = None) -> View:
        """Finds room for a value that is about to be computed, with its axes in `order`."""
        if value not in self.views and value in self.concats:
            place = self.place_in(*self.concats[value], order)
            inner = next((i for i in reversed(order or range(len(value.shape))) if value.shape[i] != 1), 0)
            if place.layout.is_contiguous_along(inner):
                self.views[value] = place
        if value not in self.views:
            self.views[value] = self.allocate(value.dtype, value.shape, order)
        return self.views[value]

    def call(self, kernel: Kernel | Bands | GpuKernel, arguments: Sequence[View], operations: Size = 0) -> None:
        if 0 not in arguments[-1].shape:
            self.statements.append(Call(kernel, list(arguments), self.layers, operations))

    def broadcast(self, view: View, shape: Shape) -> View:
        for have, want in zip(reversed(view.shape), reversed(shape), strict=False):
            if have != 1:
                self.require(have, want, "sizes disagree")
        return view.with_layout(view.layout.broadcast(shape))

    def operands(self, formula: Formula, shape: Shape) -> Operands:
        """Numbers the formula's tensors, for a kernel that computes `shape`."""
        views: dict[View, int] = {}

        def drop_empty(part: Formula) -> Formula:
            """Done first, so that no tensor is numbered for the sake of an index that is dropped."""
            fetches = part.op in TENSOR_OPS and part.op != "read"
            return f.const(0, part.dtype) if fetches and 0 in self.view(part.value).shape else part

        def number(part: Formula) -> Formula:
            if part.op not in TENSOR_OPS:
                return part
            view, indices = self.view(part.value), part.args
            if part.op == "read":
                view = self.broadcast(view, shape)
            else:
                indices = tuple(_checked(at, extent, shape) for at, extent in zip(indices, view.shape, strict=True))
                view = _Fetched(view.buffer, view.layout, view.offset)
            return f.make(part.op, part.dtype, indices, views.setdefault(view, len(views)))

        return Operands(formula.rewrite(drop_empty).rewrite(number), tuple(views))

    def destination(self, node: Node, result_type: str, order: tuple[int, ...] | None = None) -> Destination:
        """Allocates the node's output, and binds its epilogue."""
        output = self.output(node.output, order)
        return Destination(self.operands(node.formula or f.result(result_type), output.shape), output)

    def compute(self, destination: Destination) -> None:
        if not destination.output.shape:
            destination = destination.change(lambda layout: layout.broadcast((1,)))
        destination = destination.transpose(destination.output.layout.order()).merge_axes()
        self.call(Elementwise(destination.store()), destination.views)

    def copy(self, source: View, output: View) -> None:
        read = f.make("read", source.layout.dtype, value=0)
        self.compute(Destination(Operands(read, (self.broadcast(source, output.shape),)), output))

    def rearranged(self, view: View, order: tuple[int, ...] | None = None) -> View:
        """A dense copy, with the axes lying in `order`."""
        output = self.allocate(view.layout.dtype, view.shape, order)
        self.copy(view, output)
        return output

    def contiguous_along(self, view: View, axis: int) -> View:
        if view.layout.is_contiguous_along(axis):
            return view
        order = innermost(view.layout.order(), axis)
        block, copy = self._copies.get((view, order), (None, view))
        if block is not self.statements:  # one made in another block may not have run
            self._copies[view, order] = self.statements, (copy := self.rearranged(view, order))
        return copy


class _Fetched(View):
    """Never equal to a plain view: a kernel transposes the tensors that it reads, but not those that it fetches."""


def _checked(index: Formula, extent: Size, shape: Shape) -> Formula:
    """Kernels trust a bare `axis` index, so disguise one that may run past the tensor."""
    if index.op == "axis" and sizes.lower_bound(extent - shape[index.value]) < 0:
        return index + 0
    return index


def inherited_order(views: tuple[View, ...], shape: Shape) -> tuple[int, ...]:
    """The axis order of the largest computed operand that spans the whole shape, so that it is read in sequence."""

    def spans(view: View) -> bool:
        axes = zip(view.layout.strides, shape, strict=False)
        return len(view.shape) == len(shape) and all(stride != 0 or extent == 1 for stride, extent in axes)

    candidates = [view for view in views if view.buffer.data is None and spans(view)]
    if not candidates:
        return tuple(range(len(shape)))
    return max(candidates, key=lambda view: sizes.estimate(sizes.product(view.shape))).layout.order()


def innermost(order: Sequence[int], axis: int) -> tuple[int, ...]:
    axis %= len(order)
    return (*(other for other in order if other != axis), axis)
