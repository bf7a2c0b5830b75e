"""Operators that slide a window: pools, patches and transposed convolutions."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from compiler.loaders.onnx_writer import OnnxWriter, Wire


@dataclass(frozen=True)
class Window:
    """Along one axis."""

    size: int
    stride: int
    dilation: int
    padding: str  # SAME, VALID or EXPLICIT
    before: int = 0
    after: int = 0

    @property
    def span(self) -> int:
        return (self.size - 1) * self.dilation + 1


def _windows(o: Any, sizes: Sequence[int], strides: Sequence[int], dilations: Sequence[int] = ()) -> list[Window]:
    """One for every axis of the tensor."""
    pads = getattr(o, "explicit_paddings", None) or [0] * 2 * len(sizes)
    settings = zip(sizes, strides, dilations or [1] * len(sizes), strict=True)
    return [Window(*each, o.padding, *pads[2 * axis : 2 * axis + 2]) for axis, each in enumerate(settings)]


def _channel_axis(o: Any, rank: int) -> int:
    return 1 if getattr(o, "data_format", "NHWC").startswith("NC") else rank - 1


def _in_channels_first(w: OnnxWriter, x: Wire, order: list[int], apply: Callable[[Wire], Wire]) -> Wire:
    if order == sorted(order):
        return apply(x)
    return w.Transpose(apply(w.Transpose(x, perm=order)), perm=np.argsort(order).tolist())


def _unfolded(w: OnnxWriter, x: Wire, axis: int, window: Window, fill: Wire) -> Wire:
    """Replaces an axis by two: the window's place, and the place within the window."""
    extent = w.length(x, axis)
    before: Any = window.before
    if window.padding == "SAME":
        count = w.Div(w.Add(extent, window.stride - 1), window.stride)
        before = w.Div(w.Max(w.Sub(w.Add(w.Mul(w.Sub(count, 1), window.stride), window.span), extent), 0), 2)
    else:
        room = w.Add(extent, window.before + window.after - window.span + window.stride)
        count = w.Div(w.Max(room, 0), window.stride)
    starts = w.Sub(w.Mul(w.count(count), window.stride), before)
    at = w.Add(w.leading(starts, 1), list(range(0, window.span, window.dilation)))
    if window.padding == "VALID":
        return w.Gather(x, at, axis=axis)
    nearest = w.Min(w.Max(at, 0), w.Sub(extent, 1))
    return w.Where(w.leading(w.Equal(at, nearest), x.rank - 1 - axis), w.Gather(x, nearest, axis=axis), fill)


def patches(w: OnnxWriter, o: Any, x: Wire) -> Wire:
    windows = _windows(o, o.ksizes, o.strides, o.rates)
    depth = w.Mul(w.length(x, 3), o.ksizes[1] * o.ksizes[2])
    for axis in (2, 1):
        x = _unfolded(w, x, axis, windows[axis], w.scalar(0, x.dtype))
    x = w.Transpose(x, perm=[0, 1, 3, 2, 4, 5])
    return w.Reshape(x, w.joined(w.Shape(x, end=3), depth), allowzero=1)


def pool(kind: str, w: OnnxWriter, o: Any, x: Wire, *given: Wire) -> Wire:
    windows = _windows(o, *([setting.known() for setting in given] or (o.ksize, o.strides)))
    channels = _channel_axis(o, len(windows))
    space = [axis for axis in range(1, len(windows)) if axis != channels]
    if kind == "MaxPool" and (not x.is_float or windows[channels].span > 1):  # ONNX's pools take neither
        lowest = w.scalar(-np.inf if x.is_float else np.iinfo(x.dtype).min, x.dtype)
        for axis, window in enumerate(windows):
            x = w.ReduceMax(_unfolded(w, x, axis, window, lowest), [axis + 1], keepdims=0)
        return x
    if any((windows[axis].size, windows[axis].stride) != (1, 1) for axis in (0, channels)):
        raise ValueError("it pools across the batch or the channels")
    windows = [windows[axis] for axis in space]
    settings: dict[str, Any] = {"pads": [each.before for each in windows] + [each.after for each in windows]}
    if o.padding == "SAME":
        settings = {"auto_pad": "SAME_UPPER"}
    settings |= {"kernel_shape": [each.size for each in windows], "strides": [each.stride for each in windows]}
    return _in_channels_first(w, x, [0, channels, *space], partial(getattr(w, kind), **settings))


def convolve_transposed(w: OnnxWriter, x: Wire, kernel: Wire, windows: Sequence[Window], sizes: Sequence[Wire]) -> Wire:
    """`x` and `kernel` are in ONNX's layouts. `sizes` are the result's extents in space."""
    settings = {"strides": [each.stride for each in windows], "dilations": [each.dilation for each in windows]}
    if x.ranked and None not in x.shape[2:] and all(size.data is not None for size in sizes):
        befores, afters = [], []
        for window, extent, size in zip(windows, x.shape[2:], sizes, strict=True):
            surplus = ((extent or 0) - 1) * window.stride + window.span - size.known()[0]
            befores.append(max(surplus, 0) // 2 if window.padding == "SAME" else window.before)
            afters.append(surplus - befores[-1])
        pads = befores + [max(after, 0) for after in afters]
        return w.ConvTranspose(x, kernel, pads=pads, output_padding=[max(-after, 0) for after in afters], **settings)
    y = w.ConvTranspose(x, kernel, **settings)
    for axis, (window, size) in enumerate(zip(windows, sizes, strict=True), 2):
        surplus = w.Sub(w.length(y, axis), size)
        before = w.Div(w.Max(surplus, 0), 2) if window.padding == "SAME" else w.scalar(window.before)
        y = w.Pad(y, w.joined(0, w.Max(w.Sub(before, surplus), 0)), None, [axis])
        y = w.Slice(y, w.joined(before), w.joined(w.Add(before, size)), [axis])
    return y


def input_gradient(w: OnnxWriter, o: Any, shape: Wire, kernel: Wire, x: Wire) -> Wire:
    """TensorFlow's name for a transposed convolution."""
    rank = len(o.strides)
    channels = _channel_axis(o, rank)
    space = [axis for axis in range(1, rank) if axis != channels]
    taps = dict(zip(space, kernel.shape, strict=False))
    windows = _windows(o, [taps.get(axis) or 1 for axis in range(rank)], o.strides, o.dilations)
    sizes = [w.item(shape, i) for i in (range(2) if shape.shape == (2,) else space)]
    kernel = w.Transpose(kernel, perm=[rank - 1, rank - 2, *range(rank - 2)])
    apply = partial(convolve_transposed, w, kernel=kernel, windows=[windows[axis] for axis in space], sizes=sizes)
    return _in_channels_first(w, x, [0, channels, *space], apply)


CONVERTERS: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(("AvgPool", "AvgPool3D"), partial(pool, "AveragePool")),
    **dict.fromkeys(("MaxPool", "MaxPoolV2", "MaxPool3D"), partial(pool, "MaxPool")),
    "Conv2DBackpropInput": input_gradient,
    "Conv3DBackpropInputV2": input_gradient,
    "ExtractImagePatches": patches,
}
