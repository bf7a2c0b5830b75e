"""Slicing, padding and rearranging."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from itertools import chain
from typing import Any

from compiler.loaders.onnx_writer import END, OnnxWriter, Wire


@dataclass(frozen=True)
class Masks:
    """Bit `i` of each describes entry `i` of a strided slice."""

    begin: int
    end: int
    ellipsis: int
    new_axis: int
    shrink: int


def _entry(w: OnnxWriter, x: Wire, i: int) -> Any:
    """Element `i` as a list where it is known, and otherwise as a vector."""
    return w.Gather(w.integers(x), [i]) if x.data is None else [x.known()[i]]


def strided_slice(w: OnnxWriter, masks: Masks, x: Wire, begin: Wire, end: Wire, strides: Wire) -> Wire:
    """Entries after an ellipsis count their axes from the end, so the rank need not be known."""
    steps = strides.known()
    gap = next((i for i in range(len(steps)) if masks.ellipsis >> i & 1), len(steps))
    axes = {i: i if i < gap else i - len(steps) for i in range(len(steps)) if i != gap}
    if added := [axis for i, axis in axes.items() if masks.new_axis >> i & 1]:
        x = w.Unsqueeze(x, added)
    dropped = []
    for i, axis in axes.items():
        if masks.new_axis >> i & 1:
            continue
        if masks.shrink >> i & 1:
            dropped.append(axis)
            at = _entry(w, begin, i)
            x = w.Gather(x, at, axis=axis) if isinstance(at, Wire) else w.Slice(x, at, [at[0] + 1 or END], [axis])
            continue
        step = steps[i]
        start = [0 if step > 0 else -1] if masks.begin >> i & 1 else _entry(w, begin, i)
        stop = [END if step > 0 else -END] if masks.end >> i & 1 else _entry(w, end, i)
        extent = x.shape[axis] if x.ranked else None
        if step < 0 and extent and isinstance(start, list) and start[0] < -extent:
            start = stop = [0]  # ONNX would move the start up to the first element
        if (start, stop, step) != ([0], [END], 1):
            x = w.Slice(x, start, stop, [axis], [step])
    return w.Squeeze(x, dropped) if dropped else x


def _strided_slice(w: OnnxWriter, o: Any, *inputs: Wire) -> Wire:
    masks = Masks(o.begin_mask, o.end_mask, o.ellipsis_mask, o.new_axis_mask, o.shrink_axis_mask)
    return strided_slice(w, masks, *inputs)


def slice_(w: OnnxWriter, o: Any, x: Wire, begin: Wire, size: Wire) -> Wire:
    """A size of -1 takes the rest."""
    for axis in range((begin.ranked and begin.shape[0]) or x.rank):
        start, length = _entry(w, begin, axis), _entry(w, size, axis)
        if isinstance(length, Wire):
            stop = w.Where(w.Less(length, 0), [END], w.Add(start, length))
        elif length[0] < 0:
            stop = [END]
        else:
            stop = w.Add(start, length) if isinstance(start, Wire) else [start[0] + length[0]]
        if (start, stop) != ([0], [END]):
            x = w.Slice(x, start, stop, [axis])
    return x


def split_by_lengths(w: OnnxWriter, x: Wire, lengths: Wire, axis: int, count: int) -> list[Wire]:
    """A length of -1 takes the rest."""
    sizes = w.integers(lengths)
    if lengths.data is None or -1 in lengths.known():
        rest = w.Sub(w.length(x, axis), w.ReduceSum(w.Max(sizes, 0)))
        sizes = w.Where(w.Less(sizes, 0), rest, sizes)
    return w.Split(x, sizes, axis=axis, outputs=count)


def _pads(w: OnnxWriter, widths: Wire) -> Any:
    """From a row for each axis, to ONNX's order."""
    return w.joined(w.Transpose(w.integers(widths))) if widths.data is None else widths.data.T.ravel().tolist()


def pad(w: OnnxWriter, o: Any, x: Wire, widths: Wire, fill: Wire | None = None) -> Wire:
    return w.Pad(x, _pads(w, widths), fill and w.Reshape(fill, []))


def mirror_pad(w: OnnxWriter, x: Wire, widths: Wire, repeats_edge: bool) -> Wire:
    if not repeats_edge:
        return w.Pad(x, _pads(w, widths), mode="reflect")
    for axis in range(x.rank):
        if widths.data is not None and not widths.data[axis].any():
            continue
        extent = w.length(x, axis)
        at = w.Range(w.Neg(w.item(widths, 2 * axis)), w.Add(extent, w.item(widths, 2 * axis + 1)), 1)
        at = w.Max(at, w.Sub(-1, at))
        x = w.Gather(x, w.Min(at, w.Sub(w.Add(extent, extent), w.Add(at, 1))), axis=axis)
    return x


def reverse(w: OnnxWriter, o: Any, x: Wire, axes: Wire) -> Wire:
    for axis in axes.known():
        x = w.Slice(x, [-1], [-END], [axis], [-1])
    return x


def roll(w: OnnxWriter, o: Any, x: Wire, shifts: Wire, axes: Wire) -> Wire:
    for i, axis in enumerate(axes.known()):
        extent = w.length(x, axis)
        x = w.Gather(x, w.Mod(w.Sub(w.count(extent), w.item(shifts, i)), w.Max(extent, 1)), axis=axis)
    return x


def one_hot(w: OnnxWriter, o: Any, indices: Wire, depth: Wire, on: Wire, off: Wire) -> Wire:
    """An index outside [0, depth), such as -1, matches nothing."""
    classes = w.leading(w.count(w.item(depth, 0)), 0 if o.axis == -1 else indices.rank - o.axis)
    return w.Where(w.Equal(w.Unsqueeze(w.integers(indices), [o.axis]), classes), on, off)


def gather(w: OnnxWriter, x: Wire, indices: Wire, axis: int, batch: int) -> Wire:
    """The first `batch` axes of `x` and of `indices` go together."""
    if not batch:
        return w.Gather(x, indices, axis=axis)
    axis %= x.rank
    batch += indices.rank if batch < 0 else 0
    between = range(batch, axis)
    x = w.Transpose(x, perm=[*range(batch), axis, *between, *range(axis + 1, x.rank)])
    y = w.GatherND(x, w.leading(w.integers(indices), 1), batch_dims=batch)
    picked = range(batch, indices.rank)
    moved = range(indices.rank, indices.rank + len(between))
    return w.Transpose(y, perm=[*range(batch), *moved, *picked, *range(moved.stop, x.rank + len(picked) - 1)])


def reshape(w: OnnxWriter, o: Any, x: Wire, shape: Wire) -> Wire:
    """A 0 is an empty axis, where ONNX by default would copy the input's extent."""
    sizes = w.joined(w.integers(shape)) if shape.data is None else shape.known()
    return w.Reshape(x, sizes, allowzero=int(isinstance(sizes, Wire) or 0 in sizes))


def space_to_batch(w: OnnxWriter, o: Any, x: Wire, block: Wire, widths: Wire) -> Wire:
    steps = block.known()
    count = len(steps)
    x = w.Pad(x, _pads(w, widths), None, list(range(1, count + 1)))
    space = [w.Div(w.length(x, axis), step) for axis, step in enumerate(steps, 1)]
    batch, rest = w.length(x, 0), w.Shape(x, start=count + 1)
    order = [*range(2, 2 * count + 1, 2), 0, *range(1, 2 * count, 2), *range(2 * count + 1, x.rank + count)]
    x = w.Reshape(x, w.joined(batch, *chain(*zip(space, steps, strict=True)), rest))
    return w.Reshape(w.Transpose(x, perm=order), w.joined(w.Mul(batch, math.prod(steps)), *space, rest))


def batch_to_space(w: OnnxWriter, o: Any, x: Wire, block: Wire, crops: Wire) -> Wire:
    steps = block.known()
    count = len(steps)
    space = [w.Mul(w.length(x, axis), step) for axis, step in enumerate(steps, 1)]
    batch, rest = w.Div(w.length(x, 0), math.prod(steps)), w.Shape(x, start=count + 1)
    order = [count, *chain(*((count + 1 + i, i) for i in range(count))), *range(2 * count + 1, x.rank + count)]
    x = w.Reshape(x, w.joined(*steps, batch, w.Shape(x, start=1)))
    x = w.Reshape(w.Transpose(x, perm=order), w.joined(batch, *space, rest))
    starts = w.joined(*(w.item(crops, 2 * i) for i in range(count)))
    stops = w.joined(*(w.Sub(extent, w.item(crops, 2 * i + 1)) for i, extent in enumerate(space)))
    return w.Slice(x, starts, stops, list(range(1, count + 1)))


CONVERTERS: dict[str, Callable[..., Any]] = {
    "GatherV2": lambda w, o, x, indices, axis: gather(w, x, indices, axis.known()[0], o.batch_dims),
    "MirrorPad": lambda w, o, x, widths: mirror_pad(w, x, widths, o.mode == "SYMMETRIC"),
    "OneHot": one_hot,
    "Pad": pad,
    "PadV2": pad,
    "PlaceholderWithDefault": lambda w, o, default: default,
    "Reshape": reshape,
    "ReverseV2": reverse,
    "Roll": roll,
    "Slice": slice_,
    "SplitV": lambda w, o, x, lengths, axis: split_by_lengths(w, x, lengths, axis.known()[0], o.num_split),
    "StridedSlice": _strided_slice,
}
