"""MXNet's Pooling, and Pooling_v1, which pads with zeros that count as data."""

from __future__ import annotations

import math
from typing import NamedTuple

from compiler.errors import InvalidAttributeError, UnsupportedAttributeError
from compiler.loaders.mxnet.symbol import Node
from compiler.loaders.onnx_writer import OnnxWriter, Wire


class _Window(NamedTuple):
    kernel: list[int]
    strides: list[int]
    pads: list[int]  # on each side
    full: bool  # a last window may overhang


def _read_window(node: Node, x: Wire) -> _Window:
    rank = x.rank - 2
    full = node.choice("pooling_convention", ("valid", "full"), "valid") == "full"
    window = _Window(
        node.integers("kernel"), node.integers("stride", [1] * rank), node.integers("pad", [0] * rank), full
    )
    for extent, size, step, pad in zip(x.shape[2:], *window[:3], strict=True):
        if min(size, step) < 1 or pad < 0 or (extent is not None and size > extent + 2 * pad):
            raise InvalidAttributeError(f"its kernel, stride and pad do not suit an input of {list(x.shape)}.")
    return window


def _refuse_empty_windows(x: Wire, window: _Window) -> None:
    """MXNet keeps a window that holds no data, and gives it a meaningless value."""
    for extent, size, step, pad in zip(x.shape[2:], *window[:3], strict=True):
        if pad >= size:
            raise UnsupportedAttributeError("a pad as wide as the kernel is not supported.")
        if extent is None:
            outside = size < step + pad
        else:
            last_start = math.ceil((extent + 2 * pad - size) / step) * step
            outside = last_start >= extent + pad
        if window.full and outside:
            raise UnsupportedAttributeError("'full' pooling whose last window can lie outside is not supported.")


def _padded(w: OnnxWriter, x: Wire, before: list[int], after: list[int]) -> Wire:
    return w.Pad(x, [0, 0, *before, 0, 0, *after]) if any(before + after) else x


def _mean_over_whole_kernel(w: OnnxWriter, x: Wire, window: _Window) -> Wire:
    after = [pad + (step - 1 if window.full else 0) for pad, step in zip(window.pads, window.strides, strict=True)]
    return w.AveragePool(_padded(w, x, window.pads, after), kernel_shape=window.kernel, strides=window.strides)


def pooling(w: OnnxWriter, node: Node, x: Wire) -> Wire:
    kind = node.choice("pool_type", ("max", "avg", "sum"), "max")
    node.choice("layout", ("NCW", "NCHW", "NCDHW"), "NCHW")
    if x.rank < 3:
        raise InvalidAttributeError(f"its input has {x.rank} axes, and needs at least 3.")
    if node.flag("global_pool"):
        return {"max": w.ReduceMax, "avg": w.ReduceMean, "sum": w.ReduceSum}[kind](x, list(range(2, x.rank)))

    window = _read_window(node, x)
    if kind == "sum":
        return w.Mul(_mean_over_whole_kernel(w, x, window), float(math.prod(window.kernel)))
    if node.op == "Pooling_v1":
        if kind == "avg":
            return _mean_over_whole_kernel(w, x, window)
        x = _padded(w, x, window.pads, window.pads)
        window = window._replace(pads=[0] * len(window.pads))

    _refuse_empty_windows(x, window)
    settings = {
        "kernel_shape": window.kernel,
        "strides": window.strides,
        "pads": window.pads * 2,
        "ceil_mode": int(window.full),
    }
    if kind == "max":
        return w.MaxPool(x, **settings)
    return w.AveragePool(x, count_include_pad=int(node.flag("count_include_pad", True)), **settings)
