"""Reductions, running totals, counting and sorting."""

from __future__ import annotations

import math
from functools import partial
from typing import Any

import torch

from compiler.loaders.pytorch.operators.arguments import Conversion, any_over, is_fixed, read_dtype, refusal, sum_over
from compiler.loaders.pytorch.terms import Term, UnknownError, Writer, result_type, working_type


def _truth(o: Writer, flags: Term, axes: Any, keep: bool) -> Term:
    if axes == [] or flags.known_shape == ():
        return flags
    return any_over(o, flags, [axes] if isinstance(axes, int) else axes, keep)


def _truth_type(x: Term) -> Any:
    return torch.uint8 if x.known_dtype == torch.uint8 else torch.bool


def _any(o: Writer, x: Any, axes: Any = None, keep: bool = False) -> Any:
    if not isinstance(x, Term) or not is_fixed(axes):
        return NotImplemented
    return _truth(o, x.to(torch.bool), axes, keep).to(_truth_type(x))


def _all(o: Writer, x: Any, axes: Any = None, keep: bool = False) -> Any:
    if not isinstance(x, Term) or not is_fixed(axes):
        return NotImplemented
    return (~_truth(o, x.to(torch.bool) ^ True, axes, keep)).to(_truth_type(x))


def _cumsum(o: Writer, x: Term, axis: Any, dtype: Any = None) -> Term:
    x = x.to(read_dtype(dtype) or (None if x.is_float else torch.int64))
    return x if x.known_shape == () else o.CumSum(x, axis)


def _axes(x: Term, axes: Any) -> list[int]:
    """An empty list is every axis. A scalar has none, though PyTorch lets it name axis 0."""
    if not is_fixed(axes):
        raise UnknownError("axis")
    return [] if axes is None or x.known_shape == () else [axes] if isinstance(axes, int) else axes


def _reduce(o: Writer, kind: str, x: Term, axes: list[int], keep: bool) -> Term:
    return o.node(kind, x, *([axes] if axes else []), keepdims=int(keep))


def _extreme(kind: str, o: Writer, x: Term, axes: Any = None, keep: bool = False) -> Term:
    data = x.to(torch.int32) if x.known_dtype == torch.bool else x
    return _reduce(o, kind, data, _axes(x, axes), keep).to(x.known_dtype)


def _moments(o: Writer, x: Term, *settings: Any) -> tuple[Term, Term]:
    """The variance and the mean. Older overloads say `unbiased` for a correction of 1, and one takes nothing else."""
    axes, correction, keep = settings if len(settings) == 3 else (None, *settings, False)
    axes = _axes(x, axes)
    keep = bool(keep)
    wide = x.to(working_type(x.dtype))
    mean = _reduce(o, "ReduceMean", wide, axes, True)
    centred = wide - mean
    variance = _reduce(o, "ReduceMean", centred * centred, axes, keep)
    if correction != 0:
        count = (o.ReduceProd(o.Gather(o.Shape(x), axes), keepdims=0) if axes else o.Size(x)).to(wide.dtype)
        variance = variance * (count / o.Max(count - o.term(1 if correction is None else correction, wide.dtype), 0))
    return variance.to(x.dtype), _reduce(o, "ReduceMean", wide, axes, keep).to(x.dtype)


def _deviation_and_mean(o: Writer, *arguments: Any) -> tuple[Term, Term]:
    variance, mean = _moments(o, *arguments)
    return o.Sqrt(variance), mean


def _norm(o: Writer, x: Term, order: float, axes: list[int], keep: bool) -> Term:
    kinds = {1: "ReduceSum", math.inf: "ReduceMax", -math.inf: "ReduceMin"}
    if order == 2:
        return _reduce(o, "ReduceL2", x, axes, keep)
    if order in kinds:
        return _reduce(o, kinds[order], abs(x), axes, keep)
    if order == 0:
        return _reduce(o, "ReduceSum", (~x.equals(0)).to(x.dtype), axes, keep)
    return o.Pow(_reduce(o, "ReduceSum", o.Pow(abs(x), order), axes, keep), 1 / order)


def _vector_norm(o: Writer, x: Term, order: Any, axes: Any = None, keep: bool = False, dtype: Any = None) -> Any:
    if not is_fixed(order):
        return NotImplemented
    return _norm(o, x.to(read_dtype(dtype)), 2 if order is None else order, _axes(x, axes), keep)


def _distances(o: Writer, x: Term, y: Term, order: Any, mode: Any) -> Any:
    if order == 2 or not is_fixed(order):
        return NotImplemented
    return _norm(o, o.Unsqueeze(x, [-2]) - o.Unsqueeze(y, [-3]), order, [-1], False)


def _pairwise_distance(o: Writer, x: Term, y: Term, order: float, epsilon: float, keep: bool) -> Term:
    dtype = result_type(x, y, floating=True)
    return _norm(o, x.to(dtype) - y.to(dtype) + epsilon, order, [-1] if x.rank or y.rank else [], keep)


def _cosine_similarity(o: Writer, x: Term, y: Term, axis: int, epsilon: float) -> Term:
    dtype = result_type(x, y, floating=True)
    units = []
    for one, other in ((x, y), (y, x)):
        whole = o.Expand(one.to(dtype), o.Shape(other))
        units.append(whole / o.Max(_norm(o, whole, 2, [axis], True), epsilon))
    return _reduce(o, "ReduceSum", o.Mul(*units), [axis], False)


def _sorted(o: Writer, x: Term, axis: int, descending: bool) -> tuple[Term, Term]:
    """Our TopK is stable, and takes NaN for the largest value, as PyTorch does."""
    if x.known_shape == ():
        return x, o.constant(0, torch.int64)
    keys = x.to(working_type(x.dtype)) if x.known_dtype == torch.bool else x
    values, indices = o.TopK(keys, o.Unsqueeze(x.extent(axis), [0]), axis=axis, largest=int(descending), outputs=2)
    return values.to(x.known_dtype), indices


def _sort(o: Writer, x: Any, *settings: Any) -> Any:
    """One overload has `stable` before the axis and the direction."""
    if not isinstance(x, Term) or len(settings) < 2 or not is_fixed(*settings):
        return NotImplemented
    return _sorted(o, x, *settings[-2:])


def _argsort(o: Writer, x: Term, *settings: Any) -> Any:
    return _sorted(o, x, *settings[-2:])[1] if is_fixed(*settings) else NotImplemented


def _bucketize(o: Writer, x: Any, limits: Term, narrow: bool, right: bool) -> Term:
    """Counts the limits that a value is not below, so NaN goes in the last bucket."""
    dtype = result_type(x, limits)
    values = o.Unsqueeze(o.term(x, dtype), [-1])
    below = values < limits.to(dtype) if right else values <= limits.to(dtype)
    return sum_over(o, (~below).to(torch.int32 if narrow else torch.int64), [-1])


def _histogram(o: Writer, x: Term, bins: int, low: Any, high: Any) -> Term:
    """A value's bin is computed, not searched for, and the two differ beside an edge."""
    if not is_fixed(bins, low, high) or low == high:
        raise refusal("histc", ", without a fixed range")
    x = o.Reshape(x, [-1])
    inside = (x >= low) & (x <= high)
    places = o.Where(inside, (x - low) * bins / (o.constant(high, x.dtype) - low), 0).to(torch.int64)
    counts = o.constant([0] * bins, x.dtype)
    return o.ScatterElements(counts, o.Min(places, bins - 1), inside.to(x.dtype), reduction="add")


def _unique_along(o: Writer, x: Term, axis: int | None, *settings: Any) -> list[Term]:
    """The values, each element's place among them, and their counts. PyTorch sorts even when it is not asked to."""
    attributes = {"sorted": 1} if axis is None else {"sorted": 1, "axis": axis}
    values, _, places, counts = o.write("Unique", [x.value], attributes, 4)
    return [Term(o, values, x.known_dtype), Term(o, places, torch.int64), Term(o, counts, torch.int64)]


def _unique(o: Writer, x: Term, *settings: Any) -> list[Term]:
    values, places, counts = _unique_along(o, x, None)
    return [values, o.Reshape(places, o.Shape(x)), counts]


def _linalg_norm(o: Writer, x: Term, order: Any, axes: Any, keep: bool, *settings: Any) -> Any:
    if keep and axes is None:  # the TorchScript exporter drops the axes
        raise refusal("linalg_norm", ", with keepdim and no dim")
    return NotImplemented


CONVERSIONS: dict[str, Conversion] = {
    "all": _all,
    "any": _any,
    "amax": partial(_extreme, "ReduceMax"),
    "amin": partial(_extreme, "ReduceMin"),
    "aminmax": lambda *arguments: [_extreme(kind, *arguments) for kind in ("ReduceMin", "ReduceMax")],
    "var": lambda *arguments: _moments(*arguments)[0],
    "var_mean": _moments,
    "std": lambda *arguments: _deviation_and_mean(*arguments)[0],
    "std_mean": _deviation_and_mean,
    "linalg_vector_norm": _vector_norm,
    "pairwise_distance": _pairwise_distance,
    "cosine_similarity": _cosine_similarity,
    "cumsum": _cumsum,
    "histc": _histogram,
    "sort": _sort,
    "argsort": _argsort,
}
SCRIPT_CONVERSIONS: dict[str, Conversion] = {
    "bucketize": _bucketize,
    "linalg_norm": _linalg_norm,
    "cdist": _distances,
    "_unique2": _unique,
    "unique_dim": _unique_along,
}
