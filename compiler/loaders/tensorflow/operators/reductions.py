"""Means, normalisation, extremes, sets, losses and decoding."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from compiler.loaders.onnx_writer import OnnxWriter, Wire


def mean(w: OnnxWriter, x: Wire, axes: Wire, keep: bool) -> Wire:
    """Integers are added in 64 bits, and their mean is truncated."""
    settings = {"keepdims": int(keep), "noop_with_empty_axes": 1}
    if x.is_float:
        return w.ReduceMean(x, axes, **settings)
    count = w.ReduceProd(w.Gather(w.Shape(x), axes), keepdims=0)
    return w.Div(w.ReduceSum(w.cast(x, "int64"), axes, **settings), w.Max(count, 1))


def _axes(w: OnnxWriter, axes: Wire) -> Wire:
    return w.joined(w.integers(axes)) if axes.data is None else w.constant(np.array(axes.known(), np.int64))


def batch_norm(w: OnnxWriter, o: Any, x: Wire, scale: Wire, offset: Wire, centre: Wire, variance: Wire) -> Wire:
    """Written in the tensor's own layout, so that it fuses with its neighbours. Training uses the batch's moments."""
    x = w.cast(x, scale.dtype)
    rank = len(o.data_format)
    later_axes = rank - 2 if o.data_format.startswith("NC") else 0
    if o.is_training:
        others = [axis for axis in range(rank) if axis != rank - 1 - later_axes]
        deviation = w.Sub(x, w.ReduceMean(x, others))
        variance = w.ReduceMean(w.Mul(deviation, deviation), others, keepdims=0)
    else:
        deviation = w.Sub(x, w.leading(centre, later_axes))
    factor = w.Div(scale, w.Sqrt(w.Add(variance, float(o.epsilon))))
    return w.Add(w.Mul(deviation, w.leading(factor, later_axes)), w.leading(offset, later_axes))


def position_of(kind: str, w: OnnxWriter, o: Any, x: Wire, axis: Wire) -> Wire:
    """TensorFlow passes over NaN."""
    if x.is_float:
        x = w.Where(w.IsNaN(x), -np.inf if kind == "ArgMax" else np.inf, x)
    return getattr(w, kind)(w.cast(x, "uint8") if x.dtype == "bool" else x, axis=axis.known()[0], keepdims=0)


def top_k(w: OnnxWriter, o: Any, x: Wire, k: Wire) -> list[Wire]:
    return w.TopK(x, w.joined(w.integers(k)), outputs=2)


def unique(w: OnnxWriter, o: Any, x: Wire) -> list[Wire]:
    values, _, positions, counts = w.Unique(x, sorted=0, outputs=4)
    return [values, positions, counts]


def sparse_cross_entropy(w: OnnxWriter, o: Any, logits: Wire, labels: Wire) -> Wire:
    chosen = w.GatherElements(w.LogSoftmax(logits), w.leading(w.integers(labels), 1), axis=1)
    return w.Neg(w.Squeeze(chosen, [1]))


def _packed(w: OnnxWriter, x: Wire, kept: Wire) -> list[Wire]:
    """The indices, values and shape of a sparse tensor that has the kept elements at the start of each row."""
    ones = w.cast(kept, "int64")
    at = w.Transpose(w.NonZero(kept))
    columns = w.GatherND(w.CumSum(ones, -1, exclusive=1), at)
    indices = w.Concat(w.Slice(at, [0], [-1], [1]), w.leading(columns, 1), axis=1)
    shape = w.joined(w.Shape(x, end=-1), w.ReduceMax(w.ReduceSum(ones, [-1])))
    return [indices, w.GatherND(x, at), shape]


def set_operation(w: OnnxWriter, o: Any, a: Wire, b: Wire) -> list[Wire]:
    """Each row is a set. The result's rows are sorted."""
    both = w.Concat(a, b, axis=-1)
    width = w.length(both, -1)
    ordered, _ = w.TopK(both, w.joined(width), largest=0, outputs=2)
    places = w.count(width)
    repeats = w.Equal(ordered, w.Gather(ordered, w.Max(w.Sub(places, 1), 0), axis=-1))
    kept = w.Or(w.Not(repeats), w.Equal(places, 0))
    required = {"union": (), "intersection": ((a, 1), (b, 1)), "a-b": ((b, 0),), "b-a": ((a, 0),)}
    for members, presence in required[o.set_operation]:
        matches = w.cast(w.Equal(w.leading(ordered, 1), w.Unsqueeze(members, [-2])), "int64")
        kept = w.And(kept, w.Equal(w.Min(w.ReduceSum(matches, [-1], keepdims=0), 1), presence))
    return _packed(w, ordered, kept)


def greedy_decoding(w: OnnxWriter, o: Any, scores: Wire, lengths: Wire) -> list[Wire]:
    """CTC: the best class at each step, without blanks. The result is a sparse matrix, and minus each row's score."""
    scores = w.Transpose(scores, perm=[1, 0, 2])
    if (blank := getattr(o, "blank_index", -1)) < 0:
        blank = w.Add(w.length(scores, 2), blank)
    within = w.Less(w.count(w.length(scores, 1)), w.leading(w.integers(lengths), 1))
    best = w.ArgMax(scores, axis=2, keepdims=0)
    kept = w.And(within, w.Not(w.Equal(best, blank)))
    if o.merge_repeated:
        previous = w.Slice(w.Pad(best, [0, 1, 0, 0], -1), [0], [-1], [1])
        kept = w.And(kept, w.Not(w.Equal(best, previous)))
    total = w.ReduceSum(w.Where(within, w.ReduceMax(scores, [2], keepdims=0), 0.0), [1])
    return [*_packed(w, best, kept), w.Neg(total)]


CONVERTERS: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(("FusedBatchNorm", "FusedBatchNormV2", "FusedBatchNormV3"), batch_norm),
    "ArgMax": partial(position_of, "ArgMax"),
    "ArgMin": partial(position_of, "ArgMin"),
    "CTCGreedyDecoder": greedy_decoding,
    "DenseToDenseSetOperation": set_operation,
    "InvertPermutation": lambda w, o, x: w.ScatterElements(w.integers(x), x, w.count(w.length(x, 0))),
    "Mean": lambda w, o, x, axes: mean(w, x, _axes(w, axes), o.keep_dims),
    "SparseSoftmaxCrossEntropyWithLogits": sparse_cross_entropy,
    "TopKV2": top_k,
    "Unique": unique,
    "UniqueWithCounts": unique,
}
