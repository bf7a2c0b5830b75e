"""Darknet's layers. Each takes the network so far and its section, and gives its output.

They follow AlexeyAB's fork, and pjreddie's for what only that one has.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from compiler.errors import InputError, InvalidAttributeError, UnsupportedAttributeError
from compiler.loaders.darknet.activations import activate
from compiler.loaders.darknet.files import Section
from compiler.loaders.darknet.heads import yolo
from compiler.loaders.darknet.network import Feature, Network
from compiler.loaders.darknet.weighted_layers import connected, convolutional

# Options that change what a layer computes, in ways that we do not follow.
_UNSUPPORTED_OPTIONS = (
    *("antialiasing", "binary", "xnor", "flipped", "dontload", "dontloadscales", "numload", "coordconv", "sway"),
    *("rotate", "stretch", "stretch_sway", "maxpool_depth", "weights_type", "reverse", "flatten", "extra", "scale_wh"),
    *("tree", "spatial", "classfix", "background", "maxpool_zero_nonmax"),
)


def check_options(section: Section) -> None:
    for key, value in section.options.items():
        switched_on = value != "none" and value.strip("0.") != ""
        if key == "share_index" or (key in _UNSUPPORTED_OPTIONS and switched_on):
            raise UnsupportedAttributeError(f"{key}={value} is not supported.")


def maxpool(net: Network, section: Section) -> Feature:
    x = net.last
    strides = section.strides()
    size = section.integer("size", section.integer("stride", 1))
    padding = section.integer("padding", size - 1, least=0)
    pads = [padding // 2] * 2 + [padding - padding // 2] * 2
    if max(pads) >= size:
        raise UnsupportedAttributeError(f"padding={padding} is not supported: a window could hold nothing else.")
    y = net.writer.MaxPool(x.wire, kernel_shape=[size] * 2, strides=strides, pads=pads)
    return Feature(y, x.channels, *x.after_window(size, padding, strides))


def avgpool(net: Network, _: Section) -> Feature:
    return Feature(net.writer.GlobalAveragePool(net.last.wire), net.last.channels, 1, 1)


def softmax(net: Network, section: Section) -> Feature:
    w = net.writer
    x = net.last
    groups = section.integer("groups", 1)
    temperature = section.number("temperature", 1)
    if x.channels * x.height * x.width % groups or temperature <= 0:
        raise InvalidAttributeError("groups must divide its input, and temperature must be above 0.")
    scores = w.Div(w.Reshape(x.wire, [0, groups, -1]), temperature)
    return x._replace(wire=w.Reshape(w.Softmax(scores), [0, *x[1:]]))


def route(net: Network, section: Section) -> Feature:
    parts = net.earlier(section, "layers")
    groups = section.integer("groups", 1)
    group = section.integer("group_id", 0, least=0)
    if len({part[2:] for part in parts}) > 1:
        shown = " and ".join(f"{part.height} by {part.width}" for part in parts)
        raise InputError(f"it joins layers of {shown}. The image's height and width should be multiples of 32.")
    if group >= groups or any(part.channels % groups for part in parts):
        raise InvalidAttributeError(f"group {group} of {groups} does not suit its layers' channels.")
    shares = [part.channels // groups for part in parts]
    wires = [net.writer.Slice(p.wire, [group * n], [(group + 1) * n], [1]) for p, n in zip(parts, shares, strict=True)]
    return Feature(net.writer.Concat(*wires, axis=1) if len(wires) > 1 else wires[0], sum(shares), *parts[0][2:])


def _fitted(net: Network, other: Feature) -> Any:
    """A shortcut's term: every n-th pixel of a larger layer, and of any layer the channels that both have."""
    x = net.last
    if other[1:] == x[1:]:
        return other.wire
    step = other.width // x.width
    refusal = f"adding a layer of {other[1:]} to one of {x[1:]} is not supported"
    if step < 1 or other.height // x.height != step:
        raise UnsupportedAttributeError(f"{refusal}.")
    if other[2:] != x[2:] and net.weights.from_alexeyab:
        raise UnsupportedAttributeError(f"{refusal} in AlexeyAB's Darknet, whose versions add different pixels.")
    stops = [x.channels, x.height * step, x.width * step]
    term = net.writer.Slice(other.wire, [0] * 3, stops, [1, 2, 3], [1, step, step])
    return net.writer.Pad(term, [0, max(0, x.channels - other.channels)], None, [1])


def shortcut(net: Network, section: Section) -> Feature:
    w = net.writer
    x = net.last
    others = net.earlier(section, "from")
    alpha = section.number("alpha", 1)
    beta = section.number("beta", 1)
    if alpha == beta == 1:
        y = x.wire
        for other in others:
            y = w.Add(y, _fitted(net, other))
    elif net.weights.from_alexeyab or len(others) > 1:
        raise UnsupportedAttributeError("alpha and beta are not supported in a model of AlexeyAB's Darknet.")
    else:
        shared = w.Less(w.Reshape(w.Range(0, x.channels, 1), [-1, 1, 1]), others[0].channels)
        y = w.Where(shared, w.Add(w.Mul(x.wire, alpha), w.Mul(_fitted(net, others[0]), beta)), x.wire)
    return x._replace(wire=activate(w, section, y, "linear"))


def multiply(net: Network, section: Section) -> Feature:
    """[sam] has a factor for each value of an earlier layer, and [scale_channels] one for each of its channels."""
    other = net.earlier(section, "from")[0]
    needed = other[1:] if section.kind == "sam" else (other.channels, 1, 1)
    if net.last[1:] != needed:
        raise InvalidAttributeError(f"the layer before it must give {needed}, not {net.last[1:]}.")
    return other._replace(wire=activate(net.writer, section, net.writer.Mul(other.wire, net.last.wire), "linear"))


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


LAYERS: dict[str, Callable[[Network, Section], Feature | None]] = {
    **dict.fromkeys(("convolutional", "conv"), convolutional),
    **dict.fromkeys(("connected", "conn"), connected),
    **dict.fromkeys(("maxpool", "max"), maxpool),
    **dict.fromkeys(("avgpool", "avg"), avgpool),
    **dict.fromkeys(("softmax", "soft"), softmax),
    **dict.fromkeys(("sam", "scale_channels"), multiply),
    **dict.fromkeys(("cost", "region"), lambda net, _: None),
    "dropout": lambda net, _: net.last,
    "yolo": yolo,
    "route": route,
    "shortcut": shortcut,
    "upsample": upsample,
    "reorg": reorg,
    "crop": crop,
}
