"""Turns panels of narrow weights into the numbers that they stand for: once at load, or inside a product."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from compiler.ir import sizes
from compiler.ir.layout import Layout
from compiler.ir.sizes import Size
from compiler.kernels import vectors as v
from compiler.kernels.builder import CACHE_LINE, Builder, Memory, Span, Tensor, loop
from compiler.kernels.vectors import Expr, Index
from compiler.targets import Cpu


@dataclass(frozen=True)
class NarrowPanels:
    """`stored` is [batch axes..., panels, depth / per_element, panel].

    `scale` and `zero` have the same axes, with groups in place of the depth. An axis of theirs may be broadcast.
    """

    stored: Layout
    scale: Layout | None
    zero: Layout | None
    per_element: int  # how many weights, from successive rows, share a byte
    group: int  # how many rows share a scale and a zero point
    lanes: int

    @property
    def tensors(self) -> tuple[Layout, ...]:
        return tuple(layout for layout in (self.stored, self.scale, self.zero) if layout)


class Widener:
    def __init__(self, panels: NarrowPanels, tensors: Sequence[Tensor]) -> None:
        """`tensors` start with those of `panels`."""
        given = iter(tensors)
        self.panels = panels
        self.stored = next(given)
        self.scale = next(given) if panels.scale else None
        self.zero = next(given) if panels.zero else None
        self.width: int = self.stored.shape[-1]
        self.columns = range(0, self.width, panels.lanes)

    def _load_row(self, tensor: Tensor, position: Sequence[Index]) -> list[Expr]:
        start = v.bind(tensor.offset(position))
        return [tensor.load(start + column, Span(self.panels.lanes)) for column in self.columns]

    def _parameter(self, tensor: Tensor | None, position: Sequence[Index], dtype: str) -> list[Expr]:
        if tensor is None:
            return [None] * len(self.columns)
        return [v.bind(v.convert(vector, dtype)) for vector in self._load_row(tensor, position)]

    def _unpacked(self, vector: Expr) -> list[Expr]:
        count = self.panels.per_element
        if count == 1:
            return [vector]
        bits = 8 // count
        wide = v.bind(v.convert(vector, "int32"))
        return [(wide >> v.like(i * bits, wide)) & v.like(2**bits - 1, wide) for i in range(count)]

    def widen(self, panel: Sequence[Index], start: Index, stop: Index, output: Memory, offset: Index) -> None:
        """Writes rows `start` to `stop` of a panel as dense rows, of which row 0 would lie at `offset`.

        Rows that share a byte with the first or the last are written too.
        """
        count = self.panels.per_element
        dtype = v.compute_type(output.dtype)
        group = self.panels.group // count
        first = v.bind(v.quotient(start, count))
        end = v.bind(v.quotient(stop + count - 1, count))
        with loop(v.quotient(first, group), v.quotient(end + group - 1, group)) as number:
            scales = self._parameter(self.scale, [*panel, number], dtype)
            zeros = self._parameter(self.zero, [*panel, number], dtype)
            with loop(v.most(number * group, first), v.least((number + 1) * group, end)) as row:
                self._prefetch([*panel, row + (end - first)])
                vectors = self._load_row(self.stored, [*panel, row])
                for column, vector, scale, zero in zip(self.columns, vectors, scales, zeros, strict=True):
                    for i, steps in enumerate(self._unpacked(vector)):
                        value = v.convert(steps, dtype)
                        value = value if zero is None else value - zero
                        value = value if scale is None else value * scale
                        output.store(offset + (row * count + i) * self.width + column, value, Span(self.panels.lanes))

    def _prefetch(self, position: Sequence[Index]) -> None:
        """Fetches the same row of the rows that will be widened next."""
        for column in range(0, self.width, CACHE_LINE // np.dtype(self.stored.dtype).itemsize):
            self.stored.prefetch(self.stored.offset(position) + column, level=2)


@dataclass(frozen=True)
class Widen:
    """Widens all the panels, into [batch axes..., panels, depth, panel]."""

    panels: NarrowPanels
    output: Layout

    @property
    def tensors(self) -> tuple[Layout, ...]:
        return (*self.panels.tensors, self.output)

    def work(self, cpu: Cpu) -> Size:
        return sizes.product(self.output.shape) // self.panels.lanes

    def emit(self, b: Builder, tensors: list[Tensor]) -> None:
        output = tensors[-1]
        with b.share(output.shape[:-2]) as panel:
            Widener(self.panels, tensors).widen(panel, 0, output.shape[-2], output, v.bind(output.offset(panel)))
