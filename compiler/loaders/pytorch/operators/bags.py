"""EmbeddingBag, without the exporters' loop over the bags."""

from __future__ import annotations

import math
from typing import Any

import torch

from compiler.loaders.pytorch.operators.arguments import Conversion
from compiler.loaders.pytorch.terms import Term, Writer

_MEAN, _MAX = 1, 2


def _filled(o: Writer, value: float, dtype: Any, *extents: Term) -> Term:
    return o.Expand(o.constant(value, dtype), o.Concat(*(o.Reshape(extent, [1]) for extent in extents), axis=0))


def _embedding_bag(o: Writer, table: Term, ids: Term, offsets: Term, _: bool, mode: int, *settings: Any) -> list[Term]:
    """Only training reads its other three results."""
    weights, ends_too, padding = [*settings, None][1:4]
    ids, offsets = ids.to(torch.int64), offsets.to(torch.int64)
    count, starts, width = ids.extent(0), offsets.extent(0), table.extent(1)
    # An id's bag is given by how many bags start at it or before it.
    ones = _filled(o, 1, torch.int64, starts)
    begun = o.ScatterElements(_filled(o, 0, torch.int64, count + 1), offsets, ones, reduction="add")
    bags = o.Slice(o.CumSum(begun, 0), [0], [-1]) - 1
    if padding is not None and padding >= 0:
        bags = o.Where(ids.equals(padding), starts, bags)  # one more bag takes these, and is dropped
    places = o.Unsqueeze(bags, [1])
    rows = o.Gather(table, ids)
    rows = rows * o.Unsqueeze(weights, [1]) if weights else rows
    if mode == _MAX:  # PyTorch passes over a NaN, unless it comes first in its bag
        order = o.Range(o.constant(0, torch.int64), count, 1)
        firsts = o.ScatterND(_filled(o, 0, torch.int64, starts + 1) + count, places, order, reduction="min")
        rows = o.Where(o.IsNaN(rows) & o.Unsqueeze(order > o.Gather(firsts, bags), [1]), -math.inf, rows)
    start = _filled(o, -math.inf if mode == _MAX else 0, table.dtype, starts + 1, width)
    totals = o.ScatterND(start, places, rows, reduction="max" if mode == _MAX else "add")
    if mode in (_MEAN, _MAX):
        sizes = o.ScatterND(
            _filled(o, 0, torch.int64, starts + 1), places, _filled(o, 1, torch.int64, count), reduction="add"
        )
        sizes = o.Unsqueeze(sizes, [1])
        totals = totals / o.Max(sizes, 1).to(table.dtype) if mode == _MEAN else o.Where(sizes > 0, totals, 0)
    return [o.Slice(totals, [0], [-2 if ends_too else -1]), bags, offsets, offsets]


CONVERSIONS: dict[str, Conversion] = dict.fromkeys(
    ("embedding_bag", "_embedding_bag", "_embedding_bag_forward_only"), _embedding_bag
)
