"""Pooling and resizing, where the exporters drop an argument or assume a batch."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch

from compiler.loaders.pytorch.operators.arguments import Conversion, refusal
from compiler.loaders.pytorch.terms import Term, Writer

_RANKS = (1, 2, 3)


def _average(rank: int, o: Writer, x: Term, *settings: Any) -> Any:
    if x.known_dtype and not x.is_float:
        raise refusal(f"avg_pool{rank}d", ", of integers")
    if rank > 1 and settings[-1] is not None:
        raise refusal(f"avg_pool{rank}d", ", with divisor_override")
    return NotImplemented


def _unbatched_global_average(rank: int, o: Writer, x: Term, sizes: Any) -> Any:
    if x.known_shape is None or x.rank != rank + 1 or sizes != [1] * rank:
        return NotImplemented
    return o.ReduceMean(x, list(range(1, x.rank)), keepdims=1)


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


CONVERSIONS: dict[str, Conversion] = {f"avg_pool{rank}d": partial(_average, rank) for rank in _RANKS}
SCRIPT_CONVERSIONS: dict[str, Conversion] = {
    f"adaptive_avg_pool{rank}d": partial(_unbatched_global_average, rank) for rank in _RANKS
}
_LINEAR = ("linear1d", "bilinear2d", "trilinear3d")
_ANTIALIASED = {"antialias": 1, "exclude_outside": 1}
PROGRAM_CONVERSIONS: dict[str, Conversion] = {
    **{f"upsample_{kind}.default": partial(_resize, {"mode": "linear"}) for kind in _LINEAR},
    "upsample_bicubic2d.default": partial(_resize, {"mode": "cubic"}),
    "_upsample_bilinear2d_aa.default": partial(_resize, {"mode": "linear", **_ANTIALIASED}),
    "_upsample_bicubic2d_aa.default": partial(_resize, {"mode": "cubic", "cubic_coeff_a": -0.5, **_ANTIALIASED}),
}
