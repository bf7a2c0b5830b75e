"""Decodes a [yolo] or [region] head into rows of [x, y, width, height, objectness, *class scores].

Rows go by cell and then by anchor, boxes are relative to the image, and a class's score includes the objectness.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from compiler.errors import InvalidAttributeError, UnsupportedAttributeError
from compiler.loaders.darknet.files import Section
from compiler.loaders.darknet.network import Feature, Network

HEADS = ("yolo", "region")


def _anchors(net: Network, section: Section) -> np.ndarray:
    """The head's anchors, relative to the image. A region gives them in cells, and a yolo head in pixels."""
    sizes = section.numbers("anchors")
    count = section.integer("num", 1)
    masked = section.kind == "yolo" and "mask" in section.options
    chosen = section.integers("mask") if masked else range(count)
    if not all(0 <= n < min(count, len(sizes) // 2) for n in chosen):
        raise InvalidAttributeError(f"it has {len(sizes) // 2} anchors and num={count}, too few for its mask or num.")
    unit = net.last if section.kind == "region" else net.image
    return np.array([(sizes[2 * n] / unit.width, sizes[2 * n + 1] / unit.height) for n in chosen], np.float32)


def _stretched(w: Any, section: Section, centre: Any) -> Any:
    stretch = section.number("scale_x_y", 1)
    return w.Add(w.Mul(centre, stretch), 0.5 * (1 - stretch))


def _region_scores(net: Network, section: Section, scores: Any) -> Any:
    if section.flag("softmax"):
        return net.writer.Softmax(scores)
    if not net.weights.from_alexeyab:
        raise UnsupportedAttributeError(
            "without softmax=1 the forks of Darknet give different class scores, and the weights file does not say "
            'which one wrote it. The compiler option {"darknet_outputs": "raw"} leaves the decoding to you.'
        )
    return scores


def decode(net: Network, section: Section) -> Any:
    w = net.writer
    x, channels, height, width = net.last
    if section.kind == "region" and section.integer("coords", 4) != 4:
        raise UnsupportedAttributeError(f"coords={section.options['coords']} is not supported.")
    anchors = _anchors(net, section)
    fields = 5 + section.integer("classes", 20)
    if channels != len(anchors) * fields:
        raise InvalidAttributeError(
            f"{len(anchors)} anchors and {fields - 5} classes need {len(anchors) * fields} filters in the layer "
            f"before it, not {channels}."
        )
    cells = w.Reshape(w.Transpose(x, perm=[0, 2, 3, 1]), [0, height, width, len(anchors), fields])
    centre, size, objectness, scores = w.Split(cells, [2, 2, 1, fields - 5], axis=-1, outputs=4)
    if section.kind == "yolo" and section.flag("new_coords"):  # the layer before has applied the logistic function
        size = w.Mul(w.Mul(size, size), 4.0)
    else:
        centre = w.Sigmoid(centre)
        size = w.Exp(size)
        objectness = w.Sigmoid(objectness)
        scores = w.Sigmoid(scores) if section.kind == "yolo" else _region_scores(net, section, scores)
    if section.kind == "yolo":
        centre = _stretched(w, section, centre)

    columns = np.stack([np.arange(width), np.zeros(width)], -1, dtype=np.float32)[:, None]
    rows = np.stack([np.zeros(height), np.arange(height)], -1, dtype=np.float32)[:, None, None]
    centre = w.Div(w.Add(w.Add(centre, columns), rows), np.array([width, height], np.float32))
    decoded = w.Concat(centre, w.Mul(size, anchors), objectness, w.Mul(scores, objectness), axis=-1)
    return w.Reshape(decoded, [0, height * width * len(anchors), fields])


def yolo(net: Network, section: Section) -> Feature:
    """What later layers read of a yolo head: its input, with the logistic function on all but the boxes' sizes."""
    w = net.writer
    x = net.last
    fields = 5 + section.integer("classes", 20)
    field = w.Reshape(w.Mod(w.Range(0, x.channels, 1), fields), [-1, 1, 1])
    squashed = x.wire if section.flag("new_coords") else w.Sigmoid(x.wire)
    others = w.Where(w.Less(field, 4), x.wire, squashed)
    return x._replace(wire=w.Where(w.Less(field, 2), _stretched(w, section, squashed), others))
