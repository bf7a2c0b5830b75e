"""Graphs that look each cell up in its column's own table."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from compiler.loaders.onnx_writer import OnnxWriter, Wire
from compiler.loaders.tabular.table import Table

_FEW_KEYS = 8  # comparing with each of these is quicker than a search


def pick(o: OnnxWriter, tables: Sequence[np.ndarray], positions: Wire) -> Wire:
    """`tables[column][positions[row, column]]`."""
    starts = np.cumsum([0, *map(len, tables[:-1])]).astype(positions.dtype)
    return o.Gather(np.concatenate(tables), o.Add(positions, starts))


def count_up_to(o: OnnxWriter, x: Wire, edges: Sequence[np.ndarray]) -> Wire:
    """How many of its column's sorted edges are at most each cell, by a binary search. It is 0 for NaN."""
    steps = max(max(map(len, edges)).bit_length(), 1)
    padded = np.full((len(edges), 1 << steps), np.nan, x.dtype)
    for row, values in zip(padded, edges, strict=True):
        row[: len(values)] = values
    starts = np.arange(len(edges), dtype=np.int32) << steps
    place = o.constant(starts)
    for step in (1 << power for power in reversed(range(steps))):
        passed = o.LessOrEqual(o.Gather(padded.ravel(), o.Add(place, np.int32(step - 1))), x)
        place = o.Add(place, o.Where(passed, np.int32(step), np.int32(0)))
    return o.Sub(place, starts)


def interpolate(o: OnnxWriter, x: Wire, points: Sequence[np.ndarray], values: Sequence[np.ndarray]) -> Wire:
    """`numpy.interp` for each column, in float64."""
    x = o.cast(x, "float64")
    points, values = ([np.asarray(array, np.float64) for array in arrays] for arrays in (points, values))
    with np.errstate(all="ignore"):
        slopes = [
            np.nan_to_num(np.diff(y) / np.diff(at), posinf=0, neginf=0) for at, y in zip(points, values, strict=True)
        ]
    piece = count_up_to(o, x, points)
    start, base = (pick(o, [np.r_[array[0], array] for array in arrays], piece) for arrays in (points, values))
    inside = o.Min(o.Max(x, np.array([at[0] for at in points])), np.array([at[-1] for at in points]))
    return o.Add(o.Mul(pick(o, [np.r_[0, slope, 0] for slope in slopes], piece), o.Sub(inside, start)), base)


def _slots_of_codes(table: Table, keys: Sequence[np.ndarray]) -> tuple[Wire, list[np.ndarray]]:
    o, x = table.writer, table.wire
    counts = np.array([np.nanmax(codes, initial=-1) + 1 for codes in keys], table.dtype)
    is_code = o.And(o.Equal(o.Floor(x), x), o.And(o.GreaterOrEqual(x, 0.0), o.Less(x, counts)))
    slots = o.Where(is_code, x, o.Where(o.IsNaN(x), counts, counts + 1))
    return o.cast(slots, "int32"), [np.arange(count, dtype=np.float64) for count in counts]


def _slots_of_numbers(table: Table, keys: Sequence[np.ndarray]) -> tuple[Wire, list[np.ndarray]]:
    o = table.writer
    ordered = [np.sort(values[~np.isnan(values)]) for values in keys]
    exact = all(np.array_equal(values.astype(table.dtype), values) for values in ordered)
    x = table.wire if exact else table.cast("float64").wire
    counts = np.array(list(map(len, ordered)), np.int32)
    slots = o.Where(o.IsNaN(x), counts, counts + 1)
    if counts.max() > _FEW_KEYS:
        found = count_up_to(o, x, ordered)
        nearest = pick(o, [np.r_[np.nan, values].astype(x.dtype) for values in ordered], found)
        return o.Where(o.Equal(nearest, x), o.Sub(found, np.int32(1)), slots), ordered
    for slot in range(counts.max()):
        key = np.array([values[slot] if slot < len(values) else np.nan for values in ordered], x.dtype)
        slots = o.Where(o.Equal(x, key), np.int32(slot), slots)
    return slots, ordered


def translate(table: Table, keys: Sequence[np.ndarray], results: Sequence[np.ndarray], strict: bool) -> Wire:
    """Each column has a result for each of its keys, then one for anything else, which fails the run if `strict`."""
    o = table.writer
    is_coded = np.array([table.coded(column) is not None for column in range(table.columns)])
    parts = []
    for flags, find in ((is_coded, _slots_of_codes), (~is_coded, _slots_of_numbers)):
        chosen = np.flatnonzero(flags).tolist()
        if not chosen:
            continue
        slots, held = find(table.select(chosen), [keys[column] for column in chosen])
        # After a slot for each number come one for NaN and one for anything else.
        places = [_places(keys[column], numbers) for column, numbers in zip(chosen, held, strict=True)]
        if strict:
            slots = o.require(slots, pick(o, [place >= 0 for place in places], slots))
        parts.append(pick(o, [results[column][place] for column, place in zip(chosen, places, strict=True)], slots))
    if len(parts) == 1:
        return parts[0]
    return o.Gather(o.Concat(*parts, axis=1), np.argsort(np.argsort(~is_coded, kind="stable")), axis=1)


def _places(keys: np.ndarray, numbers: np.ndarray) -> np.ndarray:
    """Each slot's position among the keys, or -1."""
    known = {None if key != key else key: place for place, key in enumerate(keys.tolist())}
    return np.array([known.get(number, -1) for number in (*numbers.tolist(), None, "other")])
