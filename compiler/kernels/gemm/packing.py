"""Packs a matrix of weights at load, as `ir/packing.py` does while compiling."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from compiler.ir.layout import Layout
from compiler.ir.packing import Packing
from compiler.ir.sizes import Size
from compiler.kernels import vectors as v
from compiler.kernels.builder import Builder, Span, Tensor, loop, loops
from compiler.kernels.vectors import Expr, Index
from compiler.targets import Cpu

_BLOCK_STEPS = 16  # these are read from side to side, so that memory is read and written in long pieces
_MOST_LANES = 16


@dataclass(frozen=True)
class Pack:
    """The extents are an argument, so that one function serves matrices of every shape.

    Its tensors are the extents [batch, depth, columns], the matrix, any offsets [batch, columns], and the panels.
    """

    packing: Packing
    element_bytes: int  # in the panels
    widens: bool  # the matrix holds int8, and an offset for each column restores its int16

    @property
    def _parts(self) -> int:
        """How many weights are joined into each element that is written."""
        return 2 if self.packing.interleaved else self.packing.run

    @property
    def tensors(self) -> tuple[Layout, ...]:
        bits = 8 * self.element_bytes
        sources = ["int8", "int16"] if self.widens else [f"uint{bits}"]
        return tuple(Layout.dense(dtype, (1,)) for dtype in ("int64", *sources, f"uint{bits * self._parts}"))

    def work(self, cpu: Cpu) -> Size:
        return 1

    def emit(self, b: Builder, tensors: list[Tensor]) -> None:
        packing = self.packing
        batch, depth, columns = (tensors[0].load(i) for i in range(3))
        steps = v.bind(v.quotient(depth, packing.run))
        stream_steps = v.bind(v.quotient(steps, packing.streams))
        panels = v.bind(v.quotient(columns + packing.panel - 1, packing.panel))
        lanes = packing.interleaved or math.gcd(packing.panel, _MOST_LANES)
        width = packing.panel // 2 if packing.interleaved else packing.panel
        blocks = v.quotient(steps + _BLOCK_STEPS - 1, _BLOCK_STEPS)
        with (
            loops([batch, blocks, panels]) as (matrix, block, panel),
            loop(block * _BLOCK_STEPS, v.least((block + 1) * _BLOCK_STEPS, steps)) as step,
            loop(0, width // lanes) as vector,
        ):
            along, stream = v.unravel(step, [0, packing.streams])
            column = v.bind(panel * packing.panel + vector * lanes * (packing.panel // width))
            row = step * packing.run
            if packing.interleaved:
                places = [(row, column), (row, column + lanes)]
            else:
                places = [(row + i, column) for i in range(packing.run)]
            parts = [self._read(tensors, matrix, place, (depth, columns), lanes) for place in places]
            at = (((matrix * packing.streams + stream) * panels + panel) * stream_steps + along) * width
            tensors[-1].store(at + vector * lanes, _joined(parts, tensors[-1].dtype), Span(lanes))

    def _read(
        self, tensors: list[Tensor], matrix: Index, place: tuple[Index, Index], shape: tuple[Index, Index], lanes: int
    ) -> Expr:
        row, column = place
        depth, columns = shape
        inside = v.least(column, columns)
        value = tensors[1].load((matrix * depth + row) * columns + inside, Span(lanes))
        if self.widens:
            offsets = tensors[2].load(matrix * columns + inside, Span(lanes))
            value = v.reinterpret(v.convert(value, "int16") + offsets, "uint16")
        return v.bind(Span(lanes, columns - column).fill(value, 0))


def _joined(parts: list[Expr], dtype: str) -> Expr:
    """The first goes in the lowest bits."""
    bits = 8 * np.dtype(dtype).itemsize // len(parts)
    word = v.convert(parts[0], dtype)
    for number, part in enumerate(parts[1:], start=1):
        word = word | (v.convert(part, dtype) << v.like(number * bits, word))
    return word
