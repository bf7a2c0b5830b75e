"""Micro-kernels: the innermost loop of a matrix product, which keeps one tile of totals in registers.

`product.py` decides which tile to compute and where its operands lie. A micro-kernel decides only how to multiply
them, so a new kind of instruction needs one class here, and a choice in `tiling.py`.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Protocol

from compiler.kernels import vectors as v
from compiler.kernels.builder import SCALAR, Builder, Memory, Registers, Span, loop
from compiler.kernels.gemm import dot_products
from compiler.kernels.vectors import Expr, Index
from compiler.targets import Cpu
from compiler.targets.instructions import DotProduct

MAX_UNROLLED = 16  # steps, by LLVM
MAX_STEM_RUN = 3  # a first layer's runs are this short, and there the loop costs more than unrolling does


@dataclass(frozen=True)
class Operands:
    """Where one run along the depth lies, for one tile."""

    rows: list[tuple[Memory, Index]]  # each row of the left operand, and the offset of its first element
    height: Index  # how many of those rows exist; any others repeat the last
    row_step: Index  # from one element of a row to the next
    weights: Memory
    weights_start: Index
    weights_step: Index  # from one row of the panel to the next
    depth: Index
    prefetch: Callable[[Index, int], None]  # is told where a pass of the loop starts, and how many steps it takes


class Totals(Protocol):
    """A tile's running totals. In memory they are dense rows of a panel's width."""

    def load(self, memory: Memory, start: Index) -> None: ...

    def store(self, memory: Memory, start: Index) -> None: ...

    def add_products(self, operands: Operands) -> None: ...

    def row(self, number: int) -> Iterator[tuple[int, Expr]]:
        """Each vector of a row, with its first column."""


class MicroKernel(Protocol):
    """A frozen description, since it is part of a kernel's."""

    @property
    def rows(self) -> int:
        """The height of a whole tile."""

    @property
    def panel(self) -> int:
        """The width of a tile."""

    @property
    def lanes(self) -> int:
        """The width of the vectors in which totals are given back."""

    @property
    def total(self) -> str:
        """The type of the totals."""

    @property
    def instruction(self) -> DotProduct | None: ...

    @property
    def depth_step(self) -> int:
        """Every run along the depth must be a multiple of this."""

    def scope(self, cpu: Cpu) -> AbstractContextManager[object]:
        """What the whole kernel must be emitted inside."""

    def zeroed(self, b: Builder, height: int) -> Totals: ...


def rolled_loop(b: Builder, passes: Index) -> AbstractContextManager[Index]:
    """Unrolled, a short run has its loads moved ahead, and they push totals out of their registers."""
    has_room = b.cpu.vector_registers >= 32 and not b.cpu.by_lane
    short = isinstance(passes, int) and (MAX_STEM_RUN if has_room else 1) < passes <= MAX_UNROLLED
    return loop(0, b.hidden(passes) if short else passes)


@dataclass(frozen=True)
class VectorMicroKernel:
    """Broadcasts an element of each row, and multiplies it by vectors of weights.

    With an `instruction`, an element is a 32-bit word of two or four narrow numbers.
    """

    rows: int
    vectors: int
    lanes: int
    depth_lanes: int  # how many steps along the depth one load of a row serves
    total: str
    instruction: DotProduct | None = None
    depth_step = 1

    @property
    def panel(self) -> int:
        return self.vectors * self.lanes

    def scope(self, cpu: Cpu) -> AbstractContextManager[object]:
        return dot_products.definitions(self.instruction, cpu, self.lanes)

    def zeroed(self, b: Builder, height: int) -> Totals:
        return VectorTotals(self, b, height)


class VectorTotals:
    def __init__(self, kernel: VectorMicroKernel, b: Builder, height: int) -> None:
        self.kernel = kernel
        self.b = b
        self.span = Span(kernel.lanes)
        self.count = height * kernel.vectors
        self.registers = Registers([v.constant(0, kernel.total, kernel.lanes)] * self.count)

    def load(self, memory: Memory, start: Index) -> None:
        for i in range(self.count):
            self.registers[i] = memory.load(start + i * self.kernel.lanes, self.span)

    def store(self, memory: Memory, start: Index) -> None:
        for i in range(self.count):
            memory.store(start + i * self.kernel.lanes, self.registers[i], self.span)

    def row(self, number: int) -> Iterator[tuple[int, Expr]]:
        for vector in range(self.kernel.vectors):
            yield vector * self.kernel.lanes, self.registers[number * self.kernel.vectors + vector]

    def add_products(self, operands: Operands) -> None:
        dense_rows = isinstance(operands.row_step, int) and operands.row_step == 1
        steps = self.kernel.depth_lanes if dense_rows else 1
        passes = v.quotient(operands.depth, steps)
        with rolled_loop(self.b, passes) as k:
            operands.prefetch(k * steps, steps)
            self._add_steps(operands, k * steps, Span(steps))
        divides = isinstance(operands.depth, int) and operands.depth % steps == 0
        if steps > 1 and not divides:
            with loop(passes * steps, operands.depth) as k:
                self._add_steps(operands, k, SCALAR)

    def _add_steps(self, operands: Operands, k: Index, span: Span) -> None:
        """Takes as many steps along the depth as `span` has lanes, from one load of each row."""
        kernel = self.kernel
        loaded: dict[int, Expr] = {}
        for step in range(span.lanes):
            at = operands.weights_start + (k + step) * operands.weights_step
            weights = [operands.weights.load(at + column, self.span) for column in range(0, kernel.panel, kernel.lanes)]
            for row, (memory, start) in enumerate(operands.rows):
                if step == 0:
                    loaded[row] = memory.load(start + k * operands.row_step, span)
                data = v.splat(v.lane(loaded[row], step), kernel.lanes)
                for i, weight in enumerate(weights, start=row * kernel.vectors):
                    self.registers[i] = self._multiply_add(data, weight, self.registers[i])

    def _multiply_add(self, data: Expr, weights: Expr, total: Expr) -> Expr:
        if self.kernel.instruction:
            return dot_products.multiply_add(self.kernel.instruction, self.b.cpu, data, weights, total)
        return data * weights + total
