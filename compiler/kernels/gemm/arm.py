"""Micro-kernels for Arm's two other ways to multiply narrow numbers: without a dot product, and by small matrices."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass

from tvm import tirx

from compiler.kernels import vectors as v
from compiler.kernels.builder import SCALAR, Builder, Memory, Registers, Span, loop
from compiler.kernels.gemm import dot_products, two_block_steps
from compiler.kernels.gemm.micro_kernels import Operands, Totals, VectorMicroKernel, VectorTotals, rolled_loop
from compiler.kernels.vectors import Expr, Index
from compiler.targets import Cpu
from compiler.targets.instructions import WORD_BYTES, DotProduct

LANES = 4


class PairMicroKernel(VectorMicroKernel):
    """Multiplies a word as two pairs of bytes: smull, smlal and then sadalp. A row of the panel is [2, columns, 2].

    Two products fit 16 bits, since no weight is -128.
    """

    def zeroed(self, b: Builder, height: int) -> Totals:
        return _PairTotals(self, b, height)


def _add_neighbours(cpu: Cpu, sums: Expr, total: Expr) -> Expr:
    if cpu.architecture.name == "aarch64":
        return total + tirx.call_llvm_pure_intrin(str(total.ty), "llvm.aarch64.neon.saddlp", sums)
    if cpu.architecture.name == "armv7":
        return tirx.call_llvm_pure_intrin(str(total.ty), "llvm.arm.neon.vpadals", total, sums)
    even, odd = (v.convert(tirx.Shuffle([sums], list(range(first, 2 * LANES, 2))), "int32") for first in (0, 1))
    return total + even + odd


def _as_16_bits(vector: Expr) -> Expr:
    return v.bind(v.convert(v.bind(tirx.reinterpret(f"int8x{2 * LANES}", vector)), "int16"))


class _PairTotals(VectorTotals):
    def add_products(self, operands: Operands) -> None:
        with loop(0, self.b.hidden(operands.depth)) as k:  # two steps at once would not fit the registers
            operands.prefetch(k, 1)
            self._add_steps(operands, k, SCALAR)

    def _add_steps(self, operands: Operands, k: Index, span: Span) -> None:
        kernel = self.kernel
        at = operands.weights_start + k * operands.weights_step
        halves = [
            [_as_16_bits(operands.weights.load(at + half + word, Span(2))) for half in (0, kernel.panel // 2)]
            for word in range(0, kernel.panel // 2, 2)
        ]
        rows = (Memory.at(memory.address(start + k * operands.row_step), "int16") for memory, start in operands.rows)
        data = [[_as_16_bits(v.splat(pairs.load(i), LANES)) for i in (0, 1)] for pairs in rows]
        for row, (first, second) in enumerate(data):
            for i, (low, high) in enumerate(halves, start=row * kernel.vectors):
                self.registers[i] = _add_neighbours(self.b.cpu, v.bind(first * low + second * high), self.registers[i])


@dataclass(frozen=True)
class BlockMicroKernel:
    """smmla and bfmmla. A register holds two rows of two totals, and two rows of the panel are [columns, 2 words]."""

    rows: int
    panel: int
    total: str
    instruction: DotProduct
    lanes = LANES
    depth_step = 2

    @contextmanager
    def scope(self, cpu: Cpu) -> Iterator[None]:
        assembly = two_block_steps.definition(self.instruction.name) if self.has_assembly(cpu) else nullcontext()
        with dot_products.definitions(self.instruction, cpu, LANES), assembly:
            yield

    def has_assembly(self, cpu: Cpu) -> bool:
        is_whole = (self.rows, self.panel) == (two_block_steps.ROWS, two_block_steps.PANEL)
        return is_whole and dot_products.is_native(self.instruction, cpu, LANES)

    def zeroed(self, b: Builder, height: int) -> Totals:
        return _BlockTotals(self, b, height)


class _BlockTotals:
    def __init__(self, kernel: BlockMicroKernel, b: Builder, height: int) -> None:
        self.kernel = kernel
        self.b = b
        self.height = height
        self.width = kernel.panel // 2  # in registers
        self.registers = Registers([v.constant(0, kernel.total, LANES)] * ((height + 1) // 2 * self.width))

    def load(self, memory: Memory, start: Index) -> None:
        for row in range(0, self.height, 2):
            for i in range(self.width):
                rows = (row, min(row + 1, self.height - 1))
                halves = [memory.load(start + each * self.kernel.panel + 2 * i, Span(2)) for each in rows]
                self.registers[row // 2 * self.width + i] = tirx.Shuffle(halves, [0, 1, 2, 3])

    def store(self, memory: Memory, start: Index) -> None:
        for number in range(self.height):
            for column, total in self.row(number):
                memory.store(start + number * self.kernel.panel + column, total, Span(LANES))

    def row(self, number: int) -> Iterator[tuple[int, Expr]]:
        lanes = [lane + 2 * (number % 2) for lane in (0, 1, 4, 5)]
        for i in range(0, self.width, 2):
            first = number // 2 * self.width + i
            yield 2 * i, tirx.Shuffle([self.registers[first], self.registers[first + 1]], lanes)

    def add_products(self, operands: Operands) -> None:
        is_dense = isinstance(operands.row_step, int) and operands.row_step == 1
        is_whole = is_dense and self.height == self.kernel.rows and self.kernel.has_assembly(self.b.cpu)
        done = self._add_in_assembly(operands) if is_whole else 0
        with rolled_loop(self.b, v.quotient(operands.depth - done, 2)) as step:
            k = v.bind(2 * step + done)
            operands.prefetch(k, 2)
            rows = [it.load(start + k * operands.row_step, Span(2), operands.row_step) for it, start in operands.rows]
            rows += rows[-1:] * (len(rows) % 2)
            pairs = [v.bind(tirx.Shuffle(rows[i : i + 2], [0, 1, 2, 3])) for i in range(0, len(rows), 2)]
            at = operands.weights_start + k * operands.weights_step
            for column in range(self.width):
                weights = operands.weights.load(at + column * LANES, Span(LANES))
                for number, data in enumerate(pairs):
                    i = number * self.width + column
                    self.registers[i] = dot_products.multiply_add(
                        self.kernel.instruction, self.b.cpu, data, weights, self.registers[i]
                    )

    def _add_in_assembly(self, operands: Operands) -> Index:
        """Returns how much of the depth that took."""
        words = two_block_steps.WORDS
        rows = [v.bind(memory.address(start)) for memory, start in operands.rows]
        passes = v.bind(v.quotient(operands.depth, words))
        with loop(0, self.b.hidden(passes)) as number:
            k = v.bind(number * words)
            operands.prefetch(k, words)
            weights = operands.weights.address(operands.weights_start + k * operands.weights_step)
            two_block_steps.add_products(self.registers, weights, rows, k * WORD_BYTES)
        return passes * words
