"""Windows that keep channels apart, or mix only a vector's: pools, and depthwise or narrowly grouped convolutions.

Tensors are [batch, *space, channels].

    for this task's share of [lines of the output, strips of pixels along a line]:
        for each vector of channels:                      # the strip's totals are in registers
            for each line of the window that lies inside the input, and each channel of a group:
                for each input along it: load it once, and combine it into every total that it belongs to

Where the width is fixed, the strips at its ends get code of their own, which leaves out the padding. Otherwise, and
for long windows, the pixels there are taken one at a time.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial, reduce

from tvm import tirx

from compiler.ir.layout import Layout
from compiler.ir.ops import Window
from compiler.ir.sizes import Size, ceildiv, product
from compiler.kernels import vectors as v
from compiler.kernels.builder import Builder, Registers, Span, Tensor, either, loop, loops, over_spans
from compiler.kernels.formulas import Place, Store
from compiler.kernels.gemm import dot_products
from compiler.kernels.scalar_ops import FUNCTIONS, identity
from compiler.kernels.vectors import Expr, Index
from compiler.targets import Cpu
from compiler.targets.instructions import DotProduct

MAX_UNROLLED_TAPS = 13  # along a line
MAX_STRIP = 8
MAX_GROUPED_STRIP = 14
MAX_END_STRIPS = 4


def _taps_between(low: Index, high: Index, corner: Index, size: int, dilation: int) -> tuple[Index, Index]:
    """The first tap whose position is in [low, high), and how many are."""
    first, stop = (v.least(v.quotient(v.most(edge - corner, 0) + dilation - 1, dilation), size) for edge in (low, high))
    first = v.bind(first)
    return first, v.bind(v.most(stop - first, 0))


@dataclass(frozen=True)
class Sliding:
    """A convolution if it has `weights` [*kernel, channels]; an average if it has `counted_padding`; else a maximum."""

    data: Layout
    window: Window
    store: Store
    weights: Layout | None = None
    counted_padding: tuple[tuple[int, int], ...] | None = None
    instruction: DotProduct | None = None  # where given, narrow integers are summed in int32
    zero: int = 0  # what the data holds for zero, with an instruction
    group: int = 1  # channels that mix; the weights are then [vectors of channels, *kernel, group, lanes]

    @property
    def tensors(self) -> tuple[Layout, ...]:
        return (self.data, *([self.weights] if self.weights else []), *self.store.tensors)

    def work(self, cpu: Cpu) -> Size:
        *pixels, channels = self.store.output.shape
        per_vector = (self.group + 1) * math.prod(self.window.kernel) + self.store.value.cost()
        return product(pixels) * ceildiv(channels, cpu.lanes(4)) * per_vector

    def emit(self, b: Builder, tensors: list[Tensor]) -> None:
        *lines, width, _ = tensors[-1].shape
        strip = max(
            1,
            min(
                MAX_STRIP if self.group == 1 else MAX_GROUPED_STRIP, b.cpu.vector_registers - self.window.kernel[-1] - 3
            ),
        )
        if isinstance(width, int):
            strip = math.ceil(width / math.ceil(width / strip))
        with b.share_runs([*lines, v.quotient(width + strip - 1, strip)]) as (position, start, stop):
            line = _Line(self, b, tensors, position)
            with loop(start, stop) as number:
                line.strip(v.bind(number * strip), strip)


class _Line:
    def __init__(self, kernel: Sliding, b: Builder, tensors: list[Tensor], position: list[Index]) -> None:
        self.kernel, self.b, self.tensors, self.position = kernel, b, tensors, position
        self.data, window = tensors[0], kernel.window
        self.dtype = "int32" if kernel.instruction else v.compute_type(self.data.dtype)
        self.width = tensors[-1].shape[-2]
        self.length = self.data.shape[-2]
        self.size, self.stride, self.dilation = window.kernel[-1], window.strides[-1], window.dilations[-1]
        *before, self.before = map(b.size, window.before)
        self.corner = [
            v.bind(at * step - pad) for at, step, pad in zip(position[1:], window.strides, before, strict=False)
        ]
        self.taps = self._taps(self.corner, [(0, 0)] * len(before))
        self.combine = "add" if kernel.weights or kernel.counted_padding is not None else "maximum"

    def _taps(self, corner: list[Index], margins: list[tuple[int, int]]) -> list[tuple[Index, Index]]:
        window = self.kernel.window
        axes = zip(corner, margins, self.data.shape[1:], window.kernel, window.dilations, strict=False)
        return [_taps_between(-low, extent + high, at, size, step) for at, (low, high), extent, size, step in axes]

    def _reach(self, first: Index, count: int) -> tuple[Index, Index]:
        low = first * self.stride - self.before
        return low, low + (count - 1) * self.stride + (self.size - 1) * self.dilation + 1

    def strip(self, first: Index, count: int) -> None:
        def one_by_one() -> None:
            with loop(first, v.least(first + count, self.width)) as pixel:
                self._pixels(pixel, 1, self._clipped)

        if self.size > MAX_UNROLLED_TAPS:
            return one_by_one()
        inner = partial(self._pixels, first, count, self._unrolled)
        if all(isinstance(x, int) for x in (self.width, self.length, self.before)):
            starts = range(0, self.width, count)
            reaches = {at: self._reach(at, count) for at in starts}
            ends = [
                at for at, (low, high) in reaches.items() if low < 0 or high > self.length or at + count > self.width
            ]
            if len(ends) <= MAX_END_STRIPS:
                cases = [partial(self._pixels, at, min(count, self.width - at), self._unrolled) for at in ends]
                return _switch(first, ends, cases + [inner] * (len(ends) < len(starts)))
        low, high = map(v.index, self._reach(first, count))
        whole = tirx.And(tirx.And(low >= 0, high <= self.length), v.index(first + count) <= self.width)
        either(whole, inner, one_by_one)

    def _pixels(self, first: Index, count: int, along_line: Callable[..., None]) -> None:
        kernel, data = self.kernel, self.data
        low = v.bind(self._reach(first, count)[0])
        origin = v.bind(data.offset([self.position[0], *self.corner, low]))
        scales = [self._scale(low + i * self.stride) for i in range(count)]

        def vector(channel: Index, span: Span) -> None:
            totals = Registers([v.constant(identity(self.combine, self.dtype), self.dtype, span.lanes)] * count)
            with loops([taps for _, taps in self.taps]) as counted:
                tap = [start + i for (start, _), i in zip(self.taps, counted, strict=True)]
                steps = (at * step for at, step in zip(tap, kernel.window.dilations, strict=False))
                start = v.bind(origin + data.offset([0, *steps, 0, channel]))

                def read(member: Index, at: Index) -> Expr:
                    if kernel.group > 1:
                        return self._spread(start + at * data.strides[-2], member, span)
                    x = v.splat(data.load(start + at * data.strides[-2], span, data.strides[-1]), span.lanes)
                    return self._centred(x) if kernel.instruction else x

                for member in self._members(span):
                    along_line(
                        totals, count, low, partial(read, member), partial(self._weight, tap, member, channel, span)
                    )
            for i, scale in enumerate(scales):
                total = totals[i] if scale is None else totals[i] * v.splat(scale, span.lanes)
                kernel.store.emit(self.b, self.tensors, Place([*self.position, first + i, channel], span), total)

        over_spans(0, data.shape[-1], self.b.lanes(v.compute_bytes(self.dtype), kernel.data.shape[-1]), vector)

    def _members(self, span: Span) -> Iterator[Index]:
        """The channels of a group. A shuffle has to name its lanes, and a broadcast need not."""
        if self.kernel.group == span.lanes > 1:
            with loop(0, self.b.hidden(span.lanes)) as member:
                yield member
        else:
            yield from range(self.kernel.group)

    def _spread(self, start: Index, member: Index, span: Span) -> Expr:
        """Each lane gets that channel of its own group."""
        group = self.kernel.group
        if group == span.lanes:
            return v.bind(v.splat(self.data.load(start + member), span.lanes))
        # Hidden, or LLVM would keep all of a line's vectors for the next channel, and spill the totals.
        x = self.data.load(start + self.b.hidden(0) * member, span)
        return v.bind(tirx.Shuffle([x], [lane - lane % group + member for lane in range(span.lanes)]))

    def _centred(self, x: Expr) -> Expr:
        """Without its zero point, so that padding can be left out. The range shows LLVM that 16 bits are enough."""
        if self._takes_words():
            x = v.convert(x, "int32")
            return v.bind(x - v.like(self.kernel.zero, x))
        x = v.convert(x, "int16")
        return v.bind(v.convert(x - v.like(self.kernel.zero, x), "int32"))

    def _takes_words(self) -> bool:
        """x86 multiplies 32 bits slowly. Its dot product does it at once, if one operand's upper half is zero."""
        return self.kernel.instruction is not None and self.kernel.instruction.data == "int16"

    def _weight(self, line: list[Index], member: Index, channel: Index, span: Span, tap: Index) -> Expr | None:
        if not self.kernel.weights:
            return None
        weights = self.tensors[1]
        if self.kernel.group > 1:
            return weights.load(weights.offset([v.quotient(channel, span.lanes), *line, tap, member]), Span(span.lanes))
        weight = v.splat(weights.load(weights.offset([*line, tap, channel]), span, weights.strides[-1]), span.lanes)
        if self._takes_words():
            weight = v.reinterpret(v.convert(weight, "int16"), "uint16")
        return v.bind(v.convert(weight, self.dtype))

    def _add(self, totals: Registers, i: int, x: Expr, weight: Expr | None) -> None:
        if self.kernel.instruction and self._takes_words():
            totals[i] = dot_products.multiply_add(self.kernel.instruction, self.b.cpu, x, weight, totals[i])
        else:
            totals[i] = FUNCTIONS[self.combine](x if weight is None else x * weight, totals[i])

    def _unrolled(self, totals: Registers, count: int, low: Index, read: Callable, weight: Callable) -> None:
        """A strip whose place is not a plain number lies wholly inside."""
        weights = [weight(tap) for tap in range(self.size)]
        uses = sorted((i * self.stride + tap * self.dilation, i, tap) for i in range(count) for tap in range(self.size))
        loaded: dict[int, Expr] = {}
        for at, i, tap in uses:
            if not isinstance(low, int) or not isinstance(self.length, int) or 0 <= low + at < self.length:
                loaded[at] = loaded[at] if at in loaded else read(at)
                self._add(totals, i, loaded[at], weights[tap])

    def _clipped(self, totals: Registers, _: int, low: Index, read: Callable, weight: Callable) -> None:
        first, count = _taps_between(0, self.length, low, self.size, self.dilation)
        with loop(first, first + count) as tap:
            self._add(totals, 0, read(tap * self.dilation), weight(tap))

    def _scale(self, low: Index) -> Expr | None:
        if self.kernel.counted_padding is None:
            return None
        counts = [count for _, count in self._taps([*self.corner, low], list(self.kernel.counted_padding))]
        count = v.convert(v.index(v.most(reduce(operator.mul, counts), 1)), self.dtype)
        return v.bind(v.like(1, count) / count)


def _switch(x: Index, values: list[int], cases: Sequence[Callable[[], None]]) -> None:
    """The last case is the default."""
    if len(cases) == 1:
        cases[0]()
    else:
        either(tirx.EQ(v.index(x), v.index(values[0])), cases[0], lambda: _switch(x, values[1:], cases[1:]))
