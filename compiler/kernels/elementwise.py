"""Any formula over any shape: fused element-wise chains, copies, gathers, and every operator without its own kernel.

for this task's share of [outer axes..., pieces of the last axis]:
    for each vector of the piece:
        output[position] = formula(position)
"""

from __future__ import annotations

from dataclasses import dataclass

from compiler.ir.layout import Layout
from compiler.ir.sizes import Size, ceildiv, estimate, product
from compiler.kernels import vectors as v
from compiler.kernels.builder import Builder, Tensor, over_spans
from compiler.kernels.formulas import Place, Store
from compiler.kernels.transposing import crossing_axis, emit_transposing
from compiler.targets import Cpu

PIECE = 1024  # elements; lets a single long row be shared between tasks


@dataclass(frozen=True)
class Elementwise:
    store: Store

    @property
    def tensors(self) -> tuple[Layout, ...]:
        return self.store.tensors

    def work(self, cpu: Cpu) -> Size:
        *outer, length = self.store.output.shape
        lanes = cpu.lanes(self.store.value.element_bytes())
        gathered = sum(layout.strides[-1] not in (0, 1) for layout in self.tensors) * min(lanes, estimate(length))
        return product(outer) * ceildiv(length, lanes) * (self.store.value.cost() + 2 * len(self.tensors) + gathered)

    def emit(self, b: Builder, tensors: list[Tensor]) -> None:
        if (axis := crossing_axis(self.store)) is not None:
            return emit_transposing(b, self.store, tensors, axis)
        *outer, length = tensors[-1].shape
        extent = self.store.output.shape[-1]
        packs = self.store.output.dtype in ("int8", "uint8") and self.store.value.formula.is_pointwise()
        lanes = (b.wide_lanes if packs else b.lanes)(self.store.value.element_bytes(), extent)

        def row(position: list[v.Index], start: v.Index, count: v.Index) -> None:
            over_spans(start, count, lanes, lambda at, span: self.store.emit(b, tensors, Place([*position, at], span)))

        if isinstance(extent, int) and extent <= PIECE:
            with b.share(outer) as position:
                row(position, 0, length)
        else:
            with b.share_runs([*outer, b.size(ceildiv(extent, PIECE))]) as (position, first, stop):
                row(position, first * PIECE, v.least(stop * PIECE, length) - first * PIECE)
