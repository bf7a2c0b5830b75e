"""The k best of each row, by a heap of indices that lives in the output.

for this task's share of the rows:
    heap = the first k indices, with the worst at the root
    for each later element that beats the root, found a vector at a time: replace the root
    pop the heap from the back, which leaves it sorted; then copy the values
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial

from tvm import tirx

from compiler.ir.layout import Layout
from compiler.ir.sizes import Size, product
from compiler.kernels import vectors as v
from compiler.kernels.builder import Builder, Span, Tensor, loop, over_spans, when
from compiler.kernels.heap import Heap, ranks_behind, sorts_before
from compiler.kernels.vectors import Index
from compiler.targets import Cpu


@dataclass(frozen=True)
class RowTopK:
    data: Layout
    values: Layout
    indices: Layout
    largest: bool

    @property
    def tensors(self) -> tuple[Layout, ...]:
        return (self.data, self.values, self.indices)

    def work(self, cpu: Cpu) -> Size:
        return product(self.data.shape) * 4 + product(self.values.shape) * 40

    def emit(self, b: Builder, tensors: list[Tensor]) -> None:
        data, values, indices = tensors
        count = values.shape[-1]
        with b.share(data.shape[:-1]) as row:
            heap = Heap(indices, row, partial(ranks_behind, data, row, self.largest))
            with loop(0, count) as i:
                last = v.bind(count - 1 - i)
                heap.sink(last, last, count)

            def consider(start: Index, span: Span) -> None:
                later = v.splat(data.load(data.offset([*row, start]), span, data.strides[-1]), span.lanes)
                worst = v.splat(data.load(data.offset([*row, heap[0]])), span.lanes)
                beats = sorts_before(worst, later) if self.largest else sorts_before(later, worst)
                with when(v.across_lanes(tirx.Or, beats)):
                    stop = v.bind(start + (span.lanes if span.count is None else span.count))
                    with loop(start, stop) as i, when(heap.above(heap[0], i)):
                        heap.sink(0, i, count)

            over_spans(count, data.shape[-1] - count, b.cpu.lanes(max(4, v.compute_bytes(data.dtype))), consider)
            with loop(1, count) as i:
                last = v.bind(count - i)
                moved, heap[last] = heap[last], heap[0]
                heap.sink(0, moved, last)
            with loop(0, count) as i:
                values.store(values.offset([*row, i]), data.load(data.offset([*row, heap[i]])))
