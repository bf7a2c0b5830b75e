"""A binary heap of indices, in memory that the caller provides."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from tvm import tirx
from tvm.tirx.script import builder as T

from compiler.kernels import vectors as v
from compiler.kernels.builder import Registers, Tensor, when
from compiler.kernels.vectors import Expr, Index


@dataclass(frozen=True)
class Heap:
    """Lies along the last axis of `memory`. No entry is `above` its parent."""

    memory: Tensor
    row: list[Index]
    above: Callable[[Index, Index], Expr]

    def __getitem__(self, slot: Index) -> Expr:
        return v.as_index(self.memory.load(self.memory.offset([*self.row, slot])))

    def __setitem__(self, slot: Index, at: Index) -> None:
        self.memory.store(self.memory.offset([*self.row, slot]), v.index(at))

    def sink(self, start: Index, at: Index, size: Index) -> None:
        """Places `at` at or below slot `start`."""
        state = Registers([v.index(start), v.index(size)])  # the free slot, and 0 to stop
        with T.While(state[0] * 2 + 1 < state[1]):
            left = v.bind(state[0] * 2 + 1)
            right = v.bind(v.least(left + 1, size - 1))
            child = v.bind(tirx.Select(self.above(self[right], self[left]), right, left))
            descend = self.above(self[child], at)
            state[1] = tirx.Select(descend, state[1], v.index(0))
            with when(descend):
                self[state[0]] = self[child]
                state[0] = child
        self[state[0]] = at


def sorts_before(x: Expr, y: Expr) -> Expr:
    """Whether x < y, where NaN is the largest value."""
    if not v.element_type(x).startswith("float"):
        return x < y
    return tirx.And(tirx.Not(y <= x), tirx.EQ(x, x))


def ranks_behind(data: Tensor, row: list[Index], largest: bool, i: Index, j: Index) -> Expr:
    """Whether element `i` of the row comes after element `j`. Of equal values, the earlier comes first."""
    x, y = (data.load(data.offset([*row, at])) for at in (i, j))
    worse, better = (x, y) if largest else (y, x)
    return v.bind(tirx.Or(sorts_before(worse, better), tirx.And(tirx.Not(sorts_before(better, worse)), v.index(j) < i)))
