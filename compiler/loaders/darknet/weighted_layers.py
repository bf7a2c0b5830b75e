"""The Darknet layers that have weights."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np

from compiler.errors import InvalidAttributeError, UnsupportedAttributeError
from compiler.loaders.darknet.activations import activate
from compiler.loaders.darknet.files import Section
from compiler.loaders.darknet.network import Feature, Network

BATCH_NORM_EPSILON = 1e-5


class _Window(NamedTuple):
    size: int
    dilation: int
    strides: list[int]
    padding: int  # on each side, in steps of the dilation

    @property
    def reach(self) -> int:
        return (self.size - 1) * self.dilation + 1

    @property
    def margin(self) -> int:
        return self.padding * self.dilation


def _read_window(section: Section) -> _Window:
    size = section.integer("size", 1)
    dilation = section.integer("dilation", 1) if size > 1 else 1
    padding = size // 2 if section.flag("pad") else section.integer("padding", 0, least=0)
    return _Window(size, dilation, section.strides(), padding)


def _take_statistics(net: Network, count: int) -> list[np.ndarray]:
    """A batch norm's scales, means and variances."""
    return [net.weights.take(count) for _ in range(3)]


def _finish(net: Network, section: Section, y: Any, bias: np.ndarray, statistics: list[np.ndarray]) -> Any:
    if statistics:
        y = net.writer.BatchNormalization(y, statistics[0], bias, *statistics[1:], epsilon=BATCH_NORM_EPSILON)
    else:
        y = net.writer.Add(y, bias.reshape(-1, 1, 1))
    return activate(net.writer, section, y, "logistic")


def _unfold(w: Any, x: Feature, window: _Window, positions: list[int]) -> Any:
    """The values under each window (im2col), as [batch, channels, size, size, *positions]."""
    taps = w.Unsqueeze(w.Range(0, window.reach, window.dilation), [1])
    rows, columns = (
        w.Add(taps, w.Range(0, count * step, step)) for count, step in zip(positions, window.strides, strict=True)
    )
    padded = w.Pad(x.wire, [window.margin] * 4, None, [2, 3])
    return w.Transpose(w.Gather(w.Gather(padded, columns, axis=3), rows, axis=2), perm=[0, 1, 2, 4, 3, 5])


def _convolve(net: Network, section: Section, window: _Window, kernel: np.ndarray, groups: int) -> Feature:
    """Darknet sizes the output as if there were no dilation, but unfolds the input with it.

    The two agree for an odd size with pad=1. Elsewhere it reads the unfolded values as if they had the output's shape.
    """
    w = net.writer
    x = net.last
    space = x.after_window(window.size, 2 * window.padding, window.strides)
    positions = x.after_window(window.reach, 2 * window.margin, window.strides)
    depth = x.channels // groups * window.size**2
    written = depth * math.prod(positions)
    read = depth * math.prod(space)

    if window.size > 1 or window.strides[1] > 1:
        net.scratch.use(section, written, read)
    elif space != [x.height, x.width]:
        raise UnsupportedAttributeError(
            "size=1 with padding or a stride_y alone is not supported: Darknet misreads it."
        )

    if positions == space:
        pads = [window.margin] * 4
        y = w.Conv(x.wire, kernel, strides=window.strides, pads=pads, group=groups, dilations=[window.dilation] * 2)
    else:
        unfolded = w.Reshape(_unfold(w, x, window, positions), [0, groups, written])
        fitted = w.Slice(w.Pad(unfolded, [0, max(0, read - written)], None, [2]), [0], [read], [2])
        y = w.Conv(w.Reshape(fitted, [0, groups * depth, *space]), kernel.reshape(len(kernel), -1, 1, 1), group=groups)
    return Feature(y, section.integer("filters", 1), *space)


def convolutional(net: Network, section: Section) -> Feature:
    channels = net.last.channels
    filters = section.integer("filters", 1)
    groups = section.integer("groups", 1)
    if channels % groups or filters % groups:
        raise InvalidAttributeError(f"{groups} groups do not divide {channels} channels and {filters} filters.")
    window = _read_window(section)
    normalised = section.flag("batch_normalize") or section.flag("cbn")  # cbn differs only in training

    bias = net.weights.take(filters)
    statistics = _take_statistics(net, filters) if normalised else []
    kernel = net.weights.take(filters, channels // groups, window.size, window.size)
    y = _convolve(net, section, window, kernel, groups)
    return y._replace(wire=_finish(net, section, y.wire, bias, statistics))


def connected(net: Network, section: Section) -> Feature:
    w = net.writer
    inputs = math.prod(net.last[1:])
    outputs = section.integer("output", 1)
    bias = net.weights.take(outputs)
    matrix = net.weights.take(inputs, outputs) if net.weights.transposed else net.weights.take(outputs, inputs).T
    statistics = _take_statistics(net, outputs) if section.flag("batch_normalize") else []
    y = w.Reshape(w.MatMul(w.Flatten(net.last.wire), matrix), [0, outputs, 1, 1])
    return Feature(_finish(net, section, y, bias, statistics), outputs, 1, 1)
