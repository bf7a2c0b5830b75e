"""The layout of a matrix that `kernels/gemm/streamed.py` reads from several places in memory at once."""

from __future__ import annotations

from dataclasses import dataclass

from compiler.ir.packing import Packing

STREAMS = 4  # one core reads memory about twice as fast in four streams as in one


@dataclass(frozen=True)
class Streams:
    """The weights are [streams, panels, steps, panel, pair]. Steps along the depth come from each stream in turn.

    In bfloat16, each 32-bit word holds a column and the one `lanes` further on, so that a mask or a shift widens it.
    """

    dtype: str
    depth: int
    columns: int
    lanes: int
    vectors: int  # in a panel
    pair: int = 1  # 2 where neighbours along the depth are multiplied as one word of 16-bit integers

    @property
    def panel(self) -> int:
        return self.lanes * self.vectors

    @property
    def count(self) -> int:
        return next(count for count in range(STREAMS, 0, -1) if self.depth // self.pair % count == 0)

    @property
    def steps(self) -> int:
        return self.depth // self.pair // self.count

    @property
    def shape(self) -> tuple[int, ...]:
        return self.count, -(-self.columns // self.panel), self.steps, self.panel, self.pair

    @property
    def joins_columns(self) -> bool:
        return self.dtype == "bfloat16"

    @property
    def packing(self) -> Packing:
        return Packing(self.panel, self.pair, self.count, self.lanes if self.joins_columns else 0)
