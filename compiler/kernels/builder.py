"""The vocabulary that kernels are written in: tensors, loops, shares of work, and vector spans."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from enum import IntEnum
from functools import reduce
from typing import Any

import numpy as np
from tvm import tirx
from tvm.tirx.script import builder as T

from compiler.ir import sizes
from compiler.ir.layout import Layout
from compiler.ir.sizes import Size
from compiler.kernels import vectors as v
from compiler.kernels.vectors import Expr, Index
from compiler.targets import Cpu

CACHE_LINE = 64
MAX_REGISTERS = 4  # in one of our vectors
_UNBOUNDED = 1 << 40  # buffers are flat, and their declared extent is never checked
_SIZE_FUNCTIONS = {
    "add": operator.add,
    "mul": operator.mul,
    "floordiv": v.floor_quotient,
    "min": v.least,
    "max": v.most,
}


class Fault(IntEnum):
    """Bad data met while running. The values are `neo_fault` in `neo_abi.h`."""

    INDEX = 1
    DIVISION = 2
    VALUE = 3


@dataclass(frozen=True)
class Span:
    """A vector's worth of elements. Where `count` is given, only that many lanes exist."""

    lanes: int
    count: Index | None = None

    def mask(self) -> Expr:
        return tirx.Ramp(0, 1, self.lanes) < v.splat(v.convert(v.index(self.count), "int32"), self.lanes)

    def fill(self, x: Expr, padding: float) -> Expr:
        """`x`, with `padding` in the lanes that do not exist."""
        x = v.splat(x, self.lanes)
        return x if self.count is None else tirx.Select(self.mask(), x, v.like(padding, x))

    def steps(self) -> Expr:
        """0, 1, 2, ..., where lanes that do not exist repeat the last that does."""
        if self.lanes == 1:
            return v.index(0)
        ramp = tirx.Ramp(v.index(0), v.index(1), self.lanes)
        return ramp if self.count is None else tirx.Min(ramp, v.splat(v.index(self.count - 1), self.lanes))


SCALAR = Span(1)


class Memory:
    """Elements behind a pointer. Loads give the type that we compute in, and stores take it."""

    def __init__(self, pointer: Expr, dtype: str) -> None:
        self.dtype = dtype
        self.pointer = pointer
        self.buffer = T.decl_buffer((v.index(_UNBOUNDED),), v.storage_type(dtype), data=pointer, layout=None)

    @staticmethod
    def at(address: Expr, dtype: str) -> Memory:
        """For reading only, or for memory reached no other way: TVM tells LLVM that two buffers never overlap."""
        return Memory(T.Bind(tirx.reinterpret(T.handle(v.storage_type(dtype)).ty, address)), dtype)

    def address(self, offset: Index) -> Expr:
        start = v.convert(tirx.reinterpret("uint64", self.pointer), "int64")  # signed, since an offset may be negative
        return v.convert(start + offset * np.dtype(self.dtype).itemsize, "uint64")

    def load(self, offset: Index, span: Span = SCALAR, stride: Index = 1) -> Expr:
        """A stride of 0 gives a scalar. `offset` may itself be a vector."""
        offset = v.index(offset)
        if span.lanes == 1 or _is(stride, 0):
            raw = self.buffer[offset]
        elif not _is(stride, 1):
            raw = self.buffer[v.bind(v.splat(offset, span.lanes) + span.steps() * v.splat(v.index(stride), span.lanes))]
        elif span.count is None:
            raw = self.buffer[tirx.Ramp(offset, v.index(1), span.lanes)]
        else:
            dtype = v.vector_type(v.storage_type(self.dtype), span.lanes)
            raw = tirx.op.masked_load(dtype, self.buffer, tirx.Ramp(offset, v.index(1), span.lanes), span.mask())
            raw = span.fill(raw, 0)  # TVM leaves the other lanes as poison
        if self.dtype == "bool":
            return v.bind(tirx.NE(raw, v.like(0, raw)))
        if self.dtype == "bfloat16":
            bits = v.convert(raw, "uint32")
            return v.bind(v.reinterpret(bits << v.like(16, bits), "float32"))
        return v.bind(v.convert(raw, v.compute_type(self.dtype)))

    def store(self, offset: Index, value: Expr, span: Span = SCALAR, stride: Index = 1) -> None:
        value = _bfloat16_bits(v.bind(value)) if self.dtype == "bfloat16" else value
        offset, value = v.index(offset), v.splat(v.convert(value, v.storage_type(self.dtype)), span.lanes)
        if span.lanes == 1:
            T.buffer_store(self.buffer, value, [offset])
        elif not _is(stride, 1):
            value = v.bind(value)
            for i in range(span.lanes):
                with when(True if span.count is None else span.count > i):
                    T.buffer_store(self.buffer, v.lane(value, i), [offset + stride * i])
        elif span.count is None:
            T.buffer_store(self.buffer, value, [tirx.Ramp(offset, v.index(1), span.lanes)])
        else:
            T.evaluate(tirx.op.masked_store(self.buffer, value, tirx.Ramp(offset, v.index(1), span.lanes), span.mask()))

    def prefetch(self, offset: Index, level: int) -> None:
        read, locality, data = (tirx.const(n, "int32") for n in (0, 4 - level, 1))
        pointer = tirx.address_of(self.buffer[v.index(offset)])
        T.evaluate(tirx.call_llvm_intrin("void", "llvm.prefetch", pointer, read, locality, data))


class Tensor(Memory):
    """A kernel's argument."""

    def __init__(self, pointer: Expr, layout: Layout, size: Callable[[Size], Index]) -> None:
        super().__init__(pointer, layout.dtype)
        self.layout = layout
        self.shape = [size(extent) for extent in layout.shape]
        self.strides = [size(stride) for stride in layout.strides]

    def offset(self, position: Sequence[Index]) -> Index:
        """`position` may name only the leading axes."""
        return sum(at * stride for at, stride in zip(position, self.strides, strict=False) if not _is(stride, 0))


class Registers:
    """Variables that a loop may change. LLVM keeps them in registers, as they are indexed only by constants."""

    def __init__(self, initial: Sequence[Expr]) -> None:
        self._cells = T.alloc_buffer((len(initial),), str(initial[0].ty), scope="local", layout=None)
        for i, value in enumerate(initial):
            self[i] = value

    def __getitem__(self, i: int) -> Expr:
        return self._cells[i]

    def __setitem__(self, i: int, value: Expr) -> None:
        T.buffer_store(self._cells, value, [i])

    def address(self) -> Expr:
        """For a function that is inlined."""
        return tirx.address_of(self._cells[0])


def _bfloat16_bits(x: Expr) -> Expr:
    """Rounds to the nearest, and ties to even."""
    bits = v.bind(v.reinterpret(x, "uint32"))
    one, high = v.like(1, bits), v.like(16, bits)
    rounded = tirx.Add(tirx.Add(bits, v.like(0x7FFF, bits)), bits >> high & one) >> high
    return tirx.Select(tirx.EQ(x, x), rounded, v.like(0x7FC0, bits))


def _is(x: Index, number: int) -> bool:
    return isinstance(x, int) and x == number


@contextmanager
def loop(start: Index, stop: Index) -> Iterator[Index]:
    if isinstance(start, int) and _is(stop, start + 1):
        yield start
    else:
        with T.serial(v.index(start), v.index(stop)) as i:
            yield i


@contextmanager
def loops(extents: Sequence[Index]) -> Iterator[list[Index]]:
    with ExitStack() as stack:
        yield [stack.enter_context(loop(0, extent)) for extent in extents]


@contextmanager
def when(condition: Expr | bool) -> Iterator[None]:
    if condition is True:
        yield
    else:
        with T.If(tirx.const(False) if condition is False else condition), T.Then():
            yield


def either(condition: Expr, then: Callable[[], Any], otherwise: Callable[[], Any]) -> None:
    with T.If(condition):
        with T.Then():
            then()
        with T.Else():
            otherwise()


def for_count(count: Index, most: int, body: Callable[[int], Any]) -> None:
    """Gives each value of `count`, from 1 to `most`, code of its own."""
    if isinstance(count, int) or most == 1:
        body(count if isinstance(count, int) else 1)
    else:
        either(count >= most, lambda: body(most), lambda: for_count(count, most - 1, body))


def over_spans(start: Index, count: Index, lanes: int, body: Callable[[Index, Span], Any]) -> None:
    """Call `body(first element, span)` for whole vectors, then for the remainder."""
    count = v.bind(count)
    whole = v.bind(v.quotient(count, lanes))
    if not _is(whole, 0):
        with loop(0, whole) as i:
            body(v.bind(start + i * lanes), Span(lanes))
    rest = v.bind(count - whole * lanes)
    if lanes > 1 and not _is(rest, 0):
        with when(rest > 0):
            body(v.bind(start + whole * lanes), Span(lanes, rest))


def scratch(count: int, dtype: str) -> Memory:
    """Memory on the stack, aligned to a cache line."""
    spare = CACHE_LINE // np.dtype(dtype).itemsize
    raw = T.alloc_buffer((count + spare,), dtype, scope="local", layout=None)
    start = tirx.reinterpret("uint64", tirx.address_of(raw[spare - 1]))
    return Memory.at(start & v.constant((1 << 63) - CACHE_LINE, "uint64"), dtype)


class Builder:
    """One kernel function under construction."""

    def __init__(self, cpu: Cpu, layouts: Sequence[Layout]) -> None:
        self.cpu = cpu
        pointers = [T.arg(f"tensor{i}", T.handle(v.storage_type(layout.dtype))) for i, layout in enumerate(layouts)]
        size_table, fault = T.arg("sizes", T.handle("int64")), T.arg("fault", T.handle("int32"))
        self._task, self._tasks = (v.convert(T.arg(n, tirx.Var(n, "int32")), "int64") for n in ("task", "tasks"))
        self._sizes, self._fault = Memory(size_table, "int64"), Memory(fault, "int32")
        self.tensors = [Tensor(pointer, layout, self.size) for pointer, layout in zip(pointers, layouts, strict=True)]

    def finish(self) -> None:
        T.Return(tirx.const(0, "int32"))

    def size(self, size: Size) -> Index:
        return v.bind(sizes.translate(size, lambda symbol: self._sizes.load(symbol.index), _SIZE_FUNCTIONS))

    def hidden(self, count: Index) -> Index:
        """The same number, where LLVM cannot see it, and so does not unroll a loop over it."""
        return v.bind(count + (self._task >> 20))

    def lanes(self, element_bytes: int, extent: Size) -> int:
        """The vector width for a loop over `extent`: the machine's, or less where that would be mostly empty."""
        widest = self.cpu.lanes(element_bytes)
        return min(widest, 1 << max(0, extent - 1).bit_length()) if isinstance(extent, int) else widest

    def wide_lanes(self, element_bytes: int, extent: Size) -> int:
        """A long row is taken several registers at a time, so that their steps overlap."""
        lanes = self.lanes(element_bytes, extent)
        while lanes < MAX_REGISTERS * self.cpu.lanes(4) and sizes.estimate(extent) >= 8 * lanes:
            lanes *= 2
        return lanes

    def fail_if(self, condition: Expr, fault: Fault) -> None:
        with when(v.across_lanes(tirx.Or, condition)):
            self._fault.store(0, tirx.const(int(fault), "int32"))

    @contextmanager
    def share_runs(self, extents: Sequence[Index]) -> Iterator[tuple[list[Index], Index, Index]]:
        """This task's part of a grid, as runs along the last axis: the other coordinates, a start and a stop."""
        total, length = v.bind(reduce(operator.mul, extents)), extents[-1]
        begin, end = (v.bind(v.quotient((self._task + i) * total, self._tasks)) for i in (0, 1))
        with when(begin < end), loop(v.quotient(begin, length), v.quotient(end - 1, length) + 1) as run:
            start, stop = v.bind(v.most(begin - run * length, 0)), v.bind(v.least(end - run * length, length))
            yield v.unravel(run, extents[:-1]), start, stop

    @contextmanager
    def share(self, extents: Sequence[Index]) -> Iterator[list[Index]]:
        """This task's part of a grid, point by point."""
        with self.share_runs(extents or [1]) as (outer, start, stop), loop(start, stop) as i:
            yield [*outer, i] if extents else []
