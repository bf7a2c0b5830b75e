"""How a group of threads shares the product of two tiles that lie in shared memory.

Each tile is [rows, step], with the depth along its rows, in chunks of 16 bytes. Where a small tile would leave each
thread too little, the threads form slices, which take turns along the depth and add their totals at the end.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from compiler.gpu import text
from compiler.gpu.packs import WIDEST_BYTES, PackedStore, pack_type
from compiler.gpu.templates import fill
from compiler.ir.sizes import Size

_ROW_PADDING = 8  # of spilled totals, so that their rows start in different banks


@dataclass(frozen=True)
class Tile:
    dtype: str  # of the operands in shared memory
    rows: int
    columns: int
    step: int
    slices: int
    threads: int

    @property
    def chunk_length(self) -> int:
        return WIDEST_BYTES // np.dtype(self.dtype).itemsize

    @property
    def chunks(self) -> int:
        """In a row."""
        return self.step // self.chunk_length

    @property
    def pack(self) -> str:
        return pack_type(self.dtype, self.chunk_length)

    @property
    def turns(self) -> int:
        return self.step // (self.chunk_length * self.slices)

    @cached_property
    def units(self) -> tuple[int, int]:
        """How many threads a slice has down the tile and across it. Each gets as square a share as it can."""
        down, across = 1, 1
        while 2 * down * across * self.slices <= self.threads:
            rows, columns = self.rows // down, self.columns // across
            if columns >= rows and columns > 1:
                across *= 2
            elif rows > 1:
                down *= 2
            else:
                break
        return down, across

    @property
    def share(self) -> tuple[int, int]:
        """The rows and columns of a thread's totals."""
        return self.rows // self.units[0], self.columns // self.units[1]

    @property
    def totals_per_thread(self) -> int:
        return self.share[0] * self.share[1]

    @property
    def busy_threads(self) -> int:
        return self.units[0] * self.units[1] * self.slices

    @property
    def row_length(self) -> int:
        """Of spilled totals."""
        return self.columns + _ROW_PADDING

    def spill_bytes(self, passes: int = 1) -> int:
        return self.slices * self.rows // passes * self.row_length * np.dtype(self.dtype).itemsize

    def fewest_passes(self, room: int) -> int | None:
        """In how many parts the totals must be spilled to fit in so many bytes. None if they cannot."""
        choices = (1 << power for power in range(self.share[0].bit_length()))
        return next((passes for passes in choices if self.spill_bytes(passes) <= room), None)

    def _places(self) -> dict[str, object]:
        down, across = self.units
        own_rows, own_columns = self.share
        return {
            "busy": "1" if self.busy_threads == self.threads else f"THREAD < {self.busy_threads}",
            "slice": f"(THREAD / {down * across})" if self.slices > 1 else "0",
            "row": f"(THREAD / {across} % {down})",
            "column": f"(THREAD % {across})",
            "own_rows": own_rows,
            "own_columns": own_columns,
            "row_gap": self.rows // own_rows,
            "column_gap": self.columns // own_columns,
        }

    def declare(self, totals: str) -> str:
        shape = "[{own_rows}][{own_columns}]".format_map(self._places())
        return f"{text.compute_type(self.dtype)} {totals}{shape} = {{0}};"

    def multiply(self, totals: str, left: str, right: str) -> str:
        return fill(
            "multiply",
            totals=totals,
            left=left,
            right=right,
            pack=self.pack,
            turns=self.turns,
            slices=self.slices,
            chunks=self.chunks,
            chunk_length=self.chunk_length,
            **self._places(),
        )

    def each_total(self, statement: str, passes: int = 1) -> str:
        """The statement sees the indices [i][j], `tile_row` and `tile_column`. Several passes need `pass`."""
        places = self._places()
        count = self.share[0] // passes
        first = f"pass * {count}" if passes > 1 else "0"
        return fill("each_total", first=first, last=f"{first} + {count}", statement=statement, **places)

    def spill(self, totals: str, to: str, passes: int = 1) -> str:
        """Writes a pass's totals to shared memory, as [slices, rows / passes, row_length]."""
        places = self._places()
        rows = self.rows // passes
        at = f"({places['slice']} * {rows} + tile_row % {rows}) * {self.row_length} + tile_column"
        return self.each_total(f"if ({places['busy']}) {to}[{at}] = {totals}[i][j];", passes)

    def finish(self, store: PackedStore, batch: Sequence[str], passes: int) -> str:
        """Stores `totals` as the tile at `first_row` and `first_column`, by way of `memory`."""
        *outer, columns = store.ending.output.shape
        row_axes: list[Size] = outer[len(batch) :]
        locate, row = text.unravel("row", row_axes, "p")
        position = [*batch, *row, "column"]
        rows = self.rows // passes
        across = self.columns // store.width
        spilled = f"((SHARED_POINTER {text.compute_type(self.dtype)}*)memory)"
        slot = (
            f"const int slot = turn * THREADS + THREAD, tile_row = slot / {across} % {rows};\n"
            f"const int tile_column = slot % {across} * {store.width};\n"
            f"const int wanted_row = first_row + pass * {rows} + tile_row, wanted_column = first_column + tile_column;"
        )
        return fill(
            "finish",
            passes=passes,
            spill=self.spill("totals", spilled, passes),
            pack=store.pack,
            total_pack=pack_type(self.dtype, store.width),
            turns=-(-rows * across // self.threads),
            slot=slot,
            owned=f"slot < {rows * across}",
            rows=text.count(row_axes),
            columns=text.size(columns),
            width=store.width,
            locate=locate,
            result=f"({spilled} + tile_row * {self.row_length} + tile_column)",
            slices=self.slices,
            slice_length=rows * self.row_length,
            compute=store.compute(position, "values[turn]", "sums.at[part]"),
            write=store.write(position, "values[turn]"),
        )
