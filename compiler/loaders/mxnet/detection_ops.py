"""MXNet's detection operators. Their results have a fixed number of rows, and mark the unused ones with -1."""

from __future__ import annotations

import numpy as np

from compiler.errors import InvalidAttributeError, UnsupportedAttributeError
from compiler.loaders.mxnet.neural_ops import Converter
from compiler.loaders.mxnet.symbol import Node
from compiler.loaders.onnx_writer import OnnxWriter, Wire

_FORMATS = ("corner", "center")


def _columns(w: OnnxWriter, x: Wire, start: int, count: int = 1) -> Wire:
    return w.Slice(x, [start], [start + count], [-1])


def _halves(w: OnnxWriter, boxes: Wire) -> tuple[Wire, Wire]:
    return _columns(w, boxes, 0, 2), _columns(w, boxes, 2, 2)


def _corners(w: OnnxWriter, centre: Wire, size: Wire) -> Wire:
    half = w.Mul(size, 0.5)
    return w.Concat(w.Sub(centre, half), w.Add(centre, half), axis=-1)


def _centre_and_size(w: OnnxWriter, low: Wire, high: Wire) -> tuple[Wire, Wire]:
    return w.Mul(w.Add(low, high), 0.5), w.Sub(high, low)


def _positions(w: OnnxWriter, x: Wire, axis: int) -> Wire:
    return w.Range(0, w.Gather(w.Shape(x), axis), 1)


def _best_rows(w: OnnxWriter, rows: Wire, keys: Wire, most: int = 0) -> Wire:
    """From [batch, rows, columns] and keys [batch, rows, 1]. Of equal keys, the earlier row comes first."""
    count = w.Shape(keys, start=1, end=2)
    _, order = w.TopK(keys, w.Min(count, [most]) if most > 0 else count, axis=1, outputs=2)
    return w.GatherND(rows, Wire(order.name, "int64", (keys.shape[0], None, 1)), batch_dims=1)


def _packed(w: OnnxWriter, rows: Wire, kept: Wire) -> Wire:
    """The kept rows in their order, and then rows of -1."""
    return _best_rows(w, w.Where(kept, rows, -1.0), w.cast(kept, "float32"))


def _survivors(w: OnnxWriter, corners: Wire, valid: Wire, classes: Wire | None, limit: np.floating) -> Wire:
    """Flags [batch, rows, 1], for rows that are sorted already. Only boxes of one class suppress each other."""
    low, high = _halves(w, w.cast(corners, "float32"))
    boxes = w.Concat(low, w.Max(low, high), axis=-1)  # a box that is inside out overlaps nothing
    if classes:
        classes = w.Where(valid, w.cast(classes, "int64"), 0)
        valid = w.And(valid, w.Equal(classes, w.Unique(w.Reshape(classes, [-1]))))
    ranks = w.Unsqueeze(w.cast(w.Sub(w.Gather(w.Shape(boxes), 1), _positions(w, boxes, 1)), "float32"), [1])
    scores = w.Transpose(w.Where(valid, ranks, 0.0), perm=[0, 2, 1])
    chosen = w.NonMaxSuppression(boxes, scores, 2**63 - 1, np.clip(limit, 0, 1), np.float32(0))
    none = w.Expand(np.uint8(0), w.Shape(boxes, end=2))
    marks = w.Expand(np.uint8(1), w.Shape(chosen, end=1))
    return w.Unsqueeze(w.cast(w.ScatterND(none, w.Gather(chosen, [0, 2], axis=1), marks), "bool"), [2])


def _same_shape(w: OnnxWriter, y: Wire, x: Wire) -> Wire:
    return Wire(w.Reshape(y, w.Shape(x)).name, x.dtype, x.shape)


def box_nms(w: OnnxWriter, node: Node, x: Wire) -> Wire:
    first, score, label = (node.integer(*key) for key in (("coord_start", 2), ("score_index", 1), ("id_index", -1)))
    given, wanted = (node.choice(name, _FORMATS, "corner") for name in ("in_format", "out_format"))
    if x.rank < 2 or min(first, score) < 0 or max(first + 3, score, label) >= (x.shape[-1] or np.inf):
        raise InvalidAttributeError("coord_start, score_index or id_index is outside its rows.")

    most = node.integer("topk", -1)
    if most == 0:
        return x
    limit = np.float32(node.number("overlap_thresh", 0.5))
    if limit < 0:
        raise UnsupportedAttributeError("a negative overlap_thresh is not supported.")

    def is_valid(rows: Wire) -> Wire:
        """Rows were first left out for their score in MXNet 1.3, and for their class, by default -1, in 1.5."""
        least = float(np.float32(node.number("valid_thresh", 0))) if node.version >= (1, 3, 0) else -np.inf
        valid = w.Greater(_columns(w, rows, score), least)
        if label < 0 or node.version < (1, 5, 0):
            return valid
        return w.And(valid, w.Not(w.Equal(_columns(w, rows, label), float(node.integer("background_id", -1)))))

    whole = w.reshape(x, [-1, w.extent(x, -2), w.extent(x, -1)])
    rows = _best_rows(w, whole, w.Where(is_valid(whole), _columns(w, whole, score), -np.inf), most)
    boxes = _columns(w, rows, first, 4)
    corners = boxes if given == "corner" else _corners(w, *_halves(w, boxes))
    classes = None if label < 0 or node.flag("force_suppress") else _columns(w, rows, label)
    kept = _survivors(w, corners, is_valid(rows), classes, limit)
    if given != wanted:
        other = corners if wanted == "corner" else w.Concat(*_centre_and_size(w, *_halves(w, boxes)), axis=-1)
        other = w.Where(w.Less(_columns(w, boxes, 0), 0.0), boxes, other)  # MXNet takes these for unused rows
        rows = w.Concat(_columns(w, rows, 0, first), other, _columns(w, rows, first + 4, 2**31), axis=-1)
    unused = w.Slice(w.Expand(np.array(-1, x.dtype), w.Shape(whole)), w.Shape(rows, start=1, end=2), [2**63 - 1], [1])
    return _same_shape(w, w.Concat(_packed(w, rows, kept), unused, axis=1), x)


def multibox_prior(w: OnnxWriter, node: Node, x: Wire) -> Wire:
    sizes, roots = np.array(node.numbers("sizes", [1]), "f4"), np.sqrt(np.array(node.numbers("ratios", [1]), "f4"))
    steps, offsets = node.numbers("steps", [-1, -1]), node.numbers("offsets", [0.5, 0.5])
    height, width = (w.cast(w.Gather(w.Shape(x), axis), "float32") for axis in (2, 3))
    lines = []
    for i, extent in enumerate((height, width)):
        cells = w.Add(w.cast(_positions(w, x, 2 + i), "float32"), offsets[i])
        lines.append(w.Mul(cells, steps[i] if min(steps) > 0 else w.Reciprocal(extent)))
    grid = w.Shape(x, start=2)
    across, down = (w.Unsqueeze(w.Expand(line, grid), [2, 3]) for line in (lines[1], w.Unsqueeze(lines[0], [1])))
    # Every size at the first ratio, then the first size at every other ratio.
    first_root = roots[0] if node.version >= (1, 5, 0) else 1  # until then, the first ratio was taken for 1
    pairs = [*((size, first_root) for size in sizes), *((sizes[0], root) for root in roots[1:])]
    wide = w.Mul(np.array([[size * root] for size, root in pairs], "f4"), w.Div(height, width))
    sides = w.Concat(wide, np.array([[size / root] for size, root in pairs], "f4"), axis=1)
    anchors = w.Reshape(_corners(w, w.Concat(across, down, axis=3), sides), [1, -1, 4])
    count = x.shape[2] and x.shape[3] and x.shape[2] * x.shape[3] * len(pairs)
    anchors = w.cast(w.Clip(anchors, 0.0, 1.0) if node.flag("clip") else anchors, x.dtype)
    return Wire(anchors.name, x.dtype, (1, count, 4))


def multibox_detection(w: OnnxWriter, node: Node, probabilities: Wire, offsets: Wire, anchors: Wire) -> Wire:
    if node.integer("background_id", 0):
        raise UnsupportedAttributeError("a background_id other than 0 is not supported.")
    variances = np.array(node.numbers("variances", [0.1, 0.1, 0.2, 0.2]), offsets.dtype).reshape(4)
    batch, count = w.extent(probabilities, 0), w.extent(probabilities, 2)
    shift, growth = _halves(w, w.Mul(w.reshape(offsets, [batch, count, 4]), variances))
    centre, size = _centre_and_size(w, *_halves(w, anchors))
    boxes = _corners(w, w.Add(w.Mul(shift, size), centre), w.Mul(w.Exp(growth), size))
    boxes = w.Clip(boxes, 0.0, 1.0) if node.flag("clip", True) else boxes
    objects = w.Slice(w.Transpose(probabilities, perm=[0, 2, 1]), [1], [2**63 - 1], [2])
    scores = w.ReduceMax(objects, [2])
    rows = w.Concat(w.cast(w.ArgMax(objects, axis=2), scores.dtype), scores, boxes, axis=2)
    detected = w.And(w.GreaterOrEqual(scores, node.number("threshold", 0.01)), w.Greater(scores, -1.0))
    found = _packed(w, rows, detected)

    if 0 < (limit := np.float32(node.number("nms_threshold", 0.5))) <= 1:
        best = _best_rows(w, found, _columns(w, found, 1), node.integer("nms_topk", -1))
        classes = _columns(w, best, 0)
        apart = None if node.flag("force_suppress") else classes
        # Here an overlap that equals the limit suppresses too.
        limit = np.nextafter(limit, np.float32(0))
        kept = _survivors(w, _columns(w, best, 2, 4), w.GreaterOrEqual(classes, 0.0), apart, limit)
        rest = w.Slice(found, w.Shape(best, start=1, end=2), [2**63 - 1], [1])
        label = np.arange(6) == 0
        found = w.Concat(w.Where(w.And(label, w.Not(kept)), -1.0, best), w.Where(label, -1.0, rest), axis=1)
    return w.reshape(found, [batch, count, 6])


CONVERTERS: dict[str, Converter] = {
    **dict.fromkeys(("_contrib_box_nms", "_contrib_box_non_maximum_suppression"), box_nms),
    **dict.fromkeys(("_contrib_MultiBoxPrior", "MultiBoxPrior"), multibox_prior),
    **dict.fromkeys(("_contrib_MultiBoxDetection", "MultiBoxDetection"), multibox_detection),
}
