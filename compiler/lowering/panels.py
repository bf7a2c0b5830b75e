"""A product's operands as its kernel reads them. The right, [..., depth, columns], is [..., panels, depth, panel]."""

from __future__ import annotations

import math
from dataclasses import replace
from functools import partial, reduce

import numpy as np

from compiler.ir import formula as f
from compiler.ir.layout import Layout
from compiler.ir.packing import Packing
from compiler.ir.sizes import Size, ceildiv, estimate
from compiler.kernels.tiling import Tiling
from compiler.lowering.emitter import Destination, Emitter, Operands
from compiler.lowering.program import View

MIN_PASSES = 8  # over a panel, for copying it to pay


def pack_panels(weights: np.ndarray, panel: int) -> np.ndarray:
    """The last panel is padded with zeros."""
    *batch, depth, columns = weights.shape
    packed = np.zeros((*batch, math.ceil(columns / panel), depth, panel), weights.dtype)
    for number, start in enumerate(range(0, columns, panel)):
        packed[..., number, :, : min(panel, columns - start)] = weights[..., start : start + panel]
    return packed


def _padded_words(e: Emitter, data: View, packing: Packing) -> View:
    """Each word is a plane of its own, so that it is put together by whole vectors from the planes of an image."""
    (*outer, channels), bits = data.shape, 32 // packing.count
    data, last = data.with_layout(replace(data.layout, dtype=f"uint{bits}")), len(outer)
    words = e.allocate("int32", (*outer, ceildiv(channels, packing.count)), (0, last, *range(1, last)))

    def plane(view: View, number: int) -> View:
        return view.slice((*[0] * last, number), (*outer, 1))

    for word, first in enumerate(range(0, estimate(channels), packing.count)):
        parts = tuple(plane(data, channel) for channel in range(first, min(first + packing.count, estimate(channels))))
        wide = (f.cast(f.make("read", data.layout.dtype, value=i), "int32") for i in range(len(parts)))
        joined = reduce(
            partial(f.apply, "bitwise_or"), (f.apply("left_shift", x, i * bits) for i, x in enumerate(wide))
        )
        e.compute(Destination(Operands(joined, parts), plane(words, word)))
    return words


def as_words(e: Emitter, data: View, packing: Packing | None) -> View:
    """With the last axis taken four bytes at a time. It is the same memory, where that can be."""
    if packing is None:
        return data
    if data.shape[-1] % packing.count != 0:
        return _padded_words(e, data, packing)
    if data.layout.strides[-1] != 1 or any(
        size % packing.count != 0 for size in (data.offset, *data.layout.strides[:-1])
    ):
        data = e.rearranged(data)
    shape = (*data.shape[:-1], data.shape[-1] // packing.count)
    strides = (*(stride // packing.count for stride in data.layout.strides[:-1]), 1)
    return View(data.buffer, Layout("int32", shape, strides), data.offset // packing.count)


def _as_panels(right: View, first: Size, count: Size, width: Size, panel: int) -> View:
    (*batch, depth, _), (*steps, row, column) = right.shape, right.layout.strides
    layout = Layout(right.layout.dtype, (*batch, count, depth, width), (*steps, panel * column, row, column))
    return View(right.buffer, layout, right.offset + first * panel * column)


def computed_panels(e: Emitter, right: View, tiling: Tiling, rows: Size) -> View:
    """For an operand that is known only at run time. If few rows pass over it, it is used where it lies."""
    (*batch, depth, columns), panel = right.shape, tiling.panel
    if right.layout.is_contiguous_along(-1) and estimate(rows) < MIN_PASSES * tiling.rows:
        in_place = _as_panels(right, 0, ceildiv(columns, panel), panel, panel)
        return in_place.with_layout(Layout(right.layout.dtype, in_place.shape, (*in_place.layout.strides[:-1], 1)))
    packed, whole = e.allocate(right.layout.dtype, (*batch, ceildiv(columns, panel), depth, panel)), columns // panel
    for first, count, width in ((0, whole, panel), (whole, 1, columns % panel)):
        source = _as_panels(right, first, count, width, panel)
        e.copy(source, packed.slice((*[0] * len(batch), first, 0, 0), source.shape))
    return packed
