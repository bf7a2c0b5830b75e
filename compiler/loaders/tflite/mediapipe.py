"""MediaPipe's custom operators. Their options are C structures of integers."""

from __future__ import annotations

import struct
from collections.abc import Callable
from typing import Any

from compiler.errors import UnsupportedAttributeError
from compiler.loaders.onnx_writer import OnnxWriter, Wire
from compiler.loaders.tensorflow.operators.windows import Window, convolve_transposed

_SAME = 1
_TO_NCHW, _TO_NHWC = [0, 3, 1, 2], [0, 2, 3, 1]


def _transpose_conv(w: OnnxWriter, options: bytes, x: Wire, kernel: Wire, bias: Wire) -> Wire:
    padding, stride_x, stride_y = struct.unpack_from("<3i", options)
    windows, sizes = [], []
    for axis, stride in ((1, stride_y), (2, stride_x)):
        taps = kernel.shape[axis] or 1
        extent = x.shape[axis]
        if extent is None:
            raise UnsupportedAttributeError("a free image size is not supported.")
        padded = max(0, taps - (extent - 1) % stride - 1) if padding == _SAME else 0
        windows.append(Window(taps, stride, 1, "EXPLICIT", padded // 2))
        sizes.append(w.scalar(stride * (extent - 1) + taps - padded))
    y = convolve_transposed(w, w.Transpose(x, perm=_TO_NCHW), w.Transpose(kernel, perm=[3, 0, 1, 2]), windows, sizes)
    return w.Add(w.Transpose(y, perm=_TO_NHWC), bias)


def _window(options: bytes) -> tuple[int, int]:
    _, stride_x, stride_y, width, height, activation = struct.unpack_from("<6i", options)
    if (stride_x, stride_y) != (width, height) or activation:
        raise UnsupportedAttributeError("only windows that tile the image, with no activation, are supported.")
    return height, width


def _extents(x: Wire) -> list[int]:
    if None in x.shape[1:]:
        raise UnsupportedAttributeError("a free image size is not supported.")
    return [extent or 0 for extent in x.shape[1:]]


def _pool_with_places(w: OnnxWriter, options: bytes, x: Wire) -> list[Wire]:
    """A place counts down a window's columns, as LiteRT's do, so that the same one of equal values wins."""
    height, width = _window(options)
    rows, columns, channels = _extents(x)
    if rows % height or columns % width:
        raise UnsupportedAttributeError("an image that is not a whole number of windows is not supported.")
    tiled = w.Reshape(x, [-1, rows // height, height, columns // width, width, channels])
    windows = w.Reshape(w.Transpose(tiled, perm=[0, 1, 3, 4, 2, 5]), [0, 0, 0, width * height, channels])
    return [w.ReduceMax(windows, [3], keepdims=0), w.ArgMax(windows, axis=3, keepdims=0)]


def _unpool(w: OnnxWriter, options: bytes, x: Wire, places: Wire) -> Wire:
    height, width = _window(options)
    rows, columns, channels = _extents(x)
    numbers = w.Transpose(w.Reshape(w.count(w.scalar(height * width)), [width, 1, height, 1]), perm=[2, 1, 0, 3])
    chosen = w.Equal(w.Unsqueeze(w.integers(places), [2, 4]), numbers)
    spread = w.Where(chosen, w.Unsqueeze(x, [2, 4]), 0.0)
    return w.Reshape(spread, [-1, rows * height, columns * width, channels])


CONVERTERS: dict[str, Callable[..., Any]] = {
    "Convolution2DTransposeBias": _transpose_conv,
    "MaxPoolingWithArgmax2D": _pool_with_places,
    "MaxUnpooling2D": _unpool,
}
