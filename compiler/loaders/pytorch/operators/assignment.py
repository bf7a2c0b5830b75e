"""Assignment through a mask, as in `x[mask] = values`, or through indices."""

from __future__ import annotations

import math
from typing import Any

import torch

from compiler.loaders.pytorch.operators.arguments import Conversion, refusal
from compiler.loaders.pytorch.terms import Term, Writer, working_type

_COMBINE = {"sum": "add", "mean": "add", "prod": "mul", "amin": "min", "amax": "max"}


def _is_mask(index: Any) -> bool:
    return isinstance(index, Term) and index.known_dtype == torch.bool


def _aligned(o: Writer, mask: Term, x: Term, first: int) -> Term:
    """The mask, with axes of 1 so that it starts at axis `first` of x. Neither rank need be known."""
    ones = o.Shape(x) * 0 + 1
    padded = o.Concat(o.Shape(mask), ones, axis=0)
    return o.Reshape(mask, o.Slice(padded, [0], o.Shape(ones) - first))


def _scattered(o: Writer, x: Term, mask: Term, values: Term, accumulate: bool) -> Term:
    places = o.Transpose(o.NonZero(mask), perm=[1, 0])
    shape = o.Concat(o.Shape(places, end=1), o.Shape(x, start=mask.rank), axis=0)
    updates = o.Reshape(o.Expand(values, shape), shape, allowzero=1)
    return o.ScatterND(x, places, updates, reduction="add" if accumulate else "none")


def _through_one_mask(o: Writer, x: Term, indices: list[Any], values: Any, accumulate: bool = False) -> Any:
    """An index of None is a whole axis."""
    given = [(axis, index) for axis, index in enumerate(indices) if index is not None]
    if len(given) != 1 or not _is_mask(given[0][1]):
        return NotImplemented
    first, mask = given[0]
    dtype = working_type(x.dtype) if accumulate else x.dtype
    data = x.to(dtype)
    values = o.term(values, x.dtype).to(dtype)
    if not values.rank or values.rank <= x.rank - first - mask.rank:  # every chosen place gets the same
        return o.Where(_aligned(o, mask, x, first), data + values if accumulate else values, data).to(x.dtype)
    return NotImplemented if first else _scattered(o, data, mask, values, accumulate).to(x.dtype)


def _script_index_put(o: Writer, x: Term, indices: Any, values: Any, accumulate: bool = False) -> Any:
    """The TorchScript exporter aligns a mask with the last axes, and neither broadcasts nor accumulates through one."""
    if not isinstance(indices, list):
        return NotImplemented
    result = _through_one_mask(o, x, indices, values, accumulate)
    if result is NotImplemented and any(_is_mask(index) and index.rank > 1 for index in indices):
        raise refusal("index_put", ", with a mask of several axes beside other indices")
    if result is NotImplemented and accumulate:  # it would count a repeated index once
        raise refusal("index_put", ", with accumulate")
    return result


def _neutral(reduction: str, dtype: Any) -> Any:
    if reduction not in ("amin", "amax"):
        return int(reduction == "prod")
    if dtype.is_floating_point:
        return math.inf if reduction == "amin" else -math.inf
    return torch.iinfo(dtype).max if reduction == "amin" else torch.iinfo(dtype).min


def _scatter_reduce(
    o: Writer, x: Term, axis: int, index: Term, source: Term, reduction: str, include_self: bool
) -> Term:
    if not x.rank:
        flat, index, source = (Term(o, o.Reshape(t, [1]).value, t.dtype, (1,)) for t in (x, index, source))
        return o.Reshape(_scatter_reduce(o, flat, 0, index, source, reduction, include_self), [])
    dtype = working_type(x.dtype)
    places = o.Shape(index)

    def gathered(start: Term, updates: Term, neutral: Any, combine: str) -> Term:
        if not include_self:
            start = o.ScatterElements(start, index, o.Expand(o.constant(neutral, dtype), places), axis=axis)
        return o.ScatterElements(start, index, updates, axis=axis, reduction=combine)

    updates = o.Slice(source.to(dtype), places * 0, places)
    total = gathered(x.to(dtype), updates, _neutral(reduction, dtype), _COMBINE[reduction])
    if reduction != "mean":
        return total.to(x.dtype)
    one = o.constant(1, dtype)
    count = gathered(o.Expand(one, o.Shape(x)), o.Expand(one, places), 0, "add")
    return (total / count if x.is_float else (total - o.Mod(total, count)) / count).to(x.dtype)


CONVERSIONS: dict[str, Conversion] = {"scatter_reduce": _scatter_reduce}
SCRIPT_CONVERSIONS: dict[str, Conversion] = {"index_put": _script_index_put}
PROGRAM_CONVERSIONS: dict[str, Conversion] = {"index_put.default": _through_one_mask}
