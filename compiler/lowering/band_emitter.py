"""An emitter whose calls become the stages of one `Bands` kernel, and whose tensors lie in a task's scratch memory."""

from __future__ import annotations

import numpy as np

from compiler.ir import sizes
from compiler.ir.sizes import Shape, Size, Symbol, ceildiv
from compiler.kernels import bands
from compiler.kernels.bands import Bands, Stage
from compiler.lowering.emitter import Emitter
from compiler.lowering.memory_plan import ALIGNMENT
from compiler.lowering.program import Buffer, Call, GpuKernel, View

MAX_SLOTS = 64  # and so the most threads that share the bands


def _local_symbols(*parts: Size) -> set[int]:
    return {symbol.index for part in parts for symbol in sizes.symbols(part) if symbol.index < 0}


def _at_most(size: Size) -> Size:
    """A band's extents are typically at their largest, and sizes only grow with them."""
    return sizes.substitute(size, lambda symbol: symbol.typical if symbol.index < 0 else symbol.size)


class BandEmitter(Emitter):
    def __init__(self, parent: Emitter, outer: Shape, rows: Size, height: int, grain: int) -> None:
        super().__init__(parent.cpu, parent.preparation)
        self.parent, self.layers = parent, parent.layers
        self.outer, self.rows, self.height, self.grain = outer, rows, -(-height // grain) * grain, grain
        self.start = Symbol(bands.START, "start", 0).size
        self.count = Symbol(bands.COUNT, "count", 1, self.height).size
        self.previous = Symbol(bands.PREVIOUS, "previous", 0, self.height).size
        self.derived: dict[tuple[Size, int], Symbol] = {}
        self.scratch: dict[Buffer, Size] = {}
        self.slot_bytes: Size = 0

    def position(self) -> Shape:
        """The band's place along the outer axes."""
        flat = Symbol(bands.OUTER, "outer", 0).size
        steps = [sizes.product(self.outer[i + 1 :]) for i in range(len(self.outer))]
        return tuple(
            0 if extent == 1 else flat // step % extent for extent, step in zip(self.outer, steps, strict=True)
        )

    def extent(self, size: Size, most: int) -> Size:
        """`size`, kept from 0 to `most`, under a name of its own."""
        if most == 0 or size == self.count:
            return most and size
        bounded = sizes.minimum(sizes.maximum(size, 0), most)
        return self.derived.setdefault(
            (bounded, most), Symbol(bands.PREVIOUS - 1 - len(self.derived), "rows", 0, most)
        ).size

    def require(self, left: Size, right: Size, what: str, equal: bool = True) -> None:
        if not _local_symbols(left, right):
            self.parent.layers = self.layers
            self.parent.require(left, right, what, equal)

    def rows_in_all(self, rows: Size) -> Size:
        return self.rows if self.outer and rows == self.count else rows

    def allocate(self, dtype: str, shape: Shape, order: tuple[int, ...] | None = None) -> View:
        view = super().allocate(dtype, shape, order)
        self.scratch[view.buffer] = self.slot_bytes
        self.slot_bytes += ceildiv(_at_most(view.buffer.bytes), ALIGNMENT) * ALIGNMENT
        return view

    def finish(self, output: View, layers: tuple[str, ...], operations: Size) -> None:
        calls = [call for call in self.statements if isinstance(call, Call)]
        shared = [view.buffer for call in calls for view in call.arguments if view.buffer not in self.scratch]
        buffers = list(dict.fromkeys([*(buffer for buffer in shared if buffer is not output.buffer), output.buffer]))
        stages: list[Stage] = []
        changing: set[Buffer] = set()
        for call in calls:
            assert not isinstance(call.kernel, Bands | GpuKernel)
            used = _local_symbols(*(size for view in call.arguments for size in (view.offset, *view.shape)))
            once = used <= {bands.OUTER} and not any(view.buffer in changing for view in call.arguments)
            once = once and not any(self._varies(other, call.arguments[-1].buffer) for other in calls)
            changing |= set() if once else {call.arguments[-1].buffer}
            stages.append(Stage(call.kernel, tuple(self._place(view, buffers) for view in call.arguments), once))

        outer, self.parent.layers = sizes.product(self.outer), layers
        slots = sizes.minimum(outer * ceildiv(self.rows, self.grain), MAX_SLOTS)
        arguments = [self.parent.allocate("uint8", (slots, self.slot_bytes)), *map(View.of, buffers)]
        work = _at_most(sum(stage.kernel.work(self.cpu) for stage in stages)) * outer * self.rows // self.height
        derived = tuple((symbol, size) for (size, _), symbol in self.derived.items())
        tensors = tuple(view.layout for view in arguments)
        kernel = Bands(tensors, tuple(stages), derived, outer, self.rows, self.height, self.grain, work)
        self.parent.call(kernel, arguments, operations)

    @staticmethod
    def _varies(call: Call, buffer: Buffer) -> bool:
        """Whether the call writes another part of the buffer in each band."""
        written = call.arguments[-1]
        return written.buffer is buffer and not _local_symbols(written.offset, *written.shape) <= {bands.OUTER}

    def _place(self, view: View, buffers: list[Buffer]) -> tuple[int, Size]:
        offset = view.offset * np.dtype(view.layout.dtype).itemsize
        if view.buffer in self.scratch:
            return 0, self.scratch[view.buffer] + offset
        return 1 + buffers.index(view.buffer), offset
