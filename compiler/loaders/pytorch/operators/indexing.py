"""Operators that pick, place or count out elements."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch

from compiler.loaders.onnx_writer import END
from compiler.loaders.pytorch.operators.arguments import Conversion, is_fixed, read_dtype, refusal
from compiler.loaders.pytorch.terms import Branch, Term, Writer

_FACTORY_SETTINGS = 4  # the type, layout, device and pinning


def _diagonal(o: Writer, x: Term, offset: Any, first: int, second: int) -> Term:
    """The exporters multiply by a mask, which spreads NaN and rounds integers."""
    first, second = first % x.rank, second % x.rank
    others = [axis for axis in range(x.rank) if axis not in (first, second)]
    flat = o.Reshape(o.Transpose(x, perm=[*others, first, second]), [*[0] * len(others), -1])
    offset = o.term(offset, torch.int64)
    top, left, width = o.Max(-offset, 0), o.Max(offset, 0), x.extent(second)
    count = o.Max(o.Min(x.extent(first) - top, width - left), 0)
    steps = o.Range(o.constant(0, torch.int64), count, 1)
    return o.Gather(flat, steps * (width + 1) + (top * width + left), axis=-1)


def _diagonal_scatter(o: Writer, x: Term, values: Term, *diagonal: Any) -> Term:
    numbers = o.Reshape(o.Range(o.constant(0, torch.int64), o.Size(x), 1), o.Shape(x))
    places = _diagonal(o, Term(o, numbers.value, torch.int64, x.shape), *diagonal)
    flat = (o.Reshape(operand, [-1]) for operand in (x, places, values.to(x.dtype)))
    return o.Reshape(o.ScatterElements(*flat), o.Shape(x))


def _sequence(make: Any) -> Conversion:
    """PyTorch counts and spaces the values in float64, so a fixed sequence is taken from it."""

    def convert(o: Writer, *arguments: Any) -> Any:
        if not is_fixed(*arguments) or len(arguments) <= _FACTORY_SETTINGS:
            return NotImplemented
        values = make(*arguments[:-_FACTORY_SETTINGS], dtype=read_dtype(arguments[-_FACTORY_SETTINGS]))
        return o.constant(values, values.dtype)

    return convert


def _linspace(o: Writer, start: Any, end: Any, count: Any, dtype: Any, *settings: Any) -> Term:
    if is_fixed(start, end, count):
        return _sequence(torch.linspace)(o, start, end, count, dtype, *settings)
    dtype = read_dtype(dtype) or torch.float32
    # The TorchScript exporter rounds arithmetic on scalars to float32, so these have an axis.
    start, end = (o.Reshape(o.term(limit, dtype).to(torch.float64), [1]) for limit in (start, end))
    count = o.term(count, torch.int64)
    steps = o.Range(o.constant(0, torch.int64), count, 1).to(torch.float64)
    last = o.Max(count - 1, 1).to(torch.float64)
    stride = (end - start) / last
    return o.Where(steps * 2 < last, start + stride * steps, end - stride * (last - steps)).to(dtype)


def _masked_select(o: Writer, x: Term, mask: Term) -> Term:
    data, flags = (o.Reshape(o.Expand(one, o.Shape(other)), [-1]) for one, other in ((x, mask), (mask, x)))
    return o.Compress(data, flags, axis=0)


def _pad(o: Writer, x: Term, amounts: Any, mode: str, value: Any) -> Any:
    """For circular padding, the TorchScript exporter counts the axes from the third, not from the last."""
    if mode != "circular":
        return NotImplemented
    if not is_fixed(amounts) or min(amounts) < 0:
        raise refusal("pad", ", in circular mode by an amount that is negative or not fixed")
    for place, (before, after) in enumerate(zip(amounts[::2], amounts[1::2], strict=True)):
        axis = -1 - place
        head = [o.Slice(x, [-before], [END], [axis])] if before else []
        tail = [o.Slice(x, [0], [after], [axis])] if after else []
        x = o.Concat(*head, x, *tail, axis=axis)
    return x


def _squeeze(o: Writer, x: Term, axes: int | list[int]) -> Term:
    """PyTorch leaves an axis that is longer than 1. The last goes first, so that the others keep their numbers."""
    shape = x.shape
    for axis in sorted({int(axis) % x.rank for axis in np.atleast_1d(axes)} if shape else (), reverse=True):
        if shape[axis] is None:
            branches = {"then_branch": Branch("Squeeze", x, [axis]), "else_branch": Branch("Identity", x)}
            x = Term(o, o.If(x.extent(axis).equals(1), **branches).value, x.dtype)
        elif shape[axis] == 1:
            x = o.Squeeze(x, [axis])
    return x


def _nonzero(o: Writer, x: Term) -> Any:
    if x.known_shape == ():
        raise refusal("nonzero", ", of a scalar")
    return NotImplemented


def _one_hot(o: Writer, x: Term, classes: Any) -> Any:
    """-1 asks for as many classes as the data needs."""
    if not is_fixed(classes) or classes >= 0:
        return NotImplemented
    every = o.Range(o.constant(0, torch.int64), o.ReduceMax(x, keepdims=0) + 1, 1)
    return o.Unsqueeze(x, [-1]).equals(every).to(torch.int64)


def _copy(o: Writer, x: Term, source: Any, *settings: Any) -> Any:
    """The exporter does not broadcast the source."""
    same_shape = isinstance(source, Term) and None not in x.shape and source.shape == x.shape
    return NotImplemented if same_shape else o.Expand(o.term(source, x.dtype), o.Shape(x))


CONVERSIONS: dict[str, Conversion] = {
    "nonzero": _nonzero,
    "arange": _sequence(torch.arange),
    "linspace": _linspace,
    "logspace": _sequence(torch.logspace),
    "masked_select": _masked_select,
    "diagonal": _diagonal,
    "diagonal_copy": _diagonal,
    "diagonal_scatter": _diagonal_scatter,
    "take": lambda o, x, places: o.Gather(o.Reshape(x, [-1]), places),
}
SCRIPT_CONVERSIONS: dict[str, Conversion] = {"one_hot": _one_hot, "pad": _pad}
PROGRAM_CONVERSIONS: dict[str, Conversion] = {"copy.default": _copy, "squeeze.dim.dims": _squeeze}
