"""How a group of threads shares the product of two tiles that lie in shared memory.

Each tile is [rows, step], with the depth along its rows, in chunks of 16 bytes. The work is dealt to units, which are
threads or, on tensor cores, warps. Where a small tile would leave each unit too little, the units form slices, which
take turns along the depth and add their totals at the end.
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

WARP = 32
_ROW_PADDING = 8  # of spilled totals, so that their rows start in different banks


@dataclass(frozen=True)
class Tile:
    dtype: str  # of the operands in shared memory; float16 means tensor cores
    rows: int
    columns: int
    step: int
    slices: int
    threads: int

    @property
    def on_tensor_cores(self) -> bool:
        return self.dtype == "float16"

    @property
    def total(self) -> str:
        return "float32" if self.on_tensor_cores else self.dtype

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
    def block(self) -> tuple[int, int, int]:
        """The rows, columns and depth of the least product that a unit takes."""
        return (16, 16, 16) if self.on_tensor_cores else (1, 1, self.chunk_length)

    @property
    def unit_threads(self) -> int:
        return WARP if self.on_tensor_cores else 1

    @property
    def turns(self) -> int:
        return self.step // (self.block[2] * self.slices)

    @cached_property
    def units(self) -> tuple[int, int]:
        """How many a slice has down the tile and across it. Each gets as square a share as it can."""
        down, across = 1, 1
        while 2 * down * across * self.slices * self.unit_threads <= self.threads:
            rows, columns = self.rows // down, self.columns // across
            if columns >= rows and columns > self.block[1]:
                across *= 2
            elif rows > self.block[0]:
                down *= 2
            else:
                break
        return down, across

    @property
    def share(self) -> tuple[int, int]:
        """The rows and columns of a unit's totals."""
        return self.rows // self.units[0], self.columns // self.units[1]

    @property
    def totals_per_thread(self) -> int:
        return self.share[0] * self.share[1] // self.unit_threads

    @property
    def busy_threads(self) -> int:
        return self.units[0] * self.units[1] * self.slices * self.unit_threads

    @property
    def own_blocks(self) -> tuple[int, int]:
        rows, columns = self.share
        return (rows // 16, columns // 8) if self.on_tensor_cores else (rows, columns)

    @property
    def row_length(self) -> int:
        """Of spilled totals."""
        return self.columns + _ROW_PADDING

    def spill_bytes(self, passes: int = 1) -> int:
        return self.slices * self.rows // passes * self.row_length * np.dtype(self.total).itemsize

    def fewest_passes(self, room: int) -> int | None:
        """In how many parts the totals must be spilled to fit in so many bytes. None if they cannot."""
        choices = (1 << power for power in range(self.own_blocks[0].bit_length()))
        return next((passes for passes in choices if self.spill_bytes(passes) <= room), None)

    def _places(self) -> dict[str, object]:
        down, across = self.units
        own_rows, own_columns = self.own_blocks
        unit = f"THREAD / {self.unit_threads}"
        return {
            "busy": "1" if self.busy_threads == self.threads else f"THREAD < {self.busy_threads}",
            "slice": f"({unit} / {down * across})" if self.slices > 1 else "0",
            "row": f"({unit} / {across} % {down})",
            "column": f"({unit} % {across})",
            "own_rows": own_rows,
            "own_columns": own_columns,
            "row_gap": self.rows // own_rows,
            "column_gap": self.columns // own_columns,
            "parts": 4 if self.on_tensor_cores else 1,
        }

    def declare(self, totals: str) -> str:
        shape = "[{own_rows}][{own_columns}][{parts}]".format_map(self._places())
        return f"{text.compute_type(self.total)} {totals}{shape} = {{0}};"

    def multiply(self, totals: str, left: str, right: str) -> str:
        return fill(
            "multiply_halves" if self.on_tensor_cores else "multiply",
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
        """The statement sees the indices [i][j][e], `tile_row` and `tile_column`. Several passes need `pass`."""
        places = self._places()
        if self.on_tensor_cores:
            places["row"] = f"{places['row']} * 16 + THREAD % {WARP} / 4 + e / 2 * 8"
            places["column"] = f"{places['column']} * 8 + THREAD % 4 * 2 + e % 2"
        count = self.own_blocks[0] // passes
        first = f"pass * {count}" if passes > 1 else "0"
        return fill("each_total", first=first, last=f"{first} + {count}", statement=statement, **places)

    def spill(self, totals: str, to: str, passes: int = 1) -> str:
        """Writes a pass's totals to shared memory, as [slices, rows / passes, row_length]."""
        places = self._places()
        rows = self.rows // passes
        at = f"({places['slice']} * {rows} + tile_row % {rows}) * {self.row_length} + tile_column"
        return self.each_total(f"if ({places['busy']}) {to}[{at}] = {totals}[i][j][e];", passes)

    def finish(self, store: PackedStore, batch: Sequence[str], passes: int) -> str:
        """Stores `totals` as the tile at `first_row` and `first_column`, by way of `memory`."""
        *outer, columns = store.ending.output.shape
        row_axes: list[Size] = outer[len(batch) :]
        locate, row = text.unravel("row", row_axes, "p")
        position = [*batch, *row, "column"]
        rows = self.rows // passes
        across = self.columns // store.width
        spilled = f"((SHARED_POINTER {text.compute_type(self.total)}*)memory)"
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
            total_pack=pack_type(self.total, store.width),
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
