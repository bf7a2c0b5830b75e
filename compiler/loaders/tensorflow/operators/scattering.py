"""Operators that write values to computed places: segments, scatters, counts and sparse tensors."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from compiler.loaders.onnx_writer import OnnxWriter, Wire
from compiler.loaders.tensorflow.operators.arithmetic import floor_divide

_COMBINES = {"Sum": "add", "Mean": "add", "SqrtN": "add", "Prod": "mul", "Max": "max", "Min": "min"}


def _scatter_rows(w: OnnxWriter, rows: Wire, ids: Wire, count: Wire, combine: str, start: float) -> Wire:
    """Rows whose ids are outside [0, count) go to a spare row, which is dropped."""
    ids = w.integers(ids)
    ids = w.Where(w.Less(ids, 0), count, w.Min(ids, count))
    empty = w.Expand(w.scalar(start, rows.dtype), w.joined(w.Add(count, 1), w.Shape(rows, start=ids.rank)))
    return w.Slice(w.ScatterND(empty, w.leading(ids, 1), rows, reduction=combine), [0], w.joined(count), [0])


def _rows_needed(w: OnnxWriter, ids: Wire) -> Wire:
    return w.Add(w.ReduceMax(w.joined(-1, w.integers(ids)), keepdims=0), 1)


def unsorted_segments(kind: str, w: OnnxWriter, o: Any, x: Wire, ids: Wire, count: Wire) -> Wire:
    limits: Any = np.finfo(x.dtype) if x.is_float else np.iinfo(x.dtype)
    start = {"Prod": 1, "Max": limits.min, "Min": limits.max}.get(kind, 0)
    return _scatter_rows(w, x, ids, w.item(count, 0), _COMBINES[kind], start)


def segments(kind: str, w: OnnxWriter, o: Any, x: Wire, ids: Wire, count: Wire | None = None) -> Wire:
    """With sorted ids, an empty segment's extreme is 0."""
    count = _rows_needed(w, ids) if count is None else w.item(count, 0)
    if kind in ("Max", "Min") and x.is_float:
        y = _scatter_rows(w, x, ids, count, _COMBINES[kind], -np.inf if kind == "Max" else np.inf)
    else:
        y = unsorted_segments(kind, w, o, x, ids, count)
    if kind in ("Sum", "Prod"):
        return y
    members = w.leading(_scatter_rows(w, w.Expand(1, w.Shape(ids)), ids, count, "add", 0), x.rank - 1)
    if kind in ("Max", "Min"):
        return w.Where(w.Greater(members, 0), y, 0.0)
    members = w.cast(w.Max(members, 1), x.dtype)
    return w.Div(y, members if kind == "Mean" else w.Sqrt(members))


def sparse_segments(kind: str, w: OnnxWriter, o: Any, x: Wire, rows: Wire, *rest: Wire) -> Wire:
    return segments(kind, w, o, w.Gather(x, rows), *rest)


def scatter_nd(w: OnnxWriter, o: Any, indices: Wire, updates: Wire, shape: Wire) -> Wire:
    """Updates of one place add up."""
    if updates.dtype == "bool":
        return scatter_nd(w, o, indices, w.cast(updates, "int32"), shape)
    zeros = w.Expand(w.scalar(0, updates.dtype), w.integers(shape))
    return w.ScatterND(zeros, w.integers(indices), updates, reduction="add")


def bin_counts(w: OnnxWriter, o: Any, x: Wire, size: Wire, weights: Wire) -> Wire:
    """DenseBincount counts each row of a matrix by itself."""
    bins, size = w.integers(x), w.item(size, 0)
    binary = getattr(o, "binary_output", False)
    if binary or 0 in weights.shape:
        weights = w.Expand(w.scalar(1, weights.dtype), w.Shape(x))
    combine = "max" if binary else "add"
    if not hasattr(o, "binary_output") or x.rank < 2:
        return _scatter_rows(w, w.Reshape(weights, [-1]), w.Reshape(bins, [-1]), size, combine, 0)
    rows = w.length(x, 0)
    bins = w.Where(w.Less(bins, size), w.Add(bins, w.leading(w.Mul(w.count(rows), size), 1)), -1)
    return w.Reshape(_scatter_rows(w, weights, bins, w.Mul(rows, size), combine, 0), w.joined(rows, size), allowzero=1)


def stitch(w: OnnxWriter, o: Any, *inputs: Wire) -> Wire:
    """Of several values for one row, the last wins."""
    places, parts = inputs[: len(inputs) // 2], inputs[len(inputs) // 2 :]
    row_shape = w.Shape(parts[0], start=places[0].rank)
    rows = [w.Reshape(x, w.joined(w.Size(at), row_shape), allowzero=1) for at, x in zip(places, parts, strict=True)]
    ids = w.joined(*map(w.integers, places))
    return last_written(w, w.Concat(*rows, axis=0), ids, _rows_needed(w, ids))


def last_written(w: OnnxWriter, rows: Wire, ids: Wire, count: Wire) -> Wire:
    """A tensor of `count` rows, of which row ids[i] is the last such rows[i], and any other is zero."""
    numbers = w.Range(1, w.Add(w.length(ids, 0), 1), 1)
    writers = w.ScatterElements(w.Expand(0, w.joined(count)), ids, numbers, reduction="max")
    return w.Gather(w.Pad(rows, [1, 0], None, [0]), writers)


def grown_to_fit(w: OnnxWriter, ids: Wire, count: Wire) -> Wire:
    return w.Max(count, _rows_needed(w, ids))


def sparse_to_dense(w: OnnxWriter, o: Any, indices: Wire, shape: Wire, values: Wire, default: Wire) -> Wire:
    indices = w.integers(indices)
    indices = indices if indices.rank == 2 else w.Reshape(indices, [-1, 1])
    return w.ScatterND(w.Expand(default, w.integers(shape)), indices, w.Expand(values, w.Shape(indices, end=1)))


def fill_empty_rows(w: OnnxWriter, o: Any, indices: Wire, values: Wire, shape: Wire, default: Wire) -> list[Wire]:
    """The entries come out in the order of their rows."""
    rows = w.Gather(indices, 0, axis=1)
    empty = w.Equal(_scatter_rows(w, w.Expand(1, w.Shape(rows)), rows, w.item(shape, 0), "max", 0), 0)
    added = w.Transpose(w.NonZero(empty))
    padded = w.Pad(added, w.joined(0, 0, 0, w.Sub(w.length(indices, 1), 1)))
    indices = w.Concat(indices, padded, axis=0)
    values = w.Concat(values, w.Expand(default, w.Shape(added, end=1)), axis=0)
    _, order = w.TopK(w.Gather(indices, 0, axis=1), w.Shape(values), largest=0, outputs=2)
    return [w.Gather(indices, order), w.Gather(values, order), empty]


def ragged_range(w: OnnxWriter, o: Any, *bounds: Wire) -> list[Wire]:
    """One range for each row. The results are the rows' splits, and all of their values."""
    dtype = bounds[0].dtype if bounds[0].is_float else "int64"
    vectors = [w.Reshape(w.cast(bound, dtype), [-1]) for bound in bounds]
    rows = w.Shape(w.Max(*vectors))
    starts, limits, steps = (w.Expand(vector, rows) for vector in vectors)
    lengths = w.Max(w.cast(w.Neg(floor_divide(w, o, w.Sub(starts, limits), steps)), "int64"), 0)
    ends = w.CumSum(lengths, 0)
    splits = w.joined(0, ends)
    total = w.Gather(splits, -1)
    # A value's row is the number of rows that end at or before it.
    owners = w.CumSum(_scatter_rows(w, w.Expand(1, rows), ends, total, "add", 0), 0)
    turns = w.cast(w.Sub(w.count(total), w.Gather(splits, owners)), dtype)
    return [splits, w.Add(w.Gather(starts, owners), w.Mul(turns, w.Gather(steps, owners)))]


CONVERTERS: dict[str, Callable[..., Any]] = {
    **{f"Segment{kind}": partial(segments, kind) for kind in ("Sum", "Mean", "Prod", "Max", "Min")},
    **{f"UnsortedSegment{kind}": partial(unsorted_segments, kind) for kind in ("Sum", "Prod", "Max", "Min")},
    **{
        f"SparseSegment{kind}{form}": partial(sparse_segments, kind)
        for kind in ("Sum", "Mean", "SqrtN")
        for form in ("", "WithNumSegments")
    },
    "Bincount": bin_counts,
    "DenseBincount": bin_counts,
    "DynamicStitch": stitch,
    "ParallelDynamicStitch": stitch,
    "RaggedRange": ragged_range,
    "ScatterNd": scatter_nd,
    "SparseFillEmptyRows": fill_empty_rows,
    "SparseToDense": sparse_to_dense,
}
