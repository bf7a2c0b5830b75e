"""Operators that round floats to a grid of levels, and leave them as floats."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from compiler.loaders.onnx_writer import OnnxWriter, Wire


def _marked(w: OnnxWriter, x: Wire, step: Any, zero: np.ndarray) -> Wire:
    """`x` is on the grid already. The pair tells verification and --precision that the model is quantised."""
    return w.DequantizeLinear(w.QuantizeLinear(x, step, zero), step, zero)


def fake_quantise(w: OnnxWriter, o: Any, x: Wire, least: np.float32, most: np.float32) -> Wire:
    """The range is moved so that it holds 0 exactly. Halves round up. The float32 steps are in TensorFlow's order."""
    if least == most == 0:
        return w.Expand(w.scalar(0, x.dtype), w.Shape(x))
    first, last = np.float32(o.narrow_range), np.float32(2**o.num_bits - 1)
    step = (most - least) / (last - first)
    scale = (last - first) / (most - least)
    zero = np.float32(math.floor(float(np.clip(first - least / step, first, last)) + 0.5))
    least, most = (first - zero) * step, (last - zero) * step
    levels = w.Mul(w.Sub(w.Clip(x, least, most), least), scale)
    y = w.Mul(w.Floor(w.Add(w.Sub(levels, zero - first), 0.5)), step)
    return _marked(w, y, step, np.array(zero, np.uint8)) if o.num_bits <= 8 else y


def quantise_and_back(w: OnnxWriter, o: Any, x: Wire, least: Wire, most: Wire, bits: Wire | None = None) -> Wire:
    """The grid is centred on 0, and is the finest that holds both ends of the range."""
    width = o.num_bits if bits is None else bits.known()[0]
    last = float(2 ** (width - o.signed_input) - 1)
    first = -(last + 1 - o.narrow_range) if o.signed_input else 0.0
    if not o.range_given:
        others = None if o.axis == -1 else [axis for axis in range(x.rank) if axis != o.axis]
        settings = {"noop_with_empty_axes": int(others is not None)}
        least, most = w.ReduceMin(x, others, **settings), w.ReduceMax(x, others, **settings)
    elif o.axis != -1:
        least, most = (w.leading(end, x.rank - 1 - o.axis) for end in (least, most))

    def scale_for(level: float, end: Wire) -> Wire:
        return w.Where(w.Greater(w.Mul(end, level), 0.0), w.Div(level, end), float(np.finfo(x.dtype).max))

    from_least, from_most = scale_for(first, least), scale_for(last, most)
    least_binds = w.Less(from_least, from_most)
    step = w.Where(least_binds, w.Div(least, first or 1.0), w.Div(most, last))
    if o.range_given:
        x = w.Min(x, w.Where(least_binds, w.Mul(step, last), most))
        x = w.Max(x, w.Where(least_binds, least, w.Mul(step, first)))
    levels = w.Mul(x, w.Min(from_least, from_most))
    half_up = getattr(o, "round_mode", "") == "HALF_UP"
    y = w.Mul(w.Floor(w.Add(levels, 0.5)) if half_up else w.Round(levels), step)
    if o.range_given and o.axis == -1 and width <= 8 and x.dtype == "float32":
        return _marked(w, y, step, np.zeros((), np.int8 if o.signed_input else np.uint8))
    return y


CONVERTERS: dict[str, Callable[..., Any]] = {
    **{f"QuantizeAndDequantizeV{version}": quantise_and_back for version in (2, 3, 4)},
    "FakeQuantWithMinMaxArgs": lambda w, o, x: fake_quantise(w, o, x, np.float32(o.min), np.float32(o.max)),
    "FakeQuantWithMinMaxVars": lambda w, o, x, *ends: fake_quantise(w, o, x, *(np.float32(*e.known()) for e in ends)),
}
