"""Schedules the kernels whose descriptions are the CPU's own."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from compiler.gpu import text
from compiler.gpu.packs import PackedStore, pack_type, read_pack, widest
from compiler.gpu.rows import schedule_reduction, schedule_statistics
from compiler.gpu.templates import Schedule, fill
from compiler.gpu.text import NotForGpuError, size
from compiler.ir.sizes import Size, ceildiv, product
from compiler.kernels.elementwise import Elementwise
from compiler.kernels.reduction import Reduction
from compiler.kernels.rows import RowNormalize, RowSoftmax
from compiler.kernels.scalar_ops import identity
from compiler.kernels.scans import Cumulative
from compiler.kernels.sliding import Sliding
from compiler.targets import Gpu

_MOST_UNROLLED = 9  # taps


def _thread_for_each_pack(store: PackedStore) -> tuple[Size, str, list[str]]:
    """The number of packs, and the declarations and names of the position of the one numbered `element`."""
    *outer, last = store.ending.output.shape
    packs = (*outer, last // store.width)
    declarations, (*at, pack) = text.unravel("element", packs, "p")
    return product(packs), declarations, [*at, f"{pack} * {store.width}"]


def _elementwise(kernel: Elementwise, gpu: Gpu, aligned: bool) -> Schedule:
    store = PackedStore(kernel.store, len(kernel.tensors), widest(aligned, kernel.store.output))
    count, position, at = _thread_for_each_pack(store)
    body = fill("elementwise", count=size(count), position=position, store=store.store(at))
    return Schedule(body, ceildiv(count, gpu.threads))


def _cumulative(kernel: Cumulative, gpu: Gpu, aligned: bool) -> Schedule:
    data, output = kernel.tensors
    outer, length, inner = data.shape
    position, (row, column) = text.unravel("element", (outer, inner), "p")
    stored = text.narrowed("before" if kernel.exclusive else "total", output.dtype)
    body = fill(
        "cumulative",
        count=size(outer * inner),
        position=position,
        type=text.compute_type(data.dtype),
        start=text.literal(identity(kernel.combine, data.dtype), data.dtype),
        length=size(length),
        term=text.load(0, data, [row, "i", column]),
        combine=text.apply(kernel.combine, data.dtype, "before", "term"),
        store=f"tensor1[{text.offset(output, [row, 'i', column])}] = {stored};",
    )
    return Schedule(body, ceildiv(outer * inner, gpu.threads))


def _sliding(kernel: Sliding, gpu: Gpu, aligned: bool) -> Schedule:
    data, weights = kernel.data, kernel.weights
    width = widest(aligned, data, kernel.store.output, *([weights] if weights else []))
    store = PackedStore(kernel.store, len(kernel.tensors), width)
    count, position, at = _thread_for_each_pack(store)
    find_tap, tap = text.unravel("tap", kernel.window.kernel, "t")
    place = text.reached(kernel.window, at[1:-1], tap)
    offsets = [(data, f"inside ? {text.offset(data, [at[0], *place, at[-1]])} : 0")]
    offsets += [(weights, text.offset(weights, [*tap, at[-1]]))] if weights else []
    reads, factors = [], []
    for number, (layout, offset) in enumerate(offsets):
        reads.append(
            f"const {pack_type(layout.dtype, width)} factor{number} = {read_pack(number, layout, offset, width)};"
        )
        factors.append(text.widened(f"factor{number}.at[part]", layout.dtype))
    averages = kernel.counted_padding is not None
    combine = "add" if weights or averages else "maximum"
    taps = math.prod(kernel.window.kernel)
    body = fill(
        "sliding",
        count=size(count),
        position=position,
        width=width,
        type=text.compute_type(data.dtype),
        start=text.literal(identity(combine, data.dtype), data.dtype),
        taps=taps,
        unrolled=min(taps, _MOST_UNROLLED),
        place=find_tap,
        counts=text.within(place, data.shape[1:-1], kernel.counted_padding),
        inside=text.within(place, data.shape[1:-1]),
        reads="\n".join(reads),
        term=" * ".join(factors),
        combine=text.apply(combine, data.dtype, "a", "b"),
        store=store.store(at, "totals[part] / max(counted, 1)" if averages else "totals[part]"),
    )
    return Schedule(body, ceildiv(count, gpu.threads))


_SCHEDULES: dict[type, Callable[[Any, Gpu, bool], Schedule]] = {
    Cumulative: _cumulative,
    Elementwise: _elementwise,
    Reduction: schedule_reduction,
    RowNormalize: schedule_statistics,
    RowSoftmax: schedule_statistics,
    Sliding: _sliding,
}


def schedule(kernel: object, gpu: Gpu, aligned: bool) -> Schedule:
    """With `aligned`, each of the kernel's tensors starts at a multiple of 16 bytes."""
    if type(kernel) not in _SCHEDULES:
        raise NotForGpuError(type(kernel).__name__.removeprefix("Row"))
    return _SCHEDULES[type(kernel)](kernel, gpu, aligned)
