"""Darknet's layers. Each takes the network so far and its section, and gives its output."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from compiler.errors import InputError, InvalidAttributeError, UnsupportedAttributeError
from compiler.loaders.darknet.files import Section, Weights

BATCH_NORM_EPSILON = 1e-5


class Feature(NamedTuple):
    wire: Any
    channels: int
    height: int
    width: int


@dataclass
class Network:
    writer: Any  # an OnnxWriter, or a stand-in while the weights are being counted
    weights: Weights
    image: Feature
    features: list[Feature] = field(default_factory=list)

    @property
    def last(self) -> Feature:
        return self.features[-1] if self.features else self.image

    def earlier(self, section: Section, key: str) -> list[Feature]:
        numbers = [n if n >= 0 else len(self.features) + n for n in section.integers(key)]
        if not all(0 <= n < len(self.features) for n in numbers):
            raise InvalidAttributeError(f"{key}={section.options[key]} names a layer that does not come before it.")
        return [self.features[n] for n in numbers]


_ACTIVATIONS: dict[str, Callable[[Any, Any], Any]] = {
    "linear": lambda w, x: x,
    "leaky": lambda w, x: w.LeakyRelu(x, alpha=0.1),
    "relie": lambda w, x: w.LeakyRelu(x, alpha=0.01),
    "relu": lambda w, x: w.Relu(x),
    "relu6": lambda w, x: w.Clip(x, 0.0, 6.0),
    "elu": lambda w, x: w.Elu(x),
    "tanh": lambda w, x: w.Tanh(x),
    "logistic": lambda w, x: w.Sigmoid(x),
    "mish": lambda w, x: w.Mish(x),
    **dict.fromkeys(("swish", "silu"), lambda w, x: w.Mul(x, w.Sigmoid(x))),
}
# Options that change what a layer computes, in ways that we do not follow.
_UNSUPPORTED_OPTIONS = (
    *("antialiasing", "binary", "xnor", "flipped", "dontload", "dontloadscales", "numload", "coordconv", "sway"),
    *("rotate", "stretch", "stretch_sway", "maxpool_depth", "weights_type", "reverse", "flatten", "extra", "scale_wh"),
    *("tree", "spatial", "classfix", "background"),
)


def check_options(section: Section) -> None:
    for key, value in section.options.items():
        if key == "share_index" or (key in _UNSUPPORTED_OPTIONS and section.flag(key)):
            raise UnsupportedAttributeError(f"{key}={value} is not supported.")


def _activated(net: Network, section: Section, x: Any, default: str) -> Any:
    if (name := section.options.get("activation", default)) not in _ACTIVATIONS:
        raise UnsupportedAttributeError(f"the activation {name!r} is not supported.")
    return _ACTIVATIONS[name](net.writer, x)


def _strides(section: Section) -> list[int]:
    return [section.integer(key, section.integer("stride", 1)) for key in ("stride_y", "stride_x")]


def _slid(x: Feature, reach: int, padding: int, strides: list[int]) -> list[int]:
    if min(x.height, x.width) + padding < reach:
        raise InputError(f"its input, {x.height} by {x.width}, is smaller than its window. Use a larger image.")
    return [(extent + padding - reach) // step + 1 for extent, step in zip(x[2:], strides, strict=True)]


def _normalisation(net: Network, section: Section, count: int) -> list[np.ndarray]:
    return [net.weights.take(count) for _ in range(3 * section.flag("batch_normalize"))]


def _biased(net: Network, section: Section, y: Any, bias: np.ndarray, statistics: list[np.ndarray]) -> Any:
    if statistics:
        y = net.writer.BatchNormalization(y, statistics[0], bias, *statistics[1:], epsilon=BATCH_NORM_EPSILON)
    else:
        y = net.writer.Add(y, bias.reshape(-1, 1, 1))
    return _activated(net, section, y, "logistic")


def convolutional(net: Network, section: Section) -> Feature:
    x, strides = net.last, _strides(section)
    filters, size, groups, dilation = (section.integer(key, 1) for key in ("filters", "size", "groups", "dilation"))
    if x.channels % groups or filters % groups:
        raise InvalidAttributeError(f"{groups} groups do not divide {x.channels} channels and {filters} filters.")
    dilation = dilation if size > 1 else 1
    pad = dilation * (size // 2 if section.flag("pad") else section.integer("padding", 0, least=0))
    bias, statistics = net.weights.take(filters), _normalisation(net, section, filters)
    kernel = net.weights.take(filters, x.channels // groups, size, size)
    y = net.writer.Conv(x.wire, kernel, strides=strides, pads=[pad] * 4, group=groups, dilations=[dilation] * 2)
    space = _slid(x, (size - 1) * dilation + 1, 2 * pad, strides)
    return Feature(_biased(net, section, y, bias, statistics), filters, *space)


def connected(net: Network, section: Section) -> Feature:
    w, inputs, outputs = net.writer, math.prod(net.last[1:]), section.integer("output", 1)
    bias = net.weights.take(outputs)
    matrix = net.weights.take(inputs, outputs) if net.weights.transposed else net.weights.take(outputs, inputs).T
    y = w.Reshape(w.MatMul(w.Flatten(net.last.wire), matrix), [0, outputs, 1, 1])
    return Feature(_biased(net, section, y, bias, _normalisation(net, section, outputs)), outputs, 1, 1)


def maxpool(net: Network, section: Section) -> Feature:
    x, strides = net.last, _strides(section)
    size = section.integer("size", section.integer("stride", 1))
    padding = section.integer("padding", size - 1, least=0)
    pads = [padding // 2] * 2 + [padding - padding // 2] * 2
    y = net.writer.MaxPool(x.wire, kernel_shape=[size] * 2, strides=strides, pads=pads)
    return Feature(y, x.channels, *_slid(x, size, padding, strides))


def avgpool(net: Network, _: Section) -> Feature:
    return Feature(net.writer.GlobalAveragePool(net.last.wire), net.last.channels, 1, 1)


def softmax(net: Network, section: Section) -> Feature:
    w, x = net.writer, net.last
    scores = w.Div(w.Reshape(x.wire, [0, section.integer("groups", 1), -1]), section.number("temperature", 1))
    return x._replace(wire=w.Reshape(w.Softmax(scores), [0, *x[1:]]))


def route(net: Network, section: Section) -> Feature:
    parts, groups, group = (
        net.earlier(section, "layers"),
        section.integer("groups", 1),
        section.integer("group_id", 0, 0),
    )
    if len({part[2:] for part in parts}) > 1:
        shown = " and ".join(f"{part.height} by {part.width}" for part in parts)
        raise InputError(f"it joins layers of {shown}. The image's height and width should be multiples of 32.")
    if group >= groups or any(part.channels % groups for part in parts):
        raise InvalidAttributeError(f"group {group} of {groups} does not suit its layers' channels.")
    shares = [part.channels // groups for part in parts]
    wires = [net.writer.Slice(p.wire, [group * n], [(group + 1) * n], [1]) for p, n in zip(parts, shares, strict=True)]
    return Feature(net.writer.Concat(*wires, axis=1) if len(wires) > 1 else wires[0], sum(shares), *parts[0][2:])


def shortcut(net: Network, section: Section) -> Feature:
    """Of a larger layer it takes every n-th pixel, and of any layer the channels that both have."""
    w, x = net.writer, net.last
    y = w.Mul(x.wire, alpha) if (alpha := section.number("alpha", 1)) != 1 else x.wire
    for other in net.earlier(section, "from"):
        term, step = other.wire, other.width // x.width
        if other[1:] != x[1:]:
            if step < 1 or other.height // x.height != step:
                raise UnsupportedAttributeError(f"adding a layer of {other[1:]} to one of {x[1:]} is not supported.")
            term = w.Slice(term, [0] * 3, [x.channels, x.height * step, x.width * step], [1, 2, 3], [1, step, step])
            term = w.Pad(term, [0, max(0, x.channels - other.channels)], None, [1])
        y = w.Add(y, w.Mul(term, beta) if (beta := section.number("beta", 1)) != 1 else term)
    return x._replace(wire=_activated(net, section, y, "linear"))


def multiply(net: Network, section: Section) -> Feature:
    """[sam] and [scale_channels]."""
    other = net.earlier(section, "from")[0]
    return other._replace(wire=_activated(net, section, net.writer.Mul(other.wire, net.last.wire), "linear"))


def upsample(net: Network, section: Section) -> Feature:
    w, x, step = net.writer, net.last, section.integer("stride", 2)
    scales = np.array([1, 1, step, step], np.float32)
    y = w.Resize(x.wire, None, scales, coordinate_transformation_mode="asymmetric", nearest_mode="floor")
    y = w.Mul(y, scale) if (scale := section.number("scale", 1)) != 1 else y
    return Feature(y, x.channels, x.height * step, x.width * step)


def reorg(net: Network, section: Section) -> Feature:
    """YOLOv2's own shuffle, which is not space-to-depth: it reads the input as if it had the output's shape."""
    w, (x, channels, height, width), step = net.writer, net.last, section.integer("stride", 1)
    if height % step or width % step or channels % step**2:
        raise InputError(f"a stride of {step} does not divide {channels} channels of {height} by {width}.")
    shuffled = w.Transpose(w.Reshape(x, [0, channels * height // step**2, step, width, step]), perm=[0, 2, 4, 1, 3])
    shape = (channels * step**2, height // step, width // step)
    return Feature(w.Reshape(shuffled, [0, *shape]), *shape)


def crop(net: Network, section: Section) -> Feature:
    w, x, size = net.writer, net.last, [section.integer(key, 1) for key in ("crop_height", "crop_width")]
    starts = [(extent - kept) // 2 for extent, kept in zip(x[2:], size, strict=True)]
    if min(starts) < 0:
        raise InputError(f"it cannot crop {x.height} by {x.width} to {size[0]} by {size[1]}.")
    y = w.Slice(x.wire, starts, [start + kept for start, kept in zip(starts, size, strict=True)], [2, 3])
    return Feature(y if section.flag("noadjust") else w.Sub(w.Mul(y, 2.0), 1.0), x.channels, *size)


LAYERS: dict[str, Callable[[Network, Section], Feature]] = {
    **dict.fromkeys(("convolutional", "conv"), convolutional),
    **dict.fromkeys(("connected", "conn"), connected),
    **dict.fromkeys(("maxpool", "max"), maxpool),
    **dict.fromkeys(("avgpool", "avg"), avgpool),
    **dict.fromkeys(("softmax", "soft"), softmax),
    **dict.fromkeys(("sam", "scale_channels"), multiply),
    **dict.fromkeys(("dropout", "cost", "yolo", "region"), lambda net, _: net.last),
    "route": route,
    "shortcut": shortcut,
    "upsample": upsample,
    "reorg": reorg,
    "crop": crop,
}
