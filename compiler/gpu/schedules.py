"""Fills the templates in `c/` from the kernels' descriptions, which are the CPU's own."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from string import Template
from typing import Any

from compiler.gpu import text
from compiler.gpu.text import NotForGpuError, size
from compiler.ir.layout import Layout
from compiler.ir.ops import Window
from compiler.ir.sizes import Size, ceildiv, estimate, product
from compiler.kernels.elementwise import Elementwise
from compiler.kernels.gemm.product import Product
from compiler.kernels.reduction import Reduction
from compiler.kernels.rows import RowNormalize, RowSoftmax
from compiler.kernels.scalar_ops import identity
from compiler.kernels.scans import Cumulative
from compiler.kernels.sliding import Sliding
from compiler.targets import Gpu

_TERMS_PER_THREAD = 4  # below this, sharing a row costs more than it saves
_LONG_ROW = 256  # a row this long is shared even where its neighbours lie closer in memory
_BLOCK = 256
_LOADS = 4  # of each operand, by each thread, in a step of a product


@dataclass(frozen=True)
class Schedule:
    body: str
    groups: Size


@cache
def template(name: str) -> str:
    source = (Path(__file__).parent / "c" / name).read_text()
    return re.sub(r"(?s)/\*.*?\*/", "", source)


def _fill(file: str, **values: Any) -> str:
    return Template(template(f"{file}.cl")).substitute(values)


def _elementwise(kernel: Elementwise, gpu: Gpu) -> Schedule:
    count = product(kernel.store.output.shape)
    position, at = text.unravel("element", kernel.store.output.shape, "p")
    body = _fill(
        "elementwise", count=size(count), position=position, store=text.store(kernel.store, len(kernel.tensors), at)
    )
    return Schedule(body, ceildiv(count, gpu.threads))


def _cumulative(kernel: Cumulative, gpu: Gpu) -> Schedule:
    data, output = kernel.tensors
    outer, length, inner = data.shape
    position, (row, column) = text.unravel("element", (outer, inner), "p")
    body = _fill(
        "cumulative",
        count=size(outer * inner),
        position=position,
        type=text.compute_type(data.dtype),
        start=text.literal(identity(kernel.combine, data.dtype), data.dtype),
        length=size(length),
        term=text.load(0, data, [row, "i", column]),
        combine=text.apply(kernel.combine, data.dtype, "before", "term"),
        store=text.assign(1, output, [row, "i", column], "before" if kernel.exclusive else "total"),
    )
    return Schedule(body, ceildiv(outer * inner, gpu.threads))


def _reached(window: Window, pixel: Sequence[str], tap: Sequence[str]) -> list[str]:
    axes = zip(pixel, window.strides, window.before, tap, window.dilations, strict=True)
    return [f"{at} * {stride} - {before} + {step} * {dilation}" for at, stride, before, step, dilation in axes]


def _within(place: Sequence[str], extents: Sequence[Size], margins: Sequence[tuple[int, int]] | None = None) -> str:
    axes = zip(place, extents, margins or [(0, 0)] * len(place), strict=True)
    return " && ".join(f"(u32)({at} + {low}) < (u32){size(extent + low + high)}" for at, extent, (low, high) in axes)


def _sliding(kernel: Sliding, gpu: Gpu) -> Schedule:
    shape, dtype, space = kernel.store.output.shape, kernel.data.dtype, kernel.data.shape[1:-1]
    (position, at), (taps, tap) = text.unravel("element", shape, "p"), text.unravel("tap", kernel.window.kernel, "t")
    place = _reached(kernel.window, at[1:-1], tap)
    term = text.load(0, kernel.data, [at[0], *place, at[-1]])
    combine = "add" if kernel.weights or kernel.counted_padding is not None else "maximum"
    body = _fill(
        "sliding",
        count=size(product(shape)),
        position=position,
        type=text.compute_type(dtype),
        start=text.literal(identity(combine, dtype), dtype),
        taps=math.prod(kernel.window.kernel),
        place=taps,
        counts=_within(place, space, kernel.counted_padding),
        inside=_within(place, space),
        term=f"{term} * {text.load(1, kernel.weights, [*tap, at[-1]])}" if kernel.weights else term,
        combine=text.apply(combine, dtype, "a", "b"),
        averaged=int(kernel.counted_padding is not None),
        store=text.store(kernel.store, len(kernel.tensors), at),
    )
    return Schedule(body, ceildiv(product(shape), gpu.threads))


class _Rows:
    def __init__(self, gpu: Gpu, dtype: str, kept: Sequence[Size], length: Size, across: bool = False) -> None:
        """With `across`, neighbouring rows lie closer in memory than a row's own elements."""
        self.gpu, self.dtype, self.rows, self.length = gpu, dtype, product(kept), length
        useful = 1 if across and estimate(length) < _LONG_ROW else max(1, estimate(length) // _TERMS_PER_THREAD)
        self.width = min(gpu.threads, 1 << useful.bit_length() - 1)
        self.position, self.at = text.unravel("row", kept, "p")
        self.folds: list[str] = []

    def fold(self, name: str, combine: str, term: str, steps: str = "") -> None:
        start, combined = (
            text.literal(identity(combine, self.dtype), self.dtype),
            text.apply(combine, self.dtype, "a", "b"),
        )
        values = {
            "type": text.compute_type(self.dtype),
            "width": self.width,
            "length": size(self.length),
            "block": _BLOCK,
        }
        self.folds.append(_fill("fold", name=name, start=start, combine=combined, term=term, steps=steps, **values))

    def finish(self, stored: Size, result: str, store: str) -> Schedule:
        values = {
            "type": text.compute_type(self.dtype),
            "width": self.width,
            "rows": size(self.rows),
            "stored": size(stored),
        }
        body = _fill("rows", position=self.position, folds="\n".join(self.folds), result=result, store=store, **values)
        return Schedule(body, ceildiv(self.rows, self.gpu.threads // self.width))


def _reduction(kernel: Reduction, gpu: Gpu) -> Schedule:
    rows = _Rows(gpu, kernel.term.formula.dtype, kernel.store.output.shape, product(kernel.reduced), kernel.along_kept)
    position, reduced = text.unravel("at", kernel.reduced, "r")
    steps, term = text.evaluate(kernel.term, 0, [*rows.at, *reduced])
    rows.fold("total", kernel.combine, term, f"{position}\n{steps}")
    return rows.finish(1, "total", text.store(kernel.store, len(kernel.tensors), rows.at))


def _row_statistics(kernel: RowSoftmax | RowNormalize, gpu: Gpu) -> Schedule:
    *kept, length = kernel.data.shape
    rows = _Rows(gpu, kernel.data.dtype, kept, length)
    x = text.load(0, kernel.data, [*rows.at, "at"])
    if isinstance(kernel, RowSoftmax):
        rows.fold("peak", "maximum", x)
        rows.fold("total", "add", f"exp({x} - peak)")
        result = f"{x} - peak - log(total)" if kernel.log else f"exp({x} - peak) / total"
    else:
        if kernel.centre:
            rows.fold("total", "add", x)
            x = f"({x} - total / {size(length)})"
        rows.fold("squares", "add", f"{x} * {x}")
        result = f"{x} / sqrt(squares / {size(length)} + {text.literal(kernel.epsilon, kernel.data.dtype)})"
    return rows.finish(length, result, text.store(kernel.store, len(kernel.tensors), [*rows.at, "at"]))


def _product(kernel: Product, gpu: Gpu) -> Schedule:
    rank, shape, run, side = (
        kernel.batch_rank,
        kernel.store.output.shape,
        kernel.left.shape[-1],
        math.isqrt(gpu.threads),
    )
    batches, rows, columns = product(shape[:rank]), product(shape[rank:-1]), shape[-1]

    def groups(cell: int) -> Size:
        return batches * ceildiv(rows, side * cell) * ceildiv(columns, side * cell)

    # The largest tile that still leaves enough of them to fill the GPU.
    fitting = [cell for cell in (4, 2) if side * cell // 2 < min(estimate(rows), estimate(columns))]
    cell = next((cell for cell in fitting if estimate(groups(cell)) >= gpu.busy_groups), 1)
    batch_position, batch = text.unravel("GROUP / (column_tiles * row_tiles)", shape[:rank], "b")
    row_position, row = text.unravel("row", shape[rank:-1], "p")
    if kernel.window:
        pixel_position, (image, *pixel) = text.unravel("row", kernel.pixels, "q")
        tap_position, (*tap, channel) = text.unravel("k", (*kernel.window.kernel, run), "t")
        place = _reached(kernel.window, pixel, tap)
        left_place, left = f"{pixel_position}\n{tap_position}", [*batch, image, *place, channel]
        inside = _within(place, kernel.left.shape[rank + 1 : -1]) if kernel.zeros else "1"
    else:
        left_place, own = text.unravel("row", kernel.left.shape[rank:-1], "q")
        left, inside = [*batch, *own, "k"], "1"
    assert isinstance(kernel.right, Layout)  # for a GPU, weights are widened while compiling
    panel = kernel.tiling.panel
    body = _fill(
        "product",
        type=text.compute_type(kernel.tiling.micro_kernel.total),
        cell=cell,
        tile=side * cell,
        step=_LOADS * side // cell,
        loads=_LOADS,
        rows=size(rows),
        columns=size(columns),
        depth=size(run * kernel.taps),
        batch=batch_position,
        left_place=left_place,
        inside=inside,
        left=text.load(0, kernel.left, left),
        right=text.load(1, kernel.right, [*batch, f"column / {panel}", "k", f"column % {panel}"]),
        row_position=row_position,
        store=text.store(kernel.store, len(kernel.tensors), [*batch, *row, "column"]),
    )
    return Schedule(body, groups(cell))


_SCHEDULES: dict[type, Callable[[Any, Gpu], Schedule]] = {
    Cumulative: _cumulative,
    Elementwise: _elementwise,
    Product: _product,
    Reduction: _reduction,
    RowNormalize: _row_statistics,
    RowSoftmax: _row_statistics,
    Sliding: _sliding,
}


def schedule(kernel: object, gpu: Gpu) -> Schedule:
    if type(kernel) not in _SCHEDULES:
        raise NotForGpuError(type(kernel).__name__.removeprefix("Row"))
    return _SCHEDULES[type(kernel)](kernel, gpu)
