"""The operations that a transformer applies to its rows, one for each token. Each appends its kernel calls."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace

import numpy as np

from compiler.ir import formula as f
from compiler.ir.formula import TENSOR_OPS, Formula
from compiler.ir.layout import Layout
from compiler.ir.sizes import Shape, Size, estimate
from compiler.ir.streams import Streams
from compiler.ir.transformer import Linear, Matrix, Norm
from compiler.kernels.elementwise import Elementwise
from compiler.kernels.gemm.streamed import StreamedProduct, choose_streams
from compiler.kernels.interface import Kernel
from compiler.kernels.row_summaries import RoundRows
from compiler.kernels.rows import RowNormalize
from compiler.lowering.emitter import Destination, Operands
from compiler.lowering.program import Block, Buffer, Call, View
from compiler.targets import Cpu

Epilogue = Callable[[Formula], Formula]


def allocate(shape: Shape, dtype: str = "float32") -> View:
    return View.of(Buffer(dtype, shape))


def reshaped(view: View, *shape: Size) -> View:
    layout = view.layout.reshape(shape)
    assert layout is not None
    return view.with_layout(layout)


def read(view: View | np.ndarray) -> Formula:
    """It is broadcast to whatever is computed."""
    view = view if isinstance(view, View) else View.constant(view)
    return f.make("read", view.layout.dtype, value=view)


def fetch(view: View, *indices: Formula) -> Formula:
    return f.make("fetch", view.layout.dtype, tuple(f.cast(index, "int64") for index in indices), view)


def operands(formula: Formula, shape: Shape) -> Operands:
    views = formula.tensors()
    aligned = {part.value for part in formula.parts() if part.op == "read"}

    def numbered(part: Formula) -> Formula:
        return f.make(part.op, part.dtype, part.args, views.index(part.value)) if part.op in TENSOR_OPS else part

    shaped = (view.with_layout(view.layout.broadcast(shape)) if view in aligned else view for view in views)
    return Operands(formula.rewrite(numbered), tuple(shaped))


def destination(formula: Formula, output: View) -> Destination:
    return Destination(operands(formula, output.shape), output)


@dataclass(frozen=True)
class Packed:
    streams: Streams
    weights: View
    scale: View | None
    input_scale: np.ndarray | None


@dataclass
class Weights:
    """Lays out each matrix once, for every entry that uses it."""

    cpu: Cpu
    rounded: Mapping[Matrix, Matrix]  # what stands in for a matrix under --precision int8
    stored: Callable[[Matrix], np.ndarray]
    _packed: dict[Matrix, Packed] = field(default_factory=dict)

    def packed(self, original: Matrix) -> Packed:
        if original not in self._packed:
            matrix = self.rounded.get(original, original)
            columns, depth = matrix.shape
            streams = choose_streams(self.cpu, matrix.dtype, depth, columns, in_integers=original in self.rounded)
            scale = None if matrix.scale is None else View.constant(matrix.scale)
            weights = View.packed(self.stored(matrix).T, streams.packing, streams.shape)
            self._packed[original] = Packed(streams, weights, scale, matrix.input_scale)
        return self._packed[original]


def _place_in_panel(column: Formula, streams: Streams) -> Formula:
    within = f.apply("bitwise_and", column, streams.panel - 1)
    if not streams.joins_columns:
        return within
    lane = f.apply("bitwise_and", within, streams.lanes - 1)
    vector = f.apply("right_shift", within, streams.lanes.bit_length() - 1)
    half = f.apply("bitwise_and", vector, 1)
    return (vector - half) * streams.lanes + lane * 2 + half


class Rows:
    def __init__(self, weights: Weights) -> None:
        self.weights = weights
        self.cpu = weights.cpu
        self.body: Block = []
        self.layer = ""  # what a profile calls the next calls

    def call(self, kernel: Kernel, views: list[View], operations: Size = 0) -> None:
        self.body.append(Call(kernel, views, (self.layer,), operations))

    def compute(self, formula: Formula, output: View) -> View:
        stored = destination(formula, output)
        self.call(Elementwise(stored.store()), stored.views)
        return output

    def look_up(self, table: Matrix, ids: View, finish: Epilogue = lambda x: x) -> View:
        """The rows come from the table's panels, so that a tied embedding is the output projection's own weights."""
        packed = self.weights.packed(table)
        streams = packed.streams
        rows = ids.shape[0]
        column = f.cast(read(ids.with_layout(Layout("int32", (rows, 1, 1, 1), (1, 0, 0, 0)))), "int64")
        panel = f.apply("right_shift", column, streams.panel.bit_length() - 1)
        value = fetch(packed.weights, f.axis(2), panel, f.axis(1), _place_in_panel(column, streams), f.axis(3))
        value = f.cast(value, "float32")
        if packed.scale:
            value = value * fetch(packed.scale, column)
        if packed.input_scale is not None:
            value = value * read(packed.input_scale.reshape(streams.steps, streams.count, streams.pair))
        output = self.compute(finish(value), allocate((rows, streams.steps, streams.count, streams.pair)))
        return reshaped(output, rows, streams.depth)

    def normalise(self, data: View, norm: Norm, output: View | None = None) -> View:
        value = f.result("float32") * read(norm.scale)
        stored = destination(value if norm.shift is None else value + read(norm.shift), output or allocate(data.shape))
        self.call(RowNormalize(data.layout, stored.store(), norm.epsilon, norm.centre), [data, *stored.views])
        return stored.output

    def _as_words(self, data: View, factors: np.ndarray | None) -> tuple[View, View]:
        """The rows as pairs of 16-bit integers, and their scales as a column."""
        rows, depth = data.shape
        given = View.constant(np.ones(estimate(depth), np.float32) if factors is None else factors)
        scales = allocate((rows,))
        steps = allocate((rows, depth), "int16")
        self.call(RoundRows(data.layout, given.layout, scales.layout, steps.layout), [data, given, scales, steps])
        return replace(steps, layout=Layout.dense("int32", (rows, depth // 2))), reshaped(scales, rows, 1)

    def linear(self, data: View, linear: Linear, finish: Epilogue = lambda x: x, output: View | None = None) -> View:
        packed = self.weights.packed(linear.matrix)
        streams = packed.streams
        rows = data.shape[0]
        value = f.result("float32")
        instruction = self.cpu.best_for("int16") if streams.pair == 2 else None
        if instruction:
            data, scales = self._as_words(data, packed.input_scale)
            value = f.cast(f.result("int32"), "float32") * read(scales)
        elif packed.input_scale is not None:
            data = self.compute(read(data) * read(packed.input_scale), allocate(data.shape))
        if packed.scale:
            value = value * read(packed.scale)
        if linear.bias is not None:
            value = value + read(linear.bias)
        stored = destination(finish(value), output or allocate((rows, streams.columns)))
        kernel = StreamedProduct(data.layout, streams, stored.store(), instruction)
        self.call(kernel, [data, packed.weights, *stored.views], rows * 2 * streams.depth * streams.columns)
        return stored.output
