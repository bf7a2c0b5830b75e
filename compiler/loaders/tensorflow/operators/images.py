"""Resizing, cropping and colour, on channels-last images.

Positions are float32, in TensorFlow's order of operations, since one that rounds the other way picks another pixel.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial, reduce
from typing import Any

from compiler.errors import UnsupportedAttributeError
from compiler.loaders.onnx_writer import OnnxWriter, Wire

_CUBIC_TABLE = 1024.0  # TensorFlow looks its cubic weights up in a table of this many steps


@dataclass(frozen=True)
class _Axis:
    """The height or the width, while it is resized."""

    w: OnnxWriter
    x: Wire
    number: int
    new: Wire
    align_corners: bool
    half_pixel: bool

    def old(self) -> Wire:
        return self.w.cast(self.w.length(self.x, self.number), "float32")

    def scale(self) -> Wire:
        w = self.w
        old, new = self.old(), w.cast(self.new, "float32")
        if not self.align_corners:
            return w.Div(old, new)
        return w.Where(w.Greater(new, 1.0), w.Div(w.Sub(old, 1.0), w.Sub(new, 1.0)), old)

    def scaled(self, offset: float) -> Wire:
        w = self.w
        return w.Mul(w.Add(w.cast(w.count(self.new), "float32"), offset), self.scale())

    def centres(self) -> Wire:
        return self.w.Sub(self.scaled(0.5), 0.5) if self.half_pixel else self.scaled(0.0)

    def pick(self, at: Wire) -> Wire:
        w = self.w
        last = w.Sub(w.length(self.x, self.number), 1)
        return w.Gather(self.x, w.Min(w.Max(w.cast(at, "int64"), 0), last), axis=self.number)

    def spread(self, weights: Wire) -> Wire:
        return self.w.leading(weights, 3 - self.number)


def _round_half_up(w: OnnxWriter, x: Wire) -> Wire:
    """Adding a half could itself round."""
    whole = w.Floor(x)
    return w.Where(w.Less(w.Sub(x, whole), 0.5), whole, w.Add(whole, 1.0))


def nearest(w: OnnxWriter, axis: _Axis) -> Wire:
    at = axis.scaled(0.5 if axis.half_pixel else 0.0)
    return axis.pick(_round_half_up(w, at) if axis.align_corners else w.Floor(at))


def _between(w: OnnxWriter, low: Wire, high: Wire, share: Wire) -> Wire:
    return w.Add(low, w.Mul(w.Sub(high, low), share))


def linear(w: OnnxWriter, axis: _Axis) -> Wire:
    return _interpolated(w, axis, axis.centres())


def fixed_point_linear(w: OnnxWriter, axis: _Axis) -> Wire:
    """LiteRT's kernel for signed integers rounds the scale to a 1024th."""
    old, new = w.length(axis.x, axis.number), axis.new
    if axis.align_corners:
        old, new = w.Sub(old, 1), w.Max(w.Sub(new, 1), 1)
    scale = w.Div(w.Add(w.Mul(old, 1024), w.Div(new, 2)), new)
    at = w.Mul(w.count(axis.new), scale)
    if axis.half_pixel:
        at = w.Add(at, w.Sub(w.Div(scale, 2), 512))
    return _interpolated(w, axis, w.Div(w.cast(at, "float32"), 1024.0))


def _interpolated(w: OnnxWriter, axis: _Axis, at: Wire) -> Wire:
    low = w.Floor(at)
    return _between(w, axis.pick(low), axis.pick(w.Ceil(at)), axis.spread(w.Sub(at, low)))


def cubic(w: OnnxWriter, axis: _Axis) -> Wire:
    """With half-pixel centres this is Keys' kernel, without the taps that fall outside the image."""
    at, a = axis.centres(), -0.5 if axis.half_pixel else -0.75
    base = w.Floor(at)
    share = w.Div(w.Round(w.Mul(w.Sub(at, base), _CUBIC_TABLE)), _CUBIC_TABLE)
    weights, pixels = [], []
    for offset in (-1.0, 0.0, 1.0, 2.0):
        distance = w.Abs(w.Sub(share, offset))
        first, *rest = (a + 2, -a - 3, 0.0, 1.0) if offset in (0, 1) else (a, -5 * a, 8 * a, -4 * a)
        weight = w.scalar(first, "float32")
        for coefficient in rest:
            weight = w.Add(w.Mul(weight, distance), coefficient)
        tap = w.Add(base, offset)
        if axis.half_pixel:
            weight = w.Where(w.And(w.GreaterOrEqual(tap, 0.0), w.Less(tap, axis.old())), weight, 0.0)
        weights.append(weight)
        pixels.append(axis.pick(tap))
    total = reduce(w.Add, weights)
    return reduce(w.Add, [w.Mul(x, axis.spread(w.Div(each, total))) for x, each in zip(pixels, weights, strict=True)])


def area(w: OnnxWriter, axis: _Axis) -> Wire:
    """Each pixel weighs as much as the output's cell covers of it."""
    old = axis.x.shape[axis.number] if axis.x.ranked else None
    if old is None or axis.new.data is None:
        raise UnsupportedAttributeError("a free height or width is not supported.")
    start, stop = axis.scaled(0.0), axis.scaled(1.0)
    most = old / axis.new.known()[0]
    if axis.align_corners and axis.new.known()[0] > 1:
        most = (old - 1) / (axis.new.known()[0] - 1)
    terms = []
    for offset in range(math.ceil(most) + 1):
        tap = w.Add(w.Floor(start), float(offset))
        covered = axis.spread(w.Sub(w.Min(stop, w.Add(tap, 1.0)), w.Max(start, tap)))
        terms.append(w.Where(w.Greater(covered, 0.0), w.Mul(axis.pick(tap), covered), 0.0))
    return w.Div(reduce(w.Add, terms), axis.scale())


Method = Callable[[OnnxWriter, _Axis], Wire]


def resize(method: Method, w: OnnxWriter, x: Wire, size: Wire, align_corners: bool, half_pixel: bool) -> Wire:
    x = x if method is nearest else w.cast(x, "float32")
    for number in (2, 1):
        x = method(w, _Axis(w, x, number, w.item(size, number - 1), align_corners, half_pixel))
    return x


def _resize(method: Method, w: OnnxWriter, o: Any, x: Wire, size: Wire) -> Wire:
    return resize(method, w, x, size, o.align_corners, getattr(o, "half_pixel_centers", False))


def crop_and_resize(w: OnnxWriter, o: Any, x: Wire, boxes: Wire, owners: Wire, size: Wire) -> Wire:
    def positions(axis: int) -> tuple[Wire, Wire]:
        """For each box: where its rows or columns lie, moved into the image, and whether they were in it."""
        start, stop = (w.Gather(boxes, [axis - 1 + corner], axis=1) for corner in (0, 2))
        last = w.cast(w.Sub(w.length(x, axis), 1), "float32")
        count = w.item(size, axis - 1)
        gaps = w.cast(w.Sub(count, 1), "float32")
        step = w.Div(w.Mul(w.Sub(stop, start), last), gaps)
        spread = w.Add(w.Mul(start, last), w.Mul(w.cast(w.count(count), "float32"), step))
        at = w.Where(w.Greater(gaps, 0.0), spread, w.Mul(w.Mul(w.Add(start, stop), 0.5), last))
        at = w.Unsqueeze(at, [3 - axis])
        inside = w.And(w.GreaterOrEqual(at, 0.0), w.LessOrEqual(at, last))
        return w.Where(inside, at, 0.0), inside

    pixels = w.Flatten(w.cast(x, "float32"), axis=3)
    first_rows = w.leading(w.Mul(w.integers(owners), w.length(x, 1)), 2)

    def pick(row: Wire, column: Wire) -> Wire:
        start = w.Mul(w.Add(first_rows, w.cast(row, "int64")), w.length(x, 2))
        return w.Gather(pixels, w.Add(start, w.cast(column, "int64")))

    def blend(at: Wire, take: Callable[[Wire], Wire]) -> Wire:
        if o.method == "nearest":
            return take(_round_half_up(w, at))
        return _between(w, take(w.Floor(at)), take(w.Ceil(at)), w.leading(w.Sub(at, w.Floor(at)), 1))

    rows, row_inside = positions(1)
    columns, column_inside = positions(2)
    y = blend(rows, lambda row: blend(columns, partial(pick, row)))
    return w.Where(w.leading(w.And(row_inside, column_inside), 1), y, float(o.extrapolation_value))


def adjust_saturation(w: OnnxWriter, o: Any, x: Wire, factor: Wire) -> Wire:
    """The brightest channel stays, and the others keep their relative distances below it."""
    value = w.ReduceMax(x, [-1])
    spread = w.Sub(value, w.ReduceMin(x, [-1]))
    wanted = w.Max(w.Min(w.Mul(spread, w.cast(factor, x.dtype)), value), 0.0)
    depth = w.Where(w.Greater(spread, 0.0), w.Div(w.Sub(value, x), spread), 0.0)
    return w.Sub(value, w.Mul(depth, wanted))


CONVERTERS: dict[str, Callable[..., Any]] = {
    "AdjustSaturation": adjust_saturation,
    "CropAndResize": crop_and_resize,
    "ResizeArea": partial(_resize, area),
    "ResizeBicubic": partial(_resize, cubic),
    "ResizeBilinear": partial(_resize, linear),
    "ResizeNearestNeighbor": partial(_resize, nearest),
}
