"""A product's operands as its kernel reads them. The right, [..., depth, columns], is [..., panels, depth, panel]."""

from __future__ import annotations

from dataclasses import replace
from functools import partial, reduce

import numpy as np

from compiler.ir import formula as f
from compiler.ir.layout import Layout
from compiler.ir.narrow import NarrowWeights
from compiler.ir.packing import Packing, pack_bits
from compiler.ir.sizes import Size, ceildiv, estimate
from compiler.kernels.gemm.tiling import Tiling
from compiler.kernels.gemm.widening import NarrowPanels, Widen
from compiler.lowering.emitter import Destination, Emitter, Operands
from compiler.lowering.program import Buffer, Call, View
from compiler.targets.instructions import DotProduct

MIN_PASSES = 8  # over a panel, for copying it to pay


def suits_panels(weights: NarrowWeights) -> bool:
    """Whether its scales follow the columns, or groups along the depth, so that the kernels can widen it."""
    depth_axis = weights.stored.ndim - 2
    return weights.group == 1 or weights.group_axis == depth_axis


def _plain_panels(matrix: np.ndarray, panel: int, instruction: DotProduct | None = None) -> View:
    *batch, depth, columns = matrix.shape
    if instruction is None:
        return View.packed(matrix, Packing(panel), (*batch, ceildiv(columns, panel), depth, panel))
    shape = (*batch, ceildiv(columns, panel), depth // instruction.count, panel)
    return View.packed(matrix, Packing(panel, instruction.run), shape, "int32")


def narrow_panels(weights: NarrowWeights, tiling: Tiling) -> tuple[NarrowPanels, list[View]]:
    """Packs the stored numbers, with their scales and zero points, without widening them."""
    *batch, depth, columns = weights.shape
    grouped = any(array.shape[-2] > 1 for array in weights.parameters)
    group = weights.group if grouped else depth
    per_element = 8 // weights.bits if 0 < weights.bits < 8 else 1
    if depth % per_element or group % per_element:
        per_element = 1
    stored = pack_bits(weights.stored, weights.bits, -2) if per_element > 1 else weights.stored

    def packed(array: np.ndarray | None) -> View | None:
        if array is None:
            return None
        return _plain_panels(np.broadcast_to(array, (*batch, array.shape[-2], columns)), tiling.panel)

    steps = _plain_panels(stored, tiling.panel)
    scale = packed(weights.scale)
    zero = packed(weights.zero)
    scale_layout, zero_layout = (view.layout if view else None for view in (scale, zero))
    panels = NarrowPanels(steps.layout, scale_layout, zero_layout, per_element, group, tiling.micro_kernel.lanes)
    return panels, [view for view in (steps, scale, zero) if view]


def constant_panels(e: Emitter, weights: np.ndarray | NarrowWeights, tiling: Tiling) -> View:
    """Panels of the type that the product takes. Narrow weights are stored as they are, and widened at load."""
    if not isinstance(weights, NarrowWeights):
        return _plain_panels(weights, tiling.panel, tiling.micro_kernel.instruction)
    if e.preparation is None or not suits_panels(weights):
        return _plain_panels(weights.widened(), tiling.panel)
    panels, views = narrow_panels(weights, tiling)
    shape = (*panels.stored.shape[:-2], weights.shape[-2], tiling.panel)
    widened = View.of(Buffer(weights.dtype, shape, prepared=True))
    e.preparation.append(Call(Widen(panels, widened.layout), [*views, widened], e.layers))
    return widened


def _padded_words(e: Emitter, data: View, instruction: DotProduct) -> View:
    """Each word is a plane of its own, so that it is put together by whole vectors from the planes of an image."""
    (*outer, channels), bits = data.shape, 32 // instruction.count
    data, last = data.with_layout(replace(data.layout, dtype=f"uint{bits}")), len(outer)
    words = e.allocate("int32", (*outer, ceildiv(channels, instruction.count)), (0, last, *range(1, last)))

    def plane(view: View, number: int) -> View:
        return view.slice((*[0] * last, number), (*outer, 1))

    for word, first in enumerate(range(0, estimate(channels), instruction.count)):
        parts = tuple(
            plane(data, channel) for channel in range(first, min(first + instruction.count, estimate(channels)))
        )
        wide = (f.cast(f.make("read", data.layout.dtype, value=i), "int32") for i in range(len(parts)))
        joined = reduce(
            partial(f.apply, "bitwise_or"), (f.apply("left_shift", x, i * bits) for i, x in enumerate(wide))
        )
        e.compute(Destination(Operands(joined, parts), plane(words, word)))
    return words


def as_words(e: Emitter, data: View, instruction: DotProduct | None) -> View:
    """With the last axis taken four bytes at a time. It is the same memory, where that can be."""
    if instruction is None:
        return data
    if data.shape[-1] % instruction.count != 0:
        return _padded_words(e, data, instruction)
    if data.layout.strides[-1] != 1 or any(
        size % instruction.count != 0 for size in (data.offset, *data.layout.strides[:-1])
    ):
        data = e.rearranged(data)
    shape = (*data.shape[:-1], data.shape[-1] // instruction.count)
    strides = (*(stride // instruction.count for stride in data.layout.strides[:-1]), 1)
    return View(data.buffer, Layout("int32", shape, strides), data.offset // instruction.count)


def _as_panels(right: View, first: Size, count: Size, width: Size, panel: int) -> View:
    (*batch, depth, _), (*steps, row, column) = right.shape, right.layout.strides
    layout = Layout(right.layout.dtype, (*batch, count, depth, width), (*steps, panel * column, row, column))
    return View(right.buffer, layout, right.offset + first * panel * column)


def computed_panels(e: Emitter, right: View, tiling: Tiling, rows: Size) -> View:
    """For an operand that is known only at run time. If few rows pass over it, it is used where it lies."""
    (*batch, depth, columns), panel = right.shape, tiling.panel
    if right.layout.is_contiguous_along(-1) and estimate(e.rows_in_all(rows)) < MIN_PASSES * tiling.rows:
        in_place = _as_panels(right, 0, ceildiv(columns, panel), panel, panel)
        return in_place.with_layout(Layout(right.layout.dtype, in_place.shape, (*in_place.layout.strides[:-1], 1)))
    packed, whole = e.allocate(right.layout.dtype, (*batch, ceildiv(columns, panel), depth, panel)), columns // panel
    for first, count, width in ((0, whole, panel), (whole, 1, columns % panel)):
        source = _as_panels(right, first, count, width, panel)
        e.copy(source, packed.slice((*[0] * len(batch), first, 0, 0), source.shape))
    return packed
