"""Pooling, where the exporters drop an argument or assume a batch."""

from __future__ import annotations

from functools import partial
from typing import Any

from compiler.loaders.pytorch.operators.arguments import Conversion, refusal
from compiler.loaders.pytorch.terms import Term, Writer

_RANKS = (1, 2, 3)


def _average(rank: int, o: Writer, x: Term, *settings: Any) -> Any:
    if x.known_dtype and not x.is_float:
        raise refusal(f"avg_pool{rank}d", ", of integers")
    if rank > 1 and settings[-1] is not None:
        raise refusal(f"avg_pool{rank}d", ", with divisor_override")
    return NotImplemented


def _unbatched_global_average(rank: int, o: Writer, x: Term, sizes: Any) -> Any:
    if x.known_shape is None or x.rank != rank + 1 or sizes != [1] * rank:
        return NotImplemented
    return o.ReduceMean(x, list(range(1, x.rank)), keepdims=1)


CONVERSIONS: dict[str, Conversion] = {f"avg_pool{rank}d": partial(_average, rank) for rank in _RANKS}
SCRIPT_CONVERSIONS: dict[str, Conversion] = {
    f"adaptive_avg_pool{rank}d": partial(_unbatched_global_average, rank) for rank in _RANKS
}
