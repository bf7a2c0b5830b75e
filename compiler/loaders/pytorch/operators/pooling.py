"""Pooling and resizing, where the exporters drop an argument or assume a batch."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch

from compiler.loaders.pytorch.operators.arguments import Conversion, is_fixed, refusal
from compiler.loaders.pytorch.terms import Term, Writer

_RANKS = (1, 2, 3)


def _average(rank: int, o: Writer, x: Term, *settings: Any) -> Any:
    if x.known_dtype and not x.is_float:
        raise refusal(f"avg_pool{rank}d", ", of integers")
    if rank > 1 and settings[-1] is not None:
        raise refusal(f"avg_pool{rank}d", ", with divisor_override")
    return NotImplemented


def _average_windows(o: Writer, x: Term, axis: int, count: int) -> Term:
    """Averages one axis, which is counted from the end, over `count` windows that may overlap."""
    extent = x.extent(axis)
    numbers = o.constant([[number] for number in range(count)], torch.int64)
    starts, stops = numbers * extent / count, ((numbers + 1) * extent + (count - 1)) / count
    places = starts + o.Range(o.constant(0, torch.int64), (extent + (2 * count - 1)) / count, 1)
    inner = [1] * (-1 - axis)
    taken = o.Gather(x, o.Min(places, stops - 1), axis=axis)
    totals = o.ReduceSum(o.Where(o.Reshape(places < stops, [count, -1, *inner]), taken, 0), [axis], keepdims=0)
    return totals / o.CastLike(o.Reshape(stops - starts, [count, *inner]), x)


def _adaptive_average(rank: int, o: Writer, x: Term, sizes: Any) -> Any:
    """The exporters take only windows that divide a fixed size evenly."""
    if not is_fixed(sizes) or len(sizes) != rank or 0 in sizes:
        return NotImplemented
    if sizes == [1] * rank:
        has_batch = x.known_shape is None or x.rank == rank + 2
        return o.GlobalAveragePool(x) if has_batch else o.ReduceMean(x, list(range(-rank, 0)), keepdims=1)
    extents = x.known_shape[-rank:] if x.known_shape else [None] * rank
    windows = [extent // size for extent, size in zip(extents, sizes, strict=True) if extent and extent % size == 0]
    if len(windows) == rank and x.rank == rank + 2:
        return o.AveragePool(x, kernel_shape=windows, strides=windows)
    for axis, size in enumerate(sizes, start=-rank):
        x = _average_windows(o, x, axis, size)
    return x


def _resize(settings: dict[str, Any], o: Writer, x: Term, sizes: list[Any], align_corners: bool, *scales: Any) -> Any:
    """A scale that is given places the samples, though the size has been rounded down."""
    if align_corners and "antialias" in settings:
        raise refusal("interpolate", ", with both antialias and align_corners")
    if align_corners or not any(scales):
        return NotImplemented
    for extent, size, scale in zip(x.shape[2:], sizes, scales, strict=True):
        if not scale or (extent is not None and int(extent * scale) != size):
            raise refusal("upsample", ", with a scale that does not give its size")
    factors = o.constant([1.0, 1.0, *scales], torch.float32)
    return o.Resize(x, None, factors, coordinate_transformation_mode="half_pixel", **settings)


CONVERSIONS: dict[str, Conversion] = {
    **{f"avg_pool{rank}d": partial(_average, rank) for rank in _RANKS},
    **{f"adaptive_avg_pool{rank}d": partial(_adaptive_average, rank) for rank in _RANKS},
}
_LINEAR = ("linear1d", "bilinear2d", "trilinear3d")
_ANTIALIASED = {"antialias": 1, "exclude_outside": 1}
PROGRAM_CONVERSIONS: dict[str, Conversion] = {
    **{f"upsample_{kind}.default": partial(_resize, {"mode": "linear"}) for kind in _LINEAR},
    "upsample_bicubic2d.default": partial(_resize, {"mode": "cubic"}),
    "_upsample_bilinear2d_aa.default": partial(_resize, {"mode": "linear", **_ANTIALIASED}),
    "_upsample_bicubic2d_aa.default": partial(_resize, {"mode": "cubic", "cubic_coeff_a": -0.5, **_ANTIALIASED}),
}
