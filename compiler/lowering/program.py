"""The driver's IR: the program that checks sizes, lays out memory and calls kernels."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from itertools import takewhile
from typing import Any, TypeAlias

import numpy as np

from compiler.ir.layout import Layout
from compiler.ir.packing import Packing
from compiler.ir.sizes import Shape, Size, Symbol, product
from compiler.kernels.bands import Bands
from compiler.kernels.interface import Kernel
from compiler.runtime.loaded import MAIN_ENTRY
from compiler.targets import Cpu, Device

SIZE_MARK = "\x01"


@dataclass(eq=False)
class Buffer:
    """A weight if it has `data` or is `prepared`, the caller's if it has `input_index`, or else part of the arena."""

    dtype: str
    shape: Shape
    data: np.ndarray | None = field(default=None, repr=False)
    input_index: int | None = None
    prepared: bool = False  # its content is computed once, at load
    packing: Packing | None = None  # what is still to be done to `data`, while writing it or at load

    @property
    def in_arena(self) -> bool:
        return self.data is None and self.input_index is None and not self.prepared

    @property
    def bytes(self) -> Size:
        return product(self.shape) * np.dtype(self.dtype).itemsize


@dataclass(frozen=True)
class View:
    buffer: Buffer
    layout: Layout
    offset: Size = 0  # in elements

    @staticmethod
    def of(buffer: Buffer, order: tuple[int, ...] | None = None) -> View:
        return View(buffer, Layout.dense(buffer.dtype, buffer.shape, order))

    @staticmethod
    def constant(data: np.ndarray) -> View:
        return View.of(Buffer(data.dtype.name, data.shape, data))

    @staticmethod
    def packed(matrix: np.ndarray, packing: Packing, shape: Shape, dtype: str | None = None) -> View:
        """`shape` and `dtype` are those under which a kernel reads the packed bytes."""
        return View.of(Buffer(dtype or matrix.dtype.name, shape, matrix, packing=packing))

    @property
    def shape(self) -> Shape:
        return self.layout.shape

    def with_layout(self, layout: Layout) -> View:
        return replace(self, layout=layout)

    def transpose(self, order: tuple[int, ...]) -> View:
        return self.with_layout(self.layout.transpose(order))

    def slice(self, starts: Shape, shape: Shape, steps: tuple[int, ...] | None = None) -> View:
        strides = self.layout.strides
        offset = sum((start * stride for start, stride in zip(starts, strides, strict=True)), self.offset)
        stepped = tuple(stride * step for stride, step in zip(strides, steps or (1,) * len(shape), strict=True))
        return View(self.buffer, Layout(self.layout.dtype, shape, stepped), offset)


@dataclass(frozen=True)
class GpuKernel:
    """A kernel as source text, which `groups` groups of a GPU's threads run."""

    kind: str
    tensors: tuple[Layout, ...]
    body: str
    groups: Size = field(compare=False)
    scalar_work: Size = field(compare=False)

    def work(self, cpu: Cpu) -> Size:
        return self.scalar_work // cpu.lanes(4)


@dataclass
class Call:
    """Runs a kernel on the thread pool or the GPU. It is skipped when its last argument, an output, is empty."""

    kernel: Kernel | Bands | GpuKernel
    arguments: list[View]
    layers: tuple[str, ...]
    operations: Size = 0  # of those layers' products, done the plain way; for profiles


@dataclass
class Require:
    """Fails the run unless `left` equals `right` or, if not `equal`, is at least `right`."""

    left: Size
    right: Size
    equal: bool
    message: str  # one that holds SIZE_MARK is a whole sentence, with `right` in that place


@dataclass
class ReadSize:
    """Takes a size from an int64 that a kernel wrote. Buffers that depend on it get their memory here."""

    symbol: Symbol
    source: View


@dataclass
class SetSize:
    """Like ReadSize, from other sizes. Buffers that depend on it lose their content, unless it is to `keep` that."""

    symbol: Symbol
    value: Size
    keep: bool = False


@dataclass
class Fail:
    message: str


@dataclass
class If:
    condition: View  # one bool
    then: Block
    otherwise: Block


@dataclass
class Loop:
    """Runs `body` up to `count` times, while `condition` (one bool, which the body may change) holds."""

    counter: Symbol
    count: Size
    condition: View | None
    body: Block


Statement: TypeAlias = Call | Require | ReadSize | SetSize | Fail | If | Loop
Block: TypeAlias = list[Statement]


@dataclass(frozen=True)
class Entry:
    """How callers reach a program. `neo_abi.h` describes the fields."""

    name: str = MAIN_ENTRY
    is_table: bool = False
    is_dlr_forest: bool = False
    optional_columns: int = 0


@dataclass
class Program:
    """Inputs and outputs are dense and row-major. Each symbol is an input's dimension, or is set by a statement."""

    inputs: dict[str, View]
    outputs: list[tuple[str, View]]
    symbols: list[Symbol]
    body: Block
    device: Device = Device.CPU  # of every buffer and kernel
    operators: dict[str, str] = field(default_factory=dict)  # each source layer's kind
    preparation: list[Call] = field(default_factory=list)  # runs at load, and fills the prepared buffers
    entry: Entry = Entry()
    squeezed_axes: Mapping[str, list[int]] = field(default_factory=dict)  # as in the graph
    # Of a generator's main entry: the fields of `neo_generation`. A list is NeoIds, and a view is a weight's offset.
    generation: Mapping[str, Any] | None = None

    def calls(self) -> list[Call]:
        return [statement for statement in walk(self.body) if isinstance(statement, Call)]

    def opening_checks(self) -> list[Require]:
        """The checks that come before any work, and that depend on the inputs' shapes alone."""
        opening = takewhile(lambda statement: isinstance(statement, Require), self.body)
        return [statement for statement in opening if isinstance(statement, Require)]

    def kernels(self) -> list[Kernel | GpuKernel]:
        """Each once, with bands as their stages."""
        kernels: list[Kernel | GpuKernel] = []
        for call in (*self.calls(), *self.preparation):
            kernels += (
                [stage.kernel for stage in call.kernel.stages] if isinstance(call.kernel, Bands) else [call.kernel]
            )
        return list(dict.fromkeys(kernels))

    def work(self, cpu: Cpu) -> list[Size]:
        return [call.kernel.work(cpu) for call in self.calls()]

    def buffers(self) -> list[Buffer]:
        views = [view for statement in (*walk(self.body), *self.preparation) for view in views_of(statement)]
        views += [*(view for _, view in self.outputs), *_views_in(self.generation)]
        return list(dict.fromkeys(view.buffer for view in views))


def _views_in(record: Any) -> Iterator[View]:
    if isinstance(record, View):
        yield record
    for value in record.values() if isinstance(record, Mapping) else ():
        yield from _views_in(value)


def blocks_of(statement: Statement) -> list[Block]:
    if isinstance(statement, If):
        return [statement.then, statement.otherwise]
    return [statement.body] if isinstance(statement, Loop) else []


def views_of(statement: Statement) -> list[View]:
    """Those of the statement itself, not of its blocks."""
    match statement:
        case Call(arguments=arguments):
            return arguments
        case ReadSize(source=view) | If(condition=view) | Loop(condition=View() as view):
            return [view]
    return []


def walk(block: Block) -> Iterator[Statement]:
    for statement in block:
        yield statement
        for inner in blocks_of(statement):
            yield from walk(inner)
